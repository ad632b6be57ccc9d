"""Kaldi archives of float vectors and matrices, written with kaldi-io and decoded with kaldi-native-io."""

import functools
import importlib
import mmap
import os
import re
import struct
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np

from voxmood.errors import UserError
from voxmood.formats.kaldi.tables import split_specifier

_REMEDY = "Write the archive and its scp again."
_MAX_HEADER_BYTES = 22  # that of a compressed matrix
_MAX_OPEN_FILES = 8
_MAX_ROW_OVERSHOOT = 3  # Kaldi lets a range exceed the last row by this many, to allow for rounded segment times
_KEY = re.compile(rb"(?:\xef\xbb\xbf)?\s*([^\s\0]+)[ \t]")
_END_OF_FILE = re.compile(rb"\s*\Z")
_OBJECT_NAMES = {1: "vector", 2: "matrix"}  # by ndim


@functools.cache
def _import_kaldi_io() -> ModuleType:
    """Import kaldi-io without its side effects: it modifies PATH, and prints a banner unless KALDI_ROOT exists."""
    saved_variables = {name: os.environ.get(name) for name in ("PATH", "KALDI_ROOT")}
    os.environ.update(KALDI_ROOT="/", PATH=saved_variables["PATH"] or "")
    try:
        return importlib.import_module("kaldi_io")
    finally:
        for name, value in saved_variables.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


class ArchiveWriter(AbstractContextManager["ArchiveWriter"]):
    """Writer of a binary archive of float32 vectors and matrices."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write(self, key: str, array: np.ndarray) -> int:
        """Append `array` under `key`, and return its byte offset for an scp line."""
        if key.split() != [key] or array.ndim not in (1, 2):
            raise ValueError(f"expected a one-word key and a 1-D or 2-D array, got {key!r} and shape {array.shape}")
        self._file.write(f"{key} ".encode())  # kaldi-io would encode the key as Latin-1
        offset = self._file.tell()
        values = np.asarray(array, dtype=np.float32)
        if values.ndim == 1:
            _import_kaldi_io().write_vec_flt(self._file, values)
        else:  # an empty Kaldi matrix must be 0 x 0
            _import_kaldi_io().write_mat(self._file, values if values.size else values.reshape(0, 0))
        return offset

    def flush(self) -> int:
        """Flush buffered entries to the operating system, and return the file's size in bytes."""
        self._file.flush()
        return self._file.tell()


