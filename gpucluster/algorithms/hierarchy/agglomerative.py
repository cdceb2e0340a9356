"""Builds the agglomerative hierarchy with the algorithm that suits the linkage."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...backend import Backend
from ...backend.host.merge_tree import LOWER_NODE, LOWER_ROW, NEARER_ROW_0, MergeTree
from ...backend.matrix import Array, CsrMatrix, Matrix, upcast_half
from ...backend.metric import COSINE, EUCLIDEAN, Metric
from ...backend.points import Points
from ...backend.progress import ProgressCallback
from ...backend.protocols.neighbors import Edges
from ...data.blocks import iter_block_ranges
from ..distance.precomputed import check_non_negative
from ..neighbors.boruvka import build_spanning_tree, sort_edges_to_host
from ..neighbors.search import NeighborSearch
from ..neighbors.ties import sort_tied_edges
from ..progress import track_progress
from .connectivity import ConnectivityGraph, compute_constrained_merges
from .pairwise_linkage import compute_pairwise_merges
from .ward import compute_ward_merges

LINKAGE_METHODS = "ward", "single", "average", "complete"

_PRIM_METRICS = {
    *("braycurtis", "canberra", "chebyshev", "cityblock", "dice", "euclidean", "hamming"),
    *("haversine", "jaccard", "l1", "l2", "mahalanobis", "manhattan", "matching", "minkowski"),
    *("rogerstanimoto", "russellrao", "seuclidean", "sokalmichener", "sokalsneath"),
}
"""The metrics under which scikit-learn's single linkage follows Prim's algorithm."""


class HierarchyFit(NamedTuple):
    """The state of a fitted model, on the host. The tree is always complete."""

    tree: MergeTree
    method: str
    min_clusters_for_early_stop: float  # as in scikit-learn's compute_full_tree


def build_hierarchy(
    backend: Backend,
    matrix: Matrix,
    method: str,
    metric: str | Callable[..., float],
    graph: ConnectivityGraph | None = None,
    verbose: int = 0,
) -> MergeTree:
    """`matrix` has at least two rows. With a `graph`, only adjacent clusters can merge."""
    n_samples = matrix.shape[0]
    child_order = LOWER_NODE
    matrix = _validate_input(backend, matrix, method, metric)
    title = f"{method.capitalize()} linkage"
    with track_progress(verbose, title, n_samples - 1, "merge") as on_progress:
        if graph is None:
            merges = _compute_unconstrained_merges(backend, matrix, method, metric, on_progress)
        else:
            merges = compute_constrained_merges(backend, matrix, method, metric, graph, on_progress)
    if not np.isfinite(merges.rdists.max()):
        raise ValueError(
            f"Some {method} linkage distances are infinite or undefined under metric={metric!r}: "
            "check X for constant rows, zero rows, and values near the maximum of its dtype."
        )
    if method == "single" and graph is not None:
        child_order = LOWER_ROW
    elif method == "single" and isinstance(metric, str) and metric in _PRIM_METRICS:
        child_order = NEARER_ROW_0
    return MergeTree.from_merges(*merges, child_order)


def _compute_unconstrained_merges(
    backend: Backend, matrix: Matrix, method: str, metric: Any, on_progress: ProgressCallback
) -> Edges:
    """Return the merges on the host, by ascending height."""
    if method == "single":
        neighbor_search = NeighborSearch(backend, matrix, metric)
        on_progress(neighbor_search.n_samples - neighbor_search.points.n_samples)
        edges = build_spanning_tree(neighbor_search, on_progress=on_progress)
        sort_tied_edges(backend, edges)
        return edges
    if method == "ward":
        with np.errstate(over="ignore"):  # `build_hierarchy` rejects infinite heights
            merges = compute_ward_merges(backend, matrix, on_progress)
    else:
        merges = compute_pairwise_merges(backend, matrix, method, metric, None, on_progress)
    return sort_edges_to_host(backend, *merges)  # children stay before their parents


def _validate_input(backend: Backend, matrix: Matrix, method: str, metric: Any) -> Matrix:
    if method == "ward" and metric not in ("euclidean", "l2"):
        raise ValueError(f"Ward can only work with euclidean distances; got metric={metric!r}.")
    if isinstance(matrix, CsrMatrix) and (method == "ward" or metric == "precomputed"):
        operation = "Ward's linkage" if method == "ward" else "metric='precomputed'"
        raise ValueError(f"{operation} needs dense data, but X is sparse: use X.toarray().")
    if metric == "precomputed":
        return _mirror_upper_triangle(backend, matrix)
    if metric == "cosine":
        points = Points(backend, matrix, Metric(COSINE))
        points.check_finite()
        if bool((points.inverse_norms == 0).any()):
            raise ValueError("The cosine metric cannot be used when X contains zero vectors.")
    return matrix


def _mirror_upper_triangle(backend: Backend, matrix: Array) -> Array:
    """Return the symmetric matrix of the upper triangle, or `matrix` itself if it is equal."""
    xp = backend.xp
    n_samples = len(matrix)
    if matrix.shape != (n_samples, n_samples):
        raise ValueError(f"Precomputed distances must be square; got the shape {matrix.shape}.")
    max_abs = Points(backend, matrix, Metric(EUCLIDEAN)).magnitude_range.max_abs
    indices = xp.arange(n_samples)
    result = matrix
    for start, stop in iter_block_ranges(n_samples, n_samples):
        original = upcast_half(matrix[start:stop])
        rows = indices[start:stop, None]
        part = xp.where(rows < indices, original, upcast_half(matrix[:, start:stop].copy()).T)
        part[xp.arange(stop - start), indices[start:stop]] = 0
        check_non_negative(min_distance := float(part.min()), max_abs)
        if min_distance < 0:
            part = xp.maximum(part, 0)
        if result is matrix and bool((part != original).any()):
            backend.check_available_memory(
                n_samples * n_samples * part.itemsize, "A symmetric copy of the distances"
            )
            result = upcast_half(matrix).copy()
        if result is not matrix:
            result[start:stop] = part
    return result
