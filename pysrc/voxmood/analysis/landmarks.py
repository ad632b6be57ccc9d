"""Audio fingerprinting from MFCCs, to detect the same audio in different files regardless of codec, gain or trimming.

A *landmark* is a loudness peak, with hashes of the spectral change around it. Two rows share audio if many of their
hashes match at one time offset. Two recordings of one sentence are never aligned so exactly.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from voxmood.analysis.front_end import Mfcc
from voxmood.analysis.graph import Node, RowAnalysis
from voxmood.analysis.mfcc import build_liftered_dct
from voxmood.analysis.options import FrontEnd, MfccOptions
from voxmood.numerics import compute_percentile

MAX_HZ, FLOOR_NEPERS = 3400, 5  # codecs preserve the telephone band, down to this level below the loudest bands
CEPSTRA, POINTS, CONTEXT_SECONDS = 8, 9, 0.24  # the input of a hash; the context is on each side of the peak
PEAK_RADIUS_SECONDS = 0.12  # a peak is the loudest frame within this radius
HASHES, BITS = 4, 24  # several hashes for each landmark, since a slight difference flips some bits
MAX_OCCURRENCES = 30  # a more frequent hash is of a prompt or a beep, not of a duplicate
OFFSET_BIN_FRAMES = 8  # the tolerance in time
MIN_MATCHES, MIN_MATCH_FRACTION = 3, 0.12  # of the shorter row's landmarks


@cache
def _build_transforms(options: MfccOptions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return matrices from cepstra to log spectral shape, from its low bands to new cepstra, and to hash bits."""
    to_bands = np.linalg.pinv(build_liftered_dct(options))
    to_bands[0] = 0
    band_count = max(2, sum(centre < MAX_HZ for centre in options.mel_edges_hz[1:-1]))
    to_cepstra = np.cos(np.pi / band_count * np.outer(np.arange(band_count) + 0.5, np.arange(CEPSTRA)))
    hyperplanes = np.random.default_rng(0).standard_normal(((POINTS - 1) * CEPSTRA, HASHES * BITS), np.float32)
    return to_bands.astype(np.float32), to_cepstra.astype(np.float32), hyperplanes


def _compute_robust_cepstra(mfcc: np.ndarray, options: MfccOptions) -> np.ndarray:
    """Return the level, and the cepstra of the part of the spectrum that codecs preserve."""
    to_bands, to_cepstra, _ = _build_transforms(options)
    powers, level = np.exp(mfcc @ to_bands), mfcc[:, :1] - mfcc[:, 0].max()
    if options.use_energy:
        powers *= np.exp(level) / powers.sum(axis=1, keepdims=True)
    else:
        powers *= np.exp(level / np.sqrt(options.num_mel_bins))
    powers = powers[:, : len(to_cepstra)]
    cepstra = np.log(powers + compute_percentile(powers[::4], 95) * np.exp(-FLOOR_NEPERS) + 1e-30) @ to_cepstra
    cepstra[:, :1] = level
    return cepstra


def compute_landmarks(mfcc: np.ndarray, options: MfccOptions) -> np.ndarray:
    """Return (landmarks, 1 + HASHES) of uint32: each landmark's frame index, then its hashes."""
    shift, hyperplanes = options.shift_seconds, _build_transforms(options)[2]
    radius, context = max(1, round(PEAK_RADIUS_SECONDS / shift)), max(1, round(CONTEXT_SECONDS / shift))
    if len(mfcc) < 2 * context + 8:
        return np.zeros((0, 1 + HASHES), np.uint32)
    cepstra = _compute_robust_cepstra(mfcc, options)
    smoothed = cepstra[:-4] + 2 * cepstra[1:-3] + 3 * cepstra[2:-2] + 2 * cepstra[3:-1] + cepstra[4:]
    level = smoothed[:, 0]
    peaks = radius + np.flatnonzero(sliding_window_view(level, 2 * radius + 1).argmax(axis=1) == radius)
    peaks = peaks[(peaks >= context) & (peaks < len(level) - context) & (level[peaks] > level.mean())]
    deltas = np.diff(smoothed[peaks[:, None] + np.linspace(-context, context, POINTS).round().astype(int)], axis=1)
    deltas /= np.sqrt(np.square(deltas).sum(axis=1, keepdims=True)) + 1e-6  # weights every cepstrum equally
    deltas[:, :, 0] = 0  # the level rises and falls around every peak
    signs = (deltas.reshape(len(peaks), len(hyperplanes)) @ hyperplanes > 0).reshape(len(peaks), HASHES, BITS)
    return np.column_stack([peaks, signs @ (1 << np.arange(BITS)) + (np.arange(HASHES) << BITS)]).astype(np.uint32)


def find_matching_rows(landmarks_by_key: Mapping[str, np.ndarray]) -> list[tuple[str, str]]:
    """Return the pairs of keys whose rows share audio."""
    keys, counts = list(landmarks_by_key), np.array(list(map(len, landmarks_by_key.values())), int)
    if not counts.sum():
        return []
    table = np.concatenate(list(landmarks_by_key.values())).astype(np.int64)
    rows, frames, hashes = np.repeat(np.arange(len(keys)), counts), table[:, 0], table[:, 1:].ravel()
    order, occurrences = np.argsort(hashes, kind="stable"), np.unique(hashes, return_counts=True)[1]
    order = order[np.repeat((occurrences > 1) & (occurrences <= MAX_OCCURRENCES), occurrences)]
    hashes, indices, lags = hashes[order], order // HASHES, range(1, MAX_OCCURRENCES)
    pair_codes = [(indices[:-lag] * len(table) + indices[lag:])[hashes[:-lag] == hashes[lag:]] for lag in lags]
    first, second = np.divmod(np.unique(np.concatenate(pair_codes)), len(table))
    first, second = first[rows[first] != rows[second]], second[rows[first] != rows[second]]
    key_pairs = set()
    for bin_shift in (0, OFFSET_BIN_FRAMES // 2):  # an offset may lie on the edge between two bins
        offsets = (frames[second] - frames[first] + bin_shift) // OFFSET_BIN_FRAMES
        matches, votes = np.unique(np.column_stack([rows[first], rows[second], offsets]), axis=0, return_counts=True)
        min_votes = np.maximum(MIN_MATCHES, MIN_MATCH_FRACTION * counts[matches[:, :2]].min(axis=1))
        key_pairs |= {(keys[row], keys[other_row]) for row, other_row, _ in matches[votes >= min_votes].tolist()}
    return sorted(key_pairs)


@dataclass(frozen=True)
class Landmarks(Node[tuple[np.ndarray, str]]):
    """A row's landmarks, and its exact fingerprint, which matches rows that are too short for landmarks."""

    name = "landmarks"
    front_end: FrontEnd

    @property
    def inputs(self) -> Sequence[Node]:
        return (Mfcc(self.front_end),)

    def compute(self, analysis: RowAnalysis) -> tuple[np.ndarray, str]:
        features = analysis[Mfcc(self.front_end)]
        return compute_landmarks(features.mfcc, self.front_end.mfcc), features.quality.fingerprint
