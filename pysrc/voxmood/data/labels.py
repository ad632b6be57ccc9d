"""The prediction target (a score on a scale, or a class), and the parsing of label columns into one label per bag.

A system's *output* for one unit is a row of numbers: one score, a probability for each class, or the probabilities
that the condition is absent and present.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from voxmood.data.bags import Bag, get_consistent_value
from voxmood.data.columns import Label, check_cell, normalise_label, parse_number
from voxmood.data.disclosure import MIN_SHARING_SPEAKERS, round_range, round_to_range
from voxmood.data.utterances import Utterance
from voxmood.errors import UserError

Task = Literal["classify", "regress"]
OutputType = Literal["score", "class", "presence"]

PRESENCE_CLASSES = ("absent", "present")
# "none" is omitted because it is a severity class.
MISSING_TEXTS = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "-", "--", "–", "—", "?", "."}
MISSING_CODES = {99, 777, 888, 997, 998, 999, 9999, 99999, -7, -8, -9, -77, -88, -98, -99, -888, -999, -9999}
MAX_CLASSES = 100


class MissingCodeError(UserError):
    """A rating is a missing-value code, such as 999."""


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    classes: tuple[str, ...]
    cuts: tuple[float, ...]  # the thresholds between adjacent classes
    presence_cut: float
    present_from: float | None = None  # the published cut-off, or the one that --cutoff gave; else None

    @property
    def is_dichotomised(self) -> bool:
        """Whether the two classes are the sides of --cutoff. A named scale's cuts lie between its values."""
        return self.cuts == (self.present_from,)

    def to_class_indices(self, scores: Sequence[float] | np.ndarray) -> np.ndarray:
        return np.searchsorted(self.cuts, scores, "right")


@dataclass(frozen=True)
class Condition:
    """The screening target: a score of `cutoff` or more or, without a cut-off, the class `positive`."""

    cutoff: float | None = None
    positive: str = ""

    def is_met_by(self, label: Label) -> bool:
        if self.cutoff is None:
            return normalise_label(str(label)) == normalise_label(self.positive)
        return float(label) >= self.cutoff

    def format_description(self, target: str) -> str:
        return f"{target} is {self.positive if self.cutoff is None else format(self.cutoff, 'g') + ' or more'}"


@dataclass(frozen=True)
class Rating:
    """The prediction target of one fit, derived only from its training labels."""

    name: str
    classes: tuple[str, ...]
    scale: Scale | None = None  # None when the labels are classes
    class_scores: tuple[float, ...] = ()  # each class's mean training score
    source_scale: Scale | None = None  # the scale that converted the corpus's scores to `classes`, if any

    @property
    def task(self) -> Task:
        return "regress" if self.scale else "classify"

    @property
    def predicts(self) -> OutputType:
        """The output type of the system `final`."""
        return "score" if self.scale else "class"

    def get_class_names(self, predicts: OutputType) -> tuple[str, ...]:
        return PRESENCE_CLASSES if predicts == "presence" else self.classes

    def count_classes(self, predicts: OutputType) -> int:
        return 0 if predicts == "score" else len(self.get_class_names(predicts))

    def encode_labels(self, labels: Sequence[Label], predicts: OutputType) -> np.ndarray:
        """Convert `labels` to a learner's targets: scores, or class indices with -1 for a class unseen in training."""
        if self.scale is None:
            index_by_class = {normalise_label(name): index for index, name in enumerate(self.classes)}
            indices = {label: index_by_class.get(normalise_label(str(label)), -1) for label in set(labels)}
            return np.array([indices[label] for label in labels], int)
        scores = np.array(labels, float)
        if predicts == "presence":
            return (scores >= self.scale.presence_cut).astype(int)
        return scores if predicts == "score" else self.scale.to_class_indices(scores)

    def to_scores(self, outputs: np.ndarray, predicts: OutputType) -> np.ndarray:
        """Convert rows of `outputs` to scores clipped to the scale. Class probabilities give their expected score."""
        if self.scale is None or predicts == "presence":
            return np.full(len(outputs), np.nan)
        scores = outputs[:, 0] if predicts == "score" else outputs @ self.class_scores
        return np.clip(scores, self.scale.low, self.scale.high)

    def to_class_indices(self, outputs: np.ndarray, predicts: OutputType) -> np.ndarray:
        return self.encode_labels(list(outputs[:, 0]), "class") if predicts == "score" else outputs.argmax(axis=1)

    def convert_outputs(self, outputs: np.ndarray, predicts: OutputType, output_type: OutputType) -> np.ndarray:
        return self.to_scores(outputs, predicts)[:, None] if output_type == "score" else outputs


def fit_rating(
    name: str, task: Task, labels: Sequence[Label], scale: Scale | None, cutoff: float | None = None
) -> Rating:
    """Fit a `Rating` to `labels`. The default `scale` spans their range, and is split at `cutoff` or the median."""
    if task == "classify":
        return Rating(name, tuple(sorted(set(map(str, labels)))), source_scale=scale)
    scores = np.array(labels, float)
    if scale is None:
        values = np.unique(scores)
        midpoints = (values[:-1] + values[1:]) / 2
        cut = float(midpoints[min(np.searchsorted(midpoints, np.median(scores)), len(midpoints) - 1)])
        if cutoff is not None and values[0] < cutoff <= values[-1]:
            cut = cutoff
        else:
            cutoff = None
        scale = Scale(*round_range(float(values[0]), float(values[-1])), ("low", "high"), (cut,), cut, cutoff)
    classes, edges = scale.to_class_indices(scores), (scale.low, *scale.cuts, scale.high)
    centres = [(edges[index] + edges[index + 1]) / 2 for index in range(len(scale.classes))]
    class_scores = [scores[classes == i].mean() if i in classes else centre for i, centre in enumerate(centres)]
    for index in range(len(centres)):
        if 0 < len(set(scores[classes == index])) < MIN_SHARING_SPEAKERS:  # the mean may be one speaker's rating
            class_scores[index] = round_to_range(float(class_scores[index]), scale.high - scale.low)
    return Rating(name, scale.classes, scale, tuple(map(float, class_scores)))


