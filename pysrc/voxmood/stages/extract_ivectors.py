"""Stage 4: i-vectors for each unit and, on request, each window, from a trained or an imported extractor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from voxmood.analysis.options import FrameOptions
from voxmood.errors import UserError
from voxmood.formats.kaldi.tables import read_table
from voxmood.ivector import extractor
from voxmood.ivector.arrays import get_array_backend
from voxmood.ivector.extractor import Extractor
from voxmood.ivector.statistics import sum_file_statistics, sum_window_statistics
from voxmood.ivector.total_variability import BATCH_SESSIONS
from voxmood.jobs.sharding import FAILED, Batch, ShardedTarget, Tables, batch_by_size
from voxmood.jobs.targets import BuildTarget, ExternalInput
from voxmood.stages.train_ivector_extractor import NUM_HALF_WINDOWS, StatisticsTarget
from voxmood.storage.digests import digest_bytes, digest_file, get_file_signature


@dataclass(eq=False)
class IvectorsTarget(ShardedTarget[list[np.ndarray]]):
    """ivector.scp holds a vector for each unit; window_ivector.scp a matrix, with a row for each window."""

    stage = 4
    file_names = ("ivector.scp",)
    shards_per_job = 1
    result_type = list[np.ndarray]

    directory: Path
    statistics: StatisticsTarget
    extractor: BuildTarget
    per_window: bool
    device: str = "cpu"

    def describe_inputs(self) -> dict[str, Any]:
        return {"windows": self.per_window}

    def get_dependencies(self) -> dict[str, BuildTarget]:
        return {"the statistics": self.statistics, "the extractor": self.extractor}

    def read_specifiers(self, per_window: bool) -> dict[str, list[str]]:
        table = read_table(self.directory / ("window_ivector.scp" if per_window else "ivector.scp"))
        return {key: [specifier] for key, specifier in table.items()}

    def load_extractor(self) -> Extractor:
        return extractor.load_extractor(self.extractor.directory, self.statistics.frames)

    def compute_digests(self) -> dict[str, str]:
        keys = read_table(self.statistics.directory / NUM_HALF_WINDOWS)
        return {key: digest_bytes((self.digest + key).encode()) for key in keys}

    def make_batches(self, missing_keys: set[str]) -> list[Batch]:
        counts = read_table(self.statistics.directory / NUM_HALF_WINDOWS)
        sizes = {key: int(count) if self.per_window else 1 for key, count in counts.items()}
        return [batch for batch in batch_by_size(sizes, BATCH_SESSIONS) if missing_keys.intersection(batch)]

    def compute_results(self, batches: Sequence[Batch]) -> Iterator[object]:
        model = self.load_extractor()
        solver = model.create_solver(get_array_backend(self.device))
        batches = [batch for batch in batches if any(map(self.cache.is_missing, batch))]
        statistics = self.statistics.read_statistics(chain.from_iterable(batches), len(model.ubm.gmm.weights))
        for batch in batches:
            sessions = [self._list_sessions(half_windows) for _, half_windows in islice(statistics, len(batch))]
            solved = solver.extract_ivectors(np.concatenate(sessions)).astype(np.float32, copy=False)
            for key, ivectors in zip(batch, np.split(solved, np.cumsum(list(map(len, sessions)))[:-1]), strict=True):
                window_ivectors = ivectors[1:] if len(ivectors) > 1 else ivectors
                self.cache.store_result(key, [ivectors[0], window_ivectors] if self.per_window else [ivectors[0]])
                yield key

    def _list_sessions(self, half_windows: np.ndarray) -> np.ndarray:
        """Return the statistics of the whole unit, then of any windows. A short unit is its only window."""
        if not (self.per_window and len(half_windows) > 1):
            return sum_file_statistics(half_windows)
        return np.concatenate([sum_file_statistics(half_windows), sum_window_statistics(half_windows)])

    def make_tables(self) -> Tables:
        specifiers = {key: self.cache.get_specifiers(key) for key in self.cache.digests}
        names = ["ivector.scp", "window_ivector.scp"][: 1 + self.per_window]
        tables = {name: {key: arrays[index] for key, arrays in specifiers.items()} for index, name in enumerate(names)}
        return tables | {FAILED: read_table(self.statistics.directory / FAILED)}


def reference_ubm(directory: Path) -> ExternalInput:
    return ExternalInput(directory, partial(digest_file, extractor.find_ubm_file(directory)))


def reference_extractor(directory: Path) -> ExternalInput:
    """Identify the extractor by its file signature: it can be a gigabyte, and every step would read it for a digest."""
    return ExternalInput(directory, partial(get_file_signature, str(extractor.find_extractor_file(directory))))


def import_extractor(directory: Path, frames: FrameOptions) -> tuple[ExternalInput, ExternalInput, float]:
    """Return the UBM, extractor and window seconds of `directory`. Raise `UserError` if `frames` does not match."""
    reference, expected = reference_extractor(directory), extractor.resolve_frame_options(directory, {})
    if extractor.find_ubm_file(directory).name == extractor.UBM_FILE and frames != expected:
        raise UserError(f"{directory} was trained with {expected}. Give its front end those options.")
    has_same_deltas = (frames.deltas, frames.delta_window) == (expected.deltas, expected.delta_window)
    if (path := directory / "delta_opts").exists() and not has_same_deltas:
        raise UserError(
            f"{path} differs from its front end. Set deltas: {expected.deltas} and delta_window: "
            f"{expected.delta_window}, and cmn_window: {extractor.SID_CMN_WINDOW} if Kaldi's sid/ scripts trained it."
        )
    return reference_ubm(directory), reference, extractor.read_extractor_window(directory)
