"""The sheet that steps/diarize.sh writes can be scored, whatever the sources in wav.scp are."""

import shutil
from pathlib import Path

import pytest
import soundfile

from helpers.in_process import get_error_in_process, run_in_process
from helpers.released import FIXTURES, unpack_archive
from voxmood.formats.spreadsheets import read_tsv

ARCHIVE_KEY = b"key "


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return unpack_archive("models.tar.xz", tmp_path_factory.mktemp("released"), "0.3.0") / "models/default-scores"


@pytest.fixture
def corpus(tmp_path):
    """A working directory with an interview, a two-channel interview and a monologue, as FLAC and WAV files."""
    (directory := tmp_path / "corpus").mkdir()
    for name in ("interview", "two_channels", "s01"):
        path = shutil.copy(FIXTURES / f"recordings/{name}.flac", directory)
        soundfile.write(directory / f"{name}.wav", *soundfile.read(path, dtype="int16"))
    return directory


def write_tables(directory, tables):
    directory.mkdir(exist_ok=True)
    for name, table in tables.items():
        (directory / name).write_text("".join(f"{key} {value}\n" for key, value in table.items()))


def read_rows(path):
    return {row["id"]: row for row in read_tsv(path)}


def run_diarize(corpus, tables, status=0):
    """Diarise a data directory with `tables` into `corpus`/turns, and return the sheet's rows by id."""
    write_tables(corpus / "data", tables)
    run_in_process("steps/diarize.sh", "--nj", 1, "data", "turns", cwd=corpus, status=status)
    return read_rows(corpus / "turns/recordings.tsv")


def read_audio_files(corpus):
    return {path.name: path.read_bytes() for path in (corpus / "turns/audio").glob("*")}


def score_sheet_and_data_directory(model, corpus, status=0):
    """Assert that both get the same predictions, and return the sheet's scores by id.

    The data directory gets the sheet's turns. The sheet is moved, and scored from another working directory.
    """
    turns = {
        key: f"turns/{row['turns']}" for key, row in read_rows(corpus / "turns/recordings.tsv").items() if row["turns"]
    }
    write_tables(corpus / "data", {"utt2turns": turns})
    run_in_process("steps/score.sh", "--nj", 1, model, "data", "scores", cwd=corpus, status=status)
    (other_directory := corpus.parent / "other").mkdir()
    (corpus / "turns").rename(other_directory / "moved")
    arguments = "--nj", 1, model, "moved/recordings.tsv", "scores"
    run_in_process("steps/score.sh", *arguments, cwd=other_directory, status=status)
    expected, actual = (read_rows(directory / "scores/scores.tsv") for directory in (corpus, other_directory))
    assert list(actual) == list(expected)
    for key, row in expected.items():
        columns = row.keys() - {"path"} if row["status"] == "ok" else {"prediction"}
        assert {column: actual[key][column] for column in columns} == {column: row[column] for column in columns}
    return actual


def test_diarize_copies_pipes_so_that_scoring_runs_no_command(model, corpus):
    wav_scp = {"a": "cat interview.flac |", "b": "cat s01.wav |", "c": "interview.wav"}
    rows = run_diarize(corpus, {"wav.scp": wav_scp})
    assert [(row["path"], row["turns"], row["status"]) for row in rows.values()] == [
        ("audio/a.flac", "textgrids/a.TextGrid", "ok"),
        ("audio/b.wav", "", "one voice"),
        (str(corpus / "interview.wav"), "textgrids/interview.TextGrid", "ok"),
    ]
    expected_files = {"a.flac": (corpus / "interview.flac").read_bytes(), "b.wav": (corpus / "s01.wav").read_bytes()}
    assert read_audio_files(corpus) == expected_files
    scores = score_sheet_and_data_directory(model, corpus)
    assert [row["status"] for row in scores.values()] == ["ok"] * 3
    assert scores["a"]["prediction"] == scores["c"]["prediction"] != scores["b"]["prediction"]


