"""One fit's labelled bags, and their division into stratified, speaker-disjoint folds."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from voxmood.data.bags import Bag, Unit, copy_bag, get_original_key, make_copy_key
from voxmood.data.columns import Label
from voxmood.data.labels import OutputType, Rating

UnitPredictions = dict[str, np.ndarray]  # a system's output by unit key; out of fold for a training unit


@dataclass(frozen=True)
class TrainingSet:
    rating: Rating
    bags: Sequence[Bag]
    folds: Sequence[Sequence[Bag]]  # `bags` in speaker-disjoint inner folds
    labels: Mapping[str, Label]  # by unit key; a bag's key is that of its first unit
    dev: Sequence[Bag] = ()  # if not empty, the validation set that replaces the inner folds
    augmentation_count: int = 0  # the maximum number of augmentations of each training bag
    augmented_keys: Container[str] | None = None  # the bags that have augmentations; None means all

    @property
    def validation_bags(self) -> Sequence[Bag]:
        """The bags whose predictions are used for model selection and calibration."""
        return self.dev or self.bags

    @property
    def splits(self) -> list[tuple[Sequence[Bag], Sequence[Bag]]]:
        """The (training bags, validation bags) pairs. Each validation bag occurs in exactly one."""
        return [(self.bags, self.dev)] if self.dev else make_fold_splits(self.folds)

    def encode_targets(self, items: Iterable[Bag | Unit], predicts: OutputType) -> np.ndarray:
        return self.rating.encode_labels([self.labels[get_original_key(item.key)] for item in items], predicts)

    def add_augmentations(self, bags: Sequence[Bag]) -> list[Bag]:
        """Return `bags`, then all their possible augmentations. One that has no vectors gets no prediction."""
        originals = self._filter_augmented(bags)
        return [*bags, *(copy_bag(bag, index + 1) for index in range(self.augmentation_count) for bag in originals)]

    def get_augmentation_pairs(self, units: Iterable[Unit], available: Container[str]) -> list[tuple[str, str]]:
        """Return the (original key, augmentation key) pairs of `units` whose keys are both in `available`."""
        pairs = [(unit.key, key) for unit in units for key in self._augmentation_keys.get(unit.key, ())]
        return [(original, key) for original, key in pairs if original in available and key in available]

    @cached_property
    def unit_groups(self) -> dict[str, str]:
        """The speaker group of each training unit, by its key."""
        return {unit.key: bag.group for bag in self.bags for unit in bag.units}

    @cached_property
    def _augmentation_keys(self) -> dict[str, list[str]]:
        keys = [unit.key for unit in list_units(self._filter_augmented(self.bags))]
        return {key: [make_copy_key(key, index + 1) for index in range(self.augmentation_count)] for key in keys}

    def _filter_augmented(self, bags: Sequence[Bag]) -> list[Bag]:
        return [bag for bag in bags if self.augmented_keys is None or bag.key in self.augmented_keys]


def list_units(bags: Iterable[Bag]) -> list[Unit]:
    return [unit for bag in bags for unit in bag.units]


def make_fold_splits(folds: Sequence[Sequence[Bag]]) -> list[tuple[Sequence[Bag], Sequence[Bag]]]:
    """Return, for each of `folds`, the pair (bags of all other folds, bags of that fold)."""
    return [([bag for other in folds if other is not fold for bag in other], fold) for fold in folds]


def assign_folds(groups: Sequence[str], labels: Sequence[Label], fold_count: int, seed: int) -> np.ndarray:
    """Return each bag's 0-based fold index. No fold is empty if there are at least `fold_count` groups.

    Sort `groups` by class or mean score, then assign each run of `fold_count` groups to distinct folds.
    scikit-learn is not used because its import delays planning, and `StratifiedGroupKFold` does not support scores.
    """
    rng, values = np.random.default_rng(seed), np.array(labels)
    names, group_indices = np.unique(groups, return_inverse=True)
    tie_breakers = rng.random(len(names))
    if values.dtype.kind == "U":
        counts = np.zeros((len(names), len(np.unique(values))))
        np.add.at(counts, (group_indices, np.unique(values, return_inverse=True)[1]), 1)
        # A group with several classes is stratified by the class of which it holds the largest fraction.
        strata = (counts / counts.sum(axis=0)).argmax(axis=1).astype(float)
        sorted_folds = np.arange(len(names)) % fold_count
    else:
        strata = np.bincount(group_indices, values) / np.bincount(group_indices)
        sorted_folds = np.concatenate([rng.permutation(fold_count) for _ in range(0, len(names), fold_count)])
    group_folds = np.empty(len(names), int)
    group_folds[np.lexsort((tie_breakers, strata))] = sorted_folds[: len(names)]
    return group_folds[group_indices]
