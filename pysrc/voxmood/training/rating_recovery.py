"""How well someone with a model and a training participant's recording can recover that participant's rating."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from voxmood.numerics import compute_balanced_weights
from voxmood.training.selection import gather_bags, score_candidate
from voxmood.training.specs import FINAL
from voxmood.training.training_set import TrainingSet, UnitPredictions


@dataclass(frozen=True)
class RatingRecovery:
    """RMSEs for scores, or UARs in percent for classes."""

    training_value: float  # for the recordings that the model was trained on
    held_out_value: float  # of `final`, for speakers that it was not trained on


def measure_rating_recovery(
    training: TrainingSet, in_sample: Mapping[str, UnitPredictions], held_out_final: UnitPredictions
) -> RatingRecovery:
    """Assume the strongest linear reader, who knows the best combination of all outputs in `in_sample`, by system."""
    predicts = training.rating.predicts
    data = gather_bags(training, training.bags, in_sample, predicts)
    held_out = score_candidate(training, FINAL, held_out_final, predicts, predicts).value
    if predicts == "class":
        sample_weight = compute_balanced_weights(data.targets)
        is_correct = [outputs.argmax(axis=1) == data.targets for outputs in data.outputs.values()]
        return RatingRecovery(100 * float(np.average(is_correct, axis=1, weights=sample_weight).max()), held_out)
    design = np.column_stack([*data.outputs.values(), np.ones(len(data.targets))])
    residuals = data.targets - design @ np.linalg.lstsq(design, data.targets)[0]
    return RatingRecovery(float(np.sqrt(np.mean(np.square(residuals)))), held_out)
