import numpy as np
import pytest

from voxmood.learners import GatedRidge, Ridge
from voxmood.learners.predictor import fit_classifier, fit_regressor
from voxmood.learners.training_vectors import TrainingVectors


def make_recordings(row_count, seed):
    """Return scores, clean vectors and degraded ones.

    Columns 0 to 9 are precise, but degradation destroys them. Columns 10 to 19 are noisy but robust. The others only
    shift with degradation.
    """
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=row_count)
    clean = rng.normal(size=(row_count, 60)) * np.repeat([0.3, 2, 1], [10, 10, 40])
    clean[:, :20] += scores[:, None]
    degraded = clean + np.repeat([0, 0, 1.5], [10, 10, 40])
    degraded[:, :10] = rng.normal(0, 2, (row_count, 1))
    return scores, clean, degraded


def make_training_vectors():
    scores, clean, degraded = make_recordings(150, 0)
    return scores, TrainingVectors(clean, None, (clean, degraded))


def test_gated_ridge_matches_the_better_ridge_on_clean_and_on_degraded_audio():
    (scores, training), (expected, *conditions) = make_training_vectors(), make_recordings(2000, 1)
    errors = {}
    for name, learner in {
        "accurate": Ridge(alpha=0.1),
        "robust": Ridge(alpha=0.1, steadiness=1),
        "gated": GatedRidge(alpha=0.1, steadiness=1),
    }.items():
        predictor = fit_regressor(learner, training, scores, (-9, 9))
        errors[name] = [np.sqrt(np.mean(np.square(predictor.predict(x)[:, 0] - expected))) for x in conditions]
    assert errors["robust"][0] > 3 * errors["accurate"][0]
    assert errors["accurate"][1] > 3 * errors["robust"][1]
    assert errors["gated"] == pytest.approx([errors["accurate"][0], errors["robust"][1]], rel=0.1)


def test_gated_ridge_classifier_selects_an_expert_with_an_absent_class():
    (scores, training), (_, clean, degraded) = make_training_vectors(), make_recordings(500, 1)
    gated = fit_classifier(GatedRidge(alpha=0.1, steadiness=1), training, 2 * (scores > 0), 3)
    for vectors, steadiness in ((clean, 0), (degraded, 1)):
        expected = fit_classifier(Ridge(alpha=0.1, steadiness=steadiness), training, 2 * (scores > 0), 3)
        assert np.median(np.abs(gated.predict(vectors) - expected.predict(vectors)).max(axis=1)) < 1e-6


def test_gated_ridge_experts_share_one_projection_of_the_ratings():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(30, 200))
    training = TrainingVectors(vectors, None, (vectors, vectors + rng.normal(size=(30, 200))))
    learner = GatedRidge(alpha=0.05, steadiness=3, clean_steadiness=0.1, private_rank=1 / 3)
    fits = [fit_regressor(learner, training, scores, (-9, 9)).parameters for scores in rng.normal(size=(40, 30))]
    assert np.linalg.matrix_rank([fit["weights"][:, 0] for fit in fits], tol=1e-8) == 10
