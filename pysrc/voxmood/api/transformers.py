"""Features and i-vectors as scikit-learn transformers. X is a list with one item for each recording."""

import dataclasses
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import add
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from voxmood.analysis.cache import AnalysisFailure
from voxmood.analysis.frames import prepare_frames
from voxmood.analysis.front_end import Mfcc
from voxmood.analysis.graph import AnalysisGraph
from voxmood.analysis.options import FrameOptions
from voxmood.api.scoring import Audio, open_audio_source
from voxmood.data.utterances import Utterance
from voxmood.errors import UnusableError, UserError
from voxmood.experiment.conf_files import FrontEndSource
from voxmood.ivector import gmm, statistics, total_variability
from voxmood.ivector.options import ExtractorOptions, UbmOptions
from voxmood.ivector.total_variability import BATCH_SESSIONS, IvectorSolver, TotalVariability, initialise_variability
from voxmood.options import build_options, list_option_names
from voxmood.runtime import Mapper, count_cores, create_thread_map


def _build_estimator_options[T](cls: type[T], estimator: BaseEstimator) -> T:
    parameters = {name: value for name, value in estimator.get_params().items() if name in list_option_names(cls)}
    return build_options(cls, parameters, type(estimator).__name__)


class MfccTransformer(TransformerMixin, BaseEstimator):
    """Maps each path, or array of samples at `sample_rate`, to a (frames, dimensions) array. It is stateless."""

    def __init__(
        self,
        mfcc_config: str = FrontEndSource.mfcc_config,
        vad_config: str = FrontEndSource.vad_config,
        normalize_level: bool = FrontEndSource.normalize_level,
        deltas: int = FrameOptions.deltas,
        cmn_window: int = FrameOptions.cmn_window,
        voiced_only: bool = FrameOptions.voiced_only,
        sample_rate: int | None = None,
        cut_silence: bool = FrontEndSource.cut_silence,
    ) -> None:
        self.mfcc_config = mfcc_config
        self.vad_config = vad_config
        self.normalize_level = normalize_level
        self.deltas = deltas
        self.cmn_window = cmn_window
        self.voiced_only = voiced_only
        self.sample_rate = sample_rate
        self.cut_silence = cut_silence

    def __sklearn_tags__(self) -> Tags:
        return dataclasses.replace(super().__sklearn_tags__(), requires_fit=False)

    def fit(self, X: Iterable[Audio], y: object = None) -> Self:
        return self

    def transform(self, X: Iterable[Audio]) -> list[np.ndarray]:
        if isinstance(X, str):
            raise UserError("X is a single path. Give a list, with an item for each recording.")
        node = Mfcc(_build_estimator_options(FrontEndSource, self).read_front_end())
        options, frames = _build_estimator_options(FrameOptions, self), []
        for index, audio in enumerate(X):
            with open_audio_source(audio, self.sample_rate) as source:
                (analysis,) = AnalysisGraph([node]).analyse_rows({"": Utterance("", source)})
            if isinstance(features := analysis.get_result(node), AnalysisFailure):
                raise UnusableError(f"{f'X[{index}]' if isinstance(audio, np.ndarray) else audio}: {features.reason}")
            frames.append(prepare_frames([features.mfcc], [features.voiced], options)[0])
        return frames


