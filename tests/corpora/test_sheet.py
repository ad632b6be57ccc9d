import openpyxl
import pytest

from helpers.lists import write_files
from voxmood.corpora import sheet
from voxmood.corpora.sheet import read_sheet
from voxmood.data.columns import normalise_column
from voxmood.data.labels import get_cell
from voxmood.data.utterances import AudioSource
from voxmood.errors import UserError
from voxmood.formats.spreadsheets import write_tsv

REFERENCE = "path,speaker,split,bdi\nALS/008_a.flac,01,train,12.5\nHC/008_a.flac,1,dev,7\n"


@pytest.fixture
def read_sheet_text(tmp_path):
    return lambda text, **options: read_sheet(write_files(tmp_path, {"s.csv": text}) / "s.csv", **options)


def assert_reference_rows(rows, directory):
    assert [(row.id, row.source, row.speaker, row.columns) for row in rows] == [
        ("ALS/008_a.flac", AudioSource(f"{directory}/ALS/008_a.flac"), "01", {"split": "train", "bdi": "12.5"}),
        ("HC/008_a.flac", AudioSource(f"{directory}/HC/008_a.flac"), "1", {"split": "dev", "bdi": "7"}),
    ]


@pytest.mark.parametrize(
    "text",
    [
        REFERENCE,
        "\ufeff" + REFERENCE.replace("\n", "\r\n\r\n"),
        REFERENCE.replace(",", "\t"),
        REFERENCE.replace(",", " , "),
        REFERENCE.replace("\n", ",,\n") + ",,,\n",
        "sep=;\n" + REFERENCE.replace(",", ";").replace("12.5", "12,5"),
        REFERENCE.replace("12.5", '"12,5"'),
        REFERENCE.replace("12.5", "１２．５"),
        '"Mood" study, 2024; ratings\n\n' + REFERENCE,
        REFERENCE.replace("path,speaker,split,bdi", "Path,SPEAKER,Split , BDI").replace("dev", "Validation"),
        REFERENCE.replace("HC/", "path,speaker,split,bdi\nHC/"),
    ],
)
def test_read_sheet_accepts_format_variants(read_sheet_text, tmp_path, text):
    assert_reference_rows(read_sheet_text(text), tmp_path)


def test_read_sheet_reads_workbooks(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on this study"])
    worksheet = workbook.create_sheet("Ratings")
    for row in [["Ratings"], [], ["Path", "Speaker", "Split", "BDI"], ["ALS/008_a.flac", 1, "train", 12.5]]:
        worksheet.append(row)
    worksheet.append(["HC/008_a.flac ", 1, "dev", 7.0])
    worksheet["B4"].number_format = "00"
    path = tmp_path / "s.xlsx"
    workbook.save(path)
    assert_reference_rows(read_sheet(path), tmp_path)
    assert read_sheet(path)[1].origin == f"{path}, line 5"
    worksheet["D5"] = "=3+4"
    workbook.save(path)
    with pytest.raises(UserError, match="cell D5: the formula"):
        read_sheet(path)
    path.write_text(REFERENCE)
    with pytest.raises(UserError, match="as an Excel workbook"):
        read_sheet(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("file,speaker\na,s\n", "no column named 'path'.*file, speaker"),
        ("path,bdi\na,1\n", "no column named 'speaker'"),
        ("path,speaker\n", "no rows"),
        ("path,speaker,BDI,bdi\na,s,1,2\n", "line 2: two columns are named bdi"),
        ("path,speaker,Path\na,s,b\n", "line 1: the columns 'path' and 'Path'"),
        ("path,speaker\na,s\nb,\n", "line 3: 'b' has no speaker"),
        ("id,path,speaker\nx,a,s\n\nx,b,s\n", "line 4: 'x' is already on line 2"),
        ("path,speaker\na,s\na,s\n", "line 3: 'a' is already on line 2"),
        ("path,speaker,split\na,s,holdout\n", "line 2: the split is 'holdout'"),
        ("path,speaker,bdi\na,s,12,5\n", "line 2: it has 4 cells"),
        ('path,speaker,note\na,s,"open\nb,s,x\n', "line 2: a quotation mark"),
        ('path,speaker,bdi\na,s,"1,234"\n', "line 2: bdi is '1,234', which could mean 1234 or 1.234"),
        ("path;speaker;bdi\na;s;2,5\nb;s;1.234\n", "line 3: bdi is '1.234', which could mean"),
        ("path,speaker,channel\na,s,phone\n", "line 2: the channel is 'phone'"),
    ],
)
def test_read_sheet_reports_invalid_input(read_sheet_text, text, message):
    with pytest.raises(UserError, match=rf"s\.csv.*{message}"):
        get_cell(read_sheet_text(text)[-1], "bdi")  # a cell is validated when its column is read


