"""A mixture of two linear ridges, for clean and for degraded audio, with a gate that detects degradation.

One ridge must trade accuracy for invariance: noise destroys a marker such as breathiness, so an invariant model cannot
use it on clean audio either. The gate is trained on the augmented copies, and never sees a label.
"""

import numpy as np
from msgspec.structs import replace

from voxmood.errors import UserError
from voxmood.learners.kernel_machine import Solutions
from voxmood.learners.learner import NonNegative, Parameters
from voxmood.learners.ridge import Ridge
from voxmood.learners.training_vectors import TrainingInputs

GATE_RANGE = 0.25, 0.75  # of the detector's output, whose target is 0 for an original and 1 for its copies
_DETECTOR = Ridge(alpha=0.3)


class GatedRidge(Ridge, frozen=True, tag="gated_ridge"):
    """`steadiness` is that of the expert for degraded audio. Without augmented copies, this is a plain ridge."""

    clean_steadiness: NonNegative = 0.0  # of the expert for clean audio

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kernel != "linear":
            raise UserError(f"gated_ridge is linear, but kernel is {self.kernel}. Remove kernel, or use ridge.")

    def scale_steadiness(self, factor: float) -> GatedRidge:
        return replace(self, steadiness=self.steadiness * factor, clean_steadiness=self.clean_steadiness * factor)

    def solve_linear(
        self, inputs: TrainingInputs, scale: float, targets: np.ndarray, classes: np.ndarray, is_score: bool
    ) -> Solutions:
        """Return the weights of the inputs x and the gate g, as rows for (x, g x, g)."""
        if not len(deltas := inputs.augmentation_deltas):
            return super().solve_linear(inputs, scale, targets, classes, is_score)
        # Degradation also pulls a vector towards the mean. Penalising that part of a delta would pull its recording's
        # rating there too, by a random amount, and so would act as label noise.
        originals = inputs.augmented_originals
        attenuations = np.vecdot(deltas, originals) / (np.vecdot(originals, originals) + 1e-12)
        clean_inputs = TrainingInputs(inputs.values, deltas - attenuations[:, None] * originals, inputs.speakers)
        clean = Ridge(alpha=self.alpha, steadiness=self.clean_steadiness, private_rank=self.private_rank)
        # The targets are projected once, or each expert would reveal another part of them.
        targets = clean.project_targets(clean_inputs, scale, targets, is_score)
        weights, bias = replace(clean, private_rank=0).solve_linear(clean_inputs, scale, targets, classes, is_score)
        degraded = Ridge(alpha=self.alpha, steadiness=self.steadiness)
        degraded_weights, degraded_bias = degraded.solve_linear(inputs, scale, targets, classes, is_score)
        return np.vstack([weights, degraded_weights - weights, degraded_bias - bias]), bias

    def fit_machines(self, inputs: TrainingInputs, targets: np.ndarray, classes: np.ndarray | None) -> Parameters:
        gate = _fit_gate(inputs) if len(inputs.augmentation_deltas) else {}
        return super().fit_machines(inputs, targets, classes) | gate

    def compute_margins(self, parameters: Parameters, inputs: np.ndarray) -> np.ndarray:
        if "gate_weights" in parameters:
            gates = (inputs @ parameters["gate_weights"] + parameters["gate_bias"]).clip(0, 1)
            inputs = np.hstack([inputs, gates * inputs, gates])
        return super().compute_margins(parameters, inputs)


def _fit_gate(inputs: TrainingInputs) -> Parameters:
    """Return the linear function that, clipped to [0, 1], is the weight of the expert for degraded audio."""
    originals = inputs.augmented_originals
    is_different: np.ndarray = originals[1:] != originals[:-1]
    is_first_copy = np.append(True, is_different.any(axis=1))
    # All columns count equally. Weighted by relevance, the detector would take a strong marker for degradation.
    deviations = np.sqrt(np.square(originals).mean(axis=0))
    scales = np.divide(1, deviations, out=np.zeros_like(deviations), where=deviations > 0)
    design = np.vstack([originals[is_first_copy], originals + inputs.augmentation_deltas])
    design *= scales
    is_copy = np.arange(len(design)) >= is_first_copy.sum()
    detector, (low, high) = _DETECTOR.fit_scores(TrainingInputs(design), 1.0 * is_copy, (0, 1)), GATE_RANGE
    weights, bias = detector["span"] * detector["weights"], detector["offset"] + detector["span"] * detector["bias"]
    return {"gate_weights": scales[:, None] * weights / (high - low), "gate_bias": (bias - low) / (high - low)}
