"""`follow-up`: predicting a later visit's rating from its speech and the patient's first recording and rating.

The model is a linear regression. Its trend terms need no speech, and alone form the baseline: the first rating, shrunk
towards the mean, plus the average trend over visits. Three speech terms have weights that are 0 unless they reduce the
error: the mean of `final` over both visits, the difference in `final`, and the difference in the system `change`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from voxmood.data.bags import Bag, average_parts
from voxmood.data.columns import Label
from voxmood.data.disclosure import MIN_SHARING_SPEAKERS, find_shared_texts, is_personal_text
from voxmood.data.visits import Visit, get_visit_order
from voxmood.training.stacking import stack_scores
from voxmood.training.training_set import UnitPredictions

MIN_SPEAKERS = 5  # training speakers with a later visit
MAX_NAMED_VISITS = 20  # with more visit names, the trend is linear
TREND_PENALTY = 3.0  # a pseudo-count of speakers


@dataclass(frozen=True)
class VisitRecord:
    """One speaker's visit. Each number is the mean over `bags`, or NaN if missing."""

    visit: Visit
    bags: list[Bag]
    rating: float
    score: float  # the output of `final`
    change: float  # the output of the system `change`


VisitPair = tuple[VisitRecord, VisitRecord]  # a speaker's first visit, and a later one


def build_trajectories(
    bags: Iterable[Bag], visits: Mapping[str, Visit], labels: Mapping[str, Label], *systems: UnitPredictions
) -> dict[str, list[VisitRecord]]:
    """Return each speaker's visits in time order. `systems` are the predictions of `final` and of `change`."""
    grouped: dict[str, dict[Visit, list[Bag]]] = defaultdict(lambda: defaultdict(list))
    for bag in bags:
        if bag.key in visits:
            grouped[bag.speaker][visits[bag.key]].append(bag)

    def compute_mean(values: Iterable[np.ndarray | Label | None]) -> float:
        scalars = [np.ravel(value)[0] for value in values if value is not None]
        return float(np.mean(scalars)) if scalars else math.nan

    def make_record(visit: Visit, visit_bags: list[Bag]) -> VisitRecord:
        outputs = (compute_mean(average_parts(bag, system) for bag in visit_bags) for system in systems)
        return VisitRecord(visit, visit_bags, compute_mean(labels.get(bag.key) for bag in visit_bags), *outputs)

    return {speaker: [make_record(*pair) for pair in sorted(by_visit.items())] for speaker, by_visit in grouped.items()}


def iter_visit_pairs(trajectories: Mapping[str, Sequence[VisitRecord]]) -> Iterator[VisitPair]:
    return ((trajectory[0], later) for trajectory in trajectories.values() for later in trajectory[1:])


@dataclass(frozen=True)
class FollowUpModel:
    named_visits: list[str]  # in time order; each has an indicator term. No dates, and none of too few speakers
    max_elapsed: float  # the mean of the longest few speakers' follow-up times; the trend is constant beyond it
    weights: dict[str, np.ndarray]  # keyed by `_get_availability_key`

    def predict(self, first: VisitRecord, later: VisitRecord, with_speech: bool = True) -> float:
        """Predict `later.rating`, which is not read. Return NaN if no regression was fitted for the available data."""
        later = later if with_speech else replace(later, score=math.nan)
        if (weights := self.weights.get(_get_availability_key(first, later))) is None:
            return math.nan
        return float(np.append(self.compute_trend_terms(first, later), _compute_speech_terms(first, later)) @ weights)

    def compute_trend_terms(self, first: VisitRecord, later: VisitRecord) -> np.ndarray:
        elapsed = min((later.visit.position - first.visit.position) / self.max_elapsed, 1)
        indicators = [float(later.visit.name.casefold() == name.casefold()) for name in self.named_visits]
        return np.array([1, np.nan_to_num(first.rating), elapsed, *indicators])

    def scale_change_term(self, factor: float) -> FollowUpModel:
        """Return a copy whose weight on the difference in the system `change`, the last term, is `factor` times."""
        weights = {key: np.append(values[:-1], factor * values[-1]) for key, values in self.weights.items()}
        return replace(self, weights=weights)

    def drop_personal_visits(self) -> FollowUpModel:
        """Return a copy without the indicator terms of dates, which models of formats 1 and 2 may have."""
        indices = [index for index, name in enumerate(self.named_visits) if is_personal_text(name)]
        weights = {key: np.delete(values, [3 + index for index in indices]) for key, values in self.weights.items()}
        return FollowUpModel([n for n in self.named_visits if not is_personal_text(n)], self.max_elapsed, weights)


