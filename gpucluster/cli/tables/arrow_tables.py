"""Parquet through PyArrow, which keeps durations, time zones, wide decimals and pandas' index."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .cell_table import FileMetadata
from .database import create_cells_table
from .table import DATES, NO_LABEL

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_TO_MICROSECONDS_SQL = {"s": "* 1000000", "ms": "* 1000", "us": "", "ns": "// 1000"}


def load_parts(database: Any, root: Path, parts: Sequence[Path], metadata: FileMetadata) -> None:
    """Create the table `cells` from the `parts` under `root`, and describe it in `metadata`."""
    table = _read_parts(root, parts)
    index_names = (table.schema.pandas_metadata or {}).get("index_columns", [])
    partition_keys = _parse_partition(root, parts[0])
    for j, field in enumerate(table.schema):
        if field.name in index_names:
            metadata.roles[j] = "index"
        elif field.name in partition_keys:
            metadata.roles[j] = "partition keys"
        elif pa.types.is_duration(field.type) or _get_extension_name(field) == "pandas.period":
            metadata.roles[j] = DATES
        if pa.types.is_duration(field.type):
            metadata.units[j] = field.type.unit
            metadata.text_sql[j] = f"to_microseconds(c{j} {_TO_MICROSECONDS_SQL[field.type.unit]})"
        elif pa.types.is_decimal(field.type):
            metadata.decimal_point_columns.add(j)
    columns = [column.cast(_get_duckdb_type(column.type)) for column in table.columns]
    names = [f"c{j}" for j in range(len(columns))]
    create_cells_table(database.from_arrow(pa.table(columns, names).__arrow_c_stream__()))
    metadata.header = table.column_names
    metadata.write_parquet = partial(_write_with_labels, root, parts)


def _read_parts(root: Path, parts: Sequence[Path]) -> Any:
    tables = []
    for part in parts:
        # In nanoseconds, the year 9999 of Spark's and Hive's timestamps would overflow.
        with pq.ParquetFile(part, coerce_int96_timestamp_unit="us") as file:
            table = file.read()
        for key, value in _parse_partition(root, part).items():
            if key not in table.column_names:
                table = table.append_column(key, pa.repeat(pa.scalar(value, "str"), len(table)))
        tables.append(table)
    return tables[0] if len(tables) == 1 else pa.concat_tables(tables, promote_options="permissive")


def _parse_partition(root: Path, part: Path) -> dict[str, str | None]:
    """Return the key=value directory names between `root` and `part`."""
    pairs = (name.split("=", 1) for name in part.relative_to(root).parent.parts if "=" in name)
    return {key: None if value == _NULL_PARTITION else unquote(value) for key, value in pairs}


def _get_extension_name(field: Any) -> str:
    """An extension type that no imported library has registered is in the field's metadata."""
    stored_name = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    return getattr(field.type, "extension_name", stored_name)


def _get_duckdb_type(arrow_type: Any, is_nested: bool = False) -> Any:
    """Return a type in which DuckDB can import the values without loss."""
    if isinstance(arrow_type, pa.BaseExtensionType) and arrow_type.extension_name != "arrow.uuid":
        return _get_duckdb_type(arrow_type.storage_type)
    if pa.types.is_float16(arrow_type):
        return pa.float32()
    if pa.types.is_duration(arrow_type) and not is_nested:
        return pa.int64()
    if pa.types.is_struct(arrow_type):
        return pa.struct(
            field.with_type(_get_duckdb_type(field.type, True)) for field in arrow_type
        )
    has_time_zone = pa.types.is_timestamp(arrow_type) and arrow_type.tz
    if has_time_zone or pa.types.is_decimal256(arrow_type) or pa.types.is_null(arrow_type):
        return pa.large_string()
    if isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        # DuckDB scans a column of fixed-size arrays far more slowly than one of lists.
        return pa.large_list(_get_duckdb_type(arrow_type.value_type, True))
    return arrow_type


def _write_with_labels(
    root: Path, parts: Sequence[Path], path: Path, label_name: str, labels: np.ndarray
) -> None:
    """The parts are read again, so that they use no memory during the fit."""
    table = _read_parts(root, parts)
    if len(table) != len(labels):
        raise ValueError(f"{root} changed during the run, so the labels no longer match its rows.")
    pq.write_table(table.append_column(label_name, pa.array(labels, mask=labels == NO_LABEL)), path)
