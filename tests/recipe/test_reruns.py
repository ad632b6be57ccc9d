"""A rerun rebuilds only the stale targets, and reports why each is stale."""

import shutil

import pytest
import soundfile

from helpers.in_process import run_in_process
from helpers.recipe import EVERY_KIND, parse_stages_with_work, prepare_options, read_rows, run_script, write_rows


@pytest.fixture(scope="module")
def study(sheet, tmp_path_factory):
    study = tmp_path_factory.mktemp("reruns")
    shutil.copytree(sheet.parent, study / "audio")
    write_rows(study / "s.csv", read_rows(study / "audio" / sheet.name))
    run_in_process("run.sh", *prepare_options(study, "s.csv", EVERY_KIND), cwd=study)
    return study


def read_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file() and path.name[0] != "."}


def run_dry(study, *arguments):
    return run_in_process("run.sh", "--exp", "exp", "--dry-run", *arguments, cwd=study)


def test_rerun_writes_nothing_after_change_of_job_count_or_mtime(study):
    (study / "audio/s001.wav").touch()
    expected_mtimes = read_mtimes(study / "exp")
    assert "Every stage is up to date" in run_script("run.sh", "--exp", "exp", "--nj", "5", cwd=study)
    assert parse_stages_with_work(run_dry(study, "--seed", "3")) == {2, 3, 4, 6, 7, 8, 9, 10}
    assert read_mtimes(study / "exp") == expected_mtimes


@pytest.mark.parametrize(
    ("assignment", "stages", "reason"),
    [
        ("systems.new={input: iv, learner: rvm}", {8, 9, 10}, "systems/new (not made yet)"),
        ("systems.net.pooling=max", {7, 9, 10}, "pooling changed from weighted to max"),
        ("extractors.iv.num_iters=4", {3, 4, 8, 9, 10}, "num_iters changed from 3 to 4"),
        ("networks.dnn.width=5", {6, 7, 9, 10}, "width changed from 4 to 5"),
        ("front_ends.mfcc.deltas=1", set(range(2, 11)), "deltas changed from 2 to 1"),
    ],
)
def test_dry_run_lists_stages_that_depend_on_changed_option(study, assignment, stages, reason):
    output = run_dry(study, "--set", assignment)
    assert parse_stages_with_work(output) == stages
    assert reason in output


@pytest.mark.parametrize(("row_index", "stages"), [(0, {6, 7, 8, 9, 10}), (-1, {10})])
def test_dry_run_lists_no_feature_stage_after_label_change(study, row_index, stages):
    rows = read_rows(study / "s.csv")
    rows[row_index]["score"] = str(float(rows[row_index]["score"]) + 0.5)
    assert (
        parse_stages_with_work(run_dry(study, *prepare_options(study, write_rows(study / "t.csv", rows), EVERY_KIND)))
        == stages
    )


def test_dry_run_lists_only_evaluation_after_rows_are_reordered(study):
    sheet = write_rows(study / "t.csv", read_rows(study / "s.csv")[::-1])
    assert parse_stages_with_work(run_dry(study, *prepare_options(study, sheet, EVERY_KIND))) == {10}


def test_rerun_rebuilds_truncated_archive_and_forced_rerun_reproduces_results(study):
    results = (study / "exp/results.tsv").read_text()
    next((study / "exp/fits/main/ivectors/iv").rglob("*.ark")).write_bytes(b"")
    assert "stage 4 must run first" in run_in_process("run.sh", "--exp", "exp", "--stage", "9", cwd=study, status=2)
    assert parse_stages_with_work(run_in_process("run.sh", "--exp", "exp", cwd=study)) == {4}
    assert parse_stages_with_work(run_in_process("run.sh", "--exp", "exp", "--stage", "9", cwd=study)) == {9, 10}
    assert (study / "exp/results.tsv").read_text() == results


def test_rerun_of_moved_experiment_rebuilds_tables_but_not_extractor(study):
    shutil.copytree(study / "exp", study / "moved", symlinks=True)
    output = run_in_process("run.sh", "--exp", "moved", "--stop-stage", "4", cwd=study)
    assert parse_stages_with_work(output) == {1, 3, 4}
    assert "stats/mfcc-8-2s (the directory was moved)" in output
    assert "/moved/" in (study / "moved/fits/main/ivectors/iv/ivector.scp").read_text()


def test_dry_run_lists_every_stage_after_audio_change_of_equal_size(study):
    path = study / "audio/s002.wav"
    original, (samples, rate) = path.read_bytes(), soundfile.read(path)
    soundfile.write(path, samples[::-1], rate)
    output = run_dry(study)
    path.write_bytes(original)
    assert parse_stages_with_work(output) == set(range(1, 11))
    assert "the audio changed" in output
