"""Frozen pretrained speech encoders: temporal statistics of every layer, and checksums that identify the weights.

N transformer layers give N + 1 layers here: the input of each, then the encoder's output after any final layer norm.
"""

import copy
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash

from voxmood.analysis.front_end import TARGET_LEVEL_DB, Analyser
from voxmood.audio.level import compute_active_level_db
from voxmood.errors import UserError, print_message
from voxmood.runtime import has_bfloat16, resolve_device
from voxmood.storage.digests import get_file_signature

RATE = 16000
MAX_CHUNK_SECONDS = 10  # longer audio is encoded in chunks of equal length
MIN_SAMPLES = 800  # a shorter chunk is zero-padded, so that every family gives a frame
FAMILIES = ("whisper", "wav2vec2", "hubert", "wavlm")
TRANSFORMERS_REQUIREMENT = "transformers>=5.27,<5.28"  # as in pyproject.toml
PIN_VERSION = 2


@dataclass(frozen=True)
class EncoderPin:
    """The identity of an encoder, which a stored model uses to fetch the same weights and to reject any others.

    In version 1 (voxmood 0.2.0), `checksum` covers only the biases, and the layers of wav2vec 2.0, HuBERT and WavLM are
    transformers' `hidden_states`. In version 2 it covers every weight in use, and this module defines the layers.
    """

    hub_name: str | None  # None for a local directory, whose path is not stored
    revision: str | None  # the commit on the hub
    checksum: str
    version: int = 1


