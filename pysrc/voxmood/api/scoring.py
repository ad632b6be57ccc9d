"""Scoring and feature extraction for one recording, given as a path or as an array of samples."""

import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from voxmood.analysis.cache import AnalysisFailure
from voxmood.analysis.graph import AnalysisGraph
from voxmood.corpora.interviews import apply_interview_options
from voxmood.data.bags import Unit
from voxmood.data.columns import normalise_column
from voxmood.data.turns import DiarizationMode, InterviewOptions
from voxmood.data.utterances import AudioSource, Utterance
from voxmood.errors import UnusableError, UserError
from voxmood.evaluation.predictions import to_predictions
from voxmood.formats.kaldi.tables import make_absolute
from voxmood.model import directory
from voxmood.model.scorer import Scorer
from voxmood.vectors.named_measures import RowMeasures, read_measure_dictionary

File = str | os.PathLike[str]
Audio = File | np.ndarray
MAX_CHANNELS = 64


@contextmanager
def open_audio_source(audio: Audio, sample_rate: int | None) -> Iterator[AudioSource]:
    """Yield `audio` as a source. An array is written to a temporary file, to be mixed and resampled as files are."""
    if isinstance(audio, str | os.PathLike):
        yield AudioSource(os.path.abspath(audio))
        return
    samples = np.asarray(audio)
    if not sample_rate or sample_rate < 0 or sample_rate != int(sample_rate):
        raise UserError(f"sample_rate is {sample_rate}, but an array of samples needs a positive whole number of Hz.")
    if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
        samples = samples.T  # librosa and torchaudio put the channels first
    if samples.dtype.kind not in "if" or samples.ndim not in (1, 2) or not 0 < samples[:1].size <= MAX_CHANNELS:
        raise UserError(
            f"the samples have shape {samples.shape} and dtype {samples.dtype}. Give a non-empty array of floats or "
            f"signed integers, with a time axis and at most {MAX_CHANNELS} channels."
        )
    full_scale = 1 if samples.dtype.kind == "f" else 2.0 ** (8 * samples.dtype.itemsize - 1)
    with tempfile.NamedTemporaryFile(suffix=".w64") as file:
        soundfile.write(file.name, np.divide(samples, full_scale, dtype=np.float32), int(sample_rate), "FLOAT")
        yield AudioSource(file.name)


def _make_interview_options(interview: bool | None, interviewer_voices: File | None, patient: str) -> InterviewOptions:
    voices = os.fspath(interviewer_voices or "")
    return InterviewOptions("auto" if interview is None else "true" if interview else "false", voices, patient)


def _make_row(
    source: AudioSource, channel: int | None, options: InterviewOptions, auto: DiarizationMode, **files: File | None
) -> Utterance:
    """Return the row that a sheet with the columns `files` would give. `auto` is the mode of `interview=None`."""
    columns = {name: os.path.abspath(path) for name, path in files.items() if path}
    row = Utterance(os.path.basename(source.location), source, channel=channel, columns=columns)
    return apply_interview_options({row.id: row}, options, auto)[row.id]


def _format_audio(audio: Audio) -> str:
    return str(audio) if isinstance(audio, str | os.PathLike) else "the samples"


def extract_features(
    audio: Audio,
    sample_rate: int | None = None,
    *,
    praat: bool = False,
    channel: int | None = None,
    turns: File | None = None,
    interview: bool | None = None,
    interviewer_voices: File | None = None,
    patient: str = "",
) -> dict[str, float]:
    """Return the measures of `voxmood features` by name, with NaN where undefined, or raise `UnusableError`."""
    measures, options = RowMeasures(praat), _make_interview_options(interview, interviewer_voices, patient)
    with open_audio_source(audio, sample_rate) as source:
        row = _make_row(source, channel, options, "if_found", turns=turns)
        (analysis,) = AnalysisGraph([measures]).analyse_rows({"": row})
    if isinstance(values := analysis.get_result(measures), AnalysisFailure):
        raise UnusableError(f"{_format_audio(audio)}: {values.reason}")
    return dict(zip((read_measure_dictionary()[title]["name"] for title in measures.titles), values, strict=True))


@dataclass(frozen=True)
class Score:
    prediction: float | str  # a score, or a class
    label: str  # the class, or the score's class on its scale
    interval: tuple[float, float] | None  # 90%, for a score
    probabilities: Mapping[str, float]  # for classes
    flags: tuple[str, ...]  # reasons that the prediction is less reliable


class ScoringModel:
    def __init__(self, scorer: Scorer) -> None:
        self._model, self._scorer = scorer.model, scorer

    @property
    def target(self) -> str:
        """The name of the predicted rating."""
        return self._model.rating.name

    @property
    def classes(self) -> tuple[str, ...]:
        return self._model.rating.classes

    @property
    def systems(self) -> tuple[str, ...]:
        """The valid values of `system` in `load_model`."""
        return tuple(self._model.members)

    def score(
        self,
        audio: Audio,
        sample_rate: int | None = None,
        *,
        channel: int | None = None,
        video: File | None = None,
        turns: File | None = None,
        interview: bool | None = None,
        interviewer_voices: File | None = None,
        patient: str = "",
        covariates: Mapping[str, object] | None = None,
    ) -> Score:
        """Score one recording exactly as `voxmood score` does, or raise `UnusableError` with the reason."""
        model, system = self._model, self._scorer.system
        options = _make_interview_options(interview, interviewer_voices, patient)
        with open_audio_source(audio, sample_rate) as source:
            row = _make_row(source, channel, options, model.diarization_mode, video=video, turns=turns)
            row.columns.update({normalise_column(name): str(value) for name, value in (covariates or {}).items()})
            if missing := [name for name in self._scorer.columns if name not in row.columns]:
                raise UserError(f"{system} reads {missing[0]}. Give it as covariates={{'{missing[0]}': ...}}.")
            ((_, score),) = self._scorer.score({row.id: row}, [Unit(row.id, "", (row.id,))])
        if score.output is None:
            raise UnusableError(f"{_format_audio(audio)}: {score.reasons[0]}")
        output_type, margin = model.get_output_type(system), model.get_margin(system)
        (result,) = to_predictions(model.rating, output_type, np.array([score.output]), margin, [score.interval_scale])
        interval = None if math.isnan(result.low) else (result.low, result.high)
        return Score(result.value, result.label, interval, result.probabilities, tuple(score.flags))


def load_model(
    path: File, system: str = "final", device: str = "cpu", encoders: Mapping[str, str] | None = None
) -> ScoringModel:
    """Load the model folder `path` without executing any stored code. Raise `UserError` if it is damaged or too new.

    `encoders` maps names to the local directories of pretrained encoders, which are then not downloaded from the hub.
    """
    encoder_paths = {name: make_absolute(os.fspath(encoder)) for name, encoder in (encoders or {}).items()}
    return ScoringModel(Scorer(directory.load_model(Path(path))[0], system, device, encoder_paths))