def get_cell(utterance: Utterance, column: str) -> str | None:
    """Return the normalised text of `column`, or None if it is empty or a missing-value marker such as `NA`."""
    text = unicodedata.normalize("NFC", " ".join(check_cell(utterance.columns.get(column, "")).split()))
    return None if text.casefold() in MISSING_TEXTS else text


def infer_task(utterances: Mapping[str, Utterance], column: str, has_scale: bool = False) -> Task:
    """Infer regression from numbers, and classification from text or 0 and 1. A mixture (a likely typo) is an error."""
    texts = [(text, row) for row in utterances.values() if (text := get_cell(row, column))]
    words = [(text, row) for text, row in texts if parse_number(text) is None]
    if words and (len(words) < len(texts) or all(re.fullmatch(r"[+-]?\d*,\d+|\d+", text) for text, _ in words)):
        raise UserError(
            f"{words[0][1].origin}: {column} is '{words[0][0]}', in a column that looks numeric. Write it "
            "like 12 or 7.5, or leave it empty; or give --task classify if the values are classes."
        )
    return "classify" if words or (not has_scale and {parse_number(text) for text, _ in texts} == {0, 1}) else "regress"


def read_labels(
    utterances: Mapping[str, Utterance], bags: Sequence[Bag], column: str, task: Task, scale: Scale | None
) -> dict[str, Label]:
    """Return the labels in `column` by bag key, omitting unlabelled bags."""
    texts = {key: text for key, row in utterances.items() if (text := get_cell(row, column))}
    labels: dict[str, Label]
    if task == "regress":
        _check_missing_codes([(parse_number(text), utterances[key]) for key, text in texts.items()], column, scale)
        labels = {key: _parse_score(text, utterances[key], column, scale) for key, text in texts.items()}
    elif scale:
        labels = {key: _parse_scale_class(text, utterances[key], column, scale) for key, text in texts.items()}
    else:
        labels = dict(_unify_class_names(texts, column))
    bag_labels = {
        bag.key: get_consistent_value(bag.name, column, [(labels.get(key), utterances[key]) for key in bag.utterances])
        for bag in bags
    }
    return {key: label for key, label in bag_labels.items() if label is not None}


def _check_missing_codes(cells: Sequence[tuple[float | None, Utterance]], column: str, scale: Scale | None) -> None:
    """Raise `MissingCodeError` for any of `MISSING_CODES` outside `scale` or, without one, far from all ratings."""
    ratings = [number for number, _ in cells if number is not None and number not in MISSING_CODES]
    if not (ratings or scale):
        return
    low, high = (scale.low, scale.high) if scale else (min(ratings), max(ratings))
    if not scale:
        low, high = max(low - (high - low) / 2, -1 if low >= 0 else -float("inf")), high + max(high - low, high / 2) / 2
    coded = [(number, row) for number, row in cells if number in MISSING_CODES and not low <= (number or 0) <= high]
    if coded:
        origins = [coded[0][1].origin, *(row.origin.rpartition(", ")[2] for _, row in coded[1:20])]
        codes = " or ".join(sorted({f"{number:g}" for number, _ in coded}))
        raise MissingCodeError(
            f"{', '.join(origins)}{', ...' if coded[20:] else ''}: {column} is {codes}, which looks like a code for a "
            "missing rating. Leave such cells empty or, if they are real ratings, give a --scale that includes them."
        )


def _parse_score(text: str, row: Utterance, column: str, scale: Scale | None) -> float:
    score = parse_number(text)
    if score is None:
        raise UserError(f"{row.origin}: {column} is '{text}', not a number. Correct it, or leave it empty.")
    if scale and not scale.low <= score <= scale.high:
        raise UserError(
            f"{row.origin}: {column} is {text}, off the scale's {scale.low:g} to {scale.high:g}. "
            "Correct it, leave it empty if it is unknown, or choose another --scale."
        )
    return score


def _parse_scale_class(text: str, row: Utterance, column: str, scale: Scale) -> str:
    for name in scale.classes:
        if normalise_label(name) == normalise_label(text):
            return name
    return scale.classes[scale.to_class_indices([_parse_score(text, row, column, scale)])[0]]


def _unify_class_names(texts: Mapping[str, str], column: str) -> dict[str, str]:
    """Map each key of `texts` to the most frequent spelling of its class."""
    counts = Counter(texts.values())
    names = {normalise_label(text): text for text in sorted(counts, key=lambda text: (counts[text], text))}
    if len(names) > MAX_CLASSES:
        raise UserError(f"{column} has {len(names)} classes; the maximum is {MAX_CLASSES}. Check --target and --task.")
    return {key: names[normalise_label(text)] for key, text in texts.items()}


def fill_missing_by_speaker(rows: Mapping[str, Utterance], columns: Iterable[str]) -> dict[str, Utterance]:
    """Fill missing cells of `columns` with the speaker's first value: exports often give it on one row only."""
    filled = dict(rows)
    for column in columns:
        with_speaker = (row for row in reversed(filled.values()) if row.speaker)
        texts = {row.speaker: text for row in with_speaker if (text := get_cell(row, column))}
        for key, row in filled.items():
            if row.speaker in texts and not get_cell(row, column):
                filled[key] = replace(row, columns=row.columns | {column: texts[row.speaker]})
    return filled
