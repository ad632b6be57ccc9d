import numpy as np
import pytest

from voxmood.nnet.inference import ChunkScorer
from voxmood.nnet.options import NetworkOptions
from voxmood.nnet.pooling import compute_attention_weights, pool_by_attention
from voxmood.nnet.training import train_network


def test_pool_by_attention_matches_worked_example():
    # Weights of 1/4 and 3/4. Odds of 1:1 and 16:1 pool to 16^(3/4) = 8 to 1.
    logits = np.log([1, 3])
    assert pool_by_attention(np.array([[[4, logits[0]], [8, logits[1]]]]), True) == pytest.approx([7])
    posteriors = np.array([[[1 / 2, 1 / 2, logits[0]], [16 / 17, 1 / 17, logits[1]]]])
    assert pool_by_attention(posteriors, False) == pytest.approx([8 / 9, 1 / 9])


@pytest.mark.parametrize("num_classes", [0, 2])
def test_train_network_attends_to_informative_frames(num_classes):
    rng = np.random.default_rng(0)
    targets = np.arange(80) % 2 if num_classes else rng.uniform(0, 1, 80)
    bags = rng.standard_normal((80, 100, 4)).astype(np.float32)
    bags[:, :, 1] *= 3  # noise outside the first 20 frames
    bags[:, :20, 0] += 5
    bags[:, :20, 1] = 4 * targets[:, None] - 2
    schedule = {"steps": 300, "first_snapshot": 300, "snapshots": 1, "learning_rate": 0.01}
    options = NetworkOptions("dnn", width=1, size=0.03, batch_size=256, attention_chunks=32, **schedule)
    scorer = ChunkScorer(train_network(list(bags[:60]), targets[:60], num_classes, options, seed=0))
    outputs = [scorer(bag) for bag in bags[60:]]
    assert np.mean([compute_attention_weights(bag_outputs)[0, :20].sum() for bag_outputs in outputs]) > 0.7
    predicted = np.array([pool_by_attention(bag_outputs, not num_classes)[-1] for bag_outputs in outputs])
    assert np.abs(predicted - targets[60:]).mean() < 0.08
