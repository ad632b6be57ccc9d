"""Detection of leakage (speakers or audio in both training and held-out data) and of non-speech predictors."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from voxmood.data.bags import Bag, find_connected_components, find_equivalent_speakers
from voxmood.data.columns import INVALID_CELL_PREFIX, Label, normalise_label
from voxmood.data.labels import get_cell
from voxmood.errors import format_count
from voxmood.evaluation.predictions import Case
from voxmood.experiment.experiment import Experiment
from voxmood.experiment.fits import is_background

MAX_EXAMPLES, MAX_REPORTED_COLUMNS, MAX_CATEGORIES = 3, 5, 100
MIN_EXPLAINED_VARIANCE = 0.1
MIN_TEST_STATISTIC = 8  # explained variance times the speaker count; exceeded by chance in about 1 of 500 columns
_NON_CATEGORICAL_COLUMNS = ("bag", "video", "turns", "patient")
_LEAK_MESSAGES = {
    "speaker": "{0} shares {2} with {1} ({3}).",
    "audio": "{1} also has the audio of {2} of {0} ({3}).",
    "link": "{2} of {0} may also be in {1}, because of a similar name or shared audio ({3}).",
}


@dataclass(frozen=True)
class Audit:
    seen: set[str]  # keys of held-out bags whose group was also used to train or tune their fit
    findings: list[str]
    duplicates: list[list[str]]  # sets of utterance keys that share audio


def audit_experiment(experiment: Experiment) -> Audit:
    """Check every fit for leaked speakers and audio, and for held-out classes that training lacks."""
    bags, shared_audio, keys_by_audio = experiment.bags, experiment.shared_audio, defaultdict(list)
    audio_ids = find_connected_components((key for pair in shared_audio for key in pair), shared_audio)
    for key, audio_id in sorted(audio_ids.items()):
        keys_by_audio[audio_id].append(key)

    seen: set[str] = set()
    leaks: dict[tuple[str, str, str], set[str]] = defaultdict(set)  # by cause, held-out set and training source
    for fit in experiment.fits:
        sources = {"train": fit.train, "the background corpus": fit.background}
        sources |= {"dev": fit.held_out["dev"]} if fit.chooses_on_dev else {}
        for source, keys in sources.items():
            groups, speakers = {bags[key].group for key in keys}, {bags[key].speaker for key in keys} - {""}
            source_audio = {audio_ids[row] for key in keys for row in bags[key].utterances if row in audio_ids}
            for name, held_out in fit.held_out.items():
                for bag in (bags[key] for key in held_out if name != source and bags[key].group in groups):
                    seen.add(bag.key)
                    if name == "unlabelled":  # such as a missed visit's row. It enters no metric, so nothing leaks
                        continue
                    if has_shared_audio := any(audio_ids.get(key) in source_audio for key in bag.utterances):
                        leaks["audio", name, source].add(bag.name)
                    if bag.speaker in speakers or not has_shared_audio:
                        leaks["speaker" if bag.speaker in speakers else "link", name, source].add(bag.speaker)
    findings = [
        _LEAK_MESSAGES[cause].format(
            *sets, format_count(len(ids), "recording" if cause == "audio" else "speaker"), _format_examples(ids)
        )
        for (cause, *sets), ids in leaks.items()
    ]

    if pairs := find_equivalent_speakers(bag.speaker for bag in bags.values()):
        findings.append(
            f"similar names occur in {format_count(len(pairs), 'pair')} of speakers "
            f"({_format_examples(map(' and '.join, pairs))}), "
            "possibly altered by a spreadsheet. Each pair is one group in folds and intervals; rename distinct people."
        )
    background = set(filter(is_background, bags))
    if withheld := {key for fit in experiment.fits for key in background - set(fit.background)}:
        examples = _format_examples({bags[key].speaker or bags[key].name for key in withheld})
        findings.append(
            f"held-out data shares a speaker or audio with {format_count(len(withheld), 'background recording')} "
            f"({examples}), which those fits did not train on."
        )
    if duplicates := list(keys_by_audio.values()):
        examples = " = ".join(experiment.utterances[key].id for key in duplicates[0][:MAX_EXAMPLES])
        findings.append(
            f"the audio of {format_count(len(duplicates), 'recording')} recurs, wholly or partly, under several ids "
            f"({examples}); see duplicates.tsv. Their speakers are one group in folds and intervals."
        )
    return Audit(seen, findings + _describe_unseen_classes(experiment), duplicates)


def find_predictive_columns(experiment: Experiment) -> list[str]:
    """Return a finding for each categorical column that predicts the target by leave-one-speaker-out mean encoding."""
    bags, target = [experiment.bags[key] for key in experiment.labels], experiment.settings.target
    truth, rows = _to_matrix(list(experiment.labels.values())), [experiment.utterances[bag.key] for bag in bags]
    groups, explained = np.unique([bag.group for bag in bags], return_inverse=True)[1], {}

    def sum_by_category(codes: np.ndarray) -> np.ndarray:
        """Return (bags, outputs + 1): the sum of `truth` over each bag's category, then the category's size."""
        return np.column_stack([np.bincount(codes, weights)[codes] for weights in [*truth.T, np.ones(len(truth))]])

    skipped = {target, *_NON_CATEGORICAL_COLUMNS, experiment.arms and experiment.arms.column}
    for column in sorted({name for row in rows for name in row.columns if name not in skipped}):
        texts = [row.columns.get(column, "") for row in rows]
        examples = dict(zip(texts, rows, strict=True))
        is_categorical = 1 < len(examples) <= min(MAX_CATEGORIES, len(rows) / 2)
        if is_categorical and not any(text.startswith(INVALID_CELL_PREFIX) for text in examples):
            categories = {text: str(normalise_label(get_cell(row, column) or "")) for text, row in examples.items()}
            codes = np.unique([categories[text] for text in texts], return_inverse=True)[1]
            codes_by_speaker = np.unique(codes * len(rows) + groups, return_inverse=True)[1]
            other_speakers = sum_by_category(codes) - sum_by_category(codes_by_speaker)
            predicted = (other_speakers[:, :-1] + 0.5 * truth.mean(axis=0)) / (other_speakers[:, -1:] + 0.5)
            explained[column] = _compute_explained_variance(predicted, truth, bags)
    ranked, findings = sorted(filter(explained.get, explained), key=lambda name: -explained[name]), []
    for name in ranked[:MAX_REPORTED_COLUMNS]:
        is_baseline = name in experiment.config.confound_columns
        findings.append(
            f"the column {name} alone predicts {target}: it explains {explained[name]:.0%} of its variance. "
            + ("It is a baseline." if is_baseline else f"Unless it derives from the rating, add --confounds {name}.")
        )
    remaining = ranked[MAX_REPORTED_COLUMNS:]
    return findings + [f"the columns {', '.join(remaining)[:400]} also predict {target}."] * bool(remaining)


def check_interviewer_confound(cases: Sequence[Case], target: str) -> list[str]:
    """Return one finding if `cases`, the held-out predictions of baseline-interviewer, predict `target`."""
    if not cases:
        return []
    if np.isnan(cases[0].true_score):
        interleaved = _to_matrix([str(label) for case in cases for label in (case.prediction.label, case.true_label)])
    else:
        interleaved = _to_matrix([score for case in cases for score in (case.prediction.score, case.true_score)])
    if not (fraction := _compute_explained_variance(interleaved[::2], interleaved[1::2], [c.bag for c in cases])):
        return []
    return [
        f"the interviewer's voice alone predicts {target}: baseline-interviewer explains {fraction:.0%} of its "
        "variance. The ratings are confounded with the interviewer's identity or speaking style."
    ]


def _format_examples(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:MAX_EXAMPLES]) + (", ..." if ordered[MAX_EXAMPLES:] else "")


def _describe_unseen_classes(experiment: Experiment) -> list[str]:
    labels, unseen_by_set = experiment.labels, defaultdict[str, set[str]](set)
    for fit in experiment.fits if experiment.task == "classify" else ():
        trained = {labels[key] for key in fit.train}
        for name, keys in fit.held_out.items():
            unseen_by_set[name] |= {str(labels[key]) for key in keys if key in labels and labels[key] not in trained}
    message = "the class {} occurs in {} but not in train, so every recording of it counts as an error."
    return [message.format(_format_examples(classes), name) for name, classes in unseen_by_set.items() if classes]


def _to_matrix(labels: Sequence[Label]) -> np.ndarray:
    """Return classes as one-hot rows, or scores as a (bags, 1) column."""
    if isinstance(labels[0], str):
        classes = np.unique(labels, return_inverse=True)[1]
        return np.eye(classes.max() + 1)[classes]
    return np.array(labels)[:, None]


def _compute_explained_variance(predicted: np.ndarray, truth: np.ndarray, bags: Sequence[Bag]) -> float:
    """Return R squared, or 0 if it is too small to distinguish from chance with the speakers of `bags`."""
    fraction = 1 - np.square(predicted - truth).sum() / (np.square(truth - truth.mean(axis=0)).sum() + 1e-12)
    threshold = max(MIN_EXPLAINED_VARIANCE, MIN_TEST_STATISTIC / len({bag.group for bag in bags}))
    return float(fraction) if fraction >= threshold else 0.0
