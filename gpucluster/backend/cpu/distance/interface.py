"""`DistancePrimitives` on NumPy arrays (protocols/distance.py)."""

from typing import Any

import numpy as np

from ...jit.threads import ParallelFor
from ...matrix import CsrMatrix, Matrix
from ...metric import Metric
from ...packing import L2_EXPANDED, L2_EXPANDED_16BIT, L2_UNEXPANDED, get_unexpanded_op
from ...points import Points
from ...protocols.distance import HamerlyBounds
from ..neighbors import brute_force
from ..primitives import reductions, union_find
from . import argmin, pairwise, sparse, sparse_index
from .exact_distance import fill_assigned_rdists, fill_paired_rdists, get_row_view, make_read_only
from .pack import pack_rows
from .sparse_index import dense_to_csr
from .tile import HAS_INT16_DOT, PANEL

__all__ = [
    "compute_argmin",
    "compute_assigned_rdists",
    "compute_inverse_norms",
    "compute_paired_rdists",
    "compute_pairwise_distances",
    "dense_to_csr",
    "pack_rows",
    "select_approx_distance_op",
    "select_pairwise_distance_op",
    "update_labels_and_bounds",
]

# With at least this many features, the dot-product form is faster than the difference form.
_MIN_FEATURES_FOR_INT16_DOT = 7
_MIN_FEATURES_FOR_DOT = 48

_MIN_TARGETS_FOR_BRUTE_FORCE = 2048


def compute_inverse_norms(matrix: Matrix) -> np.ndarray:
    n, d = matrix.shape
    out = np.empty(n)
    if isinstance(matrix, CsrMatrix):
        arrays = map(make_read_only, (matrix.data, matrix.indices, matrix.indptr))
        reductions.fill_sparse_inverse_norms(*arrays, d, out)
    else:
        ParallelFor(n, 3 + 0.15 * d).run_kernel(
            reductions.fill_dense_inverse_norms, make_read_only(matrix), out
        )
    return out


def select_approx_distance_op(X: Points) -> int:
    n_features = X.coordinates.shape[1]
    distance_op = get_unexpanded_op(X.metric)
    if distance_op != L2_UNEXPANDED:
        return distance_op
    if HAS_INT16_DOT and n_features >= _MIN_FEATURES_FOR_INT16_DOT:
        return L2_EXPANDED_16BIT
    return L2_EXPANDED if n_features >= _MIN_FEATURES_FOR_DOT else L2_UNEXPANDED


def select_pairwise_distance_op(metric: Metric, n_features: int, dtype: np.dtype) -> int:
    distance_op = get_unexpanded_op(metric)
    if distance_op == L2_UNEXPANDED and dtype == np.float64 and n_features >= _MIN_FEATURES_FOR_DOT:
        return L2_EXPANDED
    return distance_op


def compute_pairwise_distances(X: Points, Y: Points, n_batches: int) -> np.ndarray:
    if X.is_sparse:
        return sparse.compute_pairwise_distances(X, Y)
    return pairwise.compute_pairwise_distances(X, Y, n_batches)


def compute_argmin(X: Points, Y: Points) -> np.ndarray:
    if not X.is_sparse:
        if X.n_samples <= PANEL and Y.n_samples >= _MIN_TARGETS_FOR_BRUTE_FORCE:
            return brute_force.search_brute_force(X, Y, 1, X.scale)[0].reshape(-1)
        return argmin.compute_argmin(X, Y)
    bounds = HamerlyBounds.allocate_empty(np, X.n_samples)
    sparse.update_labels_and_bounds(X, Y, None, bounds)
    return bounds.labels


def update_labels_and_bounds(
    X: Points, Y: Points, previous: Points | None, bounds: HamerlyBounds
) -> None:
    (sparse if X.is_sparse else argmin).update_labels_and_bounds(X, Y, previous, bounds)


def compute_assigned_rdists(X: Points, Y: Points, labels: np.ndarray) -> np.ndarray:
    if X.is_sparse:
        return sparse.compute_assigned_rdists(X, Y, labels)
    row_views = (get_row_view(X, X.scale), get_row_view(Y, X.scale))
    out = np.empty(X.n_samples)
    ParallelFor(X.n_samples, 3 + 0.2 * X.n_features).run_kernel(
        fill_assigned_rdists, *row_views, labels, out
    )
    return out


def compute_paired_rdists(
    X: Points, rows: np.ndarray, Y: Points, columns: np.ndarray
) -> np.ndarray:
    get_view: Any = sparse_index.get_sparse_row_view if X.is_sparse else get_row_view
    operands = (
        get_view(X, X.scale),
        union_find.as_index_array(rows),
        get_view(Y, X.scale),
        union_find.as_index_array(columns),
    )
    out = np.empty(len(rows))
    kernel = sparse.fill_paired_rdists if X.is_sparse else fill_paired_rdists
    if len(out):
        ParallelFor(len(out), 10 + X.values_per_row * (1 + 5 * X.is_sparse)).run_kernel(
            kernel, *operands, out
        )
    return out
