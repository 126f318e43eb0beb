"""Finds a script, imports it, and passes its refusals on as the command's own."""

import io
import itertools
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym

from plainrl.errors import UserError, one_line

BUNDLED = {"ppo_vector", "sac_mujoco", "ppo_atari", "ppo_atari_hivemind"}
BUNDLED |= {"bdq_bipedal", "trpo_mpi", "dqn_factory"}
IMPORTS = itertools.count()  # each script gets a module name of its own


def bundled(name: str) -> Path | None:
    """Where one of our scripts is installed, given its file's or its command's name."""
    module = name.removesuffix(".py").replace("-", "_")
    spec = find_spec(module) if module in BUNDLED else None
    return Path(spec.origin) if spec and spec.origin else None


def import_script(path: Path, *needed: str) -> Any:
    """From its source, so that no stale bytecode is read and none is left in a run directory."""
    module = ModuleType(f"plainrl_script_{next(IMPORTS)}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        cause = one_line(f"{type(error).__name__}: {error}")
        raise UserError(f"cannot import {path}{''.join(lines[:1])} ({cause})") from error
    if missing := [n for n in ("parse_args", "UserError", *needed) if not hasattr(module, n)]:
        raise UserError(f"{path} is not a plainrl script, or a copy of one: it has no {missing[0]}")
    return module


@contextmanager
def refusals(script: Any) -> Iterator[None]:
    try:
        yield
    except (script.UserError, gym.error.Error) as error:
        if type(error) not in (script.UserError, gym.error.Error):
            raise  # a bug
        raise UserError(one_line(error)) from error


def parse(script: Any, flags: list[str]) -> Any:
    try:
        with refusals(script), redirect_stderr(printed := io.StringIO()):
            return script.parse_args(flags)
    except SystemExit:  # tyro has drawn its complaint in a box
        words = re.sub(r"╭.*|[─-╿]|\x1b\[[\d;]*m|For full helptext[\s\S]*", " ", printed.getvalue())
        raise UserError(one_line(words)) from None
