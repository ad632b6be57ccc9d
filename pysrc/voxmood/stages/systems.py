"""Stages 7 and 8: each system, selected from its grid within a fit, and its predictions.

Stage 7 pools stored chunk outputs, and runs no network. Stage 8 trains classifiers and regressors on vectors.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from voxmood.data.bags import Bag
from voxmood.data.labels import OutputType
from voxmood.errors import UserError
from voxmood.evaluation.predictions import PredictionColumns, to_predictions
from voxmood.experiment.experiment import FitData
from voxmood.formats.kaldi.tables import read_table
from voxmood.formats.spreadsheets import write_tsv
from voxmood.jobs.job_array import record_note, track_progress
from voxmood.jobs.sharding import FAILED
from voxmood.jobs.targets import BuildTarget
from voxmood.stages.extract_ivectors import IvectorsTarget
from voxmood.stages.feature_store import ArchivedMatrices, read_matrices
from voxmood.stages.make_vectors import VectorsTarget
from voxmood.stages.train_nnets import NetworkTarget
from voxmood.storage.digests import compute_digest
from voxmood.storage.serialization import load_object, save_object
from voxmood.training.grid_search import (
    GateSystem,
    InputVectors,
    TrainedSystem,
    VectorSystemTrainer,
    train_pooled_system,
)
from voxmood.training.selection import SearchResult
from voxmood.training.specs import PooledSystemSpec, SystemSpec, VectorSystemSpec
from voxmood.training.systems import System
from voxmood.training.training_set import UnitPredictions

SYSTEM_FILE = "system.safetensors"


@dataclass(frozen=True)
class StoredPredictions:
    """`UnitPredictions` as one array."""

    keys: list[str]
    rows: np.ndarray

    @classmethod
    def from_dict(cls, predictions: UnitPredictions) -> StoredPredictions:
        return cls(list(predictions), np.array(list(predictions.values()), float))

    def to_dict(self) -> UnitPredictions:
        return dict(zip(self.keys, self.rows, strict=True))


@dataclass(frozen=True)
class SystemResult:
    system: System
    predictions: StoredPredictions
    search_result: SearchResult
    in_sample_predictions: StoredPredictions


@dataclass(eq=False)
class SystemTarget(BuildTarget):
    directory: Path
    data: FitData
    spec: SystemSpec

    def describe_inputs(self) -> dict[str, Any]:
        spec, candidates = self.spec, self.spec.candidates
        options = candidates[0] if len(candidates) == 1 else compute_digest(candidates)
        return self.data.stamp_inputs | {"the system": options, "predicts": spec.predicts, "parts": spec.parts}

    def save_result(self, trained: TrainedSystem) -> None:
        predictions, in_sample = map(StoredPredictions.from_dict, (trained.predictions, trained.in_sample_predictions))
        result = SystemResult(trained.system, predictions, trained.search_result, in_sample)
        save_object(self.staging_directory / SYSTEM_FILE, result)
        path = self.staging_directory / "predictions.tsv"
        write_fit_predictions(path, self.data, trained.predictions, self.spec.predicts)

    def load_result(self) -> SystemResult:
        return load_object(SystemResult, self.directory / SYSTEM_FILE)

    def cross_validate(self, bags: Sequence[Bag]) -> UnitPredictions:
        """Return out-of-fold predictions for the training `bags`, on which a soft gate is calibrated."""
        raise NotImplementedError


def write_fit_predictions(path: Path, data: FitData, outputs: UnitPredictions, predicts: OutputType) -> None:
    """Write a row for each unit. The set `inner` holds out-of-fold predictions for the training set."""
    columns, bags = PredictionColumns.from_rating(data.rating, predicts), data.experiment.bags
    entries = [
        (name, bags[key], unit)
        for name, keys in {"inner": data.fit.train, **data.fit.held_out}.items()
        for key in keys
        for unit in bags[key].units
        if unit.key in outputs
    ]
    predictions = to_predictions(data.rating, predicts, np.array([outputs[unit.key] for _, _, unit in entries]))
    rows = (
        [name, bag.name, unit.part, bag.speaker, *columns.to_cells(prediction)]
        for (name, bag, unit), prediction in zip(entries, predictions, strict=True)
    )
    write_tsv(path, ["set", "id", "part", "speaker", *columns.header], rows)


@dataclass(eq=False)
class PooledSystemTarget(SystemTarget):
    stage = 7

    spec: PooledSystemSpec
    networks: dict[str, list[NetworkTarget]]  # by input

    def get_dependencies(self) -> dict[str, BuildTarget]:
        members = ((name, network) for name, networks in self.networks.items() for network in networks)
        return {f"network {name}/{network.directory.name}": network for name, network in members}

    def build_files(self) -> None:
        outputs = {name: _ChunkOutputs(networks) for name, networks in self.networks.items()}
        self.save_result(train_pooled_system(self.spec, self.data.training, outputs.__getitem__, self.data.held_out))

    def cross_validate(self, bags: Sequence[Bag]) -> UnitPredictions:
        """Return the inner folds' predictions: nested cross-validation of networks is too expensive."""
        return self.load_result().predictions.to_dict()


