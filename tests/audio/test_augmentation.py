"""Augmentation, and the measures of noise and reverberation, on signals with known parameters."""

import numpy as np
import pytest
from scipy import signal

from helpers.audio import RATE, make_noise, make_speech
from voxmood.audio.augmentation import apply_degradation
from voxmood.audio.level import compute_active_level_db
from voxmood.audio.quality import inspect_audio, measure_acoustics


def measure_samples(samples):
    return measure_acoustics(np.log(np.square(samples).reshape(-1, 400).sum(axis=1) + 1e-12), 400 / RATE)


@pytest.mark.parametrize(("expected_db", "silent_seconds"), [(15, 2), (25, 2), (40, 2), (40, 100)])
def test_measure_acoustics_recovers_speech_to_noise_ratio(expected_db, silent_seconds):
    samples = np.append(make_noise(4, seed=1), np.zeros(silent_seconds * RATE))
    actual_db = measure_samples(samples + make_noise(4 + silent_seconds) * 10 ** (-expected_db / 20))[0]
    assert actual_db == pytest.approx(expected_db, abs=1.5)


@pytest.mark.parametrize("expected_seconds", [0.2, 0.4, 0.8])
def test_measure_acoustics_recovers_decay_time(expected_seconds):
    decays = make_noise(40) * 10 ** (-3 * (np.arange(40 * RATE) / RATE % 0.5) / expected_seconds)
    assert measure_samples(decays)[1] == pytest.approx(expected_seconds, rel=0.2)
    assert np.isnan(measure_samples(decays[:RATE])[1])


def test_apply_degradation_simulates_fixed_conditions():
    clean = make_speech(6)
    added = apply_degradation(clean, RATE, "noise") - clean
    assert compute_active_level_db(clean, RATE) - 10 * np.log10(added.var()) == pytest.approx(15, abs=0.2)
    assert 0.3 < measure_samples(apply_degradation(clean, RATE, "room"))[1] < 0.6 > 3 * measure_samples(clean)[1]
    hertz, power = signal.welch(apply_degradation(clean, RATE, "phone"), RATE)
    assert power[(hertz < 120) | (hertz > 4000)].sum() < 1e-3 * power.sum()
    phone = apply_degradation(clean, RATE, "phone")
    assert inspect_audio(phone, RATE, compute_active_level_db(phone, RATE)).bandwidth_hz <= 4250


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seconds", [0.3, 3])
def test_apply_degradation_is_deterministic_distinct_and_length_preserving(seconds):
    clean = make_speech(seconds)
    augmentations = [apply_degradation(clean, RATE, f"a#{index}") for index in range(30)]
    assert {samples.shape for samples in augmentations} == {clean.shape}
    assert np.isfinite(augmentations).all()
    assert len({samples.tobytes() for samples in [clean, *augmentations]}) == 31
    np.testing.assert_array_equal(apply_degradation(clean, RATE, "a#7"), augmentations[7])
