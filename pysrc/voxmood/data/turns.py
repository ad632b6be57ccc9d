"""Speaker turns. A *turn* is an interval in which one person speaks, including the pauses within it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from voxmood.options import option

PATIENT, INTERVIEWER = "patient", "interviewer"
NOISE = "noise"  # an interval to exclude, which belongs to no speaker
UNASSIGNED_ROLES = ("voice1", "voice2")  # two detected speakers whose roles could not be determined

MAX_TURN_PAUSE_SECONDS = 5.0  # within a turn
MIN_SPAN_SECONDS = 0.2  # shorter remainders of overlapped turns are dropped

# When to diarise: never; always; if a second speaker is detected; or only to flag a second speaker.
DiarizationMode = Literal["never", "always", "if_found", "flag_only"]


class Turn(NamedTuple):
    start: float  # seconds from the start of the recording
    end: float
    role: str


@dataclass(frozen=True)
class InterviewOptions:
    interview: Annotated[
        Literal["auto", "true", "false"],
        option("true: every recording is an interview; auto: those with a second voice; false: keep every voice"),
    ] = "auto"
    interviewer_voices: Annotated[str, option("a directory with one voice recording of each interviewer")] = ""
    patient: Annotated[str, option("the patient's speaker label in the files of the column `turns`")] = ""


def round_turns(turns: Iterable[Turn]) -> tuple[Turn, ...]:
    """Sort `turns` and round them to 10 ms, a precision that float32 archives keep for the longest recording."""
    return tuple(sorted(Turn(round(start, 2), round(end, 2), role) for start, end, role in turns))


def merge_turns(turns: Sequence[Turn]) -> list[Turn]:
    """Merge a role's consecutive `turns` across short pauses, unless another role speaks between them.

    Turns of a single speaker are only sorted, since they do not show whether anyone speaks in the gaps.
    """
    if len({turn.role for turn in turns} - {NOISE}) < 2:
        return sorted(turns)
    merged: list[Turn] = []
    last_indices: dict[str, int] = {}  # by role: the index of its last turn in `merged`
    for turn in sorted(turns):
        if turn.role in last_indices:
            previous = merged[last_indices[turn.role]]
            is_uninterrupted = all(merged[index].end <= previous.end for index in last_indices.values())
            if turn.start <= previous.end or (is_uninterrupted and turn.start - previous.end <= MAX_TURN_PAUSE_SECONDS):
                merged[last_indices[turn.role]] = previous._replace(end=max(previous.end, turn.end))
                continue
        last_indices[turn.role] = len(merged)
        merged.append(turn)
    return merged


def find_exclusive_spans(turns: Sequence[Turn], role: str) -> list[tuple[float, float]]:
    """Return the sorted (start, end) spans, in seconds, of the turns of `role` that no other role overlaps."""
    events = [
        (time, turn.role != role, change)
        for turn in merge_turns(turns)
        if turn.start < turn.end
        for time, change in ((turn.start, 1), (turn.end, -1))
    ]
    spans, span_start = [], None
    active_counts = [0, 0]  # the turns of `role`, and of other roles, that cover the current time
    for time, is_other, change in sorted(events):
        active_counts[is_other] += change
        if active_counts[0] and not active_counts[1]:
            span_start = time if span_start is None else span_start
        elif span_start is not None:
            if round(time - span_start, 3) >= MIN_SPAN_SECONDS:
                spans.append((span_start, time))
            span_start = None
    return spans
