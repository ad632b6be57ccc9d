"""Reading the features of a data directory, written by voxmood or by Kaldi."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from voxmood.analysis import frames
from voxmood.analysis.frames import Frames, UnitFeatures, get_usable_keys, prepare_unit_frames, read_unit_features
from voxmood.analysis.options import FrameOptions, FrontEnd
from voxmood.audio.quality import AudioQuality
from voxmood.audio.voice_activity import NO_CUTS, to_recording_times
from voxmood.data.bags import Unit
from voxmood.errors import UnusableError, UserError, format_path, print_message
from voxmood.formats.kaldi.archives import ArchiveReader
from voxmood.formats.kaldi.tables import get_archive_path, read_table
from voxmood.jobs.sharding import FAILED
from voxmood.runtime import Mapper
from voxmood.storage.digests import get_file_signature

FRONT_END_FILE, QUALITY = "front_end.json", "quality"
MAX_IN_MEMORY_BYTES = 300_000_000
GROUP_FRAMES = 16384


def format_quality(quality: AudioQuality) -> str:
    return " ".join(map(str, vars(quality).values())).removesuffix(" nan nan")


def parse_quality(row: str) -> AudioQuality:
    seconds, speech, bandwidth, clipped, fingerprint, *acoustics = row.split()
    fields = float(seconds), float(speech), float(bandwidth), float(clipped), fingerprint
    return AudioQuality(*fields, *map(float, acoustics))


def read_optional_table(path: Path) -> dict[str, str]:
    return read_table(path) if path.exists() else {}


def report_failures(directory: Path, total: int) -> int:
    """Print the number of utterances in `directory`/failed, with an example, and return that number."""
    if failed := read_optional_table(directory / FAILED):
        (key, reason), path = next(iter(failed.items())), format_path(directory / FAILED)
        print_message(f"  {len(failed)} of {total} utterances can't be used, such as {key}: {reason}. See {path}.")
    return len(failed)


class FeatureStore:
    def __init__(self, directory: Path) -> None:
        if not (directory / "feats.scp").is_file():
            raise UserError(f"{directory} has no feats.scp. Run steps/make_mfcc.sh {directory} first.")
        self.directory, self._reader = directory, ArchiveReader()
        self.feats = read_table(directory / "feats.scp")
        self.failed = read_optional_table(directory / FAILED)
        shift_file = directory / "frame_shift"
        self.shift = frames.parse_frame_shift(shift_file.read_text() if shift_file.exists() else None, shift_file)

    @cached_property
    def vad(self) -> dict[str, str]:
        return read_optional_table(self.directory / "vad.scp")

    @cached_property
    def _cuts(self) -> dict[str, str]:
        return read_optional_table(self.directory / "cuts.scp")

    @cached_property
    def front_end(self) -> FrontEnd | None:
        path = self.directory / FRONT_END_FILE
        try:
            return msgspec.json.decode(path.read_bytes(), type=FrontEnd) if path.exists() else None
        except msgspec.MsgspecError as error:
            raise UserError(f"{path} is damaged ({error}). Run steps/make_mfcc.sh --force true.") from None

    @cached_property
    def _quality_rows(self) -> dict[str, str]:
        return read_optional_table(self.directory / QUALITY)

    def get_recording_time(self, key: str, fraction: float) -> float:
        """Return the seconds into the uncut utterance `key` at which `fraction` of its frames have elapsed."""
        cuts = self._reader.read_matrix(self._cuts[key]) if key in self._cuts else NO_CUTS
        return float(to_recording_times(np.full((1, 2), fraction * self.quality[key].seconds), cuts)[0, 0])

    @cached_property
    def quality(self) -> dict[str, AudioQuality]:
        return {key: parse_quality(row) for key, row in self._quality_rows.items()}

    def describe_contents(self) -> object:
        """Return a value that changes whenever the features do."""
        archives = sorted({get_archive_path(value) for table in (self.feats, self.vad) for value in table.values()})
        return [self.feats, self.vad, self.shift, [get_file_signature(path) for path in archives]]

    def get_failure(self, key: str) -> str:
        """Return the reason that the utterance `key` has no features, or an empty string if it has them."""
        return "" if key in self.feats else self.failed.get(key, "it is not in feats.scp; run steps/make_mfcc.sh")

    def read_unit(self, unit: Unit) -> UnitFeatures:
        keys = get_usable_keys(unit, self.get_failure)
        rows = [self._quality_rows[key] for key in keys if key in self._quality_rows]
        speech = sum(float(row.split()[1]) for row in rows) if len(rows) == len(keys) else None
        feats, vad = [self.feats[key] for key in keys], [self.vad.get(key) for key in keys]
        return read_unit_features(self._reader, feats, vad, list(map(self._cuts.get, keys)), self.shift, speech)

    def read_frame_groups(
        self,
        units: Iterable[Unit],
        options: FrameOptions,
        min_frame_count: int,
        on_failure: Callable[[str, str], None] = lambda key, reason: None,
        mapper: Mapper = map,
    ) -> Iterator[dict[Unit, Frames]]:
        """Yield the usable units' frames in groups of about GROUP_FRAMES. Call `on_failure` for each other unit."""

        def read_groups() -> Iterator[dict[Unit, UnitFeatures]]:
            group, size = {}, 0
            for unit in units:
                try:
                    group[unit] = self.read_unit(unit)
                except UnusableError as error:
                    on_failure(unit.key, str(error))
                    continue
                if (size := size + sum(map(len, group[unit].mfccs))) >= GROUP_FRAMES:
                    yield group
                    group, size = {}, 0
            yield from filter(None, [group])

        def prepare_group(group: dict[Unit, UnitFeatures]) -> dict[Unit, Frames]:
            usable = {}
            for unit, prepared in zip(group, prepare_unit_frames(list(group.values()), options), strict=True):
                try:
                    usable[unit] = prepared.require_count(min_frame_count)
                except UnusableError as error:
                    on_failure(unit.key, str(error))
            return usable

        return filter(None, mapper(prepare_group, read_groups()))

    def estimate_bytes(self, units: Sequence[Unit], options: FrameOptions) -> int:
        """Estimate the memory that the frames of `units` need, from a strided sample."""
        sample = units[:: max(1, len(units) // 24)]
        groups = self.read_frame_groups(sample, options, 1)
        size = sum(prepared.values.nbytes for group in groups for prepared in group.values())
        return size * len(units) // len(sample)


class ArchivedMatrices(Mapping[str, np.ndarray]):
    """Reads each key's scp values on demand, and concatenates their columns. A vector is a matrix of one row."""

    def __init__(self, specifiers: Mapping[str, Sequence[str]]) -> None:
        self._specifiers, self._reader = specifiers, ArchiveReader()

    def __getitem__(self, key: str) -> np.ndarray:
        return np.atleast_2d(np.concatenate(list(map(self._reader.read_array, self._specifiers[key])), axis=-1))

    def __contains__(self, key: object) -> bool:
        return key in self._specifiers

    def __iter__(self) -> Iterator[str]:
        return iter(self._specifiers)

    def __len__(self) -> int:
        return len(self._specifiers)


def read_matrices(specifiers: Mapping[str, Sequence[str]]) -> Mapping[str, np.ndarray]:
    """Return the matrices in memory or, if the size of the first shows that they are too large, left on disk."""
    matrices = ArchivedMatrices(specifiers)
    byte_count = next((first.nbytes * len(matrices) for first in matrices.values()), 0)
    return matrices if byte_count > MAX_IN_MEMORY_BYTES else dict(matrices)
