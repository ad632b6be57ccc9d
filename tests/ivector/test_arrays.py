"""The torch backend, on CPU tensors and on a GPU if there is one, and the batched linear algebra."""

import numpy as np
import pytest
import torch

from voxmood.ivector.arrays import CPU, TorchBackend, compute_gram, compute_inverse_cholesky
from voxmood.ivector.gmm import Gmm, GmmScorer, initialise_gmm
from voxmood.ivector.statistics import StatisticsCollector
from voxmood.ivector.total_variability import IvectorSolver, initialise_variability

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
FRAMES = np.random.default_rng(0).normal(np.arange(3000)[:, None] // 500, 1, (3000, 6)).astype(np.float32)
UBM = initialise_gmm([FRAMES], 8, 0)
FULL_UBM = Gmm(UBM.weights, UBM.means, UBM.precisions[:, None] * np.eye(6) + 0.1)
EDGES = np.arange(0, 3001, 75)
SESSIONS = StatisticsCollector(UBM).collect_statistics(FRAMES, EDGES)[0]
MODEL = initialise_variability(UBM.means, UBM.precisions, [SESSIONS], 30, 0)


def compute_results(backend):
    solver = IvectorSolver(MODEL, UBM.means + 0.1, backend=backend)
    return [
        *vars(GmmScorer(UBM, backend=backend).accumulate_statistics(FRAMES)).values(),
        *StatisticsCollector(UBM, backend=backend).collect_statistics(FRAMES, EDGES),
        *StatisticsCollector(FULL_UBM, 3, 0.02, backend).collect_statistics(FRAMES, EDGES),
        *vars(solver.accumulate_statistics(SESSIONS)).values(),
        solver.extract_ivectors(SESSIONS),
    ]


@pytest.mark.parametrize("device", DEVICES)
def test_torch_backend_matches_numpy(device):
    for actual, expected in zip(compute_results(TorchBackend(device)), compute_results(CPU), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def test_torch_backend_keeps_all_operands_on_device():
    """torch's meta device stores no values but, like a GPU, rejects tensors from other devices."""

    class MetaBackend(TorchBackend):
        def to_numpy(self, values):
            assert values.is_meta
            return np.zeros(values.shape, np.float32)

    assert list(map(np.shape, compute_results(MetaBackend("meta")))) == list(map(np.shape, compute_results(CPU)))


@pytest.mark.parametrize("size", [1, 5, 14, 37, 100])
def test_compute_inverse_cholesky_matches_lapack_when_ill_conditioned(size):
    rng = np.random.default_rng(size)
    factors = rng.standard_normal((9, size, size)) * np.geomspace(0.1, 10, size)
    matrices, row = factors @ factors.mT + np.eye(size), rng.standard_normal((9, 1, size), np.float32)
    inverse_factors = compute_inverse_cholesky(matrices.astype(np.float32))
    np.testing.assert_allclose(inverse_factors, np.linalg.inv(np.linalg.cholesky(matrices)), atol=1e-3)
    np.testing.assert_allclose(
        np.tril(compute_gram(inverse_factors, row)), np.tril(np.linalg.inv(matrices) + row.mT @ row), atol=1e-3
    )
