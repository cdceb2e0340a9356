"""The first merges of average and complete linkage, from k-nearest-neighbor lists."""

import numpy as np

from ...backend.matrix import Array
from ...backend.protocols.linkage_matrix import KnnLinkageState
from ...data.blocks import iter_block_ranges
from ..neighbors.search import NeighborSearch

KNN_LIST_LENGTH = 64

_MIN_WORK_FOR_LONG_LISTS = 2**21
"""From this work per row in an all-pairs pass, lists of twice the length are faster."""


class KnnLinkage:
    """A `Linkage`. A cluster is its own nearest neighbor if its lists cannot determine one."""

    def __init__(
        self, neighbor_search: NeighborSearch, weights: Array, complete_linkage: bool
    ) -> None:
        self.X = neighbor_search.points
        self.backend = neighbor_search.backend
        self.complete_linkage = complete_linkage
        xp = self.backend.xp
        n_samples = self.X.n_samples
        self.tail_rows = xp.arange(n_samples, dtype=np.int32)
        self.nearest_rows = self.tail_rows.copy()
        self.lower_bounds = xp.zeros(n_samples)  # the latest results of `find_nearest_clusters`
        singleton_state = self.tail_rows.copy(), xp.full(n_samples, -1, np.int32), weights.copy()
        self.state = KnnLinkageState(
            *_build_knn_lists(neighbor_search),
            weights,
            *singleton_state,
            neighbor_search.is_precomputed,
        )

    def find_nearest_clusters(self, query_ids: Array, active_ids: Array) -> tuple[Array, Array]:
        result = self.backend.hierarchy.find_nearest_clusters_from_knn(
            self.X, self.state, query_ids, self.complete_linkage
        )
        self.nearest_rows[query_ids], self.lower_bounds[query_ids] = result
        return result

    def merge_clusters(self, kept_ids: Array, absorbed_ids: Array) -> None:
        state = self.state
        state.next_rows[self.tail_rows.take(kept_ids)] = absorbed_ids
        self.tail_rows[kept_ids] = self.tail_rows.take(absorbed_ids)
        state.sizes[kept_ids] = state.sizes.take(kept_ids) + state.sizes.take(absorbed_ids)
        self.backend.primitives.union_pairs(state.cluster_ids, kept_ids, absorbed_ids)


def supports_knn_linkage(neighbor_search: NeighborSearch) -> bool:
    """Return whether the kernels can compute distances of individual row pairs."""
    is_supported_metric = neighbor_search.is_native or neighbor_search.is_precomputed
    return is_supported_metric and not neighbor_search.points.is_sparse


def _build_knn_lists(neighbor_search: NeighborSearch) -> tuple[Array, Array]:
    """Return the lists in row order, so that no result depends on the order of the index."""
    X = neighbor_search.points
    xp = neighbor_search.backend.xp
    uses_long_lists = (
        neighbor_search.is_native and X.n_samples * (X.n_features + 16) >= _MIN_WORK_FOR_LONG_LISTS
    )
    k = min(X.n_samples, KNN_LIST_LENGTH * (2 if uses_long_lists else 1))
    neighbor_search.backend.check_available_memory(
        24 * X.n_samples * k, f"Storing {k} nearest neighbors for each of {X.n_samples:,} rows"
    )
    index = neighbor_search.index
    positions = xp.empty(X.n_samples, np.int32)
    positions[index.order] = xp.arange(X.n_samples, dtype=np.int32)
    neighbors, rdists = index.find_k_nearest(k, None)
    neighbor_search.release_index()
    neighbors = neighbors.take(positions, axis=0)
    distances = xp.empty((X.n_samples, k))
    for start, stop in iter_block_ranges(X.n_samples, k):
        distances[start:stop] = neighbor_search.rdist_to_dist(
            rdists.take(positions[start:stop], axis=0)
        )
    return neighbors, distances
