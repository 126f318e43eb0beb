"""Draw learning curves, and print a Markdown table of final scores.

    python benchmarks/plot.py runs --output curves.png
    python benchmarks/plot.py benchmarks/results/dqn_factory.json runs/*my-idea* --x minutes

Runs that differ only in their seed form a group: a line for their mean, a band for their range.
"""

import argparse
import json
import sys
import textwrap
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

Run = dict[str, Any]  # its config, its result, and a curve with rows of (step, minutes, return)
Groups = dict[str, dict[str, list[Run]]]  # by environment, then by label

POINTS = 50
# Settings that do not change what is learned.
INCIDENTAL = """seed exp_name device num_threads log_dir run_dir resume evaluate config preset
    capture_video checkpoint_minutes eval_episodes initial_peers host_maddrs announce_maddrs"""


def read_run(directory: Path) -> Run:
    """A run's curve is the mean return of the episodes that ended in each fiftieth of it."""
    result = directory / "result.json"
    run: Run = {
        "config": json.loads((directory / "config.json").read_bytes()),
        "result": json.loads(result.read_bytes()) if result.exists() else {},
        "curve": [],
    }
    events = EventAccumulator(str(directory), size_guidance={"scalars": 0}).Reload()
    tags = events.Tags()["scalars"]
    if "eval/periodic_return" in tags:
        points = events.Scalars("eval/periodic_return")
        run["evaluations"] = [(point.step, round(point.value, 2)) for point in points]
    if "charts/episodic_return" not in tags:
        return run
    episodes = events.Scalars("charts/episodic_return")
    times, steps, returns = np.array([(e.wall_time, e.step, e.value) for e in episodes]).T
    if "swarm/steps" in tags:  # count all peers' steps
        own, total = np.array([(e.step, e.value) for e in events.Scalars("swarm/steps")]).T
        total, first = np.unique(total, return_index=True)  # where each round ended
        steps = np.interp(steps, own[first], total) if len(total) > 1 else steps

    # Each resume starts an event file. The pause before it is not training time.
    files = directory.glob("events.out.tfevents.*")
    starts = np.sort([EventAccumulator(str(file)).FirstEventTimestamp() for file in files])
    since = np.maximum(starts[np.searchsorted(starts, times, "right") - 1], [0, *times[:-1]])
    minutes = np.cumsum(times - since) / 60

    bins = np.ceil(steps / max(1, steps[-1]) * POINTS)
    for chosen in (bins == index for index in np.unique(bins)):
        row = steps[chosen].mean(), minutes[chosen].mean(), returns[chosen].mean()
        run["curve"].append((round(row[0]), round(row[1], 4), float(f"{row[2]:.4g}")))
    return run


def read(path: Path) -> list[Run]:
    """The runs in a file of results, or in or under a directory."""
    try:
        if path.is_file():
            runs: list[Run] = [
                {key: run[key] for key in ("config", "result", "curve")}
                for run in json.loads(path.read_bytes())
            ]
        else:
            runs = [read_run(file.parent) for file in sorted(path.rglob("checkpoint.pt"))]
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"error: cannot read runs from {path} ({error!r})")
    if not runs:
        sys.exit(f"error: there is no run in {path}")
    return runs


def group(runs: list[Run]) -> Groups:
    """A label is the experiment's name, and the settings that differ from the first run's."""
    groups: Groups = {}
    for run in runs:
        config, labels = run["config"], groups.setdefault(run["config"]["env_id"], {})
        peers = [other["config"] for other in runs if other["config"]["env_id"] == config["env_id"]]
        first = next(other for other in peers if other.keys() == config.keys())
        names = [n for n in config if config[n] != first[n] and n not in INCIDENTAL.split()]
        label = " ".join([config["exp_name"], *(f"{name}={config[name]}" for name in names)])
        labels.setdefault(label, []).append(run)
    return groups


def spread(values: list[float | None]) -> str:
    """The mean and the standard deviation over runs, then each run."""
    known = [value for value in values if value is not None]
    each = ", ".join("none" if value is None else f"{value:.1f}" for value in values)
    return f"{fmean(known):.1f} ± {stdev(known):.1f} ({each})" if len(known) > 1 else each


def table(groups: Groups) -> str:
    rows = [["environment", "runs", "seeds", "steps", "evaluation", "last 100 in training"]]
    rows.append(["---"] * len(rows[0]))
    for env_id, labels in groups.items():
        for label, runs in labels.items():
            results = [run["result"] for run in runs]
            seeds = ", ".join(str(run["config"]["seed"]) for run in runs)
            steps = [r.get("swarm_steps", r.get("steps", "unfinished")) for r in results]
            keys = "eval_return_mean", "train_return_mean"
            scores = [spread([result.get(key) for result in results]) for key in keys]
            rows.append([env_id, label, seeds, ", ".join(map(str, dict.fromkeys(steps))), *scores])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def band(runs: list[Run], x: str) -> tuple[Any, Any]:
    """Shared x values, and the runs' curves at them. A run that stopped sooner keeps its last."""
    curves, column = [np.array(run["curve"]) for run in runs if run["curve"]], int(x == "minutes")
    start, end = min(c[0, column] for c in curves), max(c[-1, column] for c in curves)
    xs = np.linspace(start, end, 2 * POINTS)
    return xs, np.array([np.interp(xs, curve[:, column], curve[:, 2]) for curve in curves])


def draw(groups: Groups, x: str, marks: dict[str, dict[str, float]], output: Path) -> None:
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter
    except ModuleNotFoundError:
        sys.exit("error: drawing needs matplotlib: pip install matplotlib")
    columns = min(3, len(groups))
    rows = -(-len(groups) // columns)
    entries = max(len(labels) + len(marks.get(env_id, {})) for env_id, labels in groups.items())
    figure = Figure((4.5 * columns + 1.5, (3.4 + 0.17 * entries) * rows), layout="constrained")
    for i, (env_id, labels) in enumerate(groups.items()):
        axes = figure.add_subplot(rows, columns, i + 1, title=env_id, xlabel=x)
        for label, runs in labels.items():
            if any(run["curve"] for run in runs):
                xs, ys = band(runs, x)
                (line,) = axes.plot(xs, ys.mean(0), label=textwrap.fill(f"{label} (n={len(ys)})"))
                axes.fill_between(xs, ys.min(0), ys.max(0), color=line.get_color(), alpha=0.2, lw=0)
        for j, (source, score) in enumerate(marks.get(env_id, {}).items()):
            axes.axhline(score, color="grey", linestyle=("--", ":", "-.")[j % 3], label=source)
        if x == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_ylabel("training return")
        axes.grid(alpha=0.3)
        if axes.lines:  # below the panel, where a long legend hides no curve
            axes.legend(fontsize="small", loc="upper left", bbox_to_anchor=(0, -0.2), frameon=False)
    figure.savefig(output, dpi=90)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    paths = "run directories, directories that hold some, or files from benchmarks/results"
    parser.add_argument("paths", nargs="+", type=Path, help=paths)
    parser.add_argument("--x", choices=["steps", "minutes"], default="steps")
    parser.add_argument("--output", type=Path, default=Path("curves.png"), help="PNG, SVG or PDF")
    parser.add_argument("--marks", type=Path, help="scores to mark: {env_id: {source: score}}")
    args = parser.parse_args(argv)
    groups = group([run for path in args.paths for run in read(path)])
    print(table(groups))
    try:
        draw(groups, args.x, json.loads(args.marks.read_bytes()) if args.marks else {}, args.output)
    except (OSError, ValueError) as error:
        sys.exit(f"error: check --marks and --output ({error})")


if __name__ == "__main__":
    main()
