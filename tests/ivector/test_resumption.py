"""The i-vector stages in process: interruptions and the thread count must not change any bit of the results."""

from contextlib import suppress

import numpy as np
import pytest

from voxmood.analysis.options import FrameOptions
from voxmood.data.bags import Unit
from voxmood.formats.kaldi.archives import ArchiveWriter, read_matrix
from voxmood.formats.kaldi.tables import read_table, write_table
from voxmood.ivector.extractor import EXTRACTOR_FILE
from voxmood.ivector.options import ExtractorOptions, UbmOptions
from voxmood.jobs.targets import ExternalInput
from voxmood.stages import em
from voxmood.stages.extract_ivectors import IvectorsTarget
from voxmood.stages.train_ivector_extractor import ExtractorTarget, StatisticsTarget
from voxmood.stages.train_ubm import UbmTarget

UNITS = [Unit(f"u{index:02}", "", (f"u{index:02}",)) for index in range(30)]
ITERATION_COUNT = 3


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    directory, rng, table = tmp_path_factory.mktemp("features"), np.random.default_rng(0), {}
    with ArchiveWriter(directory / "feats.ark") as writer:
        for unit in UNITS:
            clusters = rng.integers(0, 4, (rng.integers(400, 500), 1))
            frames = rng.normal(2 * clusters * rng.normal(1, 0.2, 20)).astype(np.float32)
            table[unit.key] = f"{directory / 'feats.ark'}:{writer.write(unit.key, frames)}"
    write_table(directory / "feats.scp", table)
    return ExternalInput(directory, lambda: table)


def build_target(target, job_count):
    """Run every task of `target`, restarting a task whenever it raises InterruptedError."""
    target.staging_directory.mkdir(parents=True)
    for task in (task for tasks in target.list_rounds(job_count) for task in tasks):
        while True:
            with suppress(InterruptedError):
                task.run()
                break
    target.publish_files([])
    return target


def run_stages(directory, features, job_count=1):
    """Return the extractor file's bytes and the window i-vectors."""
    frames, options = FrameOptions(), ExtractorOptions(6, ITERATION_COUNT, window=2)
    ubm = UbmTarget(directory / "ubm", features, UNITS, frames, UbmOptions(8, ITERATION_COUNT))
    statistics = StatisticsTarget(directory / "statistics", features, ubm, frames, UNITS, options.window)
    extractor = ExtractorTarget(directory / "extractor", statistics, UNITS, options)
    for target in (ubm, statistics, extractor, IvectorsTarget(directory / "ivectors", statistics, extractor, True)):
        build_target(target, job_count)
    ivectors = [read_matrix(specifier) for specifier in read_table(directory / "ivectors/window_ivector.scp").values()]
    return (directory / "extractor" / EXTRACTOR_FILE).read_bytes(), np.concatenate(ivectors)


def test_em_resumes_with_identical_result_after_every_iteration(features, tmp_path, monkeypatch):
    expected, interruptions = run_stages(tmp_path / "uninterrupted", features), []

    def raise_interrupt():
        interruptions.append(InterruptedError())
        raise interruptions[-1]

    monkeypatch.setattr(em, "report_checkpoint", raise_interrupt)
    np.testing.assert_equal(run_stages(tmp_path / "resumed", features), expected)
    assert len(interruptions) == 2 * ITERATION_COUNT


def test_em_is_independent_of_thread_count(features, tmp_path, monkeypatch):
    expected = run_stages(tmp_path / "serial", features)
    monkeypatch.setattr(em.job, "threads", 3)
    np.testing.assert_equal(run_stages(tmp_path / "threaded", features), expected)
