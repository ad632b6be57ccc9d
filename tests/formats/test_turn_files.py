import subprocess
import sys
from pathlib import Path

import numpy as np
import parselmouth
import pytest
from parselmouth.praat import call

import voxmood
from helpers.interviews import format_rttm
from voxmood.corpora.interviews import apply_interview_options
from voxmood.corpora.sheet import read_sheet
from voxmood.data.turns import INTERVIEWER, NOISE, PATIENT, InterviewOptions, Turn, find_exclusive_spans, merge_turns
from voxmood.errors import UserError
from voxmood.formats.turns.reader import read_turn_file
from voxmood.formats.turns.textgrid import format_textgrid, parse_textgrid
from voxmood.storage.files import read_text_any_encoding

NAMED_TURNS = [Turn(0.5, 2, "Dr Øst"), Turn(2.5, 6.25, "Zoë"), Turn(7, 8, "Dr Øst"), Turn(9, 71.5, "Zoë")]
EXPECTED = tuple(Turn(start, end, PATIENT if name == "Zoë" else INTERVIEWER) for start, end, name in NAMED_TURNS)
TIERS = {name: [(start, end, "so") for start, end, role in NAMED_TURNS if role == name] for name in ("Dr Øst", "Zoë")}


def format_webvtt(template):
    def format_time(seconds):
        return f"00:{seconds // 60:02.0f}:{seconds % 60:06.3f}"

    return "WEBVTT\n\n" + "".join(
        f"id/{start}\n{format_time(start)} --> {format_time(end)}\n{template.format(name)}\n\n"
        for start, end, name in NAMED_TURNS
    )


def format_short_textgrid():
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", 0, 80, "<exists>", 2]
    for name, tier in TIERS.items():
        lines += [
            '"IntervalTier"',
            f'"{name}"',
            0,
            80,
            len(tier),
            *(v for start, end, _ in tier for v in (start, end, '"so"')),
        ]
    return "\n".join(map(str, lines)) + "\n"


def format_chronological_textgrid():
    header = ['"Praat chronological TextGrid text file"', "0 80   ! Time domain.", "3   ! Number of tiers."]
    tiers = [*(f'"IntervalTier" "{name}" 0 80' for name in TIERS), '"TextTier" "events" 0 80', '3 0.1\n"door"']
    intervals = [f'! {name}:\n{1 + (name == "Zoë")} {start} {end}\n"a ""b"" 1!"' for start, end, name in NAMED_TURNS]
    return "\n".join(header + tiers + intervals)


def format_unpadded_time(seconds):
    return f"0:{seconds // 60:.0f}:{seconds % 60 // 1:.0f}.{seconds % 1 * 1000:.0f}"


def join_turns(template):
    return "".join(template(*turn) + "\n" for turn in NAMED_TURNS)


