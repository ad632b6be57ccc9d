"""The report's first screen: each verdict as a question and an answer, in a clinician's terms and no others."""

from collections.abc import Iterator
from typing import NamedTuple

from voxmood.errors import format_count, join_phrases
from voxmood.evaluation import verdicts
from voxmood.evaluation.associations import FALSE_DISCOVERY_RATE
from voxmood.evaluation.summary import Summary
from voxmood.evaluation.verdicts import Verdict
from voxmood.intervals import Estimate
from voxmood.report.study_figures import describe_association
from voxmood.training.specs import BASELINE, FINAL

_ANSWERS = {1: "Yes", 0: "Not shown", -1: "No"}
_SHORTCUT_NAMES = {
    "duration": "the recording’s length",
    "non-speech": "the background noise",
    "interviewer": "the interviewer’s voice",
    "interviewer-column": "who interviewed",
    "speaker": "the speaker’s other ratings",
}


class Finding(NamedTuple):
    question: str
    outcome: int  # a key of `_ANSWERS`
    explanation: str

    @property
    def answer(self) -> str:
        return _ANSWERS[self.outcome]


def _name_shortcut(summary: Summary, system: str) -> str:
    if (name := system.removeprefix(BASELINE)) == "confounds":
        return f"{join_phrases(summary.experiment.config.confound_columns)} combined"
    return _SHORTCUT_NAMES.get(name, name.removesuffix("-column"))


def _format_interval(estimate: Estimate, number_format: str = ".2f") -> str:
    value = format(estimate.value, number_format)
    if estimate.low is None or estimate.high is None:
        return value
    return f"{value} (95% CI {estimate.low:{number_format}} to {estimate.high:{number_format}})"


def state_conclusion(summary: Summary) -> str:
    target, by_topic = f"“{summary.experiment.settings.target}”", summary.verdicts
    if by_topic[verdicts.OVERALL].outcome > 0:
        has_shortcuts = verdicts.AGAINST_SHORTCUTS in by_topic
        return f"Speech predicts {target}{', and does so better than every shortcut that was tried' * has_shortcuts}."
    additions = [
        by_topic[name] for name in (verdicts.ADDED_TO_SHORTCUT, verdicts.ADDED_TO_COVARIATES) if name in by_topic
    ]
    is_additive = bool(additions) and additions[0].outcome > 0
    if by_topic[verdicts.AGAINST_MEAN].outcome < 1:
        guess = "guessing the average" if summary.results.metric == "rmse" else "chance"
        return f"This study does not show that speech {'alone ' * is_additive}predicts {target} better than {guess}."
    outcomes = by_topic[verdicts.AGAINST_SHORTCUTS].shortcut_outcomes
    shortcut = _name_shortcut(summary, min(outcomes, key=outcomes.__getitem__))
    if is_additive:
        return f"Speech helps to predict {target}, but on its own is not shown to do better than {shortcut}."
    return f"The predictions follow {target}, but a shortcut may explain that: {shortcut}."


def list_findings(summary: Summary) -> list[Finding]:
    findings = [_explain_verdict(summary, verdict) for verdict in summary.verdicts.values()]
    return [*filter(None, findings), *_explain_associations(summary), *_explain_treatment(summary)]


def _compare_values(summary: Summary, verdict: Verdict, first: str, second: str) -> str:
    """Return a sentence on the comparison of `verdict`, whose two systems the phrases `first` and `second` describe."""
    assert verdict.comparison
    (system, against, scope, difference), metric = verdict.comparison, summary.results.metric
    a, b = (summary.results.metrics[scope][name][metric].value for name in (system, against))
    if metric == "rmse":
        gain = _format_interval(difference.gain, ".2f" if b >= 0.1 else ".2g")
        return f"The typical error is {a:.3g} points {first}, and {b:.3g} {second}: a gain of {gain}."
    return (
        f"{a:.0f}% are recognised {first}, and {b:.0f}% {second}: a gain of {_format_interval(difference.gain, '.0f')}."
    )


