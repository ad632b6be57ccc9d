"""Stage 5: the vectors that need no training, and so are shared by all fits, for each unit and its augmented copies.

The copies' audio and features are never stored. A join stores nothing either: it is read from its parts.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from voxmood import __version__
from voxmood.analysis.cache import AnalysisFailure, RowSet
from voxmood.analysis.frames import get_usable_keys
from voxmood.analysis.graph import AnalysisGraph, Node, RowAnalysis
from voxmood.analysis.options import FrontEndSpec
from voxmood.data.bags import Unit, copy_unit, get_original_key, make_copy_key
from voxmood.data.utterances import Utterance
from voxmood.errors import UnusableError
from voxmood.formats.kaldi.tables import read_table
from voxmood.jobs.sharding import FAILED, Batch, ShardedTarget, Tables, TargetGroup, batch_units
from voxmood.jobs.targets import BuildTarget
from voxmood.learners.training_vectors import BlockLayout
from voxmood.stages.analysis_targets import NodeTarget, check_readable
from voxmood.storage.digests import DigestCache, compute_digest, digest_bytes
from voxmood.storage.directories import get_digest_cache
from voxmood.vectors.unit_data import UnitData, concatenate_blocks
from voxmood.vectors.vector import Vector, list_nodes


@dataclass(eq=False)
class VectorsTarget(ShardedTarget[tuple[np.ndarray, list[BlockLayout]]]):
    """vector.scp holds a vector for each unit or, with a `copy_count`, for each of that many copies of each unit."""

    stage = 5
    result_type = tuple[np.ndarray, list[BlockLayout]]

    directory: Path
    vector: Vector
    units: Sequence[Unit]
    row_set: RowSet
    front_ends: Mapping[str, FrontEndSpec]  # the vector's, if it reads one
    features: BuildTarget | None
    analysis: NodeTarget | None
    parts: Sequence[VectorsTarget]
    copy_count: int = 0

    def __post_init__(self) -> None:
        self.file_names = () if self.parts else ("vector.scp",)

    @cached_property
    def nodes(self) -> list[Node]:
        return list_nodes(self.front_ends, [self.vector])

    @cached_property
    def failed_rows(self) -> dict[str, str]:
        return read_table(self.features.directory / FAILED) if self.features else {}

    def get_keys(self, unit: Unit) -> list[str]:
        return [make_copy_key(unit.key, number + 1) for number in range(self.copy_count)] or [unit.key]

    def describe_inputs(self) -> dict[str, Any]:
        rows = list(self._rows.values())
        return {
            "the recordings": compute_digest([self.units, [row.problem for row in rows]]),
            "the vector's inputs": compute_digest(self.vector.describe_inputs(rows, self._input_digests)),
            "vector": self.vector,
            "frames": next((spec.frames for spec in self.front_ends.values()), None),
            "degraded_copies": self.copy_count,
        }

    def get_dependencies(self) -> dict[str, BuildTarget]:
        targets = {"the features": self.features, "the analysis": self.analysis}
        targets |= {f"input {name}": part for name, part in zip(self.vector.parts, self.parts, strict=True)}
        return {name: target for name, target in targets.items() if target}

    def compute_digests(self) -> dict[str, str]:
        if self.parts:
            return {}
        node_digests = [node.compute_digest() for node in self.nodes]
        options = compute_digest([__version__, self.vector, self.front_ends, node_digests])
        other_inputs = self.vector.row_inputs(list(self._rows.values()), self._input_digests)
        row_inputs = {
            key: (key, self.features and self.row_set.digests[key], self.failed_rows.get(key), row.problem, other)
            for (key, row), other in zip(self._rows.items(), other_inputs, strict=True)
        }
        units = {unit: compute_digest([options, [row_inputs[key] for key in unit.utterances]]) for unit in self.units}
        return {key: digest_bytes((units[unit] + key).encode()) for unit in units for key in self.get_keys(unit)}

    def store_vector(self, unit: Unit, analyses: Mapping[str, RowAnalysis]) -> None:
        try:
            if self.copy_count:  # augmentation must not make a row usable, as noise added to a short sound could
                keys = get_usable_keys(unit, lambda key: self.failed_rows.get(get_original_key(key), ""))
                unit = replace(unit, utterances=tuple(keys))
            blocks = self.vector.compute(UnitData(unit, analyses, self.front_ends, {}))
        except UnusableError as error:
            self.cache.store_result(unit.key, AnalysisFailure(str(error)))
            return
        self.cache.store_result(
            unit.key, (concatenate_blocks(blocks), [BlockLayout(len(b.values), b.depth) for b in blocks])
        )

    def make_tables(self) -> Tables:
        """Omit copies without a vector, as when noise masks the speech. They are not listed as failures."""
        results, failures = self.load_summaries()
        for part in reversed(self.parts if not self.copy_count else ()):
            failures |= read_table(part.directory / FAILED)
        tables = {} if self.parts else {"vector.scp": {key: self.cache.get_specifiers(key)[0] for key in results}}
        return tables if self.copy_count else tables | {FAILED: failures}

    @cached_property
    def layout(self) -> list[BlockLayout]:
        if self.parts:
            return [block for part in self.parts for block in part.layout]
        results = (self.cache.load_result(key, with_arrays=False) for key in self.cache.digests)
        blocks = next((result[1] for result in results if not isinstance(result, AnalysisFailure)), [])
        families = iter(self.vector.measure_families)
        return [block._replace(families=tuple(islice(families, block.size))) for block in blocks]

    def read_specifiers(self, per_window: bool = False) -> dict[str, list[str]]:
        """Return, by key, the scp values whose concatenation is its vector."""
        if not self.parts:
            return {key: [specifier] for key, specifier in read_table(self.directory / "vector.scp").items()}
        tables, specifiers = [(part.read_specifiers(), part.copy_count) for part in self.parts], {}
        for key in sorted(key for unit in self.units for key in self.get_keys(unit)):
            # A part that does not come from the audio, such as video, is the same for a copy as for its original.
            entries = [table.get(key if copy_count else get_original_key(key), []) for table, copy_count in tables]
            if all(entries):
                specifiers[key] = [specifier for entry in entries for specifier in entry]
        return specifiers

    @cached_property
    def _rows(self) -> dict[str, Utterance]:
        return {key: self.row_set.rows[key] for unit in self.units for key in unit.utterances}

    @property
    def _input_digests(self) -> DigestCache:
        return get_digest_cache(self.directory, not self.row_set.file_digests.writable, "inputs")


@dataclass(eq=False)
class VectorsGroup(TargetGroup):
    """Its batches hold the keys of units. A unit is decoded once for its analysers and all its copies."""

    stage = 5

    directory: Path
    targets: Sequence[NodeTarget | VectorsTarget]
    front_end_targets: Sequence[NodeTarget]  # of stage 1
    units: Sequence[Unit]
    rows: Mapping[str, Utterance]
    device: str

    def make_batches(self, missing_keys: set[str]) -> list[Batch]:
        row_keys = set(map(get_original_key, missing_keys))
        return batch_units(self.rows, [unit for unit in self.units if row_keys.intersection(unit.utterances)])

    def compute_results(self, batches: Sequence[Batch]) -> Iterator[object]:
        vectors = [target for target in self.targets if isinstance(target, VectorsTarget)]
        analysers = [target for target in self.targets if isinstance(target, NodeTarget)]
        copied = [target for target in vectors if target.copy_count and target.features]
        units, rows, copy_nodes = [], dict[str, Utterance](), dict[str, set[Node]]()
        for unit in (self._units_by_key[key] for batch in batches for key in batch):
            units.append(unit)
            rows |= {key: self.rows[key] for key in unit.utterances}
            for number in range(1, copied[0].copy_count + 1) if copied else ():
                copy = copy_unit(unit, number)
                if missing := [target for target in copied if target.cache.is_missing(copy.key)]:
                    units.append(copy)
                    for key, original in zip(copy.utterances, unit.utterances, strict=True):
                        # All rows of a copy get one augmentation, as if from one session.
                        rows[key] = replace(rows[original], degradation=copy.key)
                        copy_nodes[key] = {node for target in missing for node in target.nodes}
        caches = {target.node: target.cache for target in [*self.front_end_targets, *analysers]}
        graph = AnalysisGraph([node for target in vectors for node in target.nodes], self.device, caches=caches)

        def is_needed(key: str, node: Node) -> bool:
            return node in copy_nodes[key] if key in copy_nodes else node in caches and caches[node].is_missing(key)

        def has_features(key: str) -> bool:
            return not any(get_original_key(key) in target.failed_rows for target in vectors)

        for unit, analyses in graph.analyse_units(rows, units, is_needed):
            for analysis in analyses.values():
                check_readable(analysis, has_features)
            for target in vectors:
                if target.cache.is_missing(unit.key):
                    target.store_vector(unit, analyses)
            if unit.key in self._units_by_key:  # progress counts only the originals
                yield unit

    @cached_property
    def _units_by_key(self) -> dict[str, Unit]:
        return {unit.key: unit for unit in self.units}
