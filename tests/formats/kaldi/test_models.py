import shutil
import subprocess
from dataclasses import replace

import kaldi_native_io
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from voxmood.errors import UserError
from voxmood.formats.kaldi.models import (
    KaldiExtractor,
    KaldiGmm,
    read_delta_opts,
    read_extractor,
    read_gmm,
    write_extractor,
    write_gmm,
)

needs_kaldi = pytest.mark.skipif(not shutil.which("ivector-extract"), reason="needs Kaldi's programs on PATH")
both_covariance_types = pytest.mark.parametrize("full", [False, True])

TEXT_GMM = """<DiagGMM>
<WEIGHTS>  [ 0.25 0.75 ]
<MEANS_INVVARS>  [
  2 -4
  3 1e1 ]
<INV_VARS>  [
  2 4
  1 5 ]
</DiagGMM>
"""
TEXT_EXTRACTOR = """<IvectorExtractor> <w>  [ ]
<w_vec>  [ 1 ]
<M> 1  [
  0.1 2
  0.3 4 ]
<SigmaInv> [
2
-1 3 ]
<IvectorOffset> 10 </IvectorExtractor> """


def make_models(full, seed=0, count=4, dim=5, rank=3):
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(count, dim, 2 * dim))
    precisions = factors @ factors.transpose(0, 2, 1) / dim if full else rng.uniform(0.5, 2, (count, dim))
    gmm = KaldiGmm(rng.dirichlet(np.full(count, 5)), 5 * rng.normal(size=(count, dim)), precisions)
    return gmm, KaldiExtractor(gmm.means, rng.normal(size=(count, dim, rank)), precisions)


def to_full_precisions(precisions):
    return precisions if precisions.ndim == 3 else np.array([np.diag(row) for row in precisions])


def compute_weighted_log_densities(gmm, features):
    return [
        np.log(weight) + multivariate_normal(mean, np.linalg.inv(precision)).logpdf(features)
        for weight, mean, precision in zip(gmm.weights, gmm.means, to_full_precisions(gmm.precisions), strict=True)
    ]


def assert_same_gmm(actual, expected):
    for name in ("weights", "means", "precisions"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-4, atol=1e-4)


def run_kaldi(directory, command):
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)


def read_vectors(path):
    return np.array([line.split()[2:-1] for line in path.read_text().splitlines()], float)


def write_utterances(directory, extractor, count=40, frame_count=60):
    """Sample frames from `extractor`, and write them with one-hot posteriors for their true components."""
    rng, utterances = np.random.default_rng(1), []
    with (
        kaldi_native_io.FloatMatrixWriter(f"ark:{directory}/feats") as writer,
        (directory / "post").open("w") as posterior_file,
    ):
        for key in range(100, 100 + count):
            means = extractor.means + extractor.loadings @ rng.normal(size=extractor.loadings.shape[2])
            components = rng.integers(len(means), size=frame_count)
            features = (means[components] + rng.normal(size=(frame_count, means.shape[1]))).astype(np.float32)
            writer.write(str(key), features)
            print(key, *(f"[ {component} 1 ]" for component in components), file=posterior_file)
            utterances.append((features, components))
    return utterances


def compute_ivector(extractor, features, components):
    loadings, precisions = extractor.loadings[components], to_full_precisions(extractor.precisions)[components]
    precision = np.eye(loadings.shape[2]) + np.einsum("tdr,tde,tes->rs", loadings, precisions, loadings)
    linear = np.einsum("tdr,tde,te->r", loadings, precisions, features - extractor.means[components])
    return np.linalg.solve(precision, linear)


@both_covariance_types
@pytest.mark.parametrize("seed", range(5))
def test_models_round_trip(tmp_path, full, seed):
    gmm, extractor = make_models(full, seed, *np.random.default_rng(seed).integers(1, 7, 3))
    write_gmm(tmp_path / "ubm", gmm)
    assert_same_gmm(read_gmm(tmp_path / "ubm"), gmm)
    write_extractor(tmp_path / "ie", extractor, gmm.weights)
    actual = read_extractor(tmp_path / "ie")
    np.testing.assert_allclose(actual.means, extractor.means, rtol=1e-12)
    np.testing.assert_array_equal(actual.loadings[:, :, 1:], extractor.loadings)
    np.testing.assert_allclose(actual.precisions, to_full_precisions(extractor.precisions), rtol=1e-12)


