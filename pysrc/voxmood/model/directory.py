"""The model folder: a JSON manifest and one safetensors file of arrays. Loading it executes no stored code."""

import hashlib
import json
from pathlib import Path

import safetensors.numpy

from voxmood import __version__
from voxmood.errors import UserError
from voxmood.model.migrations import migrate_model
from voxmood.model.schema import Model
from voxmood.storage.files import write_bytes, write_text
from voxmood.storage.serialization import DECODE_ERRORS, join_arrays, split_arrays

FORMAT_VERSION = 3
MANIFEST, ARRAYS, MODEL_CARD = "manifest.json", "arrays.safetensors", "MODEL_CARD.md"


def _compute_checksum(description: object, array_bytes: bytes) -> str:
    hasher = hashlib.sha256(json.dumps(description).encode())
    hasher.update(array_bytes)
    return hasher.hexdigest()


def save_model(directory: Path, model: Model) -> None:
    description, arrays = split_arrays(model)
    array_bytes = safetensors.numpy.save(arrays)
    manifest = {"format_version": FORMAT_VERSION, "written_by": f"voxmood {__version__}"}
    manifest |= {"sha256": _compute_checksum(description, array_bytes), "model": description}
    write_bytes(directory / ARRAYS, array_bytes)
    write_text(directory / MANIFEST, json.dumps(manifest, indent=1) + "\n")


def load_model(directory: Path) -> tuple[Model, str]:
    """Return the model in `directory`, migrated to the current format, and its stored checksum."""
    if not (directory / MANIFEST).is_file():
        is_experiment = (directory / "model" / MANIFEST).is_file()
        hint = f"Did you mean {directory / 'model'}?" if is_experiment else "Give EXP/model."
        raise UserError(f"{directory} is not a model folder: it has no {MANIFEST}. {hint}")
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
        if (format_version := manifest["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{directory} has model format {format_version}, but voxmood {__version__} supports formats "
                f"up to {FORMAT_VERSION}. Upgrade voxmood."
            )
        if unknown_keys := manifest.keys() - {"format_version", "written_by", "sha256", "model"}:
            raise ValueError(f"{MANIFEST} has the unknown key `{min(unknown_keys)}`")
        array_bytes = (directory / ARRAYS).read_bytes()
        if _compute_checksum(manifest["model"], array_bytes) != manifest["sha256"]:
            raise ValueError(f"{MANIFEST} or {ARRAYS} does not match its checksum")
        arrays = safetensors.numpy.load(array_bytes)
        model = join_arrays(Model, migrate_model(manifest["model"], arrays, format_version), arrays)
        if unsupported := next(model.list_unsupported_versions(), None):
            raise UserError(
                f"{directory} was trained with {unsupported}, which voxmood {__version__} computes differently. "
                f"Score it with {manifest['written_by']}, or train it again."
            )
        return model, manifest["sha256"]
    except FileNotFoundError:
        cause = f"{ARRAYS} is missing"
    except json.JSONDecodeError as error:
        cause = f"{MANIFEST} is not JSON at line {error.lineno}"
    except KeyError as error:
        cause = f"{MANIFEST} lacks the key {error}"
    except (*DECODE_ERRORS, ValueError, RecursionError) as error:
        cause = str(error)
    raise UserError(f"the model folder {directory} is damaged: {cause}. Copy the whole directory again.")
