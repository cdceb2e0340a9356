"""Delimited text files, such as CSV and TSV, as tables."""

import argparse
import csv
import gzip
import io
import itertools
import json
import re
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple, TextIO

import duckdb

from ..terminal import format_count
from .cell_table import CellTable, FileMetadata
from .database import Dialect, escape_path
from .delimiters import (
    BLANK_RUNS,
    CSV_OPTIONS_SQL,
    check_separator,
    collapse_runs,
    count_fields,
    detect_separator,
    is_run_separator,
    iter_records,
    split_lines,
)
from .header_detection import AmbiguousHeaderError, count_used_fields, find_header, has_row_names
from .number_format import is_number

HEAD_ROWS = 60
"""The number of leading rows that are searched for the header, unless --header is given."""

_HEAD_LINES = 300
_COMMENT_MARKER = re.compile(r"^#+ *")


@contextmanager
def open_text(path: Path, source: str, encoding: str | None) -> Iterator[TextIO]:
    """Without an `encoding`, the text is UTF-8, or the encoding of its byte-order mark."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as binary_file:
            encoding = encoding or json.detect_encoding(binary_file.peek(4)[:4])
            yield io.TextIOWrapper(binary_file, encoding, newline="")
    except UnicodeError:
        raise ValueError(
            f"{source} is not {encoding} text. If it is a table, give its encoding, such as "
            "--encoding cp1252."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"cannot decompress {source}: {error}.") from None


def locate_header(
    rows: Sequence[Sequence[str]],
    lines: Sequence[int],
    unit: str,
    source: str,
    header_line: int | None,
) -> tuple[int | None, list[str]]:
    """Return the index of the header in `rows`, or `None`, and notes for the report.

    `lines` has the line number at which each row starts.
    """
    if not any(map(count_used_fields, rows)):
        raise ValueError(f"{source} is empty.")
    if header_line == 0:
        return None, []
    if header_line:
        if header_line not in lines or not count_used_fields(rows[lines.index(header_line)]):
            raise ValueError(f"--header: {unit} {header_line} of {source} holds no names.")
        return lines.index(header_line), []
    try:
        header_index = find_header(rows[:HEAD_ROWS])
    except AmbiguousHeaderError as error:
        line = lines[error.args[0]]
        raise ValueError(
            f"{unit} {line} of {source} could be column names or data. Specify --header {line} "
            "or --no-header."
        ) from None
    if header_index is None:
        return None, ["The file has no header, so its columns are named 0, 1, 2... (see --header)."]
    if title_count := sum(count_used_fields(row) > 0 for row in rows[:header_index]):
        return header_index, [
            f"The header is {unit} {lines[header_index]}, below a title of "
            f"{format_count(title_count, unit)} (see --header)."
        ]
    return header_index, []


def _is_comment(line: str) -> bool:
    """A row of data may start with # too, as in "#N/A,2" or "#1,2"."""
    is_marked = re.match(r"#+( |\r?$)", line) is not None
    return is_marked or (line[:1] == "#" and not any(map(is_number, re.split(r"[,;|\s]", line))))


def _count_comment_lines(lines: Sequence[str]) -> int:
    """Count the lines up to the last comment above the first row."""
    leading = [*itertools.takewhile(lambda line: _is_comment(line) or not line.strip(), lines)]
    count = max((i + 1 for i, line in enumerate(leading) if line.strip()), default=0)
    return count if len(leading) < len(lines) else 0


def _uncomment_header(
    lines: list[str], comment_count: int, separator: str, header_line: int | None
) -> int | None:
    """Remove the marker from a comment that names the columns, as `np.savetxt` writes it.

    Returns the number of that line, or else `header_line`.
    """
    rows = split_lines(lines[comment_count:], separator)
    line_number = comment_count if header_line is None else header_line
    if not 0 < line_number <= comment_count or not rows:
        return header_line
    if header_line is None and not any(map(is_number, rows[0])):
        return None  # the header is below the comments
    line = lines[line_number - 1]
    text = _COMMENT_MARKER.sub("", line, count=1)
    candidates = [text, re.sub("^# ", '"#" ', line)]  # the marker is a name in "#,x,y"
    # The header of `np.savetxt` is any string, so it may have another separator than the rows.
    words = re.findall(r"[^,;\s]+", text)
    if not any(map(is_number, words)):
        joined = separator[0].join(words) + "\n"
        candidates.insert(0 if separator == BLANK_RUNS and '"' not in text else 2, joined)
    for candidate in candidates:
        names = (split_lines([candidate], separator) or [[""]])[0]
        surplus = len(names) - mode(map(count_used_fields, rows))
        if names[0].strip() and (surplus == 0 if is_run_separator(separator) else surplus >= 0):
            lines[line_number - 1] = line if line.startswith("# of ") else candidate
            return line_number
    return header_line


def _collapse_head(lines: list[str], separator: str, field_count: int) -> list[str]:
    """Apply `collapse_runs`, but keep each title above the header as one field."""
    lines = list(collapse_runs(lines, separator, field_count))
    for index, line in enumerate(lines):
        if len(fields := line.split("\t")) == field_count:
            if not any(is_number(field.strip()) for field in fields):
                lines[:index] = (title.replace("\t", " ") for title in lines[:index])
            break
    return lines


def _may_have_decimal_commas(rows: Sequence[Sequence[str]]) -> bool:
    """Test whether two adjacent fields of each row could be one number, split at its comma."""
    lines = [",".join(row) for row in rows if row]
    return all(re.search(r"(^|,)-?\d+,\d+(,|$)", line) and "." not in line for line in lines)


