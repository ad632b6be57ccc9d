"""An experiment trains on what the user specified, or fails. Nothing is silently substituted or dropped."""

import resource
import subprocess

import numpy as np
import pytest

from helpers.in_process import get_error_in_process, run_in_process
from helpers.recipe import ENVIRONMENT, build_command, prepare_options, read_metric, read_tsv, run_script, write_rows
from helpers.small_study import STATISTICS_ONLY, read_small_rows, write_small_sheet
from voxmood.experiment.experiment import load_experiment


@pytest.mark.parametrize(
    "call", [["run.sh", "--stage", 6, "--stop-stage", 8], ["steps/make_fits.sh"]], ids=["run.sh", "make_fits.sh"]
)
def test_experiment_rejects_labels_of_another_experiment_in_shared_data(call, tmp_path):
    rows = read_small_rows()
    shifted_rows = [row | {"score": 100 + int(row["score"])} for row in rows]
    for name, corpus_rows, stop_stage in (("a", rows, 8), ("b", shifted_rows, 1)):
        arguments = prepare_options(
            tmp_path, write_rows(tmp_path / f"{name}.csv", corpus_rows), STATISTICS_ONLY, exp=name
        )
        run_in_process("run.sh", *arguments, "--data", "shared", "--stop-stage", stop_stage, cwd=tmp_path)
    paths = [tmp_path / "a/fits/main" / name for name in ("data/train/utt2score", "systems/ridge/predictions.tsv")]
    expected = [path.read_text() for path in paths]

    # Through the shell, because run.sh decides whether stage 0's check precedes --stage 6.
    output = run_script(*call, "--exp", "a", cwd=tmp_path, status=2)
    assert all(text in output for text in ("shared/all", "the same --data", "without --stage"))
    assert [path.read_text() for path in paths] == expected

    run_in_process("run.sh", "--exp", "a", "--stop-stage", 8, cwd=tmp_path)  # the remedy in the message
    assert [path.read_text() for path in paths] == expected


@pytest.mark.parametrize("paths", ["good/v.csv, noise/v.csv", "noise/v.csv, good/v.csv"])
def test_grid_of_tables_with_equal_file_names_selects_the_better_in_either_order(paths, tmp_path):
    rows, rng = [row | {"id": row["speaker"]} for row in read_small_rows()], np.random.default_rng(0)
    for name, gain in (("good", 1), ("noise", 0)):
        (tmp_path / name).mkdir()
        vectors = [{"id": row["id"], "value": gain * int(row["score"]) + rng.normal(0, 0.1)} for row in rows]
        write_rows(tmp_path / name / "v.csv", vectors)
    conf = f"inner_folds: 2\nvectors:\n  v: {{path: [{paths}]}}\nsystems:\n  ridge: {{input: v, alpha: 0.01}}\n"
    arguments = prepare_options(tmp_path, write_rows(tmp_path / "s.csv", rows), conf)
    run_in_process("run.sh", *arguments, "--stop-stage", 8, cwd=tmp_path)
    predictions = read_tsv(tmp_path / "exp/fits/main/systems/ridge/predictions.tsv")
    assert {row["id"]: float(row["prediction"]) for row in predictions if row["set"] == "test"} == pytest.approx(
        {row["id"]: int(row["score"]) for row in rows if row["split"] == "test"}, abs=1
    )


def test_sheet_with_folds_and_a_labelled_test_set_is_rejected(tmp_path):
    sheet = write_rows(
        tmp_path / "s.csv", [row | {"fold": index % 2 + 1} for index, row in enumerate(read_small_rows())]
    )
    arguments = prepare_options(tmp_path, sheet, STATISTICS_ONLY)
    message = get_error_in_process("run.sh", *arguments, "--stop-stage", 0, cwd=tmp_path)
    assert "fold" in message
    assert "split" in message


