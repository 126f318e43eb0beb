"""Finds an action mask under any wrappers, and sees that it is obeyed."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from environments.adapters.base import Array, Env, Step, Wrapper, layers, splice

MASK = "action_mask"
ADVICE = "a wrapper that changes actions needs its own action_masks(), or action_masks = None"


def options_of(space: spaces.Space[Any]) -> tuple[Array, Array] | None:
    """Each choice's first option and number of options, or None if `space` is not of choices."""
    if isinstance(space, spaces.Discrete):
        return np.ravel(space.start), np.ravel(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.ravel(), space.nvec.ravel()
    if isinstance(space, spaces.MultiBinary):
        switches = spaces.flatdim(space)
        return np.zeros(switches, int), np.full(switches, 2)
    return None


def shows_mask(space: spaces.Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and MASK in space.spaces


def mask_is_in_observation(env: Env) -> bool:
    """Whether it has a mask of the right size there. A stack of several will not do."""
    seen, options = env.observation_space, options_of(env.action_space)
    if not (isinstance(seen, spaces.Dict) and shows_mask(seen) and options):
        return False
    return bool(spaces.flatdim(seen[MASK]) == options[1].sum())


def has_mask(env: Env) -> bool:
    """Whether any layer says which actions are legal, and none above it has declined."""
    for layer in layers(env):
        if getattr(layer, "action_masks", "absent") is None:
            return False
        is_passed_on = isinstance(layer, gym.Wrapper) and shows_mask(layer.env.observation_space)
        brings_one = shows_mask(layer.observation_space) and not is_passed_on
        if brings_one or hasattr(layer, "action_masks"):
            return True
    return False


def keep_masks(env: Env) -> Env:
    """`env`, with its mask in `action_masks()` wherever that came from."""
    if not has_mask(env):
        return env
    sources = [x for x in layers(env) if hasattr(x, "action_masks") or mask_is_in_observation(x)]
    if not sources or options_of(env.action_space) is None:
        raise gym.error.Error("its action mask needs discrete actions, and an entry for each")
    outermost, innermost = sources[0], sources[-1]
    if outermost.action_space != env.action_space:
        raise gym.error.Error(f"its action mask is for other actions; {ADVICE}")
    env = splice(env, outermost, Masked)
    if innermost is not outermost and options_of(innermost.action_space):
        env = splice(env, innermost, Masked)  # what lies between may repeat or replace actions
    return env


class Masked(Wrapper):
    """Gives the mask of the layer below as one vector, and refuses an action that it forbids."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        options = options_of(env.action_space)
        assert options
        self.first, self.sizes = options
        self.offsets = np.cumsum(self.sizes) - self.sizes  # where each choice's entries begin
        self.reads_observation = mask_is_in_observation(env)

    def __getattr__(self, name: str) -> Any:
        """The wrapper above was written for the layer below, and may read its attributes."""
        if name.startswith("_") or name in ("env", "state_dict"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def action_masks(self) -> Array:
        if self.reads_observation:
            given = self.latest[MASK]
        else:
            given = self.env.get_wrapper_attr("action_masks")()
        mask: Array = np.concatenate(list(given), axis=None)
        if len(mask) != self.sizes.sum():
            problem = f"has {len(mask)} entries for {self.sizes.sum()} choices"
            raise gym.error.Error(f"its action mask {problem}")
        return mask

    def allows(self, action: Any) -> bool:
        """A choice with no legal option counts as unmasked."""
        mask = self.action_masks() != 0
        is_told = np.logical_or.reduceat(mask, self.offsets)
        is_legal = mask[self.offsets + np.ravel(action).astype(int) - self.first]
        return bool((is_legal | ~is_told).all())

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.latest, info = self.env.reset(seed=seed, options=options)
        return self.latest, info

    def step(self, action: Any) -> Step:
        if not self.allows(action):
            raise gym.error.Error(f"action {action} is against its action mask; {ADVICE}")
        self.latest, reward, terminated, truncated, info = self.env.step(action)
        return self.latest, reward, terminated, truncated, info