def read_text(
    path: Path, source: str, options: argparse.Namespace, database: Any, temporary_directory: Path
) -> CellTable:
    """Detect the separator and header, and pass the remaining rows to DuckDB as a UTF-8 copy."""
    body_path = temporary_directory / "body.csv"
    with open_text(path, source, options.encoding) as file:
        head = list(itertools.islice(file, _HEAD_LINES + (options.header or 0)))
        has_bom = file.encoding == "utf-8-sig"
        if head and head[0].startswith("\ufeff"):
            head[0] = head[0][1:]
            has_bom = True
        raw_head = head.copy()
        comment_count = _count_comment_lines(head)
        is_tsv = ".tsv" in map(str.lower, path.suffixes)
        separator = options.separator or detect_separator(
            database, head[comment_count:], is_tsv, temporary_directory
        )
        header_line = _uncomment_header(head, comment_count, separator, options.header)
        line_offset = (
            header_line - 1 if header_line and header_line <= comment_count else comment_count
        )
        head[:line_offset] = ["\n"] * line_offset
        remaining_lines = None
        if is_run_separator(separator):
            field_count = count_fields(head, separator)
            head = _collapse_head(head, separator, field_count)
            remaining_lines = collapse_runs(file, separator, field_count)
        delimiter = "\t" if remaining_lines else separator
        records = list(iter_records(head, delimiter))
        lines = [record[0] for record in records]
        rows = [record[2] for record in records]
        header_index, notes = locate_header(rows, lines, "line", source, header_line)
        line_offset = line_offset if header_index is None else records[header_index][1]
        with body_path.open("w", encoding="utf-8", newline="") as copy:
            copy.writelines(head[line_offset:])
            if remaining_lines:
                copy.writelines(remaining_lines)
            else:
                shutil.copyfileobj(file, copy, 2**20)

    header = None if header_index is None else rows[header_index]
    if header_index is not None and has_row_names(rows[header_index], rows[header_index + 1 :]):
        if (
            delimiter == ","
            and not options.header
            and _may_have_decimal_commas(rows[header_index + 1 :])
        ):
            raise ValueError(
                f"the rows of {source} have one field more than its header. If each starts with a "
                f"row name, give --header {lines[header_index]}. If they have decimal commas, "
                "quote those cells or give --separator ';'."
            )
        header = ["", *rows[header_index]]
        notes.append("The header has one field less than the rows, so column 0 holds row names.")
    width = len(header) if header else max(map(len, rows))
    body = _BodyFile(source, body_path, line_offset, delimiter, width, is_run_separator(separator))
    body.load_into(database)
    last_line = raw_head[max(line_offset - 1, 0)]
    dialect = Dialect(separator, "\r\n" if last_line.endswith("\r\n") else "\n", has_bom)
    table = CellTable(
        database, FileMetadata(source, header, body.describe_row_location, dialect, False), options
    )
    if header and (marker := _COMMENT_MARKER.match(last_line)):
        table.add_alias(marker[0] + table.names[0], 0)
        table.has_comment_header = True
    table.notes += notes
    if table.n_samples and not options.separator:
        check_separator(table, delimiter)
    return table


def load_csv_cells(
    database: Any, file: Path, separator: str, width: int, null_padding: bool = False
) -> None:
    query = f"""CREATE TABLE cells AS FROM read_csv(
        $1, auto_detect = false, delim = $2, columns = $3, {CSV_OPTIONS_SQL},
        max_line_size = 16000000, buffer_size = 16000000, null_padding = $4, parallel = NOT $4)"""
    columns = {f"c{j}": "VARCHAR" for j in range(width)}
    database.execute(query, [escape_path(file), separator, columns, null_padding])


class _BodyFile(NamedTuple):
    """A copy of `source` without its first `line_offset` lines."""

    source: str
    path: Path
    line_offset: int
    separator: str
    width: int
    is_collapsed: bool  # if so, a short row's missing field cannot be identified

    def _iter_rows(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        with self.path.open(encoding="utf-8", newline="") as file:
            for line, _, row in iter_records(file, self.separator, strict):
                if row or self.width == 1:  # a blank line is a row only in one column
                    yield self.line_offset + line, row

    def describe_row_location(self, row: int) -> str:
        return f"line {next(itertools.islice(self._iter_rows(), row, None))[0]}"

    def _validate_and_count_rows(self) -> int:
        count = 0
        try:
            for line, row in self._iter_rows(strict=True):
                count += 1
                is_short = self.is_collapsed and len(row) < self.width
                if count_used_fields(row) > self.width or (is_short and any(map(is_number, row))):
                    raise ValueError(
                        f"line {line} of {self.source} has {len(row)} fields where {self.width} "
                        "are expected. Quote cells that hold the separator, or give --separator "
                        "or --header."
                    )
        except csv.Error as error:
            line = self.line_offset + error.args[0]
            raise ValueError(
                f"a quote on line {line} of {self.source} is not closed at the end of its cell."
            ) from None
        return count

    def load_into(self, database: Any) -> None:
        if self.width > 1:  # in one column, a change of line ending would become an empty row
            with suppress(duckdb.InvalidInputException):
                return load_csv_cells(database, self.path, self.separator, self.width)
        # With `null_padding`, DuckDB drops all rows after an unclosed quote, so verify the count.
        count = self._validate_and_count_rows()
        normalized_path = self.path.with_name("normalized.csv")  # DuckDB rejects mixed line endings
        with (
            self.path.open(encoding="utf-8") as file,
            normalized_path.open("w", encoding="utf-8", newline="") as copy,
        ):
            shutil.copyfileobj(file, copy, 2**20)
        load_csv_cells(database, normalized_path, self.separator, self.width, null_padding=True)
        if database.execute("SELECT count(*) FROM cells").fetchall() != [(count,)]:
            raise ValueError(f"the quotes in {self.source} make its row boundaries ambiguous.")
