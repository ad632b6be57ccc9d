"""Attenuation of short loud events, such as a door, a cough or a shout.

Most thresholds of the analysis are relative to the loudest frames, so one such event would otherwise set them all.
"""

import numpy as np

from voxmood.audio.envelope import estimate_speech_level, find_runs, merge_runs, split_frames, to_power_ratio
from voxmood.numerics import compute_percentile

_FRAME_SECONDS, _WINDOW_FRAMES = 0.01, 5
_EVENT_DB = 14  # an event's peak, above the speech level of the rest. Stressed syllables stay below it
_MAX_EVENT_FRAMES, _MAX_GAP_FRAMES = 150, 15  # of all events together; and within one
_MAX_TAIL_FRAMES, _RISE_DB = 100, 4  # an event ends where its decay gives way to a rise
# The rest must be speech, or the event is itself the utterance: it lasts longer, and stands above its own background.
_MIN_SPEECH_FRAMES, _MIN_SPEECH_RATIO, _SPEECH_RANGE_DB = 250, 4, 10
_MIN_SPEECH_TO_NOISE_DB = 19  # babble and modulated noise seldom stand this far above their own 5th percentile
# An impulse is too brief to be an utterance, so the rest need only differ from stationary noise.
_MAX_IMPULSE_FRAMES, _IMPULSE_RANGE_DB, _IMPULSE_SPEECH_TO_NOISE_DB = 25, 15, 8


def attenuate_loud_events(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return a copy of `samples` with each event at the level of its surroundings, or `samples` itself if it has none.

    An event in a pause thus becomes part of the pause, and one during speech leaves no gap.
    """
    from scipy import ndimage

    size = round(rate * _FRAME_SECONDS)
    if len(samples) < size * _MIN_SPEECH_FRAMES:
        return samples
    first = int(samples.argmax()) % size
    frames = split_frames(samples, size, first)
    with np.errstate(all="ignore"):
        means = frames @ np.full(size, 1 / size, np.float32)
        powers = np.maximum(np.vecdot(frames, frames) / size - means**2, 0)
    if not 0 < powers.max() < np.inf:
        return samples
    envelope = np.maximum(ndimage.uniform_filter1d(powers, _WINDOW_FRAMES, output=float), 1e-12 * powers.max())
    if not (events := _find_events(envelope)):
        return samples
    samples, offset = samples.copy(), np.median(means[powers > 0])
    peaks = np.maximum(ndimage.maximum_filter1d(powers, 3), envelope)  # so that the gain has fallen before an onset
    for start, end in events:
        targets = np.geomspace(envelope[start], envelope[end - 1], end - start)
        event_peaks: np.ndarray = peaks[start:end]
        gains = np.sqrt(targets / event_peaks).clip(max=1)
        event = samples[first + start * size : first + end * size]
        event[:] = offset + (event - offset) * np.interp(np.arange(len(event)) / size - 0.5, range(len(gains)), gains)
    return samples


def _find_events(envelope: np.ndarray) -> list[tuple[int, int]]:
    """Return the half-open frame range of each event in the power `envelope`, with its onset and its decay."""
    kept_count = len(envelope) - min(_MAX_EVENT_FRAMES, len(envelope) // (1 + _MIN_SPEECH_RATIO))
    lower_level = estimate_speech_level(np.sort(envelope)[:kept_count], _FRAME_SECONDS)  # without any event's frames
    if not (is_candidate := envelope > lower_level * to_power_ratio(_EVENT_DB)).any():
        return []
    rest, candidates = envelope.copy(), []
    for start, end in merge_runs(find_runs(is_candidate), _MAX_GAP_FRAMES).tolist():
        before, after = envelope[start::-1], envelope[end - 1 :]
        candidates.append((start - _measure_tail(before, lower_level), end + _measure_tail(after, lower_level)))
        rest[slice(*candidates[-1])] = 0
    level = estimate_speech_level(rest, _FRAME_SECONDS)
    speech_count = np.count_nonzero(rest > level * to_power_ratio(-_SPEECH_RANGE_DB))
    if speech_count < max(_MIN_SPEECH_FRAMES, _MIN_SPEECH_RATIO * int(is_candidate.sum())):
        return []
    background = rest[rest > 1e-9 * level]  # without the events and digital silence
    is_impulse = np.count_nonzero(envelope > envelope.max() * to_power_ratio(-_IMPULSE_RANGE_DB)) <= _MAX_IMPULSE_FRAMES
    min_ratio_db = _IMPULSE_SPEECH_TO_NOISE_DB if is_impulse else _MIN_SPEECH_TO_NOISE_DB
    if level < compute_percentile(background, 5) * to_power_ratio(min_ratio_db):
        return []
    return [(start, end) for start, end in candidates if envelope[start:end].max() > level * to_power_ratio(_EVENT_DB)]


def _measure_tail(envelope: np.ndarray, level: float) -> int:
    """Return the index of the minimum of `envelope` before its first rise from below `level`."""
    envelope = envelope[:_MAX_TAIL_FRAMES]
    minima = np.minimum.accumulate(envelope)
    has_risen = (minima < level) & (envelope > minima * to_power_ratio(_RISE_DB))
    return int(envelope[: np.append(has_risen, True).argmax()].argmin())
