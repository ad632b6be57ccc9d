"""The front end: preprocessing of a row's samples, their features, and the base class of their analysers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from voxmood.analysis.diarization.diarizer import Diarization, SpeechSpans
from voxmood.analysis.graph import Decoding, Node, RowAnalysis
from voxmood.analysis.mfcc import compute_mfcc
from voxmood.analysis.options import FrontEnd
from voxmood.audio.level import compute_active_level_db
from voxmood.audio.quality import AudioQuality, inspect_audio, measure_acoustics
from voxmood.audio.voice_activity import NO_CUTS, NO_PAUSES, combine_cuts, compute_energy_vad, join_spans, locate_pauses
from voxmood.data.turns import PATIENT, find_exclusive_spans
from voxmood.errors import UnusableError

TARGET_LEVEL_DB = -26.0
UNCLEAR_ROLES = (
    "two voices, and no sign of which is the patient; give --interviewer-voices, or run steps/diarize.sh, name the "
    "patient in its TextGrid and give that as `turns`; --interview false keeps both"
)
MAX_OVERRUN_FRACTION = 0.1  # of a recording's length: transcripts often run a little past its end


@dataclass(frozen=True)
class PreprocessedAudio:
    samples: np.ndarray
    cuts: np.ndarray  # what was removed from the segment, as `audio.voice_activity` describes it
    pauses: np.ndarray  # this field and the next are as in `Features`
    is_noisy: bool


@dataclass(frozen=True)
class Preprocessing(Node[PreprocessedAudio]):
    """A row's segment, reduced to the patient's turns, after any augmentation and silence removal.

    Silence removal also attenuates loud events. The version of `SpeechSpans` determines both.
    """

    name = "preprocessing"
    rate: int
    cut_silence: bool

    @property
    def inputs(self) -> Sequence[Node]:
        return SpeechSpans(self.rate), Diarization()

    @property
    def allows_overwrite(self) -> bool:
        return self.cut_silence

    def compute(self, analysis: RowAnalysis) -> PreprocessedAudio:
        rate, detector, degradation = self.rate, SpeechSpans(self.rate), analysis.row.degradation
        samples, other_turns, is_segment = analysis.get_segment(rate), NO_CUTS, not degradation
        if self._keeps_patient_only(analysis):
            if not len(spans := find_role_spans(analysis, PATIENT, rate)):
                raise UnusableError("the patient has no turn in it; check its turns, start and end")
            (samples, other_turns), is_segment = join_spans(samples, spans, rate), False
        if degradation:
            from voxmood.audio.augmentation import apply_degradation

            # The noise is scaled to the speech level, which a loud event would raise.
            samples = detector.attenuate_events(analysis, samples) if self.cut_silence else samples
            samples = apply_degradation(samples, rate, degradation)
        attenuated, (spans, pauses, is_noisy) = (
            analysis[detector] if is_segment else detector.analyse(analysis, samples)
        )
        if not self.cut_silence:  # the samples stay as Kaldi and Praat would read them
            pauses = locate_pauses(pauses, np.array([[0, len(samples)]]), other_turns, rate)
            return PreprocessedAudio(samples, combine_cuts(other_turns, NO_CUTS), pauses, is_noisy)
        pauses = locate_pauses(pauses, spans, other_turns, rate)
        # Cutting in place keeps a long recording from being held twice.
        samples, silences = join_spans(attenuated, spans, rate, overwrite=analysis.may_overwrite or not is_segment)
        return PreprocessedAudio(samples, combine_cuts(other_turns, silences), pauses, is_noisy)

    def _keeps_patient_only(self, analysis: RowAnalysis) -> bool:
        """Return whether the turns have roles. Raise `UnusableError` for two certain speakers without roles."""
        conversation, seconds = analysis[Diarization()], analysis[Decoding(self.rate)].seconds
        if not conversation.has_roles:
            if conversation.is_certain and analysis.row.diarize != "flag_only":
                raise UnusableError(UNCLEAR_ROLES)
            return False
        if (last_start := max(turn.start for turn in conversation.turns)) > seconds * (1 + MAX_OVERRUN_FRACTION):
            raise UnusableError(
                f"a turn starts at {last_start:g} s, past the recording's end at {seconds:.1f} s; check that the turns "
                "are this recording's, and in seconds"
            )
        return True


def find_role_spans(analysis: RowAnalysis, role: str, rate: int) -> np.ndarray:
    """Return (spans, 2): where `role` speaks alone, in samples of the row's segment at `rate` Hz."""
    if not (spans_seconds := find_exclusive_spans(analysis[Diarization()].turns, role)):
        return np.empty((0, 2), int)
    spans = np.round((np.array(spans_seconds) - analysis.row.start) * rate).astype(int)
    spans = spans.clip(0, len(analysis.get_segment(rate)))
    return spans[spans[:, 1] > spans[:, 0]]


