"""Play a run's policy in a window, until that is closed. Flags after -- go to the script.

    plainrl watch agents/breakout
    plainrl watch runs/NAME --speed 4 -- --seed 2

This runs the code in the run's script.py: watch only runs that you trust.
"""

import os
from pathlib import Path
from typing import Any

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")

import numpy as np
import pygame

from plainrl.errors import Parser, UserError, count, user_error
from plainrl.play.saved import Enough, Saved, contained, find_modules

NO_SCREEN = "offscreen", "dummy"  # the drivers that SDL falls back on
SIDE = 640  # pixels that a small picture is enlarged towards


class Window:
    def __init__(self, saved: Saved, speed: float) -> None:
        self.saved, self.speed = saved, speed
        self.clock, self.episodes = pygame.time.Clock(), 0

    def show(self, action: Any, _obs: Any, score: float) -> None:
        env, self.episodes = self.saved.env, self.episodes + (action is None)
        with user_error("the environment cannot draw itself", Exception):
            pixels = np.asarray(env.render()[0] if self.saved.is_vector else env.render())
            rgb = np.broadcast_to(np.atleast_3d(pixels)[..., :3], (*pixels.shape[:2], 3))
            picture = pygame.surfarray.make_surface(rgb.swapaxes(0, 1))
        # Gymnasium's own environments shut pygame down when they are closed.
        if not (screen := pygame.display.get_surface()):
            zoom = max(1, SIDE // max(picture.size))
            screen = pygame.display.set_mode([zoom * x for x in picture.size], pygame.RESIZABLE)
        place = picture.get_rect().fit(screen.get_rect())
        screen.fill("black")
        screen.blit(pygame.transform.scale(picture, place.size), place)
        pygame.display.set_caption(f"{self.saved.run}: episode {self.episodes}, return {score:.1f}")
        pygame.display.flip()
        for event in pygame.event.get([pygame.QUIT, pygame.KEYDOWN]):
            if event.type == pygame.QUIT or event.key in (pygame.K_ESCAPE, pygame.K_q):
                raise Enough
        fps = env.facts.fps if self.saved.is_vector else env.metadata.get("render_fps") or 30
        self.clock.tick(fps * self.speed)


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
    with contained():
        saved = Saved(args.run, args.script, argv[split + 1 :])
    with contained():
        outcomes = saved.play(Window(saved, args.speed).show, True, eval_episodes=args.episodes)
    if outcomes:
        print("returns:", *(f"{outcome[0]:g}" for outcome in outcomes))
    return 0
