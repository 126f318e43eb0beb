"""The report's statistics, against values worked by hand and slow, obvious versions."""

import itertools

import numpy as np
import pytest
import scipy.stats

from plainrl.report import stats


def test_the_statistics_of_two_tasks():
    first, second = np.array([1.0, 2, 3, 100]), np.array([10.0, 20])
    assert stats.mean(first, second) == (26.5 + 15) / 2
    assert stats.interquartile_mean(first, second) == (2 + 3 + 10 + 20) / 4
    theirs = np.array([2.0, 50]), np.array([0.0])
    assert stats.improvement(first, theirs[0], second, theirs[1]) == pytest.approx(
        (3.5 / 8 + 1) / 2
    )


def test_an_interval_redraws_the_seeds_within_each_task():
    low, high = np.array([0.0, 1]), np.array([100.0, 101])
    assert tuple(stats.interval(stats.mean, low, high)) == (50, 51)


def exact_p_value(*sides):
    def wins(x, y):
        return np.mean([(a > b) + (a == b) / 2 for a in x for b in y])

    def deals(x, y):
        both = [*x, *y]
        for ours in itertools.combinations(range(len(both)), len(x)):
            yield wins([both[i] for i in ours], np.delete(both, ours))

    pairs = list(zip(sides[::2], sides[1::2], strict=True))
    seen = abs(np.mean([wins(*pair) for pair in pairs]) - 0.5)
    by_chance = np.mean(list(itertools.product(*(deals(*pair) for pair in pairs))), 1)
    return np.mean(abs(by_chance - 0.5) >= seen - 1e-9)


@pytest.mark.parametrize("sizes", [(5, 6), (3, 4, 4, 2)], ids=["one task", "two tasks"])
def test_the_p_value_of_few_seeds_is_exact_with_ties_too(sizes):
    rng = np.random.default_rng(0)
    sides = [rng.integers(5, size=size) + i % 2 for i, size in enumerate(sizes)]
    assert stats.p_value(*sides) == pytest.approx(exact_p_value(*sides))


@pytest.mark.parametrize(
    ("n", "m", "wins", "p", "verdict"),
    [
        (6, 7, 7, 0.0513, "no clear difference"),
        (6, 7, 6, 0.0350, "worse"),
        (9, 9, 18, 0.0503, "no clear difference"),  # too many deals to list
        (10, 10, 22, 0.0355, "worse"),
    ],
)
def test_a_p_value_just_over_five_percent_gives_no_verdict(n, m, wins, p, verdict):
    theirs, ours = np.arange(float(m)), np.linspace(-0.9, -0.1, n)
    ours += np.diff(np.linspace(0, wins, n + 1).round())
    assert scipy.stats.mannwhitneyu(ours, theirs, method="exact").pvalue == pytest.approx(p, 0.01)
    assert stats.verdict(ours, theirs) == verdict


def test_a_verdict_needs_enough_seeds_and_a_clear_gap():
    low, high = np.arange(4.0), np.arange(4.0) + 10
    assert stats.verdict(high[:3], low[:3]) == "too few seeds to tell"
    assert stats.verdict(high, low) == "better"
    assert stats.verdict(low + 1, low) == "no clear difference"
    assert stats.verdict(high[:3], low[:3], high[:3] + 99, low[:3] + 99) == "better"
    assert stats.verdict(*[high, low] * 2, *[low, high] * 2) == "no clear difference"
