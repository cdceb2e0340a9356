"""Ward's final rounds in one kernel call, once Python and tree overhead exceed all-pairs work.

A matrix holds the pairwise merge costs, updated by the Lance-Williams formula. It is only a filter:
`compute_ward_cost` decides among the candidates near the minimum, so the merges equal those of the
tree search.
"""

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
from ...jit.vector import Pointer, minimum
from ...protocols.hierarchy import Merges, NearestClusters, WardClusters
from ..distance.exact_distance import RowView
from .reciprocal import record_reciprocal_pairs
from .ward_clusters import compute_ward_cost, merge_centroids

# These margins far exceed the rounding and underflow errors of the Lance-Williams formula.
_RELATIVE_FACTOR = 1 + 2.0**-20
_ABSOLUTE_ERROR = 2.0**-1000


@jit_kernel
def _fill_cost_matrix(
    work_range: WorkRange,
    X: RowView,
    clusters: WardClusters,
    cluster_ids: np.ndarray,
    matrix: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    pitch = matrix.shape[1]
    for i in range(work_range.start, work_range.stop):
        for j in range(i):
            cost = compute_ward_cost(
                X, clusters, np.int64(cluster_ids[i]), np.int64(cluster_ids[j])
            )
            offset_pointer(matrix, i * pitch)[j] = offset_pointer(matrix, j * pitch)[i] = cost


@jit_function
def _find_nearest_cluster(
    X: RowView,
    clusters: WardClusters,
    cluster_id: int,
    row: Pointer,
    cluster_ids: Pointer,
    pitch: int,
) -> tuple[int, float]:
    min_costs = splat8(np.inf)
    for j in range(0, pitch, 8):
        min_costs = minimum(load8(row, j), min_costs)
    limit = reduce_min(min_costs) * _RELATIVE_FACTOR + _ABSOLUTE_ERROR
    best = cluster_id
    best_cost = np.inf
    for j in range(0, pitch, 8):
        candidate_mask = movemask(load8(row, j) <= limit)
        while candidate_mask:
            slot = j + find_lowest_bit(candidate_mask)
            other = int(np.int64(cluster_ids[slot]))
            candidate_mask = candidate_mask & candidate_mask - 1
            cost = compute_ward_cost(X, clusters, cluster_id, other) if X.values.size else row[slot]
            if (
                best == cluster_id
                or cost < best_cost
                or (cost == best_cost and cluster_id ^ other < cluster_id ^ best)
            ):
                best = other
                best_cost = cost
    return best, best_cost


@jit_inline
def _update_cost_matrix(matrix: np.ndarray, sizes: Pointer, a: int, b: int) -> None:
    """Merge slot `b` into slot `a`. NaN marks an inactive pair."""
    m, pitch = matrix.shape
    x = offset_pointer(matrix, a * pitch)
    y = offset_pointer(matrix, b * pitch)
    pair_cost = x[b]
    x_size = sizes[a]
    y_size = sizes[b]
    for j in range(0, pitch, 8):
        other_sizes = load8(sizes, j)
        inverse_size = 1.0 / (other_sizes + (x_size + y_size))
        total = (
            load8(x, j) * ((other_sizes + x_size) * inverse_size)
            - other_sizes * inverse_size * pair_cost
        )
        store_vector(x, j, total + load8(y, j) * ((other_sizes + y_size) * inverse_size))
    sizes[a] += y_size
    for j in range(m):
        row = offset_pointer(matrix, j * pitch)
        row[a] = x[j]
        row[b] = np.nan


@jit_kernel
def _run_dense_rounds(
    X: RowView,
    clusters: WardClusters,
    cluster_ids: np.ndarray,
    slots: np.ndarray,
    matrix: np.ndarray,
    sizes: np.ndarray,
    nearest_clusters: NearestClusters,
    merges: Merges,
    id_buffers: np.ndarray,
    n_queries: int,
) -> None:
    """On entry, `id_buffers` has the layout that `record_reciprocal_pairs` writes."""
    m, pitch = matrix.shape
    query_ids = offset_pointer(id_buffers, 0)
    active_ids = offset_pointer(id_buffers, m)
    n_active = m
    for slot in range(m):
        slots[cluster_ids[slot]] = slot
        sizes[slot] = clusters.sizes[cluster_ids[slot]]
    while n_active > 1:
        for i in range(n_queries):
            cluster_id = np.int64(query_ids[i])
            row = offset_pointer(matrix, slots[cluster_id] * pitch)
            other, nearest_clusters.costs[cluster_id] = _find_nearest_cluster(
                X, clusters, cluster_id, row, offset_pointer(cluster_ids, 0), pitch
            )
            nearest_clusters.neighbors[cluster_id] = other
        if not n_queries:  # break a nearest-neighbor cycle, as `merge_in_rounds` does
            cluster_id = np.int64(active_ids[0])
            for i in range(n_active):
                cluster_id = (
                    np.int64(active_ids[i])
                    if nearest_clusters.costs[active_ids[i]] < nearest_clusters.costs[cluster_id]
                    else cluster_id
                )
            nearest_clusters.neighbors[nearest_clusters.neighbors[cluster_id]] = cluster_id
            neighbor = nearest_clusters.neighbors[cluster_id]
            nearest_clusters.costs[neighbor] = nearest_clusters.costs[cluster_id]
        n_merges = nearest_clusters.heights.size - n_active
        n_queries, n_active = record_reciprocal_pairs(
            nearest_clusters, active_ids, n_active, merges, id_buffers
        )
        for merge in range(n_merges, nearest_clusters.heights.size - n_active):
            a = np.int64(merges.first[merge])
            b = np.int64(merges.second[merge])
            merge_centroids(X, clusters, a, b)
            _update_cost_matrix(
                matrix, offset_pointer(sizes, 0), np.int64(slots[a]), np.int64(slots[b])
            )


def compute_cost_matrix(X: RowView, clusters: WardClusters, active_ids: np.ndarray) -> np.ndarray:
    """Return the pairwise costs, with NaN on the diagonal and as padding to a multiple of 8."""
    m = len(active_ids)
    matrix = np.full((m, m + -m % 8), np.nan)
    ParallelFor(m, m * (1.5 + 0.07 * X.values.shape[1])).run_kernel(
        _fill_cost_matrix, X, clusters, active_ids, matrix
    )
    return matrix


def run_dense_rounds(
    X: RowView,
    clusters: WardClusters,
    matrix: np.ndarray,
    nearest_clusters: NearestClusters,
    query_ids: np.ndarray,
    active_ids: np.ndarray,
    merges: Merges,
) -> None:
    """Overwrites `matrix`. If `X` has no features, the costs in `matrix` are used unrefined."""
    id_buffers = np.empty((3, len(active_ids)), np.int32)
    slots = np.empty(len(clusters.sizes), np.int32)
    id_buffers[0, : len(query_ids)] = query_ids
    id_buffers[1] = active_ids
    sizes = np.zeros(matrix.shape[1])
    _run_dense_rounds(
        X,
        clusters,
        active_ids,
        slots,
        matrix,
        sizes,
        nearest_clusters,
        merges,
        id_buffers,
        len(query_ids),
    )
