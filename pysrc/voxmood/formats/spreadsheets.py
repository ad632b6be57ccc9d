"""Read delimited text and Excel workbooks, and write TSV files that are safe to open in a spreadsheet program."""

import csv
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from voxmood.data.columns import NUMBER_PATTERN
from voxmood.errors import UserError
from voxmood.storage.files import write_atomically

Row = tuple[int, list[str]]  # (line number, stripped cells)

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
UNSUPPORTED_WORKBOOK_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers")
DELIMITERS = "\t;,|"
_ZERO_WIDTH_CHARACTERS = "\ufeff\u200b\u200e\u200f"


def _format_cell(value: object) -> str:
    """Format None and NaN as empty, and prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if value is None:
        return ""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.6g}" if abs(value) < 100 else f"{value:.3f}"
    text = str(value)
    is_formula = text.startswith(("=", "+", "-", "@", "\t", "\r")) and not NUMBER_PATTERN.fullmatch(text)
    return "'" + text if is_formula else text


def write_tsv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with write_atomically(path) as staged, staged.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(map(_format_cell, header))
        writer.writerows(map(_format_cell, row) for row in rows)


def read_tsv(path: Path) -> list[dict[str, str]]:
    """Read a file written by `write_tsv`, without stripping or unescaping its cells."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", restval=""))


def align_columns(rows: Sequence[Sequence[str]]) -> str:
    """Format `rows` as left-aligned, space-padded columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def parse_delimited(text: str, delimiter: str, path: Path, strict: bool = True) -> Iterator[Row]:
    """Yield the non-empty rows of `text`. Unless `strict`, an unclosed quote extends its cell over the later rows."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))  # StringIO would allocate 4 bytes per character
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line_number = 1
    try:
        for record in reader:
            if any(cells := [_strip_cell(cell) for cell in record]):
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error:
        raise UserError(
            f"{path}, line {line_number}: a quotation mark opens a cell and is not closed at its end. "
            'Put the whole cell in quotation marks, and double those inside it: "say ""a"" twice".'
        ) from None


def read_workbook(path: Path) -> dict[str, list[Row]]:
    """Return the non-empty rows of each visible worksheet, keyed by its title. Formulas give their cached results."""
    sheets = _load_workbook(path, data_only=False)
    has_formulas = any(cell.data_type == "f" for rows in sheets.values() for row in rows for cell in row)
    results = _load_workbook(path, data_only=True) if has_formulas else sheets
    tables: dict[str, list[Row]] = {title: [] for title in sheets}
    for title, rows in sheets.items():
        for line_number, (row, result_row) in enumerate(zip(rows, results[title], strict=True), start=1):
            for cell, result in zip(row, result_row, strict=True):
                if cell.data_type == "f" and result.value is None and result.data_type == "n":
                    raise UserError(
                        f"{path}, cell {cell.coordinate}: the formula's result was never saved. "
                        "Open the workbook in a spreadsheet program and save it."
                    )
            if any(cells := [_get_cell_text(cell) for cell in result_row]):
                tables[title].append((line_number, cells))
    return tables


def _load_workbook(path: Path, data_only: bool) -> dict[str, list[Any]]:
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # warnings about unsupported styles
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=data_only).worksheets
            for sheet in sheets:
                sheet.reset_dimensions()  # some programs declare too few rows, which would truncate the sheet
            return {sheet.title: list(sheet.iter_rows()) for sheet in sheets if sheet.sheet_state == "visible"}
    except Exception as error:  # a corrupt file can raise any exception from the zip, XML or workbook layer
        raise UserError(f"cannot read {path} as an Excel workbook ({error}). Save it again as .xlsx.") from None


def _get_cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, float) or type(value) is int:
        text = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel displays 15 significant digits
        # The number format 000 displays speaker 7 as 007.
        return text.zfill(len(cell.number_format)) if set(cell.number_format) == {"0"} else text
    return "" if value is None else _strip_cell(str(value))


def _strip_cell(cell: str) -> str:
    """Remove surrounding whitespace and zero-width characters, and the apostrophe that escapes a formula."""
    text = cell.strip().strip(_ZERO_WIDTH_CHARACTERS).strip()
    return text[1:] if text.startswith(("'=", "'+", "'-", "'@")) else text
