"""Lossless conversion between utterances and a Kaldi data directory.

Fields without a Kaldi table are stored in tables named `utt2.X`, which cannot collide with a column's table.
`utt2.channel` and `utt2.open_end` are read for compatibility with version 0.2.0.

Kaldi's scripts copy wav.scp and segments but drop unknown tables, so these two encode all that determines the
samples: the channel and the unusable marker in the wav.scp value, and an open end in the recording key.
"""

import functools
import hashlib
import json
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from voxmood.data.utterances import AudioSource, Utterance
from voxmood.errors import UserError
from voxmood.formats.kaldi import layout
from voxmood.formats.kaldi.tables import (
    escape_key,
    locate_key,
    make_absolute,
    quote_value,
    read_table,
    split_specifier,
    unquote_value,
)

LISTS_WRITER = "lists"
_HIDDEN_FIELDS = ("id", "speaker", "channel", "origin", "problem", "open_end")
_GENDERS = {"m": "m", "male": "m", "f": "f", "female": "f"}
_OPEN_END_MARKER = "-open_end"
# The end of a channel-selection command. --comment distinguishes it from a user's command; -D disables dither.
_SOX_OUTPUT = "-D --comment voxmood -t wav -e signed -b 16 - remix"
_CHANNEL_COMMAND = re.compile(rf"(?:sox --no-glob|wav-copy) (.+) {_SOX_OUTPUT} ([1-9][0-9]{{0,8}}) \|")
_UNUSABLE_COMMAND = re.compile(r"false voxmood-unusable (.+) \|")


class WavEntry(NamedTuple):
    """A parsed value of wav.scp."""

    audio: str  # a path, `archive:offset` or `command |`
    channel: int | None = None  # zero-based
    usable: bool = True  # False if the utterance has a `problem`, in which case the audio may be the wrong speech


def write_data_dir(directory: Path, utterances: Mapping[str, Utterance]) -> None:
    """Write the tables of `utterances` to `directory`, replacing those of any previous call."""
    layout.replace_tables(directory, LISTS_WRITER, format_data_dir(utterances))


def format_data_dir(utterances: Mapping[str, Utterance]) -> dict[str, bytes]:
    """Return the contents of wav.scp, utt2spk and the other tables of `utterances`, by file name."""
    tables: layout.Tables = defaultdict(dict, _build_audio_tables(utterances) | layout.build_column_tables(utterances))
    # An utterance with an unknown speaker is its own speaker.
    tables["utt2spk"] = {key: escape_key(utterance.speaker) or key for key, utterance in utterances.items()}
    layout.hide_partial_tables(tables)
    speaker_genders = set()
    for key, utterance in utterances.items():
        tables["utt2.id"][key] = quote_value(utterance.id)
        tables["utt2.speaker"][key] = quote_value(utterance.speaker)
        tables["utt2.origin"][key] = quote_value(utterance.origin)
        if utterance.problem:
            tables["utt2.problem"][key] = quote_value(utterance.problem)
        speaker_genders.add((tables["utt2spk"][key], _GENDERS.get(utterance.columns.get("gender", "").lower(), "")))
    spk2gender = dict(speaker_genders)
    if spk2gender and len(spk2gender) == len(speaker_genders) and all(spk2gender.values()):
        tables["spk2gender"] = spk2gender
    return layout.encode_files(layout.format_tables(tables))


def read_data_dir(directory: Path, need_speakers: bool = True) -> dict[str, Utterance]:
    """Return the utterances of `directory` by key, sorted.

    If `need_speakers` is false, utt2spk is optional, and an utterance's error is stored as its `problem`, not raised.
    """
    names = layout.list_tables(directory)
    if not layout.is_data_dir(directory):
        raise UserError(f"{directory} has no wav.scp or utt2spk. Give a Kaldi data directory.")
    if need_speakers and "utt2spk" not in names:
        raise UserError(f"{directory} has no utt2spk. Write one, with a line 'utterance speaker' for each.")

    def read_optional(name: str) -> dict[str, str]:
        return read_table(directory / name) if name in names else {}

    def report_error(name: str, key: str, cause: str) -> str:
        if need_speakers:
            location = locate_key(directory / name, key)
            raise UserError(f"{location}: {cause}. Correct it, or run utils/fix_data_dir.sh to drop it.")
        return cause

    utt2spk, wav_scp, segments = map(read_optional, ("utt2spk", "wav.scp", "segments"))
    has_features = "feats.scp" in names or "utt2kaldi_feats" in names
    if not (wav_scp or has_features or "utt2.id" in names):
        raise UserError(f"{directory} lists no audio. Write wav.scp, with a line 'utterance path' for each.")
    primary_table = next((name for name in ("segments", "wav.scp", "feats.scp") if name in names), "utt2spk")
    keys = sorted({*utt2spk, *(segments or wav_scp or read_optional(primary_table))})
    fields = {name: {k: unquote_value(v) for k, v in read_optional(f"utt2.{name}").items()} for name in _HIDDEN_FIELDS}
    columns = layout.read_columns(directory, names, {key: utt2spk.get(key, key) for key in keys})
    get_source, get_entry = functools.cache(_parse_source), functools.cache(parse_wav_entry)

    utterances = {}
    for key in keys:
        speaker, source, problem = utt2spk.get(key, ""), None, ""
        segment = layout.Segment(key, 0.0, None, None)
        if not speaker:
            report_error(primary_table, key, f"'{key}' has no speaker in utt2spk")
        elif len(speaker.split()) > 1:
            problem = report_error("utt2spk", key, f"the speaker '{speaker}' is more than one word")
        if key in segments:
            try:
                segment = layout.parse_segment(segments[key])
            except ValueError as error:
                problem = report_error("segments", key, str(error))
        elif segments:
            problem = report_error("utt2spk", key, f"'{key}' is not in segments")
        if wav_scp.get(segment.recording):
            entry = get_entry(wav_scp[segment.recording])
            source = get_source(entry.audio)
            if entry.channel is not None:
                segment = segment._replace(channel=entry.channel)
            if not entry.usable:
                problem = "wav.scp marks it as unusable; see utt2.problem in the directory that this was copied from"
        elif wav_scp and not has_features:
            source, table_name = AudioSource(""), "segments" if segments else "utt2spk"
            problem = problem or report_error(table_name, key, f"'{segment.recording}' has no audio in wav.scp")
        channel = fields["channel"].get(key, "")
        if channel and not channel.isdecimal():
            problem, channel = report_error("utt2.channel", key, f"the channel '{channel}' is not 0, 1, ..."), ""
        # An open end means the true end of the audio, which an incorrect header may understate.
        has_open_end = segment.recording.endswith(f"{_OPEN_END_MARKER}{segment.end}")
        utterances[key] = Utterance(
            id=fields["id"].get(key, key),
            source=source,
            speaker=fields["speaker"].get(key, speaker),
            start=segment.start,
            end=None if has_open_end or fields["open_end"].get(key) == str(segment.end) else segment.end,
            channel=int(channel) if channel else segment.channel,
            columns=columns[key],
            origin=fields["origin"].get(key, f"{directory}, utterance {key}"),
            problem=fields["problem"].get(key, problem),
        )
    return utterances


