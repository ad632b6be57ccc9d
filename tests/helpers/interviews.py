"""Synthetic interviews, with their reference turns."""

import numpy as np

from voxmood.corpora.synthetic.voice import SAMPLE_RATE, Voice, synthesise_speech
from voxmood.data.turns import INTERVIEWER, PATIENT, Turn


def make_voice(seed, female):
    return Voice.from_rng(np.random.default_rng(seed), female)


def make_utterance(speaker, seconds, seed, severity=0.0):
    return synthesise_speech(speaker, severity, seconds, np.random.default_rng(seed))


def make_interview(
    patient,
    interviewer,
    seed=0,
    answer_seconds=(2, 6),
    question_seconds=(2, 2.5),
    count=6,
    severity=0.0,
    first_role=INTERVIEWER,
):
    """Return (samples, 2) of `count` questions and answers, with the patient in channel 0, and the turns."""
    rng, turns, start = np.random.default_rng(seed), [], 0.5
    channels = np.zeros((SAMPLE_RATE * 15 * count, 2), np.float32)
    order = [(INTERVIEWER, interviewer, question_seconds, 0.0), (PATIENT, patient, answer_seconds, severity)] * count
    for role, speaker, seconds_range, turn_severity in order[first_role == PATIENT :]:
        samples = make_utterance(
            speaker, round(rng.uniform(*seconds_range), 2), int(rng.integers(1 << 30)), turn_severity
        )
        offset = round(start * SAMPLE_RATE)
        channels[offset : offset + len(samples), int(role == INTERVIEWER)] = samples
        turns.append(Turn(round(start, 2), round(start + len(samples) / SAMPLE_RATE, 2), role))
        start = round(turns[-1].end + rng.uniform(0.3, 0.8), 2)
    channels = channels[: round(start * SAMPLE_RATE)]
    return channels + 1e-4 * rng.standard_normal(channels.shape, np.float32), turns


def compute_role_accuracy(actual_turns, expected_turns):
    """Return the fraction of time with the correct role, where both lists have a turn. Assert 70% coverage."""
    times = np.arange(0, expected_turns[-1].end, 0.01)
    actual, expected = np.full((2, len(times)), "", object)
    for roles, turns in ((actual, actual_turns), (expected, expected_turns)):
        for start, end, role in turns:
            roles[(times >= start) & (times < end)] = role
    in_both = (actual != "") & (expected != "")
    assert in_both.sum() > 0.7 * (expected != "").sum()
    return (actual == expected)[in_both].mean()


def format_rttm(turns, name="talk"):
    return "".join(
        f"SPEAKER {name} 1 {start:.3f} {end - start:.3f} <NA> <NA> {role} <NA> <NA>\n" for start, end, role in turns
    )
