"""Bags, which each get one prediction, and their units, augmented copies and groups.

A `Unit` is one input of a system: the pooled frames of a bag, or of one part of it. A bag's prediction is the mean
over its units. An augmented copy of a bag has the original's keys with a number, such as `s01-a#2`. A group is a set
of bags linked by a common speaker or common audio; splits, resampling and the audit never divide one.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from voxmood.data.columns import normalise_label
from voxmood.data.utterances import AudioSource, Utterance
from voxmood.errors import UserError

if TYPE_CHECKING:
    import numpy as np

MIN_OVERLAP_SECONDS = 0.05  # a shorter overlap is rounding error between consecutive segments
_COPY_SEPARATOR = "#"  # occurs in no other key

Pair = tuple[str, str]


@dataclass(frozen=True)
class Unit:
    key: str  # the smallest of its utterance keys
    part: str
    utterances: tuple[str, ...]  # keys, in chronological order


@dataclass(frozen=True)
class Bag:
    key: str  # the key of its first unit
    name: str
    speaker: str
    units: tuple[Unit, ...]
    linked_to: str = ""  # its group, if that is not its speaker; see `link_bags`

    @property
    def utterances(self) -> list[str]:
        return [key for unit in self.units for key in unit.utterances]

    @property
    def group(self) -> str:
        """The group for folds and resampling. A bag without a speaker forms a group of its own."""
        return self.linked_to or self.speaker or f"\0{self.key}"


def group_bags(utterances: Mapping[str, Utterance]) -> list[Bag]:
    """Group `utterances` by their `bag` and `part` columns. The bags are sorted by key, whatever the input order."""
    members: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(utterances, key=lambda key: _get_chronological_key(utterances[key])):
        columns = utterances[key].columns
        members[columns.get("bag", ""), "" if "bag" in columns else key][columns.get("part", "")].append(key)
    bags = []
    for (name, _), parts in members.items():
        units = sorted((Unit(min(keys), part, tuple(keys)) for part, keys in parts.items()), key=lambda unit: unit.key)
        rows = [utterances[key] for unit in units for key in unit.utterances]
        speaker = get_consistent_value(name, "speaker", [(row.speaker or None, row) for row in rows])
        bags.append(Bag(units[0].key, name or rows[0].id, speaker or "", tuple(units)))
    return sorted(bags, key=lambda bag: bag.key)


def _get_chronological_key(utterance: Utterance) -> tuple[str, float, str]:
    return utterance.source.location if utterance.source else "", utterance.start, utterance.id


def get_consistent_value[Value](
    bag_name: str, column: str, values: Iterable[tuple[Value | None, Utterance]]
) -> Value | None:
    """Return the one non-None value in a bag's (value, row) pairs, if any. Raise `UserError` if the rows disagree."""
    row_by_value = {value: row for value, row in values if value is not None}
    if len(row_by_value) > 1:
        (first, first_row), (second, second_row) = list(row_by_value.items())[:2]
        raise UserError(
            f"bag '{bag_name}' has {column} '{first}' ({first_row.origin}) and '{second}' ({second_row.origin}). "
            f"A bag must have one {column}: correct one row, or assign the rows to different bags."
        )
    return next(iter(row_by_value), None)


def average_parts(bag: Bag, outputs: Mapping[str, np.ndarray], part: str | None = None) -> np.ndarray | None:
    """Return the mean of the bag's unit `outputs`, or only the output of `part`. Return None if there are none."""
    unit_outputs = [outputs[unit.key] for unit in bag.units if unit.key in outputs and part in (None, unit.part)]
    if len(unit_outputs) == 1:
        return unit_outputs[0]
    return sum(unit_outputs[1:], unit_outputs[0]) / len(unit_outputs) if unit_outputs else None


def make_copy_key(key: str, number: int) -> str:
    return f"{key}{_COPY_SEPARATOR}{number}"


def get_original_key(key: str) -> str:
    return key.partition(_COPY_SEPARATOR)[0]


def copy_unit(unit: Unit, number: int) -> Unit:
    utterances = tuple(make_copy_key(key, number) for key in unit.utterances)
    return Unit(make_copy_key(unit.key, number), unit.part, utterances)


def copy_bag(bag: Bag, number: int) -> Bag:
    units = tuple(copy_unit(unit, number) for unit in bag.units)
    return replace(bag, key=make_copy_key(bag.key, number), linked_to=bag.group, units=units)


def find_connected_components(names: Iterable[str], edges: Iterable[Pair]) -> dict[str, str]:
    """Map each of `names` to the smallest name in its connected component, by union-find over `edges`."""
    parent = {name: name for name in names}

    def find_root(name: str) -> str:
        while parent[name] != name:
            parent[name] = parent[parent[name]]
            name = parent[name]
        return name

    for edge in edges:
        first, second = sorted(map(find_root, edge))
        parent[second] = first
    return {name: find_root(name) for name in parent}


def find_duplicate_pairs(named_values: Iterable[tuple[str, Hashable]]) -> list[Pair]:
    """Return (first name, later name) for each repeated value in the (name, value) items `named_values`."""
    first_names: dict[Hashable, str] = {}
    return [(first_names[value], name) for name, value in named_values if first_names.setdefault(value, name) != name]


def find_equivalent_speakers(speakers: Iterable[str]) -> list[Pair]:
    """Return pairs of `speakers` that differ only in case or number format, such as p1 and P1, or 008 and 8.0."""
    return find_duplicate_pairs((name, normalise_label(name)) for name in sorted(set(speakers)) if name)


def find_overlapping_rows(
    rows: Mapping[str, Utterance], get_recording_id: Callable[[AudioSource], Hashable]
) -> list[Pair]:
    """Return key pairs of `rows` that overlap in time in one recording. Different channels do not overlap."""
    spans_by_recording = defaultdict(list)
    for key, row in rows.items():
        if row.source and not row.problem:
            spans_by_recording[get_recording_id(row.source)].append((row.start, row.end or math.inf, row.channel, key))
    pairs = []
    for spans in spans_by_recording.values():
        latest: dict[int | None, tuple[float, str]] = {}  # by channel: the (end, key) with the largest end so far
        for start, end, channel, key in sorted(spans, key=lambda span: span[0]):
            for other_channel, (other_end, other_key) in latest.items():
                shares_channel = None in (channel, other_channel) or channel == other_channel
                if shares_channel and min(end, other_end) - start > MIN_OVERLAP_SECONDS:
                    pairs.append((other_key, key))
            latest[channel] = max(latest.get(channel, (end, key)), (end, key))
    return pairs


def link_bags(bags: Sequence[Bag], shared_audio: Iterable[Pair]) -> list[Bag]:
    """Return `bags` with their groups merged by equivalent speaker names and the utterance key pairs `shared_audio`."""
    group_by_key = {key: bag.group for bag in bags for key in bag.utterances}
    edges = [(group_by_key[first], group_by_key[second]) for first, second in shared_audio]
    edges += find_equivalent_speakers(bag.speaker for bag in bags)
    groups = find_connected_components(group_by_key.values(), edges)
    return [bag if groups[bag.group] == bag.group else replace(bag, linked_to=groups[bag.group]) for bag in bags]
