"""Complete clinical studies: the tutorial's trial, and a study with no audio and several targets."""

import re
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import voxmood
from helpers.in_process import get_error_in_process, run_in_process
from helpers.recipe import ENVIRONMENT, ROOT, prepare_options, read_metric, read_rows, read_tsv, run_script, write_rows
from helpers.small_study import STATISTICS_ONLY


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The directory in which bash ran the commands of docs/tutorial.md."""
    directory = tmp_path_factory.mktemp("tutorial")
    for name in ("run.sh", "steps", "local"):
        (directory / name).symlink_to(ROOT / name)
    commands = "\n".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL))
    process = subprocess.run(["bash", "-ec", commands], cwd=directory, env=ENVIRONMENT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return directory


def test_tutorial_writes_verdicts_report_and_model_card(tutorial):
    exp = tutorial / "exp/trial"
    topics = re.findall(r"^(Verdict|Change|What speech adds|Follow-up): ", (exp / "RESULTS").read_text(), re.MULTILINE)
    assert topics == ["Verdict", "Change", "What speech adds", "Follow-up"]
    assert read_metric(exp, "final", "pearson", "cv", "within") > 0.3
    rows = read_tsv(exp / "predictions.tsv")
    auc = roc_auc_score([float(row["truth"]) >= 10 for row in rows], [float(row["prediction"]) for row in rows])
    assert read_metric(exp, "final", "auc", "cv") == pytest.approx(auc, abs=1e-4)
    report = (exp / "report.html").read_text()
    for text in ("from 42 recordings of 14 speakers", "gender: f, n (%)</td><td>7 (50%)", "clean_steadiness: 0.2"):
        assert text in report
    assert "age: missing" not in report
    assert "| speakers | 14 |" in (exp / "model/MODEL_CARD.md").read_text()


def test_tutorial_recovers_the_planted_treatment_effect_and_associations(tutorial):
    exp = tutorial / "exp/trial"
    effects = {row["outcome"]: row for row in read_tsv(exp / "treatment.tsv") if row["visit"] == "week_6"}
    assert list(effects["phq8"]) == ["outcome", "arm", "visit", "estimate", "ci_low", "ci_high", "p", "n"]
    assert {"phq8", "final", "pause_share"} < effects.keys()
    assert (effects["phq8"]["arm"], effects["phq8"]["n"]) == ("drug", "14")
    assert float(effects["phq8"]["ci_high"]) < 0 > float(effects["final"]["estimate"])
    associations = read_tsv(exp / "associations.tsv")
    assert list(associations[0]) == ["measure", "part", "level", "estimate", "ci_low", "ci_high", "p", "q", "n"]
    assert {row["level"] for row in associations} == {"between", "within"}
    assert float(associations[0]["q"]) < 0.05
    assert all((exp / f"figures/{name}.svg").exists() for name in ("associations", "treatment"))
    assert b"placebo" not in (exp / "model/manifest.json").read_bytes()


def test_report_opens_without_internal_terms(tutorial):
    page = (tutorial / "exp/trial/report.html").read_text()
    first_screen = re.sub("<[^>]*>", " ", page[page.index("<body>") : page.index("<h2>")])
    assert "Does speech add to age and gender?" in first_screen
    assert not re.search(r"\bbags?\b|\bfinal\b|--\w|baseline-|RMSE|\bcv\b", first_screen)


def test_new_patient_gets_a_trajectory_and_contributions_that_sum_to_the_prediction(tutorial):
    first, _, last = read_tsv(tutorial / "course/visits.tsv")
    assert (first["visit"], first["follow-up"], last["visit"], last["rating"]) == ("baseline", "", "week_6", "")
    assert float(last["change"]) == pytest.approx(float(last["prediction"]) - float(first["prediction"]), abs=1e-3)
    assert (last["exceeds_noise"] == "yes") == (abs(float(last["change"])) > float(last["noise"]))
    assert float(last["follow-up"]) < float(first["rating"])
    assert len(ElementTree.parse(tutorial / "course/courses/015.svg").findall("{*}circle")) == 3
    page = " ".join((tutorial / "course/explanations/speech.html").read_text().split())
    terms = re.search(r"would be (\S+)\. The named measures moved it by (\S+), and the rest by (\S+)\. ", page).groups()
    assert sum(map(float, terms)) == pytest.approx(float(first["prediction"]), abs=0.02)


def test_covariate_model_is_saved_and_requires_its_covariates(tutorial):
    model = voxmood.load_model(tutorial / "exp/trial/model", "final+covariates")
    path = tutorial / "trial/new/015/baseline/speech.wav"
    score = model.score(path, covariates={"age": 40, "gender": "m"})
    assert 0 <= score.interval[0] < score.prediction < score.interval[1] <= 24
    with pytest.raises(voxmood.UserError, match="reads age"):
        model.score(path)


def test_covariate_model_uses_its_covariates_and_reproduces_held_out_predictions(sheet, tmp_path):
    """The tutorial's covariates get no weight, so this study's rating is a function of age."""
    rows = [row | {"id": row["speaker"], "score": int(row["age"]) / 4} for row in read_rows(sheet)]
    arguments = prepare_options(tmp_path, write_rows(tmp_path / "s.csv", rows), STATISTICS_ONLY)
    run_in_process("run.sh", *arguments, "--covariates", "age", cwd=tmp_path)
    model, row = voxmood.load_model(tmp_path / "exp/model", "final+covariates"), rows[-1]
    expected = read_tsv(tmp_path / "exp/predictions/final+covariates.tsv")[-1]
    score = model.score(row["path"], covariates={"age": row["age"]})
    assert (score.prediction, *score.interval) == pytest.approx(
        [float(expected[name]) for name in ("prediction", "interval_low", "interval_high")], abs=1e-3
    )
    younger, older = (model.score(row["path"], covariates={"age": age}).prediction for age in (32, 60))
    assert (younger, older) == pytest.approx((8, 15), abs=1.5)


@pytest.fixture(scope="module")
def two_targets(tmp_path_factory):
    """The directory and rows of a study. The vectors predict `a`; `b` depends on the clinic, and has missing values."""
    directory, rng, rows, vectors = tmp_path_factory.mktemp("two_targets"), np.random.default_rng(0), [], []
    for index in range(80):
        speaker, rating = index // 2, rng.normal(10, 3)
        rows.append(
            {"id": f"v{index}", "speaker": speaker, "visit": index % 2, "clinic": "xy"[speaker % 2]}
            | {"age": 30 + speaker, "a": rating, "b": speaker % 2 if speaker > 3 else ""}
        )
        vectors.append({"id": f"v{index}", "x": rating + rng.normal(), "y": rng.normal()})
    write_rows(directory / "v.csv", vectors)
    arguments = ["--source", write_rows(directory / "s.csv", rows), "--vectors", "voice=v.csv", "--folds", 2]
    run_script("run.sh", *arguments, "--target", "a", "--target", "b", "--exp", "exp", "--nj", 1, cwd=directory)
    return directory, rows


def test_several_targets_share_folds_and_one_results_table(two_targets):
    exp = two_targets[0] / "exp"
    a_folds, b_folds = (
        {row["id"]: row["fit"] for row in read_tsv(exp / target / "predictions.tsv") if row["truth"]} for target in "ab"
    )
    assert (len(a_folds), len(b_folds)) == (80, 72)
    assert b_folds.items() < a_folds.items()
    assert {row["target"] for row in read_tsv(exp / "results.tsv") if row["metric"] == "auc"} == {"b"}
    assert re.search(r"\na .*  better\nb .* not shown to be better\n", (exp / "RESULTS").read_text())
    assert "the column clinic alone predicts b" in " ".join((exp / "b/RESULTS").read_text().split())


def test_model_that_learnt_nothing_is_announced_and_has_no_figures_of_variation(two_targets, tmp_path):
    """The export also has the empty rows of a missed visit, and a cut-off with no scale."""
    rows = [
        {"id": row["id"], "speaker": row["speaker"], "visit": row["visit"], "a_b": row["a"]} for row in two_targets[1]
    ]
    rows += [{"id": f"m{speaker}", "speaker": speaker, "visit": 2, "a_b": ""} for speaker in range(16)]
    write_rows(tmp_path / "v.csv", [{"id": row["id"], "x": 1} for row in rows[:80]])
    arguments = ["--source", write_rows(tmp_path / "s.csv", rows), "--vectors", "voice=v.csv", "--target", "a_b"]
    output = run_in_process("run.sh", *arguments, "--cutoff", 7, "--folds", 2, "--exp", "exp", cwd=tmp_path)
    arguments = ["--vectors", "voice=v.csv", "exp/model", "s.csv", "out"]
    scoring_output = run_in_process("steps/score.sh", *arguments, cwd=tmp_path, status=3)
    card, page = ((tmp_path / "exp" / name).read_text() for name in ("model/MODEL_CARD.md", "report.html"))
    assert all("it predicts the training mean" in text for text in (output, scoring_output, card, page))
    assert "# Model card: a_b" in card
    assert "combines" not in card
    assert "unlabelled shares" not in output
    for directory in ("exp", "out"):
        metrics = {row["metric"] for row in read_tsv(tmp_path / directory / "results.tsv") if row["system"] == "final"}
        assert metrics == {"rmse", "mae", "bias", "uar", "accuracy"}


def test_cutoff_without_a_scale_defines_both_the_classes_and_the_screen(two_targets, tmp_path):
    arguments = [
        "--source",
        two_targets[0] / "s.csv",
        "--vectors",
        f"voice={two_targets[0] / 'v.csv'}",
        "--target",
        "a",
    ]
    run_in_process("run.sh", *arguments, "--cutoff", 7, "--folds", 2, "--exp", "exp", cwd=tmp_path)
    rows = read_tsv(tmp_path / "exp/predictions.tsv")
    assert all((row["true_class"] == "high") == (float(row["truth"]) >= 7) for row in rows)
    assert {(row["class"], row["screen"]) for row in rows} == {("high", "positive"), ("low", "negative")}
    uar, *recalls = (read_metric(tmp_path / "exp", "final", m, "cv") for m in ("uar", "sensitivity", "specificity"))
    assert uar == pytest.approx(np.mean(recalls), abs=1e-3)


def test_arm_on_an_unrated_enrolment_row_gives_the_change_from_baseline_and_retrains_nothing(two_targets, tmp_path):
    rows = [{"id": f"e{s}", "speaker": s, "visit": -1, "arm": ["sham", "active"][s % 2], "a": ""} for s in range(40)]
    for row in two_targets[1]:
        rating = row["a"] - 6 * row["visit"] * (row["speaker"] % 2)
        rows.append({"id": row["id"], "speaker": row["speaker"], "visit": row["visit"], "arm": "", "a": rating})
    write_rows(tmp_path / "v.csv", [{"id": row["id"], "x": row["a"]} for row in rows[40:]])
    arguments = ["--source", write_rows(tmp_path / "s.csv", rows), "--vectors", "voice=v.csv", "--target", "a"]
    run_in_process("run.sh", *arguments, "--folds", 2, "--exp", "exp", cwd=tmp_path)
    modified_time = (tmp_path / "exp/model/arrays.safetensors").stat().st_mtime_ns
    output = run_in_process("run.sh", "--exp", "exp", "--arm", "arm", cwd=tmp_path)
    assert (tmp_path / "exp/model/arrays.safetensors").stat().st_mtime_ns == modified_time
    assert "The reference is sham, and change is from 0." in output
    effects = read_tsv(tmp_path / "exp/treatment.tsv")
    assert [(row["outcome"], row["arm"], row["visit"]) for row in effects] == [
        ("a", "active", "1"),
        ("final", "active", "1"),
    ]
    assert all(float(row["ci_low"]) < -6 < float(row["ci_high"]) < 0 for row in effects)
    assert "no model may read the arm" in get_error_in_process(
        "run.sh", "--exp", "exp", "--covariates", "arm", cwd=tmp_path
    )


def test_compare_pairs_two_experiments_and_rejects_different_targets(two_targets, tmp_path):
    exp = two_targets[0] / "exp"
    (tmp_path / "exp").symlink_to(exp)
    rows = read_tsv(exp / "a/predictions.tsv")[:60]
    (tmp_path / "other").mkdir()
    lines = [rows[0].keys(), *((row | {"prediction": "10"}).values() for row in rows)]
    (tmp_path / "other/predictions.tsv").write_text("".join("\t".join(line) + "\n" for line in lines))
    output = " ".join(run_in_process("steps/compare.sh", "other", "exp/a", cwd=tmp_path).split())
    errors = np.array([[float(row["prediction"]) - float(row["truth"]), 10 - float(row["truth"])] for row in rows])
    rmse, constant_rmse = np.sqrt((errors**2).mean(axis=0))
    assert "other is worse than exp/a" in output
    assert f"over 30 speakers, is {rmse - constant_rmse:.3f}" in output
    assert "same target" in get_error_in_process("steps/compare.sh", "exp/a", "exp/b", cwd=tmp_path)


def test_missing_value_code_fails_scoring_after_the_scores_are_written(two_targets):
    directory, rows = two_targets
    write_rows(directory / "coded.csv", [rows[0] | {"a": 999}, *rows[1:]])
    arguments = ["--nj", 1, "--vectors", "voice=v.csv", "exp/a/model", "coded.csv", "out"]
    assert "coded.csv, line 2: a is 999" in get_error_in_process("steps/score.sh", *arguments, cwd=directory)
    assert len(read_tsv(directory / "out/visits.tsv")) == 80
    assert not (directory / "out/results.tsv").exists()
