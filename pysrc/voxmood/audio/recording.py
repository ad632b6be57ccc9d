"""Loading of files, archive entries and pipes as mono float32 samples at the front end's sample rate."""

import os
import signal
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import IO

import numpy as np

from voxmood.audio import decoders
from voxmood.audio.decoders import Block, DecodeError, check_duration
from voxmood.audio.options import MAX_RATE, MIN_RATE
from voxmood.data.utterances import AudioSource
from voxmood.errors import StoppedError, UnusableError

MAX_PIPE_GIB = 16  # exceeds the longest allowed recording in 96 kHz, 24-bit stereo
_MAX_OVERSHOOT_SECONDS = 0.5
_SILENCE_PEAK_TO_PEAK = 1e-4
_MIN_POLARITY_CORRELATION = 0.3  # below it a channel keeps its sign, so that unrelated channels are never inverted
_SUFFIXES = {b"RIFF": ".wav", b"RF64": ".wav", b"fLaC": ".flac", b"OggS": ".ogg", b"NIST": ".sph", b"FORM": ".aiff"}
# Signals sent by a user or a scheduler, as opposed to those of a crash.
_STOP_SIGNALS = [signal.Signals[f"SIG{name}"] for name in ("HUP", "INT", "KILL", "TERM", "USR1", "USR2", "XCPU")]
# A pipeline's exit status is its last program's, which hides that a signal stopped another and truncated the audio.
_EXIT_IF_STOPPED = (
    'for status in "${PIPESTATUS[@]}"; do '
    f"case $status in {'|'.join(str(128 + number) for number in _STOP_SIGNALS)}) break ;; esac; done; exit $status"
)


@dataclass(frozen=True)
class ChannelPowers:
    powers: np.ndarray  # (frames, channels)
    step_seconds: float


@dataclass(frozen=True)
class Recording:
    samples: np.ndarray  # mono float32; full scale is -1..1
    rate: int
    native_rate: int
    channel_powers: ChannelPowers | None = None  # only for multichannel files

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate


class _PipeFailedError(UnusableError):
    pass


def load_recording(source: AudioSource, rate: int, channel: int | None = None) -> Recording:
    """Decode the zero-based `channel`, or a downmix of all channels, at `rate` Hz. Raise `UnusableError` on failure."""
    with _convert_read_errors(), ExitStack() as cleanup:
        stream = (_open_pipe if source.is_pipe else _open_file)(source.location, cleanup)
        parts = [_decode_file(part, rate, channel) for part in decoders.split_concatenated_files(stream)]
    if len(parts) == 1:
        return parts[0]
    check_duration(sum(part.seconds for part in parts))
    return Recording(np.concatenate([part.samples for part in parts]), rate, parts[0].native_rate)


def cut_segment(recording: Recording, start: float, end: float | None) -> np.ndarray:
    """Return a view from `start` to `end` seconds, rounded to samples. An `end` of None or -1 is the recording's."""
    duration = recording.seconds
    if end is None or end == -1:
        end = duration
    segment = f"the segment from {start:g} to {end:g} s"
    if start >= duration or end > duration + _MAX_OVERSHOOT_SECONDS:
        raise UnusableError(f"{segment} runs past the recording's end at {duration:.2f} s; check its times, in seconds")
    if not 0 <= start < end:
        raise UnusableError(f"{segment} is empty or starts before 0; check its times")
    return recording.samples[int(start * recording.rate + 0.5) : int(end * recording.rate + 0.5)]


def is_plain_file(source: AudioSource) -> bool:
    """Return whether `source` is a path, as opposed to a pipe or an archive entry. The file need not exist."""
    return not source.is_pipe and _split_offset(source.location)[0] == source.location


def copy_recording(source: AudioSource, directory: Path, stem: str) -> Path:
    """Write the undecoded bytes of `source` to `directory`/`stem`, with their format's suffix, and return that path."""
    with ExitStack() as cleanup:
        with _convert_read_errors():
            stream = (_open_pipe if source.is_pipe else _open_file)(source.location, cleanup)
            if offset := stream.tell():  # an archive entry, which ends where its decoder stops reading
                deque(next(decoders.iterate_decoders(stream)), maxlen=0)
            end = stream.tell() if offset else stream.seek(0, os.SEEK_END)
            stream.seek(offset)
            magic = stream.read(4)
        directory.mkdir(parents=True, exist_ok=True)
        with (path := directory / (stem + _SUFFIXES.get(magic, ".audio"))).open("wb") as file:
            file.write(magic)
            while block := stream.read(min(end - stream.tell(), 1 << 20)):
                file.write(block)
    return path


