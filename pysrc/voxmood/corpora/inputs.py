"""Select the reader for a --corpus or a path to score, and read corpora that are Kaldi data directories."""

import pkgutil
from collections.abc import Sequence
from pathlib import Path

from voxmood.corpora.directory import make_file_utterance, read_directory
from voxmood.corpora.interviews import TURN_FILE_SUFFIXES
from voxmood.corpora.sheet import normalise_special_columns, read_sheet
from voxmood.data.columns import SPLITS, normalise_numbers
from voxmood.data.utterances import Utterance
from voxmood.errors import UserError, print_message
from voxmood.formats.kaldi.data_dir import read_data_dir
from voxmood.formats.kaldi.layout import is_data_dir
from voxmood.formats.kaldi.tables import make_absolute, make_specifier_absolute, read_table
from voxmood.formats.spreadsheets import UNSUPPORTED_WORKBOOK_SUFFIXES, WORKBOOK_SUFFIXES
from voxmood.storage.files import read_text

_SHEET_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *WORKBOOK_SUFFIXES, *UNSUPPORTED_WORKBOOK_SUFFIXES)
_READERS = {  # by --corpus; imported on demand
    "sheet": "sheet:read_sheet",
    "kaldi": "inputs:read_kaldi_corpus",
    "avec2014": "avec2014:read_avec2014",
    "avec2018": "avec2018:read_avec2018",
    "daic_woz": "daic:read_daic_woz",
    "edaic": "daic:read_edaic",
    "emodb": "emodb:read_emodb",
    "ravdess": "ravdess:read_ravdess",
}


def read_corpus(corpus: str, source: Path, audio: str = "", columns: Sequence[str] = ()) -> list[Utterance]:
    """Read a training corpus. The parameters are the command-line options of the same names."""
    if not source.exists():
        raise UserError(f"{source} does not exist. Check --source.")
    if audio or columns:
        if corpus != "sheet":
            raise UserError("--audio and --columns describe a sheet. Give one as --source, with --corpus sheet.")
        return read_sheet(source, audio=audio, columns=columns)
    return pkgutil.resolve_name(f"voxmood.corpora.{_READERS[corpus]}")(source)


def read_input(path: Path) -> list[Utterance]:
    """Read a recording, a directory tree, a sheet or a Kaldi data directory. Speakers are optional."""
    if not path.exists():
        raise UserError(f"{path} doesn't exist. Give an audio file, a directory, a sheet or a data directory.")
    if path.is_dir():
        is_kaldi_corpus = is_data_dir(path) or _find_split_directories(path)
        return read_kaldi_corpus(path, need_speakers=False) if is_kaldi_corpus else read_directory(path)
    if path.suffix.lower() in _SHEET_SUFFIXES:
        return read_sheet(path, need_speakers=False)
    if path.suffix == ".scp":
        raise UserError(f"{path} is one table of a data directory. Give the directory that contains wav.scp.")
    if path.suffix.lower() in TURN_FILE_SUFFIXES:
        remedy = "Give a sheet with the recording as `path`, and this file as `turns`"
        raise UserError(f"{path} contains speaker turns, not audio. {remedy}.")
    return [make_file_utterance(path, path.name)]


def read_keyed_input(path: Path) -> dict[str, Utterance]:
    """Return the rows of `read_input(path)` under keys that sort in input order."""
    return {f"{index:09}": row for index, row in enumerate(read_input(path))}


def read_kaldi_corpus(path: Path, need_speakers: bool = True) -> list[Utterance]:
    """Read one Kaldi data directory, or a directory of them named after their splits."""
    if is_data_dir(path) or not path.is_dir():
        return _read_kaldi_directory(path, need_speakers)
    if not (directories := _find_split_directories(path)):
        cause = "has no wav.scp or utt2spk, and no train, dev or test subdirectory that has them"
        raise UserError(f"{path} {cause}. Give a Kaldi data directory, or the parent of those subdirectories.")
    if skipped := sorted(child.name for child in path.iterdir() if child not in directories and is_data_dir(child)):
        print_message(f"{path}: skipped {', '.join(skipped)}: not named train, dev or test")
    utterances: dict[str, Utterance] = {}
    for directory in directories:
        for utterance in _read_kaldi_directory(directory, need_speakers):
            if (first := utterances.setdefault(utterance.id, utterance)) is not utterance:
                raise UserError(f"{first.origin} is also in {directory}. Remove or rename one of the two.")
            utterance.columns["split"] = SPLITS[directory.name.lower()]
    return list(utterances.values())


def _find_split_directories(path: Path) -> list[Path]:
    return sorted(child for child in path.glob("*") if child.name.lower() in SPLITS and is_data_dir(child))


def _read_kaldi_directory(directory: Path, need_speakers: bool) -> list[Utterance]:
    if not (utterances := read_data_dir(directory, need_speakers)):
        raise UserError(f"{directory} lists no utterances. Fill in its wav.scp and utt2spk.")
    normalise_numbers([(utterance.origin, utterance.columns) for utterance in utterances.values()])
    scp_paths = {f"kaldi_{name}": directory / f"{name}.scp" for name in ("feats", "vad")}
    tables = {column: read_table(path) for column, path in scp_paths.items() if path.exists()}
    frame_shift = read_text(directory / "frame_shift").strip() if (directory / "frame_shift").exists() else ""
    for key, utterance in utterances.items():
        columns = utterance.columns
        normalise_special_columns(columns, utterance.origin, make_absolute)
        columns |= {column: make_specifier_absolute(table[key]) for column, table in tables.items() if table.get(key)}
        if frame_shift:
            columns["kaldi_frame_shift"] = frame_shift
    return list(utterances.values())
