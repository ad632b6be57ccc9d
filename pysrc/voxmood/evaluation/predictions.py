"""Predictions in a form common to all systems, and their conversion to and from table columns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from voxmood.clinical.screening import ScreeningResult, ScreeningRule
from voxmood.data.bags import Bag, average_parts
from voxmood.data.columns import Label, parse_number
from voxmood.data.labels import OutputType, Rating
from voxmood.errors import UserError, suggest_name
from voxmood.formats.spreadsheets import read_tsv
from voxmood.training.degradation import average_interval_scales
from voxmood.training.specs import CONSTANT_BASELINES, FINAL
from voxmood.training.training_set import UnitPredictions

HEADLINE_SETS = ("test", "cv", "dev")  # the main results come from the first of these that has labels


@dataclass(frozen=True)
class Prediction:
    score: float  # NaN when the labels are classes
    label: str  # the class, or the score's class
    probabilities: dict[str, float]  # empty for a score
    low: float = math.nan  # the 90% interval of a score
    high: float = math.nan
    screen: ScreeningResult | None = None

    @property
    def value(self) -> Label:
        return self.label if math.isnan(self.score) else self.score

    @property
    def screen_cells(self) -> dict[str, object]:
        screen = self.screen
        return {"screen": "positive" if screen.is_positive else "negative", "risk": screen.risk} if screen else {}


@dataclass(frozen=True)
class Case:
    """A bag with its prediction and, if it is labelled, its ground truth."""

    bag: Bag
    prediction: Prediction
    true_score: float = math.nan
    true_label: str | None = None
    is_positive: bool = False  # the ground truth of the screened condition
    max_error: float = math.inf  # the width of a range that holds every prediction and rating
    is_cross_validated: bool = False
    is_constant: bool = False  # whether the system that predicted it ignores its input


def to_predictions(
    rating: Rating,
    predicts: OutputType,
    outputs: np.ndarray,
    margin: float | None = None,
    interval_scales: Sequence[float] = (),
    rule: ScreeningRule | None = None,
) -> list[Prediction]:
    """Convert each row of a system's `outputs` to a prediction. `interval_scales` multiply `margin`, row by row."""
    if not len(outputs):
        return []
    names, scores = rating.get_class_names(predicts), rating.to_scores(outputs, predicts)
    low = high = np.full(len(scores), np.nan)
    if margin is not None:
        margins = margin * np.array(interval_scales or 1.0)
        low, high = (rating.to_scores((scores + sign * margins)[:, None], "score") for sign in (-1, 1))
    labels = [names[index] for index in rating.to_class_indices(outputs, predicts)]
    probabilities = [{} if predicts == "score" else dict(zip(names, row, strict=True)) for row in outputs.tolist()]
    screens = rule.screen_outputs(rating, predicts, outputs) if rule else [None] * len(labels)
    if rule and predicts == "score" and rating.scale and rating.scale.is_dichotomised:
        labels = [names[screen.is_positive] for screen in screens if screen]  # one decision for one cut-off
    columns = scores.tolist(), labels, probabilities, low.tolist(), high.tolist(), screens
    return [Prediction(*fields) for fields in zip(*columns, strict=True)]


def make_cases(
    bags: Sequence[Bag],
    outputs: Mapping[str, np.ndarray],
    labels: Mapping[str, Label],
    rating: Rating,
    predicts: OutputType,
    part: str | None = None,
    margin: float | None = None,
    interval_scales: UnitPredictions | None = None,
    rule: ScreeningRule | None = None,
    *,
    is_cross_validated: bool = False,
    is_constant: bool = False,
) -> list[Case]:
    """Return a case for each bag that has `outputs` (by unit key), averaged over its parts or taken from `part`."""
    rows = {bag: row for bag in bags if (row := average_parts(bag, outputs, part)) is not None}
    labelled = [bag.key for bag in rows if bag.key in labels]
    encoded = rating.encode_labels([labels[key] for key in labelled], "presence" if predicts == "presence" else "class")
    names = rating.get_class_names(predicts)
    true_labels = {key: names[i] if i >= 0 else str(labels[key]) for key, i in zip(labelled, encoded, strict=True)}
    scales = [average_interval_scales(bag, interval_scales, part) for bag in rows] if interval_scales else []
    predictions, cases = to_predictions(rating, predicts, np.array(list(rows.values())), margin, scales, rule), []
    scores = [rating.scale.low, rating.scale.high, *(float(labels[key]) for key in labelled)] if rating.scale else [0]
    provenance = max(scores) - min(scores), is_cross_validated, is_constant
    for bag, prediction in zip(rows, predictions, strict=True):
        true_score = float(labels.get(bag.key, math.nan)) if rating.scale else math.nan
        is_positive = bool(rule and bag.key in labels and rule.condition.is_met_by(labels[bag.key]))
        cases.append(Case(bag, prediction, true_score, true_labels.get(bag.key), is_positive, *provenance))
    return cases


