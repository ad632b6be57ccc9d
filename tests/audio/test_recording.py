import os
import shlex
import struct
import tracemalloc

import av
import numpy as np
import pytest

from helpers.audio import RATE, make_speech, make_tone, write_audio, write_encoded
from voxmood.audio.recording import Recording, cut_segment, load_recording
from voxmood.data.utterances import AudioSource
from voxmood.errors import UnusableError

SPEECH = make_speech(2)


def load_samples(path, channel=None):
    return load_recording(AudioSource(str(path)), RATE, channel).samples


def load_pipe(command):
    return load_recording(AudioSource(command, is_pipe=True), RATE, None).samples


def get_failure_reason(path, channel=None):
    with pytest.raises(UnusableError) as error_info:
        load_samples(path, channel)
    message = str(error_info.value)
    assert "\n" not in message and str(path) not in message
    return message


def compute_peak_correlation(actual, expected):
    """Return the maximum normalised cross-correlation over all lags, since codecs add a delay."""
    size = len(actual) + len(expected)
    correlation = np.fft.irfft(np.fft.rfft(actual, size) * np.fft.rfft(expected, size).conj())
    return correlation.max() / np.linalg.norm(actual) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "format_and_subtype",
    [
        "WAV PCM_16",
        "WAV PCM_24",
        "WAV PCM_32",
        "WAV FLOAT",
        "WAV DOUBLE",
        "WAVEX PCM_16",
        "RF64 PCM_16",
        "RF64 PCM_24",
        "W64 PCM_16",
        "FLAC PCM_16",
        "NIST PCM_16",
        "AIFF PCM_16",
    ],
)
def test_load_recording_decodes_lossless_formats_exactly_and_rejects_truncation(tmp_path, format_and_subtype):
    container, subtype = format_and_subtype.split()
    path = write_audio(tmp_path / "ığ $x; 'a':1.WAV", SPEECH, format=container, subtype=subtype)
    samples = load_samples(path)
    assert samples.dtype == np.float32
    np.testing.assert_array_equal(samples, SPEECH)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "truncated" in get_failure_reason(path)


def test_load_recording_ignores_non_utf8_tags(tmp_path):
    path = write_encoded(tmp_path / "a.m4a", SPEECH, "aac")
    clean = load_samples(path)
    assert b"Lavf" in path.read_bytes() and b"SoundHandler" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe4\xffF").replace(b"SoundHandler", b"S\xf6undHandler"))
    np.testing.assert_array_equal(load_samples(path), clean)


@pytest.mark.parametrize("format_and_subtype", ["WAV PCM_U8", "WAV ULAW", "NIST ULAW", "OGG OPUS", "OGG VORBIS"])
def test_load_recording_decodes_lossy_libsndfile_formats(tmp_path, format_and_subtype):
    container, subtype = format_and_subtype.split()
    samples = load_samples(write_audio(tmp_path / "a", SPEECH, format=container, subtype=subtype))
    assert len(samples) == len(SPEECH) and compute_peak_correlation(samples, SPEECH) > 0.95


@pytest.mark.parametrize("name, codec", [("a.m4a", "aac"), ("a.mp4", "aac"), ("a.mpg", "mp2"), ("a.mp3", "mp3")])
@pytest.mark.parametrize("stereo", [False, True])
def test_load_recording_decodes_ffmpeg_formats(tmp_path, name, codec, stereo):
    path = write_encoded(tmp_path / name, np.stack([SPEECH, -SPEECH], 1) if stereo else SPEECH, codec)
    samples = load_samples(path)
    assert abs(len(samples) - len(SPEECH)) < 0.15 * RATE and compute_peak_correlation(samples, SPEECH) > 0.95


