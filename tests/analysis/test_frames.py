import numpy as np
import pytest

from voxmood.analysis import frames as frames_module
from voxmood.analysis.frames import add_deltas, prepare_frames, subtract_sliding_mean
from voxmood.analysis.options import FrameOptions, VadOptions
from voxmood.audio.voice_activity import compute_energy_vad
from voxmood.errors import UserError


def test_add_deltas_gives_derivatives_of_parabola():
    time = np.arange(30.0)
    actual = add_deltas((time**2)[:, None], 2, 3)
    np.testing.assert_allclose(actual[6:-6], np.stack([time**2, 2 * time, 2 + 0 * time], 1)[6:-6], atol=1e-4)


def test_add_deltas_replicates_edge_frames():
    # The kernels are [-1 0 1] / 2 and [1 0 -2 0 1] / 4, on 0 0 (0 4 12) 12 12.
    assert add_deltas(np.array([[0.0], [4], [12]]), 2, 1).tolist() == [[0, 2, 3], [4, 6, 1], [12, 4, -3]]


def test_subtract_sliding_mean_shifts_window_inwards_at_edges():
    ramp = np.arange(6, dtype=np.float32)[:, None]
    assert subtract_sliding_mean(ramp, 4).ravel().tolist() == [-1.5, -0.5, 0.5, 0.5, 0.5, 1.5]
    assert subtract_sliding_mean(ramp, 300).ravel().tolist() == [-2.5, -1.5, -0.5, 0.5, 1.5, 2.5]


@pytest.mark.parametrize("seed", range(40))
def test_prepare_frames_is_independent_of_block_size_and_separates_utterances(seed, monkeypatch):
    monkeypatch.setattr(frames_module, "_BLOCK_FRAMES", 7)
    rng = np.random.default_rng(seed)
    mfcc = rng.normal(5, 10, (rng.choice([0, 1, 5, rng.integers(400)], p=[0.1, 0.1, 0.1, 0.7]), 4))
    voiced = rng.random(len(mfcc)) < 0.6
    order, window, first = (int(value) for value in rng.integers([0, 1, 0], [4, 4, 3]))
    options = FrameOptions(order, window, int(rng.choice([0, 2, 9, 30])), seed % 3 > 0, first)
    edges = np.sort(rng.integers(len(mfcc) + 1, size=seed % 4))
    with monkeypatch.context() as one_block:
        one_block.setattr(frames_module, "_BLOCK_FRAMES", 1000)
        parts = [add_deltas(part[:, first:], order, window) for part in np.split(mfcc, edges)]
    expected = np.vstack([subtract_sliding_mean(p, options.cmn_window) if options.cmn_window else p for p in parts])
    actual, selected = prepare_frames(np.split(mfcc, edges), np.split(voiced, edges), options)
    assert selected.tolist() == [t for t in range(len(mfcc)) if voiced[t] or not options.voiced_only]
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected[selected], atol=1e-4)


def test_prepare_frames_reports_mismatched_shapes():
    with pytest.raises(UserError, match="covers 4 frames, but the features have 5"):
        prepare_frames([np.zeros((5, 3))], [np.ones(4, bool)], FrameOptions())
    with pytest.raises(UserError, match="first_coefficient is 3"):
        prepare_frames([np.zeros((5, 3))], [None], FrameOptions(first_coefficient=3))
    with pytest.raises(UserError, match="of 3 and 4 columns"):
        prepare_frames([np.zeros((5, 3)), np.zeros((5, 4))], [None, None], FrameOptions())


def test_compute_energy_vad_applies_threshold_and_context():
    mfcc = np.array([[20], [20], [10], [20], [0], [0], [10], [0]], np.float32)  # the threshold is 5 + 10 / 2
    assert compute_energy_vad(mfcc, VadOptions()).tolist() == [1, 1, 0, 1, 0, 0, 0, 0]
    assert compute_energy_vad(mfcc, VadOptions(vad_frames_context=1)).tolist() == [1, 1, 1, 0, 0, 0, 0, 0]
    assert compute_energy_vad(mfcc[:0], VadOptions()).tolist() == []
