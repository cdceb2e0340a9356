"""NumPy files as tables. A `.npy` file is memory-mapped, and read in blocks of rows."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...data.blocks import iter_block_ranges
from ..terminal import format_list, quote_text
from .database import (
    LABEL_SQL,
    Dialect,
    connect_database,
    escape_formula,
    escape_path,
    make_escape_formula_sql,
    quote_sql_string,
    write_table,
)
from .table import DATES, Table, make_unique_names

_NUMERIC_KINDS = "biuf"


class ArrayTable(Table):
    """The columns of `matrix`, named 0, 1, 2..., and then the `extra_arrays`."""

    def __init__(
        self,
        source: str,
        matrix: np.ndarray,
        extra_arrays: dict[str, np.ndarray],
        temporary_directory: Path,
    ) -> None:
        self._matrix = matrix
        self._matrix_column_count = matrix.shape[1]
        self._temporary_directory = temporary_directory
        self._extra_arrays = list(extra_arrays.values())
        names = make_unique_names([*map(str, range(self._matrix_column_count)), *extra_arrays])
        super().__init__(source, names, len(matrix), has_header=not self._matrix_column_count)

    def _get_column(self, column: int) -> np.ndarray:
        return (
            self._matrix[:, column]
            if column < self._matrix_column_count
            else self._extra_arrays[column - self._matrix_column_count]
        )

    def _is_numeric_column(self, column: int) -> bool:
        return self._get_column(column).dtype.kind in _NUMERIC_KINDS

    def load_columns(self, columns: Sequence[int], *, force_numeric: bool) -> dict[int, str]:
        extra_columns = [j for j in columns if j >= self._matrix_column_count]
        reasons = {
            j: DATES if self._get_column(j).dtype.kind in "mM" else "text"
            for j in extra_columns
            if not self._is_numeric_column(j)
        }
        if force_numeric and reasons:
            name = quote_text(self.names[min(reasons)])
            raise ValueError(f"{name} in {self.source} is not numeric. Try --categorical.")
        if self._matrix_column_count and not force_numeric:
            return dict.fromkeys(extra_columns, "a separate array")
        return reasons

    def get_stored_matrix(self, columns: Sequence[int]) -> np.ndarray | None:
        return self._matrix if list(columns) == list(range(self._matrix_column_count)) else None

    def get_values(self, rows: slice | np.ndarray, columns: Sequence[int]) -> np.ndarray:
        block = np.asarray(self._matrix[rows])
        if max(columns, default=-1) >= self._matrix_column_count:
            block = np.column_stack([self._get_column(j)[rows] for j in columns])
        elif self.get_stored_matrix(columns) is None:
            block = block.take(np.array(columns, int), axis=1)
        fits_float32 = block.dtype.kind == "f" and block.itemsize <= 4
        return block.astype(np.float32 if fits_float32 else np.float64, copy=False)

    def get_cells(self, column: int, rows: slice = slice(None)) -> list[str]:
        return _convert_to_text(self._get_column(column)[rows]).tolist()

    def describe_row_location(self, row: int) -> str:
        return f"row {row} (counting from 0)"

    def write_with_labels(
        self, path: Path, suffix: str, labels: np.ndarray, feature_columns: Sequence[int]
    ) -> None:
        columns = [f"c{j}" for j in range(len(self.names))]
        parts = []
        with connect_database(self._temporary_directory) as database:
            # Write temporary part files, since the whole table might not fit in memory.
            for start, stop in iter_block_ranges(self.n_samples, len(columns)):
                block = {
                    name: _convert_for_database(self._get_column(j)[start:stop], suffix)
                    for j, name in enumerate(columns)
                }
                database.register("block", {**block, "label": labels[start:stop]})
                parts.append(self._temporary_directory / f"{start}.parquet")
                database.execute("COPY block TO ? (COMPRESSION uncompressed)", [str(parts[-1])])
            files = ", ".join(quote_sql_string(escape_path(part)) for part in parts)
            source = f"read_parquet([{files}], hive_partitioning = false)"
            header = [*self.names, self.get_label_column_name()]
            if suffix != ".parquet":
                header = [*map(escape_formula, header)]
                columns = [
                    name if self._is_numeric_column(j) else make_escape_formula_sql(name)
                    for j, name in enumerate(columns)
                ]
            write_table(database, [*columns, LABEL_SQL], source, header, path, suffix, Dialect())


def _convert_to_text(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "S":  # `astype(str)` decodes only ASCII
        return np.char.decode(values, "utf-8", "backslashreplace")
    return values.astype(str)


def _convert_for_database(values: np.ndarray, suffix: str) -> np.ndarray:
    if suffix == ".parquet" and values.dtype.kind == "M":
        is_nanoseconds = np.datetime_data(values.dtype)[0] == "ns"
        return np.ascontiguousarray(values, "M8[ns]" if is_nanoseconds else "M8[us]")
    if values.dtype.kind not in _NUMERIC_KINDS:
        return _convert_to_text(values).astype(object)
    if values.dtype.kind == "f":
        return np.ascontiguousarray(values, np.float32 if values.itemsize <= 4 else np.float64)
    return np.ascontiguousarray(values, values.dtype.newbyteorder("="))


def read_arrays(
    path: Path, source: str, options: argparse.Namespace, temporary_directory: Path
) -> Table:
    extra_arrays = {}
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        if not isinstance(array, np.ndarray):
            with array as archive:
                extra_arrays = {name: np.asarray(archive[name]) for name in archive.files}
    except (OSError, MemoryError):
        raise
    except Exception as error:  # a corrupt file also raises zipfile, zlib and tokenize errors
        reason = str(error)
        if "pickle" in reason or "objects" in reason:
            reason = "it is not a NumPy file, or holds Python objects"
        raise ValueError(f"cannot read {source}: {reason}.") from None
    if not isinstance(array, np.ndarray):
        name = _select_array(extra_arrays, options.array, source)
        source = f"{source}, array {name}"
        array = extra_arrays.pop(name)
    if array.dtype.names and array.ndim == 1:
        extra_arrays = {name: array[name] for name in array.dtype.names}
        array = np.empty((len(array), 0))
    elif array.ndim not in (1, 2) or not array.size or array.dtype.kind not in _NUMERIC_KINDS:
        raise ValueError(
            f"{source} must hold real numbers in rows and columns; it holds {array.dtype} of the "
            f"shape {array.shape}."
        )
    extra_arrays = {
        name: other for name, other in extra_arrays.items() if other.shape == (len(array),)
    }
    return ArrayTable(
        source, array[:, None] if array.ndim == 1 else array, extra_arrays, temporary_directory
    )


def _select_array(arrays: dict[str, np.ndarray], requested: str | None, source: str) -> str:
    if {"format", "shape", "data"} <= arrays.keys() and requested is None:
        raise ValueError(f"{source} holds a sparse matrix, which only the Python API accepts.")
    matrices = [name for name, array in arrays.items() if array.ndim == 2] or list(arrays)
    name = requested or (matrices[0] if len(matrices) == 1 else "X")
    if name not in arrays:
        names = format_list(map(quote_text, arrays)) or "none"
        raise ValueError(f"choose an array of {source} with --array. It holds {names}.")
    return name
