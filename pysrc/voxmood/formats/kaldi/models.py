"""Read and write Kaldi's model files: final.dubm, final.ubm, final.ie and delta_opts. Arrays are read as float64.

In shapes, C is the number of Gaussians, D the feature dimension and R the i-vector dimension.
"""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from voxmood.errors import UserError
from voxmood.storage.files import read_bytes, read_text, write_atomically

# Kaldi folds the means into the loadings: mean = M w, with w ~ N(p e0, I). With M = [m/p, T] the mean is
# m w0/p + T w, and w0/p stays within about 1/p of 1, so the i-vector error decreases as 1/p².
# Measured against ivector-extract, p = 1e6 reaches float32 precision at 20,000 frames; 1e8 allows hours of audio.
PRIOR_OFFSET = 1e8

_BINARY_MARKER = b"\0B"
_TOKEN = re.compile(rb"\s*(\S{1,64})(?:\s|$)")
_DTYPES: dict[str, np.dtype] = {"F": np.dtype("<f4"), "D": np.dtype("<f8")}  # by Kaldi's type code


@dataclass(frozen=True)
class KaldiGmm:
    weights: np.ndarray  # (C,)
    means: np.ndarray  # (C, D)
    precisions: np.ndarray  # (C, D) in final.dubm, (C, D, D) in final.ubm


@dataclass(frozen=True)
class KaldiExtractor:
    """The standard total variability model: Gaussian c has the mean means[c] + loadings[c] @ w, with w ~ N(0, I)."""

    means: np.ndarray  # (C, D)
    loadings: np.ndarray  # (C, D, R)
    precisions: np.ndarray  # (C, D, D); `write_extractor` also accepts (C, D)


def read_gmm(path: Path) -> KaldiGmm:
    """Read a diagonal or full-covariance GMM."""
    reader = _ModelReader(path)
    model_token = reader.read_token()
    if model_token not in ("<DiagGMM>", "<FullGMM>"):
        raise UserError(f"{path} is not a Kaldi GMM. Give a final.dubm or a final.ubm.")
    is_full = model_token == "<FullGMM>"
    if reader.expect_token("<GCONSTS>", "<WEIGHTS>") == "<GCONSTS>":
        reader.read_vector()  # discarded, since they are derived from the other parameters
        reader.expect_token("<WEIGHTS>")
    weights = reader.read_vector().astype(np.float64)
    reader.expect_token("<MEANS_INVCOVARS>" if is_full else "<MEANS_INVVARS>")
    scaled_means = reader.read_matrix().astype(np.float64)
    if not scaled_means.size or len(scaled_means) != len(weights):
        raise reader.make_error(f"it has {len(weights)} weights and means of shape {scaled_means.shape}")
    reader.expect_token("<INV_COVARS>" if is_full else "<INV_VARS>")
    precisions = reader.read_symmetric(*scaled_means.shape) if is_full else reader.read_matrix().astype(np.float64)
    reader.expect_token(model_token.replace("<", "</"))
    if precisions.shape[:2] != scaled_means.shape:
        raise reader.make_error(f"its means have shape {scaled_means.shape} and its variances {precisions.shape}")
    if weights.min() < 0 or not weights.any():
        raise reader.make_error("its weights are not probabilities")
    _check_parameters(reader, precisions, weights, scaled_means)
    means = np.linalg.solve(precisions, scaled_means[..., None])[..., 0] if is_full else scaled_means / precisions
    return KaldiGmm(weights, means, precisions)


def write_gmm(path: Path, gmm: KaldiGmm) -> None:
    """Write a final.dubm if `gmm.precisions` is (C, D), or a final.ubm if it is (C, D, D)."""
    is_full = gmm.precisions.ndim == 3
    means, precisions = np.asarray(gmm.means, np.float64), np.asarray(gmm.precisions, np.float64)
    scaled_means = np.einsum("cde,ce->cd", precisions, means) if is_full else precisions * means
    log_determinants = np.linalg.slogdet(precisions)[1] if is_full else np.log(precisions).sum(axis=1)
    distances = (scaled_means * means).sum(axis=1)
    with np.errstate(divide="ignore"):  # each Gaussian's weighted log density at zero
        gconsts = np.log(gmm.weights) + (log_determinants - means.shape[1] * np.log(2 * np.pi) - distances) / 2
    with write_atomically(path) as temp_path, temp_path.open("wb") as file:
        writer = _ModelWriter(file, "F")
        writer.write_token("<FullGMM>" if is_full else "<DiagGMM>")
        writer.write_field("<GCONSTS>", gconsts)
        writer.write_field("<WEIGHTS>", gmm.weights)
        writer.write_field("<MEANS_INVCOVARS>" if is_full else "<MEANS_INVVARS>", scaled_means)
        writer.write_field("<INV_COVARS>" if is_full else "<INV_VARS>", precisions)
        writer.write_token("</FullGMM>" if is_full else "</DiagGMM>")


