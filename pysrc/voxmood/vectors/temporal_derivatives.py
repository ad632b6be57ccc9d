"""Temporal derivatives of feature tracks, statistics of their distributions, and the tracks' correlations."""

from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from voxmood.analysis.frames import add_deltas

# (Gaussian standard deviation in seconds, derivative order): the track itself, then scales from bursts to syllables.
FILTERS = [(0.0075, 0), *((seconds, order) for seconds in (0.0105, 0.03, 0.075, 0.18) for order in (1, 2))]
MAX_FRAMES = 16384  # longer inputs are subsampled evenly, since the estimates have converged
SHRINKAGE = 0.1  # of a correlation matrix, towards the identity
_BLOCK_FRAMES = 256


def build_gaussian_kernel(offsets: np.ndarray, sigma: float, order: int) -> np.ndarray:
    """Return a kernel of derivative `order` 0, 1 or 2 at `offsets`. Orders 1 and 2 sum to zero, even if truncated."""
    gaussian = np.exp(-0.5 * (offsets / sigma) ** 2)
    if not order:
        return gaussian / gaussian.sum()
    weights = gaussian * offsets**order
    weights -= gaussian * weights.sum() / gaussian.sum()
    return 2 * weights / max(np.abs(weights).sum(), 1e-30)


@lru_cache(maxsize=8)
def _build_filter_bank(shift: float) -> np.ndarray:
    radius = int(3 * FILTERS[-1][0] / shift) + 1
    offsets = np.arange(-radius, radius + 1.0)
    kernels = [build_gaussian_kernel(offsets, max(0.5, seconds / shift), order) for seconds, order in FILTERS]
    return np.array(kernels, np.float32)


def subsample_frames(mask: np.ndarray) -> np.ndarray:
    frames = np.flatnonzero(mask)
    return frames[np.linspace(0, len(frames) - 1, min(len(frames), MAX_FRAMES)).round().astype(int)]


def compute_derivatives(tracks: np.ndarray, mask: np.ndarray, shift: float) -> np.ndarray:
    """Filter (frames, tracks) `tracks`, sampled every `shift` seconds. Return (frames in `mask`, FILTERS, tracks)."""
    bank, frames = _build_filter_bank(shift), subsample_frames(mask)
    padded = np.pad(tracks.astype(np.float32, copy=False), ((bank.shape[1] // 2,) * 2, (0, 0)), "edge")
    windows = sliding_window_view(padded, bank.shape[1], axis=0).mT
    blocks = [frames[start : start + _BLOCK_FRAMES] for start in range(0, len(frames), _BLOCK_FRAMES)]
    outputs = [bank @ windows[block] for block in blocks]
    return np.concatenate(outputs)


def compute_functionals(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's scale (mean, log deviation) and shape (log Geary's ratio, skewness, mean soft sign)."""
    values = values.reshape(len(values), -1)
    mean_weights = np.full(len(values), 1 / len(values), np.float32)
    mean = mean_weights @ values
    centred = values - mean
    buffer = np.square(centred)
    deviation = np.sqrt(mean_weights @ buffer) + 1e-3
    skewness = mean_weights @ np.multiply(buffer, centred, out=buffer) / deviation**3
    geary_ratio = mean_weights @ np.abs(centred, out=buffer) / deviation
    # The sign is soft, so that rounding cannot move a constant segment from one side of the mean to the other.
    buffer += 0.05 * deviation
    sign = mean_weights @ np.divide(centred, buffer, out=buffer)
    return np.append(mean, np.log(deviation)), np.concatenate([np.log(geary_ratio + 1e-3), np.arcsinh(skewness), sign])


def compute_log_correlations(tracks: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the upper triangle of the log-Euclidean correlation matrix of `tracks` and their deltas, within `mask`.

    That flat space suits ridge regression. The diagonal is omitted, since it depends on a short clip's duration.
    """
    frames = add_deltas(tracks, 1, indices=subsample_frames(mask)).astype(np.float64)
    frames = (frames - frames.mean(axis=0)) / (frames.std(axis=0) + 1e-4)
    identity = np.eye(frames.shape[1])
    eigenvalues, eigenvectors = np.linalg.eigh((1 - SHRINKAGE) * frames.T @ frames / len(frames) + SHRINKAGE * identity)
    return ((eigenvectors * np.log(eigenvalues)) @ eigenvectors.T)[np.triu_indices(len(identity), 1)]
