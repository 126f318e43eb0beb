"""Make the README's animation from the newest video of each agent.

    python ppo_atari.py --evaluate agents/pong --capture-video    # and so for the others
    python -m benchmarks.animation docs/agents.gif agents/pong agents/runner

Wide videos are cropped to a square. Without a screen, MuJoCo needs MUJOCO_GL=egl.
"""

import sys
from pathlib import Path

import imageio.v2 as imageio
import tyro
from PIL import Image, ImageOps

HEIGHT, GAP, FPS = 170, 8, 12.5


def clip(agent: Path, seconds: float) -> list[Image.Image]:
    """The start of its video, in real time. A video that ends sooner holds its last frame."""
    videos = sorted(agent.glob("videos/*.mp4"))
    if not videos:
        sys.exit(f"{agent} has no video; evaluate it with --capture-video")
    with imageio.get_reader(videos[-1]) as video:
        fps, last = video.get_meta_data()["fps"], video.count_frames() - 1  # type: ignore[attr-defined]
        indices = [min(round(i * fps / FPS), last) for i in range(round(seconds * FPS))]
        frames = [Image.fromarray(video.get_data(index)) for index in indices]
    size = min(HEIGHT, HEIGHT * frames[0].width // frames[0].height), HEIGHT
    return [ImageOps.fit(frame, size, centering=(0.4, 0.5)) for frame in frames]


def main(output: Path, agents: list[Path], /, seconds: float = 5.0) -> None:
    """Write a GIF of the agents side by side.

    Args:
        output: the GIF file
        agents: run directories that have a video
        seconds: its length
    """
    pictures = []
    for panels in zip(*(clip(agent, seconds) for agent in agents), strict=True):
        picture = Image.new("RGB", (sum(p.width + GAP for p in panels) - GAP, HEIGHT), "white")
        left = 0
        for panel in panels:
            picture.paste(panel, (left, 0))
            left += panel.width + GAP
        pictures.append(picture)
    # One palette for all, or the still backgrounds would flicker.
    palette = pictures[len(pictures) // 2].quantize(255, Image.Quantize.FASTOCTREE)
    first, *rest = (p.quantize(palette=palette, dither=Image.Dither.NONE) for p in pictures)
    first.save(output, save_all=True, append_images=rest, duration=1000 / FPS, loop=0)


if __name__ == "__main__":
    tyro.cli(main)
