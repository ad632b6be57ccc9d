import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile

import voxmood
from helpers.lists import assert_kaldi_accepts, copy_known_tables, write_files
from voxmood.data.utterances import AudioSource, Utterance
from voxmood.errors import UserError
from voxmood.formats.kaldi.data_dir import read_data_dir, write_data_dir
from voxmood.formats.kaldi.tables import assign_keys, read_table, write_table

AUDIO = AudioSource("/audio/a.wav")


def get_keys(*pairs):
    return list(assign_keys(Utterance(name, AUDIO, speaker) for speaker, name in pairs))


@pytest.mark.parametrize(
    "text",
    ["a x y\nb z\n", "b z\r\na x y\r\n", "\ufeffa\tx y \n\n \t\nb   z", "a x y\n\ufeffb z\n", "a x y\rb z\r"],
)
def test_read_table_normalises_whitespace_and_byte_order_marks(tmp_path, text):
    assert read_table(write_files(tmp_path, {"t": text}) / "t") == {"a": "x y", "b": "z"}


def test_read_table_reports_both_lines_of_duplicate_key(tmp_path):
    with pytest.raises(UserError, match=r"t, line 1 and line 4 have the same key, 'a'"):
        read_table(write_files(tmp_path, {"t": "a 1\nb 2\n\na 3\n"}) / "t")


def test_write_table_writes_one_line_per_key_in_byte_order(tmp_path):
    write_table(tmp_path / "t", {"ş": 1, "a": "two\nlines", "Z": "x"})
    assert (tmp_path / "t").read_bytes() == "Z x\na two lines\nş 1\n".encode()


def test_assign_keys_keeps_id_or_prefixes_speaker():
    pairs = [("sub-01", "sub-01-a"), ("S2", "S2_b"), ("S2", "x.wav"), ("", "alone"), ("Şule", "Şule")]
    assert get_keys(*pairs) == ["S2-x.wav", "S2_b", "alone", "sub-01-a", "Şule"]


def test_assign_keys_sorts_speakers_with_common_prefix():
    assert get_keys(("1", "1_2"), ("13", "13_1")) == ["1-1_2", "13_1"]
    assert get_keys(("p1", "p1-a"), ("p1-0", "p1-0-a")) == ["p1+p1-a", "p1-0-a"]


def test_assign_keys_rejects_duplicate_id():
    with pytest.raises(UserError, match="here and there have the same id"):
        assign_keys([Utterance("a", AUDIO, "1", origin="here"), Utterance("a", AUDIO, "2", origin="there")])


@pytest.mark.parametrize("seed", range(20))
def test_data_dir_round_trips_random_names_and_is_valid_for_kaldi(tmp_path, seed):
    rng = random.Random(seed)
    alphabet = rng.choice(["a-", "a-,1_", "a-+= \"\n\\|:1]İ\u00a0\udcff$;'"])

    def make_text(min_length):
        return "".join(rng.choices(alphabet, k=rng.randint(min_length, 4)))

    utterances = [
        Utterance(
            name,
            AudioSource(f"/audio/{make_text(1)}"),
            speaker=make_text(0)[:3],
            start=0.1 * seed * (seed % 2),
            end=100 / 3 if seed % 2 else None,
            channel=rng.choice([None, 0, 1]),
            columns={c: make_text(1) for c in rng.sample(["bdi", "dur", "spk", "origin", "gender", "lang"], 2)},
            origin=make_text(0),
            problem=make_text(0),
        )
        for name in sorted({make_text(1) for _ in range(60)})
    ]
    utterances_by_key = assign_keys(utterances)
    assert len(utterances_by_key) == len(utterances)
    assert assign_keys(reversed(utterances)) == utterances_by_key
    for subset in (utterances_by_key, dict(list(utterances_by_key.items())[::3])):
        write_data_dir(tmp_path / "data", subset)
        assert_kaldi_accepts(tmp_path / "data")
        assert list(read_data_dir(tmp_path / "data").items()) == list(subset.items())
        copied = read_data_dir(copy_known_tables(tmp_path / "data", tmp_path / "copy", "1-"))
        assert [(u.source, u.channel) for u in copied.values()] == [(u.source, u.channel) for u in subset.values()]


@pytest.mark.parametrize("name", ["rm x |", "a.wav:12", "a.wav[0:1]", "a.wav| ", "a\nb x |"])
def test_write_data_dir_quotes_path_that_resembles_specifier(tmp_path, name):
    utterances_by_key = {"u": Utterance("u", AudioSource(f"/audio/{name}"))}
    write_data_dir(tmp_path, utterances_by_key)
    assert read_table(tmp_path / "wav.scp")["u"].endswith('"')
    assert read_data_dir(tmp_path) == utterances_by_key