def _describe_correlation(verdict: Verdict, context: str) -> str:
    if not verdict.correlation:
        return f"{context}, the predictions or the ratings hardly vary."
    return f"{context}, predictions and ratings correlate at {_format_interval(verdict.correlation)}."


def _explain_verdict(summary: Summary, verdict: Verdict) -> Finding | None:
    results, target = summary.results, summary.experiment.settings.target
    match verdict.topic:
        case verdicts.AGAINST_MEAN if results.metric == "rmse":
            question = f"Do the predictions beat guessing the average “{target}”?"
            text = _compare_values(summary, verdict, "with speech", "without")
            if correlation := results.metrics[results.headline][FINAL].get("pearson"):
                text += f" Predictions and ratings correlate at {_format_interval(correlation)}."
        case verdicts.AGAINST_MEAN:
            question, text = (
                "Do the predictions beat chance?",
                _compare_values(summary, verdict, "from speech", "by chance"),
            )
        case verdicts.AGAINST_SHORTCUTS:
            question, outcomes = "Do they beat every shortcut?", verdict.shortcut_outcomes
            text = " ".join(
                f"{prefix}: {'; '.join(names)}."
                for outcome, prefix in ((-1, "Worse than"), (0, "Not shown for"), (1, "Better than"))
                if (names := [_name_shortcut(summary, name) for name in outcomes if outcomes[name] == outcome])
            )
        case verdicts.ADDED_TO_SHORTCUT:
            question = f"Does speech add to the best shortcut, {_name_shortcut(summary, results.best_baseline)}?"
            text = _describe_correlation(verdict, "Allowing for shortcuts")
        case verdicts.ADDED_TO_COVARIATES:
            question = f"Does speech add to {join_phrases(summary.experiment.config.covariate_columns)}?"
            text = _describe_correlation(verdict, "Among otherwise similar participants")
        case verdicts.TRACKING:
            question = "Do the predictions track a patient’s change?"
            text = _describe_correlation(verdict, "Within patients")
            if verdict.correlation and (verdict.correlation.low or 0) > 0 and not (verdict.outcome or verdict.caveat):
                text += " A trend that all patients share may explain that."
        case verdicts.LATER_VISITS:
            question = "Given the first rating, does speech help to predict later ones?"
            text = _compare_values(summary, verdict, "with speech", "without")
        case _:
            return None  # the overall verdict is the conclusion
    return Finding(question, verdict.outcome, f"{text} {verdict.caveat}".strip())


def _explain_associations(summary: Summary) -> Iterator[Finding]:
    if associations := summary.associations:
        count, top = len({row.measure for row in associations if row.q < FALSE_DISCOVERY_RATE}), associations[0]
        text = f"{count or 'None'} of {len({row.measure for row in associations})}, allowing for the number of tests."
        if count:
            correlation = _format_interval(Estimate(top.estimate, top.ci_low, top.ci_high, top.n))
            text += f" The clearest is “{describe_association(top)}”, with a correlation of {correlation}."
            if not summary.experiment.config.covariate_columns:
                text += " This does not allow for shortcuts."
        yield Finding(
            f"Are single measures of speech related to “{summary.experiment.settings.target}”?", int(count > 0), text
        )


def _explain_treatment(summary: Summary) -> Iterator[Finding]:
    """Yield each arm's effect on the rating at its last visit. With several arms, "Yes" is Bonferroni-corrected."""
    arms, target = summary.experiment.arms, summary.experiment.settings.target
    if arms and (analysis := summary.treatment.get(target)):
        last_effects = {arm: (visit, effect) for (arm, visit), effect in analysis.effects.items()}
        for arm, (visit, effect) in last_effects.items():
            interval = _format_interval(Estimate(*effect[:3], effect.n))
            text = (
                f"By {visit.name}, the difference in change is {interval}, in {format_count(effect.n, 'participant')}."
            )
            question = f"Did “{target}” change differently with {arm} than with {arms.names[0]}?"
            is_significant = effect.p * len(last_effects) < 0.05
            text += " That may be chance, given the number of arms." * (effect.p < 0.05 and not is_significant)
            yield Finding(question, int(is_significant), text)
