import numpy as np
import pytest

from voxmood.numerics import compute_percentiles


@pytest.mark.parametrize("shape", [1, 2, 7, 100, (31, 4)])
def test_compute_percentiles_matches_numpy(shape):
    values, percents = np.random.default_rng(0).normal(size=shape), (0, 3, 20, 50, 95, 100)
    np.testing.assert_allclose(compute_percentiles(values, *percents), np.percentile(values, percents))
