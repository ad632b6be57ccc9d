"""Parsing of the column `visit` into each bag's visit name and position in time."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from voxmood.data.bags import Bag, get_consistent_value
from voxmood.data.columns import parse_number
from voxmood.data.labels import get_cell
from voxmood.data.utterances import Utterance
from voxmood.errors import UserError

_NUMERIC_DATE = re.compile(r"(\d{1,2})[/.-](\d{1,2})[/.-](\d{4}|\d{2})(?: .*)?")
_MONTH_NAME_FORMATS = ("%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y", "%d %b %y", "%b %d %y", "%d %B %y", "%B %d %y")


class Visit(NamedTuple):
    position: float  # its number, its date in days, or the index of its name in the visit order
    name: str


def read_visits(rows: Mapping[str, Utterance], bags: Iterable[Bag], known: Sequence[str] = ()) -> dict[str, Visit]:
    """Return the visits by bag key, for `bags` with a visit and a speaker. `known` is an initial order of names."""
    texts, names_by_speaker = {}, defaultdict(list)
    for bag in sorted(bags, key=lambda bag: _get_line_number(rows[bag.key])):
        cells = [(get_cell(rows[key], "visit"), rows[key]) for key in bag.utterances]
        if bag.speaker and (text := get_consistent_value(bag.name, "visit", cells)):
            texts[bag.key] = text
            names_by_speaker[bag.speaker].append(text.casefold())
    if not texts:
        return {}
    names = {text.casefold(): text for text in reversed(texts.values())}
    positions = {name: number for name in names if (number := parse_number(name)) is not None}
    if len(positions) < len(names):
        positions = _parse_dates(names, rows[next(iter(texts))].origin)
    if not positions:
        order = _merge_orders([[name.casefold() for name in known], *names_by_speaker.values()])
        positions = {name: float(index) for index, name in enumerate(order)}
    spellings = {positions[name]: text for name, text in names.items()}  # 1 and 1.0 are one visit
    return {key: Visit(position := positions[text.casefold()], spellings[position]) for key, text in texts.items()}


def get_visit_order(visits: Iterable[Visit]) -> list[str]:
    return [visit.name for visit in sorted(set(visits))]


def _get_line_number(row: Utterance) -> int:
    """Return the row's line in its sheet. This restores the sheet's order, which a data directory does not keep."""
    return int(match[1]) if (match := re.search(r"line (\d+)$", row.origin)) else 0


def _parse_dates(names: Mapping[str, str], origin: str) -> dict[str, float]:
    """Return each date in days, or {} unless all `names` (spellings by case-folded name) are dates of one format."""

    def to_days(date: datetime) -> float:
        return (date.replace(tzinfo=None) - datetime.min).total_seconds() / 86400

    with suppress(ValueError):
        return {name: to_days(datetime.fromisoformat(text.replace("/", "-"))) for name, text in names.items()}
    for date_format in _MONTH_NAME_FORMATS:
        with suppress(ValueError):
            return {name: to_days(datetime.strptime(" ".join(re.findall(r"\w+", name)), date_format)) for name in names}
    fields = [list(map(int, match.groups())) for name in names if (match := _NUMERIC_DATE.fullmatch(name))]
    if len(fields) < len(names):
        return {}
    candidates = []
    for month, day in ((1, 0), (0, 1)):
        with suppress(ValueError):
            candidates.append([datetime(date[2] + 2000 * (date[2] < 100), date[month], date[day]) for date in fields])
    if not candidates or candidates[0] != candidates[-1]:
        raise UserError(
            f"{origin}: cannot determine whether visits such as '{min(names)}' have the day or the month first. "
            "Write dates like 2025-03-14."
        )
    return dict(zip(names, map(to_days, candidates[0]), strict=True))


def _merge_orders(sequences: Sequence[Sequence[str]]) -> list[str]:
    """Merge `sequences` of visit names by first appearance. A new name is inserted before its known successors."""
    order: list[str] = []
    for sequence in sequences:
        names = list(dict.fromkeys(sequence))
        for index, name in enumerate(names):
            if name not in order:
                lower_bounds = [order.index(predecessor) + 1 for predecessor in names[:index]]
                upper_bounds = [order.index(successor) for successor in names[index + 1 :] if successor in order]
                order.insert(max([min(upper_bounds, default=len(order)), *lower_bounds]), name)
    # Sort names that differ only in a number by that number: a directory lists week_12 before week_2.
    names_by_pattern = defaultdict(list)
    for name in sorted(order, key=lambda name: list(map(int, re.findall(r"\d+", name)))):
        names_by_pattern[re.sub(r"\d+", "0", name)].append(name)
    return [names_by_pattern[re.sub(r"\d+", "0", name)].pop(0) for name in order]
