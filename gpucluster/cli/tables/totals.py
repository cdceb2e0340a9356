"""Rows that aggregate other rows: grand totals, subtotals and means, above or below their parts."""

from collections.abc import Sequence

import numpy as np

_TOTAL_WORDS = "(grand ?|sub[- ]?)?total[se]?|(sub)?totaal|(zwischen|gesamt)?summe|summ?a?|somme"
_MEAN_WORDS = "average|avg|mean"
_WORDS = f"({_TOTAL_WORDS}|(ins)?gesamt|overall|all|{_MEAN_WORDS})"

TITLE_PATTERN = rf"(?i)^\W*{_WORDS}\b|\b{_WORDS}\W*$"
"""An RE2 pattern for the title of an aggregate row, such as "Total" or "North total"."""

_CERTAIN_TITLES = ("grand total", "subtotal", "sub-total", "sub total")
_ROUNDING_TOLERANCE = 5e-3
_EXACT_TOLERANCE = 1e-6
_MAX_COLUMNS = 32
_EDGE_ROWS = 3
_MAX_GROUP_ROWS = 2**16
_MAX_LEVELS = 3


def find_total_rows(
    columns: Sequence[np.ndarray], has_number: np.ndarray, titles: dict[int, str]
) -> np.ndarray:
    """Return the sorted row indices. `titles` has each row's cell that matches `TITLE_PATTERN`.

    A title needs only one column that confirms it. Without a title, two must match exactly.
    """
    columns = columns[:_MAX_COLUMNS]
    is_data = has_number.copy()
    titles = {row: titles[row] for row in sorted(titles) if has_number[row]}
    with np.errstate(all="ignore"):
        if titles:
            is_data[_find_titled_totals(columns, has_number, titles)] = False
        if len(columns) > 1:
            is_data[_find_grand_totals(columns, is_data)] = False
            for direction in 1, -1:
                is_data[_find_subtotals(columns, np.flatnonzero(is_data)[::direction])] = False
    return np.flatnonzero(has_number & ~is_data)


def _is_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> np.ndarray:
    return abs(actual - expected) < tolerance * abs(expected)


def _find_titled_totals(
    columns: Sequence[np.ndarray], has_number: np.ndarray, titles: dict[int, str]
) -> np.ndarray:
    rows = np.array(list(titles))
    is_part = has_number.copy()
    is_part[rows] = False
    if not is_part.any():
        return rows[:0]
    # A row's parts lie between it and the adjacent titled row, on either side, or are all rows.
    bounds = np.concatenate([[0], rows, [len(is_part)]])
    starts = np.array([bounds[:-2], rows, np.zeros_like(rows)])
    stops = np.array([rows, bounds[2:], np.full_like(rows, len(is_part))])
    is_sum = np.zeros(starts.shape, bool)
    is_mean = np.ones(starts.shape, bool)
    is_nested_sum = np.zeros(len(rows), bool)
    for column in columns:
        values = column[rows].astype(np.float64)
        has_value = np.isfinite(values) & (values != 0)
        is_counted = is_part & np.isfinite(column)
        parts = np.where(is_counted, column, 0)
        prefix_sums = np.cumsum(np.append(0, parts), dtype=np.float64)
        prefix_counts = np.cumsum(np.append(0, is_counted))
        sums = prefix_sums[stops] - prefix_sums[starts]
        counts = prefix_counts[stops] - prefix_counts[starts]
        is_sum |= (counts > 1) & _is_close(sums, values, _ROUNDING_TOLERANCE)
        # Rows may have been deleted since the total was computed.
        is_sum |= has_value & (values > np.maximum(3 * parts.max(), sums)) & (sums > 0)
        # The mean of a single row is also its sum.
        is_mean &= ~has_value | _is_close(sums / counts, values, _ROUNDING_TOLERANCE)
        is_nested_sum |= _is_sum_up_to_a_bound(prefix_sums[bounds], values) & (
            abs(values) > abs(parts).max()
        )
    is_mean &= stops - starts > 1
    is_confirmed = (is_sum | is_mean).any(axis=0) | is_nested_sum
    is_confirmed |= [
        any(map(title.lower().__contains__, _CERTAIN_TITLES)) for title in titles.values()
    ]
    # A category named "Average" matches by chance in a few of its rows; a title, in most of them.
    title_codes = np.unique(list(titles.values()), return_inverse=True)[1]
    is_title = 2 * np.bincount(title_codes, is_confirmed) > np.bincount(title_codes)
    return rows[is_title[title_codes] | is_sum[2]]


