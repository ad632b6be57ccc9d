"""Synthetic videos of a drawn face that the detector accepts."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np


def draw_face(
    shape: tuple[int, int] = (96, 128),
    centre: tuple[float, float] | None = None,
    side: float = 56,
    wrinkles: float = 0.0,
    mouth: float = 0.0,
) -> np.ndarray:
    """Return a grey frame. `wrinkles` (0 to 1) scales the skin's texture, and `mouth` (0 to 1) the lips' opening."""
    row, column = centre or (shape[0] / 2, shape[1] / 2)
    y = (np.arange(shape[0], dtype=np.float32)[:, None] - row) / side
    x = np.abs(np.arange(shape[1], dtype=np.float32) - column) / side  # the face is symmetric

    def draw_blob(centre_y: float, centre_x: float, height: float, width: float) -> np.ndarray:
        return np.exp(-(((y - centre_y) / height) ** 2)) * np.exp(-(((x - centre_x) / width) ** 2))

    head = np.clip(8 * (1 - (y / 0.62) ** 2 - (x / 0.46) ** 2), 0, 1)
    skin = 175 - 160 * x**2 + 9 * wrinkles * np.sin(2 * np.pi * 14 * y)
    skin = skin - 110 * draw_blob(-0.12, 0.18, 0.045, 0.09) - 70 * draw_blob(-0.22, 0.19, 0.03, 0.12)  # eyes, brows
    skin = skin + 35 * draw_blob(0.0, 0, 0.16, 0.05) + 25 * draw_blob(0.05, 0.21, 0.08, 0.1)  # nose, cheeks
    skin = skin - 60 * draw_blob(0.15, 0, 0.03, 0.09) - 90 * draw_blob(0.3, 0, 0.03 + 0.04 * mouth, 0.15)
    return np.clip(70 + head * (skin - 70), 0, 255).astype(np.uint8)


def make_talking_face(
    rng: np.random.Generator, frame_count: int, wrinkles: float = 0.0, motion: float = 1.0
) -> list[np.ndarray]:
    """Return noisy frames of a face of random size and position. `motion` scales its head and lip movement."""
    row, column, side = rng.uniform(45, 51), rng.uniform(56, 72), rng.uniform(54, 60)
    phases = rng.uniform(0, 2 * np.pi) + 0.8 * np.arange(frame_count)
    faces = [
        draw_face(centre=(row + offset, column), side=side, wrinkles=wrinkles, mouth=abs(offset))
        for offset in motion * np.sin(phases)
    ]
    return [face + rng.integers(0, 6, face.shape, dtype=np.uint8) for face in faces]


def write_mp4(
    path: Path,
    frames: Iterable[np.ndarray] = (),
    speech: np.ndarray | None = None,
    rate: int = 25,
    rotation: int = 0,
    pixel_aspect: Fraction = Fraction(1),
    lossless: bool = False,
) -> Path:
    """Write grey `frames` as H.264, 16 kHz `speech` as AAC, or both, with the index at the start of the file."""
    frames = list(frames)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", format="mp4", options={"movflags": "faststart"}) as container:
        tracks = []
        if frames:
            video = container.add_stream(
                "libx264", rate, {"preset": "ultrafast", "crf": "0" if lossless else "18", "threads": "1"}
            )
            video.codec_context.height, video.codec_context.width = frames[0].shape
            video.codec_context.sample_aspect_ratio = pixel_aspect
            if rotation:
                video.set_display_rotation(rotation)
            tracks.append((video, [av.VideoFrame.from_ndarray(frame.copy(), "gray") for frame in frames]))
        if speech is not None:
            audio_frame = av.AudioFrame.from_ndarray(speech[None], "fltp", "mono")
            audio_frame.sample_rate, audio_frame.pts = 16000, 0
            audio = container.add_stream("aac", 16000, {"aac_coder": "fast"}, layout="mono", bit_rate=48000)
            tracks.append((audio, [audio_frame]))
        for stream, stream_frames in tracks:
            for frame in [*stream_frames, None]:
                container.mux(stream.encode(frame))
    return path
