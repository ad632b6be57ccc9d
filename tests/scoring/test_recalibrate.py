"""What recalibration keeps and rescales, in a study of precomputed vectors with visits, retests and covariates."""

import numpy as np
import pytest

from helpers.in_process import run_in_process
from helpers.recipe import read_tsv, write_rows
from helpers.released import unpack_archive
from voxmood.model.directory import load_model, save_model


def write_site(directory, name, seed, gain=1.0, offset=0.0, speaker_count=30):
    """Write a sheet and its vectors, which measure the rating times `gain` plus `offset`. Return options and rows."""
    rng, rows, vectors = np.random.default_rng(seed), [], []
    for speaker in range(speaker_count):
        age, level = rng.uniform(20, 70), rng.normal(0, 2)
        for visit in ("pre", "post"):
            rating = 5 + age / 8 + level + rng.normal(0, 2)
            for take in range(2):
                row_id, value = f"{name}{speaker}{visit}{take}", gain * (rating + rng.normal(0, 1.5) - 10) + offset
                rows.append({"id": row_id, "speaker": speaker, "visit": visit, "age": age, "y": rating})
                vectors.append({"id": row_id, "x": value})
    write_rows(directory / f"{name}.csv", rows)
    return ["--vectors", f"voice={write_rows(directory / f'{name}-vectors.csv', vectors)}"], rows


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recalibrate")
    arguments = ["--source", "train.csv", "--target", "y", "--covariates", "age", "--cutoff", 10, "--folds", 2]
    arguments += ["--exp", "exp", "--stop-stage", 9, *write_site(directory, "train", 0)[0]]
    run_in_process("run.sh", *arguments, cwd=directory)
    return directory / "exp/model"


def score_site(directory, model, options, system="final", table="scores.tsv"):
    run_in_process("steps/score.sh", "--nj", 1, "--system", system, *options, model, "test.csv", "out", cwd=directory)
    return read_tsv(directory / "out" / table)


def read_column(rows, name):
    return np.array([float(row[name]) for row in rows])


def test_recalibrate_corrects_follow_up_and_rescales_the_detectable_change(model_directory, tmp_path):
    local_options = write_site(tmp_path, "local", 1, gain=1.5, offset=4)[0]
    output = run_in_process("steps/recalibrate.sh", *local_options, model_directory, "local.csv", "new", cwd=tmp_path)
    options = write_site(tmp_path, "test", 2, gain=1.5, offset=4)[0]
    old, new = (score_site(tmp_path, path, options, table="visits.tsv")[1::2] for path in (model_directory, "new"))
    old_model, new_model = load_model(model_directory)[0], load_model(tmp_path / "new")[0]
    (slope,) = new_model.fusions["final"].stack.weights
    assert 0.6 < slope < 0.9
    assert f"The new score is {slope:.3f} x the old one" in output
    np.testing.assert_allclose(read_column(new, "noise"), slope * read_column(old, "noise"), rtol=1e-4)
    old_metrics, new_metrics = old_model.repeatability.metrics, new_model.repeatability.metrics
    *old_values, count = old_metrics["least_detectable_change"]
    assert new_metrics["least_detectable_change"] == pytest.approx((*slope * np.array(old_values), count))
    assert new_metrics["icc"] == old_metrics["icc"]
    old_errors, new_errors = (read_column(rows, "follow-up") - read_column(rows, "rating") for rows in (old, new))
    assert abs(new_errors.mean()) < 0.6 < 1.2 < old_errors.mean()
    assert np.sqrt(np.mean(new_errors**2)) < 1.4
    assert new_model.screening["final"] == old_model.screening["final"]
    assert new_model.get_margin("before-recalibration") == old_model.margin


@pytest.mark.parametrize("dropped_columns", [(), ("age",)])
def test_recalibrate_corrects_final_with_covariates(dropped_columns, model_directory, tmp_path):
    local_options, local_rows = write_site(tmp_path, "local", 1, offset=3)
    write_rows(tmp_path / "local.csv", local_rows, dropped_columns)
    output = run_in_process("steps/recalibrate.sh", *local_options, model_directory, "local.csv", "new", cwd=tmp_path)
    assert ("Add its covariates' columns" in output) == bool(dropped_columns)
    run_in_process("steps/recalibrate.sh", *local_options, "new", "local.csv", "newer", cwd=tmp_path)
    options, rows = write_site(tmp_path, "test", 2, offset=3, speaker_count=150)
    ratings = read_column(rows, "y")
    old, *recalibrated = (
        score_site(tmp_path, m, options, "final+covariates") for m in (model_directory, "new", "newer")
    )
    assert np.mean(read_column(old, "prediction") - ratings) > 1.5
    for new in recalibrated:
        assert abs(np.mean(read_column(new, "prediction") - ratings)) < 0.4
        assert (
            np.mean((read_column(new, "interval_low") <= ratings) & (ratings <= read_column(new, "interval_high")))
            > 0.85
        )


def test_recalibrate_removes_a_rater_bias_from_final_with_covariates(model_directory, tmp_path):
    """`final` has a weight below 1 in the fusion, so its correction alone would leave some of this bias."""
    options, rows = write_site(tmp_path, "test", 1)
    write_rows(tmp_path / "test.csv", rows := [row | {"y": row["y"] - 3} for row in rows])
    run_in_process("steps/recalibrate.sh", *options, model_directory, "test.csv", "new", cwd=tmp_path)
    new = score_site(tmp_path, "new", options, "final+covariates")
    assert abs(np.mean(read_column(new, "prediction") - read_column(rows, "y"))) < 0.3


def test_recalibrate_copies_no_name_or_date_from_a_released_model(tmp_path):
    root = unpack_archive("finished.tar.xz", tmp_path, "0.3.0")
    model, card_path = load_model(root / "exp/model")[0], root / "exp/model/MODEL_CARD.md"
    model.follow_up.named_visits[0] = "2025-03-14"
    save_model(root / "exp/model", model)
    card_path.write_text(card_path.read_text().replace("| speakers", "| rater: quimby, n (%) | 3 |\n| speakers"))
    assert "quimby" in card_path.read_text()
    run_in_process("steps/recalibrate.sh", "exp/model", "recordings/local_site.csv", "new", cwd=root)
    card, new_model = (root / "new/MODEL_CARD.md").read_text(), load_model(root / "new")[0]
    assert new_model.follow_up.named_visits == model.follow_up.named_visits[1:]
    assert "quimby" not in card
    assert "holds no audio, names" not in card
    assert "Train it again before you share it" in card
