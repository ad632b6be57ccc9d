import itertools

import numpy as np
import pytest

from voxmood.errors import UnusableError
from voxmood.nnet.chunks import ChunkSampler, count_chunks
from voxmood.numerics import compute_balanced_weights


def test_count_chunks_matches_enumeration():
    for frames, width, step in itertools.product(range(12), range(1, 8), range(1, 8)):
        assert count_chunks(frames, width, step) == len(range(0, frames - width + 1, step))


def test_sample_chunks_is_uniform_and_respects_bag_boundaries():
    frames = np.arange(15, dtype=np.float32)[:, None] * [1, -1]
    sampler = ChunkSampler(frames, [3, 8, 4], width=3)
    assert np.shares_memory(sampler.windows, frames)
    chunks, bags = sampler.sample_chunks(18000, sampler.counts, np.random.default_rng(0))
    starts = chunks[:, 0, 0].astype(int)
    np.testing.assert_array_equal(chunks, frames[starts[:, None] + np.arange(3)])
    np.testing.assert_array_equal(bags, np.repeat([0, 1, 2], [3, 8, 4])[starts])
    unique_starts, counts = np.unique(starts, return_counts=True)
    assert unique_starts.tolist() == [0, 3, 4, 5, 6, 7, 8, 11, 12]
    np.testing.assert_allclose(counts, 2000, rtol=0.1)


def test_balanced_weights_equalises_present_classes():
    np.testing.assert_allclose(compute_balanced_weights(np.array([2, 0, 2, 2])), [2 / 3, 2, 2 / 3, 2 / 3])


def test_chunk_sampler_rejects_bag_shorter_than_chunk():
    with pytest.raises(UnusableError, match="2 frames"):
        ChunkSampler(np.zeros((7, 1)), [5, 2], width=3)
