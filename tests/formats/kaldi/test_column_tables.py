import pytest

from helpers.lists import assert_kaldi_accepts, write_files
from voxmood.data.utterances import AudioSource, Utterance
from voxmood.errors import UserError
from voxmood.formats.kaldi.data_dir import read_data_dir, write_data_dir
from voxmood.formats.kaldi.tables import read_table


def assert_round_trip(directory, *rows):
    """Write one utterance per entry of `rows`, and assert that the directory is valid for Kaldi and round-trips."""
    utterances = {
        f"s{n}": Utterance(f"s{n}", AudioSource("/a.wav"), f"s{n}", columns=row) for n, row in enumerate(rows)
    }
    write_data_dir(directory, utterances)
    assert_kaldi_accepts(directory)
    assert read_data_dir(directory) == utterances


@pytest.mark.parametrize("column", ["lang", "uniq", "dur", "num_frames", "warp", "gender", "spk", "columns"])
def test_write_data_dir_keeps_partial_column_valid_for_kaldi(tmp_path, column):
    assert_round_trip(tmp_path, {column: "f"}, {})


def test_write_data_dir_hides_partial_utt2lang(tmp_path):
    assert_round_trip(tmp_path, {"lang": "tr"}, {"lang": "de"})
    assert read_table(tmp_path / "utt2lang") == {"s0": "tr", "s1": "de"}
    assert_round_trip(tmp_path, {"lang": "tr"}, {})
    assert not (tmp_path / "utt2lang").exists()


def test_write_data_dir_limits_column_tables_to_first_and_known_columns(tmp_path):
    items = [f"item{n}" for n in reversed(range(2000))]
    cells = dict.fromkeys([*items, "lang", "dur"], ' "ş"\n\u2028\udcff') | {"split": "dev", "kaldi_vad": "/v.ark:3"}
    assert_round_trip(tmp_path, cells, {"item0": "1"}, {})
    expected = [*items[:100], "split", "kaldi_vad", "spk", ".columns", ".id", ".speaker", ".origin"]
    assert {path.name for path in tmp_path.glob("utt2*")} == {f"utt2{name}" for name in expected}
    write_files(tmp_path, {"utt2item0": "s1 2\n"})
    assert read_data_dir(tmp_path)["s1"].columns == {"item0": "2"}


@pytest.mark.parametrize("value", ["{", "[]", '{"bdi": 3}'])
def test_read_data_dir_rejects_corrupt_overflow_columns(tmp_path, value):
    assert_round_trip(tmp_path, {})
    with pytest.raises(UserError, match=r"utt2\.columns, line 1: the value is not a JSON object"):
        read_data_dir(write_files(tmp_path, {"utt2.columns": f"s0 {value}\n"}))
