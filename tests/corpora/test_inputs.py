import os

import pytest

from helpers.lists import write_files
from voxmood.corpora.inputs import read_input, read_kaldi_corpus
from voxmood.errors import UserError
from voxmood.formats.kaldi.data_dir import read_data_dir, write_data_dir
from voxmood.formats.kaldi.tables import assign_keys


def test_read_input_lists_each_recording_of_directory_once(tmp_path, capsys):
    write_files(tmp_path, dict.fromkeys(["ALS/8.flac", "HC/8.flac", "HC/x/v.MP4", "notes.txt", "._8.wav"], ""))
    (tmp_path / "HC/loop").symlink_to(tmp_path)
    (tmp_path / "A alias").symlink_to(tmp_path / "HC")
    (tmp_path / "missing.WAV").symlink_to(tmp_path / "absent")
    os.mkfifo(tmp_path / "pipe.wav")
    rows = read_input(tmp_path)
    assert [row.id for row in rows] == ["ALS/8.flac", "HC/8.flac", "HC/x/v.MP4", "missing.WAV", "pipe.wav"]
    assert rows[2].columns == {"video": rows[2].source.location}
    assert [bool(row.problem) for row in rows] == [False] * 4 + [True]
    assert "skipped 4 other files" in capsys.readouterr().err


def test_read_input_detects_input_type(tmp_path):
    write_files(tmp_path, {"a.wav": "", "s.CSV": "path\na.wav\n", "data/wav.scp": f"u {tmp_path}/a.wav\n"})
    for name, expected in [("a.wav", "a.wav"), ("s.CSV", "a.wav"), ("data", "u")]:
        (row,) = read_input(tmp_path / name)
        assert (row.id, row.source.location) == (expected, f"{tmp_path}/a.wav")
    write_files(tmp_path, {"papers/a.pdf": ""})
    for name, message in [
        ("absent", "doesn't exist"),
        ("papers", "no audio"),
        ("data/wav.scp", "the directory that contains wav.scp"),
    ]:
        with pytest.raises(UserError, match=message):
            read_input(tmp_path / name)


def test_read_kaldi_corpus_sets_split_and_feature_columns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    files = {
        "train/utt2spk": "a s\n",
        "train/feats.scp": "a mfcc/1.ark:2[0:9]\n",
        "train/vad.scp": "a copy-vector x - |\n",
        "train/frame_shift": "0.02\n",
        "train/spk2bdi": "s 12,5\n",
        "Eval/utt2spk": "b t\n",
        "Eval/feats.scp": "b /mfcc/2.ark:2\n",
        "train_sp/utt2spk": "c s\n",
    }
    test, train = rows = read_kaldi_corpus(write_files(tmp_path / "corpus", files))
    assert (test.source, test.columns) == (None, {"split": "test", "kaldi_feats": "/mfcc/2.ark:2"})
    assert train.columns == {
        "bdi": "12.5",
        "split": "train",
        "kaldi_feats": f"{tmp_path}/mfcc/1.ark:2[0:9]",
        "kaldi_vad": "copy-vector x - |",
        "kaldi_frame_shift": "0.02",
    }
    assert "skipped train_sp" in capsys.readouterr().err
    write_data_dir(tmp_path / "copy", assign_keys(rows))
    assert read_data_dir(tmp_path / "copy") == assign_keys(rows)
    write_files(tmp_path / "corpus", {"dev/utt2spk": "a s\n", "dev/wav.scp": "a a.wav\n"})
    with pytest.raises(UserError, match="utterance a is also in"):
        read_kaldi_corpus(tmp_path / "corpus")
