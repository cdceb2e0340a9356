"""Distances from CSR rows, in float64.

The rdist between two sparse rows is the sum of their norm terms (each row's rdist to the zero row),
corrected in the columns where both are nonzero. An inverted index of one operand visits exactly
those columns. After cancellation or a near tie, the exact rdist is computed by merging the two
rows.
"""

import math
from typing import Any

import numpy as np

from ...jit.decorators import jit_function, jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel, get_thread_scratch
from ...jit.simd import (
    LANE_INDICES,
    convert_lanes,
    find_lowest_bit,
    load8,
    load8_masked,
    movemask,
    offset_pointer,
    reduce_min,
    select_lanes,
    splat8,
    store_vector,
)
from ...jit.threads import ParallelFor
from ...jit.vector import LANES, Pointer, Vec, maximum, minimum
from ...metric import CHEBYSHEV, COSINE, MANHATTAN, MINKOWSKI, DistanceEpilogue
from ...points import Points
from ...protocols.distance import HamerlyBounds
from .bounds import compute_center_shifts, select_active_rows
from .exact_distance import (
    ZERO_ROW_RDIST,
    add_term,
    compute_minkowski_term,
    get_minkowski_divisor,
    get_row_factor,
    make_read_only,
)
from .pairwise import apply_epilogue, apply_vector_epilogue
from .sparse_index import (
    InvertedIndex,
    SparseRowView,
    get_dense_table,
    get_inverted_index,
    get_sparse_row_view,
)

_MIN_VALUE_TO_ERROR_RATIO = 1e9  # an approximate rdist below this times its error is refined


@jit_function
def compute_sparse_rdist(X: SparseRowView, i: int, Y: SparseRowView, j: int) -> float:
    """Compute the exact rdist. Columns that are zero in both rows do not contribute."""
    x_factor = get_row_factor(X, i)
    y_factor = get_row_factor(Y, j)
    if x_factor == 0 or y_factor == 0:
        return ZERO_ROW_RDIST
    total = divisor = 0.0
    x_stop = X.indptr[i + 1]
    y_stop = Y.indptr[j + 1]
    while True:  # Minkowski needs a second pass, scaled by the maximum difference
        a = X.indptr[i]
        b = Y.indptr[j]
        while a < x_stop or b < y_stop:
            x_column = offset_pointer(X.indices, a)[0] if a < x_stop else X.n_features
            y_column = offset_pointer(Y.indices, b)[0] if b < y_stop else X.n_features
            x = offset_pointer(X.values, a)[0] * x_factor if x_column <= y_column else 0.0
            y = offset_pointer(Y.values, b)[0] * y_factor if y_column <= x_column else 0.0
            a += x_column <= y_column
            b += y_column <= x_column
            total = (
                total + compute_minkowski_term(abs(x - y) / divisor, X.p)
                if divisor
                else add_term(X.code, total, x - y)
            )
        if divisor:
            return total ** (1 / X.p) * divisor
        if X.code != MINKOWSKI or total == 0:
            return total
        divisor = get_minkowski_divisor(total, X.p)
        total = 0.0


@jit_inline
def _compute_table_rdists(
    X: SparseRowView, i: int, index: InvertedIndex, a: int, b: int, approx_distances: Pointer
) -> float:
    """`compute_approx_rdists` for rows `a:a + 8` and `b:b + 8` of a squared L2 dense table."""
    n_padded = index.norm_terms.size
    factor = get_row_factor(X, i)
    norm_term = 0.0
    values = offset_pointer(index.values, 0)
    columns = offset_pointer(X.indices, 0)
    first = splat8(0.0)
    second = splat8(0.0)
    for entry in range(X.indptr[i], X.indptr[i + 1]):
        x = offset_pointer(X.values, entry)[0] * factor
        j = entry if index.by_entry else columns[entry]
        norm_term += x * x
        first += load8(values, j * n_padded + a) * (-2 * x)
        second += load8(values, j * n_padded + b) * (-2 * x)
    norm_term = norm_term if factor else ZERO_ROW_RDIST / 2
    store_vector(approx_distances, a, first + (load8(index.norm_terms, a) + norm_term))
    store_vector(approx_distances, b, second + (load8(index.norm_terms, b) + norm_term))
    return norm_term


