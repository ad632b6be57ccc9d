"""Stage 3: the statistics of each UBM, which its extractors and stage 4 share, and the total-variability matrix."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from voxmood.analysis.cache import AnalysisFailure
from voxmood.analysis.options import FrameOptions
from voxmood.data.bags import Unit
from voxmood.errors import UserError
from voxmood.formats.kaldi.archives import ArchiveReader
from voxmood.formats.kaldi.tables import read_table
from voxmood.ivector import total_variability
from voxmood.ivector.arrays import get_array_backend
from voxmood.ivector.extractor import EXTRACTOR_FILE, MIN_FRAMES, UBM_FILE, Extractor, Ubm, UnitCollector, load_ubm
from voxmood.ivector.options import ExtractorOptions
from voxmood.ivector.statistics import rebatch_rows, sum_file_statistics, sum_window_statistics
from voxmood.ivector.total_variability import BATCH_SESSIONS, IvectorSolver, TotalVariability, VariabilityStatistics
from voxmood.jobs.sharding import FAILED, Batch, ShardedTarget, Tables, batch_by_size
from voxmood.jobs.targets import BuildTarget
from voxmood.runtime import Mapper
from voxmood.stages.em import EmTarget, cap_to_data
from voxmood.stages.feature_store import GROUP_FRAMES, FeatureStore, read_optional_table
from voxmood.storage.digests import compute_digest, digest_bytes
from voxmood.storage.serialization import save_object

LOG_LIKELIHOOD, NUM_HALF_WINDOWS = "log_likelihood", "num_half_windows"


@dataclass(eq=False)
class StatisticsTarget(ShardedTarget[tuple[np.ndarray, float]]):
    """stats.scp holds a matrix for each unit: a row of [N_c, F_c] for each half window."""

    stage = 3
    file_names = ("stats.scp", LOG_LIKELIHOOD, NUM_HALF_WINDOWS)
    shards_per_job = 1
    result_type = tuple[np.ndarray, float]

    directory: Path
    features: BuildTarget
    ubm: BuildTarget
    frames: FrameOptions
    units: Sequence[Unit]
    window: float
    device: str = "cpu"

    def describe_inputs(self) -> dict[str, Any]:
        return {"the recordings": compute_digest(self.units), "frames": self.frames, "window": self.window}

    def get_dependencies(self) -> dict[str, BuildTarget]:
        return {"the features": self.features, "the UBM": self.ubm}

    def load_ubm(self) -> Ubm:
        return load_ubm(self.ubm.directory, self.frames)

    def compute_digests(self) -> dict[str, str]:
        return {unit.key: digest_bytes((self.digest + unit.key).encode()) for unit in self.units}

    def make_batches(self, missing_keys: set[str]) -> list[Batch]:
        frame_counts = read_optional_table(self.features.directory / "utt2num_frames")
        sizes = {unit.key: sum(int(frame_counts.get(key, 500)) for key in unit.utterances) for unit in self.units}
        return [batch for batch in batch_by_size(sizes, GROUP_FRAMES) if missing_keys.intersection(batch)]

    def compute_results(self, batches: Sequence[Batch]) -> Iterator[object]:
        store, ubm = FeatureStore(self.features.directory), self.load_ubm()
        if ubm.front_end and store.front_end and ubm.front_end != store.front_end:
            raise UserError(
                f"the features in {store.directory} were computed with different options than the training features "
                f"of {self.ubm.directory}. Compute both with the same --mfcc-config and --vad-config."
            )
        collector = UnitCollector(ubm, self.window, get_array_backend(self.device))
        units = {unit.key: unit for unit in self.units}

        def store_failure(key: str, reason: str) -> None:
            self.cache.store_result(key, AnalysisFailure(reason))

        for batch in (batch for batch in batches if any(map(self.cache.is_missing, batch))):
            for group in store.read_frame_groups([units[key] for key in batch], self.frames, MIN_FRAMES, store_failure):
                for unit, result in zip(group, collector.collect_batch(list(group.values())), strict=True):
                    rows = result.half_windows.reshape(len(result.half_windows), -1).astype(np.float32, copy=False)
                    self.cache.store_result(unit.key, (rows, float(result.log_likelihood)))
            yield from batch

    def make_tables(self) -> Tables:
        results, failures = self.load_summaries()
        return {
            "stats.scp": {key: self.cache.get_specifiers(key)[0] for key in results},
            LOG_LIKELIHOOD: {key: f"{log_likelihood:.5f}" for key, (_, log_likelihood) in results.items()},
            NUM_HALF_WINDOWS: {key: str(len(rows)) for key, (rows, _) in results.items()},
            FAILED: failures,
        }

    def read_statistics(self, keys: Iterable[str], component_count: int) -> Iterator[tuple[str, np.ndarray]]:
        """Yield (half windows, components, 1 + dimensions) for each of the units `keys` that has statistics."""
        table, reader = read_table(self.directory / "stats.scp"), ArchiveReader()
        for key in keys:
            if key in table:
                rows = reader.read_matrix(table[key])
                yield key, rows.reshape(len(rows), component_count, -1)


@dataclass(eq=False)
class ExtractorTarget(EmTarget):
    stage = 3
    file_names = (UBM_FILE, EXTRACTOR_FILE)
    model_type, statistics_type = TotalVariability, VariabilityStatistics

    directory: Path
    statistics: StatisticsTarget
    units: Sequence[Unit]
    options: ExtractorOptions
    seed: int = 0
    size_to_data: bool = False
    device: str = "cpu"

    def __post_init__(self) -> None:
        self.cost, self.iterations = self.options.ivector_dim * self.statistics.ubm.cost, self.options.num_iters

    def describe_inputs(self) -> dict[str, Any]:
        options = {"extractor": self.options, "seed": self.seed, "size_to_data": self.size_to_data}
        return {"the training set": compute_digest(self.units), **options}

    def get_dependencies(self) -> dict[str, BuildTarget]:
        return {"the statistics": self.statistics}

    @property
    def _trains_on_windows(self) -> bool:
        return self.options.should_train_on_windows(len(self.units))

    def estimate_data_bytes(self) -> int:
        counts = read_table(self.statistics.directory / NUM_HALF_WINDOWS)
        session_count = sum(int(counts.get(unit.key, 0)) if self._trains_on_windows else 1 for unit in self.units)
        component_count, dimension = self.statistics.load_ubm().gmm.means.shape
        return 4 * session_count * component_count * (1 + dimension)

    def read_batches(self, shard: int, shard_count: int, mapper: Mapper) -> Iterator[np.ndarray]:
        sum_statistics = sum_window_statistics if self._trains_on_windows else sum_file_statistics
        component_count = len(self.statistics.load_ubm().gmm.weights)
        stored = self.statistics.read_statistics((unit.key for unit in self.units[shard::shard_count]), component_count)
        # Each batch's accumulator is as large as the model, so a large model uses large batches.
        batch_size = BATCH_SESSIONS * (1 if component_count < 256 else 2)
        return rebatch_rows((sum_statistics(half_windows) for _, half_windows in stored), batch_size, mapper)

    def initialise_model(self, batches: list[np.ndarray], mapper: Mapper) -> TotalVariability:
        gmm, count = self.statistics.load_ubm().gmm, sum(map(len, batches))
        session_type = "windows" if self._trains_on_windows else "files"
        description = f"{count} training {session_type}, of {gmm.means.size} means each"
        max_rank = min(count // 2 if self.size_to_data else count, gmm.means.size)
        rank = cap_to_data(self.options.ivector_dim, max_rank, self.size_to_data, "ivector_dim", description)
        return total_variability.initialise_variability(gmm.means, gmm.precisions, batches, rank, self.seed, mapper)

    def create_accumulator(self, model: TotalVariability, mapper: Mapper) -> Callable[..., VariabilityStatistics]:
        return IvectorSolver(model, model.means, mapper, get_array_backend(self.device)).accumulate_statistics

    def update_model(
        self, model: TotalVariability, statistics: VariabilityStatistics, mapper: Mapper
    ) -> TotalVariability:
        return total_variability.update_variability(model, statistics, self.options.min_divergence, mapper)

    def save_model(self, model: TotalVariability) -> None:
        ubm = self.statistics.load_ubm()
        save_object(self.staging_directory / UBM_FILE, ubm)
        save_object(self.staging_directory / EXTRACTOR_FILE, Extractor(ubm, model, self.options.window))
