"""The vectors of the baselines, each of which measures a possible confound."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import msgspec
import numpy as np

from voxmood.analysis.diarization.diarizer import Diarization
from voxmood.analysis.frames import compute_mean_and_log_deviation
from voxmood.analysis.front_end import Analyser, Mfcc, compute_features, find_role_spans
from voxmood.analysis.graph import Decoding, Node, RowAnalysis
from voxmood.audio.voice_activity import join_spans
from voxmood.data.columns import parse_number
from voxmood.data.disclosure import find_shared_texts, is_person_column, is_personal_text
from voxmood.data.labels import get_cell
from voxmood.data.turns import INTERVIEWER
from voxmood.data.utterances import Utterance
from voxmood.errors import UnusableError
from voxmood.storage.digests import DigestCache
from voxmood.vectors.unit_data import Block, UnitData
from voxmood.vectors.vector import Vector

MIN_PAUSE_FRACTION = 0.02  # the quietest frames count as pauses, even where voice activity detection finds none
MAX_CATEGORIES = 200  # of one column; rarer values share the all-zero code
MAX_NUMERIC_LEVELS = 10  # a numeric column with at most this many distinct values is also one-hot encoded


class Duration(Vector, frozen=True, tag="duration"):
    """The logarithm of the unit's duration in seconds."""

    is_baseline: ClassVar[bool] = True

    def compute(self, unit: UnitData) -> list[Block]:
        return [Block(np.log([unit.get_features(self.front_end).seconds]))]


class NonSpeech(Vector, frozen=True, tag="non_speech"):
    """Statistics of the pauses, which characterise the room and the recorder."""

    is_baseline: ClassVar[bool] = True

    def compute(self, unit: UnitData) -> list[Block]:
        features, pauses = unit.get_features(self.front_end), []
        for mfcc, voiced in zip(features.mfccs, features.voiced, strict=True):
            is_quiet = mfcc[:, 0] <= np.quantile(mfcc[:, 0], MIN_PAUSE_FRACTION)
            pauses.append(mfcc[is_quiet if voiced is None else is_quiet | ~voiced])
        return [Block(compute_mean_and_log_deviation(np.concatenate(pauses)))]


@dataclass(frozen=True)
class InterviewerStatistics(Analyser[np.ndarray | None]):
    """The mean and log deviation of the MFCCs of the interviewer's turns. None if they contain no speech."""

    name = "interviewer_statistics"
    is_quick = True

    @property
    def inputs(self) -> Sequence[Node]:
        return Mfcc(self.front_end), Decoding(self.front_end.mfcc.sample_frequency), Diarization()

    def compute(self, analysis: RowAnalysis) -> np.ndarray | None:
        analysis[Mfcc(self.front_end)]  # raises the front end's failure
        rate = self.front_end.mfcc.sample_frequency
        if len(spans := find_role_spans(analysis, INTERVIEWER, rate)):
            with suppress(UnusableError):
                features = compute_features(join_spans(analysis.get_segment(rate), spans, rate)[0], self.front_end)
                frames = features.mfcc[features.voiced] if features.voiced.any() else features.mfcc
                return compute_mean_and_log_deviation(frames).astype(np.float32)
        return None


class Interviewer(Vector, frozen=True, tag="interviewer"):
    """Statistics of the interviewer's speech, or NaN without an interviewer."""

    is_baseline: ClassVar[bool] = True
    analyser = InterviewerStatistics()

    def compute(self, unit: UnitData) -> list[Block]:
        size = 2 * unit.get_features(self.front_end).mfccs[0].shape[1]
        statistics = [row for row in unit.analyses(self.analyser, self.front_end) if row is not None]
        return [Block(np.mean(statistics, axis=0) if statistics else np.full(size, np.nan))]


def digest_category(column: str, text: str) -> str:
    """Return the stored form of the case-folded `text`. It hides free text from a reader, but not from a guess."""
    return hashlib.blake2b(f"{column}={text}".encode(errors="replace"), digest_size=8).hexdigest()


