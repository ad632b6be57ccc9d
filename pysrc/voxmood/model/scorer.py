"""Scoring of units, their timelines and their split halves, for the command line, the Python API and the report."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from voxmood.analysis.cache import AnalysisFailure
from voxmood.analysis.diarization.diarizer import Diarization
from voxmood.analysis.front_end import Features, Mfcc
from voxmood.analysis.graph import AnalysisGraph, Node, RowAnalysis
from voxmood.audio.voice_activity import to_recording_times
from voxmood.data.bags import Unit, copy_unit, make_copy_key
from voxmood.data.utterances import Utterance
from voxmood.errors import UnusableError, UserError, suggest_name
from voxmood.model.explanation import Explanation, compute_explanation
from voxmood.model.flags import Conditions, compute_flags, select_flag_inputs
from voxmood.model.schema import Model, list_required_members, list_scored_members
from voxmood.model.system_inputs import InferenceCache, UnitInputs
from voxmood.training.specs import CHANGE, FINAL
from voxmood.training.systems import SystemInputs, UpstreamPredictions, supports_part
from voxmood.training.training_set import UnitPredictions
from voxmood.vectors.kinds import Columns, apply_vector_paths
from voxmood.vectors.named_measures import RowMeasures
from voxmood.vectors.unit_data import concatenate_blocks
from voxmood.vectors.vector import expand_parts, list_nodes

WINDOW_SECONDS = 10  # in the timeline of a system that summarises whole recordings
MAX_SAMPLED_UNIT_SECONDS = 1800


@dataclass(frozen=True)
class Track:
    """One system's outputs over time for one utterance. A *span* is a chunk or a window."""

    system: str
    utterance: int  # its index in the unit
    times: np.ndarray  # (spans, 2): start and end, in seconds from the start of the recording
    outputs: np.ndarray  # (spans, outputs)
    attention: np.ndarray | None  # (spans,); 1 is the uniform weight


@dataclass
class ScoreDetails:
    """The optional results of scoring a unit."""

    change: float | None = None  # the output of the system `change`, for `follow-up`
    explanation: Explanation | None = None
    measures: tuple[float | None, ...] = ()  # the values of `Model.measures`
    rows: tuple[list[float] | AnalysisFailure, ...] = ()  # each row's measures, as `voxmood features` computes them


@dataclass
class UnitScore:
    reasons: list[str]  # for each utterance: the reason that it was not used, or ""
    output: list[float] | None = None
    flags: list[str] = field(default_factory=list)
    interval_scale: float = 1.0  # multiplies the model's margin; above 1 for degraded audio
    conditions: Conditions | None = None
    tracks: list[Track] = field(default_factory=list)
    details: ScoreDetails = field(default_factory=ScoreDetails)


