"""Keep the settings, results and learning curves of runs, in a file small enough to commit.

    python -m benchmarks.record benchmarks/results/NAME.json runs/A runs/B --hardware "..."

Each run is one line. benchmarks/plot.py reads the file as it reads run directories.
"""

import importlib
import json
import shlex
from pathlib import Path
from typing import Any

import tyro

from benchmarks.plot import read_run


def command(config: dict[str, Any]) -> str:
    """The flags in which a run differs from its script's defaults."""
    script = importlib.import_module(config["exp_name"])
    words = ["python", f"{config['exp_name']}.py"]
    for name, default in json.loads(json.dumps(vars(script.Args()))).items():
        value, flag = config[name], name.replace("_", "-")
        if name in (*script.NEVER_RESTORED, "log_dir") or (value == default and name != "seed"):
            continue
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    if config.get("initial_peers"):  # the address differs each time
        words += ["--initial-peers", "ADDRESS"]
    return shlex.join(words)


def main(output: Path, runs: list[Path], /, hardware: str, launcher: str = "") -> None:
    """Write `output`, from these run directories.

    Args:
        output: the JSON file
        runs: run directories
        hardware: what they ran on
        launcher: what stood before the command, such as "mpiexec -n 2"
    """
    lines = []
    for run in map(read_run, runs):
        header = {"command": f"{launcher} {command(run['config'])}".strip(), "hardware": hardware}
        for place in ("run_dir", "log_dir", "resume", "config"):  # they mean nothing elsewhere
            run["config"][place] = None
        run["result"].pop("run_dir", None)
        lines.append(json.dumps(header | run, separators=(",", ":")))
    output.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    tyro.cli(main)
