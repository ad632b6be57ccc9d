"""The sharded stages after kills, manual reruns, dry runs, and another experiment on the same data directory."""

import shutil
from contextlib import chdir
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from helpers.in_process import get_error_in_process, run_in_process
from helpers.recipe import prepare_options, read_rows, write_rows
from helpers.released import FIXTURES
from voxmood.analysis import graph
from voxmood.errors import UnusableError, UserError
from voxmood.formats.kaldi.archives import read_array
from voxmood.formats.kaldi.tables import get_archive_path, read_table
from voxmood.jobs.job_array import JobArray
from voxmood.jobs.targets import BuildTarget
from voxmood.jobs.worker import rerun_tasks

IVECTORS = """\
inner_folds: 2
extractors: {iv: {num_gauss: 2, ivector_dim: 2, num_iters: 1}}
systems: {iv: {input: iv}}
"""
PROSODY = "inner_folds: 2\nvectors: {prosody: {kind: prosody}}\nsystems: {prosody: {input: prosody}}\n"


@pytest.fixture
def run_stages(tmp_path):
    shutil.copytree(FIXTURES / "recordings", tmp_path / "audio")
    sheet = write_rows(tmp_path / "sheet.csv", read_rows(tmp_path / "audio/ratings.csv"))

    def run_until_stage(stop_stage, *extra_arguments, configuration=IVECTORS, exp="exp", status=0):
        arguments = [
            *prepare_options(tmp_path, sheet, configuration, exp=exp),
            "--stop-stage",
            stop_stage,
            *extra_arguments,
        ]
        return run_in_process("run.sh", *arguments, cwd=tmp_path, status=status)

    return run_until_stage


def read_arrays(path):
    return {key: read_array(specifier) for key, specifier in read_table(path).items()}


def read_files(directory):
    return {path: path.read_bytes() if path.is_file() else None for path in directory.rglob("*")}


def rerun_job(directory, step_name):
    """Do what the first line of the log of the step's first job does."""
    (array_directory,) = (directory / "exp/.voxmood/jobs" / step_name).glob("*-1")
    with chdir(directory):
        rerun_tasks(JobArray(array_directory), "voxmood.commands.experiment_stage", "1")


def test_rerun_tasks_rejects_a_stale_dependency(tmp_path, run_stages):
    run_stages(3)
    run_stages(1, "--seed", 5)
    with pytest.raises(UserError, match="stage 2 must run first"):
        rerun_job(tmp_path, "train_ivector_extractor")


@pytest.mark.parametrize("damage", ["overwritten archive", "deleted cache"])
def test_rerun_tasks_recomputes_damaged_results(tmp_path, run_stages, damage):
    run_stages(1)
    table = tmp_path / "exp/data/features/mfcc/feats.scp"
    expected, archive = read_arrays(table), Path(get_archive_path(next(iter(read_table(table).values()))))
    if damage == "deleted cache":
        shutil.rmtree(archive.parent)
    else:
        archive.write_bytes(b"x" * 10**6)
    rerun_job(tmp_path, "make_mfcc")
    np.testing.assert_equal(read_arrays(table), expected)
    assert "To do" not in run_stages(1)


def test_stage_1_stops_if_a_row_with_features_becomes_unreadable(tmp_path, run_stages, monkeypatch):
    def fail_to_load(*_):
        raise UnusableError("cannot read it (Stale file handle)")

    run_stages(1)
    run_stages(0, configuration=PROSODY)
    with monkeypatch.context() as patch:
        patch.setattr(graph, "load_recording", fail_to_load)
        assert "can no longer be read" in get_error_in_process("steps/make_mfcc.sh", "--exp", "exp", cwd=tmp_path)
    run_stages(5, configuration=PROSODY)
    assert read_table(tmp_path / "exp/data/vectors/prosody/failed") == {}


def test_stage_0_updates_fit_features_that_another_experiment_recomputed(tmp_path, run_stages):
    run_stages(1, "--data", "data")
    table = tmp_path / "exp/fits/main/data/train/feats.scp"
    expected = read_arrays(table)
    run_stages(1, "--data", "data", exp="other")
    run_in_process("steps/make_mfcc.sh", "--exp", "other", "--force", "true", cwd=tmp_path)
    run_stages(0, "--data", "data")
    np.testing.assert_equal(read_arrays(table), expected)


def test_dry_run_writes_nothing(tmp_path, run_stages):
    run_stages(5, configuration=PROSODY)
    (tmp_path / "audio" / Path(read_rows(tmp_path / "sheet.csv")[0]["path"]).name).touch()
    before = read_files(tmp_path / "exp")
    output = run_stages(10, "--dry-run", "--set", "vectors.prosody={kind: statistics}", configuration=PROSODY)
    assert "To do: exp/data/vectors/prosody" in output
    assert read_files(tmp_path / "exp") == before


def test_stage_1_recovers_from_an_interruption_at_any_rename(tmp_path, run_stages, monkeypatch):
    class Interruption(BaseException):
        pass

    run_stages(1, exp="expected")
    run_stages(0)
    replace_file = Path.replace
    for limit in count(0, 3):  # each attempt starts from the state that the previous one left
        calls = count()

        def replace_until_limit(path, target, calls=calls, limit=limit):
            if next(calls) >= limit:
                raise Interruption
            return replace_file(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_until_limit)
            try:
                run_in_process("steps/make_mfcc.sh", "--exp", "exp", "--nj", 1, cwd=tmp_path)
                break
            except Interruption:
                continue
    assert limit > 12
    for name in ("data/features/mfcc/feats.scp", "fits/main/data/train/feats.scp"):
        np.testing.assert_equal(read_arrays(tmp_path / "exp" / name), read_arrays(tmp_path / "expected" / name))


@pytest.mark.parametrize(("input_count", "suffix"), [(3, ""), (7, ", and 4 more")])
def test_get_stale_reason_lists_at_most_three_changes(tmp_path, input_count, suffix):
    def make_target(value):
        target = BuildTarget()
        target.directory, target.stage = tmp_path, 1
        target.pin_inputs(dict.fromkeys("abcdefg"[:input_count], value))
        return target

    make_target(1).publish_files([])
    expected = "a changed from 1 to 2, b changed from 1 to 2, c changed from 1 to 2" + suffix
    assert make_target(2).get_stale_reason() == expected
