import numpy as np
import pytest

import voxmood
from helpers.audio import RATE, make_noise, make_sentence, make_speech, make_vowel
from voxmood.audio.loud_events import attenuate_loud_events

PARTS = [np.pad(make_sentence(seed), (2 * RATE, 0)) for seed in range(5)]
SPEECH = np.pad(np.concatenate(PARTS), (0, 2 * RATE))
SPEECH += make_noise(len(SPEECH) / RATE) / 200
EVENTS = {
    "bang": make_noise(0.3, seed=1) * np.logspace(0.3, -2, round(0.3 * RATE), dtype=np.float32),
    "shout": make_vowel(0.6),
}
STARTS = {
    "before": RATE // 2,
    "in_pause": len(PARTS[0]) + RATE // 2,
    "after": len(SPEECH) - RATE,
    "on_speech": 3 * RATE,
}


def add_event(name, start, level_db):
    samples = SPEECH.copy()
    samples[start : start + len(EVENTS[name])] += EVENTS[name] * 10 ** (level_db / 20)
    return samples


@pytest.mark.parametrize("level_db", [20, 34])
@pytest.mark.parametrize("position", STARTS)
@pytest.mark.parametrize("name", EVENTS)
def test_extract_features_is_robust_to_loud_event(name, position, level_db):
    expected, actual = (
        voxmood.extract_features(samples / 20, sample_rate=RATE, interview=False)
        for samples in (SPEECH, add_event(name, STARTS[position], level_db))
    )
    assert actual["pause_share"] == pytest.approx(
        expected["pause_share"], abs=0.05 if position == "on_speech" else 0.01
    )
    assert actual["articulation_rate"] == pytest.approx(expected["articulation_rate"], rel=0.08)


def test_attenuate_loud_events_changes_only_event_in_copy():
    samples, start = add_event("bang", STARTS["in_pause"], 30), STARTS["in_pause"]
    original, attenuated = samples.copy(), attenuate_loud_events(samples, RATE)
    np.testing.assert_array_equal(samples, original)
    assert attenuated[start : start + RATE // 2].std() < 1.5 * SPEECH[:RATE].std()
    assert np.abs(np.flatnonzero(attenuated != samples) - start).max() < 1.3 * RATE


def make_short_utterance(background):
    return background + np.pad(make_sentence()[:RATE], (5 * RATE, len(background) - 6 * RATE))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "samples",
    [
        pytest.param(SPEECH, id="speech"),
        pytest.param(add_event("shout", 3 * RATE, 9), id="stress"),
        pytest.param(np.append(make_sentence(), make_vowel(0.3) * 10), id="short_clip"),
        pytest.param(np.append(SPEECH, SPEECH * 10), id="loud_passage"),
        pytest.param(np.pad(make_vowel(3), RATE), id="vowel"),
        pytest.param(make_short_utterance(make_noise(20) / 20), id="utterance_in_noise"),
        pytest.param(
            make_short_utterance(sum(make_speech(20, seed) for seed in range(6)) / 40), id="utterance_in_babble"
        ),
        pytest.param(np.zeros(5 * RATE, np.float32), id="zeros"),
        pytest.param(np.append(SPEECH, np.float32([np.nan] * 400)), id="nan"),
    ],
)
def test_attenuate_loud_events_keeps_samples_without_event(samples):
    assert attenuate_loud_events(samples, RATE) is samples
