"""A cooperative PettingZoo `ParallelEnv`, as one Gymnasium environment for a team."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from environments.adapters.base import Array, Step
from environments.adapters.masks import MASK, shows_mask
from environments.adapters.refusals import is_picture


def team_spec(name: str) -> EnvSpec | None:
    """What `gym.make` needs, if `name` is a module that has a `parallel_env`."""
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name == name and "." not in name:
            return None  # a Gymnasium id with no version, perhaps
        raise
    if hasattr(module, "parallel_env"):
        return EnvSpec(name, partial(Together, module.parallel_env), disable_env_checker=True)
    if hasattr(module, "env") or hasattr(module, "raw_env"):
        raise gym.error.Error(
            "it has no parallel_env, and a team's agents must act at once; "
            "pettingzoo.utils.aec_to_parallel converts some games that take turns"
        )
    return None


class Together(gym.Env[Array, Array]):
    """Each agent has a row of the observation, and one of the choices.

    The team's reward is the mean over all possible agents, so one that they all get counts once. A
    shorter observation is filled up with zeros, and so is the row of an agent that has left. The
    episode ends when all have.
    """

    def __init__(self, parallel_env: Callable[..., Any], **keywords: Any) -> None:
        self.game = parallel_env(**keywords)
        self.agents = list(self.game.possible_agents)
        self.metadata, self.render_mode = self.game.metadata, keywords.get("render_mode")
        self.seen = [self.game.observation_space(agent) for agent in self.agents]
        self.buttons = [self.game.action_space(agent) for agent in self.agents]
        if not all(isinstance(space, spaces.Discrete) for space in self.buttons):
            raise gym.error.Error("a team's agents need Discrete actions")
        if not all(space.is_np_flattenable and not is_picture(space) for space in self.seen):
            raise gym.error.Error("a team's agents need observations of numbers, and no pictures")

        sizes = np.array([space.n for space in self.buttons])
        self.exists = np.arange(sizes.max()) < sizes[:, None]
        self.action_space = spaces.MultiDiscrete(np.full(len(sizes), sizes.max()))
        shape = len(self.agents), max(map(spaces.flatdim, self.seen))
        dtypes = [spaces.flatten_space(space).dtype for space in self.seen]
        self.dtype = np.result_type(np.float32, *dtypes)
        self.observation_space = spaces.Box(-np.inf, np.inf, shape, self.dtype.type)

        _, infos = self.game.reset(seed=0)  # a mask in the infos shows in no space
        gives_masks = any(map(shows_mask, self.seen)) or any(MASK in x for x in infos.values())
        self.is_masked = gives_masks or not self.exists.all()
        if self.is_masked:
            self.action_masks = lambda: self.legal

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            for space in *self.seen, *self.buttons:  # the game may draw from them
                space.seed(int(self.np_random.integers(2**31)))
        observations, infos = self.game.reset(seed=seed, options=options)
        return self.stack(observations, infos), {}

    def step(self, action: Array) -> Step:
        chosen = {}
        for agent, choice, space in zip(self.agents, action, self.buttons, strict=True):
            if agent in self.game.agents:
                chosen[agent] = int(space.start + choice)
        observations, rewards, terminations, truncations, infos = self.game.step(chosen)
        reward = float(sum(rewards.values())) / len(self.agents)
        is_over = not self.game.agents
        out_of_time = [agent for agent in chosen if truncations[agent] and not terminations[agent]]
        truncated = is_over and bool(out_of_time)
        # One that has just left has a last observation. It counts only if time ran out for all.
        shown = {agent: observations[agent] for agent in self.game.agents or out_of_time}
        info = {f"{agent}/{key}": x for agent, own in infos.items() for key, x in own.items()}
        return self.stack(shown, infos), reward, is_over and not truncated, truncated, info

    def stack(self, observations: dict[Any, Any], infos: dict[Any, Any]) -> Array:
        assert self.observation_space.shape
        rows = np.zeros(self.observation_space.shape, self.dtype)
        self.legal = self.exists.copy()
        for i, (agent, space) in enumerate(zip(self.agents, self.seen, strict=True)):
            if agent not in observations:
                continue
            row = np.asarray(spaces.flatten(space, observations[agent]))
            rows[i, : len(row)] = row
            source = observations[agent] if shows_mask(space) else infos.get(agent, {})
            if MASK in source and not self.is_masked:
                raise gym.error.Error(f"{MASK} must be in the infos of a reset too")
            if MASK in source and np.any(source[MASK]):
                self.legal[i, : self.buttons[i].n] = source[MASK]
        return rows

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()
