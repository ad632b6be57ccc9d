import numpy as np
import pytest
import soxr

from helpers.audio import RATE, make_noise, make_sentence, make_speech, make_vowel
from voxmood.audio.level import compute_active_level_db
from voxmood.audio.voice_activity import MAX_PAUSE_SECONDS, detect_speech, join_spans, to_recording_times

GAP_SECONDS = [0.6, 1.5, 0.9]


def make_room_tone(seconds, seed=0):
    return make_noise(seconds, seed=seed) / 250


def cut_silence(samples, rate):
    return join_spans(samples, detect_speech(samples, rate).spans, rate)


def make_two_phrases(before, between, after, seed=0):
    parts = [
        make_room_tone(before),
        make_vowel(1, seed),
        make_room_tone(between, 1),
        make_speech(2, seed),
        make_room_tone(after, 2),
    ]
    return np.concatenate(parts)


@pytest.mark.parametrize("seed", range(5))
def test_detect_speech_is_invariant_to_zero_padding(seed):
    samples, (before, after) = make_speech(4, seed), np.random.default_rng(seed).integers(1, 60 * RATE, 2)
    np.testing.assert_array_equal(cut_silence(np.pad(samples, (before, after)), RATE)[0], cut_silence(samples, RATE)[0])


@pytest.mark.parametrize("seed", range(5))
def test_detect_speech_is_invariant_to_room_tone_duration(seed):
    lengths = np.random.default_rng(seed).uniform(1, 40, 3)
    short, long = (cut_silence(make_two_phrases(*durations, seed), RATE)[0] for durations in ((0.5, 0.6, 0.5), lengths))
    assert len(short) == len(long) < (3 + MAX_PAUSE_SECONDS + 0.1) * RATE
    assert np.abs(short - long).max() < 0.002  # only the room tone that is kept differs
    assert long @ long == pytest.approx(np.square(make_two_phrases(0.1, 0.1, 0.1, seed)).sum(), rel=0.05)


def test_to_recording_times_inverts_cuts():
    samples = make_two_phrases(3, 7, 2)
    kept, cuts = cut_silence(samples, RATE)
    assert len(kept) / RATE + cuts[:, 1].sum() == pytest.approx(len(samples) / RATE, abs=1e-4)
    spans = np.array([[0.2, 0.5], [0.5, 1.5]])  # within the first phrase, and across the pause
    indices = np.round(to_recording_times(spans, cuts) * RATE).astype(int)
    np.testing.assert_array_equal(samples[indices], kept[np.round(spans * RATE).astype(int)])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("samples", [np.zeros(RATE, np.float32), np.ones(RATE, np.float32), make_speech(1)[:100]])
def test_detect_speech_keeps_signal_without_speech(samples):
    assert len(cut_silence(samples, RATE)[0]) >= 0.9 * len(samples)


def make_sentences(seed):
    """Return four sentences with gaps of `GAP_SECONDS` and 2 s of zeros at each end."""
    parts = [
        np.append(make_sentence(10 * seed + index), np.zeros(round(gap * RATE)))
        for index, gap in enumerate([*GAP_SECONDS, 2])
    ]
    return np.pad(np.concatenate(parts), (2 * RATE, 0)).astype(np.float32)


def add_background(samples, kind, snr_db):
    seconds = len(samples) / RATE
    if kind == "babble":
        noise = np.sum([make_speech(seconds, seed) for seed in range(100, 108)], axis=0)
    else:
        noise = make_noise(seconds, {"white": 0, "pink": 1, "brown": 2}[kind])
    return samples + noise / noise.std() * np.float32(10 ** ((compute_active_level_db(samples, RATE) - snr_db) / 20))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("kind", "snr_db"),
    [("white", 50), ("white", 20), ("white", 5), ("pink", 5), ("brown", 5), ("babble", 20), ("babble", 12)],
)
def test_detect_speech_finds_pauses_and_ends_in_noise(kind, snr_db, seed):
    samples = add_background(make_sentences(seed), kind, snr_db)
    activity = detect_speech(samples, RATE)
    assert activity.is_noisy == (snr_db < 50)
    # The allowance for masked edges is up to 0.2 s, and these syllables are too abrupt to need it. Babble adds to them.
    tolerance = 0.4 if kind == "babble" else 0.2
    np.testing.assert_allclose(np.diff(activity.pauses).ravel() / RATE, GAP_SECONDS, atol=tolerance)
    np.testing.assert_allclose(activity.spans.ravel()[[0, -1]] / RATE, [2, len(samples) / RATE - 2], atol=0.2)


def test_detect_speech_in_noise_is_invariant_to_gain_padding_and_shift():
    samples = add_background(make_sentences(0), "pink", 10)
    expected = detect_speech(samples, RATE)
    for changed, shift in ((samples * 30, 0), (np.pad(samples, (12345, 99999)), 12345), (samples[7:], -7)):
        activity = detect_speech(changed, RATE)
        np.testing.assert_array_equal(activity.spans - shift, expected.spans)
        np.testing.assert_allclose(activity.pauses - shift, expected.pauses, atol=1)


def test_detect_speech_finds_pauses_of_soft_passage():
    samples = make_sentences(0)
    samples[len(samples) // 2 :] /= 6
    pauses = detect_speech(add_background(samples, "white", 50), RATE).pauses
    np.testing.assert_allclose(np.diff(pauses).ravel() / RATE, GAP_SECONDS, atol=0.06)


def test_detect_speech_finds_no_pause_in_fluent_speech_or_fading_vowel():
    for samples in (
        np.concatenate([make_sentence(seed) for seed in range(4)]),
        make_vowel(4) * np.linspace(1, 0.4, 4 * RATE, dtype=np.float32),
    ):
        activity = detect_speech(samples, RATE)
        assert len(activity.pauses) == 0
        assert np.diff(activity.spans).sum() > 0.97 * len(samples)


@pytest.mark.parametrize("rate", [8000, 44100])
def test_detect_speech_supports_other_rates_and_dc_offset(rate):
    samples = soxr.resample(add_background(make_sentences(0), "pink", 10), RATE, rate) + np.float32(0.2)
    np.testing.assert_allclose(np.diff(detect_speech(samples, rate).pauses).ravel() / rate, GAP_SECONDS, atol=0.2)