def test_gmm_round_trips_zero_weight_component(tmp_path):
    gmm = KaldiGmm(np.array([0.0, 1.0]), np.ones((2, 3)), np.ones((2, 3)))
    write_gmm(tmp_path / "ubm", gmm)
    assert_same_gmm(read_gmm(tmp_path / "ubm"), gmm)


def test_readers_parse_text_models(tmp_path):
    (tmp_path / "ubm").write_text(TEXT_GMM, newline="\r\n")
    assert_same_gmm(read_gmm(tmp_path / "ubm"), KaldiGmm([0.25, 0.75], [[1, -1], [3, 2]], [[2, 4], [1, 5]]))
    (tmp_path / "ie").write_text(TEXT_EXTRACTOR)
    extractor = read_extractor(tmp_path / "ie")
    np.testing.assert_allclose(extractor.means, [[1, 3]])
    np.testing.assert_array_equal(extractor.loadings, [[[0.1, 2], [0.3, 4]]])
    np.testing.assert_array_equal(extractor.precisions, [[[2, -1], [-1, 3]]])


@pytest.mark.parametrize(
    ("read_model", "text", "message"),
    [
        (read_gmm, TEXT_EXTRACTOR, "not a Kaldi GMM"),
        (read_extractor, TEXT_GMM, "not a Kaldi i-vector extractor"),
        (read_gmm, TEXT_GMM.replace("1 5", "1 -5"), "not positive"),
        (read_gmm, TEXT_GMM.replace("1 5", "1"), "differ in length"),
        (read_gmm, TEXT_GMM.replace("0.25", ""), "1 weights and means of shape"),
        (read_gmm, TEXT_GMM.replace("0.25", "-1"), "not probabilities"),
        (read_gmm, TEXT_GMM.replace("1e1", "nan"), "NaN"),
        (read_gmm, TEXT_GMM.replace("1e1", "inf"), "infinite"),
        (read_gmm, TEXT_GMM.replace("1e1", "ten"), "not a number"),
        (read_extractor, TEXT_EXTRACTOR.replace("-1 3", "-9 3"), "positive definite"),
        (read_extractor, TEXT_EXTRACTOR.replace("[ ]", "[\n 1 2 ]"), "--use-weights false"),
        (read_extractor, None, "cannot read"),
        (read_delta_opts, "--delta-window=0", "cannot use"),
        (read_delta_opts, "--truncate=13", "cannot use"),
    ],
)
def test_readers_report_path_and_cause_of_invalid_model(tmp_path, read_model, text, message):
    if text:
        (tmp_path / "model").write_text(text)
    with pytest.raises(UserError, match=message) as error:
        read_model(tmp_path / "model")
    assert str(tmp_path / "model") in str(error.value)


@both_covariance_types
def test_readers_reject_truncation_and_handle_corrupt_bytes(tmp_path, full):
    gmm, extractor = make_models(full, count=2, dim=2, rank=1)
    path, rng = tmp_path / "model", np.random.default_rng(0)
    write_gmm(tmp_path / "ubm", gmm)
    write_extractor(tmp_path / "ie", extractor, gmm.weights)
    for read_model, content in [
        (read_gmm, (tmp_path / "ubm").read_bytes()),
        (read_extractor, (tmp_path / "ie").read_bytes()),
        (read_gmm, TEXT_GMM.encode()),
        (read_extractor, TEXT_EXTRACTOR.encode()),
    ]:
        for offset in range(len(content) - 1):
            path.write_bytes(content[:offset])
            with pytest.raises(UserError):
                read_model(path)
            path.write_bytes(content[:offset] + rng.bytes(1) + content[offset + 1 :])
            try:
                assert np.isfinite(read_model(path).means).all()
            except UserError as error:
                assert str(path) in str(error)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("--delta-window=3 --delta-order=1\n", (1, 3)), ("\n", (2, 2)), ("--delta-order=0 # none\r\n", (0, 2))],
)
def test_read_delta_opts_parses_order_and_window(tmp_path, text, expected):
    (tmp_path / "delta_opts").write_text(text)
    assert read_delta_opts(tmp_path / "delta_opts") == expected


