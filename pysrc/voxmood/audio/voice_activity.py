"""Voice activity: Kaldi's energy VAD on frames, and the removal of silence from samples.

Silence removal trims both ends and shortens long pauses. A phrase is the speech between two long pauses.
Shifting the analysis frames by a few milliseconds changes a score, so each phrase is cut on a grid aligned to its peak.
"""

from typing import NamedTuple

import numpy as np

from voxmood.audio.envelope import merge_runs, to_power_ratio
from voxmood.audio.options import VadOptions
from voxmood.audio.speech_runs import STEP_SECONDS, WINDOW_SECONDS, find_speech_runs
from voxmood.numerics import compute_percentile

MIN_PAUSE_SECONDS = 0.15  # a shorter silence, such as a stop's closure, is part of the speech
MAX_PAUSE_SECONDS = 0.3  # in the kept samples
_END_MARGIN_SECONDS = 0.045  # kept before and after all speech, since voice onset and offset are informative
_SUSTAINED_DB = -10  # a phrase is a sustained sound if 80% of its frames exceed this, relative to its mean power
_SCAN_SAMPLES = 4096
_GRID_SECONDS = 0.03  # a multiple of the common frame shifts, 10 and 15 ms

# Each row of a cuts array holds, in seconds: the cut's time in the kept samples, the duration removed, and the part of
# that duration that was another speaker's turns rather than silence.
NO_CUTS = np.zeros((0, 3), np.float32)
# Each row of a pauses array holds, in seconds: the pause's start in the kept samples, and its duration before any cut.
NO_PAUSES = np.zeros((0, 2), np.float32)


class SpeechActivity(NamedTuple):
    """The arrays have half-open (start, end) rows, in samples."""

    spans: np.ndarray  # what silence removal keeps: the full range without speech. Long pauses lose their middle
    pauses: np.ndarray  # the silences of MIN_PAUSE_SECONDS or more that have speech on both sides
    is_noisy: bool  # the background is too loud for a threshold that is relative to the speech alone


def compute_energy_vad(mfcc: np.ndarray, options: VadOptions) -> np.ndarray:
    """Return whether each frame is voiced, from the log energy in column 0 of `mfcc`, as Kaldi's compute-vad does."""
    frame_count, context = len(mfcc), options.vad_frames_context
    if not frame_count:
        return np.zeros(0, bool)
    mean_energy = mfcc[:, 0].sum(dtype=np.float64) / frame_count
    is_loud = mfcc[:, 0] > options.vad_energy_threshold + options.vad_energy_mean_scale * mean_energy
    if not context and options.vad_proportion_threshold:
        return is_loud
    loud_counts = np.cumulative_sum(is_loud, include_initial=True)
    starts = np.maximum(np.arange(frame_count) - context, 0)
    ends = np.minimum(np.arange(frame_count) + context + 1, frame_count)
    # Single precision, as in Kaldi, decides ties such as 3 of 5 against 0.6.
    required_counts = (ends - starts).astype(np.float32) * np.float32(options.vad_proportion_threshold)
    return loud_counts[ends] - loud_counts[starts] >= required_counts


