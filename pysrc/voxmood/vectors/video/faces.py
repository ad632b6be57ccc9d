"""Video decoding to greyscale frames, and the detection, tracking and cropping of a face in short clips."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from skimage.data import lbp_frontal_face_cascade_filename
from skimage.feature import Cascade

from voxmood.errors import UnusableError

MAX_PIXELS = 640 * 480  # larger frames are scaled down
_SEEK_MARGIN_SECONDS = 10  # seeking is inexact in some formats
_MIN_FRAME_GAP_SECONDS = 1 / 40  # halves 50 and 60 frames a second, so that motion is comparable with 25 and 30
# FFmpeg would open the entries of a playlist that is named like a video, so it gets an open file and no protocol.
_CONTAINER_OPTIONS = {"protocol_whitelist": "none"}

_CASCADE_WINDOW = 24  # pixels: the smallest face that the cascade detects
_SEARCH_PIXELS = (160 * 120, 320 * 240)  # a coarse search for a large face, then a finer one for a small face
_LOCAL_SEARCH_SIZE = 80  # pixels, for a square twice as wide as the face
_SEARCH_TILTS = (0, -15, 15, -30, 30)  # degrees; the cascade tolerates about 10
_TILT_OFFSETS = range(-15, 16, 5)
_MIN_DETECTIONS = 2  # over those offsets; a face is detected at several tilts, and a false positive rarely is
_PADDING_FRACTION = 0.2  # of the frame, on each side
_MIN_TEMPLATE_CORRELATION = 0.7  # with the last detected face, to keep its box when detection fails
_MIN_SYMMETRY = 0.3
_RETRY_CLIPS = 3  # the interval at which a failed search is repeated at all tilts, which is expensive


def read_frames(path: str, start: float = 0, end: float | None = None) -> Iterator[np.ndarray]:
    """Yield uint8 frames from `start` to `end` seconds, with square pixels and the rotation metadata applied."""
    try:
        if not Path(path).is_file():
            raise UnusableError("video file not found")
        if Path(path).stat().st_size == 0:
            raise UnusableError("video file is empty")
        with open(path, "rb") as handle, av.open(handle, "r", container_options=_CONTAINER_OPTIONS) as container:
            yield from _decode_frames(container, start, end)
    except av.FFmpegError as error:
        raise UnusableError(f"cannot decode the video: {error.strerror}") from None
    except OSError as error:
        raise UnusableError(f"cannot read the video: {error.strerror}") from None


def _decode_frames(container: InputContainer, start: float, end: float | None) -> Iterator[np.ndarray]:
    cover_art = av.stream.Disposition.attached_pic
    stream = next((stream for stream in container.streams.video if not stream.disposition & cover_art), None)
    if stream is None:
        raise UnusableError("no video stream")
    if stream.codec_context is None:
        raise UnusableError("cannot decode the video: unknown codec")
    stream.codec_context.thread_count = 1  # jobs are the unit of parallelism
    scaler, pixel_aspect = VideoReformatter(), float(stream.sample_aspect_ratio or 1)
    previous_time, decoded_seconds, origin = -math.inf, 0.0, (container.start_time or 0) / av.time_base
    if start > _SEEK_MARGIN_SECONDS:
        container.seek(round((origin + start - _SEEK_MARGIN_SECONDS) * av.time_base))
    for frame in container.decode(stream):
        if frame.time is not None:
            decoded_seconds = frame.time + float((frame.duration or 0) * (frame.time_base or 0))
            if end is not None and frame.time - origin >= end:
                return
            if (start and frame.time - origin < start) or 0 < frame.time - previous_time < _MIN_FRAME_GAP_SECONDS:
                continue
            previous_time = frame.time
        scale = min(1.0, math.sqrt(MAX_PIXELS / (frame.width * pixel_aspect * frame.height)))
        width, height = (max(1, round(side * scale)) for side in (frame.width * pixel_aspect, frame.height))
        grey = scaler.reformat(frame, width, height, "gray", interpolation="AREA").to_ndarray()
        yield np.rot90(grey, round(frame.rotation / 90))

    # Truncation between two packets raises no error. The duration is exact only if the header has a frame count.
    if stream.frames and stream.duration and stream.time_base:
        declared_seconds = float(stream.duration * stream.time_base)
        if decoded_seconds < 0.9 * declared_seconds - 1:
            raise UnusableError(f"video is truncated: {decoded_seconds:.1f} s of {declared_seconds:.1f} s")


class Box(NamedTuple):
    """A square, given by its centre, in frame pixels."""

    row: float
    column: float
    side: float
    tilt: float = 0.0  # in-plane rotation of the head, in degrees


class _Viewport(NamedTuple):
    """A grid of `shape` pixels, each `step` frame pixels wide, rotated about its centre by `tilt` degrees."""

    top: float
    left: float
    step: float
    shape: tuple[int, int]
    tilt: float = 0.0


class FaceTracker:
    """Tracks an upright face with one box per clip, so that detector jitter does not appear as motion."""

    def __init__(self) -> None:
        self._cascade = Cascade(lbp_frontal_face_cascade_filename())
        self._box: Box | None = None

    def locate_face(self, clip: Sequence[np.ndarray]) -> Box | None:
        """Return the tracked face, or else the largest one, or None if `clip` has no face."""
        self._box = self._box and self._confirm_face(clip, self._box)
        if not self._box:
            candidates = self._search_frame(clip[len(clip) // 2], padding=0, tilts=(0,))
            self._box = next(filter(None, (self._confirm_face(clip, box) for box in candidates)), None)
        return self._box

    def _search_frame(self, frame: np.ndarray, padding: float, tilts: Sequence[float]) -> Iterator[Box]:
        """Yield the detections in `frame`, padded by the fraction `padding`, at each resolution and each of `tilts`."""
        for pixels in _SEARCH_PIXELS:
            step = math.sqrt(frame.size / pixels)
            margin = math.ceil(padding * min(frame.shape) / step)
            shape = math.ceil(frame.shape[0] / step) + 2 * margin, math.ceil(frame.shape[1] / step) + 2 * margin
            for tilt in tilts:
                viewport = _Viewport(-margin * step, -margin * step, step, shape, tilt)
                yield from self._detect_faces(frame, viewport, _CASCADE_WINDOW, min(shape))

    def _confirm_face(self, clip: Sequence[np.ndarray], estimate: Box) -> Box | None:
        """Return the median detection near `estimate` in the first, middle and last frames, if two have one."""
        boxes = [box for index in (0, len(clip) // 2, -1) for box in self._detect_nearby(clip[index], estimate)]
        return Box(*np.median(boxes, axis=0)) if len(boxes) >= 2 else None

    def _detect_nearby(self, frame: np.ndarray, estimate: Box) -> list[Box]:
        """Return a list of at most one face: the largest near `estimate`, at its tilt."""
        row, column, side, tilt = estimate
        size = _LOCAL_SEARCH_SIZE
        viewport = _Viewport(row - side, column - side, 2 * side / size, (size, size), tilt)
        return self._detect_faces(frame, viewport, 28, 60)[:1]

    def _detect_faces(self, frame: np.ndarray, viewport: _Viewport, min_size: int, max_size: int) -> list[Box]:
        """Return the faces in `viewport`, largest first. `min_size` and `max_size` are in the viewport's pixels."""
        top, left, step, shape, tilt = viewport
        if min(shape) <= min_size:
            return []
        image, centre, boxes = _render_viewport(frame, viewport), np.divide(shape, 2), []
        for detection in self._cascade.detect_multi_scale(image, 1.15, 1, (min_size, min_size), (max_size, max_size)):
            row, column = detection["r"] + detection["height"] / 2, detection["c"] + detection["width"] / 2
            if tilt:
                row, column = _build_rotation(tilt) @ (np.array([row, column]) - centre) + centre
            boxes.append(Box(top + step * row, left + step * column, step * detection["width"], tilt))
        return sorted(boxes, key=lambda box: -box.side)