@needs_kaldi
def test_write_gmm_matches_kaldi_likelihoods_and_conversions(tmp_path):
    gmm, extractor = make_models(full=False)
    ((features, _),) = write_utterances(tmp_path, extractor, count=1)
    write_gmm(tmp_path / "ubm", gmm)
    run_kaldi(tmp_path, "gmm-global-get-frame-likes ubm ark:feats ark,t:likes")
    densities = compute_weighted_log_densities(gmm, features)
    np.testing.assert_allclose(read_vectors(tmp_path / "likes")[0], logsumexp(densities, axis=0), atol=1e-3)
    for binary in ("false", "true"):
        run_kaldi(tmp_path, f"gmm-global-copy --binary={binary} ubm copy")
        assert_same_gmm(read_gmm(tmp_path / "copy"), gmm)
        run_kaldi(tmp_path, f"gmm-global-to-fgmm --binary={binary} ubm full")
        assert_same_gmm(read_gmm(tmp_path / "full"), replace(gmm, precisions=to_full_precisions(gmm.precisions)))


@needs_kaldi
def test_write_gmm_output_initialises_kaldi_extractor(tmp_path):
    gmm, _ = make_models(full=True)
    write_gmm(tmp_path / "ubm", gmm)
    run_kaldi(tmp_path, "ivector-extractor-init --ivector-dim=4 --use-weights=false ubm ie")
    extractor = read_extractor(tmp_path / "ie")
    assert_same_gmm(KaldiGmm(gmm.weights, extractor.means, extractor.precisions), gmm)


@both_covariance_types
def test_write_gmm_stores_weighted_log_densities_at_zero(tmp_path, full):
    gmm, _ = make_models(full)
    write_gmm(tmp_path / "ubm", gmm)
    constants = np.fromfile(tmp_path / "ubm", "<f4", 4, offset=len(b"\0B<DiagGMM> <GCONSTS> FV ") + 5)
    np.testing.assert_allclose(constants, compute_weighted_log_densities(gmm, np.zeros(5)), rtol=1e-6)


@needs_kaldi
@both_covariance_types
def test_write_extractor_matches_kaldi_ivectors(tmp_path, full):
    gmm, extractor = make_models(full)
    utterances = write_utterances(tmp_path, extractor)
    write_extractor(tmp_path / "ie", extractor, gmm.weights)
    run_kaldi(tmp_path, "ivector-extract ie ark:feats ark:post ark,t:ivectors")
    expected = [compute_ivector(extractor, *utterance) for utterance in utterances]
    np.testing.assert_allclose(read_vectors(tmp_path / "ivectors")[:, 1:], expected, atol=1e-5)


@needs_kaldi
@pytest.mark.parametrize("binary", ["true", "false"])
def test_read_extractor_matches_kaldi_ivectors(tmp_path, binary):
    gmm, true_extractor = make_models(full=True)
    utterances = write_utterances(tmp_path, true_extractor)
    write_gmm(tmp_path / "ubm", gmm)
    run_kaldi(tmp_path, "ivector-extractor-init --ivector-dim=4 --use-weights=false ubm ie")
    for _ in range(2):
        run_kaldi(tmp_path, "ivector-extractor-acc-stats ie ark:feats ark:post stats")
        run_kaldi(tmp_path, f"ivector-extractor-est --binary={binary} ie stats ie")
    run_kaldi(tmp_path, "ivector-extract ie ark:feats ark:post ark,t:ivectors")
    extractor = read_extractor(tmp_path / "ie")
    actual = [compute_ivector(extractor, *utterance) for utterance in utterances]
    np.testing.assert_allclose(actual, read_vectors(tmp_path / "ivectors"), atol=1e-5)

    run_kaldi(tmp_path, f"ivector-extractor-init --binary={binary} --ivector-dim=4 --use-weights=true ubm ie")
    with pytest.raises(UserError, match="--use-weights false"):
        read_extractor(tmp_path / "ie")
