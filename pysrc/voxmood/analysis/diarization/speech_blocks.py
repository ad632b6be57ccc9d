"""Segmentation of speech into blocks of about 0.4 s, each short enough to contain a single speaker."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from voxmood.analysis.mfcc import compute_mfcc
from voxmood.analysis.options import MfccOptions
from voxmood.numerics import compute_percentiles

RATE, STEP_SECONDS = 16000, 0.02
# Many filters but few cepstra: the higher ones track pitch, which varies within a speaker.
_MFCC_OPTIONS = MfccOptions(
    frame_length=32,
    frame_shift=20,
    num_mel_bins=48,
    num_ceps=21,
    low_freq=40,
    high_freq=7600,
    dither=0,
    snip_edges=False,
)
_BLOCK_FRAMES, _MIN_BLOCK_FRAMES = 20, 4
_MAX_GAP_FRAMES = 8  # within a block
_MIN_THRESHOLD_DB, _MAX_THRESHOLD_DB, _ABOVE_NOISE_DB = -28, -10, 8  # the limits are relative to the 95th percentile


@dataclass(frozen=True)
class SpeechBlocks:
    times: np.ndarray  # of each speech frame, in seconds
    features: np.ndarray  # (frames, dimensions)
    edges: np.ndarray  # the index of each block's first frame, then the frame count

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.edges)

    @cached_property
    def spans(self) -> np.ndarray:
        """The (blocks, 2) start and end times, in seconds."""
        first, last = self.edges[:-1], self.edges[1:] - 1
        starts, ends = self.times[first], self.times[last] + STEP_SECONDS
        return np.column_stack([starts, ends])

    @cached_property
    def gaps(self) -> np.ndarray:
        """The seconds between each block and the next."""
        return self.spans[1:, 0] - self.spans[:-1, 1]


def compute_cepstral_blocks(samples: np.ndarray, spans: np.ndarray) -> SpeechBlocks:
    """Return blocks of MFCCs from `spans` of `samples`. The spans exclude silence, so its duration has no effect."""
    gain = 0.1 / max(samples.max(), -samples.min(), 1e-9)
    parts = [compute_mfcc(samples[start:end], _MFCC_OPTIONS, gain) for start, end in spans.tolist()]
    times = [start / RATE + STEP_SECONDS * np.arange(len(part)) for start, part in zip(spans[:, 0], parts, strict=True)]
    mfcc = np.concatenate(parts)
    return segment_into_blocks(np.concatenate(times), mfcc[:, 1:], mfcc[:, 0] * (10 / np.log(10)))


def segment_into_blocks(times: np.ndarray, features: np.ndarray, decibels: np.ndarray) -> SpeechBlocks:
    """Select the speech frames by their levels in `decibels`, and group their `times` and `features` into blocks."""
    noise_db, peak_db = compute_percentiles(decibels, 2, 95) if len(times) else (0, 0)
    threshold_db = np.clip(noise_db + _ABOVE_NOISE_DB, peak_db + _MIN_THRESHOLD_DB, peak_db + _MAX_THRESHOLD_DB)
    frames = np.flatnonzero(decibels > threshold_db)
    runs = np.split(frames, 1 + np.flatnonzero(np.diff(times[frames]) > (_MAX_GAP_FRAMES + 0.5) * STEP_SECONDS))
    runs = [run for run in runs if len(run) >= _MIN_BLOCK_FRAMES]
    sizes = [len(block) for run in runs for block in np.array_split(run, max(1, round(len(run) / _BLOCK_FRAMES)))]
    kept = np.concatenate([frames[:0], *runs])
    return SpeechBlocks(times[kept], features[kept], np.cumsum([0, *sizes]))
