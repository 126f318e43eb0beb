"""Learning curves: a panel for each task, and for each group a line with its interval."""

import textwrap
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from plainrl.records.events import Array
from plainrl.records.runs import KEPT, POINTS, RETURN, Run
from plainrl.report import stats
from plainrl.report.groups import Group

Mark = float | dict[str, list[float]]  # a level line, or "scores" against "steps" or "minutes"
Marks = dict[str, dict[str, Mark]]  # by task and by source

# Okabe and Ito's colours, which colour-blind readers can tell apart, without the faint yellow.
COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
DASHES = "-", "--", ":", "-."
BAND = "Mean over seeds, with its 95% bootstrap interval"
AXES = {RETURN: "training return", KEPT: "evaluation return"}
PANEL, WIDEST = (3.6, 2.7), 12  # inches
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.title_fontsize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # a $ in a name is a dollar
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}


def aligned(runs: list[Run], x: str) -> tuple[Array, Array]:
    """Shared x values, and the runs' curves at them. A run that ended sooner keeps its last."""
    column = int(x == "minutes")
    start = max(run.curve[0, column] for run in runs)
    end = max(run.curve[-1, column] for run in runs)
    xs = np.unique(np.linspace(start, end, 2 * POINTS))
    return xs, np.array([np.interp(xs, run.curve[:, column], run.curve[:, 2]) for run in runs])


def draw_group(axes: Axes, runs: list[Run], x: str, index: int) -> Artist:
    colour = COLOURS[index % len(COLOURS)]
    dashes = DASHES[index // len(COLOURS) % len(DASHES)]
    xs, curves = aligned(runs, x)
    band = stats.interval(stats.mean, curves.T) if len(runs) > 1 else (curves[0], curves[0])
    if len(xs) == 1:  # such as a final evaluation
        axes.vlines(xs, *band, color=colour, alpha=0.5)
        return axes.plot(xs, curves.mean(0), "o", color=colour)[0]
    axes.fill_between(xs, *band, color=colour, alpha=0.18, linewidth=0)
    return axes.plot(xs, curves.mean(0), color=colour, linestyle=dashes, linewidth=1.4)[0]


def draw_mark(axes: Axes, mark: Mark, x: str, dashes: Any) -> Artist | None:
    style: dict[str, Any] = dict(color="0.4", linestyle=dashes, linewidth=1)
    if not isinstance(mark, dict):
        return axes.axhline(mark, **style)
    return axes.plot(mark[x], mark["scores"], marker=".", **style)[0] if x in mark else None


def lay_out(tasks: list[str], clocks: Sequence[str]) -> tuple[Figure, dict[tuple[str, str], Axes]]:
    """A panel for each task and clock. A task's panels stand above each other."""
    columns = min(5, len(tasks)) if clocks[1:] else 2 if len(tasks) == 4 else min(3, len(tasks))
    rows = -(-len(tasks) // columns) * len(clocks)
    shrink = min(1, WIDEST / (PANEL[0] * columns))
    size = max(5, shrink * PANEL[0] * columns), shrink**0.5 * PANEL[1] * rows + 0.3
    figure = Figure(size, layout="constrained")
    grid = figure.add_gridspec(rows, columns)
    return figure, {
        (task, x): figure.add_subplot(grid[i // columns * len(clocks) + j, i % columns])
        for i, task in enumerate(tasks)
        for j, x in enumerate(clocks)
    }


def draw(groups: list[Group], clocks: Sequence[str], tag: str, marks: Marks) -> Figure:
    drawn = [
        {
            task: kept
            for task, runs in g.tasks.items()
            if (kept := [r for r in runs if r.curve.size])
        }
        for g in groups
    ]
    tasks = list(dict.fromkeys(task for runs in drawn for task in runs))
    figure, panels = lay_out(tasks, clocks)

    legend: dict[str, Artist] = {}
    for index, (group, by_task) in enumerate(zip(groups, drawn, strict=True)):
        lines = [
            draw_group(panels[task, x], runs, x, index)
            for task, runs in by_task.items()
            for x in clocks
        ]
        if counts := sorted({len(runs) for runs in by_task.values()}):
            seeds = "–".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
            noun = "seed" if seeds == "1" else "seeds"
            legend[f"{group.label} ({seeds}\N{NO-BREAK SPACE}{noun})"] = lines[0]
    sources = dict.fromkeys(source for task in tasks for source in marks.get(task, {}))
    dashes = dict(zip(sources, cycle(DASHES[1:]), strict=False))
    for (task, x), axes in panels.items():
        for source, mark in marks.get(task, {}).items():
            if line := draw_mark(axes, mark, x, dashes[source]):
                legend[source] = line
        axes.set(title=task, xlabel=x, ylabel=AXES.get(tag, tag))
        axes.set_xlim(left=0)
        axes.grid(alpha=0.25)
        if x == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))

    # Below the panels, where it hides no curve. The saved picture grows to hold it.
    letters = int(14 * figure.get_figwidth())
    labels = [textwrap.fill(label, letters) for label in legend]
    across = max(1, letters // (max(map(len, labels)) + 6))
    place: dict[str, Any] = dict(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=across)
    figure.legend(legend.values(), labels, frameon=False, title=BAND, **place)
    return figure


def save(groups: list[Group], clocks: Sequence[str], tag: str, marks: Marks, path: Path) -> None:
    with mpl.rc_context(STYLE):
        draw(groups, clocks, tag, marks).savefig(path, dpi=200, bbox_inches="tight")
