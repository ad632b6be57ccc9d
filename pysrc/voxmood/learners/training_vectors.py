"""A learner's training matrix and its projection: length normalisation, imputation, PCA and standardisation."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from voxmood.numerics import compute_group_means

MAX_FLOAT64_ELEMENTS = 2_000_000  # larger matrices use float32, which halves time and memory
_DEPTH_RANGES = {"all": (0, 1), "lower": (0, 1 / 3), "middle": (1 / 3, 2 / 3), "upper": (2 / 3, 1)}


class LazyMatrix:
    """The one-row `arrays` of `keys` as a matrix that is read by slice: 50,000 long vectors would take a gigabyte."""

    def __init__(self, arrays: Mapping[str, np.ndarray], keys: Sequence[str]) -> None:
        self._arrays, self._keys = arrays, keys
        self.shape = len(keys), arrays[keys[0]].shape[1]
        self.size = self.shape[0] * self.shape[1]

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.concatenate(list(map(self._arrays.__getitem__, self._keys[rows])))


Vectors = np.ndarray | LazyMatrix  # (vectors, dimensions)


def stack_vectors(arrays: Mapping[str, np.ndarray], keys: Sequence[str], windows: bool) -> tuple[Vectors, list[int]]:
    """Return the `arrays` of `keys` as one matrix, and each key's row count, which exceeds 1 only with `windows`."""
    if not windows:
        return LazyMatrix(arrays, keys), [1] * len(keys)
    matrices = [arrays[key] for key in keys]
    return np.concatenate(matrices), list(map(len, matrices))


