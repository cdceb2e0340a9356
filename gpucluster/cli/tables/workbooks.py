"""A workbook's sheet as a table."""

import argparse
import csv
import datetime
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from ..terminal import format_list, quote_text
from .cell_table import CellTable, FileMetadata
from .text_files import HEAD_ROWS, load_csv_cells, locate_header

Row = dict[int, Any]
"""The cells that have a value, by column index."""

_MAX_EMPTY_COLUMNS = 100  # a longer run of them, as before a stray cell, is dropped
_SQL_TYPES: list[tuple[set[type], str]] = [
    ({int}, "BIGINT"),
    ({int, float}, "DOUBLE"),
    ({bool}, "BOOLEAN"),
    ({datetime.date}, "DATE"),
    ({datetime.date, datetime.datetime}, "TIMESTAMP"),
    ({datetime.time}, "TIME"),
]


def _format_cell(value: Any) -> str:
    if isinstance(value, CellError):
        return value.value
    return str(value).upper() if isinstance(value, bool) else str(value)


@contextmanager
def _silence_stderr() -> Iterator[None]:
    """Rust prints a panic to file descriptor 2 before Python can catch it."""
    saved_descriptor = os.dup(2)
    try:
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), 2)
        yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)


def _is_panic(error: BaseException) -> bool:
    """PyO3's `PanicException` is not an `Exception`, and cannot be imported."""
    return type(error).__name__ == "PanicException"


def _read_rows(sheet: Any, source: str) -> list[Row]:
    first_column = (sheet.start or (0, 0))[1]
    rows: list[Row] = []
    try:
        for cells in sheet.iter_rows(preserve_errors=True, empty_as_none=True):
            row = {j: cell for j, cell in enumerate(cells, first_column) if cell is not None}
            for j, cell in row.items():
                if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e18:
                    row[j] = int(cell)
            rows.append(row)
    except BaseException as error:
        if not (isinstance(error, OverflowError) or _is_panic(error)):
            raise
        raise ValueError(
            f"row {len(rows) + 1} of {source} has a date or duration that is out of range. Correct "
            "the cell, or format it as a number."
        ) from None
    return rows


def _read_sheet(path: Path, requested: str | None) -> tuple[str, list[Row], list[str]]:
    """Return the sheet's description and rows, and the names of the other visible sheets."""
    try:
        with _silence_stderr(), CalamineWorkbook.from_path(path) as workbook:
            sheets = [s for s in workbook.sheets_metadata if s.typ == SheetTypeEnum.WorkSheet]
            names = [s.name for s in sheets if s.visible == SheetVisibleEnum.Visible]
            if requested is None:
                matches = names
            else:
                matches = [s.name for s in sheets if s.name.casefold() == requested.casefold()]
                matches += [name for i, name in enumerate(names, 1) if str(i) == requested]
            if not matches:
                raise ValueError(
                    f"--sheet: the sheets of {path} are {format_list(map(quote_text, names))}."
                )
            source = f"{path}, sheet {quote_text(matches[0])}"
            sheet = workbook.get_sheet_by_name(matches[0], load_merged_cells=False)
            rows = _read_rows(sheet, source)
    except BaseException as error:
        if not (isinstance(error, CalamineError) or _is_panic(error)):
            raise
        reason = str(error)
        if "Cell limit" in reason:
            reason = (
                "the sheet's used range has over 100 million cells. Delete any stray cell far from "
                "the table (Ctrl+End selects the last one), or save the sheet as CSV."
            )
        raise ValueError(f"cannot read {path} as a workbook: {reason}") from None
    return source, rows, [name for name in names if name != matches[0]]


def _select_columns(rows: list[Row]) -> list[int]:
    columns: list[int] = []
    start = 0
    for index in sorted(set().union(*rows)):
        columns += range(start if index - start <= _MAX_EMPTY_COLUMNS else index, index + 1)
        start = index + 1
    return columns


def read_workbook(
    path: Path, _: str, options: argparse.Namespace, database: Any, temporary_directory: Path
) -> CellTable:
    """Read a sheet through a CSV copy, since its text cells may hold formatted numbers too."""
    source, rows, other_sheets = _read_sheet(path, options.sheet)
    columns = _select_columns(rows)

    def format_row(row: Row) -> list[str]:
        return [_format_cell(row.get(j, "")) for j in columns]

    hint = (
        f"--sheet chooses another: {format_list(map(quote_text, other_sheets))}."
        if other_sheets
        else ""
    )
    head = [*map(format_row, rows[: HEAD_ROWS + (options.header or 0)])]
    try:
        header_index, notes = locate_header(
            head, range(1, len(head) + 1), "row", source, options.header
        )
    except ValueError as error:
        raise ValueError(f"{error} {hint}") from None
    row_offset = 0 if header_index is None else header_index + 1
    body_path = temporary_directory / "body.csv"
    with body_path.open("w", encoding="utf-8", newline="") as copy:
        writer = csv.writer(copy, lineterminator="\n", quoting=csv.QUOTE_ALL)
        writer.writerows(map(format_row, rows[row_offset:]))
    load_csv_cells(database, body_path, ",", len(columns))
    metadata = FileMetadata(
        source,
        None if header_index is None else head[header_index],
        lambda i: f"row {row_offset + i + 1}",
    )
    metadata.is_typed = False
    for j, index in enumerate(columns):
        cells = [row[index] for row in rows[row_offset:] if row.get(index, "") != ""]
        types = set(map(type, cells))
        if float in types:
            metadata.decimal_point_columns.add(j)
        if CellError in types:
            metadata.error_values |= {cell.value for cell in cells if isinstance(cell, CellError)}
        if types and (
            name := next(
                (sql_type for python_types, sql_type in _SQL_TYPES if types <= python_types), None
            )
        ):
            metadata.cell_types[j] = name
    table = CellTable(database, metadata, options)
    table.hint = hint
    table.notes += notes
    if other_sheets and options.sheet is None:
        table.notes.append(f"This is the first sheet. {hint}")
    return table
