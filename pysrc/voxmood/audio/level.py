"""The active speech level of ITU-T P.56, method B: the power of a signal while speech is present."""

import functools
import math

import numpy as np

_SMOOTHING_SECONDS, _HANGOVER_SECONDS, _MARGIN_DB = 0.03, 0.2, 15.9  # the standard's constants
_SHORT_TURN_SECONDS = 0.5
_STEP_SECONDS = 0.004  # the smoothing filters are slow enough to run on short means instead of samples
_STEPS_PER_BLOCK = 2048
# Thresholds are an octave apart, as in the standard, but relative to the signal's RMS instead of full scale, so that
# the result tracks any gain exactly. The level is never below the RMS, which sets the lowest threshold.
_THRESHOLDS = 2.0 ** np.arange(-3, 12)


def compute_active_level_db(samples: np.ndarray, rate: int) -> float | None:
    """Return the level in dBov (0 is a mean square of 1), ignoring any DC offset, or None if nothing is active."""
    step = max(1, round(rate * _STEP_SECONDS))
    if len(samples) < step:
        return None
    magnitudes, power = _compute_step_magnitudes(samples, step)
    if not 0 < power < math.inf:
        return None
    envelope = np.convolve(magnitudes, _build_smoothing_filter(step / rate))[: len(magnitudes)]
    _apply_hangover(envelope, round(_HANGOVER_SECONDS * rate / step) + 1)
    envelope.sort()
    thresholds = math.sqrt(power) * _THRESHOLDS
    active_counts = len(envelope) - np.searchsorted(envelope, thresholds.astype(envelope.dtype))

    previous = None
    for threshold, active_count in zip(thresholds.tolist(), active_counts.tolist(), strict=True):
        if not active_count:
            break
        level = 10 * math.log10(power * len(envelope) / active_count)
        excess = level - 20 * math.log10(threshold) - _MARGIN_DB
        if excess <= 0 and previous:
            return level + (previous[0] - level) * excess / (excess - previous[1])
        previous = level, excess
    # A short turn can end before the envelope has risen. All of it then counts as active.
    return 10 * math.log10(power) if len(samples) < _SHORT_TURN_SECONDS * rate else None


def _compute_step_magnitudes(samples: np.ndarray, step: int) -> tuple[np.ndarray, float]:
    """Return the mean magnitude of each complete run of `step` samples, and the overall mean square."""
    steps = samples[: len(samples) // step * step].reshape(-1, step)
    mean_weights = np.full(step, 1 / step, np.float32)
    offset = (steps @ mean_weights).sum() / len(steps)
    magnitudes, energy = np.empty(len(steps), np.float32), 0.0
    for start in range(0, len(steps), _STEPS_PER_BLOCK):
        block = steps[start : start + _STEPS_PER_BLOCK] - offset
        energy += float(np.vdot(block, block))
        magnitudes[start : start + _STEPS_PER_BLOCK] = np.abs(block, out=block) @ mean_weights
    return magnitudes, energy / steps.size


@functools.cache
def _build_smoothing_filter(step_seconds: float) -> np.ndarray:
    """Return the impulse response of two one-pole filters in series, truncated at 12 time constants."""
    pole = math.exp(-step_seconds / _SMOOTHING_SECONDS)
    lags = np.arange(round(12 * _SMOOTHING_SECONDS / step_seconds))
    return ((1 - pole) ** 2 * (lags + 1) * pole**lags).astype(np.float32)


def _apply_hangover(envelope: np.ndarray, width: int) -> None:
    """Replace each value, in place, by the maximum of the `width` values that end there. Each pass doubles the span."""
    span = 1
    while span < width:
        shift = min(span, width - span)
        current, delayed = envelope[shift:], envelope[:-shift]
        np.copyto(current, np.maximum(current, delayed))
        span += shift
