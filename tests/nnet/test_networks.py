"""The CPU implementations against the plain networks, mostly in float64, where rounding error is negligible."""

from unittest import mock

import pytest
import torch

from voxmood.nnet import fast_cnn
from voxmood.nnet.factory import build_network
from voxmood.nnet.networks import PLAIN_NETWORKS
from voxmood.nnet.options import NetworkOptions


@pytest.fixture(params=["gru", "cnn winograd", "cnn direct"])
def fast_architecture(request, monkeypatch):
    """Force each CPU implementation, regardless of the host CPU."""
    monkeypatch.setattr(fast_cnn, "should_use_winograd", lambda channels: "winograd" in request.param)
    return request.param.split()[0]


def build_network_pair(architecture, width, dims, size=0.04, dtype=torch.float64):
    fast = build_network(NetworkOptions(architecture, width, size), dims, 3, "cpu", seed=width)
    plain = PLAIN_NETWORKS[architecture](width, dims, 3, size)
    plain.load_state_dict(fast.state_dict())
    return fast.to(dtype), plain.to(dtype)


def generate_noise(*shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=dtype)


def compute_gradients(network, chunks):
    outputs = network(chunks)
    return outputs, *torch.autograd.grad(outputs.sin().sum(), list(network.parameters()))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(
    ("architecture", "parameter_count"),
    [
        ("dnn", 321 * 1024 + 1025 * 1024 + 1025 * 3),
        ("gru", 768 * (20 + 256 + 2) + 2 * 768 * (256 + 256 + 2) + 257 * 3),
        ("cnn", 10 * 64 + (9 * 64 + 1) * 128 + (9 * 128 + 1) * 256 + 257 * 3),
    ],
)
def test_build_network_matches_paper_parameter_count(architecture, parameter_count):
    network = build_network(NetworkOptions(architecture), 20, 3, "cpu")
    assert sum(parameter.numel() for parameter in network.parameters()) == parameter_count


def test_fast_network_matches_outputs_and_gradients_at_every_width(fast_architecture, monkeypatch):
    monkeypatch.setattr(fast_cnn, "_CELLS_PER_SUB_BATCH", 200)  # several sub-batches, the last one partial
    for width in range(1, 33):
        for dims in (20, 1 + width % 13):
            fast, plain = build_network_pair(fast_architecture, width, dims)
            chunks = generate_noise(5, width, dims)
            assert_close(compute_gradients(fast, chunks), compute_gradients(plain, chunks))


@pytest.mark.parametrize(
    ("cpu_capability", "size", "in_bfloat16", "expected"),
    [
        ("AVX2", 1.0, False, "_convolve_winograd"),
        ("AVX2", 0.5, False, "_convolve_winograd"),
        ("AVX2", 0.25, False, "_convolve_direct"),
        ("AVX2", 1.0, True, "_convolve_direct"),
        ("AVX512", 1.0, False, "_convolve_direct"),
    ],
)
def test_fast_cnn_uses_winograd_only_for_wide_float32_layers_without_avx512(
    cpu_capability, size, in_bfloat16, expected
):
    network = build_network(NetworkOptions("cnn", 4, size), 6, 3, "cpu")
    with (
        mock.patch.object(torch.backends.cpu, "get_cpu_capability", return_value=cpu_capability),
        mock.patch.object(network, expected, wraps=getattr(network, expected)) as convolution,
        torch.autocast("cpu", torch.bfloat16, in_bfloat16),
    ):
        network.embed_chunks(generate_noise(2, 4, 6, dtype=torch.float32))
    convolution.assert_called_once()


@pytest.mark.parametrize("use_winograd", [True, False])
def test_fast_cnn_matches_gradients_with_tied_peaks_and_inactive_channels(use_winograd, monkeypatch):
    monkeypatch.setattr(fast_cnn, "should_use_winograd", lambda channels: use_winograd)
    fast, plain = build_network_pair("cnn", 16, 20)
    constant = torch.ones(3, 16, 20, dtype=torch.float64)
    assert_close(compute_gradients(fast, constant), compute_gradients(plain, constant))
    for network in (fast, plain):
        network.third.bias.data.fill_(-100)
    assert_close(compute_gradients(fast, constant), compute_gradients(plain, constant))


@pytest.mark.parametrize("architecture", ["dnn", "gru", "cnn"])
@torch.no_grad()
def test_sliding_embedder_matches_plain_network_at_every_width_and_step(architecture):
    for width in range(1, 33):
        dims = 20 if width % 4 == 0 else 1 + width % 13
        fast, plain = build_network_pair(architecture, width, dims)
        for step, extra_frames in [(1, 0), (1, 6), (2, 7), (3, 9), (4, 3), (7, 15), (width, 70), (40, 81)]:
            frames = generate_noise(width + extra_frames, dims)
            chunks = torch.stack([frames[i : i + width] for i in range(0, extra_frames + 1, step)])
            assert_close(fast.create_sliding_embedder(width, step)(frames), plain.embed_chunks(chunks))


@torch.no_grad()
def test_fast_network_bounds_float32_error_at_full_size(fast_architecture):
    fast, plain = build_network_pair(fast_architecture, 16, 20, size=1.0, dtype=torch.float32)
    frames = generate_noise(19, 20, dtype=torch.float32)
    chunks = frames.unfold(0, 16, 1).transpose(1, 2)
    expected = plain.double().embed_chunks(chunks.double())
    for embeddings in (fast.embed_chunks(chunks), fast.create_sliding_embedder(16, 1)(frames)):
        assert (embeddings - expected).abs().max() < 2e-5 * expected.abs().max()


@pytest.mark.parametrize("architecture", ["dnn", "gru", "cnn"])
@torch.no_grad()
def test_sliding_embedder_bounds_bfloat16_error_at_full_size(architecture):
    fast, plain = build_network_pair(architecture, 16, 20, size=1.0, dtype=torch.bfloat16)
    frames = generate_noise(19, 20, dtype=torch.bfloat16)
    expected = plain.double().embed_chunks(frames.unfold(0, 16, 1).transpose(1, 2).double())
    assert (fast.create_sliding_embedder(16, 1)(frames) - expected).abs().max() < 0.02 * expected.abs().max()
