"""The three networks of Ren et al. (2019) in plain PyTorch, and the GRU's sliding inference for a CPU."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional


class Network(nn.Module):
    """Chunks (batch, width, dims) -> `embed_chunks` -> a linear `output` layer: logits, or one score."""

    output: nn.Linear
    attention: GatedAttention | None  # set by the factory

    def embed_chunks(self, chunks: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, chunks: Tensor) -> Tensor:
        return self.output(self.embed_chunks(chunks))

    def create_sliding_embedder(self, width: int, step: int) -> Callable[[Tensor], Tensor]:
        """Return a function from frames (time, dims) to the embeddings of the chunks that start every `step` frames.

        It may precompute from the weights, so they must not change afterwards.
        """
        return lambda frames: self.embed_chunks(frames.unfold(0, width, step).transpose(1, 2))


class GatedAttention(nn.Module):
    """Computes each chunk's attention logit within its bag (Ilse, Tomczak and Welling 2018)."""

    def __init__(self, input_size: int) -> None:
        super().__init__()
        units = max(8, input_size // 4)
        self.hidden = nn.Linear(input_size, 2 * units)
        self.logit = nn.Linear(units, 1, bias=False)

    def forward(self, embeddings: Tensor) -> Tensor:
        values, gates = self.hidden(embeddings).chunk(2, dim=-1)
        return self.logit(values.tanh() * gates.sigmoid())


class Dnn(Network):
    def __init__(self, width: int, dims: int, output_size: int, size: float) -> None:
        super().__init__()
        units = _scale_units(1024, size)
        self.first = nn.Linear(width * dims, units)
        self.second = nn.Linear(units, units)
        self.output = nn.Linear(units, output_size)

    def embed_chunks(self, chunks: Tensor) -> Tensor:
        return self.second(self.first(chunks.flatten(1).contiguous()).relu_()).relu_()


class Gru(Network):
    def __init__(self, width: int, dims: int, output_size: int, size: float) -> None:
        super().__init__()
        units = _scale_units(256, size)
        self.layers = nn.GRU(dims, units, num_layers=3, batch_first=True)
        self.output = nn.Linear(units, output_size)

    def embed_chunks(self, chunks: Tensor) -> Tensor:
        return self.layers(chunks)[0][:, -1]


class FastGru(Gru):
    """Overlapping chunks share their frames' input projections, and the zero initial state needs no product."""

    def create_sliding_embedder(self, width: int, step: int) -> Callable[[Tensor], Tensor]:
        layers = [
            (input_weight.T.contiguous(), weight.T.contiguous(), input_bias, bias)
            for input_weight, weight, input_bias, bias in self.layers.all_weights
        ]

        def embed_frames(frames: Tensor) -> Tensor:
            states: dict[int, Tensor] = {}
            for inputs in torch.addmm(layers[0][2], frames, layers[0][0]).unfold(0, width, step).unbind(2):
                for depth, (input_weight, weight, input_bias, bias) in enumerate(layers):
                    if depth:
                        inputs = torch.addmm(input_bias, states[depth - 1], input_weight)
                    states[depth] = _update_gru_state(inputs, states.get(depth), weight, bias)
            return states[len(layers) - 1]

        return embed_frames


def _update_gru_state(inputs: Tensor, state: Tensor | None, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply torch.nn.GRUCell's equations to projected `inputs` (batch, 3 * units). A `state` of None is zero."""
    units = len(weight)
    projected = bias.repeat(len(inputs), 1) if state is None else torch.addmm(bias, state, weight)
    projected[:, : 2 * units].add_(inputs[:, : 2 * units]).sigmoid_()
    reset, update, recurrent = projected.split(units, dim=1)
    candidate = torch.addcmul(inputs[:, 2 * units :], reset, recurrent)
    if candidate.dtype == torch.bfloat16:
        candidate.tanh_()
    else:  # tanh(x) = 2 sigmoid(2x) - 1 is faster than the tanh kernel, but too imprecise in bfloat16
        candidate.mul_(2).sigmoid_().mul_(2).sub_(1)
    return torch.lerp(candidate, inputs.new_zeros(()) if state is None else state, update)


class Cnn(Network):
    """A chunk is a one-channel image of time by coefficient. The pool keeps an odd last row or column."""

    def __init__(self, width: int, dims: int, output_size: int, size: float) -> None:
        super().__init__()
        self.dims = dims
        first, second, third = (_scale_units(channels, size) for channels in (64, 128, 256))
        self.first = nn.Conv2d(1, first, 3, padding=1)
        self.second = nn.Conv2d(first, second, 3, padding=1)
        self.third = nn.Conv2d(second, third, 3, padding=1)
        self.output = nn.Linear(third, output_size)

    def embed_chunks(self, chunks: Tensor) -> Tensor:
        maps = self.second(self.first(chunks[:, None]).relu()).relu()
        maps = self.third(functional.max_pool2d(maps, 2, ceil_mode=True)).relu()
        return maps.flatten(2).max(dim=2).values


PLAIN_NETWORKS: dict[str, type[Network]] = {"dnn": Dnn, "gru": Gru, "cnn": Cnn}


def get_bias(layer: nn.Conv2d) -> Tensor:
    return cast(Tensor, layer.bias)  # optional in torch, always present in these networks


def _scale_units(units: int, size: float) -> int:
    return max(1, round(units * size))
