"""Metrics over bags, and paired differences between systems, with 95% intervals over speakers."""

from collections.abc import Sequence

import numpy as np

from voxmood.evaluation.predictions import Case
from voxmood.intervals import Difference, Estimate, Proportion, SpeakerSample, Statistic, compute_estimates
from voxmood.numerics import compute_sigmoid, fit_logistic

LOWER_IS_BETTER = ("rmse", "mae")
PERCENT_METRICS = ("uar", "accuracy", "sensitivity", "specificity", "ppv", "npv")


def create_sample(cases: Sequence[Case]) -> SpeakerSample:
    return SpeakerSample([case.bag.group for case in cases], any(case.is_cross_validated for case in cases))


def is_constant(cases: Sequence[Case]) -> bool:
    """Return whether the system ignores its input. Its predictions may still differ between folds."""
    predictions = [case.prediction for case in cases]
    outputs = {(prediction.value, *prediction.probabilities.values(), prediction.screen) for prediction in predictions}
    return all(case.is_constant for case in cases) or len(outputs) == 1 < len(cases)


def compute_metrics(cases: Sequence[Case]) -> dict[str, Estimate]:
    """Compute the metrics of labelled `cases`. A constant system has none that rest on variation, such as the AUC."""
    sample, (predicted, true), varies = create_sample(cases), _stack_scores(cases), not is_constant(cases)
    metrics = {}
    if not np.isnan(predicted).any():
        statistics = compute_error_statistics(sample, predicted - true, max(case.max_error for case in cases))
        statistics |= compute_agreement_statistics(sample, predicted, true) if varies else {}
        metrics = compute_estimates(sample, statistics)
    recalls = _compute_recalls(sample, cases)
    metrics["uar"] = _average_proportions(sample, recalls)
    is_correct = np.array([case.prediction.label == case.true_label for case in cases], float)
    metrics["accuracy"] = _average_proportions(sample, [sample.compute_proportion(np.ones(len(cases)), is_correct)])
    if varies and all(case.prediction.screen for case in cases):
        metrics = _compute_screening_metrics(sample, cases) | metrics
    return metrics


def compare_systems(first: Sequence[Case], second: Sequence[Case], metric: str) -> Difference | None:
    """Compare two systems in `metric` ("rmse" or "uar"), paired by bag. Return None if no bag is in both."""
    second_by_key = {case.bag.key: case for case in second}
    if not (first := [case for case in first if case.bag.key in second_by_key]):
        return None
    second = [second_by_key[case.bag.key] for case in first]
    sample = create_sample(second if second[0].is_cross_validated else first)
    if metric == "rmse":
        errors = (np.subtract(*_stack_scores(cases)) for cases in (first, second))
        a, b = sample.compute_means(*map(np.square, errors)).clip(0)
        # sqrt(b) - sqrt(a) as a ratio, so that its test is the paired t-test on squared errors.
        return sample.estimate_ratio(b - a, np.sqrt(b) + np.sqrt(a), max(case.max_error for case in first))
    recalls = _compute_recalls(sample, first), _compute_recalls(sample, second)
    coefficients = [sign * 100 / len(system) for sign, system in zip((1, -1), recalls, strict=True) for _ in system]
    return sample.estimate_combination([*recalls[0], *recalls[1]], coefficients)


def compute_error_statistics(sample: SpeakerSample, errors: np.ndarray, max_error: float) -> dict[str, Statistic]:
    bias, mae, mse = sample.compute_means(errors, np.abs(errors), np.square(errors))
    with np.errstate(divide="ignore"):
        return {
            "rmse": Statistic(np.log(mse.clip(0)) / 2, np.exp, (0, max_error), is_log_rms=True),
            "mae": Statistic(np.log(mae.clip(0)), np.exp, (0, max_error)),
            "bias": Statistic(bias, limits=(-max_error, max_error)),
        }


def compute_agreement_statistics(sample: SpeakerSample, x: np.ndarray, y: np.ndarray) -> dict[str, Statistic]:
    """Compare predicted scores `x` with true scores `y`. "slope" is the calibration slope, of `y` regressed on `x`."""
    offset, x, y = x.mean() - y.mean(), x - x.mean(), y - y.mean()
    mean_x, mean_y, xx, yy, xy = sample.compute_means(x, y, x * x, y * y, x * y)
    var_x, var_y, covariance = xx - mean_x**2, yy - mean_y**2, xy - mean_x * mean_y
    valid = np.where((var_x > 1e-10 * xx[0] + 1e-18) & (var_y > 1e-10 * yy[0] + 1e-18), 1, np.nan)
    squared_distance = var_x + var_y + (offset + mean_x - mean_y) ** 2
    return {
        "pearson": _to_fisher_scale(covariance / np.sqrt(valid * var_x * var_y)),
        "ccc": _to_fisher_scale(2 * covariance / np.where(squared_distance > 1e-18, squared_distance, np.nan)),
        "slope": Statistic(covariance / (valid * var_x)),
    }


