"""Small numerical routines: probabilities from margins, class weights, logistic regression and percentiles."""

import math

import numpy as np


def compute_sigmoid(values: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * values)


def softmax(values: np.ndarray) -> np.ndarray:
    weights = np.exp(values - values.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def couple_pairwise_margins(margins: np.ndarray) -> np.ndarray:
    """Convert (rows, pairs) one-vs-one `margins`, in `triu_indices` order, to (rows, classes) probabilities.

    If a margin is half the log odds of its pair's first class, p_i = 1 / sum_j (p_j / p_i) (Price et al. 1995).
    """
    class_count = (1 + math.isqrt(1 + 8 * margins.shape[1])) // 2
    first, second = np.triu_indices(class_count, 1)
    log_ratios = np.zeros((len(margins), class_count, class_count))
    log_ratios[:, first, second], log_ratios[:, second, first] = -2 * margins, 2 * margins
    return softmax(np.asarray(-np.logaddexp.reduce(log_ratios, axis=2)))


def compute_balanced_weights(classes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Rescale the sample `weights`, keeping their sum, so that all `classes` have equal total weight, as in UAR."""
    weights = np.ones(len(classes)) if weights is None else weights
    totals = np.bincount(classes, weights)
    return weights / totals[classes] * weights.sum() / np.count_nonzero(totals)


def compute_group_means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the mean row of `values` for each index in `groups`, which must cover a range from 0."""
    from scipy.sparse import csr_array

    fractions = (1 / np.bincount(groups)[groups]).astype(values.dtype)
    return csr_array((fractions, (groups, np.arange(len(values))))) @ values


def fit_logistic(values: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalty: float = 0) -> np.ndarray:
    """Fit a logistic regression of `targets` on `values` for each row of sample `weights`, by Newton's method.

    Return (fits, 2) slopes and intercepts, NaN for separable classes. The L2 `penalty` is on the standardised slope.
    """
    mean, scale = values.mean(), values.std() + 1e-12
    design = np.column_stack([(values - mean) / scale, np.ones(len(values))])
    products, prior = (design[:, :, None] * design[:, None]).reshape(-1, 4), np.diag([penalty, 0]) + 1e-9 * np.eye(2)
    coefficients = np.zeros((len(weights), 2))
    for _ in range(14):
        probabilities = 1 / (1 + np.exp(-(coefficients @ design.T).clip(-30, 30)))
        hessian = ((weights * probabilities * (1 - probabilities)) @ products).reshape(-1, 2, 2) + prior
        gradient = (weights * (targets - probabilities)) @ design - coefficients @ prior
        step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
        coefficients += step
        if not (is_unconverged := np.abs(step).max(axis=1) > 1e-5).any():
            break
    coefficients[is_unconverged] = np.nan
    return np.column_stack([coefficients[:, 0] / scale, coefficients[:, 1] - coefficients[:, 0] * mean / scale])


def compute_percentiles(values: np.ndarray, *percents: float) -> list[float]:
    """Compute `np.percentile` of non-empty, NaN-free `values`, in a tenth of its time on short arrays."""
    sorted_values, results = np.sort(values, axis=None), []
    for percent in percents:
        rank, fraction = divmod(percent / 100 * (len(sorted_values) - 1), 1)
        low, high = float(sorted_values[int(rank)]), float(sorted_values[int(rank) + (fraction > 0)])
        results.append(low + (high - low) * fraction)
    return results


def compute_percentile(values: np.ndarray, percent: float) -> float:
    return compute_percentiles(values, percent)[0]