class _ChunkOutputs(ArchivedMatrices):
    """Each unit's (networks, snapshots, chunks, outputs), from all `networks` that were not trained on it."""

    def __init__(self, networks: Sequence[NetworkTarget]) -> None:
        specifiers = defaultdict(list)
        for network in networks:
            for key, specifier in read_table(network.directory / "chunks.scp").items():
                specifiers[key].append(specifier)
        super().__init__(specifiers)
        self._snapshot_count = networks[0].options.snapshots

    def __getitem__(self, key: str) -> np.ndarray:
        matrices = map(self._reader.read_matrix, self._specifiers[key])
        return np.stack([rows.reshape(len(rows), self._snapshot_count, -1).transpose(1, 0, 2) for rows in matrices])


@dataclass(eq=False)
class VectorSystemTarget(SystemTarget):
    stage = 8

    spec: VectorSystemSpec
    inputs: dict[str, VectorsTarget | IvectorsTarget]
    gates: dict[str, SystemTarget]
    copies: dict[str, VectorsTarget]  # of the inputs that have augmented copies

    def __post_init__(self) -> None:
        self.cost = len(self.spec.candidates)

    def get_dependencies(self) -> dict[str, BuildTarget]:
        targets: dict[str, BuildTarget] = {f"input {name}": target for name, target in self.inputs.items()}
        targets |= {f"gate {name}": target for name, target in self.gates.items()}
        return targets | {f"copies of {name}": target for name, target in self.copies.items()}

    def build_files(self) -> None:
        trainer = self._create_trainer()
        trained = trainer.run_grid_search(self.data.held_out, track_progress)
        if trained is None:
            failed = next(iter(self.inputs.values())).directory / FAILED
            reason = next(iter(read_table(failed).values()), "no recording belongs to its `parts`")
            raise UserError(
                f"system {self.directory.name} has too few usable recordings: {reason}. See {failed}; fix them, "
                "or leave the system out with --systems."
            )
        for reduction in trainer.describe_reductions(trained):
            record_note(f"{self.directory.name}: {reduction}")
        self.save_result(trained)

    def cross_validate(self, bags: Sequence[Bag]) -> UnitPredictions:
        best_index = self.load_result().search_result.best_index
        return self._create_trainer().cross_validate(self.spec.candidates[best_index], bags)

    def _create_trainer(self) -> VectorSystemTrainer:
        gates = {
            name: GateSystem(gate.load_result().predictions.to_dict(), gate.cross_validate)
            for name, gate in self.gates.items()
        }
        return VectorSystemTrainer(self.spec, self.data.training, self.read_input, gates)

    def read_input(self, name: str, per_window: bool) -> InputVectors:
        source = self.inputs[name]
        copies = self.copies[name].read_specifiers() if name in self.copies else {}
        arrays = read_matrices(source.read_specifiers(per_window) | copies)
        return InputVectors(arrays, source.layout if isinstance(source, VectorsTarget) else ())
