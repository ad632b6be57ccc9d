"""Decoder selection and integrity checks: from an open audio file to blocks of float32 samples.

16-bit WAV is read directly, Ogg Opus by libopus, and libsndfile's other formats by libsndfile. FFmpeg decodes the
rest, and any file on which those fail. Decoders ignore a wrong length in a header, so lengths are checked here.
"""

import io
import re
import struct
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import IO, NamedTuple

import numpy as np

from voxmood.errors import UnusableError

MAX_HOURS = 6
BLOCK_FRAMES = 1 << 17
_SIZE_TOLERANCE_BYTES = 2048  # writers miscount by a padding byte, or by the size of their header
_WAVE_FORMAT_PCM, _WAVE_FORMAT_EXTENSIBLE = 1, 0xFFFE
_MAX_CHUNKS = 1000
_MIN_TRAILING_AUDIO_BYTES = 4096  # fewer are padding or a tag
_MIN_PART_BYTES, _SCAN_BYTES = 1000, 1 << 20
# MP3 is left to FFmpeg: libsndfile stops at an estimated length when the file declares none.
_SOUNDFILE_MAGIC = (b"RIFF", b"RIFX", b"RF64", b"riff", b"fLaC", b"OggS", b"NIST", b"FORM", b".snd", b"caff")
# Patterns for the first bytes of the formats whose decoders stop at the start of a concatenated file.
_SIGNATURES = (
    rb"RIFF....WAVE",
    rb"FORM....AIF[FC]",
    rb"fLaC[\0\x80]\0\0\x22",
    rb"OggS\0\x02\0{8}",
    rb"\x1aE\xdf\xa3.{4,40}\x42\x82.(webm|matroska)",
    rb"\0\0\0.ftyp[ -~]{4}",
)


class Block(NamedTuple):
    rate: int
    samples: np.ndarray  # (frames, channels), float32


class _WavHeader(NamedTuple):
    rate: int
    channels: int
    is_pcm16: bool
    data_bytes: int  # present in the file
    is_open_ended: bool  # the declared size is a placeholder, or more samples follow it


class DecodeError(UnusableError):
    """One decoder failed on one track. Another decoder or track may succeed."""

    def __init__(self, reason: str = "the audio stream is corrupt or truncated; copy the file again") -> None:
        super().__init__(reason)


def make_truncation_error(actual_length: float, declared_length: float) -> UnusableError:
    percent = int(100 * actual_length / declared_length)
    return UnusableError(f"truncated: the file has {percent}% of the length in its header; copy the file again")


