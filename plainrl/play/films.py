"""An episode as frames, for a notebook or a file."""

import base64
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import imageio.v2 as imageio
import numpy as np
from PIL import Image

from environments.adapters.base import Array
from plainrl.errors import UserError, user_error, writing
from plainrl.play.saved import Place, Saved

SIDE = 400  # pixels that a larger frame is shrunk to, since all are held in memory


def frame_of(envs: Any) -> Array:
    """(height, width, RGB)."""
    with user_error("the environment cannot draw itself", Exception):
        pixels = np.atleast_3d(envs.render()[0])
        return np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3)).astype(np.uint8)


@dataclass
class Film:
    frames: list[Array] = field(repr=False)
    fps: float
    score: float

    def save(self, path: Place) -> None:
        """As .gif or .mp4."""
        path = Path(path)
        formats: dict[str, dict[str, Any]] = {
            ".gif": dict(duration=1000 / self.fps, loop=0),
            ".mp4": dict(fps=self.fps, macro_block_size=2, ffmpeg_log_level="error"),
        }
        if path.suffix.lower() not in formats:
            raise UserError(f"{path} must end in .gif or .mp4")
        with writing(path):
            imageio.mimwrite(path, list[Any](self.frames), **formats[path.suffix.lower()])

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder, "film.mp4"))
            content = base64.b64encode(Path(folder, "film.mp4").read_bytes()).decode()
        source = f"data:video/mp4;base64,{content}"
        return f'<video src="{source}" controls autoplay loop muted></video>'


def shoot(run: Place, seed: int | None, max_steps: int, script: Place | None) -> Film:
    saved, frames = Saved(run, script), list[Array]()
    saved.change(eval_episodes=1, eval_max_steps=max_steps)
    if seed is not None:
        saved.change(seed=seed)

    def keep_frame(*_: Any) -> None:
        picture = Image.fromarray(frame_of(envs))
        picture.thumbnail((SIDE, SIDE))
        width, height = (side - side % 2 for side in picture.size)  # as MP4 needs them
        frames.append(np.asarray(picture)[:height, :width])

    with saved.loaded(lambda: saved.make_envs(draws=True)) as (agent, envs):
        (episode,) = saved.play(agent, envs, keep_frame)
    return Film(frames, envs.metadata["render_fps"], episode.score)
