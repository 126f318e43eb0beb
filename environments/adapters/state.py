"""What an environment and its wrappers keep across episodes, in a form that a checkpoint holds."""

import json
import pickle
from collections import Counter
from typing import Any

import gymnasium as gym

from environments.adapters.base import Env, find, layers
from environments.adapters.own import Own
from environments.adapters.packing import digest, pack, unpack

NORMALISERS = gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward


class Moments:
    """Gives one of Gymnasium's normalisers the two methods that it lacks."""

    def __init__(self, normaliser: Any) -> None:
        self.moments = getattr(normaliser, "obs_rms", None) or normaliser.return_rms

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self.moments, name) for name in ("mean", "var", "count")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.moments).update(state)


def freeze(env: Env) -> None:
    """Stop the normalisers' statistics from moving on."""
    for layer in layers(env):
        if isinstance(layer, NORMALISERS):
            layer.update_running_mean = False


def stateful_layers(env: Env) -> dict[str, Any]:
    """By class name, so that a state finds its wrapper when others have come or gone."""
    found, seen = {}, Counter[str]()
    for layer in reversed(list(layers(env))):
        name = type(layer).__name__
        part = Moments(layer) if isinstance(layer, NORMALISERS) else layer
        if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
            seen[name] += 1
            found[f"{name} {seen[name]}"] = part
    return found


class State:
    """Reads and writes the state of an environment that has just been made.

    A keyword wins over saved state. So where the keywords differ from the saved ones, an entry
    stays as it is if it has a changed keyword's name, or if it began with another value.
    """

    def __init__(self, env: Env) -> None:
        self.layers = stateful_layers(env)
        self.env_name = f"{type(env.unwrapped).__name__} 1"
        own = find(env, Own)
        keywords = own.keywords if own else {}
        self.keywords = {name: digest(json.dumps(x, default=repr)) for name, x in keywords.items()}
        self.first = {}
        for name, layer in self.layers.items():
            state = unpack(self.packed(name, layer))
            entries = state if isinstance(state, dict) else {None: state}
            self.first[name] = {str(key): digest(value) for key, value in entries.items()}

    def packed(self, name: str, layer: Any) -> dict[str, Any]:
        state = layer.state_dict()
        try:
            packed = pack(state)
            unpack(packed)  # find out now, and not at the resume
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise gym.error.Error(f"cannot save the state of {name[:-2]}: {error}") from error
        return packed

    def get(self) -> dict[str, Any]:
        states = {name: self.packed(name, layer) for name, layer in self.layers.items()}
        return dict(layers=states, env=self.env_name, keywords=self.keywords, first=self.first)

    def set(self, saved: dict[str, Any]) -> None:
        then, now = saved["keywords"], self.keywords
        changed = {name for name in then.keys() | now.keys() if then.get(name) != now.get(name)}
        for name, packed in saved["layers"].items():
            if name == saved["env"] != self.env_name:
                continue  # the state of another environment
            if name not in self.layers:
                problem = f"it has state for the wrapper {name[:-2]}, which is not here"
                raise gym.error.Error(f"{problem}; keep that among --env-wrappers")
            state, layer = unpack(packed), self.layers[name]
            if changed:
                first, first_then = self.first[name], saved["first"].get(name, {})
                moved = {key for key in first if first[key] != first_then.get(key, first[key])}
                state = overlay(state, layer.state_dict(), changed | moved)
            layer.load_state_dict(state)


def overlay(saved: Any, fresh: Any, keys: set[str]) -> Any:
    """`saved`, with these entries from `fresh`. A state that is no dictionary is one entry."""
    if not isinstance(saved, dict):
        return fresh if "None" in keys else saved
    for key in fresh:
        if str(key) in keys:
            saved[key] = fresh[key]
    return saved
