"""The nearest cluster from k-nearest-neighbor lists (cuda_kernels/hierarchy/knn_linkage.cu)."""

import cupy
import numpy as np

from ...matrix import Array
from ...points import Points
from ...protocols.linkage_matrix import MAX_KNN_CLUSTER_SIZE, KnnLinkageState
from ..launch import get_kernel
from ..structs import ceil_power_of_two, make_row_view


def find_nearest_clusters_from_knn(
    X: Points, state: KnnLinkageState, query_ids: Array, complete_linkage: bool
) -> tuple[Array, Array]:
    query_count = len(query_ids)
    k = state.neighbors.shape[1]
    out = cupy.empty(query_count, np.int32), cupy.empty(query_count)
    table_capacity = ceil_power_of_two(k * (2 if complete_linkage else MAX_KNN_CLUSTER_SIZE), 2**30)
    args = (
        make_row_view(X, 1.0 if state.precomputed else X.scale),
        X.metric.epilogue,
        state,
        k,
        query_ids,
        query_count,
        complete_linkage,
        table_capacity,
        *out,
    )
    get_kernel("find_nearest_clusters_from_knn")(
        32 * query_count, *args, block_size=32, shared_bytes=8 * table_capacity, blocks_per_sm=32
    )
    return out