def _to_fisher_scale(correlations: np.ndarray) -> Statistic:
    return Statistic(np.arctanh(correlations.clip(-1 + 1e-12, 1 - 1e-12)), np.tanh)


def _stack_scores(cases: Sequence[Case]) -> np.ndarray:
    return np.array([[case.prediction.score, case.true_score] for case in cases]).T


def _compute_recalls(sample: SpeakerSample, cases: Sequence[Case]) -> list[Proportion]:
    """Return the recall of each true class or, for a constant system, chance with no uncertainty.

    Pooled over folds, a constant's UAR would be below chance, since a fold's classes are rarer in its training set.
    """
    names, classes = np.unique([str(case.true_label) for case in cases], return_inverse=True)
    if len(names) > 1 and is_constant(cases) and any(case.prediction.label in names for case in cases):
        return [Proportion(1 / len(names), np.zeros(sample.speaker_count), np.inf, np.inf)]
    is_correct = np.array([case.prediction.label == case.true_label for case in cases], float)
    return [sample.compute_proportion(classes == index, is_correct) for index in range(len(names))]


def _average_proportions(sample: SpeakerSample, proportions: Sequence[Proportion], scale: float = 100) -> Estimate:
    return sample.estimate_combination(proportions, [scale / len(proportions)] * len(proportions)).gain


def _compute_screening_metrics(sample: SpeakerSample, cases: Sequence[Case]) -> dict[str, Estimate]:
    screens = [case.prediction.screen for case in cases if case.prediction.screen]
    scores, predicted, risk = np.array([(screen.value, screen.is_positive, screen.risk) for screen in screens]).T
    true, metrics = np.array([case.is_positive for case in cases], float), {}
    if np.ptp(true):
        metrics["auc"] = _average_proportions(sample, [_compute_auc(sample, scores, true > 0)], 1)
    rates = {"sensitivity": (true, predicted), "specificity": (1 - true, 1 - predicted)}
    rates |= {"ppv": (predicted, true), "npv": (1 - predicted, 1 - true)}
    for name, (is_member, is_hit) in rates.items():
        if is_member.any():
            metrics[name] = _average_proportions(sample, [sample.compute_proportion(is_member, is_hit)])
    if np.ptp(true) and np.isnan(cases[0].prediction.score) and np.ptp(risk) > 0:
        log_odds = np.log(risk.clip(1e-6) / (1 - risk).clip(1e-6))
        metrics |= compute_estimates(sample, {"slope": _compute_logistic_slope(sample, log_odds, true)})
    return metrics


def _compute_auc(sample: SpeakerSample, scores: np.ndarray, is_positive: np.ndarray) -> Proportion:
    """Compute the probability that a positive bag outscores a negative one, with DeLong's variance by speaker."""
    placements, sizes = np.empty(len(scores)), []  # the fraction of the other class that each bag is concordant with
    for is_member, sign in ((is_positive, 1), (~is_positive, -1)):
        others, members = np.sort(sign * scores[~is_member]), sign * scores[is_member]
        ranks = np.searchsorted(others, members, "left") + np.searchsorted(others, members, "right")
        placements[is_member] = ranks / (2 * len(others))
        sizes.append((len(members), len(set(sample.speaker_indices[is_member]))))
    auc = float(placements[is_positive].mean())
    influence = sample.sum_by_speaker((placements - auc) / np.where(is_positive, sizes[0][0], sizes[1][0]))
    bag_count, speaker_count = (4 * m * n / (m + n) for m, n in zip(*sizes, strict=True))  # the total, if m = n
    return Proportion(auc, influence, bag_count, speaker_count)


def _compute_logistic_slope(sample: SpeakerSample, values: np.ndarray, targets: np.ndarray) -> Statistic:
    """Approximate the fit without each speaker by one Newton step from the whole sample's (Pregibon 1981)."""
    coefficients = fit_logistic(values, targets, np.ones((1, len(values))))[0]
    design = np.column_stack([values, np.ones(len(values))])
    probabilities = compute_sigmoid(design @ coefficients)
    residuals, weights = targets - probabilities, probabilities * (1 - probabilities)
    terms = values * residuals, residuals, weights * values**2, weights * values, weights
    slope_score, intercept_score, xx, x, total = sample.compute_sums(*terms)
    with np.errstate(invalid="ignore", divide="ignore"):
        return Statistic(coefficients[0] + (total * slope_score - x * intercept_score) / (total * xx - x * x))
