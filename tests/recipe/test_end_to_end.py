"""Whole experiments, and the command line of run.sh."""

import json
import shutil

import numpy as np
import pytest

from helpers.in_process import get_error_in_process, run_in_process
from helpers.lists import assert_kaldi_accepts
from helpers.recipe import (
    ROOT,
    get_error_message,
    prepare_options,
    read_metric,
    read_rows,
    read_tsv,
    run_script,
    write_rows,
)

SCRIPTS = sorted(
    f"{directory}/{path.name}" for directory in ("steps", "local") for path in (ROOT / directory).iterdir()
)


def test_run_predicts_synthetic_severity_and_reports_every_system(trained):
    for name in ("dev", "test"):
        assert read_metric(trained, "final", "rmse", name) < read_metric(trained, "baseline-mean", "rmse", name)
    assert read_metric(trained, "final", "pearson") > 0.5
    rows = read_tsv(trained / "results.tsv")
    assert list(rows[0]) == ["system", "set", "subset", "metric", "value", "ci_low", "ci_high", "n"]
    baselines = {f"baseline-{name}" for name in ("mean", "duration", "non-speech", "age", "gender", "confounds")}
    assert baselines | {"final", "mean", "net", "gated", "present"} < {row["system"] for row in rows}
    rows = [row for row in rows if row["subset"] == "all"]
    assert all(float(row["ci_low"]) <= float(row["ci_high"]) and row["n"] == "6" for row in rows)
    assert_kaldi_accepts(trained / "fits/main/data/train")
    assert_kaldi_accepts(trained / "data/features/mfcc")


@pytest.mark.parametrize(
    ("signal", "verdict"), [(1, "final is better than"), (0, "final is not shown to be better than")]
)
def test_verdict_reports_success_only_if_input_predicts_rating(signal, verdict, sheet, tmp_path):
    rng = np.random.default_rng(0)  # random ratings, which no baseline can predict
    rows = [row | {"id": row["speaker"], "score": rng.integers(25)} for row in read_rows(sheet)]
    write_rows(tmp_path / "v.csv", [{"id": row["id"], "value": signal * row["score"] + rng.normal()} for row in rows])
    conf = "inner_folds: 2\nvectors: {v: {path: v.csv}}\nsystems: {ridge: {input: v, alpha: 0.1}}\n"
    arguments = prepare_options(tmp_path, write_rows(tmp_path / "s.csv", rows, drop=["split"]), conf)
    run_in_process("run.sh", *arguments, "--folds", 2, cwd=tmp_path)
    results = " ".join((tmp_path / "exp/RESULTS").read_text().split())
    assert results.count("Verdict:") == 1
    assert f"Verdict: {verdict} the best trivial baseline" in results


def test_results_match_predictions_and_fusion_matches_its_members(trained):
    def read_test_scores(path):
        return np.array([float(row["prediction"]) for row in read_tsv(path) if row["set"] == "test"])

    truth = [float(row["truth"]) for row in read_tsv(trained / "predictions.tsv") if row["set"] == "test"]
    rmse = np.sqrt(np.mean((read_test_scores(trained / "predictions.tsv") - truth) ** 2))
    assert read_metric(trained, "final", "rmse") == pytest.approx(rmse, abs=1e-3)
    members = [read_test_scores(trained / f"predictions/{name}.tsv") for name in ("ridge", "windows", "summary", "net")]
    expected = np.average(members, axis=0, weights=[2, 1, 1, 1])
    np.testing.assert_allclose(read_test_scores(trained / "predictions/mean.tsv"), expected, atol=1e-3)


def test_model_directory_contains_no_speaker_id_or_path(trained, sheet):
    paths = list((trained / "model").iterdir())
    assert {path.name for path in paths} >= {"manifest.json", "arrays.safetensors", "MODEL_CARD.md"}
    text = "".join(path.read_text() for path in paths if path.suffix != ".safetensors")
    assert not any(identifier in text for identifier in (str(trained.parent), str(sheet.parent), "s001"))
    assert json.loads((trained / "model/manifest.json").read_text())["format_version"] == 3


