"""Play a run's policy in a window, until that is closed. Flags after -- go to the script.

    plainrl watch agents/breakout
    plainrl watch runs/NAME --speed 4 -- --seed 2

This runs the code in the run's script.py: watch only runs that you trust.
"""

import os
from pathlib import Path
from typing import Any

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")

import pygame

from plainrl.errors import Parser, UserError, count, user_error
from plainrl.play.films import frame_of
from plainrl.play.saved import Enough, Saved, find_modules

NO_SCREEN = "offscreen", "dummy"  # the drivers that SDL falls back on
SIDE = 640  # pixels that a small picture is enlarged towards


class Window:
    def __init__(self, envs: Any, title: str, speed: float) -> None:
        self.envs, self.title, self.speed = envs, title, speed
        self.clock, self.episodes = pygame.time.Clock(), 0

    def show(self, action: Any, _obs: Any, score: float) -> None:
        self.episodes += action is None
        picture = pygame.surfarray.make_surface(frame_of(self.envs).swapaxes(0, 1))
        # Gymnasium's own environments shut pygame down when they are closed.
        if not (screen := pygame.display.get_surface()):
            zoom = max(1, SIDE // max(picture.size))
            screen = pygame.display.set_mode([zoom * x for x in picture.size], pygame.RESIZABLE)
        place = picture.get_rect().fit(screen.get_rect())
        screen.fill("black")
        screen.blit(pygame.transform.scale(picture, place.size), place)
        pygame.display.set_caption(f"{self.title}: episode {self.episodes}, return {score:.1f}")
        pygame.display.flip()
        for event in pygame.event.get([pygame.QUIT, pygame.KEYDOWN]):
            if event.type == pygame.QUIT or event.key in (pygame.K_ESCAPE, pygame.K_q):
                raise Enough
        self.clock.tick(self.envs.metadata["render_fps"] * self.speed)


def main(argv: list[str]) -> int:
    parser = Parser("plainrl watch", __doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run directory, or one of agents/")
    add("--episodes", type=count, default=10_000, metavar="N", help="stop after this many")
    add("--speed", type=float, default=1, metavar="X", help="times the usual; default: 1")
    add("--script", type=Path, metavar="FILE", help="use this script, and not the run's own")
    split = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:split])
    if not 0.01 <= args.speed <= 1e6:
        raise UserError(f"--speed must be from 0.01 to 1e6, not {args.speed}")
    advice = "there is no screen to show it on; the script's --capture-video makes a film"
    with user_error(advice, pygame.error):
        pygame.display.init()
    if pygame.display.get_driver() in NO_SCREEN:
        raise UserError(advice)
    if pygame.display.get_driver() == "x11":  # or SDL would take MuJoCo's OpenGL context away
        os.environ.setdefault("SDL_FRAMEBUFFER_ACCELERATION", "0")
    find_modules(args)
    saved = Saved(args.run, args.script, *argv[split + 1 :])
    saved.change(eval_episodes=args.episodes)
    with saved.loaded(lambda: saved.make_envs(draws=True)) as (agent, envs):
        episodes = saved.play(agent, envs, Window(envs, str(args.run), args.speed).show)
    if episodes:
        print("returns:", *(f"{episode.score:g}" for episode in episodes))
    return 0
