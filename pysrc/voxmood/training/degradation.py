"""Estimating, from one recording alone, how much its acoustic degradation increases the error of `final`.

A linear regressor, fitted on training recordings and their augmentations, predicts *distortion*: a vector's distance
from its clean version. The augmentations also give the change in `final` per unit of distortion. That expected change
adds to the model's error variance, and so scales the prediction interval. Augmentations need no labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxmood.data.bags import Bag, average_parts, get_original_key
from voxmood.learners import Ridge
from voxmood.learners.predictor import Predictor
from voxmood.learners.training_vectors import LazyMatrix, Projection, TrainingInputs, Vectors, select_dtype
from voxmood.training.systems import SystemInputs
from voxmood.training.training_set import TrainingSet, UnitPredictions, list_units, make_fold_splits

DEGRADED_INTERVAL_SCALE = 1.2  # the interval scale from which a recording is flagged: about 1.5 times the squared error
_LEARNER = Ridge(alpha=0.3)


@dataclass(frozen=True)
class DegradationModel:
    input: str  # the name of the regressor's input vector
    distortion_regressor: Predictor
    clean_distortion: float  # the median predicted distortion of clean recordings
    gain: float  # the squared change in `final` per unit of squared distortion, divided by its clean MSE

    def predict_interval_scales(self, vectors: Vectors) -> np.ndarray:
        """Return each vector's expected error relative to a clean recording's, which is at least 1."""
        return self.to_interval_scales(self.distortion_regressor.predict(vectors)[:, 0])

    def to_interval_scales(self, distortions: np.ndarray) -> np.ndarray:
        return np.sqrt(1 + self.gain * (distortions - self.clean_distortion).clip(0) ** 2)


def average_interval_scales(bag: Bag, interval_scales: UnitPredictions, part: str | None = None) -> float:
    """Return the mean of `interval_scales` over the units of `bag`, or 1 if none has an entry."""
    mean = average_parts(bag, interval_scales, part)
    return 1.0 if mean is None else float(mean[0])


def fit_degradation_model(
    input_name: str, inputs: SystemInputs, projection: Projection, training: TrainingSet, final: UnitPredictions
) -> tuple[DegradationModel, UnitPredictions] | None:
    """Return the model and each training unit's out-of-fold interval scale, or None with too few augmentations.

    `inputs` holds the vectors of originals and augmentations, and `final` their out-of-fold predictions.
    """
    distortions: dict[str, float] = {}
    for train_bags, validation_bags in make_fold_splits(training.folds):
        keys = [unit.key for unit in list_units(training.add_augmentations(validation_bags)) if unit.key in inputs]
        if keys and (regressor := _fit_regressor(inputs, projection, training, train_bags)):
            distortions |= zip(keys, regressor.predict(LazyMatrix(inputs, keys))[:, 0], strict=True)
    keys = [key for key in distortions if key in final and get_original_key(key) in final]
    clean_keys = [key for key in keys if key == get_original_key(key)]
    augmented_keys = [key for key in keys if key != get_original_key(key)]
    regressor = _fit_regressor(inputs, projection, training, training.bags)
    if not (clean_keys and augmented_keys and regressor):
        return None

    rating, clean_distortion = training.rating, float(np.median([distortions[key] for key in clean_keys]))
    targets = rating.encode_labels([training.labels[key] for key in clean_keys], rating.predicts)
    expected = targets[:, None] if rating.scale else np.eye(len(rating.classes))[targets]
    clean_mse = np.square(np.array([final[key] for key in clean_keys]) - expected).sum(axis=1).mean()
    squared_change = sum(np.square(final[key] - final[get_original_key(key)]).sum() for key in augmented_keys)
    squared_distortion = sum(max(distortions[key] - clean_distortion, 0) ** 2 for key in augmented_keys)
    gain = float(squared_change / max(squared_distortion * clean_mse, 1e-12)) if squared_distortion else 0.0
    model = DegradationModel(input_name, regressor, clean_distortion, gain)
    return model, {key: model.to_interval_scales(np.array([distortions[key]])) for key in clean_keys}


def _fit_regressor(
    inputs: SystemInputs, projection: Projection, training: TrainingSet, bags: Sequence[Bag]
) -> Predictor | None:
    """Regress a vector's distance from its original (0 for an original), in units of the originals' RMS norm."""
    if not (pairs := training.get_augmentation_pairs(list_units(bags), inputs)):
        return None
    original_keys, augmented_keys = zip(*pairs, strict=True)
    clean_keys = list(dict.fromkeys(original_keys))
    dtype = select_dtype(LazyMatrix(inputs, [*clean_keys, *augmented_keys]).size)
    clean, originals, augmented = (
        projection(LazyMatrix(inputs, keys), dtype) for keys in (clean_keys, original_keys, augmented_keys)
    )
    distances = np.linalg.norm(augmented - originals, axis=1) / np.sqrt(np.vecdot(clean, clean).mean() + 1e-12)
    if not distances.any():
        return None
    design, targets = TrainingInputs(np.vstack([clean, augmented])), np.append(np.zeros(len(clean)), distances)
    return Predictor(_LEARNER, projection, _LEARNER.fit_scores(design, targets, (0, 1)), is_score=True)
