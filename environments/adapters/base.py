"""What the adapters have in common."""

from collections.abc import Callable, Iterator
from typing import Any, SupportsFloat, TypeVar

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Env = gym.Env[Any, Any]
Wrapper = gym.Wrapper[Any, Any, Any, Any]
Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]
Layer = TypeVar("Layer")

NO_BOUND = 1e8  # for "no bound", people write the largest float32, or a round number such as 1e10


def layers(env: Env) -> Iterator[Env]:
    """The wrappers from the outside in, and last the environment itself."""
    yield env
    if isinstance(env, gym.Wrapper):
        yield from layers(env.env)


def find(env: Env, kind: type[Layer]) -> Layer | None:
    """The outermost layer of this kind."""
    return next((layer for layer in layers(env) if isinstance(layer, kind)), None)


def splice(env: Env, layer: Env, wrap: Callable[[Env], Env]) -> Env:
    """`env`, with a wrapper put in directly above one of its layers."""
    for outer in layers(env):
        if isinstance(outer, gym.Wrapper) and outer.env is layer:
            outer.env = wrap(layer)
            return env
    return wrap(env)


class Adapter(Wrapper):
    """A wrapper that only translates observations and actions, and keeps no state.

    Both methods take any leading axes. `xp` is NumPy or another array library, so that an exported
    policy is made from the very code that training ran.
    """

    def encode(self, obs: Any, xp: Any = np) -> Any:
        return obs

    def decode(self, action: Any, xp: Any = np) -> Any:
        return action

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self.encode(obs), info

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(self.decode(action))
        return self.encode(obs), reward, terminated, truncated, info
