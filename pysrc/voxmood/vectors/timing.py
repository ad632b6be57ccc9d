"""Named measures of pause lengths, tempo and turn-taking.

Durations are measured on a log scale, on which slowing by a factor is a shift. No measure is a total, so none grows
with the recording's duration, and the silence before and after the speech enters none.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from voxmood.audio.voice_activity import MIN_PAUSE_SECONDS
from voxmood.data.turns import INTERVIEWER, PATIENT, Turn, merge_turns
from voxmood.numerics import compute_percentile, compute_percentiles

MAX_SILENCE_SECONDS = 10  # a longer pause or latency, such as an interruption of the session, counts as this long
PAUSE_THRESHOLDS_SECONDS = 0.25, 0.5, 1, 2
CHANGE_LAGS_MS, CHANGE_CEPSTRA, ACTIVE_RANGE = (30, 60, 120), slice(1, 13), 5  # the range is in natural logs of power
LATENCY_UNIT_SECONDS = 0.25  # asinh(latency / this) is linear for overlaps and short gaps, and logarithmic beyond
CONVERSATION_NAMES = (
    "conversation: median response latency (s)",
    "conversation: median length of a turn (s)",
    "conversation: share of the talk",
    "conversation: share of the turns that overlap",
)


def measure_pauses(pause_seconds: np.ndarray, speech_seconds: float, syllable_count: int) -> dict[str, float]:
    """Describe the distribution and frequency of pauses. Speech without a pause gets the shortest possible length."""
    pauses = pause_seconds.astype(float).clip(max=MAX_SILENCE_SECONDS)
    lengths = pauses if len(pauses) else np.array([MIN_PAUSE_SECONDS])
    logs = np.log(lengths)
    names = "lower quartile", "median", "upper quartile", "90th percentile"
    statistics = dict(zip(names, compute_percentiles(logs, 25, 50, 75, 90), strict=True))
    statistics |= {"mean": logs.mean(), "deviation": logs.std(), "mean over time": np.average(logs, weights=lengths)}
    statistics["median over time"] = np.quantile(logs, 0.5, weights=lengths, method="inverted_cdf")
    measures = {f"pause length: {name} (log s)": float(value) for name, value in statistics.items()}
    measures["pause frequency: log ratio of pauses to speech"] = np.log(pauses.sum() / speech_seconds + 0.05)
    for seconds in PAUSE_THRESHOLDS_SECONDS:
        count = np.sum(1 / (1 + (seconds / pauses) ** 6))  # a soft threshold, so that no pause decides by a frame
        rate = count / (speech_seconds + np.minimum(pauses, seconds).sum())
        measures[f"pause frequency: log rate above {seconds:g} s"] = np.log(rate + 0.05)
    # A sustained vowel has no syllables, and its rates would be the inverse of its duration.
    log_syllables = np.log(syllable_count) if syllable_count > 1 else np.nan
    measures["tempo: log speech rate"] = log_syllables - np.log(speech_seconds + pauses.sum())
    measures["tempo: log articulation rate"] = log_syllables - np.log(speech_seconds)
    return measures


def measure_spectral_change(mfccs: Sequence[np.ndarray], shift: float) -> dict[str, float]:
    """Measure how fast the articulators move, without syllable detection: the variogram of standardised cepstra."""
    mfcc, measures = np.concatenate(mfccs), {}
    is_active = mfcc[:, 0] > compute_percentile(mfcc[:, 0], 95) - ACTIVE_RANGE
    cepstra = mfcc[:, CHANGE_CEPSTRA] / (mfcc[is_active, CHANGE_CEPSTRA].std(axis=0) + 1e-3)
    for milliseconds in CHANGE_LAGS_MS:
        lag = max(1, round(milliseconds / 1000 / shift))
        is_pair_active: np.ndarray = is_active[lag:] & is_active[:-lag]
        starts = np.flatnonzero(is_pair_active)
        changes = cepstra[starts + lag] - cepstra[starts]
        value = np.log(np.vdot(changes, changes) / changes.size + 1e-3) if changes.size else np.nan
        measures[f"tempo: log spectral change over {milliseconds} ms"] = float(value)
    return measures


def measure_latency(rows: Sequence[Sequence[Turn]]) -> dict[str, float]:
    """Describe the patient's response latencies: NaN without an interviewer. No other gap or turn length enters."""
    latencies = np.array([latency for turns in _list_dialogues(rows) for latency in _list_latencies(turns)])
    values = np.arcsinh(latencies.clip(max=MAX_SILENCE_SECONDS) / LATENCY_UNIT_SECONDS)
    return {
        "latency: mean (asinh scale)": float(values.mean()) if len(values) else np.nan,
        "latency: median (asinh scale)": float(np.median(values)) if len(values) else np.nan,
        "latency: deviation (asinh scale)": float(values.std(ddof=1)) if len(values) > 1 else np.nan,
    }


def compute_conversation_measures(rows: Sequence[Sequence[Turn]], is_estimated: bool) -> dict[str, float]:
    """Measure the patient's turn-taking: NaN without an interviewer. Estimated turns cannot overlap, so that is NaN."""
    latencies, overlaps, lengths = [], [], {PATIENT: list[float](), INTERVIEWER: list[float]()}
    for turns in _list_dialogues(rows):
        latencies += _list_latencies(turns)
        questions = np.array([turn[:2] for turn in turns if turn.role == INTERVIEWER])
        for start, end, role in turns:
            lengths[role].append(end - start)
            if role == PATIENT:
                overlaps.append(((questions[:, 0] < end) & (questions[:, 1] > start)).any())
    if not (patient_lengths := lengths[PATIENT]):
        return dict.fromkeys(CONVERSATION_NAMES, np.nan)
    latency = np.median(latencies) if latencies else np.nan
    talk_fraction = sum(patient_lengths) / max(sum(patient_lengths) + sum(lengths[INTERVIEWER]), 1e-9)
    values = latency, np.median(patient_lengths), talk_fraction, np.nan if is_estimated else np.mean(overlaps)
    return dict(zip(CONVERSATION_NAMES, map(float, values), strict=True))


def _list_dialogues(rows: Sequence[Sequence[Turn]]) -> Iterator[list[Turn]]:
    """Yield the merged turns of each of `rows` that has both a patient and an interviewer."""
    for row in rows:
        turns = [turn for turn in merge_turns(row) if turn.role in (PATIENT, INTERVIEWER)]
        if len({turn.role for turn in turns}) == 2:
            yield turns


def _list_latencies(turns: Sequence[Turn]) -> list[float]:
    """A backchannel, which lies inside another turn, is neither a question nor an answer."""
    ends = np.maximum.accumulate([0, *(turn.end for turn in turns)])
    main_turns = [turn for turn, latest_end in zip(turns, ends, strict=False) if turn.end > latest_end]
    return [b.start - a.end for a, b in pairwise(main_turns) if (a.role, b.role) == (INTERVIEWER, PATIENT)]
