"""Stage 6: one network, and its outputs for every chunk of the units that it was not trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from voxmood.analysis.options import FrameOptions
from voxmood.data.bags import Unit
from voxmood.errors import UnusableError, UserError
from voxmood.formats.kaldi.archives import ArchiveWriter
from voxmood.formats.kaldi.tables import write_table
from voxmood.jobs.job_array import report_checkpoint, report_progress
from voxmood.jobs.sharding import FAILED
from voxmood.jobs.targets import BuildTarget
from voxmood.nnet.options import NetworkOptions
from voxmood.nnet.trained import TrainedNetwork
from voxmood.runtime import resolve_device
from voxmood.stages.feature_store import FeatureStore
from voxmood.storage.digests import compute_digest
from voxmood.storage.files import write_text
from voxmood.storage.serialization import load_object, save_object

NETWORK_FILE, LOSSES = "network.safetensors", "losses"
TRAINING_FRACTION = 0.75  # of a task's reported progress
_RELATIVE_COSTS = {"dnn": 1, "gru": 10, "cnn": 15}


@dataclass(eq=False)
class NetworkTarget(BuildTarget):
    """chunks.scp holds a matrix for each unit: a row for each chunk, with each snapshot's outputs in turn."""

    stage = 6

    directory: Path
    features: BuildTarget
    frames: FrameOptions
    options: NetworkOptions
    train: Sequence[Unit]
    targets: list[float]
    num_classes: int
    scored: Sequence[Unit]
    seed: int
    device: str

    def __post_init__(self) -> None:
        options = self.options
        self.cost = _RELATIVE_COSTS[options.architecture] * options.steps * options.size**2 * (options.width + 16)

    def describe_inputs(self) -> dict[str, Any]:
        return {
            "the sets": compute_digest([self.train, self.scored]),
            "the labels": compute_digest([self.targets, self.num_classes]),
            "frames": self.frames,
            "network": self.options,
            "seed": self.seed,
        }

    def get_dependencies(self) -> dict[str, BuildTarget]:
        return {"the features": self.features}

    def build_files(self) -> None:
        from voxmood.nnet.inference import ChunkScorer

        store, device = FeatureStore(self.features.directory), resolve_device(self.device)
        if not (self.staging_directory / NETWORK_FILE).exists():
            save_object(self.staging_directory / NETWORK_FILE, self._train_network(store, device))
            report_checkpoint()
        network = load_object(TrainedNetwork, self.staging_directory / NETWORK_FILE)
        write_text(self.staging_directory / LOSSES, "".join(f"{loss:.5f}\n" for loss in network.losses))
        scorer = ChunkScorer(network, device)
        # The archive is named by digest, so that an old scp never reads a new archive.
        archive, specifiers, failures = f"chunks.{self.digest[:8]}.ark", {}, {}
        with ArchiveWriter(self.staging_directory / archive) as writer:
            for done_count, unit in enumerate(self.scored):
                report_progress(TRAINING_FRACTION + (1 - TRAINING_FRACTION) * done_count / len(self.scored), 1)
                try:
                    outputs = scorer(store.read_unit(unit).to_frames(self.frames, self.options.width).values)
                except UnusableError as error:
                    failures[unit.key] = " ".join(str(error).split())
                    continue
                offset = writer.write(unit.key, np.concatenate(outputs, axis=1))
                specifiers[unit.key] = f"{self.directory.resolve() / archive}:{offset}"
        write_table(self.staging_directory / "chunks.scp", specifiers)
        write_table(self.staging_directory / FAILED, failures)

    def _train_network(self, store: FeatureStore, device: str) -> TrainedNetwork:
        from voxmood.nnet.training import train_network

        groups = store.read_frame_groups(self.train, self.frames, self.options.width)
        usable = {unit: frames.values for group in groups for unit, frames in group.items()}
        if not usable:
            raise UserError(f"no training recording has the {self.options.width} frames of one chunk. Lower `width`.")
        targets = np.array([target for unit, target in zip(self.train, self.targets, strict=True) if unit in usable])
        return train_network(
            list(usable.values()),
            targets,
            self.num_classes,
            self.options,
            self.seed,
            device,
            self.work_directory / "checkpoint",
            lambda step, steps: report_progress(TRAINING_FRACTION * step, steps),
            on_checkpoint=report_checkpoint,
        )
