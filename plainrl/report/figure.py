"""Learning curves: a panel for each task, and for each group a line with its interval.

With scales for the tasks, two more panels are over all of them, after Agarwal et al. 2021.
"""

import math
import textwrap
from collections.abc import Callable, Sequence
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
Scales = dict[str, list[float]]  # the scores of each task that count as 0 and 1

# Okabe and Ito's colours, which colour-blind readers can tell apart, without the faint yellow.
COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
DASHES = "-", "--", ":", "-."
BAND = "Mean over seeds, with its 95% bootstrap interval"
BAND_OF_ALL = "Mean over seeds, or IQM, with its 95% stratified bootstrap interval"
AXES = {RETURN: "training return", KEPT: "evaluation return"}
PANEL, WIDEST = (3.6, 2.7), 12  # inches
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.title_fontsize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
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


def draw_line(
    axes: Axes, xs: Array, statistic: Callable[..., Any], tasks: list[Array], index: int
) -> Artist:
    """A statistic of each task's (xs, seeds), with its interval, in the style of group `index`."""
    colour = COLOURS[index % len(COLOURS)]
    dashes = DASHES[index // len(COLOURS) % len(DASHES)]
    ys = statistic(*tasks)
    has_seeds = min(task.shape[1] for task in tasks) > 1
    band = stats.interval(statistic, *tasks) if has_seeds else (ys, ys)
    if len(xs) == 1:  # such as a final evaluation
        axes.vlines(xs, *band, color=colour, alpha=0.5)
        return axes.plot(xs, ys, "o", color=colour)[0]
    axes.fill_between(xs, *band, color=colour, alpha=0.18, linewidth=0)
    return axes.plot(xs, ys, color=colour, linestyle=dashes, linewidth=1.4)[0]


def draw_group(axes: Axes, runs: list[Run], x: str, index: int) -> Artist:
    xs, curves = aligned(runs, x)
    return draw_line(axes, xs, stats.mean, [curves.T], index)


def draw_aggregate(axes: Axes, groups: list[Group], scales: Scales) -> None:
    """The IQM of the normalised curves, for each group that has some on every task."""
    for index, group in enumerate(groups):
        by_task = [group.curves(task) for task in scales]
        if all(by_task):
            xs, curves = aligned([run for runs in by_task for run in runs], "steps")
            parts = np.split(curves, np.cumsum([len(runs) for runs in by_task])[:-1])
            tasks = [stats.normalised(x.T, y) for x, y in zip(parts, scales.values(), strict=True)]
            draw_line(axes, xs, stats.interquartile_mean, tasks, index)
    axes.set(title="All tasks", xlabel="steps", ylabel="IQM of the normalised curves")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def draw_profiles(axes: Axes, groups: list[Group], scales: Scales, key: str) -> None:
    """The share of runs that score above each level. Each task weighs the same."""
    scores = {}
    for index, group in enumerate(groups):
        tasks = [stats.normalised(group.scores(task, key), x) for task, x in scales.items()]
        if all(map(len, tasks)):
            scores[index] = tasks
    every = np.concatenate([[0, 1], *(task for tasks in scores.values() for task in tasks)])
    margin = 0.02 * np.ptp(every)
    levels = np.linspace(every.min() - margin, every.max() + margin, 4 * POINTS)
    for index, tasks in scores.items():
        above = [(task > levels[:, None]).astype(float) for task in tasks]
        draw_line(axes, levels, stats.mean, above, index)
    axes.set(title="Performance profile", xlabel="normalised score τ", ylim=(-0.02, 1.02))
    axes.set(ylabel="share of runs above τ")


def is_curve_of(key: str, tag: str) -> bool:
    """Whether the curves measure what the score does, so that its scales hold for them."""
    return tag.endswith(key) or ("return" in key and (tag == KEPT or "return" in tag))


def draw_mark(axes: Axes, mark: Mark, x: str, dashes: Any) -> Artist | None:
    style: dict[str, Any] = dict(color="0.4", linestyle=dashes, linewidth=1)
    if not isinstance(mark, dict):
        return axes.axhline(mark, **style)
    return axes.plot(mark[x], mark["scores"], marker=".", **style)[0] if x in mark else None


def lay_out(
    tasks: list[str], clocks: Sequence[str], extra: int
) -> tuple[Figure, dict[tuple[str, str], Axes], list[Axes]]:
    """A panel for each task and clock, above each other, and a last row of `extra` panels."""
    columns = min(3, len(tasks))
    if len(clocks) > 1:
        columns = min(5, len(tasks))
    elif len(tasks) == 4:
        columns = 2
    rows = math.ceil(len(tasks) / columns) * len(clocks)
    across = max(columns, extra)
    shrink = min(1, WIDEST / (PANEL[0] * across))
    size = max(5, shrink * PANEL[0] * across), shrink**0.5 * PANEL[1] * (rows + bool(extra)) + 0.3
    figure = Figure(size, layout="constrained")
    upper: Any = figure
    others = []
    if extra:
        upper, lower = figure.subfigures(2, height_ratios=[rows, 1], squeeze=False)[:, 0]
        others = list(lower.subplots(1, extra, squeeze=False)[0])
    grid = upper.add_gridspec(rows, columns)
    panels = {
        (task, x): upper.add_subplot(grid[i // columns * len(clocks) + j, i % columns])
        for i, task in enumerate(tasks)
        for j, x in enumerate(clocks)
    }
    return figure, panels, others


def draw(
    groups: list[Group],
    clocks: Sequence[str],
    tag: str,
    marks: Marks,
    scales: Scales | None = None,
    key: str = "eval_return_mean",
) -> Figure:
    drawn = [{task: g.curves(task) for task in g.tasks if g.curves(task)} for g in groups]
    tasks = list(dict.fromkeys(task for runs in drawn for task in runs))
    figure, panels, others = lay_out(tasks, clocks, 1 + is_curve_of(key, tag) if scales else 0)
    if scales:
        draw_profiles(others[-1], groups, scales, key)
    if scales and is_curve_of(key, tag):
        draw_aggregate(others[0], groups, scales)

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
        if x == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))

    # Below the panels, where it hides no curve. The saved picture grows to hold it.
    letters = int(14 * figure.get_figwidth())
    labels = [textwrap.fill(label, letters) for label in legend]
    across = max(1, letters // (max(map(len, labels)) + 6))
    place: dict[str, Any] = dict(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=across)
    title = BAND_OF_ALL if scales else BAND
    figure.legend(legend.values(), labels, frameon=False, title=title, **place)
    return figure


def save(path: Path, *what: Any) -> None:
    """`what` is as for `draw`."""
    with mpl.rc_context(STYLE):
        draw(*what).savefig(path, dpi=200, bbox_inches="tight")
