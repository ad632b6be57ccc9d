import tracemalloc
from dataclasses import asdict

import numpy as np
import pytest
import soxr

from helpers.audio import RATE, make_noise, make_speech, make_tone, make_vowel, quantise_samples
from voxmood.analysis.front_end import compute_features
from voxmood.analysis.mfcc import compute_mfcc
from voxmood.analysis.options import FrontEnd, MfccOptions
from voxmood.errors import UnusableError

pytestmark = pytest.mark.filterwarnings("error")

SPEECH = make_speech(4)


def measure_quality(samples):
    return compute_features(samples, FrontEnd()).quality


def simulate_telephone(samples):
    return quantise_samples(soxr.resample(soxr.resample(samples, RATE, 8000), 8000, RATE), 16)


def make_hum(seconds, hertz):
    return sum(make_tone(seconds, hertz * harmonic) / harmonic for harmonic in range(1, 25))


@pytest.mark.parametrize("gain_db", [-90, -50, 7, 90])
def test_compute_features_is_invariant_to_gain(gain_db):
    original, scaled = (compute_features(SPEECH * np.float32(10 ** (db / 20)), FrontEnd()) for db in (0, gain_db))
    np.testing.assert_allclose(scaled.mfcc, original.mfcc, atol=5e-3)
    np.testing.assert_array_equal(scaled.voiced, original.voiced)
    actual, expected = asdict(scaled.quality), asdict(original.quality)
    assert actual.pop("fingerprint") == expected.pop("fingerprint")
    assert actual == pytest.approx(expected, rel=1e-4)


def test_compute_features_normalises_level_and_marks_pauses_unvoiced():
    features = compute_features(np.pad(make_vowel(10) / 30, 2 * RATE), FrontEnd())
    mean_square = np.exp(features.mfcc[features.voiced, 0]).mean() / 400 / 32768**2
    assert 10 * np.log10(mean_square) == pytest.approx(-26, abs=0.2)
    assert features.voiced[200:1198].all() and features.voiced.sum() < 1005
    assert features.quality.seconds == 14
    assert features.quality.speech_seconds == pytest.approx(10.2, abs=0.15)


def test_compute_features_keeps_level_without_normalisation():
    actual = compute_features(SPEECH / 8, FrontEnd(normalize_level=False)).mfcc
    np.testing.assert_array_equal(actual, compute_mfcc(SPEECH / 8, MfccOptions()))


@pytest.mark.parametrize(
    "samples, cause",
    [
        (SPEECH[:0], "too short"),
        (SPEECH[:399], "too short"),
        (np.append(SPEECH, np.float64("nan")), "NaN"),
        (np.zeros(RATE), "digital silence"),
        (np.full(RATE, 0.1), "digital silence"),
        (np.pad([1.0], RATE), "clicks"),
    ],
)
def test_compute_features_rejects_unusable_samples(samples, cause):
    with pytest.raises(UnusableError, match=cause):
        measure_quality(samples)


def test_compute_features_enforces_min_duration():
    with pytest.raises(UnusableError, match="minimum of 5 s"):
        compute_features(SPEECH, FrontEnd(MfccOptions(min_duration=5)))


NON_SPEECH_SIGNALS = {
    "white": make_noise,
    "pink": lambda seconds: make_noise(seconds, 1),
    "brown": lambda seconds: make_noise(seconds, 2),
    "last bit": lambda seconds: quantise_samples(make_noise(seconds) / 3000, 16),
    "telephone hiss": lambda seconds: simulate_telephone(make_noise(seconds)),
    "noise between silences": lambda seconds: np.pad(make_noise(seconds, 1), 7000),
    "hum": lambda seconds: make_hum(seconds, 50),
    "buzz in noise": lambda seconds: make_hum(seconds, 120) + make_noise(seconds) / 10,
    "tone": lambda seconds: make_tone(seconds, 440),
    "8-bit tone": lambda seconds: quantise_samples(make_tone(seconds, 217), 8),
    "tone in noise": lambda seconds: make_tone(seconds, 1000) + make_noise(seconds) / 3,
    "tone between silences": lambda seconds: np.pad(make_tone(seconds, 150), 7000),
    "dial tone": lambda seconds: make_tone(seconds, 350) + make_tone(seconds, 440),
}


@pytest.mark.parametrize("seconds", [1, 3, 20])
@pytest.mark.parametrize("name", NON_SPEECH_SIGNALS)
def test_compute_features_rejects_noise_hum_and_tones(name, seconds):
    with pytest.raises(UnusableError, match="steady noise, hum or a tone"):
        measure_quality(NON_SPEECH_SIGNALS[name](seconds))


@pytest.mark.parametrize("seed", range(8))
def test_compute_features_accepts_voices(seed):
    utterance = make_speech(3, seed)
    sparse = make_noise(40, 1, seed) / 3 + np.pad(utterance, (20 * RATE, 17 * RATE))
    for samples in (
        utterance,
        utterance[:3200],
        simulate_telephone(utterance),
        utterance + make_noise(3),
        make_vowel(3, seed),
        sparse,
    ):
        assert 0 < measure_quality(samples).speech_seconds <= len(samples) / RATE


@pytest.mark.parametrize("rate", [4000, 8000, 22050, 48000])
def test_compute_features_supports_other_sample_rates(rate):
    actual = compute_features(make_speech(2, rate=rate), FrontEnd(MfccOptions(rate))).quality
    assert (actual.seconds, actual.bandwidth_hz) == (2, rate / 2)


@pytest.mark.parametrize("gain", [1, 0.1])
def test_compute_features_detects_telephone_bandwidth_at_any_stored_rate(gain):
    assert measure_quality(gain * SPEECH).bandwidth_hz == 8000
    assert 3500 <= measure_quality(simulate_telephone(gain * SPEECH)).bandwidth_hz <= 4250


def test_compute_features_gives_distinct_fingerprints():
    long = np.tile(SPEECH, 5)
    others = [SPEECH, SPEECH[:-1], make_speech(4, 1), long, np.append(long[:-RATE], make_speech(1, 2))]
    assert len({measure_quality(samples).fingerprint for samples in others}) == len(others)


def test_compute_features_never_copies_long_audio():
    samples = np.tile(SPEECH, 75)
    tracemalloc.start()
    compute_features(samples, FrontEnd())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < samples.nbytes / 2
