"""Decoding of the irregular files that phones, browsers and recorders write."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from helpers.audio import RATE, make_speech, write_audio, write_encoded
from voxmood.audio.recording import load_recording
from voxmood.data.utterances import AudioSource
from voxmood.errors import UnusableError

FIRST, SECOND = make_speech(2, 1), make_speech(2, 2)
BOTH = np.append(FIRST, SECOND)


def load_samples(path):
    return load_recording(AudioSource(str(path)), RATE).samples


def find_offset_seconds(samples, excerpt):
    size = len(samples) + len(excerpt)
    correlation = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(excerpt, size).conj(), size)
    assert correlation.max() > 0.5 * excerpt @ excerpt
    return correlation.argmax() / RATE


def write_tracks(path, codec, *tracks, default=0, shift=0.0):
    """Encode `tracks`, adding `shift` seconds to the timestamps of the packets after 2 s."""
    with av.open(str(path), "w") as container:
        streams = [container.add_stream(codec, rate=RATE, layout="mono") for _ in tracks]
        for index, stream in enumerate(streams):
            stream.disposition = av.stream.Disposition.default.value * (index == default)
        for stream, samples in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.rate, frame.pts, frame.time_base = RATE, 0, Fraction(1, RATE)
            for packet in [*stream.encode(frame), *stream.encode(None)]:
                offset = round(shift / packet.time_base) if packet.pts * packet.time_base > 2 else 0
                packet.pts = packet.dts = packet.pts + offset
                container.mux(packet)
    return path


@pytest.mark.parametrize(
    ("name", "codec"), [("a.webm", "libopus"), ("a.m4a", "aac"), ("a.mkv", "aac"), ("a.ts", "mp2")]
)
def test_load_recording_fills_timestamp_gap_with_silence(name, codec, tmp_path):
    samples = load_samples(write_tracks(tmp_path / name, codec, BOTH, shift=3))
    offsets = find_offset_seconds(samples, FIRST), find_offset_seconds(samples, SECOND)
    assert offsets == pytest.approx((0, 5), abs=0.1)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_load_recording_selects_default_track_unless_silent(name, tmp_path):
    samples = load_samples(write_tracks(tmp_path / name, "aac", FIRST, SECOND, default=1))
    assert find_offset_seconds(samples, SECOND) < 0.1
    assert find_offset_seconds(load_samples(write_tracks(tmp_path / name, "aac", 0 * FIRST, SECOND)), SECOND) < 0.1


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("flac", "flac"),
        ("opus", "libopus"),
        ("webm", "libopus"),
        ("mp3", "mp3"),
        ("aac", "aac"),
        ("m4a", "aac"),
    ],
)
def test_load_recording_reads_concatenated_files_with_different_formats(suffix, codec, tmp_path):
    stereo = np.repeat(SECOND, 6).reshape(-1, 2)
    parts = (
        write_encoded(tmp_path / f"a.{suffix}", FIRST, codec),
        write_encoded(tmp_path / f"b.{suffix}", stereo, codec, 3 * RATE),
    )
    (tmp_path / "joined").write_bytes(b"".join(part.read_bytes() for part in parts))
    samples = load_samples(tmp_path / "joined")
    times = find_offset_seconds(samples, FIRST), find_offset_seconds(samples, SECOND), len(samples) / RATE
    assert times == pytest.approx((0, 2, 4), abs=0.3)


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24"])
@pytest.mark.parametrize("size", [lambda actual: actual // 2, lambda actual: actual + 2, lambda _: 2**32 - 38])
def test_load_recording_reads_all_samples_despite_wrong_wav_size(size, subtype, tmp_path):
    content = bytearray((path := write_audio(tmp_path / "a.wav", BOTH, subtype=subtype)).read_bytes())
    struct.pack_into("<I", content, 40, size(len(content) - 44))
    path.write_bytes(content)
    np.testing.assert_array_equal(load_samples(path), BOTH)


def test_load_recording_reads_big_endian_wav(tmp_path):
    np.testing.assert_array_equal(load_samples(write_audio(tmp_path / "a.wav", BOTH, endian="BIG")), BOTH)


@pytest.mark.parametrize(
    ("name", "codec", "corrupt"),
    [
        ("a.mp3", "mp3", lambda content: content + bytes(50_000)),
        ("a.mp3", "mp3", lambda content: content[:4000] + bytes(200) + content[4200:]),
        ("a.aac", "aac", lambda content: content[:-3]),
    ],
)
def test_load_recording_skips_corrupt_packet(name, codec, corrupt, tmp_path):
    path = write_encoded(tmp_path / name, BOTH, codec)
    path.write_bytes(corrupt(path.read_bytes()))
    assert find_offset_seconds(load_samples(path), SECOND) == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize(
    ("name", "codec", "cause"),
    [("a.opus", "libopus", "truncated"), ("a.webm", "libopus", "truncated"), ("a.m4a", "aac", "unfinished")],
)
def test_load_recording_reports_truncation(name, codec, cause, tmp_path):
    path = write_encoded(tmp_path / name, BOTH, codec)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])
    with pytest.raises(UnusableError, match=cause):
        load_samples(path)


def test_load_recording_reports_unsupported_dictaphone_format(tmp_path):
    (tmp_path / "a.ds2").write_bytes(b"\x03ds2" + bytes(2000))
    with pytest.raises(UnusableError, match="dictaphone"):
        load_samples(tmp_path / "a.ds2")
