"""Diarisation of one row: its two speakers' turns, and their roles.

Each cue to the roles is a log-odds that the second speaker is the patient, and the cues are summed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from voxmood.analysis.diarization.clustering import SpeakerAssignment, cluster_by_cepstra, cluster_by_channel
from voxmood.analysis.diarization.speech_blocks import RATE, STEP_SECONDS, SpeechBlocks, compute_cepstral_blocks
from voxmood.analysis.graph import Decoding, Node, RowAnalysis
from voxmood.audio.loud_events import attenuate_loud_events
from voxmood.audio.recording import load_recording
from voxmood.audio.voice_activity import SpeechActivity, detect_speech
from voxmood.data.turns import INTERVIEWER, PATIENT, UNASSIGNED_ROLES, Turn, merge_turns, round_turns
from voxmood.data.utterances import AudioSource, Utterance
from voxmood.errors import UnusableError, UserError

MIN_ROW_SECONDS = 12  # a shorter row is diarised only if its mode is `always`
MIN_SPEECH_SECONDS = 2  # in a row, and in an enrollment sample
MARGIN_SECONDS = 0.15  # around a turn, for its weak onset and offset
MIN_CERTAIN_EVIDENCE = 4.0  # of a second speaker; no calm single speaker reached this in our trials
MIN_CLUSTER_FRACTION, MIN_SMALL_CLUSTER_EVIDENCE = 0.2, 2.0  # a smaller cluster needs this much evidence
MAX_VOICING_DIFFERENCE = 0.35  # between two speakers' fractions of voiced frames
MIN_ROLE_LOG_ODDS = 0.5  # below this, the roles stay unassigned
OPENING_SECONDS, OPENING_WEIGHT, LENGTH_WEIGHT, VARIABILITY_WEIGHT, ENROLLMENT_WEIGHT = 1.0, 1.6, 0.8, 1.5, 3.0
MAX_LENGTH_LOG_ODDS, MAX_VARIABILITY_LOG_ODDS = 1.4, 0.6  # below OPENING_WEIGHT: a depressed patient may say little


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...] = ()  # empty for a single speaker
    is_estimated: bool = False  # by diarisation, as opposed to given by the user
    is_certain: bool = False  # whether the evidence for an estimated second speaker is conclusive

    @property
    def has_roles(self) -> bool:
        return bool(self.turns) and self.turns[0].role not in UNASSIGNED_ROLES

    @property
    def is_interview(self) -> bool:
        return any(turn.role == INTERVIEWER for turn in self.turns)

    @property
    def flags(self) -> list[str]:
        return ["two_voices", *([] if self.has_roles else ["both_voices_kept"])] if self.is_estimated else []

    def fix_turns(self, row: Utterance) -> Utterance:
        """Return a copy of `row` that has these turns and is not diarised again."""
        return replace(row, turns=self.turns if self.has_roles else (), diarize="never")


@dataclass(frozen=True)
class SpeechSpans(Node[tuple[np.ndarray, SpeechActivity]]):
    """A row's segment at `rate` Hz with its loud events attenuated, and the voice activity in it."""

    name = "speech_spans"
    version, older_versions = 2, (1,)  # version 1 has a broadband threshold, and keeps loud events
    rate: int

    @property
    def inputs(self) -> Sequence[Node]:
        return (Decoding(self.rate),)

    def compute(self, analysis: RowAnalysis) -> tuple[np.ndarray, SpeechActivity]:
        return self.analyse(analysis, analysis.get_segment(self.rate))

    def analyse(self, analysis: RowAnalysis, samples: np.ndarray) -> tuple[np.ndarray, SpeechActivity]:
        """Return the result for any `samples` of the row, by the version that `analysis` requires."""
        samples = self.attenuate_events(analysis, samples)
        return samples, detect_speech(samples, self.rate, analysis.get_version(self))

    def attenuate_events(self, analysis: RowAnalysis, samples: np.ndarray) -> np.ndarray:
        return attenuate_loud_events(samples, self.rate) if analysis.get_version(self) > 1 else samples


