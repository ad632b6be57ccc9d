"""The build targets of one fit, and what stages 9 and 10 derive from several of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from voxmood.analysis.diarization.diarizer import Conversation
from voxmood.audio.quality import AudioQuality
from voxmood.clinical.screening import ScreeningRule, fit_screening
from voxmood.data.bags import Unit
from voxmood.data.labels import OutputType
from voxmood.experiment.experiment import FitData
from voxmood.formats.kaldi.tables import read_table
from voxmood.jobs.targets import BuildTarget
from voxmood.model import flags, schema
from voxmood.model.flags import Conditions, TrainingAudio
from voxmood.model.schema import Model
from voxmood.model.scorer import Scorer
from voxmood.stages.analysis_targets import NodeTarget
from voxmood.stages.extract_ivectors import IvectorsTarget
from voxmood.stages.feature_store import FeatureStore
from voxmood.stages.fuse import FusionResult, FusionTarget
from voxmood.stages.make_vectors import VectorsTarget
from voxmood.stages.systems import (
    SystemTarget,
)
from voxmood.stages.train_ivector_extractor import LOG_LIKELIHOOD
from voxmood.stages.train_nnets import NetworkTarget
from voxmood.training.specs import FINAL
from voxmood.training.training_set import UnitPredictions, list_units
from voxmood.vectors.vector import expand_parts


@dataclass(eq=False)
class FitTargets:
    """The targets of one fit, by their names in the configuration."""

    data: FitData
    features: Mapping[str, BuildTarget]
    turns: NodeTarget[Conversation] | None
    ivectors: Mapping[str, IvectorsTarget]
    vectors: Mapping[str, VectorsTarget]
    networks: Mapping[str, list[NetworkTarget]]
    systems: Mapping[str, SystemTarget]
    fusion: FusionTarget

    @cached_property
    def store(self) -> FeatureStore | None:
        """The first front end's features; None for a study with no audio."""
        return next((FeatureStore(features.directory) for features in self.features.values()), None)

    @property
    def quality(self) -> dict[str, AudioQuality]:
        return self.store.quality if self.store else {}

    @cached_property
    def conversations(self) -> dict[str, Conversation]:
        """The conversations of the usable rows that have turns."""
        conversations = self.turns.load_summaries()[0] if self.turns else {}
        return {key: row for key, row in conversations.items() if row.turns and self.store and key in self.store.feats}

    @cached_property
    def flag_inputs(self) -> tuple[str | None, str | None]:
        """The front end and the extractor from which scoring with `final` derives its flags."""
        config = self.data.experiment.config
        systems = {name: target.load_result().system for name, target in self.fusion.systems.items()}
        scored = schema.list_scored_members({**systems, **self.fusion.load_result().fusions}, FINAL)
        inputs = [systems[name].input for name in scored if name in systems]
        specs: dict[str, Any] = {**config.extractors, **config.networks, **config.vectors}
        front_ends = {name: specs[name].front_end for name in inputs + expand_parts(config.vectors, inputs)}
        all_inputs = [system.input for system in systems.values()]
        ubms = {name: specs[name].front_end for name in all_inputs if name in config.extractors}
        return flags.select_flag_inputs(config.front_ends, front_ends, ubms)

    @cached_property
    def _qualities(self) -> dict[str, dict[str, AudioQuality]]:
        """By front end, then by row key. A front end's sample rate and silence removal change what it measures."""
        return {name: FeatureStore(features.directory).quality for name, features in self.features.items()}

    def _get_conditions(self, front_end: str, units: Sequence[Unit]) -> dict[str, Conditions]:
        quality = self._qualities[front_end]
        by_unit = {unit.key: [quality[key] for key in unit.utterances if key in quality] for unit in units}
        return {key: Conditions.from_qualities(qualities) for key, qualities in by_unit.items() if qualities}

    def describe_audio(self) -> dict[str, TrainingAudio]:
        conditions = {name: list(self._get_conditions(name, self.data.train).values()) for name in self.features}
        return {name: flags.describe_training_audio(units) for name, units in conditions.items() if units}

    def fit_screening_rule(self, predictions: UnitPredictions, predicts: OutputType) -> ScreeningRule | None:
        condition, training = self.data.experiment.condition, self.data.training
        # A network without inner folds has no validation predictions.
        has_predictions = any(unit.key in predictions for unit in list_units(training.validation_bags))
        if condition is None or predicts == "presence" or not has_predictions:
            return None
        return fit_screening(condition, training, predictions, predicts)

    def create_scorer(self, model: Model) -> Scorer:
        """Return a scorer with the configuration's vectors, since those of `model` hold no local paths."""
        config, device = self.data.experiment.config, self.data.experiment.settings.device
        vectors = {name: replace(stored, vector=config.vectors[name]) for name, stored in model.vectors.items()}
        return Scorer(replace(model, vectors=vectors), device=device)

    def read_log_likelihoods(self, name: str) -> tuple[dict[str, float], tuple[float, float]]:
        """Return each unit's log-likelihood under the UBM of the extractor `name`, and the training set's range."""
        table = read_table(self.ivectors[name].statistics.directory / LOG_LIKELIHOOD)
        log_likelihoods = {key: float(value) for key, value in table.items()}
        training_values = [log_likelihoods[unit.key] for unit in self.data.train if unit.key in log_likelihoods]
        return log_likelihoods, flags.compute_log_likelihood_range(training_values)

    def compute_held_out_flags(self, fused: FusionResult) -> dict[str, list[str]]:
        """Return, by unit key, the flags that scoring with this fit's model would raise on each held-out unit."""
        (front_end, ubm), scales = self.flag_inputs, fused.interval_scales.to_dict()
        training, quality = self.describe_audio().get(front_end or ""), self._qualities.get(front_end or "", {})
        conditions = self._get_conditions(front_end, self.data.held_out) if front_end else {}
        log_likelihoods, (low, high) = self.read_log_likelihoods(ubm) if ubm else ({}, (0, 0))
        conversations = self.turns.load_summaries()[0] if self.turns else {}
        return {
            unit.key: flags.compute_flags(
                conditions.get(unit.key),
                training,
                unit.key in log_likelihoods and not low <= log_likelihoods[unit.key] <= high,
                float(scales[unit.key][0]) if unit.key in scales else None,
                [conversations[key] for key in unit.utterances if key in quality],
            )
            for unit in self.data.held_out
        }
