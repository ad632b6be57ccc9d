"""The four standalone i-vector steps on a Kaldi data directory, compared with Kaldi if it is on PATH."""

import shutil
import subprocess
from functools import partial

import numpy as np
import pytest

from helpers.in_process import get_error_in_process, run_in_process
from helpers.lists import write_files
from helpers.recipe import get_error_message, read_metric, read_rows, read_tsv, run_script
from voxmood.formats.kaldi.archives import read_matrix
from voxmood.formats.kaldi.tables import read_table
from voxmood.formats.vector_tables import read_vectors

STEPS = [
    ["steps/make_mfcc.sh", "data"],
    ["steps/train_ubm.sh", "data", 8, "ubm"],
    ["steps/train_ivector_extractor.sh", "--ivector-dim", 5, "ubm", "data", "extractor"],
    ["steps/extract_ivectors.sh", "--windows", "true", "extractor", "data", "ivectors"],
]

needs_kaldi = pytest.mark.skipif(not shutil.which("ivector-extract"), reason="Kaldi is not on PATH")


def write_data_directory(directory, rows):
    columns = {"wav.scp": "path", "utt2spk": "speaker", "utt2score": "score", "utt2split": "split"}
    tables = {name: "".join(f"{row['speaker']}-a {row[column]}\n" for row in rows) for name, column in columns.items()}
    return write_files(directory, tables)


def run_steps(runner, directory, job_count):
    """Run the four steps on `directory`/data with `runner`: in process or through the shell."""
    for script, *arguments in STEPS:
        runner(script, "--nj", job_count, *arguments, cwd=directory)


def read_ivectors(path):
    return np.array([vector for _, vector in sorted(read_vectors(path).items())])


@pytest.fixture(scope="module")
def study(sheet, tmp_path_factory):
    study = tmp_path_factory.mktemp("steps")
    write_data_directory(study / "data", read_rows(sheet))
    run_steps(run_in_process, study, job_count=1)
    return study


def test_steps_give_same_ivectors_for_any_row_order_and_job_count(study, sheet, tmp_path):
    write_data_directory(tmp_path / "data", read_rows(sheet)[::-1])
    run_steps(run_script, tmp_path, job_count=3)
    expected = read_ivectors(study / "ivectors/ivector.scp")
    np.testing.assert_allclose(read_ivectors(tmp_path / "ivectors/ivector.scp"), expected, atol=1e-4)
    write_data_directory(tmp_path / "few", read_rows(sheet)[:2])
    run_script("steps/make_mfcc.sh", "--nj", 50, "few", cwd=tmp_path)
    run_script("steps/extract_ivectors.sh", "--nj", 50, "extractor", "few", "two", cwd=tmp_path)
    assert len(list((tmp_path / "few/log").iterdir())) == 2
    np.testing.assert_allclose(read_ivectors(tmp_path / "two/ivector.scp"), expected[:2], atol=1e-4)
    assert read_matrix(read_table(tmp_path / "ivectors/window_ivector.scp")["s001-a"]).shape[1] == 5


def test_steps_report_missing_or_mismatched_inputs(study, sheet, tmp_path):
    write_data_directory(tmp_path / "data", read_rows(sheet)[:3])
    get_error = partial(get_error_in_process, cwd=tmp_path)
    assert "Run steps/make_mfcc.sh" in get_error("steps/train_ubm.sh", "data", 8, "ubm")
    assert "Run steps/train_ubm.sh" in get_error("steps/train_ivector_extractor.sh", "ubm", "data", "e")
    (tmp_path / "mfcc.conf").write_text("--num-ceps=20\n")
    run_in_process("steps/make_mfcc.sh", "--mfcc-config", "mfcc.conf", "data", cwd=tmp_path)
    assert "different options" in get_error("steps/extract_ivectors.sh", study / "extractor", "data", "i")
    assert "output of stage 1" in get_error("steps/train_ubm.sh", "data", 2, "data")
    assert "Set it to" in get_error_message("steps/train_ubm.sh", "data", 512, "ubm", cwd=tmp_path)


