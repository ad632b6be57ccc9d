"""Tracks of pitch, level, periodicity and spectral shape, every 10 ms. They use only 0-4 kHz, and are gain-invariant.

Pitch is found by the autocorrelation method (Boersma 1993): candidates in each frame, then the best path through them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from voxmood.analysis.front_end import Analyser
from voxmood.audio.voice_activity import MAX_PAUSE_SECONDS
from voxmood.numerics import compute_percentile

MIN_HZ, MAX_HZ, CANDIDATES = 75.0, 600.0, 4
INPUT_RATE, RATE, WINDOW, STEP, FFT_SIZE = 16000, 8000, 320, 80, 512  # the window holds three periods of MIN_HZ
STEP_SECONDS = STEP / RATE
MIN_LEVEL_DB = -70
# The method's standard settings, for a 10 ms step.
VOICING_THRESHOLD, SILENCE_THRESHOLD = 0.45, 0.03
OCTAVE_COST, OCTAVE_JUMP_COST, VOICING_CHANGE_COST = 0.01, 0.35, 0.14
_CHUNK_FRAMES, _CONTEXT_FRAMES, _BATCH_CHUNKS = 60, 15, 128  # paths are decoded in batches of overlapping chunks
_BLOCK_FRAMES = 512
_BIN_HZ = np.fft.rfftfreq(FFT_SIZE, 1 / RATE).astype(np.float32)
_HANN = np.hanning(WINDOW + 2)[1:-1].astype(np.float32)
_BANDS_HZ = [(50, 4000), (50, 500), (500, 1000), (1000, 2000), (2000, 4000), (300, 2500)]
_BAND_WEIGHTS = np.array([(low <= _BIN_HZ) & (high > _BIN_HZ) for low, high in _BANDS_HZ] + [_BIN_HZ], np.float32).T


class Tracks(NamedTuple):
    """Frame i is centred at (i * STEP + WINDOW / 2) / RATE seconds. Levels and ratios are in dB."""

    pitch_hz: np.ndarray  # NaN where unvoiced
    harmonicity: np.ndarray  # harmonics-to-noise ratio; NaN where unvoiced
    level: np.ndarray  # relative to the recording's 99th percentile
    vowel_level: np.ndarray  # 300 to 2,500 Hz, where syllables peak
    cepstral_peak: np.ndarray
    alpha_ratio: np.ndarray  # above 1 kHz to below it
    low_ratio: np.ndarray  # below 500 Hz to 500-1,000 Hz
    high_ratio: np.ndarray  # above 2 kHz to 1-2 kHz
    centroid_hz: np.ndarray


def _find_candidates(correlations: np.ndarray, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the (frames, CANDIDATES) frequencies and heights of the peaks in (frames, lags) `correlations`."""
    first, last = int(rate / MAX_HZ), int(rate / MIN_HZ) + 1
    before, centre, after = (correlations[:, first + shift : last + shift] for shift in (-1, 0, 1))
    frame, lag = np.nonzero((centre > before) & (centre >= after) & (centre > 0.2))
    left, peak, right = before[frame, lag], centre[frame, lag], after[frame, lag]
    offset = 0.5 * (left - right) / (left - 2 * peak + right).clip(max=-1e-9)  # the vertex of a parabola
    height, hertz = peak - 0.25 * (left - right) * offset, rate / (first + lag + offset)
    height = np.where(height > 1, 1 / height, height)  # the window correction overshoots on short events

    order = np.argsort(frame - 0.5 * (height + OCTAVE_COST * np.log2(hertz / MAX_HZ)))
    rank = np.arange(len(frame)) - np.searchsorted(frame, frame)
    kept = rank < CANDIDATES
    frequencies = np.full((len(correlations), CANDIDATES), MIN_HZ, np.float32)
    heights = np.full(frequencies.shape, -1, np.float32)
    frequencies[frame[kept], rank[kept]], heights[frame[kept], rank[kept]] = hertz[order[kept]], height[order[kept]]
    return frequencies, heights


def _select_candidates(frequencies: np.ndarray, heights: np.ndarray, amplitudes: np.ndarray) -> np.ndarray:
    """Return each frame's candidate index, or CANDIDATES if it is unvoiced. `amplitudes` are 1 at the loudest."""
    octaves = np.log2(frequencies / MAX_HZ)
    unvoiced = VOICING_THRESHOLD + (2 - amplitudes * (1 + VOICING_THRESHOLD) / SILENCE_THRESHOLD).clip(0)
    scores = np.column_stack([heights + OCTAVE_COST * octaves, unvoiced]).astype(np.float32)
    starts = np.arange(0, len(scores), _CHUNK_FRAMES)
    frames = (np.arange(-_CONTEXT_FRAMES, _CHUNK_FRAMES + _CONTEXT_FRAMES)[:, None] + starts).clip(0, len(scores) - 1)
    batches = np.split(frames, range(_BATCH_CHUNKS, len(starts), _BATCH_CHUNKS), axis=1)
    paths = np.hstack([_decode_viterbi(scores[batch].mT, octaves[batch].mT) for batch in batches])
    return paths[_CONTEXT_FRAMES:-_CONTEXT_FRAMES].T.ravel()[: len(scores)]


