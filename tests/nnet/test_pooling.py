import math

import numpy as np
import pytest

from voxmood.nnet.pooling import pool, pool_scores

RULES = ["max", "histogram", "mean", "weighted"]
# Two chunks favour class 0 by a margin of 0.1, and one favours class 1 by 0.7.
BAG = np.array([[0.5, 0.4, 0.1], [0.4, 0.3, 0.3], [0.1, 0.8, 0.1]])
LOW_WEIGHT, HIGH_WEIGHT = math.exp(0.1), math.exp(0.7)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("max", [5 / 16, 8 / 16, 3 / 16]),
        ("histogram", [2 / 3, 1 / 3, 0]),
        ("mean", [1 / 3, 1 / 2, 1 / 6]),
        ("weighted", (LOW_WEIGHT * np.array([0.9, 0.7, 0.4]) + HIGH_WEIGHT * BAG[2]) / (2 * LOW_WEIGHT + HIGH_WEIGHT)),
    ],
)
def test_pool_matches_worked_example(rule, expected):
    np.testing.assert_allclose(pool(BAG, rule), expected, atol=1e-6)


def test_pool_breaks_vote_ties_by_mean_posterior():
    bag = np.array([[0.6, 0.4], [0.1, 0.9]])
    assert pool(bag, "histogram").argmax() == 1
    assert pool(bag[:, ::-1], "histogram").argmax() == 0


def test_pool_splits_vote_among_tied_classes():
    bag = np.array([[0.5, 0.5, 0.0], [0.0, 0.1, 0.9]])
    np.testing.assert_allclose(pool(bag, "histogram"), [0.25, 0.25, 0.5], atol=1e-6)


@pytest.mark.parametrize("rule", RULES)
def test_pool_is_invariant_to_chunk_and_class_order(rule):
    rng = np.random.default_rng(0)
    for _ in range(50):
        bag = rng.dirichlet(np.ones(rng.integers(1, 6)), size=rng.integers(1, 9)).astype(np.float32)
        classes = rng.permutation(bag.shape[1])
        pooled = pool(bag, rule)
        assert pooled.sum() == pytest.approx(1)
        np.testing.assert_allclose(pool(rng.permutation(bag)[:, classes], rule), pooled[classes])


def test_pool_scores_matches_worked_example():
    scores = np.array([1.0, 2.0, 9.0])  # 3, 2 and 5 from their mean
    weights = np.exp([0.6, 0.4, 1.0])
    expected = [9, 2, 4, weights @ scores / weights.sum()]
    assert [pool_scores(scores, rule) for rule in RULES] == pytest.approx(expected)


@pytest.mark.parametrize("rule", RULES)
def test_pool_scores_is_affine_equivariant(rule):
    scores = np.random.default_rng(1).normal(size=30)
    assert pool_scores(1000 * scores + 7, rule) == pytest.approx(1000 * pool_scores(scores, rule) + 7)
    assert pool_scores(np.full(4, 3.0), rule) == 3


@pytest.mark.parametrize("function", [pool, pool_scores])
def test_pool_rejects_empty_bag_and_unknown_rule(function):
    with pytest.raises(ValueError, match="without chunks"):
        function(BAG[:0], "mean")
    with pytest.raises(ValueError, match="unknown pooling rule"):
        function(BAG, "vote")
