"""The total-variability model: a session's means are m_c + T_c w, with w ~ N(0, I).

With counts N_c and centred first-order sums F_c, the posterior of w has precision L = I + sum_c N_c T_c' P_c T_c and
mean L^-1 b, where b = sum_c T_c' P_c F_c. Symmetric matrices are packed, so that both sums over c, and the M-step's
sums over sessions, are single float32 products. Sessions are arrays (sessions, C, 1 + D) of [N_c, F_c].
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import iadd

import numpy as np

from voxmood.ivector.arrays import CPU, Array, ArrayBackend, SymmetricPacker, compute_gram, compute_inverse_cholesky
from voxmood.ivector.statistics import rebatch_rows
from voxmood.runtime import Mapper

BATCH_SESSIONS = 256
_COMPONENTS_PER_TASK = 16
_MAX_BLOCK_ELEMENTS = 1 << 21  # in a block of posterior covariances, sized for the CPU cache
_MIN_OCCUPANCY = 1.0  # frames; a component with fewer keeps its loadings
_PCA_SESSIONS_PER_DIMENSION = 25  # larger training sets are subsampled with a constant stride


@dataclass(frozen=True)
class TotalVariability:
    """As in Kaldi, `means` and `precisions` are separate from those of the UBM, which only provides posteriors."""

    means: np.ndarray  # (C, D)
    precisions: np.ndarray  # (C, D) or (C, D, D)
    loadings: np.ndarray  # (C, D, R): T

    @property
    def rank(self) -> int:
        return int(self.loadings.shape[2])


@dataclass(frozen=True)
class VariabilityStatistics:
    weighted_moments: np.ndarray  # (C, packed): sum of N_c E[w w']
    cross_moments: np.ndarray  # (C (1 + D), R): sum of [N_c, F_c] E[w]'
    moments: np.ndarray  # (packed,): sum of E[w w']
    counts: np.ndarray  # (C,)
    sessions: int
    log_likelihood: float  # up to a term that is independent of T

    def __add__(self, other: VariabilityStatistics) -> VariabilityStatistics:
        return copy.deepcopy(self).__iadd__(other)

    def __iadd__(self, other: VariabilityStatistics) -> VariabilityStatistics:
        """Sum the two large arrays in float64, in place if they already have that dtype."""
        return VariabilityStatistics(
            iadd(self.weighted_moments.astype(np.float64, copy=False), other.weighted_moments),
            iadd(self.cross_moments.astype(np.float64, copy=False), other.cross_moments),
            self.moments + other.moments,
            self.counts + other.counts,
            self.sessions + other.sessions,
            self.log_likelihood + other.log_likelihood,
        )

    @property
    def objective(self) -> float:
        """The gain in log-likelihood per frame over T = 0."""
        return float(self.log_likelihood / self.counts.sum())


def _make_slices(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


class IvectorSolver:
    """Computes posteriors of w under `model`, from statistics centred on `ubm_means`."""

    def __init__(
        self, model: TotalVariability, ubm_means: np.ndarray, mapper: Mapper = map, backend: ArrayBackend = CPU
    ) -> None:
        packer, (num_gauss, dimension, rank) = SymmetricPacker(model.rank), model.loadings.shape
        grams = np.empty((num_gauss, rank * (rank + 1) // 2), np.float32)
        projection = np.empty((num_gauss, 1 + dimension, rank), np.float32)

        def precompute_terms(group: slice) -> None:
            precisions, loadings = model.precisions[group], model.loadings[group]
            weighted = precisions[:, :, None] * loadings if precisions.ndim == 2 else precisions @ loadings
            # The row that multiplies N_c re-centres the statistics from `ubm_means` to `model.means`.
            projection[group, :1] = (ubm_means[group] - model.means[group])[:, None, :] @ weighted
            projection[group, 1:] = weighted
            grams[group] = packer.pack_matrices(loadings.astype(np.float32).mT @ projection[group, 1:])

        list(mapper(precompute_terms, _make_slices(num_gauss, _COMPONENTS_PER_TASK)))
        self._backend, self._packer = backend, SymmetricPacker(rank, backend)
        self._grams, self._projection = backend.to_device(grams), backend.to_device(projection.reshape(-1, rank))

    def _compute_posteriors(self, counts: Array, sessions: Array, with_moments: bool) -> tuple[Array, Array, Array]:
        """Return E[w], packed E[w w'] (valid only `with_moments`), and each session's term of the objective."""
        backend, packed, linear = self._backend, counts @ self._grams, sessions @ self._projection
        packed[:, self._packer.diagonal_indices] += 1
        means, objectives = backend.allocate_array(*linear.shape), backend.allocate_array(len(linear))
        for block in _make_slices(len(linear), max(1, _MAX_BLOCK_ELEMENTS // linear.shape[1] ** 2)):
            factors = compute_inverse_cholesky(self._packer.unpack_matrices(packed[block]), backend)
            row = (factors @ linear[block, :, None]).mT @ factors
            means[block], objectives[block] = row[:, 0], backend.xp.log(factors.diagonal(0, 1, 2)).sum(axis=1)
            if with_moments:
                packed[block] = self._packer.pack_matrices(compute_gram(factors, row, backend))
        return means, packed, objectives + 0.5 * (means * linear).sum(axis=1)

    def _to_device(self, sessions: np.ndarray) -> tuple[Array, Array]:
        """Return the counts (sessions, C) and the flattened `sessions`, on the device."""
        on_device = self._backend.to_device(sessions)
        return self._backend.make_contiguous(on_device[:, :, 0]), on_device.reshape(len(sessions), -1)

    def extract_ivectors(self, sessions: np.ndarray) -> np.ndarray:
        batches = (self._to_device(sessions[rows]) for rows in _make_slices(len(sessions), BATCH_SESSIONS))
        return np.concatenate([self._backend.to_numpy(self._compute_posteriors(*batch, False)[0]) for batch in batches])

    def accumulate_statistics(self, sessions: np.ndarray) -> VariabilityStatistics:
        (counts, flattened), to_numpy = self._to_device(sessions), self._backend.to_numpy
        means, moments, objectives = self._compute_posteriors(counts, flattened, True)
        return VariabilityStatistics(
            to_numpy(counts.T @ moments),
            to_numpy(flattened.T @ means),
            to_numpy(moments.sum(axis=0)).astype(np.float64),
            to_numpy(counts).sum(axis=0, dtype=np.float64),
            len(sessions),
            float(to_numpy(objectives).sum(dtype=np.float64)),
        )


def update_variability(
    model: TotalVariability, statistics: VariabilityStatistics, min_divergence: bool, mapper: Mapper = map
) -> TotalVariability:
    """Run the M-step, for `statistics` centred on `model.means`.

    `min_divergence` also absorbs the refitted prior covariance into T, which speeds up EM and whitens the i-vectors.
    """
    packer, loadings = SymmetricPacker(model.rank), model.loadings.copy()
    cross_moments = statistics.cross_moments.reshape(len(model.means), -1, model.rank)[:, 1:]
    prior_factor = np.linalg.cholesky(packer.unpack_matrices(statistics.moments) / statistics.sessions)

    def update_loadings(group: slice) -> None:
        occupied = group.start + np.flatnonzero(statistics.counts[group] >= _MIN_OCCUPANCY)
        moments = packer.unpack_matrices(statistics.weighted_moments[occupied]).astype(np.float64, copy=False)
        loadings[occupied] = np.linalg.solve(moments, cross_moments[occupied].mT).mT
        if min_divergence:
            loadings[group] = loadings[group] @ prior_factor

    list(mapper(update_loadings, _make_slices(len(model.means), _COMPONENTS_PER_TASK)))
    return TotalVariability(model.means, model.precisions, loadings)


def initialise_variability(
    means: np.ndarray, precisions: np.ndarray, batches: Sequence[np.ndarray], rank: int, seed: int, mapper: Mapper = map
) -> TotalVariability:
    """Initialise T by a randomised PCA (Halko et al. 2011) of the sessions in `batches`.

    From a random T, five EM iterations are so far from convergence that the predictions depend on `seed`.
    """
    stride = max(1, sum(map(len, batches)) // (_PCA_SESSIONS_PER_DIMENSION * rank))
    sample = batches if stride == 1 else list(rebatch_rows((batch[::stride] for batch in batches), BATCH_SESSIONS))
    ends = np.cumsum([len(batch) for batch in sample])

    def scale_batch(batch: np.ndarray) -> np.ndarray:
        """Equalise the sessions' noise: F_c is N_c T_c w plus noise whose variance is proportional to N_c."""
        return (batch * (batch[:, :, :1] + 1) ** -0.5).reshape(len(batch), -1)

    def combine_sessions(weights: np.ndarray) -> np.ndarray:
        """Return the linear combinations (C, 1 + D, rank) of the scaled sessions with `weights` (sessions, rank)."""
        pairs = zip(sample, np.split(weights.astype(np.float32), ends[:-1]), strict=True)
        return reduce(iadd, mapper(lambda pair: scale_batch(pair[0]).T @ pair[1], pairs)).reshape(len(means), -1, rank)

    diagonal = precisions if precisions.ndim == 2 else precisions.diagonal(0, 1, 2)
    directions = combine_sessions(np.random.default_rng(seed).standard_normal((ends[-1], rank)))
    directions *= np.pad(diagonal, ((0, 0), (1, 0)))[:, :, None].astype(np.float32)  # the counts get zero weight
    scores = np.concatenate(list(mapper(lambda batch: scale_batch(batch) @ directions.reshape(-1, rank), sample)))
    basis = np.linalg.qr(scores)[0]  # approximates w / sqrt(sessions)
    sums = _equalise_norms(combine_sessions(basis)[:, 1:], diagonal)
    gains = sum((batch[:, :, 0] * (batch[:, :, 0] + 1) ** -0.5).sum(axis=0, dtype=np.float64) for batch in sample)
    return TotalVariability(means, precisions, sums * (np.sqrt(ends[-1]) / np.maximum(gains, 1))[:, None, None])


def _equalise_norms(directions: np.ndarray, precisions: np.ndarray) -> np.ndarray:
    """Return a basis for the span of `directions` that is orthogonal, with equal norms, under `precisions`.

    The i-vectors' variance then carries each direction's importance, where a PCA can recover it. EM preserves this
    for many iterations, unless minimum divergence moves the scale into T.
    """
    matrix = directions.reshape(-1, directions.shape[2])
    gram = matrix.T @ (matrix * precisions.astype(np.float32).reshape(-1, 1))
    eigenvalues, eigenvectors = np.linalg.eigh(gram.astype(float))
    relative_eigenvalues = (eigenvalues / max(eigenvalues.mean(), 1e-30)).clip(1e-4)
    return (matrix @ (eigenvectors / np.sqrt(relative_eigenvalues)).astype(np.float32)).reshape(directions.shape)
