"""A corpus and a configuration for the fastest complete experiments."""

from pathlib import Path

from helpers.recipe import read_rows, write_rows
from helpers.released import FIXTURES

STATISTICS_ONLY = """\
inner_folds: 2
vectors: {statistics: {kind: statistics}}
systems:
  ridge: {input: statistics, alpha: 0.1}
"""


def read_small_rows() -> list[dict[str, str]]:
    """Return 12 speakers of 1.5 s each, 9 train and 3 test, with a `score` from 0 to 24."""
    return read_rows(FIXTURES / "recordings/ratings.csv")


def write_small_sheet(directory: Path) -> Path:
    return write_rows(directory / "sheet.csv", read_small_rows())
