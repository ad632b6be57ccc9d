"""Chunks: runs of consecutive frames within one bag, held as views of a single frame matrix."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from voxmood.errors import UnusableError


def count_chunks(num_frames: int, width: int, step: int) -> int:
    """Return the number of whole chunks when chunk i starts at frame i * step."""
    return max(0, (num_frames - width) // step + 1)


def require_chunk(num_frames: int, width: int) -> None:
    if num_frames < width:
        raise UnusableError(f"too short: {num_frames} frames is below the network's chunk width of {width}")


class ChunkSampler:
    """Draws chunks, with replacement, from bags of `lengths` frames that are concatenated in `frames`."""

    def __init__(self, frames: np.ndarray, lengths: Sequence[int], width: int) -> None:
        require_chunk(min(lengths), width)
        self.windows = sliding_window_view(frames, width, axis=0).transpose(0, 2, 1)
        self.starts = np.cumsum(lengths) - lengths
        self.counts = np.array([count_chunks(length, width, 1) for length in lengths])

    def sample_chunks(
        self, batch_size: int, bag_weights: np.ndarray, rng: np.random.Generator, chunks_per_bag: int = 1
    ) -> tuple[np.ndarray, ...]:
        """Return chunks (batch_size, width, dims), in groups of `chunks_per_bag`, and the bag index of each group.

        Bags are drawn in proportion to `bag_weights`. With `counts` as the weights, every chunk is equally likely.
        """
        bags = rng.choice(len(self.counts), batch_size // chunks_per_bag, p=bag_weights / bag_weights.sum())
        chunk_bags = bags.repeat(chunks_per_bag)
        return self.windows[self.starts[chunk_bags] + rng.integers(self.counts[chunk_bags])], bags
