"""Detection of the header row, and of the unit rows and footnotes around the data."""

from collections.abc import Callable, Sequence
from statistics import median_high, mode

import numpy as np

from .number_format import is_boolean, is_number, is_text

_EDGE_ROWS = 20
_MIN_YEAR = 1800
_MAX_YEAR = 2100


class AmbiguousHeaderError(Exception):
    """The row in `args[0]` could be names or data."""


def count_used_fields(row: Sequence[str]) -> int:
    """Return the number of fields up to and including the last nonblank one."""
    return max((column + 1 for column, cell in enumerate(row) if cell.strip()), default=0)


def find_header(rows: Sequence[Sequence[str]]) -> int | None:
    """Return the index of the header in `rows`, or `None`. Rows above it are titles."""
    filled_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    modal_width = mode(filter(None, map(count_used_fields, reversed(rows))))
    median_count = median_high(filter(None, filled_counts))
    wide_rows = (
        i
        for i, row in enumerate(rows)
        if 2 * filled_counts[i] > median_count and len(row) >= modal_width
    )
    first = next(wide_rows, filled_counts.index(max(filled_counts)))
    # Padded to the table's width, a line such as "Source,Census" resembles a header.
    for index in range(first + 1, len(rows) if not _count_years(rows[first]) else 0):
        has_years = filled_counts[index] > filled_counts[first] and _count_years(rows[index])
        if has_years and _is_numeric_header(rows[index], rows[index + 1 :]):
            return index
        if filled_counts[index] >= median_count or sum(map(is_number, rows[index])) > 1:
            break
    if _has_only_names(rows[first]):
        return first
    is_header = _is_numeric_header(rows[first], rows[first + 1 :])
    above = [index for index in range(first) if filled_counts[index]]
    if above and len(rows[above[-1]]) == modal_width - 1 == _count_years(rows[above[-1]]):
        return above[-1]  # years, without a field for the row names
    is_below_names = bool(above) and _has_only_names(rows[above[-1]])
    if is_header and (not is_below_names or _count_years(rows[first])):
        return first
    if is_below_names and not (is_header is None and _count_years(rows[first])):
        return above[-1]
    if is_header is None:
        raise AmbiguousHeaderError(first)
    return None


def _has_only_names(row: Sequence[str]) -> bool:
    return not any(map(is_number, row)) and any(is_text(c) and not is_boolean(c) for c in row)


def _count_years(row: Sequence[str]) -> int:
    """Return how many numbers `row` has if all of them are years, and else 0."""
    numbers = [cell.strip() for cell in row if is_number(cell)]
    are_years = all(cell.isdigit() and _MIN_YEAR <= int(cell) <= _MAX_YEAR for cell in numbers)
    return len(numbers) * are_years


def has_row_names(header: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Test whether each row starts with a unique name that `header` has no field for, as R's do."""
    rows = [row for row in rows[:-1] or rows if row]  # the last row may be cut off
    if not rows or any(len(row) != len(header) + 1 for row in rows):
        return False
    names = [row[0].strip() for row in rows]
    if len(set(names)) < len(names) or max(map(count_used_fields, rows)) <= len(header):
        return False
    return all(map(str.isdigit, names)) or not all(map(is_number, names))


def _is_numeric_header(row: Sequence[str], below: Sequence[Sequence[str]]) -> bool | None:
    """Test whether `row` is a header of numbers, such as years, wavelengths or pandas' 0, 1, 2.

    Return `None` if that is ambiguous.
    """

    def get_cells_below(column: int) -> list[str]:
        return [other_row[column].strip() for other_row in below if column < len(other_row)]

    def is_above_numbers(column: int) -> bool:
        return sum(map(is_number, get_cells_below(column))) > sum(
            map(is_text, get_cells_below(column))
        )

    numeric_columns = [column for column, cell in enumerate(row) if is_number(cell)]
    try:
        numbers = np.array([float(row[column].replace(",", ".")) for column in numeric_columns])
    except ValueError:
        numbers = np.zeros(len(numeric_columns))
    differences = np.diff(numbers)
    is_monotonic = len(differences) > 0 and bool((differences > 0).all() or (differences < 0).all())
    are_digits = all(row[column].strip().isdigit() for column in numeric_columns)
    if any(is_text(cell) and is_above_numbers(column) for column, cell in enumerate(row)):
        is_series = (is_monotonic and len(differences) > 1) or (
            are_digits and (numbers == numeric_columns).all()
        )
        return True if is_series or (are_digits and sum(map(is_text, row)) > len(numbers)) else None
    cells = [
        cell for column in numeric_columns for cell in get_cells_below(column) if is_number(cell)
    ]
    if len(numbers) == 1 and _count_years(row) and cells:
        return not any(cell.lstrip("-").isdigit() for cell in cells[:5])
    if not (is_monotonic and are_digits):
        return False
    similar_count = sum(
        cell.isdigit() and len(cell) == len(row[numeric_columns[0]].strip()) for cell in cells
    )
    is_consecutive = numbers[0] in (0, 1) and (differences == 1).all()
    if is_consecutive and not all(cell.lstrip("-").isdigit() for cell in cells):
        return True
    if numbers.min() >= _MIN_YEAR and numbers.max() <= _MAX_YEAR:
        is_series = (
            len(differences) > 1
            and (differences == differences[0]).all()
            and not _count_years(cells)
        )
        return True if is_series or 2 * similar_count < len(cells) else None
    return None if is_consecutive and numbers[0] == 0 and len(differences) > 1 else False


def find_non_data_rows(
    columns: Sequence[np.ndarray], has_number: np.ndarray, get_row_cells: Callable[[int], list[str]]
) -> dict[str, list[int]]:
    """Return the indices of unit rows above the data and of footnotes below it, by reason.

    `columns` are arrays from `Table.get_values`.
    """
    data_rows = np.flatnonzero(has_number)
    if not len(data_rows):
        return {}

    def count_text_cells(row: int) -> int:
        return sum(bool(np.isinf(column[row])) for column in columns)

    def is_single_cell_note(row: int) -> bool:
        cells = get_row_cells(row)
        return len(cells) > 1 and count_used_fields(cells) == 1

    above = [row for row in range(min(data_rows[0], _EDGE_ROWS)) if count_text_cells(row)]
    has_text = np.any([np.isinf(column[data_rows[-1] :]) for column in columns], axis=0)
    below = [
        row
        for row in (data_rows[-1] + np.flatnonzero(has_text))[:_EDGE_ROWS].tolist()
        if row > data_rows[-1]
    ]
    return {
        "with units or headings": [
            r for r in above if count_text_cells(r) > 1 or is_single_cell_note(r)
        ],
        "with a footnote": [row for row in below if is_single_cell_note(row)],
    }
