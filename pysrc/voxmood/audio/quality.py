"""Gain-invariant quality measures, and rejection of noise, hum and tones, which an energy VAD accepts as speech.

Running speech is non-stationary. A sustained vowel may be stationary, but its harmonics fluctuate in frequency,
whereas a machine's spectral lines are fixed and noise has none.
"""

import functools
import hashlib
import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from voxmood.errors import UnusableError
from voxmood.numerics import compute_percentile

_FRAME_SECONDS = 0.064  # three periods of mains hum, so that hum appears stationary
_KAISER_BETA = 9  # side lobes 66 dB down
_BAND_BINS, _BAND_HZ = 16, 250.0
_SPEECH_BANDS = slice(1, 16)  # 250 to 4000 Hz
_PAUSE_DB = 16  # frames this far below the active level are pauses
_MIN_SAMPLED_FRAMES, _MAX_SAMPLED_FRAMES = 20, 512
_MIN_TESTED_FRAMES, _MAX_TESTED_FRAMES = 13, 64  # a shorter signal may be one syllable, and is accepted untested
_MIN_CHANGE_DB = 4.5  # stationary noise reaches about 4 dB by chance
_CELL_HZ, _MAX_HARMONIC_HZ = 16, 4000  # resolution and upper limit of the median-filtered spectrum
_VALLEY_HZ = 80  # search radius for the minimum beside a harmonic
_DECAY_LAG_SECONDS = 0.06
_DECAY_RANGE_DB = 15  # a drop in level counts if it starts within this range of the speech level
_MIN_DROPS = 100  # with fewer, their 97th percentile is unreliable
_MAX_SUSTAINED_IQR_DB = 6  # of a band's level: about 3 dB in sustained vowels, and over 8 dB in sentences
_MIN_VOWEL_KURTOSIS = 1.4  # a sinusoid's is 1.5, and a square wave's 1
_CLIPPING_SAMPLE_COUNT = 1 << 14
_TAIL_FRACTIONS = np.geomspace(0.002, 0.9, 64)  # the candidates for the clipped fraction of one polarity
_MIN_PLATEAU_WIDTH = 0.002  # relative to its amplitude


@dataclass(frozen=True)
class AudioQuality:
    seconds: float
    speech_seconds: float  # active time by P.56, which bridges pauses of up to 0.2 s
    bandwidth_hz: float  # the spectrum's upper edge, or the Nyquist frequency if it has none
    clipped_fraction: float  # estimated fraction of the speech samples that are clipped
    fingerprint: str
    speech_to_noise_db: float = math.nan  # this field and the next come from `measure_acoustics`
    decay_seconds: float = math.nan


