"""Statistics for few runs, after Agarwal et al. 2021 (arXiv:2108.13264).

Scores come as an array for each task, whose last axis is the seeds. Any axes before it are
resamples. Random draws have a fixed seed, so that a report is the same each time.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats

from plainrl.records.events import Array

RESAMPLES = 20_000
LEVEL = 0.05


def normalised(scores: Array, scale: list[float]) -> Array:
    low, high = scale
    return (scores - low) / (high - low)


def mean(*tasks: Array, axis: int = -1) -> Any:
    """Each task weighs the same."""
    return np.mean([scores.mean(axis) for scores in tasks], axis=0)


def interquartile_mean(*tasks: Array, axis: int = -1) -> Any:
    """The mean of all runs, without the best and the worst quarter (rounded down)."""
    return stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)


def improvement(*sides: Array, axis: int = -1) -> Any:
    """The chance that a run of ours beats one of theirs, on a random task. A tie counts half.

    `sides` are ours and theirs on the first task, then on the second, and so on.
    """
    chances = []
    for ours, theirs in zip(sides[::2], sides[1::2], strict=True):
        n, m = ours.shape[axis], theirs.shape[axis]
        ranks = stats.rankdata(np.concatenate([ours, theirs], axis), axis=axis)
        chances.append((ranks[..., :n].mean(axis) - (n + 1) / 2) / m)
    return np.mean(chances, axis=0)


def interval(statistic: Callable[..., Any], *samples: Array) -> Any:
    """The 95% percentile interval of a stratified bootstrap: seeds are redrawn within each task."""
    options = dict(method="percentile", n_resamples=RESAMPLES // 2, batch=1000, axis=-1, rng=0)
    return stats.bootstrap(samples, statistic, **options).confidence_interval


def dealt(ours: Array, theirs: Array, rng: np.random.Generator) -> Any:
    """The `improvement` of each way, or of many ways, to deal the runs to the two sides."""
    if min(len(ours), len(theirs)) > 1:
        test = stats.permutation_test((ours, theirs), improvement, n_resamples=RESAMPLES, rng=rng)
        return test.null_distribution
    pooled = np.concatenate([ours, theirs])  # SciPy needs two a side, so each is alone in turn
    turns = np.array([np.roll(pooled, shift) for shift in range(len(pooled))])
    return improvement(turns[:, : len(ours)], turns[:, len(ours) :])


def p_value(*sides: Array) -> float:
    """How often runs dealt at random to the two sides give as lopsided an `improvement`. For one
    task this is the two-sided Mann-Whitney test.

    Where the deals are too many to list, it is three standard errors above the sampled share, so
    that luck in the sampling passes no verdict.
    """
    rng = np.random.default_rng(0)
    deals = [dealt(*pair, rng) for pair in zip(sides[::2], sides[1::2], strict=True)]
    exact = math.prod(map(len, deals)) < RESAMPLES
    if exact:
        mixed = list(np.meshgrid(*deals))
    else:
        mixed = [x if len(x) == RESAMPLES else rng.choice(x, RESAMPLES) for x in deals]
    share = np.mean(abs(np.mean(mixed, axis=0) - 0.5) >= abs(improvement(*sides) - 0.5) - 1e-9)
    return float(share if exact else share + 3 * math.sqrt(LEVEL / RESAMPLES))


def verdict(*sides: Array) -> str:
    """From a test, not from the interval: three seeds that all win give an interval of [1, 1],
    though chance alone parts two equal methods that cleanly one time in ten."""
    pairs = zip(sides[::2], sides[1::2], strict=True)
    if 2 / math.prod(math.comb(len(x) + len(y), len(x)) for x, y in pairs) >= LEVEL:
        return "too few seeds to tell"
    if p_value(*sides) >= LEVEL:
        return "no clear difference"
    return "better" if improvement(*sides) > 0.5 else "worse"
