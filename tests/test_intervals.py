"""The interval methods against published values and SciPy."""

import numpy as np
import pytest
from scipy import stats

from voxmood import intervals
from voxmood.intervals import SpeakerSample, Statistic


def test_estimate_statistic_of_a_light_tailed_mean_equals_students_interval():
    values, sample = np.random.default_rng(0).uniform(-1, 2, 15), SpeakerSample(range(15))
    statistic, expected = Statistic(sample.compute_means(values)[0]), stats.ttest_1samp(values, 0)
    estimate = sample.estimate_statistic(statistic)
    assert (estimate.low, estimate.high) == pytest.approx(expected.confidence_interval())
    assert sample.test_statistic(statistic) == pytest.approx(expected.pvalue)
    cross_validated = SpeakerSample(range(15), is_cross_validated=True).estimate_statistic(statistic)
    assert cross_validated.high - estimate.value == pytest.approx((estimate.high - estimate.value) * np.sqrt(4 / 3))


def test_estimate_statistic_is_wider_than_students_interval_with_an_outlier():
    values, sample = np.append(np.random.default_rng(0).normal(size=29), 12), SpeakerSample(range(30))
    estimate = sample.estimate_statistic(Statistic(sample.compute_means(values)[0]))
    assert estimate.high - estimate.low > 1.4 * np.ptp(stats.ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize("seed", range(5))
def test_estimate_ratio_ends_where_a_t_test_starts_to_reject(seed):
    (x, y), sample = np.random.default_rng(seed).uniform([[-1], [1]], 2, (2, 25)), SpeakerSample(range(25))
    difference = sample.estimate_ratio(*sample.compute_means(x, y), np.inf)
    assert difference.p_value == pytest.approx(stats.ttest_1samp(x, 0).pvalue, rel=0.02)
    for bound in (difference.gain.low, difference.gain.high):
        assert stats.ttest_1samp(x - bound * y, 0).pvalue == pytest.approx(0.05, rel=0.02)


def test_estimate_combination_matches_wilson_and_newcombe(monkeypatch):
    monkeypatch.setattr(intervals, "compute_t_quantile", lambda _: stats.norm.ppf(0.975))
    is_first, is_hit = np.repeat([1, 1, 0, 0], [56, 14, 48, 32]), np.repeat([1, 0, 1, 0], [56, 14, 48, 32])
    sample = SpeakerSample(range(150))
    first, second = (sample.compute_proportion(mask, is_hit) for mask in (is_first, 1 - is_first))
    single = sample.estimate_combination([first], [1]).gain
    assert (single.low, single.high) == pytest.approx(stats.binomtest(56, 70).proportion_ci(method="wilson"))
    difference = sample.estimate_combination([first, second], [1, -1])
    # Newcombe 1998, Statistics in Medicine 17:873, table II, method 10.
    assert (difference.gain.low, difference.gain.high) == pytest.approx((0.0524, 0.3339), abs=1e-4)
    assert 0.005 < difference.p_value < 0.015


def test_estimate_combination_counts_identical_bags_of_a_speaker_once():
    def estimate_rate(is_hit, repeat_count):
        sample = SpeakerSample(np.tile(np.arange(20), repeat_count))
        proportion = sample.compute_proportion(np.ones(20 * repeat_count), np.tile(is_hit, repeat_count))
        return sample.estimate_combination([proportion], [1]).gain.low

    for is_hit in (np.arange(20) < 14, np.ones(20)):
        assert estimate_rate(is_hit, 7) == pytest.approx(estimate_rate(is_hit, 1))
        assert estimate_rate(is_hit, 7) < 0.85
