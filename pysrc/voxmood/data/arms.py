"""Parsing of --arm: each speaker's treatment arm, and the reference arm."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from voxmood.data.columns import Label, normalise_label
from voxmood.data.labels import get_cell
from voxmood.data.utterances import Utterance
from voxmood.data.visits import Visit
from voxmood.errors import UserError, suggest_name

MAX_ARMS, MAX_VISITS = 10, 30
MIN_CELL_SPEAKERS = 3  # of one arm at one visit
_CONTROL_PATTERN = re.compile(
    r"(?<![a-z])(placebo|pbo|control|ctrl|sham|tau|usual|standard|soc|wait(ing)?(list)?|untreated|vehicle|none|no)(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Arms:
    column: str
    names: tuple[str, ...]  # the reference comes first
    by_speaker: dict[str, str]
    first_visit: Visit


def read_arms(
    rows: Iterable[Utterance], speaker_visits: Iterable[tuple[str, Visit]], column: str, reference: str = ""
) -> Arms:
    """Read `column`, which one row of a speaker may fill. The default `reference` is a control's name, or the first."""
    names, first_cells = dict[Label, str](), dict[str, tuple[str, Utterance]]()
    for row in rows:
        if row.speaker and (text := get_cell(row, column)):
            name = names.setdefault(normalise_label(text), text)
            first_name, first_row = first_cells.setdefault(row.speaker, (name, row))
            if name != first_name:
                raise UserError(
                    f"speaker '{row.speaker}' has {column} '{first_name}' ({first_row.origin}) and '{text}' "
                    f"({row.origin}). --arm needs parallel arms, with no crossover: correct one row."
                )
    counts = Counter(name for name, _ in first_cells.values())
    if not 2 <= len(names) <= MAX_ARMS:
        raise UserError(
            f"--arm needs 2 to {MAX_ARMS} values of {column} on rows with a speaker, but found {len(names)}."
        )
    if counts[rarest := min(counts, key=counts.__getitem__)] < MIN_CELL_SPEAKERS:
        raise UserError(
            f"--arm needs {MIN_CELL_SPEAKERS} speakers in each arm, but {column} '{rarest}' has {counts[rarest]}. "
            "Correct its spelling, or empty its cells."
        )
    if reference and normalise_label(reference) not in names:
        raise UserError(f"--arm: no speaker has {column} '{reference}'. {suggest_name(reference, counts)}")
    ordered = [names[key] for key in sorted(names, key=lambda key: (isinstance(key, str), key))]
    first = (
        names[normalise_label(reference)] if reference else next(filter(_CONTROL_PATTERN.search, ordered), ordered[0])
    )
    by_speaker = {speaker: name for speaker, (name, _) in first_cells.items()}
    first_visit = _find_first_visit(by_speaker, speaker_visits)
    return Arms(column, tuple(dict.fromkeys([first, *ordered])), by_speaker, first_visit)


def _find_first_visit(arm_by_speaker: Mapping[str, str], speaker_visits: Iterable[tuple[str, Visit]]) -> Visit:
    """Raise `UserError` unless the arms share their first visit and a later one."""
    cells: Mapping[Visit, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for speaker, visit in speaker_visits:
        if speaker in arm_by_speaker:
            cells[visit][arm_by_speaker[speaker]].add(speaker)
    names = set(arm_by_speaker.values())
    shared = [visit for visit in cells if min(len(cells[visit][name]) for name in names) >= MIN_CELL_SPEAKERS]
    remedy = "Give a column `visit` that names the scheduled visit, such as week_6, identically in every arm."
    if len(cells) > MAX_VISITS or len(shared) < 2:
        raise UserError(
            f"--arm needs 2 to {MAX_VISITS} rated visits, at which each arm has {MIN_CELL_SPEAKERS} speakers. The "
            f"corpus has {len(cells)}, and that holds for {len(shared)}. {remedy}"
        )
    if min(cells) not in shared:
        raise UserError(
            f"--arm measures change from the first rated visit, '{min(cells).name}', but an arm has fewer than "
            f"{MIN_CELL_SPEAKERS} speakers there. Remove that visit's rows, or rename it to the baseline visit."
        )
    return min(cells)
