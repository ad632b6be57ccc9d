"""AVEC 2018: interviews with people who have bipolar disorder, rated on the Young Mania Rating Scale."""

from collections.abc import Iterator
from pathlib import Path

from voxmood.corpora.interviews import TURNS_COLUMN, format_turns
from voxmood.corpora.published import CorpusTree, Record, format_names, parse_number, read_records
from voxmood.data.turns import NOISE, PATIENT, Turn
from voxmood.data.utterances import AudioSource, Utterance
from voxmood.errors import UserError
from voxmood.formats.spreadsheets import parse_delimited
from voxmood.storage.files import read_text

_RECORDING_PATTERN = r"((?:train|dev|test)_\d+)"
_LEVELS = {1.0: "remission", 2.0: "hypomania", 3.0: "mania"}
_MAX_YMRS = 60
_MAX_SECONDS = 86400  # beyond the end of any recording; turns are clipped to the recording's duration


def read_avec2018(root: Path) -> list[Utterance]:
    """Read one utterance per recording. The released test recordings have neither label nor speaker."""
    tree = CorpusTree(root, "AVEC 2018")
    videos = tree.find_files(rf"{_RECORDING_PATTERN}\.mp4")
    recordings = videos | tree.find_files(rf"{_RECORDING_PATTERN}\.wav")
    if not recordings:
        raise tree.make_missing_error("recording named like train_001.wav or train_001.mp4")
    if not (label_file := tree.find_files(r"(labels)_metadata\.csv").get("labels")):
        raise tree.make_missing_error("labels_metadata.csv")
    records: dict[str, Record] = {}
    for row in read_records(label_file):
        name = row.get_text("Instance_name").lower()
        if records.setdefault(name, row) is not row:
            raise UserError(f"{row.origin}: {name} is listed twice. Remove one line.")
        if name.partition("_")[0] not in ("train", "dev", "test"):
            raise UserError(f"{row.origin}: Instance_name is '{name}', not a name like train_001. Correct it.")
    if unrated := [name for name in recordings if name not in records and not name.startswith("test")]:
        raise UserError(f"{label_file} has no line for {format_names(unrated)}. Restore the file as it was released.")

    utterances = []
    separator_files = {path.stem.lower(): path for path in root.glob("**/sound_separator*/*.csv")}
    for name in sorted(recordings.keys() | records.keys()):
        audio, record = recordings.get(name), records.get(name)
        columns = {"split": name.partition("_")[0]} | (_parse_columns(record) if record else {})
        if name in separator_files and (separators := list(_read_separators(separator_files[name]))):
            columns[TURNS_COLUMN] = format_turns([Turn(0, _MAX_SECONDS, PATIENT), *separators])
        if name in videos:
            columns["video"] = str(videos[name])
        source = AudioSource(str(audio or tree.root / f"{name}.wav"))
        speaker, origin = (record.get_text("SubjectID"), record.origin) if record else ("", str(audio))
        problem = "" if audio else f"{name}.wav and {name}.mp4 are missing"
        utterances.append(Utterance(name, source, speaker, columns=columns, origin=origin, problem=problem))
    return utterances


def _read_separators(path: Path) -> Iterator[Turn]:
    """Yield a noise turn for the sound that announces each task, from `start;end` lines in seconds."""
    for line, cells in parse_delimited(read_text(path), ";", path):
        start, end = (parse_number(text, f"{path}, line {line}: a time", _MAX_SECONDS) for text in [*cells, ""][:2])
        yield Turn(start, end, NOISE)


def _parse_columns(record: Record) -> dict[str, str]:
    if (level := record.get_number("ManiaLevel")) not in _LEVELS:
        raise UserError(f"{record.origin}: ManiaLevel is {level:g}, but must be 1, 2 or 3. Correct it.")
    columns = {"ymrs": f"{record.get_number('Total_YMRS', maximum=_MAX_YMRS):g}", "level": _LEVELS[level]}
    columns |= {"age": record.cells.get("age", ""), "gender": record.cells.get("gender", "").lower()}
    return {name: cell for name, cell in columns.items() if cell}
