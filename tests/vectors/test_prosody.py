import numpy as np
import pytest

from helpers import audio
from voxmood.analysis.pitch import measure_tracks
from voxmood.vectors.prosody import compute_coordination, compute_prosody, list_measure_names

RATE = 16000


def make_harmonics(hertz, noise_db=-60, seed=0):
    """Return ten harmonics of the instantaneous frequencies `hertz`, with white noise at `noise_db`."""
    phase = 2 * np.pi * np.cumsum(hertz) / RATE
    harmonics = sum(np.sin(k * phase) / k * (k * hertz < 3500) for k in range(1, 11))
    noise = np.random.default_rng(seed).standard_normal(len(hertz)) * harmonics.std() * 10 ** (noise_db / 20)
    return (0.1 * (harmonics + noise)).astype(np.float32)


def make_phrases(count, syllables_per_second=4, pause=0.6):
    """Return `count` phrases of two seconds at 150 Hz, each followed by `pause` seconds of silence."""
    time = np.arange(2 * RATE) / RATE
    phrase = make_harmonics(np.full(len(time), 150.0)) * (0.55 - 0.45 * np.cos(2 * np.pi * syllables_per_second * time))
    samples = np.tile(np.append(phrase, np.zeros(int(pause * RATE))), count)
    return (samples + np.random.default_rng(0).normal(0, 1e-4, len(samples))).astype(np.float32)


def measure_prosody(*utterances):
    mfccs = [np.random.default_rng(0).standard_normal((200, 13))]
    return compute_prosody([measure_tracks(samples) for samples in utterances], mfccs, 0.015, np.empty(0))


def test_measure_tracks_follows_glide_across_blocks():
    hertz = np.geomspace(85, 560, 12 * RATE)
    actual = measure_tracks(make_harmonics(hertz, -20)).pitch_hz
    assert np.abs(1200 * np.log2(actual / hertz[np.arange(len(actual)) * 160 + 320])).max() < 15


def test_measure_tracks_marks_noise_unvoiced_and_recovers_harmonicity():
    assert np.isnan(measure_tracks(audio.make_noise(2).astype(np.float32)).pitch_hz).mean() > 0.98
    for snr_db in (10, 20):
        actual = np.nanmean(measure_tracks(make_harmonics(np.full(RATE, 200.0), -snr_db)).harmonicity)
        assert actual == pytest.approx(snr_db + 3.3, abs=1)  # over half of the white noise lies above the band


@pytest.mark.parametrize("rate", [2, 4, 6])
def test_compute_prosody_recovers_syllable_rate_pauses_and_pitch(rate):
    actual = measure_prosody(make_phrases(8, rate))
    assert actual["rate: syllables per second of speech"] == pytest.approx(rate, rel=0.06)
    assert actual["pauses: mean length (s)"] == pytest.approx(0.6, abs=0.05)
    assert actual["pitch: median (semitones above 100 Hz)"] == pytest.approx(12 * np.log2(1.5), abs=0.05)


def test_compute_prosody_locates_tremor_in_its_modulation_band():
    tremor = measure_prosody(make_harmonics(180 * 2 ** (0.03 * np.sin(2 * np.pi * 11 * np.arange(3 * RATE) / RATE))))
    bands = {name: value for name, value in tremor.items() if name.startswith("pitch: modulation")}
    assert max(bands, key=bands.get) == "pitch: modulation at 9-15 Hz (dB)"


def test_compute_prosody_shifts_intonation_by_the_log_of_the_pitch_range():
    contour = np.sin(2 * np.pi * 0.9 * np.arange(6 * RATE) / RATE)
    flat, lively = (measure_prosody(make_harmonics(180 * 2 ** (octaves * contour))) for octaves in (0.15, 0.3))
    shifts = [lively[name] - flat[name] for name in flat if name.startswith("intonation")]
    assert shifts == pytest.approx([np.log(2)] * 5, abs=0.05)


def test_compute_prosody_is_invariant_to_duration_gain_and_gaps_between_turns():
    short, long = measure_prosody(make_phrases(20)), measure_prosody(make_phrases(60) / 100)
    assert list(short) == [name for name in list_measure_names() if not name.startswith("latency")]
    for name in short:
        assert long[name] == pytest.approx(short[name], rel=0.06, abs=0.1, nan_ok=True), name
    assert measure_prosody(make_phrases(1), make_phrases(1))["pauses: share of the time"] == pytest.approx(0)


def test_compute_coordination_detects_coupling_and_is_invariant_to_duration():
    rng, name = np.random.default_rng(0), "articulation: independent movements at 45 ms"
    independent = rng.standard_normal((20_000, 13))
    full_rank = compute_coordination([independent], 0.015)[name]
    assert compute_coordination([independent[:, :1] + 0.2 * independent], 0.015)[name] < 0.4 * full_rank
    assert compute_coordination([independent[:150]], 0.015)[name] == pytest.approx(full_rank, rel=0.03)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seconds", [0.02, 0.1, 0.7])
def test_compute_prosody_returns_nan_for_short_or_unvoiced_audio(seconds):
    values = np.array(list(measure_prosody(audio.make_noise(1)[: int(seconds * RATE)].astype(np.float32)).values()))
    assert np.isnan(values).any()
    assert not np.isinf(values).any()
