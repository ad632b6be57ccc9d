"""Shared code for published corpora: file lookup by name, and parsing of label tables and transcripts."""

import filecmp
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from voxmood.errors import UserError
from voxmood.formats.spreadsheets import parse_delimited
from voxmood.options import parse_finite_float
from voxmood.storage.files import read_text


class CorpusTree:
    """An index of the files below `root`. It follows symlinks and skips hidden files, such as macOS's `._x.wav`."""

    def __init__(self, root: Path, corpus_name: str) -> None:
        self.root, self.corpus_name = Path(os.path.abspath(root)), corpus_name
        if not self.root.is_dir():
            raise UserError(f"{root} is not a directory. Set --source to the directory that contains {corpus_name}.")
        self._files: list[Path] = []
        visited = set()
        for directory, subdirectories, names in os.walk(self.root, onerror=_raise_listing_error, followlinks=True):
            if (real_path := os.path.realpath(directory)) in visited:
                subdirectories.clear()
                continue
            visited.add(real_path)
            subdirectories[:] = sorted(name for name in subdirectories if name[0] != "." and name != "lost+found")
            self._files += [Path(directory, name) for name in sorted(names) if name[0] != "."]

    def find_files(self, pattern: str) -> dict[str, Path]:
        """Return the files whose lower-case names match the regex `pattern`, keyed and sorted by its first group."""
        paths: dict[str, Path] = {}
        for path in self._files:
            # Mirrors often contain a second, identical copy of a file.
            match = re.fullmatch(pattern, path.name.lower())
            first = paths.setdefault(match[1], path) if match else path
            if first != path and not (first.is_file() and path.is_file() and filecmp.cmp(first, path, shallow=False)):
                raise UserError(f"{first} and {path} differ, but {self.corpus_name} has one such file. Remove one.")
        return dict(sorted(paths.items()))

    def make_missing_error(self, description: str) -> UserError:
        remedy = f"Unpack all of {self.corpus_name} there; docs/guide/data.md shows its layout."
        return UserError(f"found no {description} below {self.root}. {remedy}")


def _raise_listing_error(error: OSError) -> None:
    raise UserError(f"cannot list {error.filename}: {error.strerror}. Check its permissions.")


def format_names(names: Iterable[str]) -> str:
    """Join the first eight of the sorted `names` for a message, and count the rest."""
    names = sorted(names)
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


@dataclass(frozen=True)
class Record:
    cells: Mapping[str, str]  # by lower-case column name
    origin: str

    def get_text(self, *columns: str) -> str:
        """Return the cell in the first of `columns` that the table has."""
        for column in columns:
            if column.lower() in self.cells:
                return self.cells[column.lower()]
        cause = f"no column {' or '.join(columns)} among {', '.join(self.cells)}"
        raise UserError(f"{self.origin}: {cause}. Restore the file as it was released.")

    def get_number(self, *columns: str, maximum: float = math.inf) -> float:
        return parse_number(self.get_text(*columns), f"{self.origin}: {columns[0]}", maximum)


def parse_number(text: str, description: str, maximum: float) -> float:
    """Parse `text` as a finite number in [0, `maximum`]. `description` starts the error message."""
    if not 0 <= (number := parse_finite_float(text)) <= maximum:
        limits = f"from 0 to {maximum}" if math.isfinite(maximum) else "of 0 or more"
        raise UserError(f"{description} is '{text[:40]}', but must be a number {limits}. Correct it.")
    return number


def read_records(path: Path, delimiter: str = ",") -> Iterator[Record]:
    """Yield a record for each line below the header. Lines are parsed separately, to contain an unbalanced quote."""
    header: list[str] = []
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        for _, cells in parse_delimited(line, delimiter, path, strict=False):
            if header:
                yield Record(dict(zip(header, cells + [""] * len(header), strict=False)), f"{path}, line {line_number}")
            else:
                header = [cell.lower() for cell in cells]
