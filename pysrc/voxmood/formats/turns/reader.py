"""Read speaker turns from a file of any supported format. RTTM and tables are parsed here."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from voxmood.data.columns import normalise_column, parse_number
from voxmood.data.turns import Turn
from voxmood.errors import UserError
from voxmood.formats import spreadsheets
from voxmood.formats.spreadsheets import DELIMITERS, WORKBOOK_SUFFIXES, Row, parse_delimited, read_workbook
from voxmood.formats.turns.textgrid import CHRONOLOGICAL_HEADER, parse_textgrid
from voxmood.formats.turns.tiers import extract_speaker_turns
from voxmood.formats.turns.times import parse_turn
from voxmood.formats.turns.transcripts import parse_chat, parse_elan_export
from voxmood.formats.turns.webvtt import parse_webvtt
from voxmood.storage.files import read_text_any_encoding

type TurnsByRecording = dict[str, list[Turn]]

MAX_BYTES = 100_000_000
_COLUMN_PATTERNS = (
    re.compile(r"(start|begin|onset|tmin)(_?time)?(_(s|sec|seconds))?"),
    re.compile(r"(end|stop|offset|tmax)(_?time)?(_(s|sec|seconds))?"),
    re.compile(r"(speaker|spk)(_?(id|name))?|role|tier"),
)

_RECORDING_COLUMN = re.compile(r"(audio|wav|recording|file|path|uri)(_?(file|path))?(_?(id|name))?")


def read_turn_file(path: Path) -> TurnsByRecording:
    """Return the turns by recording, whose name is "" unless the file gives it. The content determines the format.

    Each turn's `role` is the speaker name as written in the file.
    """
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} exceeds the limit of {MAX_BYTES // 10**6} MB for a turn file. Check the path.")
    if path.suffix.lower() in WORKBOOK_SUFFIXES + spreadsheets.UNSUPPORTED_WORKBOOK_SUFFIXES:
        return _parse_tables(path, read_workbook(path).values())
    text = re.sub("\r\n?", "\n", read_text_any_encoding(path))
    if "ooTextFile" in text[:100] or CHRONOLOGICAL_HEADER in text[:100]:
        return {"": extract_speaker_turns(parse_textgrid(path, text))}
    if text.lstrip().startswith("WEBVTT"):
        return {"": parse_webvtt(path, text)}
    if re.search("^@Begin", text, re.MULTILINE):
        return {"": parse_chat(path, text)}
    if re.search(r"^[ \t]*SPEAKER([ \t]+\S+){2,}?[ \t]+\.?\d", text, re.MULTILINE):
        return _parse_rttm(path, text)
    if tiers := parse_elan_export(path, text):
        return {"": extract_speaker_turns(tiers)}
    return _parse_tables(path, (list(parse_delimited(text, mark, path, strict=False)) for mark in DELIMITERS))


def _parse_rttm(path: Path, text: str) -> TurnsByRecording:
    turns = defaultdict(list)
    for line_number, line in enumerate(text.split("\n"), 1):
        if (fields := line.split())[:1] == ["SPEAKER"]:
            location = f"{path}, line {line_number}"
            if len(fields) < 8:
                raise UserError(f"{location}: the line has {len(fields)} fields. In RTTM, the speaker must be field 8.")
            # A name with spaces shifts the fields, so find the first <NA> that follows the duration.
            ends = (i for i in range(5, len(fields)) if fields[i] == "<NA>" and parse_number(fields[i - 1]) is not None)
            end = next(ends, 5) if fields[5:7].count("<NA>") < 2 and fields.count("<NA>") > 2 else 5
            speaker = " ".join(field for field in fields[end + 2 : max(end + 3, len(fields) - 2)] if field != "<NA>")
            turn = parse_turn(location, fields[end - 2], fields[end - 1], speaker, is_duration=True)
            turns[" ".join(fields[1 : end - 3])].append(turn)
    return dict(turns)


def _parse_tables(path: Path, tables: Iterable[list[Row]]) -> TurnsByRecording:
    """Parse the first of `tables` that has a start, end and speaker header in its first 20 rows."""
    for (_, header), *rows in (table[offset:] for table in tables for offset in range(min(len(table), 20))):
        names, turns = list(map(normalise_column, header)), defaultdict(list)
        matches = [[i for i, name in enumerate(names) if pattern.fullmatch(name)] for pattern in _COLUMN_PATTERNS]
        if all(matches):
            start, end, speaker = (indices[0] for indices in matches)
            recording = next((i for i, name in enumerate(names) if _RECORDING_COLUMN.fullmatch(name)), None)
            recording_name = ""
            for line, cells in ((line, cells + [""] * len(header)) for line, cells in rows if cells != header):
                # A spreadsheet may name the recording on its first row only.
                recording_name = (recording is not None and cells[recording]) or recording_name
                turns[recording_name].append(
                    parse_turn(f"{path}, line {line}", cells[start], cells[end], cells[speaker])
                )
            return dict(turns) or {"": []}
    raise UserError(
        f"{path} is not a turn file. Give an RTTM, a TextGrid, a WebVTT or CHAT file, ELAN's tab-delimited export, or "
        "a table with the columns start, end and speaker."
    )
