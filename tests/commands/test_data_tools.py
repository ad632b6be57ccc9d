import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.lists import assert_kaldi_accepts, write_files
from voxmood.commands.__main__ import run_command
from voxmood.data.utterances import AudioSource, Utterance
from voxmood.formats.kaldi.data_dir import read_data_dir, write_data_dir
from voxmood.formats.kaldi.table_set import partition_groups
from voxmood.formats.kaldi.tables import assign_keys, read_table, write_table

UTILS = Path(__file__).parents[2] / "utils"


@pytest.fixture
def run_tool(capsys):
    def invoke_tool(name, *arguments, status=0):
        exit_status = run_command(f"data_tools.{name}", [str(argument) for argument in arguments])
        output = "".join(capsys.readouterr())
        assert exit_status == status, output
        return output

    return invoke_tool


@pytest.fixture
def data_directory(tmp_path):
    """A data directory of four speakers with three segments each, and features for all but the last segment."""
    directory = tmp_path / "my $data; JOB"
    write_files(tmp_path, {"feats.ark": "", **{f"{s}.wav": "" for s in range(4)}})
    utterances = assign_keys(
        Utterance(f"take {s}{n}", AudioSource(f"{tmp_path}/{s}.wav"), f"Dr {s}", n, n + 1, None, {"gender": "f"})
        for s in range(4)
        for n in range(3)
    )
    write_data_dir(directory, utterances)
    *succeeded_keys, failed_key = utterances
    write_table(directory / "feats.scp", dict.fromkeys(succeeded_keys, f"{tmp_path}/feats.ark:3"))
    write_table(directory / "quality", dict.fromkeys(succeeded_keys, "1 2"))
    write_table(directory / "failed", {failed_key: "no speech"})
    return write_files(directory, {"frame_shift": "0.01\n", "front_end.json": '{"a": 1}', ".stamp.json": "{}"})


@pytest.mark.parametrize("name", ["validate_data_dir", "fix_data_dir", "split_data", "subset_data_dir", "combine_data"])
def test_scripts_print_usage_without_arguments(name):
    environment = {**os.environ, "VOXMOOD_PYTHON": sys.executable}
    process = subprocess.run([UTILS / f"{name}.sh"], env=environment, capture_output=True, text=True)
    assert process.returncode == 2
    assert process.stderr.startswith(f"usage: {UTILS / name}.sh")


def test_validate_reports_every_error_and_fix_repairs_it(run_tool, tmp_path):
    files = {
        "wav.scp": "r2 b.wav\r\nr1\ta.wav\r\nunused c.wav\r\n",
        "segments": "s-1 r1 0 1\ns-2 r1 2 1\ns-3 r9 0 1\nt-1 r2 0 1\nt-1 r2 0 1\nt-2 r2 1 2\n",
        "utt2spk": "s-1 s\ns-2 s\ns-3 s\nt-1 t\nt-2 t\nt-2 s\n",
        "utt2bdi": "t-1 4\n",
    }
    directory = write_files(tmp_path, files)
    output = run_tool("validate_data_dir", directory, status=1)
    for error in ("wav.scp is unsorted", "spk2utt is missing", "'unused'", "segments, line 2", "line for 's-3'"):
        assert error in output
    assert "utt2spk, line 6, 't-2': the value conflicts with line 5" in output and "do not exist: 'a.wav'" in output
    assert "kept 2 of 5" in run_tool("fix_data_dir", directory)
    assert_kaldi_accepts(directory)
    assert "2 utterances of 2 speakers" in run_tool("validate_data_dir", "--no-wav", directory)
    assert "nothing to fix" in run_tool("fix_data_dir", directory)
    assert {name: (directory / ".backup" / name).read_bytes().decode() for name in files} == files
    assert list(read_table(directory / ".backup/dropped")) == ["s-2", "s-3", "t-2"]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("a x\n\nb y\n", "has a blank line, at line 2"),
        ("b y\na x\n", "is unsorted, at line 2"),
        ("a x\nb y\na x\n", "has a duplicate line, at line 3"),
        ("a x\nb\ty\n", "has a tab or extra spaces, at line 2"),
        ("a x\r\nb y\r\n", "has a carriage return (CRLF), at line 1"),
        ("\ufeffa x\nb y\n", "has a byte-order mark, at line 1"),
        ("a x\nb y", "has no final newline, at line 2"),
    ],
)
def test_validate_reports_cause_and_line_of_format_error(run_tool, tmp_path, text, error):
    write_files(tmp_path, {"wav.scp": text, "utt2spk": "a s\nb s\n", "spk2utt": "s a b\n"})
    output = run_tool("validate_data_dir", "--no-wav", tmp_path, status=1)
    assert output == f"{tmp_path}: wav.scp {error}. Run utils/fix_data_dir.sh to fix it.\n"


def test_combine_and_split_preserve_columns_and_kaldi_validity(run_tool, tmp_path):
    many_columns = {f"item{n}": str(n) for n in range(150)}
    parts = {"a": {"lang": "tr", "gender": "f"} | many_columns, "b": dict(reversed(many_columns.items()))}
    for name, columns in parts.items():
        write_data_dir(tmp_path / name, {name: Utterance(name, AudioSource("/a.wav"), name, columns=columns)})
    run_tool("combine_data", tmp_path / "all", tmp_path / "a", tmp_path / "b")
    run_tool("validate_data_dir", "--no-wav", tmp_path / "all")
    run_tool("split_data", tmp_path / "all", 2)
    for directory, keys in {"all": "ab", "all/split2/1": "a", "all/split2/2": "b"}.items():
        assert_kaldi_accepts(tmp_path / directory)
        assert {key: row.columns for key, row in read_data_dir(tmp_path / directory).items()} == {
            k: parts[k] for k in keys
        }
    write_files(tmp_path, {"all/utt2.columns": "a [1]\n"})
    assert "utt2.columns, line 1, 'a': the value is not a JSON" in run_tool(
        "validate_data_dir", tmp_path / "all", status=1
    )


