import itertools
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from scipy.ndimage import convolve, rotate
from skimage.feature import local_binary_pattern
from skimage.filters import gabor_kernel

from helpers.faces import draw_face, make_talking_face, write_mp4
from voxmood.errors import UnusableError, UserError
from voxmood.vectors.video import faces
from voxmood.vectors.video.faces import MAX_PIXELS, Box, FaceTracker, TiltedFaceTracker, crop_box, read_frames
from voxmood.vectors.video.lgbp_top import (
    FILTERS,
    SIGMA_PER_WAVELENGTH,
    build_uniform_bins,
    compute_gabor_magnitudes,
    compute_lbp_codes,
    count_block_codes,
    extract_face_clips,
    lgbp_top,
)

BLANK = np.full((96, 128), 70, np.uint8)
pytestmark = pytest.mark.filterwarnings("ignore:Applying `local_binary_pattern` to floating-point")


def extract_clips(frames):
    return extract_face_clips([frames], TiltedFaceTracker())


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def video(tmp_path, rng):
    return write_mp4(tmp_path / "ağız $1 %d.mp4", make_talking_face(rng, 8))


def compute_features(tmp_path, frames, planes=1, **options):
    return lgbp_top(str(write_mp4(tmp_path / "clip.mp4", frames, **options)), planes)


@pytest.mark.parametrize("axes", [(1, 2), (0, 2), (0, 1)])
@pytest.mark.parametrize("ties", [False, True])
def test_compute_lbp_codes_matches_scikit_image_in_every_plane(rng, axes, ties):
    volume = rng.random((9, 14, 17), dtype=np.float32)
    if ties:
        volume = np.where(volume > 0.7, volume, np.float32(0))
    planes = np.moveaxis(volume, axes, (1, 2))
    codes = np.moveaxis(compute_lbp_codes(volume, axes), axes, (1, 2))[:, 1:-1, 1:-1]
    for method, actual in (("default", codes), ("nri_uniform", build_uniform_bins()[codes])):
        expected = np.array([local_binary_pattern(plane, 8, 1, method) for plane in planes])
        np.testing.assert_array_equal(actual, expected[:, 1:-1, 1:-1])


def test_compute_gabor_magnitudes_matches_direct_convolution(rng):
    images = 255 * rng.random((1, 40, 40), dtype=np.float32)
    for (wavelength, angle), actual in zip(FILTERS, compute_gabor_magnitudes(images), strict=True):
        sigma = SIGMA_PER_WAVELENGTH * wavelength
        kernel = gabor_kernel(1 / wavelength, angle, sigma_x=sigma, sigma_y=sigma)
        expected = np.abs(convolve(images[0] - images.mean(), kernel, mode="reflect"))
        # scikit-image truncates its oblique kernels at a smaller radius.
        assert np.linalg.norm(actual[0] - expected) < (0.1 if angle else 1e-4) * np.linalg.norm(expected)


def test_count_block_codes_uses_row_major_order():
    codes = np.kron(np.arange(16, dtype=np.uint8).reshape(4, 4), np.ones((2, 3, 3), np.uint8))
    np.testing.assert_array_equal(count_block_codes(codes), 18 * np.eye(16, 256))


def test_crop_box_samples_box_and_replicates_edges():
    ramp = np.tile(np.arange(200, dtype=np.uint8), (1, 100, 1))
    np.testing.assert_allclose(crop_box(ramp, Box(50, 100, 40), 20)[0, 7], 80.5 + 2 * np.arange(20), atol=1e-3)
    np.testing.assert_allclose(crop_box(ramp, Box(0, 0, 20), 20)[0, 0], np.arange(-10, 10).clip(0), atol=1e-3)


def test_locate_face_tracks_loses_and_reacquires_face():
    tracker = FaceTracker()
    for centre in [(60, 50), (62, 60), (66, 72), (70, 190), None, (60, 100)]:
        box = tracker.locate_face([draw_face((130, 240), centre) if centre else BLANK] * 3)
        assert box is None if centre is None else np.hypot(box.row - centre[0], box.column - centre[1]) < 8