def _decode_viterbi(scores: np.ndarray, octaves: np.ndarray) -> np.ndarray:
    """Return the best (time, chunk) paths through (time, candidate, chunk) `scores`, vectorised over the chunks."""
    totals, octaves = np.ascontiguousarray(scores), np.ascontiguousarray(octaves)
    costs = np.full((len(totals) - 1, CANDIDATES + 1, *totals.shape[1:]), VOICING_CHANGE_COST, np.float32)
    jumps: np.ndarray = octaves[:-1, :, None] - octaves[1:, None]
    costs[:, :-1, :-1] = OCTAVE_JUMP_COST * np.abs(jumps, out=jumps)
    costs[:, -1, -1] = 0
    for previous, transitions, current in zip(totals[:-1, :, None], costs, totals[1:], strict=True):
        current += np.maximum.reduce(np.subtract(previous, transitions, out=transitions))
    path, chunks = [totals[-1].argmax(axis=0)], np.arange(totals.shape[2])
    for backpointers in costs.argmax(axis=1)[::-1]:  # `costs` now holds each transition's total score
        path.append(backpointers[path[-1], chunks])
    return np.array(path[::-1])


def _build_inverse_dft(size: int, lags: np.ndarray) -> np.ndarray:
    """Return the (bins, `lags`) part of a real inverse DFT of `size` points. For few lags it is faster than an FFT."""
    bins = np.arange(len(_BIN_HZ))
    return np.where((bins == 0) | (2 * bins == size), 1, 2)[:, None] * np.cos(2 * np.pi / size * np.outer(bins, lags))


@cache
def _build_transforms() -> tuple[np.ndarray, np.ndarray]:
    """Return the matrices from a spectrum to the window-corrected autocorrelation, and to the cepstrum."""
    # The lags are at twice RATE. That interpolates exactly, which a parabola alone cannot at 8 kHz.
    to_lags = _build_inverse_dft(2 * FFT_SIZE, np.arange(2 * int(RATE / MIN_HZ) + 4))
    window_lags = np.abs(np.fft.rfft(_HANN, FFT_SIZE)) ** 2 @ to_lags
    to_cepstrum = _build_inverse_dft(FFT_SIZE, np.arange(int(RATE / MAX_HZ), int(RATE / MIN_HZ) + 1))
    return (to_lags * window_lags[0] / window_lags).astype(np.float32), to_cepstrum.astype(np.float32)


def _measure_block(frames: np.ndarray) -> tuple[np.ndarray, ...]:
    to_lags, to_cepstrum = _build_transforms()
    padded = np.zeros((len(frames), FFT_SIZE), np.float32)
    np.subtract(frames, np.vecdot(frames, np.full(WINDOW, 1 / WINDOW, np.float32))[:, None], out=padded[:, :WINDOW])
    padded[:, :WINDOW] *= _HANN * FFT_SIZE
    parts = np.fft.rfft(padded, norm="forward").view(np.float32)  # without `norm`, NumPy uses double precision
    np.square(parts, out=parts)
    power = parts[:, ::2] + parts[:, 1::2]
    power += 1e-9 * power.mean(axis=1, keepdims=True) + 1e-20
    correlations = power @ to_lags
    correlations /= correlations[:, :1].copy()
    cepstrum = np.square(np.log(power / power[:, :1]) @ to_cepstrum) + 1e-6  # the ratio keeps silence exactly flat
    prominence = _to_db(cepstrum.max(axis=1) / cepstrum.mean(axis=1))
    return *_find_candidates(correlations, 2 * RATE), power @ _BAND_WEIGHTS, prominence


def _to_db(power_ratio: np.ndarray) -> np.ndarray:
    return 10 * np.log10(power_ratio)