def read_extractor(path: Path) -> KaldiExtractor:
    """Read a final.ie. The conversion is exact: the standard model's i-vector equals ivector-extract's output."""
    reader = _ModelReader(path)
    if reader.read_token() != "<IvectorExtractor>":
        raise UserError(f"{path} is not a Kaldi i-vector extractor. Give a final.ie.")
    reader.expect_token("<w>")
    if reader.read_matrix().size:
        raise UserError(
            f"{path} has i-vector-dependent mixture weights, which voxmood does not support. "
            "Train it with --use-weights false, or extract with Kaldi and use the vectors."
        )
    reader.expect_token("<w_vec>")
    reader.read_vector()
    reader.expect_token("<M>")
    blocks = [reader.read_matrix() for _ in range(reader.read_count())]
    if len({block.shape for block in blocks}) != 1 or not blocks[0].size:
        raise reader.make_error("its loading matrices are empty or differ in shape")
    reader.expect_token("<SigmaInv>")
    precisions = reader.read_symmetric(len(blocks), len(blocks[0]))
    reader.expect_token("<IvectorOffset>")
    prior_offset = reader.read_float()
    reader.expect_token("</IvectorExtractor>")
    loadings = np.array(blocks, np.float64)
    with np.errstate(all="ignore"):
        means = prior_offset * loadings[:, :, 0]
    _check_parameters(reader, precisions, loadings, means)
    return KaldiExtractor(means, loadings, precisions)


def write_extractor(path: Path, extractor: KaldiExtractor, weights: np.ndarray) -> None:
    """Write a final.ie with the UBM's `weights` (C,). Kaldi extracts R + 1 values from it; discard the first."""
    precisions = extractor.precisions
    if precisions.ndim == 2:
        precisions = precisions[:, :, None] * np.eye(precisions.shape[1])
    with write_atomically(path) as temp_path, temp_path.open("wb") as file:
        writer = _ModelWriter(file, "D")
        writer.write_token("<IvectorExtractor>")
        writer.write_field("<w>", np.empty((0, 0)))
        writer.write_field("<w_vec>", weights)
        writer.write_token("<M>", struct.pack("<bi", 4, len(extractor.means)))
        for mean, loadings in zip(extractor.means.astype(np.float64), extractor.loadings, strict=True):
            writer.write_array(np.column_stack([mean / PRIOR_OFFSET, loadings]))
        writer.write_field("<SigmaInv>", precisions)
        writer.write_token("<IvectorOffset>", struct.pack("<bd", 8, PRIOR_OFFSET))
        writer.write_token("</IvectorExtractor>")


def read_delta_opts(path: Path) -> tuple[int, int]:
    """Return the (order, window) of a model's deltas. Omitted options take the defaults of add-deltas."""
    values = {"order": 2, "window": 2}
    for option in re.sub("#.*", "", read_text(path)).split():
        match = re.fullmatch(r"--delta[-_](order|window)=([0-9]{1,3})", option)
        if not match or (match[1] == "window" and not int(match[2])):
            raise UserError(f"{path}: cannot use '{option}'. Write it like --delta-window=3 --delta-order=2.")
        values[match[1]] = int(match[2])
    return values["order"], values["window"]


def _check_parameters(reader: _ModelReader, precisions: np.ndarray, *other_arrays: np.ndarray) -> None:
    if not all(np.isfinite(array).all() for array in (precisions, *other_arrays)):
        raise reader.make_error("it contains infinite values")
    if precisions.ndim == 3:
        try:
            np.linalg.cholesky(precisions)
        except np.linalg.LinAlgError:
            raise reader.make_error("a covariance is not positive definite") from None
    elif precisions.min() <= 0:
        raise reader.make_error("a variance is not positive")


