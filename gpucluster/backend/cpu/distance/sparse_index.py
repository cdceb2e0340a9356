"""Kernel views of sparse rows, and the inverted index that sparse.py reads."""

from typing import NamedTuple

import numpy as np

from ...jit.decorators import jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import (
    abs_lanes,
    allocate_on_stack,
    load8,
    load8_strided,
    offset_pointer,
    select_lanes,
    splat8,
    store_vector,
)
from ...jit.threads import ParallelFor, allocate_aligned
from ...matrix import CsrMatrix
from ...metric import CHEBYSHEV, MANHATTAN
from ...points import Points
from .exact_distance import (
    ZERO_ROW_RDIST,
    RowView,
    add_term,
    get_row_factor,
    get_row_view,
    make_read_only,
)

_MAX_ROWS_PER_ENTRY_FOR_DENSE = 6
"""A column with at least one entry per this many rows is stored densely, for SIMD access."""

_MAX_TABLE_ROWS = 32
_MAX_TABLE_ELEMENTS = 2**18
"""Up to these sizes, storing every column densely is cheaper than classifying the columns."""

_MAX_ENTRIES_PER_COLUMN_FOR_TABLE = 8
"""Up to this many entries per column, a pass is cheaper than converting dense rows to CSR.

Only refinement needs the CSR rows.
"""

_EMPTY_INDICES = np.empty(0, np.int32)
_EMPTY_INDPTR = np.empty(0, np.int64)


class SparseRowView(NamedTuple):
    values: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    n_features: int
    inverse_norms: np.ndarray
    code: int
    p: float
    scale: float


class InvertedIndex(NamedTuple):
    """Scaled rows, stored by column.

    A column with `len(norm_terms)` entries is dense, and has no row indices. A *dense table* is an
    index whose columns are all dense.
    """

    values: np.ndarray
    rows: np.ndarray
    indptr: np.ndarray  # empty if all columns are dense
    norm_terms: np.ndarray  # each row's rdist to the zero row, padded to a multiple of 8
    lengths: np.ndarray  # each row's number of entries
    by_entry: bool  # whether column `j` belongs to entry `j` of the other operand
    needs_csr: np.ndarray  # (1,): set when refinement needs CSR rows that were not passed


def get_sparse_row_view(points: Points, scale: float) -> SparseRowView:
    return points.get_cached(_make_sparse_row_view, scale)


def _make_sparse_row_view(X: Points, scale: float) -> SparseRowView:
    matrix = X.csr_matrix
    code, p, _ = X.metric
    values, indices, indptr = map(make_read_only, (matrix.data, matrix.indices, matrix.indptr))
    return SparseRowView(values, indices, indptr, X.n_features, X.inverse_norms, code, p, scale)


@jit_kernel
def _dense_to_csr(
    dense: np.ndarray, values: np.ndarray, indices: np.ndarray, indptr: np.ndarray
) -> None:
    n, d = dense.shape
    count = indptr[0] = 0
    for i in range(n):
        for j in range(d):
            value = offset_pointer(dense, i * d)[j]
            offset_pointer(values, count)[0] = value
            offset_pointer(indices, count)[0] = j
            count += value != 0
        indptr[i + 1] = count


def dense_to_csr(dense: np.ndarray) -> CsrMatrix:
    capacity = dense.size if dense.size <= _MAX_TABLE_ELEMENTS else np.count_nonzero(dense != 0)
    values = np.empty(capacity + 1, dense.dtype)
    indices = np.empty(capacity + 1, np.int32)
    indptr = np.empty(len(dense) + 1, np.int64)
    _dense_to_csr(make_read_only(dense), values, indices, indptr)
    return CsrMatrix(values[: indptr[-1]], indices[: indptr[-1]], indptr, dense.shape)


@jit_kernel
def _compute_index_indptr(Y: SparseRowView, n_padded: int, indptr: np.ndarray) -> None:
    for entry in range(Y.indices.size):
        offset_pointer(indptr, offset_pointer(Y.indices, entry)[0] + 1)[0] += 1
    for j in range(Y.n_features):
        n_entries = indptr[j + 1]
        indptr[j + 1] = indptr[j] + (
            n_padded if n_entries * _MAX_ROWS_PER_ENTRY_FOR_DENSE >= n_padded else n_entries
        )


@jit_kernel
def _fill_index(Y: SparseRowView, index: InvertedIndex, cursors: np.ndarray) -> None:
    indptr = offset_pointer(index.indptr, 0)
    cursor = offset_pointer(cursors, 0)
    values = offset_pointer(index.values, 0)
    for i in range(index.lengths.size):
        factor = get_row_factor(Y, i)
        norm_term = 0.0
        for entry in range(Y.indptr[i], Y.indptr[i + 1]):
            j = offset_pointer(Y.indices, entry)[0]
            value = offset_pointer(Y.values, entry)[0] * factor
            norm_term = add_term(Y.code, norm_term, value)
            is_dense = indptr[j + 1] - indptr[j] == index.norm_terms.size
            index_entry = indptr[j] + (i if is_dense else cursor[j])
            values[index_entry] = value
            offset_pointer(index.rows, index_entry)[0] = i
            cursor[j] += 1
        index.norm_terms[i] = norm_term if factor else ZERO_ROW_RDIST / 2


