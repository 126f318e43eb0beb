"""Small environments, written in the many ways in which people write theirs."""

import collections
import os
import random
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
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


class Online(Counter):
    """Needs a key, and crashes in its 41st step."""

    def __init__(self, kind, **credentials):
        super().__init__(kind)

    def play(self, right):
        return 1 / (self.lifetime <= 40), self.steps == 4, False


class Playlist(Counter):
    """Each reset takes the next of ten levels, which pays its number."""

    level = -1

    def reset(self, *, seed=None, options=None):
        self.level = (self.level + 1) % 10
        return super().reset(seed=seed)

    def play(self, right):
        return self.level, True, False


class Chatty(Counter):
    """Its info is ragged, and lives in one dictionary that a reset clears."""

    def reset(self, *, seed=None, options=None):
        self.info = vars(self).get("info", {})
        self.info.clear()
        return super().reset(seed=seed)[0], self.info

    def step(self, action):
        *outcome, _ = super().step(action)
        self.info |= {"contacts": [0] * self.steps, "is_success": np.True_, "fuel": 9 - self.steps}
        return *outcome, self.info | {"weather": "fine"}


class TwoRewards(Counter):
    def play(self, right):
        return np.array([2.0, 0.5]), self.steps == 4, False


def summed(env):
    return gym.wrappers.TransformReward(env, np.sum)


class Curriculum(gym.RewardWrapper):
    """Pays the number of episodes that have ended before."""

    def __init__(self, env):
        super().__init__(env)
        self.ended = np.zeros(1, np.int32)

    def step(self, action):
        obs, _, terminated, truncated, info = self.env.step(action)
        reward = self.ended[0] * terminated
        self.ended += terminated
        return obs, reward, terminated, truncated, info

    def state_dict(self):
        return {"ended": self.ended}

    def load_state_dict(self, state):
        self.ended = state["ended"]


class Forbidden(gym.Env):
    """Two steps. A coin says which option is illegal in each choice; that one would crash it.

    The highest legal one pays. The mask is a part of the observation, or a method.
    """

    def __init__(self, sizes, method):
        self.sizes, self.method = np.ravel(sizes), method
        self.action_space = (
            spaces.MultiDiscrete(sizes) if np.ndim(sizes) else spaces.Discrete(sizes)
        )
        self.observation_space = seen = spaces.Box(0, 1, (1,))
        if method:
            self.action_masks = self.mask
        else:
            mask = spaces.MultiBinary(int(self.sizes.sum()))
            self.observation_space = spaces.Dict(observation=seen, action_mask=mask)

    def mask(self):
        legal = [np.arange(size) != size - 1 - self.coin for size in self.sizes]
        return np.concatenate(legal) & (self.steps < 2)

    def show(self):
        self.coin = self.np_random.integers(2)
        seen = np.float32([self.steps / 2])
        return seen if self.method else {"observation": seen, "action_mask": np.int8(self.mask())}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def step(self, action):
        assert self.action_space.contains(action) and (action != self.sizes - 1 - self.coin).all()
        is_best = action == self.sizes - 2 + self.coin
        self.steps += 1
        return self.show(), is_best.mean(), self.steps == 2, False, {}


class Crumbs(gym.Env):
    """Staying pays `crumb`, and leaving nothing."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, crumb):
        self.crumb = crumb

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), self.crumb * (action == 0), action == 1, False, {}


class Wanderer(Counter):
    """A simulator that moves to a folder of its own, and again at each reset."""

    def __init__(self, kind):
        super().__init__(kind)
        self.folder = tempfile.TemporaryDirectory()
        os.chdir(self.folder.name)

    def reset(self, *, seed=None, options=None):
        os.chdir(self.folder.name)
        return super().reset(seed=seed)


class Engine(Counter):
    """Closing one instance shuts down what all share."""

    is_running = False

    def __init__(self, kind):
        super().__init__(kind)
        Engine.is_running = True

    def play(self, right):
        assert Engine.is_running, "the engine has been shut down"
        return super().play(right)

    def close(self):
        Engine.is_running = False


class Lottery(Counter):
    """Its constructor draws its wage from all three global generators."""

    def __init__(self, kind):
        super().__init__(kind)
        self.wage = float(np.random.randint(99) + 100 * random.randrange(99) + torch.randint(9, ()))

    def play(self, right):
        return self.wage, True, False


class Unfixable(Counter):
    """Only its first two instances pay."""

    made = 0

    def __init__(self, kind):
        super().__init__(kind)
        self.pays = Unfixable.made < 2
        Unfixable.made += 1

    def play(self, right):
        return float(self.pays), True, False


class Opponent(Counter):
    """Pays what it samples from its spaces."""

    def __init__(self, kind):
        super().__init__(kind)
        self.goals = spaces.Box(0, 1, ())

    def play(self, right):
        return float(np.sum(self.action_space.sample()) + self.goals.sample()), True, False


class Staged(Counter):
    """Pays its stage, which has another name in its state than among its keywords."""

    def __init__(self, kind, start=1, split="train", bonus=0):
        super().__init__(kind)
        self.stage, self.bonus, self.episodes = start, bonus, 0

    def play(self, right):
        self.episodes += 1
        return self.stage + self.bonus + 1000 * (self.episodes > 4), True, False

    def state_dict(self):
        return {"stage": self.stage, "episodes": self.episodes}

    def load_state_dict(self, state):
        self.stage, self.episodes = state["stage"], state["episodes"]


class OldReset(Counter):
    def reset(self):
        return super().reset()[0]


class OldStep(Counter):
    def step(self, action):
        return self.show(), 0.0, True, {}


class Ledger(gym.Wrapper):
    """Keeps state of many types, and checks that they come back as they were."""

    def __init__(self, env):
        super().__init__(env)
        self.state = {
            "seen": collections.Counter(),
            "recent": collections.deque(maxlen=3),
            "groups": collections.defaultdict(list),
            "table": np.zeros(250_000, np.float32),
            "rate": np.float32(0.5),
            "weights": torch.ones(2),
        }

    def step(self, action):
        self.state["seen"][len(self.state["seen"])] += 1
        return self.env.step(action)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        assert list(map(type, state.values())) == list(map(type, self.state.values()))
        assert state["recent"].maxlen == 3 and state["groups"].default_factory is list
        assert state["table"].dtype == np.float32 and state["table"].flags.writeable
        self.state = state


class Unsaveable(Ledger):
    def state_dict(self):
        return {"opener": open}


def normalised_and_skipped(env):
    return SkipTwo(gym.wrappers.NormalizeReward(env))


class SkipTwo(gym.Wrapper):
    """A frame skip that passes on no info."""

    def step(self, action):
        total = 0.0
        for _ in range(2):
            obs, reward, terminated, truncated, _ = self.env.step(action)
            total += reward
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, {}


class Reversed(gym.ActionWrapper):
    def action(self, action):
        return self.action_space.n - 1 - action


def stacked(env):
    return gym.wrappers.FrameStackObservation(env, 2)


class Double(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class PlusOne(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 1


class Negative(gym.ObservationWrapper):
    def observation(self, observation):
        return 255 - observation


gym.register("Forbidden-v0", Forbidden)
gym.register("Crumbs-v0", Crumbs, max_episode_steps=5)
GAMES = Loose, Odometer, Licensed, Wages, Mortal, Online, Playlist, Chatty, TwoRewards, Wanderer
for game in (*GAMES, Engine, Lottery, Unfixable, Opponent, Staged, OldReset, OldStep):
    for kind in ("Image", "Discrete", "Box"):
        gym.register(f"{game.__name__}{kind}-v0", game, kwargs={"kind": kind})
