"""Other sites: per-site results, leave-one-site-out, recalibration, and robustness to recording conditions."""

import numpy as np
import pytest
import soundfile

import voxmood
from helpers import audio
from helpers.in_process import get_error_in_process, run_in_process
from helpers.recipe import prepare_options, read_metric, read_rows, read_tsv, write_rows
from voxmood.formats.kaldi.tables import read_table
from voxmood.model.directory import load_model
from voxmood.training.degradation import DEGRADED_INTERVAL_SCALE


def read_samples(row):
    return soundfile.read(row["path"], dtype="float32")[0]


def compute_errors(rows):
    return np.array([float(row["prediction"]) - float(row["truth"]) for row in rows])


def test_hold_out_excludes_each_site_with_its_speakers_and_reports_it_separately(sheet, tmp_path):
    rows = [row | {"site": ["north", "North ", "south", "east"][i % 4]} for i, row in enumerate(read_rows(sheet))]
    rows[2]["speaker"] = rows[0]["speaker"]  # recorded at both north and south
    arguments, exp = prepare_options(tmp_path, write_rows(tmp_path / "s.csv", rows)), tmp_path / "exp"
    assert "two ways" in get_error_in_process("run.sh", *arguments, "--hold-out", "site", "--folds", 3, cwd=tmp_path)
    output = run_in_process("run.sh", *arguments, "--hold-out", "site", cwd=tmp_path)
    sites = {"east", "north", "south"}
    for fold, site in enumerate(sorted(sites), 1):
        train, held_out = (exp / f"fits/fold{fold}/data/{name}" for name in ("train", "cv"))
        assert {name.lower() for name in read_table(held_out / "utt2site").values()} == {site}
        assert {name.lower() for name in read_table(train / "utt2site").values()} == sites - {site}
        assert not set(read_table(train / "utt2spk").values()) & set(read_table(held_out / "utt2spk").values())
    errors = compute_errors(row for row in read_tsv(exp / "predictions.tsv") if row["fit"] == "fold3")
    assert read_metric(exp, "final", "bias", "cv", "site=south") == pytest.approx(errors.mean(), abs=1e-3)
    assert read_metric(exp, "final", "rmse", "cv", "site=south") == pytest.approx(np.sqrt(np.mean(errors**2)), abs=1e-3)
    assert all(text in output for text in ("== cv, final at each site", "site=north", "baseline-site"))
    assert "holding out one site at a time" in (exp / "report.html").read_text()


def test_recalibrate_removes_site_bias_and_preserves_the_source_model(trained, sheet, tmp_path):
    source_files = {path: path.read_bytes() for path in (trained / "model").iterdir()}
    model = voxmood.load_model(trained / "model")
    rows = [row | {"before": model.score(row["path"]).prediction} for row in read_rows(sheet)]
    rows = [row | {"score": row["before"] + 8} for row in rows if row["before"] < 15]
    write_rows(tmp_path / "local.csv", [*rows[:10], {"path": "missing.wav", "speaker": "x", "score": 3}])
    output = run_in_process("steps/recalibrate.sh", trained / "model", "local.csv", "new", cwd=tmp_path)
    assert "Not used: " in output
    metrics = {line.split()[0]: line.split()[1:] for line in output.splitlines()}
    assert float(metrics["before"][1]) == pytest.approx(-8, abs=0.01)
    assert abs(float(metrics["after"][1])) < 1.5
    recalibrated = voxmood.load_model(tmp_path / "new")
    assert recalibrated.score(rows[10]["path"]).prediction == pytest.approx(rows[10]["score"], abs=1.5)
    assert {path: path.read_bytes() for path in (trained / "model").iterdir()} == source_files
    card = (tmp_path / "new/MODEL_CARD.md").read_text()
    assert "10 bags of 10 local speakers" in card
    assert str(tmp_path) not in card
    run_in_process("steps/recalibrate.sh", "new", "local.csv", "newer", cwd=tmp_path)
    systems = voxmood.load_model(tmp_path / "newer").systems
    assert systems[-3:] == ("before-recalibration", "before-recalibration~2", "final")


