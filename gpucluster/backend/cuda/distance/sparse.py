"""Distances and the arg-min for CSR rows (cuda_kernels/distance/sparse.cu)."""

from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from ...matrix import Array, CsrMatrix, get_working_dtype, lengths_to_indptr
from ...metric import CHEBYSHEV
from ...points import Points
from ...protocols.distance import HamerlyBounds
from ..launch import get_kernel
from ..structs import RowView, make_plain_row_view, make_row_view
from ..work import FLOAT64_WORK, WorkLimiter
from .argmin import compute_center_shifts

DENSE_TILE_BYTES = 2**28
_SEGMENT_LENGTH = 1024  # columns that one warp converts


def dense_to_csr(dense: Array, trimmed: bool = True) -> CsrMatrix:
    """With `trimmed=False`, allocate for every element, which avoids a host synchronization."""
    n_samples, n_features = dense.shape
    rows = make_plain_row_view(dense)
    kernel = get_kernel("dense_to_csr")
    segments_per_row = -(-n_features // _SEGMENT_LENGTH)
    counts = cupy.empty(n_samples * segments_per_row, np.int64)
    kernel(32 * len(counts), rows, segments_per_row, _SEGMENT_LENGTH, counts, None, None)
    offsets = lengths_to_indptr(cupy, counts)
    capacity = int(offsets[-1]) if trimmed else n_samples * n_features
    indices = cupy.empty(capacity + 1, np.int32)
    data = cupy.empty(capacity + 1, get_working_dtype(dense.dtype))
    kernel(32 * len(counts), rows, segments_per_row, _SEGMENT_LENGTH, offsets, indices, data)
    indptr = offsets[::segments_per_row].copy()
    return CsrMatrix(data[:capacity], indices[:capacity], indptr, (n_samples, n_features))


def get_csr_operand(points: Points, scale: float) -> tuple[RowView, Array]:
    """Return the rows as CSR, and their norm terms: the rdist of each to the zero row."""
    return points.get_cached(_compute_csr_operand, scale)


def _compute_csr_operand(points: Points, scale: float) -> tuple[RowView, Array]:
    matrix = points.matrix if points.is_sparse else dense_to_csr(points.matrix, trimmed=False)
    rows = make_row_view(points, scale, matrix)
    norm_terms = cupy.empty(points.n_samples)
    get_kernel("compute_row_norm_terms")(points.n_samples, rows, norm_terms, block_size=64)
    return rows, norm_terms


def _iter_dense_tiles(X: Points, Y: Points) -> Iterator[tuple[Any, ...]]:
    """Yield a kernel's leading arguments: `X`, `Y`, a `DenseTile` of `Y`, and `RowNormTerms`."""
    x, x_norm_terms = get_csr_operand(X, X.scale)
    y, y_norm_terms = get_csr_operand(Y, X.scale)
    max_tile_columns = min(Y.n_samples, max(1, DENSE_TILE_BYTES // (8 * Y.n_features)))
    values = cupy.empty(max_tile_columns * Y.n_features)
    # Chebyshev and Minkowski merge the entries of both rows.
    terms_per_pair = X.values_per_row + (Y.values_per_row if X.metric.code >= CHEBYSHEV else 0)
    column_work = X.n_samples * terms_per_pair * FLOAT64_WORK
    for columns in WorkLimiter().split_items(Y.n_samples, column_work, alignment=32):
        for first in columns[::max_tile_columns]:
            tile = values, first, min(max_tile_columns, columns.stop - first)
            values.fill(0)
            get_kernel("fill_dense_tile")(256 * tile[2], y, tile)
            yield x, y, tile, (x_norm_terms, y_norm_terms)


def update_labels_and_bounds(
    X: Points, Y: Points, previous: Points | None, bounds: HamerlyBounds
) -> None:
    active_rows: tuple[Array, Array] = None, None  # indices and their count; `None` means all rows
    if previous is not None:
        active_rows = cupy.empty(X.n_samples, np.int32), cupy.zeros(1, np.int32)
        get_kernel("select_active_rows")(
            X.n_samples, bounds, X.n_samples, compute_center_shifts(X, Y, previous), *active_rows
        )
    state = cupy.empty((X.n_samples, 3))
    for tile_args in _iter_dense_tiles(X, Y):
        get_kernel("assign_sparse_rows")(
            32 * X.n_samples,
            *tile_args,
            *active_rows,
            X.packing.packing_scale / X.scale,
            state,
            bounds,
        )


def compute_argmin(X: Points, Y: Points) -> Array:
    bounds = HamerlyBounds.allocate_empty(cupy, X.n_samples)
    update_labels_and_bounds(X, Y, None, bounds)
    return bounds.labels


def compute_assigned_rdists(X: Points, Y: Points, labels: Array) -> Array:
    rows, norm_terms = zip(get_csr_operand(X, X.scale), get_csr_operand(Y, X.scale), strict=True)
    out = cupy.empty(X.n_samples)
    get_kernel("compute_sparse_assigned_rdists")(X.n_samples, *rows, norm_terms, labels, out)
    return out


def compute_pairwise_distances(X: Points, Y: Points) -> Array:
    out = cupy.empty((1, X.n_samples, Y.n_samples), np.promote_types(X.dtype, Y.dtype))
    for x, y, tile, norm_terms in _iter_dense_tiles(X, Y):
        get_kernel("compute_sparse_pairwise_distances")(
            X.n_samples * tile[2], x, y, tile, norm_terms, X.metric.epilogue, out
        )
    return out


def compute_paired_rdists(X: Points, rows: Array, Y: Points, columns: Array) -> Array:
    x, y = (
        get_csr_operand(points, X.scale)[0] if X.is_sparse else make_row_view(points, X.scale)
        for points in (X, Y)
    )
    out = cupy.empty(len(rows))
    rows = cupy.asarray(rows, order="C")
    columns = cupy.asarray(columns, order="C")
    pair_work = (X.values_per_row + Y.values_per_row) * FLOAT64_WORK
    for pairs in WorkLimiter().split_threads(len(out), pair_work):
        pair_slice = slice(pairs.start, pairs.stop)
        pair_count = len(pairs)
        get_kernel("compute_paired_rdists")(
            pair_count, x, rows[pair_slice], y, columns[pair_slice], pair_count, out[pair_slice]
        )
    return out
