"""Screening: a binary decision rule, fitted on the training set, for a score's cut-off or one of two classes."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from voxmood.data.columns import Label, normalise_label, parse_number
from voxmood.data.labels import Condition, OutputType, Rating, Scale
from voxmood.errors import UserError
from voxmood.numerics import fit_logistic
from voxmood.training.selection import gather_bags
from voxmood.training.training_set import TrainingSet, UnitPredictions

SLOPE_PENALTY = 0.1  # keeps the slope finite if the training classes are separable
_NEGATIVE_CLASS_PATTERN = re.compile(
    r"(0(\.0)?|no|n|false|neg(ative)?|absent|hc|cn|ctrl|controls?|healthy|normal|well|none|minimal|remission|low"
    r"|euthymic|neutral|(non|not|no)[ _-]?.+|(healthy|normal)[ _-].+)",
    re.IGNORECASE,
)


class ScreeningResult(NamedTuple):
    value: float  # the predicted score, or the positive class's probability
    is_positive: bool
    risk: float  # the probability of the condition at the training prevalence; NaN if unknown


@dataclass(frozen=True)
class ScreeningRule:
    condition: Condition
    threshold: float  # the minimum positive value
    slope: float | None = None  # logit(risk) = slope * x + intercept, where x is the score or the class's logit
    intercept: float = 0.0

    def screen_outputs(self, rating: Rating, predicts: OutputType, outputs: np.ndarray) -> list[ScreeningResult]:
        """Return a result for each row of `outputs`, a (rows, outputs) array of type `predicts`."""
        if rating.scale:
            values = x = rating.to_scores(outputs, predicts)
        else:
            values = outputs[:, rating.encode_labels([self.condition.positive], "class")[0]]
            x = np.log(values.clip(1e-9) / (1 - values).clip(1e-9))
        log_odds = (math.nan if self.slope is None else self.slope) * x + self.intercept
        risks = 1 / (1 + np.exp(-log_odds.clip(-30, 30)))
        is_positive = values >= self.threshold
        return list(map(ScreeningResult, values.tolist(), is_positive.tolist(), risks.tolist(), strict=True))


def make_class_rule(condition: Condition, prevalence: float) -> ScreeningRule:
    """Return a rule whose risk adds the log-odds of `prevalence`, since class probabilities assume a uniform prior."""
    return ScreeningRule(condition, 0.5, 1.0, math.log(max(prevalence, 1e-9) / max(1 - prevalence, 1e-9)))


def fit_screening(
    condition: Condition, training: TrainingSet, predictions: UnitPredictions, predicts: OutputType
) -> ScreeningRule:
    """Fit a rule to out-of-fold `predictions`.

    Predicted scores are shrunk towards the mean, so few would reach a high cut-off. The threshold is instead the score
    whose risk equals the prevalence, which maximises the sum of sensitivity and specificity.
    """
    if condition.cutoff is None:
        is_positive = [condition.is_met_by(training.labels[bag.key]) for bag in training.bags]
        return make_class_rule(condition, np.mean(is_positive).item())
    validation = gather_bags(training, training.validation_bags, {"": predictions}, "score")
    scores = training.rating.to_scores(validation.outputs[""], predicts)
    targets = (validation.targets >= condition.cutoff).astype(float)
    if not np.ptp(targets):
        return ScreeningRule(condition, condition.cutoff)
    prevalence = float(np.average(targets, weights=validation.sample_weight))
    log_odds = math.log(prevalence / (1 - prevalence))
    slope, intercept = fit_logistic(scores, targets, validation.sample_weight[None], SLOPE_PENALTY)[0].tolist()
    if not slope > 0 or np.ptp(scores) < 1e-9:  # the scores are uninformative
        return ScreeningRule(condition, condition.cutoff, 0.0, log_odds)
    return ScreeningRule(condition, (log_odds - intercept) / slope, slope, intercept)


def find_condition(cutoff: str, labels: Iterable[Label], scale: Scale | None) -> Condition | None:
    """Infer the condition from the training `labels`. `cutoff` is a score, the positive class of two, or empty."""
    counts = Counter(labels)
    if not any(isinstance(label, str) for label in counts):
        if cutoff and parse_number(cutoff) is None:
            raise UserError(f"--cutoff is '{cutoff}'. Give the lowest score that counts as positive, such as 10.")
        value = parse_number(cutoff) if cutoff else scale.present_from if scale else None
        return None if value is None else Condition(cutoff=value)
    classes = sorted(map(str, counts))
    matches = [name for name in classes if normalise_label(name) == normalise_label(cutoff)]
    if cutoff and (len(classes) != 2 or not matches):
        raise UserError(f"--cutoff is '{cutoff}', but must name one of two classes. The classes: {', '.join(classes)}.")
    if len(classes) != 2:
        return None

    def get_positive_rank(name: str) -> tuple[object, ...]:
        severity = scale.classes.index(name) if scale else parse_number(name) or 0
        return not _NEGATIVE_CLASS_PATTERN.fullmatch(name), severity, -counts[name]

    return Condition(positive=matches[0] if matches else max(classes, key=get_positive_rank))