@pytest.mark.parametrize(
    ("row_count", "overrides", "output_directory", "message"),
    [
        (3, {}, "new", "has 3 rated speakers"),
        (6, {"score": 500}, "new", "line 2: score is '500.0'; expected scores from 0 to 24"),
        (6, {"score": 999}, "new", "code for a missing rating"),
        (6, {}, "{model}", "is the model being read"),
    ],
)
def test_recalibrate_rejects_invalid_input(row_count, overrides, output_directory, message, trained, sheet, tmp_path):
    rows, model = read_rows(sheet)[:row_count], trained / "model"
    write_rows(tmp_path / "local.csv", [rows[0] | overrides, *rows[1:]])
    arguments = [model, "local.csv", output_directory.format(model=model)]
    assert message in get_error_in_process("steps/recalibrate.sh", *arguments, cwd=tmp_path)
    assert not (tmp_path / "new").exists()


@pytest.fixture(scope="module")
def default_experiment(sheet, tmp_path_factory):
    """An experiment with conf/default.yaml, whose ids have the form of an augmented copy's key."""
    directory = tmp_path_factory.mktemp("default")
    source = write_rows(directory / "s.csv", [row | {"id": f"visit#{i}"} for i, row in enumerate(read_rows(sheet))])
    run_in_process("run.sh", "--source", source, "--target", "score", "--exp", "exp", "--data", "data", cwd=directory)
    return directory / "exp"


def test_default_model_is_invariant_to_added_silence(default_experiment, sheet, tmp_path):
    model, rows = voxmood.load_model(default_experiment / "model"), read_rows(sheet)[-3:]
    expected = [model.score(row["path"]).prediction for row in rows]
    assert np.ptp(expected) > 0.1
    for row, prediction in zip(rows, expected, strict=True):
        padded = audio.write_audio(tmp_path / "padded.wav", np.pad(read_samples(row), (12_345, 30 * audio.RATE)))
        assert model.score(padded).prediction == pytest.approx(prediction, abs=1e-4)


def test_default_model_flags_clipping_that_its_degradation_model_tolerates(default_experiment, sheet):
    model, samples = voxmood.load_model(default_experiment / "model"), read_samples(read_rows(sheet)[-1])
    assert "clipped" not in model.score(samples, audio.RATE).flags
    for fraction in (0.1, 0.55):
        limit = np.quantile(np.abs(samples), 1 - fraction)
        assert "clipped" in model.score(samples.clip(-limit, limit) / limit, audio.RATE).flags


def test_recalibrate_keeps_the_interval_for_training_speakers(default_experiment, sheet, tmp_path):
    write_rows(tmp_path / "local.csv", [row for row in read_rows(sheet) if row["split"] == "train"])
    output = run_in_process("steps/recalibrate.sh", default_experiment / "model", "local.csv", "new", cwd=tmp_path)
    margin = load_model(default_experiment / "model")[0].margin
    assert load_model(tmp_path / "new")[0].margin == pytest.approx(margin)
    assert f"half-width was {margin:.3g}, and is now {margin:.3g}." in output
    assert "they do not narrow the interval" in output


def test_default_ivector_system_is_evaluated_but_not_saved(default_experiment):
    assert "ivector" not in voxmood.load_model(default_experiment / "model").systems
    rows = read_tsv(default_experiment / "predictions/ivector.tsv")
    test_rmse = np.sqrt(np.mean(compute_errors(row for row in rows if row["set"] == "test") ** 2))
    assert read_metric(default_experiment, "ivector", "rmse") == pytest.approx(test_rmse, abs=1e-3)
    # Dev and test together, because random i-vectors can beat the mean baseline on six speakers.
    predictions, labels = ([float(row[name]) for row in rows] for name in ("prediction", "truth"))
    assert np.corrcoef(predictions, labels)[0, 1] > 0.6


