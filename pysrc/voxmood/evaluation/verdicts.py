"""What the results do and do not show: against the mean, against each shortcut, and for change over visits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from voxmood.data.visits import Visit
from voxmood.errors import format_count, join_phrases
from voxmood.evaluation.added_value import estimate_added_correlation
from voxmood.evaluation.change import Observations, compute_within_metrics
from voxmood.evaluation.metric_tables import WITHIN, Scope, format_estimate
from voxmood.evaluation.metrics import is_constant
from voxmood.evaluation.predictions import Case
from voxmood.evaluation.results import Comparison, Results
from voxmood.intervals import Difference, Estimate
from voxmood.training.specs import BASELINE, COVARIATES, FINAL, FOLLOW_UP

MIN_SPEAKERS, MIN_SPEAKERS_PER_CLASS = 10, 3  # below these, interval coverage is untested and no gain is claimed
OUTCOME_DESCRIPTIONS = {1: "better", 0: "not shown to be better", -1: "worse"}
AGAINST_MEAN, AGAINST_SHORTCUTS, ADDED_TO_SHORTCUT = "Against the mean", "Against shortcuts", "Added to a shortcut"
OVERALL, TRACKING, ADDED_TO_COVARIATES, LATER_VISITS = "Verdict", "Change", "What speech adds", "Follow-up"


@dataclass(frozen=True)
class Verdict:
    topic: str  # the prefix of its line in RESULTS
    claim: str
    evidence: str
    outcome: int  # a key of `OUTCOME_DESCRIPTIONS`
    caveat: str = ""  # why nothing is claimed, whatever the interval
    comparison: Comparison | None = None
    correlation: Estimate | None = None  # the evidence of a verdict that has no `comparison`
    shortcut_outcomes: dict[str, int] = field(default_factory=dict)  # by baseline, from the best to the worst

    def __str__(self) -> str:
        return " ".join(filter(None, [f"{self.topic}: {self.claim}.", self.evidence, self.caveat]))


def get_sample_size_caveat(cases: Sequence[Case], metric: str) -> str:
    """Return a caveat if `cases` has too few speakers to test a difference in `metric`, else an empty string."""
    if (count := len({case.bag.group for case in cases})) < MIN_SPEAKERS:
        return f"Showing a difference needs {MIN_SPEAKERS} speakers, and this comparison has {count}."
    rarest, count = Counter(label for label, _ in {(c.true_label, c.bag.group) for c in cases}).most_common()[-1]
    if metric == "uar" and count < MIN_SPEAKERS_PER_CLASS:
        return f"Showing a difference needs {MIN_SPEAKERS_PER_CLASS} speakers in each class, and {rarest} has {count}."
    return ""


def get_outcome(difference: Difference, caveat: str = "") -> int:
    """Return the sign of the gain, or 0 if its interval includes 0 or there is a `caveat`."""
    low, high = difference.gain.low or 0, difference.gain.high or 0
    return 0 if caveat else (low > 0) - (high < 0)


def judge_results(
    results: Results, visits: Mapping[str, Visit], confounds: Mapping[str, Mapping[str, np.ndarray]], covered: set[str]
) -> dict[str, Verdict]:
    """Return the verdicts by topic, in reading order.

    `confounds` has the input vectors, by bag key, of the systems that read columns or duration. `covered` names the
    baselines that read only covariates, so that the verdict on the covariates already says what speech adds to them.
    """
    judge, best = _Judge(results), results.best_baseline
    verdicts = [judge.against_mean]
    if len(judge.outcomes) > 1:
        verdicts.append(judge.judge_shortcuts())
    if best not in covered and not is_constant(results.cases[results.headline][best]):
        vectors = [confounds[name] for name in sorted(confounds, key=lambda name: name != best) if name != COVARIATES]
        verdicts.append(judge.judge_addition(ADDED_TO_SHORTCUT, best, vectors))
    verdicts.append(judge.judge_overall())
    if visits and results.metric == "rmse":
        verdicts.append(judge.judge_tracking(visits))
    if COVARIATES in confounds:
        verdicts.append(judge.judge_addition(ADDED_TO_COVARIATES, COVARIATES, [confounds[COVARIATES]]))
    if pairs := results.list_baseline_comparisons(FOLLOW_UP):
        verdicts.append(judge.judge_comparison(LATER_VISITS, pairs[0], "the best baseline without speech"))
    return {verdict.topic: verdict for verdict in verdicts}


class _Judge:
    def __init__(self, results: Results) -> None:
        self._results, self._cases, self._caveat = results, results.cases[results.headline], ""
        if results.headline.set in results.tuning_sets:
            self._caveat = "The model was selected on these same recordings, which biases the result."
        elif results.has_only_seen_speakers:
            self._caveat = "Every speaker or recording in this set was also trained on."
        self._pairs = {pair.against: pair for pair in results.list_baseline_comparisons(FINAL)}
        reference = "the training mean" if results.metric == "rmse" else "chance"
        self.against_mean = self.judge_comparison(AGAINST_MEAN, self._pairs[results.constant_baseline], reference)
        # A shortcut may do worse than the mean, and beating it then shows nothing.
        max_outcome = max(self.against_mean.outcome, 0)
        self.outcomes = {
            name: min(self.judge_comparison("", p, "").outcome, max_outcome) for name, p in self._pairs.items()
        }

    def judge_comparison(self, topic: str, comparison: Comparison, reference: str, caveat: str = "") -> Verdict:
        (system, against, scope, difference), metric = comparison, self._results.metric
        cases, metrics = self._results.cases[scope][system], self._results.metrics[scope]
        caveat = self._caveat or get_sample_size_caveat(cases, metric) or caveat
        if not caveat and get_outcome(difference) > 0 and is_constant(self._cases[FINAL]):
            caveat = "The model gives everyone the same prediction, so speech is not the cause of this gain."
        first, second = (format_estimate(metric, metrics[name][metric], False) for name in (system, against))
        speakers, outcome = (
            format_count(len({case.bag.group for case in cases}), "speaker"),
            get_outcome(difference, caveat),
        )
        evidence = (
            f"{metric.upper()} on {scope}: {first}, against {second} for {against}; the paired gain over {speakers} is "
            f"{format_estimate(metric, difference.gain)}."
        )
        claim = f"{system} is {OUTCOME_DESCRIPTIONS[outcome]} than {reference}"
        return Verdict(topic, claim, evidence, outcome, caveat, comparison)

    def judge_shortcuts(self) -> Verdict:
        outcomes = {name: o for name, o in self.outcomes.items() if name != self._results.constant_baseline}
        clauses = [
            f"{description} than {join_phrases(names)}"
            for outcome, description in OUTCOME_DESCRIPTIONS.items()
            if (names := [name.removeprefix(BASELINE) for name in outcomes if outcomes[name] == outcome])
        ]
        claim = f"{FINAL} is {'; '.join(clauses)}"
        return Verdict(AGAINST_SHORTCUTS, claim, "", min(outcomes.values()), shortcut_outcomes=outcomes)

    def judge_overall(self) -> Verdict:
        """Require a gain over every baseline: an intersection-union test, which needs no multiplicity correction."""
        best, caveat = self._results.best_baseline, ""
        unbeaten = [name for name, outcome in self.outcomes.items() if outcome < 1]
        if unbeaten and get_outcome(self._pairs[best].difference) > 0:
            caveat = f"Success needs a gain over every baseline, and that is not shown for {unbeaten[-1]}."
        verdict = self.judge_comparison(OVERALL, self._pairs[best], "the best trivial baseline", caveat)
        if verdict.outcome < 1 <= self.against_mean.outcome:
            return replace(verdict, evidence=f"It does predict the rating, but a shortcut may too. {verdict.evidence}")
        return verdict

    def judge_addition(self, topic: str, name: str, confounds: Sequence[Mapping[str, np.ndarray]]) -> Verdict:
        """Judge whether `final` holds information on the rating that the system `name` and `confounds` lack."""
        metric, metrics = self._results.metric, self._results.metrics[self._results.headline]
        caveat = self._caveat or get_sample_size_caveat(self._cases[FINAL], metric)
        correlation = estimate_added_correlation(self._cases[FINAL], self._cases[name], confounds)
        if metric == "uar" and metrics[name][metric].value == 100:
            correlation = None
        evidence = "The predictions do not vary, or nothing is left to predict."
        if correlation:
            adjusted = "them" if name == COVARIATES else "it, and for any duration and confound columns"
            interval = format_estimate("pearson", correlation)
            evidence = f"Adjusted for {adjusted}, its correlation with the rating is {interval}."
        outcome = int(not caveat and correlation is not None and (correlation.low or 0) > 0)
        reference = "the covariates" if name == COVARIATES else f"the best shortcut, {name.removeprefix(BASELINE)}"
        claim = f"{FINAL} {'adds' if outcome else 'is not shown to add'} to {reference}"
        return Verdict(topic, claim, evidence, outcome, caveat, correlation=correlation)

    def judge_tracking(self, visits: Mapping[str, Visit]) -> Verdict:
        """Require a positive correlation after detrending too, since practice can shift all speakers together."""
        headline, caveat = self._results.headline, self._caveat
        within, outcome = self._results.metrics.get(Scope(headline.set, WITHIN), {}).get(FINAL, {}), 0
        evidence = "No correlation within speakers can be measured: too few have ratings and predictions that vary."
        if "pearson" in within:
            observations = Observations.from_cases(self._cases[FINAL], visits)
            detrended = compute_within_metrics(observations, detrend=True).get("pearson")
            if (count := observations.changing_speaker_count) < MIN_SPEAKERS:
                caveat = (
                    caveat or f"Showing that needs {MIN_SPEAKERS} speakers whose ratings vary, and there are {count}."
                )
            outcome = int(not caveat and all(r and (r.low or 0) > 0 for r in (within["pearson"], detrended)))
            evidence = (
                f"Within {count} speakers of {headline}, r is {format_estimate('pearson', within['pearson'])}, and "
                f"{format_estimate('pearson', detrended) if detrended else 'undefined'} after removing their common "
                f"trend. A true change of 10 points moves the prediction by {10 * within['responsiveness'].value:.1f}."
            )
        claim = "final tracks" if outcome else "final is not shown to track"
        return Verdict(
            TRACKING, f"{claim} change within speakers", evidence, outcome, caveat, correlation=within.get("pearson")
        )
