"""Keep the figures and the learning curves of finished runs, in a file small enough to commit.

    python -m benchmarks.record benchmarks/results/NAME.json runs/A runs/B --hardware "..."

Each run is one line: its command, its result, and rows of (step, mean of the last 100 returns).
"""

import importlib
import json
import shlex
from pathlib import Path
from statistics import fmean
from typing import Any

import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

POINTS = 50


def command(config: dict[str, Any]) -> str:
    """The flags in which a run differs from its script's defaults."""
    script = importlib.import_module(config["exp_name"])
    words = ["python", f"{config['exp_name']}.py"]
    for name, default in json.loads(json.dumps(vars(script.Args()))).items():
        value, flag = config[name], name.replace("_", "-")
        if name in script.NEVER_RESTORED or (value == default and name != "seed"):
            continue
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    return shlex.join(words)


def summarise(run: Path) -> dict[str, Any]:
    result = json.loads((run / "result.json").read_text())
    for key in (
        "run_dir",
        "seconds",
        "steps_per_second",
    ):  # speed.py times things, on a quiet machine
        del result[key]
    events = EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()
    episodes, curve = events.Scalars("charts/episodic_return"), []
    for step in (result["steps"] * (i + 1) // POINTS for i in range(POINTS)):
        if returns := [episode.value for episode in episodes if episode.step <= step][-100:]:
            curve.append((step, round(fmean(returns), 2)))
    summary = {"command": command(json.loads((run / "config.json").read_text())), **result}
    if "eval/periodic_return" in events.Tags()["scalars"]:
        points = events.Scalars("eval/periodic_return")
        summary["evaluations"] = [(point.step, round(point.value, 2)) for point in points]
    return summary | {"curve": curve}


def main(output: Path, runs: list[Path], /, hardware: str) -> None:
    """Write `output`, from these run directories."""
    lines = [json.dumps({"hardware": hardware} | summarise(run)) for run in runs]
    output.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    tyro.cli(main)
