"""What a run needs to know of an environment, wherever that lives."""

from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from environments.adapters.actions import Choices
from environments.adapters.base import Array, Env, layers
from environments.adapters.own import own_spaces


@dataclass(frozen=True)
class Facts:
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    spaces: str  # the user's own, in words that change whenever the spaces do
    time_limit: int | None  # in the environment's own steps
    reward_threshold: float | None  # the return that counts as solving it
    fps: float
    masked: bool  # each observation ends with the legal actions


def facts_of(env: Env) -> Facts:
    limits = []
    for layer in layers(env):
        limits.append(getattr(layer, "max_episode_steps", None))
        if isinstance(layer, gym.wrappers.TimeLimit):
            limits.append(layer._max_episode_steps)
    spec = env.unwrapped.spec
    return Facts(
        observation_space=env.observation_space,
        action_space=env.action_space,
        spaces=describe_spaces(*own_spaces(env)),
        time_limit=min(filter(None, limits), default=None),
        reward_threshold=spec.reward_threshold if spec else None,
        fps=env.metadata.get("render_fps") or 30,
        masked=any(isinstance(layer, Choices) and layer.masked for layer in layers(env)),
    )


def describe_spaces(observations: spaces.Space[Any], actions: spaces.Space[Any]) -> str:
    return f"observations {describe(observations)}, actions {describe(actions)}"


def describe(space: Any) -> str:
    """Not `repr`, which leaves out numbers, and changes with the versions of the libraries."""
    if isinstance(space, spaces.Dict):
        return f"Dict({', '.join(f'{key}: {describe(part)}' for key, part in space.items())})"
    if isinstance(space, spaces.Tuple):
        return f"Tuple({', '.join(map(describe, space))})"
    if isinstance(space, spaces.Box):
        return f"Box({numbers(space.low)}, {numbers(space.high)}, {space.shape}, {space.dtype})"
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return f"Choices({np.asarray(sizes).tolist()}, from {numbers(np.asarray(space.start))})"
    return f"{type(space).__name__}{space.shape}"


def numbers(array: Array) -> str:
    words = [f"{number:.7g}" for number in np.unique(array).tolist()]
    if len(words) == 1:
        return words[0]
    text = " ".join(f"{number:.7g}" for number in array.ravel().tolist())
    return (
        f"[{text}]"
        if len(text) <= 40
        else f"[{text[:20]}... {sha256(text.encode()).hexdigest()[:8]}]"
    )