def join_spans(
    samples: np.ndarray, spans: np.ndarray, rate: int, overwrite: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated `spans` of `samples`, and the cuts. With `overwrite`, reuse the memory of `samples`."""
    starts, stops = spans[:, 0], spans[:, 1]
    ends = np.cumsum(stops - starts)
    kept = samples[: ends[-1]] if overwrite else np.empty(ends[-1], samples.dtype)
    for (start, stop), end in zip(spans.tolist(), ends.tolist(), strict=True):
        kept[end - (stop - start) : end] = samples[start:stop]
    removed = np.append(starts, len(samples)) - np.append(0, stops)
    return kept, np.column_stack([np.append(0, ends), removed, 0 * removed])[removed > 0].astype(np.float32) / rate


def combine_cuts(turn_cuts: np.ndarray, silence_cuts: np.ndarray) -> np.ndarray:
    """Merge `turn_cuts`, which removed other speakers' turns, with the `silence_cuts` made in the remaining samples."""
    if not len(turn_cuts):
        return silence_cuts
    times = turn_cuts[:, 0]
    if len(silence_cuts):
        removed = np.repeat(_accumulate_removed_seconds(silence_cuts), 2)[1:-1]  # at both ends of each silence
        times = times - np.interp(times, np.repeat(silence_cuts[:, 0], 2) + removed, removed)
    cuts = np.vstack([np.column_stack([times, turn_cuts[:, 1], turn_cuts[:, 1]]), silence_cuts])
    return cuts[np.argsort(cuts[:, 0], kind="stable")].astype(np.float32)


def to_recording_times(times: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Convert the (start, end) rows of `times` from seconds in the kept samples to seconds in the whole recording."""
    indices = np.searchsorted(cuts[:, 0], times[:, 0] + 1e-3), np.searchsorted(cuts[:, 0], times[:, 1] - 1e-3)
    return times + _accumulate_removed_seconds(cuts)[np.column_stack(indices)]


def _accumulate_removed_seconds(cuts: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(cuts[:, 1], dtype=float))


def locate_pauses(pauses: np.ndarray, spans: np.ndarray, turn_cuts: np.ndarray, rate: int) -> np.ndarray:
    """Return the pauses array of the sample ranges `pauses`, for the concatenation of the sample ranges `spans`.

    A pause that touches one of `turn_cuts` is dropped, since another speaker determines its length.
    """
    starts, ends = pauses.T / rate
    tolerance = WINDOW_SECONDS  # a turn that is cut during speech can extend into the next turn's silence by a frame
    times = turn_cuts[:, 0]
    is_within_turn = np.searchsorted(times, starts - tolerance) == np.searchsorted(times, ends + tolerance)
    lengths: np.ndarray = spans[:, 1] - spans[:, 0]
    kept_edges = np.repeat(np.cumulative_sum(lengths, include_initial=True), 2)[1:-1]
    kept_starts = np.interp(starts, spans.ravel() / rate, kept_edges / rate)
    return np.column_stack([kept_starts, ends - starts])[is_within_turn].astype(np.float32)


def detect_speech(samples: np.ndarray, rate: int, version: int = 2) -> SpeechActivity:
    """Find the speech in `samples` at `rate` Hz. `version` is that of the node `SpeechSpans`."""
    first, last = _count_leading_zeros(samples), len(samples) - _count_leading_zeros(samples[::-1])
    with np.errstate(all="ignore"):  # the front end rejects samples that are not finite
        runs = find_speech_runs(samples[first:last], rate, version)
    gaps = first + runs.for_timing.ravel()[1:-1].reshape(-1, 2)
    phrases = first + merge_runs(runs.for_cuts, round(MAX_PAUSE_SECONDS / STEP_SECONDS) * round(rate * STEP_SECONDS))
    spans = _select_spans(samples, phrases, (first, last), rate)
    return SpeechActivity(spans, gaps[gaps[:, 1] - gaps[:, 0] >= round(rate * MIN_PAUSE_SECONDS)], runs.is_noisy)


def _select_spans(samples: np.ndarray, phrases: np.ndarray, limits: tuple[int, int], rate: int) -> np.ndarray:
    """Return `phrases` with their margins, within the sample indices `limits`, each on the grid of its peak."""
    full_span = np.array([[0, len(samples)]])
    if not len(phrases):
        return full_span
    margins = np.full(phrases.shape, round(rate * MAX_PAUSE_SECONDS / 2))
    for phrase_index, side in ((0, 0), (-1, 1)):
        bounds: list[int] = phrases[phrase_index].tolist()
        phrase: np.ndarray = samples[bounds[0] : bounds[1]]
        margins[phrase_index, side] = _compute_end_margin(phrase, rate)
    peaks = np.array([[start + samples[start:end].argmax()] for start, end in phrases])
    directions, grid = np.array([-1, 1]), round(rate * _GRID_SECONDS)
    distances = ((phrases + margins * directions).clip(*limits) - peaks) * directions
    spans = peaks + distances.clip(0) // grid * grid * directions
    return spans if np.diff(spans).any() else full_span


def _count_leading_zeros(samples: np.ndarray) -> int:
    for start in range(0, len(samples), _SCAN_SAMPLES):
        if len(nonzero := np.flatnonzero(samples[start : start + _SCAN_SAMPLES])):
            return start + int(nonzero[0])
    return len(samples)


def _compute_end_margin(phrase: np.ndarray, rate: int) -> int:
    """Return the number of samples to keep beyond the first or last `phrase`.

    A few quiet frames would change all the statistics of a sustained sound. Its margin is therefore negative: it
    removes the half frame by which a frame becomes loud before its centre does.
    """
    size = round(rate * WINDOW_SECONDS)
    frames = phrase[: len(phrase) // size * size].reshape(-1, size)
    powers = np.vecdot(frames, frames) / size - frames.mean(axis=1) ** 2
    is_sustained = compute_percentile(powers, 20) > powers.mean() * to_power_ratio(_SUSTAINED_DB)
    return -size // 2 if is_sustained else round(rate * _END_MARGIN_SECONDS)
