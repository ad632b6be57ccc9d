"""A bound on what a linear model learns about individual training ratings.

With more dimensions than recordings, ridge regression interpolates: its output for a training recording is that
recording's rating. So the ratings are first projected onto the leading eigenvectors of the training kernel, and the
remainder never reaches the solver. The rank is the largest whose remainder is a fixed fraction of the leave-one-out
error. That bounds what one system reveals. Several systems together may reveal more, which `rating_recovery` measures.
"""

import math

import numpy as np

from voxmood.numerics import compute_group_means

MIN_ERROR_RATIO = 0.55  # of the remainder's RMS to the leave-one-out RMSE
MAX_CLASS_FRACTION = 1 / 3  # of the eigenvectors. A class can be read from a sign, even if the remainder is large
MAX_BLOCK_ROWS = 600  # larger sets are projected in blocks, so that the time is linear in the row count
MAX_ROWS_PER_DIMENSION = 3  # beyond this, the dimension itself bounds the rank


class RatingProjector:
    """Projects ratings onto at most `max_fraction` of the eigenvectors of the kernel of a ridge with `penalty`."""

    def __init__(self, deltas: np.ndarray, penalty: float, max_fraction: float) -> None:
        self._deltas, self._penalty, self._max_fraction = deltas, penalty, max_fraction
        precise_deltas = deltas.astype(float)
        self._delta_gram = precise_deltas @ precise_deltas.T

    def project_ratings(
        self, values: np.ndarray, ratings: np.ndarray, speakers: np.ndarray, delta_weight: float
    ) -> np.ndarray:
        """Return the projected (rows,) `ratings` of (rows, dimensions) `values`.

        Speakers' means and the deviations from them are projected separately. Otherwise many recordings of one speaker
        would let the model learn that speaker's rating from their voice. The kernel is conditioned on the invariance
        penalty, in which each delta has `delta_weight`, so that robust directions rank first.
        """
        from scipy.linalg import cholesky, solve_triangular

        speakers, max_rank = np.unique_inverse(speakers).inverse_indices, MAX_ROWS_PER_DIMENSION * values.shape[1]
        if len(root_counts := np.sqrt(np.bincount(speakers))) > max_rank:
            return ratings
        delta_noise = self._penalty / (delta_weight or 1) * np.eye(len(self._deltas))
        factor = cholesky(self._delta_gram + delta_noise, lower=True, check_finite=False)

        def project_block(design: np.ndarray, block_ratings: np.ndarray, rank: int) -> np.ndarray:
            shifts = solve_triangular(factor, self._deltas @ design.T, lower=True, check_finite=False)
            return self._project_leading(design @ design.T - shifts.T @ shifts, block_ratings, rank)

        means, mean_ratings = compute_group_means(values, speakers), compute_group_means(ratings, speakers)
        between, within = root_counts * (mean_ratings - ratings.mean()), ratings - mean_ratings[speakers]
        if len(values) - len(means) <= max_rank and np.abs(within).max() > 1e-9:
            for rows in _split_blocks(np.argsort(speakers, kind="stable")):
                rank = len(rows) - len(set(speakers[rows]))
                within[rows] = project_block(values[rows] - means[speakers[rows]], within[rows], rank)
        means -= values.mean(axis=0)
        means *= root_counts[:, None].astype(means.dtype)
        for rows in _split_blocks(np.arange(len(means))):
            between[rows] = project_block(means[rows], between[rows], len(rows) - 1)
        return ratings.mean() + (between / root_counts - compute_group_means(within, speakers))[speakers] + within

    def _project_leading(self, kernel: np.ndarray, ratings: np.ndarray, rank: int) -> np.ndarray:
        """Project `ratings` onto leading eigenvectors of `kernel`, whose rank after centring is at most `rank`."""
        eigenvalues, eigenvectors = np.linalg.eigh(kernel)
        eigenvalues, eigenvectors = eigenvalues[::-1][:rank], eigenvectors[:, ::-1][:, :rank]
        coordinates, precisions = ratings @ eigenvectors, 1 / (eigenvalues.clip(0) + self._penalty)
        errors = eigenvectors @ (precisions * coordinates) / (np.square(eigenvectors) @ precisions + 1e-12)
        remainders = ratings @ ratings - np.cumsum(np.square(coordinates))
        count = int(np.count_nonzero(remainders >= MIN_ERROR_RATIO**2 * rank * np.mean(np.square(errors))))
        count = min(max(count, 1), math.ceil(self._max_fraction * rank))
        return eigenvectors[:, :count] @ coordinates[:count]


def _split_blocks(indices: np.ndarray) -> list[np.ndarray]:
    return np.array_split(indices, math.ceil(len(indices) / MAX_BLOCK_ROWS))
