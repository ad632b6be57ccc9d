"""A unit's frames: its utterances' MFCCs, concatenated, after deltas, sliding mean subtraction and frame selection."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from voxmood.analysis.options import FrameOptions
from voxmood.audio.voice_activity import NO_CUTS
from voxmood.data.bags import Unit
from voxmood.errors import UnusableError, UserError
from voxmood.formats.kaldi.archives import ArchiveReader
from voxmood.options import parse_finite_float

MIN_SPEECH_SECONDS = 0.25
KALDI_FRAME_SHIFT = 0.01
_BLOCK_FRAMES, _VARIANCE_BLOCK_FRAMES = 512, 65536


@dataclass(frozen=True)
class Frames:
    values: np.ndarray  # (selected frames, dimensions)
    positions: np.ndarray  # the index of each selected frame among all the unit's frames
    total_count: int  # frames before selection
    shift: float  # seconds

    def require_count(self, min_count: int) -> Frames:
        if len(self.values) < min_count:
            seconds, minimum = len(self.values) * self.shift, min_count * self.shift
            raise UnusableError(f"speech duration {seconds:.2f} s is below this model's minimum of {minimum:.2f} s")
        return self


@dataclass(frozen=True)
class UnitFeatures:
    """The raw MFCCs and voice activity of each of a unit's utterances."""

    mfccs: Sequence[np.ndarray]
    voiced: Sequence[np.ndarray | None]
    shift: float
    speech_seconds: float | None  # unknown for features that Kaldi computed
    cuts: Sequence[np.ndarray]  # as `audio.voice_activity` describes them

    def __post_init__(self) -> None:
        if (seconds := self.speech_seconds) is not None and seconds < MIN_SPEECH_SECONDS:
            raise UnusableError(f"speech duration {seconds:.2f} s is below the minimum of {MIN_SPEECH_SECONDS} s")

    @property
    def starts(self) -> np.ndarray:
        """The index of each utterance's first frame, then the frame count."""
        return np.cumsum([0, *map(len, self.mfccs)])

    @property
    def seconds(self) -> float:
        """The total duration, including the silence and other speakers' turns that were cut."""
        return float(self.starts[-1] * self.shift + sum(cuts[:, 1].sum() for cuts in self.cuts))

    def to_frames(self, options: FrameOptions, min_frames: int = 1) -> Frames:
        return prepare_unit_frames([self], options)[0].require_count(min_frames)


def get_usable_keys(unit: Unit, get_failure: Callable[[str], str]) -> list[str]:
    """Return the keys of the utterances of `unit` that have no failure. If there are none, raise the first failure."""
    if keys := [key for key in unit.utterances if not get_failure(key)]:
        return keys
    raise UnusableError(get_failure(unit.utterances[0]))


def parse_frame_shift(text: str | None, origin: object) -> float:
    if 0 < (shift := KALDI_FRAME_SHIFT if text is None else parse_finite_float(text)) <= 1:
        return shift
    raise UserError(f"{origin}: the frame shift is '{text}'. Write one number, in seconds, such as 0.01.")


def read_unit_features(
    reader: ArchiveReader,
    feats: Sequence[str],
    vad: Sequence[str | None],
    cuts: Sequence[str | None],
    shift: float,
    speech_seconds: float | None,
) -> UnitFeatures:
    """Read each utterance's archive specifiers in `feats`, `vad` and `cuts`."""
    mfccs = [reader.read_matrix(specifier) for specifier in feats]
    if not all(np.isfinite(mfcc).all() for mfcc in mfccs):
        raise UnusableError("the features have NaN or infinite values; compute them again")
    voiced = [reader.read_vector(specifier) > 0 if specifier else None for specifier in vad]
    cut_matrices = [reader.read_matrix(specifier) if specifier else NO_CUTS for specifier in cuts]
    return UnitFeatures(mfccs, voiced, shift, speech_seconds, cut_matrices)


def prepare_unit_frames(units: Sequence[UnitFeatures], options: FrameOptions) -> list[Frames]:
    """Prepare the frames of `units` in one batch, which is much faster than one short unit at a time."""
    mfccs, voiced = [mfcc for unit in units for mfcc in unit.mfccs], [mask for unit in units for mask in unit.voiced]
    values, positions = prepare_frames(mfccs, voiced, options)
    starts = list(accumulate((sum(map(len, unit.mfccs)) for unit in units), initial=0))
    rows = np.searchsorted(positions, starts).tolist()
    return [
        Frames(values[first:last], positions[first:last] - start, end - start, unit.shift)
        for unit, (start, end), (first, last) in zip(units, pairwise(starts), pairwise(rows), strict=True)
    ]