class Scorer:
    """Computes only what `system` needs. A unit's score does not depend on the other units in its batch."""

    def __init__(
        self,
        model: Model,
        system: str = FINAL,
        device: str = "cpu",
        paths: Mapping[str, str] | None = None,
        explains: bool = False,
        row_measures: RowMeasures | None = None,
    ) -> None:
        """`paths` maps a vector's name to its precomputed table or to its encoder's directory."""
        if system not in model.members:
            raise UserError(
                f"the model has no system '{system}'. {suggest_name(system, model.members)} "
                "Train with --set keep_systems=all to store every system."
            )
        self.model, self.system, self._device = model, system, device
        self._explains, self._row_measures = explains, row_measures
        self._required_members = list_required_members(model.members, system)
        self._scored_members = list_scored_members(model.members, system)
        inputs = [model.systems[name].input for name in self._scored_members if name in model.systems]

        vectors = {name: stored.vector for name, stored in model.vectors.items()}
        vectors = apply_vector_paths(vectors, paths or {}, "the model")
        self.vectors = {name: vectors[name] for name in expand_parts(vectors, inputs)}
        for name, vector in self.vectors.items():
            vector.check_ready(name, model.vectors[name].size)
        self._cache = InferenceCache(model, self.vectors, device)

        by_input = {name: vector.front_end for name, vector in self.vectors.items()}
        by_input |= {name: stored.front_end for name, stored in (model.ubms | model.networks).items() if name in inputs}
        self._front_ends = {name: spec for name, spec in model.front_ends.items() if name in by_input.values()}
        self.reads_audio = bool(self._front_ends)
        self.has_timeline = any(name in model.extractors or name in model.networks for name in inputs)
        by_ubm = {name: stored.front_end for name, stored in model.ubms.items()}
        self._flag_front_end, self._flag_ubm = select_flag_inputs(model.front_ends, by_input, by_ubm)
        self.training_audio = model.training_audio.get(self._flag_front_end or "")
        self._nodes = list_nodes(self._front_ends, self.vectors.values())
        self._measures = model.measures.vector if explains and model.measures else None
        self._detail_nodes: list[Node] = [row_measures] if row_measures else []
        if measures := self._measures:
            self._detail_nodes += list_nodes({measures.front_end: model.front_ends[measures.front_end]}, [measures])

    @property
    def reads_only_audio(self) -> bool:
        """If true, any segment of a recording can be scored."""
        return self.reads_audio and all(vector.reads_features or vector.parts for vector in self.vectors.values())

    @property
    def columns(self) -> list[str]:
        """The input columns that the system reads as covariates."""
        codes = (code for vector in self.vectors.values() if isinstance(vector, Columns) for code in vector.codes)
        return [code.column for code in codes if not code.is_personal]

    def score(
        self, utterances: Mapping[str, Utterance], units: Sequence[Unit], timeline: bool = False
    ) -> Iterator[tuple[Unit, UnitScore]]:
        """Yield each of `units` with its score, once its last recording is analysed. `timeline` adds its tracks."""
        front_end, window_nodes = self._flag_front_end and self.model.front_ends[self._flag_front_end].front_end, []
        if timeline and not self.has_timeline and self.reads_only_audio and front_end:
            window_nodes = [_WindowOutputs(self, Mfcc(front_end))]
        graph = self._make_graph([*self._nodes, *self._detail_nodes, *window_nodes])
        for unit, analyses in graph.analyse_units(utterances, units):
            score = self._score_unit(UnitInputs(self._cache, unit, analyses), timeline and self.has_timeline)
            if window_nodes and score.output is not None:
                tracks = enumerate(analyses[key].get_result(window_nodes[0]) for key in unit.utterances)
                score.tracks = [replace(track, utterance=index) for index, track in tracks if isinstance(track, Track)]
            if self._row_measures:
                score.details.rows = tuple(analyses[key].get_result(self._row_measures) for key in unit.utterances)
            yield unit, score

    def score_windows(self, analysis: RowAnalysis, features: Features) -> Track | None:
        """Score half-overlapping windows of a row as separate segments, from the samples that `analysis` decoded."""
        row, outputs = analysis[Diarization()].fix_turns(analysis.row), {}
        seconds = features.quality.seconds + float(features.cuts[:, 1].sum())
        last_start = max(seconds - WINDOW_SECONDS, 0)
        starts = np.linspace(0, last_start, 1 + int(np.ceil(last_start / WINDOW_SECONDS * 2)))
        times = row.start + np.column_stack([starts, np.minimum(starts + WINDOW_SECONDS, seconds)])
        rows = {f"{index:09}": replace(row, start=start, end=end) for index, (start, end) in enumerate(times.tolist())}
        for window in self._make_graph(self._nodes).analyse_rows(rows, recordings=analysis.recordings):
            unit = Unit(window.key, row.columns.get("part", ""), (window.key,))
            with suppress(UnusableError):
                predictions = self._run_members(UnitInputs(self._cache, unit, {window.key: window}), [unit], {})
                outputs[int(window.key)] = predictions[self.system][unit.key].tolist()
        return Track(self.system, 0, times[list(outputs)], np.array(list(outputs.values())), None) if outputs else None

    def _make_graph(self, nodes: Sequence[Node]) -> AnalysisGraph:
        return AnalysisGraph(nodes, self._device, self.model.analysis_versions)

    def _score_unit(self, inputs: UnitInputs, timeline: bool) -> UnitScore:
        model, unit = self.model, inputs.unit
        reasons = [
            next(filter(None, (inputs.get_failure(name, key) for name in self._front_ends)), "")
            or inputs.row_analyses[key].row.problem
            for key in unit.utterances
        ]
        try:
            predictions = self._run_members(inputs, [unit], {})
        except UnusableError as error:
            return UnitScore([reason or str(error) for reason in reasons])
        conditions, conversations, interval_scale = None, [], None
        if front_end := self._flag_front_end:
            conditions = Conditions.from_qualities([row.quality for row in inputs.get_row_features(front_end)])
            conversations = inputs.get_conversations(front_end)
        if self.system == FINAL and (degradation := model.degradation_model):
            interval_scale = float(degradation.predict_interval_scales(inputs.get_input(degradation.input).values)[0])
        is_outlier, output = self._is_ubm_outlier(inputs), predictions[self.system][unit.key]
        flags = compute_flags(conditions, self.training_audio, is_outlier, interval_scale, conversations)
        tracks = list(self._make_tracks(inputs, predictions)) if timeline else []
        details = ScoreDetails(float(predictions[CHANGE][unit.key][0]) if CHANGE in predictions else None)
        if self._measures:
            with suppress(UnusableError):
                values = concatenate_blocks(self._measures.compute(inputs)).tolist()
                details.measures = tuple(None if math.isnan(value) else value for value in values)
        if self._explains:
            details.explanation = self._explain_output(inputs, output)
        return UnitScore(reasons, output.tolist(), flags, interval_scale or 1.0, conditions, tracks, details)

    def _explain_output(self, inputs: UnitInputs, output: np.ndarray) -> Explanation | None:
        """Explain the score, or the probability of the most probable class. Return None if no system reads a vector."""
        model, output_type = self.model, self.model.get_output_type(self.system)
        input_names = {model.systems[name].input for name in self._required_members if name in model.systems}
        values = {name: inputs.get_input(name).values for name in self.vectors if name in input_names}

        def predict(rows: dict[str, np.ndarray]) -> np.ndarray:
            keys = [f"{index:09}" for index in range(len(next(iter(rows.values()))))]
            overrides = {name: dict(zip(keys, matrix[:, None], strict=True)) for name, matrix in rows.items()}
            predictions = self._run_members(inputs, [replace(inputs.unit, key=key) for key in keys], overrides)
            outputs = np.array([predictions[self.system][key] for key in keys])
            is_score = model.rating.scale and output_type != "presence"
            return model.rating.to_scores(outputs, output_type) if is_score else outputs[:, output.argmax()]

        return compute_explanation(model.vectors, values, predict) if values else None

    def _run_members(
        self, inputs: UnitInputs, units: Sequence[Unit], overrides: Mapping[str, SystemInputs]
    ) -> UpstreamPredictions:
        """Return each member's predictions for `units`. They all read `inputs`, except for those in `overrides`."""
        model = self.model
        predictions: dict[str, UnitPredictions] = {}
        for name in self._scored_members:
            if name in model.fusions:
                predictions[name] = model.fusions[name].predict(predictions, model.rating)
                continue
            system = model.systems[name]
            if not supports_part(system.parts, inputs.unit.part):
                raise UnusableError(f"{name} predicts only the part {' or '.join(system.parts)}")
            values = dict.fromkeys((unit.key for unit in units), inputs.get_input(system.input, system.windows).values)
            predictions[name] = system.predict(units, overrides.get(system.input, values), predictions)
        return predictions

    def _is_ubm_outlier(self, inputs: UnitInputs) -> bool:
        if self._flag_ubm:
            low, high = self.model.ubms[self._flag_ubm].log_likelihood_range
            with suppress(UnusableError):  # the speech may be too short for this UBM, though not for the system
                return not low <= inputs.get_statistics(self._flag_ubm).log_likelihood <= high
        return False

    def _make_tracks(self, inputs: UnitInputs, predictions: UpstreamPredictions) -> Iterator[Track]:
        """Yield a track for each system and usable utterance. A span that crosses two utterances is split."""
        indices = {key: index for index, key in enumerate(inputs.unit.utterances)}
        for name, system in self.model.systems.items():
            if name not in self._required_members:
                continue
            values, front_end, spans = inputs.get_input(system.input, per_window=True)
            if spans is None:
                continue
            outputs, attention = system.predict_over_time(inputs.unit, values, predictions)
            features, rows = inputs.get_features(front_end), inputs.get_usable_rows(front_end)
            for analysis, cuts, (start, end) in zip(rows, features.cuts, pairwise(features.starts), strict=False):
                inside = slice(np.searchsorted(spans[:, 1], start, "right"), np.searchsorted(spans[:, 0], end))
                if len(outputs[inside]):
                    seconds = to_recording_times((spans[inside].clip(start, end) - start) * features.shift, cuts)
                    weights = None if attention is None else attention[inside]
                    yield Track(name, indices[analysis.key], analysis.row.start + seconds, outputs[inside], weights)


