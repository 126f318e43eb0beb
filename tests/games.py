"""Tiny environments with known answers. Use one as `--env-id tests.games:Catch-v0`.

Each `Game` is registered once for each kind of learner, as in `tests.games:CounterImage-v0`:
Image (pictures and buttons), Discrete (vectors and buttons), Box (vectors and levers) and Steered
(pictures and levers).
"""

import os
import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Game(gym.Env):
    """Shows its state, 0 to 2. Subclasses write `play(right)`; `right` is the action's side."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, kind, render_mode=None):
        self.kind, self.render_mode, self.lifetime = kind, render_mode, 0
        image = spaces.Box(0, 255, (6, 6), np.uint8)
        self.has_image, has_lever = kind in ("Image", "Steered"), kind in ("Box", "Steered")
        self.observation_space = image if self.has_image else spaces.Box(0, 1, (3,))
        self.action_space = spaces.Box(-1, 1, (1,)) if has_lever else spaces.Discrete(2)

    def show(self):
        lights = np.eye(3, dtype=np.float32)[self.state]
        image = (255 * np.tile(lights.repeat(2), (6, 1))).astype(np.uint8)
        return image if self.has_image else lights

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None and "GAME_SEED_LOG" in os.environ:
            with open(os.environ["GAME_SEED_LOG"], "a") as log:
                print(seed, file=log)
        if seed is not None and "GAME_PID_LOG" in os.environ:
            with open(os.environ["GAME_PID_LOG"], "a") as log:
                print(os.getpid(), file=log)
        self.state, self.steps = int(self.np_random.integers(3)), 0
        return self.show(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps, self.lifetime = self.steps + 1, self.lifetime + 1
        reward, terminated, truncated = self.play(np.ravel(action)[0] > 0)
        return self.show(), reward, terminated, truncated, {}

    def render(self):
        return np.full((16, 16, 3), 100 * self.state, dtype=np.uint8)


class Counter(Game):
    """Four steps of 2.5, so that copies end together."""

    def play(self, right):
        return 2.5, self.steps == 4, False


class Dice(Game):
    """Lasts 1, 11 or 21 steps, by its seed, and pays 1 for each."""

    def play(self, right):
        return 1.0, self.steps > 10 * self.state, False


class Endless(Game):
    def play(self, right):
        return 1.0, False, False


class Match(Game):
    """One step. Right wins in state 1, and left in the others."""

    def play(self, right):
        return float(right == (self.state == 1)), True, False


class Fork(Game):
    """One step, which always ends in state 1. State 1 pays 1 and state 2 pays -1, and they
    terminate. State 0 pays nothing and runs out of time, so its value is gamma."""

    def play(self, right):
        start, self.state = self.state, 1
        return (0.0, 1.0, -1.0)[start], start != 0, start == 0


class LongFork(Fork):
    """Fork for stacks of four frames. From state 0, time runs out only once state 1 fills the
    stack: the last observation is then one that is trained on, and the value is gamma ** 4."""

    def play(self, right):
        if self.steps == 1 and self.state != 0:
            return super().play(right)
        self.state = 1
        return 0.0, False, self.steps == 4


class Side(Game):
    """One step from one state. Right pays 1."""

    def show(self):
        self.state = 0
        return super().show()

    def play(self, right):
        return float(right), True, False


class Finale(Game):
    """Three steps. Only the last frame is bright."""

    def show(self):
        self.state = 2 * (self.steps == 3)
        return super().show()

    def play(self, right):
        return 0.0, self.steps == 3, False


class Recall(Game):
    """Shows state 0 or 1, then state 2 for six steps. The last action must name the first state."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.cue = int(self.np_random.integers(2))
        return self.show(), {}

    def play(self, right):
        self.state = 2
        return float(self.steps == 7 and right == self.cue), self.steps == 7, False


class InfiniteReward(Game):
    def play(self, right):
        return np.inf if self.lifetime > 40 else 1.0, self.steps == 4, False


class NanObservation(Counter):
    def show(self):
        return super().show() * (np.nan if self.lifetime > 40 else 1)


