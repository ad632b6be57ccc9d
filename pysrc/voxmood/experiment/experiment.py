"""The experiment that stage 0 writes to experiment.json for the later stages, and the data of each of its fits."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from voxmood.clinical.follow_up import VisitRecord, build_trajectories
from voxmood.data.arms import Arms
from voxmood.data.bags import Bag, Unit
from voxmood.data.columns import Label
from voxmood.data.labels import Condition, Rating, Scale, Task, fit_rating
from voxmood.data.utterances import Utterance
from voxmood.data.visits import Visit
from voxmood.errors import UserError
from voxmood.experiment.config import Config
from voxmood.experiment.fits import Fit
from voxmood.experiment.settings import EXPERIMENT_FILE, Settings
from voxmood.storage.digests import compute_digest, digest_bytes
from voxmood.storage.serialization import join_arrays, rename_keys
from voxmood.training.specs import CHANGE, FINAL
from voxmood.training.training_set import TrainingSet, UnitPredictions, list_units

MAX_AUGMENTED_BAGS = 400  # enough to estimate the directions in which degradation shifts a vector
AUGMENTED_BAGS_PER_DECODE = 4


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    config: Config
    task: Task
    scale: Scale | None  # if `task` is classify, it has already converted the scores to classes
    utterances: dict[str, Utterance]
    bags: dict[str, Bag]
    labels: dict[str, Label]  # by bag key
    fits: tuple[Fit, ...]  # the last one becomes the model
    lists: str = ""  # digest of the ownership record of DATA/all, which identifies the run that wrote its tables
    shared_audio: tuple[tuple[str, str], ...] = ()  # pairs of utterance keys
    condition: Condition | None = None  # the positive condition for screening
    visits: dict[str, Visit] = field(default_factory=dict)  # by bag key
    configuration: dict[str, Any] = field(default_factory=dict)  # the YAML, with what it extends and --set
    shares_extractors: bool = False  # with the experiment of --folds-from
    arms: Arms | None = None  # only stage 10 reads them

    @property
    def directory(self) -> Path:
        return Path(self.settings.exp)

    @property
    def is_synthetic(self) -> bool:
        return self.settings.corpus == "demo"

    @cached_property
    def augmented_bags(self) -> list[str]:
        """The keys of the bags to augment, sampled from the last fit's training bags, which include every fit's.

        Bags are sampled in groups from one recording, to amortise its decoding.
        """
        by_recording: dict[object, list[str]] = defaultdict(list)
        for key in sorted(self.fits[-1].train, key=lambda key: digest_bytes(key.encode())):
            by_recording[self.utterances[key].source].append(key)
        ranks = {key: i // AUGMENTED_BAGS_PER_DECODE for keys in by_recording.values() for i, key in enumerate(keys)}
        return sorted(sorted(ranks, key=ranks.__getitem__)[:MAX_AUGMENTED_BAGS])

    def get_units(self, bags: Iterable[str]) -> list[Unit]:
        return list_units(self.bags[key] for key in bags)


def load_experiment(directory: Path) -> Experiment:
    remedy = f"Run stage 0 first: ./run.sh --exp {directory}, with the corpus's options and without --stage."
    try:
        data = msgspec.json.decode((directory / EXPERIMENT_FILE).read_bytes(), type=dict)
        rename_keys(data, "utterances.*", voice_samples="enrollment_paths")  # as 0.3.0 named it
        experiment = join_arrays(Experiment, data, {})
    except FileNotFoundError:
        raise UserError(f"{directory} holds no experiment. {remedy}") from None
    except msgspec.MsgspecError as error:
        raise UserError(f"{directory / EXPERIMENT_FILE} can't be read ({error}). {remedy}") from None
    if experiment.directory.resolve() != directory.resolve():
        cause = f"{directory} was moved here from {experiment.directory}"
        raise UserError(f"{cause}. Run ./run.sh --exp {directory} first.")
    return experiment


@dataclass(eq=False)
class FitData:
    """The data of one fit. `training` has no held-out labels except dev's, which serve only model selection."""

    experiment: Experiment
    fit: Fit

    @property
    def directory(self) -> Path:
        return self.experiment.directory / "fits" / self.fit.name

    @property
    def extractor_directory(self) -> Path:
        """The directory of the UBMs, extractors and i-vectors, which may be in the experiment of --folds-from."""
        shared_directory = Path(self.experiment.settings.folds_from) / "fits" / self.fit.name
        return shared_directory if self.experiment.shares_extractors else self.directory

    @cached_property
    def train(self) -> list[Unit]:
        return self.experiment.get_units(self.fit.train)

    @cached_property
    def held_out(self) -> list[Unit]:
        return self.experiment.get_units(key for keys in self.fit.held_out.values() for key in keys)

    @cached_property
    def background(self) -> list[Unit]:
        return self.experiment.get_units(self.fit.background)

    @cached_property
    def training(self) -> TrainingSet:
        experiment, bags = self.experiment, self.experiment.bags
        train = [bags[key] for key in self.fit.train]
        dev_keys = self.fit.held_out["dev"] if self.fit.chooses_on_dev else ()
        dev = [bags[key] for key in dev_keys if key in experiment.labels]
        labels = {unit.key: experiment.labels[bag.key] for bag in train + dev for unit in bag.units}
        train_labels = [labels[bag.key] for bag in train]
        cutoff = experiment.condition.cutoff if experiment.condition else None
        rating = fit_rating(experiment.settings.target, experiment.task, train_labels, experiment.scale, cutoff)
        folds = [[bags[key] for key in fold] for fold in self.fit.inner]
        copy_count = experiment.config.general.degraded_copies
        return TrainingSet(rating, train, folds, labels, dev, copy_count, set(experiment.augmented_bags))

    @property
    def rating(self) -> Rating:
        return self.training.rating

    @cached_property
    def stamp_inputs(self) -> dict[str, str]:
        """The digests that the stamp of any target trained on this fit's labels must include."""
        sets = [dataclasses.replace(self.fit, background=()), self.train, self.held_out]
        speakers = [bag.group for bag in [*self.training.bags, *self.training.dev]]
        return {
            "the sets": compute_digest([sets, speakers, self.training.augmentation_count]),
            "the labels": compute_digest([self.training.labels, self.rating]),
        }

    def build_trajectories(
        self, bags: Sequence[Bag], predictions: Mapping[str, UnitPredictions]
    ) -> dict[str, list[VisitRecord]]:
        """Return the trajectory of each speaker of `bags`, from the `final` and `change` systems' `predictions`.

        A speaker's other bags are included without label or prediction, because one may be the first visit.
        """
        experiment, speakers, units = self.experiment, {bag.speaker for bag in bags}, list_units(bags)
        labels = {bag.key: experiment.labels[bag.key] for bag in bags if bag.key in experiment.labels}
        final, change = (
            {unit.key: by_unit[unit.key] for unit in units if unit.key in by_unit}
            for by_unit in (predictions[FINAL], predictions.get(CHANGE, {}))
        )
        speaker_bags = (bag for bag in experiment.bags.values() if bag.speaker in speakers)
        return build_trajectories(speaker_bags, experiment.visits, labels, final, change)
