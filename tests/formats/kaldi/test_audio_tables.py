"""wav.scp and segments select the same samples after a copy by Kaldi's scripts, and in Kaldi's programs."""

import shlex
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from helpers.lists import assert_kaldi_accepts, copy_known_tables, write_files
from voxmood.data.utterances import AudioSource, Utterance
from voxmood.formats.kaldi.data_dir import read_data_dir, write_data_dir
from voxmood.formats.kaldi.tables import read_table, write_table

SAMPLES = np.random.default_rng(0).integers(-9000, 9000, (8000, 3), dtype=np.int16)


@pytest.fixture(params=["file", "pipe", "archive"])
def source(request, tmp_path):
    path = tmp_path / 'it\'s "a" $(touch ran); [ş]*.wav'
    soundfile.write(path, SAMPLES, 8000)
    (tmp_path / "all.ark").write_bytes(b"r " + path.read_bytes())
    return {
        "file": AudioSource(str(path)),
        "pipe": AudioSource(f"cat {shlex.quote(str(path))} # a comment", is_pipe=True),
        "archive": AudioSource(f"{tmp_path}/all.ark:2"),
    }[request.param]


def make_channel_utterances(source, channels, **times):
    return {f"s{n}": Utterance(f"s{n}", source, f"s{n}", channel=c, **times) for n, c in enumerate(channels)}


def get_audio_fields(utterances):
    return [(row.source, row.channel, row.start, row.end) for row in utterances.values()]


@pytest.mark.parametrize("times", [{}, {"start": 0.25, "end": 0.75}])
def test_kaldi_copy_preserves_channels(tmp_path, source, times):
    utterances = make_channel_utterances(source, [0, 1, 2, None], **times)
    write_data_dir(tmp_path / "data", utterances)
    assert_kaldi_accepts(tmp_path / "data")
    assert read_data_dir(tmp_path / "data") == utterances
    assert get_audio_fields(
        read_data_dir(copy_known_tables(tmp_path / "data", tmp_path / "copy", "1-"))
    ) == get_audio_fields(utterances)


@pytest.mark.skipif(not (shutil.which("wav-copy") and shutil.which("sox")), reason="needs Kaldi's programs and sox")
@pytest.mark.parametrize(
    ("times", "span"),
    [({}, slice(None)), ({"start": 0.25, "end": 0.75}, slice(2000, 6000))],
    ids=["recording", "segment"],
)
def test_kaldi_programs_read_selected_channel(tmp_path, source, times, span):
    utterances = make_channel_utterances(source, [0, 1, 2], **times)
    write_data_dir(tmp_path / "data", utterances)
    write_table(tmp_path / "out.scp", {key: f"{key}.wav" for key in utterances})
    program = "extract-segments scp:data/wav.scp data/segments" if times else "wav-copy scp:data/wav.scp"
    subprocess.run([*program.split(), "scp:out.scp"], cwd=tmp_path, check=True)
    for key, row in utterances.items():
        assert np.array_equal(soundfile.read(tmp_path / f"{key}.wav", dtype="int16")[0], SAMPLES[span, row.channel])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("times", [{}, {"start": 0.25, "end": 0.75}])
def test_kaldi_copy_preserves_unusable_marker(tmp_path, source, times):
    utterances = make_channel_utterances(source, [1, 1], **times)
    utterances["s0"] = replace(utterances["s0"], problem="its transcript is missing")
    write_data_dir(tmp_path / "data", utterances)
    assert_kaldi_accepts(tmp_path / "data")
    assert read_data_dir(tmp_path / "data") == utterances
    copied = read_data_dir(copy_known_tables(tmp_path / "data", tmp_path / "copy"))
    assert get_audio_fields(copied) == get_audio_fields(utterances)
    assert [bool(row.problem) for row in copied.values()] == [True, False]


def test_kaldi_copy_preserves_open_end_until_end_time_is_edited(tmp_path):
    soundfile.write(tmp_path / "a.wav", SAMPLES, 8000)
    source = AudioSource(str(tmp_path / "a.wav"))
    utterances = {"a": Utterance("a", source, "a", 0.5, None, 1), "b": Utterance("b", source, "b", 0.5, 1.0, 1)}
    write_data_dir(tmp_path / "data", utterances)
    assert_kaldi_accepts(tmp_path / "data")
    copy = copy_known_tables(tmp_path / "data", tmp_path / "copy")
    assert get_audio_fields(read_data_dir(copy)) == get_audio_fields(utterances)
    write_files(copy, {"segments": (copy / "segments").read_text().replace(" 1.0\n", " 0.75\n")})
    assert [row.end for row in read_data_dir(copy).values()] == [0.75, 0.75]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (" --comment voxmood", ""),
        ("remix 2", "remix 2 | sox -t wav - -t wav - speed 0.9"),
        ("/a.wav", "$HOME/a.wav"),
        ("/a.wav", "/a.wav /b.wav"),
        ("/a.wav", "'/a.wav"),
        ("/a.wav", " "),
    ],
)
def test_read_data_dir_treats_modified_channel_command_as_user_pipe(tmp_path, old, new):
    write_data_dir(tmp_path, make_channel_utterances(AudioSource("/a.wav"), [1]))
    command = read_table(tmp_path / "wav.scp")["s0"].replace(old, new)
    write_table(tmp_path / "wav.scp", {"s0": command})
    assert get_audio_fields(read_data_dir(tmp_path)) == [(AudioSource(command[:-2], is_pipe=True), None, 0.0, None)]


def test_read_data_dir_supports_version_0_2_tables(tmp_path):
    files = {
        "wav.scp": "r /a.wav\n",
        "segments": "a r 1.0 2.5\nb r 1.0 2.5\n",
        "utt2spk": "a a\nb b\n",
        "utt2.channel": "a 1\n",
        "utt2.open_end": "a 2.5\n",
        "utt2lang": "b tr\n",
    }
    utterances = read_data_dir(write_files(tmp_path, files))
    assert get_audio_fields(utterances) == [
        (AudioSource("/a.wav"), 1, 1.0, None),
        (AudioSource("/a.wav"), None, 1.0, 2.5),
    ]
    assert [row.columns for row in utterances.values()] == [{}, {"lang": "tr"}]
