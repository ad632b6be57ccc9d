"""treatment.tsv: each arm's change from the first visit, against the reference arm's, from a linear mixed model.

The model has a mean for each arm and visit, and a random intercept for each speaker. Its own standard errors assume
that all visits are equally variable and equally correlated, which trials violate, so cluster-robust ones are used.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voxmood.data.arms import MIN_CELL_SPEAKERS, Arms
from voxmood.data.bags import Bag
from voxmood.data.visits import Visit
from voxmood.formats.spreadsheets import write_tsv
from voxmood.intervals import compute_p_value, compute_t_quantile
from voxmood.numerics import compute_group_means

type Cell = tuple[str, Visit]  # an arm at a visit


class Contrast(NamedTuple):
    estimate: float
    ci_low: float
    ci_high: float
    p: float
    n: int  # speakers


@dataclass(frozen=True)
class TreatmentAnalysis:
    """One outcome's results."""

    means: dict[Cell, Contrast]
    effects: dict[Cell, Contrast]  # for the other arms than the reference, after the first visit


class _MixedModel:
    """Generalised least squares at the REML variances, with CR2 standard errors (Bell and McCaffrey 2002)."""

    def __init__(self, values: np.ndarray, design: np.ndarray, speakers: np.ndarray) -> None:
        counts, ratio = np.bincount(speakers), _fit_variance_ratio(values, design, speakers)
        columns = np.column_stack([values, design])
        # Subtracting this fraction of each speaker's mean decorrelates the errors.
        fractions = 1 - 1 / np.sqrt(1 + counts * ratio)
        columns -= (fractions[:, None] * compute_group_means(columns, speakers))[speakers]
        # As (speakers, visits, columns), padded with rows of zeros, which change no sum. `speakers` is sorted.
        padded = np.zeros((len(counts), counts.max(), columns.shape[1]))
        padded[speakers, np.arange(len(speakers)) - np.searchsorted(speakers, speakers)] = columns
        y, self._design = padded[:, :, 0], padded[:, :, 1:]
        self._inverse = np.linalg.inv(np.tensordot(self._design, self._design, ((0, 1), (0, 1))))
        self._coefficients = self._inverse @ np.tensordot(y, self._design, 2)
        self._residuals = y - self._design @ self._coefficients
        leverages, axes = np.linalg.eigh(self._design @ self._inverse @ self._design.mT)
        adjustments = axes / np.sqrt((1 - leverages).clip(1e-6))[:, None] @ axes.mT  # (I - H)^(-1/2) of each speaker
        self._adjusted_design = adjustments @ self._design @ self._inverse

    def estimate_contrast(self, weights: np.ndarray, speaker_count: int) -> Contrast:
        value, loadings = float(weights @ self._coefficients), self._adjusted_design @ weights
        error = float(np.linalg.norm(np.vecdot(loadings, self._residuals))) + 1e-300
        # Satterthwaite's degrees of freedom: tr(W)^2 / tr(W^2), for W = diag(squares) - projections @ inverse @ its T.
        squares, projections = np.vecdot(loadings, loadings), np.vecmat(loadings, self._design)
        diagonal = np.vecdot(projections @ self._inverse, projections)
        product = self._inverse @ projections.T @ projections
        squared_norm = squares @ (squares - 2 * diagonal) + np.vdot(product, product.T)
        degrees_of_freedom = float((squares - diagonal).sum() ** 2 / squared_norm)
        margin = error * compute_t_quantile(degrees_of_freedom)
        p_value = compute_p_value(round(value, 12) / error, degrees_of_freedom)
        return Contrast(value, value - margin, value + margin, p_value, speaker_count)


def _fit_variance_ratio(values: np.ndarray, design: np.ndarray, speakers: np.ndarray) -> float:
    """Return the REML estimate of the variance between speakers, over that within them."""
    from statsmodels.regression.mixed_linear_model import MixedLM, MixedLMParams

    residuals = values - design @ np.linalg.lstsq(design, values)[0]
    deviations = residuals - compute_group_means(residuals, speakers)[speakers]
    within = deviations @ deviations / (len(values) - speakers[-1] - 1)
    if within <= 1e-6 * residuals.var() + 1e-12 * values.var():
        return 1e6  # each speaker follows their arm's course exactly
    start = MixedLMParams.from_components(cov_re=np.array([[max(residuals.var() / within - 1, 0.1)]]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a variance near 0. The standard errors are valid at any ratio
        result = MixedLM(values / values.std(), design, speakers).fit(start_params=start, method="bfgs", gtol=1e-4)
    return float(result.cov_re[0, 0] / result.scale)


def analyse_outcome(
    arms: Arms, visits: Mapping[str, Visit], values: Iterable[tuple[Bag, float]]
) -> TreatmentAnalysis | None:
    """Fit the model to each speaker's mean of `values` at each visit. Return None if no effect can be estimated."""
    takes = defaultdict[Cell, dict[str, list[float]]](lambda: defaultdict(list))  # by cell, then by speaker
    for bag, value in values:
        if bag.speaker in arms.by_speaker and bag.key in visits and np.isfinite(value):
            takes[arms.by_speaker[bag.speaker], visits[bag.key]][bag.speaker].append(value)
    cells = sorted(cell for cell in takes if len(takes[cell]) >= MIN_CELL_SPEAKERS)
    rows = sorted((name, i, sum(v) / len(v)) for i, cell in enumerate(cells) for name, v in takes[cell].items())
    reference, first_visit = arms.names[0], arms.first_visit
    contrasts = {
        (arm, visit): terms
        for arm, visit in cells
        if arm != reference and visit > first_visit
        if {*(terms := [(arm, visit), (arm, first_visit), (reference, visit), (reference, first_visit)])} <= {*cells}
    }
    if not contrasts:
        return None
    names, cell_indices, means = map(np.array, zip(*rows, strict=True))
    speakers, identity = np.unique_inverse(names).inverse_indices, np.eye(len(cells))
    if np.allclose(means, compute_group_means(means, speakers)[speakers], 1e-7, 0):
        return None  # no speaker changes
    model, indicators = _MixedModel(means, identity[cell_indices], speakers), dict(zip(cells, identity, strict=True))

    def estimate_terms(terms: Sequence[Cell], signs: Sequence[int]) -> Contrast:
        weights = np.array(signs) @ [indicators[cell] for cell in terms]
        return model.estimate_contrast(weights, len({name for cell in terms for name in takes[cell]}))

    effects = {cell: estimate_terms(terms, [1, -1, -1, 1]) for cell, terms in contrasts.items()}
    return TreatmentAnalysis({cell: estimate_terms([cell], [1]) for cell in cells}, effects)


def iter_effects(analyses: Mapping[str, TreatmentAnalysis]) -> Iterator[tuple[str, str, Visit, Contrast]]:
    """Yield (outcome, arm, visit, effect) for `analyses`, which are keyed by outcome."""
    for outcome, analysis in analyses.items():
        yield from ((outcome, arm, visit, effect) for (arm, visit), effect in analysis.effects.items())


def write_treatment(path: Path, analyses: Mapping[str, TreatmentAnalysis]) -> None:
    rows = ([outcome, arm, visit.name, *effect] for outcome, arm, visit, effect in iter_effects(analyses))
    write_tsv(path, ["outcome", "arm", "visit", *Contrast._fields], rows)
