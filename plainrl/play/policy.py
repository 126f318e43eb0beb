"""A policy that takes its user's observations, and gives actions that are ready for `env.step`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from environments.adapters import Flat
from environments.adapters.base import Adapter, Array, Env
from environments.adapters.images import Buttons
from plainrl.play.recipe import Recipe
from plainrl.play.saved import Saved


class Network(nn.Module):
    """The agent's `act` between the adapters that it was trained in: the very code, on tensors."""

    def __init__(self, saved: Saved) -> None:
        super().__init__()
        # Images reach it as frames, so all that is left to do is to number the buttons.
        self.adapters, flat = (
            saved.layers(Buttons if saved.is_vector else Adapter),
            saved.layers(Flat),
        )
        if hasattr(saved.script, "saved_policy"):  # a script of format 2 builds its own
            self.agent = saved.script.saved_policy(saved.run, saved.args)
            self.act, self.dtypes = self.agent.forward, [self.agent.example.dtype] * 2
        else:
            last = saved.envs.single_observation_space.dtype
            self.agent, self.act = saved.agent, saved.agent.act
            kinds = flat[0].dtype if flat else last, last
            self.dtypes = [getattr(torch, np.dtype(kind).name) for kind in kinds]

    def forward(
        self, observation: Tensor, action_mask: Tensor | None = None, state: Tensor | None = None
    ) -> dict[str, Tensor]:
        obs = observation.to(self.dtypes[0])
        if action_mask is not None:
            obs = torch.cat([obs, action_mask.to(obs.dtype)], -1)
        for adapter in reversed(self.adapters):
            obs = adapter.encode(obs, torch)
        acted = self.act(obs.to(self.dtypes[1]), *([] if state is None else [state]))
        action, *others = acted if isinstance(acted, tuple) else [acted]
        for adapter in self.adapters:
            action = adapter.decode(action, torch)
        last = {} if state is None else {"next_state": others.pop()}
        return {"action": action} | ({"log_probabilities": others[0]} if others else {}) | last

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
