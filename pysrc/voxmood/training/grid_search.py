"""Training a system: every candidate of its grid is cross-validated, and the best is refitted on all bags."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from voxmood.data.bags import Bag, Unit
from voxmood.learners import Ridge, training_vectors
from voxmood.learners.predictor import Predictor, fit_classifier, fit_regressor
from voxmood.learners.relevance import fit_relevance
from voxmood.learners.training_vectors import BlockLayout, LazyMatrix, SpeakerCentredVectors, TrainingVectors
from voxmood.training.selection import SearchResult, gather_bags, select_candidate
from voxmood.training.specs import PooledSystemSpec, VectorCandidate, VectorSystemSpec
from voxmood.training.stacking import stack_classes
from voxmood.training.systems import ALL_PARTS, Gate, PooledSystem, System, SystemInputs, VectorSystem, filter_units
from voxmood.training.training_set import TrainingSet, UnitPredictions, assign_folds, list_units, make_fold_splits

UNITS_PER_EXPERT_DIMENSION = 2  # limits the PCA dimension of an expert, which is fitted on one presence class only
GATE_FOLD_COUNT = 5


class TrainedSystem(NamedTuple):
    system: System
    predictions: UnitPredictions  # for the validation and held-out units
    search_result: SearchResult
    in_sample_predictions: UnitPredictions  # for the units that `system` was fitted on; empty for a network


class InputVectors(NamedTuple):
    arrays: SystemInputs  # includes any augmentations
    blocks: Sequence[BlockLayout] = ()


@dataclass(frozen=True)
class GateSystem:
    """The interface of a gate's system, as used to train a gated system."""

    predictions: UnitPredictions
    cross_validate: Callable[[Sequence[Bag]], UnitPredictions]  # out-of-fold predictions, using only the given bags


