"""Compare the tables that the recipe writes."""

import pytest


def _parse_cell(cell):
    try:
        return float(cell)
    except ValueError:
        return cell


def assert_rows_match(actual_rows, expected_rows, tolerance):
    """Assert that each cell of `expected_rows` matches, numbers within `tolerance`. Ignore other columns."""
    assert expected_rows
    assert len(actual_rows) == len(expected_rows)
    for actual_row, expected_row in zip(actual_rows, expected_rows, strict=True):
        assert {column: _parse_cell(actual_row[column]) for column in expected_row} == pytest.approx(
            {column: _parse_cell(cell) for column, cell in expected_row.items()}, abs=tolerance
        ), expected_row
