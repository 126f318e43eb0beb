"""Search for good settings with Optuna. Flags after -- go to the script.

    plainrl tune trpo_mpi.py --range max-kl=1e-3:0.1:log --range num-steps=64,256 -- --agent trpo

The same command again goes on with the search, and so does a larger --trials. At the end, the
winner and the untuned settings are trained on fresh seeds, and the winner is written to best.json.
"""

from __future__ import annotations

import argparse
import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from plainrl import flags, report
from plainrl.errors import Parser, UserError, count, require_extra, user_error
from plainrl.jobs import FINISHED
from plainrl.pool import Pool, share_out
from plainrl.progress import Progress
from plainrl.runs import essential
from plainrl.sweep import summarise

if TYPE_CHECKING:
    from plainrl.search import Search

FRESH_SEEDS = 5


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = Parser("plainrl tune", __doc__)
    add = parser.add_argument
    add("script", type=Path, metavar="SCRIPT", help="one of the scripts, or your copy")
    forms = "LOW:HIGH, LOW:HIGH:log, or choices as A,B,C"
    add("--range", action="append", default=[], metavar="NAME=RANGE", help=forms)
    add(
        "--ranges",
        type=Path,
        metavar="FILE",
        help='JSON, as in {"gamma": "0.9:1", "tau": [0.5, 1]}',
    )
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


def confirm(search: Search, args: argparse.Namespace) -> int:
    """The best of many noisy scores is too high, so the winner is scored again, on fresh seeds."""
    winner = search.winner()
    tuned_flags = [*args.flags, *winner]
    (tuned,) = search.script.check([tuned_flags], []).settings
    kept = {k: v for k, v in essential(tuned).items() if k not in ("seed", "exp_name", "files")}
    best = args.log_dir / "best.json"
    with user_error(f"cannot write {best}", OSError):
        best.write_text(json.dumps(kept, indent=2) + "\n")

    sides = {"untuned": (args.flags, search.untuned), "tuned": (tuned_flags, tuned)}
    folder = args.log_dir / "fresh"
    jobs = [
        search.script.job(folder, [*words, "--exp-name", name], settings | {"exp_name": name}, seed)
        for seed in args.fresh_seeds
        for name, (words, settings) in sides.items()
    ]
    to_do = [job for job in jobs if job.state != FINISHED]
    slots = share_out(args.jobs, len(to_do), search.gpus, tuned)
    signal = Pool(slots, Progress(len(to_do))).run(iter([job]) for job in to_do)
    if any(job.state != FINISHED for job in jobs):
        summarise(jobs, len(jobs) - len(to_do), folder)
        return 128 + signal if signal else 1

    print(f"\nOn the fresh seeds {' '.join(map(str, args.fresh_seeds))}:\n")
    labels = [word for name in sides for word in ("--label", name, name)]
    places = [str(job.directory.absolute()) for job in jobs]
    report.main([*places, *labels, "--baseline", "untuned", "--score", args.score])
    print(f"\nThe winner is {shlex.join(winner)}")
    print(f"Use it with: --config {shlex.quote(str(best))}")
    return 0


def main(argv: list[str]) -> int:
    args = parse_args(argv)
    require_extra("tune")
    from plainrl.search import Search

    search = Search(args)
    with user_error(f"cannot write to --log-dir {args.log_dir}", OSError):
        args.log_dir.mkdir(parents=True, exist_ok=True)
    with user_error(f"another plainrl tune is using {args.log_dir}", filelock.Timeout):
        lock = filelock.FileLock(args.log_dir / "study.lock").acquire(blocking=False)
    with lock:
        signal = search.run()
        if signal or search.trials_left():
            print(f"{search.trials_left()} of {args.trials} trials left; the same command goes on")
            return 128 + signal if signal else 1
        print(search.table())
        return confirm(search, args)