def test_locate_face_starts_with_largest_face_and_keeps_tracked_face():
    small, large = draw_face((130, 240), (60, 50), 50), draw_face((130, 240), (65, 170), 80)
    both = [np.maximum(small, large)] * 3
    assert FaceTracker().locate_face(both).column > 120
    tracker = FaceTracker()
    tracker.locate_face([small] * 3)
    assert tracker.locate_face(both).column < 120


def test_lgbp_top_returns_normalised_histograms_with_appearance_first(video):
    one_plane, three_planes = lgbp_top(str(video)), lgbp_top(str(video), planes=3)
    assert (one_plane.shape, three_planes.shape, three_planes.dtype) == ((16992,), (50976,), np.float32)
    np.testing.assert_array_equal(three_planes[:16992], one_plane)
    np.testing.assert_allclose(three_planes.reshape(-1, 59).sum(axis=1), 1, rtol=1e-5)
    with pytest.raises(UserError, match="1 plane"):
        lgbp_top(str(video), planes=2)


@pytest.fixture(scope="module")
def cue_corpus(tmp_path_factory):
    """The vectors of 16 videos, and the values of the two cues, which vary independently."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("cues")
    wrinkles, motion = (rng.permutation(np.linspace(0, 1, 16)) for _ in range(2))
    videos = (make_talking_face(rng, 12, *cues) for cues in zip(wrinkles, motion, strict=True))
    vectors = np.array([compute_features(directory, frames, 3) for frames in videos])
    return vectors, {"wrinkles": wrinkles, "motion": motion}


@pytest.mark.parametrize(("cue", "part"), [("wrinkles", slice(16992)), ("motion", slice(16992, None))])
def test_lgbp_top_predicts_simulated_cue_in_held_out_videos(cue_corpus, cue, part):
    vectors, targets = cue_corpus[0][:, part], cue_corpus[1][cue]
    vectors = vectors - vectors[:10].mean(axis=0)
    weights = np.linalg.lstsq(vectors[:10], targets[:10] - targets[:10].mean(), rcond=1e-3)[0]
    assert np.corrcoef(vectors[10:] @ weights, targets[10:])[0, 1] > 0.8


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_read_frames_applies_rotation_metadata(tmp_path, degrees):
    upright = draw_face(centre=(44, 50))
    stored = np.rot90(upright, -degrees // 90)
    (decoded,) = read_frames(str(write_mp4(tmp_path / "phone.mp4", [stored], rotation=degrees)))
    np.testing.assert_allclose(decoded.astype(float), upright, atol=8)


def test_read_frames_corrects_pixel_aspect_and_downscales(tmp_path):
    squeezed = write_mp4(tmp_path / "dv.mp4", [draw_face()[:, ::2]], pixel_aspect=Fraction(2))
    assert next(read_frames(str(squeezed))).shape == (96, 128)
    frame = next(read_frames(str(write_mp4(tmp_path / "hd.mp4", [draw_face((1080, 1920), side=140)]))))
    assert frame.size == pytest.approx(MAX_PIXELS, rel=0.01)
    assert FaceTracker().locate_face([frame]).column == pytest.approx(frame.shape[1] / 2, abs=8)


@pytest.mark.parametrize(("rate", "expected_count"), [(25, 12), (30, 12), (50, 6), (60, 6)])
def test_read_frames_halves_high_frame_rates(tmp_path, rate, expected_count):
    assert len(list(read_frames(str(write_mp4(tmp_path / "clip.mp4", [BLANK] * 12, rate=rate))))) == expected_count


def test_extract_face_clips_splits_at_frame_size_change():
    frames = [draw_face()] * 3 + [draw_face((240, 320), side=140)] * 4
    assert [len(clip) for clip in extract_clips(frames)] == [3, 4]


def test_lgbp_top_memory_is_independent_of_duration(tmp_path):
    def measure_peak_memory(frame_count):
        path = write_mp4(tmp_path / "clip.mp4", [draw_face()] * frame_count)
        tracemalloc.start()
        try:
            lgbp_top(str(path))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert 1.1 * measure_peak_memory(32) > measure_peak_memory(192)


def test_lgbp_top_finds_no_face_in_noise(tmp_path, rng):
    with pytest.raises(UnusableError, match="no face found"):
        compute_features(tmp_path, rng.integers(0, 256, (3, 96, 128), dtype=np.uint8))


@pytest.fixture
def coarse_search(monkeypatch):
    """Omit the fine resolution, which is most of the cost of a failed search."""
    monkeypatch.setattr(faces, "_SEARCH_PIXELS", faces._SEARCH_PIXELS[:1])


@pytest.mark.parametrize("shape", [(2, 2), (2, 600), (600, 30)])
def test_lgbp_top_finds_no_face_in_degenerate_frames(tmp_path, rng, shape, coarse_search):
    with pytest.raises(UnusableError, match="no face found"):
        compute_features(tmp_path, rng.integers(0, 256, (3, *shape), dtype=np.uint8))


def test_extract_face_clips_skips_faceless_clips_and_requires_minimum_fraction(tmp_path, coarse_search):
    face = [draw_face()] * 16
    assert sum(map(len, extract_clips(face + [BLANK] * 16))) == 16
    with pytest.raises(UnusableError, match="no face in 83%"):
        list(extract_clips(itertools.chain(face, [BLANK] * 80)))
    with pytest.raises(UnusableError, match="too short"):
        compute_features(tmp_path, face[:2], planes=3)


def test_lgbp_top_reports_cause_for_unreadable_file(tmp_path, video):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("not a video\n" * 50)
    write_mp4(tmp_path / "sound.mp4", speech=np.zeros(8000, np.float32))
    for path, reason in [
        (tmp_path / "absent.mp4", "not found"),
        (tmp_path, "not found"),
        (f"file:{video}", "not found"),  # treated as a path, never as a URL
        (tmp_path / "empty.mp4", "empty"),
        (tmp_path / "text.mp4", "cannot decode"),
        (tmp_path / "sound.mp4", "no video stream"),
    ]:
        with pytest.raises(UnusableError, match=reason):
            lgbp_top(str(path))


def test_read_frames_rejects_truncated_file(tmp_path, rng):
    content = write_mp4(tmp_path / "whole.mp4", make_talking_face(rng, 20), rate=2).read_bytes()
    for length in rng.integers(1, len(content) // 2, 20):
        (tmp_path / "cut.mp4").write_bytes(content[:length])
        with pytest.raises(UnusableError, match=r"truncated|cannot decode|no video stream"):
            list(read_frames(str(tmp_path / "cut.mp4")))


@pytest.mark.parametrize(
    ("name", "playlist"),
    [
        ("list.mp4", "ffconcat version 1.0\nfile other.mp4\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.mp4\n#EXT-X-ENDLIST\n"),
    ],
)
def test_read_frames_rejects_playlists(tmp_path, video, name, playlist):
    video.rename(tmp_path / "other.mp4")
    (tmp_path / name).write_text(playlist)
    with pytest.raises(UnusableError, match="cannot decode"):
        list(read_frames(str(tmp_path / name)))


@pytest.mark.parametrize("degrees", [-28, 16])
def test_extract_face_clips_corrects_tilt(degrees):
    face = draw_face((150, 170), side=70)
    (upright,), (rotated,) = (
        extract_clips([frame] * 3) for frame in (face, rotate(face, degrees, reshape=False, mode="nearest"))
    )
    assert np.corrcoef(upright.ravel(), rotated.ravel())[0, 1] > 0.75


def test_locate_face_keeps_box_while_template_matches(monkeypatch):
    tracker, face = TiltedFaceTracker(), draw_face()
    box = tracker.locate_face([face] * 3)
    monkeypatch.setattr(tracker, "_detect_faces", lambda *_: [])
    assert box and tracker.locate_face([face // 2] * 3) == box
    assert tracker.locate_face([np.full_like(face, 70)] * 3) is None


def test_lgbp_top_uses_only_given_spans(tmp_path):
    smooth, wrinkled = [draw_face()] * 25, [draw_face(wrinkles=1)] * 25
    both = str(write_mp4(tmp_path / "both.mp4", smooth + wrinkled, lossless=True))
    assert len(list(read_frames(both, 1, 1.5))) == 13
    first, second, expected = (
        lgbp_top(both, spans=[(0, 1)]),
        lgbp_top(both, spans=[(1, None)]),
        compute_features(tmp_path, wrinkled, lossless=True),
    )
    np.testing.assert_array_equal(second, expected)
    assert np.abs(first - expected).sum() > 10
