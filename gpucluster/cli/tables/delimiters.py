"""Detection of a text file's separator, and splitting of its lines into fields."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import mode
from typing import Any

import duckdb

from ..terminal import quote_text
from .cell_table import CellTable
from .database import escape_path
from .number_format import is_number

CSV_OPTIONS_SQL = (
    """header = false, quote = '"', escape = '"', comment = '', hive_partitioning = false"""
)

BLANK_RUNS = " "
TAB_RUNS = "\t+"
"""Separators that DuckDB does not support. `collapse_runs` replaces each run with one tab."""

_QUOTED_FIELD = r'"(?:[^"]|"")*"'
_FIELD_BETWEEN_RUNS = {
    BLANK_RUNS: re.compile(rf"{_QUOTED_FIELD}(?![^ \t\r\n])|[^ \t\r\n]+"),
    TAB_RUNS: re.compile(rf"{_QUOTED_FIELD}(?![^\t\r\n])|[^\t\r\n]+"),
}
_FIELD_BEFORE_BLANK = re.compile(rf"({_QUOTED_FIELD}|[^ ]*) ")
_SEPARATOR_FLAGS = {";": "';'", "\t": "tab", "|": "'|'", ",": "','", " ": "space"}


def iter_records(
    lines: Iterable[str], separator: str, strict: bool = False
) -> Iterator[tuple[int, int, list[str]]]:
    """Yield `(first_line, last_line, fields)` for each row. DuckDB reports no line numbers."""
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    previous_line = 0
    try:
        for row in reader:
            yield previous_line + 1, reader.line_num, row
            previous_line = reader.line_num
    except csv.Error:
        raise csv.Error(previous_line + 1) from None


def is_run_separator(separator: str) -> bool:
    return separator in _FIELD_BETWEEN_RUNS


def collapse_runs(lines: Iterable[str], separator: str, width: int = 0) -> Iterator[str]:
    """Yield each line with one tab between its fields, and a comment line as an empty one.

    A line that reaches `width` fields only when split at single blanks has empty fields.
    """
    find_fields = _FIELD_BETWEEN_RUNS[separator].findall
    for line in lines:
        fields = [] if line.startswith("# ") else find_fields(line)
        if 0 < len(fields) < width and len(all_fields := _split_at_blanks(line)) == width:
            fields = all_fields
        yield "\t".join(fields) + "\n"


def _split_at_blanks(line: str) -> list[str]:
    return _FIELD_BEFORE_BLANK.findall(line.rstrip("\r\n") + " ")


def count_fields(lines: Sequence[str], separator: str) -> int:
    """Return the modal number of fields under a run separator, including empty ones."""
    widths = {len(row) for row in split_lines(lines, separator)}
    blank_widths = {len(_split_at_blanks(line)) for line in lines if line.strip()}
    if len(blank_widths) == 1 and blank_widths <= widths:
        return max(widths)
    return _get_modal_width(split_lines(lines, separator))


def split_lines(lines: Iterable[str], separator: str) -> list[list[str]]:
    """Return the rows that are not blank."""
    if is_run_separator(separator):
        lines = collapse_runs(lines, separator)
        separator = "\t"
    return [row for *_, row in iter_records(lines, separator) if row]


def _get_modal_width(rows: Sequence[Sequence[str]]) -> int:
    """The last rows decide a tie, since titles and the header come first."""
    return mode([*map(len, reversed(rows))] or [0])


def detect_separator(
    database: Any, lines: list[str], is_tsv: bool, temporary_directory: Path
) -> str:
    separator = (
        "\t"
        if is_tsv and "\t" in "".join(lines)
        else _sniff_separator(database, lines, temporary_directory)
    )
    rows = split_lines(lines, separator)
    width = _get_modal_width(rows)
    if not rows or (width > 1 and separator != "\t"):
        return separator
    if separator == "\t" and not _has_one_width(rows):
        for candidate in TAB_RUNS, BLANK_RUNS:
            collapsed = split_lines(lines, candidate)
            is_better = _is_rectangular(collapsed) and not _is_rectangular(rows)
            if (is_better or _has_one_width(collapsed)) and _get_modal_width(collapsed) > 1:
                return candidate
    # The second half of the rows is below any title.
    cells = [cell for row in rows[len(rows) // 2 :] for cell in row if cell.strip()]
    split_cells = [cell.split() for cell in cells if not is_number(cell)]
    collapsed = split_lines(lines, BLANK_RUNS)
    if _get_modal_width(collapsed) <= width:
        return separator
    if width == 1:
        has_runs = any(is_number(field) for fields in split_cells for field in fields)
    else:  # blanks split only some of the columns
        has_runs = _has_one_width(collapsed) and any(all(map(is_number, f)) for f in split_cells)
    return BLANK_RUNS if has_runs else separator


def _has_one_width(rows: Sequence[Sequence[str]]) -> bool:
    return len(set(map(len, rows))) == 1


def _is_rectangular(rows: Sequence[Sequence[str]]) -> bool:
    """Test whether all rows have one width, except for narrower ones above and below."""
    width = _get_modal_width(rows)
    widths = [*map(len, rows)]
    indices = [index for index, row_width in enumerate(widths) if row_width == width]
    return max(widths, default=0) == width > 0 and indices[-1] - indices[0] + 1 == len(indices)


def _sniff_separator(database: Any, head: list[str], temporary_directory: Path) -> str:
    """Run DuckDB's sniffer with `ignore_errors` (titles) and `null_padding` (decimal commas)."""
    text = re.sub("\r\n?", "\n", "".join(head))
    sample = temporary_directory / "head.csv"
    candidates = []
    sample.write_text(text + '"\n' * (text.count('"') % 2), "utf-8", newline="")
    for lenient_option in "ignore_errors", "null_padding":
        query = (
            f"SELECT Delimiter FROM sniff_csv(?, all_varchar = true, {CSV_OPTIONS_SQL}, "
            f"{lenient_option} = true)"
        )
        with suppress(duckdb.InvalidInputException):
            candidates.append(database.execute(query, [escape_path(sample)]).fetchall()[0][0])
    for separator in filter(",".__ne__, candidates):
        if _get_modal_width(split_lines(head, separator)) > 1:
            return separator
    is_single_column = _get_modal_width(split_lines(head, ",")) < 2
    return "\t" if is_single_column and _get_modal_width(split_lines(head, "\t")) > 1 else ","


def check_separator(table: CellTable, separator: str) -> None:
    """Raise if a column contains another separator, as when 1,5;2,5 is split at commas."""
    is_single_column = len(table.names) == 1
    for column, sample in table.sample.items():
        cells = [cell.strip() for cell in sample if cell.strip()]
        # As the middle column of "1,5 2,5" split at commas.
        has_pairs = separator == "," and all(re.fullmatch(r"\d+ +-?\d+", cell) for cell in cells)
        has_pairs = has_pairs and 0 < column < len(table.names) - 1 and not table.has_header
        for candidate, flag in _SEPARATOR_FLAGS.items():
            if candidate == separator or (
                candidate in ", " and not (is_single_column or has_pairs)
            ):
                continue
            if table.has_header and candidate not in table.names[column]:
                continue
            pattern = re.compile(rf"[0-9][{candidate}]|[{candidate}]-?[0-9]")
            if cells and all(map(pattern.search, cells)):
                raise ValueError(
                    f"the separator of {table.source} is ambiguous, with cells such as "
                    f"{quote_text(cells[0])}. Specify --separator {flag} or --separator "
                    f"{_SEPARATOR_FLAGS[separator]}."
                )
