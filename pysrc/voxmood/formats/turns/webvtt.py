"""WebVTT transcripts: Teams' `<v Name>words</v>`, Zoom's `Name: words` and WhisperX's `[SPEAKER_00]: words`."""

import html
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from voxmood.data.turns import Turn
from voxmood.errors import UserError
from voxmood.formats.turns.times import parse_turn

MIN_NAME_FRACTION = 0.05  # of the cues. A prefix that reads like a clause is a name if it is this frequent
_TIMING = re.compile(r"\s*(\S+?)\s*-->\s*(\S+).*")
_UNPADDED_TIME = re.compile(r"\d+:\d:\d+\.\d+|\d+:\d+:\d\.\d+")
_VOICE, _PREFIX = re.compile(r"<v(?:\.\S+)?\s+([^<>]+)>"), re.compile(r"([^:\n]{1,80}):\s")


class _Cue(NamedTuple):
    location: str
    times: tuple[str, str]
    text: str


def _iter_cues(path: Path, text: str) -> Iterator[_Cue]:
    """Yield every cue. Libraries skip a malformed one, which would give its speech to another speaker."""
    blocks: list[tuple[int, list[str]]] = [(1, [])]  # the first line's number, and the lines
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or ("-->" in line and any("-->" in other for other in blocks[-1][1])):
            blocks.append((line_number + (not line.strip()), []))
        blocks[-1][1].extend([line] * bool(line.strip()))
    for line_number, lines in blocks:
        index, timing = next(((i, m) for i, line in enumerate(lines) if (m := _TIMING.fullmatch(line))), (0, None))
        location = f"{path}, line {line_number + index}"
        if not lines or re.match(r"\s*(NOTE|STYLE|REGION)\b", lines[0]) or (not timing and "WEBVTT" in lines[0]):
            continue
        if not timing:
            raise UserError(f"{location}: the cue has no times, such as 00:01:02.500 --> 00:01:04.000. Correct it.")
        if payload := "\n".join(lines[index + 1 :]).strip():
            yield _Cue(location, (timing[1], timing[2]), payload)


def _is_clause(prefix: str, count: int, cue_count: int) -> bool:
    """Return whether `prefix`, which precedes a colon in `count` cues, is speech, as in `And I thought: why not`."""
    words = prefix.split()
    return len(words) > 2 and words[-1].islower() and count < max(2, MIN_NAME_FRACTION * cue_count)


def _find_speakers(cues: list[_Cue]) -> list[str]:
    """Return each cue's speaker, or "" if that is unknown."""
    voices = [{html.unescape(name).strip() for name in _VOICE.findall(cue.text)} for cue in cues]
    for cue, names in zip(cues, voices, strict=True):
        if len(names) > 1:
            raise UserError(f"{cue.location}: the cue has several voices. Split it into one cue for each.")
    if any(voices):
        return [min(names, default="") for names in voices]
    matches = (_PREFIX.match(html.unescape(re.sub("<[^<>]*>", "", cue.text)) + " ") for cue in cues)
    prefixes = [match[1].strip() if match else "" for match in matches]
    counts = Counter(prefixes)
    prefixes = ["" if _is_clause(prefix, counts[prefix], len(cues)) else prefix for prefix in prefixes]
    if any(prefix.startswith("[") for prefix in counts):  # WhisperX omits the name where it found no speaker
        return prefixes
    speakers = [""]
    for cue, prefix in zip(cues, prefixes, strict=True):
        if prefix and counts[prefix] == 1 and counts[""] and len(counts) > 3:  # two other names, and unnamed cues
            remedy = "If it is speech, write its speaker's name before it; else give another of their cues that name"
            raise UserError(f"{cue.location}: '{prefix}:' may be a speaker's name, or speech. {remedy}.")
        speakers.append(prefix or speakers[-1])  # Zoom omits the name where the speaker continues
    return speakers[1:]


def parse_webvtt(path: Path, text: str) -> list[Turn]:
    cues = list(_iter_cues(path, text))
    if not any(speakers := _find_speakers(cues)):
        return []
    times = [list(cue.times) for cue in cues]
    if any(_UNPADDED_TIME.fullmatch(time) for pair in times for time in pair):
        # Teams pads no field, so that 0:0:3.60 is 3 seconds and 60 milliseconds.
        fields = ([re.split("[:.]", time) for time in pair] for pair in times)
        times = [[f"{':'.join(part.zfill(2) for part in t[:-1])}.{t[-1].zfill(3)}" for t in pair] for pair in fields]
    rows = zip(cues, times, speakers, strict=True)
    return [parse_turn(cue.location, start, end, speaker) for cue, (start, end), speaker in rows]
