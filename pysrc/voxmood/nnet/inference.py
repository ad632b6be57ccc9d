"""Inference: a trained network's outputs for every chunk of a bag."""

import numpy as np
import torch

from voxmood.nnet.chunks import count_chunks, require_chunk
from voxmood.nnet.factory import build_network, configure_torch, get_hidden_dtype
from voxmood.nnet.networks import Network
from voxmood.nnet.trained import TrainedNetwork
from voxmood.nnet.training import copy_to_tensors

CHUNKS_PER_BLOCK = 256  # bounds memory, and keeps a block's activations in the CPU cache


class ChunkScorer:
    """Runs every snapshot of a trained network. Call it with a bag's frames (time, dims), which it standardises."""

    def __init__(self, network: TrainedNetwork, device: str = "cpu") -> None:
        self.network, self.device = network, device
        options = network.options
        self.members, self.dtype = [], get_hidden_dtype(options, device)
        for weights in network.snapshots:
            member = build_network(options, len(network.input_mean), network.num_classes, device)
            member.load_state_dict(copy_to_tensors(weights))
            member.requires_grad_(False).eval()
            for layer in member.children():
                layer.to(torch.float32 if layer in (member.output, member.attention) else self.dtype)
            self.members.append((member.create_sliding_embedder(options.width, options.chunk_step), member))

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """Return (snapshots, chunks, outputs): posteriors, or one column of scores in the target's units.

        A network with attention adds a last column, its logit. Chunk i starts at frame i * chunk_step.
        """
        network, options = self.network, self.network.options
        width, step = options.width, options.chunk_step
        require_chunk(len(frames), width)
        chunk_count = count_chunks(len(frames), width, step)
        column_count = (network.num_classes or 1) + bool(options.attention_chunks)
        outputs = np.empty((len(self.members), chunk_count, column_count), np.float32)
        with configure_torch(), torch.inference_mode():
            for start in range(0, chunk_count, CHUNKS_PER_BLOCK):
                end = min(start + CHUNKS_PER_BLOCK, chunk_count)
                scaled = (frames[start * step : (end - 1) * step + width] - network.input_mean) / network.input_scale
                block = torch.as_tensor(scaled, dtype=self.dtype, device=self.device)
                per_snapshot = [self._compute_outputs(member, embed(block).float()) for embed, member in self.members]
                outputs[:, start:end] = torch.stack(per_snapshot).cpu().numpy()
        return outputs

    def _compute_outputs(self, member: Network, embeddings: torch.Tensor) -> torch.Tensor:
        network, logits = self.network, member.output(embeddings)
        outputs = logits.softmax(dim=1) if network.num_classes else network.target_mean + network.target_scale * logits
        return torch.cat([outputs, member.attention(embeddings)], dim=1) if member.attention else outputs
