import pytest

from voxmood.data.bags import group_bags
from voxmood.data.utterances import Utterance
from voxmood.data.visits import get_visit_order, read_visits
from voxmood.errors import UserError


def sort_visit_names(*schedules):
    """Order the visits of a corpus in which each speaker has one of `schedules`, a space-separated list of names."""
    listed = [(speaker, name) for speaker, schedule in enumerate(schedules) for name in schedule.split()]
    rows = {
        f"{999 - n}": Utterance(str(n), None, str(speaker), columns={"visit": name}, origin=f"s.csv, line {n + 2}")
        for n, (speaker, name) in enumerate(listed)
    }
    return " ".join(get_visit_order(read_visits(rows, group_bags(rows)).values()))


@pytest.mark.parametrize(
    ("schedules", "expected"),
    [
        (["10 2 1", "1.0"], "1 2 10"),
        (["2025-01-02 2024-12-31"], "2024-12-31 2025-01-02"),
        (["02/01/2025 31/12/2024"], "31/12/2024 02/01/2025"),
        (["2-Mar-26 14-Mar-25 1-Jan-26"], "14-Mar-25 1-Jan-26 2-Mar-26"),
        (["screening end", "Screening middle end"], "screening middle end"),
        (["baseline week_12 week_2"], "baseline week_2 week_12"),
    ],
)
def test_read_visits_orders_numbers_dates_and_names(schedules, expected):
    assert sort_visit_names(*schedules).replace(".0", "") == expected


def test_read_visits_rejects_ambiguous_dates():
    with pytest.raises(UserError, match="day or the month first"):
        sort_visit_names("01/02/2025 02/01/2025")
