"""Attribution of one prediction to the groups of measures that the model reads.

A group's contribution is its Shapley value: the change in the prediction when the group goes from the training mean to
its observed values, averaged over sampled permutations of the groups. The contributions sum to the total change.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from voxmood.model.schema import StoredVector

PERMUTATION_COUNT = 8  # each is also used in reverse (antithetic sampling)


@dataclass(frozen=True)
class Explanation:
    reference: float  # the prediction with every group at the training mean
    named: dict[str, float]  # the contribution of each group of named measures
    unnamed: dict[str, float]  # the contribution of each vector without named measures


def _list_column_groups(vectors: Mapping[str, StoredVector], name: str) -> Iterator[tuple[bool, str]]:
    """Yield, for each column of the vector `name`, whether it is a named measure, and the name of its group."""
    stored = vectors[name]
    for part in stored.vector.parts:
        yield from _list_column_groups(vectors, part)
    if families := stored.vector.measure_families:
        yield from ((True, family) for family in families)
    elif not stored.vector.parts:
        yield from [(False, name)] * stored.size


def compute_explanation(
    vectors: Mapping[str, StoredVector],
    values: Mapping[str, np.ndarray],
    predict: Callable[[dict[str, np.ndarray]], np.ndarray],
) -> Explanation:
    """Explain the prediction for `values`, a (1, columns) array by vector name.

    `predict` maps (rows, columns) arrays, in which NaN stands for the training mean, to one prediction per row.
    """
    column_groups = {name: list(_list_column_groups(vectors, name)) for name in values}
    groups = list(dict.fromkeys(chain.from_iterable(column_groups.values())))
    rng = np.random.default_rng(0)
    permutations = np.array([rng.permutation(len(groups)) for _ in range(PERMUTATION_COUNT)])
    ranks = np.vstack([permutations, len(groups) - 1 - permutations])
    is_observed = (ranks[:, None] < np.arange(len(groups) + 1)[:, None]).reshape(-1, len(groups))
    group_indices = {group: index for index, group in enumerate(groups)}
    masks = {name: is_observed[:, [group_indices[group] for group in column_groups[name]]] for name in values}
    outputs = predict({name: np.where(masks[name], values[name], np.nan) for name in values}).reshape(len(ranks), -1)
    contributions = np.take_along_axis(np.diff(outputs), ranks, axis=1).mean(axis=0).tolist()
    explanation = Explanation(float(outputs[0, 0]), {}, {})
    for (is_named, name), contribution in zip(groups, contributions, strict=True):
        (explanation.named if is_named else explanation.unnamed)[name] = contribution
    return explanation
