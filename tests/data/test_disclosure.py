import pytest

from voxmood.data.disclosure import find_shared_texts, is_person_column, is_personal_text, round_range
from voxmood.data.labels import fit_rating

DATES = ("2025-03-14", "2025-03-14T09:30", "14/3/25", "14.03.2025", "14 Mar 2025", "March 14", "14MAR2025", "2025-03")
VISIT_NAMES = ("baseline", "week_12", "week_12_arm_1", "month 0.25", "day 365", "T1", "6 months", "decline 2")


@pytest.mark.parametrize("text", [*DATES, "20250314", "45730", "Dr. Who", "prof_x", "a@b.org", "555-123-4567"])
def test_is_personal_text_accepts_dates_numbers_and_titles(text):
    assert is_personal_text(text)


@pytest.mark.parametrize("text", [*VISIT_NAMES, "f", "drug a", "major depression", "18-25", "1980", "mrs 3"])
def test_is_personal_text_rejects_ordinary_categories(text):
    assert not is_personal_text(text)


def test_is_personal_text_exempts_sites():
    assert [is_personal_text("us-10023", column) for column in ("site", "centre_id", "record")] == [False, False, True]


def test_is_person_column_reads_the_last_word_and_exempts_short_codes():
    for column in ("interviewer", "rater_id", "rater2", "seen_by", "treating_physician_name", "last_name", "name"):
        assert is_person_column(column, ["smith", "r2"]), column
        assert not is_person_column(column, ["1", "r2", "b"]), column
    for column in ("gender", "site_name", "drug_name", "patient_sex", "rater_confidence", "hobby"):
        assert not is_person_column(column, ["smith"]), column


def test_find_shared_texts_counts_speakers_not_rows():
    assert find_shared_texts([("a", "x")] * 5 + [("b", "x"), ("a", "y"), ("b", "y"), ("c", "y")]) == {"y"}


@pytest.mark.parametrize(
    ("limits", "expected"),
    [((0, 23), (0, 23)), ((3.257, 9.431), (3.2, 9.5)), ((-71.23, -70.95), (-71.23, -70.95)), ((7, 1234), (0, 1300))],
)
def test_round_range_rounds_outwards(limits, expected):
    assert round_range(*limits) == expected


def test_fit_rating_stores_no_exact_rating():
    rating = fit_rating("y", "regress", [1.234, 2.0, 2.0, 3.0, 9.876, 9.876, 9.876, 9.876], None)
    assert (rating.scale.low, rating.scale.high) == (1.2, 9.9)
    assert rating.class_scores == (pytest.approx(2.0585), 9.9)
