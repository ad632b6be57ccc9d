"""Pooling of a bag's chunk outputs into one prediction: the four rules of Ren et al. (2019), and attention."""

from typing import Literal

import numpy as np

from voxmood.numerics import softmax

Rule = Literal["max", "histogram", "mean", "weighted"]

_TIE_BREAK_WEIGHT = 1e-6  # of one vote: enough to order tied classes, negligible in a probability


def pool(outputs: np.ndarray, rule: Rule) -> np.ndarray:
    """Pool the posteriors `outputs` (chunks, classes) into class scores that sum to 1, by `rule`:

    max        each class's largest posterior
    histogram  the chunks' votes. A chunk splits its vote among tied best classes, and classes with equal votes are
               ranked by mean posterior, so the result is independent of class order
    mean       the mean posterior
    weighted   the mean, weighted by a softmax of each chunk's best minus second-best posterior
    """
    posteriors = _validate_outputs(outputs)
    match rule:
        case "max":
            scores = posteriors.max(axis=0)
        case "histogram":
            best = posteriors == posteriors.max(axis=1, keepdims=True)
            votes = best / best.sum(axis=1, keepdims=True)
            scores = votes.sum(axis=0) + _TIE_BREAK_WEIGHT * posteriors.mean(axis=0)
        case "mean":
            scores = posteriors.mean(axis=0)
        case "weighted":
            top_two = np.sort(posteriors, axis=1)[:, -2:]
            margins: np.ndarray = top_two[:, -1] - top_two[:, 0]
            scores = np.exp(margins) @ posteriors
        case _:
            raise ValueError(f"unknown pooling rule '{rule}'")
    return scores / scores.sum()


def pool_scores(scores: np.ndarray, rule: Rule) -> float:
    """Pool a bag's chunk `scores` into one score, by the regression counterpart of `rule`:

    max        the highest score
    histogram  the median, which agrees with the majority of the chunks at any threshold
    mean       the mean
    weighted   the mean, weighted by a softmax of each chunk's distance from the mean as a fraction of the largest
               distance. As for classes, the largest weight is at most e times the smallest
    """
    values = _validate_outputs(scores)
    match rule:
        case "max":
            return float(values.max())
        case "histogram":
            return float(np.median(values))
        case "mean":
            return float(values.mean())
        case "weighted":
            distances = np.abs(values - values.mean())
            return float(np.average(values, weights=np.exp(distances / (distances.max() or 1.0))))
        case _:
            raise ValueError(f"unknown pooling rule '{rule}'")


def _validate_outputs(outputs: np.ndarray) -> np.ndarray:
    if not len(outputs):
        raise ValueError("cannot pool a bag without chunks")
    return np.asarray(outputs, dtype=np.float64)


def compute_attention_weights(outputs: np.ndarray) -> np.ndarray:
    """Return weights (networks, chunks) from `outputs` (networks, chunks, outputs + 1), whose last column is logits."""
    return softmax(outputs[:, :, -1].astype(np.float64))


def pool_by_attention(outputs: np.ndarray, is_score: bool) -> np.ndarray:
    """Pool `outputs` as in training, for each network separately since their logits' scales differ, then average."""
    values = outputs[:, :, :-1] if is_score else np.log(outputs[:, :, :-1].clip(1e-30))
    pooled = np.einsum("nc,nco->no", compute_attention_weights(outputs), values)
    return (pooled if is_score else softmax(pooled)).mean(axis=0)