def _generate_blocks(samples: np.ndarray) -> Iterator[np.ndarray]:
    """Yield blocks of peak-normalised frames at RATE, so that `samples` is never copied whole."""
    import soxr

    ratio, peak = INPUT_RATE // RATE, max(samples.max(), -samples.min(), 1e-20)
    frame_count = max(1, (len(samples) // ratio - WINDOW) // STEP + 1)
    for first in range(0, frame_count, _BLOCK_FRAMES):
        start, length = first * STEP, (min(_BLOCK_FRAMES, frame_count - first) - 1) * STEP + WINDOW
        margin = min(start, WINDOW)  # covers the resampler's transient
        block = samples[(start - margin) * ratio : (start + length + WINDOW) * ratio] / peak
        block = soxr.resample(block, INPUT_RATE, RATE, "MQ")[margin : margin + length]
        yield sliding_window_view(np.append(block, np.zeros(length - len(block), np.float32)), WINDOW)[::STEP]


def measure_tracks(samples: np.ndarray) -> Tracks:
    """Return the tracks of float32 `samples` at INPUT_RATE."""
    blocks = map(_measure_block, _generate_blocks(samples))
    frequencies, heights, band_powers, prominence = map(np.concatenate, zip(*blocks, strict=True))
    total, low, lower_middle, upper_middle, high, vowel, moment = band_powers.T
    reference = compute_percentile(total, 99)
    selected = _select_candidates(frequencies, heights, np.sqrt(total / reference))
    is_voiced, index = selected < CANDIDATES, (np.arange(len(selected)), selected % CANDIDATES)
    periodicity = np.where(is_voiced, heights[index], np.nan).clip(0.01, 0.9999)
    return Tracks(
        pitch_hz=np.where(is_voiced, frequencies[index], np.nan),
        harmonicity=_to_db(periodicity / (1 - periodicity)),
        level=_to_db(total / reference).clip(MIN_LEVEL_DB),
        vowel_level=_to_db(vowel / reference).clip(MIN_LEVEL_DB),
        cepstral_peak=prominence,
        alpha_ratio=_to_db((upper_middle + high) / (low + lower_middle)),
        low_ratio=_to_db(low / lower_middle),
        high_ratio=_to_db(high / upper_middle),
        centroid_hz=moment / total,
    )


def restore_pauses(tracks: Tracks, cuts: np.ndarray) -> list[Tracks]:
    """Split `tracks` into turns, and repeat the frame at each of `cuts` for the duration of the silence removed."""
    frames = np.round((cuts[:, 0] * RATE - WINDOW / 2) / STEP).astype(int)
    inside = (frames > 0) & (frames < len(tracks.level))  # the others are leading and trailing silence
    repeats = np.ones(len(tracks.level), int)
    np.add.at(repeats, frames[inside], np.round((cuts[inside, 1] - cuts[inside, 2]) / STEP_SECONDS).astype(int))
    edges = np.cumsum(repeats)[np.unique(frames[inside & (cuts[:, 2] > 0)])]
    return list(map(Tracks, *(np.split(np.repeat(track, repeats), edges) for track in tracks), strict=True))


def restore_detected_pauses(tracks: Tracks, cuts: np.ndarray, pauses: np.ndarray) -> list[Tracks]:
    """Split `tracks` into turns, in which each of `pauses` has its true duration, the minimum level and no pitch.

    The silence that was cut beside another speaker's turn stays cut.
    """
    (times, cut_seconds, turn_seconds), (starts, durations) = cuts.T, pauses.T
    kept_ends = np.concatenate([[-np.inf], starts + np.minimum(durations, MAX_PAUSE_SECONDS)])
    indices = np.searchsorted(starts, times)  # of the last pause that starts before each cut, from 1
    removed = np.where(times < kept_ends[indices], cut_seconds - turn_seconds, 0)
    ends = starts + durations - np.bincount(indices, removed, len(kept_ends))[1:]
    centres = (np.arange(len(tracks.level)) * STEP + WINDOW / 2) / RATE
    is_pause = np.searchsorted(starts, centres) > np.searchsorted(ends, centres)
    pitch_hz, level = np.where(is_pause, np.nan, tracks.pitch_hz), np.where(is_pause, MIN_LEVEL_DB, tracks.level)
    restored_cuts = np.column_stack([times, removed + turn_seconds, turn_seconds])
    return restore_pauses(tracks._replace(pitch_hz=pitch_hz, level=level), restored_cuts)


@dataclass(frozen=True)
class PitchTracks(Analyser[np.ndarray]):
    """A float32 matrix with a row for each field of `Tracks`."""

    name = "pitch"
    rate = INPUT_RATE
    is_quick = True

    def analyse(self, samples: np.ndarray, device: str) -> np.ndarray:
        return np.array(measure_tracks(samples), np.float32)

    def get_directory(self, vector_name: str, front_end_name: str) -> str:
        return f"tracks/{front_end_name}"
