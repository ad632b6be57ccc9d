"""Local Gabor binary patterns from three orthogonal planes, averaged over a video of a face.

The complex Gabor filters have 3 scales and 6 orientations, and the patterns have 8 neighbours at radius 1.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from voxmood.errors import UnusableError, UserError
from voxmood.vectors.video.faces import FaceTracker, TiltedFaceTracker, crop_box, read_frames

WAVELENGTHS = (4.0, 8.0, 16.0)  # pixels
ORIENTATIONS = tuple(np.pi * np.arange(6) / 6)
FILTERS = tuple(itertools.product(WAVELENGTHS, ORIENTATIONS))
SIGMA_PER_WAVELENGTH = 0.56  # a bandwidth of one octave
BLOCKS = 4  # along each side of an image
BINS = 59  # the 58 patterns with at most one run of ones, and one bin for all the others
# Steps in rows and columns, anticlockwise from the right; neighbour k gives bit k.
_NEIGHBOURS = ((0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1))
# A diagonal neighbour lies on the unit circle, between pixels. Its bilinear weights are 1/2 on the corner
# pixel and (sqrt(2) - 1)/2 on each pixel beside that.
_SIDE_TO_CORNER = np.float32(np.sqrt(2) - 1)
_FACE_SIZE = 66  # 64 pixels that get codes, and a border of neighbours
_CLIP_FRAMES = 16  # the frames that are in memory at once, and that use one face box
_MIN_FACE_FRACTION = 0.2  # of the frames; a face in fewer may be a false positive
_PLANES = ((1, 2), (0, 2), (0, 1))  # XY, XT and YT, as axes of (time, row, column)


def lgbp_top(
    path: str, planes: int = 1, spans: Sequence[tuple[float, float | None]] = ((0, None),), version: int = 2
) -> np.ndarray:
    """Return one float32 vector of normalised histograms, ordered by plane, filter, block and bin.

    Each plane gives 16,992 values. `spans` are (start, end) times in seconds. Raise `UnusableError` for a bad video.
    """
    if planes not in (1, 3):
        raise UserError(f"LGBP-TOP has 1 plane (appearance) or 3 (with motion), not {planes}.")
    counts = np.zeros((planes, len(FILTERS), BLOCKS**2, 256), np.int64)
    tracker = TiltedFaceTracker() if version > 1 else FaceTracker()
    for faces in extract_face_clips((read_frames(path, *span) for span in spans), tracker):
        for index, magnitudes in enumerate(compute_gabor_magnitudes(faces)):
            for plane, axes in enumerate(_PLANES[:planes]):
                codes = compute_lbp_codes(magnitudes, axes)[:, 1:-1, 1:-1]
                counts[plane, index] += count_block_codes(codes[1:-1] if 0 in axes else codes)
    if not counts[-1].any():
        raise UnusableError("video is too short: motion needs three frames of a face")
    histograms = counts @ np.eye(BINS)[build_uniform_bins()]
    return (histograms / histograms.sum(axis=-1, keepdims=True)).astype(np.float32).ravel()


def extract_face_clips(segments: Iterable[Iterable[np.ndarray]], tracker: FaceTracker) -> Iterator[np.ndarray]:
    """Split `segments` of frames into clips, and yield the face in each that has one, as float32 (frames, 66, 66)."""
    frame_count = face_frame_count = 0
    # The frame size can change within a video call.
    for _, run in itertools.chain.from_iterable(itertools.groupby(frames, np.shape) for frames in segments):
        for clip in itertools.batched(run, _CLIP_FRAMES, strict=False):
            frame_count += len(clip)
            if box := tracker.locate_face(clip):
                face_frame_count += len(clip)
                yield crop_box(np.stack(clip), box, _FACE_SIZE)
    if frame_count == 0:
        raise UnusableError("video has no frames, or none between its start and end")
    if face_frame_count == 0:
        raise UnusableError("no face found")
    if face_frame_count < _MIN_FACE_FRACTION * frame_count:
        raise UnusableError(f"no face in {1 - face_frame_count / frame_count:.0%} of the video")


def compute_gabor_magnitudes(images: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the float32 magnitude of each filter's response to (count, size, size) `images`, in the same shape."""
    size = images.shape[-1]
    # The filters have a small DC gain, which would make the responses depend on the illumination.
    rows = (images - images.mean(axis=(1, 2), keepdims=True)).astype(np.float32).reshape(-1, size)
    for wavelength, angle in FILTERS:
        # With an isotropic envelope the filter is separable into two small matrix products.
        horizontal = _build_convolution_matrix(size, wavelength, np.cos(angle))
        vertical = _build_convolution_matrix(size, wavelength, np.sin(angle))
        # The images are real: one real product gives the real and imaginary parts, interleaved.
        filtered = (rows @ horizontal.view(np.float32)).view(np.complex64).reshape(images.shape)
        yield np.abs(vertical.T @ filtered)


