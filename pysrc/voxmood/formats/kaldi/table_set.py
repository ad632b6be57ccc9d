"""Validate, repair, subset, split and combine Kaldi data directories, as sets of unparsed tables."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from voxmood.errors import UserError, print_message
from voxmood.formats.kaldi import layout
from voxmood.formats.kaldi.layout import FEATURE_TABLES, Tables
from voxmood.formats.kaldi.tables import format_table, read_table_lines
from voxmood.options import parse_finite_float
from voxmood.storage.files import read_text

_SETTINGS_FILES = ("frame_shift", "front_end.json")
_AUDIO_TABLES = ("wav.scp", "segments", "utt2.open_end")
_FRONT_END_TABLES = (*FEATURE_TABLES, "cmvn.scp", "cuts.scp", "failed", "quality")
FEATURE_FILES = (*_FRONT_END_TABLES, *_SETTINGS_FILES)


@dataclass
class ValidationResult:
    tables: Tables = field(default_factory=dict)  # after repair
    format_errors: list[str] = field(default_factory=list)  # repaired without losing data
    data_errors: list[str] = field(default_factory=list)  # repaired by dropping entries
    dropped: dict[str, str] = field(default_factory=dict)  # utterance key -> reason


def summarise_keys(keys: Collection[str]) -> str:
    examples = ", ".join(f"'{key}'" for key in sorted(keys)[:3])
    return examples if len(keys) <= 3 else f"{examples} and {len(keys) - 3} more"


def _get_table_keys(tables: Tables, name: str, utterance_keys: list[str]) -> list[str]:
    """Map each of `utterance_keys` to its key in the table `name`: its speaker, its recording or itself."""
    key_type = layout.get_key_type(name)
    if key_type == "recording" and (segments := tables.get("segments")):
        return [segments.get(key, key).split()[0] for key in utterance_keys]
    return [tables["utt2spk"][key] for key in utterance_keys] if key_type == "speaker" else utterance_keys


def select_utterances(tables: Tables, keys: list[str]) -> Tables:
    """Restrict `tables` to the utterances in `keys`, with their speakers and recordings."""
    return {
        name: {key: table[key] for key in _get_table_keys(tables, name, keys) if key in table}
        for name, table in tables.items()
    }


def partition_groups(groups: list[list[str]], part_count: int) -> list[list[str]]:
    """Concatenate consecutive `groups` into `part_count` non-empty parts of nearly equal size, greedily."""
    offsets = [0, *accumulate(map(len, groups))]
    parts, start = [], 0
    for remaining_parts in range(part_count, 0, -1):
        target = offsets[start] + (offsets[-1] - offsets[start]) / remaining_parts
        end = start + 1
        while end < len(groups) - remaining_parts + 1 and offsets[end + 1] - target <= target - offsets[end]:
            end += 1
        parts.append([key for group in groups[start:end] for key in group])
        start = end
    return parts


def read_settings(directory: Path) -> dict[str, str]:
    return {name: read_text(directory / name) for name in _SETTINGS_FILES if (directory / name).exists()}


def write_copy(directory: Path, tables: Tables, settings: Mapping[str, str]) -> None:
    """Write a new data directory, or replace a previous copy and delete the features computed in it since."""
    files = layout.encode_files({**layout.format_tables(tables), **settings})
    layout.replace_tables(directory, "copy", files, outdated=FEATURE_FILES)


def combine_tables(sources: Mapping[Path, Tables]) -> tuple[Tables, dict[str, str]]:
    """Return the tables and settings of the union of the data directories in `sources`."""
    missing_from = {
        name: next((directory for directory, tables in sources.items() if name not in tables), None)
        for name in ("wav.scp", *FEATURE_TABLES)
    }
    no_audio, no_features = missing_from["wav.scp"], missing_from["feats.scp"]
    if no_audio and no_features:
        raise UserError(f"{no_audio} has no wav.scp and {no_features} has no feats.scp. All must share one of the two.")
    present = {name for tables in sources.values() for name in tables}
    excluded = {name for name, directory in missing_from.items() if directory}
    excluded.update(_FRONT_END_TABLES if no_features else (), _AUDIO_TABLES if no_audio else ())
    excluded.add("cmvn.scp")  # a speaker's statistics cover the utterances of only one directory
    settings = {} if no_features else _read_common_settings(list(sources))

    combined: Tables = {name: {} for name in sorted(present - excluded, key=lambda name: name != "utt2spk")}
    for directory, tables in sources.items():
        if "segments" in combined and "segments" not in tables:
            durations = tables.get("utt2dur", {})
            tables = {**tables, "segments": {key: f"{key} 0 {durations.get(key, -1)}" for key in tables["utt2spk"]}}
        for name, table in combined.items():
            for key, value in tables.get(name, {}).items():
                if key in table and (name == "utt2spk" or table[key] != value):
                    first = next(source for source in sources if key in sources[source].get(name, ())) / name
                    conflict = "both have" if name == "utt2spk" else "disagree on"
                    raise UserError(f"{first} and {directory / name} {conflict} '{key}'. Rename or remove it in one.")
                table[key] = value
    layout.hide_partial_tables(combined)
    if omitted := sorted(excluded & present):
        print_message(f"omitted tables that do not cover every utterance: {', '.join(omitted)}")
    return combined, settings


def _read_common_settings(directories: list[Path]) -> dict[str, str]:
    def parse_settings(directory: Path) -> tuple[float, object]:
        settings = read_settings(directory)
        try:
            return float(settings.get("frame_shift", 0.01)), json.loads(settings.get("front_end.json", "null"))
        except ValueError:
            raise UserError(f"{directory}: {' or '.join(settings)} is corrupt. Recompute its features.") from None

    for directory in directories[1:]:
        if parse_settings(directory) != parse_settings(directories[0]):
            raise UserError(
                f"the features of {directories[0]} and {directory} come from different front ends (see frame_shift "
                "and front_end.json). Run steps/make_mfcc.sh on both with one configuration."
            )
    return read_settings(directories[0])


def read_valid_tables(directory: Path) -> Tables:
    """Read the tables of `directory` for copying. Raise UserError if repairing them would drop entries."""
    result = validate_tables(directory)
    if result.data_errors:
        raise UserError(f"{directory}: {result.data_errors[0]}. Run utils/validate_data_dir.sh to list every error.")
    if not result.tables["utt2spk"]:
        raise UserError(f"{directory} lists no utterances. Add them to its wav.scp and utt2spk.")
    return result.tables


def validate_tables(directory: Path, check_features: bool = True) -> ValidationResult:
    """Collect every error in the tables of `directory`, and repair the tables in memory."""
    result = ValidationResult()
    tables = {name: _read_valid_entries(directory / name, result) for name in layout.list_tables(directory)}
    spk2utt = tables.pop("spk2utt", None)
    if "utt2spk" not in tables:
        if not spk2utt:
            raise UserError(f"{directory} has no utt2spk. Write one, with a line 'utterance speaker' for each.")
        result.format_errors.append("utt2spk is missing")
        tables["utt2spk"] = {key: speaker for speaker, keys in spk2utt.items() for key in keys.split()}
    if tables.keys().isdisjoint(("wav.scp", "feats.scp", "utt2kaldi_feats")):
        raise UserError(f"{directory} lists no audio. Write wav.scp, with a line 'utterance path' for each.")
    if spk2utt is None:
        result.format_errors.append("spk2utt is missing")
    elif format_table(spk2utt) != layout.format_tables({"utt2spk": tables["utt2spk"]})["spk2utt"]:
        result.format_errors.append("spk2utt is not the inverse of utt2spk")

    utterance_keys = list(tables["utt2spk"])
    for name, table in tables.items():
        if orphans := table.keys() - _get_table_keys(tables, name, utterance_keys):
            result.data_errors.append(f"{name} has {summarise_keys(orphans)}, which no utterance in utt2spk refers to")
    for name in ("segments", "wav.scp", *(FEATURE_TABLES if check_features else ())):
        if name in tables:
            exempt = {*result.dropped, *(tables.get("failed", ()) if name in FEATURE_TABLES else ())}
            key_pairs = zip(utterance_keys, _get_table_keys(tables, name, utterance_keys), strict=True)
            if missing := [key for key, table_key in key_pairs if table_key not in tables[name] and key not in exempt]:
                result.data_errors.append(f"{name} has no usable line for {summarise_keys(missing)}")
                result.dropped.update(dict.fromkeys(missing, f"no usable line in {name}"))
    result.tables = select_utterances(tables, [key for key in utterance_keys if key not in result.dropped])
    return result


def _read_valid_entries(path: Path, result: ValidationResult) -> dict[str, str]:
    """Return the valid entries of a table, and add its errors to `result`. A key with conflicting values is invalid."""
    table: dict[str, str] = {}
    first_lines: dict[str, int] = {}
    invalid_keys, errors = set(), []
    for line_number, key, value in read_table_lines(path):
        error = _get_value_error(path.name, value)
        if table.setdefault(key, value) != value:
            error = f"the value conflicts with line {first_lines[key]}"
        first_lines.setdefault(key, line_number)
        if error:
            errors.append(f"{path.name}, line {line_number}, '{key}': {error}")
            invalid_keys.add(key)
    if path.read_bytes() != format_table(table).encode() and not errors:
        result.format_errors += _find_format_errors(path)
    if path.name == "spk2utt":  # regenerated from utt2spk, so nothing is lost
        result.format_errors += errors[:1]
    else:
        result.data_errors += errors
    if path.name == "utt2spk":
        result.dropped.update(dict.fromkeys(invalid_keys, "no usable line in utt2spk"))
    return {key: value for key, value in table.items() if key not in invalid_keys}


def _find_format_errors(path: Path) -> list[str]:
    """Return one message for each type of deviation from Kaldi's table format, with its first line number."""
    first_lines: dict[str, int] = {}
    seen_keys, previous_key = set(), ""
    for line_number, line_bytes in enumerate(path.read_bytes().splitlines(keepends=True), start=1):
        line = line_bytes.decode(errors="replace")
        text = line.removeprefix("\ufeff").rstrip("\r\n")
        fields = text.rstrip().split(None, 1)
        key = fields[0] if fields else ""
        causes = {
            "has a byte-order mark": line.startswith("\ufeff"),
            "has a carriage return (CRLF)": "\r" in line,
            "has no final newline": not line.endswith(("\r", "\n")),
            "has a blank line": not key,
            "has a tab or extra spaces": key and text != " ".join(fields),
            "has a duplicate line": key and key in seen_keys,
            "is unsorted": key and key not in seen_keys and key < previous_key,
        }
        for cause, applies in causes.items():
            if applies:
                first_lines.setdefault(cause, line_number)
        seen_keys.add(key)
        previous_key = key or previous_key
    errors = [f"{path.name} {cause}, at line {line_number}" for cause, line_number in first_lines.items()]
    return errors or [f"{path.name} is not plain UTF-8"]


def _get_value_error(name: str, value: str) -> str:
    """Return why `value` is invalid in the table `name`, or "" if it is valid."""
    if not value:
        return "" if name == "text" else "the value is empty"
    if name == "utt2spk" and len(value.split()) > 1:
        return f"the speaker '{value}' is more than one word"
    if name == "spk2gender" and value not in ("m", "f"):
        return f"the gender is '{value}', not m or f (utt2gender accepts any value)"
    if name in ("utt2dur", "reco2dur", "utt2num_frames") and not parse_finite_float(value) > 0:
        return f"'{value}' is not a positive number"
    try:
        if name == "segments":
            layout.parse_segment(value)
        elif name == layout.OVERFLOW_TABLE:
            layout.parse_overflow_columns(value)
    except ValueError as error:
        return str(error)
    return ""
