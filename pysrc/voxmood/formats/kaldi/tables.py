"""Kaldi's line-oriented text formats: `key value` tables, their keys and scp specifiers, and option files."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from voxmood.data.utterances import Utterance
from voxmood.errors import UserError
from voxmood.storage.files import read_text, write_text

_SPECIFIER = re.compile(r"(.*?)(?::([0-9]+))?(?:\[([0-9:, ]*:[0-9:, ]*)\])?", re.DOTALL)
_UNSAFE_CHARACTER = re.compile(r"[^,-<>-~]")  # the escape character '=', and all but printable ASCII above '+'
_OPTION = re.compile(r"--(?P<name>\w[\w-]*)(?:\s*=\s*(?P<value>.*))?")


def read_table_lines(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield (line number, key, value) for each non-blank line."""
    for line_number, line in enumerate(read_text(path).split("\n"), start=1):
        # Concatenating files leaves their byte-order marks at the start of lines.
        if fields := line.removeprefix("\ufeff").split(None, 1):
            yield line_number, fields[0], fields[1].rstrip() if len(fields) > 1 else ""


def read_table(path: Path) -> dict[str, str]:
    """Return the values by key, in file order. Duplicate keys are an error."""
    table: dict[str, str] = {}
    for line_number, key, value in read_table_lines(path):
        if key in table:
            location = f"{locate_key(path, key)} and line {line_number}"
            raise UserError(f"{location} have the same key, '{key}'. Remove or rename one.")
        table[key] = value
    return table


def locate_key(path: Path, key: str) -> str:
    """Reread `path` and return "path, line N" for the first occurrence of `key`, to prefix an error message."""
    return next((f"{path}, line {line}" for line, line_key, _ in read_table_lines(path) if line_key == key), str(path))


def format_table(table: Mapping[str, object]) -> str:
    """Format one line per key, sorted by code point. That is UTF-8 byte order, so it matches `LC_ALL=C sort`."""
    lines = (f"{key} {table[key]}".replace("\n", " ").replace("\r", " ").rstrip() for key in sorted(table))
    return "".join(f"{line}\n" for line in lines).encode("utf-8", "backslashreplace").decode()


def write_table(path: Path, mapping: Mapping[str, object]) -> None:
    """Write `mapping` atomically. A line break in a value becomes a space; use `quote_value` to preserve it."""
    write_text(path, format_table(mapping))


def quote_value(value: str) -> str:
    """Return `value` unchanged if it round-trips through a table, and as a JSON string otherwise."""
    round_trips = value and value.isprintable() and value == value.strip() and value[0] != '"'
    return value if round_trips else json.dumps(value)


def unquote_value(value: str) -> str:
    if value.startswith('"'):
        with suppress(ValueError):
            return json.loads(value)
    return value


def split_specifier(specifier: str) -> tuple[str, int | None, str | None]:
    """Split an scp value, `path:offset[ranges]`, into its three parts. `path` may be a pipe, `command |`."""
    path, colon, offset = specifier.rpartition(":")
    if colon and offset.isascii() and offset.isdigit():  # the common case, ten times faster than the regex
        return path, int(offset), None
    match = _SPECIFIER.fullmatch(specifier)
    assert match is not None  # every group is optional
    return match[1], int(match[2]) if match[2] else None, match[3]


def get_archive_path(specifier: str) -> str:
    return split_specifier(specifier)[0]


def make_absolute(path: str, base: str = "") -> str:
    """Join `path` to `base` or the working directory. `..` is preserved, since a symbolic link may precede it."""
    joined = os.path.join(base or os.getcwd(), os.path.expanduser(path))
    return joined if "/../" in joined else os.path.normpath(joined)


def make_specifier_absolute(specifier: str) -> str:
    """Make the path in `specifier` absolute. A pipe is returned unchanged."""
    path = get_archive_path(specifier)
    return specifier if path.endswith("|") else make_absolute(path) + specifier[len(path) :]


def escape_key(name: str) -> str:
    """Encode `name` injectively as a Kaldi key. Unsafe bytes become `=XX`, such as `=20` for a space."""
    return _UNSAFE_CHARACTER.sub(_escape_character, name)


def _escape_character(match: re.Match[str]) -> str:
    character = match[0]
    if not character.isascii() and character.isprintable():
        return character
    return "".join(f"={byte:02X}" for byte in character.encode("utf-8", "surrogatepass"))


def assign_keys(utterances: Iterable[Utterance]) -> dict[str, Utterance]:
    """Return `utterances` by Kaldi key, sorted. The keys are independent of the input order.

    Kaldi requires that sorting by key also sorts by speaker, which holds if each key lies between its speaker's key
    and the next speaker's. `speaker-id` usually does, but not for the speakers `p1` and `p1-0`. `speaker+id` always
    does, because `escape_key` leaves no character that sorts at or below `+`.
    """
    by_name: dict[str, Utterance] = {}
    for utterance in utterances:
        name = escape_key(utterance.id)
        if name in by_name:
            origins = " and ".join(filter(None, (by_name[name].origin, utterance.origin))) or "two utterances"
            raise UserError(f"{origins} have the same id, '{utterance.id}'. Remove or rename one.")
        by_name[name] = utterance

    speakers = {escape_key(utterance.speaker) for utterance in by_name.values() if utterance.speaker}
    by_key = {
        f"{name}=" if name in speakers or not name else name: utterance  # no escaped name ends in '='
        for name, utterance in by_name.items()
        if not utterance.speaker
    }
    next_speaker = dict(pairwise(sorted([*speakers, *by_key])))
    for name, utterance in by_name.items():
        if speaker := escape_key(utterance.speaker):
            candidates = [name] if name.startswith(speaker) else []
            if f"{speaker}-{name}" not in by_name:
                candidates.append(f"{speaker}-{name}")
            upper_bound = next_speaker.get(speaker)
            key = next((key for key in candidates if upper_bound is None or key < upper_bound), f"{speaker}+{name}")
            by_key[key] = utterance
    return {key: by_key[key] for key in sorted(by_key)}


def read_conf(path: Path) -> dict[str, str]:
    """Read an option file such as conf/mfcc.conf: one `--name=value` per line, with `#` comments.

    Names are returned in lower case with hyphens. As in Kaldi, a bare flag is true and the last occurrence wins.
    """
    values = {}
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if not (text := line.partition("#")[0].strip()):
            continue
        match = _OPTION.fullmatch(text)
        if not match or re.search(r"\s--\w", text):
            raise UserError(
                f"{path}, line {line_number}: cannot read {text[:60]!r}. "
                "Write one option per line, like --num-ceps=20, and start comments with #."
            )
        values[match["name"].lower().replace("_", "-")] = "true" if match["value"] is None else match["value"]
    return values
