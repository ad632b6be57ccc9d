"""The runs of speech in a recording, by a simple threshold on short-time power, or by adaptive ones that suit noise.

Both compare the power with a local noise floor, and with a speech level that comes from loud frames only, so no
threshold depends on the amount of silence. docs/reference/methods.md describes the method.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from voxmood.audio.envelope import (
    MIN_LEVEL_SECONDS,
    estimate_speech_level,
    find_runs,
    merge_runs,
    split_frames,
    to_power_ratio,
)
from voxmood.numerics import compute_percentile

STEP_SECONDS, WINDOW_SECONDS = 0.0025, 0.0275
_NO_RUNS = np.empty((0, 2), int)
_MIN_THRESHOLD_DB, _MAX_THRESHOLD_DB = -30, -10  # relative to the speech level

# The simple threshold.
_SIMPLE_FLOOR_SECONDS, _ABOVE_FLOOR_DB = 1.5, 8  # speech is this far above the level that lasts for this long
_MIN_RUN_SECONDS = 0.05

# The adaptive thresholds. A frame is four steps, 10 ms, and durations are in frames.
_FRAME_STEPS = 4
_FRAME_SECONDS = _FRAME_STEPS * STEP_SECONDS
_BAND_EDGES = np.array([0, 1, 3, 6, 11, 16, 40])  # in a step's DCT coefficients, which are 200 Hz apart
_WHITE_DB = -40  # relative to the loudest frames: noise below this power in each coefficient is not whitened
_LOUD_DB, _NOISY_DB = -6, -35  # relative to the loudest frames: a loud frame, and the 5th percentile in noise
_CHANGE_FRAMES, _MAX_SUSTAINED_CHANGE_DB = 20, 6  # the upper quartile of the loud frames' change in level, at this lag
_MIN_INTERIOR_FRAMES = 500  # in which the background is measured
_NOISE_BLOCK_FRAMES, _NOISE_FRACTION = 5, 0.05
_MAX_DIP_DB = 6  # of a background, below its floor
_WINDOW_FRAMES, _BLOCK_FRAMES, _SYLLABLE_FRAMES, _FLOOR_FRAMES, _LOCAL_LEVEL_FRAMES = 3, 10, 15, 250, 300
_MIN_RUN_FRAMES, _MAX_GAP_FRAMES = 3, 4
_MAX_SPREAD_DB = 6  # frames within this range of the floor measure the background's spread
_EDGE_SPREADS, _MIN_EDGE_DB, _MAX_EDGE_DB = 3, 2.5, 6  # the lower threshold, above the floor
# Each run, and then each group of nearby runs, must reach an upper threshold. The fields are the largest gap within a
# group, the threshold in spreads above the floor, and its maximum relative to the speech level, in dB.
_PEAK_TESTS = (0, 6, -9), (30, 10, -4)
_MIN_PEAK_DB, _WEAKEST_PEAK_DB = 2, -25  # the upper threshold's minima: above the floor, and relative to the level
_MAX_LOCAL_DROP_DB = 20  # of a soft passage's speech level
_MASKED_FRAMES_PER_DB = np.array([-0.3, 0.6])  # speech rises and decays at about these rates
_DECAY_FRAMES, _DRY_DECAY_DB, _MAX_TAIL_FRAMES = 6, 16, 10  # each dB of decay that is missing adds a frame of tail


class SpeechRuns(NamedTuple):
    """Half-open (start, end) rows, in samples."""

    for_cuts: np.ndarray  # cuts leave a margin around each run, so the simple threshold suffices unless `is_noisy`
    for_timing: np.ndarray
    is_noisy: bool = False


def find_speech_runs(samples: np.ndarray, rate: int, version: int) -> SpeechRuns:
    """Find the speech in `samples` at `rate` Hz. `version` 1 uses only the simple threshold."""
    if len(samples) < rate * _MIN_RUN_SECONDS:
        return SpeechRuns(_NO_RUNS, _NO_RUNS)
    step, peak_index = round(rate * STEP_SECONDS), int(samples.argmax())
    size = _FRAME_STEPS * step
    step_powers = _compute_step_powers(split_frames(samples, step, peak_index))

    def find_simple_runs() -> np.ndarray:
        return peak_index % step + step * _apply_simple_threshold(step_powers)

    powers = step_powers[peak_index % size // step + _FRAME_STEPS // 2 :: _FRAME_STEPS]
    if version == 1 or not (peak := _measure_syllable_peak(powers)):
        return SpeechRuns(runs := find_simple_runs(), runs)
    # The background is measured between the loud frames, so that silence at the ends has no effect. A short utterance
    # may have no pause there.
    first, last = np.flatnonzero(powers > peak * to_power_ratio(_LOUD_DB))[[0, -1]]
    margin = max(0, _MIN_INTERIOR_FRAMES - (last - first)) // 2
    interior = slice(max(0, first - margin), last + margin + 1)
    if is_noisy := compute_percentile(powers[interior], 5) > peak * to_power_ratio(_NOISY_DB):
        bands = _compute_band_powers(split_frames(samples, size, peak_index))
        noise = _estimate_noise_spectrum(bands[interior]) / np.diff(_BAND_EDGES) / peak / size
        weights = (1 / size / (noise + to_power_ratio(_WHITE_DB))).astype(np.float32)
        powers = _compute_moving_mean(bands @ weights, _WINDOW_FRAMES)
    runs = peak_index % size + size * _apply_adaptive_thresholds(powers / peak + 1e-9, interior)
    runs = runs.round().astype(int).clip(0, len(samples))
    return SpeechRuns(runs if is_noisy else find_simple_runs(), runs, is_noisy)


def _compute_step_powers(steps: np.ndarray) -> np.ndarray:
    """Return the power of the window that is centred on each row of `steps`, without any DC offset."""
    from scipy import ndimage

    means, mean_squares = (
        ndimage.uniform_filter1d(sums.astype(float) / steps.shape[1], _to_steps(WINDOW_SECONDS), mode="constant")
        for sums in (steps @ np.ones(steps.shape[1], np.float32), np.vecdot(steps, steps))
    )
    return (mean_squares - means**2).clip(0)


def _apply_simple_threshold(powers: np.ndarray) -> np.ndarray:
    """Return the runs of speech, in steps. Anything near the speech level counts, so a steady vowel is never noise."""
    from scipy import ndimage

    level = estimate_speech_level(powers, STEP_SECONDS)
    floor = ndimage.grey_opening(_compute_moving_mean(powers, _to_steps(0.1)), _to_steps(_SIMPLE_FLOOR_SECONDS))
    limits = level * to_power_ratio(_MIN_THRESHOLD_DB), level * to_power_ratio(_MAX_THRESHOLD_DB)
    runs = find_runs(powers > (floor * to_power_ratio(_ABOVE_FLOOR_DB)).clip(*limits))
    return runs[runs[:, 1] - runs[:, 0] >= _to_steps(_MIN_RUN_SECONDS)]


def _measure_syllable_peak(powers: np.ndarray) -> float:
    """Return the power that the loudest frames exceed, or 0 for a sustained sound, a fragment or invalid samples."""
    count = round(MIN_LEVEL_SECONDS / _FRAME_SECONDS)
    if len(powers) < 2 * count or not 0 < (peak := np.partition(powers, -count)[-count]) <= powers.max() < np.inf:
        return 0
    loud = np.flatnonzero(powers > peak / 2)  # even at a low SNR, these are not background
    ratios = powers.take(loud + _CHANGE_FRAMES, mode="clip").clip(peak * 1e-9) / powers[loud]
    change = compute_percentile(np.maximum(ratios, 1 / ratios), 75)
    return float(peak) if change > to_power_ratio(_MAX_SUSTAINED_CHANGE_DB) else 0


@cache
def _build_transforms(step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first columns of an orthonormal DCT of `step` points, and a matrix that sums a frame's bands."""
    orders = np.arange(_BAND_EDGES[-2])
    basis = np.cos(np.pi / step * np.outer(np.arange(step) + 0.5, orders)) * np.sqrt(np.where(orders, 2, 1) / step)
    to_bands = np.eye(len(_BAND_EDGES) - 1)[np.searchsorted(_BAND_EDGES, orders, "right") - 1]
    to_bands[:, -1] = -1  # the last band is the total power less the others
    return basis.astype(np.float32), np.tile(to_bands, (_FRAME_STEPS, 1)).astype(np.float32)


