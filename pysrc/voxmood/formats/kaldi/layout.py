"""The tables of a Kaldi data directory: their names, their key types, and how they store labels and metadata.

Column X is usually the table utt2X. A dot, as in utt2.X, hides a table from Kaldi scripts that cannot read it.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from voxmood.data.columns import normalise_column
from voxmood.data.utterances import Utterance
from voxmood.errors import UserError, format_path, print_message
from voxmood.formats.kaldi.tables import format_table, locate_key, quote_value, read_table, unquote_value
from voxmood.storage.directories import OwnedDirectory

KeyType = Literal["utterance", "speaker", "recording"]
Tables = dict[str, dict[str, str]]  # by file name, without spk2utt, which `format_tables` derives

# Like the audio tables, these must cover every utterance that did not fail. Label tables may be partial.
FEATURE_TABLES = ("feats.scp", "vad.scp", "utt2num_frames", "utt2dur")
# The first MAX_COLUMN_TABLES columns and the _KNOWN_COLUMNS get a table each. The rest share OVERFLOW_TABLE, as JSON.
MAX_COLUMN_TABLES = 100
OVERFLOW_TABLE = "utt2.columns"
_KNOWN_COLUMNS = frozenset(
    {"split", "fold", "bag", "part", "video", "turns", "patient", "visit"}
    | {"age", "gender", "sex", "site", "device", "interviewer"}
)
# Kaldi's utt2X and spk2X tables that describe features and jobs, and are therefore not read as columns.
_RESERVED_SUFFIXES = frozenset({"spk", "utt", "dur", "num_frames", "num_samples", "num_utts", "uniq", "warp"})
# If one of these lacks a key, Kaldi's validator fails and its fix_data_dir.sh drops utterances.
_HIDDEN_NAMES = {"utt2lang": "utt2.lang", "spk2gender": "spk2.gender"}
_KEY_TYPES_BY_NAME: dict[str, KeyType] = {
    **dict.fromkeys(("segments", "text", "feats.scp", "vad.scp", "cuts.scp", "failed", "quality"), "utterance"),
    "cmvn.scp": "speaker",
    "wav.scp": "recording",
}
_KEY_TYPES_BY_PREFIX: dict[str, KeyType] = {"utt": "utterance", "spk": "speaker", "reco": "recording"}


class Segment(NamedTuple):
    recording: str
    start: float  # seconds
    end: float | None
    channel: int | None


def parse_segment(value: str) -> Segment:
    """Parse a value of `segments` as extract-segments does. Raise ValueError if it is invalid."""
    try:
        recording, start_text, end_text, *extra_fields = value.split()
        start, end = float(start_text.replace(",", ".")), float(end_text.replace(",", "."))
        (channel,) = [int(field) for field in extra_fields] or [-1]
    except ValueError:
        raise ValueError(f"'{value}' is not 'recording start end', in seconds") from None
    if not (0 <= start < math.inf and (end == -1 or start < end < math.inf)):
        raise ValueError(f"the segment runs from {start_text} to {end_text}, but must have 0 <= start < end")
    return Segment(recording, start, None if end == -1 else end, channel if channel >= 0 else None)


def get_key_type(name: str) -> KeyType | None:
    """Return what the table `name` is keyed by, or None if it is not a table, such as utt2spk.bak or utt2spk~."""
    prefix, _, suffix = name.partition("2")
    if suffix and prefix in _KEY_TYPES_BY_PREFIX and "." not in suffix[1:] and not suffix.endswith("~"):
        return _KEY_TYPES_BY_PREFIX[prefix]
    return _KEY_TYPES_BY_NAME.get(name)


def list_tables(directory: Path) -> list[str]:
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory. Give a data directory, which contains wav.scp and utt2spk.")
    return sorted(path.name for path in directory.iterdir() if get_key_type(path.name) and not path.is_dir())


def is_data_dir(directory: Path) -> bool:
    return any((directory / name).is_file() for name in ("wav.scp", "utt2spk", "feats.scp"))


def group_by_speaker(utt2spk: Mapping[str, str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for key in sorted(utt2spk):
        groups.setdefault(utt2spk[key], []).append(key)
    return groups


def format_tables(tables: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Return the text of each table by file name, including spk2utt, which is derived from utt2spk."""
    spk2utt = {speaker: " ".join(keys) for speaker, keys in group_by_speaker(tables["utt2spk"]).items()}
    return {name: format_table(table) for name, table in {**tables, "spk2utt": spk2utt}.items()}


