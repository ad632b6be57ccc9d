"""The parsed and validated configuration. docs/guide/training.md describes the YAML."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Literal

from voxmood.analysis.options import FrontEndSpec
from voxmood.data.labels import OutputType
from voxmood.ivector.options import ExtractorOptions, UbmOptions
from voxmood.nnet.options import NetworkOptions
from voxmood.options import option
from voxmood.training.specs import COVARIATES, FinalSpec, SystemSpec
from voxmood.vectors.kinds import AnyVector, Columns
from voxmood.vectors.vector import expand_parts


@dataclass(frozen=True)
class GeneralOptions:
    """The YAML's top-level keys."""

    inner_folds: Annotated[int, option("speaker-disjoint folds inside each training set", ge=2, le=20)] = 5
    choose_on: Annotated[Literal["train", "dev"], option("set for model selection; dev, if one exists")] = "train"
    size_to_data: Annotated[bool, option("reduce sizes that are too large for the data, instead of failing")] = False
    max_unusable: Annotated[float, option("maximum fraction of unusable training bags", ge=0, le=1)] = 0.2
    degraded_copies: Annotated[int, option("augmentations per training recording, for invariance", ge=0, le=10)] = 0
    keep_systems: Annotated[Literal["all", "used"], option("systems in the model folder: all, or final's")] = "all"


@dataclass(frozen=True)
class ExtractorSpec:
    front_end: str
    ubm: UbmOptions
    options: ExtractorOptions
    imported: str | None = None  # the directory of a trained extractor


@dataclass(frozen=True)
class NetworkSpec:
    front_end: str
    options: NetworkOptions
    predicts: OutputType
    from_folds: bool  # ensemble the inner folds' networks, instead of training one on the whole set


@dataclass(frozen=True)
class Config:
    """An *input* is what a system reads: an extractor, a network or a vector. Each grid point is one input."""

    general: GeneralOptions
    front_ends: dict[str, FrontEndSpec]
    extractors: dict[str, ExtractorSpec]
    networks: dict[str, NetworkSpec]
    vectors: dict[str, AnyVector]  # in dependency order
    systems: dict[str, SystemSpec]  # gates precede the systems that use them
    fusions: dict[str, dict[str, float]]
    final: FinalSpec
    left_out: dict[str, str]  # systems and fusions that this corpus can't run, with the reason

    @property
    def confound_columns(self) -> list[str]:
        """The sheet's columns that the baselines read."""
        codes = [code for vector in self.vectors.values() if isinstance(vector, Columns) for code in vector.codes]
        return list(dict.fromkeys(code.column for code in codes))

    @property
    def covariate_columns(self) -> list[str]:
        vector = self.vectors.get(COVARIATES)
        return [code.column for code in vector.codes] if isinstance(vector, Columns) else []

    def get_dependencies(self, name: str) -> Collection[str]:
        """Return the members of the fusion `name`, or the gates of the system `name`."""
        return self.fusions[name] if name in self.fusions else self.systems[name].gates

    def expand_dependencies(self, names: Collection[str]) -> set[str]:
        """Return the systems and fusions in `names` together with their transitive dependencies."""
        return set(names).union(*(self.expand_dependencies(self.get_dependencies(name)) for name in names))

    def get_inputs(self, system: SystemSpec) -> list[str]:
        """Return the inputs of the candidates of `system`, and the vectors that those inputs read."""
        names = [candidate.input for candidate in system.candidates]
        return list(dict.fromkeys(names + expand_parts(self.vectors, names)))

    def get_output_type(self, name: str) -> OutputType:
        """Return the output type of the system or fusion `name`. A fusion of mixed types predicts a score."""
        if name in self.systems:
            return self.systems[name].predicts
        types = {self.get_output_type(member) for member in self.fusions[name]}
        return types.pop() if len(types) == 1 else "score"
