"""A smooth calibration curve with a pointwise 95% band: local linear regression (Austin and Steyerberg 2014)."""

from typing import NamedTuple

import numpy as np

from voxmood.intervals import Proportion, SpeakerSample, compute_t_quantile
from voxmood.numerics import compute_percentiles

GRID_SIZE, SPAN, MIN_NEIGHBOURS = 40, 0.75, 15  # `SPAN` is the fraction of the points in each local fit, as in loess


class CalibrationCurve(NamedTuple):
    predicted: np.ndarray
    observed: np.ndarray
    low: np.ndarray  # NaN with too few speakers
    high: np.ndarray


def fit_calibration_curve(
    sample: SpeakerSample, predicted: np.ndarray, observed: np.ndarray, weights: np.ndarray, is_binary: bool
) -> CalibrationCurve:
    """Smooth `observed` against `predicted`. The three arrays have a value for each bag of `sample`."""
    first, last = compute_percentiles(predicted, 2, 98)
    grid, rows = np.linspace(first, last, GRID_SIZE), []
    for point in grid:
        offsets = predicted - point
        distances = np.abs(offsets)
        radius = 1.05 * np.quantile(distances, min(1, max(SPAN, MIN_NEIGHBOURS / len(offsets)))) + 1e-12
        kernel = weights * (1 - (distances / radius).clip(0, 1) ** 3) ** 3
        design = np.column_stack([np.ones(len(offsets)), offsets / radius])
        smoother = np.linalg.pinv((design.T * kernel) @ design, 1e-6) @ (design.T * kernel)
        coefficients, loadings = smoother @ observed, smoother[0]
        value, bag_count = float(coefficients[0]), 1 / float(loadings @ loadings)
        influence = sample.sum_by_speaker(loadings * (observed - design @ coefficients))
        speaker_count = 1 / float(np.square(sample.sum_by_speaker(loadings)).sum())
        if is_binary:
            proportion = Proportion(min(max(value, 0), 1), influence, bag_count, speaker_count)
            estimate = sample.estimate_combination([proportion], [1]).gain
            rows.append([estimate.value, estimate.low, estimate.high])
        else:
            margin = compute_t_quantile(max(speaker_count - 2, 1)) * sample.compute_standard_error(influence)
            rows.append([value, value - margin, value + margin])
    return CalibrationCurve(grid, *np.array(rows, float).T)
