"""Per-cluster, per-column weighted medians, found by counting around pivots without sorting."""

from typing import NamedTuple

import numpy as np

from ...jit.decorators import jit_function, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel, get_thread_scratch
from ...jit.simd import (
    count_bits,
    get_lane_count,
    load8_masked,
    load_masked,
    load_vector,
    movemask,
    offset_pointer,
    prefetch_l2,
    reduce_max,
    reduce_min,
    reduce_sum,
    select_lanes,
    splat_scalar,
    store_vector,
)
from ...jit.threads import ParallelFor
from ...jit.vector import LANES, Pointer, maximum, minimum
from ...matrix import lengths_to_indptr
from ...points import Points
from ..distance.bounds import group_by_label
from ..distance.exact_distance import make_read_only
from ..distance.tile import transpose_rows

_PREFETCH_DISTANCE = 48  # rows


class MedianState(NamedTuple):
    members: np.ndarray  # row indices, grouped by label
    offsets: np.ndarray  # 0, then the end offset of each label's group
    centers: np.ndarray


@jit_function
def _count_around_pivot(
    column: Pointer, size: int, weights: np.ndarray, pivot: float
) -> tuple[int, int, float, float]:
    """Return the weights of the values `< pivot` and `<= pivot`, and the pivot's neighbors.

    The neighbors are the largest value below `pivot` and the smallest value above it.
    """
    weight_below = weight_up_to = 0
    predecessor = splat_scalar(pivot) - np.inf
    successor = splat_scalar(pivot) + np.inf
    for i in range(0, size, get_lane_count(column)):  # padding lanes hold NaN
        values = load_vector(column, i)
        weight_below += count_bits(movemask(values < pivot))
        weight_up_to += count_bits(movemask(values <= pivot))
        predecessor = select_lanes(values < pivot, maximum(values, predecessor), predecessor)
        successor = select_lanes(values > pivot, minimum(values, successor), successor)
    if weights.size:
        below_sums = up_to_sums = load8_masked(weights, 0, 0)
        for i in range(0, size, 8):
            value_vector = load8_masked(column, i, size - i)
            weight_vector = load8_masked(weights, i, size - i)
            below_sums += select_lanes(value_vector < pivot, weight_vector, 0)
            up_to_sums += select_lanes(value_vector <= pivot, weight_vector, 0)
        weight_below = reduce_sum(below_sums)
        weight_up_to = reduce_sum(up_to_sums)
    return weight_below, weight_up_to, reduce_max(predecessor), reduce_min(successor)


@jit_function
def _find_median(
    column: Pointer, size: int, weights: np.ndarray, total_weight: int, initial_guess: float
) -> float:
    """Find the median by the secant method from `initial_guess`, bracketed by data values."""
    minima = splat_scalar(column[0])
    maxima = splat_scalar(column[0])
    for i in range(0, size, get_lane_count(column)):
        minima = minimum(load_vector(column, i), minima)
        maxima = maximum(load_vector(column, i), maxima)
    low = np.float64(reduce_min(minima))
    high = np.float64(reduce_max(maxima))
    target = initial_guess
    last_value = np.nan
    last_excess = 0.0
    iteration = 0
    slope = (high / 4 - low / 4) / total_weight
    while True:
        if not low <= target <= high or iteration & 3 == 3:
            target = low / 2 + high / 2
        # The store rounds to the column's dtype. A pivot inside the bracket always narrows it.
        column[-1] = low if target < low else high if target > high else target
        pivot = column[-1]
        weight_below, weight_up_to, predecessor, successor = _count_around_pivot(
            column, size, weights, pivot
        )
        if 2 * weight_up_to == total_weight:
            return (
                np.float64(pivot if weight_up_to > weight_below else predecessor) / 2
                + np.float64(successor) / 2
            )
        if 2 * weight_below == total_weight:
            return np.float64(predecessor) / 2 + np.float64(pivot) / 2
        if 2 * weight_below < total_weight < 2 * weight_up_to:
            return pivot
        if 2 * weight_up_to < total_weight:
            value = low = np.float64(successor)
            excess = weight_up_to - total_weight / 2
        else:
            value = high = np.float64(predecessor)
            excess = weight_below - total_weight / 2
        if iteration and (abs(excess - last_excess) > 8 or excess * last_excess < 0):
            slope = (value - last_value) / (excess - last_excess)
        target = value if abs(excess) <= 1 else value - excess * slope
        last_value = value
        last_excess = excess
        iteration += 1


@jit_function
def _has_same_members(current: MedianState, previous: MedianState, c: int) -> bool:
    size = current.offsets[c + 1] - current.offsets[c]
    if size != previous.offsets[c + 1] - previous.offsets[c]:
        return False
    new_members = offset_pointer(current.members, current.offsets[c])
    old_members = offset_pointer(previous.members, previous.offsets[c])
    for i in range(0, size, LANES):
        if movemask(load_masked(new_members, i, size - i) != load_masked(old_members, i, size - i)):
            return False
    return True


