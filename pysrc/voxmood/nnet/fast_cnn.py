"""The CNN for training on a CPU: the same function and gradient as `networks.Cnn`, with fewer multiplications.

The third convolution feeds a global max-pool, so the backward pass visits only its peaks: the maximum of each chunk and
channel. The second and third convolutions use Winograd tiles where that is faster, and otherwise torch's convolution.
A cell is one position of a chunk's image, and maps are a layer's outputs.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from voxmood.nnet.networks import Cnn, get_bias
from voxmood.nnet.sliding_cnn import SlidingCnn
from voxmood.nnet.winograd import Tiling, choose_tile_size, prepend_zero_cell

_CELLS_PER_SUB_BATCH = 5120  # a batch is split into sub-batches whose activations fit the CPU cache
_MIN_WINOGRAD_CHANNELS = 64  # half the paper's size


def should_use_winograd(channels: int) -> bool:
    """Return whether Winograd tiles are faster than torch's float32 convolution for a second layer of `channels`.

    At the paper's 128 channels, a step by tiles takes 0.6 of the time with AVX2, but 1.2 times as long with AVX-512.
    At 16 channels it takes nearly twice as long with either, since the transforms cost more than they save.
    """
    return channels >= _MIN_WINOGRAD_CHANNELS and torch.backends.cpu.get_cpu_capability() != "AVX512"


class FastCnn(Cnn):
    def embed_chunks(self, chunks: Tensor) -> Tensor:
        in_bfloat16 = torch.is_autocast_enabled("cpu")  # too imprecise for Winograd tiles
        use_winograd = not in_bfloat16 and should_use_winograd(self.second.out_channels)
        maps, peaks, patches = self._convolve_winograd(chunks) if use_winograd else self._convolve_direct(chunks)
        return (_ConvolutionPeaks.apply(maps, self.third.weight, peaks, patches) + get_bias(self.third)).relu_()

    def create_sliding_embedder(self, width: int, step: int) -> Callable[[Tensor], Tensor]:
        return SlidingCnn(self, width, step)

    def _convolve_direct(self, chunks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the third convolution's `maps`, `peaks` and `patches`, as `_ConvolutionPeaks` defines them."""
        images = self.first(chunks[..., None].permute(0, 3, 1, 2)).relu_()  # channels-last memory format
        images = functional.max_pool2d(self.second(images), 2, ceil_mode=True).relu_()
        with torch.no_grad():
            outputs = functional.conv2d(images, self.third.weight, padding=1)
            peaks, cells = functional.max_pool2d(outputs, outputs.shape[2:], return_indices=True)
        maps = prepend_zero_cell(images.flatten(2).permute(2, 0, 1))
        return maps, peaks.flatten(1), _get_neighbours(*images.shape[2:])[cells.flatten(1)]

    def _convolve_winograd(self, chunks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the same values as `_convolve_direct`, with a different cell order."""
        _, width, dims = chunks.shape
        second, third = _build_tilings(width, dims, chunks.dtype)
        sub_batch_size = max(1, _CELLS_PER_SUB_BATCH // (width * dims))
        first_filters = torch.vstack([self.first.weight.flatten(1).T, get_bias(self.first)])
        second_filters = second.transform_filters(self.second.weight)
        pooled = []
        for sub_batch in chunks.split(sub_batch_size):
            # Gathering tiles before the first layer copies 10 channels, not 64, and needs no gradient.
            tiles = prepend_zero_cell(_extract_patches(sub_batch)).index_select(0, second.input_indices)
            maps = (tiles.flatten(0, 1) @ first_filters).relu_().unflatten(0, tiles.shape[:2])
            pooled.append(_pool_tiles(second.convolve_tiles(maps, second_filters), second))
        # Bias and ReLU commute with a max, so they follow it, where there are fewer values.
        maps = prepend_zero_cell((torch.cat(pooled, dim=1) + get_bias(self.second)).relu_())
        return maps, *_find_peaks(maps, self.third.weight, third, 2 * sub_batch_size)


@cache
def _build_tilings(width: int, dims: int, dtype: torch.dtype) -> tuple[Tiling, Tiling]:
    """Tile the second and third convolutions. The second's tiles have even sides, so no 2x2 pool spans two tiles."""
    second = Tiling(np.arange(width * dims).reshape(width, dims), (4 if width > 2 else 2, 4), dtype)
    down, across, tiles_down, _ = second.output_shape
    cells = np.arange(np.prod(second.output_shape) // 4).reshape(down // 2, across // 2, tiles_down, -1)
    layout = cells.transpose(2, 0, 3, 1).reshape(tiles_down * down // 2, -1)
    layout = layout[: (width + 1) // 2, : (dims + 1) // 2]
    rows, columns = layout.shape
    return second, Tiling(layout, (choose_tile_size(rows, dtype), choose_tile_size(columns, dtype)), dtype)


@cache
def _get_neighbours(rows: int, columns: int) -> Tensor:
    """Return the indices (cells, 9) of each cell's 3x3 neighbourhood in a row-major image."""
    return Tiling(np.arange(rows * columns).reshape(rows, columns), (1, 1), torch.float32).patches


def _extract_patches(chunks: Tensor) -> Tensor:
    """Return (cells, batch, 10): each position's 3x3 neighbourhood, and a 1 for the bias."""
    patches = functional.unfold(chunks[:, None], 3, padding=1).permute(2, 0, 1)
    return functional.pad(patches, (0, 1), value=1.0)


def _pool_tiles(maps: Tensor, tiling: Tiling) -> Tensor:
    """Apply the 2x2 max-pool within each tile, treating all tiles and chunks as channels of one small image."""
    image = maps.view(1, *tiling.output_shape[:2], -1).permute(0, 3, 1, 2)
    return functional.max_pool2d(image, 2).permute(0, 2, 3, 1).reshape(-1, *maps.shape[1:])


@torch.no_grad()
def _find_peaks(maps: Tensor, weight: Tensor, tiling: Tiling, sub_batch_size: int) -> tuple[Tensor, Tensor]:
    """Convolve `maps` with `weight`, and return each output channel's maximum and its nine input cells."""
    filters = tiling.transform_filters(weight)
    maxima = []
    for sub_batch in maps.split(sub_batch_size, dim=1):
        outputs = tiling.convolve_tiles(sub_batch.index_select(0, tiling.input_indices), filters)
        image = outputs.view(1, len(outputs), 1, -1).permute(0, 3, 1, 2)
        maxima.append(functional.max_pool2d(image, (len(outputs), 1), return_indices=True))
    peaks, cells = (torch.cat(parts, dim=1).view(-1, len(weight)) for parts in zip(*maxima, strict=True))
    return peaks, tiling.patches[cells]


class _ConvolutionPeaks(torch.autograd.Function):
    """Returns `peaks` unchanged, but gives them a gradient with respect to the convolution's input and weight.

    peaks    (batch, out channels): each channel's largest output, computed without autograd
    maps     (cells, batch, in channels): the convolution's input
    patches  (batch, out channels, 9): the cells from which each peak was computed
    """

    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, peaks: Tensor, patches: Tensor) -> Tensor:
        ctx.save_for_backward(maps, weight, patches)
        return peaks.to(weight.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, d_peaks: Tensor) -> tuple[Tensor, Tensor, None, None]:
        maps, weight, patches = ctx.saved_tensors
        # A peak is a sum of nine dot products, each between a row of the maps and a row of the filters.
        map_rows, filter_rows = maps.flatten(0, 1).to(weight.dtype), weight.flatten(2).transpose(1, 2).flatten(0, 1)
        chunk, channel = d_peaks.nonzero(as_tuple=True)
        map_index = (patches[chunk, channel] * len(patches) + chunk[:, None]).flatten()
        filter_index = (channel[:, None] * 9 + torch.arange(9)).flatten()
        scales = d_peaks[chunk, channel, None].expand(-1, 9).flatten()
        d_maps = _scatter_rows(filter_rows, filter_index, scales, map_index, len(map_rows))
        d_filters = _scatter_rows(map_rows, map_index, scales, filter_index, len(filter_rows))
        return d_maps.view_as(maps), d_filters.unflatten(0, (-1, 3, 3)).permute(0, 3, 1, 2), None, None


def _scatter_rows(rows: Tensor, sources: Tensor, scales: Tensor, destinations: Tensor, count: int) -> Tensor:
    """Compute result[destinations[k]] += scales[k] * rows[sources[k]] without materialising the terms."""
    keys = destinations.numpy().astype(np.min_scalar_type(count))  # NumPy sorts 16-bit keys by radix
    order = torch.from_numpy(keys.argsort(kind="stable"))
    sizes = destinations.bincount(minlength=count)
    sources, scales = sources.index_select(0, order), scales.index_select(0, order)
    offsets = sizes.cumsum(0) - sizes
    return functional.embedding_bag(sources, rows.detach(), offsets, mode="sum", per_sample_weights=scales)
