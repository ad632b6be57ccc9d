"""Time voxmood's networks against plain float32 PyTorch, with the same threads, on synthetic frames.

Plain is the torch.nn definition with torch.optim.Adam, scoring batches of 256 chunks. It runs first, before voxmood
tunes the allocator. The last column is the largest difference between the posteriors.
"""

import argparse
import time
import timeit
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from voxmood.nnet.factory import get_hidden_dtype
from voxmood.nnet.inference import ChunkScorer
from voxmood.nnet.networks import PLAIN_NETWORKS, Network
from voxmood.nnet.options import NetworkOptions
from voxmood.nnet.trained import TrainedNetwork
from voxmood.nnet.training import train_network
from voxmood.runtime import count_cores

DIMS, CLASS_COUNT = 20, 3


def compute_median_step_ms(timestamps: list[float]) -> float:
    return 1000 * float(np.median(np.diff(timestamps)))


def time_scoring(score: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    """Return the chunks per second in the fastest of five calls of `score`, and its posteriors."""
    posteriors = score()
    return len(posteriors) / min(timeit.repeat(score, number=1, repeat=5)), posteriors


def run_plain(options: NetworkOptions, frames: np.ndarray, device: str) -> tuple[Network, float, float, np.ndarray]:
    network = PLAIN_NETWORKS[options.architecture](options.width, DIMS, CLASS_COUNT, options.size).to(device)
    optimiser = torch.optim.Adam(network.parameters(), options.learning_rate)
    chunks = torch.from_numpy(frames).to(device).unfold(0, options.width, 1).transpose(1, 2)
    timestamps = []
    for _ in range(options.steps):
        indices = torch.randint(len(chunks), (options.batch_size,), device=device)
        optimiser.zero_grad()
        loss = functional.cross_entropy(network(chunks[indices]), indices * CLASS_COUNT // len(chunks))
        loss.backward()
        optimiser.step()
        loss.item()  # waits for a GPU
        timestamps.append(time.perf_counter())

    @torch.inference_mode()
    def score_chunks() -> np.ndarray:
        return torch.cat([network(batch.contiguous()) for batch in chunks.split(256)]).softmax(dim=1).cpu().numpy()

    return network, compute_median_step_ms(timestamps), *time_scoring(score_chunks)


def run_voxmood(
    options: NetworkOptions, frames: np.ndarray, plain: Network, device: str
) -> tuple[float, float, np.ndarray]:
    """Return ms per step, chunks per second and posteriors. Scoring uses the weights of `plain`, for comparison."""
    timestamps: list[float] = []
    bags, targets = np.array_split(frames, CLASS_COUNT), np.arange(CLASS_COUNT)
    train_network(
        bags, targets, CLASS_COUNT, options, 0, device, progress=lambda *_: timestamps.append(time.perf_counter())
    )
    weights = {name: value.cpu().numpy() for name, value in plain.state_dict().items()}
    scorer = ChunkScorer(
        TrainedNetwork(options, CLASS_COUNT, np.zeros(DIMS), np.ones(DIMS), 0, 1, [weights], []), device
    )
    return compute_median_step_ms(timestamps), *time_scoring(lambda: scorer(frames)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--width", type=int, default=16, help="frames in a chunk")
    parser.add_argument("--size", type=float, default=1.0, help="factor on the paper's layer sizes")
    parser.add_argument("--steps", type=int, default=200, help="training steps; the median time is reported")
    parser.add_argument("--chunks", type=int, default=4096, help="chunks to score")
    parser.add_argument("--threads", type=int, default=count_cores(), help="for both (default: the number of cores)")
    parser.add_argument("--device", default="cpu", help="for both")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    frames = np.random.default_rng(0).standard_normal((arguments.chunks + arguments.width - 1, DIMS), dtype=np.float32)
    settings = [
        NetworkOptions(name, arguments.width, arguments.size, steps=arguments.steps + 1, first_snapshot=1, snapshots=1)
        for name in ("dnn", "gru", "cnn")
    ]
    baselines = [run_plain(options, frames, arguments.device) for options in settings]
    dtype = get_hidden_dtype(settings[0], arguments.device)
    print(f"{arguments.device}, {arguments.threads} threads; voxmood's hidden layers in {dtype}")
    print(f"{'':8}{'ms per step':>20}{'chunks per s':>20}")
    print(f"{'network':8}{'plain':>10}{'voxmood':>10}{'plain':>10}{'voxmood':>10}{'difference':>12}")
    for options, (network, plain_ms, plain_rate, expected) in zip(settings, baselines, strict=True):
        voxmood_ms, voxmood_rate, posteriors = run_voxmood(options, frames, network, arguments.device)
        cells = f"{plain_ms:10.1f}{voxmood_ms:10.1f}{plain_rate:10.0f}{voxmood_rate:10.0f}"
        print(f"{options.architecture:8}{cells}{np.abs(posteriors - expected).max():12.1e}")


if __name__ == "__main__":
    main()
