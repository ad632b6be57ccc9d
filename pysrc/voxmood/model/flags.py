"""Flags that mark a prediction as less reliable. A flagged recording is still scored.

A model that was trained with augmented copies estimates their effect on its error. It raises `degraded`, with any
causes that it can identify. Other models can only flag audio that lies outside their training distribution. Every model
flags clipping, whose effect the augmented copies show too little of.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from voxmood.analysis.diarization.diarizer import Conversation
from voxmood.analysis.options import FrontEndSpec
from voxmood.audio.quality import AudioQuality
from voxmood.data.disclosure import round_range, round_to_range
from voxmood.training.degradation import DEGRADED_INTERVAL_SCALE

BANDWIDTH_RATIO = 0.6  # telephone speech has about half of wideband's 8 kHz
# The clipped fraction that raises a flag lies between these. Clipping in the training audio raises it from the first.
MIN_CLIPPING_THRESHOLD, MAX_CLIPPING_THRESHOLD = 0.02, 0.05
NOISE_MARGIN_DB, DECAY_RATIO = 6, 1.3  # tolerances beyond the reference range
MIN_SHIFT_BATCH_SIZE = 8  # recordings needed to report a distribution shift
MIN_SHIFTED_FRACTION = 2 / 3  # of a batch, beyond a limit that a tenth of the training set exceeds
_SHIFT_DESCRIPTIONS = {  # by measure: below the range, above the range, title, value format
    "speech_to_noise_db": ("noisier", "less noisy", "speech to noise", "{:.0f} dB"),
    "decay_seconds": ("less reverberant", "more reverberant", "decay time", "{:.2f} s"),
    "bandwidth_hz": ("narrower in band", "wider in band", "bandwidth", "{:.0f} Hz"),
}


class Conditions(NamedTuple):
    """The acoustic conditions of one unit. NaN marks a value that could not be measured."""

    speech_seconds: float
    bandwidth_hz: float
    clipped_fraction: float
    speech_to_noise_db: float
    decay_seconds: float

    @classmethod
    def from_qualities(cls, qualities: Sequence[AudioQuality]) -> Conditions:
        """Sum the speech durations of a unit's utterances, and average the other measures weighted by them."""
        seconds = np.array([quality.speech_seconds for quality in qualities])
        measures = np.array([[getattr(quality, name) for name in cls._fields[1:]] for quality in qualities])
        weights = (seconds[:, None] + 1e-9) * ~np.isnan(measures)
        with np.errstate(invalid="ignore"):
            return cls(float(seconds.sum()), *(np.nansum(weights * measures, axis=0) / weights.sum(axis=0)).tolist())


@dataclass(frozen=True)
class TrainingAudio:
    bandwidths_hz: tuple[float, float]  # the reference range: the 10th and 90th percentiles
    max_clipped_fraction: float
    min_speech_seconds: float
    reference_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)  # of noise and decay

    def get_reference_range(self, measure: str) -> tuple[float, float]:
        return {"bandwidth_hz": self.bandwidths_hz, **self.reference_ranges}.get(measure, (-math.inf, math.inf))


def describe_training_audio(conditions: Sequence[Conditions]) -> TrainingAudio:
    columns = dict(zip(Conditions._fields, np.array(conditions).T, strict=True))
    ranges = {}
    for name in ("bandwidth_hz", "speech_to_noise_db", "decay_seconds"):
        if not np.isnan(columns[name]).all():
            ranges[name] = round_range(*np.nanpercentile(columns[name], [10, 90]).tolist())
    max_clipped_fraction = max(
        MIN_CLIPPING_THRESHOLD, round(2 * float(np.percentile(columns["clipped_fraction"], 95)), 2)
    )
    min_speech_seconds = float(np.percentile(columns["speech_seconds"], 5)) / 2
    min_speech_seconds = round_to_range(min_speech_seconds, min_speech_seconds, -1)
    return TrainingAudio(ranges.pop("bandwidth_hz"), max_clipped_fraction, min_speech_seconds, ranges)


