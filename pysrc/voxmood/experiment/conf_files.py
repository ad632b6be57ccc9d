"""Read configuration files: YAML with `extends`, `--set` and grids, rating scales, and front-end option files.

In the YAML, a list of values is an axis of a *grid*, and each combination of an entry's lists is a *grid point*.
"""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import yaml

from voxmood.analysis.options import FrontEnd, MfccOptions, VadOptions
from voxmood.data.labels import Scale
from voxmood.errors import UserError, suggest_name
from voxmood.formats.kaldi.tables import read_conf
from voxmood.options import build_options, option
from voxmood.runtime import get_recipe_root
from voxmood.storage.files import read_text

MAX_VALUES = 100_000  # in one file, with its aliases expanded
MAX_DEPTH = 20
MAX_GRID_SIZE = 2000


def find_file(name: str, referrer: Path | None = None) -> Path:
    """Search for `name` beside the file `referrer`, then in the working directory, the recipe and its conf/."""
    referrer_directories = [referrer.parent] if referrer else []
    for directory in [*referrer_directories, Path.cwd(), get_recipe_root(), get_recipe_root() / "conf"]:
        if (path := directory / Path(name).expanduser()).exists():
            return Path(os.path.abspath(path))
    raise UserError(f"{f'{referrer}: ' if referrer else ''}there is no file '{name}'. Check the path.")


class _Loader(getattr(yaml, "CBaseLoader", yaml.BaseLoader)):  # type: ignore[misc]
    """Reject duplicate keys, and load scalars as strings, so that `no`, `010` and `1e-3` are not misinterpreted."""

    def construct_document(self, node: yaml.Node) -> Any:
        _check_expanded_size(node)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[str, Any]:
        keys = set()
        for key, _ in node.value:
            if key.value in keys:
                raise yaml.MarkedYAMLError(problem=f"duplicate key '{key.value}'", problem_mark=key.start_mark)
            keys.add(key.value)
        mapping = super().construct_mapping(node, deep=True)
        merged = mapping.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:
            mapping = {**base, **mapping}
        return {key: None if value in ("null", "~", "") else value for key, value in mapping.items()}


def _check_expanded_size(root: yaml.Node) -> None:
    """Raise `OverflowError` above MAX_VALUES or MAX_DEPTH. A few nested aliases can expand to billions of values."""
    pending, count = [(root, 0)], 0
    while pending:
        (node, depth), count = pending.pop(), count + 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise OverflowError
        if isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            pending += [(child, depth + 1) for pair in node.value for child in pair]