class Encoder:
    """The encoder at `source`, a name on the Hugging Face hub or a directory. No code from `source` is run."""

    def __init__(self, source: str, revision: str | None, device: str) -> None:
        import torch

        self._device = resolve_device(device)
        self._network, self._feature_extractor, commit = _load_checkpoint(source, revision)
        self._is_whisper = self._network.config.model_type == "whisper"
        weights = {name: weight.numpy() for name, weight in self._network.state_dict().items()}
        self._checksums = {1: compute_bias_checksum(weights), PIN_VERSION: compute_weights_checksum(weights)}
        self.pin = EncoderPin(source if commit else None, commit, self._checksums[PIN_VERSION], PIN_VERSION)
        self._network.to(self._device)
        # bfloat16 changes Whisper's vector by 3% of its deviation across recordings, but wav2vec 2.0's by 11%.
        self._uses_bfloat16 = self._is_whisper and has_bfloat16(self._device)
        for layer in self._network.modules():
            if self._uses_bfloat16 and isinstance(layer, torch.nn.Linear):
                layer.bfloat16()  # otherwise autocast would convert the weights for every chunk

    def apply_pin(self, pin: EncoderPin) -> Encoder | None:
        """Return a copy that computes the layers of `pin.version`, or None if `pin.checksum` does not match."""
        if pin.checksum != self._checksums.get(pin.version):
            return None
        if pin.version == 1 and getattr(self._network.config, "do_stable_layer_norm", False):
            _warn_about_last_layer()
        pinned = copy.copy(self)  # shares the network, and leaves the cached encoder unchanged
        pinned.pin = pin
        return pinned

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Return (layers, 1 + 2 * width) for `samples` at RATE: the frame count, the means and the variances."""
        import torch

        level_db, statistics = compute_active_level_db(samples, RATE), []
        gain = 10 ** ((TARGET_LEVEL_DB - level_db) / 20) if level_db is not None else 1.0
        for chunk in np.array_split(samples, -(-len(samples) // (MAX_CHUNK_SECONDS * RATE))):
            chunk = np.pad(chunk * np.float32(gain), (0, max(0, MIN_SAMPLES - len(chunk))))
            inputs = self._feature_extractor(chunk, sampling_rate=RATE, padding="longest", return_tensors="pt")
            with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, self._uses_bfloat16):
                frames = torch.cat(self._compute_layers(inputs)).float().cpu().numpy()
            counts = np.full((len(frames), 1), frames.shape[1])
            statistics.append(np.hstack([counts, frames.mean(axis=1), frames.var(axis=1)]))
        return _merge_statistics(statistics).astype(np.float32)

    def _compute_layers(self, inputs: Any) -> list[Any]:
        """Return each layer's (1, frames, width) output, from the feature extractor's `inputs` for one chunk."""
        if self._is_whisper:
            # In bfloat16, eager attention takes half the time of torch's fused attention, but rounds differently.
            self._network.set_attn_implementation("eager" if self._uses_bfloat16 and self.pin.version > 1 else "sdpa")
            return _compute_whisper_layers(self._network, inputs.input_features.to(self._device))
        waveform = inputs.input_values.to(self._device)
        if self.pin.version == 1:
            return list(self._network(waveform, output_hidden_states=True).hidden_states)
        return _compute_wav2vec_layers(self._network, waveform)


def _compute_whisper_layers(network: Any, spectrogram: Any) -> list[Any]:
    """Run Whisper's forward pass on a `spectrogram` of up to 30 s. The library's own requires exactly 30 s."""
    from torch.nn.functional import gelu

    frames = gelu(network.conv2(gelu(network.conv1(spectrogram)))).mT
    layers = [frames + network.embed_positions.weight[: frames.shape[1]]]
    for layer in network.layers:
        layers.append(layer(layers[-1], None))
    # The first layer excludes the position embeddings, whose mean would reveal a short clip's duration.
    return [frames, *layers[1:-1], network.layer_norm(layers[-1])]


def _compute_wav2vec_layers(network: Any, waveform: Any) -> list[Any]:
    """Record the layers with hooks, since `hidden_states` omits the final layer norm of the large models."""
    layers = []
    with ExitStack() as hooks:
        for layer in network.encoder.layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: layers.append(inputs[0])))
        hooks.enter_context(network.encoder.register_forward_hook(lambda _, inputs, output: layers.append(output[0])))
        network(waveform)
    return layers


@cache
def _warn_about_last_layer() -> None:
    from transformers import __version__

    print_message(
        "warning: this model is from voxmood 0.2.0, and its encoder's last layer changed in transformers 5.16. Its "
        f"scores are correct only if it was trained on the same side of 5.16 as the installed {__version__}. Install "
        "the version that its report names, or train it again."
    )


def _load_checkpoint(source: str, revision: str | None) -> tuple[Any, Any, str | None]:
    """Return the network in float32, its feature extractor, and their commit, which is None for a directory."""
    try:
        import transformers
        from huggingface_hub import hf_hub_download
    except ImportError:
        remedy = f"Run utils/setup.sh --pretrained or, in your own environment, install '{TRANSFORMERS_REQUIREMENT}'."
        raise UserError(f"pretrained encoders need transformers. {remedy}") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        commit = None
        if not os.path.isdir(source):  # the hub's cache names its directories by commit
            commit = Path(hf_hub_download(source, "config.json", revision=revision)).parent.name
        options: dict[str, Any] = {"revision": commit or "main", "trust_remote_code": False}
        family = transformers.AutoConfig.from_pretrained(source, **options).model_type
        if family not in FAMILIES:
            raise UserError(f"{source} is a {family} model. Choose one of: {', '.join(FAMILIES)}.")
        feature_extractor = transformers.AutoFeatureExtractor.from_pretrained(source, **options)
        network, report = transformers.AutoModel.from_pretrained(source, output_loading_info=True, **options)
    except (OSError, ValueError) as error:
        raise UserError(
            f"cannot load the encoder {source}: {str(error).splitlines()[0]} Check its name. On a node with no "
            "network, download it on one that shares HF_HOME and set HF_HUB_OFFLINE=1, or give its directory."
        ) from None
    if missing := [name for name in report["missing_keys"] if _affects_output(name)]:
        raise UserError(
            f"the encoder {source} lacks {len(missing)} of its weights, such as {min(missing)}, which would be "
            "initialised at random. Give a complete checkpoint. For a LoRA fine-tune, merge the adapter before saving."
        )
    return (network.encoder if family == "whisper" else network).float().eval(), feature_extractor, commit


load_encoder = lru_cache(maxsize=2)(Encoder)


def load_pinned_encoder(source: str, pin: EncoderPin, device: str) -> Encoder:
    if encoder := load_encoder(source, pin.revision, device).apply_pin(pin):
        return encoder
    raise UserError(f"{source} has other weights than the encoder that this model was trained with. Give that encoder.")


def _merge_statistics(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Pool the frame counts, means and variances of `parts`, by the law of total variance."""
    stacked = np.array(parts, np.float64)
    counts, (means, variances) = stacked[:, :, :1], np.split(stacked[:, :, 1:], 2, axis=2)
    weights = counts / counts.sum(axis=0)
    mean = (weights * means).sum(axis=0)
    return np.hstack([counts.sum(axis=0), mean, (weights * (variances + (means - mean) ** 2)).sum(axis=0)])


