"""k-nearest-neighbor search, and the distance to the k-th neighbor."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array, CsrMatrix, Matrix
from ...backend.metric import EUCLIDEAN, Metric
from ...backend.progress import ProgressCallback, ignore_progress
from ...backend.protocols.neighbors import NeighborIndex, SupportsBruteForce
from ...data.duplicates import has_many_duplicates
from ..distance.pairwise import wrap_operands
from ..distance.rdist import dist_to_rdist
from .search import NeighborSearch

_BYTES_PER_NEIGHBOR = 36  # an index and an rdist, plus their copies in the output
_MIN_CENTERS_FOR_TREE = 4096


def find_nearest_rows(
    backend: Backend,
    X: Matrix,
    Y: Matrix,
    k: int,
    metric: str | Callable[..., float] = "euclidean",
    options: dict[str, Any] | None = None,
    on_progress: ProgressCallback = ignore_progress,
) -> tuple[Array, Array]:
    """Return the float64 distances and int32 indices of the `k` nearest rows of `Y` for `X`."""
    query_count = X.shape[0]
    name = "X" if Y is X else "Y"
    backend.check_available_memory(
        _BYTES_PER_NEIGHBOR * query_count * k, f"A list of {query_count:,} x {k:,} neighbors"
    )
    neighbor_search = NeighborSearch(backend, Y, metric, options, merge_duplicates=False, name=name)
    kept = None
    is_dense = neighbor_search.is_native and not neighbor_search.points.is_sparse
    may_use_brute_force = is_dense and not isinstance(X, CsrMatrix)
    if (
        may_use_brute_force
        and isinstance(backend, SupportsBruteForce)
        and backend.supports_brute_force(neighbor_search.points, query_count, k)
    ):
        neighbors, rdists = backend.search_brute_force(
            neighbor_search.points, neighbor_search.validate_operand(X), k
        )
        on_progress(query_count)
        return neighbor_search.rdist_to_dist(rdists), neighbors
    if is_dense and has_many_duplicates(backend, Y):
        kept = _select_first_k_duplicates(backend, Y, k)
        neighbor_search = NeighborSearch(
            backend, Y.take(kept, axis=0), metric, options, merge_duplicates=False
        )
    if Y is X and kept is None:
        neighbors, rdists = (
            to_row_order(neighbor_search.index, part)
            for part in neighbor_search.index.find_k_nearest(k, None, on_progress)
        )
    else:
        queries = neighbor_search.validate_operand(X)
        neighbors, rdists = neighbor_search.select_index(queries).find_k_nearest(
            k, queries, on_progress
        )
    return neighbor_search.rdist_to_dist(rdists), neighbors if kept is None else kept[neighbors]


def compute_kth_rdists(
    neighbor_search: NeighborSearch, k: int, on_progress: ProgressCallback = ignore_progress
) -> Array:
    """Return each row's rdist to its `k`-th nearest neighbor, counting the row itself."""
    index = neighbor_search.index
    counts = None if neighbor_search.unique is None else neighbor_search.unique.counts[index.order]
    return neighbor_search.expand_duplicates(
        to_row_order(index, index.compute_kth_rdists(k, counts, None, on_progress))
    )


def to_row_order(index: NeighborIndex, values: Array) -> Array:
    """Permute `values` from the position order of `index` to row order."""
    reordered = values.copy()
    reordered[index.order] = values
    return reordered


def _select_first_k_duplicates(backend: Backend, rows: Array, k: int) -> Array:
    """Return the sorted indices of the first `k` copies of each row. Later ones lose all ties."""
    xp = backend.xp
    first_duplicates = backend.primitives.find_first_duplicates(rows)
    order = xp.argsort(first_duplicates, kind="stable")
    first_duplicates = first_duplicates[order]
    kept = xp.ones(len(rows), bool)
    kept[order[k:]] = first_duplicates[k:] != first_duplicates[:-k]
    return xp.flatnonzero(kept).astype(np.int32)


def find_nearest_centers(backend: Backend, X: Array, centers: Array, radius: float | None) -> Array:
    """Return each row's nearest center as int64, or -1 if it is beyond `radius`."""
    xp = backend.xp
    rows, center_points = wrap_operands(backend, X, centers, Metric(EUCLIDEAN))
    if center_points.n_samples < _MIN_CENTERS_FOR_TREE:
        labels = backend.distance.compute_argmin(rows, center_points)
    else:
        labels = find_nearest_rows(backend, X, centers, 1)[1].reshape(-1)
    if radius is not None:
        rdists = backend.distance.compute_paired_rdists(
            rows, xp.arange(rows.n_samples, dtype=np.int32), center_points, labels
        )
        labels = xp.where(rdists <= dist_to_rdist(rows, radius), labels, -1)
    return labels.astype(np.int64)
