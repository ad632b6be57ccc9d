"""Tiny encoders with random weights, saved in the hub's format. No test needs network access."""

import sys
import tomllib
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from helpers import audio
from helpers.in_process import get_error_in_process, run_in_process
from helpers.recipe import prepare_options, read_tsv
from voxmood.analysis import encoders
from voxmood.analysis.encoders import compute_weights_checksum
from voxmood.errors import UserError

SPEECH = audio.make_speech(3)
WAV2VEC_FAMILIES = ("wav2vec2", "hubert", "wavlm")
LARGE = {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}  # the settings of the large models


@pytest.fixture(autouse=True)
def disable_bfloat16(monkeypatch):
    monkeypatch.setattr(encoders, "has_bfloat16", lambda device: False)


def save_encoder(directory, family, seed=0, **settings):
    torch.manual_seed(seed)
    if family == "whisper":
        sizes = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
        sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
        transformers.WhisperFeatureExtractor().save_pretrained(directory)
    else:
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
        sizes |= {"conv_dim": (8,) * 7, "num_conv_pos_embedding_groups": 2}
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(directory)
    network = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes | settings)).eval()
    for weight in network.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    network.save_pretrained(directory)
    return network


def edit_weights(directory, change):
    """Replace the checkpoint in `directory` with `change(weights by name)`."""
    weights = safetensors.torch.load((directory / "model.safetensors").read_bytes())
    (directory / "model.safetensors").write_bytes(safetensors.torch.save(change(weights), {"format": "pt"}))


def load_pin(directory):
    return encoders.Encoder(str(directory), None, "cpu").pin


def write_deterministic_weights(directory):
    """Write weights that are identical on every machine, and with every version of torch and transformers."""

    def make_weight(name, weight):
        steps = torch.arange(weight.numel()) * 37 + len(name.replace("parametrizations.", "").split("weight")[0])
        return ((steps**2 % 101 - 50) / 128).view(weight.shape)

    edit_weights(directory, lambda weights: {name: make_weight(name, weight) for name, weight in weights.items()})


@pytest.mark.parametrize("family", encoders.FAMILIES)
def test_encoder_returns_all_layers_for_any_gain_and_duration(family, tmp_path):
    save_encoder(tmp_path, family)
    encoder, samples = encoders.Encoder(str(tmp_path), None, "cpu"), SPEECH
    vector = np.array(encoders.pool_layers([encoder(samples)]))
    assert vector.shape == (2 * 3, 16)
    np.testing.assert_allclose(encoders.pool_layers([encoder(samples / 50)]), vector, atol=1e-3)
    assert encoder(samples)[0, 0] == pytest.approx(150, abs=1)  # 50 frames a second: nothing is padded
    assert encoder(np.tile(samples, 12))[0, 0] == pytest.approx(1800, abs=4)
    assert np.isfinite(encoders.pool_layers([encoder(samples[8000:8400])])).all()
    assert encoders.Encoder(str(tmp_path), None, "cpu").pin == encoder.pin


def test_pool_layers_matches_statistics_of_concatenated_frames():
    chunks = np.split(np.random.default_rng(0).normal(np.arange(50)[:, None], 2, (50, 4)), [3, 20])
    statistics = [np.hstack([len(chunk), chunk.mean(axis=0), chunk.var(axis=0)])[None] for chunk in chunks]
    np.testing.assert_allclose(encoders.pool_layers(statistics), [np.vstack(chunks).mean(0), np.vstack(chunks).std(0)])


def test_whisper_layers_match_library_forward_pass_on_30_seconds(tmp_path):
    network, samples = save_encoder(tmp_path, "whisper"), np.tile(SPEECH, 10)
    inputs = transformers.WhisperFeatureExtractor()(samples, sampling_rate=16000, return_tensors="pt")
    with torch.no_grad():
        expected = network.encoder(inputs.input_features, output_hidden_states=True).hidden_states
        actual = encoders.Encoder(str(tmp_path), None, "cpu")._compute_layers(inputs)
    torch.testing.assert_close(actual[1:], list(expected[1:]))


