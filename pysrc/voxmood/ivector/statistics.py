"""Baum-Welch statistics, computed once for each half window and summed for windows and whole files."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

import numpy as np

from voxmood.ivector.arrays import CPU, ArrayBackend
from voxmood.ivector.gmm import BLOCK_FRAMES, Gmm, GmmScorer
from voxmood.runtime import Mapper

_MIN_WINDOW_FRACTION = 0.2  # of the largest frame count among a file's windows; below it a window is mostly silence


def compute_half_window_edges(num_frames: int, window_frames: float) -> np.ndarray:
    """Return half-window boundaries. The last span takes the remainder; a file of about one window is one span."""
    count = round(2 * num_frames / window_frames)
    return np.array([*(round(index * window_frames / 2) for index in range(count if count > 2 else 1)), num_frames])


class StatisticsCollector:
    def __init__(self, gmm: Gmm, preselect: int = 0, min_posterior: float = 0.0, backend: ArrayBackend = CPU) -> None:
        self._scorer, self._backend = GmmScorer(gmm, preselect, min_posterior, backend), backend
        self._offsets = (gmm.means - gmm.centre).astype(np.float32)

    def collect_statistics(self, frames: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return [N_c, F_c] about the UBM's means for each span between `edges`, and each frame's log-likelihood."""
        num_gauss, dimension = self._offsets.shape
        statistics = np.zeros((len(edges) - 1, num_gauss, 1 + dimension), np.float32)
        log_likelihoods, bounds = np.empty(len(frames), np.float32), edges.tolist()
        for start in range(0, len(frames), BLOCK_FRAMES):
            end = min(start + BLOCK_FRAMES, len(frames))
            posteriors, z, block_log_likelihoods = self._scorer.compute_posteriors(frames[start:end])
            log_likelihoods[start:end] = self._backend.to_numpy(block_log_likelihoods)
            for span in range(bisect_right(bounds, start) - 1, bisect_left(bounds, end)):
                columns = slice(max(bounds[span] - start, 0), bounds[span + 1] - start)
                statistics[span] += self._backend.to_numpy(posteriors[:, columns] @ z[: 1 + dimension, columns].T)
        for block in np.split(statistics, range(16, len(statistics), 16)):
            block[:, :, 1:] -= block[:, :, :1] * self._offsets
            block[block[:, :, 0] < 1e-12] = 0  # avoids denormal products later
        return statistics, log_likelihoods


def sum_file_statistics(half_windows: np.ndarray) -> np.ndarray:
    """Sum `half_windows` (count, C, 1 + D) into one session (1, C, 1 + D) for the whole file."""
    if len(half_windows) == 1:
        return half_windows
    return half_windows.sum(axis=0, dtype=np.float64, keepdims=True).astype(np.float32)


def find_window_starts(half_windows: np.ndarray) -> np.ndarray:
    """Return the index of the first half window of each window that contains enough speech."""
    counts = half_windows[:, :, 0].sum(axis=1)
    counts = counts[:-1] + counts[1:] if len(half_windows) > 1 else counts
    return np.flatnonzero(counts >= _MIN_WINDOW_FRACTION * counts.max())


def sum_window_statistics(half_windows: np.ndarray) -> np.ndarray:
    """Sum adjacent `half_windows` into sessions (windows, C, 1 + D) that overlap by 50%."""
    starts = find_window_starts(half_windows)
    return half_windows[starts] + half_windows[starts + 1] if len(half_windows) > 1 else half_windows


def rebatch_rows(arrays: Iterable[np.ndarray], batch_size: int, mapper: Mapper = map) -> Iterator[np.ndarray]:
    """Yield the rows of `arrays` in order, in batches of `batch_size`. The last batch may be smaller."""
    return iter(mapper(np.concatenate, _slice_batches(arrays, batch_size)))


def _slice_batches(arrays: Iterable[np.ndarray], batch_size: int) -> Iterator[list[np.ndarray]]:
    pending: list[np.ndarray] = []
    row_count = 0
    for array in arrays:
        while row_count + len(array) >= batch_size:
            yield [*pending, array[: batch_size - row_count]]
            array, pending, row_count = array[batch_size - row_count :], [], 0
        pending.append(array)
        row_count += len(array)
    if row_count:
        yield pending