@dataclass(frozen=True)
class _WindowOutputs(Node[Track | None]):
    """The timeline of a system that summarises whole recordings. As a node, it runs while the audio is in memory."""

    scorer: Scorer
    mfcc: Mfcc

    @property
    def inputs(self) -> Sequence[Node]:
        return (self.mfcc,)

    @property
    def allows_overwrite(self) -> bool:
        return False

    def compute(self, analysis: RowAnalysis) -> Track | None:
        return self.scorer.score_windows(analysis, analysis[self.mfcc])


def sample_units(
    units: Sequence[Unit], durations: Mapping[str, float], total_seconds: float, min_count: int, max_count: int
) -> list[Unit]:
    """Return evenly spaced `units` of about `total_seconds` in all. `durations` has each usable utterance's seconds."""
    seconds = {unit: sum(durations.get(key, 0) for key in unit.utterances) for unit in units}
    usable = [unit for unit in seconds if 0 < seconds[unit] <= MAX_SAMPLED_UNIT_SECONDS]
    if not usable:
        return []
    count = int(total_seconds * len(usable) / sum(seconds[unit] for unit in usable))
    count = min(max(count, min_count), max_count, len(usable))
    return [usable[(2 * index + 1) * len(usable) // (2 * count)] for index in range(count)]


def score_split_halves(
    scorer: Scorer, rows: Mapping[str, Utterance], units: Sequence[Unit], midpoints: Mapping[str, float]
) -> dict[Unit, list[float]]:
    """Return the two scores of each unit whose halves are both scored. Rows are split at `midpoints`, in seconds."""
    units = [replace(unit, utterances=tuple(key for key in unit.utterances if key in midpoints)) for unit in units]
    half_rows = {}
    for key in (key for unit in units for key in unit.utterances):
        half_rows[make_copy_key(key, 0)] = replace(rows[key], end=rows[key].start + midpoints[key])
        half_rows[make_copy_key(key, 1)] = replace(rows[key], start=rows[key].start + midpoints[key])
    half_units = [copy_unit(unit, index) for unit in units for index in (0, 1)]
    outputs = {unit.key: score.output for unit, score in scorer.score(half_rows, half_units)}
    pairs = {unit: [outputs[make_copy_key(unit.key, index)] for index in (0, 1)] for unit in units}
    return {unit: [first[0], second[0]] for unit, (first, second) in pairs.items() if first and second}