@jit_kernel
def _compute_cluster_medians(
    work_range: WorkRange,
    values: np.ndarray,
    weights: np.ndarray,
    current: MedianState,
    previous: MedianState,
    scratch: np.ndarray,
) -> None:
    """A work item is one vector of columns of one cluster. `previous` is the last call's state."""
    if dispatch_parallel(work_range):
        return
    d = values.shape[1]
    lanes = get_lane_count(values)
    n_strips = (d + lanes - 1) // lanes
    columns = offset_pointer(get_thread_scratch(scratch, work_range), lanes)
    for item in range(work_range.start, work_range.stop):
        c = item // n_strips
        j = item % n_strips * lanes
        first = np.int64(current.offsets[c])
        size = current.offsets[c + 1] - first
        width = lanes if j + lanes < d else d - j
        if size and _has_same_members(current, previous, c):
            for f in range(j, j + width):
                current.centers[c, f] = previous.centers[c, f]
            continue
        stride = (size // lanes + 2 | 1) * lanes
        member_weights = weights[first : first + size]
        total_weight = 0 if weights.size else size
        for weight in member_weights:
            total_weight += weight
        for i in range(0, size, lanes):
            rows = offset_pointer(current.members, first + i)
            for lane in range(lanes):
                prefetch_l2(values, rows[_PREFETCH_DISTANCE + lane] * d + j)
                prefetch_l2(values, rows[_PREFETCH_DISTANCE + lane] * d + j + width - 1)
            transpose_rows(
                offset_pointer(values, j), d, rows, width, offset_pointer(columns, i), stride
            )
        for f in range(width if size else 0):
            column = offset_pointer(columns, f * stride)
            median = offset_pointer(current.centers, c * d + j + f)
            store_vector(column, size, splat_scalar(column[0]) * np.nan)
            median[0] = _find_median(
                column, size, member_weights, total_weight, np.float64(median[0])
            )


@jit_kernel
def _group_members(rows: np.ndarray, labels: np.ndarray, clusters: MedianState) -> None:
    ends = clusters.offsets
    members = offset_pointer(clusters.members, 0)
    group_by_label(
        offset_pointer(rows, 0),
        rows.size,
        offset_pointer(labels, 0),
        ends.size - 1,
        offset_pointer(ends, 1),
        members,
    )


class _PreviousCall:
    """Cached state for skipping clusters whose members are unchanged. It affects no result."""

    fixed_point_weights: np.ndarray | None = None
    clusters: MedianState | None = None


def _make_previous_call(X: Points, n_clusters: int, dtype: np.dtype) -> _PreviousCall:
    return _PreviousCall()


def compute_cluster_medians(
    X: Points, fixed_point_weights: np.ndarray | None, labels: np.ndarray, centers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    k = len(centers)
    members = np.zeros(X.n_samples + _PREFETCH_DISTANCE + LANES, np.int32)
    current = MedianState(members, np.zeros(k + 2, np.int32), centers.copy())
    _group_members(np.arange(X.n_samples, dtype=np.int32), labels, current)
    previous_call = X.get_cached(_make_previous_call, k, centers.dtype)
    previous = previous_call.clusters
    if previous is None or previous_call.fixed_point_weights is not fixed_point_weights:
        previous = current._replace(offsets=np.zeros_like(current.offsets))
    if fixed_point_weights is None:
        member_weights = np.empty(0, np.int64)
    else:
        member_weights = fixed_point_weights[members[: X.n_samples]]
    lanes = LANES * 4 // X.dtype.itemsize
    ends = current.offsets[: k + 1].astype(np.int64)
    n_strips = -(-X.n_features // lanes)
    parallel_for = ParallelFor(
        k * n_strips, X.n_samples / k * (2 + X.n_features / n_strips), chunks_per_thread=32
    )
    workspace_size = (min(X.n_features, lanes) + 1) * (int(np.diff(ends).max()) + 3 * lanes)
    # Limit the threads so that the scratch memory stays linear in the size of `X`.
    parallel_for.n_threads = min(
        parallel_for.n_threads, max(2, X.n_samples * X.n_features // workspace_size)
    )
    scratch = parallel_for.allocate_scratch(workspace_size, X.dtype)
    parallel_for.run_kernel(
        _compute_cluster_medians,
        make_read_only(X.matrix),
        member_weights,
        current,
        previous,
        scratch,
    )
    previous_call.fixed_point_weights = fixed_point_weights
    previous_call.clusters = current
    cumulative_weights = (
        ends if fixed_point_weights is None else lengths_to_indptr(np, member_weights)[ends]
    )
    return current.centers.copy(), np.diff(cumulative_weights)
