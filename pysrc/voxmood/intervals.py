"""95% confidence intervals and p-values for a sample of speakers, each of whom may have several bags.

Smooth statistics use the leave-one-speaker-out jackknife, and proportions use Wilson's interval. The methods and their
sources are in docs/reference/methods.md.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MIN_INTERVAL_SPEAKERS = 5
TAIL_PROBABILITY = 0.025
# Folds share training data, so their errors are correlated (Bengio and Grandvalet 2004). The true factor on the
# variance is from 1, for a stable model, to about 1.7, for one that fits noise: see benchmarks/intervals.py.
CROSS_VALIDATION_DESIGN_EFFECT = 4 / 3
_MAX_T_VALUE = 50.0


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None  # None if there are too few speakers, or if one speaker determines the value
    high: float | None
    n: int  # the number of bags


@dataclass(frozen=True)
class Difference:
    gain: Estimate  # positive if the first system is better than the second, for every metric
    p_value: float  # two-sided


@dataclass(frozen=True)
class Statistic:
    """A metric, on a scale on which its sampling distribution is near normal."""

    values: np.ndarray  # (1 + speakers,): of the whole sample, then without each speaker
    inverse: Callable[[np.ndarray], np.ndarray] = np.asarray  # an increasing map from that scale to the metric's
    limits: tuple[float, float] = (-np.inf, np.inf)
    is_log_rms: bool = False  # a small sample tends to miss the large values that dominate a root mean square


class Proportion(NamedTuple):
    value: float
    influence: np.ndarray  # (speakers,): each speaker's term in the error of `value`. Its squares sum to the variance
    bag_count: float  # the sample size if bags were independent
    speaker_count: float  # the sample size if a speaker's bags were identical


def compute_t_quantile(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 1 - TAIL_PROBABILITY))


def compute_p_value(t_value: float, degrees_of_freedom: float) -> float:
    from scipy.special import stdtr

    return float(2 * stdtr(degrees_of_freedom, -abs(t_value)))


def _estimate_degrees_of_freedom(values: np.ndarray) -> float:
    """Return fewer than n - 1 for heavy-tailed leave-one-out `values`, whose variance is less certain."""
    count, squares = len(values), np.square(values - values.mean())
    kurtosis = count * float(squares @ squares) / (float(squares.sum()) ** 2 + 1e-300)
    return min(count - 1, 2 * count / max(kurtosis - (count - 3) / (count - 1), 1e-9))


class SpeakerSample:
    """Bags clustered by `groups`. Each metric is a function of a few sums, so its jackknife takes linear time."""

    def __init__(
        self, groups: Sequence[str] | Sequence[int], is_cross_validated: bool = False, term_count: int = 0
    ) -> None:
        """`term_count` is the number of covariates that were already regressed out of the data."""
        names, self.speaker_indices = np.unique(groups, return_inverse=True)
        self.speaker_count, self.bag_count = len(names), len(groups)
        self._design_effect = CROSS_VALIDATION_DESIGN_EFFECT if is_cross_validated else 1.0
        self._design_effect /= 1 - term_count / max(self.speaker_count, 1)

    def sum_by_speaker(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.speaker_indices, values, self.speaker_count)

    def compute_sums(self, *columns: np.ndarray) -> np.ndarray:
        """Sum per-bag `columns` over all speakers, then without each one, giving (columns, 1 + speakers)."""
        sums = np.array([np.append(0, self.sum_by_speaker(column)) for column in columns])
        return sums.sum(axis=1, keepdims=True) - sums

    def compute_means(self, *columns: np.ndarray) -> np.ndarray:
        sums = self.compute_sums(np.ones(self.bag_count), *columns)
        counts: np.ndarray = sums[0]
        return sums[1:] / np.where(counts > 0, counts, np.nan)

    def compute_proportion(self, is_member: np.ndarray, is_hit: np.ndarray) -> Proportion:
        """Return the fraction of the bags in `is_member`, of which there must be one, that are in `is_hit`."""
        counts, hits = self.sum_by_speaker(is_member), self.sum_by_speaker(is_member * is_hit)
        value = float(hits.sum() / counts.sum())
        return Proportion(value, (hits - value * counts) / counts.sum(), counts.sum(), int((counts > 0).sum()))

    def compute_standard_error(self, influence: np.ndarray) -> float:
        """Return the cluster-robust standard error from each speaker's `influence`; NaN with too few speakers."""
        return math.sqrt(self._design_effect * influence @ influence) if self._has_variance(influence) else math.nan

    def estimate_statistic(self, statistic: Statistic) -> Estimate:
        """Return Tukey's interval: Student's t on the jackknife's pseudo-values."""
        points = statistic.values[:1]
        if self._has_variance(statistic.values):
            centre, error, degrees_of_freedom = self._summarise_jackknife(statistic.values)
            margin = error * compute_t_quantile(degrees_of_freedom)
            if statistic.is_log_rms:  # Bonett's (2006) small-sample factor
                factor = self.speaker_count / (self.speaker_count - compute_t_quantile(np.inf))
                centre, margin = centre + math.log(factor) / 2, margin * factor
            points = np.array([points[0], centre - margin, centre + margin])
        with np.errstate(over="ignore"):
            return self._create_estimate(*statistic.inverse(points).clip(*statistic.limits).tolist())

    def test_statistic(self, statistic: Statistic) -> float:
        """Return the two-sided p-value against 0 of a `statistic` that has an interval."""
        centre, error, degrees_of_freedom = self._summarise_jackknife(statistic.values)
        return compute_p_value(centre / error, degrees_of_freedom)

    def estimate_ratio(self, numerators: np.ndarray, denominators: np.ndarray, limit: float) -> Difference:
        """Return Fieller's interval: the ratios r at which a t-test accepts that numerator - r * denominator is 0."""
        numerator, denominator = float(numerators[0]), float(denominators[0])
        value = numerator / (denominator or 1)
        if not self._has_variance(numerators):
            return Difference(self._create_estimate(value), 1.0)
        _, error, degrees_of_freedom = self._summarise_jackknife(numerators)
        squared_quantile = compute_t_quantile(degrees_of_freedom) ** 2
        pairs = (denominators, denominators), (numerators, denominators), (numerators, numerators)
        a, b, c = (x[0] * y[0] - squared_quantile * self._compute_covariance(x, y) for x, y in pairs)
        root = math.sqrt(max(b * b - a * c, 0))  # of the quadratic a r^2 - 2 b r + c, which is negative inside
        if a > 0:
            bounds = [(b - root) / a, (b + root) / a]
        elif c > 0:  # the denominator may be 0, so the interval has one finite end, on the side of `value`
            bounds = [c / (b + root), np.inf] if value > 0 else [-np.inf, c / (b - root)]
        else:
            bounds = [-np.inf, np.inf]
        estimate = self._create_estimate(value, *np.clip(bounds, -limit, limit).tolist())
        return Difference(estimate, compute_p_value(round(numerator, 12) / error, degrees_of_freedom))

    def estimate_combination(self, proportions: Sequence[Proportion], coefficients: Sequence[float]) -> Difference:
        """Estimate a linear combination of `proportions` from their Wilson limits, and test it against 0 (MOVER)."""
        from scipy.optimize import brentq

        values, weights = np.array([proportion.value for proportion in proportions]), np.array(coefficients)
        value = round(float(values @ weights), 9)
        if self.speaker_count < MIN_INTERVAL_SPEAKERS:
            return Difference(self._create_estimate(value), 1.0)
        influences = np.array([proportion.influence for proportion in proportions]) * np.sign(weights)[:, None]
        covariance = influences @ influences.T
        deviations = np.sqrt(covariance.diagonal()) + 1e-12
        correlations = covariance / np.outer(deviations, deviations)
        np.fill_diagonal(correlations, 1)
        sizes = np.array([self._estimate_effective_size(proportion) for proportion in proportions])

        def compute_bound(t_value: float) -> float:
            """Return the lower bound for a negative `t_value`, and the upper one for a positive."""
            limits = _compute_wilson_limits(values, sizes, t_value * np.sign(weights))
            distances = np.abs(weights * (limits - values))
            return value + math.copysign(math.sqrt(max(distances @ correlations @ distances, 0)), t_value)

        quantile, t_value = compute_t_quantile(self.speaker_count - 1), -math.copysign(_MAX_T_VALUE, value)
        if value * compute_bound(t_value) <= 0:
            t_value = brentq(compute_bound, 0, t_value) if value else 0
        estimate = self._create_estimate(value, compute_bound(-quantile), compute_bound(quantile))
        return Difference(estimate, compute_p_value(t_value, self.speaker_count - 1))

    def _estimate_effective_size(self, proportion: Proportion) -> float:
        """Return the size of an independent sample with the same variance (Korn and Graubard 1998)."""
        variance, size = float(proportion.influence @ proportion.influence), proportion.speaker_count
        if variance > 1e-18 and 0 < proportion.value < 1:
            size = min(proportion.value * (1 - proportion.value) / variance, proportion.bag_count)
        return size / self._design_effect

    def _summarise_jackknife(self, values: np.ndarray) -> tuple[float, float, float]:
        """Return the mean of the pseudo-values, its standard error, and the degrees of freedom of that."""
        leave_outs: np.ndarray = values[1:]
        centre = float(values[0] + (self.speaker_count - 1) * (values[0] - leave_outs.mean()))
        return (
            centre,
            math.sqrt(self._compute_covariance(values, values) + 1e-300),
            _estimate_degrees_of_freedom(leave_outs),
        )

    def _has_variance(self, values: np.ndarray) -> bool:
        return self.speaker_count >= MIN_INTERVAL_SPEAKERS and bool(np.isfinite(values).all())

    def _compute_covariance(self, first: np.ndarray, second: np.ndarray) -> float:
        x, y = first[1:], second[1:]
        return self._design_effect * (1 - 1 / self.speaker_count) * float((x - x.mean()) @ (y - y.mean()))

    def _create_estimate(self, value: float, low: float = math.nan, high: float = math.nan) -> Estimate:
        value = round(value, 9)
        if math.isnan(low) or math.isnan(high):
            return Estimate(value, None, None, self.bag_count)
        return Estimate(value, min(round(low, 9), value), max(round(high, 9), value), self.bag_count)


def _compute_wilson_limits(values: np.ndarray, sizes: np.ndarray, t_values: np.ndarray) -> np.ndarray:
    inflations = t_values**2 / sizes
    margins = t_values * np.sqrt((values * (1 - values) + inflations / 4) / sizes)
    return (values + inflations / 2 + margins) / (1 + inflations)


def compute_estimates(sample: SpeakerSample, statistics: dict[str, Statistic]) -> dict[str, Estimate]:
    """Return the estimates of those `statistics` that are defined on the whole sample."""
    return {name: sample.estimate_statistic(s) for name, s in statistics.items() if not math.isnan(s.values[0])}
