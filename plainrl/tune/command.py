"""Search for good settings with Optuna. Flags after -- go to the script.

    plainrl tune trpo_mpi.py --range max-kl=1e-3:0.1:log --range num-steps=64,256 -- --agent trpo

The same command again goes on with the search, and so does a larger --trials. At the end, the
winner and the untuned settings are trained on fresh seeds, and the winner is written to best.json.
"""

import argparse
import itertools
import json
import shlex
from dataclasses import replace
from pathlib import Path

import filelock

from plainrl.errors import Parser, UserError, count, user_error, write_whole, writing
from plainrl.records.identity import essential
from plainrl.report import command as report
from plainrl.sweep import flags
from plainrl.sweep.command import run_here, summarise
from plainrl.sweep.jobs import FINISHED
from plainrl.sweep.pool import lock
from plainrl.tune.search import Search

FRESH_SEEDS = 5


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = Parser("plainrl tune", __doc__)
    add = parser.add_argument
    add("script", type=Path, metavar="SCRIPT", help="one of the scripts, or your copy")
    forms = "LOW:HIGH, LOW:HIGH:log, or choices as A,B,C"
    add("--range", action="append", default=[], metavar="NAME=RANGE", help=forms)
    add("--ranges", type=Path, metavar="FILE", help='JSON: {"gamma": "0.9:1", "tau": [0.5, 1]}')
    add("--trials", type=count, default=30, metavar="N", help="in all (default: 30)")
    flags.add_shared_flags(parser, "runs/tune")
    fresh = f"for the winner; default: the {FRESH_SEEDS} after the largest of --seeds"
    add("--fresh-seeds", nargs="+", type=flags.seed, metavar="N", help=fresh)
    add("--score", default="eval_return_mean", metavar="KEY", help="to maximise (%(default)s)")
    args = flags.parse(parser, argv)
    following = range(max(args.seeds) + 1, max(args.seeds) + 1 + FRESH_SEEDS)
    args.fresh_seeds = list(dict.fromkeys(args.fresh_seeds or following))
    if used := set(args.fresh_seeds) & set(args.seeds):
        raise UserError(f"--fresh-seeds must not be among --seeds, as {min(used)} is")
    return args


def best_file(search: Search, folder: Path) -> Path:
    """Each study keeps the first name that was free when it ended."""
    if "best" not in search.study.user_attrs:
        names = itertools.chain(["best.json"], (f"best-{n}.json" for n in itertools.count(2)))
        search.study.set_user_attr("best", next(x for x in names if not (folder / x).exists()))
    return folder / str(search.study.user_attrs["best"])


def confirm(search: Search, args: argparse.Namespace) -> int:
    """The best of many noisy scores is too high, so the winner is scored again, on fresh seeds."""
    winner = search.values(search.ranked()[0].params)
    tuned_flags = args.flags + flags.as_flags(winner)
    (resolved,) = search.script.check([tuned_flags], [])
    tuned = replace(search.plan(winner), settings=resolved.settings, files=resolved.files)
    kept = {k: v for k, v in essential(tuned.settings).items() if k not in ("seed", "exp_name")}
    write_whole(best := best_file(search, args.log_dir), f"{json.dumps(kept, indent=2)}\n".encode())

    sides = {"untuned": (args.flags, search.untuned), "tuned": (tuned_flags, tuned)}
    folder, jobs = args.log_dir / "fresh", []
    for seed, (name, (words, plan)) in itertools.product(args.fresh_seeds, sides.items()):
        named = replace(plan, settings=plan.settings | {"exp_name": name})
        jobs.append(search.script.job(folder, [*words, "--exp-name", name], named, seed))
    earlier = sum(job.state == FINISHED for job in jobs)
    signal = run_here(jobs, args.jobs, search.script.gpus)
    if any(job.state != FINISHED for job in jobs):
        summarise(jobs, earlier, folder)
        return 128 + signal if signal else 1

    print(f"\nOn the fresh seeds {' '.join(map(str, args.fresh_seeds))}:\n")
    labels = [word for name in sides for word in ("--label", name, name)]
    places = [str(job.directory.absolute()) for job in jobs]
    report.main([*places, *labels, "--baseline", "untuned", "--score", args.score])
    print(f"\nThe winner is {flags.shown(winner)}")
    print(f"Use it with: --config {shlex.quote(str(best))}")
    return 0


def main(argv: list[str]) -> int:
    args = parse_args(argv)
    search, path = Search(args), args.log_dir / "study.lock"
    with (
        writing(path),
        user_error(f"another plainrl tune is using {path.parent}", filelock.Timeout),
    ):
        held = lock(path)
    with held:
        signal = search.run()
        if signal or search.waiting:
            print(*search.waiting, sep="\n")
            print(f"{search.trials_left()} of {args.trials} trials left; the same command goes on")
            return 128 + signal if signal else 1
        print(search.table())
        return confirm(search, args)
