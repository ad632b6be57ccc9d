"""The analysis graph: sharing, batching, failures, versions and caching."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from helpers.audio import RATE, make_speech, write_audio
from voxmood.analysis import graph as graph_module
from voxmood.analysis.cache import ResultCache
from voxmood.analysis.diarization.diarizer import Diarization
from voxmood.analysis.front_end import Analyser, Mfcc
from voxmood.analysis.graph import AnalysisGraph, Node
from voxmood.analysis.options import FrontEnd
from voxmood.analysis.pitch import PitchTracks
from voxmood.data.utterances import AudioSource, Utterance

FRONT_END = FrontEnd(cut_silence=True)
PITCH = PitchTracks(front_end=FRONT_END)


@dataclass(frozen=True)
class PitchDescription(Node[str]):
    """A node that returns text, reads another node's result, and records the size of each batch."""

    batch_sizes: list = field(default_factory=list, compare=False)
    older_versions = (0,)

    @property
    def inputs(self):
        return (PITCH,)

    def compute_batch(self, analyses):
        self.batch_sizes.append(len(analyses))
        return super().compute_batch(analyses)

    def compute(self, analysis):
        return f"version {analysis.get_version(self)}: {analysis[PITCH].shape[1]} frames"


@pytest.fixture
def decoded_paths(monkeypatch):
    paths, load_recording = [], graph_module.load_recording

    def record_and_load(source, *arguments):
        paths.append(source.location)
        return load_recording(source, *arguments)

    monkeypatch.setattr(graph_module, "load_recording", record_and_load)
    return paths


def make_rows(directory, count, seconds=1.0):
    paths = [write_audio(directory / f"{index}.wav", make_speech(seconds, index)) for index in range(count)]
    return {path.stem: Utterance(path.stem, AudioSource(str(path))) for path in paths}


def test_analyse_decodes_once_for_all_segments_augmentations_and_nodes(tmp_path, decoded_paths):
    (row,) = make_rows(tmp_path, 1, 13).values()
    row = replace(row, diarize="if_found")
    rows = {"whole": row, "start": replace(row, end=2.0), "whole#1": replace(row, degradation="noise")}
    nodes = [Mfcc(FRONT_END), Mfcc(FrontEnd()), PITCH, Diarization()]
    together = {analysis.key: analysis for analysis in AnalysisGraph(nodes).analyse_rows(rows)}
    assert decoded_paths == [row.source.location]
    for key, analysis in together.items():
        (alone,) = AnalysisGraph([PITCH]).analyse_rows({key: rows[key]})  # this one cuts silence in place
        np.testing.assert_array_equal(analysis[PITCH], alone[PITCH])
        assert analysis.results.keys() == set(nodes) and not analysis.recordings


def test_analyse_batches_rows_up_to_the_limit_in_seconds(tmp_path, monkeypatch):
    monkeypatch.setattr(graph_module, "MAX_BATCH_SECONDS", 3)
    node = PitchDescription()
    analyses = list(AnalysisGraph([node, PITCH]).analyse_rows(make_rows(tmp_path, 7)))
    assert node.batch_sizes == [3, 3, 1]
    assert [a[node] for a in analyses] == [f"version 1: {a[PITCH].shape[1]} frames" for a in analyses]


def test_analyse_passes_a_failure_to_dependent_nodes_of_that_row_only(tmp_path):
    rows, node = make_rows(tmp_path, 3), PitchDescription()
    write_audio(tmp_path / "0.wav", np.zeros(RATE, np.float32))
    (tmp_path / "1.wav").unlink()
    silent, missing, usable = (analysis.get_result(node) for analysis in AnalysisGraph([node]).analyse_rows(rows))
    assert "digital silence" in silent.reason and not silent.is_unreadable
    assert "missing" in missing.reason and missing.is_unreadable
    assert usable.endswith(" frames")


def test_get_version_prefers_a_stored_models_version(tmp_path):
    node = PitchDescription()
    (analysis,) = AnalysisGraph([node], versions={"PitchDescription": 0}).analyse_rows(make_rows(tmp_path, 1))
    assert analysis[node].startswith("version 0")


def test_compute_digest_covers_options_and_versions_of_all_inputs(monkeypatch):
    digests = {PITCH.compute_digest(), PitchTracks(front_end=FrontEnd()).compute_digest()}
    monkeypatch.setattr(Diarization, "version", Diarization.version + 1)
    assert len(digests | {PITCH.compute_digest()}) == 3


def test_analyse_reads_cached_inputs_without_decoding(tmp_path, decoded_paths):
    rows, node, cache = make_rows(tmp_path, 2), PitchDescription(), ResultCache(tmp_path / "cache", PITCH.result_type)
    cache.assign_digests({key: key for key in rows})
    with cache.open_segment("1"):
        expected = [analysis[node] for analysis in AnalysisGraph([node], caches={PITCH: cache}).analyse_rows(rows)]
    decoded_paths.clear()
    assert [analysis[node] for analysis in AnalysisGraph([node], caches={PITCH: cache}).analyse_rows(rows)] == expected
    assert decoded_paths == []


def test_result_type_is_the_type_argument_or_an_array():
    class Untyped(Analyser):
        pass

    assert (PitchDescription().result_type, Untyped().result_type) == (str, np.ndarray)
