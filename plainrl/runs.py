"""Finding and reading runs: run directories, and the files of them in benchmarks/results/."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from plainrl.errors import UserError, read_json, user_error
from plainrl.events import read_scalars
from plainrl.stats import Array

Settings = dict[str, Any]

RETURN = "charts/episodic_return"
POINTS = 50  # in a curve
# Settings that say where and how a run is carried out, and change neither its policy nor its score.
INCIDENTAL = """device num_threads log_dir run_dir resume auto_resume evaluate config preset
    max_minutes checkpoint_minutes capture_video track wandb_project_name wandb_entity
    initial_peers host_maddrs announce_maddrs"""
DAMAGE = OSError, ValueError, LookupError, TypeError, AttributeError, DecodeError


@dataclass
class Run:
    place: str  # its directory, or a file and its number there
    config: Settings
    result: dict[str, Any]
    invocations: list[dict[str, Any]]  # none, for a run from before run.json
    curve: Array  # rows of (step, minutes, value)
    finished: bool

    def __post_init__(self) -> None:
        """Everything is looked up here, so that a damaged run fails while it is read."""
        self.task = str(self.config["env_id"])
        self.name = str(self.config["exp_name"])
        self.seed = int(self.config["seed"])
        self.steps = self.number("swarm_steps") or self.number("steps")
        # A run that was resumed after an edit was trained by both versions.
        versions = dict.fromkeys(call["script_sha256"][:8] for call in self.invocations)
        self.code = "+".join(versions) or "unknown"
        self.script = str(self.invocations[0]["script"]) if self.invocations else "unknown"
        self.files = dict(self.invocations[-1].get("files", {})) if self.invocations else {}
        self.ranks = int(self.invocations[-1].get("ranks", 1)) if self.invocations else None

    def number(self, key: str) -> float | None:
        value = self.result.get(key)
        return value if isinstance(value, int | float) and math.isfinite(value) else None


def essential(config: Settings) -> Settings:
    return {name: value for name, value in config.items() if name not in INCIDENTAL.split()}


def is_finished(config: Settings, result: dict[str, Any]) -> bool:
    if "finished" in result or not result:
        return bool(result.get("finished"))
    # The first release did not say. It evaluated unless a signal stopped it.
    all_steps = bool(result["steps"] >= config["total_timesteps"])
    if not result.get("eval_episodes"):
        return all_steps and not config.get("eval_episodes")
    return all_steps or (result["seconds"] or 0) < 60 * (config.get("max_minutes") or math.inf)


def read_result(directory: Path) -> dict[str, Any]:
    path = directory / "result.json"
    result: dict[str, Any] = read_json(path) if path.exists() else {}
    return result


def averaged(points: Array) -> Array:
    """The mean of the finite points in each fiftieth of a run."""
    points = points[np.isfinite(points).all(axis=1)]
    parts = np.ceil(points[:, 0] / points[:, 0].max(initial=1) * POINTS)
    return np.reshape([points[parts == part].mean(axis=0) for part in np.unique(parts)], (-1, 3))


def read_directory(directory: Path, tag: str = RETURN) -> Run:
    config, result = read_json(directory / "config.json"), read_result(directory)
    trace = directory / "run.json"
    invocations = read_json(trace)["invocations"] if trace.exists() else []
    scalars = read_scalars(directory, {tag, "charts/SPS", "swarm/steps"})
    points = scalars.get(tag, np.empty((0, 3))).copy()
    if "swarm/steps" in scalars:  # count all peers' steps
        own, _, total = scalars["swarm/steps"].T
        total, first = np.unique(total, return_index=True)  # where each round ended
        if len(total) > 1:
            points[:, 0] = np.interp(points[:, 0], own[first], total)

    # A run that is being extended still has the result of its first, shorter self.
    logged = scalars["charts/SPS"][-1, 0] if "charts/SPS" in scalars else 0
    finished = is_finished(config, result) and logged <= result["steps"]
    return Run(str(directory), config, result, invocations, averaged(points), bool(finished))


def read_record(place: str, record: dict[str, Any], tag: str) -> Run:
    """A record keeps the curve of training returns alone."""
    config, result = record["config"], record["result"]
    curve = np.array(record["curve"] if tag == RETURN else [], dtype=float).reshape(-1, 3)
    invocations = record.get("invocations", [])
    return Run(place, config, result, invocations, curve, is_finished(config, result))


def run_directories(root: Path, visited: set[Path]) -> Iterator[Path]:
    """Each one once, however many paths and links lead to it."""
    for folder, folders, files in os.walk(root, followlinks=True):
        if (real := Path(folder).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if {"config.json", "checkpoint.pt", "result.json"} & set(files):
            yield Path(folder)


def read_runs(paths: Iterable[Path], tag: str = RETURN) -> tuple[list[Run], list[str]]:
    """The runs in or under these paths, and a line for each that cannot be read."""
    runs, unreadable = [], []
    visited: set[Path] = set()
    sources: dict[str, Any] = {}
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist")
        if path.is_dir():
            sources |= {str(found): found for found in run_directories(path, visited)}
            continue
        try:
            sources |= {f"{path}#{i}": record for i, record in enumerate(read_json(path, list), 1)}
        except UserError as error:
            unreadable.append(f"{path}: unreadable: {error}")
    for place, source in sources.items():
        try:
            with user_error("a file is damaged, or lacks a key", *DAMAGE):
                if isinstance(source, Path):
                    runs.append(read_directory(source, tag))
                else:
                    runs.append(read_record(place, source, tag))
        except UserError as error:
            unreadable.append(f"{place}: unreadable: {error}")
    return runs, unreadable