def test_write_data_dir_takes_open_end_from_audio_header(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(20000), 8000)
    utterances_by_key = {
        "a": Utterance("a", AudioSource(str(tmp_path / "a.wav")), start=1.0),
        "b": Utterance("b", AudioSource("cat b.wav", is_pipe=True), start=1.0),
    }
    write_data_dir(tmp_path / "data", utterances_by_key)
    assert [v.split()[1:] for v in read_table(tmp_path / "data/segments").values()] == [["1.0", "2.5"], ["1.0", "-1"]]
    assert read_data_dir(tmp_path / "data") == utterances_by_key


def test_write_data_dir_rewrites_only_changed_tables(tmp_path):
    first = Utterance("u", AUDIO, "s", columns={"gender": "Female", "bdi": "3"})
    write_data_dir(tmp_path, {"s-u": first})
    assert read_table(tmp_path / "spk2gender") == {"s": "f"}
    write_files(tmp_path, {"feats.scp": "s-u x.ark:4\n"})
    inode = (tmp_path / "wav.scp").stat().st_ino
    write_data_dir(tmp_path, {"s-u": replace(first, columns={"bdi": "4"})})
    assert (tmp_path / "wav.scp").stat().st_ino == inode
    assert (tmp_path / "feats.scp").exists()
    assert read_data_dir(tmp_path)["s-u"].columns == {"bdi": "4"}


def test_write_data_dir_rejects_directory_with_foreign_tables(tmp_path):
    write_files(tmp_path, {"wav.scp": "mine x.wav\n"})
    with pytest.raises(UserError, match="not written by this step"):
        write_data_dir(tmp_path, {"u": Utterance("u", AUDIO)})
    assert read_table(tmp_path / "wav.scp") == {"mine": "x.wav"}


def test_read_data_dir_joins_external_tables_by_key(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    files = {
        "wav.scp": "r2\tsox x.sph -t wav - |\r\nr1 audio/my file.wav\r\nr3 all.ark:3\r\n",
        "segments": "13_1 r2 0.5 -1 1\n1_2 r1 0 2.5\n1_3 r3 0 1\n",
        "utt2spk": "\ufeff1_2 1\n1_3 1\n13_1 13\n",
        "utt2BDI": "13_1 30\n1_2 4\ntypo 5\n",
        "spk2gender": "1 m\n13 f\n",
        "utt2dur": "1_2 2.5\n",
        "utt2spk.bak": "x y\n",
    }
    second, first, third = read_data_dir(write_files(Path("data"), files)).values()
    assert first.source == AudioSource(str(tmp_path / "audio/my file.wav"))
    assert (first.id, first.speaker, first.end, first.columns) == ("1_2", "1", 2.5, {"gender": "m", "bdi": "4"})
    assert second.source == AudioSource("sox x.sph -t wav -", is_pipe=True)
    assert (second.start, second.end, second.channel, second.columns["bdi"]) == (0.5, None, 1, "30")
    assert (third.source.location, third.problem) == (str(tmp_path / "all.ark:3"), "")
    assert "'typo'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"utt2spk": "a s\nb s\n"}, "utt2spk, line 2: 'b' has no audio"),
        ({"utt2spk": "a s\nb s\n", "segments": "a a 0 1\nb a 2 1\n"}, "segments, line 2: .* from 2 to 1"),
        ({"utt2spk": "a s\nb s\n", "segments": "a a 0 1\nb a 2\n"}, "line 2: 'a 2' is not"),
        ({"utt2spk": "a s\nb s\n", "segments": "a a 0 1\n"}, "'b' is not in segments"),
    ],
)
def test_read_data_dir_raises_for_invalid_utterance_only_if_speakers_are_required(tmp_path, files, message):
    write_files(tmp_path, {"wav.scp": "a /a.wav\n", **files})
    with pytest.raises(UserError, match=message):
        read_data_dir(tmp_path)
    assert [bool(u.problem) for u in read_data_dir(tmp_path, need_speakers=False).values()] == [False, True]


def test_read_data_dir_accepts_missing_utt2spk_only_if_speakers_are_optional(tmp_path):
    write_files(tmp_path, {"wav.scp": "a /a.wav\n"})
    assert read_data_dir(tmp_path, need_speakers=False)["a"].speaker == ""
    with pytest.raises(UserError, match="no utt2spk"):
        read_data_dir(tmp_path)


def test_corpus_inputs_import_does_not_load_numpy():
    code = "import sys, voxmood.corpora.inputs; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(voxmood.__file__).parents[1]).returncode == 0
