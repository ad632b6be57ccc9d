"""Kaldi's MFCCs, computed on blocks of frames."""

import functools

import numpy as np

from voxmood.analysis.options import MfccOptions

_INT16_SCALE = 32768.0
_LOG_FLOOR = float(np.finfo(np.float32).eps)
_BLOCK_VALUES = 1 << 18
_FILTERS_PER_GROUP = 8


def compute_mfcc(samples: np.ndarray, options: MfccOptions, gain: float = 1.0) -> np.ndarray:
    """Return float32 (frames, cepstra), as Kaldi computes them for `gain * samples` on the 16-bit scale."""
    length, shift, fft_size = options.window_samples, options.shift_samples, options.fft_size
    window, filter_groups, dct = _build_tables(options)
    if options.snip_edges:
        first_sample, frame_count = 0, max(0, 1 + (len(samples) - length) // shift)
    else:
        first_sample, frame_count = shift // 2 - length // 2, (len(samples) + shift // 2) // shift
    mfcc = np.empty((frame_count, options.num_ceps), np.float32)
    # The length seeds the dither, because it is independent of the gain and of the container.
    rng = np.random.default_rng(len(samples)) if options.dither else None
    block_frames = max(1, _BLOCK_VALUES // fft_size)
    padded = np.empty((min(block_frames, frame_count), fft_size), np.float32)
    padded[:, length:] = 0

    for start in range(0, frame_count, block_frames):
        rows = mfcc[start : start + block_frames]
        span = _slice_with_reflection(samples, first_sample + start * shift, (len(rows) - 1) * shift + length)
        signal = np.multiply(span, gain * _INT16_SCALE, dtype=np.float32)
        if rng:
            signal += options.dither * rng.standard_normal(len(signal), np.float32)
        frames = padded[: len(rows)]
        energy = _window_frames(signal, window, options, frames[:, :length])
        # Without a norm, NumPy transforms float32 in double precision. The filters undo the scaling.
        components = np.fft.rfft(frames, norm="forward").view(np.float32)
        np.square(components, out=components)
        mel = np.concatenate([components[:, bins] @ weights for bins, weights in filter_groups], axis=1)
        np.matmul(np.log(np.maximum(mel, _LOG_FLOOR)), dct, out=rows)
        if options.use_energy:
            rows[:, 0] = np.log(np.maximum(energy, max(_LOG_FLOOR, options.energy_floor)))
    return mfcc


def _slice_with_reflection(samples: np.ndarray, start: int, count: int) -> np.ndarray:
    """Return `count` samples from index `start`, reflecting the signal at both ends."""
    if start >= 0 and start + count <= len(samples):
        return samples[start : start + count]
    period, end = 2 * len(samples), start + count
    outside = (np.arange(start, min(end, 0)) % period, np.arange(max(start, len(samples)), end) % period)
    before, after = (samples[np.minimum(indices, period - 1 - indices)] for indices in outside)
    return np.concatenate([before, samples[max(start, 0) : max(end, 0)], after])


def _window_frames(signal: np.ndarray, window: np.ndarray, options: MfccOptions, out: np.ndarray) -> np.ndarray:
    """Write the centred, pre-emphasised and windowed frames of `signal` to `out`, and return their energies."""
    length, preemphasis, strides = out.shape[1], options.preemphasis_coefficient, (options.shift_samples * 4, 4)
    frames, means = np.ndarray(out.shape, np.float32, signal, strides=strides), np.zeros(len(out), np.float32)
    energy = np.vecdot(frames, frames)
    if options.remove_dc_offset:
        means = np.vecdot(frames, np.ones(length, np.float32)) / length
        energy -= (offset_energy := length * means**2)
        if len(cancelled := np.flatnonzero(energy < 0.25 * offset_energy)):  # catastrophic cancellation
            energy[cancelled] = np.square(frames[cancelled] - means[cancelled, None]).sum(axis=1)
    # Frames overlap, so the signal is pre-emphasised once. A frame's first sample then uses itself as its predecessor.
    emphasised = signal.copy()
    emphasised[1:] -= preemphasis * signal[:-1]
    emphasised_frames = np.ndarray(out.shape, np.float32, emphasised, strides=strides)
    with np.errstate():
        np.setbufsize(128)  # otherwise NumPy copies the rows into longer buffers, which doubles the time
        np.subtract(emphasised_frames, (1 - preemphasis) * means[:, None], out=out)
        out[:, 0] = (1 - preemphasis) * (frames[:, 0] - means)
        out *= window
    return energy if options.raw_energy else np.vecdot(out, out)


@functools.lru_cache(maxsize=8)
def _build_tables(options: MfccOptions) -> tuple[np.ndarray, list[tuple[slice, np.ndarray]], np.ndarray]:
    """Return the window, groups of mel filters as (non-zero bins, weights), and the DCT matrix."""
    # Repeating each weight for a bin's real and imaginary parts sums their squares within the matrix product.
    filters = np.repeat(_build_mel_filters(options).T, 2, axis=1).astype(np.float32) * options.fft_size**2
    groups = []
    for group in np.split(filters, range(_FILTERS_PER_GROUP, len(filters), _FILTERS_PER_GROUP)):
        first, last = np.flatnonzero(group.any(axis=0))[[0, -1]]
        groups.append((slice(first, last + 1), group[:, first : last + 1].T.copy()))
    return _build_window(options).astype(np.float32), groups, build_liftered_dct(options).astype(np.float32)


def _build_window(options: MfccOptions) -> np.ndarray:
    phase = np.linspace(0, 2 * np.pi, options.window_samples)
    hann, blackman = 0.5 - 0.5 * np.cos(phase), options.blackman_coeff
    return {
        "povey": hann**0.85,
        "hanning": hann,
        "hamming": 0.54 - 0.46 * np.cos(phase),
        "rectangular": np.ones_like(phase),
        "sine": np.sin(phase / 2),
        "blackman": blackman - 0.5 * np.cos(phase) + (0.5 - blackman) * np.cos(2 * phase),
    }[options.window_type]


def _build_mel_filters(options: MfccOptions) -> np.ndarray:
    """Return (FFT bins, filters) weights: triangles of height 1 on the mel scale."""
    bins = np.log1p(np.fft.rfftfreq(options.fft_size, 1 / options.sample_frequency) / 700)
    edges = np.log1p(np.array(options.mel_edges_hz) / 700)
    filters = np.maximum(0, 1 - np.abs(bins[:, None] - edges[1:-1]) / (edges[1] - edges[0]))
    filters[-1] = 0
    return filters


def build_liftered_dct(options: MfccOptions) -> np.ndarray:
    """Return the (filters, cepstra) orthonormal DCT-II matrix, with each column scaled by its lifter weight."""
    size, orders, lifter = options.num_mel_bins, np.arange(options.num_ceps), options.cepstral_lifter
    dct = np.sqrt(2 / size) * np.cos(np.pi / size * np.outer(np.arange(size) + 0.5, orders))
    dct[:, 0] = np.sqrt(1 / size)
    return dct * (1 + lifter / 2 * np.sin(np.pi * orders / lifter)) if lifter else dct
