"""Compare runs: a Markdown table for each task and, if asked, a figure and a CSV file.

    plainrl report runs/idea --baseline ppo_atari --reach 15 --plot idea.pdf --csv idea.csv

Runs with the same name, code and settings form a group. Unfinished, duplicate and unreadable runs
are left out, and listed.
"""

import argparse
import math
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from plainrl.errors import (
    Parser,
    UserError,
    read_json,
    require_extra,
    user_error,
    write_whole,
    writing,
)
from plainrl.records.events import scalar_tags
from plainrl.records.runs import KEPT, RETURN, Run, read_runs
from plainrl.report.groups import form_groups, label_groups, rename, select
from plainrl.report.tables import ENOUGH_SEEDS, Comparison, Table

PICTURES = ".png", ".pdf", ".svg", ".jpg", ".jpeg", ".tif", ".tiff", ".webp"
CLOCKS = "steps", "minutes"
FEW_SEEDS = f"(*) Too few seeds to tell: with under {ENOUGH_SEEDS}, an interval is much too narrow."


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = Parser("plainrl report", __doc__)
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="DIR", help="runs, or directories that hold some")
    add("--baseline", metavar="WORDS", help="the group to beat: words of its label")
    add("--comparable", action="store_true", help="give verdicts where environments differ too")
    add("--score", default="eval_return_mean", metavar="KEY", help="in result.json (%(default)s)")
    reach = "give the steps and minutes until the curve rises to this score"
    add("--reach", action="append", default=[], metavar="[TASK=]SCORE", help=reach)
    scales = "aggregate the tasks, each scaled by JSON {task: [low, high]}"
    add("--normalize", "--normalise", type=Path, metavar="FILE", help=scales)
    label = "rename the group that has these words in its label"
    add("--label", nargs=2, action="append", default=[], metavar=("WORDS", "NAME"), help=label)
    add("--unfinished", action="store_true", help="show unfinished runs, in groups of their own")
    add("--csv", type=Path, metavar="FILE", help="write a row for each run")
    add("--latex", type=Path, metavar="FILE", help="write the tables for LaTeX, with booktabs")
    add("--show-text", action="store_true", help="show the text in --env-kwargs and the like")
    add("--plot", type=Path, metavar="FILE", help="draw the curves, as PNG, PDF or SVG")
    add("--tag", default=RETURN, help="the TensorBoard scalar for the curves (%(default)s)")
    add("--x", choices=[*CLOCKS, "both"], default="steps", help="the curves' axis (steps)")
    add("--marks", type=Path, metavar="FILE", help="draw JSON {task: {source: score or curve}}")
    args = parser.parse_intermixed_args(argv)
    if args.plot and args.plot.suffix.lower() not in PICTURES:
        raise UserError(f"--plot {args.plot} must end in one of {', '.join(PICTURES)}")
    if args.csv and args.csv.suffix.lower() == ".json":  # a slip would overwrite results
        raise UserError(f"--csv {args.csv} must not be a JSON file")
    if args.latex and args.latex.suffix.lower() != ".tex":
        raise UserError(f"--latex {args.latex} must end in .tex")
    if args.marks and not args.plot:
        raise UserError("--marks needs --plot")
    return args


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def read_goals(texts: list[str], tasks: list[str]) -> dict[str, float]:
    goals: dict[str, float] = {}
    for text in texts:
        task, _, score = text.rpartition("=")
        if task and task not in tasks:
            raise UserError(f"--reach {text}: the tasks are {', '.join(tasks)}")
        with user_error(f"--reach {text} must be SCORE or TASK=SCORE", ValueError):
            goals |= dict.fromkeys([task] if task else tasks, float(score))
    return goals


def read_scales(path: Path, tasks: list[str]) -> dict[str, list[float]]:
    scales: dict[str, Any] = read_json(path)
    for task in tasks:
        scale = scales.get(task)
        pair = isinstance(scale, list) and len(scale) == 2 and all(map(is_number, scale))
        if not pair or scales[task][0] >= scales[task][1]:
            raise UserError(f'{path} must hold "{task}": [low, high], two numbers that rise')
    return {task: scales[task] for task in tasks}


def is_curve(mark: object) -> bool:
    """Whether it has "scores", and as many numbers on one or both of the clocks."""
    if not isinstance(mark, dict) or len(mark) < 2 or mark.keys() - set(CLOCKS) != {"scores"}:
        return False
    numbers = all(isinstance(row, list) and all(map(is_number, row)) for row in mark.values())
    return numbers and {len(row) for row in mark.values()} == {len(mark["scores"]) or 1}


