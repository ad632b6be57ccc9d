"""Measure the power, false success rate, coverage and width of the 95% intervals on small samples of speakers.

With EXP, speakers are drawn from its held-out predictions, and the whole set gives the true values. Without it, the
data are simulated: skewed errors, repeated measures, and ridge regression that is cross-validated or tested.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from voxmood.clinical.screening import ScreeningResult
from voxmood.data.bags import Bag
from voxmood.evaluation.metrics import compare_systems, compute_metrics
from voxmood.evaluation.predictions import Case, Prediction, read_cases
from voxmood.evaluation.verdicts import get_outcome, get_sample_size_caveat
from voxmood.formats.spreadsheets import align_columns
from voxmood.intervals import Estimate

METRICS = "rmse", "pearson", "uar", "auc", "gain"
POPULATION_SIZE, FOLD_COUNT, DIMENSION = 20_000, 5, 30


class Draw(NamedTuple):
    final: list[Case]
    baseline: list[Case]
    truths: dict[str, float]


type Sampler = Callable[[int, np.random.Generator], Draw]


def get_metric(cases: list[Case]) -> str:
    return "uar" if np.isnan(cases[0].true_score) else "rmse"


def compute_estimates(final: list[Case], baseline: list[Case]) -> dict[str, Estimate]:
    difference, metric = compare_systems(final, baseline, get_metric(final)), get_metric(final)
    assert difference
    estimates = compute_metrics(final) | {"gain": difference.gain}
    return {name: estimates[name] for name in METRICS if name in estimates and (name != "uar" or metric == "uar")}


def create_sampler(
    final: list[Case], baseline: list[Case], probabilities: np.ndarray | None = None, bags_per_speaker: int = 1
) -> Sampler:
    """Draw speakers, who are runs of consecutive cases, with replacement. `probabilities` give a true gain of 0."""
    truths = {name: estimate.value for name, estimate in compute_estimates(final, baseline).items()}

    def draw_speakers(size: int, rng: np.random.Generator) -> Draw:
        speakers = rng.choice(len(final) // bags_per_speaker, size, p=probabilities)
        indices = [speaker * bags_per_speaker + offset for speaker in speakers for offset in range(bags_per_speaker)]
        bags = [Bag(str(number), "", str(number // bags_per_speaker), ()) for number in range(len(indices))]
        first, second = (
            [replace(cases[index], bag=bag) for index, bag in zip(indices, bags, strict=True)]
            for cases in (final, baseline)
        )
        return Draw(first, second, truths if probabilities is None else {"gain": 0})

    return draw_speakers


def compute_null_weights(final: list[Case], baseline: list[Case]) -> np.ndarray:
    """Return the maximum-entropy sampling probabilities that give zero expected gain and keep the class fractions."""

    def compute_loss(case: Case) -> float:
        if get_metric(final) == "rmse":
            return (case.prediction.score - case.true_score) ** 2
        return case.prediction.label != case.true_label

    labels = np.array([case.true_label if get_metric(final) == "uar" else "" for case in final])
    gains = np.array([compute_loss(b) - compute_loss(a) for a, b in zip(final, baseline, strict=True)], float)
    is_same_class = labels[:, None] == labels

    def compute_tilted_weights(tilt: float) -> np.ndarray:
        return np.exp(tilt * gains) / (is_same_class @ np.exp(tilt * gains))

    null_tilt = brentq(lambda tilt: compute_tilted_weights(tilt) @ gains, -9, 9)
    return compute_tilted_weights(null_tilt) * is_same_class.sum(axis=1) / len(labels)


def make_cases(predicted: np.ndarray, true: np.ndarray, is_score: bool, is_cross_validated: bool = False) -> list[Case]:
    """For classes, both arrays are thresholded at 0."""
    cases = []
    for index, (x, y) in enumerate(zip(predicted.tolist(), true.tolist(), strict=True)):
        prediction = Prediction(x if is_score else np.nan, str(x > 0), {}, screen=ScreeningResult(x, x > 0, 0.5))
        bag, true_score = Bag(str(index), "", str(index), ()), y if is_score else np.nan
        cases.append(Case(bag, prediction, true_score, str(y > 0), y > 0, 100, is_cross_validated))
    return cases


def iter_experiment_samplers(exp: Path, baseline_name: str) -> Iterator[tuple[str, Sampler]]:
    final, baseline = (list(read_cases(exp, name).values()) for name in ("final", baseline_name))
    yield "as measured", create_sampler(final, baseline)
    yield "no gain: speakers reweighted", create_sampler(final, baseline, compute_null_weights(final, baseline))
    if get_metric(final) == "rmse":
        predicted, other = (np.tile([case.prediction.score for case in cases], 100) for cases in (final, baseline))
        true = np.tile([case.true_score for case in final], 100)
        errors, excess = predicted - true, np.square(other - true).mean() - np.square(predicted - true).mean()
        variants = {"errors scaled": errors * np.sqrt(1 + excess / np.square(errors).mean())}
        if excess > 0:
            signs = np.repeat([-1, 1], len(true) // 2)  # antithetic, so that the noise adds exactly its variance
            noise = signs * np.tile(np.random.default_rng(0).normal(size=len(true) // 2), 2)
            variants["noise added"] = errors + noise * np.sqrt(excess) / noise.std()
        for name, null_errors in variants.items():
            cases = make_cases(true + null_errors, true, True), make_cases(other, true, True)
            yield f"no gain: {name}", create_sampler(*cases, np.full(len(true), 1 / len(true)))


def cross_validate(size: int, rng: np.random.Generator, effect: float, is_score: bool) -> Draw:
    """The truths are those of the folds' models on new speakers."""
    true = rng.normal(size=size + 500)
    true = true if is_score else np.resize([-1.0, 1.0], len(true))
    vectors = rng.normal(size=(len(true), DIMENSION)) + effect * np.outer(true, np.eye(DIMENSION)[0])
    folds, outputs = np.arange(size) // 2 % FOLD_COUNT, np.empty((2, FOLD_COUNT, len(true)))
    for fold in range(FOLD_COUNT):
        rows = np.flatnonzero(folds != fold)
        centred, mean = vectors - vectors[rows].mean(axis=0), true[rows].mean()
        x = centred[rows]
        weights = np.linalg.solve(x.T @ x + DIMENSION * np.eye(DIMENSION), x.T @ true[rows])
        outputs[:, fold] = centred @ weights + mean, np.full(len(true), mean)
    final, baseline = (make_cases(output[folds, range(size)], true[:size], is_score, True) for output in outputs)
    new_cases = (make_cases(output[:, size:].ravel(), np.tile(true[size:], FOLD_COUNT), is_score) for output in outputs)
    truths = {name: estimate.value for name, estimate in compute_estimates(*new_cases).items()}
    truths |= {} if effect or is_score else {"uar": 50, "auc": 0.5, "gain": 0}
    return Draw(final, [replace(case, is_constant=True) for case in baseline], truths)


