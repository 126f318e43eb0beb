"""A policy that takes its user's observations, and gives actions that are ready for `env.step`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from environments.adapters.base import Array, Env
from plainrl.play.recipe import Recipe


class Network(nn.Module):
    """The agent's `act` between the adapters that it was trained in: the very code, on tensors."""

    def __init__(self, agent: Any, adapters: list[Any], dtypes: list[Any], **options: bool) -> None:
        """`dtypes` are the observations', before the adapters and after. `options` go to `act`."""
        super().__init__()
        self.agent, self.adapters, self.options = agent, adapters, options
        self.dtypes = dtypes

    def forward(
        self, observation: Tensor, action_mask: Tensor | None = None, state: Tensor | None = None
    ) -> dict[str, Tensor]:
        obs = observation.to(self.dtypes[0])
        if action_mask is not None:
            obs = torch.cat([obs, action_mask.to(obs.dtype)], -1)
        for adapter in reversed(self.adapters):
            obs = adapter.encode(obs, torch)
        states = [] if state is None else [state]
        acted = self.agent.act(obs.to(self.dtypes[1]), *states, **self.options)
        action, *others = acted if isinstance(acted, tuple) else [acted]
        for adapter in self.adapters:
            action = adapter.decode(action, torch)
        outputs = {"action": action}
        if len(others) > len(states):
            outputs["log_probabilities"] = others[0]
        if states:
            outputs["next_state"] = others[-1]
        return outputs

    @torch.no_grad()
    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        outputs = self(**{name: torch.tensor(x) for name, x in inputs.items()})
        return {name: x.numpy() for name, x in outputs.items()}


@dataclass
class Policy:
    """Call it with an observation. Call `reset` before each episode."""

    engine: Callable[[dict[str, Array]], dict[str, Array]]  # on batches
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    recipe: Recipe
    make_env: Callable[..., Env]  # as the run had it, with its wrappers and their state
    is_flat: bool
    takes_mask: bool  # from the environment's action_masks()
    initial_state: Array | None
    outputs: dict[str, Array] = field(default_factory=dict)  # of the last call

    def reset(self) -> None:
        self.outputs = {}

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        self.outputs = self.engine(self.inputs(observation, action_mask))
        return self.outputs["action"][0]

    def inputs(self, observation: Any, action_mask: Any) -> dict[str, Array]:
        space = self.observation_space
        if not isinstance(space, spaces.Box):
            observation = spaces.flatten(space, observation)
        batch = np.asarray(observation, float if self.is_flat else space.dtype)[None]
        batch = batch.reshape(1, -1) if self.is_flat else batch
        if batch.shape[1:] != ((spaces.flatdim(space),) if self.is_flat else space.shape):
            raise ValueError(f"the observation is not of {space}")
        inputs = {"observation": batch}
        if self.takes_mask:
            if action_mask is None:
                raise ValueError("this policy needs policy(observation, env.action_masks())")
            inputs["action_mask"] = np.concatenate(list(action_mask), axis=None)[None] != 0
        if self.initial_state is not None:
            inputs["state"] = self.outputs.get("next_state", self.initial_state)
        return inputs
