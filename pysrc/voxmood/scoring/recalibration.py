"""Recalibration of a model on its predictions for a few rated speakers of a new site."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from voxmood.clinical.recalibration import ScoreCorrection, recalibrate_classes, recalibrate_scores
from voxmood.clinical.reliability import DETECTABLE_CHANGE_METRIC
from voxmood.data.bags import Bag, average_parts, group_bags
from voxmood.data.columns import Label, normalise_column
from voxmood.data.labels import Rating, fill_missing_by_speaker, read_labels
from voxmood.data.utterances import Utterance
from voxmood.errors import UserError, print_message, suggest_name
from voxmood.experiment.conf_files import reserve_unique_name
from voxmood.formats.spreadsheets import align_columns
from voxmood.model.schema import Model, Repeatability
from voxmood.model.scorer import Scorer
from voxmood.numerics import compute_balanced_weights
from voxmood.scoring.batch import ScoreOptions, read_scoring_input
from voxmood.training.fusion import Fusion
from voxmood.training.selection import BagPredictions
from voxmood.training.specs import COVARIATES, FINAL, FOLLOW_UP, WITH_COVARIATES
from voxmood.training.stacking import Stack
from voxmood.training.training_set import assign_folds, list_units

MIN_SPEAKERS = 4
MAX_FOLDS = 20
MIN_MARGIN = 1e-6  # errors are divided by the margin


@dataclass(frozen=True)
class LocalSite:
    model: Model
    predictions: BagPredictions  # of `final`
    interval_scales: np.ndarray  # (bags,): multipliers of the model's margin
    covariate_outputs: np.ndarray | None = None  # (bags, outputs) of the system `covariates`, if the input has them

    @classmethod
    def from_input(cls, scorer: Scorer, source: Path, options: ScoreOptions) -> LocalSite:
        """Score the rated bags of `source`, and print the reason for each row that is not used."""
        rating, rows = scorer.model.rating, read_scoring_input(source, scorer, options)
        bags = group_bags(rows)
        labels = _read_local_labels(rows, bags, rating, source, options.target)
        if len(labels) < len(bags):
            print_message(f"{len(bags) - len(labels)} of {len(bags)} bags have no rating, and are skipped.")
        outputs, scales = {}, {}
        for unit, score in scorer.score(rows, [unit for bag in bags if bag.key in labels for unit in bag.units]):
            for key, reason in zip(unit.utterances, score.reasons, strict=True):
                if reason:
                    print_message(f"Not used: {rows[key].origin}: {reason}")
            if score.output is not None:
                outputs[unit.key], scales[unit.key] = np.array(score.output), np.array(score.interval_scale)
        bags = [bag for bag in bags if average_parts(bag, outputs) is not None]
        if (speaker_count := len({bag.group for bag in bags})) < MIN_SPEAKERS:
            raise UserError(
                f"{source} has {speaker_count} rated speakers that could be scored, but recalibration needs at least "
                f"{MIN_SPEAKERS}. Add speakers; ten or more are recommended."
            )
        targets = rating.encode_labels([labels[bag.key] for bag in bags], rating.predicts)
        if rating.predicts == "class" and len(set(targets)) < 2:
            raise UserError(f"all speakers of {source} are in one class, so no bias can be estimated. Add the others.")
        means = np.array([average_parts(bag, outputs) for bag in bags])
        predictions = BagPredictions(bags, {FINAL: rating.convert_outputs(means, *[rating.predicts] * 2)}, targets)
        interval_scales = np.array([average_parts(bag, scales) for bag in bags])
        return cls(scorer.model, predictions, interval_scales, _score_covariates(scorer.model, rows, bags))

    def recalibrate_model(self) -> Model:
        """Return the model with a new `final`, whose only member is the previous `final`.

        `follow-up`, `final+covariates` and the screening rule were fitted to a calibrated `final`, so they read the new
        one with their weights and threshold unchanged. Differences of scores are multiplied by the correction's slope.
        """
        model, (stack, correction) = self.model, self._fit_final(np.ones(len(self.predictions.bags), bool))
        previous_name = reserve_unique_name("before-recalibration", {name.casefold() for name in model.members})
        fusions = {name: fusion for name, fusion in model.fusions.items() if name not in (FINAL, WITH_COVARIATES)}
        fusions[previous_name] = replace(model.fusions[FINAL], margin=model.margin)
        fusions[FINAL] = Fusion(model.rating.predicts, {previous_name: model.rating.predicts}, stack=stack)
        if WITH_COVARIATES in model.fusions:
            fusions[WITH_COVARIATES] = self._recalibrate_with_covariates(stack, correction)
        screening = model.screening | ({previous_name: model.screening[FINAL]} if FINAL in model.screening else {})
        model = replace(model, fusions=fusions, screening=screening)
        if correction is None:
            return model
        return replace(
            model,
            margin=self._margin * correction.margin_factor,
            follow_up=model.follow_up and model.follow_up.drop_personal_visits().scale_change_term(correction.slope),
            repeatability=model.repeatability and _scale_repeatability(model.repeatability, correction.slope),
        )

    def format_comparison(self) -> str:
        """Return a table of the metrics before recalibration and, cross-validated by speaker, after it."""
        groups, outputs = [bag.group for bag in self.predictions.bags], self.predictions.outputs[FINAL]
        fold_count = min(len(set(groups)), MAX_FOLDS)
        folds = assign_folds(groups, self.predictions.targets.tolist(), fold_count, seed=0)
        recalibrated, factors = np.empty_like(outputs), np.ones(len(groups))
        for held_out in (folds == fold for fold in range(fold_count)):
            stack, correction = self._fit_final(~held_out)
            recalibrated[held_out] = stack.predict(outputs[None, held_out])
            factors[held_out] = correction.margin_factor if correction else 1
        before = self._format_metrics(outputs, self._margin)
        after = self._format_metrics(recalibrated, self._margin * factors)
        table = align_columns([["", *before], ["before", *before.values()], ["after", *after.values()]])
        sentences = [
            *self._describe_changes(),
            "Estimates from few speakers are imprecise. They are also optimistic if the model was trained on these "
            "speakers, which it cannot check: in that case, keep the original model.",
        ]
        title = f"{len(groups)} bags of {len(set(groups))} local speakers, cross-validated by speaker:"
        return "\n".join([title, table, *sentences])

    @property
    def _margin(self) -> float:
        return max(self.model.margin or 0, MIN_MARGIN)

    def _fit_final(self, mask: np.ndarray) -> tuple[Stack, ScoreCorrection | None]:
        """Fit the correction on the bags in the boolean `mask`. For classes, there is only the stack."""
        outputs, targets = self.predictions.outputs[FINAL][mask], self.predictions.targets[mask]
        sample_weight = self.predictions.sample_weight[mask]
        if self.model.margin is None:
            return recalibrate_classes(outputs, targets, sample_weight), None
        margins = self._margin * self.interval_scales[mask]
        correction = recalibrate_scores(outputs[:, 0], targets, sample_weight, margins)
        return correction.stack, correction

    def _recalibrate_with_covariates(self, final_stack: Stack, final_correction: ScoreCorrection | None) -> Fusion:
        """Correct the bias that `final+covariates` still has when it reads the new `final`, if that can be measured."""
        fusion, local = self.model.fusions[WITH_COVARIATES], self.predictions
        margin, stack = max(fusion.margin or 0, MIN_MARGIN), fusion.stack
        if self.covariate_outputs is None or stack is None:
            factor = max(final_correction.margin_factor, 1) if final_correction else None
            return replace(fusion, margin=factor and margin * factor)
        members = {FINAL: final_stack.predict(local.outputs[FINAL][None]), COVARIATES: self.covariate_outputs}
        outputs = stack.predict(fusion.convert_outputs(members, self.model.rating))
        if final_correction is None:
            bias = recalibrate_classes(outputs, local.targets, local.sample_weight).bias
            return replace(fusion, stack=replace(stack, bias=stack.bias + bias))
        scores = self.model.rating.to_scores(outputs, "score")
        correction = recalibrate_scores(scores, local.targets, local.sample_weight, np.full(len(scores), margin))
        return replace(fusion, stack=_compose_stack(stack, correction), margin=margin * correction.margin_factor)

    def _describe_changes(self) -> Iterator[str]:
        """Yield a sentence on each thing that `recalibrate_model` changes."""
        model, new_model = self.model, self.recalibrate_model()
        stack, correction = self._fit_final(np.ones(len(self.predictions.bags), bool))
        if correction is None:
            biases = (f"{name} {bias:+.2f}" for name, bias in zip(model.rating.classes, stack.bias, strict=True))
            yield f"The classes' logits change by: {', '.join(biases)}."
        else:
            yield f"The new score is {correction.slope:.3f} x the old one {correction.intercept:+.3f}."
            yield f"The 90% interval's half-width was {model.margin:.3g}, and is now {new_model.margin:.3g}."
            if correction.local_factor < correction.min_factor:
                yield (
                    f"The local errors alone would give {self._margin * correction.local_factor:.3g}, but the model's "
                    "training speakers would have such small errors too, so they do not narrow the interval."
                )
        if model.repeatability and new_model.repeatability:
            old, new = (r.metrics[DETECTABLE_CHANGE_METRIC][0] for r in (model.repeatability, new_model.repeatability))
            yield f"The least detectable change was {old:.3g}, and is now {new:.3g}."
        if model.follow_up:
            yield f"{FOLLOW_UP} reads the new score, and keeps the training site's trend over visits."
        if WITH_COVARIATES in model.fusions and self.covariate_outputs is None:
            yield f"{WITH_COVARIATES} reads the new score. Add its covariates' columns to correct its own bias too."
        elif WITH_COVARIATES in model.fusions:
            yield f"{WITH_COVARIATES} reads the new score, and its remaining bias was corrected in the same way."

    def _format_metrics(self, outputs: np.ndarray, margins: np.ndarray | float) -> dict[str, str]:
        targets, rating = self.predictions.targets, self.model.rating
        if rating.predicts == "class":
            recall = np.average(outputs.argmax(axis=1) == targets, weights=compute_balanced_weights(targets))
            return {"UAR": f"{100 * recall:.1f}"}
        errors = rating.to_scores(outputs, "score") - targets
        return {
            "RMSE": f"{np.sqrt(np.mean(errors**2)):.3f}",
            "bias": f"{errors.mean():+.3f}",
            "90% intervals cover": f"{np.mean(np.abs(errors) <= margins * self.interval_scales):.0%}",
        }


def _score_covariates(model: Model, rows: Mapping[str, Utterance], bags: Sequence[Bag]) -> np.ndarray | None:
    """Return the (bags, outputs) of the system `covariates`, or None if `model` lacks it or `rows` lack a column."""
    if WITH_COVARIATES not in model.fusions:
        return None
    scorer = Scorer(model, COVARIATES)
    if not {name for row in rows.values() for name in row.columns}.issuperset(scorer.columns):
        return None
    scores = scorer.score(fill_missing_by_speaker(rows, scorer.columns), list_units(bags))
    outputs = {unit.key: np.array(score.output) for unit, score in scores if score.output is not None}
    return np.array([average_parts(bag, outputs) for bag in bags])


def _compose_stack(stack: Stack, correction: ScoreCorrection) -> Stack:
    """Return a stack whose output is that of `stack` after `correction`."""
    slope, intercept = correction.slope, correction.intercept
    if curve := stack.curve:
        return replace(stack, curve=replace(curve, slope=slope * curve.slope, offset=slope * curve.offset + intercept))
    return replace(stack, weights=slope * stack.weights, bias=slope * stack.bias + intercept)


def _scale_repeatability(repeatability: Repeatability, slope: float) -> Repeatability:
    """Multiply the detectable change and its interval by `slope`. An affine map leaves the ICC unchanged."""
    value, low, high, count = repeatability.metrics[DETECTABLE_CHANGE_METRIC]
    scaled = slope * value, low and slope * low, high and slope * high, count
    return replace(repeatability, metrics=repeatability.metrics | {DETECTABLE_CHANGE_METRIC: scaled})


def _read_local_labels(
    rows: Mapping[str, Utterance], bags: Sequence[Bag], rating: Rating, source: Path, target: str
) -> dict[str, Label]:
    """Return the labels by bag key. Reject implausible ones, since one error among ten would bias every later score."""
    column, columns = normalise_column(target or rating.name), {name for row in rows.values() for name in row.columns}
    if column not in columns:
        raise UserError(
            f"{source} has no ratings in a column '{target or rating.name}'. Give a sheet or a data directory with "
            f"that column, or select another column with --target. {suggest_name(column, sorted(columns))}"
        )
    labels = read_labels(rows, bags, column, rating.task, rating.source_scale)
    for key, label in labels.items():
        if rating.scale:
            low, high = rating.scale.low, rating.scale.high
            is_valid, expected = 2 * low - high <= float(label) <= 2 * high - low, f"scores from {low:g} to {high:g}"
        else:
            is_valid, expected = rating.encode_labels([label], "class")[0] >= 0, f"one of {', '.join(rating.classes)}"
        if not is_valid:
            raise UserError(f"{rows[key].origin}: {column} is '{label}'; expected {expected}. Correct or remove it.")
    return labels
