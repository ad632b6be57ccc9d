"""Chunk and window scores over time: one table, and a Praat TextGrid for each recording."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from voxmood.evaluation.predictions import Prediction, to_predictions
from voxmood.formats.spreadsheets import write_tsv
from voxmood.formats.turns.textgrid import Interval, format_textgrid, reserve_textgrid_path
from voxmood.model.schema import Model
from voxmood.model.scorer import Track
from voxmood.scoring.batch import ScoresTarget
from voxmood.storage.files import FileNameAllocator, write_text


def write_timelines(target: ScoresTarget, output_directory: Path, model: Model) -> int:
    """Write timeline.tsv and the TextGrids, one recording at a time, and return the number of TextGrids."""
    rows, units_by_source, file_names = target.row_set.rows, defaultdict(list), FileNameAllocator()
    for unit in target.units.values():
        for source in dict.fromkeys(rows[key].source for key in unit.utterances):
            units_by_source[source].append(unit)
    output_types = [member.predicts for member in model.members.values() if member.predicts != "score"]
    classes = list(dict.fromkeys(chain.from_iterable(map(model.rating.get_class_names, output_types))))

    def generate_table_rows() -> Iterator[list[object]]:
        for source, units in units_by_source.items():
            tiers: dict[str, list[Interval]] = defaultdict(list)
            tracks = ((unit, track) for unit in units for track in target.load_tracks(unit.key))
            for unit, track in tracks:
                if (row := rows[unit.utterances[track.utterance]]).source != source:
                    continue
                predictions = to_predictions(model.rating, model.get_output_type(track.system), track.outputs)
                tier = track.system + (f" (channel {row.channel})" if row.channel is not None else "")
                tiers[tier] += _make_intervals(track, list(map(_format_label, predictions)))
                weights = [None] * len(predictions) if track.attention is None else track.attention.tolist()
                if track.attention is not None:
                    tiers[f"{tier} attention"] += _make_intervals(track, [f"{weight:.2f}" for weight in weights])
                for times, prediction, weight in zip(track.times.round(3).tolist(), predictions, weights, strict=True):
                    probabilities = map(prediction.probabilities.get, classes)
                    yield [row.id, track.system, *times, prediction.value, *probabilities, weight]
            if tiers:
                row = next(rows[key] for key in units[0].utterances if rows[key].source == source)
                write_text(output_directory / reserve_textgrid_path(row, file_names), format_textgrid(tiers))

    header = ["id", "system", "start", "end", "prediction", *(f"p_{name}" for name in classes), "attention"]
    write_tsv(output_directory / "timeline.tsv", header, generate_table_rows())
    return len(file_names.used_names)


def _format_label(prediction: Prediction) -> str:
    label, probabilities = prediction.label, prediction.probabilities
    return f"{label} {probabilities[label]:.2f}" if probabilities else f"{prediction.score:.2f}"


def _make_intervals(track: Track, labels: Sequence[str]) -> list[Interval]:
    """Return the spans of `track` as a tier's intervals, which cannot overlap. An overlap is split at its midpoint."""
    starts, ends = track.times.T.copy()
    overlaps = np.flatnonzero(starts[1:] < ends[:-1])
    starts[overlaps + 1] = ends[overlaps] = (starts[overlaps + 1] + ends[overlaps]) / 2
    return list(zip(starts.round(4).tolist(), ends.round(4).tolist(), labels, strict=True))
