"""Baselines that use only the training labels. Those that read duration, pauses or confounds are ordinary systems."""

from collections import defaultdict

import numpy as np

from voxmood.experiment.experiment import FitData
from voxmood.training.fusion import COVERAGE
from voxmood.training.stacking import compute_conformal_margin


def _encode_training_labels(data: FitData) -> np.ndarray:
    """Return the labels as (training bags, outputs): one column of scores, or one-hot classes."""
    rating = data.rating
    encoded = rating.encode_labels([data.training.labels[key] for key in data.fit.train], rating.predicts)
    return encoded[:, None] if rating.predicts == "score" else np.eye(len(rating.classes))[encoded]


def compute_constant_output(data: FitData) -> np.ndarray:
    """Return the mean training score, or the class frequencies, which predict the majority class."""
    return _encode_training_labels(data).mean(axis=0)


def predict_constant(data: FitData) -> dict[str, np.ndarray]:
    return dict.fromkeys((unit.key for unit in data.held_out), compute_constant_output(data))


def compute_constant_margin(data: FitData) -> float | None:
    if data.rating.predicts != "score":
        return None
    scores = _encode_training_labels(data)[:, 0]
    return compute_conformal_margin(scores - scores.mean(), np.ones(len(scores)), COVERAGE)


def predict_speaker_means(data: FitData) -> dict[str, np.ndarray]:
    """Predict each held-out unit by its speaker's training mean, else the overall mean. Empty if no speaker recurs."""
    bags, by_group = data.experiment.bags, defaultdict(list)
    for key, row in zip(data.fit.train, _encode_training_labels(data), strict=True):
        by_group[bags[key].group].append(row)
    seen = [bags[key] for keys in data.fit.held_out.values() for key in keys if bags[key].group in by_group]
    means = {unit.key: np.mean(by_group[bag.group], axis=0) for bag in seen for unit in bag.units}
    return predict_constant(data) | means if means else {}
