import os
import random
import shlex
import shutil
import subprocess

import kaldi_native_io
import numpy as np
import pytest

from voxmood.errors import UserError
from voxmood.formats.kaldi.archives import ArchiveWriter, read_archive_offsets, read_array, read_matrix, read_vector
from voxmood.formats.kaldi.tables import read_table

MATRIX = np.random.default_rng(0).normal(size=(20, 5)).astype(np.float32)


def write_archive(path, **arrays):
    with ArchiveWriter(path) as writer:
        return [f"{path}:{writer.write(key, array)}" for key, array in arrays.items()]


@pytest.mark.parametrize("name", ["a b.ark", 'it\'s "$x";.ark', "ş[0:1].ark", "a|b:12", "ark:JOB", "\udcff"])
def test_archive_round_trips_any_path_without_side_effects(tmp_path, monkeypatch, capfd, name):
    monkeypatch.chdir(tmp_path)
    environment = (os.environ["PATH"], os.environ.get("KALDI_ROOT"))
    matrix, vector, empty = write_archive(tmp_path / name, ş=MATRIX.T.astype(float), v=MATRIX[:, 0], e=MATRIX[:0])
    np.testing.assert_array_equal(read_matrix(matrix), MATRIX.T, strict=True)
    np.testing.assert_array_equal(read_vector(os.path.basename(vector)), MATRIX[:, 0], strict=True)
    assert read_matrix(empty).size == 0
    assert [key for key, _ in read_archive_offsets(tmp_path / name)] == ["ş", "v", "e"]
    assert (os.environ["PATH"], os.environ.get("KALDI_ROOT")) == environment
    assert capfd.readouterr() == ("", "")


def test_flush_returns_file_size_and_makes_entries_readable(tmp_path):
    path = tmp_path / "a.ark"
    with ArchiveWriter(path) as writer:
        assert writer.flush() == 0
        for key in "ab":
            offset = writer.write(key, MATRIX)
            assert writer.flush() == path.stat().st_size > offset
            np.testing.assert_array_equal(read_matrix(f"{path}:{offset}"), MATRIX)


@pytest.mark.parametrize(
    ("method", "token", "tolerance"),
    [("kSpeechFeature", b"CM ", 0.03), ("kTwoByteAuto", b"CM2", 1e-4), ("kOneByteAuto", b"CM3", 0.02)],
)
def test_read_matrix_decodes_compressed_matrices_with_ranges(tmp_path, capfd, method, token, tolerance):
    with kaldi_native_io.CompressedMatrixWriter(f"ark,scp:{tmp_path}/a.ark,{tmp_path}/a.scp") as writer:
        for key in "ab":
            writer.write(key, MATRIX, getattr(kaldi_native_io.CompressionMethod, method))
    assert token in (tmp_path / "a.ark").read_bytes()
    scp = read_table(tmp_path / "a.scp")
    assert {key: f"{tmp_path}/a.ark:{offset}" for key, offset in read_archive_offsets(tmp_path / "a.ark")} == scp
    ranges = {"": MATRIX, "[2:4]": MATRIX[2:5], "[18:22,1:2]": MATRIX[18:, 1:3], "[:,0:0]": MATRIX[:, :1]}
    for suffix, expected in ranges.items():
        np.testing.assert_allclose(read_matrix(scp["b"] + suffix), expected, atol=tolerance)
    for suffix in ("[0:23]", "[3:2]", "[:,0:5]", "[:,:,:]"):
        with pytest.raises(UserError, match="20 x 5"):
            read_matrix(scp["b"] + suffix)
    assert capfd.readouterr().err == ""


def test_read_array_supports_text_doubles_and_pipes(tmp_path, capfd):
    (tmp_path / "text").write_text("v  [ 1 nan ]\nm  [\n 1 2\n 3 4 ]\n")
    vector, matrix = (read_array(f"{tmp_path}/text:{offset}") for _, offset in read_archive_offsets(tmp_path / "text"))
    np.testing.assert_array_equal(vector, [1, np.nan])
    assert matrix.tolist() == [[1, 2], [3, 4]]
    (tmp_path / "double").write_bytes(b"\0BDV \4\2\0\0\0" + np.array([0.5, 2.0]).tobytes())
    assert read_vector(f"{tmp_path}/double").tolist() == [0.5, 2]
    assert read_vector(f"cat {shlex.quote(str(tmp_path))}/double |").dtype == np.float32
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("command", "message"), [("echo no >&2; exit 3", r"failed \(exit status 3\): no"), ("true", "printed nothing")]
)
def test_read_matrix_reports_command_and_status_of_failed_pipe(command, message):
    with pytest.raises(UserError, match=f"`{command}` {message}"):
        read_matrix(f"{command} |")


def test_read_matrix_reports_path_of_corrupt_archive(tmp_path, capfd):
    path = tmp_path / "a.ark"
    (specifier,) = write_archive(path, a=MATRIX)
    original = path.read_bytes()
    with pytest.raises(UserError, match="a matrix, not a vector"):
        read_vector(specifier)
    rng = random.Random(0)
    corrupted = [original[:size] for size in (*range(20), len(original) - 1)]
    corrupted += [original[:offset] + rng.randbytes(4) + original[offset + 4 :] for offset in range(2, 15)]
    for content in corrupted:
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"a\.ark"):
            read_matrix(specifier)
    with pytest.raises(UserError, match=r"absent\.ark"):
        read_matrix(f"{tmp_path}/absent.ark:2")
    assert capfd.readouterr().err == ""


@pytest.mark.skipif(not shutil.which("copy-feats"), reason="needs Kaldi's binaries")
def test_archives_interoperate_with_kaldi(tmp_path):
    (matrix,), (vector,) = write_archive(tmp_path / "m.ark", ş=MATRIX), write_archive(tmp_path / "v.ark", ş=MATRIX[0])
    for program, value, expected in [
        (["copy-feats", "--compress=true"], matrix, MATRIX),
        (["copy-vector"], vector, MATRIX[0]),
    ]:
        (tmp_path / "in.scp").write_bytes(f"ş {value}\n".encode())
        tables = [f"scp:{tmp_path}/in.scp", f"ark,scp:{tmp_path}/out.ark,{tmp_path}/out.scp"]
        subprocess.run([*program, *tables], check=True, capture_output=True)
        np.testing.assert_allclose(read_array(read_table(tmp_path / "out.scp")["ş"]), expected, atol=0.03)
