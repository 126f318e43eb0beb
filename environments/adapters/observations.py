"""Observations as one vector, of a size that suits a network."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from environments.adapters.base import LOOSE, Adapter, Array, Env

MASK = "action_mask"


def flatten(env: Env) -> Env:
    """Observations as one vector. A `Discrete` part becomes one-hot."""
    space = env.observation_space
    if isinstance(space, spaces.Box):
        is_flat = len(space.shape) == 1
        return env if is_flat else gym.wrappers.ReshapeObservation(env, (space.low.size,))
    try:
        spaces.flatdim(space)
    except (ValueError, NotImplementedError) as error:
        cure = "pick out the numbers with --env-wrappers"
        raise gym.error.Error(f"needs observations of one size; {cure}: {error}") from error
    return gym.wrappers.FlattenObservation(env)


def shows_mask(space: spaces.Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and MASK in space.spaces


def has_mask(env: Env) -> bool:
    """Whether it says which actions are legal. Runs before format 3 were not told."""
    in_observation = shows_mask(env.observation_space)
    offered = in_observation or env.has_wrapper_attr("action_masks")
    return offered and env.get_wrapper_attr("env_format") >= 3


class Flat(gym.ObservationWrapper[Array, Any, Any]):
    """The observation as one vector, followed by `action_masks()` if there is that method.

    `mask_at` are the places in it of the action mask, wherever that came from; None with no mask.
    """

    def __init__(self, env: Env, dtype: type[np.floating[Any]] = np.float32) -> None:
        super().__init__(env)
        seen, actions, flat = (
            env.observation_space,
            env.action_space,
            flatten(env).observation_space,
        )
        assert isinstance(flat, spaces.Box)
        self.dtype, self.is_box = dtype, isinstance(seen, spaces.Box)
        self.asks = has_mask(env) and not shows_mask(seen)
        self.mask_at: Array | None = None
        low, high = flat.low.astype(float), flat.high.astype(float)
        if self.asks:
            self.ask = env.get_wrapper_attr("action_masks")
            self.mask_at = len(low) + np.arange(spaces.flatdim(actions))
            low = np.pad(low, (0, len(self.mask_at)))
            high = np.pad(high, (0, len(self.mask_at)), constant_values=1)
        elif has_mask(env):
            assert isinstance(seen, spaces.Dict)
            keys = np.repeat(list(seen), [spaces.flatdim(part) for part in seen.values()])
            self.mask_at = np.flatnonzero(keys == MASK)
            self.check_mask(len(self.mask_at))
        self.observation_space = spaces.Box(low, high, dtype=np.float64)

    def check_mask(self, size: int) -> None:
        choices = spaces.flatdim(self.action_space)
        if size != choices:
            raise gym.error.Error(f"its action mask has {size} entries for {choices} choices")

    def observation(self, observation: Any) -> Array:
        flat = (
            observation if self.is_box else spaces.flatten(self.env.observation_space, observation)
        )
        if self.asks:
            mask = np.concatenate(list(self.ask()), axis=None)
            self.check_mask(len(mask))
            flat = np.concatenate([flat, mask], axis=None)
        return np.asarray(flat, self.dtype).reshape(-1)


class Compressed(Adapter):
    """Keeps bytes, and other numbers with wide bounds, from drowning the small ones beside them.

    They become sign(x) log(1 + |x|) / log 256. Dividing by the bound would instead hide the many
    that stay far inside it, such as a grid's codes.
    """

    WIDE = 16

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        space = env.observation_space
        assert isinstance(space, spaces.Box)
        size = np.maximum(np.abs(space.low), np.abs(space.high))
        is_new = env.get_wrapper_attr("env_format") >= 3
        self.wide = (size > self.WIDE) & (size < LOOSE) & is_new
        self.acts = self.wide.any()
        self.observation_space = spaces.Box(-np.inf, np.inf, space.shape)

    def encode(self, obs: Any, xp: Any = np) -> Any:
        if not self.acts:
            return obs
        compressed = xp.sign(obs) * xp.log1p(abs(obs)) / math.log(256)
        return xp.where(xp.asarray(self.wide), compressed, obs)


class Squash(gym.ObservationWrapper[Array, Any, Any]):
    """Flat observations of a size that suits a network, with no statistics to keep.

    A number whose bounds are at most 512 apart is mapped to [-1, 1]. Wider ones say little about
    its real size, so any other becomes sign(x) log(1 + |x|).
    """

    def __init__(self, env: Env) -> None:
        if shows_mask(env.observation_space) and not env.has_wrapper_attr("action_masks"):
            self.action_masks = lambda: self.mask  # or flattening would hide it
        super().__init__(env)
        space = flatten(env).observation_space
        assert isinstance(space, spaces.Box)
        self.space, self.observation_space = space, spaces.Box(-np.inf, np.inf, space.shape)
        self.map_bounds_within(256)

    def map_bounds_within(self, radius: float) -> None:
        margin = 0 if np.issubdtype(self.space.dtype, np.floating) else 0.5
        low = np.nan_to_num(self.space.low.astype(float), neginf=-1e30) - margin
        high = np.nan_to_num(self.space.high.astype(float), posinf=1e30) + margin
        self.bounded = (low < high) & (high - low <= 2 * radius)
        self.centre, self.radius = (high + low) / 2, np.where(self.bounded, (high - low) / 2, 1)

    def observation(self, observation: Any) -> Array:
        if shows_mask(self.env.observation_space):
            self.mask = observation[MASK]
        flat = np.asarray(spaces.flatten(self.env.observation_space, observation))
        squashed = np.sign(flat) * np.log1p(np.abs(flat.astype(float)))
        mapped = (flat - self.centre) / self.radius
        return np.asarray(np.where(self.bounded, mapped, squashed), np.float32)
