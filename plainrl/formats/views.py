"""Wrappers that show vectors and take actions as older formats did.

Resumed runs have these names in their --env-wrappers, so the names must stay.
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from environments.adapters import Squash, flatten
from environments.adapters.base import NO_BOUND, Array, Env, Wrapper, layers
from environments.adapters.masks import shows_mask

HUGE = 1e15  # before format 3, any smaller bound was taken for a real one


def flat_space(env: Env) -> spaces.Box:
    space = flatten(env).observation_space
    assert isinstance(space, spaces.Box)
    return space


def wide_numbers(space: spaces.Box) -> Array:
    size = np.maximum(np.abs(space.low.astype(float)), np.abs(space.high.astype(float)))
    is_wide: Array = (size > 16) & (size < NO_BOUND)
    return is_wide


class Compressed(gym.ObservationWrapper[Array, Any, Any]):
    """Format 3's Q-learners saw a number with wide bounds as sign(x) log(1 + |x|) / log 256."""

    def __init__(self, env: Env) -> None:
        super().__init__(env if isinstance(env.observation_space, spaces.Box) else flatten(env))
        space = self.env.observation_space
        assert isinstance(space, spaces.Box)
        self.wide = wide_numbers(space)
        with np.errstate(over="ignore"):  # a bound beyond float32 becomes infinite
            low, high = self.observation(space.low), self.observation(space.high)
        self.observation_space = spaces.Box(low, high)

    def observation(self, observation: Any) -> Array:
        x = np.asarray(observation, np.float32).reshape(self.wide.shape)
        return np.where(self.wide, np.sign(x) * np.log1p(abs(x)) / math.log(256), x)


class Rows(gym.ObservationWrapper[Array, Any, Any]):
    """The same numbers, with two axes. So a picture is taken by the scripts for vectors, and each
    number of a vector is the row of one agent of a team, as in format 1."""

    def __init__(self, env: Env) -> None:
        super().__init__(env if isinstance(env.observation_space, spaces.Box) else flatten(env))
        space = self.env.observation_space
        assert isinstance(space, spaces.Box)
        self.rows, self.dtype = space.shape[0], np.result_type(space.dtype, np.float32).type
        low, high = self.observation(space.low), self.observation(space.high)
        self.observation_space = spaces.Box(low, high, dtype=self.dtype)

    def observation(self, observation: Any) -> Array:
        return np.asarray(observation, self.dtype).reshape(self.rows, -1)


class Unmasked(Wrapper):
    """Declines an action mask, which the run never saw."""

    action_masks = None


def format_3_saw_mask(env: Env) -> bool:
    """It lost one in the observation under any wrapper that flattened it, except `Squash`."""
    squashed = [layer.env for layer in layers(env) if isinstance(layer, Squash)]
    is_shown = any(shows_mask(layer.observation_space) for layer in [env, *squashed])
    return is_shown or env.has_wrapper_attr("action_masks")


def masks_of_format_3(env: Env) -> Env:
    return env if format_3_saw_mask(env) else Unmasked(env)


class Fractions(Wrapper):
    """Format 1 sent fractions to a `Box` of whole numbers."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        space = env.action_space
        assert isinstance(space, spaces.Box)
        self.action_space = spaces.Box(space.low, space.high, dtype=np.float64)


def squash_of_format_2(env: Env) -> Env:
    """Each `Squash` in `env` maps all finite bounds to [-1, 1], however far apart they are."""
    for layer in layers(env):
        if isinstance(layer, Squash):
            old = Squash(layer.env, widest=2 * HUGE)
            layer.bounded, layer.radius = old.bounded, old.radius
    return env
