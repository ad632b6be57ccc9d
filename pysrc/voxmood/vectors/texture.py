"""Spectro-temporal texture: statistics of a spectrogram's first and second derivatives, in time and in frequency.

Their skewness and flatness capture abrupt onsets and slow decays, and are invariant to gain and equalisation.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from voxmood.numerics import compute_percentile
from voxmood.vectors import temporal_derivatives
from voxmood.vectors.temporal_derivatives import build_gaussian_kernel, compute_functionals, compute_log_correlations
from voxmood.vectors.unit_data import Block, UnitData
from voxmood.vectors.vector import Vector

BANDS, BAND_SIGMAS, CORRELATED_CEPSTRA = 20, (1, 2.5, 6), 13
FLOOR, ACTIVE_RANGE = 8.0, 6.0  # natural logs of power below the 95th percentile; the floor masks background noise
TELEPHONE_BANDS = slice(2, 14)  # centred from 320 to 3,100 Hz
# A band's noise estimate is a multiple of its 10th percentile, capped by its 90th so that a sustained vowel remains.
NOISE_FACTOR, MAX_NOISE_FRACTION = 1.5, 0.25
ROBUST_FLOOR, ROBUST_ACTIVE_RANGE, ROBUST_CEPSTRA = 0.01, 3.5, 10
_LIFTER, _PREEMPHASIS = 22, 0.97  # Kaldi's defaults; features with other values give a constant spectral tilt


@cache
def _build_band_filters(band_count: int) -> np.ndarray:
    """Return (bands, filters): Gaussian derivatives of orders 0 to 2 across frequency, at evenly spaced centres."""
    bands, filters = np.arange(band_count) + 0.5, []
    for sigma in BAND_SIGMAS:
        centre_count = round(band_count / 2 / sigma)
        centres = (np.arange(centre_count) + 0.5) * band_count / centre_count
        filters += [build_gaussian_kernel(bands - centre, sigma, order) for order in range(3) for centre in centres]
    return np.array(filters, np.float32).T


def to_spectrogram(mfcc: np.ndarray) -> np.ndarray:
    """Invert `mfcc` to log mel powers, taking each frame's level from its log energy."""
    orders = np.arange(1, min(mfcc.shape[1], BANDS))
    cosines = np.sqrt(2 / BANDS) * np.cos(np.pi / BANDS * np.outer(orders, np.arange(BANDS) + 0.5))
    lifter = 1 + _LIFTER / 2 * np.sin(np.pi * orders / _LIFTER)
    shape = mfcc[:, 1:BANDS] @ (cosines / lifter[:, None]).astype(np.float32)
    hertz = 700 * np.expm1(np.linspace(np.log1p(20 / 700), np.log1p(8000 / 700), BANDS + 2)[1:-1])
    preemphasis_gain = np.abs(1 - _PREEMPHASIS * np.exp(2j * np.pi * hertz / 16000)) ** 2
    shape -= shape.max(axis=1, keepdims=True)
    return shape + (mfcc[:, 0] - np.log(np.exp(shape) @ (1 / preemphasis_gain).astype(np.float32)))[:, None]


def _compute_blocks(spectra: np.ndarray, cepstra: np.ndarray, is_active: np.ndarray, shift: float) -> list[np.ndarray]:
    derivatives, band_count = temporal_derivatives.compute_derivatives(spectra, is_active, shift), spectra.shape[1]
    outputs = derivatives.reshape(-1, band_count) @ _build_band_filters(band_count)
    return [*compute_functionals(outputs.reshape(len(derivatives), -1)), compute_log_correlations(cepstra, is_active)]


def compute_texture(mfccs: Sequence[np.ndarray], shift: float) -> list[np.ndarray]:
    """Return three blocks: the scale and the shape of the filters' outputs, and the cepstra's log correlations."""
    mfcc = np.concatenate(mfccs)
    spectra, is_active = to_spectrogram(mfcc), mfcc[:, 0] > compute_percentile(mfcc[:, 0], 95) - ACTIVE_RANGE
    floor = compute_percentile(spectra[:: 1 + len(spectra) // 50_000], 95) - FLOOR
    spectra = np.minimum(spectra - floor, 80)
    spectra = np.log1p(np.exp(spectra))
    return _compute_blocks(floor + spectra, mfcc[:, :CORRELATED_CEPSTRA], is_active, shift)


def compute_steady_texture(mfccs: Sequence[np.ndarray], shift: float) -> list[np.ndarray]:
    """Return the blocks of `compute_texture`, from a spectrogram of the telephone bands that is robust to the channel.

    Each band is denoised by spectral subtraction, scaled by its 90th percentile, and floored 20 dB below that.
    """
    spectra = to_spectrogram(np.concatenate(mfccs))[:, TELEPHONE_BANDS]
    powers = np.exp(spectra - spectra.max())
    low, high = np.percentile(powers, [10, 90], axis=0).astype(np.float32)
    noise = np.minimum(NOISE_FACTOR * low, MAX_NOISE_FRACTION * high)
    powers = (powers - noise).clip(0) / (high + 1e-30) + ROBUST_FLOOR
    spectra, level, count = np.log(powers), np.log(powers.mean(axis=1)), powers.shape[1]
    is_active = level > compute_percentile(level, 95) - ROBUST_ACTIVE_RANGE
    cosines = np.cos(np.pi / count * np.outer(np.arange(count) + 0.5, np.arange(ROBUST_CEPSTRA))).astype(np.float32)
    return _compute_blocks(spectra, spectra @ cosines, is_active, shift)


class Texture(Vector, frozen=True, tag="texture"):
    """The spectrogram's variation in time and in frequency."""

    def compute(self, unit: UnitData) -> list[Block]:
        features = unit.get_features(self.front_end)
        return list(map(Block, compute_texture(features.mfccs, features.shift)))


class SteadyTexture(Vector, frozen=True, tag="steady_texture"):
    """A variant of `texture` that is robust to the microphone, a telephone line and stationary noise."""

    def compute(self, unit: UnitData) -> list[Block]:
        features = unit.get_features(self.front_end)
        return list(map(Block, compute_steady_texture(features.mfccs, features.shift)))
