"""Match a table of ratings that has no paths, such as a REDCap export, to recordings by a path pattern."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

from voxmood.corpora.directory import MEDIA_SUFFIXES
from voxmood.data.columns import Label, make_invalid_cell, normalise_column, normalise_label, parse_number
from voxmood.errors import UserError, print_message, suggest_name
from voxmood.options import option

type SheetRow = tuple[str, dict[str, str]]  # the row's origin, and its cells by column
NO_RECORDING = "no recording matches this row"
_PLACEHOLDER = re.compile(r"\{([^{}/]*)\}")
_ARM = re.compile(r"(.+?)[ _]\(?arm[ _]\d+.*", re.IGNORECASE)  # REDCap's `baseline_arm_1`, or `Baseline (Arm 1: ...)`


@dataclass(frozen=True)
class ExportOptions:
    audio: Annotated[str, option("path pattern for a sheet with no paths: 'audio/{speaker}/{visit}/*.wav'")] = ""
    columns: Annotated[tuple[str, ...], option("the sheet's names for columns: speaker=record_id,visit=event")] = ()


def parse_column_mapping(assignments: Sequence[str]) -> dict[str, str]:
    """Parse the `assignments` of --columns into a mapping from the sheet's column names to the standard names."""
    mapping = {}
    for assignment in assignments:
        standard_name, _, sheet_name = map(normalise_column, assignment.partition("="))
        if not (standard_name and sheet_name):
            raise UserError(f"--columns {assignment}: expected NAME=SHEET_COLUMN, such as speaker=record_id.")
        mapping[sheet_name] = standard_name
    return mapping


def match_recordings(rows: Sequence[SheetRow], columns: Sequence[str], pattern: str, base: str) -> list[SheetRow]:
    """Full-outer-join `rows` with the files that match `pattern`, on its placeholders. A matched file adds `path`."""
    keys = list(dict.fromkeys(map(normalise_column, _PLACEHOLDER.findall(pattern))))
    if "speaker" not in keys:
        raise UserError(f"--audio {pattern}: the placeholder {{speaker}} is missing. Add it, and quote the pattern.")
    if unknown := [key for key in keys if key not in columns]:
        remedy = f"Name it with --columns {unknown[0]}=SHEET_COLUMN. {suggest_name(unknown[0], columns)}"
        raise UserError(f"--audio: the sheet has no column '{unknown[0]}'. {remedy}")
    files = _find_recordings(pattern, keys, base)
    matchers = {key: _NameMatcher(key, (values[index] for values in files)) for index, key in enumerate(keys)}

    merged: dict[tuple[str, ...], SheetRow] = {}
    speaker_cells: dict[str, str] = {}  # by the speaker's name on disk
    for origin, cells in rows:
        key_cells = {key: matchers[key].match_cell(cells.get(key, ""), origin) for key in keys}
        speaker, speaker_cell = key_cells["speaker"], cells.get("speaker", "")
        if speaker_cells.setdefault(speaker, speaker_cell) != speaker_cell:
            cause = f"both '{speaker_cells[speaker]}' and '{speaker_cell}' could be '{speaker}' on disk"
            raise UserError(f"{origin}: {cause}. Use the exact names on disk.")
        # REDCap exports each form of a visit as a separate row.
        first_origin, merged_cells = merged.setdefault(tuple(key_cells.values()), (origin, {}))
        for name, cell in (cells | key_cells).items():
            if merged_cells.setdefault(name, cell) != cell:
                cause = f"{name} is '{cell}', but '{merged_cells[name]}' on {first_origin.rpartition(', ')[2]}"
                merged_cells[name] = make_invalid_cell(f"{origin}: {cause}, for the same recording. Keep one.")

    joined = []
    for values, (origin, cells) in merged.items():
        if values in files:
            joined += [(origin, cells | {"path": path}) for path in files.pop(values)]
        else:
            print_message(f"  No recording: {origin} ({', '.join(values)})")
            joined.append((origin, cells | {"id": "/".join(values)}))
    for values, paths in files.items():
        for path in paths:
            print_message(f"  No rating: {path}")
            joined.append((path, dict(zip(keys, values, strict=True)) | {"path": path}))
    return joined


def _find_recordings(pattern: str, keys: Sequence[str], base: str) -> dict[tuple[str, ...], list[str]]:
    """Group the files matching `pattern` by their values of `keys`. Search `base`, else the working directory."""
    pattern, regex, groups = os.path.expanduser(pattern), "", set()
    for index, token in enumerate(_PLACEHOLDER.split(pattern)):
        if index % 2:
            group = f"g{keys.index(normalise_column(token))}"
            regex += f"(?P={group})" if group in groups else f"(?P<{group}>[^/]+?)"
            groups.add(group)
        else:
            regex += re.escape(token).replace(r"\*\*/", "(?:.*/)?").replace(r"\*", "[^/]*").replace(r"\?", "[^/]")
    # Recorders write both .WAV and .wav, so the glob accepts any suffix and the regex checks it case-insensitively.
    glob_pattern = re.sub(r"\.\w+$", ".*", _PLACEHOLDER.sub("*", pattern.replace("[", "[[]")))
    files = defaultdict(list)
    for root in (base, os.getcwd()):
        for path in sorted(glob.glob(glob_pattern, root_dir=root, recursive=True)):
            if os.path.splitext(path)[1].lower() in MEDIA_SUFFIXES and (match := re.fullmatch(regex, path, re.I)):
                values = tuple(match[f"g{index}"] for index in range(len(keys)))
                files[values].append(path if root == base else os.path.join(root, path))
        if files:
            return files
    raise UserError(f"--audio: no recording matches {pattern} in {base} or the working directory. Check the pattern.")


class _NameMatcher:
    """Match cells of `column` to `names` on disk: exactly, or else ignoring case, zeros, spaces and REDCap's arm."""

    def __init__(self, column: str, names: Iterable[str]) -> None:
        self._column, self._names = column, set(names)
        self._variants: dict[Label, list[str]] = defaultdict(list)
        for name in sorted(self._names):
            self._variants[_normalise_name(name)].append(name)

    def match_cell(self, cell: str, origin: str) -> str:
        if cell in self._names:
            return cell
        event = match[1] if (match := _ARM.fullmatch(cell)) else cell
        names = self._variants.get(_normalise_name(cell)) or self._variants.get(_normalise_name(event)) or [event]
        if len(names) > 1:
            raise UserError(f"{origin}: {self._column} '{cell}' could be {' or '.join(names)} on disk. Choose one.")
        return names[0]


def _normalise_name(name: str) -> Label:
    return normalise_label(name) if parse_number(name) is not None else normalise_column(name)
