"""Synthetic speech: a glottal source filtered by time-varying formants, in syllables, phrases and pauses."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SAMPLE_RATE = 16000
_HOP = 160  # samples per 10 ms frame; the synthesis parameters change once per frame
_FFT_SIZE = 4 * _HOP  # a window of two hops, zero-padded by two more for the resonators' decay

# The first three formants, in Hz, of five vowels and of the neutral vowel that reduced vowels approach.
_VOWELS = np.array([[280, 2250, 2950], [480, 1900, 2550], [740, 1200, 2500], [520, 860, 2450], [310, 880, 2250]])
_NEUTRAL = np.array([500, 1500, 2500])
_UPPER_FORMANTS = np.array([3500, 4500])
_BANDWIDTHS = np.array([80, 100, 140, 220, 300])
_FRICATIVES = (3000.0, 4800.0, 6300.0)  # centre frequencies of the frication noise, in Hz
_AFFECTED_FRACTION = 0.6  # of the phrases; the others do not depend on severity


@dataclass(frozen=True)
class Voice:
    """A speaker's traits. Some are confounded with the symptoms, so no system can predict severity exactly."""

    pitch_hz: float
    pitch_range_octaves: float
    formant_scale: float  # above 1 for a short vocal tract
    accent: np.ndarray  # formant multipliers, shape (vowels, 3)
    breathiness: float  # aspiration noise, relative to the pulses
    brightness_hz: float  # corner frequency of the source's low-pass filter
    syllable_seconds: float

    @classmethod
    def from_rng(cls, rng: np.random.Generator, female: bool) -> Voice:
        return cls(
            pitch_hz=(200 if female else 120) * rng.lognormal(0, 0.1),
            pitch_range_octaves=rng.uniform(0.18, 0.28),
            formant_scale=(1.12 if female else 1.0) * rng.lognormal(0, 0.03),
            accent=rng.lognormal(0, 0.03, _VOWELS.shape),
            breathiness=0.04 * rng.lognormal(0, 0.15),
            brightness_hz=900 * rng.lognormal(0, 0.15),
            syllable_seconds=rng.uniform(0.15, 0.21),
        )


class _Gesture(NamedTuple):
    """The articulatory targets of one phone or pause."""

    frames: int
    voicing: float
    frication_gain: float
    frication_hz: float
    pitch_hz: float
    symptom: float
    formants_hz: np.ndarray