def iter_simulated_samplers() -> Iterator[tuple[str, Sampler]]:
    rng = np.random.default_rng(1)
    true, normal, shared = rng.normal(size=(3, POPULATION_SIZE))
    skewed = (rng.gamma(2, size=POPULATION_SIZE) - 2) / np.sqrt(2)
    clustered_true, clustered = ((np.repeat(x[::4], 4) + y) / np.sqrt(2) for x, y in ((true, shared), (normal, skewed)))
    for name, y, errors, bag_count in (
        ("normal errors", true, normal, 1),
        ("skewed errors", true, skewed, 1),
        ("4 bags per speaker", clustered_true, rng.permutation(clustered.reshape(-1, 4)).ravel(), 4),
    ):
        for is_score in (True, False):
            errors, title = errors / errors.std(), f"{'scores' if is_score else 'classes'}, {name}"
            baseline = make_cases(0 * y, y, is_score)
            null = y + errors * y.std() if is_score else errors
            yield title, create_sampler(make_cases(y + 0.6 * errors, y, is_score), baseline, None, bag_count)
            uniform = np.full(POPULATION_SIZE // bag_count, bag_count / POPULATION_SIZE)
            yield f"{title}, no gain", create_sampler(make_cases(null, y, is_score), baseline, uniform, bag_count)
    for is_score in (True, False):
        title = f"{'scores' if is_score else 'classes'}, cross-validated"
        yield title, partial(cross_validate, effect=1.5, is_score=is_score)
        yield f"{title}, no signal", partial(cross_validate, effect=0, is_score=is_score)


def measure_intervals(sampler: Sampler, size: int, draw_count: int) -> list[str]:
    """Return the success rate, then each metric's coverage and median width."""
    rng, successes, intervals = np.random.default_rng(size), [], defaultdict(list)
    for final, baseline, truths in (sampler(size, rng) for _ in range(draw_count)):
        difference = compare_systems(final, baseline, metric := get_metric(final))
        successes.append(bool(difference and get_outcome(difference, get_sample_size_caveat(final, metric)) > 0))
        for name, estimate in compute_estimates(final, baseline).items():
            if name in truths and estimate.low is not None and estimate.high is not None:
                intervals[name].append((estimate.low <= truths[name] <= estimate.high, estimate.high - estimate.low))
    columns = {name: np.array(rows).T for name, rows in intervals.items()}
    cells = {name: f"{hits.mean():.1%} ({np.median(widths):.2f})" for name, (hits, widths) in columns.items()}
    return [f"{np.mean(successes):.1%}", *(cells.get(name, "") for name in METRICS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("exp", type=Path, nargs="?", help="an experiment with one bag for each held-out speaker")
    parser.add_argument("--baseline", default="baseline-mean")
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--sizes", type=int, nargs="+", default=[12, 20, 30, 50])
    options = parser.parse_args()
    samplers = iter_experiment_samplers(options.exp, options.baseline) if options.exp else iter_simulated_samplers()
    rows = [["case", "speakers", "success", *(f"{name}: coverage (width)" for name in METRICS)]]
    for name, sampler in samplers:
        rows += [[name, str(size), *measure_intervals(sampler, size, options.draws)] for size in options.sizes]
    print(align_columns(rows))


if __name__ == "__main__":
    main()
