"""Replacing files in directories that voxmood 0.2.0 wrote, which have no digests, must never lose an edit."""

import json

import pytest

from voxmood.errors import UserError
from voxmood.storage.directories import OwnedDirectory

# By name: the writer that owns the file, and its content as voxmood 0.2.0 wrote it.
LEGACY_FILES = {
    "scores.tsv": ("scores", "id\tpath\tspeaker\tstatus\tprediction\tflags\na\ta.wav\ts\tok\t7\t\n"),
    "bags.tsv": ("scores", "bag\tspeaker\tstatus\tprediction\tflags\nb\ts\tok\t7\t\n"),
    "speakers.tsv": ("scores", "speaker\tstatus\tprediction\tflags\ns\tok\t7\t\n"),
    "results.tsv": ("scores", "system\tset\tsubset\tmetric\tvalue\tci_low\tci_high\tn\nfinal\t\tall\tmae\t7\t\t\t1\n"),
    "timeline.tsv": ("scores", "id\tsystem\tstart\tend\tprediction\tclass\na\tivector\t0\t1\t7\tlow\n"),
    "textgrids/a.TextGrid": ("scores", '        name = "ivector"\n            text = "7"\n'),
    "utt2score": ("lists", "a 7\n"),
    "utt2age": ("copy", "a 70\n"),
    "experiment.json": ("experiment", '{"settings":{"corpus":"sheet","seed":7}}'),
    "fits/list": ("experiment", "fold7 train test\n"),
    "model/MODEL_CARD.md": ("output", "The RMSE is 7.\n"),
    "arrays.safetensors": ("output", "binary"),
    "ark/feats.ark": ("output", "binary"),
}
TEXT_NAMES = [name for name, (_, text) in LEGACY_FILES.items() if text != "binary"]
CARD = "model/MODEL_CARD.md"


@pytest.fixture
def directory(tmp_path):
    """A directory with `LEGACY_FILES` and the marker files of voxmood 0.2.0."""
    sizes = {name: len(text) for name, (writer, text) in LEGACY_FILES.items() if writer == "output"}
    markers = {
        ".cache/all.jsonl": "",
        ".written_lists": "utt2score\n",
        ".copied_lists": "utt2age\n",
        ".stamp.json": json.dumps({"files": sizes}),
    }
    for name, text in (markers | {name: text for name, (_, text) in LEGACY_FILES.items()}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def open_as_owner(directory, name):
    return OwnedDirectory(directory, LEGACY_FILES[name][0])


def change_digit(path):
    """Edit the file without changing its size or header, and return its new text."""
    text = path.read_text().replace("7", "9")
    path.write_text(text)
    return text


def read_backups(directory):
    root = directory / ".backup"
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


def test_stage_files_backs_up_legacy_scores_with_a_note(directory, capsys):
    edited = LEGACY_FILES["scores.tsv"][1].replace("7\t\n", "7\tphoned the patient\n")
    (directory / "scores.tsv").write_text(edited)
    with OwnedDirectory(directory, "scores").stage_files() as staging_directory:
        (staging_directory / "scores.tsv").write_text("new")
    assert (directory / "scores.tsv").read_text() == "new"
    assert read_backups(directory)["scores.tsv"] == edited
    (notice,) = capsys.readouterr().err.splitlines()
    assert "scores.tsv" in notice
    assert str(directory / ".backup") in notice


@pytest.mark.parametrize("name", TEXT_NAMES)
def test_update_files_backs_up_a_legacy_file_before_replacing_it(name, directory):
    edited = change_digit(directory / name)
    open_as_owner(directory, name).update_files({name: b"new"})
    assert (directory / name).read_text() == "new"
    assert read_backups(directory) == {name: edited}


@pytest.mark.parametrize("name", TEXT_NAMES)
def test_update_files_backs_up_a_legacy_file_instead_of_deleting_it(name, directory):
    edited = change_digit(directory / name)
    open_as_owner(directory, name).update_files({}, {name})
    assert not (directory / name).exists()
    assert read_backups(directory) == {name: edited}


def test_remove_outdated_backs_up_a_legacy_file_of_another_writer(directory):
    edited = change_digit(directory / CARD)
    OwnedDirectory(directory, "lists").remove_outdated([CARD])
    assert not (directory / CARD).exists()
    assert read_backups(directory) == {CARD: edited}


def test_update_files_backs_up_a_legacy_file_after_the_records_were_saved(directory):
    edited = change_digit(directory / "scores.tsv")
    OwnedDirectory(directory, "score-logs").reserve_names(["log/score.1.log"])
    OwnedDirectory(directory, "scores").update_files({"scores.tsv": b"new"})
    assert read_backups(directory) == {"scores.tsv": edited}


def test_update_files_keeps_an_existing_backup(directory):
    (directory / ".backup/model").mkdir(parents=True)
    (directory / ".backup" / CARD).write_text("older")
    open_as_owner(directory, CARD).update_files({CARD: b"new"})
    assert read_backups(directory) == {CARD: LEGACY_FILES[CARD][1], f"{CARD}.1": "older"}


def test_update_files_makes_no_backup_of_identical_binary_or_rewritten_files(directory, capsys):
    files = {CARD: LEGACY_FILES[CARD][1].encode(), "arrays.safetensors": b"new", "ark/feats.ark": b"new"}
    OwnedDirectory(directory, "output").replace_files(files)
    OwnedDirectory(directory, "output").replace_files({CARD: b"new"})
    assert (directory / CARD).read_text() == "new"
    assert not (directory / ".backup").exists()
    assert not capsys.readouterr().err


def test_update_files_rejects_a_resized_stamped_file(directory):
    (directory / CARD).write_text("Approved by the ethics board.\n")
    with pytest.raises(UserError, match=r"MODEL_CARD\.md: the file was modified"):
        open_as_owner(directory, CARD).update_files({CARD: b"new"})
    assert (directory / CARD).read_text() == "Approved by the ethics board.\n"


def test_replace_files_moves_nothing_after_a_conflict(directory):
    (directory / "notes.txt").write_text("notes")
    with pytest.raises(UserError, match=r"notes\.txt: the file exists and was not written by this step"):
        OwnedDirectory(directory, "scores").replace_files({"scores.tsv": b"new", "notes.txt": b"new"})
    assert (directory / "scores.tsv").read_text() == LEGACY_FILES["scores.tsv"][1]
    assert not (directory / ".backup").exists()
