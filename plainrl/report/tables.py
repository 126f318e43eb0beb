"""A report's tables, as Markdown or LaTeX, and its CSV file."""

import csv
import io
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import numpy as np
from tabulate import tabulate

from plainrl.records.events import Array
from plainrl.records.identity import conflicts
from plainrl.records.runs import Run
from plainrl.report import stats
from plainrl.report.groups import Group

ENOUGH_SEEDS = 5
LISTED_SEEDS = 10


def markdown(rows: list[dict[str, str]]) -> str:
    cells = [[" ".join(x.split()).replace("|", r"\|") for x in row.values()] for row in rows]
    return tabulate(cells, list(rows[0]), "github", disable_numparse=True)


@dataclass
class Table:
    title: str
    rows: list[dict[str, str]]
    notes: list[str] = field(default_factory=list)

    def markdown(self) -> str:
        body = [markdown(self.rows)] if self.rows else []
        return "\n\n".join([f"## {self.title}", *body, *self.notes])

    def latex(self) -> str:
        """A `tabular` for the booktabs package, under its title and notes as comments."""
        lines = [f"% {' '.join(text.split())}" for text in (self.title, *self.notes)]
        if self.rows:
            cells = [[" ".join(x.split()) for x in row.values()] for row in self.rows]
            text = tabulate(cells, list(self.rows[0]), "latex_booktabs", disable_numparse=True)
            # tabulate escapes the rest. LaTeX takes a row's first [ or * for an argument of \\.
            text = text.replace("|", r"\textbar{}").replace("±", r"$\pm$")
            lines.append(re.sub(r"(?m)^ (?=[\[*])", " {}", text))
        return "\n".join(lines)


def rounded(value: float) -> str:
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"


def spread(scores: Array) -> str:
    if len(scores) < 2:
        return rounded(scores[0]) if len(scores) else "none"
    mean = rounded(fmean(scores))
    return f"{mean} ± {stdev(scores.tolist()):.{'1f' if abs(float(mean)) >= 10 else '2g'}}"


def estimate(statistic: Callable[..., Any], *samples: Array, digits: int | None = None) -> str:
    """With its interval, and a star if that is from too few seeds."""
    if not (seeds := min(map(len, samples))):
        return "none"
    numbers = statistic(*samples), *(stats.interval(statistic, *samples) if seeds > 1 else ())
    value, *ends = (f"{x:.{digits}f}" if digits else rounded(x) for x in numbers)
    text = f"{value} [{', '.join(ends)}]" if ends else value
    return text if seeds >= ENOUGH_SEEDS else f"{text} *"


def reached(run: Run, score: float) -> tuple[float, float]:
    """The step and the minute at which a run's curve first rises to a score, or infinities."""
    above = np.flatnonzero(run.curve[:, 2] >= score)
    if not len(above):
        return math.inf, math.inf
    steps, minutes, values = run.curve[max(0, above[0] - 1) : above[0] + 1].T
    return float(np.interp(score, values, steps)), float(np.interp(score, values, minutes))


def time_to(runs: list[Run], score: float) -> dict[str, str]:
    """Medians over all the runs. A mean over those that got there would flatter a shaky method."""
    names = f"steps to {score:g}", f"minutes to {score:g}"
    if not (times := [reached(run, score) for run in runs if run.curve.size]):
        return dict.fromkeys(names, "no curve")
    steps, minutes = zip(*times, strict=True)
    lacking = f"; {len(runs) - len(times)} with no curve" if len(times) < len(runs) else ""
    arrived = f"({sum(map(math.isfinite, steps))} of {len(times)}{lacking})"
    if math.isinf(median(steps)):
        return {names[0]: f"never {arrived}", names[1]: "never"}
    return {names[0]: f"{median(steps):,.0f} {arrived}", names[1]: rounded(median(minutes))}