def read_marks(path: Path, tasks: list[str]) -> dict[str, dict[str, Any]]:
    marks: dict[str, Any] = read_json(path)
    for task, scores in marks.items():
        if not isinstance(scores, dict) or not all(
            is_number(mark) or is_curve(mark) for mark in scores.values()
        ):
            raise UserError(
                f'{path}: "{task}" must hold numbers by name, as in {{"human": 30.5}}, or curves, '
                'as in {"paper": {"steps": [0, 1e6], "scores": [2, 40]}}'
            )
    # One file may serve many reports, so other tasks are only wrong if they look like slips.
    others, unmarked = marks.keys() - set(tasks), [task for task in tasks if task not in marks]
    for task in unmarked:
        if slips := get_close_matches(task, others, cutoff=0 if unmarked == tasks else 0.75):
            raise UserError(f'{path} has marks for "{slips[0]}", but the runs are of "{task}"')
    return marks


def check_names(args: argparse.Namespace, runs: list[Run]) -> None:
    """A mistyped --score or --tag must not pass for a lack of data."""
    if args.score != "eval_return_mean" and all(run.number(args.score) is None for run in runs):
        keys = {key for run in runs for key in run.result if run.number(key) is not None}
        raise UserError(f"--score {args.score} is not one of {', '.join(sorted(keys))}")
    if (args.plot or args.reach) and not any(run.curve.size for run in runs):
        if args.tag == KEPT:
            raise UserError(f"--tag {KEPT} needs the scores that `plainrl evaluate` makes")
        tags = ", ".join(sorted(scalar_tags(Path(runs[0].place)))) or RETURN
        raise UserError(f"no run has logged --tag {args.tag}; the first has {tags}")


def gather(args: argparse.Namespace) -> tuple[list[Run], list[str]]:
    """The runs to compare, and a line for each that is left out."""
    runs, left_out = read_runs(args.paths, args.tag)
    if args.show_text:
        for run in runs:
            run.shown, run.shown_config = run.traits, run.config
    if not args.unfinished:
        advice = "unfinished (--unfinished shows it)"
        left_out += [f"{run.place}: {advice}" for run in runs if not run.finished]
        runs = [run for run in runs if run.finished]
    if not runs:
        reason = f"; {len(left_out)} left out, such as {left_out[0]}" if left_out else ""
        raise UserError(f"no run to report in {', '.join(map(str, args.paths))}{reason}")
    return runs, left_out


def main(argv: list[str]) -> int:
    args = parse_args(argv)
    if args.plot:
        require_extra("plot")
    runs, left_out = gather(args)
    check_names(args, runs)
    tasks = list(dict.fromkeys(run.task for run in runs))
    marks = read_marks(args.marks, tasks) if args.marks else {}

    groups, duplicates = form_groups(runs)
    unsaid = label_groups(groups)
    for words, name in args.label:
        rename(groups, select(groups, words, "--label"), name)
    baseline = select(groups, args.baseline, "--baseline") if args.baseline else []
    groups.sort(key=lambda group: group not in baseline)
    by_task = {task: group for group in baseline for task in group.tasks}
    goals = read_goals(args.reach, tasks)
    comparison = Comparison(groups, args.score, by_task, goals, args.comparable)

    tables = [comparison.task_table(task) for task in tasks]
    scales = read_scales(args.normalize, tasks) if args.normalize else {}
    if scales:
        tables.append(comparison.aggregate_table(scales))
    notes = []
    seeds = (len(group.scores(task, args.score)) for group in groups for task in group.tasks)
    if min(seeds) < ENOUGH_SEEDS:
        notes.append(FEW_SEEDS)
    if unsaid:
        notes.append(f"Where a label does not say otherwise: {' '.join(unsaid)}")
    parts = [*(table.markdown() for table in tables), *notes]
    if args.plot or args.reach:
        left_out += [
            f"{run.place}: its curve, for it has none" for run in runs if not run.curve.size
        ]
    if others := marks.keys() - set(tasks):
        left_out.append(f"the marks for {', '.join(sorted(others))}, which have no runs")
    if left_out or duplicates:
        parts.append("\n- ".join(["## Left out\n", *left_out, *duplicates]))

    if args.csv:
        with writing(args.csv):
            comparison.write_csv(args.csv)
    if args.latex:
        blocks = [table.latex() for table in (*tables, Table("Notes", [], notes))]
        write_whole(args.latex, ("\n\n".join(blocks) + "\n").encode(errors="replace"))
    if args.plot:
        from plainrl.report import figure

        clocks = CLOCKS if args.x == "both" else [args.x]
        with writing(args.plot):
            figure.save(args.plot, groups, clocks, args.tag, marks, scales, args.score)
    print("\n\n".join(parts))  # last, so that `| head` does not cost the files
    return 0
