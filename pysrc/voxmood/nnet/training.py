"""Trains a network on chunks that inherit their bag's label or, with attention, on whole bags, with checkpoints."""

import hashlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from voxmood.errors import UserError
from voxmood.nnet.chunks import ChunkSampler
from voxmood.nnet.factory import build_network, configure_torch, get_hidden_dtype
from voxmood.nnet.networks import Network
from voxmood.nnet.options import NetworkOptions
from voxmood.nnet.trained import STEPS_PER_LOSS, TrainedNetwork
from voxmood.numerics import compute_balanced_weights
from voxmood.storage import serialization

CHECKPOINT_INTERVAL_SECONDS = 20.0


def train_network(
    bags: Sequence[np.ndarray],
    targets: np.ndarray,
    num_classes: int,
    options: NetworkOptions,
    seed: int,
    device: str = "cpu",
    checkpoint: Path | None = None,
    progress: Callable[[int, int], None] | None = None,
    on_checkpoint: Callable[[], None] | None = None,
) -> TrainedNetwork:
    """Train on `bags` (frames, dims) with one target each: a class index, or a score if `num_classes` is 0.

    The result depends only on the arguments, the machine and its thread count. An interrupted run resumes, with an
    identical result, from the file `checkpoint`, which a finished run removes. `on_checkpoint` is called after each
    save, and `progress` after each step, with the completed and total step counts.
    """
    if not len(bags) or len(bags) != len(targets):
        raise ValueError(f"training requires one target per bag, but got {len(bags)} bags and {len(targets)} targets")
    input_mean, input_scale = (moment.astype(np.float32) for moment in _compute_mean_and_scale(bags))
    frames = np.concatenate(bags, dtype=np.float32)
    frames -= input_mean
    frames /= input_scale
    sampler = ChunkSampler(frames, [len(bag) for bag in bags], options.width)

    if num_classes:
        target_mean, target_scale = 0.0, 1.0
        labels = np.asarray(targets, dtype=np.int64)
        balancing_weights = compute_balanced_weights(labels)
    else:
        target_mean, target_scale = map(float, _compute_mean_and_scale([targets]))
        labels = ((targets - target_mean) / target_scale).astype(np.float32)
        balancing_weights = np.ones(len(bags))
    bag_weights = balancing_weights if options.balanced else sampler.counts

    network = build_network(options, frames.shape[1], num_classes, device, seed)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=options.weight_decay, fused=True)
    settings = (options, num_classes, seed, device, get_hidden_dtype(options, device))
    run_id = _compute_run_id(settings, frames, sampler.counts, labels)
    manager = _CheckpointManager(checkpoint, run_id, network, optimiser)
    history = manager.restore_state()

    with configure_torch():
        for step in range(len(history.losses), options.steps):
            rng = np.random.default_rng([seed, step])  # seeded per step, so a checkpoint needs no RNG state
            chunks, indices = sampler.sample_chunks(options.batch_size, bag_weights, rng, options.attention_chunks or 1)
            loss = _compute_loss(network, chunks, labels[indices], options, rng)
            history.losses.append(loss.item())
            if not math.isfinite(history.losses[-1]):
                raise UserError(
                    f"the {options.architecture} diverged: its loss is {history.losses[-1]} at step "
                    f"{step + 1}. Lower learning_rate, and check that features and labels are finite."
                )
            optimiser.param_groups[0]["lr"] = options.get_learning_rate(step)
            optimiser.zero_grad()
            # The fused step reads raw memory, so each gradient must have its parameter's strides.
            # `backward` guarantees this; `torch.autograd.grad` does not.
            loss.backward()
            optimiser.step()
            if step + 1 in options.snapshot_steps:
                history.snapshots.append(_copy_to_arrays(network.state_dict()))
            if manager.save_if_due(history) and on_checkpoint:
                on_checkpoint()
            if progress:
                progress(step + 1, options.steps)
    if checkpoint:
        checkpoint.unlink(missing_ok=True)

    spans = np.split(np.array(history.losses), range(STEPS_PER_LOSS, options.steps, STEPS_PER_LOSS))
    losses = [float(span.mean()) for span in spans]
    scaling = (input_mean, input_scale, target_mean, target_scale)
    return TrainedNetwork(options, num_classes, *scaling, history.snapshots, losses)


