"""Fusions of systems, including `final`, which is selected, weighted and calibrated on the validation bags."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from voxmood.data.bags import Bag, get_original_key
from voxmood.data.labels import OutputType, Rating
from voxmood.numerics import compute_group_means
from voxmood.training.degradation import average_interval_scales
from voxmood.training.selection import BagPredictions, SearchResult, gather_bags, score_candidate
from voxmood.training.specs import COVARIATES, FINAL, FinalSpec
from voxmood.training.stacking import Stack, compute_conformal_margin, stack_classes, stack_scores
from voxmood.training.systems import UpstreamPredictions
from voxmood.training.training_set import TrainingSet, UnitPredictions, assign_folds

COVERAGE = 0.9  # of a score's prediction interval
MIN_RELATIVE_WEIGHT = 0.01  # a member below this fraction of the largest weight is dropped, so scoring skips it
MARGIN_FOLD_COUNT = 10
AUGMENTED_FRACTION = 0.05  # of a bag's weight. More would trade accuracy on clean audio for little robustness


@dataclass(frozen=True)
class Fusion:
    """A weighted mean of systems or, with `stack`, their calibrated combination."""

    predicts: OutputType
    members: dict[str, OutputType]
    weights: tuple[float, ...] = ()
    stack: Stack | None = None
    margin: float | None = None  # the half-width of a score's interval; that of `final` is `Model.margin`

    @property
    def dependencies(self) -> Iterable[str]:
        return self.members

    @property
    def is_constant(self) -> bool:
        return self.predicts == "score" and self.stack is not None and self.stack.is_uninformative

    def convert_outputs(self, outputs: Mapping[str, np.ndarray], rating: Rating) -> np.ndarray:
        """Convert each member's (rows, outputs) array to the output type `predicts`, as (members, rows, outputs)."""
        converted = [rating.convert_outputs(outputs[name], kind, self.predicts) for name, kind in self.members.items()]
        return np.stack(converted)

    def predict(self, upstream: UpstreamPredictions, rating: Rating) -> UnitPredictions:
        """Predict the units that all members predict: a mean over fewer members would be an untested system."""
        if not (keys := sorted(set.intersection(*(set(upstream[name]) for name in self.members)))):
            return {}
        outputs = {name: np.array([upstream[name][key] for key in keys]) for name in self.members}
        inputs = self.convert_outputs(outputs, rating)
        rows = self.stack.predict(inputs) if self.stack else np.tensordot(self.weights, inputs, 1)
        return dict(zip(keys, rows, strict=True))


def fit_final(
    spec: FinalSpec, training: TrainingSet, predictions: UpstreamPredictions, predicts: Mapping[str, OutputType]
) -> tuple[Fusion, SearchResult]:
    """Stack the members of `spec`, or with the rule `best_of` calibrate the best one. `predicts` is keyed by system."""
    rating, members, search = training.rating, list(spec.members), SearchResult([])
    if spec.rule == "best_of" and len(members) > 1:
        scores = [score_candidate(training, m, predictions[m], predicts[m], rating.predicts) for m in members]
        search = SearchResult(scores)
        members = [members[search.best_index]]
    data = _gather_stacking_data(training, {name: predicts[name] for name in members}, predictions)
    fit_stack = stack_scores if rating.predicts == "score" else stack_classes
    weights = fit_stack(data.inputs, data.targets, data.sample_weight).weights
    # If all weights are 0, keep the first member, so that scoring still rejects audio with no speech.
    mask = weights >= MIN_RELATIVE_WEIGHT * weights.max() if weights.any() else np.arange(len(members)) == 0
    selected = {name: predicts[name] for name, is_selected in zip(members, mask, strict=True) if is_selected}
    stack = fit_stack(data.inputs[mask], data.targets, data.sample_weight)
    return Fusion(rating.predicts, selected, stack=stack), search