class Buggy(Game):
    """Raises, on rank GAME_BUGGY_RANK if that is given."""

    def play(self, right):
        if self.lifetime > 40 and os.environ.get("GAME_BUGGY_RANK") == os.environ.get("PMI_RANK"):
            raise ZeroDivisionError("a bug in the game")
        return 1.0, self.steps == 4, False


class Broken(Game):
    def play(self, right):
        return 1 / 0


class GlobalDice(Game):
    """Pays from the global generators."""

    def play(self, right):
        return np.random.random() + 10 * random.randrange(10**6), True, False


class Blind(Counter):
    def render(self):
        raise gym.error.DependencyNotInstalled("no renderer")


class Stuck(Game):
    """Creates the file GAME_STUCK, and hangs in its first step."""

    def play(self, right):
        Path(os.environ["GAME_STUCK"]).touch()
        time.sleep(600)


class Catch(gym.Env):
    """Move the blue paddle under the falling red ball: 1 for a catch, 0 for a miss."""

    observation_space = spaces.Box(0, 255, (5, 5, 3), np.uint8)
    action_space = spaces.Discrete(3, start=-1)

    def show(self):
        screen = np.zeros((5, 5, 3), dtype=np.uint8)
        screen[4, self.paddle] = 100, 200, 255
        screen[self.row, self.column] = 255, 150, 100
        return screen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, self.np_random.integers(5), 2
        return self.show(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, np.clip(self.paddle + action, 0, 4)
        landed = self.row == 4
        return self.show(), float(landed and self.paddle == self.column), landed, False, {}


class Lock(gym.Env):
    """Nine right buttons in a row, of four, open it and pay 1. A wrong one ends the episode."""

    observation_space, action_space = spaces.Box(0, 1, (2, 5), np.uint8), spaces.Discrete(4)

    def show(self):
        return np.eye(10, dtype=np.uint8)[self.place].reshape(2, 5)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.show(), {}

    def step(self, action):
        is_right = action == (3, 1, 0, 2, 2, 1, 3, 0, 1)[self.place]
        self.place += is_right
        return self.show(), float(self.place == 9), self.place == 9 or not is_right, False, {}


class Spaces(gym.Env):
    """Any spaces, in episodes of one step. Pays minus the action's distance from `best`."""

    def __init__(self, observation_space, action_space, best=0):
        self.observation_space, self.action_space, self.best = observation_space, action_space, best

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(0)
        self.obs = self.observation_space.sample()
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.obs, -float(np.abs(action - np.array(self.best)).sum()), True, False, {}


class Reach(gym.Env):
    """A point on a plane, which pays and ends only when it is very near its goal."""

    place = spaces.Box(-9, 9, (2,), float)
    observation_space = spaces.Dict(achieved_goal=place, desired_goal=place)
    action_space = spaces.Box(0, 2, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = {key: self.np_random.uniform(-1, 1, 2) for key in self.observation_space}
        return self.obs, {}

    def step(self, action):
        self.obs["achieved_goal"] += 0.3 * (action - 1)  # in place, as some environments do
        outcome = *self.obs.values(), {}
        return self.obs, self.compute_reward(*outcome), self.compute_terminated(*outcome), False, {}

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < 0.05)

    def compute_reward(self, achieved, desired, info):
        return float(self.compute_terminated(achieved, desired, info))


def with_spaces(name, observation_space, action_space, best=0, **spec):
    """Register a `Spaces` game, and return its id."""
    settings = dict(observation_space=observation_space, action_space=action_space, best=best)
    gym.registry.pop(f"{name}-v0", None)
    gym.register(f"{name}-v0", Spaces, kwargs=settings, disable_env_checker=True, **spec)
    return f"{name}-v0"


gym.register("Catch-v0", Catch)
gym.register("Lock-v0", Lock)
gym.register("Reach-v0", Reach, max_episode_steps=15)
with_spaces("Unsuitable", spaces.Box(0, 1, (3,)), spaces.Text(2))
for game in (*Game.__subclasses__(), LongFork, NanObservation, Blind):
    for kind in ("Image", "Discrete", "Box", "Steered"):
        gym.register(f"{game.__name__}{kind}-v0", game, kwargs={"kind": kind})
