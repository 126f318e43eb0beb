"""Tries a script's flags before anything trains. It runs in a process of its own."""

import io
import json
import os
import re
import sys
import tempfile
import traceback
import types
from contextlib import redirect_stderr, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from plainrl.errors import UserError, one_line

# A run with these sets everything up, and stops before its first step.
NO_TRAINING = "--max-minutes 1e-9 --eval-episodes 1 --eval-max-steps 1"


def import_script(path: Path, name: str) -> types.ModuleType:
    """From its source, so that no stale bytecode is read and none is left in a run directory."""
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise UserError(f"cannot import {path}{''.join(lines[:1])} ({describe(error)})") from error
    if missing := [n for n in ("parse_args", "train", "UserError") if not hasattr(module, n)]:
        raise UserError(f"{path} is not a plainrl script, or a copy of one: it has no {missing[0]}")
    return module


def describe(error: BaseException) -> str:
    return one_line(f"{type(error).__name__}: {error}")


def parse(script: types.ModuleType, flags: list[str]) -> Any:
    try:
        with redirect_stderr(printed := io.StringIO()):
            return script.parse_args(flags)
    except SystemExit:  # tyro has drawn its complaint in a box
        words = re.sub(r"╭.*|[─-╿]|\x1b\[[\d;]*m|For full helptext[\s\S]*", " ", printed.getvalue())
        raise script.UserError(one_line(words)) from None


def resolve(script: types.ModuleType, flags: list[str]) -> dict[str, Any]:
    """The settings that flags come to, and the hashes of files that they name, such as a level."""
    args = parse(script, flags)
    with suppress(AttributeError, KeyError, OSError):  # a missing file is the rehearsal's to report
        return asdict(args) | {"files": script.run_details(args)["files"]}
    return asdict(args)


def rehearse(script: types.ModuleType, flags: list[str]) -> str:
    """Some mistakes, such as an unknown id, show only as a run sets up. Returns its device."""
    with tempfile.TemporaryDirectory() as directory:
        try:
            script.train(parse(script, [*flags, *NO_TRAINING.split(), "--run-dir", directory]))
        except script.UserError:
            raise
        except (Exception, SystemExit):
            pass  # a bug: the run will fail by itself, with the traceback in its log
        with suppress(OSError):
            trace = json.loads(Path(directory, "run.json").read_bytes())
            return str(trace["invocations"][-1]["device"])
    return "cpu"


def visible_gpus() -> list[str]:
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return listed.split(",")
    import torch

    return [str(index) for index in range(torch.cuda.device_count())]


def answer(path: Path, to_parse: list[list[str]], to_rehearse: list[list[str]]) -> dict[str, Any]:
    script = import_script(path, "plainrl_script")
    try:
        settings = [resolve(script, flags) for flags in to_parse]
        devices = [rehearse(script, flags) for flags in to_rehearse]
    except script.UserError as error:
        raise UserError(f"{path}: {error}") from error
    on_gpu = any(device.startswith("cuda") for device in devices)
    return {"settings": settings, "gpus": visible_gpus() if on_gpu else []}


def main(exchange: Path) -> None:
    """The file holds the question, and gets the answer."""
    path, to_parse, to_rehearse = json.loads(exchange.read_bytes())
    try:
        reply = answer(Path(path), to_parse, to_rehearse)
    except UserError as error:
        reply = {"error": str(error)}
    exchange.write_text(json.dumps(reply, default=os.fspath))
