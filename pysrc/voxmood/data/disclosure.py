"""Disclosure control: which values of a corpus may be stored in a model directory, which is meant to be shared.

A text is stored only if several speakers share it and it is not personal. Both conditions are needed: an interviewer's
name or a visit's date may be shared by every speaker. Hashing alone would not do, since a guess confirms either.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable

MIN_SHARING_SPEAKERS = 3  # with two, each could infer the other's value from an aggregate

# The last word of a normalised column name decides: `rater_id` names people, and `rater_confidence` does not.
_PERSON_COLUMN = re.compile(
    r"(.*_)?(interviewer|rater|assessor|examiner|evaluator|annotator|clinician|doctor|physician|psychiatrist"
    r"|psychologist|neurologist|therapist|nurse|provider|investigator|researcher|experimenter|operator|coordinator"
    r"|staff|gp|carer|caregiver|informant|by|speaker|patient|participant|subject|surname|initials|address"
    r"|(first|last|full|given|family|user)_?name)(_?(id|name|code|number|\d+))?|name"
)
_SITE_COLUMN = re.compile(r"(.*_)?(site|centre|center|clinic|hospital|device)(_?(id|name|code|number))?")
_PSEUDONYM = re.compile(r"[a-z]?\d{0,2}|yes|no|true|false")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_PERSONAL_TEXT = re.compile(
    r"\d{5}|\d+([-/. _])\d+\1\d|(19|20)\d\d[-/]\d|\d{3}[- ]\d{3}"  # a date, or a record or telephone number
    rf"|\d(st|nd|rd|th)?[\W_]*{_MONTH}(?![a-z])|(?<![a-z]){_MONTH}[\W_]*\d"
    r"|(?<![a-z])(dr|prof|mr|mrs)[\W_]+[^\W\d]|\w@\w"  # a titled name, or an email address
)


def is_personal_text(text: str, column: str = "") -> bool:
    """Return whether `text` has a date, a long number, a titled name or an email address, unless it names a site."""
    return not _SITE_COLUMN.fullmatch(column) and bool(_PERSONAL_TEXT.search(text.casefold()))


def is_person_column(column: str, texts: Iterable[str]) -> bool:
    """Return whether `column` names people, and its case-folded `texts` are not all short codes such as `r1`."""
    return bool(_PERSON_COLUMN.fullmatch(column)) and not all(map(_PSEUDONYM.fullmatch, texts))


def find_shared_texts(pairs: Iterable[tuple[str, str]]) -> set[str]:
    """Return the texts that occur with at least `MIN_SHARING_SPEAKERS` speakers in the (speaker, text) `pairs`."""
    counts = Counter(text for _, text in set(pairs))
    return {text for text, count in counts.items() if count >= MIN_SHARING_SPEAKERS}


def round_to_range(value: float, width: float, direction: int = 0) -> float:
    """Round `value` to the power of ten that divides `width` into 10 to 100 steps: down or up for `direction` -1 or 1.

    A minimum or a percentile of a small sample is one recording's exact value, which would prove its membership.
    """
    if not 0 < width < math.inf:
        return value
    digits = 1 - math.floor(math.log10(width))
    rounded = round(value, digits)
    return round(rounded + direction * 10.0**-digits, digits) if direction * (value - rounded) > 0 else rounded


def round_range(low: float, high: float) -> tuple[float, float]:
    """Return the range from `low` to `high`, rounded outwards by `round_to_range`."""
    return round_to_range(low, high - low, -1), round_to_range(high, high - low, 1)