@functools.cache
def _build_convolution_matrix(size: int, wavelength: float, direction: float) -> np.ndarray:
    """Return the (input, output) matrix of a one-dimensional Gabor filter with symmetric padding."""
    sigma = SIGMA_PER_WAVELENGTH * wavelength
    radius = int(np.ceil(3 * sigma))
    lags = np.arange(-radius, radius + 1)
    envelope = np.exp(-0.5 * (lags / sigma) ** 2) / (sigma * np.sqrt(2 * np.pi))
    taps = envelope * np.exp(2j * np.pi * direction * lags / wavelength)
    outputs = np.arange(size)[:, None]
    inputs = np.pad(np.arange(size), radius, mode="symmetric")[outputs + radius - lags]
    matrix = np.zeros((size, size), np.complex64)
    np.add.at(matrix, (inputs, outputs), taps)
    return matrix


@functools.cache
def build_uniform_bins() -> np.ndarray:
    """Return each code's bin, numbered as in scikit-image's `nri_uniform`: by run length, then by rotation."""
    bins = np.full(256, BINS - 1)
    bins[0], bins[255] = 0, BINS - 2
    for run_length, rotation in itertools.product(range(1, 8), range(8)):
        run = 2**run_length - 1
        bins[(run >> rotation | run << (8 - rotation)) & 255] = 1 + 8 * (run_length - 1) + rotation
    return bins


def compute_lbp_codes(volume: np.ndarray, axes: tuple[int, int]) -> np.ndarray:
    """Return each voxel's code in the plane of `axes`. The first and last entries along those axes are invalid."""
    # Neighbours are fixed offsets in the flat array, which NumPy traverses much faster than short rows.
    row, column = (int(np.prod(volume.shape[axis + 1 :])) for axis in axes)
    margin = row + column
    flat = np.concatenate([np.zeros(margin, volume.dtype), volume.ravel(), np.zeros(margin, volume.dtype)])
    centre = flat[margin:-margin]
    differences = [flat[margin + down * row + right * column :][: volume.size] - centre for down, right in _NEIGHBOURS]
    codes = np.zeros(volume.size, np.uint8)
    for bit in reversed(range(8)):
        if bit % 2:
            differences[bit] += _SIDE_TO_CORNER * (differences[bit - 1] + differences[(bit + 1) % 8])
        codes += codes
        codes += (differences[bit] >= 0).view(np.uint8)
    return codes.reshape(volume.shape)


def count_block_codes(codes: np.ndarray) -> np.ndarray:
    """Return the (blocks, 256) counts of (count, size, size) `codes`, with the blocks in row-major order."""
    cells = (codes + _build_block_offsets(codes.shape[-1])).ravel()
    return np.bincount(cells, minlength=BLOCKS**2 * 256).reshape(BLOCKS**2, 256)


@functools.cache
def _build_block_offsets(size: int) -> np.ndarray:
    band = np.arange(size) * BLOCKS // size
    return (256 * (BLOCKS * band[:, None] + band)).astype(np.uint16)