@dataclass(frozen=True)
class PredictionColumns:
    """The table columns of a prediction: its value, a score's interval and class, and any class probabilities."""

    is_score: bool
    has_interval: bool
    classes: Sequence[str]

    @classmethod
    def from_rating(cls, rating: Rating, predicts: OutputType, has_interval: bool = False) -> PredictionColumns:
        is_score = rating.scale is not None and predicts != "presence"
        return cls(is_score, has_interval and is_score, () if predicts == "score" else rating.get_class_names(predicts))

    @property
    def header(self) -> list[str]:
        interval = ["interval_low", "interval_high"] * self.has_interval
        return ["prediction", *interval, *["class"] * self.is_score, *(f"p_{name}" for name in self.classes)]

    def to_cells(self, prediction: Prediction | None) -> list[object]:
        if prediction is None:
            return [None] * len(self.header)
        interval = [prediction.low, prediction.high] * self.has_interval
        probabilities = [prediction.probabilities.get(name, 0.0) for name in self.classes]
        return [prediction.value, *interval, *[prediction.label] * self.is_score, *probabilities]


def read_cases(exp: Path, system: str = FINAL) -> dict[str, Case]:
    """Read the labelled cases of the headline set of `exp`, by id, except those whose speaker or audio leaked."""
    if not (exp / "predictions.tsv").is_file():
        raise UserError(f"{exp} has no predictions.tsv. Give the directory of a finished experiment.")
    final_rows = {row["id"]: row for row in read_tsv(exp / "predictions.tsv")}
    paths = {path.stem: path for path in (exp / "predictions").glob("*.tsv")}
    if system != FINAL and system not in paths:
        raise UserError(f"{exp} has no system '{system}'. {suggest_name(system, paths)}")
    all_rows = final_rows.values() if system == FINAL else read_tsv(paths[system])
    rows = [row for row in all_rows if row["truth"] and row["prediction"]]
    headline = next((name for name in HEADLINE_SETS if any(row["set"] == name for row in rows)), None)
    rows = [row for row in rows if row["set"] == headline and final_rows[row["id"]].get("seen") != "yes"]
    cells = (row.get(name, "") for row in all_rows for name in ("truth", "prediction", "interval_low", "interval_high"))
    scores = [score for score in map(parse_number, cells) if score is not None] or [0]
    provenance = max(scores) - min(scores), headline == "cv", system in CONSTANT_BASELINES.values()
    return {row["id"]: _parse_case(row, final_rows[row["id"]].get("group"), provenance) for row in rows}


def _parse_case(row: dict[str, str], group: str | None, provenance: tuple[float, bool, bool]) -> Case:
    bag, is_score = Bag(row["id"], row["id"], group or row["speaker"], ()), "class" in row
    score, truth = (float(row[name]) if is_score else math.nan for name in ("prediction", "truth"))
    risk = parse_number(row.get("risk", ""))
    screen = None if risk is None else ScreeningResult(score if is_score else risk, row["screen"] == "positive", risk)
    prediction = Prediction(score, row["class" if is_score else "prediction"], {}, screen=screen)
    label = row.get("true_class", "") if is_score else row["truth"]
    return Case(bag, prediction, truth, label, row.get("true_screen") == "positive", *provenance)


def is_tuned_on_headline(exp: Path) -> bool:
    """Return whether the only labelled held-out set of `exp` is a dev set that was used for model selection."""
    sets = {row["set"] for row in read_tsv(exp / "predictions.tsv") if row["truth"]}
    return sets == {"dev"} and "choices were made on this set" in (exp / "RESULTS").read_text()