def _parse_yaml(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except OverflowError:
        cause = f"with its aliases expanded, it has over {MAX_VALUES:,} values or {MAX_DEPTH} levels"
        raise UserError(f"{origin}: {cause}. Remove the aliases that repeat other aliases.") from None
    except (yaml.YAMLError, TypeError) as error:
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        if mark := getattr(error, "problem_mark", None):  # the line's repr makes a tab or no-break space visible
            origin += f", line {mark.line + 1}, {[*text.splitlines(), '', ''][mark.line][:80]!r}"
        raise UserError(f"{origin}: {problem}. Write YAML as `key: value`, indented with spaces.") from None


def read_yaml(path: Path, overrides: Sequence[str] = (), extended_by: Sequence[Path] = ()) -> dict[str, Any]:
    """Read `path` on top of the file that it extends, then apply the --set `overrides`."""
    if path in extended_by:
        raise UserError(f"{path} extends itself. Remove one `extends`.")
    values = to_mapping(_parse_yaml(read_text(path), str(path)), str(path))
    if base := values.pop("extends", None):
        values = _merge_values(read_yaml(find_file(str(base), path), (), [*extended_by, path]), values)
    for override in overrides:
        keys, separator, text = override.partition("=")
        if not separator:
            raise UserError(f"--set {override}: write it as section.name.option=value.")
        update = _parse_yaml(text, f"--set {keys}")
        for key in reversed(keys.split(".")):
            update = {key: update}
        values = _merge_values(values, update)
    return values


def _merge_values(base: dict[str, Any], update: dict[str, Any]) -> dict[str, Any]:
    """Merge `update` into a copy of `base`, recursively. `final` and each fusion are replaced; null deletes a key."""
    merged = dict(base)
    for key, value in update.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(base.get(key), dict) and key != "final":
            merged[key] = {**base[key], **value} if key == "fusions" else _merge_values(base[key], value)
        else:
            merged[key] = value
    return merged


def to_mapping(value: Any, origin: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise UserError(f"{origin}: expected `key: value` pairs, but found '{str(value)[:80]}'. Check the indentation.")
    return dict(value or {})


def normalise_keys(values: Any, valid_keys: Iterable[str], origin: str) -> dict[str, Any]:
    """Return the mapping `values` under `valid_keys`, ignoring case and hyphen versus underscore. Reject other keys."""
    values, names = to_mapping(values, origin), {name.lower(): name for name in valid_keys}
    for key in values:
        if key.lower().replace("-", "_") not in names:
            raise UserError(f"{origin}: unknown key '{key}'. {suggest_name(key, names.values())}")
    return {names[key.lower().replace("-", "_")]: value for key, value in values.items()}


def check_grid_size(size: int, origin: str) -> None:
    if not 0 < size <= MAX_GRID_SIZE:
        raise UserError(f"{origin}: its lists make {size} combinations. Keep that between 1 and {MAX_GRID_SIZE}.")


def expand_grid(values: Mapping[str, Any], origin: str) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield, for each grid point of `values`, all its values and the subset that varies."""
    axes = {key: value for key, value in values.items() if isinstance(value, list)}
    check_grid_size(math.prod(map(len, axes.values())), origin)
    for point in itertools.product(*axes.values()):
        varying = dict(zip(axes, point, strict=True))
        yield {**values, **varying}, varying


def reserve_unique_name(stem: str, reserved: set[str]) -> str:
    """Add to `reserved`, and return, the first free of `stem`, `stem~2`, ... Like some file systems, ignore case."""
    names = (f"{stem}~{number}" if number > 1 else stem for number in itertools.count(1))
    name = next(name for name in names if name.casefold() not in reserved)
    reserved.add(name.casefold())
    return name


def read_scale(name: str, custom_scales: Any) -> Scale:
    """Read the scale `name` from conf/scales.yaml or `custom_scales`, a configuration's `scales:` section."""
    scales = read_yaml(find_file("conf/scales.yaml")) | to_mapping(custom_scales, "scales")
    definitions = {_normalise_scale_name(key): value for key, value in scales.items()}
    if (key := _normalise_scale_name(name)) not in definitions:
        remedy = "Add your own under `scales:` in a configuration, written as in conf/scales.yaml"
        raise UserError(f"--scale: unknown scale '{name}'. The scales are {', '.join(sorted(scales))}. {remedy}.")
    values = normalise_keys(definitions[key], ["range", "classes", "present_from", "step"], f"scale {name}")
    try:
        low, high = map(float, values["range"])
        starts = [float(start) for start in values["classes"].values()]
        half_step = float(values.get("step", 1)) / 2
        present_from = float(values.get("present_from", starts[1]))
        if starts != sorted(set(starts)) or not low <= starts[0] <= starts[-1] <= high:
            raise ValueError
    except KeyError, IndexError, TypeError, ValueError, AttributeError:
        remedy = "give `range: [low, high]`, and under `classes` the lowest score of two or more classes"
        raise UserError(f"scale {name}: {remedy}, in ascending order. conf/scales.yaml has examples.") from None
    cuts = tuple(start - half_step for start in starts[1:])
    return Scale(low, high, tuple(values["classes"]), cuts, present_from - half_step, present_from)


def _normalise_scale_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))  # `HAM-D 17` becomes `hamd17`


@dataclass(frozen=True)
class FrontEndSource:
    mfcc_config: Annotated[str, option("MFCC options in Kaldi's syntax")] = "conf/mfcc.conf"
    vad_config: Annotated[str, option("voice activity options in Kaldi's syntax")] = "conf/vad.conf"
    normalize_level: Annotated[bool, option("set the active speech level to -26 dBov first")] = FrontEnd.normalize_level
    cut_silence: Annotated[bool, option("trim outer silence, and shorten pauses to 0.3 s")] = FrontEnd.cut_silence

    def read_front_end(self, referrer: Path | None = None) -> FrontEnd:
        mfcc_path, vad_path = find_file(self.mfcc_config, referrer), find_file(self.vad_config, referrer)
        mfcc = build_options(MfccOptions, read_conf(mfcc_path), str(mfcc_path))
        vad = build_options(VadOptions, read_conf(vad_path), str(vad_path))
        return FrontEnd(mfcc, vad, self.normalize_level, self.cut_silence)