def check_duration(seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise UnusableError(f"the duration exceeds the maximum of {MAX_HOURS} hours; split the file")


def split_concatenated_files(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """Yield a stream for each file that was concatenated into `stream`. This is nearly always `stream` itself."""
    offset, header = stream.tell(), stream.read(64)
    signature = next((pattern for pattern in _SIGNATURES if re.match(pattern, header, re.DOTALL)), None)
    starts, size = [0], stream.seek(0, io.SEEK_END)
    is_single_wav = header.startswith(b"RIFF") and int.from_bytes(header[4:8], "little") + 8 == size
    if signature and not offset and not is_single_wav:
        for position in range(0, size, _SCAN_BYTES):
            stream.seek(position)
            for match in re.finditer(signature, stream.read(_SCAN_BYTES + 64), re.DOTALL):
                if position + match.start() > starts[-1] + _MIN_PART_BYTES:
                    starts.append(position + match.start())
    for start, end in zip(starts, [*starts[1:], size], strict=True):
        stream.seek(offset + start)
        yield stream if len(starts) == 1 else io.BytesIO(stream.read(end - start))


def iterate_decoders(stream: IO[bytes]) -> Generator[Iterator[Block]]:
    """Yield a block iterator for each decoder that suits the content of `stream`, in order of preference."""
    offset = stream.tell()
    wav = _read_wav_header(stream, is_whole_file=not offset)
    if wav and wav.is_pcm16:
        yield _decode_pcm16(stream, wav)
        return
    if offset:
        raise UnusableError("no 16-bit WAV starts at that archive offset; rebuild wav.scp with its archive")
    stream.seek(0)
    if not (header := stream.read(1024)):
        raise UnusableError("the file is empty; copy or export it again")
    if header.startswith(b"OggS"):
        _check_last_ogg_page(stream)
        if header[28:36] == b"OpusHead":
            from voxmood.audio.opus_decoder import decode_opus

            yield decode_opus(stream)
    is_open_ended = bool(wav and wav.is_open_ended)
    if header.startswith(_SOUNDFILE_MAGIC) and not is_open_ended:
        yield _decode_with_soundfile(stream, header)
    from voxmood.audio.ffmpeg_decoder import iterate_track_decoders

    yield from iterate_track_decoders(stream, header, is_open_ended)


def _read_wav_header(stream: IO[bytes], is_whole_file: bool) -> _WavHeader | None:
    """Parse from the current position up to the first sample. Return None if `stream` is not a WAV file."""
    magic = stream.read(12)
    if magic[:4] not in (b"RIFF", b"RF64") or magic[8:] != b"WAVE":
        return None
    try:
        chunks, size = _read_chunks_before_data(stream)
        encoding, channels, rate, _, frame_bytes, bits = struct.unpack_from("<HHIIHH", chunks[b"fmt "])
        if encoding == _WAVE_FORMAT_EXTENSIBLE:
            (encoding,) = struct.unpack_from("<H", chunks[b"fmt "], 24)
        if b"ds64" in chunks:
            (size,) = struct.unpack_from("<Q", chunks[b"ds64"], 8)
    except struct.error, KeyError:
        raise UnusableError("the WAV header is corrupt or truncated; copy the file again") from None
    start = stream.tell()
    available = stream.seek(0, io.SEEK_END) - start
    _check_size(available, size)
    stream.seek(start + size + size % 2)
    is_open_ended = _is_placeholder(size) or (is_whole_file and not _is_metadata(stream.read(8), available - size))
    stream.seek(start)
    is_pcm16 = encoding == _WAVE_FORMAT_PCM and bits == 16 and frame_bytes == 2 * channels > 0
    return _WavHeader(rate, channels, is_pcm16, available if is_open_ended else min(size, available), is_open_ended)


def _read_chunks_before_data(stream: IO[bytes]) -> tuple[dict[bytes, bytes], int]:
    """Return the first 40 bytes of each chunk by name, and the declared size of the data chunk."""
    chunks: dict[bytes, bytes] = {}
    for _ in range(_MAX_CHUNKS):
        name, size = struct.unpack("<4sI", stream.read(8))
        if name == b"data":
            return chunks, size
        chunks[name] = stream.read(min(size, 40))
        stream.seek(size + size % 2 - len(chunks[name]), io.SEEK_CUR)
    raise KeyError("data")


def _is_metadata(prefix: bytes, size: int) -> bool:
    """Return whether the `size` bytes after the data chunk are metadata, rather than samples that the header omits."""
    is_chunk = re.match(rb"[\w ]{4}", prefix) and int.from_bytes(prefix[4:], "little") <= size
    return size < _MIN_TRAILING_AUDIO_BYTES or bool(is_chunk) or prefix.startswith((b"ID3", b"APETAGEX"))


def _is_placeholder(size: int) -> bool:
    """Return whether `size` is 0 or near 2 or 4 GiB, the values left by writers that cannot seek."""
    return size == 0 or 0x7E000000 <= size <= 0x80001000 or 0xFFF00000 <= size <= 0xFFFFFFFF


def _check_size(actual_bytes: int, declared_bytes: int) -> None:
    tolerance = min(_SIZE_TOLERANCE_BYTES, declared_bytes // 50)
    if actual_bytes < declared_bytes - tolerance and not _is_placeholder(declared_bytes):
        raise make_truncation_error(actual_bytes, declared_bytes)


def _check_last_ogg_page(stream: IO[bytes]) -> None:
    """Detect truncation. Ogg declares no length, but even an interrupted recorder writes complete pages."""
    stream.seek(max(0, stream.seek(0, io.SEEK_END) - 66_000))
    page = b"OggS\0" + stream.read().rpartition(b"OggS\0")[2]
    if len(page) < 28 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
        raise UnusableError("truncated: the last Ogg page is incomplete; copy the file again")


def _decode_pcm16(stream: IO[bytes], wav: _WavHeader) -> Iterator[Block]:
    frame_count = wav.data_bytes // (2 * wav.channels)
    check_duration(frame_count / max(wav.rate, 1))
    for start in range(0, frame_count, BLOCK_FRAMES):
        size = min(BLOCK_FRAMES, frame_count - start) * 2 * wav.channels
        if len(content := stream.read(size)) < size:
            raise DecodeError
        samples = np.multiply(np.frombuffer(content, "<i2"), 2.0**-15, dtype=np.float32)
        yield Block(wav.rate, samples.reshape(-1, wav.channels))


def _decode_with_soundfile(stream: IO[bytes], header: bytes) -> Iterator[Block]:
    """Raise `DecodeError` where libsndfile fails, as on compressed SPHERE, Ogg video or FLAC of unknown length."""
    import soundfile

    stream.seek(0)
    with suppress(soundfile.LibsndfileError), soundfile.SoundFile(stream, "r") as reader:
        if reader.frames == np.iinfo(np.int64).max:
            raise DecodeError
        # libsndfile reduces the length of a truncated SPHERE, AIFF or Wave64 file, and at most logs the change.
        if (declared := re.search(rb"\nsample_count -i (\d+)", header)) and reader.frames < int(declared[1]):
            raise make_truncation_error(reader.frames, int(declared[1]))
        if sizes := re.search(r"(?:SSND|riff|data) : (\d+) \(should be (\d+)", reader.extra_info):
            _check_size(int(sizes[2]), int(sizes[1]))
        check_duration(reader.frames / reader.samplerate)
        frame_count = 0
        while len(samples := reader.read(BLOCK_FRAMES, "float32", always_2d=True)):
            frame_count += len(samples)
            yield Block(reader.samplerate, samples)
        if frame_count >= reader.frames - reader.samplerate // 10:
            return
    raise DecodeError
