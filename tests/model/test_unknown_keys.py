"""A stored key that the schema lacks is an error. Otherwise a renamed field would silently get its default."""

import hashlib
import json
import re

import numpy as np
import pytest
import safetensors.numpy

from helpers.released import unpack_archive
from voxmood.errors import UserError
from voxmood.experiment.experiment import load_experiment
from voxmood.model.directory import ARRAYS, MANIFEST, load_model
from voxmood.model.schema import Model
from voxmood.storage.serialization import load_object, rename_keys, save_object

UNKNOWN_KEY = "obsolete_field"
MODEL_PATHS = [
    "",
    "rating.scale",
    "front_ends.*.front_end.mfcc",
    "vectors.*.vector",
    "systems.*",
    "systems.*.predictors.*.*.learner",
    "systems.*.predictors.*.*.projection",
    "degradation_model.distortion_regressor.projection",
    "training_audio.*",
]


def add_unknown_key(data, path):
    """Add `UNKNOWN_KEY` to the object at the dotted `path` of the JSON `data`, where `*` is the last child."""
    for step in filter(None, path.split(".")):
        data = data[step] if step != "*" else list(data.values() if isinstance(data, dict) else data)[-1]
    data[UNKNOWN_KEY] = 1


@pytest.mark.parametrize("path", MODEL_PATHS)
def test_load_model_rejects_unknown_key(model_directory, path):
    manifest = json.loads((model_directory / MANIFEST).read_text())
    add_unknown_key(manifest["model"], path)
    content = json.dumps(manifest["model"]).encode() + (model_directory / ARRAYS).read_bytes()
    (model_directory / MANIFEST).write_text(json.dumps(manifest | {"sha256": hashlib.sha256(content).hexdigest()}))
    with pytest.raises(UserError, match=f"{re.escape(str(model_directory))} is damaged: .*unknown .*`{UNKNOWN_KEY}`"):
        load_model(model_directory)


def test_load_model_rejects_unknown_top_level_key(model_directory):
    manifest = json.loads((model_directory / MANIFEST).read_text())
    (model_directory / MANIFEST).write_text(json.dumps(manifest | {UNKNOWN_KEY: 1}))
    with pytest.raises(UserError, match=f"unknown key `{UNKNOWN_KEY}`"):
        load_model(model_directory)


@pytest.mark.parametrize("path", MODEL_PATHS)
def test_load_object_rejects_unknown_key(model_directory, tmp_path, path):
    object_path = tmp_path / "object.safetensors"
    save_object(object_path, load_model(model_directory)[0])
    assert load_object(Model, object_path).rating.name == "score"
    arrays = safetensors.numpy.load_file(object_path)
    data = json.loads(arrays["json"].tobytes())
    add_unknown_key(data, path)
    safetensors.numpy.save_file(arrays | {"json": np.frombuffer(json.dumps(data).encode(), np.uint8)}, object_path)
    with pytest.raises(UserError, match=rf"object\.safetensors is damaged .*unknown .*`{UNKNOWN_KEY}`"):
        load_object(Model, object_path)


@pytest.fixture(scope="module")
def experiment_json(tmp_path_factory):
    exp = unpack_archive("finished.tar.xz", tmp_path_factory.mktemp("finished"), "0.3.0") / "exp"
    return (exp / "experiment.json").read_text()


@pytest.mark.parametrize("path", ["", "settings", "config.general", "utterances.*.source", "bags.*.units.*", "fits.*"])
def test_load_experiment_rejects_unknown_key(experiment_json, tmp_path, path):
    data = json.loads(experiment_json)
    data["settings"]["exp"] = str(tmp_path)
    (tmp_path / "experiment.json").write_text(json.dumps(data))
    assert load_experiment(tmp_path).utterances
    add_unknown_key(data, path)
    (tmp_path / "experiment.json").write_text(json.dumps(data))
    with pytest.raises(UserError, match=rf"experiment\.json .*unknown .*`{UNKNOWN_KEY}`"):
        load_experiment(tmp_path)


def test_rename_keys_renames_only_at_path():
    data = {"old": 0, "systems": {"a": {"old": 1, "folds": [{"old": 2}, {"old": 3, "kept": 4}]}, "b": {"folds": []}}}
    rename_keys(data, "systems.*.folds.*", old="new")
    expected_systems = {"a": {"old": 1, "folds": [{"new": 2}, {"new": 3, "kept": 4}]}, "b": {"folds": []}}
    assert data == {"old": 0, "systems": expected_systems}
    rename_keys(data, "", old="new", systems="members")
    assert data == {"new": 0, "members": expected_systems}


def test_rename_keys_skips_missing_and_null_objects():
    data = {"a": {"gate": None}, "b": {}, "c": {"gate": {"other": 1}}, "d": {"gate": {"old": None}}}
    rename_keys(data, "*.gate", old="new")
    assert data == {"a": {"gate": None}, "b": {}, "c": {"gate": {"other": 1}}, "d": {"gate": {"new": None}}}
