"""Score each checkpoint that runs have kept with --keep-checkpoints, on the run's present task.

    plainrl evaluate runs/idea --episodes 20
    plainrl report runs/idea --tag eval/checkpoints --plot idea.png

This runs the code in each checkpoint's script.py: evaluate only runs that you trust.
"""

import json
from pathlib import Path
from typing import Any

import gymnasium as gym

from environments.adapters.state import Moments, stateful_layers
from plainrl.errors import Parser, UserError, count, write_whole
from plainrl.play.recipe import first_copy
from plainrl.play.saved import Saved, find_modules
from plainrl.records.runs import KEPT, SCORES, kept_checkpoints, run_directories
from plainrl.report.tables import markdown, rounded

COLUMNS = {"return": "eval_return_mean", "sd": "eval_return_std", "length": "eval_length_mean"}


def task_state(envs: Any) -> dict[str, Any]:
    """Their state, such as a curriculum's, but for that of wrappers which only shape what a policy
    sees. A policy needs those as it had them."""
    state: dict[str, Any] = envs.state_dict()
    for copy in state.get("copies", []):
        for name, layer in stateful_layers(first_copy(envs).env).items():
            if isinstance(layer, Moments | gym.ObservationWrapper):
                del copy["layers"][name]
    return state


def score_checkpoints(run: Path, script: Path | None, episodes: int | None) -> list[dict[str, Any]]:
    """Each has its own script, settings and weights, but plays the episodes that the run would."""
    present = Saved(run, script, plain=False)
    present.change(eval_episodes=episodes or present.args.eval_episodes)
    with present.loaded() as (_, envs):
        task = task_state(envs)
    shared = {name: x for name, x in vars(present.args).items() if name.startswith("eval_")}
    results = []
    for directory in kept_checkpoints(present.run):
        kept = Saved(directory, script, plain=False)
        kept.change(seed=present.args.seed, **shared)
        with kept.loaded(present.make_envs) as (agent, envs):
            envs.load_state_dict(task)
            played = kept.script.evaluate(agent, envs, kept.args)
        results.append(kept.script.make_result(int(directory.name), played))
    return results


def main(argv: list[str]) -> int:
    parser = Parser("plainrl evaluate", __doc__)
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="RUN", help="runs, or directories that hold some")
    add("--episodes", type=count, metavar="N", help="for each checkpoint; default: the run's")
    add("--script", type=Path, metavar="FILE", help="use this script, and not the run's own")
    args = parser.parse_args(argv)
    find_modules(args)
    runs = {run: kept_checkpoints(run) for run in run_directories(args.paths)}
    if not any(runs.values()):
        raise UserError(f"no checkpoints in {args.paths[0]}; train with --keep-checkpoints")

    for run, checkpoints in runs.items():
        if not checkpoints:
            print(f"## {run} has kept no checkpoints\n")
            continue
        results = score_checkpoints(run, args.script, args.episodes)
        rows = [
            {"steps": f"{x['steps']:,}"} | {name: rounded(x[key]) for name, key in COLUMNS.items()}
            for x in results
        ]
        print(f"## {run}\n\n{markdown(rows)}\n", flush=True)
        write_whole(run / SCORES, json.dumps(results, indent=2).encode())
    print(f"plainrl report draws them, with --tag {KEPT} --plot FILE")
    return 0