@contextmanager
def _convert_read_errors() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UnusableError("the file is missing; check its path") from None
    except OSError as error:
        raise UnusableError(f"cannot read the file ({error.strerror}); check its path and permissions") from None


def _split_offset(location: str) -> tuple[str, int]:
    """Return the path and byte offset of Kaldi's `archive:offset`. Any other `location` has the offset 0."""
    archive, _, digits = location.rpartition(":")
    is_entry = archive and digits.isdecimal() and len(digits) < 19 and not os.path.exists(location)
    return (archive, int(digits)) if is_entry else (location, 0)


def _open_file(location: str, cleanup: ExitStack) -> IO[bytes]:
    """Open a path, or an archive at its entry's offset."""
    path, offset = _split_offset(location)
    if "\0" in path or not stat.S_ISREG(os.stat(path).st_mode):  # opening a FIFO would block indefinitely
        raise UnusableError("the path is a directory or device, not a file; give the audio file's path")
    stream = cleanup.enter_context(open(path, "rb"))  # noqa: SIM115
    stream.seek(offset)
    return stream


def _open_pipe(command: str, cleanup: ExitStack) -> IO[bytes]:
    """Run a wav.scp `command`, retrying once: some programs report a failure when a scheduler cancels their job."""
    try:
        return _spool_pipe(command, cleanup)
    except _PipeFailedError:
        return _spool_pipe(command, cleanup)


def _spool_pipe(command: str, cleanup: ExitStack) -> IO[bytes]:
    """Return the output of `command` in a temporary file, so that decoders can seek and memory stays bounded."""
    import subprocess
    import tempfile

    output = cleanup.enter_context(tempfile.SpooledTemporaryFile(1 << 25))  # noqa: SIM115
    arguments = ["bash", "-c", f"{command}\n{_EXIT_IF_STOPPED}"]
    with tempfile.TemporaryFile() as stderr:
        with subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr) as process:
            while process.stdout and (block := process.stdout.read(1 << 20)):
                output.write(block)
                if output.tell() > MAX_PIPE_GIB << 30:
                    process.kill()
                    raise UnusableError(f"the command `{command}` printed over {MAX_PIPE_GIB} GiB; split the recording")
        for stop_signal in _STOP_SIGNALS:
            if process.returncode in (-stop_signal, 128 + stop_signal):
                raise StoppedError(f"the command `{command}` was stopped by {stop_signal.name}. Run the step again.")
        if process.returncode or not output.tell():
            stderr.seek(max(0, stderr.tell() - 200))
            last_line = stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            outcome = "failed" if process.returncode else "printed nothing"
            detail = f" ({last_line})" if last_line else ""
            reason = f"the command `{command}` {outcome}, exit status {process.returncode}{detail}; fix wav.scp"
            raise _PipeFailedError(" ".join(reason.split()))
    output.seek(0)
    return output


def _decode_file(stream: IO[bytes], rate: int, channel: int | None) -> Recording:
    """Return the first decoding that is not silent, or else the first silent one. If all fail, raise the last error."""
    silent_recording, last_error = None, DecodeError()
    with closing(decoders.iterate_decoders(stream)) as candidates:
        for blocks in candidates:
            try:
                recording = _assemble_recording(blocks, rate, channel)
            except DecodeError as error:
                last_error = error
                continue
            if any(np.ptp(part) > _SILENCE_PEAK_TO_PEAK for part in (recording.samples[:4096], recording.samples)):
                return recording
            silent_recording = silent_recording or recording
    if silent_recording is None:
        raise last_error
    return silent_recording


