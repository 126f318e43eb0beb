"""Keep the settings, results and learning curves of runs, in a file small enough to commit.

    python -m benchmarks.record benchmarks/results/NAME.json runs/A runs/B --hardware "..."

Each run is one line. `plainrl report` reads the file as it reads run directories.
"""

import importlib
import json
import shlex
from pathlib import Path
from typing import Any

import tyro

from plainrl.events import read_scalars
from plainrl.runs import read_directory

PERIODIC = "eval/periodic_return"
TRACE = (
    "script",
    "script_sha256",
    "git_commit",
    "git_dirty",
    "device",
    "precision",
    "ranks",
    "files",
    "revived_at",
)


def command(config: dict[str, Any]) -> str:
    """The flags in which a run differs from its script's defaults."""
    script = importlib.import_module(config["exp_name"])
    words = ["python", f"{config['exp_name']}.py"]
    for name, default in json.loads(json.dumps(vars(script.Args()))).items():
        value, flag = config.get(name, default), name.replace("_", "-")
        if name in (*script.NEVER_RESTORED, "log_dir") or (value == default and name != "seed"):
            continue
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, dict):
            words += [f"--{flag}", json.dumps(value)]
        else:
            words += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    if config.get("initial_peers"):  # the address differs each time
        words += ["--initial-peers", "ADDRESS"]
    return shlex.join(words)


def describe(directory: Path) -> dict[str, Any]:
    """Without the paths, which mean nothing elsewhere."""
    run = read_directory(directory)
    result = {key: value for key, value in run.result.items() if key != "run_dir"}
    record: dict[str, Any] = {
        "config": run.config | dict.fromkeys(["run_dir", "log_dir", "resume", "config"]),
        "result": result | {"finished": run.finished},
        "invocations": [
            {key: call[key] for key in TRACE if key in call} for call in run.invocations
        ],
        "curve": [(round(x), round(t, 4), float(f"{y:.4g}")) for x, t, y in run.curve.tolist()],
    }
    if (points := read_scalars(directory, [PERIODIC]).get(PERIODIC)) is not None:
        record["evaluations"] = [(round(x), round(y, 2)) for x, _, y in points.tolist()]
    return record


def main(output: Path, runs: list[Path], /, hardware: str, launcher: str = "") -> None:
    """Write `output`, from these run directories.

    Args:
        output: the JSON file
        runs: run directories
        hardware: what they ran on
        launcher: what stood before the command, such as "mpiexec -n 2"
    """
    lines = []
    for run in map(describe, runs):
        header = {"command": f"{launcher} {command(run['config'])}".strip(), "hardware": hardware}
        lines.append(json.dumps(header | run, separators=(",", ":")))
    output.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    tyro.cli(main)
