"""The result cache, against a dictionary and against Kaldi's archive reader."""

from dataclasses import dataclass

import kaldi_io
import numpy as np
import pytest

from voxmood.analysis.cache import AnalysisFailure, ResultCache


@dataclass(frozen=True)
class Transcript:
    text: str
    confidence: float
    arrays: list[np.ndarray]


def fill_cache(directory, results, digests=None, is_provisional=False):
    cache = ResultCache(directory, np.ndarray)
    cache.assign_digests(digests or {key: key for key in results})
    with cache.open_segment("1"):
        for key, result in results.items():
            cache.store_result(key, result, is_provisional=is_provisional)
    return cache


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.bool, np.uint32, np.int8])
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (3, 7), (2, 3, 5)])
def test_load_returns_stored_text_and_arrays_exactly(tmp_path, dtype, shape):
    array = np.asarray(np.random.default_rng(0).normal(0, 1e9, shape)).astype(np.int64).astype(dtype)
    cache = ResultCache(tmp_path, Transcript)
    cache.assign_digests({"a": "1", "b": "2"})
    with cache.open_segment("1"):
        cache.store_result("a", Transcript("zwölf\n\udcff 语音", np.nan, [array, array.T]))
        cache.store_result("b", AnalysisFailure("digital silence"))
    reopened = ResultCache(tmp_path, Transcript)
    result = reopened.load_result("a")
    assert result.text == "zwölf\n\udcff 语音" and np.isnan(result.confidence)
    np.testing.assert_array_equal(result.arrays[0], array, strict=True)
    np.testing.assert_array_equal(result.arrays[1], array.T, strict=True)
    assert reopened.load_result("a", with_arrays=False).arrays[0].shape == shape
    assert reopened.load_result("b") == AnalysisFailure("digital silence")


def test_get_specifiers_names_kaldi_archive_entries(tmp_path):
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
    cache = fill_cache(tmp_path, {"a": np.ones(4, np.float32), "b": matrix})
    np.testing.assert_array_equal(kaldi_io.read_mat(cache.get_specifiers("b")[0]), matrix)


def test_assign_finds_results_by_digest_and_expires_provisional_ones(tmp_path):
    fill_cache(tmp_path, {"a": np.ones(2)}, {"a": "1"})
    assert "b" in fill_cache(tmp_path, {"b": AnalysisFailure("no disk", True)}, {"b": "2"}, is_provisional=True)
    assert "b" in ResultCache(tmp_path, np.ndarray)  # another process of the same run
    cache = fill_cache(tmp_path, {}, {"renamed": "1", "a": "3", "b": "2"})
    assert [key for key in cache.digests if cache.is_missing(key)] == ["a", "b"]


@pytest.mark.parametrize("suffix", [".ark", ".index"])
def test_truncated_segment_keeps_exactly_its_complete_results(tmp_path, suffix):
    results = {key: np.full(3, index, np.float32) for index, key in enumerate("abc")}
    fill_cache(tmp_path, results)
    (path,) = tmp_path.glob(f"*{suffix}")
    content = path.read_bytes()
    ends = [len(content) * n // 3 for n in (1, 2, 3)]
    if suffix == ".index":
        ends = [offset + 1 for offset, byte in enumerate(content) if byte == ord("\n")]
    for size in range(len(content) + 1):
        path.write_bytes(content[:size])
        cache = ResultCache(tmp_path, np.ndarray)
        expected = {key: results[key] for key, end in zip("abc", ends, strict=True) if end <= size}
        np.testing.assert_equal({key: cache.load_result(key) for key in results if key in cache}, expected)


@pytest.mark.parametrize("seed", range(5))
def test_compact_keeps_assigned_results_and_no_bytes_of_others(tmp_path, seed):
    rng = np.random.default_rng(seed)
    arrays = {str(index): rng.normal(size=8).astype(np.float32) for index in range(12)}
    for _ in range(6):
        assigned = {key: array for key, array in arrays.items() if rng.random() < 0.6}
        fill_cache(tmp_path, assigned).compact_segments()
        cache = ResultCache(tmp_path, np.ndarray)
        np.testing.assert_equal({key: cache.load_result(key) for key in cache.digests}, assigned)
        stored = b"".join(path.read_bytes() for path in tmp_path.glob("*.ark"))
        assert {key: stored.count(array.tobytes()) for key, array in arrays.items()} == {
            key: int(key in assigned) for key in arrays
        }
