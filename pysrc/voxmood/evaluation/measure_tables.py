"""The named measures of a study's bags, and its ratings and covariates as numbers, for the study's own statistics."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from voxmood.data.bags import Bag
from voxmood.data.columns import parse_number
from voxmood.evaluation.metric_tables import get_bag_cell
from voxmood.experiment.experiment import Experiment
from voxmood.experiment.fits import is_background
from voxmood.vectors.baselines import ColumnCode
from voxmood.vectors.named_measures import read_measure_dictionary

MAX_CLASS_TARGETS = 20  # the most frequent classes


class MeasureTable(NamedTuple):
    """The measures of one part."""

    part: str
    bags: list[Bag]
    columns: dict[str, np.ndarray]  # (bags,) by the measure's name in features.tsv; NaN where undefined


def build_measure_tables(
    experiment: Experiment, vectors: Mapping[str, np.ndarray], titles: Sequence[str]
) -> list[MeasureTable]:
    """Split `vectors`, which have a value for each of `titles` by unit key, by part."""
    dictionary, rows = read_measure_dictionary(), defaultdict[str, dict[Bag, np.ndarray]](dict)
    names = [dictionary[title]["name"] if title in dictionary else title for title in titles]
    for bag in (bag for key, bag in experiment.bags.items() if not is_background(key)):
        for unit in (unit for unit in bag.units if unit.key in vectors):
            rows[unit.part][bag] = vectors[unit.key]
    matrices = {part: np.array(list(rows[part].values()), float).T for part in sorted(rows)}
    return [MeasureTable(part, list(rows[part]), dict(zip(names, matrices[part], strict=False))) for part in matrices]


def encode_targets(experiment: Experiment) -> dict[str, dict[str, float]]:
    """Return the rating as numbers by bag key, under the key "". Over two unordered classes give an indicator each."""
    labels, scale, condition = experiment.labels, experiment.scale, experiment.condition
    if experiment.task == "regress":
        return {"": {key: float(label) for key, label in labels.items()}}
    if condition:
        return {"": {key: float(condition.is_met_by(label)) for key, label in labels.items()}}
    if scale:
        return {"": {key: float(scale.classes.index(str(label))) for key, label in labels.items()}}
    classes = sorted(str(label) for label, _ in Counter(labels.values()).most_common(MAX_CLASS_TARGETS))
    return {name: {key: float(label == name) for key, label in labels.items()} for name in classes}


def encode_covariates(experiment: Experiment, bags: Sequence[Bag]) -> np.ndarray:
    """Return (bags, terms): each numeric covariate, and an indicator for each category. Missing values are NaN."""
    terms, rows = [], experiment.utterances
    for column in experiment.config.covariate_columns:
        cells = [(get_bag_cell(bag, rows, column) or "").casefold() for bag in bags]
        if ColumnCode.from_rows(column, rows.values()).is_numeric:
            terms.append([np.nan if (number := parse_number(cell)) is None else number for cell in cells])
        else:
            terms += [[cell == category if cell else np.nan for cell in cells] for category in sorted({*cells} - {""})]
    return np.array(terms, float).reshape(len(terms), len(bags)).T
