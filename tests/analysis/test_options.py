import subprocess
import sys
from pathlib import Path

import pytest

from voxmood.analysis.options import MfccOptions
from voxmood.errors import UserError
from voxmood.formats.kaldi.tables import read_conf
from voxmood.options import build_options

ROOT = Path(__file__).parents[2]


def load_options(tmp_path, text):
    path = tmp_path / "mfcc.conf"
    path.write_bytes(text.encode())
    return build_options(MfccOptions, read_conf(path), str(path))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_read_conf_parses_kaldi_syntax(tmp_path, newline):
    lines = ["\ufeff# telephone", "--sample-frequency=8000.0 # Hz", "", "\t--num_ceps = 5 ", "--Num-Ceps=20"]
    lines += ["--high-freq=-200", "--allow-downsample", "--snip-edges=F", "--vtln-warp=1.0", "--vtln-map="]
    assert load_options(tmp_path, newline.join(lines)) == MfccOptions(
        sample_frequency=8000, num_ceps=20, high_freq=-200, allow_downsample=True, snip_edges=False
    )


@pytest.mark.parametrize(
    "line, message",
    [
        ("num-ceps=13", "line 2"),
        ("--num-ceps 13", "line 2"),
        ("--num-ceps=13 --dither=0", "line 2"),
        ("--num-cep=13", "Did you mean 'num.ceps'"),
        ("--num-ceps", "must be a number"),
        ("--vtln-warp=0.9", "vtln-warp cannot be changed"),
        ("--htk-compat", "htk-compat cannot be changed"),
        ("--num-ceps=24", "exceeds num-mel-bins"),
        ("--high-freq=8001", "at most 8000"),
        ("--high-freq=-7990", "low-freq below high-freq"),
        ("--num-mel-bins=200", "between two FFT bins"),
    ],
)
def test_mfcc_options_errors_name_file_and_cause(tmp_path, line, message):
    with pytest.raises(UserError, match=f"mfcc.conf.*{message}"):
        load_options(tmp_path, f"# comment\n{line}\n")


def test_shipped_mfcc_conf_matches_paper(tmp_path):
    options = load_options(tmp_path, (ROOT / "conf/mfcc.conf").read_text())
    assert options == MfccOptions(frame_shift=15, num_mel_bins=20, num_ceps=20, dither=0)


def test_shift_seconds_is_whole_number_of_samples():
    assert MfccOptions(sample_frequency=22050).shift_seconds == 220 / 22050


@pytest.mark.parametrize(
    "module, dependency",
    [
        ("analysis.options", "numpy"),
        ("audio.recording", "av"),
        ("analysis.front_end", "scipy"),
        ("vectors.lgbp_top", "skimage"),
    ],
)
def test_import_does_not_load_heavy_dependency(module, dependency):
    code = f"import sys, voxmood.{module}; sys.exit('{dependency}' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT / "pysrc").returncode == 0
