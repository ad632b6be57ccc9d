"""The speakers' turns in annotation tiers, as Praat, ELAN and forced aligners write them."""

import re
from collections.abc import Sequence

from voxmood.data.turns import Turn

type Tier = tuple[str, list[Turn]]  # its name, and its intervals, whose `role` is their label

_SILENCE_LABEL = re.compile(r"[<\[({]?(sil|silence|silent|sp|pause|eps)[>\])}]?|<p:?>|[#_]?", re.IGNORECASE)
_COMMENT_TIER = re.compile(r"notes?|comments?", re.IGNORECASE)
# ELAN's `words@patient`, and the Montreal Forced Aligner's `patient - words`.
_DEPENDENT_TIER = re.compile(r".+@(.+)|(.+) - (?:words|phones|utterances)")


def extract_speaker_turns(tiers: Sequence[Tier]) -> list[Turn]:
    """Read `tiers` that are either one for each speaker, or one whose labels are speaker names."""
    tiers = [(name, sorted(t for t in turns if not _SILENCE_LABEL.fullmatch(t.role))) for name, turns in tiers]
    tiers = _select_main_tiers([(name, turns) for name, turns in tiers if turns and not _COMMENT_TIER.fullmatch(name)])
    for name, turns in tiers:
        if len(tiers) == 1 or re.fullmatch(r"speakers?|turns?|roles?", name, re.IGNORECASE):
            labels = {turn.role for turn in turns}
            if 1 < len(labels) <= max(2, len(turns) // 2) or len(tiers) > 1:
                return turns
    # A label equal to a tier's name reassigns the turn to that speaker, which is the quickest correction in Praat.
    tier_names = {name.casefold() for name, _ in tiers}
    return [
        turn if turn.role.casefold() in tier_names else turn._replace(role=name)
        for name, turns in tiers
        if len(tiers) < 3 or not _is_annotation_tier(turns, [other for _, other in tiers if other is not turns])
        for turn in turns
    ]


def _select_main_tiers(tiers: Sequence[Tier]) -> list[Tier]:
    """Drop dependent tiers. A speaker who has only such tiers gets the one with the longest labelled duration."""
    matches = [_DEPENDENT_TIER.fullmatch(name) for name, _ in tiers]
    selected = [tier for tier, match in zip(tiers, matches, strict=True) if not match]
    dependent = [(match[1] or match[2], turns) for (_, turns), match in zip(tiers, matches, strict=True) if match]
    for speaker, turns in sorted(dependent, key=lambda tier: sum(turn.start - turn.end for turn in tier[1])):
        if all(name.casefold() != speaker.casefold() for name, _ in selected):
            selected.append((speaker, turns))
    return selected


def _is_annotation_tier(tier: list[Turn], other_tiers: list[list[Turn]]) -> bool:
    """Return whether `tier` overlaps more than half of every other tier, as words or notes do and speakers do not."""
    import numpy as np

    edges = np.array([turn[:2] for turn in tier])
    coverage = np.repeat(np.append(0.0, np.cumsum(np.diff(edges))), 2)[1:-1]  # labelled seconds before each edge
    spans = [np.array([turn[:2] for turn in other]) for other in other_tiers]
    return all(np.diff(np.interp(times, edges.ravel(), coverage)).sum() > np.diff(times).sum() / 2 for times in spans)
