"""Scoring a corpus as jobs. Only new, changed and previously failed units are computed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from voxmood import __version__
from voxmood.analysis.cache import RowSet
from voxmood.clinical.screening import ScreeningRule, find_condition, make_class_rule
from voxmood.corpora.inputs import read_keyed_input
from voxmood.corpora.interviews import apply_interview_options
from voxmood.data.bags import Unit, group_bags
from voxmood.data.columns import normalise_column
from voxmood.data.labels import fill_missing_by_speaker
from voxmood.data.turns import InterviewOptions
from voxmood.data.utterances import Utterance
from voxmood.data.visits import read_visits
from voxmood.errors import UserError, print_message, suggest_name
from voxmood.jobs.sharding import Batch, ShardedTarget, batch_units
from voxmood.model.directory import load_model
from voxmood.model.schema import Model
from voxmood.model.scorer import Scorer, Track, UnitScore
from voxmood.options import option
from voxmood.storage.digests import compute_digest
from voxmood.storage.directories import get_digest_cache
from voxmood.vectors.kinds import parse_vector_paths
from voxmood.vectors.named_measures import RowMeasures

Device = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True)
class ScoreOptions(InterviewOptions):
    system: Annotated[str, option("the model's system or fusion to score with")] = "final"
    timeline: Annotated[bool, option("also write chunk and window scores, as a table and as TextGrids")] = False
    explain: Annotated[bool, option("also write a page for each recording that explains its score")] = False
    features: Annotated[bool, option("also write features.tsv, as `voxmood features` does")] = False
    cutoff: Annotated[str, option("screening: the lowest positive score or positive class (default: the model's)")] = ""
    target: Annotated[str, option("the input's label column, for metrics (default: the model's target)")] = ""
    device: Annotated[Device, option("cuda uses a GPU; auto uses one only for networks and encoders")] = "auto"
    vectors: Annotated[
        tuple[str, ...], option("NAME=PATH: precomputed vectors, or an encoder's directory; may be repeated")
    ] = ()


@cache
def load_scorer(model_directory: Path, options: ScoreOptions) -> tuple[Scorer, str]:
    """Return the scorer and the model's checksum."""
    model, checksum = load_model(model_directory)
    paths, row_measures = parse_vector_paths(options.vectors), RowMeasures() if options.features else None
    return Scorer(model, options.system, options.device, paths, options.explain, row_measures), checksum


@dataclass(eq=False)
class ScoresTarget(ShardedTarget[UnitScore]):
    stage = 0
    shards_per_job = 16
    result_type = UnitScore

    directory: Path
    row_set: RowSet
    model_directory: Path
    checksum: str  # the model's
    options: ScoreOptions

    @cached_property
    def units(self) -> dict[str, Unit]:
        return {unit.key: unit for bag in group_bags(self.row_set.rows) for unit in bag.units}

    def describe_inputs(self) -> dict[str, Any]:
        return {"the model": self.checksum}

    def get_stale_reason(self) -> str:
        return "every run checks for new, changed and unscored recordings"

    def compute_digests(self) -> dict[str, str]:
        scorer, options, rows = self.load_scorer(), self.options, self.row_set.rows
        vector_inputs = [
            vector.row_inputs(list(rows.values()), get_digest_cache(self.directory, name=f"vector-{name}"))
            for name, vector in scorer.vectors.items()
        ]
        inputs = {key: values for key, *values in zip(rows, self.row_set.digests.values(), *vector_inputs, strict=True)}
        common = [__version__, self.checksum, scorer.system, options.timeline, options.explain, options.features]
        return {
            key: compute_digest([common, unit.part, [inputs[row_key] for row_key in unit.utterances]])
            for key, unit in self.units.items()
        }

    def make_batches(self, missing_keys: set[str]) -> list[Batch]:
        suffix = "; the others are up to date" if len(missing_keys) < len(self.units) else ""
        print_message(f"Scoring {len(missing_keys)} of {len(self.units)} recordings{suffix}.")
        distinct = {self.cache.digests[key]: unit for key, unit in self.units.items() if key in missing_keys}
        return batch_units(self.row_set.rows, list(distinct.values()))

    def compute_results(self, batches: Sequence[Batch]) -> Iterator[object]:
        units = [self.units[key] for batch in batches for key in batch if self.cache.is_missing(key)]
        for unit, score in self.load_scorer().score(self.row_set.rows, units, self.options.timeline):
            # The next run retries a failure, since its cause may have been a transient I/O error.
            self.cache.store_result(unit.key, score, is_provisional=any(score.reasons))
            yield unit

    def load_scorer(self) -> Scorer:
        scorer, checksum = load_scorer(self.model_directory, self.options)
        if checksum != self.checksum:
            raise UserError(f"{self.model_directory} changed while scoring. Run the command again.")
        return scorer

    def load_tracks(self, key: str) -> list[Track]:
        score = self.cache.load_result(key)
        return score.tracks if isinstance(score, UnitScore) else []


def read_scoring_input(source: Path, scorer: Scorer, options: ScoreOptions) -> dict[str, Utterance]:
    """Return the rows of `source`. Raise `UserError`, before any scoring, for an error that affects the whole input."""
    rows = read_keyed_input(source)
    columns = sorted({column for row in rows.values() for column in row.columns})
    if options.target and (target := normalise_column(options.target)) not in columns:
        raise UserError(f"--target: {source} has no column '{options.target}'. {suggest_name(target, columns)}")
    if missing := [name for name in scorer.columns if name not in columns]:
        raise UserError(f"{scorer.system} reads the column {missing[0]}, which {source} lacks. Add that column.")
    if scorer.reads_audio and source.is_file() and not any(row.source for row in rows.values()):
        raise UserError(f"{source} has no column named 'path', but this model reads audio. Rename the files' column.")
    read_visits(rows, group_bags(rows))  # for validation only
    rows = fill_missing_by_speaker(rows, scorer.columns)
    return apply_interview_options(rows, options, scorer.model.diarization_mode)


def get_screening_rule(model: Model, system: str, cutoff: str) -> ScreeningRule | None:
    """Return the stored rule of `system`. If `cutoff` differs from it, return an uncalibrated rule for `cutoff`."""
    stored_rule, rating = model.screening.get(system), model.rating
    if model.get_output_type(system) == "presence" or (stored_rule and not cutoff):
        return stored_rule
    condition = find_condition(cutoff, [0.0] if rating.scale else rating.classes, rating.source_scale)
    if condition is None or (stored_rule and condition == stored_rule.condition):
        return stored_rule
    if condition.cutoff is not None:
        return ScreeningRule(condition, condition.cutoff)
    return make_class_rule(condition, model.constant[rating.classes.index(condition.positive)])
