"""An environment's actions, in the form in which each kind of learner gives them.

All of these go over `Flat`. One that obeys an action mask sets `masked`, and ends each observation
with a 1 for each legal choice and a 0 for each other.
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from environments.adapters.base import HUGE, LOOSE, Adapter, Array, Env
from environments.adapters.making import own_spaces, unsuitable

MAX_JOINT_ACTIONS = 1024


# ---- Continuous ----


def centre_and_radius(space: spaces.Box, no_bound: float) -> tuple[Array, Array]:
    """`centre + radius * x` maps [-1, 1] to the bounds. With one bound, it maps to beside that.

    Whole numbers get half a unit more at each end, so that rounding gives all an equal part.
    """
    margin = 0 if np.issubdtype(space.dtype, np.floating) else 0.5
    low, high = space.low.astype(float) - margin, space.high.astype(float) + margin
    has_low = space.bounded_below & (low > -no_bound)
    has_high = space.bounded_above & (high < no_bound)
    low = np.where(has_low, low, np.where(has_high, high - 2, -1))
    high = np.where(has_high, high, low + 2)
    return np.asarray((high + low) / 2), np.asarray((high - low) / 2)


class ActionMap:
    """From a Gaussian policy's flat actions, which lie round [-1, 1], to a `Box`.

    Without `rescale` they are only clipped. Without `round`, integers are not made whole.
    """

    def __init__(
        self, space: spaces.Box, rescale: bool = True, round: bool = True, no_bound: float = HUGE
    ) -> None:
        self.space, self.low, self.high = space, space.low, space.high
        centre, radius = centre_and_radius(space, no_bound)
        self.centre: Array = centre if rescale else np.zeros_like(centre)
        self.radius: Array = radius if rescale else np.ones_like(radius)
        self.whole = round and not np.issubdtype(space.dtype, np.floating)
        self.only_clips = not self.whole and not self.centre.any() and (self.radius == 1).all()

    def __call__(self, action: Any, xp: Any = np) -> Any:
        if self.only_clips and xp is np and self.low.ndim == 1:  # the usual case, on every step
            return np.minimum(np.maximum(action, self.low), self.high)
        action = action.reshape((*action.shape[:-1], *self.low.shape))
        if not self.only_clips:
            action = xp.asarray(self.centre) + xp.asarray(self.radius) * action
            action = action.round() if self.whole else action
        clipped = xp.minimum(xp.maximum(action, xp.asarray(self.low)), xp.asarray(self.high))
        return clipped if self.only_clips else xp.asarray(clipped, dtype=xp.asarray(self.low).dtype)


class Levers(Adapter):
    """`Box` actions for a Gaussian policy: see `ActionMap`."""

    def __init__(self, env: Env, rescale: bool) -> None:
        super().__init__(env)
        space, env_format = env.action_space, env.get_wrapper_attr("env_format")
        if not isinstance(space, spaces.Box) or env.get_wrapper_attr("mask_at") is not None:
            raise unsuitable(env, "Discrete or MultiDiscrete actions, or a Box with no mask")
        no_bound = LOOSE if env_format >= 3 else HUGE
        self.map = ActionMap(space, rescale and env_format > 1, env_format > 1, no_bound)
        self.action_space = spaces.Box(-np.inf, np.inf, (space.low.size,))

    def decode(self, action: Any, xp: Any = np) -> Any:
        return self.map(action, xp)


class Bins(Adapter):
    """A bin for each dimension. `bins` counts them, and `values` is (bins, dimensions)."""

    def __init__(self, env: Env, bins: Array, values: Array) -> None:
        super().__init__(env)
        if env.get_wrapper_attr("mask_at") is not None:
            raise unsuitable(env, "actions with no mask")
        self.values, self.dimensions = values, np.arange(len(bins))
        self.shape, self.action_space = env.action_space.shape or (), spaces.MultiDiscrete(bins)

    def decode(self, action: Any, xp: Any = np) -> Any:
        values = xp.asarray(self.values)[action, xp.asarray(self.dimensions)]
        return values.reshape((*action.shape[:-1], *self.shape))


# ---- Discrete ----


class Choices(Adapter):
    """`Discrete` or `MultiDiscrete` actions, as a row of choices of one size that count from 0.

    A smaller choice is filled up with options that are never legal.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        space, mask_at = env.action_space, env.get_wrapper_attr("mask_at")
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            raise unsuitable(env, "Discrete or MultiDiscrete actions")
        self.sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self.start, self.shape = np.asarray(space.start), space.shape or ()
        self.first = self.start[()]
        self.exists = np.arange(self.sizes.max()) < self.sizes[:, None]  # (choices, options)
        self.has_mask, self.mask_at = mask_at is not None, np.zeros(self.exists.shape, dtype=int)
        self.mask_at[self.exists] = mask_at if self.has_mask else 0
        self.masked = self.has_mask or not self.exists.all()
        self.size = spaces.flatdim(env.observation_space)
        shape = (self.size + self.masked * self.exists.size,)
        self.observation_space = spaces.Box(-np.inf, np.inf, shape, np.float64)
        self.action_space = spaces.MultiDiscrete(np.full(len(self.sizes), self.sizes.max()))

    def legal(self, obs: Any, xp: Any) -> Any:
        """(..., choices, options). Where none is, as often in a last observation, all are."""
        exists, entries = xp.asarray(self.exists), obs[..., xp.asarray(self.mask_at)]
        legal = (entries != 0) & exists
        is_told = legal.any(-1)[..., None] & self.has_mask
        return legal | (exists & ~is_told)  # ONNX Runtime has no `where` for booleans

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


