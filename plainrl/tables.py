"""A report's Markdown tables, and its CSV file."""

import csv
import io
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median, stdev

import numpy as np

from plainrl import stats
from plainrl.groups import Group
from plainrl.runs import Run
from plainrl.stats import Array

ENOUGH_SEEDS = 5
LISTED_SEEDS = 10
FEW_SEEDS = f"(*) Too few seeds to tell: with under {ENOUGH_SEEDS}, an interval is much too narrow."


def markdown(rows: list[dict[str, str]]) -> str:
    """Padded, so that it can be read in a terminal too."""
    cells = [list(rows[0]), *(list(row.values()) for row in rows)]
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in cells]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def rounded(value: float) -> str:
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"


def spread(scores: Array) -> str:
    if len(scores) < 2:
        return rounded(scores[0]) if len(scores) else "none"
    mean = rounded(fmean(scores))
    return f"{mean} ± {stdev(scores.tolist()):.{'1f' if abs(float(mean)) >= 10 else '2g'}}"


def interval(estimate: stats.Estimate, *tasks: Array, digits: int | None = None) -> str:
    value, low, high = (f"{x:.{digits}f}" if digits else rounded(x) for x in estimate)
    seeds = min(map(len, tasks))
    text = f"{value} [{low}, {high}]" if seeds > 1 else value
    return text if seeds >= ENOUGH_SEEDS else f"{text} *"


def improvement(ours: list[Array], theirs: list[Array]) -> str:
    if not all(map(len, ours + theirs)):
        return "none"
    estimate = stats.bootstrap(stats.probability_of_improvement, ours, theirs)
    text = interval(estimate, *ours, *theirs, digits=2)
    return f"{text} {stats.verdict(ours, theirs)}"


def reached(run: Run, score: float) -> tuple[float, float]:
    """The step and the minute at which a run's curve first rises to a score, or infinities."""
    above = np.flatnonzero(run.curve[:, 2] >= score)
    if not len(above):
        return math.inf, math.inf
    steps, minutes, values = run.curve[max(0, above[0] - 1) : above[0] + 1].T
    return float(np.interp(score, values, steps)), float(np.interp(score, values, minutes))


def time_to(runs: list[Run], score: float) -> dict[str, str]:
    """Medians over all the runs. A mean over those that got there would flatter a shaky method."""
    steps, minutes = zip(*(reached(run, score) for run in runs), strict=True)
    arrived = f"({sum(map(math.isfinite, steps))} of {len(runs)})"
    known = math.isfinite(median(steps))
    return {
        f"steps to {score:g}": f"{median(steps):,.0f} {arrived}" if known else f"never {arrived}",
        f"minutes to {score:g}": rounded(median(minutes)) if known else "never",
    }


@dataclass
class Comparison:
    groups: list[Group]
    key: str  # of the score, in a result
    baseline: list[Group]  # at most one for each task
    goals: dict[str, float]  # the score to reach in each task

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(task for group in self.groups for task in group.tasks))

    def baseline_scores(self, task: str) -> Array:
        return np.concatenate([group.scores(task, self.key) for group in self.baseline])

    def versus_baseline(self, group: Group, tasks: list[str]) -> dict[str, str]:
        if not self.baseline:
            return {}
        ours = [group.scores(task, self.key) for task in tasks]
        theirs = [self.baseline_scores(task) for task in tasks]
        text = "baseline" if group in self.baseline else improvement(ours, theirs)
        return {"P(improvement) [95%]": text}

    def task_row(self, group: Group, task: str) -> dict[str, str]:
        runs, scores = group.tasks[task], group.scores(task, self.key)
        steps = sorted({run.steps for run in runs if run.steps is not None})
        each = [run.number(self.key) for run in runs]
        row = {
            "runs": group.label,
            "seeds": str(len(runs))
            if len(scores) == len(runs)
            else f"{len(scores)} of {len(runs)}",
            "steps": " to ".join(f"{x:,}" for x in dict.fromkeys(steps[:1] + steps[-1:])),
            "mean ± sd": spread(scores),
            "IQM [95%]": "none",
        }
        if len(scores):
            row["IQM [95%]"] = interval(stats.bootstrap(stats.interquartile_mean, [scores]), scores)
        if task in self.goals:
            row |= time_to(runs, self.goals[task])
        row |= self.versus_baseline(group, [task])
        listed = ["none" if score is None else rounded(score) for score in each[:LISTED_SEEDS]]
        row["each seed"] = ", ".join(listed + ["..."] * (len(each) > LISTED_SEEDS))
        return row

    def task_table(self, task: str) -> str:
        rows = [self.task_row(group, task) for group in self.groups if task in group.tasks]
        return f"## {task}: {self.key}\n\n{markdown(rows)}"

    def aggregate_table(self, scales: dict[str, list[float]]) -> str:
        """Scores run from 0 at a task's first scale mark to 1 at its second."""
        rows, notes = [], []
        for group in self.groups:
            scores = {task: group.scores(task, self.key) for task in self.tasks}
            if missing := [task for task in scores if not len(scores[task])]:
                notes.append(f"Not aggregated: {group.label} has no score on {', '.join(missing)}.")
                continue
            if len({len(x) for x in scores.values()}) > 1:
                notes.append(f"In the IQM of {group.label}, tasks with more seeds weigh more.")
            scaled = [(x - scales[task][0]) / np.diff(scales[task]) for task, x in scores.items()]
            row = {"runs": group.label, "seeds x tasks": str(sum(map(len, scaled)))}
            for name, statistic in (("mean", stats.mean), ("IQM", stats.interquartile_mean)):
                estimate = stats.bootstrap(statistic, scaled)
                row[f"{name} [95%]"] = interval(estimate, *scaled, digits=3)
            rows.append(row | self.versus_baseline(group, self.tasks))
        title = f"## All {len(self.tasks)} tasks: normalised {self.key}"
        return "\n\n".join([title, *([markdown(rows)] if rows else []), *notes])

    def csv_row(self, group: Group, run: Run) -> dict[str, object]:
        row: dict[str, object] = {"run_dir": run.place, "env_id": run.task, "label": group.label}
        row |= {"script": run.script, "code": run.code, "ranks": run.ranks, "seed": run.seed}
        row |= {"finished": run.finished, "eval_return_mean": run.number("eval_return_mean")}
        if run.task in self.goals:
            steps, minutes = reached(run, self.goals[run.task])
            if math.isfinite(steps):
                row |= {"steps_to_score": round(steps), "minutes_to_score": minutes}
        numbers = {key: value for key in run.result if (value := run.number(key)) is not None}
        for key, value in (*numbers.items(), *run.config.items()):
            row.setdefault(key, value)
        return row

    def write_csv(self, path: Path) -> None:
        rows = [
            self.csv_row(group, run)
            for task in self.tasks
            for group in self.groups
            for run in group.tasks.get(task, [])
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
