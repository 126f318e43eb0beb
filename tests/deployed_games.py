"""Environments that an exported policy can get wrong."""

import random

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Walk(gym.Env):
    """Five steps that pay a number which depends on the random state and on the action."""

    observation_space = spaces.Box(0, 1, (4,))
    action_space = spaces.Discrete(3, start=5)

    def __init__(self, **keywords):
        self.keywords = keywords

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.state = 0, self.np_random.random(4, dtype=np.float32)
        return self.show(), {}

    def show(self):
        return self.state

    def step(self, action):
        assert self.action_space.contains(action) and self.allows(action), action
        reward = float(self.state[0] * (1 + np.sum(action)))
        self.steps, self.state = self.steps + 1, self.np_random.random(4, dtype=np.float32)
        return self.show(), reward, self.steps == 5, False, {}

    def allows(self, action):
        return True


class Parts(Walk):
    """A mask among parts of other kinds."""

    observation_space = spaces.Dict(
        action_mask=spaces.MultiBinary(3),
        pixels=spaces.Box(0, 255, (2, 2), np.uint8),
        side=spaces.Discrete(2),
    )

    def show(self):
        mask = np.int8(np.arange(3) == self.state[:3].argmax())
        pixels = np.uint8(255 * self.state).reshape(2, 2)
        return {"action_mask": mask, "pixels": pixels, "side": int(self.state[3] > 0.5)}

    def allows(self, action):
        return self.show()["action_mask"][action - 5]


class Asked(Walk):
    """Two choices of different sizes, whose mask is a method."""

    action_space = spaces.MultiDiscrete([2, 3], start=[1, -1])

    def action_masks(self):
        return [np.arange(2) == self.state[:2].argmax(), np.arange(3) != self.state[:3].argmax()]

    def allows(self, action):
        first, second = self.action_masks()
        return first[action[0] - 1] and second[action[1] + 1]


class Clock(Walk):
    """All that varies is lost in float32."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = spaces.Box(-3, 5, (2,))

    def show(self):
        return 1e9 + self.state.astype(float)


class Valve(Walk):
    limit = 1

    def __init__(self):
        self.action_space = spaces.Box(-self.limit, self.limit, (1,))


class Legs(Walk):
    action_space = spaces.Box(0, 9, (2,), np.int64)
    mirror_observation, mirror_action = (1, 0, 2, 3), (1, 0)


class Picture(Walk):
    observation_space = spaces.Box(0, 255, (4, 4), np.uint8)

    def show(self):
        return np.uint8(255 * np.outer(self.state, self.state))


class Sight(Walk):
    """An image and a vector."""

    observation_space = spaces.Dict(image=Picture.observation_space, place=Walk.observation_space)

    def show(self):
        return {"image": Picture.show(self), "place": self.state}


class Switches(Walk):
    action_space = spaces.MultiBinary(2)


class Panel(Walk):
    observation_space, action_space = Picture.observation_space, Switches.action_space
    show = Picture.show


class Wheel(Walk):
    observation_space, action_space = Picture.observation_space, Clock.action_space
    show = Picture.show


class Goal(Walk):
    place = spaces.Box(0, 1, (2,))
    observation_space = spaces.Dict(achieved_goal=place, desired_goal=place)
    action_space = Clock.action_space

    def show(self):
        return {"achieved_goal": self.state[:2], "desired_goal": self.state[2:]}

    def compute_reward(self, achieved, desired, info):
        return float(achieved @ desired)

    def compute_terminated(self, achieved, desired, info):
        return False


class Drawn(Walk):
    """Its constructor draws the task from the global generators."""

    def __init__(self):
        self.pay = random.random() + np.random.rand()

    def step(self, action):
        obs, reward, *others = super().step(action)
        return obs, self.pay * reward, *others


class Course(Walk):
    """A curriculum: each episode is a stage, and pays its number on top."""

    def __init__(self, stage=0, login=None, bonus=0):
        self.stage, self.login, self.bonus = stage, login, bonus
        self.seen = np.zeros(2, np.int16)

    def step(self, action):
        obs, reward, ended, *others = super().step(action)
        self.stage += ended
        return obs, reward + 100 * ended * self.stage + self.bonus, ended, *others

    def state_dict(self):
        return {"stage": self.stage, "login": self.login, "seen": self.seen}

    def load_state_dict(self, state):
        vars(self).update(state)


for game in (Walk, *Walk.__subclasses__()):
    gym.register(f"Deployed{game.__name__}-v0", game)
