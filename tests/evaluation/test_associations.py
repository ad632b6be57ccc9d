"""Partial rank correlations between and within speakers, and their false discovery rate, on simulated studies."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.stats import spearmanr
from statsmodels.stats.multitest import multipletests

from voxmood.evaluation.associations import RatedRows, control_false_discoveries


def make_rows(target, covariates=(), visit_count=1):
    speakers, visits = np.divmod(np.arange(len(target)), visit_count)
    terms = np.reshape(covariates, (len(covariates), len(target))).T
    return RatedRows(target, terms, np.eye(visit_count)[visits], speakers, speakers)


def correlate_by_level(rows, values):
    return {association.level: association for association in rows.correlate_measure(values)}


def test_correlate_measure_matches_spearman_and_skips_missing_values():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=60).round(1)
    values = np.exp(rng.normal(-scores, 2))
    values[:5] = np.nan
    (actual,), expected = make_rows(scores).correlate_measure(values), spearmanr(values[5:], scores[5:])
    assert (actual.level, actual.n) == ("between", 55)
    assert (actual.estimate, actual.p) == pytest.approx(tuple(expected), rel=1e-5)
    assert np.arctanh(actual.ci_high) - np.arctanh(actual.estimate) == pytest.approx(1.96 / np.sqrt(52), rel=1e-4)


def test_correlate_measure_omits_constant_sparse_and_fully_confounded_measures():
    scores = np.arange(60.0)
    sparse = np.where(scores < 4, scores, np.nan)
    for values in (np.full(60, 0.1), sparse, 1.0 * (scores > 57)):
        assert not correlate_by_level(make_rows(scores), values)
    assert not correlate_by_level(make_rows(scores, [scores**2]), scores)


def test_correlate_measure_matches_regression_on_ranks_and_removes_a_confound():
    rng = np.random.default_rng(1)
    age, gender = rng.normal(size=200), rng.integers(2, size=200)
    scores, values = rng.normal(age + gender), rng.normal(age + gender)
    assert correlate_by_level(make_rows(scores), values)["between"].p < 1e-6
    actual = correlate_by_level(make_rows(scores, [age, gender, 1 - gender]), values)["between"]
    fit = smf.ols("x ~ y + age + C(g)", pd.DataFrame({"x": values, "y": scores, "age": age, "g": gender}).rank()).fit()
    assert actual.p == pytest.approx(fit.pvalues["y"], rel=1e-4)
    assert actual.ci_low < 0 < actual.ci_high


def test_correlate_measure_separates_opposite_effects_between_and_within_speakers():
    rng = np.random.default_rng(2)
    means, deviations = np.repeat(rng.normal(0, 2, 40), 4), rng.normal(size=160)
    scores, values = means + deviations, rng.normal(means - deviations)
    actual = correlate_by_level(make_rows(scores, visit_count=4), values)
    assert actual["between"].ci_low > 0 > actual["within"].ci_high
    table = pd.DataFrame({"x": values, "y": scores}).rank().assign(s=np.arange(160) // 4, v=np.arange(160) % 4)
    fit = smf.ols("x ~ y + C(s) + C(v)", table).fit()
    t_value = fit.tvalues["y"]
    assert actual["within"].estimate == pytest.approx(t_value / np.hypot(t_value, fit.df_resid**0.5), rel=1e-5)


def test_control_false_discoveries_matches_statsmodels_and_rarely_rejects_under_a_common_trend():
    rng, discovery_count, trend = np.random.default_rng(3), 0, np.tile(np.arange(3.0), 20)
    for _ in range(40):
        rows = make_rows(rng.normal(trend), visit_count=3)
        tests = [row for _ in range(10) for row in rows.correlate_measure(trend + rng.standard_t(3, 60))]
        associations = control_false_discoveries(tests)
        discovery_count += associations[0].q < 0.05
    assert len(associations) == 20
    assert [row.q for row in associations] == pytest.approx(
        multipletests([r.p for r in associations], 0.05, "fdr_bh")[1]
    )
    assert discovery_count <= 4
    assert control_false_discoveries([]) == []
