"""The UBM and the i-vector extractor with their feature options, and their directories in our format and Kaldi's."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from voxmood.analysis.frames import Frames, UnitFeatures
from voxmood.analysis.options import FrameOptions, FrontEnd
from voxmood.errors import UserError
from voxmood.formats.kaldi import models
from voxmood.ivector.arrays import CPU, ArrayBackend
from voxmood.ivector.gmm import Gmm
from voxmood.ivector.options import ExtractorOptions
from voxmood.ivector.statistics import StatisticsCollector, compute_half_window_edges
from voxmood.ivector.total_variability import IvectorSolver, TotalVariability
from voxmood.options import build_options
from voxmood.storage import serialization
from voxmood.storage.files import write_text

MIN_FRAMES = 10  # with fewer, the prior dominates the i-vector
UBM_FILE, EXTRACTOR_FILE = "ubm.safetensors", "extractor.safetensors"
# The defaults of Kaldi's sid/ scripts, with which their extractors are trained.
SID_PRESELECT, SID_MIN_POSTERIOR, SID_CMN_WINDOW = 20, 0.025, 300


@dataclass(frozen=True)
class Ubm:
    gmm: Gmm
    frames: FrameOptions
    front_end: FrontEnd | None = None  # None if Kaldi computed the features
    preselect: int = 0  # Kaldi's extractors are trained on pruned posteriors, ours on exact ones
    min_posterior: float = 0.0


@dataclass(frozen=True)
class Extractor:
    ubm: Ubm
    variability: TotalVariability
    window: float  # seconds

    def create_solver(self, backend: ArrayBackend = CPU) -> IvectorSolver:
        return IvectorSolver(self.variability, self.ubm.gmm.means, map, backend)


@dataclass(frozen=True)
class UnitStatistics:
    half_windows: np.ndarray  # (half windows, C, 1 + D)
    edges: np.ndarray  # the half windows' boundaries, as frame positions
    log_likelihood: float  # per frame


class UnitCollector:
    """Computes the Baum-Welch statistics of units under `ubm`, for windows of `window` seconds."""

    def __init__(self, ubm: Ubm, window: float, backend: ArrayBackend = CPU) -> None:
        self._ubm, self._window = ubm, window
        self._collector = StatisticsCollector(ubm.gmm, ubm.preselect, ubm.min_posterior, backend)

    def __call__(self, features: UnitFeatures) -> UnitStatistics:
        return self.collect_batch([features.to_frames(self._ubm.frames, MIN_FRAMES)])[0]

    def collect_batch(self, units: Sequence[Frames]) -> list[UnitStatistics]:
        """Score `units` as one frame matrix. Each result's rounding error depends on the other units in the batch."""
        frames = units[0].values if len(units) == 1 else np.concatenate([unit.values for unit in units])
        if frames.shape[1] != self._ubm.gmm.means.shape[1]:
            raise UserError(
                f"the UBM has {self._ubm.gmm.means.shape[1]} dimensions, but the features have "
                f"{frames.shape[1]} with deltas. Use the MFCC and delta options that it was trained with."
            )
        edges = [compute_half_window_edges(unit.total_count, self._window / unit.shift) for unit in units]
        offsets = np.cumsum([0, *(len(unit.values) for unit in units)])
        ends = [offsets[i] + unit.positions.searchsorted(edges[i][1:]) for i, unit in enumerate(units)]
        half_windows, log_likelihoods = self._collector.collect_statistics(frames, np.concatenate([[0], *ends]))
        means = (np.add.reduceat(log_likelihoods, offsets[:-1], dtype=np.float64) / np.diff(offsets)).tolist()
        spans = pairwise(accumulate(map(len, ends), initial=0))
        return [UnitStatistics(half_windows[start:end], edges[i], means[i]) for i, (start, end) in enumerate(spans)]


def _find_model_file(directory: Path, names: list[str], model_kind: str, step: str) -> Path:
    for name in names:
        if (directory / name).is_file():
            return directory / name
    raise UserError(f"{directory} contains no {model_kind} ({' or '.join(names)}). Run steps/{step}.sh first.")


def find_ubm_file(directory: Path) -> Path:
    return _find_model_file(directory, [UBM_FILE, "final.ubm", "final.dubm"], "UBM", "train_ubm")


def find_extractor_file(directory: Path) -> Path:
    return _find_model_file(directory, [EXTRACTOR_FILE, "final.ie"], "extractor", "train_ivector_extractor")


def resolve_frame_options(directory: Path, overrides: Mapping[str, Any]) -> FrameOptions:
    """Return the UBM's stored options or, for Kaldi's, `overrides` over the sid/ defaults that delta_opts implies."""
    if find_ubm_file(directory).name == UBM_FILE:
        stored = serialization.load_object(Ubm, directory / UBM_FILE).frames
        if build_options(FrameOptions, asdict(stored) | dict(overrides), "command line") != stored:
            raise UserError(f"{directory} was trained with {stored}. Omit those options: the model stores them.")
        return stored
    defaults = {}
    if (directory / "delta_opts").is_file():
        order, window = models.read_delta_opts(directory / "delta_opts")
        defaults = {"deltas": order, "delta_window": window, "cmn_window": SID_CMN_WINDOW}
    return build_options(FrameOptions, defaults | dict(overrides), "command line")


def load_ubm(directory: Path, frames: FrameOptions) -> Ubm:
    if (path := find_ubm_file(directory)).name == UBM_FILE:
        return serialization.load_object(Ubm, path)
    gmm = models.read_gmm(path)
    return Ubm(Gmm(gmm.weights, gmm.means, gmm.precisions), frames, None, SID_PRESELECT, SID_MIN_POSTERIOR)


def read_extractor_window(directory: Path) -> float:
    path = find_extractor_file(directory)
    return serialization.load_object(Extractor, path).window if path.name == EXTRACTOR_FILE else ExtractorOptions.window


def load_extractor(directory: Path, frames: FrameOptions) -> Extractor:
    if (path := find_extractor_file(directory)).name == EXTRACTOR_FILE:
        return serialization.load_object(Extractor, path)
    ubm, model = load_ubm(directory, frames), models.read_extractor(path)
    if model.means.shape != ubm.gmm.means.shape:
        remedy = "Use the UBM that trained this extractor"
        raise UserError(f"{path} and {find_ubm_file(directory)} differ in size. {remedy}.")
    return Extractor(ubm, TotalVariability(model.means, model.precisions, model.loadings), ExtractorOptions.window)


def write_kaldi_ubm(directory: Path, ubm: Ubm) -> None:
    gmm, frames = ubm.gmm, ubm.frames
    name = "final.dubm" if gmm.precisions.ndim == 2 else "final.ubm"
    models.write_gmm(directory / name, models.KaldiGmm(gmm.weights, gmm.means, gmm.precisions))
    write_text(directory / "delta_opts", f"--delta-window={frames.delta_window} --delta-order={frames.deltas}\n")


def write_kaldi_extractor(directory: Path, extractor: Extractor) -> None:
    model = extractor.variability
    write_kaldi_ubm(directory, extractor.ubm)
    converted = models.KaldiExtractor(model.means, model.loadings, model.precisions)
    models.write_extractor(directory / "final.ie", converted, extractor.ubm.gmm.weights)