def test_diarize_copies_a_pipe_once_for_all_its_segments_and_channels(model, corpus):
    segments = {"a-left": "call 0 -1 0", "b-both": "call 0.2500625 15.5000625", "c-right": "call 2 11 1"}
    rows = run_diarize(corpus, {"wav.scp": {"call": "cat two_channels.wav |"}, "segments": segments})
    assert [(row["start"], row["end"], row["channel"]) for row in rows.values()] == [
        ("", "", "0"),
        ("0.2500625", "15.5000625", ""),
        ("2", "11", "1"),
    ]
    stem = Path(next(row["turns"] for row in rows.values() if row["turns"])).stem
    assert {row["path"] for row in rows.values()} == {f"audio/{stem}.wav"}
    assert read_audio_files(corpus) == {f"{stem}.wav": (corpus / "two_channels.wav").read_bytes()}
    scores = score_sheet_and_data_directory(model, corpus)
    assert len({row["prediction"] for row in scores.values()}) == 3


def test_diarize_extracts_archive_entries(model, corpus):
    first, second = ((corpus / name).read_bytes() for name in ("interview.wav", "s01.wav"))
    (corpus / "wav.ark").write_bytes(ARCHIVE_KEY + first + ARCHIVE_KEY + second)
    wav_scp = {"a": f"wav.ark:{len(ARCHIVE_KEY)}", "b": f"wav.ark:{2 * len(ARCHIVE_KEY) + len(first)}"}
    rows = run_diarize(corpus, {"wav.scp": wav_scp})
    assert (rows["a"]["path"], rows["a"]["turns"]) == ("audio/a.wav", "textgrids/a.TextGrid")
    assert read_audio_files(corpus) == {"a.wav": first, "b.wav": second}
    assert [row["status"] for row in score_sheet_and_data_directory(model, corpus).values()] == ["ok", "ok"]


def test_diarize_gives_copies_safe_unique_names_that_match_their_textgrids(corpus):
    wav_scp = {"../up": "cat interview.wav |", "0": "interview.flac", "Interview": "cat ./interview.wav |"}
    rows = run_diarize(corpus, {"wav.scp": wav_scp})
    assert [(row["path"], row["turns"]) for row in rows.values()] == [
        ("audio/_up.wav", "textgrids/_up.TextGrid"),
        (str(corpus / "interview.flac"), "textgrids/interview.TextGrid"),
        ("audio/Interview~3.wav", "textgrids/Interview~3.TextGrid"),
    ]
    assert read_audio_files(corpus).keys() == {"_up.wav", "Interview~3.wav"}


def test_diarize_keeps_the_rows_that_fail(model, corpus):
    wav_scp = {"good": "cat s01.wav |", "missing": "cat missing.wav |"}
    segments = {"a": "good 0 -1", "b": "missing 0 -1", "c": "good 1 0.5"}
    rows = run_diarize(corpus, {"wav.scp": wav_scp, "segments": segments}, status=3)
    assert [row["path"] for row in rows.values()] == ["audio/a.wav", "", ""]
    assert rows["b"]["status"].startswith("the command `cat missing.wav` failed, exit status 1")
    assert rows["c"]["status"].startswith("the segment runs from 1 to 0.5")
    assert read_audio_files(corpus).keys() == {"a.wav"}
    scores = score_sheet_and_data_directory(model, corpus, status=3)
    assert [row["status"] == "ok" for row in scores.values()] == [True, False, False]


def test_diarize_reports_a_pipe_that_fails_only_when_it_is_copied(corpus):
    rows = run_diarize(corpus, {"wav.scp": {"a": "mkdir once && cat interview.wav |"}}, status=4)
    assert (rows["a"]["path"], rows["a"]["turns"]) == ("", "")
    assert "failed, exit status 1" in rows["a"]["status"]
    assert read_audio_files(corpus) == {}


def test_diarize_deletes_only_its_own_outdated_copies(corpus):
    run_diarize(corpus, {"wav.scp": {"a": "cat s01.wav |"}})
    (corpus / "turns/audio/c.wav").write_bytes(b"the user's")
    run_diarize(corpus, {"wav.scp": {"b": "cat s01.wav |"}})
    assert read_audio_files(corpus).keys() == {"b.wav", "c.wav"}

    write_tables(corpus / "data", {"wav.scp": {"c": "cat s01.wav |"}})
    assert "Cannot write turns/audio/c.wav" in get_error_in_process("steps/diarize.sh", "data", "turns", cwd=corpus)
    shutil.copy(corpus / "turns/recordings.tsv", corpus / "turns/edited.tsv")
    message = get_error_in_process("steps/diarize.sh", "turns/edited.tsv", "turns", cwd=corpus)
    assert "turns/audio/b.wav is an input" in message
    assert read_audio_files(corpus) == {"b.wav": (corpus / "s01.wav").read_bytes(), "c.wav": b"the user's"}
