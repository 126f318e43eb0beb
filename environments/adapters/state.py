"""What an environment and its wrappers keep across episodes, in a form that a checkpoint holds."""

from collections import Counter
from typing import Any

import gymnasium as gym
import numpy as np

from environments.adapters.base import Env, layers

NORMALISERS = gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward


class Moments:
    """Gives one of Gymnasium's normalisers the two methods that it lacks."""

    def __init__(self, normaliser: Any) -> None:
        self.moments = getattr(normaliser, "obs_rms", None) or normaliser.return_rms

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self.moments, name) for name in ("mean", "var", "count")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.moments).update(state)


def stateful_layers(env: Env) -> dict[str, Any]:
    """By class name, so that a state finds its wrapper when others have come or gone."""
    found, seen = {}, Counter[str]()
    for layer in reversed(list(layers(env))):
        part, name = (
            Moments(layer) if isinstance(layer, NORMALISERS) else layer,
            type(layer).__name__,
        )
        if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
            seen[name] += 1
            found[f"{name} {seen[name]}"] = part
    return found


def get_state(env: Env) -> dict[str, Any]:
    return {name: pack(part.state_dict()) for name, part in stateful_layers(env).items()}


def set_state(env: Env, state: dict[str, Any], frozen: bool) -> None:
    """`frozen` stops the normalisers' statistics from moving on."""
    for name, part in stateful_layers(env).items():
        if name in state:
            part.load_state_dict(unpack(state[name]))
    for layer in layers(env):
        if frozen and isinstance(layer, NORMALISERS):
            layer.update_running_mean = False


def pack(state: Any) -> Any:
    """A copy with NumPy's values as plain ones, which load with `weights_only=True`."""
    if isinstance(state, np.ndarray):
        return {"numpy": state.ravel().tolist(), "dtype": state.dtype.str, "shape": state.shape}
    if isinstance(state, dict):
        return {pack(key): pack(value) for key, value in state.items()}
    if type(state) in (list, tuple, set):
        return type(state)(map(pack, state))
    return state.item() if isinstance(state, np.generic) else state


def unpack(state: Any) -> Any:
    if isinstance(state, dict) and state.keys() == {"numpy", "dtype", "shape"}:
        return np.array(state["numpy"], state["dtype"]).reshape(state["shape"])
    if isinstance(state, dict):
        return {key: unpack(value) for key, value in state.items()}
    return type(state)(map(unpack, state)) if type(state) in (list, tuple, set) else state