class ArchiveReader:
    """Reader of float32 arrays by scp specifier. It keeps archives open, so they must not change while it exists."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[int, int]] = {}  # path -> (file descriptor, size in bytes)
        weakref.finalize(self, _close_files, self._files)

    def read_matrix(self, specifier: str) -> np.ndarray:
        return self.read_array(specifier, ndim=2)

    def read_vector(self, specifier: str) -> np.ndarray:
        return self.read_array(specifier, ndim=1)

    def read_array(self, specifier: str, ndim: int | None = None) -> np.ndarray:
        """Read the vector or matrix at `specifier`. Unless `ndim` is None, it must have `ndim` dimensions."""
        path, offset, ranges = split_specifier(specifier)
        try:
            if path.endswith("|"):
                array = _read_pipe(path[:-1], ndim)
            else:
                array = _read_object(path, *self._open_file(path), offset or 0, ndim)
            return np.ascontiguousarray(_apply_ranges(array, ranges)) if ranges else array
        except OSError as error:
            raise UserError(f"cannot read {specifier}: {error.strerror}. Check the path.") from None
        except ValueError as error:
            raise UserError(f"cannot read {specifier}: {error}. {_REMEDY}") from None

    def _open_file(self, path: str) -> tuple[int, int]:
        if path not in self._files:
            if len(self._files) >= _MAX_OPEN_FILES:
                _close_files(self._files)
            descriptor = os.open(path, os.O_RDONLY)
            self._files[path] = descriptor, os.fstat(descriptor).st_size
        return self._files[path]


def _close_files(files: dict[str, tuple[int, int]]) -> None:
    while files:
        os.close(files.popitem()[1][0])


def read_matrix(specifier: str) -> np.ndarray:
    return ArchiveReader().read_matrix(specifier)


def read_vector(specifier: str) -> np.ndarray:
    return ArchiveReader().read_vector(specifier)


def read_array(specifier: str) -> np.ndarray:
    return ArchiveReader().read_array(specifier)


def read_archive_offsets(path: Path) -> Iterator[tuple[str, int]]:
    """Yield each entry's (key, byte offset). kaldi-native-io's sequential reader stops silently at a corrupt entry."""
    if path.stat().st_size == 0:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        position = 0
        while not _END_OF_FILE.match(content, position):
            if not (match := _KEY.match(content, position)):
                raise UserError(f"{path} has no Kaldi archive entry at byte {position}. {_REMEDY}")
            key, offset = match[1].decode(errors="replace"), match.end()
            layout = _parse_binary_header(content[offset : offset + _MAX_HEADER_BYTES])
            position = offset + layout[1] if layout else content.find(b"]", offset) + 1
            if not offset < position <= len(content):
                raise UserError(f"{path} is corrupt or truncated at '{key}' (byte {offset}). {_REMEDY}")
            yield key, offset


def _parse_binary_header(header: bytes) -> tuple[tuple[int, ...], int] | None:
    """Return the (shape, total bytes) of the binary vector or matrix that starts with `header`, or None."""
    token, _, fields = header.partition(b" ")
    start = len(token) + 1
    item_size = 8 if token.startswith(b"\0BD") else 4
    if token in (b"\0BFV", b"\0BDV") and len(fields) >= 5:
        (length,) = struct.unpack_from("<xI", fields)
        return (length,), start + 5 + item_size * length
    if token in (b"\0BFM", b"\0BDM") and len(fields) >= 10:
        row_count, column_count = struct.unpack_from("<xIxI", fields)
        return (row_count, column_count), start + 10 + item_size * row_count * column_count
    if token in (b"\0BCM", b"\0BCM2", b"\0BCM3") and len(fields) >= 16:
        row_count, column_count = struct.unpack_from("<8xII", fields)
        column_bytes = {b"\0BCM": row_count + 8, b"\0BCM2": 2 * row_count, b"\0BCM3": row_count}[token]
        return (row_count, column_count), start + 16 + column_count * column_bytes
    return None


def _read_object(path: str, descriptor: int, file_size: int, offset: int, ndim: int | None) -> np.ndarray:
    available_bytes = file_size - offset
    header = os.pread(descriptor, _MAX_HEADER_BYTES, offset) if available_bytes > 0 else b""
    if not (layout := _parse_binary_header(header)):
        if not header.lstrip().startswith(b"["):
            raise ValueError(f"no Kaldi vector or matrix starts at byte {offset}")
        with _suppress_stderr():  # in text format, a line break follows a matrix's opening bracket
            return _decode_object(path, offset, ndim or (2 if re.match(rb"\s*\[ *[\r\n]", header) else 1))
    shape, size = layout
    if size > available_bytes:  # checked before allocating, since a corrupt header can declare any size
        raise ValueError(f"the entry is truncated: it needs {size} bytes and {available_bytes} remain")
    if ndim and ndim != len(shape):
        raise ValueError(f"the entry is a {_OBJECT_NAMES[len(shape)]}, not a {_OBJECT_NAMES[ndim]}")
    if header.startswith((b"\0BFV \4", b"\0BFM \4")):  # uncompressed float32 needs no decoding
        array = np.empty(shape, np.float32)
        if os.preadv(descriptor, [array.data], offset + size - array.nbytes) == array.nbytes:
            return array
    return _decode_object(path, offset, len(shape))


def _decode_object(path: str, offset: int, ndim: int) -> np.ndarray:
    import kaldi_native_io

    object_type = kaldi_native_io.FloatVector if ndim == 1 else kaldi_native_io.FloatMatrix
    try:
        # An absolute path with an offset cannot be parsed as a pipe, a range or a table.
        decoded = object_type.read(os.fsencode(f"{os.path.join(os.getcwd(), path)}:{offset}"))
    except RuntimeError, UnicodeDecodeError, MemoryError:
        raise ValueError(f"the {_OBJECT_NAMES[ndim]} at byte {offset} is corrupt") from None
    return np.array(decoded.numpy(), order="C")  # copied, because the library pads its rows and owns their memory


def _apply_ranges(array: np.ndarray, ranges: str) -> np.ndarray:
    """Slice `array` by Kaldi's `rows` or `rows,columns`, each of which is `:` or an inclusive `first:last`."""
    parts = ranges.replace(" ", "").split(",")
    slices = []
    for part, size, overshoot in zip(parts, array.shape, (_MAX_ROW_OVERSHOOT, 0), strict=False):
        bounds = re.fullmatch(r"(\d+):(\d+)", part)
        if part == ":":
            slices.append(slice(None))
        elif bounds and int(bounds[1]) < size and int(bounds[1]) <= int(bounds[2]) < size + overshoot:
            slices.append(slice(int(bounds[1]), int(bounds[2]) + 1))
    if len(slices) != len(parts):
        raise ValueError(f"the range [{ranges}] is invalid for the shape {' x '.join(map(str, array.shape))}")
    return array[tuple(slices)]


def _read_pipe(command: str, ndim: int | None) -> np.ndarray:
    """Read the stdout of `command`. kaldi-native-io can run pipes too, but ignores their exit status."""
    import subprocess
    import tempfile

    with tempfile.NamedTemporaryFile() as output:
        arguments = ["bash", "-o", "pipefail", "-c", command]
        process = subprocess.run(arguments, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.PIPE)
        if process.returncode or not (size := os.path.getsize(output.name)):
            stderr = " ".join(process.stderr.decode(errors="replace").split())[-300:]
            outcome = "failed" if process.returncode else "printed nothing"
            raise UserError(
                f"the command `{command.strip()}` {outcome} (exit status {process.returncode})"
                f"{': ' + stderr if stderr else ''}. Run it in a shell to find the cause."
            )
        return _read_object(output.name, output.fileno(), size, 0, ndim)


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Redirect file descriptor 2, to which kaldi-native-io's C++ text parser writes a warning for each NaN."""
    saved_descriptor = os.dup(2)
    try:
        with open(os.devnull, "wb") as sink:
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)
