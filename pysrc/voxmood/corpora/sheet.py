"""Read a sheet: a CSV, TSV or Excel table with one row for each recording or segment."""

import os
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from voxmood.corpora.export import NO_RECORDING, match_recordings, parse_column_mapping
from voxmood.corpora.interviews import TURN_FILE_SUFFIXES, is_turn_file
from voxmood.data.columns import check_cell, make_invalid_cell, normalise_column, normalise_numbers, normalise_split
from voxmood.data.utterances import AudioSource, Utterance
from voxmood.errors import UserError, print_message, suggest_name
from voxmood.formats import spreadsheets
from voxmood.formats.kaldi.tables import make_absolute
from voxmood.formats.spreadsheets import DELIMITERS, WORKBOOK_SUFFIXES, Row, parse_delimited, read_workbook
from voxmood.formats.turns.times import parse_seconds
from voxmood.storage.files import read_text_any_encoding

MAX_BYTES = 500_000_000
MAX_COLUMNS = 2000
_MAX_HEADER_ROW = 50
_FIELD_COLUMNS = ("id", "path", "speaker", "start", "end", "channel")
_OPTIONAL_COLUMNS = ("start", "end", "channel", "split", "video", "turns", "bag", "part")
_MISSING_VALUES = frozenset({"na", "n/a", "#n/a", "nan", "nat", "null"})  # as written by R, Excel and databases
_CHANNELS = {"left": 0, "l": 0, "a": 0, "right": 1, "r": 1, "b": 1}
# Names that are read as metadata, although the user probably meant the standard column.
_COLUMN_SYNONYMS = {
    "start": re.compile(r"(start|begin|onset)(_?time)?(_(s|sec|seconds|ms))?"),
    "end": re.compile(r"(end|stop|offset)(_?time)?(_(s|sec|seconds|ms))?"),
    "split": re.compile(r"partition|set|subset|splits"),
    "speaker": re.compile(r"(speaker|spk|subject|participant|patient)(_?id)?"),
}


def read_sheet(path: Path, need_speakers: bool = True, audio: str = "", columns: Sequence[str] = ()) -> list[Utterance]:
    """Return the sheet's rows in order. Unless `need_speakers`, an error in one row becomes its `problem`.

    `audio` is the path pattern of --audio, and `columns` holds the NAME=SHEET_COLUMN assignments of --columns.
    """
    mapping = parse_column_mapping(columns)
    sheet_names = {standard_name: sheet_name for sheet_name, standard_name in mapping.items()}
    key_columns = [sheet_names.get(name, name) for name in ("speaker" if audio else "path", "id")]
    (header, *body), delimiter = _read_rows(path, key_columns)
    names = _parse_header(path, header, need_speakers, mapping)
    rows, errors = [], {}
    for line, cells in body:
        if cells == header[1]:  # concatenated sheets repeat the header
            continue
        origin = f"{path}, line {line}"
        if any(cells[len(names) :]):
            remedy = f"put quotation marks around any cell that contains {delimiter!r}"
            errors[origin] = f"it has {len(cells)} cells and the header has {len(names)}; {remedy}"
        rows.append((origin, _map_cells(names, cells, origin)))
    if not rows:
        raise UserError(f"{path} has a header and no rows. Add one row for each recording.")
    normalise_numbers([row for row in rows if row[0] not in errors], prefer_decimal_comma=delimiter == ";")

    base = str(path.parent.resolve())
    if audio and not errors:
        if "path" in names:
            raise UserError(f"{path} has a column 'path' already. Remove that, or --audio.")
        rows = [(origin, {name: cell for name, cell in row.items() if name != "id"}) for origin, row in rows]
        rows = match_recordings(rows, names, audio, base)
    utterances: dict[str, Utterance] = {}
    for origin, row in rows:
        if origin in errors:  # its cells may be in the wrong columns
            row = {name: row[name] for name in ("id", "path") if name in row}
        utterance = _make_utterance(row, origin, base, errors.get(origin, ""), "path" in (row if audio else names))
        if need_speakers and (utterance.problem or not utterance.speaker):
            cause = utterance.problem or f"'{row.get('path', utterance.id)}' has no speaker, and training needs one"
            raise UserError(f"{origin}: {cause}. Correct or remove the row.")
        if audio and utterance.source is None:
            utterance = replace(utterance, source=AudioSource(os.path.join(base, utterance.id)), problem=NO_RECORDING)
        if duplicate := utterances.get(utterance.id):
            line_text, first_line = origin.rpartition(", ")[2], duplicate.origin.rpartition(", ")[2]
            if need_speakers or "id" in row:
                raise UserError(f"{origin}: '{utterance.id}' is already on {first_line}. Remove one, or set its id.")
            problem = utterance.problem or f"it repeats {first_line}"
            utterance = replace(utterance, id=f"{utterance.id} ({line_text})", problem=problem)
        utterances[utterance.id] = utterance
    return list(utterances.values())


