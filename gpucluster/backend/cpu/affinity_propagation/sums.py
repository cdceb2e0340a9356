"""Column sums, accumulated in row order."""

import numpy as np

from ...jit.decorators import jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import load8, offset_pointer, prefetch_l1, store_vector
from ...jit.threads import ParallelFor
from ...jit.vector import Pointer, maximum
from .state import (
    COLUMN_SUMS,
    DENSE,
    N_ACTIVE,
    N_POSITIVE,
    SELF_AVAILABILITY,
    SELF_RESPONSIBILITY,
    SHARED_AVAILABILITY,
    MessageArrays,
    split_row_buffer,
)


@jit_inline
def _get_positive_terms(state: MessageArrays, i: int) -> tuple[Pointer, Pointer, int]:
    """Return `(values, columns, count)` of a superset of a row's positive responsibilities."""
    width = len(state.shared_availabilities)
    pairs, positives, columns = split_row_buffer(
        offset_pointer(state.row_buffers, 2 * width * i), width
    )
    if state.counts[i, N_POSITIVE] == DENSE:
        return pairs.responsibilities, pairs.columns, state.counts[i, N_ACTIVE]
    return positives, columns, state.counts[i, N_POSITIVE]


@jit_kernel
def sum_columns(work_range: WorkRange, state: MessageArrays, out: np.ndarray) -> None:
    """Sum a range of columns that starts at a multiple of 8, and update their `column_stats`."""
    if dispatch_parallel(work_range):
        return
    n = len(state.row_buffers)
    width = state.column_stats.shape[1]
    damping = state.damping
    sums = offset_pointer(state.column_stats, COLUMN_SUMS * width)
    start = work_range.start
    stop = work_range.stop
    for k in range(start, stop):
        sums[k] = 0
    for i in range(n):
        row_buffer = offset_pointer(state.row_buffers, 2 * width * i)
        if state.counts[i, N_ACTIVE] == DENSE:
            for j in range(start, stop, 8):
                store_vector(sums, j, load8(sums, j) + maximum(load8(row_buffer, j), 0.0))
        else:
            values, columns, count = _get_positive_terms(state, i + 3 if i + 3 < n else i)
            for j in range(0, count, 8):  # prefetch: consecutive rows are far apart in memory
                prefetch_l1(values, j)
                prefetch_l1(columns, j)
            values, columns, count = _get_positive_terms(state, i)
            for j in range(count):
                if start <= columns[j] < stop:
                    sums[columns[j]] += values[j] if values[j] > 0 else 0.0
        if start <= i < stop:
            sums[i] += state.column_stats[SELF_RESPONSIBILITY, i]
    for k in range(start, stop):
        r = state.column_stats[SELF_RESPONSIBILITY, k]
        a = state.column_stats[SELF_AVAILABILITY, k]
        shared = state.column_stats[SHARED_AVAILABILITY, k]
        a = a * damping - (r - sums[k]) * (1 - damping)
        shared = shared * damping + (sums[k] if sums[k] < 0 else 0.0) * (1 - damping)
        state.column_stats[SELF_AVAILABILITY, k] = a
        state.column_stats[SHARED_AVAILABILITY, k] = shared
        state.shared_availabilities[k] = shared * state.bound_scale
        out[k] = a + r


@jit_kernel
def _sum_cluster_similarities(
    work_range: WorkRange, S: np.ndarray, order: np.ndarray, offsets: np.ndarray, out: np.ndarray
) -> None:
    if dispatch_parallel(work_range):
        return
    for cluster in range(work_range.start, work_range.stop):
        for i in range(offsets[cluster], offsets[cluster + 1]):
            for j in range(offsets[cluster], offsets[cluster + 1]):
                out[j] += S[order[i], order[j]]


def sum_cluster_similarities(S: np.ndarray, order: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    out = np.zeros(len(S), S.dtype)
    k = len(offsets) - 1
    ParallelFor(k, 4 * (len(S) / k) ** 2).run_kernel(
        _sum_cluster_similarities, S, order, offsets, out
    )
    return out