@pytest.mark.parametrize(
    "name, codec, options",
    [("a.mp4", "aac", {}), ("a.mp4", "aac", {"movflags": "faststart"}), ("a.mp3", "mp3", {})],
)
def test_load_recording_rejects_truncated_lossy_files(tmp_path, name, codec, options):
    path = write_encoded(tmp_path / name, SPEECH, codec, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "truncated" in get_failure_reason(path)


def test_load_recording_rejects_video_without_audio(tmp_path):
    path = tmp_path / "a.mp4"
    with av.open(str(path), "w") as container:
        track = container.add_stream("mpeg4", rate=25, width=16, height=16)
        frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
        container.mux([*track.encode(frame), *track.encode(None)])
    assert "no audio track" in get_failure_reason(path)


@pytest.mark.parametrize(
    "name, text",
    [
        ("list.wav", "ffconcat version 1.0\nfile other.mp3\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.mp3\n#EXT-X-ENDLIST\n"),
    ],
)
def test_load_recording_rejects_playlists(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    write_encoded(tmp_path / "other.mp3", SPEECH, "mp3")
    (tmp_path / name).write_text(text)
    assert "not audio" in get_failure_reason(tmp_path / name)


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 96000])
def test_load_recording_preserves_pitch_phase_and_length_when_resampling(tmp_path, rate):
    path = write_audio(tmp_path / "a.wav", make_tone(7, 440, rate), rate)
    recording = load_recording(AudioSource(str(path)), RATE, None)
    assert (recording.native_rate, recording.seconds) == (rate, 7)
    np.testing.assert_allclose(recording.samples[200:-200], make_tone(7, 440)[200:-200], atol=1e-4)


@pytest.mark.parametrize("gains", [(1, 1), (1, 0), (0, 1), (1, -1), (0, 1, -1), (1, -1, 1, -1)])
def test_load_recording_downmixes_without_cancellation(tmp_path, gains):
    np.testing.assert_array_equal(load_samples(write_audio(tmp_path / "a.wav", np.outer(SPEECH, gains))), SPEECH)


