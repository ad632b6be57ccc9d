"""Plan the fits: one for a fixed split, or one per fold and a last one on all labelled data for cross-validation."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from voxmood.data.columns import Label
from voxmood.errors import UserError
from voxmood.training.training_set import assign_folds

MAIN_FIT = "main"  # the fit that becomes the model
DEFAULT_FOLDS, MAX_FOLDS = 5, 200
MIN_SPEAKERS = 4
BACKGROUND_SUFFIX = "!"  # ends the keys of the background corpus, and occurs in no other key

type _Keys = Sequence[str]  # of bags


def is_background(key: str) -> bool:
    return key.endswith(BACKGROUND_SUFFIX)


@dataclass(frozen=True)
class Fit:
    """One training set and its held-out sets, as bag keys."""

    name: str
    train: tuple[str, ...]
    held_out: dict[str, tuple[str, ...]]  # by set: dev, test, cv, unlabelled
    inner: tuple[tuple[str, ...], ...]  # `train` in speaker-disjoint folds
    background: tuple[str, ...]  # unlabelled; added to `train` for the UBM and T
    chooses_on_dev: bool


@dataclass(frozen=True)
class FitPlanner:
    groups: Mapping[str, str]  # by bag key, for every bag
    labels: Mapping[str, Label]
    splits: Mapping[str, str]  # train, dev, test or background, for the bags that have one
    inner_folds: int
    seed: int

    @cached_property
    def _labelled(self) -> list[str]:
        return [key for key in self.groups if key in self.labels]

    def plan_fits(self, fold_count: int | None, given_folds: Mapping[str, str], choose_on_dev: bool) -> list[Fit]:
        """Use the fixed split if it has held-out labels, unless `fold_count` or `given_folds` (by bag key) is set."""
        sets = self._group_by_split()
        train = sets.pop("train", [])
        labelled_sets = {name for name, keys in sets.items() if any(key in self.labels for key in keys)}
        if fold_count is None and not given_folds and labelled_sets:
            return [self._make_fit(MAIN_FIT, train, sets, choose_on_dev and "dev" in labelled_sets)]

        speaker_count = self._count_speakers(self._labelled)
        if fold_count and fold_count > speaker_count:
            remedy = f"Set it to {speaker_count} or less"
            raise UserError(f"--folds is {fold_count}, but {speaker_count} speakers have labels. {remedy}.")
        if given_folds and fold_count is None:
            folds = self._group_by_fold(given_folds)
        else:
            folds = self._make_folds(self._labelled, fold_count or min(DEFAULT_FOLDS, speaker_count))
        return self._make_cv_fits([(sorted(set(self._labelled) - set(fold)), fold) for fold in folds])

    def copy_folds(self, fits: Sequence[Fit]) -> dict[str, str]:
        """Return each labelled bag's fold in another experiment's `fits`. Assign the other speakers round-robin."""
        folds = {self.groups[key]: fit.name for fit in fits for key in fit.held_out.get("cv", ()) if key in self.groups}
        for index, group in enumerate(sorted(self._get_groups(self.labels) - folds.keys())):
            folds[group] = fits[index % (len(fits) - 1)].name
        return {key: folds[self.groups[key]] for key in self.labels}

    def plan_hold_out(self, column: str, values: Mapping[str, str]) -> list[Fit]:
        """Plan a fit for each value of `column`, trained on no speaker with that value. `values` is by bag key."""
        names = sorted({values[key] for key in self._labelled})
        if not 2 <= len(names) <= MAX_FOLDS:
            raise UserError(f"--hold-out: {column} has {len(names)} values, not 2 to {MAX_FOLDS}. Check the column.")
        splits = []
        for name in names:
            fold = [key for key in self._labelled if values[key] == name]
            held_out_groups = self._get_groups(fold)
            train = [key for key in self._labelled if self.groups[key] not in held_out_groups]
            if len(self._get_groups(train)) < MIN_SPEAKERS:
                cause = f"without the speakers of {column} '{name}', fewer than {MIN_SPEAKERS} are left to train on"
                raise UserError(f"--hold-out: {cause}. Add speakers elsewhere, or use --folds.")
            splits.append((train, fold))
        return self._make_cv_fits(splits)

    def _make_cv_fits(self, splits: Sequence[tuple[_Keys, _Keys]]) -> list[Fit]:
        """Return a fit for each (train, held-out) pair of `splits`, then the main fit on every labelled bag."""
        fits = [self._make_fit(f"fold{number}", train, {"cv": fold}) for number, (train, fold) in enumerate(splits, 1)]
        sets = self._group_by_split()
        unlabelled = {name: [key for key in keys if key not in self.labels] for name, keys in sets.items()}
        return [*fits, self._make_fit(MAIN_FIT, self._labelled, unlabelled)]

    def _group_by_split(self) -> dict[str, list[str]]:
        """Return the bag keys of train, dev, test and unlabelled. Background bags are omitted."""
        sets = defaultdict(list)
        for key in self.groups:
            if (split := self.splits.get(key, "train")) != "background":
                sets["unlabelled" if split == "train" and key not in self.labels else split].append(key)
        return sets

    def _get_groups(self, keys: Iterable[str]) -> set[str]:
        return {self.groups[key] for key in keys}

    def _count_speakers(self, keys: _Keys) -> int:
        if (count := len(self._get_groups(keys))) < MIN_SPEAKERS:
            raise UserError(
                f"a training set has labelled recordings of {count} speakers, and needs {MIN_SPEAKERS}: model "
                "selection uses held-out speakers. Add speakers, or check the speaker, split and label columns."
            )
        return count

    def _make_folds(self, keys: _Keys, count: int) -> list[tuple[str, ...]]:
        folds = assign_folds([self.groups[key] for key in keys], [self.labels[key] for key in keys], count, self.seed)
        return [tuple(key for key, fold in zip(keys, folds, strict=True) if fold == index) for index in range(count)]

    def _group_by_fold(self, given_folds: Mapping[str, str]) -> list[tuple[str, ...]]:
        folds, fold_by_group = defaultdict(list), dict[str, str]()
        for key in self._labelled:
            group, fold = self.groups[key], given_folds.get(key)
            if fold is None or fold_by_group.setdefault(group, fold) != fold:
                cause = f"the fold column must give each speaker one fold, and '{group}' has none or several"
                raise UserError(f"{cause}. Correct the column, or give --folds K to assign folds automatically.")
            folds[fold].append(key)
        return [tuple(folds[name]) for name in sorted(folds, key=lambda name: (len(name), name))]

    def _make_fit(self, name: str, train: _Keys, held_out: Mapping[str, _Keys], choose_on_dev: bool = False) -> Fit:
        inner = self._make_folds(train, min(self.inner_folds, self._count_speakers(train)))
        sets = {set_name: tuple(keys) for set_name, keys in sorted(held_out.items()) if keys}
        held_out_groups = self._get_groups(key for keys in sets.values() for key in keys)
        eligible = [key for key, group in self.groups.items() if group not in held_out_groups]
        background = tuple(key for key in eligible if self.splits.get(key) == "background")
        return Fit(name, tuple(train), sets, tuple(inner), background, choose_on_dev)