class TiltedFaceTracker(FaceTracker):
    """Also tracks a face that is tilted, partly outside the frame, or temporarily missed by the detector."""

    def __init__(self) -> None:
        super().__init__()
        self._template = np.empty(0)  # of the last detected face
        self._miss_count = 0

    def locate_face(self, clip: Sequence[np.ndarray]) -> Box | None:
        frame, previous = clip[len(clip) // 2], self._box
        box = previous and self._refine_box(clip, previous)
        if not box and previous and self._template @ _compute_template(frame, previous) > _MIN_TEMPLATE_CORRELATION:
            return previous
        box = box or self._search_clip(clip, _SEARCH_TILTS if self._miss_count % _RETRY_CLIPS == 0 else (0,))
        self._miss_count = 0 if box else self._miss_count + 1
        if box:
            self._box, self._template = box, _compute_template(frame, box)
        return box

    def _refine_box(self, clip: Sequence[np.ndarray], estimate: Box, min_detections: int = 1) -> Box | None:
        """Detect the face near `estimate` over a range of tilts, and take the mean of those tilts as the face's."""
        estimates = (estimate._replace(tilt=estimate.tilt + offset) for offset in _TILT_OFFSETS)
        boxes = [box for tilted in estimates for box in self._detect_nearby(clip[len(clip) // 2], tilted)]
        if len(boxes) < min_detections:
            return None
        tilt = float(np.mean([box.tilt for box in boxes]).clip(-45, 45))
        confirmed = self._confirm_face(clip, Box(*np.median(boxes, axis=0))._replace(tilt=tilt))
        # The size of a single detection varies by several percent, which would appear as motion.
        return confirmed and Box(*np.mean([*boxes, confirmed], axis=0))._replace(tilt=tilt)

    def _search_clip(self, clip: Sequence[np.ndarray], tilts: Sequence[float]) -> Box | None:
        frame = clip[len(clip) // 2]
        for candidate in self._search_frame(frame, _PADDING_FRACTION, tilts):
            if (box := self._refine_box(clip, candidate, _MIN_DETECTIONS)) and _is_plausible_face(frame, box):
                return self._refine_box(clip, box) or box  # again, from the improved tilt
        return None


def _is_plausible_face(frame: np.ndarray, box: Box) -> bool:
    """Check that each eye is darker than its cheek, and that the two sides correlate, under any illumination."""
    face = crop_box(frame, box, 20)
    left, right = face[3:18, 3:10], face[3:18, :9:-1][:, 3:]
    has_eyes = all(half[2:6, :5].mean() < half[7:10, :5].mean() for half in (left, right))
    left, right = ((half - half.mean(axis=0)).ravel() for half in (left, right))
    return has_eyes and left @ right > _MIN_SYMMETRY * np.linalg.norm(left) * np.linalg.norm(right)


def _compute_template(frame: np.ndarray, box: Box) -> np.ndarray:
    """Return a zero-mean, unit-norm thumbnail of `box`, so that the dot product of two is their correlation."""
    thumbnail = crop_box(frame, box, 12).ravel()
    thumbnail = thumbnail - thumbnail.mean()
    return thumbnail / (np.linalg.norm(thumbnail) + 1e-3)


def crop_box(frames: np.ndarray, box: Box, size: int) -> np.ndarray:
    """Return `box` from (..., height, width) `frames`, rotated upright, as float32 (..., size, size)."""
    top, left = box.row - box.side / 2, box.column - box.side / 2
    return _render_viewport(frames, _Viewport(top, left, box.side / size, (size, size), box.tilt))


def _build_rotation(degrees: float) -> np.ndarray:
    """Return the matrix that maps (row, column) offsets in an upright viewport to offsets in the frame."""
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.array([[cosine, sine], [-sine, cosine]])


def _render_viewport(frames: np.ndarray, viewport: _Viewport) -> np.ndarray:
    """Resample (..., height, width) `frames` on the grid of `viewport`, replicating the pixels at their edges."""
    top, left, step, shape, tilt = viewport
    margin = math.ceil(max(shape) / 4) if tilt else 0
    rows, row_weights = _build_resampler(top - margin * step, step, shape[0] + 2 * margin, frames.shape[-2])
    columns, column_weights = _build_resampler(left - margin * step, step, shape[1] + 2 * margin, frames.shape[-1])
    images = row_weights @ frames[..., rows, columns].astype(np.float32) @ column_weights.T
    if not tilt:
        return images
    from scipy.ndimage import affine_transform

    rotation, centre = _build_rotation(tilt), (np.array(shape) - 1) / 2
    offset, stack = centre + margin - rotation @ centre, images.reshape(-1, *images.shape[-2:])
    rotated = [affine_transform(image, rotation, offset, shape, order=1, mode="nearest") for image in stack]
    return np.reshape(rotated, (*frames.shape[:-2], *shape))


def _build_resampler(start: float, step: float, count: int, length: int) -> tuple[slice, np.ndarray]:
    """Return the input pixels along one axis and their (count, inputs) weights: an anti-aliasing triangular kernel."""
    centres = np.clip(start + step * (np.arange(count) + 0.5) - 0.5, 0, length - 1)
    radius = max(step, 1.0)
    span = slice(max(0, int(centres[0] - radius)), min(length, int(centres[-1] + radius) + 1))
    weights = np.maximum(0, 1 - np.abs(np.arange(span.start, span.stop) - centres[:, None]) / radius)
    return span, (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