def _compute_loss(
    network: Network, chunks: np.ndarray, labels: np.ndarray, options: NetworkOptions, rng: np.random.Generator
) -> Tensor:
    """Return the cross-entropy for integer `labels`, and the mean squared error for scores."""
    device, dropout = network.output.weight.device, options.dropout
    with torch.autocast(device.type, torch.bfloat16, get_hidden_dtype(options, device.type) == torch.bfloat16):
        embeddings = network.embed_chunks(torch.as_tensor(chunks, device=device)).float()
    if dropout:
        keep_mask = rng.random(tuple(embeddings.shape), dtype=np.float32) >= dropout
        embeddings = embeddings * torch.as_tensor(keep_mask, device=device) / (1 - dropout)
    outputs, targets = network.output(embeddings), torch.as_tensor(labels, device=device)
    if network.attention:
        # The output layer is linear, so this is its output for the bag's attention-weighted embedding.
        weights = network.attention(embeddings).view(len(labels), -1, 1).softmax(dim=1)
        outputs = (weights * outputs.unflatten(0, (len(labels), -1))).sum(dim=1)
    if targets.is_floating_point():
        return functional.mse_loss(outputs[:, 0], targets)
    return functional.cross_entropy(outputs, targets)


def _compute_mean_and_scale(parts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and standard deviation (1 if constant) over `parts`, without concatenating them."""
    count = sum(len(part) for part in parts)
    mean = np.sum([part.sum(axis=0, dtype=np.float64) for part in parts], axis=0) / count
    standard_deviation = np.sqrt(sum(np.square(part - mean).sum(axis=0) for part in parts) / count)
    return mean, np.where(standard_deviation > 1e-6 * np.abs(mean), standard_deviation, 1.0)


def _compute_run_id(settings: object, *arrays: np.ndarray) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


@dataclass
class _History:
    losses: list[float] = field(default_factory=list)  # one for each completed step
    snapshots: list[dict[str, np.ndarray]] = field(default_factory=list)  # the weights at each snapshot step


@dataclass(frozen=True)
class _SavedState:
    run_id: str
    weights: dict[str, np.ndarray]
    optimiser: list[dict[str, np.ndarray]]  # Adam's step count and moments, for each parameter in order
    history: _History


class _CheckpointManager:
    """Saves and restores `network` and `optimiser`. If `path` is None, it does neither.

    `run_id` identifies the data, options and seed, so that a run never resumes from another run's checkpoint.
    """

    def __init__(self, path: Path | None, run_id: str, network: nn.Module, optimiser: torch.optim.Optimizer) -> None:
        self.path, self.run_id, self.network, self.optimiser = path, run_id, network, optimiser
        self.saved_at = time.monotonic()

    def restore_state(self) -> _History:
        """Load the saved state into the network and the optimiser, and return its history.

        A missing, corrupt or mismatched checkpoint gives an empty history: restarting produces the same result.
        """
        try:
            saved = serialization.load_object(_SavedState, self.path) if self.path else None
        except OSError, UserError:
            saved = None
        if saved is None or saved.run_id != self.run_id:
            return _History()
        self.network.load_state_dict(copy_to_tensors(saved.weights))
        state = {index: copy_to_tensors(arrays) for index, arrays in enumerate(saved.optimiser)}
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": state})
        return saved.history

    def save_if_due(self, history: _History) -> bool:
        """Save a checkpoint if CHECKPOINT_INTERVAL_SECONDS have elapsed, and return whether one was saved."""
        if self.path is None or time.monotonic() - self.saved_at < CHECKPOINT_INTERVAL_SECONDS:
            return False
        state = [_copy_to_arrays(self.optimiser.state[parameter]) for parameter in self.network.parameters()]
        weights = _copy_to_arrays(self.network.state_dict())
        serialization.save_object(self.path, _SavedState(self.run_id, weights, state, history))
        self.saved_at = time.monotonic()
        return True


def _copy_to_arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.to("cpu", copy=True).numpy() for name, tensor in tensors.items()}


def copy_to_tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.tensor(array) for name, array in arrays.items()}
