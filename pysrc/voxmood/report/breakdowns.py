"""Detailed results: by subgroup, by treatment arm, over time in a recording, and under simulated degradations."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from voxmood.data.bags import Bag, Unit, copy_unit, make_copy_key
from voxmood.data.columns import Label, parse_number
from voxmood.data.utterances import Utterance
from voxmood.evaluation.associations import compute_q_values
from voxmood.evaluation.metric_tables import get_bag_cell
from voxmood.evaluation.metrics import compute_metrics
from voxmood.evaluation.predictions import Case
from voxmood.evaluation.summary import Summary
from voxmood.evaluation.treatment import iter_effects
from voxmood.experiment.experiment import Experiment
from voxmood.intervals import Estimate
from voxmood.model.scorer import Scorer, UnitScore
from voxmood.training.specs import FINAL

MAX_SUBGROUPS, MAX_TIMELINE_POINTS, MAX_TREATMENT_MEASURES = 12, 400, 8
DEGRADATIONS = {"noise": "noise at 15 dB", "room": "a room with 0.6 s of reverberation", "phone": "a phone line"}
ROBUSTNESS_SAMPLE = 480, 1, 20  # seconds of speech, then the minimum and maximum recording counts; limits run time


def _parse_numeric_column(experiment: Experiment, bags: Sequence[Bag], column: str) -> dict[str, float]:
    """Return the values of `column` by bag key. Empty if it is categorical, with at most 4 distinct numbers."""
    parsed = {bag.key: parse_number(get_bag_cell(bag, experiment.utterances, column) or "") for bag in bags}
    numbers = {key: number for key, number in parsed.items() if number is not None}
    return numbers if len(set(numbers.values())) > 4 else {}


def compute_subgroup_metrics(experiment: Experiment, cases: Sequence[Case]) -> dict[str, dict[str, Estimate]]:
    """Compute the metrics of `cases` for each category of each confound. Numeric confounds are split into tertiles."""
    metrics = {}
    for column in experiment.config.confound_columns:
        numbers, groups = _parse_numeric_column(experiment, [case.bag for case in cases], column), defaultdict(list)
        edges = np.quantile(list(numbers.values()), [1 / 3, 2 / 3], method="lower") if numbers else np.empty(0)
        for case in sorted(cases, key=lambda case: numbers.get(case.bag.key, np.inf)):
            text = (get_bag_cell(case.bag, experiment.utterances, column) or "unknown").casefold()
            groups[int(np.searchsorted(edges, numbers[case.bag.key])) if case.bag.key in numbers else text].append(case)
        for name, members in list(groups.items())[:MAX_SUBGROUPS]:
            if not isinstance(name, str):
                name = f"{numbers[members[0].bag.key]:g} to {numbers[members[-1].bag.key]:g}"
            metrics[f"{column}: {name}"] = compute_metrics(members)
    return metrics


def build_treatment_table(summary: Summary) -> list[list[str]]:
    """Tabulate the effects on the rating and on `final`, then the clearest on measures, with q-values among those."""
    effects, primary = list(iter_effects(summary.treatment)), (summary.experiment.settings.target, FINAL)
    others = sorted((row for row in effects if row[0] not in primary), key=lambda row: row[3].p)
    q_values = compute_q_values([effect.p for *_, effect in others])[:MAX_TREATMENT_MEASURES]
    rows = [(row, "") for row in effects if row[0] in primary]
    rows += [(row, f"{q:.2g}") for row, q in zip(others, q_values, strict=False)]
    return [["outcome", "arm", "visit", "difference in change [95% interval]", "p", "q", "n"]] + [
        [outcome, arm, visit.name, "{:.3g} [{:.3g}, {:.3g}]".format(*effect), f"{effect.p:.2g}", q, str(effect.n)]
        for (outcome, arm, visit, effect), q in rows
    ]


def collect_numeric_confounds(experiment: Experiment) -> dict[str, list[tuple[float, Label]]]:
    """Return the (value, label) pairs of the labelled bags for each numeric confound."""
    bags = [experiment.bags[key] for key in experiment.labels]
    return {
        column: [(number, experiment.labels[key]) for key, number in numbers.items()]
        for column in experiment.config.confound_columns
        if (numbers := _parse_numeric_column(experiment, bags, column))
    }


def compute_example_timelines(
    experiment: Experiment, scorer: Scorer, cases: Sequence[Case]
) -> dict[str, dict[str, np.ndarray]]:
    """Score three of `cases`, from low to high labels, and return a timeline by title and by system.

    A timeline is (points, 2): the time in seconds, and the score or the probability of the true class.
    """
    if not scorer.has_timeline:
        return {}
    rating, utterances, examples = scorer.model.rating, experiment.utterances, {}
    ordered = sorted(cases, key=lambda case: experiment.labels[case.bag.key])
    for case in (ordered[index] for index in sorted({len(ordered) * sixths // 6 for sixths in (1, 3, 5)})):
        lines = defaultdict(list)
        for unit, score in scorer.score(utterances, case.bag.units[:1], timeline=True):
            for track in score.tracks:
                predicts = scorer.model.systems[track.system].predicts
                is_first_file = utterances[unit.utterances[track.utterance]].source == utterances[unit.key].source
                if predicts == "presence" or not is_first_file:
                    continue
                if rating.scale:
                    values = rating.to_scores(track.outputs, predicts)
                else:
                    class_index = rating.encode_labels([str(case.true_label)], "class")[0]
                    values = track.outputs[:, class_index] * (class_index >= 0)
                lines[track.system].append(np.column_stack([track.times.mean(axis=1), values]))
        if lines:
            label = experiment.labels[case.bag.key]
            title = f"{case.bag.name[-45:]} (true: {label if isinstance(label, str) else format(label, 'g')})"
            examples[title] = {name: _downsample_points(np.concatenate(parts)) for name, parts in lines.items()}
    return examples


def _downsample_points(points: np.ndarray) -> np.ndarray:
    return np.array([part.mean(axis=0) for part in np.array_split(points, min(len(points), MAX_TIMELINE_POINTS))])


def build_robustness_table(
    scorer: Scorer, utterances: Mapping[str, Utterance], units: Sequence[Unit]
) -> list[list[str]]:
    """Tabulate how each of `DEGRADATIONS` changes the predictions for `units`. Empty if the model reads no audio."""
    if not (units and scorer.reads_audio):
        return []
    degradations = dict(enumerate(["", *DEGRADATIONS]))
    rows = {
        make_copy_key(key, index): replace(utterances[key], degradation=degradation)
        for unit in units
        for key in unit.utterances
        for index, degradation in degradations.items()
    }
    augmented_units = [copy_unit(unit, index) for unit in units for index in degradations]
    scores = {unit.key: score for unit, score in scorer.score(rows, augmented_units)}
    is_score = scorer.model.rating.scale is not None
    columns = ["mean shift", "mean absolute shift"] if is_score else ["class changed", "mean probability shift"]
    table = [["simulated condition", "n", *columns, "flagged or rejected"]]
    for index, title in enumerate(DEGRADATIONS.values(), 1):
        pairs = [(scores[make_copy_key(unit.key, 0)], scores[make_copy_key(unit.key, index)]) for unit in units]
        pairs = [(clean, degraded) for clean, degraded in pairs if clean.output is not None]
        flagged_count = sum(degraded.output is None or bool(degraded.flags) for _, degraded in pairs)
        table.append([title, str(len(pairs)), *_format_shifts(scorer, pairs), str(flagged_count)])
    return table


def _format_shifts(scorer: Scorer, pairs: Sequence[tuple[UnitScore, UnitScore]]) -> list[str]:
    if not (scored := [(clean.output, degraded.output) for clean, degraded in pairs if degraded.output is not None]):
        return ["-", "-"]
    (before, after), rating = np.array(scored).transpose(1, 0, 2), scorer.model.rating
    if rating.scale:
        shifts = rating.to_scores(after, "score") - rating.to_scores(before, "score")
        return [f"{shifts.mean():+.2f}", f"{np.abs(shifts).mean():.2f}"]
    changed_count = (after.argmax(axis=1) != before.argmax(axis=1)).sum()
    return [str(changed_count), f"{np.abs(after - before).sum(axis=1).mean() / 2:.2f}"]
