"""Normalisation of column names, split names, numbers and labels from users' tables."""

import math
import re
import unicodedata
import zlib
from collections.abc import Sequence

from voxmood.errors import UserError

SPLITS = {
    **dict.fromkeys(("train", "training", "trn", "tr"), "train"),
    **dict.fromkeys(("dev", "devel", "develop", "development", "val", "valid", "validation"), "dev"),
    **dict.fromkeys(("test", "testing", "tst", "eval", "evaluation"), "test"),
}
INVALID_CELL_PREFIX = "[unreadable] "
# Columns whose cells are identifiers, even if they look like numbers.
_TEXT_COLUMNS = {"id", "path", "speaker", "video", "turns", "patient", "bag", "part", "kaldi_feats", "kaldi_vad"}
NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_MAX_NAME_BYTES = 160  # a column name is used in file names

_SEPARATORS = " '\u2019"  # thousands separators that are never a decimal mark
_EXPONENT = r"(?:[eE][-+]?\d+)?"
_WITH_POINT = re.compile(rf"[-+]?(?:[1-9]\d{{0,2}}(?:[,{_SEPARATORS}]\d{{3}})+|\d*)(?:\.\d+)?{_EXPONENT}")
_WITH_COMMA = re.compile(rf"[-+]?(?:[1-9]\d{{0,2}}(?:[.{_SEPARATORS}]\d{{3}})+|\d*)(?:,\d+)?{_EXPONENT}")
_FROM_POINT = str.maketrans("", "", f",{_SEPARATORS}")
_FROM_COMMA = str.maketrans(",", ".", f".{_SEPARATORS}")

Label = float | str  # a score or a class name


def normalise_column(name: str) -> str:
    """Lower-case `name`, with `_` for each run of spaces and punctuation: `PHQ-8 Score` becomes `phq_8_score`."""
    folded = unicodedata.normalize("NFKC", name).casefold().replace("i\u0307", "i")  # from Turkish İ
    words = "".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in folded).split()
    joined = "_".join(words).encode()
    if len(joined) > _MAX_NAME_BYTES:
        prefix = joined[: _MAX_NAME_BYTES - 9].decode(errors="ignore").rstrip("_")
        return f"{prefix}_{zlib.crc32(joined):08x}"
    return joined.decode()


def make_invalid_cell(message: str) -> str:
    """Return a placeholder for an unparsable cell. `check_cell` raises `message` only if the column is used."""
    return INVALID_CELL_PREFIX + message


def check_cell(text: str) -> str:
    if text.startswith(INVALID_CELL_PREFIX):
        raise UserError(text.removeprefix(INVALID_CELL_PREFIX))
    return text


def normalise_split(value: str, origin: str) -> str:
    if value.lower() not in SPLITS:
        raise UserError(f"{origin}: the split is '{value}'. Write train, dev or test.")
    return SPLITS[value.lower()]


def normalise_numbers(rows: Sequence[tuple[str, dict[str, str]]], prefer_decimal_comma: bool = False) -> None:
    """Rewrite the numbers in the (origin, cells) `rows` in place, with a decimal point and no thousands separator.

    `1,234` and `1.234` are ambiguous. The other numbers of their column decide, or else those of the whole table.
    Without such evidence a point is a decimal mark, and so is a comma if `prefer_decimal_comma`.
    """
    marks_by_column: dict[str, set[str]] = {}
    ambiguous_cells = []
    for origin, cells in rows:
        for column, raw_text in cells.items():
            if column in _TEXT_COLUMNS or not raw_text[-1:].isdecimal():
                continue
            text = unicodedata.normalize("NFKC", raw_text).replace("\u2212", "-")  # full-width digits, minus sign
            point_match, comma_match = _WITH_POINT.fullmatch(text), _WITH_COMMA.fullmatch(text)
            if point_match and comma_match and ("," in text or "." in text):
                ambiguous_cells.append((origin, cells, column, text))
            elif point_match or comma_match:
                cells[column] = text.translate(_FROM_POINT if point_match else _FROM_COMMA)
                if (mark := "." if point_match else ",") in text:
                    marks_by_column.setdefault(column, set()).add(mark)

    table_marks = set().union(*marks_by_column.values())
    default_marks = (table_marks or {".", ","}) if prefer_decimal_comma else table_marks | {"."}
    for origin, cells, column, text in ambiguous_cells:
        mark = "," if "," in text else "."
        if mark in marks_by_column.get(column, default_marks):
            cells[column] = text.replace(",", ".")
        else:  # either a thousands separator or a mistyped decimal mark, which differ by a factor of 1000
            cells[column] = make_invalid_cell(
                f"{origin}: {column} is '{cells[column]}', which could mean {text.replace(mark, '')} or "
                f"{text.replace(',', '.')}. Write numbers with one decimal mark and no thousands separator."
            )


def parse_number(text: str) -> float | None:
    text = text.replace("−", "-")
    return float(text) if NUMBER_PATTERN.fullmatch(text) and math.isfinite(float(text)) else None


def normalise_label(name: str) -> Label:
    """Return a key that is equal for all spellings of one label: `Mania` and `mania`, or `1` and `1.0`."""
    number = parse_number(name)
    return unicodedata.normalize("NFC", name).casefold() if number is None else number
