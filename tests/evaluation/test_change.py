"""Within-speaker metrics, reliability and follow-up prediction, on a simulated longitudinal trial."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.stats.anova import anova_lm

from helpers.cases import judge_systems
from voxmood.clinical.follow_up import build_trajectories, fit_follow_up, iter_visit_pairs
from voxmood.clinical.reliability import estimate_reliability
from voxmood.data.bags import Bag, Unit
from voxmood.data.visits import Visit
from voxmood.evaluation.change import Observations, compute_between_metrics, compute_within_metrics
from voxmood.evaluation.predictions import Case, Prediction


def simulate_trial(seed, speaker_count=40, slope=0.6, trend=0.0):
    """Simulate four visits per speaker, a few of them missing.

    A prediction is the speaker's mean, plus `slope` times the deviation from it, plus `trend` per visit and noise.
    """
    rng = np.random.default_rng(seed)
    table = pd.DataFrame([(f"s{s}", v) for s in range(speaker_count) for v in range(4)], columns=["speaker", "visit"])
    means, deviations = np.repeat(rng.normal(0, 2, speaker_count), 4), rng.normal(0, 1, len(table))
    table["true"] = means + deviations + trend * table.visit
    table["predicted"] = means + slope * deviations + trend * table.visit + rng.normal(0, 0.5, len(table))
    table = table[(rng.random(len(table)) < 0.9) | (table.visit == 0)]
    bags = [Bag(str(i), "", row.speaker, (Unit(str(i), "", ()),)) for i, row in table.iterrows()]
    cases = [Case(b, Prediction(p, "", {}), t, "") for b, p, t in zip(bags, table.predicted, table.true, strict=True)]
    return table, cases, {bag.key: Visit(index, str(index)) for bag, index in zip(bags, table.visit, strict=True)}


def test_compute_within_and_between_metrics_match_ancova():
    table, cases, visits = simulate_trial(0, trend=0.5)
    observations = Observations.from_cases(cases, visits)
    for detrend, terms in ((False, ""), (True, "+ C(visit)")):
        fit = smf.ols(f"predicted ~ true + C(speaker) {terms}", table).fit()
        metrics, t_value = compute_within_metrics(observations, detrend), fit.tvalues["true"]
        assert metrics["responsiveness"].value == pytest.approx(fit.params["true"])
        calibration = smf.ols(f"true ~ predicted + C(speaker) {terms}", table).fit()
        assert metrics["slope"].value == pytest.approx(calibration.params["predicted"])
        assert metrics["pearson"].value == pytest.approx(t_value / np.hypot(t_value, fit.df_resid**0.5))
    means = table.groupby("speaker").mean()
    assert compute_between_metrics(observations)["pearson"].value == pytest.approx(means.predicted.corr(means.true))


def is_tracking_claimed(seed, **options):
    _, cases, visits = simulate_trial(seed, **options)
    verdicts = judge_systems({"final": cases, "baseline-mean": cases}, visits=visits)
    return str(verdicts["Change"]).startswith("Change: final tracks")


def test_judge_results_claims_tracking_only_beyond_chance_and_common_trend():
    assert is_tracking_claimed(0)
    assert not is_tracking_claimed(0, speaker_count=8)
    assert sum(is_tracking_claimed(seed, slope=0, trend=1) for seed in range(20)) <= 1


def test_compute_reliability_matches_anova_and_spearman_brown():
    table = simulate_trial(1)[0]
    table = table[table.groupby("speaker").visit.transform("size") > 1]
    repeats = [(speaker, list(scores)) for speaker, scores in table.groupby("speaker").predicted]
    between, within = anova_lm(smf.ols("predicted ~ C(speaker)", table).fit()).mean_sq
    sizes = table.groupby("speaker").size()
    effective_size = (sizes.sum() - (sizes**2).sum() / sizes.sum()) / (len(sizes) - 1)
    icc, metrics = (between - within) / (between + (effective_size - 1) * within), estimate_reliability(repeats)
    assert metrics["icc"].value == pytest.approx(icc)
    assert metrics["least_detectable_change"].value == pytest.approx(1.96 * np.sqrt(2 * within))
    assert estimate_reliability(repeats, is_split_half=True)["icc"].value == pytest.approx(2 * icc / (1 + icc))


def test_estimate_reliability_stays_in_range_and_omits_a_constant():
    reversed_halves = [(str(index), [index + 0.1 * (index % 2), -index]) for index in range(6)]
    metrics = estimate_reliability(reversed_halves, is_split_half=True, max_change=10)
    assert metrics["icc"].value == 0 <= metrics["icc"].low <= metrics["icc"].high <= 1
    assert metrics["least_detectable_change"].high <= 10
    assert estimate_reliability([(str(index), [7.1, 7.1]) for index in range(9)]) == {}


def simulate_trajectories(seed, is_speech_informative=True, unrated_visits=(), **options):
    _, cases, visits = simulate_trial(seed, 200, **options)
    labels = {case.bag.key: case.true_score for case in cases if visits[case.bag.key].position not in unrated_visits}
    rng = np.random.default_rng(seed)
    outputs = {c.bag.key: np.array([c.prediction.score if is_speech_informative else rng.normal()]) for c in cases}
    return build_trajectories([case.bag for case in cases], visits, labels, outputs, {})


def compute_error_sd(model, by_speaker, **options):
    return np.std(
        [model.predict(first, later, **options) - later.rating for first, later in iter_visit_pairs(by_speaker)]
    )


def test_fit_follow_up_uses_informative_speech_and_ignores_noise():
    model, test = fit_follow_up(simulate_trajectories(0, trend=1)), simulate_trajectories(1, trend=1)
    error_without_speech = compute_error_sd(model, test, with_speech=False)
    assert error_without_speech == pytest.approx(1.8**0.5, rel=0.1)  # the theoretical minimum
    assert compute_error_sd(model, test) < 0.7 * error_without_speech
    train, test = (simulate_trajectories(seed, is_speech_informative=False) for seed in (0, 1))
    model = fit_follow_up(train)
    assert compute_error_sd(model, test) == pytest.approx(compute_error_sd(model, test, with_speech=False), rel=0.01)


def test_follow_up_predict_ignores_later_ratings_and_allows_missing_first_rating():
    model = fit_follow_up(simulate_trajectories(0))
    rated, masked = (iter_visit_pairs(simulate_trajectories(1, unrated_visits=indices)) for indices in ((), (1, 2, 3)))
    assert [model.predict(*pair) for pair in rated] == [model.predict(*pair) for pair in masked]
    assert compute_error_sd(model, simulate_trajectories(1, unrated_visits=(0,))) < 0.9
