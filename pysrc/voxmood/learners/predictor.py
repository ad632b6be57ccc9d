"""A fitted learner, with the projection of its inputs."""

from dataclasses import dataclass

import numpy as np

from voxmood.learners import AnyLearner
from voxmood.learners.learner import Learner, Parameters
from voxmood.learners.training_vectors import Projection, TrainingVectors, Vectors

_BATCH_SIZE = 1024  # vectors


@dataclass(frozen=True)
class Predictor:
    learner: AnyLearner
    projection: Projection
    parameters: Parameters
    is_score: bool
    constant: np.ndarray | None = None  # the output for every input, if the training targets were constant

    def predict(self, vectors: Vectors) -> np.ndarray:
        """Return (vectors, 1) scores, or (vectors, classes) probabilities."""
        if self.constant is not None:
            return np.tile(self.constant, (len(vectors), 1))
        predict = self.learner.predict_scores if self.is_score else self.learner.predict_classes
        batches = (vectors[start : start + _BATCH_SIZE] for start in range(0, len(vectors), _BATCH_SIZE))
        return np.concatenate([predict(self.parameters, self.projection(batch)) for batch in batches])


def fit_regressor(
    learner: Learner, vectors: TrainingVectors, scores: np.ndarray, limits: tuple[float, float]
) -> Predictor:
    projection, inputs = vectors.project_inputs(learner.projection_options)
    if not np.ptp(scores):
        return Predictor(learner, projection, {}, True, constant=scores[:1])
    return Predictor(learner, projection, learner.fit_scores(inputs, scores, limits), True)


def fit_classifier(learner: Learner, vectors: TrainingVectors, classes: np.ndarray, num_classes: int) -> Predictor:
    projection, inputs = vectors.project_inputs(learner.projection_options)
    if not np.ptp(classes):
        return Predictor(learner, projection, {}, False, constant=np.eye(num_classes)[classes[0]])
    return Predictor(learner, projection, learner.fit_classes(inputs, classes, num_classes), False)
