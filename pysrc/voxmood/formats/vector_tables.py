"""Read externally computed vectors, such as x-vectors or video descriptors, keyed by id."""

from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path

import numpy as np

from voxmood.data.columns import normalise_column
from voxmood.errors import UserError
from voxmood.formats.kaldi.archives import read_archive_offsets, read_array
from voxmood.formats.kaldi.tables import read_table_lines
from voxmood.formats.spreadsheets import DELIMITERS, parse_delimited
from voxmood.storage.files import read_text_any_encoding

_Entry = tuple[str, str, np.ndarray]  # (position in the file, id, values)

_ID_HEADINGS = ("", "id", "key", "name", "utt", "utterance", "path", "file", "filename")


def read_vectors(path: Path) -> dict[str, np.ndarray]:
    """Read float32 vectors of equal dimension from an scp, an archive or a table. A matrix gives its mean row."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give an .scp, an .ark, or a .csv or .tsv table of vectors.")
    read_entries = _read_scp if path.suffix.lower() == ".scp" else _read_archive if _is_archive(path) else _read_rows
    vectors: dict[str, np.ndarray] = {}
    positions: dict[str, str] = {}
    dimension = 0
    for position, key, values in read_entries(path):
        location = f"{path}, {position}: '{key}'"
        if key in vectors:
            raise UserError(f"{location} is already at {positions[key]}. Keep one vector for each id.")
        if not values.size:
            raise UserError(f"{location} has no values. Correct or remove it.")
        with np.errstate(over="ignore", invalid="ignore"):
            vector = np.atleast_2d(values).mean(axis=0, dtype=np.float64).astype(np.float32)
        if not np.isfinite(vector).all():
            raise UserError(f"{location} has a value that is NaN, infinite or too large. Correct or remove it.")
        dimension = dimension or len(vector)
        if len(vector) != dimension:
            raise UserError(f"{location} has {len(vector)} values and the first has {dimension}. Use one dimension.")
        vectors[key], positions[key] = vector, position
    if not vectors:
        raise UserError(f"{path} contains no vectors. Write one for each id.")
    return vectors


def _is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        tokens = file.read(4096).split(None, 2)
    return path.suffix.lower() == ".ark" or (len(tokens) > 1 and tokens[1].startswith((b"\0B", b"[")))


def _read_scp(path: Path) -> Iterator[_Entry]:
    for line_number, key, specifier in read_table_lines(path):
        try:
            yield f"line {line_number}", key, read_array(specifier)
        except UserError as error:
            raise UserError(f"{path}, line {line_number}: {error}") from None


def _read_archive(path: Path) -> Iterator[_Entry]:
    for entry_number, (key, offset) in enumerate(read_archive_offsets(path), start=1):
        yield f"entry {entry_number}", key, read_array(f"{path}:{offset}")


def _read_rows(path: Path) -> Iterator[_Entry]:
    text = read_text_any_encoding(path)
    last_line = text.rstrip().rpartition("\n")[2]  # a data row, whereas the first line may be a header
    candidates = [delimiter for delimiter in f"{DELIMITERS} " if delimiter in last_line] or [","]
    delimiter = next((d for d in candidates if _is_number(last_line.rstrip(d).split(d)[-1])), candidates[0])
    for line_number, (key, *cells) in dropwhile(lambda row: _is_header(row[1]), parse_delimited(text, delimiter, path)):
        while cells and not cells[-1]:
            cells.pop()
        if not key:
            raise UserError(f"{path}, line {line_number}: the first cell is empty. Put the id there.")
        try:
            yield f"line {line_number}", key, np.array([_parse_number(cell) for cell in cells])
        except ValueError:
            column, cell = next((column, cell) for column, cell in enumerate(cells, start=2) if not _is_number(cell))
            raise UserError(
                f"{path}, line {line_number}: column {column} is '{cell[:40]}', not a number. "
                "Below the header, each row must be an id and then only numbers."
            ) from None


def _parse_number(cell: str) -> float:
    return float(cell.replace(",", ".").replace("\u2212", "-"))


def _is_number(cell: str) -> bool:
    try:
        _parse_number(cell.strip('" '))
    except ValueError:
        return False
    return True


def _is_header(cells: list[str]) -> bool:
    """Return whether a row has no numbers, or starts with an id heading (pandas numbers the other columns)."""
    return normalise_column(cells[0]) in _ID_HEADINGS or not any(map(_is_number, cells[1:]))
