"""Named measures of timing, pitch, loudness, voice quality, articulatory coordination and turn-taking.

All are rates, fractions or quantiles, never totals. An undefined measure, such as the pitch of a whisper, is NaN.
"""

from collections.abc import Sequence
from functools import cache
from typing import ClassVar, Self

import numpy as np
from msgspec.structs import replace
from numpy.lib.stride_tricks import sliding_window_view

from voxmood.analysis.front_end import Features
from voxmood.analysis.pitch import STEP_SECONDS, PitchTracks, Tracks, restore_detected_pauses, restore_pauses
from voxmood.audio.envelope import find_runs
from voxmood.audio.voice_activity import MIN_PAUSE_SECONDS
from voxmood.numerics import compute_percentile, compute_percentiles
from voxmood.vectors import timing
from voxmood.vectors.unit_data import Block, UnitData
from voxmood.vectors.vector import Vector

PAUSE_DB, SYLLABLE_DIP_DB = -25, 3  # on the scale of `Tracks.level`
LONG_PAUSE_SECONDS = 0.5
VERSION_1_COUNT = 50
MODULATION_FRAMES, MODULATION_BANDS_HZ = 64, ((1, 4), (4, 9), (9, 15), (15, 50))
COORDINATION_CEPSTRA, DELAY_COUNT, DELAY_SPACINGS_MS = slice(1, 9), 4, (15, 45, 105)
COORDINATION_WINDOW_SECONDS, MAX_COORDINATION_WINDOWS = 0.75, 200
INTONATION_LAGS_MS, MAX_PITCH_DISTANCE = (20, 50, 150, 400), 9  # a frame more semitones from the median is an error


def _measure_run_seconds(mask: np.ndarray) -> np.ndarray:
    return np.diff(find_runs(mask)).ravel() * STEP_SECONDS


def _compute_mean(values: np.ndarray) -> float:
    defined = values[~np.isnan(values)]
    return float(defined.sum(dtype=np.float64)) / len(defined) if len(defined) else np.nan


def _compute_quantiles(values: np.ndarray, *percents: float) -> list[float]:
    defined = values[~np.isnan(values)]
    return compute_percentiles(defined, *percents) if len(defined) else [np.nan] * len(percents)


def _compute_deviation(values: np.ndarray) -> float:
    return float(np.sqrt(_compute_mean(np.square(values - _compute_mean(values)))))


def _compute_perturbation(track: np.ndarray) -> float:
    return float(np.log(_compute_quantiles(np.abs(np.diff(track, 2)), 50)[0] + 1e-3))


def concatenate_speech(utterances: Sequence[Tracks]) -> tuple[Tracks, np.ndarray]:
    """Return the concatenated tracks, and a mask that is True for speech and False for pauses.

    Each utterance's leading and trailing silence is dropped: it depends on the recorder, or on another speaker's turn.
    """
    trimmed, masks = [], []
    for tracks in (tracks for tracks in utterances if len(tracks.level)):
        threshold_db = min(max(compute_percentile(tracks.level, 3) + 6, PAUSE_DB), -12)  # stays above the noise floor
        if (is_sound := (tracks.level > threshold_db) | ~np.isnan(tracks.pitch_hz)).any():
            first, last = np.flatnonzero(is_sound)[[0, -1]]
            is_speech = is_sound[first : last + 1]
            for start, end in find_runs(~is_speech)[_measure_run_seconds(~is_speech) < MIN_PAUSE_SECONDS]:
                is_speech[start:end] = True
            trimmed.append([track[first : last + 1] for track in tracks])
            masks.append(is_speech)
    return Tracks(*map(np.concatenate, zip(*trimmed, strict=True))), np.concatenate(masks)


