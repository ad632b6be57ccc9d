"""An HTML page for each recording: its prediction, the contributions to it, and its named measures."""

import math
from pathlib import Path
from typing import NamedTuple

from voxmood.model.schema import Model
from voxmood.model.scorer import UnitScore
from voxmood.report.templates import render_template
from voxmood.scoring.tables import ScoredCorpus
from voxmood.storage.files import FileNameAllocator, write_text
from voxmood.vectors.named_measures import read_measure_dictionary


class MeasureRow(NamedTuple):
    title: str
    definition: str
    value: float
    low: float  # the 5th and 95th percentiles in the training set
    high: float

    @property
    def bar_percent(self) -> float:
        """The position of `value` on a bar whose middle half spans the training range."""
        return min(max(25 + 50 * (self.value - self.low) / max(self.high - self.low, 1e-9), 1), 99)


def write_explanations(output_directory: Path, corpus: ScoredCorpus) -> None:
    file_names = FileNameAllocator()
    units = [(bag, unit) for bag in corpus.bags for unit in bag.units if unit.key in corpus.predictions]
    for bag, unit in units:
        score, row = corpus.scores[unit.key], corpus.utterances[unit.key]
        title = " ".join(filter(None, [bag.name, unit.part]))
        stem = Path(title).stem if row.source and title.endswith(Path(row.source.location).name) else title
        page = render_template(
            "explanation.html",
            title=title,
            model=corpus.model,
            system=corpus.system,
            prediction=corpus.predictions[unit.key],
            flags=score.flags,
            explanation=score.details.explanation,
            measures=_make_measure_rows(corpus.model, score),
            is_nan=math.isnan,
        )
        write_text(output_directory / "explanations" / f"{file_names.allocate_name(stem)}.html", page)


def _make_measure_rows(model: Model, score: UnitScore) -> list[MeasureRow]:
    if not (model.measures and score.details.measures):
        return []
    columns = model.measures.vector.measure_names, score.details.measures, model.measures.percentiles.T.tolist()
    return [
        MeasureRow(title, read_measure_dictionary().get(title, {}).get("definition", ""), value, low, high)
        for title, value, (low, _, high) in zip(*columns, strict=True)
        if value is not None and not math.isnan(low)
    ]
