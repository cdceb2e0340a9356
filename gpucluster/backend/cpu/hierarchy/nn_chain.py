"""The nearest-neighbor chain algorithm on a matrix of linkages."""

from typing import NamedTuple

import numpy as np

from ...jit.decorators import jit_function, jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import (
    find_lowest_bit,
    load8,
    movemask,
    offset_pointer,
    reduce_min,
    splat8,
    store_vector,
)
from ...jit.threads import ParallelFor
from ...jit.vector import Pointer, Vec, maximum, minimum
from ...protocols.linkage_matrix import LinkageMatrixState

_TILE_ROWS = 16  # rows transposed together, so that the writes fill cache lines


@jit_kernel
def _mirror_linkages(
    work_range: WorkRange, matrix: np.ndarray, sizes: np.ndarray, complete_linkage: bool
) -> None:
    """Convert totals to a symmetric matrix of linkages, with NaN on the diagonal and padding."""
    if dispatch_parallel(work_range):
        return
    m, pitch = matrix.shape
    elements = offset_pointer(matrix, 0)
    size = offset_pointer(sizes, 0)
    for first in range(
        work_range.start * _TILE_ROWS, min(work_range.stop * _TILE_ROWS, m), _TILE_ROWS
    ):
        stop = min(first + _TILE_ROWS, m)
        for i in range(first, stop):
            row = offset_pointer(elements, i * pitch)
            j = i + 1
            while j < m and not complete_linkage:
                if j + 8 <= m:
                    store_vector(row, j, load8(row, j) / (load8(size, j) * size[i]))
                    j += 8
                else:
                    row[j] /= size[j] * size[i]
                    j += 1
            row[i] = np.nan
            for j in range(m, pitch):
                row[j] = np.nan
        for j in range(first + 1, m):
            for i in range(first, min(stop, j)):
                elements[j * pitch + i] = elements[i * pitch + j]


class _MergeLog(NamedTuple):
    """The merges so far. Rows apply them lazily, because column writes would miss the cache."""

    kept: np.ndarray
    absorbed: np.ndarray
    heights: np.ndarray
    sizes: np.ndarray  # (m, 2): the sizes of the two merged clusters
    n_applied: np.ndarray  # (m,): the number of merges applied to each row


@jit_inline
def _combine_linkages(
    x: float, y: float, x_size: float, y_size: float, complete_linkage: bool
) -> float:
    """Return the linkage of a merged cluster, clamped between its children's `x` and `y`."""
    low = x if x < y else y
    high = x if x > y else y
    if complete_linkage:
        return high
    mean = (x * x_size + y * y_size) / (x_size + y_size)
    mean = mean if mean < high else high
    return mean if mean > low else low


@jit_inline
def _combine_linkage_vectors(
    x: Vec, y: Vec, x_size: float, y_size: float, complete_linkage: bool
) -> Vec:
    if complete_linkage:
        return maximum(x, y)
    mean = (x * x_size + y * y_size) / (x_size + y_size)
    return maximum(minimum(mean, maximum(x, y)), minimum(x, y))


@jit_function
def _get_updated_row(
    matrix: np.ndarray, slot: int, merge_log: _MergeLog, n_merges: int, complete_linkage: bool
) -> Pointer:
    row = offset_pointer(matrix, slot * matrix.shape[1])
    sizes = offset_pointer(merge_log.sizes, 0)
    kept = offset_pointer(merge_log.kept, 0)
    absorbed = offset_pointer(merge_log.absorbed, 0)
    n_applied = offset_pointer(merge_log.n_applied, slot)
    for merge in range(n_applied[0], n_merges):
        a = kept[merge]
        b = absorbed[merge]
        row[a] = _combine_linkages(
            row[a], row[b], sizes[2 * merge], sizes[2 * merge + 1], complete_linkage
        )
        row[b] = np.nan
    n_applied[0] = n_merges
    return row