def normalise_special_columns(columns: dict[str, str], origin: str, resolve_path: Callable[[str], str]) -> None:
    """Normalise `split` in place, and apply `resolve_path` to the paths in `video` and `turns`."""
    if "split" in columns:
        columns["split"] = normalise_split(columns["split"], origin)
    if "video" in columns:
        columns["video"] = resolve_path(columns["video"])
    if "turns" in columns and is_turn_file(columns["turns"]):
        columns["turns"] = resolve_path(columns["turns"])


def _read_rows(path: Path, key_columns: Sequence[str]) -> tuple[list[Row], str]:
    """Return the rows from the header on, and their delimiter. The header is the first row with a key column."""
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in TURN_FILE_SUFFIXES:
        hint = "or with --audio" if path.is_dir() else "and this file as `turns`"
        raise UserError(f"{path} is not a sheet. Give a sheet of ratings, with the columns path and speaker, {hint}.")
    if suffix in spreadsheets.UNSUPPORTED_WORKBOOK_SUFFIXES:
        raise UserError(f"{path}: {suffix} workbooks can't be read. Save it as .xlsx or CSV.")
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 10**6} MB, too large for a sheet. Split it.")
    if suffix in WORKBOOK_SUFFIXES:
        tables = read_workbook(path)
    else:
        text = read_text_any_encoding(path)
        tables = {sep: list(islice(parse_delimited(text, sep, path, False), _MAX_HEADER_ROW)) for sep in DELIMITERS}

    headers = {name: header for name, rows in tables.items() if (header := _find_header(rows, key_columns))}
    column = key_columns[0]
    if not headers:
        widest = max((cells for rows in tables.values() for _, cells in rows[:1]), key=len, default=[])
        contents = f"Its first row has: {', '.join(widest)[:200]}" if widest else "It is empty"
        remedy = "Name the column of audio files 'path' or, if there is none, give --audio and --columns"
        remedy = remedy if column == "path" else "Give the sheet's names with --columns, such as speaker=record_id"
        raise UserError(f"{path} has no column named '{column}'. {contents}. {remedy}.")
    if suffix in WORKBOOK_SUFFIXES:
        if len(headers) > 1:
            raise UserError(f"{path}: the worksheets {', '.join(headers)} all have '{column}'. Hide all but one.")
        ((name, header),) = headers.items()
        return [row for row in tables[name] if row[0] >= header[0]], ""
    # A single column matches every delimiter. Tab wins that tie, which preserves commas in file names.
    delimiter = max(headers, key=lambda sep: len(headers[sep][1]))
    title_count = headers[delimiter][0] - 1  # the lines above the header are blanked, to preserve line numbers
    return list(parse_delimited("\n" * title_count + text.split("\n", title_count)[-1], delimiter, path)), delimiter


def _find_header(rows: list[Row], key_columns: Sequence[str]) -> Row | None:
    """Try `key_columns` in order: a study with no audio has no `path`, and identifies its rows by `id`."""
    candidates = [(row, {normalise_column(cell[:99]) for cell in row[1]}) for row in rows[:_MAX_HEADER_ROW]]
    return next((row for column in key_columns for row, names in candidates if column in names), None)


