"""An environment's actions, in the form in which each kind of learner gives them.

All of these go over `Flat`. One that obeys an action mask sets `masked`, and ends each observation
with a 1 for each legal choice and a 0 for each other.
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from environments.adapters.base import NO_BOUND, Adapter, Array, Env
from environments.adapters.masks import has_mask, options_of
from environments.adapters.own import own_spaces
from environments.adapters.refusals import unsuitable

MAX_JOINT_ACTIONS = 1024


def centre_and_radius(space: spaces.Space[Any]) -> tuple[Array, Array]:
    """`centre + radius * x` maps [-1, 1] to a `Box`. With one bound, it maps to beside that.

    Whole numbers get half a unit more at each end, so that rounding gives all an equal part.
    """
    assert isinstance(space, spaces.Box)
    margin = 0 if np.issubdtype(space.dtype, np.floating) else 0.5
    low, high = space.low.astype(float) - margin, space.high.astype(float) + margin
    has_low = space.bounded_below & (low > -NO_BOUND)
    has_high = space.bounded_above & (high < NO_BOUND)
    low = np.where(has_low, low, np.where(has_high, high - 2, -1))
    high = np.where(has_high, high, low + 2)
    return np.asarray((high + low) / 2), np.asarray((high - low) / 2)


class Levers(Adapter):
    """Takes an action as a row of numbers, which it clips to the bounds, and rounds if need be.

    Its own action space is that row: a `Box`, or a `MultiDiscrete` for choices.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        space, options = env.action_space, options_of(env.action_space)
        if has_mask(env) or not (options or isinstance(space, spaces.Box)):
            raise unsuitable(env, "actions that are numbers, with no mask")
        self.shape, self.dtype = space.shape or (), np.dtype(space.dtype)
        if options:
            first, sizes = options
            self.low, self.high = first.astype(self.dtype), (first + sizes - 1).astype(self.dtype)
            self.action_space = spaces.MultiDiscrete(sizes, start=first)
        elif isinstance(space, spaces.Box):
            self.low, self.high = space.low.ravel(), space.high.ravel()
            self.action_space = spaces.Box(self.low, self.high, dtype=self.dtype.type)

    def decode(self, action: Any, xp: Any = np) -> Any:
        low, high = xp.asarray(self.low), xp.asarray(self.high)
        if self.dtype.kind != "f":
            action = action.round()
        action = xp.asarray(xp.minimum(xp.maximum(action, low), high), dtype=low.dtype)
        if len(self.shape) == 1:  # the usual case, on every step
            return action
        return action.reshape(action.shape[:-1] + self.shape)


