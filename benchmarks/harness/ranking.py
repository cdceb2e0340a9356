"""Builds the tables of the sweep, in ascending order of speedup."""

import math
from collections.abc import Sequence
from itertools import groupby

from benchmarks.harness.runner import TIMED_OUT
from benchmarks.harness.sweep import SweepRow
from benchmarks.harness.tables import Cell, Measurement, Table, make_column


def _get_sort_key(row: SweepRow) -> float:
    """Errors sort first, and rows without a baseline last."""
    if row.result.error:
        return -1.0
    return math.inf if math.isnan(row.speedup) else row.speedup


def _make_speedup_cell(row: SweepRow) -> Cell:
    if row.result.error:
        return row.result.error.partition(":")[0]
    if math.isnan(row.speedup):
        return Measurement(value=1e3 * row.result.seconds, format="milliseconds", unit="ms")
    if row.baseline_result.error == TIMED_OUT:
        return Measurement(value=row.speedup, is_lower_bound=True)
    return row.speedup


def make_interface_table(rows: Sequence[SweepRow]) -> Table:
    """The minimum speedup of each interface and size; without a baseline, the maximum time."""
    sizes = sorted({row.case.n_samples for row in rows})
    columns = [make_column(f"{size:,} rows", "speedup") for size in sizes]
    table = Table(columns=[make_column("Interface"), *columns], rows=[])
    groups = [list(group) for _, group in groupby(rows, lambda row: row.interface)]
    for group in sorted(groups, key=lambda group: min(map(_get_sort_key, group))):
        cells: dict[int, Cell] = {}
        for row in sorted(group, key=lambda row: (_get_sort_key(row), -row.result.seconds)):
            cells.setdefault(row.case.n_samples, _make_speedup_cell(row))
        table["rows"].append([f"`{group[0].interface}`", *map(cells.get, sizes)])
    return table


def make_slow_case_table(rows: Sequence[SweepRow], max_speedup: float) -> Table:
    """The cases with an error, or with a speedup below `max_speedup`."""
    columns = [
        make_column("Interface"),
        make_column("Case"),
        make_column("gpucluster ms", "milliseconds"),
        make_column("Fastest baseline"),
        make_column("Baseline ms", "milliseconds"),
        make_column("Ratio", "speedup"),
    ]
    cells: list[list[Cell]] = [
        [
            f"`{row.interface}`",
            str(row.case),
            row.result.error or 1e3 * row.result.seconds,
            row.baseline,
            1e3 * row.baseline_result.seconds,
            _make_speedup_cell(row),
        ]
        for row in sorted(rows, key=_get_sort_key)
        if _get_sort_key(row) < max_speedup
    ]
    return Table(columns=columns, rows=cells)
