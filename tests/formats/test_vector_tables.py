import numpy as np
import pytest

from helpers.lists import write_files
from voxmood.errors import UserError
from voxmood.formats.kaldi.archives import ArchiveWriter
from voxmood.formats.vector_tables import read_vectors


def read_vector_lists(path):
    vectors = read_vectors(path)
    assert all(vector.dtype == np.float32 for vector in vectors.values())
    return {name: vector.tolist() for name, vector in vectors.items()}


@pytest.mark.parametrize(
    "text",
    [
        "01,0.5,-2\n1,3,4\n",
        "My vectors\nclip,f1,f2\r\n01,0.5,-2,\r\n\r\n1,3,4,\r\n",
        ",0,1\n01,0.5,-2\n1,3,4",
        "\ufeffid;a;b\n01;0,5;−2\n1;3,0;4,0\n",
        "01\t0.5\t-2\n1\t3\t4\n",
        "01 0.5  -2\n1 3 4\n",
        "01  [ 0.5 -2 ]\n1  [\n 2 4\n 4 4 ]\n",
    ],
)
def test_read_vectors_parses_text_formats(tmp_path, text):
    assert read_vector_lists(write_files(tmp_path, {"v.txt": text}) / "v.txt") == {"01": [0.5, -2], "1": [3, 4]}


def test_read_vectors_reads_ark_and_scp(tmp_path):
    ark = tmp_path / "v.ark"
    with ArchiveWriter(ark) as writer:
        entries = {"ş": np.array([1, 2]), "m": np.array([[0, 2], [2, 6]])}
        write_files(tmp_path, {"v.scp": "".join(f"{k} {ark}:{writer.write(k, v)}\n" for k, v in entries.items())})
    assert read_vector_lists(ark) == read_vector_lists(tmp_path / "v.scp") == {"ş": [1, 2], "m": [1, 4]}
    ark.write_bytes(ark.read_bytes()[:-1])
    for path, message in [(ark, "truncated at 'm'"), (tmp_path / "v.scp", "line 2: .*truncated")]:
        with pytest.raises(UserError, match=message):
            read_vectors(path)


def test_read_vectors_accepts_lgbp_top_dimension(tmp_path):
    write_files(tmp_path, {"v.csv": "a," + ",".join(map(str, range(50976)))})
    np.testing.assert_array_equal(read_vectors(tmp_path / "v.csv")["a"], np.arange(50976))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b,1", "has 1 values and the first has 2"),
        ("b,1,nan", "NaN"),
        ("b,1,1e60", "too large"),
        ("b,,2", "column 2 is ''"),
        ("a,1,2", "already at line 1"),
    ],
)
def test_read_vectors_rejects_invalid_row_with_line_number(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"v\.csv, line 2: .*{message}"):
        read_vectors(write_files(tmp_path, {"v.csv": f"a,1,2\n{row}\n"}) / "v.csv")