@pytest.mark.parametrize("family", WAV2VEC_FAMILIES)
@pytest.mark.parametrize("settings", [{}, LARGE, LARGE | {"add_adapter": True}])
def test_last_wav2vec_layer_is_encoder_output_after_layer_norm(family, settings, tmp_path):
    network, waveform = save_encoder(tmp_path, family, **settings), torch.randn(1, 4000)
    network.adapter = None
    with torch.no_grad():
        expected = network(waveform, output_hidden_states=True)
        actual = encoders.Encoder(str(tmp_path), None, "cpu")._compute_layers(
            transformers.BatchFeature({"input_values": waveform})
        )
    torch.testing.assert_close(actual, [*expected.hidden_states[:-1], expected.last_hidden_state])


# The family and its settings; the checksums in pins of version 1 and 2; and the sum of each layer's deviations.
# The first checksum and the sums are those of voxmood 0.2.0 with transformers 5.4.
KNOWN_ENCODERS = [
    ("whisper", {}, ("31d0012bc017ed0ad217a963", "8fb6b84057784b3437043bf58576245a"), [16.862, 18.2, 1.5628]),
    ("wav2vec2", {}, ("73ccc50b8ae7fb17479a0de3", "911c685a5ba52dcad22865ee74081faf"), [0.33662, 0.10041, 0.033683]),
    ("wav2vec2", LARGE, ("87ae76002eddd1de67dccf4a", "bb93cb6e1c33e8346458ee463d771356"), [0.34724, 0.35439, 0.054279]),
    ("hubert", {}, ("73ccc50b8ae7fb17479a0de3", "911c685a5ba52dcad22865ee74081faf"), [0.33662, 0.10041, 0.033683]),
    ("hubert", LARGE, ("87ae76002eddd1de67dccf4a", "bb93cb6e1c33e8346458ee463d771356"), [0.34724, 0.35439, 0.054279]),
    ("wavlm", {}, ("baf039e7334bc29138cbe37d", "f0dcaa43356cc0c52a47049cdae3d237"), [0.33662, 0.10047, 0.033648]),
    ("wavlm", LARGE, ("eee511695825e0bd562e07e7", "32f57b5a0deff8cce77af7b705667c89"), [0.34724, 0.35533, 0.054325]),
]


@pytest.mark.parametrize(("family", "settings", "checksums", "deviations"), KNOWN_ENCODERS)
def test_checksums_and_layers_match_recorded_values(family, settings, checksums, deviations, tmp_path):
    save_encoder(tmp_path, family, **settings)
    write_deterministic_weights(tmp_path)
    samples = np.sin(np.arange(16000) ** 2 / 9000, dtype=np.float32)
    encoder = encoders.load_encoder(str(tmp_path), None, "cpu")
    assert encoder.pin == encoders.EncoderPin(None, None, checksums[1], version=2)
    np.testing.assert_allclose(np.sum(encoders.pool_layers([encoder(samples)])[3:], axis=1), deviations, rtol=1e-3)

    stored = msgspec.convert({"hub_name": None, "revision": None, "checksum": checksums[0]}, encoders.EncoderPin)
    actual, expected = encoders.load_pinned_encoder(str(tmp_path), stored, "cpu")(samples), encoder(samples)
    np.testing.assert_array_equal(actual[:-1], expected[:-1])
    lacks_norm = settings == LARGE and tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 16)
    assert np.array_equal(actual[-1], expected[-1]) != lacks_norm  # as in voxmood 0.2.0