TURN_FILES = {
    "rttm with spaces": format_rttm(NAMED_TURNS, "talk").replace("talk", "other 2 1").replace("Zoë", "x")
    + format_rttm(NAMED_TURNS),
    "rttm with an empty turn": format_rttm([*NAMED_TURNS, Turn(3, 3, "Dr Øst")]),
    "rttm without a name": format_rttm(NAMED_TURNS, "<NA>"),
    "chronological": format_chronological_textgrid(),
    "short without a final newline": format_short_textgrid().rstrip(),
    "exponents": format_textgrid(TIERS).replace("= 0.5 ", "= 5e-01 "),
    "silence labels": format_textgrid(TIERS).replace('text = ""', 'text = "sil"'),
    "dependent tier": format_textgrid(TIERS | {"note@Zoë": [(3, 4, "sighs")], "notes": [(10, 11, "door")]}),
    "forced aligner": format_textgrid(
        {f"{name} - {unit}": TIERS[name] for name in TIERS for unit in ("words", "phones")}
    ),
    "zoom continuation": format_webvtt("{}: Yes").replace(
        "01:11.500\nZoë: Yes", "00:20.000\nZoë: Yes\n\nNOTE x\n\n00:20.000 --> 01:11.500\nAnd I thought: no"
    ),
    "teams unpadded": "WEBVTT\n\n"
    + join_turns(lambda a, b, name: f"{format_unpadded_time(a)} --> {format_unpadded_time(b)}\n<v {name}>So</v>\n"),
    "whisperx": format_webvtt("{}: So").replace("Dr Øst", "[SPEAKER_00]"),
    "chat": "@Begin\n"
    + join_turns(
        lambda a, b, name: f"*{name[:3].strip()}:\tso\n\tthen . \x15{a * 1e3:.0f}_{b * 1e3:.0f}\x15\n%com:\t1_2"
    )
    + "*Dr:\t0 .\n@End\n",
    "elan": join_turns(lambda a, b, name: f"{name}\t01\t{a:.3f}\t{b:.3f}\t{b - a:.3f}\tso")
    + "x@Zoë\t\t3.0\t4.0\t1.0\ty",
    "corpus table": "file,start,end,speaker\nother.wav,3,4,x\n"
    + join_turns(lambda a, b, name: f"talk.wav,{a},{b},{name}"),
    "rttm": format_rttm(NAMED_TURNS),
    "corpus rttm": format_rttm(NAMED_TURNS) + format_rttm([Turn(1, 2, "x")], "other"),
    "tiers": format_textgrid(TIERS),
    "tiers and words": format_textgrid(TIERS | {"words": [(start, end, f"w{start}") for start, end, _ in NAMED_TURNS]}),
    "one tier": format_textgrid({"who": NAMED_TURNS}),
    "speakers and words": format_textgrid(
        {"speaker": NAMED_TURNS, "words": [(start, end, "w") for start, end, _ in NAMED_TURNS]}
    ),
    "relabelled": format_textgrid(
        {"Dr Øst": [(0.5, 2, "x"), (2.5, 6.25, "zoë"), (7, 8, "x")], "Zoë": [(9, 71.5, "x")]}
    ),
    "short": format_short_textgrid(),
    "zoom": format_webvtt("{}: At 10: yes"),
    "teams": format_webvtt("<v {}>Well: yes</v>"),
    "csv": "Start Time,End Time,Speaker\n" + "".join(f"{start},{end},{name}\n" for start, end, name in NAMED_TURNS),
    "semicolons": "speaker;start;stop\n"
    + "".join(f"{name};{start};{end}\n" for start, end, name in NAMED_TURNS).replace(".", ","),
}