def split_rows(vectors: Vectors, max_elements: int = 1 << 17) -> list[slice]:
    """Return row slices that fit in the CPU cache, so that callers never copy the whole of `vectors`."""
    step = max(1, max_elements // max(vectors.shape[1], 1))
    return [slice(start, start + step) for start in range(0, len(vectors), step)]


def select_dtype(element_count: int) -> type:
    return np.float32 if element_count > MAX_FLOAT64_ELEMENTS else np.float64


class BlockLayout(NamedTuple):
    """The size of one block of a vector and, for an encoder layer, its relative depth in [0, 1]; see `Block`."""

    size: int
    depth: float | None = None
    families: tuple[str, ...] = ()  # of each value, if they are named measures


def compute_feature_weights(blocks: Sequence[BlockLayout], layers: str) -> np.ndarray:
    """Return column weights that equalise the variance of `blocks`, and are 0 for encoder layers outside `layers`."""
    low, high = _DEPTH_RANGES[layers]
    distances = np.array([np.nan if depth is None else max(low - depth, depth - high, 0) for _, depth, _ in blocks])
    is_used = ~(distances > np.nanmin([*distances, 1]) + 1e-6)  # if no layer is in the range, use the nearest ones
    sizes = np.array([block.size for block in blocks])
    return np.repeat(is_used * np.sqrt(sizes[is_used].mean() / sizes.clip(1)), sizes)


class ProjectionOptions(NamedTuple):
    length_norm: bool
    pca: int
    standardise: bool
    clip: float
    centre: bool


@dataclass(frozen=True)
class Projection:
    length_norm: bool
    imputation_values: np.ndarray  # (dimensions,) replacements for NaN
    centre: np.ndarray
    components: np.ndarray | None  # (dimensions, principal components)
    scale: np.ndarray
    limits: np.ndarray | None = None  # clipping bounds, which limit the effect of an outlier on a prediction

    def __call__(self, vectors: Vectors, dtype: DTypeLike = np.float64) -> np.ndarray:
        inputs = np.empty((len(vectors), len(self.scale)), dtype)
        imputation_values = self.imputation_values.astype(dtype)
        centre, scale = self.centre.astype(dtype), self.scale.astype(dtype)
        limits = None if self.limits is None else self.limits.astype(dtype)
        for rows in split_rows(vectors):
            block = _normalise_length(vectors[rows], self.length_norm, dtype)
            np.copyto(block, imputation_values, where=np.isnan(block))
            block -= centre
            np.multiply(block if self.components is None else block @ self.components, scale, out=inputs[rows])
            if limits is not None:
                scaled = inputs[rows]
                np.maximum(scaled, -limits, out=scaled)
                np.minimum(scaled, limits, out=scaled)
        return inputs


def fit_projection(vectors: Vectors, options: ProjectionOptions, feature_weights: np.ndarray | None) -> Projection:
    """Fit a projection with (dimensions,) `feature_weights`. PCA keeps no more components than the data's rank."""
    mean, std = _compute_mean_and_std(vectors, options.length_norm)
    components, weights = None, np.ones(len(mean)) if feature_weights is None else feature_weights
    if options.pca and (std * weights).any():
        from sklearn.decomposition import PCA

        centred = np.nan_to_num(_normalise_length(vectors[:], options.length_norm) - mean)
        pca = PCA(min(options.pca, len(centred) - 1, centred.shape[1]), svd_solver="full").fit(centred * weights)
        components = (pca.components_[pca.explained_variance_ratio_ > 1e-10] * weights).T
        std, weights = (centred @ components).std(axis=0), np.ones(components.shape[1])
    has_variance = std > 1e-6 * (np.abs(mean) if components is None else 0) + 1e-12
    scale = weights * np.where(has_variance, 1 / std.clip(1e-12), 0) if options.standardise else weights
    centre = mean if options.centre else np.zeros_like(mean)
    limits = options.clip * weights if options.clip else None
    return Projection(options.length_norm, mean, centre, components, scale, limits)


def _normalise_length(vectors: np.ndarray, length_norm: bool, dtype: DTypeLike = np.float64) -> np.ndarray:
    vectors = vectors.astype(dtype)  # always a copy, which callers modify
    if length_norm:
        vectors /= np.sqrt(np.nansum(vectors**2, axis=1, keepdims=True)).clip(1e-12)
    return vectors


def _compute_mean_and_std(vectors: Vectors, length_norm: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and standard deviation, after mean imputation of NaN."""
    origin = np.nan_to_num(_normalise_length(vectors[:1], length_norm)[0])  # subtracted to avoid cancellation
    counts, sums, squares = np.zeros((3, vectors.shape[1]))
    for rows in split_rows(vectors):
        block = _normalise_length(vectors[rows], length_norm)
        block -= origin
        counts += len(block)
        if len(nan_columns := np.flatnonzero(np.isnan(np.ones(len(block)) @ block))):
            counts[nan_columns] -= np.isnan(block[:, nan_columns]).sum(axis=0)
            block[:, nan_columns] = np.nan_to_num(block[:, nan_columns])
        sums += np.ones(len(block)) @ block
        squares += np.einsum("ij,ij->j", block, block)
    offset = sums / counts.clip(1)
    return origin + offset, np.sqrt((squares - sums * offset).clip(0) / len(vectors))


class TrainingInputs:
    """Projected vectors, as passed to a learner. `augmentation_deltas` are augmented vectors minus their originals."""

    def __init__(
        self,
        values: np.ndarray,
        augmentation_deltas: np.ndarray | None = None,
        speakers: np.ndarray | None = None,
        augmented_originals: np.ndarray | None = None,
    ) -> None:
        self.values = values  # (vectors, dimensions); float32 for a large set
        self.augmentation_deltas = values[:0] if augmentation_deltas is None else augmentation_deltas
        self.speakers = np.arange(len(values)) if speakers is None else speakers  # an index for each vector
        self.augmented_originals = values[:0] if augmented_originals is None else augmented_originals  # of each delta
        self._cache: tuple[Hashable, Any] | None = None

    def get_cached[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, such as a Gram matrix. Only the last `key` is cached: grids vary the penalty fastest."""
        if self._cache is None or self._cache[0] != key:
            self._cache = None  # free the old value first
            self._cache = key, compute()
        return self._cache[1]


@dataclass(eq=False, repr=False)
class TrainingVectors:
    """Unprojected vectors. The last projection is cached, so that the candidates of a grid share it."""

    vectors: Vectors
    feature_weights: np.ndarray | None = None
    augmentation_pairs: tuple[Vectors, Vectors] | None = None  # originals and, row for row, their augmentations
    speakers: np.ndarray | None = None  # each vector's index, from 0; by default each has another speaker
    _cache: tuple[ProjectionOptions, Projection, TrainingInputs] | None = field(default=None, init=False)

    def get_speakers(self) -> np.ndarray:
        return np.arange(len(self.vectors)) if self.speakers is None else self.speakers

    def project_inputs(self, options: ProjectionOptions) -> tuple[Projection, TrainingInputs]:
        if self._cache is None or self._cache[0] != options:
            self._cache = None  # free the old inputs first
            projection = fit_projection(self.vectors, options, self.feature_weights)
            pairs, originals, deltas = self.augmentation_pairs, None, None
            dtype = select_dtype(self.vectors.size + (pairs[1].size if pairs else 0))
            if pairs:
                originals = projection(pairs[0], dtype)
                deltas = projection(pairs[1], dtype) - originals
            inputs = TrainingInputs(projection(self.vectors, dtype), deltas, self.speakers, originals)
            self._cache = options, projection, inputs
        return self._cache[1:]


class SpeakerCentredVectors(TrainingVectors):
    """Projected `source` vectors minus `fractions` of their speaker's mean, which emphasises within-speaker change."""

    def __init__(self, source: TrainingVectors, fractions: np.ndarray) -> None:
        """`fractions` has a value for each speaker."""
        self._source, self._speakers, self._fractions = source, source.get_speakers(), fractions

    def subtract_speaker_means(self, values: np.ndarray) -> np.ndarray:
        means = compute_group_means(values, self._speakers) - values.mean(axis=0)
        return values - (self._fractions[:, None] * means).astype(values.dtype)[self._speakers]

    def project_inputs(self, options: ProjectionOptions) -> tuple[Projection, TrainingInputs]:
        projection, inputs = self._source.project_inputs(options)
        values = self.subtract_speaker_means(inputs.values)
        return projection, TrainingInputs(
            values, inputs.augmentation_deltas, self._speakers, inputs.augmented_originals
        )