def synthesise_speech(voice: Voice, severity: float, seconds: float, rng: np.random.Generator) -> np.ndarray:
    """Return float32 samples of babble. `severity` in [0, 1] makes some phrases breathy, slurred and monotone."""
    sample_count = round(seconds * SAMPLE_RATE)
    plan = _plan_gestures(voice, severity, sample_count // _HOP + 1, rng)
    durations, *targets = (np.array(column) for column in zip(*plan, strict=True))
    voicing, frication_gain, frication_hz, pitch_hz, symptom, formants_hz = (
        _smooth_targets(np.repeat(target, durations, axis=0), frames)[: sample_count // _HOP + 3]
        for target, frames in zip(targets, (3, 3, 1, 11, 1, 5), strict=True)
    )
    hz = np.fft.rfftfreq(_FFT_SIZE, 1 / SAMPLE_RATE).astype(np.float32)
    delay = np.exp(-2j * np.pi * hz / SAMPLE_RATE)

    pulses = _compute_stft(_generate_pulses(pitch_hz, 0.004 + 0.02 * symptom, rng))
    noise = _compute_stft(rng.standard_normal(len(voicing) * _HOP, dtype=np.float32))
    source = pulses / (1 + 1j * hz / (voice.brightness_hz * (1 - 0.5 * symptom[:, None])))
    breath = noise * (voice.breathiness * (1 + 5 * symptom[:, None]))
    source += breath
    for centre_hz, bandwidth_hz in zip(formants_hz.T, _BANDWIDTHS, strict=True):
        source *= _compute_resonance(centre_hz, float(bandwidth_hz) * (1 + symptom), delay)
    source += 0.5 * breath  # approximates the formants above the fifth
    frication = noise * np.exp(-0.5 * np.square((hz - frication_hz[:, None]) / 900))

    speech = _overlap_add(voicing[:, None] * source + frication_gain[:, None] * frication)[:sample_count]
    speech *= rng.uniform(0.3, 0.7) / max(np.abs(speech).max(), 1e-3)
    return speech + rng.uniform(3e-4, 8e-4) * rng.standard_normal(sample_count, dtype=np.float32)


def _plan_gestures(voice: Voice, severity: float, frames: int, rng: np.random.Generator) -> list[_Gesture]:
    """Plan phrases of consonant-vowel syllables, each after a pause. `severity` does not affect their timing."""
    plan: list[_Gesture] = []
    phase = rng.random()
    while sum(gesture.frames for gesture in plan) < frames + 3:
        phase = (phase + 0.382) % 1  # golden-ratio steps distribute the affected phrases evenly
        symptom = severity if phase < _AFFECTED_FRACTION else 0.0
        for syllable in range(rng.integers(3, 8)):
            vowel = rng.integers(len(_VOWELS))
            target = _VOWELS[vowel] * voice.accent[vowel] * rng.lognormal(0, 0.03, 3)
            target += 0.55 * symptom * (_NEUTRAL - target)
            octaves = voice.pitch_range_octaves * (1 - 0.8 * symptom) * (rng.normal() + 0.5 - 0.25 * syllable)
            pause = _Gesture(
                frames=int(rng.integers(15, 45)),
                voicing=0.0,
                frication_gain=0.0,
                frication_hz=rng.choice(_FRICATIVES),
                pitch_hz=voice.pitch_hz * 2**octaves,
                symptom=symptom,
                formants_hz=voice.formant_scale * np.concatenate([target, _UPPER_FORMANTS]),
            )
            if syllable == 0:
                plan.append(pause)
            if rng.random() < 0.45:
                plan.append(pause._replace(frames=int(rng.integers(6, 11)), frication_gain=0.8 * (1 - 0.6 * symptom)))
            else:
                plan.append(pause._replace(frames=int(rng.integers(3, 7)), voicing=0.1))  # a voiced stop
            length = round(100 * voice.syllable_seconds * rng.lognormal(0, 0.25))
            plan.append(pause._replace(frames=length, voicing=rng.uniform(0.6, 1.0)))
    return plan


def _smooth_targets(targets: np.ndarray, frames: int) -> np.ndarray:
    """Return the moving average of `targets` along axis 0, over an odd number of `frames`."""
    padded = targets[np.clip(np.arange(-(frames // 2), len(targets) + frames // 2), 0, len(targets) - 1)]
    return sliding_window_view(padded, frames, axis=0).mean(axis=-1).astype(np.float32)


def _generate_pulses(pitch_hz: np.ndarray, jitter: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return one impulse per pitch period, scaled to unit power. `pitch_hz` and `jitter` have one value per frame."""
    phase_step = np.repeat(pitch_hz * (1 + jitter * rng.standard_normal(len(pitch_hz))), _HOP) / SAMPLE_RATE
    closures = np.diff(np.floor(np.cumsum(phase_step)), prepend=0)
    return (closures / np.sqrt(phase_step) - np.sqrt(phase_step)).astype(np.float32)  # with the mean removed


def _compute_resonance(centre_hz: np.ndarray, bandwidth_hz: np.ndarray, delay: np.ndarray) -> np.ndarray:
    """Return the response (frames, bins) of a two-pole resonator with unit gain at 0 Hz. `delay` is 1/z per bin."""
    radius = np.exp(-np.pi * bandwidth_hz / SAMPLE_RATE)[:, None]
    a1 = -2 * radius * np.cos(2 * np.pi * centre_hz / SAMPLE_RATE)[:, None]
    return (1 + a1 + radius**2) / (1 + a1 * delay + radius**2 * delay**2)


def _compute_stft(signal: np.ndarray) -> np.ndarray:
    """Return the STFT (frames, bins) of `signal`, with half-overlapping Hann windows, which sum to one."""
    window = np.hanning(2 * _HOP + 1)[:-1].astype(np.float32)
    frames = sliding_window_view(np.pad(signal, (0, _HOP)), 2 * _HOP)[::_HOP]
    return np.fft.rfft(frames * window, _FFT_SIZE)


def _overlap_add(spectra: np.ndarray) -> np.ndarray:
    hops = np.fft.irfft(spectra).reshape(len(spectra), -1, _HOP)
    signal = hops[:, 0].copy()
    for lag in range(1, hops.shape[1]):
        signal[lag:] += hops[:-lag, lag]
    return signal.ravel()