@dataclass(frozen=True)
class ColumnCode:
    """The encoding of a column: its number, NaN if missing, and a one-hot code of its `categories`."""

    column: str
    is_numeric: bool
    categories: tuple[str, ...]  # from `digest_category`; an empty one is withheld, and encodes as NaN
    is_personal: bool = False  # if so, a model directory withholds all of `categories`

    @classmethod
    def from_rows(cls, column: str, rows: Iterable[Utterance]) -> ColumnCode:
        is_numeric, texts = _find_categories([text.casefold() for row in rows if (text := get_cell(row, column))])
        return cls(column, is_numeric, tuple(digest_category(column, text) for text in texts))

    @classmethod
    def from_covariate(cls, column: str, rows: Iterable[Utterance]) -> ColumnCode:
        """Return a code that a model may store. Categories of too few speakers share the all-zero code."""
        cells = ((row.speaker or row.columns.get("bag", row.id), get_cell(row, column)) for row in rows)
        pairs = [(speaker, text.casefold()) for speaker, text in cells if text]
        is_numeric, texts = _find_categories([text for _, text in pairs])
        shared = find_shared_texts(pairs)
        if is_person_column(column, texts or (text for _, text in pairs)):
            is_numeric, is_personal, texts = False, True, sorted(shared)[:MAX_CATEGORIES]
        elif is_numeric:  # the stored mean of one value, or of too few speakers' values, would disclose them
            is_numeric = len({text for _, text in pairs}) > 1 and bool(find_shared_texts((s, "") for s, _ in pairs))
            is_personal, texts = False, [text for text in texts if not is_personal_text(text, column)]
        else:
            is_personal = any(is_personal_text(text, column) for text in shared or texts)
        categories = tuple(digest_category(column, text) for text in texts if text in shared)
        return cls(column, is_numeric, categories, is_personal)

    def encode_rows(self, rows: Iterable[Utterance]) -> list[float]:
        text = next(filter(None, (get_cell(row, self.column) for row in rows)), "").casefold()
        number, digest = parse_number(text), digest_category(self.column, text)
        categories = [float(digest == category) if category else np.nan for category in self.categories]
        return [np.nan if number is None else number, *categories] if self.is_numeric else categories


def _find_categories(texts: Sequence[str]) -> tuple[bool, list[str]]:
    """Return whether the cells `texts` of a column are numeric, and those to encode one-hot, sorted."""
    counts = Counter(texts)
    is_numeric = sum(counts[text] for text in counts if parse_number(text) is not None) > 0.9 * counts.total()
    categories = sorted(sorted(counts, key=lambda text: (-counts[text], text))[:MAX_CATEGORIES])
    return is_numeric, [] if is_numeric and len(counts) > MAX_NUMERIC_LEVELS else categories


class Columns(Vector, frozen=True, tag="columns"):
    """Columns of the sheet, such as age and gender, for baselines and as covariates."""

    codes: tuple[ColumnCode, ...] = ()
    with_squares: bool = False  # append the square of each numeric column

    reads_features: ClassVar[bool] = False
    is_baseline: ClassVar[bool] = True

    def compute(self, unit: UnitData) -> list[Block]:
        encodings = [code.encode_rows(unit.rows) for code in self.codes]
        numbers = [encoding[0] for encoding, code in zip(encodings, self.codes, strict=True) if code.is_numeric]
        values = np.concatenate([*encodings, [number**2 for number in numbers if self.with_squares]])
        return [Block(values if len(values) else np.zeros(1))]  # every category may have too few speakers

    def row_inputs(self, rows: Sequence[Utterance], cache: DigestCache) -> list[object]:
        return [[get_cell(row, code.column) for code in self.codes] for row in rows]

    def for_model(self, pin: str) -> Self:
        """Withhold the categories of personal columns. Scoring imputes them, and so applies their mean effect."""
        codes = (replace(c, categories=("",) * len(c.categories)) if c.is_personal else c for c in self.codes)
        return msgspec.structs.replace(self, codes=tuple(codes))
