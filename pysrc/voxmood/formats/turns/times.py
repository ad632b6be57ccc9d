"""Parsing of a turn's start and end."""

import math
import re

from voxmood.data.turns import Turn
from voxmood.errors import UserError
from voxmood.options import parse_finite_float

_CLOCK_TIME = re.compile(r"(?:(\d+) days?,? )?(?:(\d+):)?(\d+):([0-5]\d(?:[.,]\d+)?)")  # pandas writes "0 days"


def parse_seconds(field_name: str, text: str) -> float:
    """Parse a number of seconds or a clock time. Raise a ValueError that names `field_name` if `text` is neither."""
    if match := _CLOCK_TIME.fullmatch(text):
        days, hours, minutes = (int(part or 0) for part in match.groups()[:3])
        return 60 * (60 * (24 * days + hours) + minutes) + float(match[4].replace(",", "."))
    if math.isnan(seconds := parse_finite_float(text.replace(",", "."))):
        raise ValueError(f"the {field_name} is '{text}', not seconds such as 83.5 or a time such as 1:23.5")
    return seconds


def parse_turn(location: str, start_text: str, end_text: str, speaker: str, is_duration: bool = False) -> Turn:
    try:
        start, end = parse_seconds("start", start_text), parse_seconds("duration" if is_duration else "end", end_text)
    except ValueError as error:
        raise UserError(f"{location}: {error}. Correct it.") from None
    end += start if is_duration else 0
    if not 0 <= start <= end:
        raise UserError(f"{location}: the turn runs from {start:g} to {end:g} s. Correct it so that 0 <= start <= end.")
    if not speaker:
        raise UserError(f"{location}: the turn has no speaker. Name one, or remove the line.")
    return Turn(start, end, speaker)
