"""Merging reciprocal nearest neighbors (cuda_kernels/hierarchy/reciprocal.cu)."""

import cupy
import numpy as np

from ...matrix import Array
from ...protocols.hierarchy import Merges, NearestClusters, NearestClusterUpdates
from ..launch import get_device_limits, get_kernel

_WARPS_PER_SM = 16  # limited because each warp sums the `state_counts` of all earlier warps


def merge_reciprocal_neighbors(
    nearest_clusters: NearestClusters,
    updates: NearestClusterUpdates,
    active_ids: Array,
    merges: Merges,
) -> tuple[Array, Array]:
    active_count = len(active_ids)
    update_count = len(updates.query_ids)
    items_per_warp = 32 * -(-active_count // (32 * _WARPS_PER_SM * get_device_limits().sm_count))
    warp_count = -(-active_count // items_per_warp)
    merge_count = len(nearest_clusters.heights) - active_count
    state_counts = cupy.empty((warp_count, 3), np.int32)
    list_lengths = cupy.empty(2, np.int32)
    next_query_ids = cupy.empty(active_count, np.int32)
    next_active_ids = cupy.empty(active_count, np.int32)
    args = nearest_clusters, active_ids, active_count, items_per_warp, state_counts
    get_kernel("scatter_nearest")(update_count, nearest_clusters, *updates, update_count)
    get_kernel("count_cluster_states")(32 * warp_count, *args)
    get_kernel("compact_cluster_lists")(
        32 * warp_count, *args, next_query_ids, next_active_ids, merges, merge_count, list_lengths
    )
    next_query_count, next_active_count = list_lengths.get().tolist()
    return next_query_ids[:next_query_count], next_active_ids[:next_active_count]
