"""Typed options, and tagged unions of option classes.

An option is a field of a dataclass or a `msgspec.Struct`, annotated with `msgspec.Meta`. Flags, YAML keys, help
text and range checks all derive from that one declaration.
"""

import dataclasses
import math
import typing
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal

import msgspec

from voxmood.errors import UserError, suggest_name

BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def option(description: str, *, ge: float | None = None, le: float | None = None) -> msgspec.Meta:
    """Return the annotation of an option with its help text and its inclusive limits."""
    return msgspec.Meta(description=description, ge=ge, le=le)


@cache
def get_option_fields(cls: Any) -> dict[str, tuple[Any, msgspec.Meta]]:
    """Return each field's type and annotation, by name. An optional field has the type of its non-None values."""
    fields, hints = {}, typing.get_type_hints(cls, include_extras=True)
    names = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else cls.__struct_fields__
    for name in names:
        hint = hints[name].__args__[0] if typing.get_origin(hints[name]) is typing.Union else hints[name]
        fields[name] = (hint.__origin__, *hint.__metadata__) if hasattr(hint, "__metadata__") else (hint, option(""))
    return fields


def build_options[T](cls: type[T], values: Mapping[str, Any], context: str) -> T:
    """Build `cls` from text or YAML `values`, whose keys may use hyphens. `context` prefixes every error message.

    Constraints between fields belong in `cls.__post_init__`, which raises `UserError`.
    """
    fields, arguments = get_option_fields(typing.cast(Any, cls)), {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name not in fields:
            raise UserError(f"{context}: unknown option '{key}'. {suggest_name(name.lower(), fields)}")
        try:
            hint, limits = fields[name]
            arguments[name] = None if value is None and getattr(cls, name) is None else _parse_value(value, hint)
            _check_limits(arguments[name], limits)
        except ValueError as error:
            raise UserError(f"{context}: {key} is '{value}', but {error}") from None
    try:
        return cls(**arguments)
    except UserError as error:
        raise UserError(f"{context}: {error}") from None


def list_option_names(*classes: type) -> list[str]:
    return list(dict.fromkeys(name for cls in classes for name in get_option_fields(cls)))


def _parse_value(value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is tuple:
        items = value.split(",") if isinstance(value, str) else value
        items = items if isinstance(items, list | tuple) else [items]
        return tuple(_parse_value(item, arguments[0]) for item in items if item != "")
    if value is None or isinstance(value, list | tuple | dict):
        raise ValueError("it must be a single value.")
    text = str(value).strip()
    if origin is Literal:
        choices = {str(choice).lower(): choice for choice in arguments}
        if text.lower() not in choices:
            raise ValueError(f"that is not one of its values. {suggest_name(text.lower(), choices)}")
        return choices[text.lower()]
    if hint is bool:
        if text.lower() not in BOOLEANS:
            raise ValueError("it must be true or false.")
        return BOOLEANS[text.lower()]
    if hint in (int, float):
        return _parse_number(text, hint)
    return str(value)


def parse_finite_float(text: str) -> float:
    """Return `float(text)`, or NaN if `text` is not a finite number. NaN fails every range check."""
    try:
        return number if math.isfinite(number := float(text)) else math.nan
    except ValueError:
        return math.nan


def _parse_number(text: str, number_type: type) -> float:
    if math.isnan(number := parse_finite_float(text)):
        raise ValueError("it must be a number, written like 12 or 0.5.")
    if number_type is int and not number.is_integer():
        raise ValueError("it must be an integer.")
    return number_type(number)


def _check_limits(value: Any, limits: msgspec.Meta) -> None:
    if isinstance(value, int | float):
        if limits.ge is not None and value < limits.ge:
            raise ValueError(f"it must be at least {limits.ge}.")
        if limits.le is not None and value > limits.le:
            raise ValueError(f"it must be at most {limits.le}.")


def get_members_by_tag[Member: msgspec.Struct](
    base: type[Member], namespace: Mapping[str, Any]
) -> dict[str, type[Member]]:
    """Return the subclasses of `base` in a module's `namespace`, by tag, so that importing a class registers it."""
    classes = [cls for cls in namespace.values() if isinstance(cls, type) and issubclass(cls, base)]
    return {get_tag(cls): cls for cls in classes if cls is not base}


def get_tag(member: msgspec.Struct | type[msgspec.Struct]) -> str:
    return str(member.__struct_config__.tag)


def get_current_version(cls: type[msgspec.Struct]) -> int:
    """Return the default value of the `version` field of `cls`."""
    return next(field.default for field in msgspec.structs.fields(cls) if field.name == "version")
