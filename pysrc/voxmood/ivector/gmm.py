"""Gaussian mixtures: posteriors, initialisation, and EM for diagonal covariances as accumulate, `+` and update.

A log density is linear in z = [1, x, x^2], so one float32 product scores a block of frames against all
components, and a second gives the block's statistics. Sums over blocks are float64. Frames are centred
on the mixture's mean first, which keeps x^2 small enough for float32.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from voxmood.ivector.arrays import CPU, Array, ArrayBackend
from voxmood.runtime import Mapper

BLOCK_FRAMES = 1024  # frames in one matrix product, sized for the CPU cache
BATCH_FRAMES = 16 * BLOCK_FRAMES  # frames in one thread's task
MIN_FRAMES_PER_GAUSSIAN = 50
_MIN_OCCUPANCY = 10.0  # frames
_VARIANCE_FLOOR = 1e-3  # fraction of each dimension's global variance
_LOG_POSTERIOR_FLOOR = -60.0  # lower posteriors would be denormal, which CPUs multiply very slowly
_INITIAL_STEPS, _STEP_FRAMES_PER_GAUSSIAN, _MIN_STEP_FRAMES = 40, (30, 400), 1000  # see initialise_gmm
_KMEANS_CANDIDATES = 12
_MIN_RELATIVE_WEIGHT = 0.05  # fraction of the uniform weight 1 / C


@dataclass(frozen=True)
class Gmm:
    weights: np.ndarray  # (C,)
    means: np.ndarray  # (C, D)
    precisions: np.ndarray  # (C, D), or (C, D, D) for a full-covariance model from Kaldi

    @property
    def centre(self) -> np.ndarray:
        return (self.weights @ self.means).astype(np.float32)


@dataclass(frozen=True)
class GmmStatistics:
    moments: np.ndarray  # (C, 1 + 2 D): posterior-weighted sums of z, about the mixture's centre
    log_likelihood: float

    def __add__(self, other: GmmStatistics) -> GmmStatistics:
        return GmmStatistics(self.moments + other.moments, self.log_likelihood + other.log_likelihood)

    @property
    def objective(self) -> float:
        """Log-likelihood per frame."""
        return float(self.log_likelihood / self.moments[:, 0].sum())


class GmmScorer:
    """Computes posteriors under `gmm`: exact, or pruned as in Kaldi by `preselect` (top k) and `min_posterior`."""

    def __init__(self, gmm: Gmm, preselect: int = 0, min_posterior: float = 0.0, backend: ArrayBackend = CPU) -> None:
        self._backend, self._min_posterior = backend, min_posterior
        self._preselect = preselect if preselect < len(gmm.weights) else 0
        self._selector, self._pairs = None, []
        means = gmm.means.astype(np.float64) - gmm.centre
        if gmm.precisions.ndim == 3:
            linear = np.einsum("cde,ce->cd", gmm.precisions, means)
            rows, columns = np.triu_indices(means.shape[1])
            self._pairs = [backend.to_device(rows), backend.to_device(columns)]
            quadratic = gmm.precisions[:, rows, columns] * np.where(rows == columns, -0.5, -1.0)
            log_determinant = np.linalg.slogdet(gmm.precisions)[1]
            if self._preselect:  # Gaussian selection uses the diagonal covariances
                variances = np.einsum("cdd->cd", np.linalg.inv(gmm.precisions))
                self._selector = GmmScorer(Gmm(gmm.weights, gmm.means, 1 / variances), backend=backend)
        else:
            linear, quadratic = gmm.precisions * means, -0.5 * gmm.precisions
            log_determinant = np.log(gmm.precisions).sum(axis=1)
        log_normaliser = 0.5 * (log_determinant - (linear * means).sum(axis=1) - means.shape[1] * np.log(2 * np.pi))
        constant = np.log(np.maximum(gmm.weights, 1e-30)) + log_normaliser
        self._coefficients = backend.to_device(np.column_stack([constant, linear, quadratic]).astype(np.float32))
        self._centre = backend.to_device(gmm.centre[:, None])

    def _score_frames(self, frames: Array) -> tuple[Array, Array]:
        """Return the joint log-likelihoods (C, frames) and z (terms, frames) of `frames` (frames, D)."""
        dimension = len(self._centre)
        z = self._backend.allocate_array(self._coefficients.shape[1], len(frames))
        x = z[1 : 1 + dimension]
        z[0], x[:] = 1, frames.T
        x -= self._centre
        left, right = (x[self._pairs[0]], x[self._pairs[1]]) if self._pairs else (x, x)
        self._backend.xp.multiply(left, right, out=z[1 + dimension :])
        return self._coefficients @ z, z

    def compute_posteriors(self, frames: np.ndarray) -> tuple[Array, Array, Array]:
        """Return the posteriors (C, frames), z (terms, frames) and the log-likelihoods (frames,), on the device."""
        xp, device_frames = self._backend.xp, self._backend.to_device(frames)
        scores, z = self._score_frames(device_frames)
        if self._preselect:
            ranking = self._selector._score_frames(device_frames)[0] if self._selector else scores
            scores = xp.where(ranking < self._backend.find_kth_largest(ranking, self._preselect), -np.inf, scores)
        max_score = xp.amax(scores, axis=0)
        scores -= max_score
        xp.exp(xp.clip(scores, _LOG_POSTERIOR_FLOOR, 0.0, out=scores), out=scores)
        total = scores.sum(axis=0)
        log_likelihoods = xp.log(total) + max_score
        if self._min_posterior:
            scores *= scores >= (self._min_posterior * total).clip(max=1)
            total = scores.sum(axis=0)
        scores *= 1 / total
        return scores, z, log_likelihoods

    def accumulate_statistics(self, frames: np.ndarray) -> GmmStatistics:
        moments, log_likelihood = np.zeros(self._coefficients.shape), 0.0
        for start in range(0, len(frames), BLOCK_FRAMES):
            posteriors, z, log_likelihoods = self.compute_posteriors(frames[start : start + BLOCK_FRAMES])
            moments += self._backend.to_numpy(posteriors @ z.T)
            log_likelihood += self._backend.to_numpy(log_likelihoods).sum(dtype=np.float64)
        return GmmStatistics(moments, log_likelihood)


def update_gmm(gmm: Gmm, statistics: GmmStatistics) -> Gmm:
    """Run the M-step. A component with fewer than _MIN_OCCUPANCY frames keeps its mean and variance."""
    counts = statistics.moments[:, :1]
    first, second = np.split(statistics.moments[:, 1:], 2, axis=1)
    global_variance = second.sum(axis=0) / counts.sum() - (first.sum(axis=0) / counts.sum()) ** 2
    is_occupied, floored_counts = counts >= _MIN_OCCUPANCY, np.maximum(counts, _MIN_OCCUPANCY)
    offsets = first / floored_counts
    variances = np.maximum(second / floored_counts - offsets**2, np.maximum(_VARIANCE_FLOOR * global_variance, 1e-8))
    weights = np.maximum(counts[:, 0], 1e-10)
    means = np.where(is_occupied, offsets + gmm.centre, gmm.means)
    return Gmm(weights / weights.sum(), means, np.where(is_occupied, 1 / variances, gmm.precisions))


def initialise_gmm(
    batches: Sequence[np.ndarray], num_gauss: int, seed: int, mapper: Mapper = map, backend: ArrayBackend = CPU
) -> Gmm:
    """Fit a nearly converged mixture by EM on random samples, which grow because early steps need few frames."""
    rng, total = np.random.default_rng(seed), sum(map(len, batches))
    frames_per_gaussian = np.geomspace(*_STEP_FRAMES_PER_GAUSSIAN, _INITIAL_STEPS)
    frame_counts = (num_gauss * frames_per_gaussian).astype(int).clip(_MIN_STEP_FRAMES, total)
    kmeans_frame_count = min(max(4000, 20 * num_gauss), total)
    sample = _sample_frames(batches, min(kmeans_frame_count + frame_counts.sum(), total), rng, mapper)
    gmm, position = _seed_components(sample[:kmeans_frame_count], num_gauss, rng), 0
    for step, count in enumerate(frame_counts):
        position = position if position + count <= len(sample) else 0
        blocks = np.array_split(sample[position : position + count], 2 * -(-count // BATCH_FRAMES))
        gmm = update_gmm(gmm, reduce(add, mapper(GmmScorer(gmm, backend=backend).accumulate_statistics, blocks)))
        position += count
        if step % 4 == 3 and step < 0.6 * _INITIAL_STEPS:
            gmm = _reseed_low_weight_components(gmm, rng)
    return gmm


def _sample_frames(batches: Sequence[np.ndarray], count: int, rng: np.random.Generator, mapper: Mapper) -> np.ndarray:
    """Return the first `count` frames of a random permutation of all frames in `batches`."""
    ends = np.cumsum([len(batch) for batch in batches])
    destinations = np.split(rng.permutation(ends[-1]), ends[:-1])
    sample = np.empty((count, batches[0].shape[1]), np.float32)

    def copy_batch(index: int) -> None:
        selected = np.flatnonzero(destinations[index] < count)
        sample[destinations[index][selected]] = batches[index].take(selected, axis=0)

    list(mapper(copy_batch, range(len(batches))))
    return sample


def _seed_components(frames: np.ndarray, count: int, rng: np.random.Generator) -> Gmm:
    """Choose `count` means by greedy k-means++. Importing scikit-learn's takes longer than training a small UBM."""
    scale = frames.std(axis=0).clip(1e-4)
    points = (frames - frames.mean(axis=0)) / scale
    norms = np.vecdot(points, points)

    def compute_distances(indices: np.ndarray) -> np.ndarray:
        return (norms + norms[indices, None] - 2 * points[indices] @ points.T).clip(1e-12)

    seeds, min_distances = [0], compute_distances(np.array([0]))[0]
    while len(seeds) < count:
        candidates = rng.choice(len(points), _KMEANS_CANDIDATES, p=min_distances / min_distances.sum(dtype=np.float64))
        distances = np.minimum(min_distances, compute_distances(candidates))
        best = distances.sum(axis=1).argmin()
        seeds.append(candidates[best])
        min_distances = distances[best]
    variances = scale.astype(np.float64) ** 2 * max(min_distances.mean() / len(scale), 1e-3)
    return Gmm(np.full(count, 1 / count), frames[seeds].astype(np.float64), np.tile(1 / variances, (count, 1)))


def _reseed_low_weight_components(gmm: Gmm, rng: np.random.Generator) -> Gmm:
    """Replace each low-weight component, typically seeded on an outlier, by splitting a high-weight component."""
    order = np.argsort(gmm.weights, kind="stable")
    count = min(int((gmm.weights < _MIN_RELATIVE_WEIGHT / len(order)).sum()), len(order) // 2)
    lowest, highest = order[:count], order[::-1][:count]
    weights, means, precisions = gmm.weights.copy(), gmm.means.copy(), gmm.precisions.copy()
    directions = rng.standard_normal(means[highest].shape)
    offsets = directions / np.linalg.norm(directions, axis=1, keepdims=True) / np.sqrt(precisions[highest])
    weights[lowest] = weights[highest] = (weights[lowest] + weights[highest]) / 2
    means[lowest], means[highest] = means[highest] + offsets, means[highest] - offsets
    precisions[lowest] = precisions[highest]
    return Gmm(weights, means, precisions)
