"""A cache of typed results on disk, addressed by a digest of everything that determines a result.

`keys.json` assigns a digest to each key (a row or a unit). Results are appended to *segments*, each written by one
task: NAME.ark is a Kaldi archive of their arrays, and NAME.index has a line for each result, written after its arrays.
An scp table can therefore point into the cache, and a killed task loses only the result that it was writing.
"""

import json
import shlex
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np

from voxmood.data.utterances import AudioSource, Utterance
from voxmood.formats.kaldi.archives import ArchiveReader, ArchiveWriter
from voxmood.formats.kaldi.tables import get_archive_path
from voxmood.storage.digests import DigestCache, compute_digest, get_file_signature
from voxmood.storage.files import read_json, write_json
from voxmood.storage.serialization import split_arrays


@dataclass(frozen=True)
class AnalysisFailure:
    """The reason that a row or a unit has no result."""

    reason: str
    is_unreadable: bool = False  # the audio could not be decoded, perhaps because of a disk or a pipe


class _Entry(NamedTuple):
    segment: str
    payload: bytes  # JSON: a failure or null, the result without its arrays, and each array's offset, dtype and shape


class ResultCache[Result]:
    def __init__(self, directory: Path, result_type: Any) -> None:
        self.directory, self._result_type, self._reader = directory, result_type, ArchiveReader()
        self._line_counts: Counter[str] = Counter()  # by segment
        self._task: tuple[str, ExitStack] | None = None
        self._segment: tuple[str, IO[bytes], ArchiveWriter] | None = None

    def assign_digests(self, digests: Mapping[str, str]) -> None:
        """Start a run in which each key has the digest `digests[key]`. Provisional results of other runs expire."""
        write_json(self.directory / "keys.json", (uuid.uuid4().hex[:8], digests))
        self.reload_index()

    def reload_index(self) -> None:
        """Discard the keys and the index in memory, in order to read the results of other processes."""
        for name in ("_assignment", "_entries"):
            vars(self).pop(name, None)

    @property
    def digests(self) -> dict[str, str]:
        return self._assignment[1]

    def __contains__(self, key: str) -> bool:
        return self.digests.get(key) in self._entries

    def is_missing(self, key: str) -> bool:
        """Return whether `key` is assigned and has no result yet."""
        return key in self.digests and key not in self

    def load_result(self, key: str, *, with_arrays: bool = True) -> Result | AnalysisFailure:
        """Return the result of `key`. Without `with_arrays`, arrays have their shapes but hold zeros."""
        entry = self._entries[self.digests[key]]
        failure, value, arrays = json.loads(entry.payload)
        if failure:
            return AnalysisFailure(*failure)

        def load_array(_: type, name: str) -> np.ndarray:
            offset, dtype, shape = arrays[int(name)]
            placeholder = np.broadcast_to(np.zeros((), dtype), shape)
            if not (with_arrays and placeholder.size):
                return placeholder
            stored = self._reader.read_array(f"{self.directory}/{entry.segment}.ark:{offset}")
            if _is_kaldi_array(placeholder):
                return stored.astype(dtype, copy=False)
            return stored.view(np.uint8)[: placeholder.nbytes].view(dtype).reshape(shape)

        return msgspec.convert(value, self._result_type, dec_hook=load_array)

    def get_specifiers(self, key: str) -> list[str]:
        """Return the scp value of each array in the result of `key`, in the order of the result's fields."""
        entry = self._entries[self.digests[key]]
        return [f"{self._resolved_directory}/{entry.segment}.ark:{array[0]}" for array in json.loads(entry.payload)[2]]

    @contextmanager
    def open_segment(self, task_name: str) -> Iterator[None]:
        """Let `store_result` write during the block. The segment's files are created with its first result."""
        with ExitStack() as files:
            self._task = task_name, files
            try:
                yield
            finally:
                self._task = self._segment = None

    @property
    def has_stored(self) -> bool:
        return self._segment is not None

    def store_result(self, key: str, result: Result | AnalysisFailure, *, is_provisional: bool = False) -> None:
        """Append the result of a missing `key`, if a segment is open. A provisional one is valid in this run only."""
        if self._task and self.is_missing(key):
            self._append_result(self.digests[key], result, is_provisional)

    def compact_segments(self) -> None:
        """Delete every result that no key is assigned to, so that nothing of a withdrawn recording remains."""
        live_keys = defaultdict(list)  # by segment
        for result_digest, key in {value: key for key, value in self.digests.items()}.items():
            live_keys[self._entries[result_digest].segment].append(key)
        kept = {segment for segment, keys in live_keys.items() if len(keys) == self._line_counts[segment]}
        obsolete = [path for path in self.list_segment_files() if path.stem not in kept]
        for segment in sorted(live_keys.keys() - kept):
            with self.open_segment(f"compacted{len(self._line_counts)}"):
                for key in live_keys[segment]:
                    self._append_result(
                        self.digests[key], self.load_result(key), self.digests[key] in self._provisional
                    )
        for path in obsolete:
            path.unlink()
        self._reader = ArchiveReader()

    def list_segment_files(self) -> list[Path]:
        return sorted([*self.directory.glob("*.index"), *self.directory.glob("*.ark")], reverse=True)

    @cached_property
    def _resolved_directory(self) -> Path:
        return self.directory.resolve()

    @cached_property
    def _assignment(self) -> tuple[str, dict[str, str]]:
        """The run's id, and the digests."""
        return read_json(tuple[str, dict[str, str]], self.directory / "keys.json")

    @cached_property
    def _entries(self) -> dict[str, _Entry]:
        """By digest. A line is valid if it is complete, and its archive is at least as long as the line says."""
        entries, self._provisional = {}, set[str]()
        for index in sorted(self.directory.glob("*.index")):
            segment, archive = index.stem, index.with_suffix(".ark")
            archive_size = archive.stat().st_size if archive.exists() else -1
            lines = index.read_bytes().split(b"\n")
            self._line_counts[segment] = len(lines) - (not lines[-1])
            for fields in (line.split(b" ", 3) for line in lines[:-1]):
                if len(fields) == 4 and fields[1].isdigit() and int(fields[1]) <= archive_size:
                    if fields[2] == b"provisional":
                        if not segment.startswith(self._assignment[0]):
                            continue
                        self._provisional.add(fields[0].decode())
                    entries[fields[0].decode()] = _Entry(segment, fields[3])
        return entries

    def _append_result(self, result_digest: str, result: Result | AnalysisFailure, is_provisional: bool) -> None:
        segment, index, archive = self._segment = self._segment or self._create_segment()
        failure = (result.reason, result.is_unreadable) if isinstance(result, AnalysisFailure) else None
        value, arrays = split_arrays(None if failure else result)
        locations = [(archive.write(result_digest, _to_kaldi_array(a)), a.dtype.str, a.shape) for a in arrays.values()]
        payload, status = json.dumps([failure, value, locations]), "provisional" if is_provisional else "final"
        index.write(f"{result_digest} {archive.flush()} {status} {payload}\n".encode())
        index.flush()
        self._entries[result_digest] = _Entry(segment, payload.encode())
        if is_provisional:
            self._provisional.add(result_digest)
        self._line_counts[segment] += 1
        self._reader = ArchiveReader()  # a reader caches the size of each archive

    def _create_segment(self) -> tuple[str, IO[bytes], ArchiveWriter]:
        """Use the first unused attempt number, so that two jobs that run one task never share a file."""
        assert self._task
        task_name, files = self._task
        attempts = count(1)
        while True:
            segment = f"{self._assignment[0]}.{task_name}.{next(attempts)}"
            with suppress(FileExistsError):
                index = files.enter_context((self.directory / f"{segment}.index").open("xb"))
                return segment, index, files.enter_context(ArchiveWriter(self.directory / f"{segment}.ark"))