def _parse_header(path: Path, header: Row, need_speakers: bool, mapping: Mapping[str, str]) -> list[str]:
    """Return the normalised column names of `header`, renamed by `mapping`."""
    line, cells = header
    if sum(map(bool, cells)) > MAX_COLUMNS:
        raise UserError(f"{path} has over {MAX_COLUMNS} columns. Keep feature vectors in a separate table.")
    names = [normalise_column(cell) or f"column_{number}" for number, cell in enumerate(cells, start=1)]
    if unknown := sorted(mapping.keys() - set(names)):
        raise UserError(f"--columns: {path} has no column '{unknown[0]}'. {suggest_name(unknown[0], names)}")
    names = [mapping.get(name) or name + "_original" * (name in mapping.values()) for name in names]
    titles: dict[str, str] = {}  # the header's text, by normalised name
    for name, cell in zip(names, cells, strict=True):
        if name in titles and name in _FIELD_COLUMNS + _OPTIONAL_COLUMNS:
            raise UserError(f"{path}, line {line}: the columns '{titles[name]}' and '{cell}' collide. Rename one.")
        titles[name] = cell
    if need_speakers and "speaker" not in titles:
        reason = "Training needs one, to keep the training and held-out speakers disjoint"
        raise UserError(f"{path} has no column named 'speaker', only {', '.join(titles)[:200]}. {reason}.")
    unused = [name for name in titles if name != "patient" or "turns" not in titles]  # it names a speaker of `turns`
    for name, pattern in _COLUMN_SYNONYMS.items():
        if name not in titles and (synonym := next(filter(pattern.fullmatch, unused), None)):
            remedy = f"If it gives the {name}, name it '{name}'"
            print_message(f"warning: {path}: the column '{titles[synonym]}' is only metadata. {remedy}.")
    return names


def _map_cells(names: Sequence[str], cells: Sequence[str], origin: str) -> dict[str, str]:
    """Return the non-missing `cells` by column name. A conflict raises an error only when its column is read."""
    row: dict[str, str] = {}
    for name, cell in zip(names, cells, strict=False):
        is_missing = not cell or (name in _OPTIONAL_COLUMNS and cell.lower() in _MISSING_VALUES)
        if not is_missing and row.setdefault(name, cell) != cell:
            cause = f"two columns are named {name}, and their values differ"
            row[name] = make_invalid_cell(f"{origin}: {cause}. Rename one.")
    return row


def _make_utterance(row: dict[str, str], origin: str, base: str, problem: str, has_audio: bool) -> Utterance:
    columns = {name: cell for name, cell in row.items() if name not in _FIELD_COLUMNS}
    for name in _OPTIONAL_COLUMNS:
        check_cell(row.get(name, ""))
    normalise_special_columns(columns, origin, lambda cell: _resolve_path(cell, base))
    path = row.get("path", "")
    try:
        if not has_audio and "id" not in row:
            raise ValueError("the id is empty")
        if has_audio and (not path or "\0" in path):
            raise ValueError("the path contains a NUL character" if path else "the path is empty")
        (start, end), channel = _parse_span(row), _parse_channel(row.get("channel", ""))
    except ValueError as error:
        start, end, channel, problem = 0.0, None, None, problem or str(error)
    default_id = path or origin.rpartition(", ")[2]
    if start or end is not None:
        default_id += f"@{start:.15g}-{'end' if end is None else format(end, '.15g')}"
    if channel is not None:
        default_id += f"@channel{channel}"
    speaker = unicodedata.normalize("NFC", row.get("speaker", ""))  # composed and decomposed accents are one speaker
    source = AudioSource(path and _resolve_path(path, base)) if has_audio else None
    return Utterance(row.get("id", default_id), source, speaker, start, end, channel, columns, origin, problem)


def _resolve_path(path: str, base: str) -> str:
    location = make_absolute(path, base)
    if "\\" in path and not os.path.lexists(location):  # the sheet was made on Windows
        location = make_absolute(path.replace("\\", "/"), base)
    return _match_unicode_form(location)


def _match_unicode_form(location: str) -> str:
    """Return `location` in the normalisation form that exists on disk: users type NFC, but macOS stores NFD."""
    if location.isascii() or os.path.lexists(location) or "\0" in location:
        return location
    directory, name = os.path.split(location)
    directory = _match_unicode_form(directory)
    candidates = [os.path.join(directory, unicodedata.normalize(form, name)) for form in ("NFC", "NFD")]
    return next(filter(os.path.lexists, candidates), location)


def _parse_span(row: dict[str, str]) -> tuple[float, float | None]:
    start, end = parse_seconds("start", row.get("start", "0")), parse_seconds("end", row.get("end", "-1"))
    if start < 0:
        raise ValueError(f"the start, {row['start']}, is negative")
    if end != -1 and end <= start:
        raise ValueError(f"the end, {row['end']}, is not after the start, {row.get('start', 0)}")
    return start, None if end == -1 else end


def _parse_channel(cell: str) -> int | None:
    if match := re.fullmatch(r"(\d{1,4})(?:\.0+)?", cell):  # pandas writes 1.0 in a column that has missing values
        return int(match[1])
    if cell and cell.lower() not in _CHANNELS:
        raise ValueError(f"the channel is '{cell}', not left, right or a zero-based index")
    return _CHANNELS.get(cell.lower())
