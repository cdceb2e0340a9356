"""Exact cluster sums, updated incrementally from the rows whose label changed.

protocols/fixed_point.py describes the fixed-point accumulators.
"""

from typing import Any

import numpy as np

from ...jit.decorators import jit_inline, jit_kernel, jit_overload
from ...jit.scheduler import WorkRange, dispatch_parallel, get_thread_scratch
from ...jit.simd import (
    LANE_INDICES,
    allocate_on_stack,
    append_lane_indices,
    bitcast_int,
    convert_lanes,
    get_element_type,
    load8,
    load8_masked,
    load_vector,
    movemask,
    offset_pointer,
    prefetch_l1,
    reduce_sum,
    select_lanes,
    splat8,
    store_vector,
)
from ...jit.threads import ParallelFor, allocate_aligned
from ...jit.vector import LANES, Pointer, Vec
from ...points import Points
from ...protocols.fixed_point import FixedPointSums
from ..distance.exact_distance import RowView, get_row_factor, get_row_view, make_read_only
from ..distance.sparse_index import SparseRowView, get_sparse_row_view

_ROUNDING_BIAS = 1.5 * 2.0**52
_EMPTY_LIMBS = np.empty((0, 0), np.int64)
_CHUNK_ROWS = 8192  # rows scanned at a time for label changes


def _move_dense_row(X, row, prefetch_row, weight, sums, source, target, removes, adds):  # type: ignore[no-untyped-def]
    d = X.values.shape[1]
    _, n_limbs, n_padded = sums.limbs.shape
    x = offset_pointer(X.values, row * d)
    factor = get_row_factor(X, row)
    for j in range(0, n_padded, 8):
        prefetch_l1(X.values, prefetch_row * d + (j if j + 8 <= d else d - 1))
        if j + 8 <= d:
            remainder = load8(x, j) * factor * weight
        else:
            prefetch_l1(X.values, prefetch_row * d + j)
            is_weight_lane = load8(LANE_INDICES, 0) == d - j
            remainder = (
                select_lanes(is_weight_lane, sums.weight_scale, load8_masked(x, j, d - j) * factor)
                * weight
            )
        for limb in range(n_limbs - 1, -1, -1):
            rounding_bias = offset_pointer(sums.limb_units, limb)[0] * _ROUNDING_BIAS
            shifted = remainder + rounding_bias
            digits = bitcast_int(shifted) - bitcast_int(rounding_bias)
            offset = limb * n_padded + j
            remainder -= shifted - rounding_bias
            if removes:
                store_vector(source, offset, load8(source, offset) - digits)
            if adds:
                store_vector(target, offset, load8(target, offset) + digits)


def _move_sparse_row(X, row, prefetch_row, weight, sums, source, target, removes, adds):  # type: ignore[no-untyped-def]
    _, n_limbs, n_padded = sums.limbs.shape
    factor = get_row_factor(X, row)
    stop = X.indptr[row + 1]
    for entry in range(X.indptr[row], stop + 1):
        column = offset_pointer(X.indices, entry)[0] if entry < stop else X.n_features
        remainder = (
            offset_pointer(X.values, entry)[0] * factor if entry < stop else sums.weight_scale
        ) * weight
        for limb in range(n_limbs - 1, -1, -1):
            rounding_bias = offset_pointer(sums.limb_units, limb)[0] * _ROUNDING_BIAS
            shifted = remainder + rounding_bias
            digit = bitcast_int(shifted) - bitcast_int(rounding_bias)
            remainder -= shifted - rounding_bias
            if removes:
                source[limb * n_padded + column] -= digit
            if adds:
                target[limb * n_padded + column] += digit


def _move_row(*args: Any) -> Any:
    """Subtract a row from accumulator `source` if `removes`, and add it to `target` if `adds`."""


@jit_overload(_move_row)
def _overload_move_row(X, row, prefetch_row, weight, sums, source, target, removes, adds):  # type: ignore[no-untyped-def]
    return _move_dense_row if X.instance_class is RowView else _move_sparse_row