def inspect_audio(samples: np.ndarray, rate: int, level_db: float | None) -> AudioQuality:
    """Measure speech whose active level is `level_db`. Raise `UnusableError` if `samples` contains no speech."""
    if not len(samples) or (samples[0] == samples[-1] and samples.min() == samples.max()):
        raise UnusableError("digital silence; check the microphone, the channel and the segment's times")
    if level_db is None:
        raise UnusableError("no speech, only clicks or a fragment; check the recording and its times")
    size = min(round(rate * _FRAME_SECONDS), len(samples))
    frames = samples[: len(samples) // size * size].reshape(-1, size)
    means = frames @ np.full(size, 1 / size, np.float32)
    mean_squares = np.vecdot(frames, frames) / size
    powers = np.maximum(mean_squares - means**2, 0)
    level = 10 ** (level_db / 10)
    active = np.flatnonzero(powers >= min(level, powers.max()) * 10 ** (-_PAUSE_DB / 10))

    sampled_indices = _sample_by_power(powers, active)
    sampled_frames = frames[sampled_indices]
    sampled_frames -= means[sampled_indices, None]
    bands = _compute_band_powers(sampled_frames, level, rate)
    if len(active) >= _MIN_TESTED_FRAMES and not (
        _is_nonstationary(bands[:, _SPEECH_BANDS]) or _has_fluctuating_harmonics(_select_excerpt(frames, active), rate)
    ):
        raise UnusableError("no speech, only steady noise, hum or a tone; check the microphone and channel")
    clipped_fraction = _estimate_clipped_fraction(frames, active, _is_sustained(bands))
    seconds = len(samples) / rate
    activity = (float(mean_squares.sum()) / len(frames) - (float(means.sum()) / len(frames)) ** 2) / level
    speech_seconds, bandwidth_hz = seconds * min(max(activity, 0.0), 1.0), _estimate_bandwidth(bands.sum(axis=0), rate)
    return AudioQuality(seconds, speech_seconds, bandwidth_hz, clipped_fraction, _compute_fingerprint(samples))


def measure_acoustics(log_energy: np.ndarray, shift: float) -> tuple[float, float]:
    """Return the speech-to-noise ratio in dB and the decay time in seconds, from frames `shift` seconds apart.

    The decay time extrapolates the level's fastest drops to 60 dB, and grows with reverberation. Both measures need
    pauses and syllables: even a clean sustained vowel measures as noisy and reverberant.
    """
    relative_energy = log_energy - log_energy.max()
    powers, decibels = np.exp(relative_energy), 10 / math.log(10) * relative_energy
    level = float(powers @ decibels / powers.sum())  # weighted by power, so that silence barely lowers it
    lag = max(1, round(_DECAY_LAG_SECONDS / shift))
    drops = (decibels[:-lag] - decibels[lag:])[decibels[:-lag] > level - _DECAY_RANGE_DB]
    decay_seconds = 60 * lag * shift / max(compute_percentile(drops, 97), 1) if len(drops) >= _MIN_DROPS else math.nan
    return level - compute_percentile(decibels, 5), decay_seconds


def _sample_by_power(powers: np.ndarray, active: np.ndarray) -> np.ndarray:
    """Return a bounded subset of the `active` frame indices, evenly spaced in the rank of their `powers`."""
    # Onset and offset frames are excluded: they would make even a tone appear non-stationary.
    interior = active[1:-1][active[2:] - active[:-2] == 2]
    candidates = interior if len(interior) >= _MIN_TESTED_FRAMES - 2 else active
    count = min(len(candidates), max(_MIN_SAMPLED_FRAMES, min(len(candidates) // 8, _MAX_SAMPLED_FRAMES)))
    ranks = np.arange(1, count + 1) * len(candidates) // count - 1
    return candidates[powers[candidates].argsort()[ranks]]


def _select_excerpt(frames: np.ndarray, active: np.ndarray) -> np.ndarray:
    """Return the samples of the few seconds with the most `active` frames, without the onset and offset frames."""
    ends = np.searchsorted(active, active + _MAX_TESTED_FRAMES)
    first = np.argmax(ends - np.arange(len(active)))
    indices = active[first : ends[first]]
    if len(indices) < _MIN_TESTED_FRAMES:
        indices = active[:_MIN_TESTED_FRAMES]
    return frames[indices[0] + 1 : indices[-1]][:_MAX_TESTED_FRAMES].reshape(-1)


@functools.lru_cache(maxsize=8)
def _build_window(size: int) -> np.ndarray:
    return np.kaiser(size, _KAISER_BETA).astype(np.float32)


def _compute_band_powers(frames: np.ndarray, level: float, rate: int) -> np.ndarray:
    """Return (frames, bands) powers relative to the power `level`. Overwrites `frames`."""
    frames *= _build_window(frames.shape[1]) * level**-0.5
    spectra = np.fft.rfft(frames, round(rate * _FRAME_SECONDS), norm="ortho")
    band_count = spectra.shape[1] // _BAND_BINS
    components = spectra[:, : band_count * _BAND_BINS].view(np.float32).reshape(len(frames), band_count, -1)
    return np.vecdot(components, components) + 1e-20


def _is_nonstationary(bands: np.ndarray) -> bool:
    """Return whether the loudest frames exceed the median one in any adjacent pair of the (frames, bands) powers."""
    # The floor masks rounding noise in empty bands. Using the second loudest frame ignores a single click.
    pair_sums: np.ndarray = bands[:, :-1] + bands[:, 1:]
    pairs = np.sort(pair_sums, axis=0) + 1e-6 * bands.max()
    return bool((pairs[-2] > 10 ** (_MIN_CHANGE_DB / 10) * pairs[len(pairs) // 2]).any())


def _has_fluctuating_harmonics(samples: np.ndarray, rate: int) -> bool:
    """Return whether two or more peaks of the long-term spectrum survive a median filter, which removes fixed lines."""
    power = np.abs(np.fft.rfft((samples - samples.mean()) * np.kaiser(len(samples), _KAISER_BETA))) ** 2
    bin_hz = rate / len(samples)
    cell_bins = max(15, round(_CELL_HZ / bin_hz))  # a fixed line covers 6 bins: less than half of a cell
    cell_count = min(len(power), int(_MAX_HARMONIC_HZ / bin_hz)) // cell_bins
    medians = np.median(power[: cell_count * cell_bins].reshape(cell_count, cell_bins), axis=1)
    envelope = 10 * np.log10(medians + 1e-8 * power.max() + 1e-300)

    radius = max(2, round(_VALLEY_HZ / (cell_bins * bin_hz)))
    windows = sliding_window_view(np.pad(envelope, radius, "edge"), 2 * radius + 1)
    is_peak = envelope >= windows[:, radius - 1 : radius + 2].max(axis=1)
    valley = np.maximum(windows[:, :radius].min(axis=1), windows[:, radius + 1 :].min(axis=1))
    min_prominence_db = 3.5 + 29 / np.sqrt(cell_bins)  # the ripple of noise falls as each median covers more bins
    return bool(np.count_nonzero(is_peak & (envelope - valley > min_prominence_db)) >= 2)


def _estimate_bandwidth(spectrum: np.ndarray, rate: int) -> float:
    """Return the lowest frequency, from 2500 Hz, above which the band powers in `spectrum` are negligible.

    Soft voices roll off by 65 dB naturally, and quiet recordings reach their noise floor by 55 dB. So an edge is
    either 72 dB below the peak, or 45 dB below it and after a 28 dB step.
    """
    decibels = 10 * np.log10(spectrum / spectrum.max())
    levels, tail_maxima = decibels.tolist(), np.maximum.accumulate(decibels[::-1])[::-1].tolist()
    for band, tail_db in enumerate(tail_maxima[10:], 10):
        if tail_db < -72 or (tail_db < -45 and tail_db < sum(levels[band - 6 : band - 2]) / 4 - 28):
            return band * _BAND_HZ
    return rate / 2


def _is_sustained(bands: np.ndarray) -> bool:
    """Return whether the (frames, bands) powers below 3 kHz vary as little as a sustained vowel's."""
    ordered, quarter = np.sort(bands[:, :12], axis=0), len(bands) // 4
    ratios: np.ndarray = ordered[-1 - quarter] / ordered[quarter]
    return compute_percentile(ratios, 50) < 10 ** (_MAX_SUSTAINED_IQR_DB / 10)


def _estimate_clipped_fraction(frames: np.ndarray, active: np.ndarray, is_sustained: bool) -> float:
    """Return the fraction of the samples of the `active` frames that lie on a plateau, of either polarity."""
    indices = active[:: 1 + len(active) // _MAX_SAMPLED_FRAMES]
    ordered = np.sort(frames[indices, :: 1 + len(indices) * frames.shape[1] // _CLIPPING_SAMPLE_COUNT], axis=None)
    gaps = np.diff(ordered)
    resolution = float(gaps.min(where=gaps > 0, initial=np.inf))
    ordered -= ordered.mean()
    # Heavy clipping also steadies the spectrum, but no vowel is squarer than a sinusoid.
    squares = np.square(ordered, dtype=float)
    is_sustained = is_sustained and len(squares) * (squares @ squares) > _MIN_VOWEL_KURTOSIS * squares.sum() ** 2
    counts = (_count_plateau_samples(side, resolution, is_sustained) for side in (ordered, -ordered[::-1]))
    return sum(counts) / len(ordered)


def _count_plateau_samples(ordered: np.ndarray, resolution: float, is_sustained: bool) -> float:
    """Return the excess of samples in the top amplitude band of `ordered`, if it is much denser than the band below.

    The density of speech falls with amplitude, but clipping moves a tail onto a plateau, which resampling and lossy
    coding only widen. So tails of every size are tried, each without its overshoot. The smooth, equal peaks of a
    sustained vowel also pile up: a sinusoid's top band is 2.7 times as dense as the next two, so it needs a higher
    ratio. `resolution` is the quantisation step, below which a band could be empty.
    """
    min_ratio, lower_width, overshoot = (5, 2, 0.1) if is_sustained else (2, 1, 0.2)
    tail_sizes = np.ceil(len(ordered) * _TAIL_FRACTIONS).astype(int)
    tops = ordered[-1 - (overshoot * tail_sizes).astype(int)]
    min_widths = np.minimum(tops / 4, np.maximum(_MIN_PLATEAU_WIDTH * tops, 1.01 * resolution))
    widths = np.maximum(tops - ordered[-tail_sizes], min_widths)
    lower_edges = tops - (1 + lower_width) * widths
    starts, lower_starts = ordered.searchsorted(tops - widths), ordered.searchsorted(lower_edges)
    counts, expected = len(ordered) - starts, (starts - lower_starts) / lower_width
    is_plateau = (lower_edges > 0) & (counts > min_ratio * expected + 3 * np.sqrt(counts))  # 3 standard errors
    excess: np.ndarray = counts - expected
    return float(excess.max(where=is_plateau, initial=0))


def _compute_fingerprint(samples: np.ndarray) -> str:
    """Hash the length, and the sign of the waveform's slope at evenly spaced points."""
    step = 1 + len(samples) // (1 << 13)
    slope_signs = np.packbits(samples[1::step] > samples[:-1:step])
    return hashlib.blake2b(b"%d %b" % (len(samples), slope_signs.tobytes()), digest_size=8).hexdigest()
