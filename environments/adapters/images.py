"""Images that are not Atari's, as stacks of frames for the same networks."""

from collections.abc import Callable
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers

from environments.adapters.base import HUGE, Adapter, Array, Env
from environments.adapters.making import unsuitable
from environments.adapters.observations import has_mask

OBS_SHAPE = (4, 84, 84)
MAX_GRID = 32  # an image with no longer side is a grid of codes, not a picture
WIDEST = 1e5  # bounds that are further apart cannot be those of pixels
TIGHTEN = "give it its true bounds, or use trpo_mpi.py --agent ppo, which needs none"


def make_image_game(
    make: Callable[..., Env], sticky_actions: float, video: bool, keep_grids: bool
) -> Env:
    """One copy of what `make` makes, with no frame skip."""
    try:
        env = make(render_mode="rgb_array" if video else None)
    except gym.error.UnsupportedMode:
        env = make()
    env = as_frames(env, keep_grids, show=video and env.render_mode != "rgb_array")
    if sticky_actions:
        env = wrappers.StickyAction(env, sticky_actions)
    return stack_frames(env, padding="reset")


def stack_frames(env: Env, padding: str) -> Env:
    """The planes of the last four frames, oldest first."""
    assert env.observation_space.shape
    planes, height, width = env.observation_space.shape
    env = wrappers.FrameStackObservation(env, OBS_SHAPE[0], padding_type=padding)
    return wrappers.ReshapeObservation(env, (OBS_SHAPE[0] * planes, height, width))


def as_frames(env: Env, keep_grids: bool = False, show: bool = False) -> Env:
    """Observations as `uint8` (planes, height, width), and buttons that count from 0."""
    screen, buttons = env.observation_space, env.action_space
    if isinstance(screen, spaces.MultiBinary):
        screen = spaces.Box(0, 1, screen.shape, np.uint8)
    is_image = isinstance(screen, spaces.Box) and len(screen.shape) in (2, 3)
    if not is_image or not isinstance(buttons, spaces.Discrete) or has_mask(env):
        raise unsuitable(env, "images (a Box with 2 or 3 axes) and Discrete actions with no mask")
    assert isinstance(screen, spaces.Box)
    env = image = Bytes(Buttons(env, buttons), screen, keep_grids)
    if show:
        env = ShowObservation(env)

    def to_planes(pixels: Array) -> Array:
        if not image.is_grid:
            pixels = cv2.resize(pixels, OBS_SHAPE[1:], interpolation=cv2.INTER_AREA)
            if image.is_rgb:
                pixels = (pixels * [0.2125, 0.7154, 0.0721]).sum(-1).astype(np.uint8)  # BT.709
        return np.atleast_3d(pixels).transpose(2, 0, 1)

    assert env.observation_space.shape
    shape = to_planes(np.zeros(env.observation_space.shape, np.uint8)).shape
    return wrappers.TransformObservation(env, to_planes, spaces.Box(0, 255, shape, np.uint8))


class Buttons(Adapter):
    def __init__(self, env: Env, buttons: spaces.Discrete) -> None:
        super().__init__(env)
        self.start, self.action_space = int(buttons.start), spaces.Discrete(buttons.n)

    def decode(self, action: Any, xp: Any = np) -> Any:
        return action + self.start


class Bytes(gym.ObservationWrapper[Array, Any, Array]):
    """Any image as `uint8` (height, width, planes).

    A grid's whole numbers keep their differences. Other values are mapped from their bounds.
    """

    def __init__(self, env: Env, screen: spaces.Box, keep_grids: bool) -> None:
        super().__init__(env)
        shape, is_new = np.atleast_3d(screen.low).shape, env.get_wrapper_attr("env_format") >= 3
        self.planes_first = len(screen.shape) == 3 and has_planes_first(shape)
        if self.planes_first:
            shape = (*shape[1:], shape[0])
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.is_grid = keep_grids and max(shape[:2]) <= MAX_GRID
        # Three planes that come first are as often a stack of grey frames.
        self.is_rgb = shape[2] == 3 and not (self.planes_first and is_new)
        self.blanks = 0 if is_new else None  # images in a row that rounding has wiped out

        low, high = float(screen.low.min()), float(screen.high.max())
        are_codes = self.is_grid and not np.issubdtype(screen.dtype, np.floating)
        if (screen.dtype == np.uint8 and not is_new) or (are_codes and not -255 <= low < 0):
            self.low, self.scale = 0.0, 1.0
        elif are_codes:
            self.low, self.scale = low, 1.0
        elif screen.is_bounded() and 0 < high - low < (WIDEST if is_new else HUGE):
            self.low, self.scale = low, 255 / (high - low)
        else:
            raise gym.error.Error(
                f"its image needs finite bounds that fit it, not {low:g} to {high:g}; {TIGHTEN}"
            )

    def observation(self, observation: Array) -> Array:
        if observation.dtype != np.uint8 or (self.low, self.scale) != (0, 1):
            if not np.isfinite(observation).all():
                raise FloatingPointError("the environment gave a non-finite observation")
            levels = np.rint((observation - self.low) * self.scale)
            if levels.min() < 0 or levels.max() > 255:
                raise gym.error.Error("an observation is out of its bounds, or has over 256 codes")
            if self.blanks is not None and self.scale != 1 and np.ptp(observation) > 0:
                self.count_blank(np.ptp(observation) * self.scale < 2)
            observation = levels.astype(np.uint8)
        return observation.transpose(1, 2, 0) if self.planes_first else np.atleast_3d(observation)

    def count_blank(self, is_blank: bool) -> None:
        """Bounds can be loose without being huge. One image that survives settles the matter."""
        self.blanks = (self.blanks or 0) + 1 if is_blank else None
        if self.blanks == 64:
            raise gym.error.Error(f"within its bounds, each image is one shade of grey; {TIGHTEN}")


def has_planes_first(shape: tuple[int, ...]) -> bool:
    """Of the first and last axis, planes are the one of 1 or 3, or else the one beside a square,
    or else the shorter."""
    first, middle, last = shape
    if last in (1, 3) or first in (1, 3):
        return last not in (1, 3)
    if middle in (first, last):
        return first != middle
    return first < last


class ShowObservation(gym.ObservationWrapper[Array, Any, Array]):
    """Renders a game that cannot draw itself as its latest observation."""

    def observation(self, observation: Array) -> Array:
        has_many_planes = observation.shape[2:] not in ((), (3,))
        self.screen = observation[..., 0] if has_many_planes else observation
        return observation

    def render(self) -> Any:
        return self.screen
