"""Measure how noise, rooms and loud events change the pauses that each version of the speech detector finds.

Each speaker's sentences are joined with random gaps. Errors are against the same version on the clean recording.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import fft

from measuring import RATE, iterate_sheet_audio
from voxmood.audio import augmentation
from voxmood.audio.level import compute_active_level_db
from voxmood.audio.loud_events import attenuate_loud_events
from voxmood.audio.voice_activity import SpeechActivity, detect_speech

SENTENCE_COUNT, FRAME = 8, RATE // 100
FLOOR_DB, SPEECH_DB = -45, -15  # relative to the active level: the noise floor, and the frames that count as speech


class Stimulus(NamedTuple):
    speech: np.ndarray  # at an active level of 0 dB, with zeros in the gaps
    others: list[np.ndarray]  # other speakers' continuous speech


type Condition = Callable[[Stimulus, Generator], np.ndarray]


def to_gain(decibels: float) -> np.float32:
    return np.float32(10 ** (decibels / 20))


def compute_frame_powers(samples: np.ndarray) -> np.ndarray:
    return samples[: len(samples) // FRAME * FRAME].reshape(-1, FRAME).var(axis=1)


def load_sentences(sheet: Path, speaker_count: int) -> list[list[np.ndarray]]:
    """Return each speaker's first sentences, trimmed and at an active level of 0 dB. The split `test` is skipped."""
    sentences: dict[str, list[np.ndarray]] = defaultdict(list)
    for _, row, samples in iterate_sheet_audio(sheet):
        if row.speaker not in sentences and len(sentences) == speaker_count:
            break
        if row.columns.get("split") != "test" and len(sentences[row.speaker]) < SENTENCE_COUNT:
            samples = samples / to_gain(compute_active_level_db(samples, RATE) or 0)
            loud = np.flatnonzero(compute_frame_powers(samples) > to_gain(SPEECH_DB) ** 2)
            sentences[row.speaker].append(samples[max(0, int(loud[0]) - 15) * FRAME : (loud[-1] + 15) * FRAME])
    return list(sentences.values())


def generate_stimuli(speakers: list[list[np.ndarray]], rng: Generator) -> Iterator[Stimulus]:
    """Yield three recordings of each speaker, whose median gaps are 0.2, 0.6 and 1.5 s."""
    for index, sentences in enumerate(speakers):
        others = [np.concatenate(other) for other in speakers[:index] + speakers[index + 1 :]]
        for median_seconds in (0.2, 0.6, 1.5):
            gaps = (RATE * median_seconds * rng.lognormal(0, 0.4, len(sentences))).astype(int)
            speech = np.concatenate([np.pad(part, (gap, 0)) for part, gap in zip(sentences, gaps, strict=True)])
            yield Stimulus(np.pad(speech, rng.integers(0, 4 * RATE, 2)), others)


def add_noise(slope: float, snr_db: float, stimulus: Stimulus, rng: Generator) -> np.ndarray:
    """A spectral `slope` of 0 is white, 0.5 is pink and 1 is brown."""
    size = fft.next_fast_len(len(stimulus.speech), True)
    noise = fft.irfft(fft.rfft(rng.standard_normal(size)) * fft.rfftfreq(size, 1 / RATE).clip(50) ** -slope, size)
    return stimulus.speech + noise[: len(stimulus.speech)] / noise.std() * to_gain(-snr_db)


def add_augmentation_noise(kind: str, snr_db: float, stimulus: Stimulus, rng: Generator) -> np.ndarray:
    noise = augmentation._generate_noise(stimulus.speech, RATE, kind, rng.uniform(0, 1), rng)
    return stimulus.speech + noise * to_gain(-snr_db)


def add_babble(snr_db: float, stimulus: Stimulus, rng: Generator) -> np.ndarray:
    """Add four to eight other speakers."""
    voices = [stimulus.others[index] for index in rng.permutation(len(stimulus.others))[: rng.integers(4, 9)]]
    babble = np.sum([np.resize(np.roll(v, rng.integers(len(v))), len(stimulus.speech)) for v in voices], axis=0)
    return stimulus.speech + babble / babble.std() * to_gain(-snr_db)


def degrade_speech(degradation: str, stimulus: Stimulus, rng: Generator) -> np.ndarray:
    return augmentation.apply_degradation(stimulus.speech, RATE, degradation or str(rng.random()))


def attenuate_half(decibels: float, stimulus: Stimulus, rng: Generator) -> np.ndarray:
    first, second = np.array_split(stimulus.speech, 2)
    return np.append(first, second * to_gain(-decibels))


