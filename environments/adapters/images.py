"""Games with images, as stacks of frames for the Atari scripts' networks."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers

from common.atari import atari_options, make_atari_game
from environments.adapters.actions import Levers, combinations
from environments.adapters.base import Adapter, Array, Env, Step, Wrapper
from environments.adapters.envs import Envs, VectorStep
from environments.adapters.holding import Hold
from environments.adapters.making import make, wrap
from environments.adapters.masks import has_mask, options_of
from environments.adapters.own import Own
from environments.adapters.refusals import MAX_GRID, is_bounded, unsuitable

SIDE = 84  # of a picture, as the network gets it
STACK = 4  # frames in an observation


class ImageEnvs(Envs):
    """`Envs` of `make_image_game`, with `info["life_lost"]` as `AtariEnvs` gives it."""

    def step(self, actions: Array) -> VectorStep:
        obs, rewards, terminated, truncated, info = super().step(actions)
        info["life_lost"] = np.array([raw.get(Lives.KEY, False) for raw in info["raw"]])
        return obs, rewards, terminated, truncated, info


def make_image_game(
    env_id: str,
    keywords: Mapping[str, Any],
    wrapper_names: Sequence[str],
    sticky_actions: float = 0.0,
    serve: bool = False,
    video: bool = False,
) -> Env:
    """One copy of any game with images and buttons. Only an Atari game skips frames, or serves."""
    options = atari_options(env_id, keywords, sticky_actions)
    if options is not None:
        game = wrap(make_atari_game(options, serve, video), wrapper_names)
        return stack_frames(as_frames(Lives(Own(game, env_id, keywords, wrapper_names))), "zero")

    env = as_frames(make_shown(env_id, keywords, wrapper_names, video))
    if sticky_actions:
        env = wrappers.StickyAction(env, sticky_actions)
    return stack_frames(env, "reset")


def make_steered_game(
    env_id: str,
    keywords: Mapping[str, Any],
    wrapper_names: Sequence[str],
    skip_frames: int = 1,
    video: bool = False,
) -> Env:
    """One copy of a game with images and continuous actions, each held for `skip_frames`."""
    env = make_shown(env_id, keywords, wrapper_names, video)
    if not is_image(env.observation_space) or not is_bounded(env.action_space):
        raise unsuitable(env, "images (a Box with 2 or 3 axes) and Box actions with real bounds")
    env = Levers(Hold(env, skip_frames))
    return env if is_stacked(env) else stack_frames(Frames(env), "reset")


def make_shown(
    env_id: str, keywords: Mapping[str, Any], wrapper_names: Sequence[str], video: bool
) -> Env:
    try:
        return make(env_id, keywords, wrapper_names, "rgb_array" if video else None)
    except gym.error.UnsupportedMode:
        return ShowObservation(make(env_id, keywords, wrapper_names))


def is_image(screen: spaces.Space[Any]) -> bool:
    return isinstance(screen, spaces.Box | spaces.MultiBinary) and len(screen.shape) in (2, 3)


def as_frames(env: Env) -> Env:
    """Observations as (planes, height, width), and buttons that count from 0."""
    if not is_image(env.observation_space) or options_of(env.action_space) is None or has_mask(env):
        raise unsuitable(env, "images (a Box with 2 or 3 axes) and discrete actions with no mask")
    return Buttons(env) if is_stacked(env) else Frames(Buttons(env))


def is_stacked(env: Env) -> bool:
    """A layer that sets `is_stacked` gives (planes, height, width), ready for the network."""
    return env.has_wrapper_attr("is_stacked") and bool(env.get_wrapper_attr("is_stacked"))


def stack_frames(env: Env, padding: str) -> Env:
    """The planes of the last frames, oldest first."""
    if is_stacked(env):
        return env
    assert env.observation_space.shape
    planes, height, width = env.observation_space.shape
    env = wrappers.FrameStackObservation(env, STACK, padding_type=padding)
    return wrappers.ReshapeObservation(env, (STACK * planes, height, width))


def planes_last(image: Array) -> Array:
    """(height, width, planes). Of the first and last axis, planes are the one of 1 or 3, or else
    the one beside a square, or else the shorter."""
    if image.ndim == 2:
        return image[..., None]
    first, middle, last = image.shape
    if last in (1, 3) or first in (1, 3):
        come_first = last not in (1, 3)
    elif middle in (first, last):
        come_first = first != middle
    else:
        come_first = first < last
    return image.transpose(1, 2, 0) if come_first else image


class Frames(gym.ObservationWrapper[Array, Any, Array]):
    """A grid keeps its size, and a picture becomes 84 x 84. Both keep their planes and values.

    They are float32, unless they are bytes that need no averaging, which could round them away.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        screen = env.observation_space
        assert screen.shape
        height, width, planes = planes_last(np.empty(screen.shape)).shape
        is_grid = max(height, width) <= MAX_GRID
        self.size = (height, width) if is_grid else (SIDE, SIDE)
        shape = (planes, *self.size)
        if screen.dtype == np.uint8 and max(height, width) <= SIDE:
            self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        else:
            self.observation_space = spaces.Box(-np.inf, np.inf, shape, np.float32)

    def observation(self, observation: Array) -> Array:
        image = planes_last(np.asarray(observation))
        is_cast = self.observation_space.dtype == np.uint8 and image.dtype != np.uint8
        if is_cast and not np.array_equal(image, image.clip(0, 255).round()):
            raise gym.error.Error("its space says uint8, but its values are not bytes; say float32")
        planes = image.astype(self.observation_space.dtype).transpose(2, 0, 1)
        if planes.shape[1:] == self.size:
            return planes
        return np.stack([cv2.resize(x, self.size, interpolation=cv2.INTER_AREA) for x in planes])


class Buttons(Adapter):
    """One `Discrete` action that counts from 0. Several choices give all their combinations."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        space, options = env.action_space, options_of(env.action_space)
        assert options
        table = options[0] + combinations(options[1])
        self.table = table.astype(space.dtype).reshape(len(table), *(space.shape or ()))
        self.action_space = spaces.Discrete(len(table))

    def decode(self, action: Any, xp: Any = np) -> Any:
        return xp.asarray(self.table)[action]


class Lives(Wrapper):
    """Says in the info whether a step of an Atari game took a life."""

    KEY = "_life_lost"

    def step(self, action: Any) -> Step:
        ale = self.env.get_wrapper_attr("ale")
        before = ale.lives()
        obs, reward, terminated, truncated, info = self.env.step(action)
        is_lost = 0 < ale.lives() < before or (terminated and before > 0)
        return obs, reward, terminated, truncated, info | {self.KEY: is_lost}


class ShowObservation(gym.ObservationWrapper[Array, Any, Array]):
    """Renders a game that cannot draw itself as its latest observation."""

    def observation(self, observation: Array) -> Array:
        self.latest = observation
        return observation

    def render(self) -> Any:
        image = planes_last(np.asarray(self.latest, float))
        if image.shape[2] != 3:
            image = image[..., :1].repeat(3, axis=2)
        return (255 * (image - image.min()) / (np.ptp(image) or 1)).astype(np.uint8)
