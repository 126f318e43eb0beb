"""The settings of a link, and those on which peers must agree."""

import json
import shlex
from collections.abc import Mapping
from hashlib import sha256
from typing import Any, Protocol


class Refusal(Exception):
    """A mistake that the user can mend. The message names the flag or the cure."""


class Settings(Protocol):
    """Those of the script's `Args` that a link reads."""

    @property
    def run_id(self) -> str: ...
    @property
    def initial_peers(self) -> tuple[str, ...]: ...
    @property
    def host_maddrs(self) -> tuple[str, ...]: ...
    @property
    def announce_maddrs(self) -> tuple[str, ...]: ...
    @property
    def client_mode(self) -> bool: ...
    @property
    def averaging_compression(self) -> bool: ...
    @property
    def matchmaking_time(self) -> float: ...
    @property
    def averaging_timeout(self) -> float: ...


def hash_text(value: Any) -> Any:
    """Keywords that peers can compare but not read. Text among them may be a password."""
    if isinstance(value, dict):
        return {key: hash_text(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [hash_text(inner) for inner in value]
    if isinstance(value, str):
        digest = sha256(json.dumps(value).encode()).hexdigest()
        return f"<text with hash {digest[:8]}>"
    return value


def as_flag(name: str, value: Any) -> str:
    """A setting as the user would type it, but for the text in keywords. Other peers get this."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    if isinstance(value, dict):
        value = json.dumps(hash_text(value), sort_keys=True)
    words = value if isinstance(value, tuple) else [value]
    return shlex.join([f"--{flag}", *map(str, words)])


def check_terms(ours: Mapping[str, str], theirs: Mapping[str, str]) -> None:
    """Both map the names of settings to their flags. The refusal says what to type."""
    if ours.keys() != theirs.keys():
        raise Refusal("the others run another version of the script")
    differing = [flag for name, flag in theirs.items() if flag != ours[name]]
    if differing:
        raise Refusal(f"its settings do not match the swarm's, which has {' '.join(differing)}")
