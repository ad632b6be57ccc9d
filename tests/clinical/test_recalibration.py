import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from voxmood.clinical import recalibration
from voxmood.clinical.recalibration import recalibrate_classes, recalibrate_scores


def simulate_rmse_ratios(bias, slope=1.0, speaker_count=10, site_count=400):
    """Return each simulated site's held-out RMSE with recalibration over that without. The noise SD is 0.7."""
    rng, ratios = np.random.default_rng(0), []
    for _ in range(site_count):
        predicted = rng.normal(7, 1.1, speaker_count + 2000)
        scores = 7 + slope * (predicted - 7) + bias + rng.normal(0, 0.7, len(predicted))
        stack = recalibrate_scores(
            predicted[:speaker_count], scores[:speaker_count], np.ones(speaker_count), np.full(speaker_count, 1.15)
        ).stack
        recalibrated = stack.predict(predicted[None, speaker_count:, None])[:, 0]
        ratios.append(
            np.sqrt(
                np.mean((recalibrated - scores[speaker_count:]) ** 2)
                / np.mean((predicted - scores)[speaker_count:] ** 2)
            )
        )
    return np.array(ratios)


def test_recalibrate_scores_rarely_degrades_an_unbiased_model():
    ratios = simulate_rmse_ratios(0)
    assert ratios.mean() < 1.02
    assert np.mean(ratios > 1.1) < 0.06


@pytest.mark.parametrize(("bias", "max_ratio"), [(0.4, 0.95), (-0.7, 0.79), (-1.7, 0.43)])
def test_recalibrate_scores_removes_most_of_a_bias_with_ten_speakers(bias, max_ratio):
    assert simulate_rmse_ratios(bias).mean() < max_ratio  # removing the whole bias would give 0.87, 0.71 and 0.38


def test_recalibrate_scores_converges_to_least_squares_and_nominal_coverage():
    rng = np.random.default_rng(0)
    predicted = rng.normal(7, 1, 4000)
    scores = 2 + 0.6 * predicted + rng.normal(0, 1.5, 4000)
    correction = recalibrate_scores(predicted, scores, np.ones(4000), np.ones(4000))
    np.testing.assert_allclose([correction.slope, correction.intercept], np.polyfit(predicted, scores, 1), atol=0.06)
    assert correction.margin_factor == pytest.approx(1.645 * 1.5, rel=0.03)


def test_recalibrate_scores_is_invariant_to_repeated_recordings():
    predicted, scores = np.arange(6.0), np.arange(6.0) + np.array([1, 0, 2, 1, 0, 1])
    original = recalibrate_scores(predicted, scores, np.ones(6), np.ones(6))
    repeated = recalibrate_scores(np.tile(predicted, 5), np.tile(scores, 5), np.full(30, 0.2), np.ones(30))
    np.testing.assert_allclose(repeated, original)


@pytest.mark.parametrize("speaker_count", [4, 10, 40])
@pytest.mark.parametrize("gain", [0.7, 1, 1.3])
def test_recalibrate_scores_keeps_the_margin_for_training_speakers(speaker_count, gain):
    """A model with a held-out error SD of 1 nearly interpolates the ratings, and its stack multiplies by `gain`."""
    rng, factors = np.random.default_rng(0), []
    for _ in range(200):
        scores = rng.normal(0, 1.5, speaker_count)
        predicted = gain * scores + rng.normal(0, 0.1, speaker_count)
        correction = recalibrate_scores(predicted, scores, np.ones(speaker_count), np.full(speaker_count, 1.645))
        factors.append(correction.margin_factor)
    assert np.median(factors) == pytest.approx(1, abs=0.01)
    assert min(factors) >= 1


def test_recalibrate_scores_narrows_the_margin_for_a_site_with_a_compressed_scale():
    rng = np.random.default_rng(0)
    predicted = rng.normal(7, 1, 4060)
    scores = 0.25 * (predicted + rng.normal(0, 1, 4060))
    correction = recalibrate_scores(predicted[:60], scores[:60], np.ones(60), np.full(60, 1.645))
    errors = correction.slope * predicted[60:] + correction.intercept - scores[60:]
    assert 0.5 < correction.margin_factor < 0.75
    assert np.mean(np.abs(errors) <= 1.645 * correction.margin_factor) > 0.9


def test_recalibrate_classes_finds_penalised_optimum_and_skips_absent_class(monkeypatch):
    monkeypatch.setattr(recalibration, "OFFSET_PRIOR_STDS", (1.0,))
    rng, classes = np.random.default_rng(0), np.repeat([0, 2], 15)
    probabilities = softmax(2 * np.eye(3)[classes] + [0, 0, 1.5] + rng.normal(size=(30, 3)), axis=1)
    log_odds = np.log(probabilities[:, 2] + 0.01) - np.log(probabilities[:, 0] + 0.01)
    expected_bias = minimize_scalar(lambda b: np.logaddexp(0, -(classes - 1) * (log_odds + 2 * b)).sum() + b**2).x
    np.testing.assert_allclose(
        recalibrate_classes(probabilities, classes, np.ones(30)).bias, [-expected_bias, 0, expected_bias], atol=1e-4
    )
    assert expected_bias < -0.4
