"""Model selection: scoring candidates by their out-of-fold predictions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from voxmood.data.bags import Bag, average_parts
from voxmood.data.labels import OutputType
from voxmood.errors import UserError
from voxmood.numerics import compute_balanced_weights
from voxmood.training.specs import SystemSpec
from voxmood.training.training_set import TrainingSet, UnitPredictions


@dataclass(frozen=True)
class BagPredictions:
    """Several systems' outputs for the same labelled bags."""

    bags: list[Bag]
    outputs: dict[str, np.ndarray]  # each system's (bags, outputs)
    targets: np.ndarray

    @property
    def sample_weight(self) -> np.ndarray:
        """Each bag's contribution to the effective sample size, since one speaker's recordings are correlated.

        For scores, a speaker's weights sum to 1. For classes, n bags of one speaker and class sum to sqrt(n): if every
        speaker has every class, a sum of 1 over-regularises the stack, which then under-weights its best system.
        """
        is_score = self.targets.dtype.kind == "f"
        clusters = [(bag.group, is_score or label) for bag, label in zip(self.bags, self.targets, strict=True)]
        counts = Counter(clusters)
        return np.array([counts[cluster] for cluster in clusters]) ** (-1.0 if is_score else -0.5)


def gather_bags(
    training: TrainingSet, bags: Sequence[Bag], systems: Mapping[str, UnitPredictions], predicts: OutputType
) -> BagPredictions:
    """Collect the outputs for those `bags` that all `systems` predict, and whose class occurs in `training`."""
    targets = training.encode_targets(bags, predicts)
    bag_outputs = {name: [average_parts(bag, outputs) for bag in bags] for name, outputs in systems.items()}
    has_output = [np.array([row is not None for row in rows], bool) for rows in bag_outputs.values()]
    if not (indices := np.flatnonzero(np.all(has_output, axis=0) & ((predicts == "score") | (targets >= 0))).tolist()):
        names = ", ".join(systems)
        raise UserError(f"{names} predicted no validation recording. The experiment's `failed` files give the causes.")
    outputs = {name: np.array([rows[index] for index in indices]) for name, rows in bag_outputs.items()}
    return BagPredictions([bags[index] for index in indices], outputs, targets[indices])


@dataclass(frozen=True)
class CandidateScore:
    description: str
    metric: str
    value: float  # on the validation bags
    loss: float  # lower is better, for every metric


@dataclass(frozen=True)
class SearchResult:
    candidate_scores: list[CandidateScore]  # empty if there was only one candidate

    @property
    def best_index(self) -> int:
        """The index of the lowest loss. Among losses that tie to 7 decimals, the first is used."""
        losses = [score.loss for score in self.candidate_scores]
        return int(np.argmin(np.round(losses, 7))) if losses else 0


def score_candidate(
    training: TrainingSet, description: str, predictions: UnitPredictions, predicts: OutputType, scored_as: OutputType
) -> CandidateScore:
    """Score `predictions` of type `predicts` on the validation bags: by RMSE if `scored_as` is "score", else by UAR."""
    validation = gather_bags(training, training.validation_bags, {description: predictions}, scored_as)
    outputs, targets = validation.outputs[description], validation.targets
    if scored_as == "score":
        rmse = float(np.sqrt(np.mean(np.square(training.rating.to_scores(outputs, predicts) - targets))))
        return CandidateScore(description, "rmse", rmse, rmse)
    sample_weight = compute_balanced_weights(targets)
    uar = 100 * float(np.average(outputs.argmax(axis=1) == targets, weights=sample_weight))
    # UARs often tie in small sets, so the mean probability of the true class breaks ties.
    confidence = float(np.average(outputs[np.arange(len(outputs)), targets], weights=sample_weight))
    return CandidateScore(description, "uar", uar, -uar - 1e-3 * confidence)


def select_candidate(training: TrainingSet, spec: SystemSpec, predictions: Sequence[UnitPredictions]) -> SearchResult:
    """Score each candidate of `spec` by its entry in `predictions`. With a single entry, nothing is scored."""
    descriptions, predicts = [candidate.description for candidate in spec.candidates], spec.predicts
    pairs = zip(descriptions, predictions, strict=True) if len(predictions) > 1 else ()
    return SearchResult([score_candidate(training, name, outputs, predicts, predicts) for name, outputs in pairs])