def test_run_creates_one_experiment_per_target_with_its_labels(tmp_path):
    rows = [row | {"other": index} for index, row in enumerate(read_small_rows())]
    arguments = prepare_options(tmp_path, write_rows(tmp_path / "s.csv", rows), STATISTICS_ONLY, target="score")
    run_script("run.sh", *arguments, "--target", "other", "--stop-stage", 0, cwd=tmp_path)
    assert {path.parent.name for path in tmp_path.glob("exp/*/experiment.json")} == {"score", "other"}
    for target in ("score", "other"):
        experiment = load_experiment(tmp_path / "exp" / target)
        labels = {experiment.bags[key].speaker: label for key, label in experiment.labels.items()}
        assert labels == {row["speaker"]: float(row[target]) for row in rows}


def test_classifier_of_scale_classes_is_evaluated_on_a_sheet_of_scores(tmp_path):
    rows = [row | {"score": (2, 12, 22)[index % 3]} for index, row in enumerate(read_small_rows())]
    arguments = prepare_options(tmp_path, write_rows(tmp_path / "s.csv", rows), STATISTICS_ONLY)
    run_in_process("run.sh", *arguments, "--task", "classify", "--scale", "phq8", "--stop-stage", 9, cwd=tmp_path)
    run_in_process("steps/score.sh", "--nj", 1, "exp/model", "s.csv", "out", cwd=tmp_path)
    predicted = [row["prediction"] for row in read_tsv(tmp_path / "out/scores.tsv")]
    is_correct = np.array(predicted[:9]) == ["minimal", "moderate", "severe"] * 3
    assert is_correct.mean() > 0.5  # unconverted labels would match no prediction, and give an accuracy of 0
    assert read_metric(tmp_path / "out", "final", "accuracy", "train") == pytest.approx(
        100 * is_correct.mean(), abs=0.1
    )


@pytest.mark.parametrize("template", ["systems: {}", "systems: {{ridge: {{input: statistics, alpha: {}}}}}"])
def test_yaml_aliases_that_expand_to_billions_of_items_give_a_short_error(template, tmp_path):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    levels = [f"&a{level} [{', '.join([f'*a{level - 1}' if level else '1'] * 10)}]" for level in range(10)]
    conf = "vectors: {statistics: {kind: statistics}}\n" + template.format(f"[{', '.join(levels)}]")
    call = build_command("run.sh", *prepare_options(tmp_path, write_small_sheet(tmp_path), conf), "--stop-stage", 0)
    process = subprocess.run(
        call, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True, preexec_fn=limit_memory
    )
    assert process.returncode == 2, process.stderr[-1000:]
    assert "conf.yaml" in process.stderr
    assert len(process.stderr) < 1000


def test_grid_size_limit_applies_to_the_product_of_system_and_input_grids(tmp_path):
    extractor = {"num_gauss": list(range(2, 42)), "ivector_dim": list(range(2, 52))}
    conf = f"extractors:\n  iv: {extractor}\nsystems:\n  ridge: {{input: iv, alpha: [1, 2, 3]}}\n"
    arguments = prepare_options(tmp_path, write_small_sheet(tmp_path), conf)
    message = get_error_in_process("run.sh", *arguments, "--stop-stage", 0, cwd=tmp_path).replace(",", "")
    assert "6000" in message  # 40 x 50 x 3 grid points
    assert "2000" in message


def test_unused_columns_are_not_copied_into_every_fold(tmp_path):
    rows = read_small_rows()
    unused_columns = {f"item{index}": index for index in range(2000 - len(rows[0]))}
    sheet = write_rows(tmp_path / "s.csv", [row | unused_columns for row in rows], drop=["split"])
    arguments = prepare_options(tmp_path, sheet, STATISTICS_ONLY)
    run_in_process("run.sh", *arguments, "--folds", 3, "--stop-stage", 0, cwd=tmp_path)
    assert (tmp_path / "exp/fits/fold3/data/train/utt2score").exists()
    assert sum(path.is_file() for path in (tmp_path / "exp").rglob("*")) < 1000