@jit_function
def _find_argmin(row: Pointer, pitch: int) -> int:
    """Return the first column with the minimum value, or -1 if all are NaN."""
    even = odd = splat8(np.inf)
    for j in range(0, pitch & -16, 16):
        even = minimum(load8(row, j), even)
        odd = minimum(load8(row, j + 8), odd)
    min_linkage = reduce_min(minimum(load8(row, pitch - 8), minimum(even, odd)))
    for j in range(0, pitch, 8):
        match_mask = movemask(load8(row, j) == min_linkage)
        if match_mask:
            return j + find_lowest_bit(match_mask)
    return -1


@jit_kernel
def _run_nn_chain(
    matrix: np.ndarray,
    state: LinkageMatrixState,
    complete_linkage: bool,
    merge_log: _MergeLog,
    chain: np.ndarray,
) -> int:
    m, pitch = matrix.shape
    n_merges = chain_length = start = 0
    while start < m:
        if chain_length == 0:
            if state.sizes[start] == 0 or state.nearest_slots[start] >= 0:
                start += 1
                continue
            chain[0] = start
            chain_length = 1
        current = chain[chain_length - 1]
        previous = chain[chain_length - 2] if chain_length > 1 else -1
        row = _get_updated_row(matrix, current, merge_log, n_merges, complete_linkage)
        nearest = _find_argmin(row, pitch)
        min_linkage = row[nearest] if nearest >= 0 else np.inf
        if previous >= 0 and row[previous] == min_linkage:
            nearest = previous
        if nearest < 0 or min_linkage > state.bounds[current] or state.nearest_slots[nearest] >= 0:
            state.nearest_slots[current] = nearest if nearest >= 0 else current
            state.linkages[current] = min_linkage
            chain_length -= 1
        elif nearest != previous:
            chain[chain_length] = nearest
            chain_length += 1
        else:
            a = min(current, previous)
            b = max(current, previous)
            x = _get_updated_row(matrix, a, merge_log, n_merges, complete_linkage)
            y = _get_updated_row(matrix, b, merge_log, n_merges, complete_linkage)
            x_size = state.sizes[a]
            y_size = state.sizes[b]
            for j in range(0, pitch, 8):
                store_vector(
                    x,
                    j,
                    _combine_linkage_vectors(
                        load8(x, j), load8(y, j), x_size, y_size, complete_linkage
                    ),
                )
            x[a] = x[b] = np.nan
            state.bounds[a] = _combine_linkages(
                state.bounds[a], state.bounds[b], x_size, y_size, complete_linkage
            )
            state.heights[a] = max(min_linkage, max(state.heights[a], state.heights[b]))
            state.sizes[a] = x_size + y_size
            state.sizes[b] = 0.0
            merge_log.kept[n_merges] = a
            merge_log.absorbed[n_merges] = b
            merge_log.heights[n_merges] = state.heights[a]
            merge_log.sizes[n_merges, 0] = x_size
            merge_log.sizes[n_merges, 1] = y_size
            n_merges += 1
            chain_length -= 2
            merge_log.n_applied[a] = n_merges
    return n_merges


def run_nn_chain(
    totals: np.ndarray, state: LinkageMatrixState, complete_linkage: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    m = len(totals)
    ParallelFor(-(-m // _TILE_ROWS), _TILE_ROWS * m).run_kernel(
        _mirror_linkages, totals, state.sizes, complete_linkage
    )
    kept = np.empty(m, np.int32)
    absorbed = np.empty(m, np.int32)
    heights = np.empty(m)
    merge_log = _MergeLog(
        kept=kept,
        absorbed=absorbed,
        heights=heights,
        sizes=np.empty((m, 2)),
        n_applied=np.zeros(m, np.int64),
    )
    n_merges = _run_nn_chain(totals, state, complete_linkage, merge_log, np.empty(m, np.int64))
    return kept[:n_merges], absorbed[:n_merges], heights[:n_merges]
