"""Experiments and output directories that released versions wrote are recognised as voxmood's, and still work."""

import shutil

import kaldi_io
import numpy as np
import pytest

from helpers.in_process import get_error_in_process, run_in_process
from helpers.lists import write_files
from helpers.recipe import read_metric, read_tsv, run_script
from helpers.released import VERSIONS, correct_clipping, unpack_archive
from helpers.tables import assert_rows_match
from voxmood.data import disclosure

# The commands that wrote each output directory, which is their last argument.
SCORE_COMMANDS = {
    "0.2.0": ["steps/score.sh", "--timeline", "exp/model", "recordings/ratings.csv", "out"],
    "0.3.0": [
        "steps/score.sh",
        "--timeline",
        "--explain",
        "--features",
        "exp/model",
        "recordings/follow_up.csv",
        "out",
    ],
}
EXPORT_COMMAND = ["steps/export_features.sh", "--praat", "recordings/s01.flac", "measures"]
DIARIZE_COMMAND = ["steps/diarize.sh", "recordings/interview.flac", "turns"]

# Retraining reproduces these tables. The others depend on the stack, prosody or augmented copies, which have changed.
REPRODUCED_TABLES = {
    "0.2.0": ["predictions/ivector.tsv", "predictions/statistics.tsv"],
    "0.3.0": ["predictions/baseline-*.tsv", "predictions/covariates.tsv", "predictions/ivector.tsv", "prosody.tsv"],
}
EXPERIMENT_TABLES = {"0.2.0": ["predictions.tsv"], "0.3.0": ["predictions.tsv", "predictions/*.tsv", "sweeps.tsv"]}
KEY_COLUMNS = "id", "speaker", "set", "fit", "status", "truth", "system", "candidate"
SCORE_TABLES = {"0.2.0": ["scores.tsv", "speakers.tsv", "timeline.tsv"], "0.3.0": ["*.tsv"]}
RETRAINING_TOLERANCES = {"0.2.0": 0.05, "0.3.0": 0.01}
SCORING_TOLERANCE = 0.01
UTTERANCE_COUNTS = {"0.2.0": 12, "0.3.0": 16}
MFCC_OPTIONS = {"0.2.0": [], "0.3.0": ["--cut-silence", "true"]}  # the front end of each experiment


def run_command(command, *options, cwd, runner=run_in_process):
    script, *arguments = command
    runner(script, "--nj", 1, *options, *arguments, cwd=cwd)


def add_user_files(directory, names):
    """Write a file for each of `names` in `directory`, and return their contents by path."""
    texts = {name: f"User file {name}\n" for name in names}
    write_files(directory, texts)
    return {directory / name: text for name, text in texts.items()}


def assert_files_unchanged(texts_by_path):
    assert {path: path.read_text() for path in texts_by_path} == texts_by_path


def read_tables(directory, patterns):
    """Return the rows of the tables that match `patterns`, by path. The prose in dictionary.tsv may change."""
    paths = [path for pattern in patterns for path in directory.glob(pattern) if path.name != "dictionary.tsv"]
    assert len(paths) >= len(patterns)
    return {path: list(map(correct_clipping, read_tsv(path))) for path in paths}


def read_key_columns(directory, patterns):
    return {
        path: [{column: row[column] for column in KEY_COLUMNS if column in row} for row in rows]
        for path, rows in read_tables(directory, patterns).items()
    }


def assert_tables_unchanged(rows_by_path, tolerance):
    for path, expected_rows in rows_by_path.items():
        if path.name == "results.tsv":
            assert_metrics_unchanged(read_tsv(path), expected_rows, tolerance)
        else:
            assert_rows_match(read_tsv(path), expected_rows, tolerance)


def assert_metrics_unchanged(actual_rows, released_rows, tolerance):
    """Compare the values, allowing for the changelog: new intervals, one renamed metric, and no `ccc` of a constant."""
    actual = {(row["system"], row["set"], row["subset"], row["metric"]): row for row in actual_rows}
    for row in (row for row in released_rows if (row["system"], row["metric"]) != ("baseline-mean", "ccc")):
        is_renamed = row["metric"] == "slope" and row["subset"] in ("between", "within")
        key = row["system"], row["set"], row["subset"], "responsiveness" if is_renamed else row["metric"]
        assert_rows_match([actual[key]], [{"value": row["value"], "n": row["n"]}], tolerance)


