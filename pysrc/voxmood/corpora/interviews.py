"""Select the patient's speech in each utterance: from its `turns` column, or else by enabling diarisation."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from voxmood.corpora.directory import read_directory
from voxmood.data.turns import (
    INTERVIEWER,
    NOISE,
    PATIENT,
    DiarizationMode,
    InterviewOptions,
    Turn,
    find_exclusive_spans,
    round_turns,
)
from voxmood.data.utterances import Utterance
from voxmood.errors import UserError
from voxmood.formats.kaldi.tables import make_absolute
from voxmood.formats.turns.reader import read_turn_file

TURNS_COLUMN = "turns"
TURN_FILE_SUFFIXES = (".rttm", ".textgrid", ".vtt", ".cha")
MAX_ENROLLMENT_FILES = 200
_PLACEHOLDER_NAMES = {"", "<NA>", "waveform", "audio"}  # a diariser writes these where it was given no name
_INLINE_TURN = re.compile(r"([\d.]+)-([\d.]+)=(\S+)")


def format_turns(turns: Iterable[Turn]) -> str:
    """Format `turns` as an inline cell, such as `0.5-3=interviewer 3.4-9=patient`."""
    return " ".join(f"{start:.10g}-{end:.10g}={role}" for start, end, role in round_turns(turns))


def is_turn_file(cell: str) -> bool:
    """Return whether a `turns` cell is a path, as opposed to inline turns or a turn count, which is metadata."""
    return not (_INLINE_TURN.match(cell) or re.fullmatch(r"[\d.,]+", cell))


def get_rttm_name(row: Utterance) -> str:
    return "_".join(row.id.split())


def apply_interview_options(
    rows: Mapping[str, Utterance], options: InterviewOptions, auto: DiarizationMode = "if_found", strict: bool = False
) -> dict[str, Utterance]:
    """Return `rows` with their turns, or else a diarisation mode; `auto` is the mode for `--interview auto`.

    Invalid turns raise `UserError` if `strict`, and otherwise become the row's `problem`.
    """
    if options.interview == "false":
        return dict(rows)
    paths = _list_enrollment_files(options.interviewer_voices) if options.interviewer_voices else ()
    mode: DiarizationMode = "always" if options.interview == "true" else auto
    read_file, resolved = lru_cache(maxsize=4)(read_turn_file), {}
    for key, row in rows.items():
        try:
            turns = () if row.problem else _read_turns(row, options.patient, read_file)
            resolved[key] = replace(row, turns=turns) if turns else replace(row, diarize=mode, enrollment_paths=paths)
        except UserError as error:
            if strict:
                raise UserError(f"{row.origin}: {error}") from None
            resolved[key] = replace(row, problem=str(error))
    return resolved


def _list_enrollment_files(directory: str) -> tuple[str, ...]:
    root, remedy = Path(make_absolute(directory)), "Give a directory with one recording of each interviewer"
    if not root.is_dir():
        raise UserError(f"--interviewer-voices: {directory} is not a directory. {remedy}.")
    paths = tuple(row.source.location for row in read_directory(root) if row.source)
    if len(paths) > MAX_ENROLLMENT_FILES:
        raise UserError(f"--interviewer-voices: {directory} has over {MAX_ENROLLMENT_FILES} files. {remedy}.")
    return paths


def _read_turns(row: Utterance, patient: str, read_file: Callable[[Path], dict[str, list[Turn]]]) -> tuple[Turn, ...]:
    """Read the turns of `row`, and map their speaker names to roles. `patient` is the value of --patient."""
    cell = row.columns.get(TURNS_COLUMN, "")
    if cell and is_turn_file(cell):
        origin, turns = cell, _select_recording_turns(read_file(Path(cell)), row, cell)
    elif matches := _INLINE_TURN.findall(cell):
        origin, turns = "its turns cell", [Turn(float(start), float(end), name) for start, end, name in matches]
    else:
        return ()
    if not (names := {_normalise_speaker(turn.role): turn.role for turn in turns}):
        raise UserError(f"{origin} has no turn with a speaker's name. Give a file that names the speakers.")
    candidates = [patient] if patient else [row.columns.get(PATIENT, ""), PATIENT, "participant", "par", row.speaker]
    if (speaker := next((name for name in map(_normalise_speaker, candidates) if name in names), None)) is None:
        cause = f"has no speaker '{patient or PATIENT}', only {', '.join(sorted(names.values()))[:300]}"
        raise UserError(f"{origin} {cause}. Name the patient with --patient, or in a column `patient`.")
    roles = {NOISE: NOISE, speaker: PATIENT}
    role_turns = round_turns(Turn(t.start, t.end, roles.get(_normalise_speaker(t.role), INTERVIEWER)) for t in turns)
    role_turns = tuple(turn for turn in role_turns if turn.start < turn.end)  # an empty one would split a turn
    if not find_exclusive_spans(role_turns, PATIENT):
        raise UserError(f"in {origin}, {names[speaker]} never speaks alone. Remove any non-speaker tier or line.")
    return role_turns


def _select_recording_turns(turns_by_recording: Mapping[str, list[Turn]], row: Utterance, origin: str) -> list[Turn]:
    """Return the turns of the recording of `row`. One RTTM file or table may cover a whole corpus."""
    by_name = {"_".join(name.split()).replace("\\", "/"): turns for name, turns in turns_by_recording.items()}
    audio = Path("_".join(row.source.location.split()) if row.source else "")
    row_names = [name for name in (get_rttm_name(row), audio.name, audio.stem) if name]
    for name in row_names:
        if name in by_name:
            return by_name[name]
    # Default ids are paths relative to the sheet, so a sheet in another directory needs a suffix match.
    paths = f"/{audio}", f"/{audio.with_name(audio.stem) if audio.name else ''}"
    matches = [name for name in by_name if name and any(path.endswith(f"/{name.removeprefix('./')}") for path in paths)]
    turn_file = Path("_".join(origin.split()))
    if len(by_name) == 1 and (by_name.keys() <= _PLACEHOLDER_NAMES or {turn_file.name, turn_file.stem} & {*row_names}):
        matches = list(by_name)
    if len(matches) == 1:
        return by_name[matches[0]]
    cause = (
        f"has no turns for '{get_rttm_name(row)}' or '{audio.stem}', only for names such as {', '.join([*by_name][:3])}"
    )
    raise UserError(f"{origin} {cause}. Give this recording's turns, or set the row's id to its name in that file.")


def _normalise_speaker(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())
