"""Models that released versions wrote give the scores that those versions recorded."""

from collections import defaultdict
from functools import cache

import pytest

import voxmood
from helpers.in_process import run_in_process
from helpers.recipe import read_tsv
from helpers.released import VERSIONS, correct_clipping, read_records, unpack_archive
from helpers.tables import assert_rows_match

# In points of a scale from 0 to 24, or in probability.
TOLERANCES = {"0.2.0": {"scores": 0.01, "classes": 0.002}, "0.3.0": {"scores": 0.001, "classes": 0.0002}}
# Whisper multiplies in bfloat16 on some processors and in float32 on others.
WHISPER_TOLERANCES = {"scores": 0.4, "classes": 0.03}

MODELS_WITH_ENCODERS = ("scores", "classes")
PATH_OPTIONS = ("video", "turns", "interviewer_voices")
VALUE_OPTIONS = ("channel", "interview", "patient", "covariates")


def group_score_records():
    """Return the lines of every scores.jsonl, by (version, model name, system)."""
    records = defaultdict(list)
    for version in VERSIONS:
        for record in read_records(version, "scores.jsonl"):
            records[version, record["model"], record["system"]].append(record)
    return records


SCORE_RECORDS = group_score_records()
TABLE_RECORDS = [
    pytest.param(version, call, id=f"{version}-{call['name']}")
    for version in VERSIONS
    for call in read_records(version, "tables.jsonl")
]


@pytest.fixture(scope="module")
def unpack_models(tmp_path_factory):
    """A function that returns the directory with a version's models, which it extracts once."""
    return cache(lambda version: unpack_archive("models.tar.xz", tmp_path_factory.mktemp("released"), version))


def get_task(model_name):
    return "classes" if model_name.endswith("classes") else "scores"


def score_recording(model, record, recordings_directory):
    """Repeat the call of `ScoringModel.score` that `record`, a line of scores.jsonl, describes."""
    options = {name: record[name] for name in VALUE_OPTIONS if name in record}
    options |= {name: recordings_directory / record[name] for name in PATH_OPTIONS if record.get(name)}
    return model.score(recordings_directory / record["audio"], **options)


@pytest.mark.parametrize(("version", "model_name", "system"), SCORE_RECORDS)
def test_load_model_reproduces_recorded_scores(version, model_name, system, unpack_models):
    root, task = unpack_models(version), get_task(model_name)
    encoders = {path.name: str(path) for path in (root / "encoders").iterdir() if model_name in MODELS_WITH_ENCODERS}
    model = voxmood.load_model(root / "models" / model_name, system, encoders=encoders)
    tolerance = (WHISPER_TOLERANCES if system == "whisper" else TOLERANCES[version])[task]
    for expected in SCORE_RECORDS[version, model_name, system]:
        score = score_recording(model, expected, root / "recordings")
        assert dict(score.probabilities) == pytest.approx(expected["probabilities"], abs=tolerance), expected
        assert list(score.interval or []) == pytest.approx(expected["interval"] or [], abs=tolerance), expected
        expected_flags = {*expected["flags"], *["clipped"] * (expected["audio"] == "clipped.flac")}  # 0.3.0 missed some
        assert sorted(score.flags) == sorted(expected_flags), expected
        if task == "scores":
            assert score.prediction == pytest.approx(expected["prediction"], abs=tolerance), expected
        if system != "whisper":  # its label may change within its tolerance
            assert score.label == expected["label"], expected


@pytest.mark.parametrize(("version", "call"), TABLE_RECORDS)
def test_score_script_reproduces_recorded_tables(version, call, unpack_models, tmp_path):
    root = unpack_models(version)
    run_in_process("steps/score.sh", "--nj", 1, *call["arguments"], tmp_path, cwd=root, status=call["status"])
    tolerance = TOLERANCES[version][get_task(call["arguments"][-2])]
    for table_name, expected_rows in call["tables"].items():
        # The wording of a failure status may change, so only success or failure is compared.
        rows = read_tsv(tmp_path / table_name)
        assert [row.get("status") == "ok" for row in rows] == [row.get("status") == "ok" for row in expected_rows]
        expected_cells = [{name: cell for name, cell in row.items() if name != "status"} for row in expected_rows]
        if version == "0.3.0":
            expected_cells = list(map(correct_clipping, expected_cells))
        assert_rows_match(rows, expected_cells, tolerance)