class _ModelReader:
    """Sequential reader of a binary or text model. Arrays keep the file's dtype, and may be views of its bytes."""

    def __init__(self, path: Path) -> None:
        self._path, self._data = path, read_bytes(path)
        self._is_binary = self._data.startswith(_BINARY_MARKER)
        self._position = len(_BINARY_MARKER) if self._is_binary else 0

    def make_error(self, cause: str) -> UserError:
        return UserError(f"{self._path} is corrupt: {cause}. Copy it again from where it was trained.")

    def read_token(self) -> str:
        """Return the next whitespace-delimited token, or "" if there is none."""
        if not (match := _TOKEN.match(self._data, self._position)):
            return ""
        self._position = match.end()
        return match[1].decode("ascii", "replace")

    def expect_token(self, *expected: str) -> str:
        start, token = self._position, self.read_token()
        if token not in expected:
            raise self.make_error(f"expected {' or '.join(expected)} at byte {start}")
        return token

    def read_count(self) -> int:
        if self._is_binary:
            size, count = struct.unpack("<bi", self._read_bytes(5))
        else:
            token = self.read_token()
            size, count = 4, int(token) if token.isdigit() else -1
        if size != 4 or count < 0:
            raise self.make_error(f"expected a non-negative integer before byte {self._position}")
        return count

    def read_float(self) -> float:
        if not self._is_binary:
            return float(self._parse_values(self.read_token().encode() or b"?")[0])
        if not (type_code := {4: "F", 8: "D"}.get(self._read_bytes(1)[0])):
            raise self.make_error(f"expected a floating-point number before byte {self._position}")
        return float(self._read_values(type_code, 1)[0])

    def read_vector(self) -> np.ndarray:
        if not self._is_binary:
            return self._parse_values(self._read_bracketed())
        return self._read_values(self.expect_token("FV", "DV")[0], self.read_count())

    def read_matrix(self) -> np.ndarray:
        if self._is_binary:
            type_code, shape = self.expect_token("FM", "DM")[0], (self.read_count(), self.read_count())
            return self._read_values(type_code, math.prod(shape)).reshape(shape)
        rows = [self._parse_values(line) for line in self._read_bracketed().splitlines() if line.strip()]
        if len({len(row) for row in rows}) > 1:
            raise self.make_error(f"the rows of the matrix before byte {self._position} differ in length")
        return np.array(rows) if rows else np.empty((0, 0))

    def read_symmetric(self, count: int, dim: int) -> np.ndarray:
        """Read `count` symmetric matrices, each stored as its row-major lower triangle, as (count, dim, dim)."""
        size, triangles = math.comb(dim + 1, 2), []
        for _ in range(count):
            if self._is_binary:
                type_code = self.expect_token("FP", "DP")[0]
                triangles.append(self._read_values(type_code, math.comb(self.read_count() + 1, 2)))
            else:
                triangles.append(self._parse_values(self._read_bracketed()))
            if len(triangles[-1]) != size:
                raise self.make_error(f"expected a {dim} x {dim} matrix before byte {self._position}")
        rows, columns = np.tril_indices(dim)
        packed_indices = np.empty((dim, dim), np.intp)
        packed_indices[rows, columns] = packed_indices[columns, rows] = np.arange(size)
        return np.array(triangles, np.float64).take(packed_indices, axis=1)

    def _read_bytes(self, size: int) -> memoryview:
        if self._position + size > len(self._data):
            raise self.make_error("unexpected end of file")
        self._position += size
        return memoryview(self._data)[self._position - size : self._position]

    def _read_values(self, type_code: str, count: int) -> np.ndarray:
        dtype = _DTYPES[type_code]
        return self._reject_nan(np.frombuffer(self._read_bytes(count * dtype.itemsize), dtype))

    def _read_bracketed(self) -> bytes:
        self.expect_token("[")
        start, end = self._position, self._data.find(b"]", self._position)
        if end < 0:
            raise self.make_error("unexpected end of file")
        self._position = end + 1
        return self._data[start:end]

    def _parse_values(self, text: bytes) -> np.ndarray:
        try:
            return self._reject_nan(np.array(text.split(), np.float64))
        except ValueError:
            raise self.make_error(f"a value before byte {self._position} is not a number") from None

    def _reject_nan(self, values: np.ndarray) -> np.ndarray:
        # Infinities are left to `_check_parameters`, because the gconst of a zero-weight Gaussian is -inf.
        if np.isnan(values).any():
            raise self.make_error(f"there is a NaN before byte {self._position}")
        return values


class _ModelWriter:
    """Writer of a binary model whose arrays all have one `type_code`: "F" for float32 or "D" for float64."""

    def __init__(self, file: BinaryIO, type_code: str) -> None:
        self._file, self._type_code = file, type_code
        file.write(_BINARY_MARKER)

    def write_token(self, token: str, payload: bytes = b"") -> None:
        self._file.write(f"{token} ".encode() + payload)

    def write_field(self, token: str, values: np.ndarray) -> None:
        self.write_token(token)
        self.write_array(values)

    def write_array(self, values: np.ndarray) -> None:
        """Write a vector, a matrix, or a (C, D, D) stack of symmetric matrices as packed lower triangles."""
        if values.ndim == 3:
            rows, columns = np.tril_indices(values.shape[1])
            for matrix in values:
                self._write_object("P", matrix.shape[:1], matrix[rows, columns])
        else:
            self._write_object("V" if values.ndim == 1 else "M", values.shape, values)

    def _write_object(self, shape_code: str, sizes: tuple[int, ...], values: np.ndarray) -> None:
        self.write_token(self._type_code + shape_code, b"".join(struct.pack("<bi", 4, size) for size in sizes))
        self._file.write(values.astype(_DTYPES[self._type_code], copy=False).tobytes())