@jit_inline
def _is_squared_table(X: SparseRowView, index: InvertedIndex) -> bool:
    return not index.indptr.size and X.code <= COSINE


@jit_function
def compute_approx_rdists(
    X: SparseRowView, i: int, index: InvertedIndex, approx_distances: Pointer
) -> float:
    """Write the approximate rdist from row `i` to each indexed row. Return its norm term."""
    n_padded = index.norm_terms.size
    factor = get_row_factor(X, i)
    norm_term = 0.0
    indptr = offset_pointer(index.indptr, 0)
    values = offset_pointer(index.values, 0)
    rows = offset_pointer(index.rows, 0)
    if _is_squared_table(X, index):
        for c in range(0, n_padded, 16):
            norm_term = _compute_table_rdists(
                X, i, index, c, c + 8 if c + 8 < n_padded else c, approx_distances
            )
        return norm_term
    for c in range(0, n_padded, 8):
        store_vector(approx_distances, c, splat8(0.0))
    if X.code >= CHEBYSHEV:  # the rdist is not a sum over columns, so every pair is refined
        return np.inf
    for entry in range(X.indptr[i], X.indptr[i + 1]):
        x = offset_pointer(X.values, entry)[0] * factor
        j = entry if index.by_entry else offset_pointer(X.indices, entry)[0]
        first, stop = (
            (indptr[j], indptr[j + 1]) if index.indptr.size else (j * n_padded, (j + 1) * n_padded)
        )
        norm_term = add_term(X.code, norm_term, x)
        if X.code == MANHATTAN:
            for index_entry in range(first, stop):
                c = index_entry - first if stop - first == n_padded else rows[index_entry]
                approx_distances[c] += (
                    abs(x - values[index_entry]) - abs(x) - abs(values[index_entry])
                )
        elif stop - first == n_padded:
            for c in range(0, n_padded, 8):
                store_vector(
                    approx_distances,
                    c,
                    load8(approx_distances, c) + load8(values, first + c) * (-2 * x),
                )
        else:
            for index_entry in range(first, stop):
                approx_distances[rows[index_entry]] += values[index_entry] * (-2 * x)
    norm_term = norm_term if factor else ZERO_ROW_RDIST / 2
    for c in range(0, n_padded, 8):
        store_vector(
            approx_distances,
            c,
            load8(approx_distances, c) + (load8(index.norm_terms, c) + norm_term),
        )
    return norm_term


@jit_inline
def _bound_error(X: SparseRowView, i: int, norm_term: float, index: InvertedIndex, c: int) -> float:
    """Bound the difference between the approximate and the exact rdist."""
    n_terms = (
        offset_pointer(X.indptr, i)[1]
        - offset_pointer(X.indptr, i)[0]
        + offset_pointer(index.lengths, c)[0]
        + 8
    )
    return (norm_term + offset_pointer(index.norm_terms, c)[0]) * n_terms * 2.0**-50


@jit_inline
def _bound_errors(X: SparseRowView, i: int, norm_term: float, index: InvertedIndex, c: int) -> Vec:
    """`_bound_error` for the indexed rows `c:c + 8`."""
    lengths = load8_masked(index.lengths, c, index.lengths.size - c)
    n_terms = convert_lanes(
        lengths + (offset_pointer(X.indptr, i)[1] - offset_pointer(X.indptr, i)[0] + 8), np.float64
    )
    return (load8(index.norm_terms, c) + norm_term) * n_terms * 2.0**-50


@jit_inline
def _compute_exact_rdist(
    X: SparseRowView, i: int, Y: SparseRowView, index: InvertedIndex, c: int
) -> float:
    if Y.indptr.size:
        return compute_sparse_rdist(X, i, Y, c)
    index.needs_csr[0] = 1
    return 0.0