@dataclass(frozen=True)
class Features:
    mfcc: np.ndarray  # (frames, cepstra), float32
    voiced: np.ndarray  # one boolean for each frame
    quality: AudioQuality
    cuts: np.ndarray  # what was removed before framing, as `audio.voice_activity` describes it
    # (pauses, 2), float32, in seconds: each pause's start in the kept samples, and its duration before any cut. Only
    # silences of 0.15 s or more within a turn are pauses.
    pauses: np.ndarray = field(default_factory=NO_PAUSES.copy)
    is_noisy: bool = False  # the background hides the pauses from a threshold that is relative to the speech alone


def compute_features(samples: np.ndarray, front_end: FrontEnd, cuts: np.ndarray = NO_CUTS) -> Features:
    """Return the features of mono `samples` at the front end's rate, after any `cuts`, or raise `UnusableError`."""
    options, rate = front_end.mfcc, front_end.mfcc.sample_frequency
    samples = np.ascontiguousarray(samples, np.float32)
    min_samples = max(options.window_samples, options.shift_samples, round(options.min_duration * rate))
    if len(samples) < min_samples:
        cause = f"duration {len(samples) / rate:.3f} s is below the minimum of {min_samples / rate:g} s"
        raise UnusableError(f"too short: {cause}; give a longer segment of speech")
    with np.errstate(all="ignore"):
        if not np.isfinite(samples @ samples):
            raise UnusableError("the audio has NaN, infinite or overflowing samples; export it again")
    level_db = compute_active_level_db(samples, rate)
    quality = inspect_audio(samples, rate, level_db)
    gain_db = TARGET_LEVEL_DB - level_db if front_end.normalize_level and level_db is not None else 0.0
    mfcc = compute_mfcc(samples, options, 10 ** (gain_db / 20))
    if options.use_energy:
        speech_to_noise_db, decay_seconds = measure_acoustics(mfcc[:, 0], options.shift_seconds)
        quality = replace(quality, speech_to_noise_db=speech_to_noise_db, decay_seconds=decay_seconds)
    return Features(mfcc, compute_energy_vad(mfcc, front_end.vad), quality, cuts)


@dataclass(frozen=True)
class Mfcc(Node[Features]):
    """MFCCs, voice activity and quality. It fails for a row that contains no speech."""

    name = "mfcc"
    version, older_versions = 2, (1,)  # version 2 only adds `pauses` and `is_noisy`
    front_end: FrontEnd

    @property
    def inputs(self) -> tuple[Preprocessing]:
        return (Preprocessing(self.front_end.mfcc.sample_frequency, self.front_end.cut_silence),)

    def compute(self, analysis: RowAnalysis) -> Features:
        audio = analysis[self.inputs[0]]
        features = compute_features(audio.samples, self.front_end, audio.cuts)
        return replace(features, pauses=audio.pauses, is_noisy=audio.is_noisy)


@dataclass(frozen=True)
class Analyser[Result](Node[Result]):
    """A node that a vector reads. It gets the samples that `front_end` gets, and fails where that fails."""

    front_end: FrontEnd = field(default=FrontEnd(), kw_only=True)  # the vector's; set by `bind_front_end`
    rate: ClassVar[int] = 16000  # of the samples, in Hz
    is_quick: ClassVar[bool] = False  # if so it runs in stage 1, where the audio is decoded anyway

    def analyse(self, samples: np.ndarray, device: str) -> Result:
        """Return the result for one row's float32 `samples`, or raise `UnusableError`."""
        raise NotImplementedError

    def bind_front_end(self, front_end: FrontEnd) -> Self:
        return replace(self, front_end=front_end)

    @property
    def inputs(self) -> Sequence[Node]:
        return Mfcc(self.front_end), Preprocessing(self.rate, self.front_end.cut_silence)

    def compute(self, analysis: RowAnalysis) -> Result:
        analysis[Mfcc(self.front_end)]  # raises the front end's failure
        audio = analysis[Preprocessing(self.rate, self.front_end.cut_silence)]
        return self.analyse(audio.samples, analysis.graph.device)

    def get_directory(self, vector_name: str, front_end_name: str) -> str:
        """Return the directory of the results, relative to an experiment's data directory."""
        return f"analyses/{vector_name}"

    def get_pin(self, result: Result) -> str:
        """Return an identifier of the pretrained weights that gave `result`, if there are any."""
        return ""
