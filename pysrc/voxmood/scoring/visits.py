"""The patients' trajectories over their visits: visits.tsv, and an SVG plot for each patient."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voxmood.clinical.follow_up import VisitRecord
from voxmood.clinical.reliability import DETECTABLE_CHANGE_METRIC
from voxmood.evaluation.predictions import Prediction
from voxmood.formats.spreadsheets import write_tsv
from voxmood.model.schema import Model
from voxmood.report.templates import render_template
from voxmood.storage.files import FileNameAllocator, write_text

WIDTH, HEIGHT, LEFT, TOP = 560, 200, 60, 40  # of a plot's frame, in pixels
MIN_LABEL_SPACING = 75  # pixels


class VisitRow(NamedTuple):
    speaker: str
    visit: str
    status: str
    recordings: int
    prediction: float = math.nan
    interval_low: float = math.nan
    interval_high: float = math.nan
    change: float = math.nan  # from the first visit that has a score
    noise: float = math.nan  # the smallest detectable change
    exceeds_noise: str = ""
    rating: float = math.nan
    follow_up: float = math.nan


def write_visits(
    output_directory: Path,
    model: Model,
    trajectories: Mapping[str, Sequence[VisitRecord]],
    predictions: Mapping[str, Prediction],
    statuses: Mapping[str, str],
) -> None:
    """Write visits.tsv and courses/. `trajectories` is by speaker; `predictions` and `statuses` are by bag key."""
    table, file_names = [], FileNameAllocator()
    for speaker, trajectory in trajectories.items():
        table += (rows := _make_rows(model, speaker, trajectory, predictions, statuses))
        if any(row.recordings for row in rows):
            path = output_directory / "courses" / f"{file_names.allocate_name(speaker)}.svg"
            write_text(path, _render_plot(model, trajectory, rows))
    write_tsv(output_directory / "visits.tsv", [*VisitRow._fields[:-1], "follow-up"], table)


def _make_rows(
    model: Model,
    speaker: str,
    trajectory: Sequence[VisitRecord],
    predictions: Mapping[str, Prediction],
    statuses: Mapping[str, str],
) -> list[VisitRow]:
    """Return a row for each visit. The recordings of one visit are averaged, which reduces the noise."""
    repeatability = None if model.is_constant else model.repeatability
    detectable_change = repeatability.metrics[DETECTABLE_CHANGE_METRIC][0] if repeatability else math.nan
    rows: list[VisitRow] = []
    for record in trajectory:
        scored = [predictions[bag.key] for bag in record.bags if bag.key in predictions]
        status = "ok" if scored else statuses[record.bags[0].key]
        row = VisitRow(speaker, record.visit.name, status, len(scored), rating=record.rating)
        if scored:
            score, low, high = np.mean([(bag.score, bag.low, bag.high) for bag in scored], axis=0).tolist()
            row = row._replace(prediction=score, interval_low=low, interval_high=high)
            if baseline := next((previous for previous in rows if previous.recordings), None):
                change = score - baseline.prediction
                noise = detectable_change * math.sqrt((1 / baseline.recordings + 1 / len(scored)) / 2)
                exceeds_noise = "" if math.isnan(noise) else "yes" if abs(change) > noise else "no"
                row = row._replace(change=change, noise=noise, exceeds_noise=exceeds_noise)
            if rows and model.follow_up:
                outputs = np.array([[model.follow_up.predict(trajectory[0], record)]])
                row = row._replace(follow_up=float(model.rating.to_scores(outputs, "score")[0]))
        rows.append(row)
    return rows


def _render_plot(model: Model, trajectory: Sequence[VisitRecord], rows: Sequence[VisitRow]) -> str:
    """Return SVG from a template: with Matplotlib, plotting a trial's patients would take longer than scoring them."""
    assert model.rating.scale
    values = [value for row in rows for value in (row.rating, row.prediction) if not math.isnan(value)]
    low, high = min(model.rating.scale.low, *values), max(model.rating.scale.high, *values)
    start, end = trajectory[0].visit.position, trajectory[-1].visit.position
    fractions = [(record.visit.position - start) / (end - start) if end > start else 0.5 for record in trajectory]
    x_positions, labelled_indices = [LEFT + 30 + (WIDTH - 60) * fraction for fraction in fractions], [0]
    for index, x in enumerate(x_positions):
        if x - x_positions[labelled_indices[-1]] > MIN_LABEL_SPACING:
            labelled_indices.append(index)
    return render_template(
        "course.svg",
        points=list(zip(x_positions, rows, strict=True)),
        labelled_indices=labelled_indices,
        to_y=lambda value: round(TOP + HEIGHT * (high - min(max(value, low), high)) / (high - low), 1),
        ticks=np.linspace(low, high, 5).tolist(),
        is_nan=math.isnan,
        target=model.rating.name,
        frame=(LEFT, TOP, WIDTH, HEIGHT),
    )
