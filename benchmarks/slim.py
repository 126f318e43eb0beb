"""Make a trained agent that is small enough to commit, from a run directory.

    python -m benchmarks.slim runs/NAME agents/NAME --half

It keeps the settings and the acting network, and its result is that of the weights as they are
stored. Without an optimiser it can be evaluated and exported, but not resumed.
"""

import importlib
import json
from pathlib import Path

import torch
import tyro

from benchmarks.record import TRACE, command
from plainrl.errors import read_json
from plainrl.hiding import without_free_text
from plainrl.records.runs import read_directory

PLACES = {"run_dir": None, "resume": None, "config": None, "log_dir": "runs"}


def main(
    source: Path, output: Path, /, half: bool = False, episodes: int = 30, env_id: str = ""
) -> None:
    """Write the directory `output`, and print its result.

    Args:
        source: a run directory
        output: the new directory
        half: store the layers' weights in float16; running statistics stay as they are
        episodes: how many its result is over
        env_id: where they are played, if not where it trained
    """
    run = read_directory(source)
    script = importlib.import_module(run.name)
    best = run.config.get("eval_policy") == "best" and (source / "best.pt").exists()
    saved = torch.load(source / ("best.pt" if best else "checkpoint.pt"), weights_only=True)
    names = "format_version", "global_step", "recent_returns", "envs"
    kept = {name: saved[name] for name in names if name in saved}
    kept["agent"] = dict(saved["agent"])
    for name, tensor in saved["agent"].items():
        if half and name.endswith("weight"):
            kept["agent"][name] = tensor.half()
    output.mkdir(parents=True)
    torch.save(kept, output / "checkpoint.pt")
    config = without_free_text(read_json(source / "config.json") | PLACES | {"num_threads": None})
    script.write_json(output / "config.json", config)
    calls = [{key: call[key] for key in TRACE if key in call} for call in run.invocations]
    script.write_json(output / "run.json", {"command": command(run.config), "invocations": calls})

    flags = ["--evaluate", str(output), "--eval-episodes", str(episodes)]
    flags += ["--env-kwargs", json.dumps(run.config.get("env_kwargs", {}))]
    args = script.parse_args([*flags, "--env-id", env_id or run.config["env_id"]])
    result = script.evaluate_saved(output, args)
    script.write_json(output / "result.json", result)
    print(json.dumps(result))


if __name__ == "__main__":
    tyro.cli(main)
