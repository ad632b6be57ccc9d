import csv

import numpy as np
import pytest
import soundfile
from scipy.fft import dct
from scipy.signal import spectrogram
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from voxmood.corpora.synthetic.demo import LEVELS, write_demo
from voxmood.corpora.synthetic.voice import SAMPLE_RATE, Voice, synthesise_speech
from voxmood.errors import UserError


def read_rows(sheet):
    return list(csv.DictReader(sheet.read_text().splitlines()))


def read_corpus_bytes(sheet):
    return {path.name: path.read_bytes() for path in sheet.parent.iterdir()}


def compute_cepstral_statistics(path):
    power = spectrogram(soundfile.read(path)[0], window="hann", nperseg=400, noverlap=240)[2]
    active = power[:, power.sum(axis=0) > 0.003 * power.sum(axis=0).max()]
    cepstra = dct(np.log(active[:200].reshape(40, 5, -1).sum(axis=1)), axis=0)[1:20]
    return np.concatenate([cepstra.mean(axis=1), cepstra.std(axis=1)])


@pytest.mark.parametrize("speakers", [9, 18, 23])
def test_write_demo_gives_each_split_all_levels_and_distinct_speakers(tmp_path, speakers):
    sheet = write_demo(tmp_path / "new directory", seed=speakers, speakers=speakers, seconds=1)
    rows = read_rows(sheet)
    assert list(rows[0]) == ["path", "speaker", "split", "age", "gender", "score", "level"]
    assert len({row["speaker"] for row in rows}) == len(rows) == speakers
    assert len({(row["split"], row["level"]) for row in rows}) == 9
    for row in rows:
        samples, rate = soundfile.read(sheet.parent / row["path"])
        assert int(row["score"]) in LEVELS[row["level"]]
        assert rate == 16000 and 0.9 <= len(samples) / rate <= 1.1 and 0.2 < np.abs(samples).max() < 0.8


def test_write_demo_is_deterministic_given_seed(tmp_path):
    first, repeated, reseeded = (
        read_corpus_bytes(write_demo(tmp_path / name, seed, 9, 1)) for name, seed in zip("abc", (0, 0, 1), strict=True)
    )
    assert first == repeated
    assert all(first[name] != reseeded[name] for name in first)


def test_write_demo_encodes_score_in_cepstra_but_not_metadata(tmp_path):
    rows = read_rows(write_demo(tmp_path, speakers=90, seconds=6))
    scores = np.array([float(row["score"]) for row in rows])
    vectors = np.array([compute_cepstral_statistics(tmp_path / row["path"]) for row in rows])
    model = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-1, 3, 9))).fit(vectors[:54], scores[:54])
    error = np.sqrt(np.mean((model.predict(vectors[54:]) - scores[54:]) ** 2))
    assert 0.15 < error / scores.std() < 0.7

    metadata = [(int(row["age"]), row["gender"] == "f", soundfile.info(tmp_path / row["path"]).frames) for row in rows]
    assert np.abs(np.corrcoef(scores, np.transpose(metadata))[0, 1:]).max() < 3 / np.sqrt(len(rows))


def test_synthesise_speech_applies_severity_to_some_phrases():
    voice = Voice.from_rng(np.random.default_rng(0), female=False)
    healthy, severe = (synthesise_speech(voice, severity, 20, np.random.default_rng(1)) for severity in (0.0, 1.0))
    before, after = (np.square(samples).reshape(-1, 1600).mean(axis=1) for samples in (healthy, severe))
    change = np.log(after / before)[before > 0.01 * before.max()]
    assert 0.25 < np.mean(change < np.quantile(change, 0.9) - 0.5) < 0.75


@pytest.mark.parametrize("female", [False, True])
def test_synthesise_speech_matches_voice_pitch(female):
    rng = np.random.default_rng(2)
    voice = Voice.from_rng(rng, female)
    frames = synthesise_speech(voice, 0, 8, rng).reshape(-1, 640)
    frames = frames[frames.std(axis=1) > np.median(frames.std(axis=1))]
    periods = [40 + np.correlate(frame, frame, "full")[679:880].argmax() for frame in frames]
    assert SAMPLE_RATE / np.median(periods) == pytest.approx(voice.pitch_hz, rel=0.12)


def test_write_demo_removes_stale_sheet_when_interrupted(tmp_path, monkeypatch):
    def raise_interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    sheet = write_demo(tmp_path, speakers=9, seconds=1)
    monkeypatch.setattr(soundfile, "write", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_demo(tmp_path, seed=1)
    assert not sheet.exists()


@pytest.mark.parametrize("options", [{"speakers": 8}, {"seconds": 0.0}, {"seconds": np.nan}, {"seed": -1}])
def test_write_demo_rejects_invalid_arguments(tmp_path, options):
    with pytest.raises(UserError, match="the demo"):
        write_demo(tmp_path, **options)