def _is_sum_up_to_a_bound(bound_sums: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Test whether each value sums several groups, given the prefix sums at the groups' bounds."""
    own_sums = bound_sums[1:-1]
    sorted_sums = np.sort(bound_sums)
    tolerance = _EXACT_TOLERANCE * abs(values)
    targets = np.array([own_sums - values, own_sums + values])
    first, last = np.searchsorted(sorted_sums, [targets - tolerance, targets + tolerance])
    return (last > first).any(axis=0)


def _find_grand_totals(columns: Sequence[np.ndarray], is_data: np.ndarray) -> np.ndarray:
    """Find first or last rows that equal the sum of the others, counting subtotals once."""
    data_rows = np.flatnonzero(is_data)
    rows = np.union1d(data_rows[:_EDGE_ROWS], data_rows[-_EDGE_ROWS:])
    levels = np.arange(1, _MAX_LEVELS + 1)[:, None]
    match_counts = np.zeros((_MAX_LEVELS, len(rows)), int)
    column_counts = np.zeros(len(rows), int)
    for column in columns:
        values = column[rows]
        parts = column[is_data & np.isfinite(column)]
        if np.count_nonzero(parts) < 5:
            continue
        column_counts += np.isfinite(values) & (values != 0)
        is_largest = (abs(values) == abs(parts).max()) & (abs(values) > np.sort(abs(values))[-2])
        others = parts.sum(dtype=np.float64) - values
        # Among subtotals, a match is significant only for the row of largest magnitude.
        match_counts += _is_close(others / levels, values, _EXACT_TOLERANCE) & (
            is_largest | (levels == 1)
        )
    match_counts = match_counts.max(axis=0)
    return rows[(match_counts > 1) & (2 * match_counts > column_counts)]


def _find_subtotals(columns: Sequence[np.ndarray], rows: np.ndarray) -> list[int]:
    """Split all of `rows` into groups that each start with their exact sum, if that is possible."""
    subtotals: list[int] = []
    start = 0
    while start < len(rows):
        group_size = _find_group_size(columns, rows[start : start + _MAX_GROUP_ROWS])
        subtotals.append(int(rows[start]))
        start += group_size + 1
        # Duplicate rows are groups of one.
        if not group_size or (len(subtotals) >= 16 and start < 2.5 * len(subtotals)):
            return []
    return subtotals if len(subtotals) > 1 and len(rows) >= 4 * len(subtotals) else []


def _find_group_size(columns: Sequence[np.ndarray], rows: np.ndarray) -> int:
    """Return how many rows after `rows[0]` add up to it in most columns, or 0."""
    window = 2
    while window < len(rows):
        window *= 16
        block = np.array([column[rows[:window]] for column in columns], np.float64)
        block[~np.isfinite(block)] = 0
        totals = block[:, :1]
        matches = _is_close(block[:, 1:].cumsum(axis=1), totals, _EXACT_TOLERANCE).sum(axis=0)
        if (best := matches.max()) > 1 and 2 * best > np.count_nonzero(totals):
            return int(np.flatnonzero(matches == best)[-1]) + 1  # with any trailing rows of zeros
    return int(len(rows) == 2 and all(c[rows[0]] == c[rows[1]] for c in columns))
