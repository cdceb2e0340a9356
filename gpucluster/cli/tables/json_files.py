"""JSON Lines, or a JSON array of records, as a table."""

import argparse
import shutil
from pathlib import Path
from typing import Any

from .cell_table import CellTable, FileMetadata
from .database import create_cells_table, escape_path
from .text_files import open_text

# DuckDB would reformat strings that look like dates, and drop keys that its sample lacks.
_READ_JSON_SQL = """FROM read_json(
    ?, sample_size = -1, dateformat = 'none', timestampformat = 'none', hive_partitioning = false,
    field_appearance_threshold = 0, map_inference_threshold = -1)"""
_TEXT_CONVERSIONS = {
    "JSON": "{} ->> '$'",  # values of several types
    **dict.fromkeys(("UUID", "TIME", "HUGEINT", "INT128", '"NULL"'), "{}::VARCHAR"),
}


def read_json(
    path: Path, source: str, options: argparse.Namespace, database: Any, temporary_directory: Path
) -> CellTable:
    copy_path = temporary_directory / "records.json"
    with (
        open_text(path, source, options.encoding) as file,
        copy_path.open("w", encoding="utf-8", newline="") as copy,
    ):
        shutil.copyfileobj(file, copy, 2**20)
    relation = database.sql(_READ_JSON_SQL, params=[escape_path(copy_path)])
    create_cells_table(
        relation, [_TEXT_CONVERSIONS.get(str(sql_type), "{}") for sql_type in relation.types]
    )
    metadata = FileMetadata(source, relation.columns, lambda row: f"record {row + 1}")
    return CellTable(database, metadata, options)
