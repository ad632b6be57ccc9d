"""The data for a finished experiment's reports, and its plain-text form, the file RESULTS."""

import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from voxmood.analysis.diarization.diarizer import Conversation
from voxmood.audio.quality import AudioQuality
from voxmood.data.utterances import Utterance
from voxmood.errors import format_count
from voxmood.evaluation.associations import FALSE_DISCOVERY_RATE, Association
from voxmood.evaluation.audit import Audit
from voxmood.evaluation.metric_tables import format_tables
from voxmood.evaluation.results import Results
from voxmood.evaluation.treatment import TreatmentAnalysis, iter_effects
from voxmood.evaluation.verdicts import Verdict
from voxmood.experiment.experiment import Experiment
from voxmood.training.specs import CONSTANT_BASELINES, FINAL

SYNTHETIC_NOTICE = "Synthetic demo corpus: these results show that the recipe works, and do not apply to real speech."


class ExcludedUtterance(NamedTuple):
    utterance: Utterance
    set: str
    reason: str


class Sweep(NamedTuple):  # its fields are the columns of sweeps.tsv
    fit: str
    system: str
    candidate: str
    metric: str
    value: float
    chosen: bool


@dataclass(frozen=True)
class Summary:
    experiment: Experiment
    results: Results
    verdicts: dict[str, Verdict]  # by topic
    notice: str  # that the model, or every fold's, found no signal; else empty
    audit: Audit
    shortcuts: list[str]  # audit findings about non-speech predictors of the target
    excluded: list[ExcludedUtterance]
    sweeps: list[Sweep]
    notes: list[str]
    curves: dict[str, list[float]]
    associations: list[Association]
    treatment: dict[str, TreatmentAnalysis]  # by outcome
    flags: dict[str, list[str]]  # by key of held-out bag
    quality: dict[str, AudioQuality]  # by utterance key
    conversations: dict[str, Conversation]  # by utterance key

    @property
    def protocol(self) -> str:
        if column := self.experiment.settings.hold_out:
            return f"holding out one {column} at a time"
        fold_count = len(self.experiment.fits) - 1
        return f"cross-validation by speaker in {fold_count} folds" if fold_count else "a fixed split"

    @property
    def interval_coverage(self) -> str | None:
        """A sentence on the coverage and width of the 90% prediction intervals on the headline set."""
        if self.experiment.task != "regress":
            return None
        cases, clauses = self.results.cases[self.results.headline], []
        for name in (FINAL, CONSTANT_BASELINES["score"]):
            low, high, truth = np.array([(c.prediction.low, c.prediction.high, c.true_score) for c in cases[name]]).T
            coverage = np.mean((low <= truth) & (truth <= high))
            clauses.append(f"cover {coverage:.1%} with a mean width of {np.mean(high - low):.2f}")
        return f"final's 90% intervals {clauses[0]}; the mean baseline's {clauses[1]}."

    @property
    def remarks(self) -> list[str]:
        findings = (self.audit.findings or ["no shared speakers or duplicated audio."]) + self.shortcuts
        remarks, row_count = [f"Audit: {finding}" for finding in findings], len(self.experiment.utterances)
        if count := sum(conversation.is_interview for conversation in self.conversations.values()):
            remarks.append(f"Interviews, of which only the patient's turns were analysed: {count} of {row_count} rows.")
        if count := len({row.utterance.id for row in self.excluded}):
            remarks.append(f"Excluded from at least one system: {count} of {row_count} rows; see excluded.tsv.")
        if flag_counts := Counter(flag for flags in self.flags.values() for flag in flags):
            counts = ", ".join(f"{flag} {count}" for flag, count in flag_counts.most_common())
            flagged = sum(map(bool, self.flags.values()))
            remarks.append(
                f"Flagged: {flagged} of {len(self.flags)} held-out recordings ({counts}); see predictions.tsv."
            )
        return remarks + describe_skipped_systems(self.experiment) + list(filter(None, [self.interval_coverage]))


def describe_skipped_systems(experiment: Experiment) -> list[str]:
    """Return a sentence for each reason why configured systems were skipped."""
    reasons = experiment.config.left_out
    return [
        f"Left out {', '.join(name for name in reasons if reasons[name] == reason)}: {reason}."
        for reason in dict.fromkeys(reasons.values())
    ]


def _describe_study_statistics(summary: Summary) -> list[str]:
    """Return a line on associations.tsv, and one on each effect on the rating and on `final` at an arm's last visit."""
    lines, arms, last_effects = [], summary.experiment.arms, {}
    if associations := summary.associations:
        count, top = sum(row.q < FALSE_DISCOVERY_RATE for row in associations), associations[0]
        lines.append(
            f"Associations: q is under {FALSE_DISCOVERY_RATE} in {count} of {format_count(len(associations), 'test')}; "
            f"see associations.tsv. The smallest, {top.q:.2g}, is for {top.measure}, {top.level} speakers."
        )
    for outcome, arm, visit, effect in iter_effects(summary.treatment):
        if arms and outcome in (summary.experiment.settings.target, FINAL):
            last_effects[outcome, arm] = (
                f"Treatment: from {arms.first_visit.name} to {visit.name}, the change in {outcome} with {arm} minus "
                f"that with {arms.names[0]} is {effect.estimate:.3g} [{effect.ci_low:.3g}, {effect.ci_high:.3g}]; "
                f"p = {effect.p:.2g}."
            )
    return [*lines, *last_effects.values()]


def format_summary(summary: Summary) -> str:
    experiment, results = summary.experiment, summary.results
    target, condition = experiment.settings.target, experiment.condition
    title = f"Target: {target}. UAR and accuracy in percent; [95% interval over speakers]."
    if condition:
        description = condition.format_description(target)
        title += f"\nScreening for: {description}. Sensitivity, specificity, PPV and NPV in percent."
    notice = [SYNTHETIC_NOTICE] * experiment.is_synthetic
    footer = [*summary.remarks, *_describe_study_statistics(summary), *notice, *filter(None, [summary.notice])]
    footer += map(str, summary.verdicts.values())
    paragraphs = [textwrap.fill(text, 110, subsequent_indent="  ", break_on_hyphens=False) for text in footer]
    return "\n".join([*notice, title, "", format_tables(results.metrics, results.tuning_sets), "", *paragraphs, ""])
