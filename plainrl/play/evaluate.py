"""Score each checkpoint that runs have kept with --keep-checkpoints.

    plainrl evaluate runs/idea --episodes 20
    plainrl report runs/idea --tag eval/checkpoints --plot idea.png

This runs the code in each checkpoint's script.py: evaluate only runs that you trust.
"""

import json
from pathlib import Path

from plainrl.errors import Parser, UserError, count, write_whole
from plainrl.importing import parse, refusals
from plainrl.play.saved import find_modules, script_of
from plainrl.records.runs import KEPT, SCORES, kept_checkpoints, run_directories
from plainrl.report.tables import markdown, rounded

COLUMNS = {"return": "eval_return_mean", "sd": "eval_return_std", "length": "eval_length_mean"}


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
        # All play the same episodes, even if a resume has changed the seed or their number.
        script, results = script_of(checkpoints[-1], args.script), []
        last = parse(script, [f"--evaluate={checkpoints[-1]}"])
        flags = [f"--seed={last.seed}", f"--eval-episodes={args.episodes or last.eval_episodes}"]
        for kept in checkpoints:
            with refusals(script := script_of(kept, args.script)):
                settings = parse(script, [f"--evaluate={kept}", *flags])
                results.append(script.evaluate_saved(kept, settings))
        rows = [
            {"steps": f"{x['steps']:,}"} | {name: rounded(x[key]) for name, key in COLUMNS.items()}
            for x in results
        ]
        print(f"## {run}\n\n{markdown(rows)}\n", flush=True)
        write_whole(run / SCORES, json.dumps(results, indent=2).encode())
    print(f"plainrl report draws them, with --tag {KEPT} --plot FILE")
    return 0