class IvectorTransformer(TransformerMixin, BaseEstimator):
    """Maps each (frames, dimensions) array to an i-vector. `fit` trains the UBM and the matrix T in memory.

    With few recordings, T is trained on windows of `window_frames`, as in the recipe.
    """

    def __init__(
        self,
        num_gauss: int = UbmOptions.num_gauss,
        ivector_dim: int = ExtractorOptions.ivector_dim,
        ubm_iters: int = UbmOptions.ubm_iters,
        num_iters: int = ExtractorOptions.num_iters,
        min_divergence: bool = ExtractorOptions.min_divergence,
        window_frames: int = 300,
        random_state: int = 0,
    ) -> None:
        self.num_gauss = num_gauss
        self.ivector_dim = ivector_dim
        self.ubm_iters = ubm_iters
        self.num_iters = num_iters
        self.min_divergence = min_divergence
        self.window_frames = window_frames
        self.random_state = random_state

    def fit(self, X: Sequence[np.ndarray], y: object = None) -> Self:
        recordings, ubm_options = _validate_frames(X), _build_estimator_options(UbmOptions, self)
        options = _build_estimator_options(ExtractorOptions, self)
        with create_thread_map(count_cores()) as mapper:
            ubm = self._train_ubm(recordings, ubm_options, mapper)
            self.ubm_, self.variability_ = ubm, self._train_variability(ubm, recordings, options, mapper)
        return self

    def transform(self, X: Sequence[np.ndarray]) -> np.ndarray:
        check_is_fitted(self)
        solver = IvectorSolver(self.variability_, self.ubm_.means)
        batches = self._collect_sessions(self.ubm_, _validate_frames(X, self.ubm_.means.shape[1]), per_window=False)
        return np.concatenate([solver.extract_ivectors(batch) for batch in batches])

    def _train_ubm(self, recordings: list[np.ndarray], options: UbmOptions, mapper: Mapper) -> gmm.Gmm:
        batches = list(statistics.rebatch_rows(recordings, gmm.BATCH_FRAMES))
        if (limit := sum(map(len, batches)) // gmm.MIN_FRAMES_PER_GAUSSIAN) < options.num_gauss:
            raise UserError(f"num_gauss is {self.num_gauss}, but X supports at most {limit}. Lower it, or add data.")
        ubm = gmm.initialise_gmm(batches, options.num_gauss, self.random_state, mapper)
        for _ in range(options.ubm_iters):
            ubm = gmm.update_gmm(ubm, reduce(add, mapper(gmm.GmmScorer(ubm).accumulate_statistics, batches)))
        return ubm

    def _train_variability(
        self, ubm: gmm.Gmm, recordings: list[np.ndarray], options: ExtractorOptions, mapper: Mapper
    ) -> TotalVariability:
        batches = list(self._collect_sessions(ubm, recordings, options.should_train_on_windows(len(recordings))))
        if (limit := min(sum(map(len, batches)), ubm.means.size)) < (dimension := options.ivector_dim):
            raise UserError(f"ivector_dim is {dimension}, but X supports at most {limit}. Lower it, or add data.")
        model = initialise_variability(ubm.means, ubm.precisions, batches, dimension, self.random_state, mapper)
        for _ in range(options.num_iters):
            sums = reduce(add, mapper(IvectorSolver(model, ubm.means).accumulate_statistics, batches))
            model = total_variability.update_variability(model, sums, options.min_divergence, mapper)
        return model

    def _collect_sessions(self, ubm: gmm.Gmm, recordings: list[np.ndarray], per_window: bool) -> Iterable[np.ndarray]:
        """Return batches of Baum-Welch statistics, with one session for each recording or for each of its windows."""
        collect = statistics.StatisticsCollector(ubm).collect_statistics
        edges = (statistics.compute_half_window_edges(len(frames), self.window_frames) for frames in recordings)
        half_windows = (result[0] for result in map(collect, recordings, edges, strict=True))
        sum_sessions = statistics.sum_window_statistics if per_window else statistics.sum_file_statistics
        return statistics.rebatch_rows(map(sum_sessions, half_windows), BATCH_SESSIONS)


def _validate_frames(X: Sequence[np.ndarray], dimensions: int | None = None) -> list[np.ndarray]:
    """Return `X` as finite float32 arrays of width `dimensions`, by default the width of `X[0]`."""
    recordings = [np.asarray(frames, np.float32) for frames in X]
    if not recordings:
        raise UserError("X is empty. Give a list, with an array of frames for each recording.")
    for index, frames in enumerate(recordings):
        if frames.ndim != 2 or not frames.size or frames.shape[1] != (dimensions or recordings[0].shape[1]):
            raise UserError(f"X[{index}] has shape {frames.shape}. Give (frames, dimensions) arrays of equal width.")
        if not np.isfinite(frames).all():
            raise UserError(f"X[{index}] has NaN or infinite values. Remove those frames.")
    return recordings
