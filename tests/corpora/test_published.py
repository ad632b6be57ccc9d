import functools
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from helpers import corpus_trees
from voxmood.corpora.avec2014 import read_avec2014
from voxmood.corpora.avec2018 import read_avec2018
from voxmood.corpora.daic import read_daic_woz, read_daic_woz_turns, read_edaic, read_edaic_turns
from voxmood.corpora.emodb import read_emodb
from voxmood.corpora.interviews import apply_interview_options
from voxmood.corpora.ravdess import read_ravdess
from voxmood.data.turns import PATIENT, InterviewOptions, find_exclusive_spans, round_turns
from voxmood.errors import UserError
from voxmood.vectors.video.lgbp_top import lgbp_top

READERS = {
    "avec2014": read_avec2014,
    "avec2018": read_avec2018,
    "daic_woz": read_daic_woz,
    "edaic": read_edaic,
    "emodb": read_emodb,
    "ravdess": read_ravdess,
}


@pytest.fixture(scope="module")
def build_corpus(tmp_path_factory):
    return functools.cache(lambda name: getattr(corpus_trees, f"make_{name}")(tmp_path_factory.mktemp(name)))


@pytest.fixture
def copy_corpus(build_corpus, tmp_path):
    return lambda name: shutil.copytree(build_corpus(name), tmp_path / "my $ corpus")


def index_by_id(utterances):
    return {utterance.id: utterance for utterance in utterances}


def remove_files(root, pattern):
    for path in list(root.rglob(pattern)):
        path.unlink()


def read_patient_spans(tmp_path, participant, *lines):
    path = tmp_path / "transcript.csv"
    rows = [("start_time", "stop_time", "speaker", "value"), *lines]
    path.write_text("".join("\t".join(map(str, row)) + "\r\n\r\n" for row in rows))
    return find_exclusive_spans(round_turns(read_daic_woz_turns(participant, path)), PATIENT)


@pytest.mark.parametrize(
    ("name", "row_count", "label", "labelled_count"),
    [
        ("avec2014", 36, "bdi", 36),
        ("avec2018", 18, "ymrs", 14),
        ("daic_woz", 18, "phq8", 18),
        ("edaic", 18, "phq8", 18),
        ("emodb", 30, "emotion", 30),
        ("ravdess", 30, "emotion", 30),
    ],
)
def test_reader_reads_whole_corpus_from_relative_path(
    build_corpus, monkeypatch, name, row_count, label, labelled_count
):
    monkeypatch.chdir(build_corpus(name))
    utterances = READERS[name](Path())
    assert len(index_by_id(utterances)) == len(utterances) == row_count
    assert sum(label in utterance.columns for utterance in utterances) == labelled_count
    for utterance in utterances:
        path = Path(utterance.source.location)
        assert path.is_absolute() and path.is_file() and Path(utterance.columns.get("video", path)).is_file()
        assert utterance.origin and not utterance.problem and all(utterance.columns.values())