def _compute_band_powers(frames: np.ndarray) -> np.ndarray:
    """Return the (frames, bands) powers, without any DC offset. A truncated DCT is much faster than an FFT."""
    step = frames.shape[1] // _FRAME_STEPS
    basis, to_bands = _build_transforms(step)
    bands = np.empty((len(frames), to_bands.shape[1]), np.float32)
    for start in range(0, len(frames), 512):  # in blocks that fit the CPU's cache
        block, powers = frames[start : start + 512], bands[start : start + 512]
        coefficients = (block.reshape(-1, step) @ basis).reshape(len(block), -1)
        offsets = coefficients[:, :: basis.shape[1]] @ np.ones(_FRAME_STEPS, np.float32)
        np.matmul(np.square(coefficients, out=coefficients), to_bands, out=powers)
        powers[:, 0] -= offsets**2 / _FRAME_STEPS
        powers[:, -1] += np.vecdot(block, block)
    return np.maximum(bands, 0, out=bands)


def _estimate_noise_spectrum(bands: np.ndarray) -> np.ndarray:
    """Return the mean of the (frames, bands) powers over their quietest blocks."""
    size = _NOISE_BLOCK_FRAMES
    means = np.full(size, 1 / size, np.float32) @ bands[: len(bands) // size * size].reshape(-1, size, bands.shape[1])
    return means[means.sum(axis=1).argsort()[: 1 + int(_NOISE_FRACTION * len(means))]].mean(axis=0)


def _apply_adaptive_thresholds(powers: np.ndarray, interior: slice) -> np.ndarray:
    """Return the runs of speech, in fractional frames: those above a lower threshold that reach an upper one.

    Both thresholds rise with the spread of the background in the frames `interior`. It is small for stationary noise,
    and large for babble.
    """
    from scipy import ndimage

    # Fluent speech has no pause that shows the floor, but it has brief dips, which a background would fill.
    sustained = np.minimum(_compute_moving_mean(powers, _BLOCK_FRAMES), powers * to_power_ratio(_MAX_DIP_DB))
    floor = ndimage.grey_opening(sustained, _FLOOR_FRAMES)
    excess, smoothed = (powers - floor).clip(0), _compute_moving_mean(powers, _SYLLABLE_FRAMES)
    if not (level := estimate_speech_level(excess, _FRAME_SECONDS)):
        return _NO_RUNS
    ratios = smoothed[interior] / floor[interior]
    ratios = ratios[ratios < to_power_ratio(_MAX_SPREAD_DB)]
    spread_db = 10 * np.log10(compute_percentile(ratios, 50)) if len(ratios) else _MAX_SPREAD_DB
    edge_ratio = to_power_ratio(min(max(_EDGE_SPREADS * spread_db, _MIN_EDGE_DB), _MAX_EDGE_DB))

    local_level = ndimage.maximum_filter1d(smoothed, _LOCAL_LEVEL_FRAMES)
    lowest = local_level.clip(level * to_power_ratio(-_MAX_LOCAL_DROP_DB), level) * to_power_ratio(_MIN_THRESHOLD_DB)
    lower = np.maximum(np.minimum(floor * edge_ratio, floor + level * to_power_ratio(_MAX_THRESHOLD_DB)), lowest)

    runs = find_runs(powers > lower)
    runs = merge_runs(runs[runs[:, 1] - runs[:, 0] >= _MIN_RUN_FRAMES], _MAX_GAP_FRAMES)
    for max_gap, spread_count, max_peak_db in _PEAK_TESTS:
        peak_ratio = to_power_ratio(max(spread_count * spread_db, _MIN_PEAK_DB))
        upper = np.minimum(floor * peak_ratio, floor + level * to_power_ratio(max_peak_db))
        groups = merge_runs(runs, max_gap)
        peaks = np.flatnonzero(smoothed > np.maximum(upper, level * to_power_ratio(_WEAKEST_PEAK_DB)))
        (group_starts, group_ends), run_ends = groups.T, runs[:, 1]
        has_peak = np.searchsorted(peaks, group_ends) > np.searchsorted(peaks, group_starts)
        runs = runs[has_peak[np.searchsorted(group_ends, run_ends)]]
    # Noise masks the weak edges of a run, and reverberation extends its end. Both would bias every pause's duration.
    inner_edges = runs - [0, 1]
    corrected = runs + 10 * np.log10(lower[inner_edges] / lowest[inner_edges]) * _MASKED_FRAMES_PER_DB
    starts, ends = runs[:, 0], corrected[:, 1]
    corrected[:, 1] = np.maximum(ends - _estimate_tail_frames(excess, level), starts + _MIN_RUN_FRAMES)
    return merge_runs(corrected, 0)


def _estimate_tail_frames(powers: np.ndarray, level: float) -> float:
    """Return the frames by which reverberation delays the end of a run, from the fastest decays near `level`."""
    start_powers, end_powers = powers[:-_DECAY_FRAMES], powers[_DECAY_FRAMES:]
    is_loud = start_powers > level * to_power_ratio(_LOUD_DB)
    ratio = compute_percentile(end_powers[is_loud] / start_powers[is_loud], 5) if is_loud.any() else 0
    return min(max(_DRY_DECAY_DB + 10 * np.log10(ratio + 1e-9), 0), _MAX_TAIL_FRAMES)


def _compute_moving_mean(values: np.ndarray, size: int) -> np.ndarray:
    from scipy import ndimage

    return ndimage.uniform_filter1d(values, size, output=float)


def _to_steps(seconds: float) -> int:
    return round(seconds / STEP_SECONDS)