class Choices(Adapter):
    """`Discrete`, `MultiDiscrete` or `MultiBinary` actions, as a row of choices of one size that
    count from 0. A smaller choice is filled up with options that are never legal."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        space, options = env.action_space, options_of(env.action_space)
        if options is None:
            raise unsuitable(env, "Discrete, MultiDiscrete or MultiBinary actions")
        self.shape, self.sizes = space.shape or (), options[1]
        self.start = options[0].astype(space.dtype).reshape(self.shape)
        self.first = self.start[()]
        self.exists = np.arange(self.sizes.max()) < self.sizes[:, None]  # (choices, options)

        mask_at = env.get_wrapper_attr("mask_at")
        self.has_mask, self.mask_at = mask_at is not None, np.zeros(self.exists.shape, dtype=int)
        if self.has_mask:
            self.mask_at[self.exists] = mask_at
        self.masked = self.has_mask or not self.exists.all()
        self.size = spaces.flatdim(env.observation_space)
        self.dtype = np.dtype(env.observation_space.dtype).type
        width = self.size + self.masked * self.exists.size
        self.observation_space = spaces.Box(-np.inf, np.inf, (width,), self.dtype)
        self.action_space = spaces.MultiDiscrete(np.full(len(self.sizes), self.sizes.max()))

    def legal(self, obs: Any, xp: Any) -> Any:
        """(..., choices, options). Where none is, as often in a last observation, all are."""
        exists, entries = xp.asarray(self.exists), obs[..., xp.asarray(self.mask_at)]
        legal = (entries != 0) & exists
        is_told = legal.any(-1)[..., None] & self.has_mask
        return (legal & is_told) | (exists & ~is_told)  # ONNX Runtime has no `where` for booleans

    def encode(self, obs: Any, xp: Any = np) -> Any:
        if not self.masked:
            return obs
        mask = self.legal(obs, xp).reshape((*obs.shape[:-1], self.exists.size))
        return xp.concat([obs, xp.asarray(mask, dtype=obs.dtype)], axis=-1)

    def decode(self, action: Any, xp: Any = np) -> Any:
        if xp is np and action.ndim == 1 and not self.shape:  # the usual case, on every step
            return self.start.dtype.type(action[0] + self.first)
        start = xp.asarray(self.start)
        action = action.reshape((*action.shape[:-1], *self.shape)) + start
        return xp.asarray(action, dtype=start.dtype)[()]


def combinations(sizes: Array) -> Array:
    """(combinations, choices), so that a learner can count several choices as one."""
    count = math.prod(sizes.tolist())
    if count > MAX_JOINT_ACTIONS and len(sizes) > 1:
        problem = f"its choices make {count} combinations, over {MAX_JOINT_ACTIONS}"
        raise gym.error.Error(f"{problem}; ppo_vector.py and bdq_bipedal.py learn them apart")
    return np.indices(sizes.tolist()).reshape(len(sizes), count).T


class Team(Choices):
    """Observations (agents, numbers), and one choice for each agent.

    It is a team if the observation has a row for each of several choices of one size, unless `team`
    declines. Otherwise it is one agent, whose actions are all the combinations.
    """

    def __init__(self, env: Env, team: bool) -> None:
        super().__init__(env)
        seen, space = own_spaces(env)
        rows = seen.shape if isinstance(seen, spaces.Box) else ()
        is_team = team and len(rows) > 1 and rows[:1] == space.shape and self.exists.all()
        self.agents, self.options = self.exists.shape
        self.picks = None
        if self.agents > 1 and not is_team:
            self.picks = combinations(self.sizes)
            self.agents, self.options = 1, len(self.picks)
        # Each agent is told which one it is, as in the VDN paper. Otherwise two that share a cell
        # see the same, and one greedy network keeps them together for the rest of the episode.
        self.roles = np.eye(self.agents, self.agents if self.agents > 1 else 0, dtype=self.dtype)
        self.masked = self.has_mask
        if env.get_wrapper_attr("appends_mask"):
            self.size -= int(self.sizes.sum())
        width = self.size // self.agents + self.roles.shape[1] + self.masked * self.options
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.agents, width), self.dtype)
        self.action_space = spaces.MultiDiscrete([self.options] * self.agents)

    def encode(self, obs: Any, xp: Any = np) -> Any:
        if self.agents == 1 and not self.masked:
            return obs[..., None, :]
        batch, size = obs.shape[:-1], self.size
        parts = [obs[..., :size].reshape((*batch, self.agents, size // self.agents))]
        if self.agents > 1:
            parts.append(xp.broadcast_to(xp.asarray(self.roles), (*batch, *self.roles.shape)))
        if self.masked:
            legal = self.legal(obs, xp)
            if self.picks is not None:  # a combination is legal if each of its parts is
                choices = xp.asarray(np.arange(len(self.sizes)))
                legal = legal[..., choices, xp.asarray(self.picks)].all(-1)[..., None, :]
            parts.append(xp.asarray(legal, dtype=obs.dtype))
        return xp.concat(parts, axis=-1)

    def decode(self, action: Any, xp: Any = np) -> Any:
        if self.picks is not None:
            action = xp.asarray(self.picks)[action[..., 0]]
        return super().decode(action, xp)
