import numpy as np
import pytest
from scipy.signal import lfilter

from helpers.audio import RATE, make_speech, make_tone
from voxmood.audio.level import compute_active_level_db


def compute_reference_level(samples, rate):
    """Run P.56 method B on every sample, with the standard's fixed thresholds."""
    samples = samples.astype(float)
    pole = np.exp(-1 / (0.03 * rate))
    envelope = lfilter([1 - pole], [1, -pole], lfilter([1 - pole], [1, -pole], np.abs(samples)))
    indices, levels, margins = np.arange(len(samples)), [], []
    for threshold in 2.0 ** np.arange(-15, 0):
        last_above = np.maximum.accumulate(np.where(envelope >= threshold, indices, -rate))
        if active := np.count_nonzero(indices - last_above <= 0.2 * rate):
            levels.append(10 * np.log10(samples @ samples / active))
            margins.append(levels[-1] - 20 * np.log10(threshold))
    return np.interp(15.9, margins[::-1], levels[::-1])


@pytest.mark.parametrize("seed, rate", list(enumerate([8000, 16000, 16000, 22050, 44100])))
def test_compute_active_level_db_matches_p56_reference(seed, rate):
    samples = np.pad(make_speech(3 + 2 * seed, seed, rate), seed * rate)
    assert compute_active_level_db(samples, rate) == pytest.approx(compute_reference_level(samples, rate), abs=0.05)


def test_compute_active_level_db_ignores_pauses():
    assert compute_active_level_db(np.pad(make_tone(20, 440), 20 * RATE), RATE) == pytest.approx(-23.01, abs=0.1)


@pytest.mark.parametrize("gain_db", [-120, -50, -3.7, 11, 90])
def test_compute_active_level_db_tracks_gain(gain_db):
    samples = make_speech(3)
    actual = compute_active_level_db(samples * np.float32(10 ** (gain_db / 20)), RATE)
    assert actual == pytest.approx(compute_active_level_db(samples, RATE) + gain_db, abs=1e-4)


def test_compute_active_level_db_ignores_dc_offset():
    assert compute_active_level_db(make_speech(3) + 0.3, RATE) == pytest.approx(
        compute_active_level_db(make_speech(3), RATE), abs=1e-3
    )


def test_compute_active_level_db_returns_none_without_activity():
    click = np.pad(np.ones(1, np.float32), RATE)
    assert [compute_active_level_db(samples, RATE) for samples in (click, 0 * click, click[:0])] == [None] * 3


def test_compute_active_level_db_returns_rms_for_short_turn():
    turn = np.pad(make_tone(0.02, 500), (round(0.18 * RATE), 0))
    assert compute_active_level_db(turn, RATE) == pytest.approx(-33.01, abs=0.01)
