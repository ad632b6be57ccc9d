"""Automatic relevance determination: the prior variance of each input's weight, by marginal likelihood.

The model is  target = w.x + speaker effect + noise,  where the weights of a *family* of columns share one variance. A
family is a group of named measures, or a dense block. Priors on the log variances keep the dense blocks close to each
other, unless some are an encoder's layers, but let a family of named measures grow a hundredfold. A single column gets
a variance of its own only if its Bayes factor, averaged over all columns, favours that, which pays for the search.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from voxmood.learners.ridge import Ridge
from voxmood.learners.training_vectors import BlockLayout, ProjectionOptions, TrainingVectors, fit_projection
from voxmood.numerics import compute_group_means

MAX_ROWS = 400  # the variances are fitted on a sample of this many (speaker, target) pairs
MAX_PAIRS_PER_SPEAKER, MAX_ROWS_PER_PAIR = 40, 2  # a mean of more rows would understate the noise of one
MAX_SINGLE_EFFECTS = 3
MAX_LOG_ODDS_GAP = 3  # columns this close to the best one share its variance, since the data cannot separate them


class _Prior(NamedTuple):
    """A log-normal prior on a fraction of the targets' variance."""

    median: float
    log_deviation: float


_NAMED, _DENSE = _Prior(0.1, 2.5), _Prior(0.6, 0.5)  # each median is divided among the families of its type
_DENSE_WITH_LAYERS = _Prior(0.6, 2.5)  # a few of an encoder's layers hold most of what it knows of one rating
_SINGLE, _SPEAKER, _NOISE = _Prior(0.1, 1.5), _Prior(0.1, 2.5), _Prior(0.2, 1.0)
_DENSE_COMMON_LOG_DEVIATION = 1.5  # of a factor that all dense blocks share
_LOG_VARIANCE_BOUNDS = -12, 3


@dataclass(frozen=True)
class Relevance:
    """Variances, as fractions of the targets' variance."""

    weight_variances: np.ndarray  # (dimensions,) of the weights of standardised columns
    speaker_variance: float
    noise_variance: float

    def compute_centring_fractions(self, row_counts: np.ndarray) -> np.ndarray:
        """Return the fractions of speakers' means whose subtraction decorrelates their `row_counts` rows' errors."""
        return 1 - np.sqrt(self.noise_variance / (self.noise_variance + row_counts * self.speaker_variance))

    def configure_ridge(self, ridge: Ridge, vectors: TrainingVectors, is_centred: bool) -> Ridge:
        """Return a `ridge` that computes the posterior mean for `vectors`, which are scaled by the weights' deviations.

        Unless the vectors are centred by `compute_centring_fractions`, the speaker effect counts as noise.
        """
        values = vectors.project_inputs(ridge.projection_options)[1].values
        error_variance = self.noise_variance + self.speaker_variance
        penalty = self.noise_variance if is_centred else error_variance
        alpha = penalty / (float(np.vecdot(values, values).mean()) or 1)
        return replace(ridge.scale_steadiness(penalty / error_variance), alpha=alpha)


def fit_relevance(
    vectors: TrainingVectors,
    blocks: Sequence[BlockLayout],
    options: ProjectionOptions,
    targets: np.ndarray,
    is_score: bool,
) -> Relevance:
    """Fit the variances for non-constant scores or class indices `targets`, on the columns that `vectors` use."""
    values, targets, speakers = _sample_pairs(vectors, options, targets)
    is_used = values.any(axis=0) & (True if vectors.feature_weights is None else vectors.feature_weights > 0)
    families, is_named = _list_families(blocks or [BlockLayout(values.shape[1])], is_used)
    if not (families and np.ptp(targets)):
        return Relevance(is_used / max(is_used.sum(), 1), 0.0, 1.0)
    model = _KernelMixture(_whiten_targets(targets, is_score))
    noise_index = model.add_component(np.eye(len(values)), _NOISE)
    has_repeats = len(set(speakers)) < len(speakers)
    speaker_index = model.add_component(1.0 * (speakers[:, None] == speakers), _SPEAKER) if has_repeats else None
    components: list[tuple[int, np.ndarray, np.ndarray]] = []  # its index in `model`, columns, and their fractions

    def add_columns(columns: np.ndarray, fractions: np.ndarray, prior: _Prior, is_dense: bool = False) -> None:
        design = values[:, columns]
        components.append((model.add_component((design * fractions) @ design.T, prior, is_dense), columns, fractions))

    named_count = len([columns for columns in families if is_named[columns[0]]])
    dense_prior = _DENSE_WITH_LAYERS if any(block.depth is not None for block in blocks) else _DENSE
    for columns in families:
        prior, count = (_NAMED, named_count) if is_named[columns[0]] else (dense_prior, len(families) - named_count)
        prior, fractions = prior._replace(median=prior.median / count), np.full(len(columns), 1 / len(columns))
        add_columns(columns, fractions, prior, not is_named[columns[0]])
    model.fit()
    # Named measures are few, and get half of the prior probability of being a single effect.
    candidates = np.flatnonzero(is_used)
    types = is_named[candidates].astype(int)
    log_priors = -np.log(np.bincount(types)[types] * len(set(types)))
    for _ in range(MAX_SINGLE_EFFECTS):
        log_odds = log_priors + model.compute_log_bayes_factors(values[:, candidates], _SINGLE.median)
        if np.logaddexp.reduce(log_odds) < 0:
            break
        is_close = log_odds > log_odds.max() - MAX_LOG_ODDS_GAP
        odds = np.exp(log_odds[is_close] - log_odds.max())
        add_columns(candidates[is_close], odds / odds.sum(), _SINGLE)
        model.fit()
    variances, weight_variances = np.exp(model.log_variances).tolist(), np.zeros(values.shape[1])
    for index, columns, fractions in components:
        weight_variances[columns] += variances[index] * fractions
    return Relevance(weight_variances, variances[speaker_index] if speaker_index else 0.0, variances[noise_index])