@jit_kernel
def _update_cluster_sums(
    work_range: WorkRange,
    X: RowView | SparseRowView,
    weights: np.ndarray,
    labels: np.ndarray,
    summed_labels: np.ndarray,
    sums: FixedPointSums,
    thread_limbs: np.ndarray,
    int_scratch: np.ndarray,
) -> None:
    """Move the rows whose label differs from `summed_labels` between the accumulators.

    With nonempty `thread_limbs` (one accumulator set per thread), work items are rows and
    `summed_labels` is updated. Otherwise work items are clusters, and the caller updates it.
    """
    if dispatch_parallel(work_range):
        return
    k, n_limbs, n_padded = sums.limbs.shape
    start = 0
    stop = labels.size
    low = work_range.start
    high = work_range.stop
    accumulators = offset_pointer(sums.limbs, 0)
    if thread_limbs.size:
        start = low
        stop = high
        low = 0
        high = k
        accumulators = get_thread_scratch(thread_limbs, work_range)
    new_labels = offset_pointer(labels, 0)
    old_labels = offset_pointer(summed_labels, 0)
    changed = offset_pointer(sums.changed, 0)
    rows = get_thread_scratch(int_scratch, work_range)
    prefetch_distance = 2 + 256 // n_padded  # in moved rows
    for first in range(start, stop, _CHUNK_ROWS):
        count = 0
        end = first + _CHUNK_ROWS if first + _CHUNK_ROWS < stop else stop
        vector_stop = end - (end - first) % LANES
        for i in range(first, vector_stop, LANES):
            new_label = load_vector(new_labels, i)
            old_label = load_vector(old_labels, i)
            in_range = (new_label > low - 1) & (new_label < high) | (old_label > low - 1) & (
                old_label < high
            )
            count = append_lane_indices(
                rows, count, i, movemask(in_range & (new_label != old_label))
            )
        for i in range(vector_stop, end):
            rows[count] = i
            count += new_labels[i] != old_labels[i]
        for i in range(count):
            row = np.int64(rows[i])
            prefetch_row = np.int64(
                rows[i + prefetch_distance if i + prefetch_distance < count else i]
            )
            removes = low <= old_labels[row] < high
            adds = low <= new_labels[row] < high
            # Test before writing: these cache lines are shared between threads.
            if removes and not changed[old_labels[row]]:
                changed[old_labels[row]] = 1
            if adds and not changed[new_labels[row]]:
                changed[new_labels[row]] = 1
            source = offset_pointer(accumulators, old_labels[row] * n_limbs * n_padded)
            target = offset_pointer(accumulators, new_labels[row] * n_limbs * n_padded)
            weight = offset_pointer(weights, row)[0] if weights.size else 1.0
            _move_row(X, row, prefetch_row, weight, sums, source, target, removes, adds)
            if thread_limbs.size:
                old_labels[row] = new_labels[row]


def update_cluster_sums(
    X: Points,
    weights: np.ndarray,
    labels: np.ndarray,
    summed_labels: np.ndarray,
    sums: FixedPointSums,
) -> None:
    k, n_limbs, _ = sums.limbs.shape
    size = sums.limbs.size
    rows = (get_sparse_row_view if X.is_sparse else get_row_view)(X, X.scale)
    ns_per_move = n_limbs * (3.0 * X.values_per_row if X.is_sparse else 1 + 0.1 * X.n_features)
    # Assume that one row in eight changes its label, except in the first step.
    ns_per_row = 0.2 + (ns_per_move if summed_labels[0] < 0 else ns_per_move / 8)
    parallel_for = ParallelFor(X.n_samples, ns_per_row, alignment=LANES)
    thread_limbs = _EMPTY_LIMBS
    if parallel_for.n_threads > 1 and size * parallel_for.n_threads <= min(
        X.n_samples * ns_per_row, max(X.n_samples, 2**16)
    ):
        thread_limbs = allocate_aligned(parallel_for.n_threads * size, np.int64).reshape(-1, size)
        thread_limbs.fill(0)
    else:
        parallel_for = ParallelFor(k, X.n_samples * ns_per_row / k, chunks_per_thread=1)
    int_scratch = parallel_for.allocate_scratch(_CHUNK_ROWS + LANES, np.int32)
    parallel_for.run_kernel(
        _update_cluster_sums, rows, weights, labels, summed_labels, sums, thread_limbs, int_scratch
    )
    if thread_limbs.size:
        np.add(sums.limbs, np.add.reduce(thread_limbs).reshape(sums.limbs.shape), out=sums.limbs)
    else:
        summed_labels[:] = labels


