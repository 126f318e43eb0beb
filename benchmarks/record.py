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

from plainrl.hiding import without_free_text
from plainrl.records.events import read_scalars
from plainrl.records.identity import INCIDENTAL, Invocation, essential, short
from plainrl.records.runs import read_directory

PERIODIC = "eval/periodic_return"
TRACE = (
    "script",
    "script_sha256",
    "git_commit",
    "git_dirty",
    "device",
    "precision",
    "ranks",
    "first_step",
    "spaces",
    "files",
    "replaced",
    "revived_at",
)
# A recorded command leaves out where the run went and how it was started, but not what it cost.
UNSAID = INCIDENTAL - {"num_threads", "max_minutes", "checkpoint_minutes"}


def command(config: dict[str, Any]) -> str:
    """The flags in which a run differs from its script's defaults."""
    script = importlib.import_module(config["exp_name"])
    words = ["python", f"{config['exp_name']}.py"]
    # Some defaults depend on the task.
    defaults = vars(script.Args(env_id=config["env_id"])) | {"env_id": script.Args.env_id}
    config = without_free_text(config)
    for name, default in json.loads(json.dumps(defaults, default=str)).items():
        value, flag = config.get(name, default), name.replace("_", "-")
        if name in UNSAID or (value == default and name != "seed"):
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


def trace(call: Invocation, is_last: bool) -> Invocation:
    """All that `report` tells runs apart by. The last one's settings are the run's config."""
    kept = {key: call[key] for key in TRACE if key in call}
    if "code" in call:
        kept["code"] = {module: short(sha) for module, sha in call["code"].items()}
    if "settings" in call and not is_last:
        kept["settings"] = without_free_text(essential(call["settings"]))
    return kept


def describe(directory: Path) -> dict[str, Any]:
    """Without paths, addresses and the text of keywords: a record is made to be shared."""
    run = read_directory(directory)
    result = {key: value for key, value in run.result.items() if key != "run_dir"}
    places = "run_dir", "log_dir", "resume", "config", "wandb_entity"
    addresses = run.config.keys() & {"initial_peers", "host_maddrs", "announce_maddrs"}
    record: dict[str, Any] = {
        "config": without_free_text(run.config) | dict.fromkeys([*places, *sorted(addresses)]),
        "result": result | {"finished": run.finished},
        "invocations": [trace(call, call is run.invocations[-1]) for call in run.invocations],
        "curve": [(round(x), round(t, 4), float(f"{y:.4g}")) for x, t, y in run.curve.tolist()],
    }
    if (points := read_scalars(directory, [PERIODIC]).get(PERIODIC)) is not None:
        record["evaluations"] = [(round(x), round(y, 2)) for x, _, y in points.tolist()]
    return record


def main(
    output: Path, runs: list[Path], /, hardware: str, launcher: str = "", append: bool = False
) -> None:
    """Write `output`, from these run directories.

    Args:
        output: the JSON file
        runs: run directories
        hardware: what they ran on
        launcher: what stood before the command, such as "mpiexec -n 2"
        append: keep the runs that `output` holds
    """
    records = json.loads(output.read_bytes()) if append else []
    for run in runs:
        words = f"{launcher} {command(read_directory(run).config)}".strip()
        records.append({"command": words, "hardware": hardware} | describe(run))
    lines = [json.dumps(record, separators=(",", ":")) for record in records]
    output.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    tyro.cli(main)
