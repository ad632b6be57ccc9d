"""FFmpeg decoding with a media player's semantics: timestamps are followed, and corrupt packets are skipped."""

import itertools
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import av
import numpy as np
from av.stream import Disposition

from voxmood.audio.decoders import BLOCK_FRAMES, Block, DecodeError, check_duration, make_truncation_error
from voxmood.errors import UnusableError

# Self-contained formats only: playlists and scripts, which refer to other files or URLs, are excluded.
_FORMATS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dss,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,w64,wav,wv"
_TIMESTAMPED_FORMATS = ("asf", "avi", "flv", "matroska", "mov", "mpeg", "ogg")  # the others only count packets
_JITTER_SECONDS = 0.1  # timestamps deviate by a packet or two
_MAX_OVERLAP_SECONDS, _MAX_GAP_SECONDS = 1, 3600  # a larger jump is a clock reset, and the audio is contiguous
_MAX_LOST_SECONDS, _MAX_LOST_FRACTION = 0.5, 0.02  # in corrupt packets; a track is rejected if it exceeds both


def iterate_track_decoders(stream: IO[bytes], header: bytes, is_open_ended: bool) -> Iterator[Iterator[Block]]:
    """Yield a block iterator for each audio track, the default track first. `header` is the file's first bytes."""
    with _open_container(stream, header, is_open_ended) as container:
        tracks = sorted(container.streams.audio, key=lambda track: not track.disposition & Disposition.default)
        if not tracks:
            raise UnusableError("the file has no audio track; give the file that contains the audio")
        other_indices = [track.index for track in tracks[1:]]
        yield _decode_track(container, tracks[0], header)
    for index in other_indices:
        with _open_container(stream, header, is_open_ended) as container:
            yield _decode_track(container, container.streams[index], header)


def _open_container(stream: IO[bytes], header: bytes, is_open_ended: bool) -> Any:
    # FFmpeg reads from `stream` and is allowed no protocol, so it cannot open another input.
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    stream.seek(0)
    try:
        return av.open(stream, "r", container_options=options | ({"ignore_length": "1"} if is_open_ended else {}))
    except av.FFmpegError, OSError:
        reason = "not audio in a known format, or truncated; export it as WAV or FLAC"
        if header[4:8] == b"ftyp":
            reason = "no MP4 index: the file is unfinished or truncated; copy it again, or repair it with untrunc"
        elif header[1:4] in (b"dss", b"ds2", b"enc"):
            reason = "unsupported dictaphone format (DSS variant); export it as WAV with the manufacturer's software"
        raise UnusableError(reason) from None


def _decode_track(container: Any, track: Any, header: bytes) -> Iterator[Block]:
    if track.codec_context is None or not track.codec_context.sample_rate:
        raise DecodeError("the audio track cannot be decoded; export it as WAV or FLAC")
    name, origin = container.format.name, (container.start_time or 0) / av.time_base
    declared_seconds = 0.0  # only these formats declare a duration; FFmpeg may estimate others from the bit rate
    if name.startswith(("mov", "flac")):
        declared_seconds = float((track.duration or 0) * (track.time_base or 0))
    elif name == "mp3" and (tag := re.search(rb"(?s)(?:Xing|Info)\0\0\0[\1\3\7\17](....)", header)):
        # Use the tag's frame count. FFmpeg's duration is an estimate once anything has been appended to the file.
        rate = track.codec_context.sample_rate
        declared_seconds = int.from_bytes(tag[1]) * (1152 if rate >= 32_000 else 576) / rate
    elif name.startswith("matroska") and len(container.streams) == 1 and b"\x44\x89" in header:  # Duration element
        declared_seconds = (container.duration or 0) / av.time_base - origin
    check_duration(declared_seconds)
    clock = _PlaybackClock(origin, follows_timestamps=name.startswith(_TIMESTAMPED_FORMATS))
    for run, pairs in itertools.groupby(clock.assign_runs(_decode_frames(container, track)), lambda pair: pair[0]):
        gap_frames = round(run.gap_seconds * run.rate)
        for start in range(0, gap_frames, BLOCK_FRAMES):
            yield Block(run.rate, np.zeros((min(BLOCK_FRAMES, gap_frames - start), run.channels), np.float32))
        converter = av.AudioResampler("flt", rate=run.rate, frame_size=BLOCK_FRAMES)
        for frame in itertools.chain((frame for _, frame in pairs), [None]):
            for converted in converter.resample(frame):
                yield Block(run.rate, converted.to_ndarray().reshape(converted.samples, -1))
    if clock.lost_seconds > max(_MAX_LOST_SECONDS, _MAX_LOST_FRACTION * clock.seconds):
        raise DecodeError
    if clock.seconds < 0.98 * declared_seconds - 0.25:
        raise make_truncation_error(clock.seconds, declared_seconds)


def _decode_frames(container: Any, track: Any) -> Iterator[Any]:
    """Yield the decoded frames of `track`, and for each corrupt packet its duration in seconds."""
    try:
        for packet in container.demux(track):
            try:
                yield from packet.decode()
            except av.FFmpegError:
                yield float((packet.duration or 0) * (packet.time_base or 0)) or 0.02
    except av.FFmpegError:
        raise DecodeError from None


class _FrameRun(NamedTuple):
    """Contiguous frames of one format."""

    start_seconds: float
    gap_seconds: float  # silence before the first frame
    rate: int
    channels: int
    sample_format: str


class _PlaybackClock:
    def __init__(self, origin: float, follows_timestamps: bool) -> None:
        self._origin, self._follows_timestamps = origin, follows_timestamps
        self.seconds = 0.0  # playback position
        self.lost_seconds = 0.0  # in corrupt packets before the last valid one; later ones are padding

    def assign_runs(self, frames: Iterator[Any]) -> Iterator[tuple[_FrameRun, Any]]:
        """Yield each frame with its run, dropping the frames that overlap audio already played."""
        run, corrupt_seconds = None, 0.0
        for frame in frames:
            if isinstance(frame, float):
                corrupt_seconds += frame
                continue
            gap, self.lost_seconds, corrupt_seconds = corrupt_seconds, self.lost_seconds + corrupt_seconds, 0.0
            if self._follows_timestamps and frame.time is not None:
                gap = frame.time - self._origin - self.seconds
                if not -_MAX_OVERLAP_SECONDS < gap < _MAX_GAP_SECONDS:
                    self._origin, gap = self._origin + gap, 0.0
                if gap < -_JITTER_SECONDS:
                    continue
                gap = gap if gap > _JITTER_SECONDS else 0.0
            frame_format = frame.rate, frame.layout.nb_channels, frame.format.name
            if gap or run is None or frame_format != run[2:]:
                run = _FrameRun(self.seconds, gap, *frame_format)
            self.seconds += gap + frame.samples / frame.rate
            yield run, frame
        if corrupt_seconds and not self.seconds:
            raise DecodeError