def test_demo_reduces_model_sizes_runs_every_stage_and_is_labelled_synthetic(sheet, tmp_path):
    shutil.copytree(sheet.parent, tmp_path / "exp/demo/data/demo")  # smaller than the default demo
    output = run_in_process("run.sh", "--target", "level", "--set", "inner_folds=2", cwd=tmp_path, draw_figures=True)
    assert "Classifying level (it holds text)" in output
    assert "ivector_dim was reduced" in output
    assert "Skipped" not in output
    for name in ("RESULTS", "report.html", "model/MODEL_CARD.md", "figures/systems.svg"):
        assert "synthetic" in (tmp_path / "exp/demo" / name).read_text().lower()
    assert "pitch: median" in (tmp_path / "exp/demo/prosody.tsv").read_text()
    assert 'id="associations"' in (tmp_path / "exp/demo/report.html").read_text()
    for system in ("profile", "attention"):
        expected = read_tsv(tmp_path / f"exp/demo/predictions/{system}.tsv")[-1]
        path = f"exp/demo/data/demo/{expected['id']}"
        run_in_process("steps/score.sh", "--system", system, "--timeline", "exp/demo/model", path, "out", cwd=tmp_path)
        (actual,) = read_tsv(tmp_path / "out/scores.tsv")
        assert float(actual["p_mild"]) == pytest.approx(float(expected["p_mild"]), abs=1e-4)
    attention_weights = [float(row["attention"]) for row in read_tsv(tmp_path / "out/timeline.tsv")]
    assert np.mean(attention_weights) == pytest.approx(1, rel=1e-3)
    for row in read_tsv(tmp_path / "exp/demo/predictions.tsv"):
        probabilities = {name[2:]: float(value) for name, value in row.items() if name.startswith("p_")}
        assert sum(probabilities.values()) == pytest.approx(1, abs=1e-4)
        assert probabilities[row["prediction"]] == max(probabilities.values())


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_without_arguments_prints_usage(script, tmp_path):
    assert "usage:" in run_script(script, cwd=tmp_path, status=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--stgae", "1"], "Did you mean '--stage'"),
        (["--stage", "x"], "stages run from 0 to 10"),
        (["--stage", "3"], "stage 0 must run first"),
        (["--nj", "0"], "an integer of at least 1"),
        (["--cmd", "nowhere.pl"], "no launcher 'nowhere.pl'"),
        (["--corpus", "shet"], "Did you mean 'sheet'"),
        (["--corpus", "sheet"], "Give its path with --source"),
        (["--corpus", "sheet", "--source", "none.csv"], "none.csv does not exist"),
        (["--conf", "none.yaml"], "no file 'none.yaml'"),
        (["--seed"], "expected one argument"),
    ],
)
def test_run_rejects_invalid_option_with_one_message_and_writes_nothing(arguments, message, tmp_path):
    assert message in get_error_message("run.sh", *arguments, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_run_reports_missing_prerequisite_stage_and_oversized_ubm(sheet, tmp_path):
    (tmp_path / "options.sh").write_text("stop_stage=1\nnj=1\n")
    run_script("run.sh", "--config", "options.sh", *prepare_options(tmp_path, sheet), cwd=tmp_path)
    assert "stage 2 must run first" in get_error_message("run.sh", "--exp", "exp", "--stage", "4", cwd=tmp_path)
    oversized_ubm = ["--set", "extractors.iv.num_gauss=4000"]
    assert "Set it to" in get_error_in_process("run.sh", "--exp", "exp", *oversized_ubm, cwd=tmp_path)


def test_run_fails_if_many_training_recordings_are_unusable(sheet, tmp_path):
    rows = read_rows(sheet)
    for row in rows[:8]:
        row["path"] += ".missing"
    message = get_error_in_process(
        "run.sh", *prepare_options(tmp_path, write_rows(tmp_path / "s.csv", rows)), cwd=tmp_path
    )
    assert "8 of 18 training bags can't be used, such as" in message
    assert "s.csv, line 2: the file is missing" in message
