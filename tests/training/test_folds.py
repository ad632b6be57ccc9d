import numpy as np
import pytest

from voxmood.data.bags import find_connected_components, find_duplicate_pairs
from voxmood.training.training_set import assign_folds


@pytest.mark.parametrize("seed", range(20))
def test_assign_folds_keeps_groups_together_and_leaves_no_fold_empty(seed):
    rng = np.random.default_rng(seed)
    groups = [f"s{number}" for number in rng.integers(0, 15, 70)]
    labels = rng.normal(size=70).tolist() if seed % 2 else rng.choice(["a", "b", "c"], 70).tolist()
    fold_count = int(rng.integers(2, len(set(groups)) + 1))
    folds = assign_folds(groups, labels, fold_count, seed)
    assert set(folds) == set(range(fold_count))
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    order = rng.permutation(70)
    assert (
        assign_folds([groups[i] for i in order], [labels[i] for i in order], fold_count, seed) == folds[order]
    ).all()


def test_assign_folds_stratifies_classes_and_scores():
    groups, classes = [f"s{number}" for number in range(50)], np.array(["rare"] * 5 + ["common"] * 45)
    assert sorted(assign_folds(groups, classes.tolist(), 5, 0)[classes == "rare"]) == [0, 1, 2, 3, 4]
    scores = np.arange(50.0)
    folds = assign_folds(groups, scores.tolist(), 5, 0)
    assert np.ptp([scores[folds == fold].mean() for fold in range(5)]) < 3
    assert (assign_folds(groups, scores.tolist(), 5, 1) != folds).any()


def test_linked_sets_merges_speakers_that_share_audio():
    pairs = find_duplicate_pairs(zip("dcbbad", "122343", strict=True))
    assert find_connected_components("abcd", pairs) == {"a": "a", "b": "b", "c": "b", "d": "b"}
