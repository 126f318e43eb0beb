"""Finding and reading runs: run directories, and the files of them in benchmarks/results/."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from plainrl import formats
from plainrl.errors import UserError, read_json, user_error
from plainrl.hiding import without_free_text
from plainrl.records.events import Array, read_scalars
from plainrl.records.identity import Invocation, Settings, imports_of, traits_of, world_of

RETURN = "charts/episodic_return"
KEPT = "eval/checkpoints"  # the curve that `plainrl evaluate` makes
SCORES = "checkpoints/scores.json"  # where it keeps that
POINTS = 50  # in a curve
DAMAGE = OSError, ValueError, LookupError, TypeError, AttributeError, DecodeError


@dataclass
class Run:
    place: str  # its directory, or a file and its number there
    config: Settings
    result: dict[str, Any]
    invocations: list[Invocation]
    curve: Array  # rows of (step, minutes, value)
    finished: bool

    def __post_init__(self) -> None:
        """Everything is looked up here, so that a damaged run fails while it is read."""
        self.task = str(self.config["env_id"])
        self.name = str(self.config["exp_name"])
        self.seed = int(self.config["seed"])
        self.steps = self.number("swarm_steps") or self.number("steps")
        *earlier, last = self.invocations or [{}]
        calls = [*earlier, last | {"settings": self.config}]
        self.script = str(calls[0].get("script", "unknown"))
        self.traits, self.imports = traits_of(calls), imports_of(calls, self.task)
        self.world = world_of(calls[-1], self.task)
        # Hidden text tells groups apart as any other value does, but is not shown.
        public = [x | {"settings": without_free_text(x.get("settings", {}))} for x in calls]
        self.shown, self.shown_config = traits_of(public), public[-1]["settings"]

    def number(self, key: str) -> float | None:
        value = self.result.get(full_key(self.result, key))
        return value if isinstance(value, int | float) and math.isfinite(value) else None


def full_key(result: dict[str, Any], key: str) -> str:
    """A number from the environment's info, such as "info/is_success", needs no prefix."""
    return key if key in result else f"info/{key}"


def read_result(directory: Path) -> dict[str, Any]:
    path = directory / "result.json"
    result: dict[str, Any] = read_json(path) if path.exists() else {}
    return result


def averaged(points: Array) -> Array:
    """The mean of the finite points in each fiftieth of a run."""
    points = points[np.isfinite(points).all(axis=1)]
    parts = np.ceil(points[:, 0] / points[:, 0].max(initial=1) * POINTS)
    return np.reshape([points[parts == part].mean(axis=0) for part in np.unique(parts)], (-1, 3))


def read_invocations(directory: Path) -> list[Invocation]:
    path = directory / "run.json"
    return list(read_json(path)["invocations"]) if path.exists() else []


def kept_checkpoints(directory: Path) -> list[Path]:
    kept = (file.parent for file in directory.glob("checkpoints/*/checkpoint.pt"))
    return sorted((x for x in kept if x.name.isdecimal()), key=lambda x: int(x.name))


def read_scores(directory: Path, clock: Array) -> Array:
    """The curve of the kept checkpoints. It is empty if the run has kept more since."""
    scores = read_json(directory / SCORES, list) if (directory / SCORES).exists() else []
    if {int(kept.name) for kept in kept_checkpoints(directory)} - {x["steps"] for x in scores}:
        scores = []
    steps, minutes, _ = np.vstack([np.zeros(3), clock]).T
    rows = [
        (x["steps"], np.interp(x["steps"], steps, minutes), x["eval_return_mean"]) for x in scores
    ]
    return np.reshape(rows, (-1, 3))


def read_directory(directory: Path, tag: str = RETURN) -> Run:
    files = read_json(directory / "config.json"), read_result(directory)
    config, result, invocations = formats.upgrade_run(*files, read_invocations(directory))
    scalars = read_scalars(directory, {tag, "charts/SPS", "swarm/steps"})
    clock, points = (scalars.get(name, np.empty((0, 3))).copy() for name in ("charts/SPS", tag))
    if tag == KEPT:
        points = read_scores(directory, clock)
    if "swarm/steps" in scalars:  # count all peers' steps
        own, _, total = scalars["swarm/steps"].T
        total, first = np.unique(total, return_index=True)  # where each round ended
        if len(total) > 1:
            points[:, 0] = np.interp(points[:, 0], own[first], total)

    # A run that is being extended still has the result of its first, shorter self.
    finished = bool(result.get("finished") and clock[:, 0].max(initial=0) <= result["steps"])
    return Run(str(directory), config, result, invocations, averaged(points), finished)


def read_record(place: str, record: dict[str, Any], tag: str) -> Run:
    """A record keeps the curve of training returns alone."""
    parts = record["config"], record["result"], record.get("invocations", [])
    config, result, invocations = formats.upgrade_run(*parts)
    curve = np.array(record["curve"] if tag == RETURN else [], dtype=float).reshape(-1, 3)
    return Run(place, config, result, invocations, curve, bool(result.get("finished")))


def run_directories(roots: list[Path]) -> Iterator[Path]:
    """Each one once, however many paths and links lead to it. A kept checkpoint is no run."""
    for root in roots:
        if not root.exists():
            raise UserError(f"{root} does not exist")
    visited = set()
    for folder, folders, files in chain(*(os.walk(root, followlinks=True) for root in roots)):
        real = Path(folder).resolve()
        is_kept = real.parent.name == "checkpoints" and (real.parents[1] / "run.json").exists()
        if real in visited or is_kept:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if {"config.json", "checkpoint.pt", "result.json"} & set(files):
            yield Path(folder)


def read_runs(paths: list[Path], tag: str = RETURN) -> tuple[list[Run], list[str]]:
    """The runs in or under these paths, and a line for each that cannot be read."""
    runs, unreadable = [], []

    @contextmanager
    def reading(place: object) -> Iterator[None]:
        try:
            with user_error("a file is damaged, or lacks a key", *DAMAGE):
                yield
        except UserError as error:
            unreadable.append(f"{place}: unreadable: {error}")

    for directory in run_directories(paths):
        with reading(directory):
            runs.append(read_directory(directory, tag))
    for path in dict.fromkeys(path for path in paths if not path.is_dir()):
        with reading(path):
            for number, record in enumerate(read_json(path, list), 1):
                with reading(place := f"{path}#{number}"):
                    runs.append(read_record(place, record, tag))
    return runs, unreadable