def _is_kaldi_array(array: np.ndarray) -> bool:
    return array.dtype in (np.float32, np.bool) and array.ndim in (1, 2)


def _to_kaldi_array(array: np.ndarray) -> np.ndarray:
    """Return `array` if Kaldi's float32 holds it exactly, and otherwise its bytes as a float32 vector."""
    return array if _is_kaldi_array(array) else np.frombuffer(array.tobytes() + bytes(-array.nbytes % 4), np.float32)


@dataclass(eq=False)
class RowSet:
    """Rows by key, with the digests that identify their audio."""

    rows: Mapping[str, Utterance]
    file_digests: DigestCache

    @cached_property
    def digests(self) -> dict[str, str]:
        """By key: a digest of all that determines the row's samples or Kaldi features, but not of its labels."""
        sources, get_signature = digest_sources(self.rows.values(), self.file_digests), cache(get_file_signature)
        digests = {}
        for key, row in self.rows.items():
            segment = row.source and sources[row.source], row.start, row.end, row.channel, row.problem
            speakers = row.turns, row.diarize, [sources[AudioSource(path)] for path in row.enrollment_paths]
            specifiers = [cell for column, cell in sorted(row.columns.items()) if column.startswith("kaldi_")]
            signatures = [get_signature(get_archive_path(specifier)) for specifier in specifiers]
            digests[key] = compute_digest([segment, speakers, row.degradation, specifiers, signatures])
        return digests


def digest_sources(rows: Iterable[Utterance], cache: DigestCache) -> dict[AudioSource, str]:
    """Return the digest of each source that `rows` read. A plain file's digest does not depend on its name."""
    rows = list(rows)
    enrollment = {AudioSource(path) for paths in {row.enrollment_paths for row in rows} for path in paths}
    files = {source: _list_source_files(source) for source in {row.source for row in rows if row.source} | enrollment}
    digests = cache.digest_files(path for paths in files.values() for path in paths)
    return {
        source: (not source.is_pipe and digests[source.location])
        or compute_digest([source.location, [digests[path] for path in paths]])
        for source, paths in files.items()
    }


def _list_source_files(source: AudioSource) -> list[str]:
    """Return the files that `source` may read: its path, its archive, or any word of its command."""
    if not source.is_pipe:
        return list(dict.fromkeys([source.location, get_archive_path(source.location)]))
    try:
        return shlex.split(source.location)
    except ValueError:
        return source.location.split()