@dataclass
class Comparison:
    groups: list[Group]
    key: str  # of the score, in a result
    baseline: dict[str, Group]  # by task
    goals: dict[str, float]  # the score to reach in each task
    comparable: bool  # the user's word that environments which differ are the same task

    def __post_init__(self) -> None:
        self.tasks: dict[str, list[Group]] = {}
        for group in self.groups:
            for task in group.tasks:
                self.tasks.setdefault(task, []).append(group)

    def versus_baseline(self, group: Group, tasks: list[str]) -> str:
        if group in self.baseline.values():
            return "baseline"
        sides = []
        for task in tasks:
            if (theirs := self.baseline.get(task)) is None:
                return "none"
            differing = conflicts(group.tasks[task][0].world, theirs.tasks[task][0].world)
            if differing and not self.comparable:
                return f"no verdict: {differing[0]} differs (see --comparable)"
            sides += [group.scores(task, self.key), theirs.scores(task, self.key)]
        text = estimate(stats.improvement, *sides, digits=2)
        return f"{text} {stats.verdict(*sides)}" if all(map(len, sides)) else text

    def task_row(self, group: Group, task: str) -> dict[str, str]:
        runs, scores = group.tasks[task], group.scores(task, self.key)
        steps = sorted({run.steps for run in runs if run.steps is not None})
        row = {
            "runs": group.label,
            "seeds": str(len(scores)) + (f" of {len(runs)}" if len(scores) < len(runs) else ""),
            "steps": " to ".join(f"{x:,}" for x in dict.fromkeys(steps[:1] + steps[-1:])),
            "mean ± sd": spread(scores),
            "IQM [95%]": estimate(stats.interquartile_mean, scores),
        }
        if task in self.goals:
            row |= time_to(runs, self.goals[task])
        if self.baseline:
            row["P(improvement) [95%]"] = self.versus_baseline(group, [task])
        each = (run.number(self.key) for run in runs[:LISTED_SEEDS])
        listed = ["none" if score is None else rounded(score) for score in each]
        row["each seed"] = ", ".join(listed + ["..."] * (len(runs) > LISTED_SEEDS))
        return row

    def task_table(self, task: str) -> Table:
        rows = [self.task_row(group, task) for group in self.tasks[task]]
        return Table(f"{task}: {self.key}", rows)

    def aggregate_table(self, scales: dict[str, list[float]]) -> Table:
        """Scores run from 0 at a task's first scale mark to 1 at its second."""
        rows, notes = [], []
        for group in self.groups:
            scores = {task: group.scores(task, self.key) for task in self.tasks}
            if missing := [task for task in scores if not len(scores[task])]:
                notes.append(f"Not aggregated: {group.label} has no score on {', '.join(missing)}.")
                continue
            if len({len(x) for x in scores.values()}) > 1:
                notes.append(f"In the IQM of {group.label}, tasks with more seeds weigh more.")
            scaled = [stats.normalised(x, scales[task]) for task, x in scores.items()]
            row = {"runs": group.label, "seeds x tasks": str(sum(map(len, scaled)))}
            for name, statistic in (("mean", stats.mean), ("IQM", stats.interquartile_mean)):
                row[f"{name} [95%]"] = estimate(statistic, *scaled, digits=3)
            if self.baseline:
                row["P(improvement) [95%]"] = self.versus_baseline(group, list(self.tasks))
            rows.append(row)
        return Table(f"All {len(self.tasks)} tasks: normalised {self.key}", rows, notes)

    def csv_row(self, group: Group, run: Run) -> dict[str, object]:
        row: dict[str, object] = {"run_dir": run.place, "env_id": run.task, "label": group.label}
        ranks = run.invocations[-1].get("ranks") if run.invocations else None
        row |= {"script": run.script, "code": run.traits["code"], "ranks": ranks, "seed": run.seed}
        row |= {"finished": run.finished, "eval_return_mean": run.number("eval_return_mean")}
        if run.task in self.goals:
            steps, minutes = reached(run, self.goals[run.task])
            if math.isfinite(steps):
                row |= {"steps_to_score": round(steps), "minutes_to_score": minutes}
        numbers = {key: value for key in run.result if (value := run.number(key)) is not None}
        for key, value in (*numbers.items(), *run.shown_config.items()):
            row.setdefault(key, value)
        row.pop("format_version", None)
        return row

    def write_csv(self, path: Path) -> None:
        rows = [
            self.csv_row(group, run)
            for task, groups in self.tasks.items()
            for group in groups
            for run in group.tasks[task]
        ]
        columns = list(dict.fromkeys(column for row in rows for column in row))
        writer = csv.writer(buffer := io.StringIO())
        writer.writerow(map(as_cell, columns))
        writer.writerows([as_cell(row.get(column)) for column in columns] for row in rows)
        text = buffer.getvalue()
        # Excel needs a byte-order mark to read accents. Other readers are better off without one.
        path.write_bytes(text.encode("ascii" if text.isascii() else "utf-8-sig", "replace"))


def as_cell(value: object) -> object:
    """An apostrophe keeps a spreadsheet from taking text for a formula, a number or a date."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and re.match(r"\s*([-=+@]|\.?\d[-+.,:/%\deE\s]*$)", value):
        return f"'{value}"
    return value
