"""Ogg Opus, the format of voice notes, decoded to libsndfile's samples in little over half of its time.

soundfile's wheels contain an unoptimised libopus. PyAV's contain an optimised one, but FFmpeg runs it only at 48 kHz,
so the packets are passed directly to that libopus.
"""

import ctypes
import struct
from collections.abc import Iterator
from functools import cache
from typing import IO

import av
import numpy as np

from voxmood.audio.decoders import BLOCK_FRAMES, Block, DecodeError, check_duration

_RATES = (8000, 12000, 16000, 24000, 48000)  # libopus's output rates. Ogg counts samples at the highest
_MAX_PACKET_FRAMES = 5760


@cache
def _load_libopus() -> ctypes.CDLL:
    """Load PyAV's extension module, whose handle also resolves the symbols of the libraries that it links to."""
    library = ctypes.CDLL(av._core.__file__)
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    library.opus_decoder_init.argtypes = [pointer, integer, integer]
    library.opus_decode_float.argtypes = [pointer, ctypes.c_char_p, integer, pointer, integer, integer]
    return library


def decode_opus(stream: IO[bytes]) -> Iterator[Block]:
    """Decode a complete mono or stereo file with no gain in its header. Raise `DecodeError` for any other file."""
    stream.seek(0)
    try:
        with av.open(stream, "r", format="ogg") as container:
            track = container.streams.audio[0]
            header = track.codec_context.extradata or b""
            channels, pre_skip, input_rate, gain, mapping = struct.unpack_from("<BHIhB", header, 9)
            if gain or mapping or channels > 2 or track.start_time or len(container.streams) > 1:
                raise DecodeError
            rate = next((supported for supported in _RATES if supported >= input_rate), _RATES[-1])
            decimation = _RATES[-1] // rate
            position, frame_count = -(pre_skip // decimation), ((track.duration or 0) - pre_skip) // decimation
            check_duration(frame_count / rate)
            packets = (bytes(packet) for packet in container.demux(track) if packet.size)
            for samples in _decode_packets(packets, rate, channels):
                if len(trimmed := samples[max(-position, 0) : max(frame_count - position, 0)]):
                    yield Block(rate, trimmed)
                position += len(samples)
    except av.FFmpegError, AttributeError, IndexError, struct.error:  # AttributeError: a PyAV without libopus
        raise DecodeError from None
    if not 0 <= position - frame_count < _MAX_PACKET_FRAMES:
        raise DecodeError


def _decode_packets(packets: Iterator[bytes], rate: int, channels: int) -> Iterator[np.ndarray]:
    """Yield float32 blocks of shape (frames, channels)."""
    library = _load_libopus()
    decoder = ctypes.create_string_buffer(library.opus_decoder_get_size(channels))
    if library.opus_decoder_init(decoder, rate, channels):
        raise DecodeError
    frame_count = BLOCK_FRAMES
    while frame_count >= BLOCK_FRAMES:
        block, frame_count = np.empty((BLOCK_FRAMES + _MAX_PACKET_FRAMES, channels), np.float32), 0
        address, frame_bytes = block.ctypes.data, block.strides[0]
        while frame_count < BLOCK_FRAMES and (packet := next(packets, None)):
            output = address + frame_count * frame_bytes
            if (decoded := library.opus_decode_float(decoder, packet, len(packet), output, _MAX_PACKET_FRAMES, 0)) < 0:
                raise DecodeError
            frame_count += decoded
        yield block[:frame_count]
