"""Digests (short hashes) of values and files. Staleness is determined by content, never by modification time."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import xxhash

from voxmood.runtime import count_cores, create_thread_map
from voxmood.storage.files import write_bytes

_BUFFER_BYTES = 1 << 18
_DIGEST_LENGTH = 24


def compute_digest(value: object) -> str:
    """Return the digest of options or other plain data, independent of the order of their keys."""
    return digest_bytes(ascii(msgspec.to_builtins(value, order="sorted")).encode())


def digest_bytes(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)[:_DIGEST_LENGTH]


def digest_file(path: str | Path, buffer: memoryview | None = None) -> str:
    """Return the digest of the file's content, or an empty string if it cannot be read."""
    hasher, buffer = xxhash.xxh3_128(), buffer or memoryview(bytearray(_BUFFER_BYTES))
    try:
        with open(path, "rb", buffering=0) as file:
            while byte_count := file.readinto(buffer):
                hasher.update(buffer[:byte_count])
    except OSError:
        return ""
    return hasher.hexdigest()[:_DIGEST_LENGTH]


def get_file_signature(path: str) -> str:
    """Return the `stat` fields that any write changes, or an empty string if `path` is not a regular file."""
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return ""
    is_regular = stat.S_ISREG(status.st_mode)
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}" if is_regular else ""


@dataclass(frozen=True)
class DigestCache:
    """File digests, cached in the file `path`. As in git, a file is read again only when its signature changes."""

    path: Path
    writable: bool = True  # false in a dry run

    def digest_files(self, paths: Iterable[str]) -> dict[str, str]:
        cached: dict[str, str] = {}  # by signature
        with suppress(OSError, msgspec.MsgspecError):
            cached = msgspec.json.decode(self.path.read_bytes(), type=dict[str, str])
        signatures = {path: get_file_signature(path) for path in paths}
        uncached_paths = [path for path, signature in signatures.items() if signature and signature not in cached]
        batches = [uncached_paths[start : start + 32] for start in range(0, len(uncached_paths), 32)]
        with create_thread_map(min(count_cores(), len(batches), 8)) as mapper:
            for digests in mapper(_digest_batch, batches):
                cached.update({signatures[path]: file_digest for path, file_digest in digests.items()})
        if uncached_paths and self.writable:
            write_bytes(self.path, msgspec.json.encode({key: cached[key] for key in signatures.values() if key}))
        return {path: cached.get(signature, "") for path, signature in signatures.items()}


def _digest_batch(paths: list[str]) -> dict[str, str]:
    buffer = memoryview(bytearray(_BUFFER_BYTES))
    return {path: digest_file(path, buffer) for path in paths}
