"""Tries a script's flags before anything trains. It runs in a process of its own.

It must not import `environments` before the script does, which may have its own beside it.
"""

import json
import os
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from plainrl.errors import UserError
from plainrl.importing import import_script, parse, refusals

# A run with these sets everything up, and stops before its first step.
NO_TRAINING = "--max-minutes 1e-9 --eval-episodes 1 --eval-max-steps 1"


def rehearse(script: Any, flags: list[str]) -> str:
    """Some mistakes, such as an unknown id, show only as a run sets up. Returns its device."""
    with tempfile.TemporaryDirectory() as directory:
        try:
            with refusals(script):
                script.train(parse(script, [*flags, *NO_TRAINING.split(), "--run-dir", directory]))
        except UserError:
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


def plan(script: Any, args: Any, modules: dict[str, Path]) -> dict[str, Any]:
    """The fields of a `Plan`, found as the script finds them for run.json."""
    named = script.named_files(args)
    paths = [*modules.values(), *(path for paths in named.values() for path in paths)]
    watched = {str(path): script.hash_file(path) for path in paths}
    code = {name: watched[str(path)] for name, path in modules.items()}
    files = script.hash_named_files(args)
    return dict(settings=asdict(args), files=files, code=code, watched=watched)


def answer(path: str, to_parse: Any, to_rehearse: Any) -> dict[str, Any]:
    script = import_script(Path(path), "train", "named_files", "own_modules")
    try:
        points = [parse(script, flags) for flags in to_parse]
        devices = [rehearse(script, flags) for flags in to_rehearse]
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    on_gpu = any(device.startswith("cuda") for device in devices)
    modules = script.own_modules()  # now that the rehearsals have imported theirs
    plans = [plan(script, args, modules) for args in points]
    return {"plans": plans, "gpus": visible_gpus() if on_gpu else []}


def main(exchange: Path) -> None:
    """The file holds the question, and gets the answer."""
    try:
        reply = answer(*json.loads(exchange.read_bytes()))
    except UserError as error:
        reply = {"error": str(error)}
    exchange.write_text(json.dumps(reply, default=os.fspath))