@pytest.mark.parametrize(("settings", "version", "warning_count"), [(LARGE, 1, 1), (LARGE, 2, 0), ({}, 1, 0)])
def test_load_pinned_encoder_warns_once_only_for_version_1_large_model(
    settings, version, warning_count, tmp_path, capsys
):
    save_encoder(tmp_path, "wav2vec2", **settings)
    encoders._warn_about_last_layer.cache_clear()
    encoder = encoders.load_encoder(str(tmp_path), None, "cpu")
    pin = encoders.EncoderPin(None, None, encoder._checksums[version], version)
    assert [encoders.load_pinned_encoder(str(tmp_path), pin, "cpu").pin for _ in range(2)] == [pin, pin]
    assert capsys.readouterr().err.count("transformers 5.16") == warning_count
    assert encoder.pin.version == 2


@pytest.mark.parametrize("family", encoders.FAMILIES)
def test_load_pinned_encoder_rejects_merged_lora_fine_tune(family, tmp_path):
    def merge_lora(weights):
        name = min(name for name in weights if name.startswith("encoder") and name.endswith("q_proj.weight"))
        return weights | {name: weights[name] + 1e-3 * torch.randn(16, 2) @ torch.randn(2, 16)}

    save_encoder(tmp_path, family)
    pin = load_pin(tmp_path)
    edit_weights(tmp_path, merge_lora)
    with pytest.raises(UserError, match="other weights"):
        encoders.load_pinned_encoder(str(tmp_path), pin, "cpu")


def test_load_pinned_encoder_rejects_other_biases_in_version_1(tmp_path):
    save_encoder(tmp_path, "whisper")
    with pytest.raises(UserError, match="other weights"):
        encoders.load_pinned_encoder(str(tmp_path), encoders.EncoderPin(None, None, "0" * 24), "cpu")


@pytest.mark.parametrize(
    ("family", "settings"),
    [("whisper", {}), ("wav2vec2", {"add_adapter": True}), ("hubert", {"conv_pos_batch_norm": True}), ("wavlm", LARGE)],
)
@torch.no_grad()
def test_compute_weights_checksum_covers_exactly_weights_that_affect_layers(family, settings, tmp_path):
    save_encoder(tmp_path, family, **settings)
    encoder, samples = encoders.Encoder(str(tmp_path), None, "cpu"), SPEECH[8000:12000]
    weights = {name: weight.numpy() for name, weight in encoder._network.state_dict().items()}  # views, not copies
    before = encoder(samples)
    for name, weight in weights.items():
        original = weight.copy()
        weight[...] = np.nan if weight.dtype == np.float32 else 7
        has_same_output = np.array_equal(encoder(samples), before)
        assert (compute_weights_checksum(weights) == encoder.pin.checksum) == has_same_output, name
        weight[...] = original


def test_compute_weights_checksum_ignores_names_but_not_layer_order():
    first, second = np.zeros(2, np.float32), np.ones(2, np.float32)
    checksum = compute_weights_checksum({"layers.0.z": first, "layers.1.a": second})
    assert compute_weights_checksum({"blocks.1.y": second, "blocks.0.b": first}) == checksum
    assert compute_weights_checksum({"layers.0.z": second, "layers.1.a": first}) != checksum


@pytest.mark.parametrize("family", WAV2VEC_FAMILIES)
def test_pin_is_invariant_to_weight_norm_names_and_missing_unused_weight(family, tmp_path):
    save_encoder(tmp_path, family)
    pin = load_pin(tmp_path)
    edit_weights(tmp_path, lambda weights: {name: weights[name] for name in weights.keys() - {"masked_spec_embed"}})
    spellings = [("weight_g", "weight_v"), ("parametrizations.weight.original0", "parametrizations.weight.original1")]
    for (old_g, old_v), (new_g, new_v) in (spellings, spellings[::-1]):

        def rename_weights(weights, g=(old_g, new_g), v=(old_v, new_v)):
            return {name.replace(*g).replace(*v): weight for name, weight in weights.items()}

        edit_weights(tmp_path, rename_weights)
        assert load_pin(tmp_path) == pin