def list_visible_files(directory):
    """Return the files under `directory` that are neither hidden nor logs, as relative paths."""
    paths = [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
    return {path for path in paths if not any(part.startswith(".") or part == "log" for part in path.parts)}


def read_ivectors(scp_path, excluded_keys=()):
    entries = sorted(kaldi_io.read_vec_flt_scp(str(scp_path)))
    return np.array([vector for key, vector in entries if key not in excluded_keys])


def read_features(data_directory):
    return np.vstack([matrix for _, matrix in sorted(kaldi_io.read_mat_scp(str(data_directory / "feats.scp")))])


@pytest.mark.parametrize("version", VERSIONS)
def test_experiment_rerun_reproduces_results_and_keeps_user_files(version, tmp_path, monkeypatch):
    monkeypatch.setattr(disclosure, "MIN_SHARING_SPEAKERS", 1)  # 0.3.0 gave each speaker's age a category of its own
    root = unpack_archive("finished.tar.xz", tmp_path, version)
    exp, tolerance = root / "exp", RETRAINING_TOLERANCES[version]
    expected_tables = read_key_columns(exp, EXPERIMENT_TABLES[version]) | read_tables(exp, REPRODUCED_TABLES[version])
    expected_rmse = read_metric(exp, "ivector", "rmse")
    subdirectories = ["", "model/", "predictions/", "figures/", "log/"]
    subdirectories += ["data/all/", "data/features/mfcc/", "fits/main/data/train/"]
    if version != "0.2.0":
        subdirectories += ["data/copies/", "data/tracks/mfcc/", "data/vectors/joined/", "data/features/mfcc/ark/"]
    user_files = add_user_files(exp, [f"{subdirectory}notes.txt" for subdirectory in subdirectories])

    run_in_process("run.sh", "--exp", "exp", "--nj", 1, cwd=root, draw_figures=True)
    assert_tables_unchanged(expected_tables, tolerance)
    assert read_metric(exp, "ivector", "rmse") == pytest.approx(expected_rmse, abs=tolerance)
    assert_files_unchanged(user_files)

    expected_scores = read_key_columns(root / "out", ["scores.tsv"])
    run_command(SCORE_COMMANDS[version], cwd=root)  # the retrained model, into the released output directory
    assert_tables_unchanged(expected_scores, tolerance)
    run_command([*SCORE_COMMANDS[version][:-1], "new_out"], cwd=root)
    assert read_tsv(root / "out/scores.tsv") == read_tsv(root / "new_out/scores.tsv")  # no old score was reused


@pytest.mark.parametrize("version", VERSIONS)
def test_experiment_rerun_refuses_to_overwrite_edited_file(version, tmp_path):
    root = unpack_archive("finished.tar.xz", tmp_path, version)
    model_card = root / "exp/model/MODEL_CARD.md"
    edited_text = model_card.read_text() + "\nApproved by the ethics board.\n"
    model_card.write_text(edited_text)
    assert "MODEL_CARD.md" in get_error_in_process("run.sh", "--exp", "exp", "--nj", 1, "--stage", 0, cwd=root)
    assert model_card.read_text() == edited_text


@pytest.mark.parametrize("options", [[], ["--force"]], ids=["resumed", "forced"])
@pytest.mark.parametrize("version", VERSIONS)
def test_score_rerun_reproduces_tables_and_keeps_user_files(version, options, tmp_path):
    root = unpack_archive("finished.tar.xz", tmp_path, version)
    output_directory = root / "out"
    expected_tables = read_tables(output_directory, SCORE_TABLES[version])
    user_files = add_user_files(output_directory, ["notes.txt", "textgrids/my.TextGrid", ".cache/x.jsonl"])
    expected_files = list_visible_files(output_directory)

    run_command(SCORE_COMMANDS[version], *options, cwd=root)
    assert_tables_unchanged(expected_tables, SCORING_TOLERANCE)
    assert list_visible_files(output_directory) >= expected_files
    assert_files_unchanged(user_files)


def test_export_features_rerun_reproduces_table_and_keeps_user_files(tmp_path):
    root = unpack_archive("finished.tar.xz", tmp_path, "0.3.0")
    expected_tables = read_tables(root / "measures", ["features.tsv"])
    user_files = add_user_files(root / "measures", ["notes.txt"])

    run_command(EXPORT_COMMAND, "--force", cwd=root, runner=run_script)
    assert_tables_unchanged(expected_tables, SCORING_TOLERANCE)
    assert_files_unchanged(user_files)


def test_diarize_rerun_reproduces_turns_and_keeps_user_files(tmp_path):
    root = unpack_archive("finished.tar.xz", tmp_path, "0.3.0")
    expected_texts = {path: path.read_text() for path in (root / "turns/rttm", root / "turns/recordings.tsv")}
    user_files = add_user_files(root / "turns", ["notes.txt", "textgrids/my.TextGrid"])

    run_command(DIARIZE_COMMAND, "--force", cwd=root, runner=run_script)
    assert_files_unchanged(expected_texts | user_files)


def test_score_reads_released_diarization_textgrids(tmp_path):
    root = unpack_archive("finished.tar.xz", tmp_path, "0.3.0")
    (expected,) = [row for row in read_tsv(root / "out/scores.tsv") if row["path"].endswith("interview.flac")]

    run_script("steps/score.sh", "--nj", 1, "exp/model", "turns/recordings.tsv", "from_turns", cwd=root)
    expected_rows = [{"prediction": expected["prediction"]}]
    assert_rows_match(read_tsv(root / "from_turns/scores.tsv"), expected_rows, SCORING_TOLERANCE)


def test_mfcc_directory_trains_ubm_and_survives_rerun(tmp_path):
    root = unpack_archive("finished.tar.xz", tmp_path, "0.3.0")
    data_directory = root / "mfcc_data"
    expected_features = read_features(data_directory)
    user_files = add_user_files(data_directory, ["notes.txt", "ark/notes.txt"])
    run_in_process("steps/train_ubm.sh", "--nj", 1, "mfcc_data", 2, "ubm", cwd=root)

    run_in_process("steps/make_mfcc.sh", "--nj", 1, "--force", "mfcc_data", cwd=root)
    np.testing.assert_allclose(read_features(data_directory), expected_features, atol=1e-3)
    assert_files_unchanged(user_files)
    assert not (data_directory / ".backup").exists()  # make_mfcc moves tables there if it does not recognise them


@pytest.mark.parametrize("version", VERSIONS)
def test_standalone_steps_accept_released_data_ubm_and_extractor(version, tmp_path):
    root = unpack_archive("finished.tar.xz", tmp_path, version)
    fit = root / "exp/fits/main"
    extractor, expected_ivectors = fit / "extractor/iv", read_ivectors(fit / "ivectors/iv/ivector.scp")
    run_in_process("steps/extract_ivectors.sh", extractor, "exp/data/features/mfcc", "from_old_features", cwd=root)
    np.testing.assert_allclose(read_ivectors(root / "from_old_features/ivector.scp"), expected_ivectors, atol=1e-3)

    shutil.copytree(root / "exp/data/all", root / "data")
    run_in_process("steps/make_mfcc.sh", "--nj", 1, *MFCC_OPTIONS[version], "data", cwd=root)
    run_in_process("utils/validate_data_dir.sh", "data", cwd=root)
    run_in_process("steps/extract_ivectors.sh", extractor, "data", "from_new_features", cwd=root)
    diarized_keys = ["p5-interview"]  # run.sh searches for a second voice, and steps/make_mfcc.sh alone does not
    np.testing.assert_allclose(
        read_ivectors(root / "from_new_features/ivector.scp", diarized_keys),
        read_ivectors(fit / "ivectors/iv/ivector.scp", diarized_keys),
        atol=1e-3,
    )

    ubm = fit / "ubm/mfcc-4"
    run_in_process("steps/train_ivector_extractor.sh", "--ivector-dim", 2, ubm, "data", "extractor", cwd=root)
    run_in_process("steps/extract_ivectors.sh", "extractor", "data", "from_old_ubm", cwd=root)
    assert read_ivectors(root / "from_old_ubm/ivector.scp").shape == (UTTERANCE_COUNTS[version], 2)

    run_in_process("steps/score.sh", "--nj", 1, "exp/model", fit / "data/test", "held_out", cwd=root)
    expected_rows = [
        {"id": row["id"], "prediction": row["prediction"]} for row in read_tsv(root / "exp/predictions.tsv")
    ]
    assert_rows_match(read_tsv(root / "held_out/scores.tsv"), expected_rows, SCORING_TOLERANCE)