def fit_with_covariates(training: TrainingSet, predictions: UpstreamPredictions) -> Fusion:
    """Stack `final` and the covariates. Both are always included, to measure what one adds to the other."""
    predicts = training.rating.predicts
    members = dict.fromkeys((FINAL, COVARIATES), predicts)
    data = _gather_stacking_data(training, members, predictions)
    if predicts == "class":
        return Fusion(predicts, members, stack=stack_classes(data.inputs, data.targets, data.sample_weight))
    stack = stack_scores(data.inputs, data.targets, data.sample_weight)
    return Fusion(predicts, members, stack=stack, margin=compute_margin(members, training, predictions, {}))


def compute_margin(
    members: Mapping[str, OutputType],
    training: TrainingSet,
    predictions: UpstreamPredictions,
    interval_scales: UnitPredictions,
) -> float:
    """Return a clean recording's interval half-width, from speakers held out from both the systems and the stack."""
    originals, bags, inputs, targets, sample_weight = _gather_stacking_data(training, members, predictions)
    groups = [bag.group for bag in bags]
    fold_count = min(MARGIN_FOLD_COUNT, len(set(groups)))
    fold_indices, errors = assign_folds(groups, targets.tolist(), fold_count, 0), np.empty(len(groups))
    for fold_index in range(fold_count):
        is_test = fold_indices == fold_index
        is_train = ~is_test if fold_count > 1 else is_test
        stack = stack_scores(inputs[:, is_train], targets[is_train], sample_weight[is_train])
        errors[is_test] = training.rating.to_scores(stack.predict(inputs[:, is_test]), "score") - targets[is_test]
    scales = [average_interval_scales(bag, interval_scales) for bag in originals.bags]
    return compute_conformal_margin(errors[: len(scales)] / scales, originals.sample_weight, COVERAGE)


class _StackingData(NamedTuple):
    originals: BagPredictions
    bags: list[Bag]  # the validation bags, then their augmentations; only those that all members predict
    inputs: np.ndarray  # (members, bags, outputs)
    targets: np.ndarray
    sample_weight: np.ndarray


def _estimate_icc(values: np.ndarray, groups: np.ndarray) -> float:
    """Return the fraction of the variance of `values` that lies between `groups`; 1 if it cannot be estimated."""
    within_count = len(values) - len(set(groups))
    if not (within_count and np.ptp(values)):
        return 1.0
    within_variance = np.square(values - compute_group_means(values, groups)[groups]).sum() / within_count
    return max(0.0, 1 - float(within_variance / values.var(ddof=1)))


def _gather_stacking_data(
    training: TrainingSet, members: Mapping[str, OutputType], upstream: UpstreamPredictions
) -> _StackingData:
    """Give some of each bag's weight to its augmentations, so that a member that fails on them is down-weighted."""
    rating, predictions = training.rating, {name: upstream[name] for name in members}
    originals = gather_bags(training, training.validation_bags, predictions, rating.predicts)
    combined = gather_bags(training, training.add_augmentations(originals.bags), predictions, rating.predicts)
    sample_weight = originals.sample_weight
    if rating.predicts == "score":
        # A speaker's n bags count as n / (1 + (n - 1) ICC), which exceeds 1 if the rating varies within speakers.
        scores = Fusion("score", dict(members)).convert_outputs(originals.outputs, rating)[:, :, 0].mean(axis=0)
        groups = np.unique_inverse([bag.group for bag in originals.bags]).inverse_indices
        icc = max(_estimate_icc(values, groups) for values in (originals.targets, originals.targets - scores))
        sample_weight = 1 / (1 + (1 / sample_weight - 1) * icc)
    bag_weights = dict(zip([bag.key for bag in originals.bags], sample_weight, strict=True))
    source_keys = [get_original_key(bag.key) for bag in combined.bags[len(bag_weights) :]]
    counts = Counter(source_keys)
    weights = [weight * (1 - AUGMENTED_FRACTION * (key in counts)) for key, weight in bag_weights.items()]
    weights += [bag_weights[key] * AUGMENTED_FRACTION / counts[key] for key in source_keys]
    inputs = Fusion(rating.predicts, dict(members)).convert_outputs(combined.outputs, rating)
    return _StackingData(originals, combined.bags, inputs, combined.targets, np.array(weights))
