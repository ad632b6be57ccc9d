"""A trained model, as plain data. It contains no audio or paths, and only the texts that `data.disclosure` allows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from voxmood.analysis.graph import Node, list_dependencies
from voxmood.analysis.options import FrontEndSpec
from voxmood.clinical.follow_up import FollowUpModel
from voxmood.clinical.screening import ScreeningRule
from voxmood.data.labels import OutputType, Rating
from voxmood.data.turns import DiarizationMode
from voxmood.ivector.extractor import Ubm
from voxmood.ivector.total_variability import TotalVariability
from voxmood.learners import AnyLearner
from voxmood.model.flags import TrainingAudio
from voxmood.nnet.trained import TrainedNetwork
from voxmood.options import get_current_version, get_tag
from voxmood.training.degradation import DegradationModel
from voxmood.training.fusion import Fusion
from voxmood.training.rating_recovery import RatingRecovery
from voxmood.training.specs import CHANGE, FINAL
from voxmood.training.systems import System, VectorSystem
from voxmood.vectors.baselines import ColumnCode
from voxmood.vectors.kinds import AnyVector, Columns
from voxmood.vectors.vector import list_nodes


@dataclass(frozen=True)
class StoredUbm:
    """A UBM that collects an extractor's statistics and detects out-of-distribution audio."""

    front_end: str
    ubm: Ubm
    window: float  # seconds
    log_likelihood_range: tuple[float, float]  # per frame


@dataclass(frozen=True)
class StoredNetwork:
    front_end: str
    members: list[TrainedNetwork]


@dataclass(frozen=True)
class StoredVector:
    vector: AnyVector
    size: int


@dataclass(frozen=True)
class Repeatability:
    """The test-retest ("takes") or split-half ("halves") reliability of `final` in the training set."""

    source: Literal["takes", "halves"]
    metrics: dict[str, tuple[float, float | None, float | None, int]]  # by metric: value, low, high and count


@dataclass(frozen=True)
class NamedMeasures:
    vector: AnyVector
    percentiles: np.ndarray  # (3, measures): the 5th, 50th and 95th in the training set, rounded


@dataclass(frozen=True)
class Model:
    """A system's input is a name in `extractors`, `networks` or `vectors`."""

    rating: Rating
    front_ends: dict[str, FrontEndSpec]
    ubms: dict[str, StoredUbm]
    extractors: dict[str, TotalVariability]  # each uses the UBM of the same name
    networks: dict[str, StoredNetwork]
    vectors: dict[str, StoredVector]
    systems: dict[str, System]  # gates come first
    fusions: dict[str, Fusion]  # in dependency order
    margin: float | None  # the half-width of final's 90% interval, at an interval scale of 1
    constant: list[float]  # the training mean, or the class priors: the baseline on a new corpus
    training_audio: dict[str, TrainingAudio]  # by front end
    synthetic: bool
    degradation_model: DegradationModel | None = None  # for a model that was trained with augmented copies
    finds_patient: bool = False  # whether training kept only the patient where it found two voices
    screening: dict[str, ScreeningRule] = field(default_factory=dict)  # by system
    follow_up: FollowUpModel | None = None
    repeatability: Repeatability | None = None
    measures: NamedMeasures | None = None
    rating_recovery: RatingRecovery | None = None  # not measured for a model with networks
    analysis_versions: dict[str, int] = field(default_factory=dict)  # of the analysis graph's nodes, by name

    @property
    def diarization_mode(self) -> DiarizationMode:
        """The mode of `--interview auto` in scoring. It follows training, but always flags a second voice."""
        return "if_found" if self.finds_patient else "flag_only"

    @property
    def members(self) -> dict[str, System | Fusion]:
        return {**self.systems, **self.fusions}

    @property
    def is_constant(self) -> bool:
        return self.rating.scale is not None and self._is_uninformative(FINAL)

    @property
    def no_signal_notice(self) -> str:
        """A sentence for every output of a model whose training found no signal; else empty."""
        if self.is_constant:
            return "The model learnt nothing from speech: it predicts the training mean for everyone."
        if self._is_uninformative(FINAL):
            return "The model found no reliable signal in training: its class probabilities hardly vary."
        return ""

    def _is_uninformative(self, name: str) -> bool:
        """Also look at the members, since a recalibrated `final` wraps the trained one."""
        if not (fusion := self.fusions.get(name)):
            return False
        return bool(fusion.stack and fusion.stack.is_uninformative) or all(map(self._is_uninformative, fusion.members))

    @property
    def covariate_codes(self) -> list[ColumnCode]:
        vectors = (stored.vector for stored in self.vectors.values())
        return [code for vector in vectors if isinstance(vector, Columns) for code in vector.codes]

    def get_output_type(self, name: str) -> OutputType:
        return self.members[name].predicts

    def get_margin(self, name: str) -> float | None:
        return self.margin if name == FINAL else self.fusions[name].margin if name in self.fusions else None

    def list_nodes(self) -> list[Node]:
        """Return every node of the analysis graph that scoring with this model may compute."""
        vectors = [stored.vector for stored in [*self.vectors.values(), self.measures] if stored]
        return list_dependencies(list_nodes(self.front_ends, vectors))

    def list_unsupported_versions(self) -> Iterator[str]:
        """Yield a description of each vector, learner or node whose stored version this code cannot compute."""
        systems = [system for system in self.systems.values() if isinstance(system, VectorSystem)]
        learners = [fitted.learner for system in systems for group in system.predictors.values() for fitted in group]
        components: list[AnyVector | AnyLearner] = [*(stored.vector for stored in self.vectors.values()), *learners]
        for component in components:
            if component.version not in (get_current_version(type(component)), *component.older_versions):
                yield f"version {component.version} of '{get_tag(component)}'"
        for node in self.list_nodes():
            if (version := self.analysis_versions.get(node.name)) not in (node.version, *node.older_versions):
                yield f"version {version} of '{node.name}'"


def list_required_members(members: dict[str, System | Fusion], name: str) -> list[str]:
    """Return `name` and the systems and fusions that it depends on, in dependency order."""
    required = [member for direct in members[name].dependencies for member in list_required_members(members, direct)]
    return list(dict.fromkeys([*required, name]))


def list_scored_members(members: dict[str, System | Fusion], name: str) -> list[str]:
    """Return the members that scoring with `name` runs: the required ones and, for `final`, any system `change`."""
    return list(dict.fromkeys(list_required_members(members, name) + [CHANGE] * (name == FINAL and CHANGE in members)))
