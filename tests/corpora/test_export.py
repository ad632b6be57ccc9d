import unicodedata

import pytest

from voxmood.corpora.export import NO_RECORDING
from voxmood.corpora.sheet import read_sheet
from voxmood.data.labels import get_cell
from voxmood.errors import UserError

COLUMNS = "speaker=record_id", "visit=Event Name"


def read_export(tmp_path, text, *files, audio="audio/{speaker}/{visit}/*.wav"):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "export.csv").write_text("record_id,Event Name,bdi,age\n" + text)
    return read_sheet(tmp_path / "export.csv", audio=audio, columns=COLUMNS)


def test_match_recordings_joins_rows_and_reports_unmatched(tmp_path, capsys):
    text = "1,baseline_arm_1,,40\n1,baseline_arm_1,12,\n1,Week 2 (Arm 1: Drug),9,\n2,baseline_arm_1,30,\n"
    rows = read_export(tmp_path, text, "audio/001/baseline/a.wav", "audio/001/week_2/a.WAV", "audio/003/baseline/a.wav")
    assert [(row.id, row.speaker, row.columns, row.problem) for row in rows] == [
        ("audio/001/baseline/a.wav", "001", {"visit": "baseline", "age": "40", "bdi": "12"}, ""),
        ("audio/001/week_2/a.WAV", "001", {"visit": "week_2", "bdi": "9"}, ""),
        ("2/baseline", "2", {"visit": "baseline", "bdi": "30"}, NO_RECORDING),
        ("audio/003/baseline/a.wav", "003", {"visit": "baseline"}, ""),
    ]
    stderr = capsys.readouterr().err
    assert "export.csv, line 5 (2, baseline)" in stderr
    assert "No rating: audio/003/baseline/a.wav" in stderr


@pytest.mark.parametrize(
    ("text", "audio", "message"),
    [
        ("1,a,1,\n", "{speaker}_{visit}.wav", "'1' could be 001 or 01 on disk"),
        ("2,a,1,\n2.0,b,1,\n", "{speaker}_{visit}.wav", "both '2' and '2.0' could be '02'"),
        ("2,a,1,\n", "{speaker}_{task}.wav", "no column 'task'"),
        ("2,a,1,\n", "x/{speaker}.wav", "no recording matches"),
    ],
)
def test_match_recordings_rejects_ambiguous_or_unmatched_patterns(text, audio, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_export(tmp_path, text, "001_a.wav", "01_a.wav", "02_a.wav", audio=audio)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_read_sheet_defers_cell_errors_until_column_is_read(encoding, tmp_path):
    (tmp_path / unicodedata.normalize("NFD", "zoë.wav")).touch()
    text = 'path,speaker,start,end,Complete?,complete,income,bdi\nzoë.wav,Zoë,0 days 00:00:08,NaT,1,2,"45,000",7.5\n'
    (tmp_path / "s.csv").write_text(text, encoding)
    (row,) = read_sheet(tmp_path / "s.csv")
    assert (row.speaker, row.start, row.end, get_cell(row, "bdi")) == ("Zoë", 8, None, "7.5")
    assert row.source.location.endswith("zoe\u0308.wav")
    for column, message in (("complete", "two columns are named complete"), ("income", "could mean 45000 or 45.000")):
        with pytest.raises(UserError, match=message):
            get_cell(row, column)
