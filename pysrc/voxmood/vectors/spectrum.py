"""The distribution of spectral shape, in loud frames and in weak ones.

Loud frames are vowels, whose spectral valleys show breathiness and nasality. Weak frames are mostly consonants.
"""

from collections.abc import Sequence

import numpy as np

from voxmood.numerics import compute_percentile
from voxmood.vectors.temporal_derivatives import subsample_frames
from voxmood.vectors.texture import to_spectrogram
from voxmood.vectors.unit_data import Block, UnitData
from voxmood.vectors.vector import Vector

LOUD_RANGE, ACTIVE_RANGE = 2.5, 6.0  # natural logs of power below the 95th percentile
MIN_WEAK_FRAMES = 10


def compute_spectrum(mfccs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return a block for the loud frames and one for the weak frames, which is NaN for a steady sound."""
    mfcc = np.concatenate(mfccs)
    depths = compute_percentile(mfcc[:, 0], 95) - mfcc[:, 0]
    is_loud, is_weak = depths < LOUD_RANGE, (depths >= LOUD_RANGE) & (depths < ACTIVE_RANGE)
    loud = _summarise_bands(mfcc[subsample_frames(is_loud)])
    if is_weak.sum() < MIN_WEAK_FRAMES:
        return [loud, np.full(len(loud), np.nan)]
    return [loud, _summarise_bands(mfcc[subsample_frames(is_weak)])]


def _summarise_bands(mfcc: np.ndarray) -> np.ndarray:
    """Return three percentiles of each band's level relative to its frame's, and two logs of their distances."""
    levels: np.ndarray = to_spectrogram(mfcc) - mfcc[:, :1]
    levels.sort(axis=0)
    ranks = np.array([0.1, 0.5, 0.9]) * (len(levels) - 1)
    lower, upper = levels[np.floor(ranks).astype(int)], levels[np.ceil(ranks).astype(int)]
    percentiles = lower + (upper - lower) * (ranks % 1)[:, None]
    distances: np.ndarray = percentiles[1:] - percentiles[0]
    return np.append(percentiles, np.log(distances + 0.01))


class Spectrum(Vector, frozen=True, tag="spectrum"):
    """Percentiles of the relative level of each band, in vowels and in consonants."""

    def compute(self, unit: UnitData) -> list[Block]:
        return list(map(Block, compute_spectrum(unit.get_features(self.front_end).mfccs)))