@pytest.mark.parametrize("family", ["whisper", "wav2vec2"])
def test_encoder_rejects_checkpoint_with_missing_weights(family, tmp_path):
    save_encoder(tmp_path, family)
    pin = load_pin(tmp_path)
    edit_weights(tmp_path, lambda weights: {name: weights[name] for name in weights if "decoder" not in name})
    assert load_pin(tmp_path) == pin
    edit_weights(
        tmp_path, lambda weights: {name.replace("q_proj", "q_proj.base_layer"): weights[name] for name in weights}
    )
    with pytest.raises(UserError, match=r"lacks 4 of its weights, such as .*q_proj"):
        load_pin(tmp_path)


def test_encoder_without_transformers_names_declared_requirement(tmp_path, monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (requirement,) = project["optional-dependencies"]["pretrained"]
    assert requirement in project["optional-dependencies"]["dev"]
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=f"need transformers.*'{requirement}'"):
        load_pin(tmp_path)


def test_whisper_in_bfloat16_keeps_pin_and_approximates_float32(tmp_path, monkeypatch):
    save_encoder(tmp_path, "whisper")
    exact, samples = encoders.Encoder(str(tmp_path), None, "cpu"), SPEECH
    monkeypatch.setattr(encoders, "has_bfloat16", lambda device: True)
    rounded = encoders.Encoder(str(tmp_path), None, "cpu")
    assert rounded.pin == exact.pin
    assert 0 < np.abs(rounded(samples) - exact(samples)).max() < 0.02 * exact(samples)[:, 1:].max()


def test_version_1_pin_keeps_fused_attention_in_bfloat16(tmp_path, monkeypatch):
    save_encoder(tmp_path, "whisper")
    monkeypatch.setattr(encoders, "has_bfloat16", lambda device: True)
    encoder, samples = encoders.Encoder(str(tmp_path), None, "cpu"), SPEECH
    version_1 = encoder.apply_pin(encoders.EncoderPin(None, None, encoder._checksums[1], version=1))
    for variant, implementation in [(encoder, "eager"), (version_1, "sdpa"), (encoder, "eager")]:
        variant(samples)
        assert encoder._network.layers[0].self_attn.config._attn_implementation == implementation


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("family", encoders.FAMILIES)
def test_encoder_on_gpu_matches_cpu(family, tmp_path):
    save_encoder(tmp_path, family)
    on_cpu, on_gpu = (encoders.Encoder(str(tmp_path), None, device) for device in ("cpu", "cuda"))
    samples = SPEECH
    np.testing.assert_allclose(on_gpu(samples), on_cpu(samples), atol=0.01)


def test_encoder_load_error_gives_offline_remedy(tmp_path):
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        encoders.Encoder(str(tmp_path), None, "cpu")


def test_score_accepts_only_encoder_used_in_training(sheet, tmp_path):
    save_encoder(tmp_path / "original", "whisper")
    save_encoder(tmp_path / "other", "whisper", seed=1)
    conf = "vectors: {w: {encoder: ./original}}\nsystems: {w: {input: w, layers: [middle, upper]}}\n"
    run_in_process("run.sh", *prepare_options(tmp_path, sheet, conf), cwd=tmp_path)
    assert str(tmp_path) not in (tmp_path / "exp/model/manifest.json").read_text()
    expected = read_tsv(tmp_path / "exp/predictions.tsv")[-1]
    score = ["steps/score.sh", "exp/model", sheet.parent / expected["id"], "out"]
    assert "--vectors w=DIRECTORY" in get_error_in_process(*score, cwd=tmp_path)
    assert "other weights" in get_error_in_process(*score, "--vectors", "w=other", cwd=tmp_path)
    run_in_process(*score, "--vectors", "w=original", cwd=tmp_path)
    (actual,) = read_tsv(tmp_path / "out/scores.tsv")
    assert float(actual["prediction"]) == pytest.approx(float(expected["prediction"]), abs=1e-3)
