"""Whole episodes for a policy to be judged on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np

from environments.adapters.base import Array
from environments.adapters.envs import Envs
from environments.adapters.seeds import derive_seeds
from environments.adapters.state import set_state
from environments.adapters.vector import Serial

ENDLESS = 27_000  # steps, after which an episode with no time limit of its own is cut


class Outcome(NamedTuple):
    score: float
    length: int
    cut: bool  # it had not ended


class Settings(Protocol):
    """Those of a script's `Args` that an exam reads."""

    @property
    def seed(self) -> int: ...
    @property
    def eval_episodes(self) -> int: ...
    @property
    def eval_max_steps(self) -> int | None: ...
    @property
    def capture_video(self) -> bool: ...


class Exam:
    """One environment plays an episode for each seed, so that one which cycles its levels does.

        for obs in exam.episodes():
            while exam.playing:
                obs = exam.step(policy(obs))

    Observations and actions come in batches of one. The wrappers start from the state that they
    have in `trained`. A video, of the first episode, is only made if there is a `directory`.
    """

    def __init__(
        self,
        envs: Envs,
        trained: Envs,
        settings: Settings,
        purpose: str,
        directory: Path | None,
        progress: Callable[..., Any],
    ) -> None:
        self.envs, self.progress = envs, progress
        self.seeds = derive_seeds(settings.seed, purpose, settings.eval_episodes)
        self.videos = directory / "videos" if directory and settings.capture_video else None
        self.max_steps = settings.eval_max_steps or envs.facts.time_limit or ENDLESS
        self.outcomes: list[Outcome] = []
        self.playing, self.video = False, None
        if isinstance(envs.vector, Serial):
            envs.vector.restarts = False  # a second reset would skip a level
            set_state(envs.vector.envs[0], [*trained.state_dict()["states"], {}][0], frozen=True)

    def episodes(self) -> Iterator[Array]:
        """The first observation of each."""
        settings = dict(desc="evaluating", unit="episode", delay=3, leave=False)
        with self.progress(total=len(self.seeds), **settings) as self.bar:
            for seed in self.seeds:
                with ExitStack() as stack:
                    is_filmed = self.videos and not self.outcomes
                    self.video = stack.enter_context(self.new_video()) if is_filmed else None
                    self.playing = True
                    yield self.envs.reset(seed=[seed])[0]
                self.bar.update()
            if cut := sum(outcome.cut for outcome in self.outcomes):
                notice = f"notice: --eval-max-steps cut off {cut} episodes after {self.max_steps}"
                self.bar.write(f"{notice} steps", file=self.bar.fp)

    def step(self, actions: Any) -> Array:
        if self.video is not None:
            self.video.append_data(self.envs.render()[0])
        obs, _, _, _, info = self.envs.step(np.asarray(actions))
        score, length = float(info["episode"]["r"][0]), int(info["episode"]["l"][0])
        if info["episodes"] or length >= self.max_steps:
            self.outcomes.append(Outcome(score, length, cut=not info["episodes"]))
            self.playing = False
        self.bar.set_postfix_str(f"step {length}, return {score:.1f}", refresh=False)
        self.bar.update(0)
        return obs

    def new_video(self) -> Any:
        import imageio.v2 as imageio  # slow to import, and seldom needed

        assert self.videos
        path = self.videos / f"{datetime.now():%Y%m%d-%H%M%S-%f}.mp4"
        try:
            self.videos.mkdir(exist_ok=True)
            path.touch()
        except OSError as error:
            raise gym.error.Error(f"--capture-video cannot write {path}: {error}") from error
        return imageio.get_writer(path, fps=self.envs.facts.fps, macro_block_size=2)


def summarise(outcomes: list[Outcome]) -> dict[str, Any]:
    """These are keys of result.json."""
    returns, lengths, cut = np.reshape(outcomes, (-1, 3)).T
    return {
        "eval_return_mean": float(returns.mean()) if outcomes else None,
        "eval_return_std": float(returns.std()) if outcomes else None,
        "eval_length_mean": float(lengths.mean()) if outcomes else None,
        "eval_episodes": len(outcomes),
        "eval_episodes_cut": int(cut.sum()),
        "eval_returns": returns.tolist(),
    }


def check_drawing(envs: Envs) -> None:
    """Draw one picture, and close `envs`."""
    with closing(envs):
        envs.reset(seed=[0])
        try:
            envs.render()
        except Exception as error:
            cure = "with no screen, set MUJOCO_GL to egl or osmesa"
            raise gym.error.Error(f"--capture-video cannot draw; {cure}: {error}") from error
