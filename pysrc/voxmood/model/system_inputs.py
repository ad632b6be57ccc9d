"""The inputs of a model's systems for one unit: vectors, i-vectors and chunk outputs, each computed on first use."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from voxmood.analysis.graph import RowAnalysis
from voxmood.data.bags import Unit
from voxmood.ivector.arrays import get_array_backend
from voxmood.ivector.extractor import UnitCollector, UnitStatistics
from voxmood.ivector.statistics import find_window_starts, sum_file_statistics, sum_window_statistics
from voxmood.ivector.total_variability import IvectorSolver
from voxmood.model.schema import Model
from voxmood.runtime import resolve_device
from voxmood.vectors.unit_data import UnitData, concatenate_blocks
from voxmood.vectors.vector import Vector

if TYPE_CHECKING:
    from voxmood.nnet.inference import ChunkScorer


class SystemInput(NamedTuple):
    values: np.ndarray  # shaped as `training.systems` describes
    front_end: str = ""
    spans: np.ndarray | None = None  # (chunks or windows, 2): start and exclusive end, as frame positions


class InferenceCache:
    """The objects that compute a model's inputs. They are expensive, so each is built on first use and then reused."""

    def __init__(self, model: Model, vectors: Mapping[str, Vector], device: str) -> None:
        self.model, self.vectors, self._device = model, vectors, device
        self._collectors: dict[str, UnitCollector] = {}
        self._solvers: dict[str, IvectorSolver] = {}
        self._scorers: dict[str, list[ChunkScorer]] = {}

    def get_collector(self, name: str) -> UnitCollector:
        if name not in self._collectors:
            stored = self.model.ubms[name]
            self._collectors[name] = UnitCollector(stored.ubm, stored.window, get_array_backend(self._device))
        return self._collectors[name]

    def get_solver(self, name: str) -> IvectorSolver:
        if name not in self._solvers:
            means, backend = self.model.ubms[name].ubm.gmm.means, get_array_backend(self._device)
            self._solvers[name] = IvectorSolver(self.model.extractors[name], means, backend=backend)
        return self._solvers[name]

    def get_scorers(self, name: str) -> list[ChunkScorer]:
        if name not in self._scorers:
            from voxmood.nnet.inference import ChunkScorer

            device = resolve_device(self._device)
            self._scorers[name] = [ChunkScorer(member, device) for member in self.model.networks[name].members]
        return self._scorers[name]


class UnitInputs(UnitData):
    def __init__(self, cache: InferenceCache, unit: Unit, row_analyses: Mapping[str, RowAnalysis]) -> None:
        super().__init__(unit, row_analyses, cache.model.front_ends, cache.vectors)
        self._cache, self._model = cache, cache.model
        self._statistics: dict[str, UnitStatistics] = {}
        self._inputs: dict[tuple[str, bool], SystemInput] = {}

    def get_statistics(self, ubm: str) -> UnitStatistics:
        if ubm not in self._statistics:
            self._statistics[ubm] = self._cache.get_collector(ubm)(self.get_features(self._model.ubms[ubm].front_end))
        return self._statistics[ubm]

    def get_input(self, name: str, per_window: bool = False) -> SystemInput:
        """Return the input of the extractor, network or vector `name`. `per_window` applies only to an extractor."""
        key = name, per_window and name in self._model.extractors
        if key not in self._inputs:
            if name in self._model.extractors:
                self._inputs[key] = self._extract_ivectors(name, per_window)
            elif name in self._model.networks:
                self._inputs[key] = self._compute_chunk_outputs(name)
            else:
                self._inputs[key] = SystemInput(concatenate_blocks(self.get_blocks(name))[None])
        return self._inputs[key]

    def _extract_ivectors(self, name: str, per_window: bool) -> SystemInput:
        statistics, solver = self.get_statistics(name), self._cache.get_solver(name)
        half_windows, edges, front_end = statistics.half_windows, statistics.edges, self._model.ubms[name].front_end
        if not per_window:
            return SystemInput(solver.extract_ivectors(sum_file_statistics(half_windows)))
        starts = find_window_starts(half_windows)
        ends = np.minimum(starts + 2, len(half_windows))
        spans = np.column_stack([edges[starts], edges[ends]])
        return SystemInput(solver.extract_ivectors(sum_window_statistics(half_windows)), front_end, spans)

    def _compute_chunk_outputs(self, name: str) -> SystemInput:
        stored = self._model.networks[name]
        options = stored.members[0].options
        frames = self.frames(stored.front_end, options.width)
        outputs = np.stack([scorer(frames.values) for scorer in self._cache.get_scorers(name)])
        starts = np.arange(outputs.shape[2]) * options.chunk_step
        spans = np.column_stack([frames.positions[starts], frames.positions[starts + options.width - 1] + 1])
        return SystemInput(outputs, stored.front_end, spans)
