"""Short-time power, and the speech level that it implies. Neither depends on where a recording starts."""

import numpy as np

_LEVEL_RANGE_DB = 10  # the speech level is the mean power of the frames that are at most this far below it
MIN_LEVEL_SECONDS = 0.2  # of the frames that determine it


def split_frames(samples: np.ndarray, size: int, peak_index: int) -> np.ndarray:
    """Return a (frames, `size`) view of `samples`, in which a frame starts at `peak_index`."""
    first = peak_index % size
    return samples[first : first + (len(samples) - first) // size * size].reshape(-1, size)


def estimate_speech_level(powers: np.ndarray, step_seconds: float) -> float:
    """Average `powers` from the highest down, until the next is too far below the running mean."""
    descending = np.sort(powers)[::-1]
    means = np.cumsum(descending, dtype=float) / np.arange(1, len(descending) + 1)
    min_index = min(round(MIN_LEVEL_SECONDS / step_seconds), len(descending) - 1)
    is_last = np.append(descending[1:], -1) < means * to_power_ratio(-_LEVEL_RANGE_DB)
    return float(means[min_index + is_last[min_index:].argmax()])


def find_runs(mask: np.ndarray) -> np.ndarray:
    """Return (runs, 2): the start index and exclusive end index of each run of True in `mask`."""
    padded = np.concatenate([[False], mask, [False]])
    is_edge: np.ndarray = padded[1:] != padded[:-1]
    return np.flatnonzero(is_edge).reshape(-1, 2)


def merge_runs(runs: np.ndarray, max_gap: float) -> np.ndarray:
    """Merge the consecutive (start, end) rows of `runs` that are at most `max_gap` apart."""
    edges = runs.ravel()
    gaps = edges[1:-1].reshape(-1, 2)
    lengths: np.ndarray = gaps[:, 1] - gaps[:, 0]
    parts: list[np.ndarray] = [edges[:1], gaps[lengths > max_gap].ravel(), edges[-1:]]
    return np.concatenate(parts).reshape(-1, 2)


def to_power_ratio(decibels: float) -> float:
    return 10 ** (decibels / 10)