def pool_layers(utterances: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return each layer's means, then each layer's standard deviations, from an `Encoder`'s output for `utterances`."""
    means, variances = np.split(_merge_statistics(utterances)[:, 1:], 2, axis=1)
    return [*means, *np.sqrt(variances)]


def _affects_output(name: str) -> bool:
    # The mask embedding serves only pretraining; many checkpoints lack it, and each load then initialises it at random.
    # Adapters and decoders follow the last layer, and batch norm's counter is read only in training.
    return not name.startswith(("masked_spec_embed", "adapter.", "decoder.")) and "num_batches_tracked" not in name


def compute_weights_checksum(weights: Mapping[str, np.ndarray]) -> str:
    """Return a checksum of those of the float32 `weights` that affect the output.

    Only a name's layer index is hashed, since libraries rename weights (`weight_g` is also `...weight.original0`).
    Weight norm's two factors are hashed separately, since their product rounds differently on different processors.
    """
    entries = []
    for name in filter(_affects_output, weights):
        layer_index = ".".join(re.findall(r"\.(\d+)\.", name))
        entries.append(f"{layer_index} {xxhash.xxh3_128_hexdigest(np.ascontiguousarray(weights[name]).data)}")
    return xxhash.xxh3_128_hexdigest("\n".join(sorted(entries)).encode())


def compute_bias_checksum(weights: Mapping[str, np.ndarray]) -> str:
    """Return the checksum of a version 1 pin. It misses fine-tuning that leaves the biases unchanged, as LoRA does."""
    biases = b"".join(weights[name].tobytes() for name in sorted(weights) if name.endswith("bias"))
    return hashlib.sha256(biases).hexdigest()[:24]


@dataclass(frozen=True)
class EncoderAnalyser(Analyser[tuple[np.ndarray, EncoderPin]]):
    """The layer statistics that `Encoder` returns, and the pin of the weights that gave them."""

    name = "encoder"
    rate = RATE
    source: str
    revision: str | None
    required_pin: EncoderPin | None  # the weights that a stored model was trained with

    def analyse(self, samples: np.ndarray, device: str) -> tuple[np.ndarray, EncoderPin]:
        source, pin = self.source, self.required_pin
        encoder = load_pinned_encoder(source, pin, device) if pin else load_encoder(source, self.revision, device)
        return encoder(samples), encoder.pin

    def describe_options(self) -> object:
        files = sorted(Path(self.source).glob("*")) if os.path.isabs(self.source) else []
        return self, [get_file_signature(str(path)) for path in files]

    def get_directory(self, vector_name: str, front_end_name: str) -> str:
        return f"encoders/{vector_name}"

    def get_pin(self, result: tuple[np.ndarray, EncoderPin]) -> str:
        return msgspec.json.encode(result[1]).decode()