@jit_inline
def refine_rdist(
    X: SparseRowView,
    i: int,
    norm_term: float,
    Y: SparseRowView,
    index: InvertedIndex,
    c: int,
    approx_distance: float,
) -> float:
    is_accurate = approx_distance > _MIN_VALUE_TO_ERROR_RATIO * _bound_error(
        X, i, norm_term, index, c
    )
    return approx_distance if is_accurate else _compute_exact_rdist(X, i, Y, index, c)


@jit_kernel
def _assign_rows(
    work_range: WorkRange,
    X: SparseRowView,
    Y: SparseRowView,
    index: InvertedIndex,
    scratch: np.ndarray,
    rdist_to_packed_scale: float,
    bounds: HamerlyBounds,
    shifts: np.ndarray,
    int_scratch: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    approx_distances = get_thread_scratch(scratch, work_range)
    rows = get_thread_scratch(int_scratch, work_range)
    m = index.lengths.size
    for position in range(
        select_active_rows(bounds, shifts, work_range.start, work_range.stop, rows)
    ):
        i = np.int64(rows[position])
        norm_term = compute_approx_rdists(X, i, index, approx_distances)
        uppers = lowers = second_lowers = splat8(np.inf)
        for c in range(0, m, 8):  # replace each approximate distance with its lower bound
            is_valid = load8(LANE_INDICES, 0) < m - c
            distances = load8(approx_distances, c)
            errors = _bound_errors(X, i, norm_term, index, c)
            uppers = minimum(select_lanes(is_valid, distances + errors, np.inf), uppers)
            distances = select_lanes(is_valid, distances - errors, np.inf)
            second_lowers = minimum(maximum(distances, lowers), second_lowers)
            lowers = minimum(distances, lowers)
            store_vector(approx_distances, c, distances)
        upper = reduce_min(uppers)
        min_lower = reduce_min(lowers)
        best_id = 0
        for c in range(0, m, 8):
            argmin_mask = movemask(load8(approx_distances, c) == min_lower)
            best_id = c + find_lowest_bit(argmin_mask) if argmin_mask else best_id
        lower = reduce_min(
            select_lanes(load8(LANE_INDICES, 0) == best_id & 7, second_lowers, lowers)
        )
        if lower <= upper:
            best_rdist = np.inf
            for c in range(m):
                if approx_distances[c] <= upper:
                    rdist = _compute_exact_rdist(X, i, Y, index, c)
                    if rdist < best_rdist:
                        best_id = c
                        best_rdist = rdist
            lower = 0.0
        if X.code <= COSINE:
            upper = math.sqrt(upper)
            lower = math.sqrt(lower)
        bounds.labels[i] = best_id
        bounds.upper[i] = upper * rdist_to_packed_scale * (1 + 2.0**-20) + 2.0**-100
        lower *= rdist_to_packed_scale * (1 - 2.0**-20)
        bounds.lower[i] = lower if lower < 2.0**100 else 2.0**100


@jit_kernel
def _compute_assigned_rdists(
    work_range: WorkRange,
    X: SparseRowView,
    Y: SparseRowView,
    index: InvertedIndex,
    scratch: np.ndarray,
    labels: np.ndarray,
    out: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    approx_distances = get_thread_scratch(scratch, work_range)
    for i in range(work_range.start, work_range.stop):
        c = np.int64(labels[i])
        if _is_squared_table(X, index):
            norm_term = _compute_table_rdists(X, i, index, c & -8, c & -8, approx_distances)
        else:
            norm_term = compute_approx_rdists(X, i, index, approx_distances)
        out[i] = refine_rdist(X, i, norm_term, Y, index, c, approx_distances[c])


@jit_kernel
def _store_distances(
    work_range: WorkRange,
    X: SparseRowView,
    Y: SparseRowView,
    index: InvertedIndex,
    scratch: np.ndarray,
    epilogue: DistanceEpilogue,
    out: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    approx_distances = get_thread_scratch(scratch, work_range)
    m = out.shape[1]
    inverse_scale = 1 / X.scale
    for i in range(work_range.start, work_range.stop):
        norm_term = compute_approx_rdists(X, i, index, approx_distances)
        out_row = offset_pointer(out, i * m)
        for c in range(0, m, 8):
            rdists = load8(approx_distances, c)
            n_valid = m - c if m - c < 8 else 8
            refine_mask = ~movemask(
                rdists > _bound_errors(X, i, norm_term, index, c) * _MIN_VALUE_TO_ERROR_RATIO
            )
            store_vector(
                approx_distances, c, apply_vector_epilogue(rdists, inverse_scale, epilogue)
            )
            if n_valid == 8:
                store_vector(out_row, c, load8(approx_distances, c))
            for lane in range(n_valid & 7):
                out_row[c + lane] = approx_distances[c + lane]
            refine_mask &= (1 << n_valid) - 1
            while refine_mask:
                column = c + find_lowest_bit(refine_mask)
                out_row[column] = apply_epilogue(
                    _compute_exact_rdist(X, i, Y, index, column), X.scale, epilogue
                )
                refine_mask &= refine_mask - 1


@jit_kernel
def fill_paired_rdists(
    work_range: WorkRange,
    X: SparseRowView,
    rows: np.ndarray,
    Y: SparseRowView,
    columns: np.ndarray,
    out: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    for i in range(work_range.start, work_range.stop):
        out[i] = compute_sparse_rdist(X, np.int64(rows[i]), Y, np.int64(columns[i]))


def _make_parallel_for(X: Points, Y: Points) -> ParallelFor:
    ns_per_entry = 0.1 if X.metric.code <= MANHATTAN else 40.0
    ns_per_row = 2 * Y.n_samples + X.values_per_row * (3 + ns_per_entry * Y.n_samples)
    return ParallelFor(X.n_samples, ns_per_row, max_chunk_size=2**16, alignment=LANES)


def _run_sparse_kernel(
    parallel_for: ParallelFor, kernel: Any, X: Points, Y: Points, *args: Any
) -> None:
    """Run `kernel` over the rows of `X` with an index of `Y`.

    A dense table avoids converting `Y` to CSR. If refinement then sets `needs_csr`, the kernel runs
    again with the CSR rows.
    """
    rows = get_sparse_row_view(X, X.scale)
    scratch = parallel_for.allocate_scratch(Y.n_samples + 8, np.float64)
    if table := get_dense_table(rows, Y):
        empty_view = rows._replace(
            values=make_read_only(np.empty(0, Y.dtype)), indptr=rows.indptr[:0]
        )
        if not table.needs_csr[0]:
            parallel_for.run_kernel(kernel, rows, empty_view, table, scratch, *args)
        if table.needs_csr[0]:
            parallel_for.run_kernel(
                kernel, rows, get_sparse_row_view(Y, X.scale), table, scratch, *args
            )
    else:
        target_rows = get_sparse_row_view(Y, X.scale)
        inverted_index = get_inverted_index(Y, X.scale)
        parallel_for.run_kernel(kernel, rows, target_rows, inverted_index, scratch, *args)


def update_labels_and_bounds(
    X: Points, Y: Points, previous: Points | None, bounds: HamerlyBounds
) -> None:
    parallel_for = _make_parallel_for(X, Y)
    shifts = compute_center_shifts(X, Y, previous)
    rows = parallel_for.allocate_scratch(parallel_for.chunk_size + LANES, np.int32)
    _run_sparse_kernel(
        parallel_for, _assign_rows, X, Y, X.packing.packing_scale / X.scale, bounds, shifts, rows
    )


def compute_assigned_rdists(X: Points, Y: Points, labels: np.ndarray) -> np.ndarray:
    out = np.empty(X.n_samples)
    _run_sparse_kernel(_make_parallel_for(X, Y), _compute_assigned_rdists, X, Y, labels, out)
    return out


def compute_pairwise_distances(X: Points, Y: Points) -> np.ndarray:
    out = np.empty((X.n_samples, Y.n_samples), np.promote_types(X.dtype, Y.dtype))
    _run_sparse_kernel(_make_parallel_for(X, Y), _store_distances, X, Y, X.metric.epilogue, out)
    return out[None]
