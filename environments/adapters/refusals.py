"""Which script takes which spaces, for the message that turns an environment away."""

from typing import Any, TypeGuard

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from environments.adapters.base import NO_BOUND, Env
from environments.adapters.masks import has_mask, options_of
from environments.adapters.own import own_spaces

MAX_GRID = 32  # an image with no longer side is a grid of codes, not a picture


def is_bounded(space: spaces.Space[Any]) -> TypeGuard[spaces.Box]:
    """Whether it is a `Box` whose bounds are real ones, and do not stand for "none"."""
    return isinstance(space, spaces.Box) and bool(np.abs([space.low, space.high]).max() < NO_BOUND)


def is_picture(space: spaces.Space[Any]) -> bool:
    """Whether it is too large an image for a network with no convolutions."""
    if not isinstance(space, spaces.Box):
        return False
    is_image = len(space.shape) == 3 or (len(space.shape) == 2 and space.dtype == np.uint8)
    return is_image and sum(side > MAX_GRID for side in space.shape) >= 2


def unsuitable(env: Env, needs: str) -> gym.error.Error:
    """The refusal of an environment, with the cure."""
    seen, actions = own_spaces(env)
    has = f"{type(seen).__name__} observations and {type(actions).__name__} actions"
    return gym.error.Error(f"this script needs {needs}, and it has {has}; {cure(env)}")


def cure(env: Env) -> str:
    seen, actions = own_spaces(env)
    if isinstance(seen, spaces.Dict) and {"image", "mission"} <= seen.keys():
        return "for MiniGrid, add --env-wrappers minigrid.wrappers:ImgObsWrapper"
    masked, is_box = has_mask(env), isinstance(actions, spaces.Box)
    chooses = options_of(actions) is not None
    if is_picture(seen) and is_box:
        return "use the recipe ppo_continuous, or give it Discrete actions and use ppo_atari.py"

    is_vector = seen.is_np_flattenable and not is_picture(seen)
    has_branches = is_bounded(actions) or (chooses and not isinstance(actions, spaces.Discrete))
    takers = {
        "ppo_vector.py": is_vector and (chooses or (is_box and not masked)),
        "sac_mujoco.py": is_vector and is_bounded(actions) and not masked,
        "dqn_factory.py": is_vector and chooses,
        "bdq_bipedal.py": is_vector and has_branches and not masked,
        "ppo_atari.py": len(seen.shape or ()) in (2, 3) and chooses and not masked,
    }
    scripts = " or ".join(script for script, takes in takers.items() if takes)
    return f"use {scripts}" if scripts else "adapt it with --env-wrappers"
