"""Holds a policy against the script's own evaluation.

The policy gets the observations of the script's episodes. Playing on its own, it would drift apart
from the first rounding error, and an environment that ignores its seed could not be checked at all.
"""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from environments.adapters.base import Array, Env, Step, Wrapper, find, splice
from environments.adapters.own import Own
from plainrl.errors import UserError, one_line
from plainrl.play.policy import Policy
from plainrl.play.saved import Enough

EPISODES, STEPS = 50, 1000  # whichever comes first
TOLERANCE = 1e-3  # as a share of the largest value that the script gave


@dataclass
class Turn:
    episode: int
    step: int
    obs: Any
    mask: Any
    generator: torch.Tensor  # torch's state, from which a policy that samples will draw
    action: Any = None  # that the script then took


class Tap(Wrapper):
    """Keeps the last observation of the layer below, and lists the actions that reach it."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.actions: list[Array] = []

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.obs = deepcopy(obs)
        return obs, info

    def step(self, action: Any) -> Step:
        self.actions.append(np.array(action))
        outcome = self.env.step(action)
        self.obs = deepcopy(outcome[0])
        return outcome


class Recorder:
    """Listens to the start of an evaluation, and notes each turn at which the agent acts."""

    def __init__(self, agent: torch.nn.Module) -> None:
        self.agent, self.turns = agent, list[Turn]()
        self.below: Tap | None = None
        self.masks: Any = None

    def tap(self, flat: Any, mirror: Env | None, holds: bool) -> None:
        """Note what the user's own environment shows and gets, in place of what the script's do."""
        own = find(flat, Own)
        assert own
        splice(flat, mirror or own, Tap)
        self.below, self.holds = find(flat, Tap), holds
        self.masks = flat.masks if flat.appends_mask else None

    def hear(self, action: Any, obs: Any, _score: float) -> None:
        self.modes = {part: part.training for part in self.agent.modules()}
        episode, step = (self.turns[-1].episode if self.turns else 0) + 1, 0
        if action is not None:
            last = self.turns[-1]
            last.action, episode, step = self.as_received(action), last.episode, last.step + 1
        if len(self.turns) >= STEPS:
            raise Enough
        obs = self.below.obs if self.below else np.array(obs)
        mask = self.masks.action_masks() if self.masks else None
        self.turns.append(Turn(episode, step, obs, mask, torch.get_rng_state()))

    def as_received(self, action: Any) -> Array:
        if self.below is None:
            return np.array(action)
        received, self.below.actions = self.below.actions, []
        if len(received) > 1 and not self.holds:
            raise UserError("make_env repeats actions; use adapters.Hold or --env-wrappers")
        return received[0]

    def finish(self) -> list[Turn]:
        """Its turns. The agent is left as `evaluate` had it, for dropout and the like."""
        if not self.turns:
            raise UserError("the script's `evaluate` must play the environment that it is given")
        for part, training in self.modes.items():
            part.training = training
        return [turn for turn in self.turns if turn.action is not None]


def replay(policy: Policy, turns: list[Turn]) -> dict[str, Array]:
    """Each of the policy's outputs, at each turn."""
    outputs = []
    with torch.random.fork_rng(devices=[]):
        for turn in turns:
            if turn.step == 0:
                policy.reset()
            torch.set_rng_state(turn.generator)
            policy(turn.obs, turn.mask)
            outputs.append(policy.outputs)
    policy.reset()
    return {name: np.concatenate([x[name] for x in outputs]) for name in outputs[0]}


def difference(found: Array, expected: Array, turns: list[Turn], allowed: float = 0) -> str:
    """Where they first part, if they do in more than the `allowed` share of the turns."""
    if found.shape != expected.shape:
        return f"its shape is {found.shape[1:]}, where the script has {expected.shape[1:]}"
    # Masked log-probabilities are huge, and must not loosen the test for the others.
    scale = np.abs(np.where(expected > -1e8, expected, 0)).max(0) * (expected.dtype.kind == "f")
    close = np.isclose(found, expected, rtol=1e-6, atol=TOLERANCE * scale + 1e-6)
    wrong = np.flatnonzero(~close.reshape(len(turns), -1).all(1))
    if len(wrong) <= allowed * len(turns):
        return ""
    first = wrong[0]
    turn, values = turns[first], f"{found[first]}, where the script has {expected[first]}"
    where = f"{len(wrong)} of {len(turns)} steps, first at step {turn.step + 1}"
    return one_line(f"it differs at {where} of episode {turn.episode}: {values}")
