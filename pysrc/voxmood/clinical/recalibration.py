"""Recalibration: correcting a trained model for a new site, from a few rated speakers there.

With ten speakers, the standard error of a bias is a third of the model's error, so an unregularised fit would often
increase the error. Corrections are therefore averaged under two Gaussian priors (the site matches the training site,
or differs), weighted by marginal likelihood. The result is small unless the evidence is strong.

Small local errors cannot narrow the interval: training speakers have them too, and the model cannot recognise those.
"""

from typing import NamedTuple

import numpy as np

from voxmood.numerics import compute_balanced_weights, softmax
from voxmood.training.stacking import Stack, to_centred_logits

# The standard deviations of the two priors. Offsets are in units of the model's error or, for classes, in logits.
OFFSET_PRIOR_STDS, SLOPE_PRIOR_STDS = (0.1, 1.0), (0.03, 0.2)
PRIOR_SPEAKER_COUNT = 10  # the pseudo-count of the training estimate of the model's error
SCORE_STD_CONFIDENCE = 0.99  # of the upper limit on the local ratings' standard deviation
MIN_NARROWING = 0.1  # of the margin; a few training speakers with similar ratings can show less by chance
_Z_90 = 1.645  # the half-width of a 90% normal interval, in standard deviations


class ScoreCorrection(NamedTuple):
    slope: float
    intercept: float
    local_factor: float  # for the margin, from the local errors
    min_factor: float  # for the margin; it holds even if the model was trained on the local speakers

    @property
    def margin_factor(self) -> float:
        return max(self.local_factor, self.min_factor)

    @property
    def stack(self) -> Stack:
        return Stack(np.array([self.slope]), np.array([self.intercept]))


def recalibrate_scores(
    predicted: np.ndarray, scores: np.ndarray, sample_weight: np.ndarray, margins: np.ndarray
) -> ScoreCorrection:
    """Return an affine map for `predicted`, and a factor for `margins`. Each speaker's `sample_weight` sums to 1."""
    precisions, errors = sample_weight * (_Z_90 / margins) ** 2, scores - predicted
    centre, bias = (np.average(values, weights=precisions) for values in (predicted, errors))
    speaker_count = sample_weight.sum()
    variance = (PRIOR_SPEAKER_COUNT + precisions @ (errors - bias) ** 2) / (PRIOR_SPEAKER_COUNT + speaker_count - 1)
    precisions = precisions / variance
    error_std = np.sqrt(speaker_count / precisions.sum())

    # Model the errors as offset + slope * (predicted - centre). The two regressors are orthogonal.
    basis = np.stack([np.ones(len(errors)), predicted - centre])
    information, gradient = basis**2 @ precisions, basis @ (precisions * errors)
    prior_variances = np.column_stack([error_std * np.array(OFFSET_PRIOR_STDS), SLOPE_PRIOR_STDS]) ** 2  # (priors, 2)
    posterior_means = gradient / (information + 1 / prior_variances)
    log_likelihoods = 0.5 * (posterior_means * gradient - np.log1p(prior_variances * information)).sum(axis=1)
    offset, slope = softmax(log_likelihoods) @ posterior_means
    slope = max(slope, -1.0)  # the correction may make the output constant, but never reverses its order
    squares = variance * precisions @ (errors - offset - slope * basis[1]) ** 2  # in units of the model's variance
    new_variance = (PRIOR_SPEAKER_COUNT + squares) / (PRIOR_SPEAKER_COUNT + speaker_count - 1)
    local_factor = float(np.sqrt(new_variance * (1 + 1 / speaker_count)))
    min_factor = _compute_min_factor(1 + slope, scores, sample_weight, error_std / np.sqrt(variance))
    return ScoreCorrection(float(1 + slope), float(offset - slope * centre), local_factor, min_factor)


def _compute_min_factor(slope: float, scores: np.ndarray, sample_weight: np.ndarray, error_std: float) -> float:
    """Return the smallest factor for the margin that needs no local errors. `error_std` is the model's, in training.

    With a rating y and a prediction p, y - a p = a (y - p) + (1 - a) y. For a slope a below 1, the new error's standard
    deviation is thus at most a `error_std` + (1 - a) std(y), and training on these speakers does not affect std(y).
    """
    from scipy.special import chdtri

    squares = sample_weight @ (scores - np.average(scores, weights=sample_weight)) ** 2
    max_score_std = np.sqrt(squares / chdtri(sample_weight.sum() - 1, SCORE_STD_CONFIDENCE))
    narrowing = max(1 - float(slope), 0) * max(1 - float(max_score_std / error_std), 0)
    return 1 - narrowing if narrowing >= MIN_NARROWING else 1.0


def recalibrate_classes(probabilities: np.ndarray, classes: np.ndarray, sample_weight: np.ndarray) -> Stack:
    """Fit a logit bias for each class in `classes`. Classes are weighted equally, so local prevalence has no effect."""
    present, indices = np.unique(classes, return_inverse=True)
    logits, one_hot = to_centred_logits(probabilities)[:, present], np.eye(len(present))[indices]
    weights, biases, log_likelihoods = compute_balanced_weights(indices, sample_weight), [], []
    for prior_std in OFFSET_PRIOR_STDS:
        bias, prior_precision = np.zeros(len(present)), np.eye(len(present)) / prior_std**2
        # Böhning's bound on the Hessian, with which every step increases the posterior.
        bound = 0.5 * weights.sum() * (np.eye(len(present)) - 1 / len(present)) + prior_precision
        for _ in range(200):
            bias += np.linalg.solve(bound, weights @ (one_hot - softmax(logits + bias)) - prior_precision @ bias)
        calibrated = softmax(logits + bias)
        hessian = np.diag(weights @ calibrated) - (calibrated.T * weights) @ calibrated + prior_precision
        log_posterior = weights @ np.log((calibrated * one_hot).sum(axis=1)) - bias @ prior_precision @ bias / 2
        biases.append(bias)
        log_likelihoods.append(log_posterior - np.linalg.slogdet(hessian * prior_std**2)[1] / 2)  # Laplace's method
    bias = np.zeros(probabilities.shape[1])
    bias[present] = softmax(np.array(log_likelihoods)) @ biases
    return Stack(np.ones(1), bias)
