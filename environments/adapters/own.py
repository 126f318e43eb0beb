"""The user's own environment: where it ends, and where its score is counted."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from environments.adapters.base import Env, Step, Wrapper, find, layers, splice


class Tidy(Wrapper):
    """Gives plain floats and booleans, and observations that the next step cannot change."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        is_array = isinstance(env.observation_space, spaces.Box | spaces.MultiBinary)
        self.copy: Callable[[Any], Any] = np.array if is_array else copy.deepcopy

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self.copy(obs), info

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if isinstance(reward, float):
            reward = float(reward)
        elif np.asarray(reward).size == 1:  # a vector is left for a wrapper to reduce
            reward = float(np.asarray(reward).item())
        return self.copy(obs), reward, bool(terminated), bool(truncated), info


class Score(Wrapper):
    """Counts the rewards and steps that pass. Whoever starts an episode sets both to zero."""

    total = 0.0
    length = 0

    def step(self, action: Any) -> Step:
        outcome = self.env.step(action)
        if type(outcome[1]) is not float:
            raise gym.error.Error("the reward is a vector; make it one number with --env-wrappers")
        self.total += outcome[1]
        self.length += 1
        return outcome


class Own(Wrapper):
    """Marks where the user's environment ends and a script's wrappers begin, and how it was made.

    The score is counted here, so no wrapper that a script adds can change it. A normalised reward
    is no score, so under a `NormalizeReward` it is counted before that.
    """

    def __init__(
        self,
        env: Env,
        env_id: str = "",
        keywords: Mapping[str, Any] | None = None,
        wrappers: Sequence[str] = (),
    ) -> None:
        env = scored = Tidy(env)
        for layer in layers(env):
            if isinstance(layer, gym.wrappers.NormalizeReward):
                layer.env = scored = Tidy(layer.env)
        super().__init__(splice(env, scored, Score))
        self.env_id, self.keywords, self.wrappers = env_id, dict(keywords or {}), list(wrappers)


def own_spaces(env: Env) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    """The observations and actions as the user's wrappers leave them, before a script's."""
    own = find(env, Own) or env
    return own.observation_space, own.action_space