def _get_availability_key(first: VisitRecord, later: VisitRecord) -> str:
    has_rating, has_first, has_later = ~np.isnan([first.rating, first.score, later.score])
    return f"rating {has_rating:d}, recordings {has_later * (1 + has_first):d}"


def _compute_speech_terms(first: VisitRecord, later: VisitRecord) -> np.ndarray:
    mean_score = later.score if math.isnan(first.score) else (first.score + later.score) / 2
    terms = np.nan_to_num([mean_score, later.score - first.score, later.change - first.change])
    return terms * (not math.isnan(later.score))


def fit_follow_up(trajectories: Mapping[str, Sequence[VisitRecord]]) -> FollowUpModel | None:
    """Fit one regression for each pattern of missing data. `trajectories` must hold out-of-fold predictions."""
    pairs = [pair for pair in iter_visit_pairs(trajectories) if not math.isnan(pair[1].rating + pair[1].score)]
    if not pairs:
        return None
    visits = [(speaker, record.visit) for speaker, trajectory in trajectories.items() for record in trajectory]
    names = get_visit_order(visit for _, visit in visits)
    shared = find_shared_texts((speaker, visit.name) for speaker, visit in visits)
    names = [name for name in names if len(names) <= MAX_NAMED_VISITS and name in shared and not is_personal_text(name)]
    # By speaker. `pairs` is in time order, so the last visit's time remains.
    elapsed = {first.bags[0].speaker: later.visit.position - first.visit.position for first, later in pairs}
    longest = sorted(elapsed.values())[-MIN_SHARING_SPEAKERS:]
    model = FollowUpModel(names, sum(longest) / len(longest), {})
    for has_rating, recording_count in product((True, False), (2, 1, 0)):
        key = f"rating {has_rating:d}, recordings {recording_count}"
        masked_pairs = [_mask_pair(*pair, has_rating, recording_count) for pair in pairs]
        masked_pairs = [pair for pair in masked_pairs if _get_availability_key(*pair) == key]
        if len({first.bags[0].group for first, _ in masked_pairs}) >= MIN_SPEAKERS:
            model.weights[key] = _fit_weights(model, masked_pairs)
    return model if model.weights else None


def _mask_pair(first: VisitRecord, later: VisitRecord, has_rating: bool, recording_count: int) -> VisitPair:
    first = first if has_rating else replace(first, rating=math.nan)
    first = first if recording_count == 2 else replace(first, score=math.nan, change=math.nan)
    return first, later if recording_count else replace(later, score=math.nan)


def _fit_weights(model: FollowUpModel, pairs: Sequence[VisitPair]) -> np.ndarray:
    """Return trend weights, then speech weights, which are fitted after partialling out the trend terms."""
    trend = np.array([model.compute_trend_terms(*pair) for pair in pairs])
    speech = np.array([_compute_speech_terms(*pair) for pair in pairs])
    ratings, counts = np.array([later.rating for _, later in pairs]), Counter(first.bags[0].group for first, _ in pairs)
    sample_weight = np.array([1 / counts[first.bags[0].group] for first, _ in pairs])  # each speaker's sum to 1
    penalty = np.diag([1e-9, 1e-9, TREND_PENALTY / 12, *[TREND_PENALTY] * len(model.named_visits)])
    pseudo_inverse = np.linalg.solve(trend.T * sample_weight @ trend + penalty, trend.T * sample_weight)
    speech_residuals, rating_residuals = (values - trend @ (pseudo_inverse @ values) for values in (speech, ratings))
    speech_weights = stack_scores(speech_residuals.T[:, :, None], rating_residuals, sample_weight).weights
    return np.append(pseudo_inverse @ (ratings - speech @ speech_weights), speech_weights)
