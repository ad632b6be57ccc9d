"""Comparisons of the front end with Kaldi's programs, if they are on PATH."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from helpers.audio import make_speech, write_audio
from voxmood.analysis.frames import prepare_frames
from voxmood.analysis.mfcc import compute_mfcc
from voxmood.analysis.options import FrameOptions, MfccOptions, VadOptions
from voxmood.audio.voice_activity import compute_energy_vad
from voxmood.formats.kaldi.tables import read_conf
from voxmood.options import build_options

pytestmark = pytest.mark.skipif(not shutil.which("compute-mfcc-feats"), reason="Kaldi is not on PATH")

CONF = Path(__file__).parents[2] / "conf"


def run_kaldi(*command, input_data, rspecifier="ark:-"):
    text = input_data
    if not isinstance(input_data, str):
        text = "a [\n" + "\n".join(" ".join(map(str, row)) for row in input_data) + " ]\n"
    result = subprocess.run([*command, rspecifier, "ark,t:-"], input=text, capture_output=True, text=True, check=True)
    return np.loadtxt(result.stdout.split("[")[1].split("]")[0].splitlines())


def test_front_end_matches_kaldi_with_shipped_configuration(tmp_path):
    samples = make_speech(4)
    wav_scp = f"a {write_audio(tmp_path / 'a.wav', samples)}\n"
    expected = run_kaldi("compute-mfcc-feats", f"--config={CONF / 'mfcc.conf'}", input_data=wav_scp, rspecifier="scp:-")
    mfcc = compute_mfcc(samples, build_options(MfccOptions, read_conf(CONF / "mfcc.conf"), "mfcc.conf"))
    assert (np.abs(mfcc - expected) <= 1e-3 * expected.std(axis=0)).all()
    voiced = compute_energy_vad(mfcc, build_options(VadOptions, read_conf(CONF / "vad.conf"), "vad.conf"))
    np.testing.assert_array_equal(voiced, run_kaldi("compute-vad", f"--config={CONF / 'vad.conf'}", input_data=mfcc))


@pytest.mark.parametrize("context, proportion", [(2, 0.6), (2, 0.12), (7, 0.6), (12, 0.28)])
def test_compute_energy_vad_matches_kaldi_with_context(context, proportion):
    mfcc = np.random.default_rng(0).normal(10, 4, (500, 2)).astype(np.float32)
    flags = f"--vad-frames-context={context}", f"--vad-proportion-threshold={proportion}"
    options = VadOptions(vad_frames_context=context, vad_proportion_threshold=proportion)
    np.testing.assert_array_equal(compute_energy_vad(mfcc, options), run_kaldi("compute-vad", *flags, input_data=mfcc))


@pytest.mark.parametrize("frame_count, order, window, cmn", [(9000, 2, 3, 300), (50, 2, 2, 300), (700, 3, 1, 101)])
def test_prepare_frames_matches_kaldi_deltas_and_sliding_mean(frame_count, order, window, cmn):
    mfcc = np.random.default_rng(0).normal(10, 4, (frame_count, 3)).astype(np.float32)
    deltas = run_kaldi("add-deltas", f"--delta-order={order}", f"--delta-window={window}", input_data=mfcc)
    expected = run_kaldi("apply-cmvn-sliding", "--center=true", f"--cmn-window={cmn}", input_data=deltas)
    np.testing.assert_allclose(prepare_frames([mfcc], [None], FrameOptions(order, window, cmn))[0], expected, atol=1e-4)
