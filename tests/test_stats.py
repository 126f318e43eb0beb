"""The report's statistics, against SciPy's."""

import numpy as np
import pytest
import scipy.stats

from plainrl import stats


def scores(seed, *sizes, shift=0):
    """Tasks of very different levels, so that a bootstrap that mixed them would show."""
    rng = np.random.default_rng(seed)
    return [rng.normal(20 * i + shift, 3, size).round() for i, size in enumerate(sizes)]  # ties too


def scipy_iqm(*tasks, axis=-1):
    return scipy.stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)


def scipy_mean(*tasks, axis=-1):
    return np.mean([task.mean(axis) for task in tasks], 0)


def scipy_improvement(*samples, axis=-1):
    pairs = zip(samples[: len(samples) // 2], samples[len(samples) // 2 :], strict=True)
    wins = [
        scipy.stats.mannwhitneyu(x, y, axis=axis, method="asymptotic").statistic
        / (x.shape[axis] * y.shape[axis])
        for x, y in pairs
    ]
    return np.mean(wins, 0)


@pytest.mark.parametrize("sizes", [(11,), (7, 10, 5)], ids=["one task", "three tasks"])
@pytest.mark.parametrize(
    ("ours", "theirs", "methods"),
    [
        (stats.interquartile_mean, scipy_iqm, 1),
        (stats.mean, scipy_mean, 1),
        (stats.probability_of_improvement, scipy_improvement, 2),
    ],
)
def test_estimates_and_stratified_intervals_are_scipy_s(sizes, ours, theirs, methods):
    data = [scores(0, *sizes, shift=1), scores(1, *(size + 2 for size in sizes))][:methods]
    samples = [task for method in data for task in method]
    value, low, high = stats.bootstrap(ours, *data)
    expected = scipy.stats.bootstrap(samples, theirs, method="percentile", rng=1)
    assert value == pytest.approx(theirs(*samples))
    # Two bootstraps differ by chance: by 0.0022, as a standard deviation, in the share of a tail.
    for bound, share in ((low, 0.025), (high, 0.975)):
        least, most = np.quantile(expected.bootstrap_distribution, [share - 0.007, share + 0.007])
        assert least - 1e-9 <= bound <= most + 1e-9


def test_a_band_is_the_interval_of_the_mean_at_each_point():
    curves = np.random.default_rng(0).exponential(size=(9, 4)) * [1, 10, 100, 1000]
    expected = scipy.stats.bootstrap([curves], np.mean, axis=0, method="percentile", rng=1)
    np.testing.assert_allclose(stats.band(curves), expected.confidence_interval, rtol=0.04)


@pytest.mark.parametrize("shift", [0, 2, -4])
def test_the_p_value_of_one_task_is_mann_and_whitney_s(shift):
    x, y = np.random.default_rng(0).normal(0, 3, (2, 8))
    expected = scipy.stats.mannwhitneyu(x + shift, y[:6], method="exact").pvalue
    assert stats.p_value([x + shift], [y[:6]]) == pytest.approx(expected, abs=0.015)


def test_a_verdict_needs_enough_seeds_and_a_clear_gap():
    low, high = np.arange(4.0), np.arange(4.0) + 10
    assert stats.verdict([high[:3]], [low[:3]]) == "too few seeds to tell"
    assert stats.verdict([high], [low]) == "better"
    assert stats.verdict([low], [high]) == "worse"
    assert stats.verdict([low + 1], [low]) == "no clear difference"
    assert stats.verdict([high[:3], high[:3] + 99], [low[:3], low[:3] + 99]) == "better"
