"""Precomputed distances: a dense matrix or a sparse graph.

The distance from a row to itself is 0, regardless of the diagonal. The distance between two rows is
the smaller of their two entries. In a graph, a stored zero is a distance of 0, and a missing entry
is infinity. An entry that is negative only by rounding counts as 0.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...backend.matrix import (
    Array,
    CsrMatrix,
    count_values,
    indptr_to_rows,
    lengths_to_indptr,
    scatter_min,
    take_rows,
    upcast_half,
)
from ...backend.points import Points
from ...data.blocks import MAX_BLOCK_ELEMENTS, iter_block_ranges
from .distance_blocks import (
    DenseBlock,
    DistanceBlock,
    DistanceSource,
    NeighborPairs,
    SparseBlock,
    SymmetricSource,
)

_SYMMETRY_TOLERANCE = 1e-3  # relative to the maximum distance
_NEGATIVE_TOLERANCE = 1e-5  # relative to the maximum, as from `1 - cosine_similarity(X)`
_STRIP_ROWS = 72  # per comparison with the transpose; a power of two would thrash the cache


def check_distances(distances: Points, column_count: int | None = None) -> None:
    """The matrix must be square, or have `column_count` columns: one per fitted row."""
    if distances.n_features != (distances.n_samples if column_count is None else column_count):
        requirement = (
            "be square"
            if column_count is None
            else f"have {column_count} columns, one per fitted row"
        )
        shape = distances.n_samples, distances.n_features
        raise ValueError(f"Precomputed distances must {requirement}; got the shape {shape}.")
    min_distance = _get_min_entry(distances)
    if np.isnan(min_distance):
        raise ValueError("Precomputed distances contain NaN: use infinity for a missing distance.")
    if min_distance < 0:
        where = distances.backend.xp.where
        max_distance = max(
            float(where(part < np.inf, part, 0).max()) for part in _iter_value_blocks(distances)
        )
        check_non_negative(min_distance, max_distance)


def check_non_negative(min_distance: float, max_distance: float) -> None:
    """Raise `ValueError` if `min_distance` is negative by more than a rounding error."""
    if min_distance < -_NEGATIVE_TOLERANCE * max_distance:
        raise ValueError(
            f"Negative values in data: precomputed distances contain {min_distance:g}."
        )


def _iter_value_blocks(distances: Points) -> Iterator[Array]:
    values = (distances.matrix.data if distances.is_sparse else distances.matrix).reshape(-1)
    return (upcast_half(values[start:stop]) for start, stop in iter_block_ranges(len(values), 1))


def _get_min_entry(distances: Points) -> float:
    """Return `min(0, minimum entry)`, or NaN if an entry is NaN."""
    return distances.get_cached(_compute_minimum)


def _compute_minimum(distances: Points) -> float:
    return float(np.min([0.0, *(float(part.min()) for part in _iter_value_blocks(distances))]))


def make_precomputed_source(X: Points) -> DistanceSource:
    xp = X.backend.xp
    self_distances = _symmetrize_graph(xp, X.matrix) if X.is_sparse else X.matrix
    is_asymmetric = not X.is_sparse and _is_asymmetric(xp, self_distances)

    def iter_blocks(
        queries: Points | None, query_indices: Array
    ) -> Iterator[tuple[int, int, DistanceBlock]]:
        matrix = self_distances if queries is None else queries.matrix
        has_negative = _get_min_entry(X if queries is None else queries) < 0
        if isinstance(matrix, CsrMatrix):
            part = (
                matrix
                if len(query_indices) == matrix.shape[0]
                else take_rows(xp, matrix, query_indices)
            )
            entry_rows = indptr_to_rows(xp, part.indptr, len(part.data))
            rdists = part.data.astype(np.float64, copy=False)
            pairs = NeighborPairs(
                entry_rows, part.indices, xp.maximum(rdists, 0) if has_negative else rdists
            )
            yield 0, len(query_indices), SparseBlock(xp, pairs)
            return
        for start, stop in iter_block_ranges(len(query_indices), X.n_samples):
            rows = query_indices[start:stop]
            values = upcast_half(matrix.take(rows, axis=0))
            if queries is None:
                if is_asymmetric:
                    values = xp.minimum(values, upcast_half(matrix.take(rows, axis=1)).T)
                values[xp.arange(len(rows)), rows] = 0
            yield start, stop, DenseBlock(X, xp.maximum(values, 0) if has_negative else values)

    def iter_upper_blocks() -> Iterator[tuple[int, int, DistanceBlock]]:
        elements_per_row = max(X.n_samples, MAX_BLOCK_ELEMENTS / _STRIP_ROWS)
        for start, stop in iter_block_ranges(X.n_samples, elements_per_row):
            yield start, stop, DenseBlock(X, upcast_half(X.matrix[start:stop, start:]))

    if (
        X.is_sparse
        or is_asymmetric
        or bool((upcast_half(X.matrix.reshape(-1)[:: X.n_samples + 1].copy()) > 0).any())
    ):
        return iter_blocks
    return SymmetricSource(iter_blocks, iter_upper_blocks)


def _is_asymmetric(xp: Any, matrix: Array) -> bool:
    """Return whether `matrix` differs from its transpose; warn if by more than rounding."""
    is_asymmetric = False
    for start in range(0, len(matrix), _STRIP_ROWS):
        upper = upcast_half(matrix[start : start + _STRIP_ROWS, start:])
        lower = upcast_half(matrix[start:, start : start + _STRIP_ROWS].copy()).T
        if not bool((upper != lower).any()):
            continue
        is_asymmetric = True
        smaller = xp.minimum(upper, lower)
        tolerance = _SYMMETRY_TOLERANCE * float(xp.where(smaller < np.inf, smaller, 0).max())
        if bool((xp.maximum(upper, lower) > smaller + tolerance).any()):
            warnings.warn(
                "The precomputed distances are not symmetric: using the minimum of X[i, j] and "
                "X[j, i].",
                stacklevel=2,
            )
            break
    return is_asymmetric


def _symmetrize_graph(xp: Any, graph: CsrMatrix) -> CsrMatrix:
    """Return a graph with both directions of each edge, and a stored zero diagonal."""
    n_samples = graph.shape[0]
    entry_count = len(graph.data)
    rows = indptr_to_rows(xp, graph.indptr, entry_count)
    columns = graph.indices.astype(np.int64)
    keys = xp.concatenate(
        [
            rows * n_samples + columns,
            columns * n_samples + rows,
            xp.arange(n_samples) * (n_samples + 1),
        ]
    )
    values = xp.concatenate([graph.data, graph.data, xp.zeros(n_samples, graph.dtype)])
    order = xp.argsort(keys)
    keys = keys[order]
    is_first = xp.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    keys = keys[xp.flatnonzero(is_first)]
    min_distances = xp.full(len(keys), np.inf)
    scatter_min(xp, min_distances, xp.cumsum(is_first) - 1, values[order].astype(np.float64))
    rows = keys // n_samples
    offsets = lengths_to_indptr(xp, count_values(xp, rows, n_samples))
    return CsrMatrix(
        min_distances, (keys - rows * n_samples).astype(np.int32), offsets, graph.shape
    )
