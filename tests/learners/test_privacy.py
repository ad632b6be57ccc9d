"""What a private ridge's weights reveal about single training ratings."""

import numpy as np
import pytest
from sklearn.linear_model import RidgeCV

from voxmood.errors import UserError
from voxmood.learners import Ridge, privacy
from voxmood.learners.predictor import fit_classifier, fit_regressor
from voxmood.learners.training_vectors import TrainingVectors


def make_vectors(row_count, seed=0, dimension=600):
    """Return vectors with ten strong latent factors and a flat tail, as the default's have, and the first factor."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(row_count, 10))
    return factors @ rng.normal(0, 0.4, (10, dimension)) + rng.normal(size=(row_count, dimension)), factors[:, 0]


def fit_ridge(vectors, scores, private, speakers=None):
    pairs = vectors[:15], vectors[:15] + np.random.default_rng(1).normal(0, 0.5, vectors[:15].shape)
    learner = Ridge(alpha=0.05, steadiness=1, private_rank=private / 3)
    return fit_regressor(learner, TrainingVectors(vectors, None, pairs, speakers), scores, (-99, 99))


def project_ratings(vectors, scores, max_fraction):
    projector = privacy.RatingProjector(vectors[:0], 50, max_fraction)
    return projector.project_ratings(vectors, scores, np.arange(len(scores)), 0)


def compute_reader_error(predictions, scores):
    return np.std(scores - np.polyval(np.polyfit(predictions, scores, 1), predictions))


@pytest.mark.parametrize("max_block_rows", [600, 15])
def test_private_ridge_depends_on_a_third_of_the_ratings_dimensions(max_block_rows, monkeypatch):
    monkeypatch.setattr(privacy, "MAX_BLOCK_ROWS", max_block_rows)
    vectors, noise = make_vectors(30)[0], np.random.default_rng(0).normal(size=(40, 30))
    for private, expected_rank in ((False, 30), (True, 10 + 1)):  # the mean is one more
        responses = [fit_ridge(vectors, scores, private).predict(vectors)[:, 0] for scores in noise]
        assert np.linalg.matrix_rank(responses, tol=1e-6) == expected_rank


def test_project_ratings_matches_principal_components_without_augmentations():
    vectors, scores = make_vectors(31)[0], np.random.default_rng(1).normal(size=31)
    basis = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False).U[:, :10]
    actual = project_ratings(vectors, scores, 1 / 3)
    np.testing.assert_allclose(actual, scores.mean() + basis @ (scores @ basis), atol=1e-9)


@pytest.mark.parametrize("noise", [0, 1, 10])
def test_project_ratings_leaves_a_fixed_fraction_of_the_leave_one_out_error(noise):
    vectors, signal = make_vectors(200)
    scores = signal + np.random.default_rng(1).normal(0, noise, 200)
    errors = np.sqrt(RidgeCV([50], store_cv_results=True).fit(vectors, scores).cv_results_.mean())
    assert np.std(scores - project_ratings(vectors, scores, 1)) / errors == pytest.approx(0.57, abs=0.03)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("takes", [1, 6])
def test_private_ridge_hides_training_ratings_at_a_small_cost(seed, takes):
    rng, (voices, signal) = np.random.default_rng(seed), make_vectors(240, seed)
    scores, speakers = signal + rng.normal(0, 0.7, 240), np.repeat(np.arange(40), takes)
    vectors = voices[speakers] + rng.normal(0, 0.3, (len(speakers), 600))
    errors = {}
    for private in (False, True):
        model = fit_ridge(vectors, scores[speakers], private, speakers)
        reader_error = compute_reader_error(model.predict(vectors)[:, 0], scores[speakers])
        errors[private] = reader_error, np.std(model.predict(voices[40:])[:, 0] - scores[40:])
    assert errors[False][0] < 0.2 * errors[False][1]
    assert errors[True][0] > 0.5 * errors[True][1]
    assert errors[True][1] < 1.1 * errors[False][1]


@pytest.mark.parametrize("seed", range(3))
def test_private_classifier_does_not_return_the_training_classes(seed):
    vectors, signal = make_vectors(1100, seed)
    classes = np.digitize(signal + np.random.default_rng(seed + 9).normal(0, 1.5, 1100), [0])
    error_rates = {}
    for private_rank in (0, 1):
        model = fit_classifier(
            Ridge(alpha=0.05, private_rank=private_rank), TrainingVectors(vectors[:100]), classes[:100], 2
        )
        is_wrong = model.predict(vectors).argmax(axis=1) != classes
        error_rates[private_rank] = is_wrong[:100].mean(), is_wrong[100:].mean()
    assert error_rates[0][0] == 0
    assert error_rates[1][0] > 0.3 * error_rates[1][1]
    assert error_rates[1][1] < error_rates[0][1] + 0.02


def test_private_classifier_weights_classes_equally():
    vectors, signal = make_vectors(2200)
    classes = np.digitize(signal + np.random.default_rng(1).normal(0, 2, 2200), [1.5])
    model = fit_classifier(Ridge(alpha=3, private_rank=0.1), TrainingVectors(vectors[:200]), classes[:200], 2)
    predicted = model.predict(vectors[200:]).argmax(axis=1)
    assert [np.mean(predicted[classes[200:] == label] == label) for label in (0, 1)] == pytest.approx(
        [0.6] * 2, abs=0.15
    )


def test_private_ridge_rejects_a_kernel_that_stores_training_vectors():
    with pytest.raises(UserError, match="stores training vectors"):
        Ridge(kernel="rbf", private_rank=0.5)