@pytest.mark.parametrize("name", READERS)
def test_reader_ignores_symlinks_duplicates_and_hidden_files(build_corpus, tmp_path, name):
    (tmp_path / "a link").symlink_to(build_corpus(name))
    (tmp_path / "loop").symlink_to(tmp_path)
    shutil.copytree(build_corpus(name), tmp_path / "mirror")
    for path in list((tmp_path / "mirror").rglob("*.*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0")
    assert list(index_by_id(READERS[name](tmp_path))) == list(index_by_id(READERS[name](build_corpus(name))))


@pytest.mark.parametrize("name", READERS)
def test_reader_rejects_empty_or_missing_directory(tmp_path, name):
    with pytest.raises(UserError, match="found no recording named like"):
        READERS[name](tmp_path)
    with pytest.raises(UserError, match="absent is not a directory"):
        READERS[name](tmp_path / "absent")


@pytest.mark.parametrize(
    ("name", "pattern", "message"),
    [
        ("avec2014", "20[45]_1_Depression.csv", "no 204_1_Depression.csv, 205_1_Depression.csv below"),
        ("avec2014", "204_*.mp4", "no recording of the rated visits 204_1"),
        ("avec2018", "labels_metadata.csv", "no labels_metadata.csv"),
        ("daic_woz", "dev_split*", "no dev_split_Depression_AVEC2017.csv"),
        ("daic_woz", "*test_split*", "full_test_split.csv .* 314, 315, 316, 317"),
        ("daic_woz", "*_TRANSCRIPT.csv", "no transcript named like"),
        ("edaic", "train_split.csv", "no train_split.csv"),
    ],
)
def test_reader_reports_missing_files(copy_corpus, name, pattern, message):
    root = copy_corpus(name)
    remove_files(root, pattern)
    with pytest.raises(UserError, match=message):
        READERS[name](root)


@pytest.mark.parametrize(
    ("name", "pattern", "row_id", "problem"),
    [
        ("avec2014", "204_1_Northwind*", "204_1_Northwind", "204_1_Northwind_video.mp4"),
        ("avec2018", "dev_002.*", "dev_002", "dev_002.wav"),
        ("daic_woz", "303_AUDIO.wav", "303", "303_AUDIO.wav"),
        ("edaic", "303_Transcript.csv", "303", "303_Transcript.csv"),
    ],
)
def test_reader_sets_problem_for_missing_recording(copy_corpus, name, pattern, row_id, problem):
    root = copy_corpus(name)
    remove_files(root, pattern)
    (unusable,) = (utterance for utterance in READERS[name](root) if utterance.problem)
    assert unusable.id == row_id and problem in unusable.problem


@pytest.mark.parametrize(
    ("name", "pattern", "old", "new", "message"),
    [
        ("avec2014", "205_1_Depression.csv", "\n", "0\n", "205_1_Depression.csv.*from 0 to 63"),
        ("avec2018", "labels_*", "Total_YMRS", "Total", "no column Total_YMRS"),
        ("avec2018", "labels_*", "1, train", "4, train", "line 2: ManiaLevel is 4"),
        ("avec2018", "labels_*", "train_002", "train_001", "line 3: train_001 is listed twice"),
        ("avec2018", "labels_*", "train_002", "train_099", "no line for train_002"),
        ("daic_woz", "dev_split*", "310,", "300,", "line 2: 300 is also in .*train_split"),
        ("daic_woz", "303_TRANSCRIPT.csv", "2.5", "soon", "line 3: stop_time is 'soon'"),
        ("daic_woz", "303_TRANSCRIPT.csv", "Ellie", "Eve", "line 2: speaker is 'Eve'"),
    ],
)
def test_reader_rejects_invalid_cell_with_its_origin(copy_corpus, name, pattern, old, new, message):
    root = copy_corpus(name)
    (path,) = root.rglob(pattern)
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(UserError, match=message):
        READERS[name](root)


def test_read_avec2014_groups_tasks_into_visit_bags(copy_corpus):
    root = copy_corpus("avec2014")
    (root / "Development").rename(root / "dev")
    shutil.rmtree(root / "AVEC2014_Labels_Testset")
    rows = index_by_id(read_avec2014(root))
    assert Counter(row.columns["split"] for row in rows.values()) == {"train": 20, "dev": 8, "test": 8}
    assert all(("bdi" in row.columns) == (row.columns["split"] != "test") for row in rows.values())
    freeform, northwind = rows["205_1_Freeform"], rows["205_1_Northwind"]
    assert freeform.speaker == "205" and freeform.source.location.endswith("205_1_Freeform_audio.mp4")
    assert northwind.columns == {
        "split": "train",
        "bag": "205_1",
        "part": "Northwind",
        "visit": "1",
        "bdi": next(root.rglob("205_1_Depression.csv")).read_text().strip(),
        "video": northwind.source.location,
    }
    (root / "dev").rename(root / "extra")
    with pytest.raises(UserError, match="in no directory named Training"):
        read_avec2014(root)


def test_read_avec2014_pairs_videos_with_their_labels(build_corpus):
    rows = [row for row in read_avec2014(build_corpus("avec2014")) if row.columns["part"] == "Freeform"]
    scores = np.array([float(row.columns["bdi"]) for row in rows])
    vectors = np.array([lgbp_top(row.columns["video"]) for row in rows])
    vectors -= vectors[:10].mean(axis=0)
    predicted = vectors[10:] @ vectors[:10].T @ (scores[:10] - scores[:10].mean())
    assert np.corrcoef(predicted, scores[10:])[0, 1] > 0.8


def test_read_avec2018_reads_levels_and_unlabelled_test_set(copy_corpus):
    root = copy_corpus("avec2018")
    remove_files(root, "dev_001.wav")
    rows = index_by_id(read_avec2018(root))
    assert [rows[f"train_00{n}"].columns["level"] for n in (1, 2, 3)] == ["remission", "hypomania", "mania"]
    assert (rows["train_002"].speaker, rows["train_002"].columns["gender"]) == ("2", "m")
    assert rows["dev_001"].source.location.endswith("dev_001.mp4")
    assert rows["test_001"].speaker == "" and set(rows["test_001"].columns) == {"split", "video"}


@pytest.mark.parametrize("name", ["daic_woz", "edaic"])
def test_daic_reader_returns_one_row_with_participant_turns(build_corpus, name):
    row = apply_interview_options(index_by_id(READERS[name](build_corpus(name))), InterviewOptions())["314"]
    assert tuple(find_exclusive_spans(row.turns, PATIENT)) == corpus_trees.DAIC_TURNS
    score = str(round(24 * list(corpus_trees.generate_people(1))[14].severity))
    assert row.columns == {"split": "test", "gender": "f", "phq8": score, "turns": row.columns["turns"]}


def test_read_daic_woz_leaves_test_set_unlabelled_without_full_list(copy_corpus):
    root = copy_corpus("daic_woz")
    remove_files(root, "full_test_split.csv")
    assert {row.columns["split"] for row in read_daic_woz(root) if "phq8" not in row.columns} == {"test"}


def test_read_daic_woz_turns_keeps_only_participant_speech(tmp_path):
    assert read_patient_spans(
        tmp_path,
        "300",
        (1, 3, "Participant", "before the interview"),
        (10, 12, "Ellie", "hi"),
        (11, 20, "Participant", 'an "open quote'),
        (15, 16, "Ellie", "mhm"),
        (21, 23, "Participant", "scrubbed_entry"),
        (24, 25, "Participant", "<synch>"),
        (26, 26.1, "Participant", "uh"),
    ) == [(12, 15), (16, 20)]


@pytest.mark.parametrize(
    ("participant", "expected"),
    [
        ("451", [(280, 430)]),  # no interviewer in the transcript
        ("373", [(280, 395), (428, 430)]),
        ("444", [(280, 286), (387, 430)]),
        ("318", [(314.32, 464.32)]),
        ("321", [(283.84, 433.84)]),
        ("341", [(286.19, 436.19)]),
        ("362", [(296.86, 446.86)]),
    ],
)
def test_read_daic_woz_turns_corrects_known_errors(tmp_path, participant, expected):
    assert read_patient_spans(tmp_path, participant, (280, 430, "Participant", "well")) == expected


@pytest.mark.parametrize("seed", range(10))
def test_read_daic_woz_turns_matches_per_second_reference(tmp_path, seed):
    rng = np.random.default_rng(seed)
    lines, speaking = [(0, 1, "Ellie", "hi")], {"Ellie": {0}, "Participant": set()}
    for start, length in rng.integers((0, 0), (60, 6), (25, 2)):
        speaker = rng.choice(list(speaking))
        lines.append((start, start + length, speaker, "word"))
        speaking[speaker] |= set(range(start, start + length))
    patient_seconds = [
        second for span in read_patient_spans(tmp_path, "300", *lines) for second in range(*map(int, span))
    ]
    assert (
        set(patient_seconds) & (speaking["Participant"] | speaking["Ellie"])
        == speaking["Participant"] - speaking["Ellie"]
    )
    pauses = set(patient_seconds) - speaking["Participant"]
    assert all({second - gap for gap in range(1, 6)} & speaking["Participant"] for second in pauses)


def test_read_edaic_turns_drops_invalid_timestamps(tmp_path):
    path = tmp_path / "transcript.csv"
    path.write_text("Start_Time,End_Time,Text,Confidence\n5,8,a,1\n20,25,b,1\n30,28,c,1\n40,42,d,1\n5,60,e,1\n")
    assert find_exclusive_spans(read_edaic_turns("318", path), PATIENT) == [(5, 8), (20, 25), (40, 42)]


def test_read_emodb_parses_file_names(tmp_path):
    for letter in "WLEAFTN":
        (tmp_path / f"08b10{letter}c.wav").touch()
    rows = index_by_id(read_emodb(tmp_path))
    emotions = ["anger", "boredom", "disgust", "fear", "happiness", "sadness", "neutral"]
    assert [rows[f"08b10{letter}c"].columns["emotion"] for letter in "WLEAFTN"] == emotions
    assert {(row.speaker, row.columns["gender"]) for row in rows.values()} == {("08", "f")}
    (tmp_path / "again").mkdir()
    (tmp_path / "again/08b10Wc.wav").write_bytes(b"other")
    with pytest.raises(UserError, match="differ"):
        read_emodb(tmp_path)


def test_read_ravdess_merges_modalities_of_each_take(tmp_path):
    fearful, sung, silent = "01-06-01-02-01-12", "02-02-01-01-01-03", "01-08-01-01-01-01"
    for name in (f"03-{fearful}.wav", f"01-{fearful}.mp4", f"02-{fearful}.mp4", f"01-{sung}.mp4", f"02-{silent}.mp4"):
        (tmp_path / name).touch()
    rows = index_by_id(read_ravdess(tmp_path))
    assert set(rows) == {fearful, sung, silent} and "silent video" in rows[silent].problem
    assert (rows[fearful].speaker, rows[fearful].source.location) == ("12", f"{tmp_path}/03-{fearful}.wav")
    video = f"{tmp_path}/01-{fearful}.mp4"
    assert rows[fearful].columns == {"emotion": "fearful", "gender": "f", "style": "speech", "video": video}
    assert rows[sung].columns == {
        "emotion": "calm",
        "gender": "m",
        "style": "song",
        "video": rows[sung].source.location,
    }


def test_read_avec2018_excludes_separator_sounds(copy_corpus):
    root = copy_corpus("avec2018")
    (directory := root / "sound_separator/sound_separator").mkdir(parents=True)
    (directory / "train_001.csv").write_text("0.5;1.25\n")
    rows = apply_interview_options(index_by_id(read_avec2018(root)), InterviewOptions())
    assert [span[0] for span in find_exclusive_spans(rows["train_001"].turns, PATIENT)] == [0, 1.25]
    assert rows["train_002"].turns == ()
