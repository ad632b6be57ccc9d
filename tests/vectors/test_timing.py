import numpy as np
import pytest

import voxmood
from helpers.audio import RATE, make_noise, make_sentence, make_vowel, write_audio
from voxmood.data.turns import INTERVIEWER, PATIENT, Turn
from voxmood.vectors.timing import (
    compute_conversation_measures,
    measure_latency,
    measure_pauses,
    measure_spectral_change,
)


def test_measure_pauses_matches_known_lengths():
    actual = measure_pauses(np.array([0.2, 0.2, 0.2, 0.8, 3.2]), 10, 40)
    assert np.exp(actual["pause length: median (log s)"]) == pytest.approx(0.2)
    assert np.exp(actual["pause length: upper quartile (log s)"]) == pytest.approx(0.8)
    assert np.exp(actual["pause length: median over time (log s)"]) == pytest.approx(3.2)
    assert np.exp(actual["pause frequency: log rate above 0.5 s"]) == pytest.approx(2 / 11.6 + 0.05, abs=0.01)
    assert np.exp(actual["tempo: log speech rate"]) == pytest.approx(40 / 14.6)
    assert np.exp(actual["tempo: log articulation rate"]) == pytest.approx(4)


def test_measure_pauses_is_invariant_to_duration_and_bounds_an_interruption():
    pauses = np.random.default_rng(0).lognormal(-0.5, 0.5, 200)
    assert measure_pauses(np.tile(pauses, 3), 900, 3000) == pytest.approx(measure_pauses(pauses, 300, 1000), abs=0.01)
    assert measure_pauses(np.append(pauses, 600), 300, 1000) == measure_pauses(np.append(pauses, 10), 300, 1000)


def test_measure_spectral_change_matches_the_variogram_of_a_sinusoid():
    times = np.arange(4000)[:, None] * 0.015
    actual = measure_spectral_change([np.sin(2 * np.pi * 1.7 * times + np.arange(13))], 0.015)
    expected = 2 - 2 * np.cos(2 * np.pi * 1.7 * np.array([0.03, 0.06, 0.12]))
    np.testing.assert_allclose(np.exp(list(actual.values())), expected, rtol=0.02)


def make_dialogue(latency, question_seconds, interviewer_delay):
    starts = np.arange(5) * (question_seconds + latency + 4 + interviewer_delay)
    questions = [Turn(start, start + question_seconds, INTERVIEWER) for start in starts]
    return sorted([*questions, *(Turn(end + latency, end + latency + 4, PATIENT) for _, end, _ in questions)])


@pytest.mark.parametrize("latency", [-0.3, 0.4, 2])
def test_measure_latency_ignores_the_timing_that_the_interviewer_controls(latency):
    for question_seconds, interviewer_delay in ((1, 0.2), (9, 3)):
        actual = measure_latency([make_dialogue(latency, question_seconds, interviewer_delay)])
        assert 0.25 * np.sinh(list(actual.values())) == pytest.approx([latency, latency, 0], abs=1e-9)
    assert np.isnan(list(measure_latency([[Turn(0, 1, PATIENT)]]).values())).all()


def test_compute_conversation_measures_matches_known_turns():
    spans = {INTERVIEWER: [(0, 2), (5, 5.5), (9, 11), (14, 16)], PATIENT: [(3, 8), (10.5, 12), (12.5, 13.5), (18, 19)]}
    turns = [Turn(*span, role) for role in spans for span in spans[role]]
    assert list(compute_conversation_measures([turns], False).values()) == pytest.approx([1, 3, 9 / 15.5, 2 / 3])
    assert np.isnan(list(compute_conversation_measures([turns], True).values())[-1])
    assert np.isnan(list(compute_conversation_measures([[Turn(0, 1, PATIENT)]], False).values())).all()


@pytest.mark.parametrize("pause_seconds", [0.5, 2])
def test_extract_features_recovers_pause_lengths_whatever_the_silence_at_the_ends(pause_seconds, tmp_path):
    speech = np.concatenate([np.pad(make_sentence(seed), round(pause_seconds * RATE / 2)) for seed in range(5)])
    speech = np.pad(speech, 8 * RATE) + make_noise(len(speech) / RATE + 16) / 300
    trimmed, padded = (
        voxmood.extract_features(write_audio(tmp_path / "a.wav", samples, subtype="FLOAT"))
        for samples in (speech[8 * RATE : -8 * RATE], speech)
    )
    assert np.exp(trimmed["pause_log_weighted_median"]) == pytest.approx(pause_seconds, abs=0.08)
    assert padded == pytest.approx(trimmed, abs=0.01, nan_ok=True)


def test_timing_measures_do_not_encode_a_sustained_vowels_duration(tmp_path):
    short, long = (voxmood.extract_features(write_audio(tmp_path / "a.wav", make_vowel(n))) for n in (2, 8))
    names = [name for name in short if name.startswith(("pause_log", "speech_log", "articulation_log"))]
    assert len(names) == 15
    assert {name: long[name] for name in names} == pytest.approx({name: short[name] for name in names}, nan_ok=True)
