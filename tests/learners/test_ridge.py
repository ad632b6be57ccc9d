"""Ridge's invariance penalty, and its conjugate-gradient solver."""

import numpy as np
import pytest

from voxmood.learners import Ridge, ridge, training_vectors
from voxmood.learners.predictor import fit_classifier, fit_regressor
from voxmood.learners.training_vectors import TrainingVectors


@pytest.mark.parametrize("dimension", [5, 200])  # the primal solver, and the dual one
def test_ridge_with_invariance_penalty_minimises_documented_loss(dimension):
    rng = np.random.default_rng(dimension)
    vectors, scores, deltas = rng.normal(size=(30, dimension)), rng.normal(size=30), rng.normal(size=(12, dimension))
    vectors -= vectors.mean(axis=0)
    training = TrainingVectors(vectors, None, (vectors[:12], vectors[:12] + deltas))
    fitted = fit_regressor(Ridge(alpha=0.2, steadiness=0.7, standardise=False), training, scores, (-50, 50))
    # Each term of the loss, as rows of an ordinary least-squares problem.
    penalty = np.sqrt(0.2 * np.square(vectors).sum(axis=1).mean()) * np.eye(dimension)
    design = np.vstack([vectors, np.sqrt(0.7 * 30 / 12) * deltas, penalty])
    weights = np.linalg.lstsq(design, np.append(scores - scores.mean(), np.zeros(12 + dimension)))[0]
    np.testing.assert_allclose(fitted.predict(vectors)[:, 0], vectors @ weights + scores.mean(), atol=1e-4)


@pytest.mark.parametrize(("class_count", "rank"), [(0, 300), (3, 300), (0, 5)])
def test_solve_conjugate_gradients_matches_direct_solver(class_count, rank, monkeypatch):
    rng = np.random.default_rng(rank)
    vectors = rng.normal(size=(400, rank)) / np.arange(1, rank + 1) @ rng.normal(size=(rank, 300)) + 3
    scores, pairs = vectors[:, 0] + rng.normal(size=400), (vectors[:50], vectors[:50] + rng.normal(size=(50, 300)))
    learner = Ridge(alpha=0.1, steadiness=0.3)

    def fit_and_predict():
        training = TrainingVectors(vectors, None, pairs)
        if class_count:
            return fit_classifier(learner, training, np.digitize(scores, [2, 3]), class_count).predict(vectors)
        return fit_regressor(learner, training, scores, (-50, 50)).predict(vectors)

    expected = fit_and_predict()
    monkeypatch.setattr(training_vectors, "MAX_FLOAT64_ELEMENTS", 0)
    monkeypatch.setattr(ridge, "MAX_DIRECT_EQUATIONS", 10)
    monkeypatch.setattr(ridge, "MAX_CG_ITERATIONS", 1)  # no convergence, so a direct solver must take over
    np.testing.assert_allclose(fit_and_predict(), expected, atol=3e-3)
    monkeypatch.setattr(ridge, "MAX_CG_ITERATIONS", 40)
    monkeypatch.setattr(ridge, "_solve_penalised", None)
    np.testing.assert_allclose(fit_and_predict(), expected, atol=3e-3)
