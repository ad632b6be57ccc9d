"""The estimate of the clipped fraction, against the known fraction."""

import numpy as np
import pytest
import soxr

from helpers.audio import RATE, make_speech, make_vowel, quantise_samples, write_encoded
from voxmood.audio.level import compute_active_level_db
from voxmood.audio.quality import inspect_audio
from voxmood.audio.recording import cut_segment, load_recording
from voxmood.data.utterances import AudioSource


def estimate_clipped_fraction(samples):
    samples = samples.astype(np.float32)
    return inspect_audio(samples, RATE, compute_active_level_db(samples, RATE)).clipped_fraction


def make_pauseless_speech(rate=RATE):
    """Return syllables with no pauses, so that every sample counts as speech."""
    gains = np.random.default_rng(0).uniform(0.5, 1.5, 20)
    return np.concatenate([gain * make_vowel(0.2, seed, rate) for seed, gain in enumerate(gains)])


def clip_samples(samples, fraction, polarity="both"):
    if polarity == "both":
        limit = np.quantile(np.abs(samples), 1 - fraction)
        return samples.clip(-limit, limit)
    low, high = np.quantile(samples, [fraction, 1 - fraction])
    return samples.clip(None, high) if polarity == "positive" else samples.clip(low, None)


@pytest.mark.parametrize("offset", [0, 0.1])
@pytest.mark.parametrize(
    ("polarity", "fraction"),
    [("both", fraction) for fraction in (0.01, 0.03, 0.1, 0.55, 0.9, 0.99)]
    + [(polarity, fraction) for polarity in ("positive", "negative") for fraction in (0.03, 0.2, 0.55)],
)
def test_inspect_audio_estimates_the_clipped_fraction(polarity, fraction, offset):
    samples = clip_samples(make_pauseless_speech(), fraction, polarity) + offset
    assert estimate_clipped_fraction(samples) == pytest.approx(fraction, rel=0.1, abs=0.005)


def test_inspect_audio_finds_a_plateau_below_a_louder_click():
    samples = clip_samples(make_pauseless_speech(), 0.55)
    samples[5000:5010] = 10 * samples.max()
    assert estimate_clipped_fraction(samples) == pytest.approx(0.55, rel=0.1)


@pytest.mark.parametrize("fraction", [0.1, 0.55, 0.9])
def test_inspect_audio_estimates_clipping_after_resampling(fraction):
    samples = soxr.resample(clip_samples(make_pauseless_speech(48000), fraction), 48000, RATE)
    assert estimate_clipped_fraction(samples) == pytest.approx(fraction, rel=0.25)


@pytest.mark.parametrize(("codec", "suffix"), [("aac", "m4a"), ("libopus", "opus"), ("libmp3lame", "mp3")])
def test_inspect_audio_detects_clipping_after_lossy_coding(codec, suffix, tmp_path):
    clean, fractions = make_pauseless_speech(48000), []
    for samples in (clean, clip_samples(clean, 0.55)):
        path = write_encoded(tmp_path / f"a.{suffix}", samples.astype(np.float32), codec, 48000)
        decoded = cut_segment(load_recording(AudioSource(str(path)), RATE, None), 0, None)
        fractions.append(estimate_clipped_fraction(decoded))
    assert fractions == [pytest.approx(0, abs=0.005), pytest.approx(0.55, rel=0.3)]


@pytest.mark.parametrize("seed", range(4))
def test_inspect_audio_finds_no_clipping_in_clean_speech_or_a_sinusoidal_vowel(seed):
    speech, vowel = make_speech(3, seed), make_vowel(3, seed)
    spectrum = np.fft.rfft(vowel)
    soft_vowel = np.fft.irfft(spectrum / (1 + (np.fft.rfftfreq(len(vowel), 1 / RATE) / 200) ** 4))
    soft_vowel *= 1 + 0.05 * np.sin(np.linspace(0, 30, len(vowel)))  # tremor
    for samples in (speech, quantise_samples(speech, 7), soft_vowel):
        assert estimate_clipped_fraction(samples) < 0.005
