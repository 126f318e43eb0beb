"""The settings of an environment on their way into a run, and out of one."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym

HIDDEN = "<hidden>"
SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|authori[sz]ation|cookie|apikey|licen[sc]e"
    r"|(^|[^a-z])(key|token|auth|pwd|pass|pin|dsn)($|[^a-z])"
)
SECRET_TEXT = re.compile(r"://[^/\s]*@|(key|token|secret|password|sig\w*)=|^bearer ", re.IGNORECASE)


def without_secrets(value: Any, name: str = "") -> Any:
    """Keywords that are fit to share. Hidden are values with a name such as `api_key`, `token` or
    `password`, at any depth, and addresses that hold one."""
    words = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if SECRET_NAME.search(words) and not isinstance(value, bool | None):
        return HIDDEN
    if isinstance(value, Mapping):
        return {key: without_secrets(inner, str(key)) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(inner) for inner in value]
    return HIDDEN if isinstance(value, str) and SECRET_TEXT.search(value) else value


def stored_settings(
    config: dict[str, Any], directory: Path, to_evaluate: bool, script: str
) -> dict[str, Any]:
    """The settings that a run wrote, as today's scripts name them."""
    if (directory / "checkpoint.pt").exists():
        refuse_code_from(directory, config, unless_home_of=script)
    if "env_format" not in config:  # format 1 lacks `legacy_env` too
        config = {"legacy_env": True, "env_format": 2} | config
        if config.get("eval_max_steps") == 27_000:  # their default, which no time limit could lift
            config["eval_max_steps"] = None
    if "munchausen" in config:  # DQN's targets had one step before they had a setting
        config = {"n_step": 1} | config
    if "max_kl" in config:  # TRPO's critic had tanh layers before they had a setting
        config = {"critic_norm": False} | config
    if to_evaluate:  # these were meant for the end of training
        config = {name: x for name, x in config.items() if name not in ("capture_video", "render")}
        if config.get("eval_episodes") == 0:
            del config["eval_episodes"]
    return config


def refuse_code_from(directory: Path, settings: Mapping[str, Any], unless_home_of: str) -> None:
    """A run may be a stranger's, so its settings must not import a module that came with it.

    Whoever runs a script from inside it has already decided to trust it.
    """
    inside = directory.resolve()
    if Path(unless_home_of).resolve().is_relative_to(inside):
        return
    for name in map(str, [settings.get("env_id"), *(settings.get("env_wrappers") or ())]):
        parts = name.split(":")[0].split(".")
        for entry in sys.path:
            for place in (Path(entry, *parts[: i + 1]) for i in range(len(parts))):
                found = os.path.isdir(place) or any(place.parent.glob(f"{place.name}.*"))
                if place.name.isidentifier() and found and place.resolve().is_relative_to(inside):
                    cure = "if you trust that code, move it out and name it with its flag"
                    raise gym.error.Error(f"{name} would import from inside {directory}; {cure}")
