"""The DuckDB connection, restricted to local files, and SQL helpers for writing tables."""

import csv
import glob
import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from .table import NO_LABEL

LABEL_SQL = f"nullif(label, {NO_LABEL})"

_FORMULA_PATTERN = "^(=.|[-+@].*[(|!])"


class Dialect(NamedTuple):
    separator: str = ","
    line_end: str = "\n"
    has_bom: bool = False


@contextmanager
def connect_database(temporary_directory: Path) -> Iterator[Any]:
    import duckdb

    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "temp_directory": str(temporary_directory / "spilled"),
    }
    with closing(duckdb.connect(config=settings)) as database:
        database.execute("SET enable_progress_bar = false")
        yield database


def quote_sql_string(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def escape_path(path: Path) -> str:
    """Return a path that DuckDB interprets as neither a glob pattern nor a URL."""
    return glob.escape(os.path.abspath(path))


def get_error_message(error: Exception) -> str:
    """Return the first line of the message, without DuckDB's error class and SQL hints."""
    line = str(error).strip().partition("\n")[0]
    return re.sub(r"^[A-Za-z ]+ Error: | in file \"[^\"]*\"", "", line)


@contextmanager
def translate_errors(context: str) -> Iterator[None]:
    """Raise the errors of DuckDB and PyArrow as `ValueError`, prefixed with `context`."""
    try:
        yield
    except Exception as error:
        library = type(error).__module__.lstrip("_").partition(".")[0]
        if library not in ("duckdb", "pyarrow") or type(error).__name__ == "InterruptException":
            raise
        raise ValueError(f"{context}: {get_error_message(error)}") from error


def create_cells_table(relation: Any, templates: Sequence[str] | None = None) -> None:
    """Store `relation` as the table `cells`. Each of the `templates` converts the column `{}`."""
    templates = templates or ["{}"] * len(relation.columns)
    columns = (f"{template.format(f'#{j + 1}')} AS c{j}" for j, template in enumerate(templates))
    relation.project(", ".join(columns)).create("cells")


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if re.match(_FORMULA_PATTERN, text) else text


def make_escape_formula_sql(column: str) -> str:
    """Return SQL that applies `escape_formula` to each cell of `column`."""
    text = f"{column}::VARCHAR"
    return f"if(regexp_matches({text}, '{_FORMULA_PATTERN}'), '''' || {text}, {text})"


def write_table(
    database: Any,
    columns: Sequence[str],
    source: str,
    header: Sequence[str],
    path: Path,
    suffix: str,
    dialect: Dialect,
) -> None:
    """Write the SQL expressions `columns` of `source` under the names in `header`."""
    import duckdb

    if suffix == ".parquet":
        names = ('"' + name.replace('"', '""').replace("\0", " ") + '"' for name in header)
        columns = [f"{column} AS {name}" for column, name in zip(columns, names, strict=True)]
        settings = "FORMAT parquet"
        values = []
    else:
        separator = dialect.separator if dialect.separator in ",;|" else ","
        separator = "\t" if suffix.startswith(".tsv") else separator
        # DuckDB's own header would rename empty and repeated names.
        first_line = io.StringIO(newline="")
        first_line.write("\ufeff" * dialect.has_bom)
        csv.writer(first_line, delimiter=separator, lineterminator=dialect.line_end).writerow(
            header
        )
        settings = (
            f"FORMAT csv, COMPRESSION {'gzip' if suffix.endswith('.gz') else 'none'}, "
            "HEADER false, PREFIX $2, DELIMITER $3, NEW_LINE $4, SUFFIX $4"
        )
        values = [first_line.getvalue(), separator, dialect.line_end]
    query = f"SELECT {', '.join(columns)} FROM {source}"
    try:
        database.execute(
            f"COPY ({query}) TO $1 ({settings}, USE_TMP_FILE false)",
            [os.path.abspath(path), *values],
        )
    except duckdb.IOException as error:
        raise OSError(f"cannot write the table: {get_error_message(error)}") from None