def test_load_recording_follows_polarity_change(tmp_path):
    left = np.tile(SPEECH, 16)
    right = np.concatenate([left[: len(left) // 2], -left[len(left) // 2 :]])
    samples = load_samples(write_audio(tmp_path / "a.wav", np.stack([left, right], 1)))
    assert samples @ left / (left @ left) > 0.95


def test_load_recording_averages_or_selects_channels(tmp_path):
    other = make_speech(2, seed=1)
    path = write_audio(tmp_path / "a.wav", np.stack([SPEECH, other], 1))
    np.testing.assert_array_equal(load_samples(path), (SPEECH + other) / 2)
    np.testing.assert_array_equal(load_samples(path, channel=1), other)
    assert "no channel 2" in get_failure_reason(path, channel=2)


@pytest.mark.parametrize("length", [0, 0x7FFFF000, 0xFFFFFFFF])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_load_recording_reads_streamed_wav_to_end(tmp_path, length, subtype):
    path = write_audio(tmp_path / "a.wav", SPEECH, subtype=subtype)
    content = bytearray(path.read_bytes())
    for position in (4, content.index(b"data") + 4):
        struct.pack_into("<I", content, position, length)
    path.write_bytes(content)
    np.testing.assert_array_equal(load_samples(path), SPEECH)
    np.testing.assert_array_equal(load_pipe(f"cat {shlex.quote(str(path))}"), SPEECH)


def test_load_recording_skips_metadata_chunks(tmp_path):
    path = write_audio(tmp_path / "a.wav", SPEECH)
    content, odd_chunk = path.read_bytes(), b"LIST" + struct.pack("<I", 51) + b"x" * 52
    path.write_bytes(content[:36] + odd_chunk + content[36:] + odd_chunk)
    np.testing.assert_array_equal(load_samples(path), SPEECH)


def test_load_recording_reads_archive_entries(tmp_path):
    first, second = (write_audio(tmp_path / "a.wav", part).read_bytes() for part in (SPEECH, -SPEECH))
    (tmp_path / "wav.ark").write_bytes(b"a " + first + b"b " + second)
    np.testing.assert_array_equal(load_samples(tmp_path / "wav.ark:2"), SPEECH)
    np.testing.assert_array_equal(load_samples(tmp_path / f"wav.ark:{len(first) + 4}"), -SPEECH)
    assert "offset" in get_failure_reason(tmp_path / "wav.ark:3")


def test_load_recording_reports_cause_for_invalid_input(tmp_path):
    path = tmp_path / "a.wav"
    assert "missing" in get_failure_reason(path)
    assert "directory" in get_failure_reason(tmp_path)
    os.mkfifo(tmp_path / "fifo.wav")
    assert "not a file" in get_failure_reason(tmp_path / "fifo.wav")
    for content, cause in [
        (b"", "empty"),
        (b"path,score\n" * 99, "not audio"),
        (b"RIFF0000WAVEfm", "header"),
    ]:
        path.write_bytes(content)
        assert cause in get_failure_reason(path)
    assert "no samples" in get_failure_reason(write_audio(path, SPEECH[:0]))
    assert "100 Hz" in get_failure_reason(write_audio(path, SPEECH, 100))
    for invalid_sample in (np.nan, np.inf):
        assert "NaN" in get_failure_reason(
            write_audio(path, np.append(SPEECH, np.float32(invalid_sample)), subtype="FLOAT")
        )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.sph", "a.ogg", "a.m4a"])
def test_load_recording_returns_finite_samples_or_reason_for_corrupt_header(tmp_path, name):
    path = tmp_path / name
    if name == "a.m4a":
        write_encoded(path, SPEECH[:4000], "aac", movflags="faststart")
    else:
        write_audio(path, SPEECH[:4000], format={"a.sph": "NIST"}.get(name, name[2:]))
    original, rng = np.frombuffer(path.read_bytes(), np.uint8), np.random.default_rng(0)
    for _ in range(60):
        corrupted = original.copy()
        corrupted[rng.integers(rng.choice([48, 800]), size=2)] = rng.integers(256, size=2)
        path.write_bytes(corrupted.tobytes())
        try:
            assert np.isfinite(load_samples(path)).all()
        except UnusableError as error:
            assert "; " in str(error)


def test_load_recording_reports_command_and_status_of_failed_pipe():
    with pytest.raises(UnusableError, match=r"`echo no disk >&2; exit 3` failed, exit status 3 \(no disk\)"):
        load_pipe("echo no disk >&2; exit 3")
    with pytest.raises(UnusableError, match="`true` printed nothing, exit status 0"):
        load_pipe("true")


def test_load_recording_enforces_duration_and_pipe_limits(tmp_path, monkeypatch):
    monkeypatch.setattr("voxmood.audio.decoders.MAX_HOURS", 1 / 3600)
    assert "exceeds the maximum" in get_failure_reason(write_audio(tmp_path / "a.wav", SPEECH))
    assert "exceeds the maximum" in get_failure_reason(write_encoded(tmp_path / "a.mpg", SPEECH, "mp2"))
    monkeypatch.setattr("voxmood.audio.recording.MAX_PIPE_GIB", 0)
    with pytest.raises(UnusableError, match="printed over"):
        load_pipe("yes")


def test_load_recording_keeps_peak_memory_near_output_size(tmp_path):
    path = write_audio(tmp_path / "a.wav", np.ones((48000 * 240, 2), np.int16), 48000)
    tracemalloc.start()
    samples = load_samples(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(samples) == 240 * RATE and peak < 1.5 * samples.nbytes


def test_cut_segment_rounds_times_and_rejects_invalid_ranges():
    recording = Recording(SPEECH, RATE, RATE)
    middle = cut_segment(recording, 0.49999, 1.00001)
    assert np.shares_memory(middle, SPEECH)
    np.testing.assert_array_equal(middle, SPEECH[8000:16000])
    for end in (None, -1, 2.5):
        np.testing.assert_array_equal(cut_segment(recording, 1, end), SPEECH[RATE:])
    for start, end in [(1, 2.51), (2.1, 2.2), (3, None), (1, 1), (-1, 1)]:
        with pytest.raises(UnusableError, match="check its times"):
            cut_segment(recording, start, end)
