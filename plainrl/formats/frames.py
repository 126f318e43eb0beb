"""Wrappers that show images as older formats did: as bytes, and pictures in grey.

Resumed runs have these names in their --env-wrappers, so the names must stay.
"""

from functools import partial
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
from gymnasium import spaces

from environments.adapters.base import Array, Env
from environments.adapters.images import SIDE, planes_last, stack_frames
from environments.adapters.refusals import MAX_GRID
from plainrl.formats.views import HUGE

GREY = [0.2125, 0.7154, 0.0721]  # BT.709


class Bytes(gym.ObservationWrapper[Array, Any, Array]):
    """One frame as `uint8`: a grid as (planes, height, width), a picture as (84, 84, planes).

    A grid's whole numbers keep their differences. Other values are mapped from their bounds.
    """

    def __init__(self, env: Env, view: int) -> None:
        super().__init__(env)
        screen = env.observation_space
        if isinstance(screen, spaces.MultiBinary):
            screen = spaces.Box(0, 1, screen.shape, np.uint8)
        if not isinstance(screen, spaces.Box) or len(screen.shape) not in (2, 3):
            raise gym.error.Error("this run needs images (a Box with 2 or 3 axes)")
        height, width, planes = planes_last(screen.low).shape
        has_planes_first = len(screen.shape) == 3 and screen.shape != (height, width, planes)
        is_atari = hasattr(env.unwrapped, "ale")
        self.is_grid = view > 1 and max(height, width) <= MAX_GRID and not is_atari
        # Format 3 took three planes that come first for a stack of grey frames.
        self.is_rgb = planes == 3 and not (has_planes_first and view == 3)

        low, high = float(screen.low.min()), float(screen.high.max())
        are_codes = self.is_grid and not np.issubdtype(screen.dtype, np.floating)
        if (screen.dtype == np.uint8 and view < 3) or (are_codes and not -255 <= low < 0):
            self.low, self.scale = 0.0, 1.0
        elif are_codes:
            self.low, self.scale = low, 1.0
        elif screen.is_bounded() and 0 < high - low < HUGE:
            self.low, self.scale = low, 255 / (high - low)
        else:
            raise gym.error.Error(f"this run needs an image with bounds, not {low:g} to {high:g}")

        shape = (planes, height, width)
        if not self.is_grid:
            shape = (SIDE, SIDE, 1 if self.is_rgb else planes)
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        is_plain = screen.dtype == np.uint8 and (self.low, self.scale) == (0, 1)
        self.changes_nothing = is_plain and (height, width, planes) == shape and not self.is_grid

    def observation(self, observation: Array) -> Array:
        if not np.isfinite(observation).all():
            raise FloatingPointError("the environment gave a non-finite observation")
        levels = np.rint((observation - self.low) * self.scale)
        if levels.min() < 0 or levels.max() > 255:
            raise gym.error.Error("an observation is out of its bounds, or has over 256 codes")
        image = planes_last(levels.astype(np.uint8))
        if self.is_grid:
            return image.transpose(2, 0, 1)
        image = cv2.resize(image, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
        if self.is_rgb:
            image = (image * GREY).sum(-1).astype(np.uint8)
        return np.atleast_3d(image)


def frames(env: Env, view: int) -> Env:
    """A grid is stacked here, because `Codes` standardises each place in the stack by itself."""
    image = Bytes(env, view)
    if not image.is_grid:
        return image
    stack: Any = stack_frames(image, "reset")
    stack.is_stacked = True
    stacked: Env = stack
    return stacked


frames_of_format_1 = partial(frames, view=1)
frames_of_format_2 = partial(frames, view=2)
frames_of_format_3 = partial(frames, view=3)


class Codes(gym.wrappers.NormalizeObservation[Any, Any]):
    """What the network itself used to do to a stack of grids, with the statistics that it kept."""

    def observation(self, observation: Any) -> Any:
        if self.update_running_mean:
            self.obs_rms.update(np.array([observation], np.float32))
        standard = (observation - self.obs_rms.mean) / np.sqrt(self.obs_rms.var + 0.01)
        return np.asarray(255 * np.arcsinh(standard), np.float32)  # the network divides by 255
