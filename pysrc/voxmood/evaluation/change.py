"""Metrics between speakers, within speakers and at later visits.

A high correlation over all recordings may reflect only differences between speakers. Between-speaker metrics compare
speaker means. Within-speaker metrics subtract those means: the repeated-measures correlation (Bland and Altman 1995).
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from voxmood.clinical.follow_up import FollowUpModel, VisitRecord, iter_visit_pairs
from voxmood.data.labels import Rating
from voxmood.data.visits import Visit
from voxmood.evaluation.metrics import compute_agreement_statistics, compute_error_statistics
from voxmood.evaluation.predictions import Case, to_predictions
from voxmood.intervals import Estimate, SpeakerSample, compute_estimates
from voxmood.training.specs import CARRY_FORWARD, FINAL, FOLLOW_UP, TREND

MIN_CHANGING_SPEAKERS = 3  # speakers whose ratings vary, required for any within-speaker metric
MAX_VISIT_LEVELS = 20
CHANGE_METRICS = ("rmse", "pearson", "slope", "responsiveness")


class Observations(NamedTuple):
    """Repeated measures, with one row for each visit of a speaker or, without visits, for each bag."""

    speakers: np.ndarray  # indices from 0
    groups: np.ndarray
    visits: list[Visit | None]
    scores: np.ndarray  # (rows, 2): predicted and true
    max_error: float
    is_cross_validated: bool

    @classmethod
    def from_cases(cls, cases: Sequence[Case], visits: Mapping[str, Visit]) -> Observations:
        by_visit = defaultdict(list)
        for case in cases:
            key = case.bag.speaker or case.bag.key, case.bag.group, visits.get(case.bag.key, case.bag.key)
            by_visit[key].append((case.prediction.score, case.true_score))
        speakers, groups, visit_keys = zip(*by_visit, strict=True)
        scores = np.array([pairs[0] if len(pairs) == 1 else np.mean(pairs, axis=0) for pairs in by_visit.values()])
        row_visits = [key if isinstance(key, Visit) else None for key in visit_keys]
        provenance = max(case.max_error for case in cases), cases[0].is_cross_validated
        return cls(np.unique(speakers, return_inverse=True)[1], np.array(groups), row_visits, scores, *provenance)

    def compute_speaker_means(self, values: np.ndarray) -> np.ndarray:
        sums = np.zeros((self.speakers.max() + 1, values.shape[1]))
        np.add.at(sums, self.speakers, values)
        return sums / np.bincount(self.speakers)[:, None]

    def subtract_speaker_means(self, values: np.ndarray) -> np.ndarray:
        return values - self.compute_speaker_means(values)[self.speakers]

    @property
    def centred_scores(self) -> np.ndarray:
        return self.subtract_speaker_means(self.scores)

    @property
    def is_repeated(self) -> np.ndarray:
        return np.bincount(self.speakers)[self.speakers] > 1

    @property
    def changing_speaker_count(self) -> int:
        return len(set(self.groups[np.abs(self.centred_scores[:, 1]) > 1e-9]))


def _compute_change_metrics(data: Observations, rows: np.ndarray, scores: np.ndarray) -> dict[str, Estimate]:
    """`scores` belong to `rows` of `data`. "responsiveness" is the predicted fraction of a true difference."""
    sample, (predicted, true) = SpeakerSample(data.groups[rows].tolist(), data.is_cross_validated), scores.T
    statistics = compute_error_statistics(sample, predicted - true, data.max_error)
    statistics |= compute_agreement_statistics(sample, predicted, true)
    statistics["responsiveness"] = compute_agreement_statistics(sample, true, predicted)["slope"]
    return compute_estimates(sample, {name: statistics[name] for name in CHANGE_METRICS})


def compute_between_metrics(data: Observations) -> dict[str, Estimate]:
    first_rows = np.unique(data.speakers, return_index=True)[1]
    return _compute_change_metrics(data, first_rows, data.compute_speaker_means(data.scores))


def encode_trend(visits: Sequence[Visit | None]) -> np.ndarray:
    """Return (rows, terms): an indicator for each visit or, above `MAX_VISIT_LEVELS`, a linear term in time."""
    if len(levels := sorted(set(filter(None, visits)))) > MAX_VISIT_LEVELS:
        return np.array([[visit.position if visit else 0] for visit in visits], float)
    return np.array([[visit == level for level in levels] for visit in visits], float)


def compute_within_metrics(data: Observations, detrend: bool = False) -> dict[str, Estimate]:
    """With `detrend`, also regress out the trend that all speakers share."""
    scores = data.centred_scores
    if detrend:
        design = data.subtract_speaker_means(encode_trend(data.visits))
        scores = scores - design @ np.linalg.lstsq(design, scores)[0]
    return _compute_change_metrics(data, data.is_repeated, scores[data.is_repeated].round(9))


def make_follow_up_cases(
    follow_up: FollowUpModel, by_speaker: Mapping[str, Sequence[VisitRecord]], final: Iterable[Case], rating: Rating
) -> dict[str, list[Case]]:
    """Return, by system, the cases of `final` at later visits with that system's predictions: the subset "later"."""
    cases, by_system = {case.bag.key: case for case in final}, defaultdict(list)
    for first, later in iter_visit_pairs(by_speaker):
        scores = {FOLLOW_UP: follow_up.predict(first, later), CARRY_FORWARD: first.rating}
        scores[TREND] = follow_up.predict(first, later, with_speech=False)
        for case in (cases[bag.key] for bag in later.bags if bag.key in cases):
            by_system[FINAL].append(case)
            for name, score in scores.items():
                if not math.isnan(score):
                    (prediction,) = to_predictions(rating, "score", np.array([[score]]))
                    by_system[name].append(replace(case, prediction=prediction))
    return dict(by_system)