def test_read_sheet_normalises_numbers_but_not_identifiers(read_sheet_text):
    rows = read_sheet_text("path;speaker;bag;x\n1,5;2,5;3,5;1,234\nb;s;NA;−1.234,5\nc;s;;1\u00a0250,5\nd;s;;NA\n")
    assert (rows[0].id, rows[0].speaker) == ("1,5", "2,5")
    assert [row.columns for row in rows] == [
        {"bag": "3,5", "x": "1.234"},
        {"x": "-1234.5"},
        {"x": "1250.5"},
        {"x": "NA"},
    ]
    assert read_sheet_text('path,speaker,x,items\na,s,8.125,"1,2"\n')[0].columns["x"] == "8.125"


def test_read_sheet_derives_ids_from_span_and_channel(read_sheet_text):
    rows = read_sheet_text("path,speaker,start,end,channel\na,s,,,\na,s,1:02.5,0:01:10,\na,s,3,-1,0\na,s,3,,Right\n")
    assert [(row.id, row.start, row.end, row.channel) for row in rows] == [
        ("a", 0, None, None),
        ("a@62.5-70", 62.5, 70, None),
        ("a@3-end@channel0", 3, None, 0),
        ("a@3-end@channel1", 3, None, 1),
    ]


def test_read_sheet_keeps_invalid_rows_when_speakers_are_optional(read_sheet_text):
    rows = read_sheet_text("path,start,end\na,2,1\n,0,1\nb,x,1\nc,0,1,9\nd,0,1\nd,0,1\n", need_speakers=False)
    causes = ["not after the start", "path is empty", "start is 'x'", "4 cells", "", "repeats line 6"]
    assert all(
        cause in row.problem and bool(cause) == bool(row.problem) for cause, row in zip(causes, rows, strict=True)
    )
    assert len({row.id for row in rows}) == 6


def test_read_sheet_treats_paths_literally(read_sheet_text, tmp_path):
    names = ["it's $HOME; JOB.wav", "çığ, İ.wav", "echo x |", "a.ark:12"]
    rows = read_sheet_text("\n".join(["path", *names, "from\\windows.wav"]), need_speakers=False)
    assert [row.source for row in rows] == [AudioSource(f"{tmp_path}/{name}") for name in [*names, "from/windows.wav"]]


def test_read_sheet_round_trips_write_tsv(tmp_path):
    rows = [["=a\tb", '/x/"a".wav', "-s", "ok", 1.5], ["b", "/x/b.wav", "", "no speech, only noise", None]]
    write_tsv(tmp_path / "scores.tsv", ["id", "path", "speaker", "status", "prediction"], rows)
    parsed = read_sheet(tmp_path / "scores.tsv", need_speakers=False)
    assert [[row.id, row.source.location, row.speaker, row.columns["status"]] for row in parsed] == [
        fields[:4] for fields in rows
    ]


def test_read_sheet_warns_about_synonym_of_standard_column(read_sheet_text, capsys):
    assert read_sheet_text("path,speaker,Start (s)\na,s,2\n")[0].start == 0
    assert "'Start (s)' is only metadata" in capsys.readouterr().err


def test_read_sheet_rejects_oversized_file(read_sheet_text, monkeypatch):
    monkeypatch.setattr(sheet, "MAX_BYTES", 10)
    with pytest.raises(UserError, match="too large"):
        read_sheet_text(REFERENCE)


def test_normalise_column_returns_short_unique_identifiers():
    assert [normalise_column(name) for name in (" PHQ-8 Score ", "İl/ilçe", "bdi_2")] == [
        "phq_8_score",
        "il_ilçe",
        "bdi_2",
    ]
    first, second = (normalise_column("ş" * 300 + end) for end in "ab")
    assert first != second and len(first.encode()) < 200 and normalise_column(first) == first
