"""Error bounds of approximate distances, and the update of Hamerly bounds between Lloyd steps."""

import math

import numpy as np

from ...jit.decorators import jit_function, jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import (
    append_lane_indices,
    gather_from_table,
    load_vector,
    movemask,
    offset_pointer,
    store_vector,
)
from ...jit.threads import ParallelFor
from ...jit.vector import LANES, Pointer, Vec, maximum, minimum
from ...packing import ErrorBounds
from ...points import Points
from ...protocols.distance import HamerlyBounds
from .exact_distance import RowView, compute_rdist_vectorized, get_row_view, is_squared_metric

ROUND_UP = np.float32(1 + 2.0**-22)
ROUND_DOWN = np.float32(1 - 2.0**-22)
"""Factors that compensate for a few float32 roundings, for upper and for lower bounds."""

CENTER_SHIFT, NEIGHBOR_RADIUS, NEIGHBOR_SHIFT = range(3)
"""Rows of a `shifts` table, which has one column for each center.

They hold the center's own shift, its neighbor radius, and the largest shift of any other center
within that radius.
"""

EMPTY_SHIFTS = np.empty((0, 0), np.float32)


@jit_inline
def bound_packing_error(
    norm: Vec, distance: Vec, max_error: float, error_bounds: ErrorBounds
) -> Vec:
    """Bound the packing error of any row within `distance` of a packed row with this `norm`."""
    return minimum(
        (norm + distance) * error_bounds.rounding_error + error_bounds.absolute_error, max_error
    )


@jit_inline
def bound_approx_distance(
    distance: Vec, norm: Vec, is_squared: bool, error_bounds: ErrorBounds
) -> Vec:
    """Bound the approximate distance of two packed rows that are at most `distance` apart."""
    rdist = distance * distance if is_squared else distance
    return rdist * error_bounds.relative_factor + norm * norm * error_bounds.norm_term


@jit_kernel
def _compute_center_shifts(
    work_range: WorkRange,
    centers: RowView,
    previous: RowView,
    rdist_to_packed_scale: float,
    shifts: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    for c in range(work_range.start, work_range.stop):
        rdist = compute_rdist_vectorized(centers, c, previous, c)
        distance = math.sqrt(rdist) if is_squared_metric(centers.code) else rdist
        offset_pointer(shifts, c)[0] = distance * rdist_to_packed_scale * (1 + 2.0**-20) + 2.0**-100


def compute_center_shifts(
    X: Points, Y: Points, previous: Points | None, n_table_rows: int = 1
) -> np.ndarray:
    """Return a `shifts` table whose first row bounds each center's shift, in packed units."""
    if previous is None:
        return EMPTY_SHIFTS
    shifts = np.zeros((n_table_rows, -(-Y.n_samples // 32) * 32), np.float32)
    row_views = get_row_view(Y, X.scale), get_row_view(previous, X.scale)
    ParallelFor(Y.n_samples, 5 + 0.2 * Y.n_features).run_kernel(
        _compute_center_shifts, *row_views, X.packing.packing_scale / X.scale, shifts
    )
    return shifts


@jit_inline
def find_strided_max(values: Pointer, count: int, stride: int) -> np.float32:
    max_value = np.float32(0)
    for i in range(count):
        max_value = values[i * stride] if values[i * stride] > max_value else max_value
    return max_value


@jit_function
def select_active_rows(
    bounds: HamerlyBounds, shifts: np.ndarray, start: int, stop: int, rows: Pointer
) -> int:
    """Loosen `bounds` by `shifts`, and find the rows whose label may have changed.

    Writes their indices to `rows` and returns their count.
    """
    labels = offset_pointer(bounds.labels, 0)
    upper = offset_pointer(bounds.upper, 0)
    lower = offset_pointer(bounds.lower, 0)
    table_size = shifts.shape[1]
    count = 0
    vector_stop = stop - (stop - start) % LANES if table_size else start
    max_shift = find_strided_max(offset_pointer(shifts, 0), table_size, 1)
    for i in range(start, vector_stop, LANES):
        new_upper = (
            load_vector(upper, i) + gather_from_table(shifts, table_size, offset_pointer(labels, i))
        ) * ROUND_UP
        new_lower = load_vector(lower, i) - max_shift
        if shifts.shape[0] > NEIGHBOR_SHIFT:
            neighbor_bound = load_vector(lower, i) - gather_from_table(
                offset_pointer(shifts, NEIGHBOR_SHIFT * table_size),
                table_size,
                offset_pointer(labels, i),
            )
            outside_bound = (
                gather_from_table(
                    offset_pointer(shifts, NEIGHBOR_RADIUS * table_size),
                    table_size,
                    offset_pointer(labels, i),
                )
                - new_upper
            )
            new_lower = maximum(minimum(neighbor_bound, outside_bound), new_lower)
        new_lower *= ROUND_DOWN
        store_vector(upper, i, new_upper)
        store_vector(lower, i, new_lower)
        count = append_lane_indices(rows, count, i, ~movemask(new_upper < new_lower))
    for i in range(vector_stop, stop):
        upper[i] = (upper[i] + max_shift) * ROUND_UP
        rows[count] = i
        count += 1
    return count


@jit_inline
def group_by_label(
    rows: Pointer, count: int, labels: Pointer, k: int, ends: Pointer, grouped: Pointer
) -> None:
    """Stable counting sort of `rows` into `grouped`. `ends` receives each label's end offset."""
    for c in range(k):
        ends[c] = 0
    for i in range(count):
        ends[labels[rows[i]]] += 1
    total = 0
    for c in range(k):
        ends[c], total = total, total + ends[c]
    for i in range(count):
        c = labels[rows[i]]
        grouped[ends[c]] = rows[i]
        ends[c] += 1