def joint_actions(space: spaces.MultiDiscrete) -> Array:
    """Every combination of the choices, so that a learner can count them as `Discrete` ones."""
    count = math.prod(space.nvec.ravel().tolist())
    if count > MAX_JOINT_ACTIONS:
        problem = f"its MultiDiscrete actions make {count} combinations, over {MAX_JOINT_ACTIONS}"
        raise gym.error.Error(f"{problem}; trpo_mpi.py and bdq_bipedal.py learn each choice apart")
    combinations = np.indices(space.nvec.ravel().tolist()).reshape(space.nvec.size, count).T
    return np.asarray(space.start + combinations.reshape(count, *space.shape), dtype=space.dtype)


class Team(Choices):
    """Observations (agents, numbers), and one choice for each agent.

    It is a team if the observation has a row for each of several choices of one size, unless `team`
    declines. Otherwise it is one agent, whose actions are all the combinations.
    """

    def __init__(self, env: Env, team: bool) -> None:
        super().__init__(env)
        seen, space = own_spaces(env)
        rows = seen.shape if isinstance(seen, spaces.Box) else (spaces.flatdim(seen),)
        self.combinations = None
        has_rows = len(rows) > 1 or env.get_wrapper_attr("env_format") == 1
        is_team = team and has_rows and rows[:1] == space.shape and self.exists.all()
        self.agents, self.options = self.exists.shape
        if isinstance(space, spaces.MultiDiscrete) and not is_team:
            self.combinations = joint_actions(space)
            self.picks = (self.combinations - self.start).reshape(-1, self.agents).astype(int)
            self.agents, self.options = 1, len(self.combinations)
        # Each agent is told which one it is, as in the VDN paper. Otherwise two that share a cell
        # see the same, and one greedy network keeps them together for the rest of the episode.
        self.roles = np.eye(self.agents, self.agents if self.agents > 1 else 0, dtype=np.float32)
        self.masked, self.size = self.has_mask, spaces.flatdim(seen)
        width = self.size // self.agents + self.roles.shape[1] + self.masked * self.options
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.agents, width))
        self.action_space = spaces.MultiDiscrete([self.options] * self.agents)

    def encode(self, obs: Any, xp: Any = np) -> Any:
        if self.agents == 1 and not self.masked:
            return obs[..., None, :]
        batch = obs.shape[:-1]
        parts = [obs[..., : self.size].reshape((*batch, self.agents, self.size // self.agents))]
        if self.agents > 1:
            parts.append(xp.broadcast_to(xp.asarray(self.roles), (*batch, *self.roles.shape)))
        if self.masked:
            legal = self.legal(obs, xp)
            if self.combinations is not None:  # legal if each of its parts is
                choices = xp.asarray(np.arange(len(self.sizes)))
                legal = legal[..., choices, xp.asarray(self.picks)].all(-1)[..., None, :]
            parts.append(xp.asarray(legal, dtype=obs.dtype))
        return xp.concat(parts, axis=-1)

    def decode(self, action: Any, xp: Any = np) -> Any:
        if self.combinations is not None:
            action = xp.asarray(self.picks)[action[..., 0]]
        return super().decode(action, xp)
