import kaldi_native_fbank as knf
import numpy as np
import pytest

from helpers.audio import RATE, make_speech
from voxmood.analysis.mfcc import compute_mfcc
from voxmood.analysis.options import MfccOptions


def compute_reference_mfcc(samples, options):
    reference_options = knf.MfccOptions()
    frame, mel = reference_options.frame_opts, reference_options.mel_opts
    frame.samp_freq, frame.preemph_coeff = options.sample_frequency, options.preemphasis_coefficient
    frame.frame_length_ms, frame.frame_shift_ms = options.frame_length, options.frame_shift
    mel.num_bins, mel.low_freq, mel.high_freq = options.num_mel_bins, options.low_freq, options.high_freq
    for name in "dither remove_dc_offset window_type blackman_coeff round_to_power_of_two snip_edges".split():  # noqa: SIM905
        setattr(frame, name, getattr(options, name))
    for name in ("num_ceps", "use_energy", "energy_floor", "raw_energy", "cepstral_lifter"):
        setattr(reference_options, name, getattr(options, name))
    extractor = knf.OnlineMfcc(reference_options)
    extractor.accept_waveform(options.sample_frequency, samples * 32768)
    extractor.input_finished()
    return np.array([extractor.get_frame(index) for index in range(extractor.num_frames_ready)])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"frame_shift": 15, "num_mel_bins": 20, "num_ceps": 20},
        {"frame_length": 64, "frame_shift": 32, "num_mel_bins": 40, "num_ceps": 21},
        {"frame_length": 20, "frame_shift": 30, "snip_edges": False},
        {"sample_frequency": 8000, "low_freq": 100, "high_freq": -300, "snip_edges": False},
        {"sample_frequency": 22050, "high_freq": 7600, "use_energy": False},
        {"window_type": "hamming", "raw_energy": False, "cepstral_lifter": 0},
        {"window_type": "hanning", "round_to_power_of_two": False},
        {"window_type": "rectangular", "remove_dc_offset": False},
        {"window_type": "sine", "preemphasis_coefficient": 0, "energy_floor": 1e6},
        {"window_type": "blackman", "blackman_coeff": 0.45},
    ],
    ids=str,
)
def test_compute_mfcc_matches_kaldi_native_fbank(settings):
    options = MfccOptions(dither=0, **settings)
    samples = np.append(make_speech(3, rate=options.sample_frequency) + 2.0**-6, np.zeros(2000, np.float32))
    actual, expected = compute_mfcc(samples, options), compute_reference_mfcc(samples, options)
    assert actual.dtype == np.float32 and actual.shape == expected.shape
    assert (np.abs(actual - expected) <= 1e-3 * expected.std(axis=0)).all()


@pytest.mark.parametrize("sample_count", [0, 79, 80, 150, 399, 400, 559, 560])
@pytest.mark.parametrize("snip_edges", [True, False])
def test_compute_mfcc_matches_reference_on_short_signals(sample_count, snip_edges):
    options, samples = MfccOptions(dither=0, snip_edges=snip_edges), make_speech(1)[1000 : 1000 + sample_count]
    expected = compute_reference_mfcc(samples, options).reshape(-1, 13)
    np.testing.assert_allclose(compute_mfcc(samples, options), expected, atol=0.01)


def test_compute_mfcc_applies_gain_without_modifying_input():
    samples = make_speech(1)
    np.testing.assert_array_equal(compute_mfcc(samples, MfccOptions(), 4), compute_mfcc(4 * samples, MfccOptions()))
    np.testing.assert_array_equal(samples, make_speech(1))


def test_compute_mfcc_adds_dither_with_configured_deviation():
    energy = compute_mfcc(np.zeros(2 * RATE, np.float32), MfccOptions(dither=3))[:, 0]
    assert np.exp(energy).mean() == pytest.approx(399 * 3**2, rel=0.03)