@jit_inline
def _round_to_float64(accumulators: Pointer, sums: FixedPointSums) -> Vec:
    """Round eight fixed-point sums correctly to float64. Carries are propagated in place."""
    _, n_limbs, n_padded = sums.limbs.shape
    limb_bits = sums.limb_bits
    high = load8(accumulators, 0)
    for limb in range(1, n_limbs):
        store_vector(accumulators, (limb - 1) * n_padded, high & ((1 << limb_bits) - 1))
        high = load8(accumulators, limb * n_padded) + (high >> limb_bits)
    store_vector(accumulators, (n_limbs - 1) * n_padded, high)
    # Keep the two leading limbs. Lower limbs can only break a rounding tie, so they set a sticky
    # bit.
    low = load8(accumulators, (n_limbs - 2) * n_padded)
    unit = splat8(sums.limb_units[n_limbs - 2])
    for limb in range(n_limbs - 3, -1, -1):
        digit = load8(accumulators, limb * n_padded)
        max_high = 1 << (58 - limb_bits)
        fits = (high < max_high) & (high > -max_high)
        high = select_lanes(fits, (high << limb_bits) + low, high)
        low = select_lanes(fits, digit, select_lanes(digit != 0, low | 1, low))
        unit = select_lanes(fits, sums.limb_units[limb], unit)
    is_exact = (high < 1 << 53) & (high > -(1 << 53))
    small = convert_lanes(high, np.float64) * np.float64(1 << limb_bits) + convert_lanes(
        low, np.float64
    )
    large = (high << 2) | (low >> (limb_bits - 2))
    large = select_lanes((low & ((1 << (limb_bits - 2)) - 1)) != 0, large | 1, large)
    return (
        select_lanes(
            is_exact, small, convert_lanes(large, np.float64) * np.float64(1 << (limb_bits - 2))
        )
        * unit
    )


@jit_kernel
def _compute_cluster_means(
    work_range: WorkRange,
    sums: FixedPointSums,
    scale: float,
    prior_weights: np.ndarray,
    centers: np.ndarray,
    out: np.ndarray,
    iteration_stats: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    k, d = centers.shape
    _, n_limbs, n_padded = sums.limbs.shape
    lane_buffer = allocate_on_stack(np.float64)
    inverse_scale = 1 / scale
    for c in range(work_range.start, work_range.stop):
        accumulators = offset_pointer(sums.limbs, c * n_limbs * n_padded)
        old_center = offset_pointer(centers, c * d)
        new_center = offset_pointer(out, c * d)
        cluster_weight = 0.0
        squared_shift = splat8(0.0)
        prior_weight = prior_weights[c] if prior_weights.size else 0.0
        # Iterate in reverse, because the cluster weight is in the last group of eight.
        for j in range(n_padded - 8 if sums.changed[c] else -8, -8, -8):
            total = splat8(0.0)
            nonzero_bits = load8(accumulators, j)
            for limb in range(1, n_limbs):
                nonzero_bits = nonzero_bits | load8(accumulators, limb * n_padded + j)
            if movemask(nonzero_bits != 0):  # a batch of sparse rows leaves most sums empty
                total = _round_to_float64(offset_pointer(accumulators, j), sums)
                for limb in range(n_limbs if prior_weights.size else 0):
                    store_vector(accumulators, limb * n_padded + j, splat8(0))
            if j == n_padded - 8:
                store_vector(lane_buffer, 0, total)
                cluster_weight = offset_pointer(iteration_stats, c)[0] = (
                    lane_buffer[d & 7] / sums.weight_scale
                )
            if cluster_weight == 0:
                continue
            old_values = load8_masked(old_center, j, d - j) * scale
            mean = (
                (total + old_values * prior_weight)
                / (cluster_weight + prior_weight)
                * inverse_scale
            )
            if j + 8 <= d:
                store_vector(new_center, j, mean)
            else:
                store_vector(lane_buffer, 0, mean)
                for lane in range(d - j):
                    new_center[j + lane] = lane_buffer[lane]
            # Round in registers: reloading the center would stall on the store.
            mean = convert_lanes(convert_lanes(mean, get_element_type(new_center)), np.float64)
            difference = select_lanes(
                load8(LANE_INDICES, 0) < d - j, mean * scale - old_values, 0.0
            )
            squared_shift += difference * difference
        if cluster_weight == 0:
            for j in range(0, d & -8, 8):
                store_vector(new_center, j, load8(old_center, j))
            for j in range(d & -8, d):
                new_center[j] = old_center[j]
        offset_pointer(iteration_stats, k + c)[0] = reduce_sum(squared_shift)
        sums.changed[c] = 0


def compute_cluster_means(
    X: Points,
    sums: FixedPointSums,
    centers: np.ndarray,
    iteration_stats: np.ndarray,
    prior_weights: np.ndarray,
) -> np.ndarray:
    out = np.empty_like(centers)
    parallel_for = ParallelFor(len(centers), 10 + 2 * X.n_features, chunks_per_thread=1)
    parallel_for.run_kernel(
        _compute_cluster_means,
        sums,
        X.scale,
        prior_weights,
        make_read_only(centers),
        out,
        iteration_stats,
    )
    return out
