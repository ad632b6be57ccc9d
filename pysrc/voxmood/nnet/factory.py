"""Builds the fastest implementation of a network for a device, and configures torch to run it reproducibly."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from voxmood.nnet.fast_cnn import FastCnn
from voxmood.nnet.networks import PLAIN_NETWORKS, FastGru, GatedAttention, Network
from voxmood.nnet.options import NetworkOptions
from voxmood.runtime import has_bfloat16

_CPU_NETWORKS = PLAIN_NETWORKS | {"gru": FastGru, "cnn": FastCnn}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def get_hidden_dtype(options: NetworkOptions, device: str) -> torch.dtype:
    """Return the hidden layers' compute dtype. Stored weights, Adam and the output layer stay in float32."""
    use_bfloat16 = has_bfloat16(device) if options.precision == "auto" else options.precision == "bfloat16"
    return torch.bfloat16 if use_bfloat16 else torch.float32


def build_network(options: NetworkOptions, dims: int, num_classes: int, device: str, seed: int = 0) -> Network:
    """Build a network whose initial weights depend only on `seed`. A GPU uses the plain networks, through cuDNN."""
    network_class = (_CPU_NETWORKS if device == "cpu" else PLAIN_NETWORKS)[options.architecture]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = network_class(options.width, dims, num_classes or 1, options.size)
        network.attention = GatedAttention(network.output.in_features) if options.attention_chunks else None
        return network.to(device)


@contextmanager
def configure_torch() -> Iterator[None]:
    """Make cuDNN deterministic, and flush denormals to zero: vanishing gradients produce them, and they are slow."""
    _retain_freed_memory()
    cudnn = torch.backends.cudnn
    was_deterministic, cudnn.deterministic = cudnn.deterministic, True
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        cudnn.deterministic = was_deterministic


@cache
def _retain_freed_memory() -> None:
    """Stop glibc from returning large freed blocks to the kernel, or every step would fault their pages in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the maximum that glibc accepts
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)
