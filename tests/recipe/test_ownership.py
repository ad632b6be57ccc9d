"""voxmood replaces or deletes only files that it wrote and that have not been modified since.

Any other file at an output path is a conflict, which stops the run with an error that names it. Files at other paths
are preserved.
"""

import shutil

import pytest

from helpers.in_process import get_error_in_process, run_in_process
from helpers.lists import write_files
from helpers.recipe import prepare_options, read_tsv, run_script, write_rows
from helpers.small_study import STATISTICS_ONLY, read_small_rows, write_small_sheet

CONF = STATISTICS_ONLY + "  ivector: {input: iv}\nextractors: {iv: {num_gauss: 4, ivector_dim: 3, window: 1}}\n"
USER_TEXT = "Written by the user\n"

RERUN = ["run.sh", "--exp", "exp", "--nj", 1]
SCORE = ["steps/score.sh", "--nj", 1, "exp/model"]
STEPS = {
    "data": ["steps/make_mfcc.sh", "--nj", 1, "data"],
    "ubm": ["steps/train_ubm.sh", "--nj", 1, "data", 4, "ubm"],
    "extractor": ["steps/train_ivector_extractor.sh", "--nj", 1, "--ivector-dim", 3, "ubm", "data", "extractor"],
    "ivectors": ["steps/extract_ivectors.sh", "--nj", 1, "extractor", "data", "ivectors"],
    "exported": ["steps/export_extractor.sh", "extractor", "exported"],
}


def prepare_first_run(directory, *arguments):
    return ["run.sh", *prepare_options(directory, write_small_sheet(directory), CONF), "--nj", 1, *arguments]


def write_data_directory(directory):
    rows = read_small_rows()
    wav_scp, utt2spk = ("".join(f"{row['speaker']} {row[column]}\n" for row in rows) for column in ("path", "speaker"))
    write_files(directory / "data", {"wav.scp": wav_scp, "utt2spk": utt2spk})


