"""The named measures of single rows, with no model: for `voxmood features`, and for scoring's --features."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from voxmood.analysis.cache import AnalysisFailure
from voxmood.analysis.graph import Node, RowAnalysis
from voxmood.analysis.options import FrameOptions, FrontEnd, FrontEndSpec, MfccOptions
from voxmood.audio.options import VadOptions
from voxmood.data.bags import Unit
from voxmood.data.utterances import Utterance
from voxmood.formats.spreadsheets import read_tsv, write_tsv
from voxmood.vectors.kinds import Praat, Prosody
from voxmood.vectors.unit_data import UnitData, concatenate_blocks
from voxmood.vectors.vector import Vector, list_nodes

# The default configuration's front end, fixed here so that the measures are comparable between studies.
_MFCC = MfccOptions(frame_shift=15, num_mel_bins=20, num_ceps=20, dither=0)
_FRONT_ENDS = {"mfcc": FrontEndSpec(FrontEnd(_MFCC, VadOptions(5.5, 0.5), cut_silence=True), FrameOptions())}


@cache
def read_measure_dictionary() -> dict[str, dict[str, str]]:
    """Return each measure's name, unit and definition, by its title."""
    return {row["title"]: row for row in read_tsv(Path(__file__).with_name("dictionary.tsv"))}


@dataclass(frozen=True)
class RowMeasures(Node[list[float]]):
    """A value for each of `titles`, NaN where it is undefined."""

    name = "named_measures"
    with_praat: bool = False

    @property
    def _vectors(self) -> list[Vector]:
        return [Prosody(front_end="mfcc").reported_variant, *[Praat(front_end="mfcc")] * self.with_praat]

    @property
    def titles(self) -> list[str]:
        return [title for vector in self._vectors for title in vector.measure_names]

    @property
    def inputs(self) -> Sequence[Node]:
        return list_nodes(_FRONT_ENDS, self._vectors)

    def describe_options(self) -> object:
        return self._vectors

    def compute(self, analysis: RowAnalysis) -> list[float]:
        unit = UnitData(Unit("", "", ("",)), {"": analysis}, _FRONT_ENDS, {})
        return concatenate_blocks([block for vector in self._vectors for block in vector.compute(unit)]).tolist()

    def write_tables(self, directory: Path, results: Iterable[tuple[Utterance, list[float] | AnalysisFailure]]) -> None:
        """Write features.tsv, with a row for each of `results`, and dictionary.tsv into `directory`."""
        entries = [read_measure_dictionary()[title] for title in self.titles]
        rows = (
            [row.id, row.path, row.speaker]
            + ([result.reason, *[np.nan] * len(entries)] if isinstance(result, AnalysisFailure) else ["ok", *result])
            for row, result in results
        )
        write_tsv(directory / "features.tsv", ["id", "path", "speaker", "status", *(e["name"] for e in entries)], rows)
        write_tsv(directory / "dictionary.tsv", list(entries[0]), [list(entry.values()) for entry in entries])
