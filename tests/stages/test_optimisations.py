"""The code paths that save time or memory on a large corpus give the same results as the simple ones."""

import numpy as np

from helpers.in_process import run_in_process
from helpers.lists import write_files
from helpers.recipe import prepare_options, read_rows
from voxmood.analysis.options import FrameOptions
from voxmood.data.bags import Unit
from voxmood.formats.kaldi.archives import ArchiveWriter, read_array
from voxmood.formats.kaldi.tables import read_table
from voxmood.ivector.extractor import load_extractor
from voxmood.ivector.options import ExtractorOptions, UbmOptions
from voxmood.jobs.targets import ExternalInput
from voxmood.learners import Ridge
from voxmood.learners.predictor import fit_regressor
from voxmood.learners.training_vectors import LazyMatrix, TrainingVectors
from voxmood.stages import em, feature_store
from voxmood.stages.train_ivector_extractor import ExtractorTarget, StatisticsTarget
from voxmood.stages.train_ubm import UbmTarget

ONE_VECTOR = "inner_folds: 2\nvectors: {v: {kind: KIND}}\nsystems: {v: {input: v}}\n"


def test_read_matrices_on_disk_trains_same_model_as_in_memory(tmp_path, monkeypatch):
    vectors, archive = np.random.default_rng(0).normal(size=(70, 4000)).astype(np.float32), tmp_path / "v.ark"
    keys = [f"{index:02}" for index in range(len(vectors))]
    with ArchiveWriter(archive) as writer:
        specifiers = {key: [f"{archive}:{writer.write(key, row)}"] for key, row in zip(keys, vectors, strict=True)}
    monkeypatch.setattr(feature_store, "MAX_IN_MEMORY_BYTES", 1000)
    matrices = feature_store.read_matrices(specifiers)
    assert isinstance(matrices, feature_store.ArchivedMatrices)
    actual, expected = (
        fit_regressor(Ridge(), TrainingVectors(matrix), vectors[:, 0], (-9, 9)).predict(matrix)
        for matrix in (LazyMatrix(matrices, list(matrices)), vectors)
    )
    np.testing.assert_array_equal(actual, expected)


def test_tracks_added_by_rerun_equal_tracks_computed_with_mfccs(sheet, tmp_path):
    def run_stages(exp, kind, stop_stage):
        arguments = prepare_options(tmp_path, sheet, ONE_VECTOR.replace("KIND", kind), exp=exp)
        run_in_process("run.sh", *arguments, "--stop-stage", stop_stage, cwd=tmp_path)

    run_stages("early", "prosody", stop_stage=1)
    run_stages("late", "statistics", stop_stage=5)
    assert [len(list(tmp_path.glob(f"{exp}/data/tracks/*/analysis.scp"))) for exp in ("early", "late")] == [1, 0]
    for exp in ("early", "late"):
        run_stages(exp, "prosody", stop_stage=5)
    tables = [read_table(tmp_path / exp / "data/vectors/v/vector.scp") for exp in ("early", "late")]
    early, late = ({key: read_array(specifier) for key, specifier in table.items()} for table in tables)
    assert len(early) == 30
    np.testing.assert_equal(early, late)


def build_target(target, job_count):
    target.staging_directory.mkdir(parents=True)
    for tasks in target.list_rounds(job_count):
        for task in tasks:
            task.run()
            task.run()  # as after a kill just before the task's marker file was written
    target.publish_files([])
    return target


def test_em_streamed_over_job_array_equals_em_in_memory(sheet, tmp_path, monkeypatch):
    wav_scp = "".join(f"{row['speaker']} {row['path']}\n" for row in read_rows(sheet))
    run_in_process("steps/make_mfcc.sh", write_files(tmp_path / "data", {"wav.scp": wav_scp}), cwd=tmp_path)
    store = feature_store.FeatureStore(tmp_path / "data")
    features = ExternalInput(store.directory, store.describe_contents)
    units, frame_options = [Unit(key, "", (key,)) for key in store.feats], FrameOptions()

    def train_extractor(directory, job_count, expected_round_counts):
        ubm = UbmTarget(directory / "ubm", features, units, frame_options, UbmOptions(8, ubm_iters=4))
        build_target(ubm, job_count)
        statistics = StatisticsTarget(directory / "stats", features, ubm, frame_options, units, 2)
        build_target(statistics, job_count)
        extractor = ExtractorTarget(directory / "extractor", statistics, units, ExtractorOptions(5, window=2))
        build_target(extractor, job_count)
        assert [len(target.list_rounds(job_count)) for target in (ubm, extractor)] == expected_round_counts
        return load_extractor(extractor.directory, frame_options)

    # Both runs must initialise from the same data.
    monkeypatch.setattr(em.EmTarget, "_read_sample", lambda self, mapper: list(self.read_batches(0, 1, mapper)))
    in_memory = train_extractor(tmp_path / "in_memory", 1, [1, 1])
    monkeypatch.setattr(em, "MAX_IN_MEMORY_BYTES", 20_000)
    streamed = train_extractor(tmp_path / "streamed", 3, [9, 11])
    np.testing.assert_allclose(in_memory.ubm.gmm.means, streamed.ubm.gmm.means, atol=1e-3)
    np.testing.assert_allclose(in_memory.variability.loadings, streamed.variability.loadings, atol=1e-2)