def _assemble_recording(blocks: Iterator[Block], rate: int, channel: int | None) -> Recording:
    """Downmix, resample and concatenate `blocks`, whose sample rate and channel count may change."""
    buffer, meters = bytearray(), []  # a bytearray grows by realloc; concatenating blocks would double the peak memory
    for (native_rate, _), run in groupby(blocks, lambda block: (block.rate, block.samples.shape[1])):
        if not MIN_RATE <= native_rate <= MAX_RATE:
            raise UnusableError(f"sample rate {native_rate} Hz is outside {MIN_RATE} to {MAX_RATE} Hz; export it again")
        mixer, meter, start = _Downmixer(channel), _ChannelMeter(native_rate), len(buffer)
        mono_blocks: Iterator[np.ndarray] = (mixer.mix_block(meter.measure_block(block.samples)) for block in run)
        for samples in mono_blocks if native_rate == rate else _resample_blocks(mono_blocks, native_rate, rate):
            buffer += samples.data
            check_duration(len(buffer) / samples.itemsize / rate)
        if len(mixer.polarities) > 1:
            np.frombuffer(buffer, np.float32, offset=start)[:] /= len(mixer.polarities)
        meters.append(meter)
    if not buffer:
        raise UnusableError("the file has no samples; record or export it again")
    channel_powers = meters[0].get_powers() if len(meters) == 1 else None
    return Recording(np.frombuffer(buffer, np.float32), rate, meters[0].rate, channel_powers)


def _resample_blocks(blocks: Iterator[np.ndarray], native_rate: int, rate: int) -> Iterator[np.ndarray]:
    import soxr

    resampler = soxr.ResampleStream(native_rate, rate, 1, dtype="float32")
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


class _ChannelMeter:
    """Records each channel's power every 20 ms, for the diarisation of recordings with one speaker per channel."""

    def __init__(self, rate: int) -> None:
        self.rate, self._frame_size, self._position = rate, round(rate * 0.02), 0
        self._powers: list[np.ndarray] = []

    def measure_block(self, block: np.ndarray) -> np.ndarray:
        """Record the powers of a (samples, channels) `block`, and return it unchanged."""
        if block.shape[1] > 1:
            aligned, self._position = block[-self._position % self._frame_size :], self._position + len(block)
            end = len(aligned) // self._frame_size * self._frame_size
            # A frame that crosses the end of the block is measured on its samples in this block.
            for frames in (aligned[:end].reshape(-1, self._frame_size, block.shape[1]), aligned[None, end:]):
                if frames.size:
                    with np.errstate(all="ignore"):
                        means = np.ones(frames.shape[1], np.float32) @ frames / frames.shape[1]
                        self._powers.append((np.vecdot(frames.mT, frames.mT) / frames.shape[1] - means**2).clip(0))
        return block

    def get_powers(self) -> ChannelPowers | None:
        return ChannelPowers(np.concatenate(self._powers), self._frame_size / self.rate) if self._powers else None


class _Downmixer:
    """Selects one channel, or sums all channels after inverting any of opposite polarity."""

    def __init__(self, channel: int | None) -> None:
        self._channel = channel
        self.polarities: dict[int, float] = {}  # by index, for each channel that has had a non-zero sample

    def mix_block(self, block: np.ndarray) -> np.ndarray:
        channel, channel_count = self._channel, block.shape[1]
        if channel is not None and not 0 <= channel < channel_count:
            raise UnusableError(f"the file has no channel {channel}; choose one from 0 to {channel_count - 1}")
        with np.errstate(all="ignore"):
            if channel is not None or channel_count == 1:
                mono = np.ascontiguousarray(block[:, channel or 0])
            else:
                mono = self._sum_channels(np.ascontiguousarray(block.T))
            if not np.isfinite(mono @ mono):
                raise UnusableError("the audio has NaN, infinite or overflowing samples; export it again")
        return mono

    def _sum_channels(self, channels: np.ndarray) -> np.ndarray:
        total = np.zeros_like(channels[0])
        for index, samples in enumerate(channels):
            if not samples.any():
                continue
            centred, centred_total = samples - samples.mean(), total - total.mean()
            product = centred @ centred_total
            if abs(product) > _MIN_POLARITY_CORRELATION * np.linalg.norm(centred) * np.linalg.norm(centred_total):
                self.polarities[index] = float(np.sign(product))
            total += self.polarities.setdefault(index, 1.0) * samples
        return total