def read_row(tmp_path, content, patient="", cell="turns.txt", strict=False, **options):
    (tmp_path / "turns.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    (tmp_path / "s.csv").write_text(f"path,speaker,turns\ntalk.wav,s1,{cell}\n")
    rows = dict(enumerate(read_sheet(tmp_path / "s.csv")))
    return apply_interview_options(rows, InterviewOptions(patient=patient, **options), strict=strict)[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("format_name", TURN_FILES)
def test_read_turn_file_gives_same_turns_for_all_formats(format_name, encoding, tmp_path):
    row = read_row(tmp_path, TURN_FILES[format_name].replace("\n", "\r\n").encode(encoding), "zoe\u0308")
    assert (row.problem, tuple(merge_turns(row.turns))) == ("", EXPECTED)
    assert len(row.turns) == len(EXPECTED) + (format_name == "zoom continuation")


def test_read_turn_file_reads_unpadded_milliseconds_and_recording_names_with_spaces(tmp_path):
    assert read_row(tmp_path, "WEBVTT\n\n0:0:3.60 --> 0:0:15.5\n<v patient>So").turns == (Turn(3.06, 15.01, PATIENT),)
    assert read_row(tmp_path, "WEBVTT\n\n00:00:03.60 --> 00:00:15.5\n<v patient>So").turns == (
        Turn(3.6, 15.5, PATIENT),
    )
    (tmp_path / "a.rttm").write_text(format_rttm(NAMED_TURNS, "talk").replace("talk", "visit 2"))
    assert read_turn_file(tmp_path / "a.rttm") == {"visit 2": NAMED_TURNS}


def test_parse_textgrid_rejects_every_truncation_that_loses_an_interval():
    text = format_textgrid(TIERS)
    for length in range(100, text.rindex("text ="), 7):
        with pytest.raises(UserError, match=r"line \d+: the file"):
            parse_textgrid(Path("a"), text[:length])


def test_patient_column_gives_no_warning_beside_turns(tmp_path, capsys):
    (tmp_path / "s.csv").write_text("path,turns,patient\ntalk.wav,0-1=a,a\n")
    read_sheet(tmp_path / "s.csv", need_speakers=False)
    assert not capsys.readouterr().err


def test_read_turn_file_skips_table_title(tmp_path):
    assert read_row(tmp_path, "Interview 3\n\n" + TURN_FILES["csv"], "Zoë").turns == EXPECTED


@pytest.mark.parametrize("name", ["Patient", "participant", "s1"])
def test_interview_recognises_default_patient_names(name, tmp_path):
    assert read_row(tmp_path, TURN_FILES["csv"].replace("Zoë", name)).turns == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TURN_FILES["zoom"], "no speaker 'patient', only Dr Øst, Zoë. Name the patient with --patient"),
        (TURN_FILES["csv"].replace("6.25", "soon"), "line 3: the end is 'soon'"),
        (TURN_FILES["csv"].replace("6.25", "1"), "line 3: the turn runs from 2.5 to 1 s"),
        (format_rttm(NAMED_TURNS, "a") + format_rttm(NAMED_TURNS, "b"), "no turns for 'talk.wav' or 'talk'"),
        ("WEBVTT\n\n00:01.000 --> 00:02.000\nhello\n", "no turn with a speaker's name"),
        (format_rttm(NAMED_TURNS, "other"), "no turns for 'talk.wav' or 'talk'"),
        (TURN_FILES["corpus table"].replace("talk", "third"), "no turns for 'talk.wav' or 'talk'"),
        (TURN_FILES["teams"].replace("</v>", "</v> <v Kim>No</v>"), "line 4: the cue has several voices"),
        (TURN_FILES["teams"].replace("<v Zoë>", "", 1), "line 8: the turn has no speaker"),
        (TURN_FILES["whisperx"].replace("Zoë: ", "", 1), "line 8: the turn has no speaker"),
        (TURN_FILES["zoom"].replace("02.500 -->", "02.500 ->"), "line 7: the cue has no times"),
        (TURN_FILES["zoom"].replace("00:00:02.500", "soon"), "line 8: the start is 'soon'"),
        (TURN_FILES["zoom"] + "01:12.0 --> 01:13.0\nSo\n\n01:13.0 --> 01:14.0\nWell: no", "'Well:' may be a speaker's"),
        (TURN_FILES["chat"].replace("\x152500_6250\x15", ""), "line 5: the utterance has no time bullet"),
        (TURN_FILES["chat"].replace("@End", ""), "truncated"),
        (TURN_FILES["elan"].replace("6.250\t3.750", ""), "line 2: the end is ''"),
        ("some notes", "is not a turn file"),
        ("start,end,speaker\n0,9,doctor\n1,2,patient\n", "never speaks alone"),
    ],
)
def test_invalid_turns_set_problem_or_raise_if_strict(content, message, tmp_path):
    assert message in read_row(tmp_path, content).problem
    with pytest.raises(UserError, match=r"s.csv, line 2: "):
        read_row(tmp_path, content, strict=True)


def test_turns_cell_accepts_inline_turns_or_count_and_can_be_disabled(tmp_path):
    assert read_row(tmp_path, "", cell="0-1=doctor 1.5-3=patient").turns == (
        Turn(0, 1, INTERVIEWER),
        Turn(1.5, 3, PATIENT),
    )
    assert read_row(tmp_path, "", cell="12").diarize == "if_found"
    row = read_row(tmp_path, TURN_FILES["rttm"], interview="false")
    assert (row.turns, row.diarize) == ((), "never")


def test_patient_spans_include_pauses_unless_long_noisy_or_single_speaker():
    turns = [Turn(2, 3, PATIENT), Turn(4, 5, PATIENT), Turn(7, 8, PATIENT), Turn(20, 21, PATIENT)]
    assert find_exclusive_spans([Turn(0, 1, INTERVIEWER), Turn(5.5, 6, NOISE), *turns], PATIENT) == [
        (2, 5),
        (7, 8),
        (20, 21),
    ]
    assert find_exclusive_spans(turns, PATIENT) == [turn[:2] for turn in turns]