def test_default_timeline_equals_the_score_of_each_window(default_experiment, sheet, tmp_path):
    model, samples = voxmood.load_model(default_experiment / "model"), np.tile(read_samples(read_rows(sheet)[0]), 4)
    path = audio.write_audio(tmp_path / "long.wav", samples[: 17 * audio.RATE])
    arguments = ["--nj", 1, "--timeline", "--interview", "false", default_experiment / "model", path, "out"]
    run_in_process("steps/score.sh", *arguments, cwd=tmp_path)
    rows, windows = read_tsv(tmp_path / "out/timeline.tsv"), [(0, 10), (3.5, 13.5), (7, 17)]
    assert [(float(row["start"]), float(row["end"])) for row in rows] == windows
    for row, (start, end) in zip(rows, windows, strict=True):
        expected = model.score(samples[round(start * audio.RATE) : round(end * audio.RATE)], audio.RATE)
        assert float(row["prediction"]) == pytest.approx(expected.prediction, abs=1e-3)


def test_augmented_copies_cover_only_training_recordings_and_are_stored_as_vectors(default_experiment):
    directory, train_keys = default_experiment.parent, read_table(default_experiment / "fits/main/data/train/utt2spk")
    assert len(train_keys) == 18
    expected_keys = {f"{key}#{number}" for key in train_keys for number in (1, 2)}
    for name in ("prosody", "contours", "statistics", "texture", "steady_texture"):  # the parts of `profile`
        assert set(read_table(directory / "data/copies" / name / "vector.scp")) == expected_keys, name
    assert not [path for path in directory.rglob("*") if path.suffix in (".wav", ".flac")]
    assert 'id="stress"' in (default_experiment / "report.html").read_text()


def score_noisy_batch(exp, sheet, directory):
    """Score the held-out recordings with and without white noise, and assert that only the noisy batch has shifted.

    Return the rows of scores.tsv for the clean and the noisy batch, and the noisy batch's interval scales.
    """
    rows = read_rows(sheet)[18:]
    for row in rows:
        samples = read_samples(row)
        noise = audio.make_noise(len(samples) / audio.RATE) * 20 * samples.std() / 3
        audio.write_audio(directory / f"noisy/{row['speaker']}.wav", samples + noise)
    write_rows(directory / "clean.csv", rows)
    clean_output, noisy_output = (
        run_in_process("steps/score.sh", "--nj", 1, exp / "model", source, f"{source}-out", cwd=directory)
        for source in ("clean.csv", "noisy")
    )
    assert "as a whole" not in clean_output
    assert "as a whole" in noisy_output
    assert "It is noisier (speech to noise" in noisy_output
    clean, noisy = (read_tsv(directory / f"{source}-out/scores.tsv") for source in ("clean.csv", "noisy"))
    assert [row["flags"] for row in clean] == [row["flags"] for row in read_tsv(exp / "predictions.tsv")]
    assert not any("noisy" in row["flags"] for row in clean)
    return clean, noisy, [float(row["widening"]) for row in read_tsv(directory / "noisy-out/conditions.tsv")]


def test_model_without_augmentation_flags_a_noisy_batch(trained, sheet, tmp_path):
    _, noisy, interval_scales = score_noisy_batch(trained, sheet, tmp_path)
    assert ["noisy" in row["flags"] for row in noisy] == [True] * 12
    assert set(interval_scales) == {1}


def test_default_model_widens_intervals_without_flags_for_a_noisy_batch(default_experiment, sheet, tmp_path):
    clean, noisy, interval_scales = score_noisy_batch(default_experiment, sheet, tmp_path)
    before, after = (np.array([float(row["prediction"]) for row in rows]) for rows in (clean, noisy))
    truth = [float(row["score"]) for row in read_rows(sheet)[18:]]
    clean_rmse, noisy_rmse = np.sqrt(np.mean(np.square([before - truth, after - truth]), axis=1))
    assert np.abs(after - before).mean() < clean_rmse / 2
    assert noisy_rmse < DEGRADED_INTERVAL_SCALE * clean_rmse
    assert not any("noisy" in row["flags"] for row in noisy)
    assert 1 < min(interval_scales) <= max(interval_scales) < DEGRADED_INTERVAL_SCALE
