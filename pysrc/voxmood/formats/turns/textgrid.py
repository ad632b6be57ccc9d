"""Praat's TextGrids: reading of its three text formats, and writing of the long one."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from voxmood.data.turns import Turn
from voxmood.data.utterances import Utterance
from voxmood.errors import UserError
from voxmood.formats.turns.tiers import Tier
from voxmood.storage.files import FileNameAllocator

Interval = tuple[float, float, str]  # (start in seconds, end in seconds, label)

CHRONOLOGICAL_HEADER = "Praat chronological TextGrid text file"
# Praat reads only quoted strings and free-standing numbers. All else, such as `xmin =` or `! text`, is a comment.
_TOKEN = re.compile(r'"((?:[^"]|"")*+)"|![^\n]*|([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?![^\s!])|[^\s="!]+')


class _TokenReader:
    """praatio's reader is not used, since it returns a truncated file's intervals with no error."""

    def __init__(self, path: Path, text: str) -> None:
        self._path, self._text = path, text
        self._matches = (match for match in _TOKEN.finditer(text) if match.lastindex)
        self._next = next(self._matches, None)

    @property
    def is_exhausted(self) -> bool:
        return self._next is None

    def read_string(self) -> str:
        return self._read_token(1).replace('""', '"').strip()

    def read_number(self) -> float:
        return float(self._read_token(2))

    def read_interval(self, is_point: bool) -> list[Turn]:
        """Return a list of one interval, or an empty one for a point."""
        times, label = [self.read_number() for _ in range(1 if is_point else 2)], self.read_string()
        return [] if is_point else [Turn(times[0], times[1], label)]

    def create_error(self) -> UserError:
        line_number = self._text.count("\n", 0, self._next.start() if self._next else len(self._text.rstrip())) + 1
        cause = "is not a valid TextGrid" if self._next else "ends early, so it is truncated"
        return UserError(f"{self._path}, line {line_number}: the file {cause}. Save it again from Praat, as text.")

    def _read_token(self, group: int) -> str:
        if not self._next or self._next.lastindex != group:
            raise self.create_error()
        token, self._next = self._next[group], next(self._matches, None)
        return token


def parse_textgrid(path: Path, text: str) -> list[Tier]:
    reader, tiers, are_points = _TokenReader(path, text), list[Tier](), []
    if not (is_chronological := reader.read_string() == CHRONOLOGICAL_HEADER):
        reader.read_string()  # the object class
    _, _, tier_count = (reader.read_number() for _ in range(3))
    for _ in range(int(tier_count)):
        are_points.append(reader.read_string() != "IntervalTier")
        name, _, _ = reader.read_string(), reader.read_number(), reader.read_number()
        count = 0 if is_chronological else int(reader.read_number())
        tiers.append((name, [turn for _ in range(count) for turn in reader.read_interval(are_points[-1])]))
    while not reader.is_exhausted:
        if not (is_chronological and 0 <= (index := int(reader.read_number()) - 1) < len(tiers)):
            raise reader.create_error()
        tiers[index][1].extend(reader.read_interval(are_points[index]))
    return tiers


def reserve_textgrid_path(row: Utterance, names: FileNameAllocator) -> str:
    """Reserve in `names` and return a relative TextGrid path with the audio file's stem, as is the Praat convention."""
    stem = Path(row.source.location).stem if row.source and not row.source.is_pipe else row.id
    return f"textgrids/{names.allocate_name(stem)}.TextGrid"


def format_textgrid(tiers: Mapping[str, Sequence[Interval]], seconds: float = 0) -> str:
    """Format `tiers` in Praat's long text format, at least `seconds` long, with gaps filled by unlabelled intervals."""
    from praatio.utilities.textgrid_io import getTextgridAsStr

    duration = max([seconds, *(end for intervals in tiers.values() for _, end, _ in intervals)])
    bounds = {"xmin": 0, "xmax": float(duration)}
    interval_tiers = [
        {"class": "IntervalTier", "name": name, "entries": list(_clip_overlaps(intervals)), **bounds}
        for name, intervals in tiers.items()
    ]
    return getTextgridAsStr({"tiers": interval_tiers, **bounds}, "long_textgrid", includeBlankSpaces=True)


def _clip_overlaps(intervals: Sequence[Interval]) -> Iterator[Interval]:
    """Yield `intervals` sorted, disjoint and non-empty, as Praat requires. praatio's writer does not check this."""
    previous_end = 0.0
    for start, end, label in sorted(intervals):
        if end > (start := max(start, previous_end)):
            yield float(start), float(end), label  # praatio writes repr(), which is not numeric for a NumPy scalar
            previous_end = end
