"""CNN inference on every chunk of a recording, computing the activations that overlapping chunks share only once.

A row is one time step of a layer's output, taken in every chunk. Away from a chunk's zero-padded edges, with a step
of 1, row r of chunk i equals row r - 1 of chunk i + 1. Such rows are therefore one array, a stream, read at different
shifts. Rows that the padding affects have separate streams.

Each operation is cached by its input streams and their relative shifts, which finds all this sharing for any width
and step. A tap is one time offset of a 3x3 filter applied to one row: at width 16, a layer computes 7 taps, where
chunk by chunk it would compute 48, or 24 after the pool.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn

from voxmood.nnet.chunks import count_chunks
from voxmood.nnet.networks import Cnn, get_bias
from voxmood.nnet.winograd import compute_line_transforms, mix_channels, transform_first_axis


class _Row(NamedTuple):
    """One time row of every chunk: that of chunk i is stream[:, i + shift]."""

    stream: Tensor  # (coefficients, positions, channels)
    shift: int


def _apply_to_groups(operation: Callable[..., Tensor], groups: Sequence[Sequence[_Row]]) -> list[_Row]:
    """Apply `operation` to each of `groups`. Groups that are shifted copies of each other share one result."""
    streams: dict[tuple, Tensor] = {}
    results = []
    for rows in groups:
        first = min(row.shift for row in rows)
        key = tuple((id(row.stream), row.shift - first) for row in rows)
        if key not in streams:
            parts = [row.stream[:, row.shift - first :] for row in rows]
            length = min(part.shape[1] for part in parts)
            streams[key] = operation(*(part[:, :length] for part in parts))
        results.append(_Row(streams[key], first))
    return results


def _apply_to_rows(operation: Callable[[Tensor], Tensor], rows: Sequence[_Row]) -> list[_Row]:
    return _apply_to_groups(operation, [[row] for row in rows])


class _Convolution:
    """A 3x3 convolution as three taps in time, each a Winograd convolution along the coefficients."""

    def __init__(self, layer: nn.Conv2d, coefficients: int) -> None:
        transforms = compute_line_transforms(coefficients, layer.weight.dtype)
        self.input_transform, filter_transform, self.output_transform = transforms
        self.taps = torch.einsum("pf,oitf->tpio", filter_transform, layer.weight).contiguous()

    def __call__(self, rows: list[_Row], postprocess: Callable[[Tensor], Tensor]) -> list[_Row]:
        """Convolve `rows`, and apply `postprocess` to each output row. The bias is left for the caller to add."""
        rows = _apply_to_rows(partial(transform_first_axis, self.input_transform), rows)
        terms: list[list[_Row]] = [[] for _ in rows]
        for offset, filters in zip((-1, 0, 1), self.taps, strict=True):
            times = [time for time in range(len(rows)) if 0 <= time + offset < len(rows)]
            tap_outputs = _apply_to_rows(partial(self._apply_tap, filters), [rows[time + offset] for time in times])
            for time, term in zip(times, tap_outputs, strict=True):
                terms[time].append(term)
        return _apply_to_groups(lambda *parts: postprocess(reduce(torch.add, parts)), terms)

    def _apply_tap(self, filters: Tensor, transformed: Tensor) -> Tensor:
        return transform_first_axis(self.output_transform, mix_channels(transformed, filters))


class SlidingCnn:
    """Maps frames (time, dims) to the embedding of every chunk."""

    def __init__(self, network: Cnn, width: int, step: int) -> None:
        self.network, self.width, self.step = network, width, step
        self.first = _Convolution(network.first, network.dims)
        self.second = _Convolution(network.second, network.dims)
        self.third = _Convolution(network.third, (network.dims + 1) // 2)

    def __call__(self, frames: Tensor) -> Tensor:
        network, width, step = self.network, self.width, self.step
        phases = [frames[phase::step].T[:, :, None] for phase in range(min(step, width))]
        rows = [_Row(phases[time % step], time // step) for time in range(width)]
        rows = self.first(rows, partial(_apply_bias_relu, network.first))
        rows = self.second(rows, _pool_coefficients)
        pairs = [rows[time : time + 2] for time in range(0, width, 2)]
        rows = _apply_to_groups(lambda *pair: _apply_bias_relu(network.second, reduce(torch.maximum, pair)), pairs)
        rows = self.third(rows, lambda maps: maps.amax(dim=0, keepdim=True))
        count = count_chunks(len(frames), width, step)
        peaks = reduce(torch.maximum, (row.stream[0, row.shift : row.shift + count] for row in rows))
        return _apply_bias_relu(network.third, peaks)


def _apply_bias_relu(layer: nn.Conv2d, maps: Tensor) -> Tensor:
    """Apply the bias of `layer` and ReLU. Both commute with a max, so they can follow pooling, on fewer values."""
    return (maps + get_bias(layer)).relu_()


def _pool_coefficients(maps: Tensor) -> Tensor:
    if len(maps) % 2:
        maps = torch.cat([maps, maps[-1:]])
    return torch.maximum(maps[0::2], maps[1::2])
