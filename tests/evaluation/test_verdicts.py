"""What is claimed from simulated held-out predictions, and what is not."""

from dataclasses import replace

import numpy as np
import pytest
from statsmodels.api import OLS, add_constant

from helpers.cases import judge_systems, make_cases, simulate_scores
from voxmood.evaluation.added_value import estimate_added_correlation


def test_judge_results_uses_best_baseline_and_claims_nothing_on_tuning_set_or_few_speakers():
    x, y = simulate_scores(2)
    systems = {"final": make_cases(x, y), "baseline-mean": make_cases(np.full(80, 4.0), y)}
    assert {topic: v.outcome for topic, v in judge_systems(systems).items()} == {"Against the mean": 1, "Verdict": 1}
    assert not any(verdict.outcome for verdict in judge_systems(systems, "dev", tuning_sets={"dev"}).values())
    small_sample = {name: system_cases[:9] for name, system_cases in systems.items()}
    assert "needs 10 speakers, and this comparison has 9" in str(judge_systems(small_sample)["Verdict"])
    verdict = judge_systems(systems | {"baseline-duration": make_cases(y + 0.5 * (x - y), y)})["Verdict"]
    assert str(verdict).startswith("Verdict: final is worse")
    assert verdict.comparison.against == "baseline-duration"


def test_judge_results_reports_each_question_when_a_shortcut_predicts_equally_well():
    x, y = simulate_scores(2)
    errors = {"final": x - y, "baseline-mean": 4 - y, "baseline-duration": (x - y)[::-1], "baseline-age": 1.7 * (x - y)}
    verdicts = judge_systems({name: make_cases(y + values, y) for name, values in errors.items()})
    assert [f"{topic}: {verdict.claim}" for topic, verdict in verdicts.items()] == [
        "Against the mean: final is better than the training mean",
        "Against shortcuts: final is better than age; not shown to be better than duration",
        "Added to a shortcut: final adds to the best shortcut, duration",
        "Verdict: final is not shown to be better than the best trivial baseline",
    ]


def test_judge_results_claims_nothing_for_a_constant_that_is_closer_than_the_mean():
    y = simulate_scores(0)[1]
    verdicts = judge_systems({"final": make_cases(np.full(80, 4.0), y), "baseline-mean": make_cases(np.zeros(80), y)})
    assert [verdict.outcome for verdict in verdicts.values()] == [0, 0]


def test_judge_results_compares_classes_with_chance_not_with_a_majority_pooled_over_folds():
    true = np.tile([1.0, 3.0], 20)
    majority = [replace(case, is_constant=True) for case in make_cases(4 - true, true)]  # leave-one-out: always wrong
    systems = {"final": make_cases(np.tile([1.0, 1, 3, 3], 10), true), "baseline-majority": majority}
    verdicts = judge_systems(systems | {"baseline-age": make_cases(4 - true, true)}, metric="uar")
    assert verdicts["Against the mean"].comparison.difference.gain.value == 0
    assert not any(verdict.outcome for verdict in verdicts.values())


def test_judge_results_claims_nothing_with_two_speakers_in_a_class():
    true = np.array([3.0] * 2 + [1.0] * 38)
    systems = {"final": make_cases(true, true), "baseline-majority": make_cases(np.ones(40), true)}
    assert judge_systems(systems, metric="uar")["Verdict"].outcome == 0


def test_estimate_added_correlation_matches_regression_and_ignores_speech_that_reveals_a_confound():
    rng = np.random.default_rng(0)
    sites = rng.integers(3, size=300)
    true = rng.normal(np.array([0.0, 3, 6])[sites])
    final, shortcut = rng.normal(3.0 * sites, 0.3), np.array([0.0, 6, 6])[sites]  # the shortcut's model is imperfect
    cases = make_cases(final, true), make_cases(shortcut, true)
    fit = OLS(true, add_constant(np.column_stack([final, shortcut]))).fit()
    unadjusted = estimate_added_correlation(*cases, [])
    assert unadjusted.value == pytest.approx(fit.tvalues[1] / np.hypot(fit.tvalues[1], fit.df_resid**0.5))
    assert unadjusted.low > 0
    confound = {str(index): np.eye(3)[site] for index, site in enumerate(sites)}
    assert estimate_added_correlation(*cases, [confound]).low < 0
    site_as_label = make_cases(final, 3.0 * sites), make_cases(shortcut, 3.0 * sites)
    assert estimate_added_correlation(*site_as_label, [confound]) is None
