"""Training with augmentations: cross-validation, and the degradation model."""

import numpy as np
import pytest

from voxmood.data.bags import Bag, Unit, make_copy_key
from voxmood.data.labels import Rating, Scale
from voxmood.learners import Ridge
from voxmood.training.degradation import DEGRADED_INTERVAL_SCALE, fit_degradation_model
from voxmood.training.grid_search import InputVectors, VectorSystemTrainer
from voxmood.training.specs import VectorCandidate, VectorSystemSpec
from voxmood.training.training_set import TrainingSet

RATING = Rating("score", ("low", "high"), Scale(-50, 50, ("low", "high"), (0.0,), 0.0), (-1.0, 1.0))
BAGS = [Bag(f"b{i:02}", f"b{i:02}", f"s{i}", (Unit(f"b{i:02}", "", (f"b{i:02}",)),)) for i in range(60)]
FOLDS = [BAGS[:20], BAGS[20:40], BAGS[40:]]


def make_dataset():
    """Return two noisy measurements of each score. Augmentation adds an offset to the less noisy one."""
    rng = np.random.default_rng(0)
    scores = rng.normal(size=len(BAGS))
    vectors = scores[:, None] + rng.normal(size=(len(BAGS), 2)) * [0.2, 0.4]
    inputs = {bag.key: row[None] for bag, row in zip(BAGS, vectors, strict=True)}
    inputs |= {make_copy_key(key, 1): row + np.array([rng.uniform(1, 3), 0]) for key, row in inputs.items()}
    return TrainingSet(
        RATING, BAGS, FOLDS, {bag.key: score for bag, score in zip(BAGS, scores, strict=True)}, (), 1
    ), inputs


def train_system(training, inputs, steadiness):
    spec = VectorSystemSpec("score", (), (VectorCandidate("x", "", Ridge(alpha=0.1, steadiness=steadiness)),))
    return VectorSystemTrainer(spec, training, lambda *_: InputVectors(inputs), {}).run_grid_search([])


def test_grid_search_does_not_train_on_augmentations_of_the_validation_fold():
    training, inputs = make_dataset()
    before = train_system(training, inputs, 1).predictions
    after = train_system(
        training, inputs | {make_copy_key(bag.key, 1): np.array([[0, 9.0]]) for bag in FOLDS[0]}, 1
    ).predictions
    assert [bag.key for bag in BAGS if before[bag.key] != after[bag.key]] == [bag.key for bag in BAGS[20:]]


@pytest.mark.parametrize(("steadiness", "is_flagged"), [(0, True), (3, False)])
def test_degradation_model_scales_intervals_only_for_a_sensitive_system(steadiness, is_flagged):
    training, inputs = make_dataset()
    trained = train_system(training, inputs, steadiness)
    projection = next(iter(trained.system.predictors.values()))[0].projection
    model, clean_scales = fit_degradation_model("x", inputs, projection, training, trained.predictions)
    augmented_scales = model.predict_interval_scales(
        np.concatenate([inputs[make_copy_key(bag.key, 1)] for bag in BAGS])
    )
    assert np.median(list(clean_scales.values())) == pytest.approx(1, abs=0.01)
    assert (np.median(augmented_scales) >= DEGRADED_INTERVAL_SCALE) == is_flagged
    assert (
        fit_degradation_model(
            "x", inputs, projection, TrainingSet(RATING, BAGS, FOLDS, training.labels), trained.predictions
        )
        is None
    )
