"""A rerun of stages 1 and 5 costs only the recordings that changed, and equals a clean run."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import soundfile

from helpers.in_process import get_error_in_process, run_in_process
from helpers.recipe import prepare_options, read_rows, write_rows
from helpers.released import FIXTURES
from voxmood.analysis import graph
from voxmood.errors import UnusableError
from voxmood.formats.kaldi.archives import read_array
from voxmood.formats.kaldi.tables import read_table

CONFIGURATION = """\
inner_folds: 2
degraded_copies: 2
front_ends:
  mfcc: {cut_silence: true}
  whole: {}
extractors:
  iv: {num_gauss: 2, ivector_dim: 2, num_iters: 1}
vectors:
  prosody: {kind: prosody}
  statistics: {kind: statistics, front_end: whole}
  both: {join: [prosody, statistics]}
systems:
  both: {input: both, steadiness: 0.3}
  iv: {input: iv}
"""


@pytest.fixture
def rows(tmp_path):
    shutil.copytree(FIXTURES / "recordings", tmp_path / "audio")
    return read_rows(tmp_path / "audio/ratings.csv")


@pytest.fixture
def decode_counts(monkeypatch):
    counts, load_recording = Counter(), graph.load_recording

    def count_and_load(source, *arguments):
        counts[Path(source.location).name] += 1
        return load_recording(source, *arguments)

    monkeypatch.setattr(graph, "load_recording", count_and_load)
    return counts


def run_stages(directory, rows, stop_stage=5, exp="exp", job_count=1):
    arguments = prepare_options(directory, write_rows(directory / "sheet.csv", rows), CONFIGURATION, exp=exp)
    return run_in_process("run.sh", *arguments, "--stop-stage", stop_stage, "--nj", job_count, cwd=directory)


def read_arrays(exp):
    """Return every entry of every scp table that points into a cache, by table and key."""
    tables = [path for path in exp.rglob("*.scp") if path.name != "wav.scp"]
    return {(str(t.relative_to(exp)), key): read_array(value) for t in tables for key, value in read_table(t).items()}


def get_file_names(rows):
    return [Path(row["path"]).name for row in rows]


def test_stages_decode_each_recording_once_and_then_only_new_or_changed_ones(tmp_path, rows, decode_counts):
    old_rows, new_rows = rows[2:], rows[:2]
    run_stages(tmp_path, old_rows, stop_stage=1)
    assert decode_counts == Counter(get_file_names(old_rows))
    decode_counts.clear()
    run_stages(tmp_path, old_rows)
    assert decode_counts == Counter(get_file_names(row for row in old_rows if row["split"] == "train"))  # the copies

    decode_counts.clear()
    samples, rate = soundfile.read(rows[2]["path"])
    soundfile.write(rows[2]["path"], samples[rate // 10 :], rate)
    run_stages(tmp_path, rows)
    changed = [*new_rows, rows[2]]
    assert decode_counts == Counter(get_file_names(changed + [row for row in changed if row["split"] == "train"]))

    run_stages(tmp_path, rows, exp="clean", job_count=3)
    np.testing.assert_equal(read_arrays(tmp_path / "exp"), read_arrays(tmp_path / "clean"))


def test_archives_hold_each_array_once_and_none_of_a_removed_recording(tmp_path, rows):
    run_stages(tmp_path, rows)
    before = read_arrays(tmp_path / "exp/data")
    assert {table for table, _ in before} >= {"tracks/mfcc/analysis.scp", "copies/prosody/vector.scp"}
    run_stages(tmp_path, rows[1:])
    after = read_arrays(tmp_path / "exp/data")
    stored = b"".join(path.read_bytes() for path in (tmp_path / "exp/data").rglob("*.ark"))
    for (table, key), array in before.items():
        if table.endswith(("feats.scp", "analysis.scp")) or table.startswith(("vectors/statistics", "copies")):
            assert stored.count(array.tobytes()) == ((table, key) in after), (table, key)
    assert len(after) < len(before)


def test_rerun_retries_a_recording_that_was_unreadable(tmp_path, rows, monkeypatch):
    load_recording = graph.load_recording

    def fail_on_first_row(source, *arguments):
        if source.location == rows[0]["path"]:
            raise UnusableError("cannot read it (Stale file handle)")
        return load_recording(source, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(graph, "load_recording", fail_on_first_row)
        run_stages(tmp_path, rows[:-1])
    assert len(read_table(tmp_path / "exp/data/vectors/both/failed")) == 1
    run_stages(tmp_path, rows)
    assert read_table(tmp_path / "exp/data/vectors/both/failed") == {}
    assert len(read_table(tmp_path / "exp/data/copies/prosody/vector.scp")) == 2 * 9


def test_stage_5_stops_if_audio_becomes_unreadable_after_stage_1(tmp_path, rows, monkeypatch):
    run_stages(tmp_path, rows, stop_stage=1)

    def fail_to_load(*_):
        raise UnusableError("cannot read it (Stale file handle)")

    monkeypatch.setattr(graph, "load_recording", fail_to_load)
    assert "Stale file handle" in get_error_in_process("steps/make_vectors.sh", "--exp", "exp", cwd=tmp_path)


@pytest.mark.parametrize("content", [b"", b"x" * 10**6], ids=["truncated", "overwritten"])
def test_rerun_recomputes_only_a_damaged_archive(tmp_path, rows, decode_counts, content):
    run_stages(tmp_path, rows, stop_stage=1)
    expected = read_arrays(tmp_path / "exp")
    archives = [
        value.rpartition(":")[0] for value in read_table(tmp_path / "exp/data/features/mfcc/feats.scp").values()
    ]
    Path(archives[0]).write_bytes(content)
    decode_counts.clear()
    run_stages(tmp_path, rows, stop_stage=1)
    assert decode_counts.total() == archives.count(archives[0]) < len(rows)
    np.testing.assert_equal(read_arrays(tmp_path / "exp"), expected)


def test_force_discards_the_cache(tmp_path, rows, decode_counts):
    run_stages(tmp_path, rows, stop_stage=1)
    run_in_process("run.sh", "--exp", "exp", "--stage", 1, "--stop-stage", 1, cwd=tmp_path)
    assert decode_counts == Counter(2 * get_file_names(rows))
