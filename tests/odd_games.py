"""Small environments, written in the many ways in which people write theirs."""

import os
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.games import Counter


class Quiz(gym.Env):
    """Shows one of `screens`, and pays `pay(screen's number, action)`."""

    def __init__(self, observation_space, action_space, screens, pay):
        self.observation_space, self.action_space = observation_space, action_space
        self.screens, self.pay = screens, pay

    def show(self):
        self.number = int(self.np_random.integers(len(self.screens)))
        return self.screens[self.number]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = self.pay(self.number, action)
        return self.show(), reward, False, False, {}


def quiz(observation_space, action_space, screens, pay):
    """Register a `Quiz`, and return its id."""
    gym.registry.pop("Quiz-v0", None)
    parts = observation_space, action_space, screens, pay
    gym.register("Quiz-v0", lambda: Quiz(*parts), max_episode_steps=5, disable_env_checker=True)
    return "Quiz-v0"


class Loose(Counter):
    """Lists for observations, arrays for rewards, and infos that vary or have an `episode`."""

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        info = {"contacts": np.zeros(self.steps), "episode": 7, "game_over": "soon"}
        return obs.tolist(), np.array([reward]), np.bool_(terminated), truncated, info


class Odometer(Counter):
    """Counts its steps in one array, which it changes in place."""

    def __init__(self, kind):
        super().__init__(kind)
        shape = self.observation_space.shape
        self.observation_space = spaces.Box(0, 255, shape, self.observation_space.dtype)
        self.count = np.zeros(shape, self.observation_space.dtype)

    def show(self):
        self.count[:] = self.steps
        return self.count

    def play(self, right):
        return 1.0, False, self.steps == 4


class Licensed(Counter):
    """A simulator that allows one live instance."""

    in_use = False

    def __init__(self, kind, render_mode=None):
        assert not Licensed.in_use, "the simulator is already open"
        Licensed.in_use = True
        super().__init__(kind, render_mode)

    def close(self):
        assert Licensed.in_use, "it was closed twice"
        Licensed.in_use = False


class Wages(Counter):
    def __init__(self, kind, wage=2.5):
        super().__init__(kind)
        self.wage = float(wage)

    def play(self, right):
        return self.wage, self.steps == 4, False


class Mortal(Counter):
    """The first copy to reach its 41st step ends its process, and creates GAME_GRAVE."""

    def play(self, right):
        if self.lifetime > 40 and not Path(os.environ["GAME_GRAVE"]).exists():
            Path(os.environ["GAME_GRAVE"]).touch()
            os._exit(1)
        return super().play(right)


class Crumbs(gym.Env):
    """Staying pays `crumb`, and leaving nothing."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, crumb):
        self.crumb = crumb

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), self.crumb * (action == 0), action == 1, False, {}


class Double(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class PlusOne(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 1


class Negative(gym.ObservationWrapper):
    def observation(self, observation):
        return 255 - observation


gym.register("Crumbs-v0", Crumbs, max_episode_steps=5)
for game in (Loose, Odometer, Licensed, Wages, Mortal):
    for kind in ("Image", "Discrete", "Box"):
        gym.register(f"{game.__name__}{kind}-v0", game, kwargs={"kind": kind})
