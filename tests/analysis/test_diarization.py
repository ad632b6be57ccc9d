"""Diarisation, role assignment, and the selection of the patient's turns, through the analysis graph."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from helpers.audio import RATE, write_audio
from helpers.interviews import compute_role_accuracy, make_interview, make_utterance, make_voice
from voxmood.analysis.diarization import clustering
from voxmood.analysis.diarization.diarizer import Diarization
from voxmood.analysis.diarization.speech_blocks import SpeechBlocks
from voxmood.analysis.front_end import Preprocessing
from voxmood.analysis.graph import AnalysisGraph
from voxmood.audio.voice_activity import to_recording_times
from voxmood.data.turns import INTERVIEWER, PATIENT, UNASSIGNED_ROLES, Turn
from voxmood.data.utterances import AudioSource, Utterance
from voxmood.errors import UnusableError, UserError

MAN, WOMAN = make_voice(1, False), make_voice(2, True)


@pytest.fixture
def make_row(tmp_path):
    def write_row(samples, **fields):
        path = write_audio(tmp_path / "talk.wav", samples, subtype="FLOAT")
        return Utterance("talk", AudioSource(str(path)), diarize="if_found", **fields)

    return write_row


def compute_node(row, node):
    (analysis,) = AnalysisGraph([node]).analyse_rows({row.id: row})
    return analysis[node]


def find_turns(row):
    return compute_node(row, Diarization()).turns


def preprocess_row(row, cut_silence=False):
    return compute_node(row, Preprocessing(RATE, cut_silence))


@pytest.mark.parametrize("seed", range(3))
def test_diarization_finds_turns_for_two_speakers_and_none_for_one(seed, make_row):
    patient, interviewer = make_voice(seed, seed % 2), make_voice(10 + seed, not seed % 2)
    channels, expected = make_interview(patient, interviewer, seed)
    assert compute_role_accuracy(find_turns(make_row(channels.sum(axis=1))), expected) > 0.98
    assert find_turns(make_row(make_interview(patient, patient, seed)[0].sum(axis=1))) == ()


def test_diarization_ignores_single_speaker_change(make_row):
    assert find_turns(make_row(np.append(make_utterance(MAN, 12, 0), make_utterance(WOMAN, 12, 0)))) == ()


@pytest.mark.parametrize("second_cluster", ["interviewer", "brief interviewer", "unvoiced"])
def test_diarization_drops_nothing_if_weak_evidence_may_come_from_one_voice(second_cluster, make_row, monkeypatch):
    monkeypatch.setattr(clustering.SpeakerAssignment, "evidence", 1.0)
    question_seconds = (0.8, 1) if second_cluster == "brief interviewer" else (2, 2.5)
    channels, _ = make_interview(MAN, WOMAN, answer_seconds=(4, 7), question_seconds=question_seconds)
    if second_cluster == "unvoiced":
        channels[:, 1] *= np.random.default_rng(0).choice([-1, 1], len(channels))
    row = make_row(channels.sum(axis=1))
    is_kept_whole = second_cluster != "interviewer"
    assert compute_node(row, Diarization()).flags == ["two_voices", *["both_voices_kept"] * is_kept_whole]
    assert (len(preprocess_row(row).samples) == len(channels)) == is_kept_whole
    (analysis,) = AnalysisGraph([Diarization()], versions={"diarization": 1}).analyse_rows({row.id: row})
    assert analysis[Diarization()].has_roles


def test_diarization_only_shifts_turns_for_padding_and_segment_start(make_row):
    mono = make_interview(MAN, WOMAN)[0].sum(axis=1)
    expected = np.array([turn[:2] for turn in find_turns(make_row(mono))]) + 20
    padded = make_row(np.pad(mono, (20 * RATE, 40 * RATE)))
    for row in (padded, replace(padded, start=15)):
        np.testing.assert_allclose([turn[:2] for turn in find_turns(row)], expected, atol=0.011)


def test_diarization_identifies_patient_who_speaks_less_than_interviewer(make_row):
    channels, expected = make_interview(MAN, WOMAN, answer_seconds=(1.2, 3), question_seconds=(3.5, 4))
    assert compute_role_accuracy(find_turns(make_row(channels.sum(axis=1))), expected) > 0.98


def test_diarization_needs_enrollment_samples_when_role_cues_conflict(make_row, tmp_path):
    channels, expected = make_interview(
        MAN, WOMAN, answer_seconds=(3, 9), question_seconds=(1.8, 2), first_role=PATIENT
    )
    row = make_row(channels.sum(axis=1))
    assert {turn.role for turn in find_turns(row)} == set(UNASSIGNED_ROLES)
    with pytest.raises(UnusableError, match="which is the patient; give --interviewer-voices"):
        preprocess_row(row)
    assert len(preprocess_row(replace(row, diarize="flag_only")).samples) == len(channels)

    speakers = {"other.wav": make_voice(7, True), "interviewer.wav": WOMAN}
    paths = tuple(
        str(write_audio(tmp_path / name, make_utterance(speaker, 10, 9))) for name, speaker in speakers.items()
    )
    assert compute_role_accuracy(find_turns(replace(row, enrollment_paths=paths)), expected) > 0.98
    short_path = str(write_audio(tmp_path / "short.wav", make_utterance(WOMAN, 1, 0)))
    with pytest.raises(UserError, match=r"short.wav has under 2 s of speech"):
        find_turns(replace(row, enrollment_paths=(short_path,)))


@pytest.mark.parametrize("crosstalk", [0, 0.3])
@pytest.mark.parametrize("channel", [None, 0, 1])
def test_diarization_separates_equal_voices_by_channel_and_takes_named_channel_as_patient(channel, crosstalk, make_row):
    channels, expected = make_interview(MAN, MAN)
    row = make_row(channels @ np.float32([[1, crosstalk], [crosstalk, 1]]) * [1, 0.6], channel=channel)
    assert compute_role_accuracy(find_turns(row), expected) == pytest.approx(float(channel != 1), abs=0.01)


def test_diarization_finds_no_turns_for_one_speaker_in_stereo(make_row):
    assert find_turns(make_row(make_utterance(MAN, 30, 0)[:, None] * [1, 0.3])) == ()


def test_preprocessing_keeps_patient_pauses_and_drops_overlaps(make_row):
    samples = np.arange(20 * RATE, dtype=np.float32) / RATE / 100  # each sample encodes its time
    roles = [INTERVIEWER, PATIENT, PATIENT, INTERVIEWER, PATIENT]
    row = make_row(samples, turns=tuple(map(Turn, [0, 1.5, 6, 9, 11], [2, 4, 8, 10, 12], roles, strict=True)))
    audio = preprocess_row(row)
    expected = np.append(samples[2 * RATE : 8 * RATE], samples[11 * RATE : 12 * RATE])
    np.testing.assert_array_equal(audio.samples, expected)
    np.testing.assert_allclose(audio.cuts, [[0, 2, 2], [6, 3, 3], [7, 8, 8]])
    with pytest.raises(UnusableError, match=r"past the recording's end.*in seconds"):
        preprocess_row(replace(row, turns=(Turn(1000, 4000, PATIENT),)))


def test_preprocessing_cuts_of_turns_and_silence_map_back_to_recording_times(make_row):
    channels, turns = make_interview(MAN, WOMAN)
    mono = channels.sum(axis=1)
    audio = preprocess_row(make_row(mono, turns=tuple(turns)), cut_silence=True)
    indices = np.flatnonzero(np.abs(audio.samples) > 0.05)[::997]
    times = to_recording_times(np.column_stack([indices, indices + 1]) / RATE, audio.cuts)[:, 0]
    np.testing.assert_array_equal(mono[np.round(times * RATE).astype(int)], audio.samples[indices])


def test_decode_viterbi_matches_exhaustive_search():
    rng = np.random.default_rng(0)
    paths = np.array(list(itertools.product([False, True], repeat=8)))
    for _ in range(30):
        log_ratios, costs = rng.normal(0, 2, 8), rng.uniform(0, 3, 7)
        expected = paths[(paths @ log_ratios - np.diff(paths) @ costs).argmax()]
        np.testing.assert_array_equal(clustering.decode_viterbi(log_ratios, costs), expected)


def test_held_out_scorer_uses_gaussians_of_other_folds(monkeypatch):
    monkeypatch.setattr(clustering, "PRIOR_FRAMES", 0)
    features = np.random.default_rng(0).normal(size=(480, 3)) * np.repeat([1, 2], 240)[:, None]
    moments = clustering._compute_block_moments(SpeechBlocks(np.arange(480) / 50, features, np.arange(0, 481, 20)))
    first, second = clustering._HeldOutScorer(moments)(np.arange(24) >= 12)
    block, training_sets = features[:20], (features[20:240], features[260:])  # blocks 0 and 12 are one fold
    gaussians = [multivariate_normal(frames.mean(axis=0), np.cov(frames.T, bias=True)) for frames in training_sets]
    expected = [gaussian.logpdf(block).sum() for gaussian in gaussians]
    assert second[0] - first[0] == pytest.approx(expected[1] - expected[0], abs=0.02)