def _build_audio_tables(utterances: Mapping[str, Utterance]) -> layout.Tables:
    """Build wav.scp, and segments if any utterance is only part of a recording."""
    tables: layout.Tables = defaultdict(dict)
    is_segmented = any(utterance.start or utterance.end is not None for utterance in utterances.values())
    get_duration = functools.cache(_read_duration)
    for key, utterance in utterances.items():
        source, channel, start, end = utterance.source, utterance.channel, float(utterance.start), utterance.end
        usable = not utterance.problem
        recording = _make_recording_key(source, channel, usable) if is_segmented and source else key
        if is_segmented:
            if end is None and source and get_duration(source) > start:
                # Kaldi's validator rejects end = -1, so write the header's duration and mark the end as open.
                end = get_duration(source)
                recording += f"{_OPEN_END_MARKER}{end}"
            tables["segments"][key] = f"{recording} {start} {-1 if end is None else float(end)}"
        if source:
            tables["wav.scp"][recording] = _format_wav_entry(WavEntry(_format_source(source), channel, usable))
        elif channel is not None:
            tables["utt2.channel"][key] = str(channel)
    return tables


def _make_recording_key(source: AudioSource, channel: int | None, usable: bool) -> str:
    """Return a key that does not depend on the data directory, so that directories can be combined."""
    stem = "pipe" if source.is_pipe else os.path.splitext(os.path.basename(source.location))[0]
    key = f"{escape_key(stem)}-{hashlib.sha256(os.fsencode(source.location)).hexdigest()[:12]}"
    return key + ("" if channel is None else f"-channel{channel}") + ("" if usable else "-unusable")


def _read_duration(source: AudioSource) -> float:
    """Return the duration in seconds from the audio file's header, or 0 if it is unavailable."""
    if source.is_pipe or not os.path.isfile(source.location):
        return 0.0
    import soundfile

    try:
        return soundfile.info(os.fsencode(source.location)).duration
    except RuntimeError, TypeError:  # soundfile raises TypeError for a .raw file
        return 0.0


def parse_wav_entry(value: str) -> WavEntry:
    """Invert `_format_wav_entry`. A command that does not round-trip exactly is treated as the user's pipe."""
    with suppress(ValueError, IndexError):  # unbalanced quotes, or a missing argument
        if match := _UNUSABLE_COMMAND.fullmatch(value):
            entry = parse_wav_entry(shlex.split(match[1])[0])._replace(usable=False)
        elif match := _CHANNEL_COMMAND.fullmatch(value):
            entry = WavEntry(shlex.split(match[1])[0], int(match[2]) - 1)
        if match and _format_wav_entry(entry) == value:
            return entry
    return WavEntry(value)


def _format_wav_entry(entry: WavEntry) -> str:
    """Format `entry`, with a pipe that selects its channel for Kaldi's programs. voxmood parses but never runs it."""
    value = entry.audio
    if entry.channel is not None:
        needs_kaldi = value.endswith("|") or split_specifier(value)[0] != value  # a pipe, or an archive entry
        argument = shlex.quote(value)
        reader = f"wav-copy {argument} - | sox -t wav -" if needs_kaldi else f"sox --no-glob {argument}"
        value = f"{reader} {_SOX_OUTPUT} {entry.channel + 1} |"
    return value if entry.usable else f"false voxmood-unusable {shlex.quote(value)} |"


def _parse_source(value: str) -> AudioSource:
    if value.endswith("|"):
        return AudioSource(value[:-1].rstrip(), is_pipe=True)
    path = unquote_value(value)
    return AudioSource(path and make_absolute(path))


def _format_source(source: AudioSource) -> str:
    location = source.location
    if source.is_pipe:
        return f"{location} |"
    path, offset, _ = split_specifier(location)
    is_in_archive = offset is not None and os.path.isfile(path) and not os.path.exists(location)
    if location.endswith("|") or (path != location and not is_in_archive):
        return json.dumps(location)  # quoted, so that it is not parsed as a pipe, an offset or a range
    return quote_value(location)
