"""`Features.pauses`: the true durations of the pauses within the patient's turns."""

import numpy as np
import pytest

import voxmood
from helpers.audio import RATE, make_noise, make_sentence, make_vowel, write_audio
from voxmood.analysis.cache import ResultCache
from voxmood.analysis.front_end import Features, Mfcc
from voxmood.analysis.graph import AnalysisGraph
from voxmood.analysis.options import FrontEnd
from voxmood.data.turns import INTERVIEWER, PATIENT, Turn
from voxmood.data.utterances import AudioSource, Utterance

GAP_SECONDS = [2, 0.08, 0.25, 1.5, 0.6, 3]  # around five vowels of 1 s


def compute_row_features(directory, cut_silence, **fields):
    parts = [part for seconds in GAP_SECONDS for part in (np.zeros(round(seconds * RATE)), make_vowel(1))]
    samples = np.concatenate(parts[:-1])
    path = write_audio(directory / "talk.wav", samples + make_noise(20)[: len(samples)] / 250, subtype="FLOAT")
    node, row = Mfcc(FrontEnd(cut_silence=cut_silence)), Utterance("talk", AudioSource(str(path)), **fields)
    (analysis,) = AnalysisGraph([node]).analyse_rows({row.id: row})
    return analysis[node]


@pytest.mark.parametrize("degradation", ["", "noise", "phone"])
@pytest.mark.parametrize("cut_silence", [False, True])
def test_pauses_have_true_durations_and_kept_times(tmp_path, cut_silence, degradation):
    pauses = compute_row_features(tmp_path, cut_silence, degradation=degradation).pauses
    assert pauses.dtype == np.float32
    np.testing.assert_allclose(pauses[:, 1], [0.25, 1.5, 0.6], atol=0.06)
    np.testing.assert_allclose(pauses[:, 0], [2.08, 3.33, 4.6] if cut_silence else [4.08, 5.33, 7.83], atol=0.1)


@pytest.mark.parametrize("cut_silence", [False, True])
def test_pauses_exclude_gaps_beside_interviewer_turn(tmp_path, cut_silence):
    turns = Turn(1, 5.8, PATIENT), Turn(5.9, 6.2, INTERVIEWER), Turn(6.3, 11, PATIENT)
    pauses = compute_row_features(tmp_path, cut_silence, turns=turns).pauses
    np.testing.assert_allclose(pauses[:, 1], [0.25, 0.6], atol=0.06)


def test_pauses_survive_cache(tmp_path):
    features, cache = compute_row_features(tmp_path, True), ResultCache(tmp_path, Features)
    cache.assign_digests({"talk": "digest"})
    with cache.open_segment("task"):
        cache.store_result("talk", features)
    np.testing.assert_array_equal(cache.load_result("talk").pauses, features.pauses)


@pytest.mark.parametrize("noise_db", [-20, -10, -6])
def test_extract_features_measures_pauses_in_noise(noise_db):
    speech = np.concatenate([np.pad(make_sentence(seed), RATE // 2) for seed in range(5)])
    noise = make_noise(len(speech) / RATE, slope=1)
    expected, actual = (
        voxmood.extract_features(speech + noise * 10 ** (decibels / 20), sample_rate=RATE, interview=False)
        for decibels in (-50, noise_db)
    )
    assert actual["pause_share"] == pytest.approx(expected["pause_share"], abs=0.06)
    assert actual["pause_mean_s"] == pytest.approx(1, abs=0.2)
