"""A Parquet file, or a directory of Parquet parts, as a table."""

import argparse
import re
from pathlib import Path
from typing import Any

from .cell_table import CellTable, FileMetadata
from .database import create_cells_table, escape_path

PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")

_MAX_DUCKDB_PRECISION = 38


def read_parquet(
    path: Path, source: str, options: argparse.Namespace, database: Any, _: Path
) -> CellTable:
    """Read with DuckDB, unless the file has types or metadata that only Arrow preserves."""
    metadata = FileMetadata(source, None, lambda row: f"row {row + 1}")
    if path.is_dir() or _needs_arrow(database, path):
        from .arrow_tables import load_parts  # slow to import

        load_parts(database, path, _list_parts(path) if path.is_dir() else [path], metadata)
    else:
        relation = database.read_parquet(escape_path(path), hive_partitioning=False)
        metadata.header = relation.columns
        create_cells_table(relation)
    return CellTable(database, metadata, options)


def _needs_arrow(database: Any, path: Path) -> bool:
    query = f"""
        SELECT 1 FROM parquet_kv_metadata($1) WHERE key IN ('ARROW:schema', 'pandas')
        UNION ALL SELECT 1 FROM parquet_schema($1) WHERE precision > {_MAX_DUCKDB_PRECISION}"""
    return bool(database.execute(query, [escape_path(path)]).fetchall())


def _list_parts(directory: Path) -> list[Path]:
    """List the parts in natural order (part.2 before part.10), without hidden and marker files."""
    if (directory / "_delta_log").exists():
        raise ValueError(
            f"{directory} is a Delta Lake table, whose parts may include deleted rows. Export it "
            "to Parquet."
        )
    parts = [
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in PARQUET_SUFFIXES
        and path.is_file()
        and not any(re.match(r"[._][^=]*$", name) for name in path.relative_to(directory).parts)
    ]
    if not parts:
        raise ValueError(f"cannot read {directory}: it is a directory without .parquet files.")
    return sorted(parts, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))