def _sample_pairs(
    vectors: TrainingVectors, options: ProjectionOptions, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean standardised vector, the target and the speaker of each sampled (speaker, target) pair.

    Recordings that share both are not independent evidence: they would favour columns that identify the speaker.
    """
    rng, speakers = np.random.default_rng(0), vectors.get_speakers()
    rows_by_pair: dict[int, dict[float, list[int]]] = {}
    for row in rng.permutation(len(targets)).tolist():
        rows_by_pair.setdefault(speakers[row], {}).setdefault(targets[row], []).append(row)
    pairs = [rows for by_target in rows_by_pair.values() for rows in list(by_target.values())[:MAX_PAIRS_PER_SPEAKER]]
    pairs = [rows[:MAX_ROWS_PER_PAIR] for rows in pairs[:MAX_ROWS]]
    matrix = np.concatenate([vectors.vectors[row : row + 1] for rows in pairs for row in rows])
    standardised = fit_projection(matrix, options, None)(matrix)
    first_rows, pair_indices = [rows[0] for rows in pairs], np.repeat(range(len(pairs)), list(map(len, pairs)))
    return compute_group_means(standardised, pair_indices), targets[first_rows], speakers[first_rows]


def _list_families(blocks: Sequence[BlockLayout], is_used: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each family's used columns, and whether each column is a named measure."""
    keys = [(index, name) for index, block in enumerate(blocks) for name in block.families or [""] * block.size]
    families: dict[tuple[int, str], list[int]] = {}
    for column in np.flatnonzero(is_used).tolist():
        families.setdefault(keys[column], []).append(column)
    return list(map(np.array, families.values())), np.array([bool(name) for _, name in keys])


def _whiten_targets(targets: np.ndarray, is_score: bool) -> np.ndarray:
    """Return uncorrelated columns of mean 0 and variance 1: one for scores, and one fewer than there are classes."""
    columns = targets[:, None] if is_score else 1.0 * (targets[:, None] == np.unique(targets)[1:])
    return np.linalg.qr(columns - columns.mean(axis=0)).Q * np.sqrt(len(targets))


class _KernelMixture:
    """A Gaussian process for (rows, outputs) `targets`, whose covariance is 1 plus a weighted sum of kernels."""

    def __init__(self, targets: np.ndarray) -> None:
        self._targets, self.log_variances = targets, np.empty(0)
        self._kernels: list[np.ndarray] = []
        self._priors: list[tuple[float, float, bool]] = []
        self._precision = np.empty((0, 0))

    def add_component(self, kernel: np.ndarray, prior: _Prior, is_dense: bool = False) -> int:
        """Add `kernel` at the median of `prior`, and return its index in `log_variances`."""
        self._kernels.append(kernel.ravel())
        self._priors.append((*prior, is_dense))
        self.log_variances = np.append(self.log_variances, np.log(prior.median))
        return len(self._kernels) - 1

    def fit(self) -> None:
        """Set `log_variances` to their posterior mode (Rasmussen and Williams 2006, section 5.4.1)."""
        from scipy.linalg.lapack import dpotrf, dpotri
        from scipy.optimize import minimize

        kernels, (row_count, output_count) = np.array(self._kernels), self._targets.shape
        medians, deviations, is_dense = np.array(self._priors).T
        common = _DENSE_COMMON_LOG_DEVIATION * is_dense
        prior_precision = np.linalg.inv(np.diag(deviations**2) + np.outer(common, common))

        def compute_loss(log_variances: np.ndarray) -> tuple[float, np.ndarray]:
            variances, offsets = np.exp(log_variances), log_variances - np.log(medians)
            factor = dpotrf((variances @ kernels).reshape(row_count, row_count) + 1, lower=True)[0]
            lower = dpotri(factor, lower=True)[0]
            self._precision = lower + np.tril(lower, -1).T
            dual_weights, prior_gradient = self._precision @ self._targets, prior_precision @ offsets
            loss = np.vdot(dual_weights, self._targets) + prior_gradient @ offsets
            gradient = variances * (kernels @ (output_count * self._precision - dual_weights @ dual_weights.T).ravel())
            return output_count * np.log(factor.diagonal()).sum() + loss / 2, gradient / 2 + prior_gradient

        bounds = [_LOG_VARIANCE_BOUNDS] * len(kernels)
        self.log_variances = minimize(compute_loss, self.log_variances, jac=True, bounds=bounds, tol=1e-6).x

    def compute_log_bayes_factors(self, columns: np.ndarray, variance: float) -> np.ndarray:
        """Return, for each of `columns`, the gain in log marginal likelihood from a weight of prior `variance`."""
        weighted = self._precision @ columns
        inflations = 1 + variance * np.vecdot(columns, weighted, axis=0)
        squared_scores = np.square(self._targets.T @ weighted).sum(axis=0)
        return (variance * squared_scores / inflations - self._targets.shape[1] * np.log(inflations)) / 2
