"""A table of cells in DuckDB: from a text file, a workbook, JSON or Parquet."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..terminal import format_count, quote_text
from .database import LABEL_SQL, Dialect, escape_formula, make_escape_formula_sql, write_table
from .header_detection import find_non_data_rows
from .number_format import (
    NUMERIC_NA_VALUES,
    ColumnProfile,
    infer_column_profile,
    make_boolean_sql,
    make_number_sql,
    make_plain_number_sql,
)
from .table import DATES, NumberFormat, Table, make_unique_names
from .totals import TITLE_PATTERN, find_total_rows

_MAX_SAMPLE_CELLS = 30_000
_MAX_COLUMNS_PER_QUERY = 256  # planning time is superlinear in the column count
_MAX_TITLE_BYTES = 80


@dataclass
class FileMetadata:
    """Metadata of a file that a reader has loaded into the table `cells` as columns c0, c1..."""

    source: str
    header: list[str] | None  # verbatim
    describe_row_location: Callable[[int], str]
    dialect: Dialect | None = None  # of a text file
    is_typed: bool = True  # whether the format distinguishes numbers from text
    decimal_point_columns: set[int] = field(default_factory=set)  # separator known to be "."
    roles: dict[int, str] = field(default_factory=dict)  # exclusion reason by column
    units: dict[int, str] = field(default_factory=dict)  # of durations, which are integers
    text_sql: dict[int, str] = field(default_factory=dict)  # SQL for a column's CSV output
    cell_types: dict[int, str] = field(default_factory=dict)  # SQL types of a workbook's columns
    error_values: set[str] = field(default_factory=set)  # of a workbook's cells
    write_parquet: Callable[[Path, str, np.ndarray], None] | None = None  # path, name, labels


def _is_numeric(sql_type: Any) -> bool:
    return sql_type.id.endswith(("int", "integer", "float", "double", "decimal", "boolean"))


class CellTable(Table):
    def __init__(self, database: Any, metadata: FileMetadata, options: argparse.Namespace) -> None:
        self._database = database
        self._metadata = metadata
        self._decimal = options.decimal
        self._sql_types = database.table("cells").types
        self._types = [kind.id for kind in self._sql_types]
        names = make_unique_names(metadata.header or map(str, range(len(self._types))))
        n_samples = database.execute("SELECT count(*) FROM cells").fetchall()[0][0]
        super().__init__(metadata.source, names, n_samples, has_header=metadata.header is not None)
        missing = *options.missing, *metadata.error_values
        self._na_values = NUMERIC_NA_VALUES | {word.strip().lower() for word in missing}
        self._numbers: dict[int, np.ndarray] = {}
        self._embeddings: dict[int, np.ndarray] = {}
        self._ragged_lists: set[int] = set()
        for j, kind in enumerate(self._sql_types):
            if kind.id in ("list", "array") and _is_numeric(kind.children[0][1]):
                self._measure_lists(j)

    def _measure_lists(self, column: int) -> None:
        """Lists of numbers are an embedding if all that are not empty have one length."""
        query = f"SELECT min(len(c{column})), max(len(c{column})) FROM cells WHERE len(c{column})"
        min_length, max_length = self._database.execute(f"{query} > 0").fetchall()[0]
        if min_length != max_length:
            self._ragged_lists.add(column)
        elif max_length:
            self.add_elements(column, max_length)

    def _load_embedding(self, column: int) -> None:
        elements = self.elements[column]
        element_type = self._sql_types[column].children[0][1].id
        sql_type = "FLOAT" if element_type == "float" else "DOUBLE"
        has_list = f"coalesce(len(c{column}), 0) > 0"
        query = f"SELECT unnest(c{column})::{sql_type} AS v FROM cells WHERE {has_list}"
        values = np.ma.filled(self._database.execute(query).fetchnumpy()["v"], np.nan)
        matrix = values = values.reshape(-1, len(elements))
        if len(values) < self.n_samples:
            query = f"SELECT rowid AS row FROM cells WHERE {has_list}"
            matrix = np.full((self.n_samples, len(elements)), np.nan, values.dtype)
            matrix[self._database.execute(query).fetchnumpy()["row"]] = values
        self._embeddings[column] = matrix
        self._numbers.update(zip(elements, matrix.T, strict=True))

    @cached_property
    def sample(self) -> dict[int, list[str]]:
        """The cells of each text column in a random sample of rows."""
        columns = [j for j, kind in enumerate(self._types) if kind == "varchar"]
        count = min(self.n_samples, max(40, min(1000, _MAX_SAMPLE_CELLS // max(len(columns), 1))))
        rows = np.sort(np.random.default_rng(0).choice(self.n_samples, count, replace=False))
        select_list = ", ".join([*(f"c{j}" for j in columns), "rowid"])
        query = f"SELECT {select_list} FROM cells WHERE rowid IN ({', '.join(map(str, rows))})"
        records = self._database.execute(query).fetchall()
        return {j: [row[i] or "" for row in records] for i, j in enumerate(columns)}

    @cached_property
    def _column_profiles(self) -> dict[int, ColumnProfile]:
        return {j: infer_column_profile(cells, self._na_values) for j, cells in self.sample.items()}

    @cached_property
    def _inferred_separators(self) -> set[str]:
        """The decimal separators that the file's columns determine unambiguously."""
        return {profile.decimal_separator for profile in self._column_profiles.values()} - {""}

    def _resolve_decimal_separator(self, column: int) -> str:
        profile = self._column_profiles[column]
        if column in self._metadata.decimal_point_columns:
            return "."
        required = self.decimal_separators.get(column)
        if required and profile.decimal_separator not in ("", required):
            raise ValueError(
                f"the model was fitted with the decimal separator {quote_text(required)}, but the "
                f"column {quote_text(self.names[column])} of {self.source} has "
                f"{quote_text(profile.decimal_separator)}. If that is intended, give --decimal "
                f"{profile.decimal_separator}"
            )
        if decimal_separator := profile.decimal_separator or required or self._decimal:
            return decimal_separator
        separator = (self._metadata.dialect or Dialect("")).separator
        # In a comma-separated file, a quoted "1,2" may be a list, so it implies no separator.
        if len(self._inferred_separators) == 1 and not (
            separator == "," and "," in self._inferred_separators
        ):
            return min(self._inferred_separators)
        if profile.ambiguous_value and (
            "," in profile.ambiguous_value or separator == ";" or self._inferred_separators
        ):
            raise ValueError(
                f"{quote_text(profile.ambiguous_value)} in the column "
                f"{quote_text(self.names[column])} is ambiguous. Specify the decimal separator: "
                "--decimal . or --decimal ,"
            )
        return "."

    def get_number_format(self, column: int) -> NumberFormat:
        if (profile := self._column_profiles.get(column)) is None or profile.is_boolean:
            return NumberFormat(unit=self._metadata.units.get(column, ""))
        decimal_separator = self._resolve_decimal_separator(column)
        is_plain = decimal_separator == "." and not (profile.has_comma or self._decimal)
        return NumberFormat("" if is_plain else decimal_separator, profile.unit)

    def _get_non_numeric_kind(self, column: int) -> str:
        if column in self.elements:
            return ""
        if column in self._ragged_lists:
            return "lists of different lengths"
        kind = self._types[column]
        if kind == "varchar":
            return self._column_profiles[column].non_numeric_kind
        if kind.startswith(("date", "time", "interval")):
            return DATES
        return "" if _is_numeric(self._sql_types[column]) else kind

    def _evaluate_expressions(
        self, expressions: dict[int, str]
    ) -> Iterator[tuple[int, np.ndarray]]:
        columns = list(expressions)
        for start in range(0, len(columns), _MAX_COLUMNS_PER_QUERY):
            part = columns[start : start + _MAX_COLUMNS_PER_QUERY]
            select_list = ", ".join(f"{expressions[j]} AS v{j}" for j in part)
            result = self._database.execute(f"SELECT {select_list} FROM cells").fetchnumpy()
            yield from ((j, np.ma.filled(result[f"v{j}"], np.nan)) for j in part)

    def _convert_columns(self, columns: Sequence[int]) -> None:
        fast_sql = {}
        full_sql = {}
        for j in columns:
            if j in self.elements:
                self._load_embedding(j)
            elif j in self._ragged_lists:
                raise ValueError(
                    f"the column {quote_text(self.names[j])} of {self.source} holds lists of "
                    "different lengths, so it is not an embedding."
                )
            elif j not in self._column_profiles:
                cast = f"coalesce(try_cast(c{j} AS DOUBLE), 'inf')"
                fast_sql[j] = (
                    f"if(c{j} IS NULL, NULL, {cast})"
                    if self._get_non_numeric_kind(j)
                    else f"c{j}::DOUBLE"
                )
            elif self._column_profiles[j].unit or self._column_profiles[j].is_boolean:
                full_sql[j] = self._make_full_parse_sql(j)
            else:
                fast_sql[j] = make_plain_number_sql(f"c{j}", self._resolve_decimal_separator(j))
        self._numbers.update(self._evaluate_expressions(fast_sql))
        non_finite_columns = [
            j
            for j in fast_sql
            if j in self._column_profiles and not np.isfinite(self._numbers[j]).all()
        ]
        full_sql.update(
            {
                j: self._make_full_parse_sql(j)
                for j in self._find_irregular_columns(non_finite_columns, fast_sql)
            }
        )
        self._numbers.update(self._evaluate_expressions(full_sql))

    def _find_irregular_columns(self, columns: list[int], fast_sql: dict[int, str]) -> list[int]:
        """Return the columns that need the slow parser: not just plain numbers, "" and "NA"."""
        counts = {
            j: f"count_if({fast_sql[j]} IS NULL AND c{j} NOT IN ('', 'NA'))::DOUBLE"
            for j in columns
        }
        return [
            j
            for j, count in self._evaluate_expressions(counts)
            if count[0] > 0 or np.isinf(self._numbers[j]).any()
        ]

    def _make_full_parse_sql(self, column: int) -> str:
        if self._column_profiles[column].is_boolean:
            return make_boolean_sql(f"c{column}", self._na_values)
        unit = self._column_profiles[column].unit
        return make_number_sql(
            f"c{column}", self._resolve_decimal_separator(column), unit, self._na_values
        )

    def load_columns(self, columns: Sequence[int], *, force_numeric: bool) -> dict[int, str]:
        roles = self._metadata.roles
        reasons = {
            j: reason
            for j in columns
            if not force_numeric and (reason := roles.get(j) or self._get_non_numeric_kind(j))
        }
        columns = [j for j in columns if j not in reasons]
        self._convert_columns(columns)
        columns = [j for j in columns if j not in self.elements]
        if columns:
            self._skip_non_data_rows([self._numbers[j] for j in columns])
        if not force_numeric:
            reasons.update(
                {j: exclusion for j in columns if (exclusion := self._find_exclusion_reason(j))}
            )
        return reasons

    def _find_exclusion_reason(self, column: int) -> str:
        """Return why a converted column is not a feature, or "". A few text cells are allowed."""
        values = self._numbers[column]
        text_count = int(np.isinf(values).sum())
        number_count = int(np.isfinite(values).sum())
        if text_count and not number_count:
            return "text"
        if text_count > max(2, number_count / 9):
            cells = self.get_cells(column)
            distinct_count = len({cells[row] for row in np.flatnonzero(np.isinf(values))})
            if distinct_count > 5 or text_count > number_count:
                return f"text, with {format_count(number_count, 'number')}"
        is_code = (
            number_count
            and column in self._column_profiles
            and self._column_profiles[column].is_code
        )
        return "codes" if is_code else ""

    def _skip_non_data_rows(self, columns: list[np.ndarray]) -> None:
        has_number = np.zeros(self.n_samples, bool)
        for values in columns:
            has_number |= np.isfinite(values)
        rows_by_reason: dict[str, Any] = find_non_data_rows(
            columns, has_number, self._get_row_cells
        )
        rows_by_reason["with totals"] = find_total_rows(columns, has_number, self._find_titles())
        if not has_number.all():
            cells = (
                f"c{j}" if kind == "varchar" else f"if(c{j} IS NULL, '', 'x')"
                for j, kind in enumerate(self._types)
            )
            query = f"SELECT rowid AS row FROM cells WHERE trim(concat({', '.join(cells)})) = ''"
            rows_by_reason["empty"] = self._database.execute(query).fetchnumpy()["row"]
        self.skipped_rows = {
            reason: np.asarray(rows) for reason, rows in rows_by_reason.items() if len(rows)
        }
        for rows in self.skipped_rows.values():
            for values in columns:
                values[rows] = np.nan

    def _find_titles(self) -> dict[int, str]:
        """Return the cells that may be the title of a total row, by row index."""
        titles: dict[int, str] = {}
        for j in self._column_profiles:
            if j not in self._numbers or np.isinf(self._numbers[j]).any():
                query = (
                    f"SELECT rowid, c{j} FROM cells "
                    f"WHERE strlen(c{j}) < {_MAX_TITLE_BYTES} AND regexp_matches(c{j}, ?)"
                )
                matches = self._database.execute(query, [TITLE_PATTERN]).fetchall()
                if 4 * len(matches) < 3 * self.n_samples:  # a column of "All ages" has no titles
                    titles.update(matches)
        return titles

    def _get_row_cells(self, row: int) -> list[str]:
        query = f"SELECT COLUMNS(*)::VARCHAR FROM cells WHERE rowid = {row}"
        return [cell or "" for cell in self._database.execute(query).fetchall()[0]]

    def get_values(self, rows: slice | np.ndarray, columns: Sequence[int]) -> np.ndarray:
        if not columns:
            return np.empty((self.n_samples, 0))[rows]
        if (matrix := self.get_stored_matrix(columns)) is not None:
            return matrix[rows]
        return np.stack([self._numbers[j][rows] for j in columns]).T

    def get_stored_matrix(self, columns: Sequence[int]) -> np.ndarray | None:
        matches = (
            matrix for j, matrix in self._embeddings.items() if [*self.elements[j]] == [*columns]
        )
        return next(matches, None)

    def get_cells(self, column: int, rows: slice = slice(None)) -> list[str]:
        start, stop, _ = rows.indices(self.n_samples)
        file_column = self.get_file_column(column)
        cell = f"c{file_column}"
        if file_column != column:
            cell += f"[{self.elements[file_column].index(column) + 1}]"
        query = (
            f"SELECT coalesce({cell}::VARCHAR, '') AS cell FROM cells "
            f"WHERE rowid >= {start} AND rowid < {stop}"
        )
        return self._database.execute(query).fetchnumpy()["cell"].tolist()

    def describe_row_location(self, row: int) -> str:
        return self._metadata.describe_row_location(row)

    def write_with_labels(
        self, path: Path, suffix: str, labels: np.ndarray, feature_columns: Sequence[int]
    ) -> None:
        metadata = self._metadata
        source = "cells POSITIONAL JOIN labels"
        if suffix == ".parquet" and metadata.write_parquet:
            return metadata.write_parquet(path, self.get_label_column_name(), labels)
        self._database.register("labels", {"label": labels})
        names = self.names[: self.column_count]
        columns = [metadata.text_sql.get(j, f"c{j}") for j in range(self.column_count)]
        header = [*(metadata.header or names), self.get_label_column_name()]
        if suffix == ".parquet":
            columns = self._make_typed_column_sql(feature_columns)
            header = [*names, self.get_label_column_name()]
        elif not metadata.dialect:  # cells from a CSV are written verbatim
            header = [*map(escape_formula, header)]
            columns = [
                make_escape_formula_sql(column) if kind in ("varchar", "blob") else column
                for column, kind in zip(columns, self._types, strict=True)
            ]
        dialect = metadata.dialect or Dialect()
        write_table(self._database, [*columns, LABEL_SQL], source, header, path, suffix, dialect)

    def _make_typed_column_sql(self, feature_columns: Sequence[int]) -> list[str]:
        """Return SQL for Parquet output, casting `feature_columns` to numbers where lossless."""
        columns = [f"c{j}" for j in range(self.column_count)]
        if self._metadata.is_typed:
            return columns
        for j, sql_type in self._metadata.cell_types.items():
            columns[j] = f"c{j}::{sql_type}"
        profiles = {
            j: profile
            for j in set(feature_columns) - self._metadata.cell_types.keys()
            if not (
                (profile := self._column_profiles[j]).unit or profile.is_code or profile.is_boolean
            )
        }
        number_sql_by_column = {j: self._make_full_parse_sql(j) for j in profiles}
        lossy_pattern = "' *(0[0-9]+|-?[0-9]{16,}) *'"
        loss_count_sql = {
            j: f"count_if(isinf({sql}) OR regexp_full_match(c{j}, {lossy_pattern}))::DOUBLE"
            for j, sql in number_sql_by_column.items()
        }
        for j, loss_count in self._evaluate_expressions(loss_count_sql):
            values = self._numbers[j]
            if not loss_count[0] > 0 and not np.isnan(values).all():
                is_integer = (
                    profiles[j].is_integer and not ((values % 1 > 0) | (abs(values) > 2**53)).any()
                )
                sql_type = "BIGINT" if is_integer else "DOUBLE"
                columns[j] = f"nullif({number_sql_by_column[j]}, 'nan')::{sql_type}"
        return columns