@dataclass(eq=False)
class VectorSystemTrainer:
    spec: VectorSystemSpec
    training: TrainingSet
    read_input: Callable[[str, bool], InputVectors]  # (input name, whether to read a vector for each window)
    gates: Mapping[str, GateSystem] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Caches that consecutive candidates share. A gate's two experts need two entries in `_data_cache`.
        self._get_input = lru_cache(maxsize=1)(self.read_input)
        self._data_cache: dict[tuple, tuple[TrainingVectors, np.ndarray]] = {}
        self._parts_cache: tuple[tuple, dict[str, list[Unit]]] = (), {}
        self._get_soft_gate = lru_cache(maxsize=2)(self._fit_soft_gate)

    def run_grid_search(
        self, held_out: Sequence[Unit], progress: Callable[[list], Iterable] = iter
    ) -> TrainedSystem | None:
        """Return the best candidate, refitted, or None if too few units have vectors. `progress` wraps the fits."""
        candidates, training = self.spec.candidates, self.training
        arrays = self._get_input(candidates[0].input, candidates[0].use.windows).arrays.values()
        if len({candidate.input for candidate in candidates}) == 1 and all(np.isnan(array).all() for array in arrays):
            candidates = candidates[:1]  # every value is missing, so all candidates are equivalent
        predictions: list[UnitPredictions] = [{} for _ in candidates]
        splits = [(bags, list_units(training.add_augmentations(validation))) for bags, validation in training.splits]
        for (train_bags, validation_units), index in progress(list(product(splits, range(len(candidates))))):
            predictions[index] |= self.predict(self.fit(candidates[index], train_bags), validation_units)
        if not any(predictions):
            return None
        search = select_candidate(training, self.spec, predictions)
        if (system := self.fit(candidates[search.best_index], training.bags)) is None:
            return None
        in_sample = self.predict(system, list_units(training.bags))
        return TrainedSystem(system, predictions[search.best_index] | self.predict(system, held_out), search, in_sample)

    def cross_validate(self, candidate: VectorCandidate, bags: Sequence[Bag]) -> UnitPredictions:
        """Return the out-of-fold predictions of `candidate`, using only `bags`, in new speaker-disjoint folds."""
        groups = [bag.group for bag in bags]
        fold_count = min(GATE_FOLD_COUNT, len(set(groups)))
        fold_indices = assign_folds(groups, [self.training.labels[bag.key] for bag in bags], fold_count, seed=0)
        folds = [[bags[row] for row in np.flatnonzero(fold_indices == index).tolist()] for index in range(fold_count)]
        predictions: UnitPredictions = {}
        for train_bags, validation_bags in make_fold_splits(folds):
            predictions |= self.predict(self.fit(candidate, train_bags), list_units(validation_bags))
        return predictions

    def fit(self, candidate: VectorCandidate, bags: Sequence[Bag]) -> VectorSystem | None:
        if not (units_by_part := self._group_units_by_part(candidate, bags)):
            return None
        predictors = {part: self._fit_part(candidate, units) for part, units in sorted(units_by_part.items())}
        use, gate = candidate.use, None
        if use.gate:
            gate = self._get_soft_gate(use.gate, tuple(bags)) if use.gate_mode == "soft" else Gate(use.gate, None)
        return VectorSystem(candidate.input, self.spec.predicts, self.spec.parts, use.windows, predictors, gate)

    def predict(self, system: VectorSystem | None, units: Sequence[Unit]) -> UnitPredictions:
        upstream = {name: gate.predictions for name, gate in self.gates.items()}
        return system.predict(units, self._get_input(system.input, system.windows).arrays, upstream) if system else {}

    def describe_reductions(self, trained: TrainedSystem) -> list[str]:
        """Return a message for each option that had to be reduced to fit `trained` to the data."""
        assert isinstance(trained.system, VectorSystem)
        pca = self.spec.candidates[trained.search_result.best_index].learner.pca
        limit = min(len(expert.projection.scale) for group in trained.system.predictors.values() for expert in group)
        return [f"pca was reduced from {pca} to {limit}, the maximum for the training data."] if limit < pca else []

    def _group_units_by_part(self, candidate: VectorCandidate, bags: Sequence[Bag]) -> dict[str, list[Unit]]:
        use, units_by_part = candidate.use, defaultdict(list)
        key = bags, candidate.input, use.windows, use.per_part
        if key != self._parts_cache[0]:
            inputs = self._get_input(candidate.input, use.windows).arrays
            for unit in filter_units(list_units(bags), inputs, self.spec.parts):
                units_by_part[unit.part if use.per_part else ALL_PARTS].append(unit)
            self._parts_cache = key, units_by_part
        return self._parts_cache[1]

    def _fit_soft_gate(self, name: str, bags: tuple[Bag, ...]) -> Gate:
        """Calibrate the gate `name`, since SVM margins are not probabilities. Using only `bags` prevents leakage."""
        presence = gather_bags(self.training, bags, {name: self.gates[name].cross_validate(bags)}, "presence")
        return Gate(name, stack_classes(presence.outputs[name][None], presence.targets, presence.sample_weight))

    def _fit_part(self, candidate: VectorCandidate, units: Sequence[Unit]) -> list[Predictor]:
        """Fit one predictor or, with a gate, the (absent, present) experts. An expert with no units uses all."""
        if not candidate.use.gate:
            return [self._fit_predictor(candidate, units, candidate.learner.pca)]
        presence, experts = self.training.encode_targets(units, "presence"), []
        for label in (0, 1):
            expert_units = [units[row] for row in np.flatnonzero(presence == label).tolist()] or units
            pca = min(candidate.learner.pca, max(1, len(expert_units) // UNITS_PER_EXPERT_DIMENSION))
            experts.append(self._fit_predictor(candidate, expert_units, pca))
        return experts

    def _fit_predictor(self, candidate: VectorCandidate, units: Sequence[Unit], pca: int) -> Predictor:
        learner, rating = replace(candidate.learner, pca=pca), self.training.rating
        vectors, targets = self._get_training_data(candidate, units)
        scale, use = rating.scale if self.spec.predicts == "score" else None, candidate.use
        row_counts, relevance = np.bincount(vectors.get_speakers()), None
        fractions = np.full(len(row_counts), use.within_speakers)
        if use.relevance and np.ptp(targets):
            blocks = self._get_input(candidate.input, use.windows).blocks
            relevance = fit_relevance(vectors, blocks, learner.projection_options, targets, scale is not None)
            vectors = dataclasses.replace(vectors, feature_weights=np.sqrt(relevance.weight_variances))
            fractions = np.maximum(fractions, relevance.compute_centring_fractions(row_counts))
        if scale and fractions.any():
            vectors = SpeakerCentredVectors(vectors, fractions)
            targets = vectors.subtract_speaker_means(targets[:, None])[:, 0]
        if relevance and isinstance(learner, Ridge):
            learner = relevance.configure_ridge(learner, vectors, is_centred=scale is not None)
        if scale is None:
            return fit_classifier(learner, vectors, targets, rating.count_classes(self.spec.predicts))
        return fit_regressor(learner, vectors, targets, (scale.low, scale.high))

    def _get_training_data(
        self, candidate: VectorCandidate, units: Sequence[Unit]
    ) -> tuple[TrainingVectors, np.ndarray]:
        """Return the vectors and targets of `units`. Windows inherit their unit's target."""
        use, unit_keys = candidate.use, [unit.key for unit in units]
        if (key := (candidate.input, use.windows, use.layers, *unit_keys)) not in self._data_cache:
            self._data_cache = dict(list(self._data_cache.items())[-1:] if use.gate else [])
            inputs, blocks = self._get_input(candidate.input, use.windows)
            matrix, row_counts = training_vectors.stack_vectors(inputs, unit_keys, use.windows)
            feature_weights = training_vectors.compute_feature_weights(blocks, use.layers) if blocks else None
            speakers = np.unique_inverse([self.training.unit_groups[key] for key in unit_keys]).inverse_indices
            vectors = TrainingVectors(matrix, feature_weights, speakers=np.repeat(speakers, row_counts))
            if pairs := self.training.get_augmentation_pairs(units, inputs):
                original_keys, augmented_keys = zip(*pairs, strict=True)
                vectors.augmentation_pairs = LazyMatrix(inputs, original_keys), LazyMatrix(inputs, augmented_keys)
            targets = np.repeat(self.training.encode_targets(units, self.spec.predicts), row_counts)
            self._data_cache[key] = vectors, targets
        return self._data_cache[key]


def train_pooled_system(
    spec: PooledSystemSpec, training: TrainingSet, read_input: Callable[[str], SystemInputs], held_out: Sequence[Unit]
) -> TrainedSystem:
    """Select a candidate; pooling has no parameters to fit. `read_input` must return out-of-fold network outputs."""
    systems = [PooledSystem(point.input, spec.predicts, spec.parts, point.pooling) for point in spec.candidates]
    units = [*list_units(training.bags), *held_out]
    predictions = [system.predict(units, read_input(system.input), {}) for system in systems]
    search = select_candidate(training, spec, predictions)
    return TrainedSystem(systems[search.best_index], predictions[search.best_index], search, {})
