"""Time-aligned transcripts: TalkBank's CHAT, and ELAN's tab-delimited export."""

import re
from collections import defaultdict
from pathlib import Path

from voxmood.data.turns import Turn
from voxmood.errors import UserError
from voxmood.formats.turns.tiers import Tier
from voxmood.formats.turns.times import parse_turn

_CHAT_UTTERANCE = re.compile(r"^\*(\S+?):(.*(?:\n[\t ].*)*)", re.MULTILINE)  # an indented line continues it
_CHAT_BULLET = re.compile(r"(?<![^\s\x15•_])(\d+)_(\d+)(?![^\s\x15•])")  # in milliseconds
_ELAN_TIME_FORMATS = re.compile(r"\d+:\d\d:\d\d\.\d+"), re.compile(r"\d+\.\d+")


def parse_chat(path: Path, text: str) -> list[Turn]:
    turns, line_number, offset = [], 1, 0
    for match in _CHAT_UTTERANCE.finditer(text):
        line_number, offset = line_number + text.count("\n", offset, match.start()), match.start()
        location = f"{path}, line {line_number}"
        if bullets := _CHAT_BULLET.findall(match[2]):
            turns.append(parse_turn(location, f"{bullets[0][0]}e-3", f"{bullets[-1][1]}e-3", match[1]))
        elif match[2].split()[:1] != ["0"]:  # an action without speech
            raise UserError(f"{location}: the utterance has no time bullet. Link it to the audio, or remove it.")
    if not re.search("^@End", text, re.MULTILINE):
        raise UserError(f"{path}, line {line_number}: no @End follows, so the file is truncated. Copy it again.")
    return turns


def parse_elan_export(path: Path, text: str) -> list[Tier]:
    """Parse lines of a tier, a participant, the start, the end and a label. Return [] if the first line is not one.

    ELAN can write each time in several formats, and a duration after them.
    """
    tiers, pattern = defaultdict(list), None
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or line.startswith('"#'):  # a header that names the file
            continue
        name, *cells = (cell.strip().strip('"') for cell in line.split("\t"))
        pattern = pattern or next((p for p in _ELAN_TIME_FORMATS if sum(bool(p.fullmatch(c)) for c in cells) > 1), None)
        if not pattern or any(time_format.fullmatch(name) for time_format in _ELAN_TIME_FORMATS):
            return []
        start, end, *_ = *filter(pattern.fullmatch, cells), "", ""
        label = cells[-1] if cells and cells[-1] else name  # a segment may have no text yet
        tiers[name].append(parse_turn(f"{path}, line {line_number}", start, end, name)._replace(role=label))
    return list(tiers.items())