@pytest.fixture(scope="module")
def study_and_snapshot(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ownership") / "study"
    directory.mkdir()
    run_in_process(*prepare_first_run(directory), cwd=directory)
    run_in_process(*SCORE, "--timeline", "sheet.csv", "out", cwd=directory)
    write_rows(directory / "paths.csv", [{"path": row["path"]} for row in read_small_rows()])
    write_data_directory(directory)
    for step in STEPS.values():
        run_in_process(*step, cwd=directory)
    return directory, shutil.copytree(directory, directory.with_name("snapshot"), symlinks=True)


@pytest.fixture
def study(study_and_snapshot):
    """A finished `exp`, a scored `out` and the steps' outputs, restored in place because they hold absolute paths."""
    directory, snapshot = study_and_snapshot
    shutil.rmtree(directory)
    return shutil.copytree(snapshot, directory, symlinks=True)


def assert_conflict(path, command, cwd, runner=run_in_process):
    """Assert that `command` fails on `path` without modifying it, and writes `path` after the file is moved."""
    content = path.read_bytes()
    assert path.name in get_error_in_process(*command, cwd=cwd)
    assert path.read_bytes() == content
    moved_path = path.rename(cwd / "moved_away")
    runner(*command, cwd=cwd)
    assert path.read_bytes() != content
    assert moved_path.read_bytes() == content


def assert_files_preserved(paths, command, cwd):
    contents = {path: path.read_bytes() for path in paths}
    run_in_process(*command, cwd=cwd)
    assert {path: path.exists() and path.read_bytes() for path in paths} == contents


def write_user_file(path, text=USER_TEXT):
    write_files(path.parent, {path.name: text})
    return path


def append_line(path):
    return write_user_file(path, path.read_text() + USER_TEXT)


def change_last_digit(path):
    """Edit the file without changing its size."""
    text = path.read_text()
    index = max(text.rfind(digit) for digit in "0123456789")
    return write_user_file(path, text[:index] + str((int(text[index]) + 1) % 10) + text[index + 1 :])


def add_notes_to_every_directory(root):
    directories = [root, *(path for path in root.rglob("*") if path.is_dir())]
    visible_directories = [directory for directory in directories if "/." not in f"/{directory.relative_to(root)}"]
    return [write_user_file(directory / "notes.txt") for directory in visible_directories]


# Experiments


@pytest.mark.parametrize(
    ("name", "last_stage"),
    [
        ("exp/experiment.json", 0),
        ("exp/fits/list", 0),
        ("exp/fits/main/data/train/wav.scp", 0),
        ("shared/all/utt2spk", 0),
        ("shared/features/mfcc/feats.scp", 1),
        ("exp/log/make_mfcc.1.log", 1),
        ("exp/fits/main/ubm/mfcc-4/final.dubm", 2),
    ],
)
def test_first_run_fails_on_conflicting_file(name, last_stage, tmp_path):
    command = prepare_first_run(tmp_path, "--data", "shared", "--stop-stage", last_stage)
    runner = run_script if name.endswith(".log") else run_in_process  # only a launcher writes logs
    assert_conflict(write_user_file(tmp_path / name), command, tmp_path, runner)


def test_first_run_names_each_conflicting_result_and_preserves_other_files(tmp_path):
    exp, command = tmp_path / "exp", prepare_first_run(tmp_path, "--data", "shared")
    names = {"RESULTS", "predictions.tsv", "predictions/ridge.tsv", "model/manifest.json"}
    conflicts = {name: write_user_file(exp / name) for name in names}
    other_names = ("exp/model/final.mdl", "exp/fits/old/list", "exp/predictions/user.tsv", "exp/figures/user.svg")
    other_names += ("exp/log/user.1.log", "exp/fits/main/data/train/notes.txt", "shared/features/mfcc/user.ark")
    other_names += ("shared/features/mfcc/ark/user.ark",)  # where earlier versions kept their archives
    other_files = [write_user_file(tmp_path / name) for name in other_names]
    while conflicts:
        message = get_error_in_process(*command, cwd=tmp_path)
        assert all(path.read_text() == USER_TEXT for path in [*conflicts.values(), *other_files])
        reported_names = [name for name in conflicts if conflicts[name].name in message]
        assert reported_names, message
        for name in reported_names:
            conflicts.pop(name).unlink()
    assert_files_preserved(other_files, command, tmp_path)
    assert "Verdict" in (exp / "RESULTS").read_text()


def test_first_run_does_not_overwrite_source_sheet_with_predictions(tmp_path):
    rows = read_small_rows()
    text = "".join("\t".join(cells) + "\n" for cells in [rows[0], *(row.values() for row in rows)])
    sheet = write_user_file(tmp_path / "exp/predictions.tsv", text)
    assert sheet.name in get_error_in_process(
        "run.sh", *prepare_options(tmp_path, sheet, STATISTICS_ONLY), cwd=tmp_path
    )
    assert sheet.read_text() == text


@pytest.mark.parametrize(
    ("name", "modify", "stage"),
    [
        ("predictions.tsv", change_last_digit, 10),
        ("model/manifest.json", append_line, 9),
        ("fits/main/systems/ridge/predictions.tsv", write_user_file, 8),
        ("data/all/utt2score", change_last_digit, 0),
    ],
)
def test_rerun_fails_on_modified_file(name, modify, stage, study):
    command = [*RERUN, "--stage", stage, "--stop-stage", stage]
    assert_conflict(modify(study / "exp" / name), command, study)


def test_rerun_rebuilds_truncated_files_and_corrupt_arrays(study):
    fit = study / "exp/fits/main"
    table, arrays = fit / "ubm/mfcc-4/final.dubm", fit / "extractor/iv/extractor.safetensors"
    archive = next((fit / "ivectors/iv").rglob("*.ark"))
    original_content = table.read_bytes()
    table.write_bytes(original_content[:100])
    for path in (arrays, archive):
        path.write_bytes(b"damaged")
    run_in_process(*RERUN, "--stop-stage", 4, cwd=study)
    assert table.read_bytes() == original_content
    assert not any(path.exists() and path.read_bytes() == b"damaged" for path in (arrays, archive))


def test_rerun_that_drops_systems_and_sets_preserves_user_files(study):
    user_files = add_notes_to_every_directory(study / "exp")
    assert_files_preserved(user_files, [*RERUN, "--folds", 2, "--systems", "ridge"], study)
    assert {row["set"] for row in read_tsv(study / "exp/predictions.tsv")} == {"cv"}
    assert not (study / "exp/predictions/ivector.tsv").exists()
    assert_files_preserved(user_files, [*RERUN, "--folds", 3, "--stage", 0, "--stop-stage", 1], study)


@pytest.mark.parametrize("target_exists", [True, False], ids=["existing_target", "dangling"])
def test_rerun_neither_replaces_nor_follows_conflicting_symlink(target_exists, study):
    link, target = study / "exp/model/manifest.json", study / "my_manifest.json"
    if target_exists:
        write_user_file(target)
    link.unlink()
    link.symlink_to(target)
    assert link.name in get_error_in_process(*RERUN, "--stage", 9, "--stop-stage", 9, cwd=study)
    assert link.readlink() == target
    assert target.read_text() == USER_TEXT if target_exists else not target.exists()


# Standalone steps


@pytest.mark.parametrize(
    "name",
    ["ubm/final.dubm", "extractor/objective", "ivectors/ivector.scp", "exported/final.ie", "exported/delta_opts"],
)
def test_step_fails_on_file_from_another_program(name, study):
    directory = name.split("/")[0]
    shutil.rmtree(study / directory)
    assert_conflict(write_user_file(study / name), STEPS[directory], study)


def test_train_ubm_fails_if_kaldi_replaced_its_output(study):
    kaldi_ubm = write_user_file(study / "ubm/final.dubm", "<DiagGMM> trained for a week </DiagGMM>\n")
    script, *arguments = STEPS["ubm"]
    assert_conflict(kaldi_ubm, [script, "--force", *arguments], study)


def test_step_rerun_preserves_user_files(study):
    shutil.rmtree(study / "exported")  # it has no --force
    user_files = [path for directory in STEPS for path in add_notes_to_every_directory(study / directory)]
    user_files += [write_user_file(study / name) for name in ("ivectors/ark/user.ark", "extractor/user.safetensors")]
    for directory, (script, *arguments) in STEPS.items():
        force_option = [] if directory == "exported" else ["--force"]
        assert_files_preserved(user_files, [script, *force_option, *arguments], study)


def test_make_mfcc_backs_up_external_features_and_never_overwrites_a_backup(tmp_path):
    write_data_directory(tmp_path)
    external_tables = ["s01 first.ark:3\n", "s01 second.ark:3\n"]
    for text in external_tables:
        write_user_file(tmp_path / "data/feats.scp", text)
        run_in_process(*STEPS["data"], cwd=tmp_path)
        assert len((tmp_path / "data/feats.scp").read_text().splitlines()) == 12
    assert [(tmp_path / "data/.backup" / name).read_text() for name in ("feats.scp.1", "feats.scp")] == external_tables


# Scoring


@pytest.mark.parametrize("name", ["scores.tsv", "speakers.tsv", "results.tsv", "textgrids/s01.TextGrid"])
def test_score_fails_on_conflicting_file(name, study):
    (written_path,) = (study / "out").glob(name.replace("s01", "*s01*"))
    path = write_user_file(study / "new" / written_path.relative_to(study / "out"))
    assert_conflict(path, [*SCORE, "--timeline", "sheet.csv", "new"], study)


def test_score_preserves_other_files(study):
    names = (".cache/x.jsonl", ".cache/x.tracks", "textgrids/my.TextGrid", "speakers.tsv", "results.tsv", "log/my.log")
    user_files = [write_user_file(study / "new" / name) for name in names]
    assert_files_preserved(user_files, [*SCORE, "--timeline", "paths.csv", "new"], study)
    assert len(read_tsv(study / "new/scores.tsv")) == 12


@pytest.mark.parametrize(
    ("pattern", "modify"),
    [("speakers.tsv", write_user_file), ("results.tsv", append_line), ("textgrids/*s01*", change_last_digit)],
)
def test_score_rerun_fails_on_modified_file(pattern, modify, study):
    (path,) = (study / "out").glob(pattern)
    assert_conflict(modify(path), [*SCORE, "--timeline", "sheet.csv", "out"], study)


def test_score_rerun_deletes_only_its_unmodified_stale_files(study):
    out = study / "out"
    edited, *untouched = sorted((out / "textgrids").iterdir())
    user_files = [write_user_file(out / "textgrids/my.TextGrid"), write_user_file(out / ".cache/x.jsonl")]
    assert_files_preserved(user_files, [*SCORE, "--timeline", "--force", "sheet.csv", "out"], study)

    user_files.append(append_line(edited))
    score_paths_only = [*SCORE, "paths.csv", "out"]
    assert_files_preserved(user_files, score_paths_only, study)
    assert not any(path.exists() for path in [out / "speakers.tsv", out / "results.tsv", *untouched])

    user_files += [write_user_file(out / "speakers.tsv"), write_user_file(out / "results.tsv")]
    assert_files_preserved(user_files, score_paths_only, study)


def test_score_does_not_overwrite_edited_scores_that_are_its_input(study):
    scores = study / "out/scores.tsv"
    header, *lines = scores.read_text().splitlines()
    text = "".join([f"{header}\tscore\n", *(f"{line}\t{rating}\n" for rating, line in enumerate(lines))])
    scores.write_text(text)
    assert scores.name in get_error_in_process(*SCORE, "out/scores.tsv", "out", cwd=study)
    assert scores.read_text() == text
