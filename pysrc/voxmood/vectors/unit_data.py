"""What a vector is computed from: the analyses of one unit's rows, in training and in scoring alike."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from voxmood.analysis.cache import AnalysisFailure
from voxmood.analysis.diarization.diarizer import Conversation, Diarization
from voxmood.analysis.frames import Frames, UnitFeatures, get_usable_keys, parse_frame_shift, read_unit_features
from voxmood.analysis.front_end import Analyser, Features, Mfcc
from voxmood.analysis.graph import RowAnalysis
from voxmood.analysis.options import FrontEndSpec
from voxmood.data.bags import Unit
from voxmood.data.utterances import Utterance
from voxmood.formats.kaldi.archives import ArchiveReader

if TYPE_CHECKING:
    from voxmood.vectors.vector import Vector

NOT_IN_FEATS_SCP = "the row is not in feats.scp, which the front end reads; give a data directory with Kaldi's features"


class Block(NamedTuple):
    """A slice of a vector. Learners weight blocks equally, so that 2,000 filter outputs cannot outweigh 50 measures."""

    values: np.ndarray
    depth: float | None = None  # of an encoder's layer: 0 for its input, 1 for its output


class UnitData:
    """One unit's rows and their analyses. Its methods raise `UnusableError` if no row is usable.

    A row on which a front end fails, such as a silent one, is left out of that front end's features and analyses. It
    still counts for vectors that do not come from the audio. The parameter `front_end` is a name in `front_ends`.
    """

    def __init__(
        self,
        unit: Unit,
        row_analyses: Mapping[str, RowAnalysis],
        front_ends: Mapping[str, FrontEndSpec],
        vectors: Mapping[str, Vector],
    ) -> None:
        self.unit, self.row_analyses, self.front_ends, self._vectors = unit, row_analyses, front_ends, vectors
        self._features: dict[str, UnitFeatures] = {}
        self._blocks: dict[str, list[Block]] = {}

    @property
    def rows(self) -> list[Utterance]:
        """The rows that have no `problem`, in chronological order."""
        keys = get_usable_keys(self.unit, lambda key: self.row_analyses[key].row.problem)
        return [self.row_analyses[key].row for key in keys]

    def get_failure(self, front_end: str, key: str) -> str:
        """Return why the row `key` has no features, or an empty string if it has them."""
        analysis = self.row_analyses[key]
        if options := self.front_ends[front_end].front_end:
            result = analysis.get_result(Mfcc(options))
            return result.reason if isinstance(result, AnalysisFailure) else ""
        return analysis.row.problem or ("" if "kaldi_feats" in analysis.row.columns else NOT_IN_FEATS_SCP)

    def get_usable_rows(self, front_end: str) -> list[RowAnalysis]:
        keys = get_usable_keys(self.unit, lambda key: self.get_failure(front_end, key))
        return [self.row_analyses[key] for key in keys]

    def get_row_features(self, front_end: str) -> list[Features]:
        """Return each usable row's features, or none if Kaldi computed them."""
        options = self.front_ends[front_end].front_end
        return [row[Mfcc(options)] for row in self.get_usable_rows(front_end)] if options else []

    def get_conversations(self, front_end: str) -> list[Conversation]:
        is_computed = self.front_ends[front_end].front_end is not None
        return [row[Diarization()] for row in self.get_usable_rows(front_end)] if is_computed else []

    def analyses[Result](self, analyser: Analyser[Result], front_end: str) -> list[Result]:
        """Return the result of `analyser` for each usable row, or none if Kaldi computed the features."""
        self.get_features(front_end)  # raises for a unit with too little speech
        options = self.front_ends[front_end].front_end
        return [row[analyser.bind_front_end(options)] for row in self.get_usable_rows(front_end)] if options else []

    def frames(self, front_end: str, at_least: int = 1) -> Frames:
        """Return `at_least` frames or more, after the front end's deltas, mean subtraction and removal of pauses."""
        return self.get_features(front_end).to_frames(self.front_ends[front_end].frames, at_least)

    def get_features(self, front_end: str) -> UnitFeatures:
        """Return the raw MFCCs and voice activity of the usable rows."""
        if front_end not in self._features:
            self._features[front_end] = self._read_features(front_end)
        return self._features[front_end]

    def get_blocks(self, vector_name: str) -> list[Block]:
        """Return another vector of the configuration."""
        if vector_name not in self._blocks:
            self._blocks[vector_name] = self._vectors[vector_name].compute(self)
        return self._blocks[vector_name]

    def _read_features(self, front_end: str) -> UnitFeatures:
        if options := self.front_ends[front_end].front_end:
            features = self.get_row_features(front_end)
            mfccs, voiced, cuts = zip(*((row.mfcc, row.voiced, row.cuts) for row in features), strict=True)
            speech_seconds = sum(row.quality.speech_seconds for row in features)
            return UnitFeatures(mfccs, voiced, options.mfcc.shift_seconds, speech_seconds, cuts)
        rows = [analysis.row for analysis in self.get_usable_rows(front_end)]
        shift = parse_frame_shift(rows[0].columns.get("kaldi_frame_shift"), rows[0].origin)
        feats, vad = [row.columns["kaldi_feats"] for row in rows], [row.columns.get("kaldi_vad") for row in rows]
        return read_unit_features(ArchiveReader(), feats, vad, [None] * len(rows), shift, None)


def concatenate_blocks(blocks: list[Block]) -> np.ndarray:
    """Return the vector in float32, as archives hold it."""
    return np.concatenate([block.values for block in blocks]).astype(np.float32)