@dataclass(frozen=True)
class Diarization(Node[Conversation]):
    """A row's turns: those that it was given, or else an estimate, according to its `diarize` mode."""

    name = "diarization"
    version, older_versions = 2, (1,)  # version 1 lacks `_may_be_one_voice`
    ignores_augmentation = True
    inputs = (SpeechSpans(RATE),)

    def compute(self, analysis: RowAnalysis) -> Conversation:
        row = analysis.row
        if row.turns or row.diarize == "never":
            return Conversation(row.turns)
        # Any rate that is already decoded gives the duration.
        rate = next((node.rate for node in analysis.recordings if isinstance(node, Decoding)), RATE)
        is_short = row.diarize != "always" and len(analysis.get_segment(rate)) / rate < MIN_ROW_SECONDS
        return Conversation() if is_short else _estimate_conversation(analysis)


def _estimate_conversation(analysis: RowAnalysis) -> Conversation:
    """Cluster by channel if possible, else by cepstra. If the cues are inconclusive, use `UNASSIGNED_ROLES`."""
    row, (samples, (spans, *_)) = analysis.row, analysis[SpeechSpans(RATE)]
    seconds, powers = len(samples) / RATE, analysis[Decoding(RATE)].channel_powers
    by_channel = cluster_by_channel(powers, row.start, row.start + seconds, row.channel) if powers else None
    if by_channel:
        (blocks, is_second), is_certain, is_doubtful = by_channel, True, False
    else:
        blocks = compute_cepstral_blocks(samples, spans)
        if len(blocks.times) * STEP_SECONDS < MIN_SPEECH_SECONDS:
            return Conversation()
        assignment = cluster_by_cepstra(blocks)
        evidence = np.inf if row.diarize == "always" else assignment.evidence
        if evidence <= 0 or not assignment.changes.any():
            return Conversation()
        is_second, is_certain = assignment.is_second, evidence >= MIN_CERTAIN_EVIDENCE
        is_checked = not is_certain and not row.enrollment_paths and analysis.get_version(Diarization()) > 1
        is_doubtful = is_checked and _may_be_one_voice(assignment, samples)

    log_odds = np.inf  # a row's `channel` names the patient's
    if not by_channel or row.channel is None:
        log_odds = _compute_turn_taking_log_odds(blocks, is_second)
        if row.enrollment_paths:
            cepstra = compute_cepstral_blocks(samples, spans) if by_channel else blocks
            mask = is_second[(np.searchsorted(blocks.spans[:, 0], cepstra.times, "right") - 1).clip(0)]
            speakers = cepstra.features[~mask], cepstra.features[mask]
            version = analysis.get_version(SpeechSpans(RATE))
            log_odds += _compute_enrollment_log_odds(speakers, row.enrollment_paths, version)
    if is_doubtful or abs(log_odds) < MIN_ROLE_LOG_ODDS or row.diarize == "flag_only":
        roles = UNASSIGNED_ROLES[::-1] if is_second[0] else UNASSIGNED_ROLES
    else:
        roles = (INTERVIEWER, PATIENT) if log_odds > 0 else (PATIENT, INTERVIEWER)
    turns = _to_turns(blocks, [roles[speaker] for speaker in is_second.tolist()], row.start, seconds)
    return Conversation(turns, bool(turns), is_certain)


def _may_be_one_voice(assignment: SpeakerAssignment, samples: np.ndarray) -> bool:
    """Return whether a cluster looks like one speaker's unusual sounds: rare ones, or breaths and whispers."""
    from voxmood.analysis import pitch  # it imports this module, through the front end

    is_second = np.repeat(assignment.is_second, assignment.blocks.sizes)
    is_small = min(is_second.mean(), 1 - is_second.mean()) < MIN_CLUSTER_FRACTION
    if is_small and assignment.evidence < MIN_SMALL_CLUSTER_EVIDENCE:
        return True
    frames = (assignment.blocks.times / pitch.STEP_SECONDS).astype(int) - 1  # the pitch window is 20 ms longer
    is_voiced = ~np.isnan(pitch.measure_tracks(samples).pitch_hz.take(frames, mode="clip"))
    return bool(abs(is_voiced[is_second].mean() - is_voiced[~is_second].mean()) > MAX_VOICING_DIFFERENCE)