def encode_files(texts: Mapping[str, str]) -> dict[str, bytes]:
    return {name: text.encode() for name, text in texts.items()}


def replace_tables(directory: Path, writer: str, files: Mapping[str, bytes], outdated: Iterable[str] = ()) -> None:
    """Write `files` to `directory`. Delete `writer`'s other files, and the `outdated` ones whoever wrote them.

    A directory that `writer` has not written before must contain no tables, since they would mix with `files`.
    """
    output = OwnedDirectory(directory, writer)
    if not output.has_written and (existing := sorted(path for path in directory.glob("*") if get_key_type(path.name))):
        cause = f"contains tables that were not written by this step, such as {format_path(existing[0])}"
        raise UserError(f"{format_path(directory)} {cause}. Choose another directory, or remove this one.")
    obsolete = {*outdated, *(output.record.keys() - files.keys())}
    output.check_replaceable({name: content for name, content in files.items() if name not in obsolete})
    output.remove_outdated(obsolete)
    output.replace_files(files)


def build_column_tables(utterances: Mapping[str, Utterance]) -> Tables:
    columns = dict.fromkeys(column for utterance in utterances.values() for column in utterance.columns)
    table_names = {
        column: f"utt2.{column}" if column in _RESERVED_SUFFIXES else f"utt2{column}"
        for index, column in enumerate(columns)
        if index < MAX_COLUMN_TABLES or column in _KNOWN_COLUMNS or column.startswith("kaldi_")
    }
    tables: Tables = defaultdict(dict)
    for key, utterance in utterances.items():
        for column, value in utterance.columns.items():
            if column in table_names:
                tables[table_names[column]][key] = quote_value(value)
        if overflow := {column: value for column, value in utterance.columns.items() if column not in table_names}:
            tables[OVERFLOW_TABLE][key] = json.dumps(overflow)
    return tables


def hide_partial_tables(tables: Tables) -> None:
    """Rename, in place, the tables that Kaldi accepts only if they cover all of utt2spk."""
    for name, hidden_name in _HIDDEN_NAMES.items():
        required_keys = set(tables["utt2spk"].values() if name.startswith("spk") else tables["utt2spk"])
        if table := tables.pop(hidden_name, {}) | tables.pop(name, {}):
            tables[name if table.keys() == required_keys else hidden_name] = table


def parse_overflow_columns(value: str) -> dict[str, str]:
    """Parse a value of utt2.columns into cells by column. Raise ValueError if it is invalid."""
    with suppress(ValueError, RecursionError):
        cells = json.loads(value)
        if isinstance(cells, dict) and all(isinstance(cell, str) for cell in cells.values()):
            return cells
    raise ValueError('the value is not a JSON object of strings, like {"bdi": "12"}')


def read_columns(directory: Path, names: list[str], utt2spk: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Return each utterance's columns. `names` is sorted, so utt2X overrides utt2.columns, which overrides spk2X."""
    columns: dict[str, dict[str, str]] = {key: {} for key in utt2spk}
    for name in filter(_is_column_table, names):
        path, (prefix, _, suffix) = directory / name, name.partition("2")
        column, table = normalise_column(suffix), read_table(path)
        lookup_keys = utt2spk if prefix == "spk" else {key: key for key in utt2spk}
        for key, lookup_key in lookup_keys.items():
            if (value := table.get(lookup_key)) and name != OVERFLOW_TABLE:
                columns[key][column] = unquote_value(value)
            elif value:
                try:
                    columns[key].update(parse_overflow_columns(value))
                except ValueError as error:
                    raise UserError(f"{locate_key(path, key)}: {error}. Correct or remove the line.") from None
        if unknown := table.keys() - lookup_keys.values():
            cause = f"{len(unknown)} of its keys, such as '{min(unknown)}', are not in utt2spk and are ignored"
            print_message(f"warning: {path}: {cause}.")
    return columns


def _is_column_table(name: str) -> bool:
    prefix, _, suffix = name.partition("2")
    if prefix not in ("utt", "spk"):
        return False
    if suffix.startswith("."):
        return suffix[1:] in _RESERVED_SUFFIXES or name in (OVERFLOW_TABLE, *_HIDDEN_NAMES.values())
    return suffix not in _RESERVED_SUFFIXES
