"""Array backends (NumPy on the CPU, torch on a GPU), and batched linear algebra on symmetric matrices."""

from typing import Any

import numpy as np

from voxmood.runtime import resolve_device

Array = Any  # np.ndarray or torch.Tensor

_BASE_CASE_SIZE = 13  # matrices up to this size are inverted by elimination, larger ones recursively


class ArrayBackend:
    """The NumPy backend. `xp` is the array namespace; the methods wrap operations whose API differs in torch."""

    xp: Any = np
    device = "cpu"

    def to_device(self, values: np.ndarray) -> Array:
        return values

    def to_numpy(self, values: Array) -> np.ndarray:
        return values

    def allocate_array(self, *shape: int) -> Array:
        return self.xp.empty(shape, dtype=self.xp.float32, device=self.device)

    def make_contiguous(self, values: Array) -> Array:
        return np.ascontiguousarray(values)

    def take_columns(self, values: Array, columns: Array) -> Array:
        return np.take(values, columns, axis=-1, mode="clip")  # the other modes check the bounds of each index

    def find_kth_largest(self, values: Array, k: int) -> Array:
        """Return the `k`-th largest element of each column."""
        return np.partition(values, -k, axis=0)[-k]


class TorchBackend(ArrayBackend):
    def __init__(self, device: str) -> None:
        import torch

        self.xp, self.device = torch, device

    def to_device(self, values: np.ndarray) -> Array:
        return self.xp.tensor(values, device=self.device)

    def to_numpy(self, values: Array) -> np.ndarray:
        return values.cpu().numpy()

    def make_contiguous(self, values: Array) -> Array:
        return values.contiguous()

    def take_columns(self, values: Array, columns: Array) -> Array:
        return values[..., columns]

    def find_kth_largest(self, values: Array, k: int) -> Array:
        return values.topk(k, dim=0).values[-1]


CPU = ArrayBackend()


def get_array_backend(device: str) -> ArrayBackend:
    """Return the backend for `device`. `auto` selects the CPU: probing a GPU takes longer than a small corpus."""
    return TorchBackend(resolve_device(device)) if device == "cuda" else CPU


class SymmetricPacker:
    """Converts between symmetric matrices (..., size, size) and their lower triangles (..., size (size + 1) / 2)."""

    def __init__(self, size: int, backend: ArrayBackend = CPU) -> None:
        rows, columns = np.tril_indices(size)
        packed_indices = np.empty((size, size), np.intp)
        packed_indices[rows, columns] = packed_indices[columns, rows] = np.arange(len(rows))
        self._backend, self._lower_indices = backend, backend.to_device(rows * size + columns)
        self._packed_indices = backend.to_device(packed_indices)
        self.diagonal_indices = backend.to_device(packed_indices.diagonal().copy())

    def pack_matrices(self, matrices: Array) -> Array:
        return self._backend.take_columns(matrices.reshape(len(matrices), -1), self._lower_indices)

    def unpack_matrices(self, packed: Array) -> Array:
        return self._backend.take_columns(packed, self._packed_indices)


def compute_inverse_cholesky(matrices: Array, backend: ArrayBackend = CPU, out: Array | None = None) -> Array:
    """Return the lower-triangular W with W' W = A^-1 for each A >= I in `matrices`. `out` must be zero-filled.

    The block recursion, W21 = -W22 (A21 W11') W11 with W22 from the Schur complement, uses batched products, which are
    several times faster than LAPACK on each matrix. Recursing on A^-1 takes fewer products but loses twice the digits.
    """
    out = backend.xp.zeros_like(matrices) if out is None else out
    if matrices.shape[-1] <= _BASE_CASE_SIZE:
        out[:] = _invert_by_elimination(matrices, backend)
        return out
    half = matrices.shape[-1] // 2
    top = compute_inverse_cholesky(matrices[:, :half, :half], backend, out[:, :half, :half])
    factor = top @ matrices[:, :half, half:]
    negated = -factor  # a distinct operand also avoids NumPy's symmetric product, which is slower at this size
    schur = negated.mT @ factor
    schur += matrices[:, half:, half:]
    bottom = compute_inverse_cholesky(schur, backend, out[:, half:, half:])
    backend.xp.matmul(bottom, negated.mT @ top, out=out[:, half:, :half])
    return out


def _invert_by_elimination(matrices: Array, backend: ArrayBackend) -> Array:
    """Compute the inverse Cholesky factors by Gaussian elimination on [A, I], with the batch as the innermost axis."""
    size, xp = matrices.shape[-1], backend.xp
    rows = backend.allocate_array(size, 2 * size, len(matrices))
    rows[:, :size], rows[:, size:] = xp.moveaxis(matrices, 0, 2), 0
    for k in range(size):
        rows[k, size + k] = 1
        pivot = rows[k, k : size + k + 1]
        pivot /= xp.sqrt(pivot[0].clip(min=0.5))  # at least 1, except for rounding error
        rows[k + 1 :, k + 1 : size + k + 1] -= pivot[1 : size - k, None] * pivot[1:]
    return xp.moveaxis(rows[:, size:], 2, 0)


def compute_gram(factors: Array, row: Array, backend: ArrayBackend = CPU) -> Array:
    """Return W' W + r' r for lower-triangular `factors` W and `row` r. Only the lower triangle is defined."""
    half, xp = factors.shape[-1] // 2, backend.xp
    stacked, gram = xp.concatenate([factors, row], axis=1), xp.empty_like(factors)
    left = backend.make_contiguous(stacked[:, :, :half])
    xp.matmul(left.mT, stacked[:, :, :half], out=gram[:, :half, :half])
    xp.matmul(stacked[:, half:, half:].mT, stacked[:, half:], out=gram[:, half:])  # skips W's zero block
    return gram
