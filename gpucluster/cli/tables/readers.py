"""Selection of the reader for an input path."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from .array_table import read_arrays
from .cell_table import CellTable
from .database import connect_database, translate_errors
from .parquet_files import PARQUET_SUFFIXES, read_parquet
from .table import Table

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
STANDARD_INPUT = "-"

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SUFFIX_BY_MAGIC = {b"PAR1": ".parquet", b"\x93NUMPY": ".npy", b"\x1f\x8b": ".gz", b"{": ".jsonl"}


@contextmanager
def open_table(options: argparse.Namespace) -> Iterator[Table]:
    """Open `options.file` as a table, in the format of its suffix; CSV by default."""
    with ExitStack() as stack:
        temporary_directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="gpucluster-"))
        )
        is_piped = options.file == STANDARD_INPUT
        path = _copy_standard_input(temporary_directory) if is_piped else Path(options.file)
        source = "standard input" if is_piped else str(path)
        if not path.exists():
            raise OSError(f"cannot read {path}: no such file.")
        suffix = ".parquet" if path.is_dir() else path.suffix.lower()
        for flag, suffixes in ("sheet", WORKBOOK_SUFFIXES), ("array", (".npz",)):
            if getattr(options, flag) is not None and suffix not in suffixes:
                raise ValueError(f"--{flag} is for {suffixes[0]} files; got {source}.")
        stack.enter_context(translate_errors(f"cannot process {source}"))
        if suffix in (".npy", ".npz"):
            table = read_arrays(path, source, options, temporary_directory)
        else:
            format_name, read_table = _select_reader(path, suffix)
            database = stack.enter_context(connect_database(temporary_directory))
            with translate_errors(f"cannot read {source} as {format_name}"):
                table = read_table(path, source, options, database, temporary_directory)
        if not table.n_samples:
            raise ValueError(f"{table.source} has no rows of data. {table.hint}")
        yield table


def _copy_standard_input(temporary_directory: Path) -> Path:
    """Copy standard input to a file whose suffix is inferred from its magic bytes."""
    magic = sys.stdin.buffer.read(8)
    suffix = next((_SUFFIX_BY_MAGIC[key] for key in _SUFFIX_BY_MAGIC if magic.startswith(key)), "")
    path = temporary_directory / f"input{suffix}"
    with path.open("wb") as copy:
        copy.write(magic)
        shutil.copyfileobj(sys.stdin.buffer, copy, 2**20)
    return path


def _select_reader(
    path: Path, suffix: str
) -> tuple[str, Callable[[Path, str, argparse.Namespace, Any, Path], CellTable]]:
    """Return the format's name and reader. A format's library is imported only on demand."""
    if suffix in PARQUET_SUFFIXES:
        return "Parquet", read_parquet
    if suffix in WORKBOOK_SUFFIXES:
        from .workbooks import read_workbook

        return "a workbook", read_workbook
    if path.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES):
        from .json_files import read_json

        return "JSON", read_json
    from .text_files import read_text

    return "a table", read_text
