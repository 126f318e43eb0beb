"""Observations that are not just an image, for the learners that need one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from environments.adapters.base import Array, Env
from environments.adapters.images import as_frames, stack_frames
from environments.adapters.making import make
from environments.adapters.masks import has_mask
from environments.adapters.observations import flatten
from environments.adapters.refusals import MAX_GRID


class AsGrid(gym.ObservationWrapper[Array, Any, Array]):
    """A small vector, or a one-hot code, as an image of one row. Name it in --env-wrappers."""

    def __init__(self, env: Env) -> None:
        super().__init__(flatten(env))
        flat = self.env.observation_space
        assert isinstance(flat, spaces.Box)
        if flat.low.size > MAX_GRID:
            raise gym.error.Error(f"AsGrid takes up to {MAX_GRID} numbers, not {flat.low.size}")
        self.observation_space = spaces.Box(
            flat.low[None], flat.high[None], dtype=flat.low.dtype.type
        )

    def observation(self, observation: Array) -> Array:
        return observation[None]


class OnlyImage(gym.ObservationWrapper[Array, Any, Any]):
    """The one image of a `Dict` observation. The other parts wait in `others`."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        parts = (
            env.observation_space.spaces if isinstance(env.observation_space, spaces.Dict) else {}
        )
        images = [key for key, part in parts.items() if len(part.shape or ()) in (2, 3)]
        if len(images) != 1:
            raise gym.error.Error(f"needs a Dict observation with one image, not {len(images)}")
        self.key, self.observation_space = images[0], parts[images[0]]
        self.other_spaces = {key: part for key, part in parts.items() if key != self.key}

    def observation(self, observation: Any) -> Any:
        self.others = observation
        return observation[self.key]


class MixedBox(spaces.Box):
    """Rows that hold a stack of frames of `image_shape`, and then other numbers."""

    def __init__(self, image_shape: tuple[int, ...], numbers: int, dtype: Any) -> None:
        super().__init__(-np.inf, np.inf, (math.prod(image_shape) + numbers,), dtype)
        self.image_shape = image_shape


class ImageAndVector(gym.ObservationWrapper[Array, Any, Array]):
    """A `Dict` as one vector: the image's stack of frames, of `image_shape`, and then the rest.

    Parts that are not numbers, such as the text of a mission, are left out.
    """

    def __init__(self, env: Env, sticky_actions: float) -> None:
        if has_mask(env):
            raise gym.error.Error("this script cannot obey an action mask; use ppo_vector.py")
        self.image = OnlyImage(env)
        frames = as_frames(self.image)
        if sticky_actions:
            frames = gym.wrappers.StickyAction(frames, sticky_actions)
        super().__init__(stack_frames(frames, padding="reset"))
        numbers = spaces.Box | spaces.Discrete | spaces.MultiBinary | spaces.MultiDiscrete
        parts = self.image.other_spaces.items()
        self.rest = spaces.Dict([(key, part) for key, part in parts if isinstance(part, numbers)])
        if not self.rest:
            raise gym.error.Error(
                "its observation has no numbers beside the image; use ppo_atari.py"
            )
        self.image_shape = self.env.observation_space.shape
        assert self.image_shape
        dtypes = [part.dtype for part in self.rest.values() if isinstance(part, spaces.Box)]
        self.dtype = np.result_type(np.float32, *dtypes).type  # float64 where digits would be lost
        self.observation_space = MixedBox(self.image_shape, spaces.flatdim(self.rest), self.dtype)

    def observation(self, observation: Array) -> Array:
        rest = spaces.flatten(self.rest, self.image.others)
        return np.concatenate([observation, np.asarray(rest)], axis=None, dtype=self.dtype)


def make_mixed_game(
    env_id: str,
    keywords: Mapping[str, Any],
    wrapper_names: Sequence[str],
    sticky_actions: float = 0.0,
    video: bool = False,
) -> Env:
    """One copy of a game whose observation is a `Dict` of an image and numbers."""
    env = make(env_id, keywords, wrapper_names, "rgb_array" if video else None)
    return ImageAndVector(env, sticky_actions)
