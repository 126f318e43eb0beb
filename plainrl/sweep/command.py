"""Train scripts over seeds and a grid of settings. Flags after -- go to the scripts.

    plainrl sweep ppo_atari.py my_idea.py --set learning-rate=1e-4,3e-4 -- --env-id Pong

The same command again skips the runs that finished, and resumes the others.
"""

import argparse
import itertools
import math
import re
import shlex
from pathlib import Path

from plainrl.errors import Parser, UserError, count, require_extra
from plainrl.sweep import flags
from plainrl.sweep.jobs import FINISHED, Job
from plainrl.sweep.pool import Pool, share_out
from plainrl.sweep.progress import Progress
from plainrl.sweep.scripts import Script

Point = dict[str, object]  # of the grid: one value of each --set

MOST_POINTS = 1000


def minutes(text: str) -> float:
    """A time limit, written as for sbatch."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise argparse.ArgumentTypeError(f"must be minutes, H:MM:SS or D-HH, not {text!r}")
    parts = [int(part) for part in match[2].split(":")]
    units = (60, 1, 1 / 60) if match[1] or len(parts) == 3 else (1, 1 / 60)
    total = 24 * 60 * int(match[1] or 0) + sum(x * u for x, u in zip(parts, units, strict=False))
    if not total:
        raise argparse.ArgumentTypeError("must be above 0")
    return total


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = Parser("plainrl sweep", __doc__)
    parser.add_argument("scripts", nargs="+", type=Path, metavar="SCRIPT", help="or your copy")
    grid = "try each of these values, with each of those of every other --set"
    parser.add_argument("--set", action="append", default=[], metavar="NAME=A,B", help=grid)
    flags.add_shared_flags(parser, "runs")
    parser.add_argument("--slurm", action="store_true", help="send the runs to Slurm, as an array")
    add = parser.add_argument_group("with --slurm, for each run").add_argument
    limit = "as for sbatch; a run that needs more is requeued (default: 4:00:00)"
    for_slurm = [
        add("--partition", metavar="NAME"),
        add("--time", type=minutes, default=240, help=limit),
        add("--cores", type=count, default=1, metavar="N", help="default: 1"),
        add("--gpus", type=int, choices=[0, 1], default=0, help="default: 0"),
        add("--memory", metavar="SIZE", help="such as 8G"),
        add("--sbatch", action="append", default=[], metavar="KEY=VALUE", help="any other option"),
        add("--requeues", type=count, default=20, metavar="N", help="at most (default: 20)"),
        add("--detach", action="store_true", help="submit the jobs, and do not wait for them"),
        add("--executor", choices=["slurm", "local"], default="slurm", help="local needs no Slurm"),
    ]
    args = flags.parse(parser, argv)
    for option in for_slurm:
        if not args.slurm and getattr(args, option.dest) != option.default:
            raise UserError(f"--{option.dest} needs --slurm")
    return args


def make_grid(sets: list[str]) -> list[Point]:
    axes: dict[str, list[object]] = {}
    for text in sets:
        name, values = flags.split_name(text, "--set")
        axes.setdefault(name, []).extend(flags.split_values(values))
    if (size := math.prod(map(len, axes.values()))) > MOST_POINTS:
        raise UserError(f"--set makes {size:,} points, over {MOST_POINTS:,}; try plainrl tune")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def covering(grid: list[Point]) -> list[Point]:
    """A few points that between them have every value."""
    first_with = {str(value): point for point in reversed(grid) for value in point.items()}
    return [point for point in grid if point in first_with.values()] or grid


def make_jobs(args: argparse.Namespace) -> tuple[list[Job], list[str]]:
    """Every run of the grid, once all their flags have been checked, and the GPUs for them."""
    grid = make_grid(args.set)
    scripts = [Script(path) for path in args.scripts]
    words = [args.flags + flags.as_flags(point) for point in grid]
    here = ["--device", "cpu"] if args.slurm else []  # a login node has no GPU
    to_rehearse = [args.flags + flags.as_flags(point) + here for point in covering(grid)]
    plans = {script: script.check(words, to_rehearse) for script in scripts}
    jobs: dict[Path, Job] = {}
    # Seeds are outermost, so that a sweep that is cut short has some runs of each point.
    for seed, script, i in itertools.product(args.seeds, scripts, range(len(grid))):
        job = script.job(args.log_dir, words[i], plans[script][i], seed)
        job.note = flags.shown(grid[i])
        jobs.setdefault(job.directory, job)
    return list(jobs.values()), max((script.gpus for script in scripts), key=len)


def run_here(jobs: list[Job], at_a_time: int | None, gpus: list[str]) -> int:
    """Returns the signal that stopped them, or 0."""
    to_do = [job for job in jobs if job.state != FINISHED]
    slots = share_out(at_a_time, len(to_do), gpus, jobs[0].plan.settings)
    return Pool(slots, Progress(len(to_do))).run(iter([job]) for job in to_do)


def summarise(jobs: list[Job], earlier: int, log_dir: Path) -> None:
    unfinished = [job for job in jobs if job.state != FINISHED]
    for job in unfinished:
        print(job)
    skipped = f", {earlier} of them earlier" if earlier else ""
    print(f"{len(jobs) - len(unfinished)} of {len(jobs)} runs finished{skipped}")
    if unfinished:
        print("each run has its output in log.txt; the same command goes on")
    else:
        print(f"compare them with: plainrl report {shlex.quote(str(log_dir))}")


def main(argv: list[str]) -> int:
    args = parse_args(argv)
    if args.slurm:
        require_extra("slurm")
        from plainrl.sweep import slurm

        slurm.require_slurm(args)
    jobs, gpus = make_jobs(args)
    to_do = [job for job in jobs if job.state != FINISHED]
    if args.slurm:
        array = slurm.Array(to_do, args)
        signal = 0 if args.detach else array.wait()
    else:
        signal = run_here(jobs, args.jobs, gpus)
    summarise(jobs, len(jobs) - len(to_do), args.log_dir)
    if signal:
        return 128 + signal
    return 0 if args.detach or all(job.state == FINISHED for job in jobs) else 1