def _to_turns(blocks: SpeechBlocks, roles: Sequence[str], offset: float, seconds: float) -> tuple[Turn, ...]:
    margins = np.minimum(np.concatenate([[np.inf], blocks.gaps.clip(0) / 2, [np.inf]]), MARGIN_SECONDS)
    before, after = -margins[:-1], margins[1:]
    spans = offset + (blocks.spans + np.column_stack([before, after])).clip(0, seconds)
    return round_turns(merge_turns(list(map(Turn, *spans.T.tolist(), roles, strict=True))))


def _compute_turn_taking_log_odds(blocks: SpeechBlocks, is_second: np.ndarray) -> float:
    """Sum three cues: the interviewer speaks first, and the patient's longest turns are longer, and vary more."""
    is_opening = blocks.edges[:-1] * STEP_SECONDS < OPENING_SECONDS
    opening = OPENING_WEIGHT * (1 - 2 * np.average(is_second[is_opening], weights=blocks.sizes[is_opening]))
    turn_starts = np.flatnonzero(np.diff(is_second, prepend=not is_second[0]))
    log_lengths = np.log(np.add.reduceat(blocks.sizes, turn_starts))
    first, second = log_lengths[~is_second[turn_starts]], log_lengths[is_second[turn_starts]]
    length = LENGTH_WEIGHT * (np.percentile(second, 90) - np.percentile(first, 90))
    variability = VARIABILITY_WEIGHT * (second.std() - first.std()) if min(len(first), len(second)) > 3 else 0
    limits = np.array([OPENING_WEIGHT, MAX_LENGTH_LOG_ODDS, MAX_VARIABILITY_LOG_ODDS])
    return float(np.clip([opening, length, variability], -limits, limits).sum())


def _compute_enrollment_log_odds(
    speakers: Sequence[np.ndarray], enrollment_paths: Sequence[str], version: int
) -> float:
    """Compare two `speakers`' cepstra: the interviewer's have the smaller Mahalanobis distance to an enrollment."""
    if min(map(len, speakers)) < 2:
        return 0.0
    within = (np.cov(speakers[0].T) + np.cov(speakers[1].T)) / 2 + 1e-3 * np.eye(speakers[0].shape[1])
    means, squared_distances = np.array([cepstra.mean(axis=0) for cepstra in speakers]), []
    for mean, covariance in (_fit_enrollment_gaussian(path, version) for path in enrollment_paths):
        differences = means - mean
        squared_distances.append(np.vecdot(differences, np.linalg.solve(within + covariance, differences.T).T))
    first, second = np.min(squared_distances, axis=0) + 1e-9
    return float(ENROLLMENT_WEIGHT * np.log(second / first))


@lru_cache(maxsize=256)
def _fit_enrollment_gaussian(path: str, version: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and covariance of the cepstra of the speech that `SpeechSpans` of `version` finds in `path`."""
    try:
        samples = load_recording(AudioSource(path), RATE).samples
    except UnusableError as error:
        raise UserError(f"--interviewer-voices: {path}: {error}.") from None
    samples = attenuate_loud_events(samples, RATE) if version > 1 else samples
    cepstra = compute_cepstral_blocks(samples, detect_speech(samples, RATE, version).spans).features
    if len(cepstra) * STEP_SECONDS < MIN_SPEECH_SECONDS:
        raise UserError(f"--interviewer-voices: {path} has under {MIN_SPEECH_SECONDS} s of speech. Give 10 s or more.")
    return cepstra.mean(axis=0), np.cov(cepstra.T)