def prepare_frames(
    mfccs: Sequence[np.ndarray], voiced: Sequence[np.ndarray | None], options: FrameOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Filter each of `mfccs` separately. Return the selected float32 frames, and their indices in the concatenation."""
    width, first = mfccs[0].shape[1], options.first_coefficient
    if first >= width:
        cause = f"first_coefficient is {first}, but features have {width} columns"
        raise UserError(f"{cause}. Lower it, or raise num-ceps.")
    masks = [np.ones(len(mfcc), bool) if mask is None else mask for mfcc, mask in zip(mfccs, voiced, strict=True)]
    for mfcc, mask in zip(mfccs, masks, strict=True):
        if mfcc.shape[1] != width:
            raise UserError(f"feats.scp mixes features of {width} and {mfcc.shape[1]} columns. Use one configuration.")
        if len(mask) != len(mfcc):
            cause = f"voice activity covers {len(mask)} frames, but the features have {len(mfcc)}"
            raise UserError(f"{cause}. Compute both again with steps/make_mfcc.sh.")
    cepstra = np.concatenate([mfcc[:, first:] for mfcc in mfccs], dtype=np.float32)
    edges = np.cumsum([0, *map(len, mfccs)])
    selected = np.flatnonzero(np.concatenate(masks)) if options.voiced_only else np.arange(len(cepstra))
    if not options.cmn_window:
        return add_deltas(cepstra, options.deltas, options.delta_window, selected, edges), selected
    frames = add_deltas(cepstra, options.deltas, options.delta_window, edges=edges)
    for start, end in pairwise(edges):
        for columns in np.hsplit(frames[start:end], options.deltas + 1):  # one order at a time, to limit memory
            columns[:] = subtract_sliding_mean(columns, options.cmn_window)
    return frames[selected], selected


def add_deltas(
    frames: np.ndarray,
    order: int = 2,
    window: int = 2,
    indices: np.ndarray | None = None,
    edges: np.ndarray | None = None,
) -> np.ndarray:
    """Return the `frames` at `indices` with derivatives up to `order`, edge-padding each utterance in `edges`."""
    frames = np.ascontiguousarray(frames, np.float32)
    indices = np.arange(len(frames)) if indices is None else indices
    edges = np.array([0, len(frames)]) if edges is None else edges
    if not order:
        return frames.take(indices, axis=0)
    kernels, lags = _build_delta_kernels(order, window), np.arange(-order * window, order * window + 1)[:, None]
    result = np.empty((len(indices), order + 1, frames.shape[1]), np.float32)
    for start in range(0, len(indices), 16 * _BLOCK_FRAMES):
        centres = indices[start : start + 16 * _BLOCK_FRAMES]
        next_edges = np.searchsorted(edges, centres, "right")
        neighbours = (centres + lags).clip(edges[next_edges - 1], edges[next_edges] - 1)
        for first in range(0, len(centres), _BLOCK_FRAMES):
            gathered = frames.take(neighbours[:, first : first + _BLOCK_FRAMES], axis=0, mode="clip")
            derivatives = (kernels @ gathered.reshape(len(lags), -1)).reshape(order + 1, *gathered.shape[1:])
            result[start + first : start + first + _BLOCK_FRAMES] = derivatives.swapaxes(0, 1)
    return result.reshape(len(indices), (order + 1) * frames.shape[1])


@functools.cache
def _build_delta_kernels(order: int, window: int) -> np.ndarray:
    """Return a matrix whose row k is the kernel of derivative k: the regression slope, applied k times."""
    lags, kernels = np.arange(-window, window + 1), [np.ones(1)]
    for _ in range(order):
        kernels.append(np.convolve(kernels[-1], lags / (lags @ lags)))
    return np.array([np.pad(kernel, (order - k) * window) for k, kernel in enumerate(kernels)], np.float32)


def subtract_sliding_mean(frames: np.ndarray, window: int) -> np.ndarray:
    """Subtract from each frame the mean of the `window` frames around it. At the ends, the window shifts inwards."""
    window = max(1, min(window, len(frames)))
    sums = np.zeros((len(frames) + 1, frames.shape[1]))
    np.cumsum(frames, axis=0, dtype=np.float64, out=sums[1:])
    means = ((sums[window:] - sums[:-window]) / window).astype(np.float32)
    centred = means.take(np.arange(len(frames)) - window // 2, axis=0, mode="clip")
    return np.subtract(frames, centred, out=centred)


def compute_mean_and_log_deviation(frames: np.ndarray) -> np.ndarray:
    mean = frames.mean(axis=0, dtype=np.float64)
    blocks = np.split(frames, range(_VARIANCE_BLOCK_FRAMES, len(frames), _VARIANCE_BLOCK_FRAMES))
    sum_of_squares = sum(np.square(block - mean).sum(axis=0) for block in blocks)
    return np.append(mean, 0.5 * np.log(sum_of_squares / len(frames) + 1e-6))
