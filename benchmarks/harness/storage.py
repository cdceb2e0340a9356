"""Stores result tables as JSON, and generates the tables of the docs from them.

A file holds `{"runs": [{"environment": {...}, "tables": {NAME: Table}}]}`.
"""

import argparse
import json
import os
import platform
import re
import subprocess
from contextlib import suppress
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.harness.tables import Table, render_table

ROOT = Path(__file__).resolve().parents[2]
RESULT_DIRECTORY = ROOT / "benchmarks" / "results"

_PACKAGES = re.compile(
    r"numpy|scipy|numba|scikit-learn.*|faiss.*|dbscan|fast.?hdbscan|fastcluster|quitefastmst|pyamg"
    r"|dask|dask.ml|pillow|cupy.*|torch|triton|flashlib|flash.kmeans|cuhc",
    re.IGNORECASE,
)
_TABLE_BLOCK = re.compile(r"^(<!-- results: (\S+) (\S+) -->\n).*?^(<!-- end -->)", re.M | re.S)
_ROW_DEPTH = 6  # the nesting depth of a table row in a file


def parse_json_path(text: str) -> Path:
    """The argparse type of `--json`. It rejects an unusable path before anything is measured."""
    path = Path(text)
    if not path.resolve().parent.is_dir():
        raise argparse.ArgumentTypeError(f"the directory of {path} does not exist")
    try:
        if path.exists():
            load_tables(path)
    except (OSError, ValueError, LookupError, TypeError):
        raise argparse.ArgumentTypeError(f"{path} exists, but is not a results file") from None
    return path


def _read_command_output(*command: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        output = subprocess.check_output(command, cwd=ROOT, stderr=subprocess.DEVNULL, timeout=20)
        return output.decode().strip()
    return None


def _get_cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()


def describe_environment(is_smoke: bool) -> dict[str, Any]:
    """The hardware, versions and commit of this run. An unavailable value is `None`."""
    versions = {
        name: package.version
        for package in metadata.distributions()
        if _PACKAGES.fullmatch(name := package.name or "")
    }
    gpu_query = "--query-gpu=name,memory.total,driver_version"
    return {
        "date": date.today().isoformat(),
        "commit": _read_command_output("git", "describe", "--always", "--dirty", "--exclude=*"),
        "is_smoke": is_smoke,
        "cpu": _get_cpu_name(),
        "core_count": os.cpu_count(),
        "gpu": _read_command_output("nvidia-smi", gpu_query, "--format=csv,noheader"),
        "system": platform.system(),
        "versions": {"python": platform.python_version(), **dict(sorted(versions.items()))},
    }


def _serialize_json(value: Any, depth: int = 0) -> str:
    """Indented JSON with one table row per line."""
    if depth == _ROW_DEPTH or not value or not isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, dict):
        items = [f"{json.dumps(key)}: {_serialize_json(value[key], depth + 1)}" for key in value]
    else:
        items = [_serialize_json(item, depth + 1) for item in value]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    indent = "\n" + "  " * depth
    return opening + ",".join(f"{indent}  {item}" for item in items) + indent + closing


def load_runs(path: Path) -> list[dict[str, Any]]:
    return json.loads(path.read_text("utf-8"))["runs"]


def load_tables(path: Path) -> dict[str, Table]:
    return {name: table for run in load_runs(path) for name, table in run["tables"].items()}


def _write_text(path: Path, text: str) -> None:
    from gpucluster.files import write_atomically

    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def save_tables(path: Path, environment: dict[str, Any], tables: dict[str, Table]) -> None:
    """Replace the tables of the same names in `path`. Other tables keep their environment."""
    runs = load_runs(path) if path.exists() else []
    if all(run["environment"] != environment for run in runs):
        runs.append({"environment": environment, "tables": {}})
    for run in runs:
        if run["environment"] == environment:
            run["tables"].update(tables)
        else:
            run["tables"] = {name: old for name, old in run["tables"].items() if name not in tables}
    _write_text(path, _serialize_json({"runs": [run for run in runs if run["tables"]]}) + "\n")


def render_page(text: str, result_directory: Path = RESULT_DIRECTORY) -> str:
    """Regenerate each block from `<!-- results: FILE TABLE -->` to `<!-- end -->`."""

    def render_block(match: re.Match[str]) -> str:
        opening, file_name, table_name, closing = match.groups()
        tables = load_tables(result_directory / file_name)
        if table_name not in tables:
            raise ValueError(f"{file_name} has no table {table_name!r}; it has {sorted(tables)}.")
        return f"{opening}\n{render_table(tables[table_name])}\n\n{closing}"

    return _TABLE_BLOCK.sub(render_block, text)


def list_pages() -> list[Path]:
    return sorted((ROOT / "docs").rglob("*.md"))


def update_pages() -> None:
    for page in list_pages():
        text = page.read_text("utf-8")
        if (rendered := render_page(text)) != text:
            _write_text(page, rendered)
