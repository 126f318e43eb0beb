"""Observations as one vector."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from environments.adapters.base import Array, Env, find
from environments.adapters.masks import MASK, Masked, keep_masks, mask_is_in_observation
from environments.adapters.refusals import is_picture, unsuitable


def flatten(env: Env) -> Env:
    """Observations as one vector. A `Discrete` part becomes one-hot."""
    space = env.observation_space
    if isinstance(space, spaces.Box):
        is_flat = len(space.shape) == 1
        return env if is_flat else gym.wrappers.ReshapeObservation(env, (space.low.size,))
    try:
        spaces.flatdim(space)
    except (ValueError, NotImplementedError) as error:
        raise unsuitable(env, "observations of numbers, and of one size") from error
    return gym.wrappers.FlattenObservation(env)


class Flat(gym.ObservationWrapper[Array, Any, Any]):
    """The observation as one vector, followed by the action mask if that is not a part of it.

    It is float64 where float32 would lose digits. `mask_at` are the places of the mask in it.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(keep_masks(env))
        seen, flat = env.observation_space, flatten(env).observation_space
        if is_picture(seen):
            raise unsuitable(env, "vectors, not pictures")
        assert isinstance(flat, spaces.Box)
        self.dtype, size = np.result_type(flat.dtype, np.float32), flat.low.size
        self.is_box = isinstance(seen, spaces.Box)

        self.masks = find(self.env, Masked)
        self.appends_mask = self.masks is not None and not mask_is_in_observation(env)
        self.mask_at: Array | None = None
        if self.masks and self.appends_mask:
            self.mask_at = size + np.arange(self.masks.sizes.sum())
            size += len(self.mask_at)
        elif self.masks and isinstance(seen, spaces.Dict):
            keys = np.repeat(list(seen), [spaces.flatdim(part) for part in seen.values()])
            self.mask_at = np.flatnonzero(keys == MASK)
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), self.dtype.type)

    def observation(self, observation: Any) -> Array:
        if not self.is_box:
            observation = spaces.flatten(self.env.observation_space, observation)
        if self.masks and self.appends_mask:
            observation = np.concatenate([observation, self.masks.action_masks()], axis=None)
        return np.asarray(observation, self.dtype).reshape(-1)


class Squash(gym.ObservationWrapper[Array, Any, Any]):
    """Flat observations of a size that suits a network, with no statistics to keep.

    A number whose bounds are at most `widest` apart is mapped to [-1, 1]. Wider ones say little
    about its real size, so any other becomes sign(x) log(1 + |x|).
    """

    def __init__(self, env: Env, widest: float = 512) -> None:
        super().__init__(env)
        space = flatten(env).observation_space
        assert isinstance(space, spaces.Box)
        self.observation_space = spaces.Box(-np.inf, np.inf, space.shape)
        margin = 0 if np.issubdtype(space.dtype, np.floating) else 0.5
        low = np.nan_to_num(space.low.astype(float), neginf=-1e30) - margin
        high = np.nan_to_num(space.high.astype(float), posinf=1e30) + margin
        self.bounded = (low < high) & (high - low <= widest)
        self.centre, self.radius = (high + low) / 2, np.where(self.bounded, (high - low) / 2, 1)

    def observation(self, observation: Any) -> Array:
        flat = np.asarray(spaces.flatten(self.env.observation_space, observation))
        squashed = np.sign(flat) * np.log1p(np.abs(flat.astype(float)))
        mapped = (flat - self.centre) / self.radius
        return np.asarray(np.where(self.bounded, mapped, squashed), np.float32)
