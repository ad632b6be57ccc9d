"""Each corpus script through the whole recipe, on a small synthetic tree with the real layout."""

import numpy as np
import pytest

from helpers import corpus_trees
from helpers.in_process import get_error_in_process, run_in_process
from helpers.recipe import IVECTORS_ONLY, read_metric, read_rows, read_tsv, write_rows

SMALL_SWEEP = ["--set", "extractors.sweep={num_gauss: [4, 8], ivector_dim: [3, 5]}"]
# The papers' model sizes need more than ten training speakers.
SMALL_EXTRACTOR = "num_gauss: 2, ivector_dim: 3, min_divergence: false"
SMALL_NETWORKS = (
    "size: 0.06, steps: 100, first_snapshot: 90, snapshot_every: 10, snapshots: 2, learning_rate: 0.01, batch_size: 32"
)


def format_set_options(assignments):
    return [argument for assignment in assignments for argument in ("--set", assignment)]


def run_corpus(name, directory, *arguments):
    source = getattr(corpus_trees, f"make_{name}")(directory / "corpus")
    return run_in_process("run.sh", "--corpus", name, "--source", source, "--exp", "exp", *arguments, cwd=directory)


def test_avec2014_reports_paper_systems_and_learns_from_audio_and_video(tmp_path):
    assignments = [f"extractors.{name}={{{SMALL_EXTRACTOR}}}" for name in ("iv64x80", "iv16x80", "iv16x150")]
    assignments.append("systems.audio-classifier.C=100")
    arguments = ["--conf", "conf/avec2014.yaml", *SMALL_SWEEP, *format_set_options(assignments)]
    output = run_corpus("avec2014", tmp_path, *arguments)
    exp = tmp_path / "exp"
    assert "Left out" not in output
    assert "choices were made on this set" in output
    # Upper bounds on RMSE relative to the mean baseline. With four dev visits, one gating error is a large fraction.
    max_ratios = dict.fromkeys(("AO-S1", "AO-S2", "AO-S1-sweep", "VO-S5", "VO-S6"), 0.6)
    max_ratios |= {"AO-S2+VO-S5+VO-S6": 0.6, "AV-S4+VO-S5+VO-S6": 0.6, "AO-S3": 0.9, "AV-S4": 0.9}
    baseline_rmse = read_metric(exp, "baseline-mean", "rmse", "dev")
    for system, max_ratio in max_ratios.items():
        assert read_metric(exp, system, "rmse", "dev") < max_ratio * baseline_rmse, system
        for part in ("Freeform", "Northwind"):
            assert read_metric(exp, system, "rmse", "dev", part) < baseline_rmse, (system, part)
    subsets = {row["subset"] for row in read_tsv(exp / "results.tsv") if row["system"] == "AO-S1+VO-S5"}
    assert subsets >= {"Freeform", "all"}
    assert sum(row["system"] == "VO-S6-grid" for row in read_tsv(exp / "sweeps.tsv")) == 36

    parts = [row for row in read_tsv(exp / "fits/main/systems/AO-S1/predictions.tsv") if row["set"] == "dev"]
    visits = [row for row in read_tsv(exp / "predictions/AO-S1.tsv") if row["set"] == "dev"]
    part_scores = [float(row["prediction"]) for row in parts if row["id"] == visits[0]["id"]]
    assert (len(part_scores), np.mean(part_scores)) == (2, pytest.approx(float(visits[0]["prediction"]), abs=1e-3))

    fusion = "AV-S4+VO-S5+VO-S6"
    run_in_process("steps/score.sh", "--system", fusion, "exp/model", "exp/fits/main/data/dev", "out", cwd=tmp_path)
    scored = {row["bag"]: float(row["prediction"]) for row in read_tsv(tmp_path / "out/bags.tsv")}
    rows = read_tsv(exp / f"predictions/{fusion}.tsv")
    expected = {row["id"]: float(row["prediction"]) for row in rows if row["set"] == "dev"}
    assert scored == pytest.approx(expected, abs=0.01)


def test_avec2018_reports_paper_systems_beats_chance_and_predicts_unlabelled_test_set(tmp_path):
    assignments = [f"networks.{name}={{width: [1, 4], {SMALL_NETWORKS}}}" for name in ("dnn", "gru", "cnn")]
    run_corpus("avec2018", tmp_path, "--conf", "conf/avec2018.yaml", *format_set_options(assignments))
    systems = {row["system"] for row in read_tsv(tmp_path / "exp/results.tsv")}
    recalls = {
        name: read_metric(tmp_path / "exp", name, "uar", "dev") for name in systems if name[:3] in ("dnn", "gru", "cnn")
    }
    assert len(recalls) == 24
    assert min(recalls.values()) >= 50, recalls  # chance is 33
    for network in ("dnn", "gru", "cnn"):
        assert np.mean([recall for name, recall in recalls.items() if name.startswith(network)]) > 66, recalls
    test_rows = [row for row in read_tsv(tmp_path / "exp/predictions.tsv") if row["set"] == "test"]
    assert test_rows
    assert all(not row["truth"] and row["prediction"] in ("remission", "hypomania", "mania") for row in test_rows)


@pytest.mark.parametrize("name", ["daic_woz", "edaic", "emodb", "ravdess"])
def test_corpus_gives_one_prediction_per_bag(name, tmp_path):
    (tmp_path / "conf.yaml").write_text(IVECTORS_ONLY + "size_to_data: true\n")
    is_interview = "daic" in name
    run_corpus(name, tmp_path, "--conf", "conf.yaml", *([] if is_interview else ["--folds", "2"]))
    rows = read_tsv(tmp_path / "exp/predictions.tsv")
    assert {row["status"] for row in rows} == {"ok"}
    assert len({row["speaker" if is_interview else "id"] for row in rows}) == len(rows) > 5


def test_avec2014_configuration_classifies_with_precomputed_vectors_and_background_data(sheet, tmp_path):
    rows, rng = read_rows(sheet), np.random.default_rng(0)
    class_means = {level: rng.normal(0, 3, 8) for level in ("mild", "moderate", "severe")}
    vector_rows = []
    for row in rows:
        vector = class_means[row["level"]] + rng.normal(size=8)
        vector_rows.append({"id": row["speaker"]} | {f"v{index}": value for index, value in enumerate(vector)})
    write_rows(tmp_path / "vectors.csv", vector_rows)
    write_rows(tmp_path / "s.csv", [row | {"id": row["speaker"]} for row in rows if row["split"] != "dev"])
    write_rows(tmp_path / "extra.csv", [{"path": row["path"]} for row in rows if row["split"] == "dev"])
    arguments = ["--source", "s.csv", "--target", "level", "--conf", "conf/avec2014.yaml", "--exp", "exp", *SMALL_SWEEP]
    arguments += ["--vectors", "video=vectors.csv", "--background", "extra.csv"]
    output = run_in_process("run.sh", *arguments, cwd=tmp_path)
    assert "two-model regression needs scores" in output
    assert len((tmp_path / "exp/fits/main/stats/mfcc-16-5s/stats.scp").read_text().splitlines()) == 30
    assert read_metric(tmp_path / "exp", "VO-S6", "uar") == 100
    score_command = ["steps/score.sh", "--system", "VO-S6", "exp/model", "s.csv", "out"]
    assert "--vectors video=FILE" in get_error_in_process(*score_command, cwd=tmp_path)
    run_in_process(*score_command, "--vectors", "video=vectors.csv", cwd=tmp_path)
    assert read_metric(tmp_path / "out", "VO-S6", "uar") == 100
