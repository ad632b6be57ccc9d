"""Winograd's minimal filtering (Lavin and Gray 2016): a convolution with fewer multiplications.

A tile of m outputs of a 3-tap filter g over inputs d is A' ((G g) * (B' d)), with m + 2 products instead of 3m.
Channels mix only in those products, so 4x4 tiles of a 3x3 convolution take a quarter of the multiplications.
The identity is exact; float32 rounding error is about 1e-5 of the output.

A cell is one position of an image. Images are stored as (cells, batch, channels), so that every transform is one
matrix product and every permutation moves whole rows. A layout maps each position to its cell index.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_POINTS = (0, 1, -1, 0.5, -2, -0.5)  # interpolation points: small and well separated, to limit rounding error


def _compute_transforms(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the transforms B' (m + 2, m + 2), G (m + 2, 3) and A' (m, m + 2) for a tile of m = `tile` outputs.

    Two polynomials can be multiplied by evaluating both at m + 1 points and at infinity, multiplying the values, and
    interpolating. Filtering is the transpose of that linear map, and takes the same m + 2 products, one for each point.
    """
    points = _POINTS[: tile + 1]
    b, g, a = (np.vstack([np.vander(points, n, increasing=True), np.eye(n)[-1]]) for n in (tile + 2, 3, tile))
    return np.linalg.inv(b).T, g, a.T


def choose_tile_size(length: int, dtype: torch.dtype) -> int:
    """Return the smallest tile size that covers `length` with the minimum number of tiles."""
    largest = 2 if dtype == torch.bfloat16 else len(_POINTS) - 1  # larger tiles amplify rounding error
    return math.ceil(length / math.ceil(length / largest))


def _get_tile_positions(length: int, tile: int, margin: int) -> np.ndarray:
    """Return the positions (tile + 2 * margin, tiles) that each tile covers, some of them outside [0, `length`)."""
    return np.arange(-margin, tile + margin)[:, None] + np.arange(0, length, tile)


@cache
def compute_line_transforms(length: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Return B', G and A' for a whole zero-padded line of `length` inputs, with products ordered (point, tile)."""
    tile = choose_tile_size(length, dtype)
    input_transform, filter_transform, output_transform = _compute_transforms(tile)
    inputs, outputs = (_get_tile_positions(length, tile, margin)[..., None] == np.arange(length) for margin in (1, 0))
    line_input = np.einsum("pi,itl->ptl", input_transform, inputs).reshape(-1, length)
    line_output = np.einsum("op,otl->lpt", output_transform, outputs).reshape(length, -1)
    return tuple(torch.tensor(matrix, dtype=dtype) for matrix in (line_input, filter_transform, line_output))


def transform_first_axis(matrix: Tensor, values: Tensor) -> Tensor:
    return (matrix @ values.flatten(1)).unflatten(1, values.shape[1:])


def mix_channels(values: Tensor, filters: Tensor) -> Tensor:
    """Multiply transformed `values` (..., in), ordered by point, by `filters` (points, in, out)."""
    products = torch.bmm(values.reshape(len(filters), -1, values.shape[-1]), filters)
    return products.view(*values.shape[:-1], -1)


def prepend_zero_cell(images: Tensor) -> Tensor:
    """Prepend a cell of zeros, which represents every position outside the image."""
    return functional.pad(images, (0, 0, 0, 0, 1, 0))


class Tiling:
    """The transforms and indices that convolve an image in tiles of `tile` (rows, columns) outputs.

    `layout[row, column]` is that position's cell index before `prepend_zero_cell`. `input_indices` lists the cells of
    all tiles with a margin of one, and `patches` the nine input cells of each output cell. Output cells are ordered as
    `output_shape`: (row in tile, column in tile, row of tiles, column of tiles).
    """

    def __init__(self, layout: np.ndarray, tile: tuple[int, int], dtype: torch.dtype) -> None:
        self._input_transform, self._filter_transform, self._output_transform = (
            torch.tensor(np.kron(down, across), dtype=dtype)
            for down, across in zip(*map(_compute_transforms, tile), strict=True)
        )
        padded = np.pad(layout + 1, [(1, size + 1) for size in tile])

        def get_indices(margin: int) -> tuple[np.ndarray, np.ndarray]:
            """Return row and column indices into `padded`, with the axes of `output_shape`."""
            rows, columns = (_get_tile_positions(layout.shape[i], tile[i], margin) + 1 for i in (0, 1))
            return rows[:, None, :, None], columns[None, :, None, :]

        rows, columns = get_indices(margin=0)
        self.output_shape = padded[rows, columns].shape
        self._outside_cells = torch.tensor(np.flatnonzero(padded[rows, columns] == 0))
        self.input_indices = torch.tensor(padded[get_indices(margin=1)].ravel())
        taps = [padded[rows + down, columns + across].ravel() for down in (-1, 0, 1) for across in (-1, 0, 1)]
        self.patches = torch.tensor(np.stack(taps, axis=1))

    def transform_filters(self, weight: Tensor) -> Tensor:
        """Apply the filter transform G to a Conv2d `weight`, returning (points, in channels, out channels)."""
        return transform_first_axis(self._filter_transform, weight.flatten(2).permute(2, 1, 0))

    def convolve_tiles(self, tiles: Tensor, filters: Tensor) -> Tensor:
        """Convolve `tiles`, the cells at `input_indices`. Outputs outside the image are -inf, for max-pooling."""
        transformed = transform_first_axis(self._input_transform, tiles.unflatten(0, (len(filters), -1)))
        outputs = transform_first_axis(self._output_transform, mix_channels(transformed, filters)).flatten(0, 1)
        return outputs.index_fill(0, self._outside_cells, -torch.inf) if len(self._outside_cells) else outputs
