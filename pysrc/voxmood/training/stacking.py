"""Stacking and calibration, fitted on systems' out-of-fold predictions.

Weights are non-negative, and their prior favours equal values: systems are averaged unless the data tell them apart.
With no signal the output is the training mean, or uniform probabilities. The sum of `sample_weight` is the effective
sample size.
"""

from dataclasses import dataclass, replace

import numpy as np

from voxmood.numerics import compute_balanced_weights, softmax

CURVATURES = np.linspace(-0.775, 0.775, 32)
CURVATURE_PENALTY = 16.0  # a prior standard deviation of 0.25
# Prior standard deviations: of the weights' sum, and of a weight's difference from their mean.
SCORE_PRIOR = 0.4, 0.3  # the sum's prior mean is 1
CLASS_PRIOR = 1.0, 0.25  # on logits of unit variance; the sum's prior mean is 0
BIAS_PENALTY = 20.0  # large, because the logits are already centred
MIN_LOGIT_SCALE = 0.1
MIN_CLASS_WEIGHT = 1e-3  # with no evidence, probabilities are almost uniform but the systems still decide the argmax


@dataclass(frozen=True)
class MonotoneCalibration:
    """An increasing exponential curve. Ratings are skewed to one end of their scale, where a line overshoots."""

    centre: float
    standard_deviation: float
    curvature: float
    z_score_range: tuple[float, float]  # in training; the curve is extrapolated linearly outside it
    slope: float = 1.0
    offset: float = 0.0

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        z_scores = (scores - self.centre) / self.standard_deviation
        clipped = z_scores.clip(*self.z_score_range)
        growth = np.exp(self.curvature * clipped)
        return self.offset + self.slope * ((growth - 1) / self.curvature + np.minimum(growth, 1) * (z_scores - clipped))


@dataclass(frozen=True)
class Stack:
    weights: np.ndarray  # (systems,)
    bias: np.ndarray  # (1,) for scores, (classes,) for classes
    curve: MonotoneCalibration | None = None

    @property
    def is_uninformative(self) -> bool:
        """Whether training found no signal, so that the output is the mean, or almost uniform probabilities."""
        return bool(self.weights.max() <= (0 if len(self.bias) == 1 else MIN_CLASS_WEIGHT / MIN_LOGIT_SCALE))

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        """Combine `outputs`, which are (systems, rows, 1) scores or (systems, rows, classes) probabilities."""
        if len(self.bias) == 1:
            scores = np.tensordot(self.weights, outputs, 1) + self.bias
            return self.curve(scores) if self.curve else scores
        return softmax(np.tensordot(self.weights, to_centred_logits(outputs), 1) + self.bias)


def to_centred_logits(probabilities: np.ndarray) -> np.ndarray:
    logits = np.log(probabilities + 0.01)  # smoothing keeps a vote count of zero finite
    return logits - logits.mean(axis=-1, keepdims=True)


def compute_conformal_margin(errors: np.ndarray, sample_weight: np.ndarray, coverage: float) -> float:
    """Return the `coverage` quantile of the absolute `errors`, with the conformal finite-sample correction."""
    level = min(1.0, coverage * (1 + 1 / sample_weight.sum()))
    return float(np.quantile(np.abs(errors), level, weights=sample_weight, method="inverted_cdf"))


def _build_prior_root(system_count: int, sum_deviation: float, difference_deviation: float) -> np.ndarray:
    """Return the symmetric square root of the precision matrix of the weights' Gaussian prior."""
    averaging = np.full((system_count, system_count), 1 / system_count)
    return (np.eye(system_count) - averaging) / difference_deviation + np.sqrt(system_count) * averaging / sum_deviation


