"""Training and scoring, on synthetic bags with known labels."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import voxmood
from voxmood.errors import UnusableError, UserError
from voxmood.nnet import fast_cnn, inference, training
from voxmood.nnet.inference import ChunkScorer
from voxmood.nnet.networks import PLAIN_NETWORKS
from voxmood.nnet.options import NetworkOptions
from voxmood.nnet.training import train_network

ARCHITECTURES = ["dnn", "gru", "cnn"]
CLASSES = np.arange(9) % 3


def make_options(architecture="dnn", steps=8, **overrides):
    settings = {"width": 3, "size": 0.06, "batch_size": 32, "learning_rate": 0.01, "precision": "float32"} | overrides
    return NetworkOptions(
        architecture, steps=steps, first_snapshot=steps - 4, snapshot_every=4, snapshots=2, **settings
    )


def generate_bags(levels, seed=0):
    """Return one unstandardised bag for each of `levels`, with one constant coefficient."""
    rng = np.random.default_rng(seed)
    bags = [rng.normal(level, 0.4, (rng.integers(20, 40), 5)) for level in levels]
    return [(bag * [30, 1, 1, 0.01, 0] + 50).astype(np.float32) for bag in bags]


def assert_identical(first, second):
    np.testing.assert_equal((first.snapshots, first.losses), (second.snapshots, second.losses))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_train_network_learns_classes(architecture):
    network = train_network(
        generate_bags(CLASSES), CLASSES, 4, make_options(architecture, 110), seed=0
    )  # class 3 is absent
    assert len(network.losses) == 3
    assert network.losses[-1] < network.losses[0] / 2
    scorer = ChunkScorer(network)
    assert [scorer(bag).mean(axis=(0, 1)).argmax() for bag in generate_bags(CLASSES, seed=1)] == CLASSES.tolist()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_train_network_predicts_scores_in_target_units(architecture):
    levels = np.linspace(0, 3, 12)
    scorer = ChunkScorer(
        train_network(generate_bags(levels), 100 + 20 * levels, 0, make_options(architecture, 110), seed=0)
    )
    predictions = [scorer(bag).mean() for bag in generate_bags([0.5, 1.5, 2.5], seed=1)]
    np.testing.assert_allclose(predictions, [110, 130, 150], atol=5)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("attention_chunks", [0, 4])
def test_train_network_uses_bfloat16_if_supported_with_small_error(architecture, attention_chunks, monkeypatch):
    bags, networks, outputs = generate_bags(CLASSES), [], []
    options = make_options(architecture, 40, precision="auto", attention_chunks=attention_chunks)
    for has_bfloat16 in (False, True):
        monkeypatch.setattr(
            torch.cpu, "get_capabilities", lambda has_bfloat16=has_bfloat16: {"avx512_bf16": has_bfloat16}
        )
        networks.append(train_network(bags, CLASSES, 3, options, seed=0))
        outputs.append(ChunkScorer(networks[0])(bags[1])[..., :3])
    tolerance = 0.15 if architecture == "cnn" else 0.05  # rounding overrides the argmax of a max-pool
    assert 0 < abs(networks[1].losses[0] / networks[0].losses[0] - 1) < tolerance
    assert 0 < np.abs(outputs[1] - outputs[0]).max() < 0.03
    assert all(weight.dtype == np.float32 for weight in networks[1].snapshots[0].values())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_train_network_on_gpu_matches_cpu(architecture):
    bags = generate_bags(CLASSES)
    on_cpu, on_gpu = (
        train_network(bags, CLASSES, 3, make_options(architecture), 0, device) for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(on_gpu.losses, on_cpu.losses, rtol=0.02)
    np.testing.assert_allclose(ChunkScorer(on_gpu, "cuda")(bags[1]), ChunkScorer(on_gpu)(bags[1]), atol=0.005)


@pytest.mark.parametrize(("balanced", "prior"), [(False, 0.1), (True, 0.5)])
def test_train_network_learns_sampling_prior_from_constant_input(balanced, prior):
    bags = [np.ones((length, 2), dtype=np.float32) for length in (62, 32, 12)]
    network = train_network(bags, np.array([0, 0, 1]), 2, make_options(steps=100, balanced=balanced), seed=0)
    assert ChunkScorer(network)(bags[0])[..., 1].mean() == pytest.approx(prior, abs=0.07)


def test_train_network_standardises_inputs():
    bags = generate_bags(CLASSES)
    frames = np.concatenate(bags)
    network = train_network(bags, CLASSES, 3, make_options(), seed=0)
    np.testing.assert_array_equal(np.concatenate(bags), frames)
    np.testing.assert_allclose(network.input_mean, frames.mean(axis=0, dtype=float), rtol=1e-6)
    np.testing.assert_allclose(network.input_scale, [*frames.std(axis=0, dtype=float)[:4], 1], rtol=1e-6)


@pytest.mark.parametrize(
    ("architecture", "use_winograd"), [("dnn", False), ("gru", False), ("cnn", False), ("cnn", True)]
)
def test_train_network_fused_step_matches_unfused_step(architecture, use_winograd, monkeypatch):
    """The fast networks return transposed gradients, which the fused step would silently misread."""
    plain_adam, rates = torch.optim.AdamW, []

    class CheckedAdam(plain_adam):
        def __init__(self, parameters, **kwargs):
            self.parameters = list(parameters)
            super().__init__(self.parameters, **kwargs)
            self.copies = [parameter.detach().clone() for parameter in self.parameters]
            self.plain = plain_adam(self.copies, weight_decay=0.1, fused=False)

        def step(self):
            rates.append(self.param_groups[0]["lr"])
            self.plain.param_groups[0]["lr"] = rates[-1]
            for copy, parameter in zip(self.copies, self.parameters, strict=True):
                copy.grad = parameter.grad.clone()
            super().step()
            self.plain.step()
            torch.testing.assert_close(self.parameters, self.copies)

    monkeypatch.setattr(fast_cnn, "should_use_winograd", lambda channels: use_winograd)
    monkeypatch.setattr(torch.optim, "AdamW", CheckedAdam)
    train_network(generate_bags(CLASSES), CLASSES, 3, make_options(architecture, weight_decay=0.1, decay_every=4), 0)
    assert rates == pytest.approx([0.01] * 4 + [0.009] * 4)


def interrupt_training(path, options, bags):
    def raise_interrupt(step, step_count):
        if step == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_network(bags, CLASSES, 3, options, 0, checkpoint=path, progress=raise_interrupt)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_train_network_resumes_with_identical_result(architecture, precision, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_INTERVAL_SECONDS", 0)
    bags, path, reported_steps = generate_bags(CLASSES), tmp_path / "state", []
    options = make_options(architecture, dropout=0.2, weight_decay=0.01, decay_every=3, precision=precision)
    interrupt_training(path, options, bags)
    resumed = train_network(bags, CLASSES, 3, options, 0, "cpu", path, lambda *step: reported_steps.append(step))
    assert reported_steps == [(7, 8), (8, 8)]
    assert_identical(resumed, train_network(bags, CLASSES, 3, options, 0))
    assert not list(tmp_path.iterdir())


def test_train_network_reports_each_safetensors_checkpoint(tmp_path, monkeypatch):
    path, saved = tmp_path / "state", []

    def count_saves(interval_seconds, checkpoint_path):
        monkeypatch.setattr(training, "CHECKPOINT_INTERVAL_SECONDS", interval_seconds)
        saved.clear()
        train_network(
            generate_bags(CLASSES),
            CLASSES,
            3,
            make_options(),
            0,
            "cpu",
            checkpoint_path,
            on_checkpoint=lambda: saved.append(path.read_bytes()),
        )
        return len(set(saved))

    assert count_saves(np.inf, path) == count_saves(0, None) == 0
    assert count_saves(0, path) == 8
    assert all(safetensors.numpy.load(content) for content in saved)


@pytest.mark.parametrize("change", ["data", "options", "corruption", "pickle"])
def test_train_network_ignores_mismatched_or_corrupt_checkpoint(change, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_INTERVAL_SECONDS", 0)
    bags, path = generate_bags(CLASSES), tmp_path / "state"
    interrupt_training(
        path, make_options(size=0.1 if change == "options" else 0.06), generate_bags(CLASSES, int(change == "data"))
    )
    if change == "corruption":
        path.write_bytes(path.read_bytes()[:500])
    if change == "pickle":
        torch.save({"losses": [1.0]}, path)
    restarted = train_network(bags, CLASSES, 3, make_options(), 0, checkpoint=path)
    assert_identical(restarted, train_network(bags, CLASSES, 3, make_options(), 0))


def test_train_network_depends_on_seed_and_regularisers():
    runs = [
        (make_options(), 0),
        (make_options(), 1),
        (make_options(dropout=0.5), 0),
        (make_options(weight_decay=1.0), 0),
    ]
    runs.append((make_options(decay_every=2), 0))
    losses = {train_network(generate_bags(CLASSES), CLASSES, 3, *run).losses[0] for run in runs}
    assert len(losses) == len(runs)


def test_train_network_reports_divergence():
    with pytest.raises(UserError, match="Lower learning_rate"):
        train_network(generate_bags(CLASSES), CLASSES, 3, make_options(learning_rate=1e30), seed=0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("step", [1, 2, 5])
def test_chunk_scorer_matches_plain_network_across_blocks(architecture, step, monkeypatch):
    monkeypatch.setattr(inference, "CHUNKS_PER_BLOCK", 3)
    bags = generate_bags(CLASSES)
    network = train_network(bags, CLASSES, 3, make_options(architecture, chunk_step=step), seed=0)
    scorer = ChunkScorer(network)
    posteriors = scorer(bags[0])
    frames = torch.tensor((bags[0] - network.input_mean) / network.input_scale)
    chunks = torch.stack([frames[start : start + 3] for start in range(0, len(frames) - 2, step)])
    plain = PLAIN_NETWORKS[architecture](3, 5, 3, 0.06).requires_grad_(False)
    for weights, actual in zip(network.snapshots, posteriors, strict=True):
        plain.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
        np.testing.assert_allclose(actual, plain(chunks).softmax(dim=1).numpy(), atol=1e-5)
    assert posteriors.dtype == np.float32
    assert not np.array_equal(posteriors[0], posteriors[1])
    scorer(bags[1])
    np.testing.assert_array_equal(scorer(bags[0]), posteriors)
    single = ChunkScorer(dataclasses.replace(network, snapshots=network.snapshots[:1]))
    np.testing.assert_array_equal(single(bags[0]), posteriors[:1])
    with pytest.raises(UnusableError, match="too short"):
        scorer(bags[0][:2])


def test_lightweight_modules_do_not_import_torch():
    modules = ", ".join(f"voxmood.nnet.{name}" for name in ("trained", "pooling", "chunks"))
    code = f"import sys, voxmood.nnet.options; assert 'numpy' not in sys.modules; import {modules}; "
    code += "assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(voxmood.__file__).parents[1]).returncode == 0