def compute_log_likelihood_range(log_likelihoods: Sequence[float]) -> tuple[float, float]:
    """Return the range that raises no `ubm_fit` flag, from the training units' per-frame `log_likelihoods`.

    It is wide because a UBM fits its training speakers better than new ones. It has an upper limit because simpler
    sounds, such as sustained vowels under a model of sentences, fit too well.
    """
    low, median, high = np.percentile(log_likelihoods, [1, 50, 99]).tolist()
    margin = max(3.5 * 1.4826 * float(np.median(np.abs(np.array(log_likelihoods) - median))), 0.03 * abs(median))
    return round_range(min(median - margin, low), max(median + margin, high))


def select_flag_inputs(
    front_ends: Mapping[str, FrontEndSpec], inputs: Mapping[str, str], ubms: Mapping[str, str]
) -> tuple[str | None, str | None]:
    """Return the names of the front end and of the UBM that flags are derived from, in evaluation and in scoring.

    `inputs` gives the front end of each input that the scored system reads, and `ubms` that of each available UBM.
    Only features that the system needs anyway are used, and a UBM that it reads is preferred.
    """
    front_end = next((name for name, spec in front_ends.items() if spec.front_end and name in inputs.values()), None)
    candidates = sorted(ubms, key=lambda name: name not in inputs)
    return front_end, next((name for name in candidates if ubms[name] in inputs.values()), None)


def compute_flags(
    audio: Conditions | None,
    training: TrainingAudio | None,
    is_ubm_outlier: bool,
    interval_scale: float | None,
    conversations: Sequence[Conversation] = (),
) -> list[str]:
    """Return the names of the raised flags. `interval_scale` is None for a model without a degradation model."""
    is_degraded = interval_scale is not None and interval_scale >= DEGRADED_INTERVAL_SCALE
    flags = {"degraded": is_degraded}
    if audio and training:
        may_degrade = is_degraded or interval_scale is None
        min_speech_to_noise_db = training.get_reference_range("speech_to_noise_db")[0] - NOISE_MARGIN_DB
        max_decay_seconds = DECAY_RATIO * training.get_reference_range("decay_seconds")[1]
        flags |= {
            "noisy": may_degrade and audio.speech_to_noise_db < min_speech_to_noise_db,
            "reverberant": may_degrade and audio.decay_seconds > max_decay_seconds,
            "narrow_band": may_degrade and audio.bandwidth_hz < BANDWIDTH_RATIO * training.bandwidths_hz[0],
            "wide_band": BANDWIDTH_RATIO * audio.bandwidth_hz > training.bandwidths_hz[1],  # no augmentation widens it
            "clipped": audio.clipped_fraction > training.max_clipped_fraction,
            "little_speech": audio.speech_seconds < training.min_speech_seconds,
        }
    if audio and audio.clipped_fraction > MAX_CLIPPING_THRESHOLD:
        flags["clipped"] = True
    flags |= {"ubm_fit": is_ubm_outlier} | {flag: True for conversation in conversations for flag in conversation.flags}
    return [name for name, is_raised in flags.items() if is_raised]


def describe_shift(batch: Sequence[Conditions], training: TrainingAudio) -> list[str]:
    """Return a phrase for each measure in which most of `batch` lies on one side of the reference range."""
    phrases = []
    for measure, (below, above, title, form) in _SHIFT_DESCRIPTIONS.items():
        values, (low, high) = np.array([getattr(row, measure) for row in batch]), training.get_reference_range(measure)
        for direction, is_outside in ((below, values < low), (above, values > high)):
            if len(batch) >= MIN_SHIFT_BATCH_SIZE and is_outside.mean() >= MIN_SHIFTED_FRACTION:
                median_text, low_text, high_text = map(form.format, (np.nanmedian(values), low, high))
                phrases.append(f"{direction} ({title} {median_text}, against {low_text} to {high_text})")
    return phrases