def stack_scores(outputs: np.ndarray, scores: np.ndarray, sample_weight: np.ndarray) -> Stack:
    """Fit (systems, rows, 1) `outputs` to `scores` by non-negative ridge regression, then a monotone calibration."""
    from scipy.optimize import nnls

    predictions, root_weight = outputs[:, :, 0], np.sqrt(sample_weight)
    means, mean_score = np.average(predictions, 1, sample_weight), np.average(scores, weights=sample_weight)
    design, targets = (predictions.T - means) * root_weight[:, None], (scores - mean_score) * root_weight
    total_squares, sample_size, weights = targets @ targets, sample_weight.sum(), np.zeros(len(outputs))
    if total_squares > 0:
        noise_variance, prior_root = total_squares / sample_size, _build_prior_root(len(outputs), *SCORE_PRIOR)
        for _ in range(3):  # the penalty scales with the noise variance, which the previous pass estimates
            penalty = np.sqrt(noise_variance) * prior_root
            weights = nnls(np.vstack([design, penalty]), np.append(targets, penalty.mean(axis=1)))[0]
            residual_squares = np.square(targets - design @ weights).sum()
            noise_variance = residual_squares / max(sample_size - 2, 1)
        # James-Stein shrinkage: discount the sum of squares that the fit's degrees of freedom explain by chance.
        scatter = design.T @ design
        chance_squares = noise_variance * max(1, np.trace(np.linalg.pinv(scatter + penalty @ penalty) @ scatter))
        weights *= max(0.0, 1 - chance_squares / max(total_squares - residual_squares, 1e-12))
    bias = mean_score - weights @ means
    return Stack(weights, np.array([bias]), _fit_curve(weights @ predictions + bias, scores, sample_weight))


def _fit_curve(predicted: np.ndarray, scores: np.ndarray, sample_weight: np.ndarray) -> MonotoneCalibration | None:
    """Return the MAP curve among those with the mean and regression slope of `predicted`; None for constant data."""
    fractions = sample_weight / sample_weight.sum()
    mean = float(fractions @ predicted)
    std = float(np.sqrt(fractions @ np.square(predicted - mean)))
    if std <= 1e-6 * np.ptp(scores) or not np.ptp(scores):
        return None
    z_scores, curves, losses = (predicted - mean) / std, [], []
    for curvature in CURVATURES.tolist():
        curve = MonotoneCalibration(mean, std, curvature, (float(z_scores.min()), float(z_scores.max())))
        transformed = curve(predicted)
        slope = std / float(fractions @ (transformed * z_scores))
        curves.append(replace(curve, slope=slope, offset=mean - slope * float(fractions @ transformed)))
        mse = fractions @ np.square(curves[-1](predicted) - scores)
        losses.append(sample_weight.sum() * np.log(mse + 1e-300) + CURVATURE_PENALTY * curvature**2)
    return curves[np.argmin(losses)]


def stack_classes(outputs: np.ndarray, classes: np.ndarray, sample_weight: np.ndarray) -> Stack:
    """Fit (systems, rows, classes) `outputs` to `classes` under a uniform prior, so that the argmax maximises UAR."""
    from scipy.optimize import minimize

    sample_weight, logits = compute_balanced_weights(classes, sample_weight), to_centred_logits(outputs)
    system_count, one_hot = len(logits), np.eye(logits.shape[2])[classes]
    # With more dimensions than rows, a learner favours the larger class whatever its sample weights.
    means = np.average(logits, axis=1, weights=sample_weight) * one_hot.any(axis=0)
    logits -= means[:, None]
    scales = np.sqrt(np.average(np.square(logits).mean(axis=2), axis=1, weights=sample_weight)).clip(MIN_LOGIT_SCALE)
    logits /= scales[:, None, None]
    precision = BIAS_PENALTY * np.eye(system_count + one_hot.shape[1])
    prior_root = _build_prior_root(system_count, *CLASS_PRIOR)
    precision[:system_count, :system_count] = prior_root @ prior_root

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """`parameters` holds the systems' weights, then the class biases."""
        probabilities = softmax(np.tensordot(parameters[:system_count], logits, 1) + parameters[system_count:])
        errors = (probabilities - one_hot) * sample_weight[:, None]
        cross_entropy = -sample_weight @ np.log((probabilities * one_hot).sum(axis=1) + 1e-300)
        gradient = np.append(np.tensordot(logits, errors, 2), errors.sum(axis=0))
        return cross_entropy + parameters @ precision @ parameters / 2, gradient + precision @ parameters

    bounds = [(MIN_CLASS_WEIGHT, None)] * system_count + [(None, None)] * one_hot.shape[1]
    result = minimize(compute_loss, np.full(len(bounds), 0.1), jac=True, bounds=bounds, options={"ftol": 1e-13})
    weights = result.x[:system_count] / scales
    return Stack(weights, result.x[system_count:] - weights @ means)
