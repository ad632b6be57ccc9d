"""Stage 2: the universal background model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from voxmood.analysis.options import FrameOptions
from voxmood.data.bags import Unit
from voxmood.ivector import gmm
from voxmood.ivector.arrays import get_array_backend
from voxmood.ivector.extractor import MIN_FRAMES, UBM_FILE, Ubm, write_kaldi_ubm
from voxmood.ivector.gmm import BATCH_FRAMES, MIN_FRAMES_PER_GAUSSIAN, Gmm, GmmScorer, GmmStatistics
from voxmood.ivector.options import UbmOptions
from voxmood.ivector.statistics import rebatch_rows
from voxmood.jobs.targets import BuildTarget
from voxmood.runtime import Mapper
from voxmood.stages.em import EmTarget, cap_to_data
from voxmood.stages.feature_store import FeatureStore
from voxmood.storage import serialization
from voxmood.storage.digests import compute_digest


@dataclass(eq=False)
class UbmTarget(EmTarget):
    stage = 2
    file_names = (UBM_FILE, "final.dubm")
    model_type, statistics_type = Gmm, GmmStatistics

    directory: Path
    features: BuildTarget
    units: Sequence[Unit]
    frames: FrameOptions
    options: UbmOptions
    seed: int = 0
    size_to_data: bool = False
    device: str = "cpu"

    def __post_init__(self) -> None:
        self.cost, self.iterations = self.options.num_gauss, self.options.ubm_iters

    def describe_inputs(self) -> dict[str, Any]:
        options = {"frames": self.frames, "UBM": self.options, "seed": self.seed, "size_to_data": self.size_to_data}
        return {"the training set": compute_digest(self.units), **options}

    def get_dependencies(self) -> dict[str, BuildTarget]:
        return {"the features": self.features}

    @cached_property
    def _store(self) -> FeatureStore:
        return FeatureStore(self.features.directory)

    def estimate_data_bytes(self) -> int:
        return self._store.estimate_bytes(self.units, self.frames)

    def read_batches(self, shard: int, shard_count: int, mapper: Mapper) -> Iterator[np.ndarray]:
        groups = self._store.read_frame_groups(self.units[shard::shard_count], self.frames, MIN_FRAMES, mapper=mapper)
        return rebatch_rows((frames.values for group in groups for frames in group.values()), BATCH_FRAMES, mapper)

    def initialise_model(self, batches: list[np.ndarray], mapper: Mapper) -> Gmm:
        frame_count = sum(map(len, batches))
        maximum, description = frame_count // MIN_FRAMES_PER_GAUSSIAN, f"{frame_count} frames of speech"
        num_gauss = cap_to_data(self.options.num_gauss, maximum, self.size_to_data, "num_gauss", description)
        return gmm.initialise_gmm(batches, num_gauss, self.seed, mapper, get_array_backend(self.device))

    def create_accumulator(self, model: Gmm, mapper: Mapper) -> Callable[[np.ndarray], GmmStatistics]:
        return GmmScorer(model, backend=get_array_backend(self.device)).accumulate_statistics

    def update_model(self, model: Gmm, statistics: GmmStatistics, mapper: Mapper) -> Gmm:
        return gmm.update_gmm(model, statistics)

    def save_model(self, model: Gmm) -> None:
        ubm = Ubm(model, self.frames, self._store.front_end)
        serialization.save_object(self.staging_directory / UBM_FILE, ubm)
        write_kaldi_ubm(self.staging_directory, ubm)
