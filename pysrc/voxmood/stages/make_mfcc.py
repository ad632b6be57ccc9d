"""Stage 1: MFCCs, voice activity, turns and the quick analysers, from one decoding of each recording.

Deltas and normalisation are applied when the MFCCs are read.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from voxmood.analysis.cache import AnalysisFailure, RowSet
from voxmood.analysis.front_end import Features, Mfcc
from voxmood.analysis.landmarks import find_matching_rows
from voxmood.data.bags import find_duplicate_pairs
from voxmood.experiment.fits import is_background
from voxmood.formats.kaldi.data_dir import format_data_dir
from voxmood.formats.kaldi.tables import read_table, write_table
from voxmood.jobs.sharding import FAILED, Batch, Tables, TargetGroup
from voxmood.jobs.targets import BuildTarget, Task
from voxmood.stages.analysis_targets import NodeTarget, analyse_batches, batch_rows, check_readable
from voxmood.stages.feature_store import FRONT_END_FILE, QUALITY, format_quality
from voxmood.storage.digests import compute_digest
from voxmood.storage.files import write_bytes, write_text
from voxmood.vectors.unit_data import NOT_IN_FEATS_SCP

OPTIONAL_FILES = ("cuts.scp", "frame_shift", FRONT_END_FILE)
SAME_AUDIO = "same_audio"


@dataclass(eq=False)
class FeaturesTarget(NodeTarget[Features]):
    file_names = ("feats.scp", "vad.scp", "utt2num_frames", QUALITY)

    node: Mfcc
    with_lists: bool = False  # also write wav.scp and the other lists, to make a complete data directory

    def describe_inputs(self) -> dict[str, Any]:
        return super().describe_inputs() | {"front end": self.node.front_end}

    def make_tables(self) -> Tables:
        results, failures = self.load_summaries()
        tables: Tables = defaultdict(dict, {FAILED: failures} | {name: {} for name in self.file_names})
        for key, features in results.items():
            tables["feats.scp"][key], tables["vad.scp"][key], cuts, _ = self.cache.get_specifiers(key)
            tables["utt2num_frames"][key] = str(len(features.mfcc))
            tables[QUALITY][key] = format_quality(features.quality)
            if len(features.cuts):
                tables["cuts.scp"][key] = cuts
        front_end = self.node.front_end
        write_text(self.staging_directory / "frame_shift", f"{front_end.mfcc.shift_seconds:g}\n")
        write_bytes(self.staging_directory / FRONT_END_FILE, msgspec.json.format(msgspec.json.encode(front_end)))
        if self.with_lists:
            # The background's keys would not sort as Kaldi requires, and labels would go stale here.
            keys = [key for key in results if not is_background(key)]
            rows = {key: dataclasses.replace(self.row_set.rows[key], columns={}, origin="") for key in keys}
            for name, content in format_data_dir(rows).items():
                write_bytes(self.staging_directory / name, content)
        return tables


class DuplicatesTarget(NodeTarget[tuple[np.ndarray, str]]):
    """`same_audio` lists, for each row, the subsequent rows that share audio with it."""

    def make_tables(self) -> Tables:
        results: dict[str, Any] = {key: self.cache.load_result(key) for key in self.load_summaries()[0]}
        pairs = find_matching_rows({key: landmarks for key, (landmarks, _) in results.items()})
        pairs += find_duplicate_pairs((key, fingerprint) for key, (_, fingerprint) in results.items())
        later_rows = defaultdict(list)
        for first, second in sorted(set(pairs)):
            later_rows[first].append(second)
        return {SAME_AUDIO: {key: " ".join(keys) for key, keys in later_rows.items()}}

    def read_pairs(self) -> list[tuple[str, str]]:
        table = read_table(self.directory / SAME_AUDIO)
        return [(key, other) for key, others in table.items() for other in others.split()]


@dataclass(eq=False)
class FrontEndGroup(TargetGroup):
    stage = 1

    directory: Path
    targets: Sequence[NodeTarget]

    def make_batches(self, missing_keys: set[str]) -> list[Batch]:
        return batch_rows(self.targets[0].row_set.rows, missing_keys)

    def compute_results(self, batches: Sequence[Batch]) -> Iterator[object]:
        for analysis in analyse_batches(self.targets, batches):
            check_readable(analysis, self._has_features)
            yield analysis

    def _has_features(self, key: str) -> bool:
        caches = [target.cache for target in self.targets if isinstance(target, FeaturesTarget) and key in target.cache]
        return any(not isinstance(cache.load_result(key, with_arrays=False), AnalysisFailure) for cache in caches)


@dataclass(eq=False)
class KaldiFeaturesTarget(BuildTarget):
    """An existing feats.scp and vad.scp, under voxmood's keys. No archive is copied, so it needs no job."""

    stage = 1
    file_names = ("feats.scp",)

    directory: Path
    row_set: RowSet

    def describe_inputs(self) -> dict[str, Any]:
        return {"the features": compute_digest(self.row_set.digests)}

    def list_rounds(self, job_count: int) -> list[list[Task]]:
        return []

    def merge_results(self) -> None:
        rows, directory = self.row_set.rows, self.staging_directory
        usable = {key: row.columns for key, row in rows.items() if "kaldi_feats" in row.columns and not row.problem}
        write_table(directory / FAILED, {key: rows[key].problem or NOT_IN_FEATS_SCP for key in rows.keys() - usable})
        write_table(directory / "feats.scp", {key: columns["kaldi_feats"] for key, columns in usable.items()})
        if vad := {key: columns["kaldi_vad"] for key, columns in usable.items() if "kaldi_vad" in columns}:
            write_table(directory / "vad.scp", vad)
        if shift := next(iter(rows.values())).columns.get("kaldi_frame_shift"):
            write_text(directory / "frame_shift", f"{shift}\n")
