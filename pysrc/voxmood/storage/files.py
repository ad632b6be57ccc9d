"""Atomic writes, text and JSON files, and safe file names. A partly written file never has its final name."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from voxmood.errors import UserError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "surrogateescape"))


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def read_text(path: Path) -> str:
    """Read UTF-8 text, with or without a byte-order mark, and normalise its line endings."""
    try:
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_text_any_encoding(path: Path) -> str:
    """Read text in any encoding that Excel, Praat or Notepad writes, and normalise its line endings."""
    from ftfy import guess_bytes

    try:
        text, _ = guess_bytes(read_bytes(path))
    except UnicodeDecodeError:
        raise UserError(f"{path} cannot be decoded as text. Save it again as UTF-8.") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def write_json(path: Path, value: object, indent: int | None = None) -> None:
    """Write `value` with the standard `json` module, since msgspec rejects file names that are not UTF-8."""
    write_text(path, json.dumps(msgspec.to_builtins(value), indent=indent) + "\n")


def read_json(cls: Any, path: Path) -> Any:
    """Read a value of the type `cls`. Raise ValueError if the content does not match it."""
    return msgspec.convert(json.loads(path.read_bytes()), cls)


class FileNameAllocator:
    """Converts arbitrary text to file names that are valid and unique in one directory, ignoring case."""

    def __init__(self) -> None:
        self.used_names: set[str] = set()

    def allocate_name(self, text: str) -> str:
        base = os.fsencode(re.sub(r"[/\x00-\x1f]", "_", text).lstrip("."))[:200].decode(errors="ignore") or "_"
        name = base
        while name.casefold() in self.used_names:
            name = f"{name}~{len(self.used_names) + 1}"
        self.used_names.add(name.casefold())
        return name
