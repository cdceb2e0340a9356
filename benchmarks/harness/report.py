"""Builds the tables of a suite, with each result beside its target."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

from benchmarks.harness.model import Result, Suite
from benchmarks.harness.runner import CaseResults
from benchmarks.harness.tables import (
    Cell,
    Column,
    Measurement,
    Table,
    make_column,
    render_header,
    render_row,
    render_summary,
    render_table,
)

SPEEDUP_COLUMN = "Ratio (target)"

_CENTER_COPIES = 8  # float64 copies of the centers that the memory limit allows


def compute_memory_limit(row: CaseResults) -> float:
    case = row.case
    if case.max_megabytes:
        return 1e6 * case.max_megabytes
    center_bytes = 8 * case.k * case.n_features
    return 1.5 * row.input_bytes + 64 * case.n_samples + _CENTER_COPIES * center_bytes


def compute_speedup(row: CaseResults) -> float | None:
    """Return the fastest valid baseline's time divided by gpucluster's."""
    result, *baselines = row.results
    times = [baseline.seconds for baseline in baselines if not baseline.error]
    return min(times) / result.seconds if times and not result.error else None


def _compare_with_minimum(value: float, minimum: float) -> Measurement:
    return Measurement(value=value, target=minimum, is_met=bool(value >= minimum))


def _compare_with_maximum(value: float, maximum: float) -> Measurement:
    return Measurement(value=value, target=maximum, is_met=bool(value <= maximum))


def _make_time_cell(result: Result, max_seconds: float | None = None) -> Cell:
    if result.error:
        return result.error
    milliseconds = 1e3 * result.seconds
    return _compare_with_maximum(milliseconds, 1e3 * max_seconds) if max_seconds else milliseconds


def _make_columns(suite: Suite) -> list[Column]:
    columns = [make_column("Case")]
    for implementation in suite.implementations:
        columns.append(make_column(f"{implementation.name} ms", "milliseconds"))
    if len(suite.implementations) > 1:
        columns.append(make_column(SPEEDUP_COLUMN, ".2f", ".2g"))
    if suite.max_cost_ratio:
        columns.append(make_column("Inertia ratio (limit)", ".4f", "g"))
    has_limit = suite.limits_memory or any(case.max_megabytes for case in suite.cases)
    return [*columns, make_column("Peak MB (limit)" if has_limit else "Peak MB", ",.1f")]


def _make_cells(suite: Suite, row: CaseResults) -> list[Cell]:
    case = row.case
    result, *baselines = row.results
    cells = [str(case), _make_time_cell(result, case.max_seconds), *map(_make_time_cell, baselines)]
    if baselines:
        speedup = compute_speedup(row)
        has_target = speedup and case.target_speedup
        cells.append(_compare_with_minimum(speedup, case.target_speedup) if has_target else speedup)
    if suite.max_cost_ratio:
        if result.error or baselines[0].error:
            cells.append(None)
        else:
            cost_ratio = result.cost / baselines[0].cost
            cells.append(_compare_with_maximum(cost_ratio, suite.max_cost_ratio))
    if result.peak_bytes is None:
        return [*cells, None]
    megabytes = result.peak_bytes / 1e6
    if suite.limits_memory or case.max_megabytes:
        return [*cells, _compare_with_maximum(megabytes, compute_memory_limit(row) / 1e6)]
    return [*cells, megabytes]


def make_tables(suite: Suite, rows: Sequence[CaseResults]) -> dict[str, Table]:
    """Return the suite's table under its name, and any kernel profiles under `NAME-profile`."""
    table = Table(columns=_make_columns(suite), rows=[_make_cells(suite, row) for row in rows])
    speedups = [speedup for row in rows if (speedup := compute_speedup(row))]
    if suite.target_mean_speedup and speedups:
        mean = statistics.geometric_mean(speedups)
        table["mean_speedup"] = _compare_with_minimum(mean, suite.target_mean_speedup)
    if suite.max_growth and len(rows) > 1:
        first = rows[0].results[0]
        last = rows[-1].results[0]
        max_time_growth, max_memory_growth = suite.max_growth
        if first.peak_bytes and last.peak_bytes:
            time_growth = last.seconds / first.seconds
            memory_growth = last.peak_bytes / first.peak_bytes
            table["time_growth"] = _compare_with_maximum(time_growth, max_time_growth)
            table["memory_growth"] = _compare_with_maximum(memory_growth, max_memory_growth)
    tables = {suite.name: table}
    profiles: list[list[Cell]] = [
        [str(row.case), profile] for row in rows if (profile := row.results[0].kernel_profile)
    ]
    if profiles:
        columns = [make_column("Case"), make_column("Host share; ms by kernel (launches)")]
        tables[f"{suite.name}-profile"] = Table(columns=columns, rows=profiles)
    return tables


def print_report(suite: Suite, rows: Iterable[CaseResults]) -> Iterator[list[CaseResults]]:
    """Print each row as it arrives, and yield the rows so far."""
    print(f"\n### {suite.title}\n", flush=True)
    columns = _make_columns(suite)
    completed: list[CaseResults] = []
    for row in rows:
        if not completed:
            print(render_header(columns))
        print(render_row(_make_cells(suite, row), columns), flush=True)
        completed.append(row)
        yield completed
    table, *profile_tables = make_tables(suite, completed).values()
    for profile_table in profile_tables:
        print(f"\n{render_table(profile_table)}", flush=True)
    for paragraph in render_summary(table):
        print(paragraph, flush=True)
