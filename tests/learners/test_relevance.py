"""Automatic relevance determination, on planted effects and against the likelihood's definition."""

import numpy as np
import pytest
from scipy import optimize, stats

from voxmood.learners import Ridge, relevance
from voxmood.learners.predictor import fit_regressor
from voxmood.learners.relevance import fit_relevance
from voxmood.learners.training_vectors import BlockLayout, SpeakerCentredVectors, TrainingVectors

BLOCKS = [BlockLayout(12, families=tuple("aaabbbcccddd")), BlockLayout(300), BlockLayout(500)]
OPTIONS = Ridge().projection_options


def make_vectors(row_count, seed):
    rng = np.random.default_rng(seed)
    return rng, rng.normal(size=(row_count, 812))


def fit_variances(vectors, targets, speakers=None, feature_weights=None):
    training = TrainingVectors(vectors, feature_weights, speakers=speakers)
    return fit_relevance(training, BLOCKS, OPTIONS, targets, targets.dtype.kind == "f")


def test_fit_relevance_concentrates_on_one_block_sooner_if_the_blocks_are_encoder_layers():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(100, 8, 5))  # each block has a few strong directions
    vectors = np.einsum("nbf,bfd->nbd", factors, rng.normal(size=(8, 5, 60))).reshape(100, -1)
    targets, fractions = rng.normal(factors[:, 3].sum(axis=1), 1.5), []
    for depth in (None, 0.5):
        fitted = fit_relevance(TrainingVectors(vectors, None), [BlockLayout(60, depth)] * 8, OPTIONS, targets, True)
        medians = np.median(fitted.weight_variances.reshape(8, 60), axis=1)  # which single effects do not change
        fractions.append(medians[3] / medians.sum())
    assert fractions[0] < 0.5 < fractions[1]


def test_kernel_mixture_finds_the_mode_of_the_documented_posterior():
    rng = np.random.default_rng(0)
    designs = rng.normal(size=(2, 40, 5))
    kernels = [np.eye(40), *(designs @ designs.mT / 5)]
    targets = designs[0] @ rng.normal(0, 0.4, (5, 2)) + rng.normal(0, 0.5, (40, 2))
    model = relevance._KernelMixture(targets)
    for kernel, is_dense in zip(kernels, [False, True, True], strict=True):
        model.add_component(kernel, relevance._Prior(0.2, 1.0), is_dense)
    model.fit()

    def compute_log_likelihood(log_variances, extra=0):
        covariance = 1 + np.tensordot(np.exp(log_variances), kernels, 1) + extra
        return stats.multivariate_normal(cov=covariance).logpdf(targets.T).sum()

    prior = stats.multivariate_normal(np.log([0.2] * 3), np.eye(3) + 1.5**2 * np.outer([0, 1, 1], [0, 1, 1]))
    expected = optimize.minimize(lambda x: -compute_log_likelihood(x) - prior.logpdf(x), np.zeros(3)).x
    np.testing.assert_allclose(model.log_variances, expected, atol=0.02)
    column = targets[:, 0] + rng.normal(size=40)
    gain = compute_log_likelihood(expected, 0.1 * np.outer(column, column)) - compute_log_likelihood(expected)
    assert model.compute_log_bayes_factors(column[:, None], 0.1)[0] == pytest.approx(gain, rel=0.02)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("columns", [[3, 4, 5], [400]], ids=["family", "one dense column"])
@pytest.mark.parametrize("is_score", [True, False])
def test_fit_relevance_concentrates_variance_on_planted_columns(seed, columns, is_score):
    rng, vectors = make_vectors(80, seed)
    scores = vectors[:, columns].sum(axis=1) / np.sqrt(len(columns)) + rng.normal(0, 0.4, 80)
    variances = fit_variances(vectors, scores if is_score else np.digitize(scores, [0])).weight_variances
    assert variances[columns].min() > 10 * np.delete(variances, columns).max()


def test_fit_relevance_seldom_selects_a_column_by_chance():
    selected_count = 0
    for seed in range(20):
        rng, vectors = make_vectors(40, seed)
        variances = fit_variances(vectors, rng.normal(size=40)).weight_variances
        selected_count += len(set(variances.tolist())) > 6  # there are six families
    assert selected_count <= 5


def test_fit_relevance_counts_takes_with_one_rating_as_one_observation():
    rng, vectors = make_vectors(20, 0)
    scores, speakers = rng.normal(size=20), np.repeat(np.arange(20), 6)
    expected, actual = fit_variances(vectors, scores), fit_variances(vectors[speakers], scores[speakers], speakers)
    np.testing.assert_allclose(actual.weight_variances, expected.weight_variances, rtol=1e-3)


def test_fit_relevance_recovers_the_speaker_variance():
    rng, vectors = make_vectors(300, 0)
    speakers = np.repeat(np.arange(75), 4)
    scores = vectors[:, 0] + 1.4 * stats.zscore(rng.normal(size=75))[speakers] + rng.normal(size=300)
    assert fit_variances(vectors, scores, speakers).speaker_variance == pytest.approx(0.5, abs=0.1)


def test_fit_relevance_ignores_excluded_constant_and_missing_columns():
    rng, vectors = make_vectors(40, 0)
    vectors[:, 0], vectors[:, 1] = 7, np.nan
    variances = fit_variances(vectors, vectors[:, 20].copy(), feature_weights=np.repeat([1, 0, 1], [12, 300, 500]))
    assert np.flatnonzero(variances.weight_variances).tolist() == [*range(2, 12), *range(312, 812)]
    assert not fit_variances(np.ones((9, 812)), rng.normal(size=9)).weight_variances.any()


def test_configured_ridge_equals_the_mixed_models_posterior_mean():
    rng, speakers = np.random.default_rng(0), np.repeat(np.arange(10), 3)
    vectors, scores = stats.zscore(rng.normal(size=(30, 8))), rng.normal(size=30)
    fitted = relevance.Relevance(rng.uniform(0.01, 0.3, 8), speaker_variance=0.4, noise_variance=0.2)
    scaled = TrainingVectors(vectors, np.sqrt(fitted.weight_variances), speakers=speakers)
    centred = SpeakerCentredVectors(scaled, fitted.compute_centring_fractions(np.bincount(speakers)))
    targets = centred.subtract_speaker_means(scores[:, None])[:, 0]
    actual = fit_regressor(fitted.configure_ridge(Ridge(), centred, True), centred, targets, (-9, 9)).predict(vectors)
    kernel = (vectors * fitted.weight_variances) @ vectors.T
    covariance = kernel + 0.4 * (speakers[:, None] == speakers) + 0.2 * np.eye(30)
    expected = scores.mean() + kernel @ np.linalg.solve(covariance, scores - scores.mean())
    np.testing.assert_allclose(actual[:, 0], expected, atol=1e-8)
