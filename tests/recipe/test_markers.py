"""The default systems on synthetic speech with one planted marker, and with ratings that are only noise."""

import numpy as np
import pytest

import voxmood
from helpers.audio import RATE, make_noise, make_sentence, write_audio
from helpers.in_process import run_in_process
from helpers.recipe import read_metric, write_rows
from voxmood.model.directory import load_model

SPEAKER_COUNT, TRAIN_COUNT = 52, 40
DEFAULT_FINAL = ["--systems", "profile,markers", "--set", "degraded_copies=1", "--interview", "false", "--data", "data"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Return a directory and its sheet's rows. Only the pause lengths depend on `pauses`, and nothing on `noise`."""
    directory, rng, rows = tmp_path_factory.mktemp("markers"), np.random.default_rng(0), []
    for index in range(SPEAKER_COUNT):
        rating = rng.uniform(0, 30)
        margins = np.round(RATE * 0.25 * 4 ** (rating / 30) * rng.lognormal(0, 0.1, 3)).astype(int)
        speech = np.concatenate([np.pad(make_sentence(3 * index + k), margins[k]) for k in range(3)])
        samples = np.pad(speech, (0, 18 * RATE - len(speech))) + make_noise(18, seed=index) / 300
        row = {"path": str(write_audio(directory / f"{index}.wav", samples)), "speaker": f"s{index}"}
        row["split"] = "train" if index < TRAIN_COUNT else "test"
        rows.append(row | {"pauses": rating, "noise": rng.normal(15, 5)})
    write_rows(directory / "sheet.csv", rows)
    return directory, rows


def train_default(directory, target):
    run_in_process(
        "run.sh", "--source", "sheet.csv", "--target", target, "--exp", target, *DEFAULT_FINAL, cwd=directory
    )
    return directory / target


def test_default_detects_pause_length_and_ignores_silence_at_the_ends(study, tmp_path):
    exp = train_default(study[0], "pauses")
    assert read_metric(exp, "final", "rmse") < 0.3 * read_metric(exp, "baseline-mean", "rmse")
    model, samples = voxmood.load_model(exp / "model"), np.concatenate([np.pad(make_sentence(k), RATE) for k in (0, 1)])
    short, long = (model.score(write_audio(tmp_path / "a.wav", np.pad(samples, n * RATE))) for n in (0, 20))
    assert short.prediction > 20
    assert long.prediction == pytest.approx(short.prediction, abs=0.03)


def test_default_does_not_return_training_ratings_and_its_card_states_the_remainder(study):
    directory, rows = study
    exp = train_default(directory, "noise")
    model, ratings = load_model(exp / "model")[0], np.array([row["noise"] for row in rows[:TRAIN_COUNT]])
    scorers = [voxmood.load_model(exp / "model", name) for name in model.members]
    outputs = np.array([[1, *(s.score(row["path"]).prediction for s in scorers)] for row in rows[:TRAIN_COUNT]])
    reader_rmse = np.std(ratings - outputs @ np.linalg.lstsq(outputs, ratings, rcond=1e-6)[0])
    assert reader_rmse > 0.5 * ratings.std()
    assert model.rating_recovery.training_value == pytest.approx(reader_rmse, rel=0.02)
    assert model.rating_recovery.held_out_value == pytest.approx(ratings.std(), rel=0.1)
    card = " ".join((exp / "model/MODEL_CARD.md").read_text().split())
    assert f"rating with an RMSE of {model.rating_recovery.training_value:.3g}" in card
