"""associations.tsv: partial rank correlations of named measures with the rating. No model or choice reads them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from voxmood.data.bags import Bag
from voxmood.evaluation.change import encode_trend
from voxmood.evaluation.measure_tables import MeasureTable, encode_covariates, encode_targets
from voxmood.evaluation.metric_tables import BETWEEN, WITHIN
from voxmood.evaluation.metrics import compute_agreement_statistics
from voxmood.experiment.experiment import Experiment
from voxmood.formats.spreadsheets import write_tsv
from voxmood.intervals import MIN_INTERVAL_SPEAKERS, SpeakerSample, compute_p_value, compute_t_quantile
from voxmood.numerics import compute_group_means

FALSE_DISCOVERY_RATE = 0.05
MIN_VARYING_SPEAKERS = 3  # whose value is not the most common one; a test on fewer rests on a coincidence
_COLUMNS = "measure", "part", "level", "estimate", "ci_low", "ci_high", "p", "q", "n"


@dataclass(frozen=True)
class Association:
    level: str
    estimate: float
    ci_low: float
    ci_high: float
    p: float
    n: int  # speakers
    measure: str = ""
    part: str = ""
    class_name: str = ""  # compared with the other classes; empty if there is one target
    q: float = 1.0


@dataclass(frozen=True)
class RatedRows:
    """A value for each bag. NaN is missing, and excludes its row."""

    target: np.ndarray
    covariates: np.ndarray  # (rows, terms)
    trend: np.ndarray  # (rows, terms) that encode the visit
    speakers: np.ndarray  # indices
    groups: np.ndarray  # indices

    def correlate_measure(self, values: np.ndarray) -> Iterator[Association]:
        """Yield the association of `values` with the target at each level at which both vary."""
        columns = np.column_stack([values, self.target, self.covariates])
        is_known = np.isfinite(columns).all(axis=1)
        if len(set(groups := self.groups[is_known])) >= MIN_INTERVAL_SPEAKERS:
            columns, speakers = columns[is_known], np.unique_inverse(self.speakers[is_known]).inverse_indices
            yield from _correlate_between(compute_group_means(columns, np.unique_inverse(groups).inverse_indices))
            yield from _correlate_within(columns, self.trend[is_known], speakers, groups)


def _compute_ranks(columns: np.ndarray) -> np.ndarray:
    from scipy.stats import rankdata

    return rankdata(columns.astype(np.float32), axis=0)  # single precision restores ties that averaging broke


def _remove_covariates(columns: np.ndarray) -> tuple[np.ndarray, int]:
    """Regress the first two of the centred `columns` on the others. Return (2, rows) residuals and the rank."""
    pair, design = np.split(columns, [2], axis=1)
    coefficients, _, rank, _ = np.linalg.lstsq(design, pair, rcond=1e-9)
    return np.round(pair - design @ coefficients, 6).T, int(rank)


def _correlate_between(means: np.ndarray) -> Iterator[Association]:
    """Yield Spearman's partial correlation over speakers' `means`, with its t-test and Fisher's interval."""
    ranks = _compute_ranks(means)
    (x, y), covariate_rank = _remove_covariates(ranks - ranks.mean(axis=0))
    mode_count = max(np.unique_counts(column).counts.max() for column in ranks.T[:2])
    degrees_of_freedom = len(means) - 2 - covariate_rank
    if len(means) - mode_count >= MIN_VARYING_SPEAKERS and degrees_of_freedom > 2 and x.any() and y.any():
        r = float(np.clip(x @ y / np.sqrt((x @ x) * (y @ y)), -1 + 1e-12, 1 - 1e-12))
        margin = compute_t_quantile(np.inf) / np.sqrt(degrees_of_freedom - 1)
        low, high = np.tanh(np.arctanh(r) + np.array([-margin, margin])).tolist()
        p_value = compute_p_value(r * np.sqrt(degrees_of_freedom / (1 - r * r)), degrees_of_freedom)
        yield Association(BETWEEN, r, low, high, p_value, len(means))


def _correlate_within(
    columns: np.ndarray, trend: np.ndarray, speakers: np.ndarray, groups: np.ndarray
) -> Iterator[Association]:
    """Yield the repeated-measures correlation of ranks. The jackknife allows each speaker a slope of their own."""
    is_repeated = np.bincount(speakers)[speakers] > 1
    terms = np.column_stack([_compute_ranks(columns), trend])
    centred, groups = (terms - compute_group_means(terms, speakers)[speakers])[is_repeated], groups[is_repeated]
    is_varying = np.abs(centred.T[:2]) > 1e-6
    if len(set(groups[is_varying[0]]) & set(groups[is_varying[1]])) < MIN_INTERVAL_SPEAKERS:
        return
    (x, y), sample = _remove_covariates(centred)[0], SpeakerSample(groups.tolist())
    statistic = compute_agreement_statistics(sample, x, y)["pearson"]
    r = sample.estimate_statistic(statistic)
    if r.low is not None and r.high is not None:
        yield Association(WITHIN, r.value, r.low, r.high, sample.test_statistic(statistic), sample.speaker_count)


def compute_q_values(p_values: Sequence[float]) -> list[float]:
    """Return Benjamini and Hochberg's q-values, with all `p_values` as one family."""
    from scipy.stats import false_discovery_control

    return np.atleast_1d(false_discovery_control(p_values)).tolist()


def control_false_discoveries(associations: Sequence[Association]) -> list[Association]:
    """Add the q-values of `associations`, and sort them by p-value."""
    ordered = sorted(associations, key=lambda row: (row.p, -abs(row.estimate)))
    q_values = compute_q_values([row.p for row in ordered])
    return [replace(row, q=q) for row, q in zip(ordered, q_values, strict=True)]


def compute_associations(experiment: Experiment, tables: Sequence[MeasureTable]) -> list[Association]:
    associations, targets = [], encode_targets(experiment)
    for part, bags, columns in tables:
        for class_name, rows in _build_rated_rows(experiment, bags, targets).items():
            for name, values in columns.items():
                for row in rows.correlate_measure(values):
                    associations.append(replace(row, measure=name, part=part, class_name=class_name))
    return control_false_discoveries(associations)


def _build_rated_rows(
    experiment: Experiment, bags: Sequence[Bag], targets: Mapping[str, Mapping[str, float]]
) -> dict[str, RatedRows]:
    covariates, trend = encode_covariates(experiment, bags), encode_trend([experiment.visits.get(b.key) for b in bags])
    speakers = np.unique_inverse([bag.speaker or bag.key for bag in bags]).inverse_indices
    groups = np.unique_inverse([bag.group for bag in bags]).inverse_indices
    values = {name: np.array([target.get(bag.key, np.nan) for bag in bags]) for name, target in targets.items()}
    return {name: RatedRows(target, covariates, trend, speakers, groups) for name, target in values.items()}


def write_associations(path: Path, associations: Sequence[Association]) -> None:
    has_classes = any(row.class_name for row in associations)
    rows = ([*(getattr(row, name) for name in _COLUMNS), *[row.class_name] * has_classes] for row in associations)
    write_tsv(path, [*_COLUMNS, *["class"] * has_classes], rows)
