"""`plainrl watch`, on a virtual screen, and `plainrl.film`, with none."""

import base64
import os
import shutil
import signal
import struct
import subprocess
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pygame
import pytest

from plainrl import UserError, film
from plainrl.play import watch
from tests.command import start
from tests.scripts import DQN, ROOT, wait_for


@pytest.fixture
def screen(tmp_path):
    """Xvfb's variables, and a function that gives its pixels as (rows, columns, RGB)."""
    if not shutil.which("Xvfb"):
        pytest.skip("needs Xvfb")
    options = "-displayfd 1 -nolisten tcp -noreset -screen 0 800x800x24 -fbdir"
    server = subprocess.Popen(["Xvfb", *options.split(), tmp_path], stdout=subprocess.PIPE)

    def pixels():
        dump = (tmp_path / "Xvfb_screen0").read_bytes()  # in the format of xwd
        (header,), (colours,) = struct.unpack(">I", dump[:4]), struct.unpack(">I", dump[76:80])
        image = np.frombuffer(dump, np.uint8, 800 * 800 * 4, header + 12 * colours)
        return image.reshape(800, 800, 4)[..., 2::-1]

    with server:
        yield {"DISPLAY": f":{int(server.stdout.readline())}", "SDL_VIDEODRIVER": "x11"}, pixels
        server.terminate()


# The emulator, a game that draws with pygame, and one that draws with OpenGL.
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("pong", "bipedal", "hopper")]


@pytest.mark.parametrize("name", ["cleaner", *SLOW])
def test_a_shipped_agent_plays_live_until_ctrl_c(plainrl, screen, name):
    variables, pixels = screen
    before = sorted((ROOT / "agents" / name).iterdir())
    process = start("watch", ROOT / "agents" / name, env=variables)
    process.wait_until(lambda: pixels().any(-1).sum() > 100_000)
    first = pixels().copy()
    wait_for(lambda: (pixels() != first).any())
    os.kill(process.pid, signal.SIGINT)
    assert process.wait().status == 130 and "Traceback" not in process.stderr
    assert sorted((ROOT / "agents" / name).iterdir()) == before


@pytest.mark.slow
def test_it_plays_the_evaluation_s_episodes_in_a_game_that_shuts_pygame_down(plainrl, screen):
    result = DQN.train_here("run", "--env-id", "CartPole-v1", "--capture-video")
    process = start("watch", "run", "--episodes", 2, "--speed", 100, env=screen[0]).wait()
    assert process.stdout.split()[1:] == [f"{x:g}" for x in result["eval_returns"]], process.stderr
    assert len(list(Path("run/videos").iterdir())) == 1


def test_closing_the_window_ends_it_and_mistakes_get_one_line(plainrl, monkeypatch):
    DQN.train_here("run", steps=16)
    plainrl.capsys.readouterr()
    plainrl.refuses("watch", "run", saying="no screen")
    plainrl.refuses("watch", "run", "--speed", "nan", saying="--speed")
    monkeypatch.setattr(watch, "NO_SCREEN", ())
    plainrl.refuses("watch", "nowhere", saying="not a run directory")
    plainrl.refuses("watch", "run", "--", "--sed", 1, saying="--sed")
    plainrl.refuses("watch", "run", "--", "--env-id", DQN.game("Blind"), saying="cannot draw")
    pygame.event.post(pygame.event.Event(pygame.QUIT))
    assert not plainrl("watch", "run")


def test_a_film_is_an_episode_of_the_evaluation_that_a_notebook_can_show(plainrl):
    result = DQN.train_here("run", "--env-id", "CartPole-v1")
    before = sorted(Path("run").iterdir())
    episode = film("run")
    assert episode.score == result["eval_returns"][0] == len(episode.frames) - 1
    assert (episode.frames[0] != episode.frames[-1]).any()
    Path("shown.mp4").write_bytes(base64.b64decode(episode._repr_html_().split('"')[1][22:]))
    assert len(imageio.mimread("shown.mp4")) == len(episode.frames)
    episode.save("new/a.gif")
    assert imageio.imread("new/a.gif").shape[:2] == episode.frames[0].shape[:2]
    assert len(film("run", seed=2, max_steps=3).frames) == 4
    assert sorted(Path("run").iterdir()) == before
    with pytest.raises(UserError, match="must end in"):
        episode.save("a.txt")
    with pytest.raises(UserError, match="--eval-max-steps"):
        film("run", max_steps=0)
