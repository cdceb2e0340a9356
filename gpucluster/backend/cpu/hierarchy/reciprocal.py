"""Find and record the pairs of reciprocal nearest neighbors."""

import numpy as np

from ...jit.decorators import jit_inline, jit_kernel
from ...jit.simd import offset_pointer
from ...jit.vector import Pointer
from ...protocols.hierarchy import Merges, NearestClusters, NearestClusterUpdates


@jit_inline
def record_merge(nearest_clusters: NearestClusters, merges: Merges, index: int, kept: int) -> None:
    """Write merge number `index`, in which `kept` absorbs its nearest neighbor."""
    heights = offset_pointer(nearest_clusters.heights, 0)
    absorbed = offset_pointer(nearest_clusters.neighbors, kept)[0]
    cost = offset_pointer(nearest_clusters.costs, kept)[0]
    child_height = heights[kept] if heights[kept] > heights[absorbed] else heights[absorbed]
    heights[kept] = offset_pointer(merges.heights, index)[0] = (
        cost if cost > child_height else child_height
    )
    offset_pointer(merges.first, index)[0] = kept
    offset_pointer(merges.second, index)[0] = absorbed


@jit_inline
def record_reciprocal_pairs(
    nearest_clusters: NearestClusters,
    active_ids: Pointer,
    count: int,
    merges: Merges,
    id_buffers: np.ndarray,
) -> tuple[int, int]:
    """Record the reciprocal pairs in `merges`, and return `(n_queries, n_active)`.

    `id_buffers[0]` receives the clusters whose nearest neighbor must be recomputed, and
    `id_buffers[1]`, which may alias `active_ids`, all remaining clusters.
    """
    neighbors = offset_pointer(nearest_clusters.neighbors, 0)
    query_ids = offset_pointer(id_buffers, 0)
    remaining_ids = offset_pointer(id_buffers, id_buffers.shape[1])
    kept = offset_pointer(id_buffers, 2 * id_buffers.shape[1])
    n_queries = n_active = n_pairs = 0
    for i in range(count):
        cluster_id = query_ids[n_queries] = remaining_ids[n_active] = kept[n_pairs] = active_ids[i]
        neighbor = neighbors[cluster_id]
        next_neighbor = neighbors[neighbor]
        is_active = (next_neighbor != cluster_id) | (cluster_id <= neighbor)
        n_queries += (
            is_active & (neighbors[next_neighbor] == neighbor) & (next_neighbor != neighbor)
        )
        n_active += is_active
        n_pairs += (cluster_id < neighbor) & (next_neighbor == cluster_id)
    for i in range(n_pairs):
        record_merge(
            nearest_clusters, merges, nearest_clusters.heights.size - count + i, np.int64(kept[i])
        )
    return n_queries, n_active


@jit_kernel
def _merge_reciprocal_neighbors(
    nearest_clusters: NearestClusters,
    updates: NearestClusterUpdates,
    active_ids: np.ndarray,
    merges: Merges,
    id_buffers: np.ndarray,
) -> tuple[int, int]:
    neighbors = offset_pointer(nearest_clusters.neighbors, 0)
    costs = offset_pointer(nearest_clusters.costs, 0)
    for i in range(updates.query_ids.size):
        cluster_id = offset_pointer(updates.query_ids, i)[0]
        neighbors[cluster_id] = offset_pointer(updates.neighbors, i)[0]
        costs[cluster_id] = offset_pointer(updates.costs, i)[0]
    return record_reciprocal_pairs(
        nearest_clusters, offset_pointer(active_ids, 0), active_ids.size, merges, id_buffers
    )


def merge_reciprocal_neighbors(
    nearest_clusters: NearestClusters,
    updates: NearestClusterUpdates,
    active_ids: np.ndarray,
    merges: Merges,
) -> tuple[np.ndarray, np.ndarray]:
    id_buffers = np.empty((3, len(active_ids)), np.int32)
    n_queries, n_active = _merge_reciprocal_neighbors(
        nearest_clusters, updates, active_ids, merges, id_buffers
    )
    return id_buffers[0, :n_queries], id_buffers[1, :n_active]
