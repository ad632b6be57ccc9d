"""Loading of model folders that are damaged, too new, or trained with another version of an analysis node."""

import json
from dataclasses import replace

import pytest

import voxmood
from helpers.in_process import run_in_process
from helpers.recipe import prepare_options
from helpers.small_study import STATISTICS_ONLY, write_small_sheet
from voxmood.analysis.diarization.diarizer import Diarization
from voxmood.analysis.graph import RowAnalysis
from voxmood.errors import UserError
from voxmood.model.directory import ARRAYS, FORMAT_VERSION, MANIFEST, load_model, save_model


@pytest.mark.parametrize(
    ("file_name", "corrupt", "message"),
    [
        (ARRAYS, lambda content: content[:-9], "checksum"),
        (ARRAYS, lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (ARRAYS, None, "arrays.safetensors is missing"),
        (MANIFEST, None, "not a model folder"),
        (MANIFEST, lambda content: content[:300], "not JSON"),
        (MANIFEST, lambda content: b"[1]", "damaged"),
        (MANIFEST, lambda content: b"\x80\x04cos\nsystem\n.", "damaged"),
        (MANIFEST, lambda content: content.replace(b'"high": 24', b'"high": 25'), "checksum"),
        (MANIFEST, lambda content: json.dumps({"format_version": FORMAT_VERSION + 1}).encode(), "Upgrade voxmood"),
    ],
)
def test_load_model_rejects_damaged_or_newer_model(model_directory, file_name, corrupt, message):
    path = model_directory / file_name
    path.write_bytes(corrupt(path.read_bytes())) if corrupt else path.unlink()
    with pytest.raises(UserError, match=message):
        load_model(model_directory)


def test_load_model_rejects_newer_node_version(model_directory):
    model = load_model(model_directory)[0]
    save_model(model_directory, replace(model, analysis_versions=model.analysis_versions | {"diarization": 99}))
    with pytest.raises(UserError, match=r"trained with version 99 of 'diarization'.* Score it with voxmood \d"):
        load_model(model_directory)


def test_load_model_rejects_node_version_that_is_no_longer_computed(released, monkeypatch):
    monkeypatch.setattr(Diarization, "older_versions", ())
    with pytest.raises(UserError, match=r"version 1 of 'diarization'.* Score it with voxmood 0\.3\.0, or train"):
        load_model(released / "models/default-scores")


def test_score_passes_stored_version_to_node(released, monkeypatch):
    versions, compute = [], Diarization.compute

    def record_version(node, analysis):
        versions.append(analysis.get_version(node))
        return compute(node, analysis)

    monkeypatch.setattr(Diarization, "compute", record_version)
    voxmood.load_model(released / "models/default-scores").score(released / "recordings/s10.flac")
    assert set(versions) == {1}
    versions.clear()
    voxmood.extract_features(released / "recordings/s10.flac")
    assert set(versions) == {2}


def test_training_records_version_of_every_scored_node(released, tmp_path, monkeypatch):
    monkeypatch.setattr(Diarization, "version", 2)
    arguments = prepare_options(tmp_path, write_small_sheet(tmp_path), STATISTICS_ONLY)
    run_in_process("run.sh", *arguments, "--stop-stage", 9, cwd=tmp_path)
    stored_versions = json.loads((tmp_path / "exp/model" / MANIFEST).read_text())["model"]["analysis_versions"]

    computed_versions, set_result = {}, RowAnalysis.set_result

    def record_node(analysis, node, result):
        computed_versions[node.name] = node.version
        set_result(analysis, node, result)

    monkeypatch.setattr(RowAnalysis, "set_result", record_node)
    voxmood.load_model(tmp_path / "exp/model").score(released / "recordings/interview.flac", interview=True)
    assert computed_versions["diarization"] == 2
    assert stored_versions == computed_versions