def add_event(level_db: float, stimulus: Stimulus, rng: Generator) -> np.ndarray:
    """Add a burst of noise anywhere, which starts at `level_db` and decays by 60 dB in 0.3 to 1 s."""
    envelope = np.logspace(0, -3, round(RATE * rng.uniform(0.3, 1))) * to_gain(level_db)
    start, samples = rng.integers(len(stimulus.speech) - len(envelope)), stimulus.speech.copy()
    samples[start : start + len(envelope)] += envelope * rng.standard_normal(len(envelope))
    return samples


CONDITIONS: dict[str, Condition] = {
    "clean": lambda stimulus, rng: stimulus.speech,
    **{f"white noise, {snr} dB": partial(add_noise, 0, snr) for snr in (20, 10, 5)},
    **{f"pink noise, {snr} dB": partial(add_noise, 0.5, snr) for snr in (20, 10, 5)},
    "brown noise, 5 dB": partial(add_noise, 1, 5),
    **{f"modulated noise, {snr} dB": partial(add_augmentation_noise, "modulated", snr) for snr in (20, 10)},
    **{f"babble, {snr} dB": partial(add_babble, snr) for snr in (20, 15, 10)},
    "augmentation's babble, 15 dB": partial(add_augmentation_noise, "babble", 15),
    **{name: partial(degrade_speech, name) for name in ("room", "phone")},
    "random augmentation": partial(degrade_speech, ""),
    "second half 15 dB softer": partial(attenuate_half, 15),
    **{f"loud event, +{level} dB": partial(add_event, level) for level in (20, 34)},
}


def apply_condition(condition: Condition, stimulus: Stimulus, rng: Generator) -> np.ndarray:
    samples = condition(stimulus, rng)
    return (samples + rng.standard_normal(len(samples)) * to_gain(FLOOR_DB)).astype(np.float32) / 100


def run_detector(samples: np.ndarray, version: int) -> SpeechActivity:
    return detect_speech(attenuate_loud_events(samples, RATE) if version > 1 else samples, RATE, version)


def measure_activity(activity: SpeechActivity, speech: np.ndarray) -> np.ndarray:
    """Return the median log pause, the pauses' fraction of the time, and the fraction of `speech` frames missed."""
    lengths = np.diff(activity.pauses).ravel()
    parts: list[np.ndarray] = [activity.spans[0, :1], activity.pauses.ravel(), activity.spans[-1, 1:]]
    edges = np.concatenate(parts)
    centres = (np.flatnonzero(compute_frame_powers(speech) > to_gain(SPEECH_DB) ** 2) + 0.5) * FRAME
    median = np.median(np.log(lengths / RATE)) if len(lengths) else np.log(0.15)
    return np.array([median, lengths.sum() / (edges[-1] - edges[0]), np.mean(np.searchsorted(edges, centres) % 2 == 0)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sheet", type=Path, help="one sentence in each row, sorted by speaker")
    parser.add_argument("--speakers", type=int, default=20, help="the number of speakers to use")
    arguments = parser.parse_args()
    rng, versions = np.random.default_rng(0), (1, 2)
    stimuli = list(generate_stimuli(load_sentences(arguments.sheet, arguments.speakers), rng))
    cpu_seconds, clean = np.zeros(len(versions)), None
    print("| Condition | Median log pause | Pause share | Speech lost, % |\n|---|---|---|---|")
    for name, condition in CONDITIONS.items():
        measures = np.empty((len(stimuli), len(versions), 3))
        for row, stimulus in zip(measures, stimuli, strict=True):
            samples = apply_condition(condition, stimulus, rng)
            for index in rng.permutation(len(versions)):  # the second reads the samples from the CPU's cache
                start = time.process_time()
                activity = run_detector(samples, versions[index])
                cpu_seconds[index] += time.process_time() - start
                row[index] = measure_activity(activity, stimulus.speech)
        clean = measures * [1, 1, 0] if clean is None else clean
        median, fraction, lost = np.abs(measures - clean).mean(axis=0).T
        cells = "{:.2f}, {:.2f}".format(*median), "{:.3f}, {:.3f}".format(*fraction), "{:.1%}, {:.1%}".format(*lost)
        print(f"| {name} | {' | '.join(cells).replace('%', '')} |", flush=True)
    hours = len(CONDITIONS) * sum(len(stimulus.speech) for stimulus in stimuli) / RATE / 3600
    print("CPU seconds per hour of audio: {:.2f}, {:.2f}".format(*cpu_seconds / hours))


if __name__ == "__main__":
    main()
