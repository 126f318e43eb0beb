"""What made a task what it was: its spaces, the files that it names, and the code that ran."""

import hashlib
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym

from environments.adapters.envs import Envs
from environments.adapters.keywords import without_secrets
from environments.levels import SHIPPED


def identify(envs: Envs, settings: Mapping[str, Any], script: str) -> dict[str, Any]:
    """These are keys of an invocation in run.json."""
    files, code = named_files(settings), named_files(own_modules(script))
    return {"spaces": envs.facts.spaces, "files": files, "code": code} | git_state(script)


def differences(then: Mapping[str, Any], now: Mapping[str, Any], run: Path) -> dict[str, str]:
    """Between two invocations: a sentence for each setting that has changed, and for the code.

    Other spaces are refused, since the policy would read and play nonsense.
    """
    if then.get("spaces", now["spaces"]) != now["spaces"]:
        problem = f"{run} was trained with {then['spaces']}, but these are {now['spaces']}"
        raise gym.error.Error(f"{problem}; restore them, or train on with --init-from")
    found = {}
    for name, old in then["settings"].items():
        if old != (new := now["settings"][name]):
            old, new = without_secrets([old, new])
            found[name] = f"--{name.replace('_', '-')} was {old!r}, now {new!r}"
    for name, old in then.get("files", {}).items():
        if old != now["files"].get(name, old):
            found.setdefault(name, f"the content of --{name.replace('_', '-')} has changed")
    if edited := [n for n, old in then.get("code", {}).items() if old != now["code"].get(n, old)]:
        found["code"] = f"the code of {', '.join(edited)} has changed"
    if then.get("script_sha256", now["script_sha256"]) != now["script_sha256"]:
        found["script"] = f"this script differs from the one that trained {run}"
    return found


def paths_in(value: Any, name: str) -> Iterator[Path]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from paths_in(inner, key)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from paths_in(inner, name)
    elif isinstance(value, str | Path):
        path = SHIPPED.get(str(value), value) if name == "level" else value
        path = Path(path, "checkpoint.pt") if name == "init_from" else os.path.expanduser(path)
        if os.path.isfile(path) and os.access(path, os.R_OK):
            yield Path(path)


def named_files(settings: Mapping[str, Any]) -> dict[str, str]:
    """For each setting that names files, at any depth, their SHA-256 hashes."""

    def digest(path: Path) -> str:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    hashes = {name: " ".join(map(digest, paths_in(x, name))) for name, x in settings.items()}
    return {name: text for name, text in hashes.items() if text}


def own_modules(script: str) -> dict[str, str]:
    """The file of each imported module that is not part of Python or of an installed package.

    The script is recorded apart, and `plainrl` only starts it.
    """
    python = sysconfig.get_path("stdlib"), sysconfig.get_path("scripts")
    files = {}
    for name, module in sorted(sys.modules.copy().items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # getattr would wake a lazy module
        if isinstance(file, str) and file != script and not file.startswith(python):
            is_installed = re.search(r"(site|dist)-packages[/\\]", file)
            if not is_installed and name.split(".")[0] not in ("plainrl", "__mp_main__"):
                files[name] = file
    return files


def git_state(script: str) -> dict[str, Any]:
    status = ""
    with suppress(OSError, subprocess.SubprocessError):  # there is no git
        git = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch"]
        output = subprocess.run(git, cwd=Path(script).parent, capture_output=True, timeout=30)
        status = output.stdout.decode(errors="replace")
    commit = re.match(r"# branch\.oid (\w+)", status)
    is_dirty = any(not line.startswith("#") for line in status.splitlines())
    return {"git_commit": commit and commit[1], "git_dirty": commit and is_dirty}