def test_make_mfcc_lists_failed_pipe_command_and_backs_up_external_features(sheet, tmp_path):
    path = read_rows(sheet)[0]["path"]
    write_files(
        tmp_path / "data", {"wav.scp": f"a cat {path} |\nb exit 7 |\n", "feats.scp": "a old.ark:3\nb old.ark:9\n"}
    )
    assert "1 of 2 utterances can't be used" in run_in_process("steps/make_mfcc.sh", "data", cwd=tmp_path)
    assert "exit 7" in read_table(tmp_path / "data/failed")["b"]
    assert "old.ark" in (tmp_path / "data/.backup/feats.scp").read_text()


def test_run_trains_on_external_features_extractor_and_embeddings(study, tmp_path):
    run_script("steps/export_extractor.sh", study / "extractor", "kaldi", cwd=tmp_path)
    shutil.copytree(study / "data", tmp_path / "data", ignore=shutil.ignore_patterns("wav.scp", ".*"))
    (tmp_path / "conf.yaml").write_text(
        "front_ends: {external: {existing: true}}\n"
        "extractors: {iv: {import_from: kaldi}}\n"
        f"vectors: {{embedding: {{path: {study / 'ivectors/ivector.scp'}}}}}\n"
        "systems: {imported: {input: iv, pca: 5}, embedded: {input: embedding, pca: 5}}\n"
        "final: imported\n"
    )
    corpus_options = ["--corpus", "kaldi", "--source", "data", "--target", "score"]
    run_in_process("run.sh", *corpus_options, "--conf", "conf.yaml", "--exp", "exp", cwd=tmp_path)
    exp = tmp_path / "exp"
    assert read_metric(exp, "imported", "rmse") == pytest.approx(read_metric(exp, "embedded", "rmse"), rel=0.03)
    run_in_process("steps/score.sh", "exp/model", "data", "out", cwd=tmp_path)
    assert read_metric(tmp_path / "out", "final", "rmse") == pytest.approx(read_metric(exp, "final", "rmse"), abs=1e-3)
    assert len(read_tsv(tmp_path / "out/scores.tsv")) == 30


@needs_kaldi
def test_extract_ivectors_matches_kaldi_with_kaldi_trained_extractor(study, tmp_path):
    (tmp_path / "delta_opts").write_text("--delta-window=3 --delta-order=2\n")
    script = f"""
        add-deltas $(cat delta_opts) scp:{study}/data/feats.scp ark:- |
          apply-cmvn-sliding --center=true --cmn-window=300 ark:- ark:- |
          select-voiced-frames ark:- scp:{study}/data/vad.scp ark:feats
        gmm-global-init-from-feats --num-gauss=32 --num-iters=5 ark:feats final.dubm
        gmm-global-get-post --n=20 --min-post=0.025 final.dubm ark:feats ark:post
        ivector-extractor-init --ivector-dim=8 --use-weights=false "gmm-global-to-fgmm final.dubm -|" 0.ie
        ivector-extractor-acc-stats 0.ie ark:feats ark:post sums
        ivector-extractor-est 0.ie sums final.ie
        ivector-extract final.ie ark:feats ark:post ark:kaldi.ark
    """
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, check=True, capture_output=True)
    run_in_process("steps/extract_ivectors.sh", ".", study / "data", "ivectors", cwd=tmp_path)
    copy_command = ["copy-vector", "scp:ivectors/ivector.scp", "ark:copied.ark"]
    subprocess.run(copy_command, cwd=tmp_path, check=True, capture_output=True)
    actual, expected = read_ivectors(tmp_path / "copied.ark"), read_ivectors(tmp_path / "kaldi.ark")
    cosines = np.vecdot(actual, expected) / np.linalg.norm(actual, axis=1) / np.linalg.norm(expected, axis=1)
    assert cosines.min() > 0.9999
