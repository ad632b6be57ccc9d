import numpy as np
import pytest

from voxmood.evaluation.calibration import fit_calibration_curve
from voxmood.intervals import SpeakerSample


@pytest.mark.parametrize("is_binary", [False, True])
def test_fit_calibration_curve_band_covers_a_planted_curve_with_56_speakers(is_binary):
    rng, coverages = np.random.default_rng(0), []
    for _ in range(30):
        predicted = rng.uniform(0, 1, 56)
        truth = 0.2 + 0.6 * predicted**2
        observed = 1.0 * (rng.random(56) < truth) if is_binary else rng.normal(truth, 0.2)
        curve = fit_calibration_curve(SpeakerSample(range(56)), predicted, observed, np.ones(56), is_binary)
        expected = 0.2 + 0.6 * curve.predicted**2
        coverages.append((curve.low < expected) & (expected < curve.high))
    assert 0.9 < np.mean(coverages) < 0.99
    assert np.median(curve.high - curve.low) < (0.5 if is_binary else 0.25)
