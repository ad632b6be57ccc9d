"""Metrics and paired comparisons, computed from every system's held-out predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from voxmood.clinical.reliability import estimate_reliability, group_test_retest_scores
from voxmood.data.visits import Visit
from voxmood.evaluation import change, metric_tables
from voxmood.evaluation.change import MIN_CHANGING_SPEAKERS, Observations
from voxmood.evaluation.metric_tables import ALL, BETWEEN, LATER, UNSEEN, WITHIN, MetricsByScope, Scope
from voxmood.evaluation.metrics import compare_systems, compute_metrics, is_constant
from voxmood.evaluation.predictions import HEADLINE_SETS, Case
from voxmood.intervals import Difference
from voxmood.training import specs
from voxmood.training.specs import BASELINE, CONSTANT_BASELINES, FINAL, FOLLOW_UP

Cases = Mapping[Scope, Mapping[str, Sequence[Case]]]  # by scope, then by system


class Comparison(NamedTuple):
    system: str
    against: str
    scope: Scope
    difference: Difference


@dataclass(frozen=True)
class Results:
    cases: Cases  # labelled cases only
    metrics: MetricsByScope
    headline: Scope
    metric: str
    comparisons: list[Comparison]
    tuning_sets: set[str]  # held-out sets that were used for model selection
    has_only_seen_speakers: bool  # in the headline set

    @property
    def final_differences(self) -> dict[str, Difference]:
        return {pair.against: pair.difference for pair in self.comparisons if pair.system == FINAL}

    @property
    def constant_baseline(self) -> str:
        return CONSTANT_BASELINES["score" if self.metric == "rmse" else "class"]

    @property
    def best_baseline(self) -> str:
        return self.list_baseline_comparisons(FINAL)[0].against

    def list_baseline_comparisons(self, system: str) -> list[Comparison]:
        """Return the comparisons of `system` with baselines, from the smallest gain to the largest."""
        pairs = [pair for pair in self.comparisons if pair.system == system and pair.against.startswith(BASELINE)]
        return sorted(pairs, key=lambda pair: pair.difference.gain.value)


def filter_labelled(cases: Cases) -> Cases:
    """Drop the unlabelled cases, and any system or scope that is then empty."""
    labelled: dict[Scope, dict[str, list[Case]]] = {}
    for scope, systems in cases.items():
        for system, system_cases in systems.items():
            if kept := [case for case in system_cases if case.true_label is not None]:
                labelled.setdefault(scope, {})[system] = kept
    return labelled


def compute_all_metrics(cases: Cases, visits: Mapping[str, Visit]) -> MetricsByScope:
    """Compute the metrics of labelled `cases`, adding test-retest, between and within subsets for repeated scores."""
    metrics = {scope: {name: compute_metrics(systems[name]) for name in systems} for scope, systems in cases.items()}
    for set_name in dict.fromkeys(scope.set for scope in cases):
        systems = cases.get(Scope(set_name, UNSEEN)) or cases.get(Scope(set_name, ALL), {})
        regressors = {name: systems[name] for name in systems if not np.isnan(systems[name][0].prediction.score)}
        if not regressors:
            continue
        first, first_cases = next(iter(regressors.items()))
        repeats = group_test_retest_scores(((case.bag, case.prediction.score) for case in first_cases), visits)
        if not is_constant(first_cases) and (retest := estimate_reliability(repeats, False, first_cases[0].max_error)):
            metrics[Scope(set_name, metric_tables.TEST_RETEST)] = {first: retest}
        if Observations.from_cases(first_cases, visits).changing_speaker_count < MIN_CHANGING_SPEAKERS:
            continue
        if FOLLOW_UP in (later := cases.get(Scope(set_name, LATER), {})):
            regressors[FOLLOW_UP] = later[FOLLOW_UP]
        for name, system_cases in regressors.items():
            observations = Observations.from_cases(system_cases, visits)
            if not is_constant(system_cases) and (name == first or np.ptp(observations.centred_scores[:, 0]) > 1e-9):
                metrics.setdefault(Scope(set_name, BETWEEN), {})[name] = change.compute_between_metrics(observations)
                if observations.is_repeated.any():
                    metrics.setdefault(Scope(set_name, WITHIN), {})[name] = change.compute_within_metrics(observations)
    return dict(sorted(metrics.items(), key=lambda item: item[0].set))


def evaluate_predictions(
    cases: Cases, metric: str, tuning_sets: set[str], not_comparable: set[str], visits: Mapping[str, Visit]
) -> Results:
    """Compute metrics, and compare final by `metric` with every system that is not in `not_comparable`."""
    labelled = filter_labelled(cases)
    preferred = [Scope(name, subset) for name in HEADLINE_SETS for subset in (UNSEEN, ALL)]
    headline = next(scope for scope in preferred if FINAL in labelled.get(scope, {}))
    pairs = [(FINAL, name, headline) for name in labelled[headline] if name not in {FINAL, *not_comparable}]
    pairs.append((specs.WITH_COVARIATES, specs.COVARIATES, headline))
    pairs += [(FOLLOW_UP, name, Scope(headline.set, LATER)) for name in (specs.TREND, specs.CARRY_FORWARD, FINAL)]
    comparisons = [
        Comparison(system, against, scope, difference)
        for system, against, scope in pairs
        if {system, against} <= labelled.get(scope, {}).keys()
        and (difference := compare_systems(labelled[scope][system], labelled[scope][against], metric))
    ]
    is_all_seen = headline.subset == ALL and Scope(headline.set, UNSEEN) in cases
    metrics = compute_all_metrics(labelled, visits)
    return Results(labelled, metrics, headline, metric, comparisons, tuning_sets, is_all_seen)