def test_patient_spans_cover_exclusive_speech_and_exclude_overlap():
    rng, times = np.random.default_rng(0), np.arange(0.25, 70, 0.5)
    for _ in range(100):
        turns = [
            Turn(start, start + rng.integers(1, 6), rng.choice([PATIENT, INTERVIEWER]))
            for start in rng.integers(60, size=15)
        ]
        kept_mask, patient_mask, interviewer_mask = (
            np.any([times < 0, *((start < times) & (times < end) for start, end, *_ in spans)], axis=0)
            for spans in (
                find_exclusive_spans(turns, PATIENT),
                *([t for t in turns if t.role == r] for r in (PATIENT, INTERVIEWER)),
            )
        )
        assert not (kept_mask & interviewer_mask).any()
        assert kept_mask[patient_mask & ~interviewer_mask].all()


def test_text_decoding_round_trips_utf_8(tmp_path):
    rng = np.random.default_rng(0)
    alphabets = ["éüñçøß", "абвгдЖ", "患者抑郁", "αβγΔ", "±µ°€…“”", "😀\u200b\u00a0", "ÃÂ©", "مريض"]
    for _ in range(150):
        characters = list("".join(rng.choice(alphabets, rng.integers(1, 4)))) + list("ab1,\n" * rng.integers(4))
        text = "path,speaker\n" + "".join(rng.choice(characters, rng.integers(1, 60)))
        (tmp_path / "a").write_bytes(text.encode())
        assert read_text_any_encoding(tmp_path / "a") == text


def read_with_praat(tmp_path, text):
    """Parse the TextGrid `text` with Praat, and return the intervals by tier name."""
    path = tmp_path / "a.TextGrid"
    path.write_text(text, encoding="utf-8")
    textgrid = parselmouth.read(str(path))
    queries = ("Get start time of interval", "Get end time of interval", "Get label of interval")
    return {
        call(textgrid, "Get tier name", tier): [
            tuple(call(textgrid, query, tier, index) for query in queries)
            for index in range(1, call(textgrid, "Get number of intervals", tier) + 1)
        ]
        for tier in range(1, call(textgrid, "Get number of tiers") + 1)
    }


@pytest.mark.parametrize(
    ("intervals", "expected"),
    [
        ([], [(0, 5, "")]),
        ([(3, 4, "b"), (0.5, 2, "a")], [(0, 0.5, ""), (0.5, 2, "a"), (2, 3, ""), (3, 4, "b"), (4, 5, "")]),
        ([(-1, 3, "a"), (1, 2, "nested"), (2, 7, "b")], [(0, 3, "a"), (3, 7, "b")]),
        ([(0, 2, "a"), (2, 2, "empty"), (2, 5, "b")], [(0, 2, "a"), (2, 5, "b")]),
        ([(0, 3, "a"), (3 + 1e-15, 5, "b")], [(0, 3, "a"), (3, 5, "b")]),
        ([(np.float32(0.25), np.float64(5.5), "a")], [(0, 0.25, ""), (0.25, 5.5, "a")]),
        ([(0, 5, 'Zoë: "患者"\nyes')], [(0, 5, 'Zoë: "患者"\nyes')]),
    ],
    ids=["no intervals", "gaps", "overlaps", "zero length", "rounding error", "numpy scalars", "quotes"],
)
def test_format_textgrid_writes_contiguous_intervals_for_praat(tmp_path, intervals, expected):
    text = format_textgrid({'Dr "Øst"': intervals, "empty": []}, seconds=5)
    assert "intervals [1]:" in text  # the long text format
    tiers = read_with_praat(tmp_path, text)
    assert list(tiers) == ['Dr "Øst"', "empty"]
    assert tiers['Dr "Øst"'] == expected
    assert tiers["empty"] == [(0, expected[-1][1], "")]


def test_turn_files_import_does_not_load_praatio():
    code = "import sys, voxmood.formats.turns.reader; sys.exit('praatio' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(voxmood.__file__).parents[1]).returncode == 0
