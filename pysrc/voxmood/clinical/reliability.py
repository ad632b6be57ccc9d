"""Test-retest and split-half reliability: the intraclass correlation and the minimum detectable change."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from voxmood.data.bags import Bag
from voxmood.data.visits import Visit
from voxmood.intervals import Estimate, SpeakerSample, Statistic, compute_estimates

MIN_REPEAT_SETS = 5
CHANGE_FACTOR = 1.96 * math.sqrt(2)  # from the standard error of measurement to the 95% limit of a difference
DETECTABLE_CHANGE_METRIC = "least_detectable_change"

RepeatSet = tuple[str, list[float]]  # a speaker's group, and repeated measurements of one true score


def group_test_retest_scores(scores: Iterable[tuple[Bag, float]], visits: Mapping[str, Visit]) -> list[RepeatSet]:
    """Group `scores` by speaker and visit, and return the sets that have at least two."""
    grouped = defaultdict(list)
    for bag, score in scores:
        if bag.key in visits:
            grouped[bag.group, bag.speaker, visits[bag.key]].append(score)
    return [(group, values) for (group, _, _), values in grouped.items() if len(values) > 1]


def estimate_reliability(
    repeats: Sequence[RepeatSet], is_split_half: bool = False, max_change: float = math.inf
) -> dict[str, Estimate]:
    """Estimate ICC(1,1) (Shrout and Fleiss 1979) and the detectable change. Split halves get Spearman-Brown scaling."""
    if len(repeats) < MIN_REPEAT_SETS:
        return {}
    sample = SpeakerSample([group for group, _ in repeats])
    sizes, means, squares = np.array([(len(row), np.mean(row), np.var(row) * len(row)) for _, row in repeats]).T
    if np.ptp(means) < 1e-9 and squares.max() < 1e-18:  # a constant has no error, but measures nothing
        return {}
    means -= means.mean()
    set_count, score_count, squared_sizes, total, between_squares, within_squares = sample.compute_sums(
        np.ones(len(sizes)), sizes, sizes**2, sizes * means, sizes * means**2, squares
    )
    error_fraction = 0.5 if is_split_half else 1.0
    effective_size = (score_count[0] - squared_sizes[0] / score_count[0]) / (set_count[0] - 1)

    def to_icc(log_f_ratios: np.ndarray) -> np.ndarray:
        """A negative estimate of the true scores' variance is truncated to 0."""
        return 1 - 1 / (1 + np.expm1(log_f_ratios).clip(0) / effective_size / error_fraction)

    with np.errstate(invalid="ignore", divide="ignore"):
        within = within_squares / (score_count - set_count)  # the mean squares of a one-way ANOVA
        between = (between_squares - total**2 / score_count) / (set_count - 1)
        icc = Statistic(np.log(between / within), to_icc)
        log_changes = np.log(CHANGE_FACTOR**2 * error_fraction * within) / 2
    detectable_change = Statistic(log_changes, np.exp, (0, max_change), is_log_rms=True)
    return compute_estimates(sample, {"icc": icc, DETECTABLE_CHANGE_METRIC: detectable_change})
