"""Trained systems, which make the predictions for inner folds, held-out sets and new audio.

A system's input for one unit is (rows, dimensions) vectors, or a network's (members, snapshots, chunks, outputs)
array. A unit with no input gets no prediction.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import msgspec
import numpy as np

from voxmood.data.bags import Unit
from voxmood.data.labels import OutputType
from voxmood.learners.predictor import Predictor
from voxmood.learners.training_vectors import Vectors, stack_vectors
from voxmood.nnet.pooling import compute_attention_weights, pool, pool_by_attention, pool_scores
from voxmood.training.specs import PoolingOptions
from voxmood.training.stacking import Stack
from voxmood.training.training_set import UnitPredictions

SystemInputs = Mapping[str, np.ndarray]  # by unit key
UpstreamPredictions = Mapping[str, UnitPredictions]  # the predictions of a system's dependencies, by system name
ALL_PARTS = ""  # the key of a predictor that all parts share


def supports_part(parts: Sequence[str], part: str) -> bool:
    """Return whether a system for `parts` predicts `part`. An empty `parts` or an empty `part` always matches."""
    return not parts or not part or part in parts


def filter_units(units: Iterable[Unit], inputs: SystemInputs, parts: Sequence[str]) -> list[Unit]:
    return [unit for unit in units if unit.key in inputs and supports_part(parts, unit.part)]


@dataclass(frozen=True)
class Gate:
    """Weights a mixture of two regressors, the *experts*, by another system's prediction of presence."""

    system: str  # the name of the system that predicts presence
    calibration: Stack | None  # None for a hard gate

    def compute_expert_weights(self, presence: np.ndarray) -> np.ndarray:
        """Return the weights of the (absent, present) experts, from the gate system's probabilities `presence`."""
        if self.calibration is None:
            return np.eye(2)[presence.argmax()]
        return self.calibration.predict(presence[None, None])[0]


class VectorSystem(msgspec.Struct, frozen=True, tag="vectors"):
    input: str
    predicts: OutputType
    parts: tuple[str, ...]
    windows: bool  # whether the input has an i-vector for each window
    predictors: dict[str, list[Predictor]]  # by part: one predictor or, with a gate, the (absent, present) experts
    gate: Gate | None = None

    @property
    def dependencies(self) -> list[str]:
        return [self.gate.system] if self.gate else []

    @property
    def vectors_kept(self) -> int:
        """The number of individual training vectors that the predictors store."""
        predictors = (predictor for experts in self.predictors.values() for predictor in experts)
        return sum(predictor.learner.vectors_kept(predictor.parameters) for predictor in predictors)

    def predict(self, units: Iterable[Unit], inputs: SystemInputs, upstream: UpstreamPredictions) -> UnitPredictions:
        """Return each unit's mean output over the rows of its entry in `inputs`."""
        keys_by_part = defaultdict(list)
        for unit in filter_units(units, inputs, self.parts):
            if self.gate is None or unit.key in upstream[self.gate.system]:
                keys_by_part[unit.part].append(unit.key)
        predictions: UnitPredictions = {}
        for part, keys in keys_by_part.items():
            vectors, row_counts = stack_vectors(inputs, keys, self.windows)
            outputs = self._predict_rows(vectors, part)
            if self.gate is None and len(outputs) == len(keys):
                predictions |= zip(keys, outputs[:, 0], strict=True)
                continue
            for key, unit_outputs in zip(keys, np.split(outputs, np.cumsum(row_counts)[:-1]), strict=True):
                predictions[key] = self._apply_gate(unit_outputs, key, upstream).mean(axis=0)
        return predictions

    def predict_over_time(
        self, unit: Unit, values: np.ndarray, upstream: UpstreamPredictions
    ) -> tuple[np.ndarray, None]:
        """Return (windows, outputs) predictions for the vectors `values`, and None for the attention weights."""
        return self._apply_gate(self._predict_rows(values, unit.part), unit.key, upstream), None

    def _predict_rows(self, vectors: Vectors, part: str) -> np.ndarray:
        """Return (vectors, experts, outputs). If `part` has no predictor, average over those of all parts."""
        groups = [self.predictors[part]] if part in self.predictors else self.predictors.values()
        return np.mean([np.stack([expert.predict(vectors) for expert in group], axis=1) for group in groups], axis=0)

    def _apply_gate(self, outputs: np.ndarray, key: str, upstream: UpstreamPredictions) -> np.ndarray:
        if self.gate is None:
            return outputs[:, 0]
        return np.tensordot(outputs, self.gate.compute_expert_weights(upstream[self.gate.system][key]), (1, 0))


class PooledSystem(msgspec.Struct, frozen=True, tag="pooled"):
    input: str
    predicts: OutputType
    parts: tuple[str, ...]
    options: PoolingOptions

    windows: ClassVar[bool] = False
    dependencies: ClassVar[Sequence[str]] = ()
    vectors_kept: ClassVar[int] = 0

    def predict(self, units: Iterable[Unit], inputs: SystemInputs, upstream: UpstreamPredictions) -> UnitPredictions:
        return {unit.key: self._pool_chunks(inputs[unit.key]) for unit in filter_units(units, inputs, self.parts)}

    def predict_over_time(
        self, unit: Unit, values: np.ndarray, upstream: UpstreamPredictions
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return (chunks, outputs) predictions and, for attention pooling, (chunks,) weights whose mean is 1."""
        chunks = self._select_snapshots(values)
        if self.options.pooling != "attention":
            return chunks.mean(axis=0), None
        return chunks[:, :, :-1].mean(axis=0), compute_attention_weights(chunks).mean(axis=0) * chunks.shape[1]

    def _select_snapshots(self, values: np.ndarray) -> np.ndarray:
        """Return (networks, chunks, outputs), from every snapshot or from each member's first."""
        return np.concatenate(values if self.options.ensemble else values[:, :1])

    def _pool_chunks(self, values: np.ndarray) -> np.ndarray:
        chunks = self._select_snapshots(values)
        if self.options.pooling == "attention":
            return pool_by_attention(chunks, self.predicts == "score")
        outputs = np.concatenate(chunks)  # the paper's rules pool the chunks of all networks as one bag
        if self.predicts == "score":
            return np.array([pool_scores(outputs[:, 0], self.options.pooling)])
        return pool(outputs, self.options.pooling)


System = VectorSystem | PooledSystem
