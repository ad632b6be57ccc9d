from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import pearsonr
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from helpers.cases import make_cases, simulate_scores
from voxmood.clinical.screening import ScreeningResult
from voxmood.data.bags import Bag
from voxmood.evaluation.metrics import compare_systems, compute_metrics
from voxmood.evaluation.predictions import Case, Prediction


@pytest.mark.parametrize("seed", range(3))
def test_compute_metrics_matches_reference_implementations(seed):
    x, y = simulate_scores(seed)
    actual = {name: estimate.value for name, estimate in compute_metrics(make_cases(x, y)).items()}
    assert actual == pytest.approx(
        {
            "rmse": metrics.root_mean_squared_error(y, x),
            "mae": metrics.mean_absolute_error(y, x),
            "bias": np.mean(x - y),
            "pearson": pearsonr(x, y)[0],
            "ccc": 2 * np.cov(x, y, bias=True)[0, 1] / (x.var() + y.var() + (x.mean() - y.mean()) ** 2),
            "slope": np.polyfit(x, y, 1)[0],
            "uar": 100 * metrics.balanced_accuracy_score(y // 2, x // 2),
            "accuracy": 100 * metrics.accuracy_score(y // 2, x // 2),
        }
    )


def test_compute_metrics_interval_matches_standard_error_and_ignores_duplicated_bags():
    x, y = simulate_scores(0, 200)
    original = compute_metrics(make_cases(x, y))["mae"]
    assert original.high - original.low == pytest.approx(2 * 1.96 * np.abs(x - y).std() / np.sqrt(200), rel=0.1)
    duplicated = compute_metrics(make_cases(np.tile(x, 9), np.tile(y, 9), np.tile(np.arange(200), 9)))["mae"]
    assert (duplicated.low, duplicated.high, duplicated.n) == pytest.approx((original.low, original.high, 1800))


def test_compare_systems_detects_small_consistent_gain_despite_overlapping_intervals():
    x, y = simulate_scores(1)
    better, worse = make_cases(y + 0.97 * (x - y), y), make_cases(x, y)
    assert compute_metrics(better)["rmse"].high > compute_metrics(worse)["rmse"].value
    difference = compare_systems(better, worse, "rmse")
    assert difference.gain.low > 0
    assert difference.p_value < 0.05  # consistent with the interval
    assert compare_systems(worse, worse, "uar").p_value == 1


@pytest.mark.parametrize("seed", range(3))
def test_compute_metrics_matches_scikit_learn_for_screening(seed):
    rng = np.random.default_rng(seed)
    true = rng.random(90) < 0.3
    risk = (1 / (1 + np.exp(-rng.normal(2 * true - 1, 1.5)))).round(1).clip(0.05, 0.95)  # with ties
    predicted = risk > 0.4
    screened = [
        Case(
            Bag(str(i), "", f"s{i // 2}", ()),
            Prediction(np.nan, str(s), {}, screen=ScreeningResult(p, s, p)),
            np.nan,
            str(t),
            t,
        )
        for i, (p, s, t) in enumerate(zip(risk, predicted, true, strict=True))
    ]
    actual = compute_metrics(screened)
    expected = {
        "auc": metrics.roc_auc_score(true, risk),
        "sensitivity": 100 * metrics.recall_score(true, predicted),
        "specificity": 100 * metrics.recall_score(~true, ~predicted),
        "ppv": 100 * metrics.precision_score(true, predicted),
        "npv": 100 * metrics.precision_score(~true, ~predicted),
        "slope": LogisticRegression(alpha=1e-9, tol=1e-9).fit(np.log(risk / (1 - risk))[:, None], true).coef_[0, 0],
    }
    assert {name: actual[name].value for name in expected} == pytest.approx(expected, rel=1e-4)
    assert all(actual[name].low < actual[name].value < actual[name].high for name in expected)


def test_compute_metrics_gives_a_wide_interval_for_a_rare_class_and_none_for_a_constant():
    true = np.array([3.0] * 2 + [1.0] * 38)
    majority, perfect = make_cases(np.ones(40), true), make_cases(true, true)
    assert compute_metrics(majority)["uar"] == replace(compute_metrics(majority)["uar"], value=50, low=50, high=50)
    assert compute_metrics(perfect)["uar"].low < 85


def test_compute_metrics_keeps_coverage_with_twenty_speakers_and_heavy_tails():
    rng, covered, claimed = np.random.default_rng(0), [], []
    for _ in range(150):
        true = rng.uniform(0, 8, 20)
        heavy, light = (
            make_cases(true + rng.laplace(0, 0.5**0.5, 20), true),
            make_cases(true + rng.normal(0, 1, 20), true),
        )
        covered.append((rmse := compute_metrics(heavy)["rmse"]).low <= 1 <= rmse.high)
        claimed.append(compare_systems(heavy, light, "rmse").gain.low > 0)
    assert np.mean(covered) >= 0.93
    assert np.mean(claimed) <= 0.03


def test_compare_systems_shows_a_real_gain_with_twenty_speakers():
    rng, successes = np.random.default_rng(0), []
    for _ in range(100):
        predicted = rng.normal(0, 0.8, 20)
        true = rng.normal(predicted, 0.6)  # an RMSE of 0.6 times the mean's
        gain = compare_systems(make_cases(predicted, true), make_cases(np.zeros(20), true), "rmse").gain
        successes.append(gain.low > 0)
    assert np.mean(successes) >= 0.45


@pytest.mark.parametrize("speaker_count", range(1, 13))
def test_intervals_stay_in_the_possible_range_or_are_omitted(speaker_count):
    rng = np.random.default_rng(speaker_count)
    for _ in range(10):
        true, first, second = 27 * rng.beta(0.3, 0.8, (3, speaker_count))
        final, other = ([replace(case, max_error=27) for case in make_cases(x, true)] for x in (first, second))
        estimates = compute_metrics(final) | {"gain": compare_systems(final, other, "rmse").gain}
        for name, (low, high) in {"rmse": (0, 27), "gain": (-27, 27), "pearson": (-1, 1), "uar": (0, 100)}.items():
            if estimate := estimates.get(name):
                assert (estimate.low is None) == (speaker_count < 5)
                assert estimate.low is None or low <= estimate.low <= estimate.value <= estimate.high <= high


def test_compute_metrics_omits_figures_that_rest_on_the_variation_between_folds_of_a_constant():
    true = np.arange(20.0)
    fold_means = np.repeat([14.5, 4.5], 10)
    cases = [
        replace(case, prediction=replace(case.prediction, screen=ScreeningResult(x, x > 9, 0.5)), is_positive=y > 9)
        for case, x, y in zip(make_cases(fold_means, true), fold_means, true, strict=True)
    ]
    assert compute_metrics(cases)["auc"].value == 0
    assert set(compute_metrics([replace(c, is_constant=True) for c in cases])) == {
        "rmse",
        "mae",
        "bias",
        "uar",
        "accuracy",
    }
