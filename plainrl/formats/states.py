"""The state that format 3 kept for environments and their wrappers."""

import json
from typing import Any

import numpy as np

from environments.adapters.packing import digest, pack
from plainrl.formats.settings import Settings


def with_arrays(state: Any) -> Any:
    """An array was stored as a dictionary of plain values."""
    if isinstance(state, dict) and state.keys() == {"numpy", "dtype", "shape"}:
        return np.array(state["numpy"], state["dtype"]).reshape(state["shape"])
    if isinstance(state, dict):
        return {key: with_arrays(value) for key, value in state.items()}
    if type(state) in (list, tuple, set):
        return type(state)(with_arrays(value) for value in state)
    return state


def upgrade_state(layers: dict[str, Any], config: Settings) -> dict[str, Any]:
    """One environment's, from the state of each of its layers, innermost first."""
    # It was not said which is the environment's own. That is the first, unless a wrapper is.
    wrappers = [name.rpartition(":")[2] for name in config.get("env_wrappers", ())]
    innermost = next(iter(layers), "")
    is_wrapper = innermost.rpartition(" ")[0] in (*wrappers, "Codes")
    keywords = config.get("env_kwargs", {})
    return {
        "layers": {name: pack(with_arrays(state)) for name, state in layers.items()},
        "env": "" if is_wrapper else innermost,
        "keywords": {name: digest(json.dumps(value)) for name, value in keywords.items()},
        "first": {},
    }