@pytest.mark.parametrize("fields", [{"channel": 1}, {"problem": "it is missing"}])
def test_validate_finds_missing_file_in_generated_pipe(run_tool, tmp_path, fields):
    write_data_dir(tmp_path, {"a": Utterance("a", AudioSource("/absent/a b.wav"), **fields)})
    assert "do not exist: '/absent/a b.wav'" in run_tool("validate_data_dir", tmp_path, status=1)


def test_fix_refuses_to_drop_every_utterance(run_tool, tmp_path):
    write_files(tmp_path, {"wav.scp": "a.wav a.wav\n", "utt2spk": "a s\n"})
    assert "nothing was changed" in run_tool("fix_data_dir", tmp_path, status=2)
    assert read_table(tmp_path / "utt2spk") == {"a": "s"}


def test_failed_utterances_are_valid_until_fix_drops_them(run_tool, data_directory):
    assert "feature extraction failed" in run_tool("validate_data_dir", data_directory)
    assert "kept 11 of 12" in run_tool("fix_data_dir", data_directory)
    assert list(read_table(data_directory / ".backup/dropped").values()) == ["no speech"]


@pytest.mark.parametrize(
    ("flags", "name", "sizes"), [([], "split3", [3, 6, 3]), (["--per-utt"], "split3utt", [4, 4, 4])]
)
def test_split_and_combine_round_trip(run_tool, data_directory, tmp_path, flags, name, sizes):
    run_tool("split_data", *flags, data_directory, 3)
    parts = [data_directory / name / str(number) for number in (1, 2, 3)]
    assert [len(read_data_dir(part)) for part in parts] == sizes
    for part in parts:
        assert_kaldi_accepts(part)
    run_tool("combine_data", tmp_path / "all", *reversed(parts))
    for path in data_directory.glob("[!.]*"):
        assert path.is_dir() or (tmp_path / "all" / path.name).read_bytes() == path.read_bytes()
    assert not (tmp_path / "all/.stamp.json").exists()
    assert "Give 1 to" in run_tool("split_data", *flags, data_directory, 13, status=2)


def test_partition_groups_returns_contiguous_non_empty_parts():
    rng = random.Random(0)
    for _ in range(300):
        groups = [[str(g)] * rng.choice([1, 2, 50]) for g in range(rng.randint(1, 12))]
        count = rng.randint(1, len(groups))
        parts = partition_groups(groups, count)
        assert len(parts) == count and all(parts)
        assert [key for part in parts for key in part] == [key for group in groups for key in group]
        assert sum(len(set(part)) for part in parts) == len(groups)


def test_subset_selects_by_count_or_list_and_rejects_invalid_arguments(run_tool, data_directory, tmp_path):
    def get_subset_ids(*arguments):
        run_tool("subset_data_dir", *arguments, tmp_path / "part")
        assert_kaldi_accepts(tmp_path / "part")
        return [utterance.id for utterance in read_data_dir(tmp_path / "part").values()]

    write_files(tmp_path, {"speakers": "Dr 2\r\n", "takes": "take 30\nDr=200-take=2001 x\n", "typo": "Dr9\n"})
    existing_directory = write_files(tmp_path / "existing", {"utt2age": "a 3\n"})
    assert get_subset_ids(data_directory, 4) == ["take 01", "take 11", "take 21", "take 31"]
    assert get_subset_ids("--spk-list", tmp_path / "speakers", data_directory) == ["take 20", "take 21", "take 22"]
    assert get_subset_ids("--utt-list", tmp_path / "takes", data_directory) == ["take 01", "take 30"]
    for arguments, message in [
        (["--spk-list", tmp_path / "typo", data_directory, tmp_path / "x"], "'Dr9'"),
        ([data_directory, 13, tmp_path / "x"], "Give 1 to 12"),
        ([data_directory, tmp_path / "x"], "one of N"),
        ([data_directory, 2, data_directory], "is the input directory"),
        ([data_directory, 2, existing_directory], "not written by this step, such as"),
    ]:
        assert message in run_tool("subset_data_dir", *arguments, status=2)
    assert {path.name: path.read_text() for path in existing_directory.iterdir()} == {"utt2age": "a 3\n"}
    run_tool("subset_data_dir", data_directory, 2, tmp_path)  # allowed, because the existing files are not Kaldi tables
    assert (tmp_path / "typo").read_text() == "Dr9\n"


def test_combine_checks_features_and_duplicate_keys(run_tool, data_directory, tmp_path):
    other = write_files(tmp_path / "other", {"wav.scp": "x-1 /x.wav\n", "utt2spk": "x-1 x\n", "utt2bdi": "x-1 3\n"})
    assert "feats.scp" in run_tool("combine_data", tmp_path / "all", data_directory, other)
    assert not (tmp_path / "all/feats.scp").exists()
    added = read_data_dir(tmp_path / "all")["x-1"]
    assert (added.source.location, added.end, added.columns) == ("/x.wav", None, {"bdi": "3"})
    assert "both have 'x-1'" in run_tool("combine_data", tmp_path / "x", other, tmp_path / "all", status=2)
    write_files(other, {"feats.scp": "x-1 /x.ark:4\n", "front_end.json": '{"a": 2}'})
    assert "different front ends" in run_tool("combine_data", tmp_path / "x", data_directory, other, status=2)
    write_files(other, {"utt2spk": "x-1 x\nx-2 x\n"})
    assert "no usable line for 'x-2'" in run_tool("combine_data", tmp_path / "x", data_directory, other, status=2)
