"""Serialization of typed objects as JSON and safetensors. Loading builds only the requested type and runs no code."""

import dataclasses
from collections.abc import Iterable
from itertools import count, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from voxmood.errors import UserError
from voxmood.storage.files import write_bytes

DECODE_ERRORS = (msgspec.MsgspecError, safetensors.SafetensorError, KeyError, TypeError)
MAX_CHECKED_ENTRIES = 1000  # of one collection, such as a corpus's rows, which one version wrote all alike


def split_arrays(value: object) -> tuple[Any, dict[str, np.ndarray]]:
    """Return `value` as plain JSON data in which each array is replaced by a name, and the arrays by name."""
    arrays: dict[str, np.ndarray] = {}

    def name_array(item: Any) -> Any:
        if isinstance(item, np.generic):
            return item.item()
        arrays[name := str(len(arrays))] = np.asarray(item, order="C")
        return name

    return msgspec.to_builtins(value, enc_hook=name_array), arrays


def join_arrays[T](cls: type[T], data: Any, arrays: dict[str, np.ndarray]) -> T:
    """Return the `cls` that the JSON `data` and `arrays` describe. Raise `msgspec.ValidationError` for an unknown key.

    msgspec would ignore the old key of a renamed field, and the object would silently get that field's default.
    """
    value = msgspec.convert(data, cls, dec_hook=lambda _, name: arrays[name])
    _check_keys(data, value, "$")
    return value


def _check_keys(data: Any, value: Any, path: str) -> None:
    children: Iterable[tuple[object, Any, Any]]
    if isinstance(data, list | tuple):
        children = zip(count(), data, value, strict=False)
    elif isinstance(value, dict):
        children = zip(data, data.values(), value.values(), strict=True)
    elif isinstance(data, dict):
        is_struct = isinstance(value, msgspec.Struct)
        names = value.__struct_fields__ if is_struct else [field.name for field in dataclasses.fields(value)]
        if unknown := data.keys() - {*names, value.__struct_config__.tag_field if is_struct else None}:
            raise msgspec.ValidationError(f"unknown key `{min(unknown)}` at `{path}`")
        children = ((name, data[name], getattr(value, name)) for name in names if name in data)
    else:
        return
    for key, child_data, child in islice(children, MAX_CHECKED_ENTRIES):
        _check_keys(child_data, child, f"{path}.{key}")


def rename_keys(data: Any, path: str, **new_names: str) -> None:
    """Rename keys, in place, in each object of the JSON `data` at the dotted `path`, where `*` is every child."""
    step, _, remainder = path.partition(".")
    if not data:
        return
    if not step:
        data.update({new: data.pop(old) for old, new in new_names.items() if old in data})
        return
    children = [data.get(step)] if step != "*" else data.values() if isinstance(data, dict) else data
    for child in children:
        rename_keys(child, remainder, **new_names)


def save_object(path: Path, value: object) -> None:
    data, arrays = split_arrays(value)
    arrays["json"] = np.frombuffer(msgspec.json.encode(data), np.uint8)
    write_bytes(path, safetensors.numpy.save(arrays))


def load_object[T](cls: type[T], path: Path) -> T:
    try:
        arrays = safetensors.numpy.load(path.read_bytes())
        return join_arrays(cls, msgspec.json.decode(arrays["json"].tobytes()), arrays)
    except DECODE_ERRORS as error:
        raise UserError(f"{path} is damaged ({error}). Delete it and rerun the step that wrote it.") from None