def _find_syllables(tracks: Tracks) -> np.ndarray:
    """Return the frame indices of voiced loudness peaks with a dip on each side, after de Jong and Wempe (2009)."""
    padded = np.pad(tracks.vowel_level, 21, constant_values=-70)
    windows = sliding_window_view(np.convolve(padded, [0.25, 0.5, 0.25], "valid"), 41)
    peaks = np.flatnonzero((windows[:, 15:26].argmax(axis=1) == 5) & ~np.isnan(tracks.pitch_hz))
    dips = np.maximum(windows[peaks, :20].min(axis=1), windows[peaks, 21:].min(axis=1))
    return peaks[(windows[peaks, 20] - dips > SYLLABLE_DIP_DB) & (tracks.level[peaks] > PAUSE_DB)]


def _compute_modulation(track: np.ndarray) -> np.ndarray:
    """Return the power of `track` in each modulation band, in dB, averaged over the windows that have no NaN."""
    if len(track) >= MODULATION_FRAMES:
        windows = sliding_window_view(track, MODULATION_FRAMES)[:: max(8, len(track) // 20_000)]
        if len(windows := windows[~np.isnan(windows).any(axis=1)]):
            spectra = np.fft.rfft((windows - windows.mean(axis=1, keepdims=True)) * np.hanning(MODULATION_FRAMES))
            hertz = np.fft.rfftfreq(MODULATION_FRAMES, STEP_SECONDS)
            bands = np.array([(low <= hertz) & (hertz < high) for low, high in MODULATION_BANDS_HZ])
            return 10 * np.log10(np.abs(spectra) ** 2 @ bands.T + 1e-6).mean(axis=0)
    return np.full(len(MODULATION_BANDS_HZ), np.nan)


def _measure_timing(tracks: Tracks, is_speech: np.ndarray, syllables: np.ndarray) -> dict[str, float]:
    is_voiced = ~np.isnan(tracks.pitch_hz)
    total_seconds, speech_seconds = len(is_speech) * STEP_SECONDS, is_speech.sum() * STEP_SECONDS
    intervals = np.diff(syllables)[np.diff(np.cumsum(~is_speech)[syllables]) == 0] * STEP_SECONDS  # within a phrase
    pauses, voiced_runs, unvoiced_runs = map(_measure_run_seconds, [~is_speech, is_voiced, is_speech & ~is_voiced])
    return {
        "pauses: share of the time": 1 - speech_seconds / total_seconds,
        "pauses: short ones per second of speech": (pauses < LONG_PAUSE_SECONDS).sum() / speech_seconds,
        "pauses: long ones per second of speech": (pauses >= LONG_PAUSE_SECONDS).sum() / speech_seconds,
        "pauses: mean length (s)": _compute_mean(pauses) if len(pauses) else 0.0,
        "rate: syllables per second": len(syllables) / total_seconds,
        "rate: syllables per second of speech": len(syllables) / speech_seconds,
        "rate: median time between syllables (s)": _compute_quantiles(intervals, 50)[0],
        "rate: unevenness of syllables": _compute_deviation(np.log(intervals)),
        "rate: voiced stretches per second of speech": len(voiced_runs) / speech_seconds,
        "voicing: share of the speech": is_voiced.sum() / is_speech.sum(),
        # Clipped, since a sustained vowel's single run would equal the recording's duration.
        "voicing: mean length of a stretch (s)": _compute_mean(voiced_runs.clip(max=1)),
        "voicing: mean length of a break (s)": _compute_mean(unvoiced_runs) if len(unvoiced_runs) else 0.0,
    }


def _measure_voice(tracks: Tracks, is_speech: np.ndarray) -> dict[str, float]:
    semitones, is_voiced = 12 * np.log2(tracks.pitch_hz / 100), ~np.isnan(tracks.pitch_hz)
    level, voiced_level = np.where(is_speech, tracks.level, np.nan), np.where(is_voiced, tracks.level, np.nan)
    low_pitch, median_pitch, high_pitch = _compute_quantiles(semitones, 10, 50, 90)
    low_level, median_level, high_level = _compute_quantiles(level, 10, 50, 90)
    slopes = np.diff(semitones) / STEP_SECONDS
    slopes[np.abs(slopes) > 300] = np.nan  # a tracking error
    measures = {
        "pitch: median (semitones above 100 Hz)": median_pitch,
        "pitch: range above the median (semitones)": high_pitch - median_pitch,
        "pitch: range below the median (semitones)": median_pitch - low_pitch,
        "pitch: log of its deviation": np.log(_compute_deviation(semitones.clip(low_pitch, high_pitch)) + 0.05),
        "pitch: mean speed (semitones per s)": _compute_mean(np.abs(slopes)),
        "pitch: mean slope (semitones per s)": _compute_mean(slopes),
        "loudness: range above the median (dB)": high_level - median_level,
        "loudness: range below the median (dB)": median_level - low_level,
        "loudness: deviation in voiced speech (dB)": _compute_deviation(voiced_level),
        "loudness: mean speed (dB per s)": _compute_mean(np.abs(np.diff(level))) / STEP_SECONDS,
        "voice: log perturbation of pitch between frames": _compute_perturbation(semitones),
        "voice: log perturbation of level between frames": _compute_perturbation(voiced_level),
    }
    for name, track in (
        ("voice: harmonics to noise (dB)", tracks.harmonicity),
        ("voice: cepstral peak (dB)", tracks.cepstral_peak),
        ("spectrum: above 1 kHz to below (dB)", tracks.alpha_ratio),
        ("spectrum: below 500 Hz to 0.5-1 kHz (dB)", tracks.low_ratio),
        ("spectrum: above 2 kHz to 1-2 kHz (dB)", tracks.high_ratio),
        ("spectrum: centroid (Hz)", tracks.centroid_hz),
    ):
        measures[f"{name}, mean"] = _compute_mean(track[is_voiced])
        measures[f"{name}, deviation"] = _compute_deviation(track[is_voiced])
    for name, track in (("pitch", semitones), ("loudness", level)):
        for (low, high), power in zip(MODULATION_BANDS_HZ, _compute_modulation(track), strict=True):
            measures[f"{name}: modulation at {low}-{high} Hz (dB)"] = power
    return measures


def compute_coordination(mfccs: Sequence[np.ndarray], shift: float) -> dict[str, float]:
    """Summarise the eigenvalues of the correlation matrix of delayed copies of `mfccs` (Williamson et al. 2013).

    Coupled articulators give few large eigenvalues. The windows have a fixed length, since the eigenvalues of a sample
    correlation matrix depend on the frame count, and would otherwise reveal the recording's duration.
    """
    tracks, measures = np.concatenate([mfcc[:, COORDINATION_CEPSTRA] for mfcc in mfccs]), {}
    length = max(4, round(COORDINATION_WINDOW_SECONDS / shift))
    for milliseconds in DELAY_SPACINGS_MS:
        delays = max(1, round(milliseconds / 1000 / shift)) * np.arange(DELAY_COUNT)
        last_start, effective_rank, top_fraction = len(tracks) - length - int(delays[-1]), np.nan, np.nan
        if last_start >= 0 and tracks.shape[1]:
            starts = np.linspace(0, last_start, min(MAX_COORDINATION_WINDOWS, 1 + 2 * last_start // length)).astype(int)
            frames = starts[:, None, None] + np.arange(length)[:, None] + delays
            windows = tracks[frames].reshape(len(starts), length, -1)
            windows = (windows - windows.mean(axis=1, keepdims=True)) / (windows.std(axis=1, keepdims=True) + 1e-3)
            eigenvalues = np.linalg.eigvalsh((windows.mT @ windows).astype(np.float64)).clip(1e-9)
            fractions = eigenvalues / eigenvalues.sum(axis=1, keepdims=True)
            effective_rank = np.exp(-(fractions * np.log(fractions)).sum(axis=1)).mean()
            top_fraction = fractions[:, -1].mean()
        measures[f"articulation: independent movements at {milliseconds} ms"] = effective_rank
        measures[f"articulation: share of the main movement at {milliseconds} ms"] = top_fraction
    return measures


def _measure_intonation(tracks: Tracks, syllables: np.ndarray) -> dict[str, float]:
    """Measure the variation of pitch and stress on a log scale, on which a flatter voice is a shift."""
    semitones = 12 * np.log2(tracks.pitch_hz / 100)
    semitones[np.abs(semitones - _compute_quantiles(semitones, 50)[0]) > MAX_PITCH_DISTANCE] = np.nan
    low, high = _compute_quantiles(semitones, 25, 75)
    measures: dict[str, float] = {"intonation: log interquartile range": np.log(high - low + 0.05)}
    for milliseconds in INTONATION_LAGS_MS:
        lag = round(milliseconds / 1000 / STEP_SECONDS)
        differences: np.ndarray = semitones[lag:] - semitones[:-lag]
        changes = np.abs(differences)
        measures[f"intonation: log change over {milliseconds} ms"] = np.log(_compute_quantiles(changes, 50)[0] + 0.01)
    peaks = tracks.level[syllables if len(syllables) > 2 else []]
    measures["stress: log deviation of syllable levels"] = np.log(_compute_deviation(peaks) + 0.1)
    measures["stress: log change between syllables"] = np.log(_compute_mean(np.abs(np.diff(peaks))) + 0.1)
    return measures


def compute_prosody(
    utterances: Sequence[Tracks], mfccs: Sequence[np.ndarray], shift: float, pause_seconds: np.ndarray
) -> dict[str, float]:
    """Return the acoustic measures. `pause_seconds` holds the true duration of each pause."""
    tracks, is_speech = concatenate_speech(utterances)
    syllables = _find_syllables(tracks)
    return (
        _measure_timing(tracks, is_speech, syllables)
        | _measure_voice(tracks, is_speech)
        | compute_coordination(mfccs, shift)
        | _measure_intonation(tracks, syllables)
        | timing.measure_pauses(pause_seconds, is_speech.sum() * STEP_SECONDS, len(syllables))
        | timing.measure_spectral_change(mfccs, shift)
    )


@cache
def list_measure_names() -> list[str]:
    tracks = Tracks(*np.ones((len(Tracks._fields), 4), np.float32))
    measures = compute_prosody([tracks], [np.zeros((1, 2), np.float32)], 0.01, np.empty(0))
    return [*measures, *timing.measure_latency([])]


def _restore_row_pauses(tracks: Tracks, features: Features) -> list[Tracks]:
    """Return a row's turns. Noise hides the pauses from `PAUSE_DB`, so a noisy row adds the speech detector's."""
    if features.is_noisy:
        return restore_detected_pauses(tracks, features.cuts, features.pauses)
    return restore_pauses(tracks, features.cuts)


class Prosody(Vector, frozen=True, tag="prosody"):
    """Named measures of pitch, pauses, rate and voice quality."""

    version: int = 2
    older_versions: ClassVar[tuple[int, ...]] = (1,)  # has only the first VERSION_1_COUNT of `list_measure_names`

    whole_pauses: bool = False  # restore the durations of the pauses that the front end shortened
    conversation: bool = False  # add the turn-taking measures, which also depend on the interviewer

    analyser = PitchTracks()

    @property
    def measure_names(self) -> list[str]:
        names = list_measure_names()[: VERSION_1_COUNT if self.version == 1 else None]
        return [*names, *(timing.CONVERSATION_NAMES if self.conversation else ())]

    @property
    def reported_variant(self) -> Self:
        return replace(self, whole_pauses=True, conversation=True)

    def compute(self, unit: UnitData) -> list[Block]:
        features, row_features = unit.get_features(self.front_end), unit.get_row_features(self.front_end)
        tracks = [Tracks(*matrix) for matrix in unit.analyses(self.analyser, self.front_end)]
        if self.whole_pauses:
            rows = map(_restore_row_pauses, tracks, row_features, strict=True)
            tracks = [turn for turns in rows for turn in turns]
        pause_seconds = np.concatenate([row.pauses[:, 1] for row in row_features])
        conversations = unit.get_conversations(self.front_end)
        turns, is_estimated = [row.turns for row in conversations], any(row.is_estimated for row in conversations)
        measures = compute_prosody(tracks, features.mfccs, features.shift, pause_seconds) | timing.measure_latency(
            turns
        )
        if self.conversation:
            measures |= timing.compute_conversation_measures(turns, is_estimated)
        return [Block(np.array([measures[name] for name in self.measure_names]))]