@jit_kernel
def _fill_table(work_range: WorkRange, Y: RowView, index: InvertedIndex) -> None:
    """`_fill_index` for a dense table, which may have no columns. A work item is eight rows."""
    if dispatch_parallel(work_range):
        return
    m, d = Y.values.shape
    n_padded = index.norm_terms.size
    factors = allocate_on_stack(np.float64)
    for c in range(8 * work_range.start, 8 * work_range.stop, 8):
        n_valid = m - c if m - c < 8 else 8
        for lane in range(8):
            factors[lane] = get_row_factor(Y, c + lane) if lane < n_valid else 0.0
        factor = load8(factors, 0)
        norm_terms = splat8(0.0)
        lengths = splat8(0)
        for j in range(d):
            column = load8_strided(offset_pointer(Y.values, c * d + j), d, n_valid)
            lengths = select_lanes(column != 0.0, lengths + 1, lengths)
            column = column * factor
            if index.values.size:
                store_vector(index.values, j * n_padded + c, column)
            norm_terms += abs_lanes(column) if Y.code == MANHATTAN else column * column
        store_vector(
            index.norm_terms, c, select_lanes(factor != 0.0, norm_terms, ZERO_ROW_RDIST / 2)
        )
        store_vector(index.lengths, c, lengths)


@jit_kernel
def _gather_columns(
    work_range: WorkRange, Y: RowView, columns: np.ndarray, table: np.ndarray
) -> None:
    """Write only the given `columns` of the table that `_fill_table` computes."""
    if dispatch_parallel(work_range):
        return
    m, d = Y.values.shape
    n_padded = table.size // columns.size
    for c in range(8 * work_range.start, 8 * work_range.stop):
        row = offset_pointer(Y.values, (c if c < m else 0) * d)
        factor = get_row_factor(Y, c) if c < m else 0.0
        for entry in range(columns.size):
            offset_pointer(table, entry * n_padded)[c] = (
                row[offset_pointer(columns, entry)[0]] * factor
            )


def get_inverted_index(Y: Points, scale: float) -> InvertedIndex:
    return Y.get_cached(_build_inverted_index, scale)


def _build_dense_table(Y: Points, scale: float, n_columns: int) -> InvertedIndex:
    """Build a dense table of `Y`. `n_columns` is `Y.n_features`, or 0 for row statistics only."""
    n_padded = -(-Y.n_samples // 8) * 8
    table = allocate_aligned(n_columns * n_padded, np.float64)
    lengths = np.empty(n_padded, np.int64)[: Y.n_samples]
    index = InvertedIndex(
        table, _EMPTY_INDICES, _EMPTY_INDPTR, np.empty(n_padded), lengths, False, np.zeros(1)
    )
    parallel_for = ParallelFor(n_padded // 8, 3.0 * Y.n_features)
    parallel_for.run_kernel(_fill_table, get_row_view(Y, scale), index)
    return index


def get_dense_table(X: SparseRowView, Y: Points) -> InvertedIndex | None:
    """Return a small dense table of a dense `Y` if `X` has few entries, otherwise None.

    Unlike `get_inverted_index`, this does not convert `Y` to CSR.
    """
    n_entries = len(X.indices)
    scale = X.scale
    if (
        Y.is_sparse
        or X.code >= CHEBYSHEV
        or not 0 < n_entries <= _MAX_ENTRIES_PER_COLUMN_FOR_TABLE * Y.n_features
    ):
        return None
    if 2 * n_entries > Y.n_features:
        if Y.n_samples > _MAX_TABLE_ROWS:
            return None
        return Y.get_cached(_build_dense_table, scale, Y.n_features)
    index = Y.get_cached(_build_dense_table, scale, 0)
    table = np.empty(n_entries * len(index.norm_terms))
    parallel_for = ParallelFor(len(index.norm_terms) // 8, 16.0 * n_entries)
    parallel_for.run_kernel(_gather_columns, get_row_view(Y, scale), X.indices, table)
    return index._replace(values=table, by_entry=True)


def _build_inverted_index(Y: Points, scale: float) -> InvertedIndex:
    rows = get_sparse_row_view(Y, scale)
    lengths = rows.indptr[1:] - rows.indptr[:-1]
    n_padded = -(-Y.n_samples // 8) * 8
    if (
        not Y.is_sparse
        and n_padded <= _MAX_TABLE_ROWS
        and Y.n_features * n_padded <= max(_MAX_TABLE_ELEMENTS, 3 * len(rows.values))
    ):
        return _build_dense_table(Y, scale, Y.n_features)
    indptr = np.zeros(Y.n_features + 1, np.int64)
    _compute_index_indptr(rows, n_padded, indptr)
    entry_arrays = np.zeros(indptr[-1]), np.empty(indptr[-1], np.int32)
    index = InvertedIndex(*entry_arrays, indptr, np.zeros(n_padded), lengths, False, np.zeros(1))
    _fill_index(rows, index, np.zeros(Y.n_features, np.int32))
    return index
