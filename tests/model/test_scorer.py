"""`--timeline --explain` with the default model, whose systems summarise whole recordings."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile

from helpers.in_process import run_in_process
from helpers.recipe import read_tsv, write_rows
from voxmood.analysis import graph
from voxmood.model import scorer

FILE_NAMES = ["long.flac", "s10.flac"]


def run_score(released, directory, rows, *arguments):
    sheet, model_directory = write_rows(directory / "sheet.csv", rows), released / "models/default-scores"
    run_in_process("steps/score.sh", "--nj", 1, *arguments, model_directory, sheet, "out", cwd=directory)
    return directory / "out"


@pytest.fixture(scope="module")
def long_path(released, tmp_path_factory):
    """An 18 s recording of twelve speakers in turn, which has three windows."""
    samples, rates = zip(*map(soundfile.read, sorted(released.glob("recordings/s??.flac"))), strict=True)
    soundfile.write(path := tmp_path_factory.mktemp("audio") / "long.flac", np.concatenate(samples), rates[0])
    return path


@pytest.fixture(scope="module")
def timeline_run(released, long_path, tmp_path_factory):
    """The output directory, and the spies on `load_recording` and `compute_explanation`."""
    rows = [{"id": path.name, "path": path} for path in (long_path, released / "recordings/s10.flac")]
    with (
        mock.patch.object(graph, "load_recording", wraps=graph.load_recording) as decode_spy,
        mock.patch.object(scorer, "compute_explanation", wraps=scorer.compute_explanation) as explain_spy,
    ):
        output_directory = run_score(released, tmp_path_factory.mktemp("timeline"), rows, "--timeline", "--explain")
    return output_directory, decode_spy, explain_spy


def test_timeline_decodes_and_explains_each_recording_once(timeline_run):
    output_directory, decode_spy, explain_spy = timeline_run
    assert len(read_tsv(output_directory / "timeline.tsv")) == 3 + 1
    assert sorted(Path(call.args[0].location).name for call in decode_spy.call_args_list) == FILE_NAMES
    assert explain_spy.call_count == len(FILE_NAMES)
    assert sorted(path.name for path in (output_directory / "explanations").iterdir()) == ["long.html", "s10.html"]


def test_timeline_equals_scores_of_segments(timeline_run, released, long_path, tmp_path):
    windows = [row for row in read_tsv(timeline_run[0] / "timeline.tsv") if row["id"] == long_path.name]
    times = [(float(window["start"]), float(window["end"])) for window in windows]
    assert times == [(0, 10), (4, 14), (8, 18)]
    segments = [{"id": start, "path": long_path, "start": start, "end": end} for start, end in times]
    expected = [row["prediction"] for row in read_tsv(run_score(released, tmp_path, segments) / "scores.tsv")]
    assert len(set(expected)) == 3
    assert [window["prediction"] for window in windows] == expected
