"""The clinical voice measures that have published norms, computed by Praat."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxmood.analysis.front_end import Analyser, Mfcc, Preprocessing
from voxmood.analysis.graph import Decoding, Node, RowAnalysis
from voxmood.errors import UnusableError, UserError
from voxmood.vectors.unit_data import Block, UnitData
from voxmood.vectors.vector import Vector

MIN_HZ, MAX_HZ, MAX_SECONDS = 75, 600, 3600
_PERIODS = 0, 0, 0.0001, 0.02, 1.3  # Praat's defaults: the time range, period floor and ceiling, and maximum factor
_JITTERS, _SHIMMERS = ("local", "local, absolute", "rap", "ppq5"), ("local", "local_dB", "apq3", "apq5", "apq11")
_CPPS = False, 0.01, 0.001, 60, 330, 0.05, "Parabolic", 0.001, 0, "Straight", "Robust"  # as in Maryn and Weenink (2015)

NAMES = (
    *(f"jitter: {name}" for name in _JITTERS),
    *(f"shimmer: {name}" for name in _SHIMMERS),
    *("harmonicity: mean (dB)", "harmonicity: CPPS (dB)"),
    *(f"formants: median F{number} (Hz)" for number in (1, 2, 3)),
)


def import_parselmouth() -> Any:
    try:
        import parselmouth
    except ImportError:
        remedy = "Run utils/setup.sh --praat or, in your own environment, install that package."
        raise UserError(f"Praat's measures need praat-parselmouth, which is under the GPL. {remedy}") from None
    return parselmouth


def compute_praat_measures(samples: np.ndarray, rate: int) -> list[float]:
    """Return the measures of `samples` at `rate` Hz, in the order of NAMES, with NaN for those that are undefined."""
    praat = import_parselmouth()
    if len(samples) > MAX_SECONDS * rate:
        raise UnusableError(f"the duration exceeds {MAX_SECONDS} s, the maximum for Praat; split it with start and end")
    sound, call = praat.Sound(samples.astype(np.float64), rate), praat.praat.call
    try:
        with warnings.catch_warnings(action="ignore"):
            pulses = call(sound, "To PointProcess (periodic, cc)", MIN_HZ, MAX_HZ)
            measures = [call(pulses, f"Get jitter ({name})", *_PERIODS) for name in _JITTERS]
            measures += [call([sound, pulses], f"Get shimmer ({name})", *_PERIODS, 1.6) for name in _SHIMMERS]
            measures.append(call(call(sound, "To Harmonicity (cc)", 0.01, MIN_HZ, 0.1, 1.0), "Get mean", 0, 0))
            measures.append(call(call(sound, "To PowerCepstrogram", 60, 0.002, 5000, 50), "Get CPPS", *_CPPS))
            pitch, formants = sound.to_pitch(), sound.to_formant_burg(maximum_formant=min(5500, rate / 2))
            voiced_times = pitch.xs()[pitch.selected_array["frequency"] > 0]
            tracks = [[formants.get_value_at_time(number, time) for time in voiced_times] for number in (1, 2, 3)]
            return measures + [np.nanmedian([np.nan, *track]) for track in tracks]
    except praat.PraatError as error:
        raise UnusableError(f"Praat failed ({str(error).splitlines()[0]}); give a longer segment") from None


@dataclass(frozen=True)
class PraatAnalyser(Analyser[np.ndarray]):
    """(1, 1 + measures): the seconds, then the measures, at the native rate and with silence, as in Praat's editor."""

    name = "praat"

    @property
    def inputs(self) -> Sequence[Node]:
        return Mfcc(self.front_end), Preprocessing(self.rate, cut_silence=False)

    def compute(self, analysis: RowAnalysis) -> np.ndarray:
        analysis[Mfcc(self.front_end)]  # raises the front end's failure
        rate = analysis[Decoding(self.rate)].native_rate
        samples = analysis[Preprocessing(rate, cut_silence=False)].samples
        return np.array([[len(samples) / rate, *compute_praat_measures(samples, rate)]], np.float32)


class Praat(Vector, frozen=True, tag="praat"):
    """Jitter, shimmer, harmonics-to-noise ratio, CPPS and formants, averaged over rows weighted by duration."""

    analyser = PraatAnalyser()
    measure_names = NAMES

    def compute(self, unit: UnitData) -> list[Block]:
        rows = np.concatenate(unit.analyses(self.analyser, self.front_end), dtype=float)
        seconds, values = rows[:, :1], rows[:, 1:]
        with np.errstate(invalid="ignore"):
            return [Block(np.nansum(seconds * values, axis=0) / (seconds * ~np.isnan(values)).sum(axis=0))]

    def check_ready(self, name: str, size: int) -> None:
        import_parselmouth()
