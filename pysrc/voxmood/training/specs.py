"""Training specifications: each system's grid of candidates, and the rule that builds `final`."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import msgspec

from voxmood.data.labels import OutputType
from voxmood.learners import AnyLearner
from voxmood.options import option

FINAL = "final"  # the system that scoring uses by default
BASELINE = "baseline-"  # the name prefix of baseline systems, which test for confounds
CONSTANT_BASELINES = {"score": BASELINE + "mean", "class": BASELINE + "majority"}
COVARIATES, WITH_COVARIATES = "covariates", "final+covariates"
CHANGE = "change"  # trained on within-speaker differences, for `follow-up`
FOLLOW_UP, CARRY_FORWARD, TREND = "follow-up", BASELINE + "carry-forward", BASELINE + "trend"


@dataclass(frozen=True)
class VectorInputOptions:
    """The options of a vector system that are independent of its learner."""

    windows: Annotated[bool, option("train on each window's i-vector, and average the window predictions")] = False
    layers: Annotated[Literal["all", "lower", "middle", "upper"], option("the third of encoder layers to use")] = "all"
    within_speakers: Annotated[
        float, option("the fraction of each speaker's mean vector and score that is subtracted in training", ge=0, le=1)
    ] = 0.0
    relevance: Annotated[bool, option("learn the weights of blocks and measures, and ridge's penalty")] = False
    per_part: Annotated[bool, option("fit one predictor for each part")] = False
    gate: Annotated[str, option("a system that predicts presence, and so selects one of two regressors")] | None = None
    gate_mode: Annotated[Literal["hard", "soft"], option("use the more probable regressor, or weight both")] = "hard"


@dataclass(frozen=True)
class PoolingOptions:
    pooling: Annotated[
        Literal["max", "histogram", "mean", "weighted", "attention"], option("the rule that pools chunk outputs")
    ] = "mean"
    ensemble: Annotated[bool, option("pool the chunks of all snapshots, not only of the first")] = True


@dataclass(frozen=True)
class VectorCandidate:
    """One grid point of a system whose input is a vector or an i-vector."""

    input: str
    description: str  # the option values that distinguish it from the other grid points
    learner: AnyLearner
    use: VectorInputOptions = VectorInputOptions()


@dataclass(frozen=True)
class PoolingCandidate:
    """One grid point of a system whose input is a network."""

    input: str
    description: str
    pooling: PoolingOptions


class VectorSystemSpec(msgspec.Struct, frozen=True, tag="vectors"):
    predicts: OutputType
    parts: tuple[str, ...]  # the parts that it predicts; empty means all
    candidates: tuple[VectorCandidate, ...]

    @property
    def gates(self) -> set[str]:
        return {candidate.use.gate for candidate in self.candidates if candidate.use.gate}


class PooledSystemSpec(msgspec.Struct, frozen=True, tag="pooled"):
    predicts: OutputType
    parts: tuple[str, ...]
    candidates: tuple[PoolingCandidate, ...]

    gates: ClassVar[frozenset[str]] = frozenset()


SystemSpec = VectorSystemSpec | PooledSystemSpec


@dataclass(frozen=True)
class FinalSpec:
    rule: Literal["best_of", "stack"]
    members: tuple[str, ...]
