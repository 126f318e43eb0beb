"""Statistics for few runs, after Agarwal et al. 2021 (arXiv:2108.13264).

Scores come as a list with an array for each task, whose last axis is the seeds. Any axes before it
are resamples. Random draws have a fixed seed, so that a report is the same each time.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

RESAMPLES = 10_000
LEVEL = 0.05


class Estimate(NamedTuple):
    """A statistic, and its 95% interval."""

    value: float
    low: float
    high: float


def mean(tasks: list[Array]) -> Array:
    """Each task weighs the same."""
    return np.asarray(np.mean([scores.mean(-1) for scores in tasks], axis=0))


def interquartile_mean(tasks: list[Array]) -> Array:
    """The mean of all runs, without the best and the worst quarter (rounded down)."""
    ordered = np.sort(np.concatenate(tasks, axis=-1))
    runs = ordered.shape[-1]
    return np.asarray(ordered[..., runs // 4 : runs - runs // 4].mean(-1))


def probability_of_improvement(ours: list[Array], theirs: list[Array]) -> Array:
    """The chance that a run of ours beats one of theirs, on a random task. A tie counts half."""
    chances = []
    for x, y in zip(ours, theirs, strict=True):
        # One of their seeds at a time: all pairs of all resamples at once can fill the memory.
        signs = [np.sign(x - y[..., [i]]).mean(-1) for i in range(y.shape[-1])]
        chances.append((1 + np.mean(signs, axis=0)) / 2)
    return np.asarray(np.mean(chances, axis=0))


def bootstrap(statistic: Callable[..., Array], *methods: list[Array]) -> Estimate:
    """The percentile interval of a stratified bootstrap: seeds are redrawn within each task."""
    rng = np.random.default_rng(0)
    redrawn = [[rng.choice(x, (RESAMPLES, len(x))) for x in tasks] for tasks in methods]
    low, high = np.quantile(statistic(*redrawn), [LEVEL / 2, 1 - LEVEL / 2])
    return Estimate(float(statistic(*methods)), float(low), float(high))


def band(curves: Array) -> Array:
    """The bootstrap interval (2, points) of the mean of curves (seeds, points), point by point."""
    seeds = len(curves)
    draws = np.random.default_rng(0).multinomial(seeds, np.full(seeds, 1 / seeds), RESAMPLES)
    return np.asarray(np.quantile(draws @ curves / seeds, [LEVEL / 2, 1 - LEVEL / 2], axis=0))


def p_value(ours: list[Array], theirs: list[Array]) -> float:
    """How often runs dealt at random to the two sides give as lopsided a probability of
    improvement. For one task this is the two-sided Mann-Whitney test."""
    rng = np.random.default_rng(0)
    dealt_ours, dealt_theirs = [], []
    for x, y in zip(ours, theirs, strict=True):
        shuffled = rng.permuted(np.tile(np.concatenate([x, y]), (RESAMPLES, 1)), axis=1)
        dealt_ours.append(shuffled[:, : len(x)])
        dealt_theirs.append(shuffled[:, len(x) :])
    seen = abs(probability_of_improvement(ours, theirs) - 0.5)
    by_chance = abs(probability_of_improvement(dealt_ours, dealt_theirs) - 0.5)
    return float(np.mean(by_chance >= seen - 1e-9))


def verdict(ours: list[Array], theirs: list[Array]) -> str:
    """From a test, not from the interval: three seeds that all win give an interval of [1, 1],
    though chance alone parts two equal methods that cleanly one time in ten."""
    sizes = [(len(x), len(y)) for x, y in zip(ours, theirs, strict=True)]
    smallest_p_value = 2 / math.prod(math.comb(n + m, n) for n, m in sizes)
    if smallest_p_value >= LEVEL:
        return "too few seeds to tell"
    if p_value(ours, theirs) >= LEVEL:
        return "no clear difference"
    return "better" if probability_of_improvement(ours, theirs) > 0.5 else "worse"
