import numpy as np
import pytest
from scipy import linalg, ndimage, stats

from helpers import audio
from voxmood.analysis.frames import add_deltas
from voxmood.analysis.front_end import compute_features
from voxmood.analysis.mfcc import compute_mfcc
from voxmood.analysis.options import FrontEnd, MfccOptions
from voxmood.analysis.pitch import measure_tracks
from voxmood.audio.augmentation import apply_degradation
from voxmood.vectors.contours import compute_contours
from voxmood.vectors.temporal_derivatives import (
    FILTERS,
    MAX_FRAMES,
    compute_derivatives,
    compute_functionals,
    compute_log_correlations,
)
from voxmood.vectors.texture import compute_steady_texture, compute_texture

OPTIONS = MfccOptions(frame_shift=15, num_mel_bins=20, num_ceps=20, dither=0)


def test_compute_derivatives_matches_scipy_up_to_scale():
    tracks = np.random.default_rng(0).standard_normal((700, 2)).cumsum(axis=0)
    mask = np.arange(700) % 3 > 0
    actual = compute_derivatives(tracks, mask, 0.01)
    for index, (seconds, order) in enumerate(FILTERS):
        expected = ndimage.gaussian_filter1d(
            tracks - tracks.mean(0), 100 * seconds, 0, order, mode="nearest", truncate=6
        )
        assert np.corrcoef(actual[:, index, 0], expected[mask, 0])[0, 1] > 0.98, (seconds, order)


def test_compute_functionals_matches_scipy():
    values = np.random.default_rng(1).gamma([1, 3, 30], 2, (5000, 3)).astype(np.float32)
    scales, shapes = compute_functionals(values)
    np.testing.assert_allclose(scales, [*values.mean(axis=0), *np.log(values.std(axis=0))], atol=2e-3)
    flatness, skew, mean_sign = shapes.reshape(3, 3)
    np.testing.assert_allclose(np.exp(flatness), np.abs(stats.zscore(values)).mean(axis=0), atol=3e-3)
    np.testing.assert_allclose(np.sinh(skew), stats.skew(values), atol=5e-3)
    np.testing.assert_allclose((1 + mean_sign) / 2, (values > values.mean(axis=0)).mean(axis=0), atol=0.02)


def test_compute_log_correlations_matches_scipy():
    rng = np.random.default_rng(2)
    tracks = rng.standard_normal((300, 3)) @ rng.standard_normal((3, 3))
    expected = linalg.logm(0.9 * np.corrcoef(add_deltas(tracks, 1).T) + 0.1 * np.eye(6))[np.triu_indices(6, 1)]
    np.testing.assert_allclose(compute_log_correlations(tracks, np.ones(300, bool)), expected, atol=2e-3)


def test_compute_texture_distinguishes_time_reversal_by_shape_but_not_scale():
    time = np.arange(8 * 16000) / 16000
    bursts = (audio.make_noise(8) * np.exp(-10 * (time % 0.25))).astype(np.float32)
    forward, backward = (compute_texture([compute_mfcc(sound, OPTIONS)], 0.015) for sound in (bursts, bursts[::-1]))
    deviations = [blocks[0].reshape(2, len(FILTERS), -1)[1, 1, :10] for blocks in (forward, backward)]
    skews = [blocks[1].reshape(3, len(FILTERS), -1)[1, 1, :10] for blocks in (forward, backward)]
    np.testing.assert_allclose(*deviations, atol=0.1)
    assert skews[0].min() > 0.5
    assert skews[1].max() < -0.5


def test_compute_steady_texture_is_more_robust_to_telephone_line():
    def measure_relative_shift(compute_blocks):
        """Return the distance that a telephone line causes, relative to the distance between two voices."""
        sounds = [
            audio.make_speech(8),
            apply_degradation(audio.make_speech(8), audio.RATE, "phone"),
            audio.make_speech(8, seed=1),
        ]
        clean, phone, other = (
            np.concatenate(compute_blocks([compute_mfcc(sound, OPTIONS)], 0.015)) for sound in sounds
        )
        return np.linalg.norm(phone - clean) / np.linalg.norm(other - clean)

    assert measure_relative_shift(compute_steady_texture) < measure_relative_shift(compute_texture) / 2


def test_compute_derivatives_subsamples_long_input_evenly():
    ramp = np.linspace(0, 1, 100_000)[:, None]
    actual = compute_derivatives(ramp, np.ones(len(ramp), bool), 0.01)[:, 0, 0]
    np.testing.assert_allclose(actual, np.linspace(0, 1, MAX_FRAMES), atol=1e-4)


def test_texture_and_contours_are_invariant_to_duration_and_gain():
    def compute_blocks(copies, gain):
        samples = (gain * audio.make_speech(4)).astype(np.float32)
        mfcc = compute_features(samples, FrontEnd(OPTIONS)).mfcc
        return compute_texture([mfcc] * copies, 0.015) + compute_contours([measure_tracks(samples)] * copies)

    for short, long in zip(compute_blocks(8, 1), compute_blocks(40, 0.02), strict=True):
        assert np.abs(short - long).mean() < 0.03 * np.abs(short).mean()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("frames", [1, 2, 40])
@pytest.mark.parametrize("cepstra", [1, 13, 40])
def test_texture_and_contours_are_finite_for_any_shape(frames, cepstra):
    mfcc = np.random.default_rng(0).normal(0, 300, (frames, cepstra)).astype(np.float32)
    unvoiced = measure_tracks(audio.make_noise(1)[: 200 * frames].astype(np.float32))
    blocks = compute_texture([mfcc], 0.03) + compute_steady_texture([mfcc], 0.03) + compute_contours([unvoiced])
    assert np.isfinite(np.concatenate(blocks)).all()
