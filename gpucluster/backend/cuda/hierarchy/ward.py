"""Ward's linkage (cuda_kernels/hierarchy/ward_clusters.cu and ward_search.cu)."""

import cupy
import numpy as np

from ...local_origins import CENTROID_PADDING, LocalRows
from ...matrix import Array
from ...points import Points
from ...protocols.hierarchy import WardClusters
from ..launch import get_device_limits, get_kernel
from ..neighbors import tree
from ..neighbors.tree import ExactTables, Tree
from ..neighbors.tree_build import (
    LEAF_SIZE,
    TreeBuilder,
    TreeRows,
    build_exact_boxes,
    compute_node_ranges,
)
from ..structs import ceil_power_of_two, make_row_view

MAX_TERMS_FOR_BRUTE_FORCE = 2**26
"""The float64 terms of a brute-force search that costs as much as the launches of a tree search."""

_RESORT_FRACTION = 0.6  # the tree is sorted again when this fraction of its clusters is active
_MAX_BRUTE_FORCE_BLOCK_SIZE = 512
_MIN_FEATURES_FOR_EIGHT_LANES = 32


class CudaWardLinkage:
    def __init__(self, X: Points, counts: Array | None) -> None:
        self.rows = make_row_view(X, X.scale)
        self.centroids = WardClusters.from_points(X, counts)
        self.tree = _CentroidTree(X, self.centroids)
        self.merge_clusters(cupy.arange(X.n_samples, dtype=np.int32), None)

    def find_nearest_clusters(self, query_ids: Array, active_ids: Array) -> tuple[Array, Array]:
        query_count = len(query_ids)
        active_count = len(active_ids)
        n_features = self.rows.n_features
        out = (cupy.empty(query_count, np.int32), cupy.empty(query_count))
        cluster_args = (self.rows, self.centroids)
        pair_count = max(query_count, get_device_limits().sm_count) * active_count
        if pair_count * (n_features + 4) > MAX_TERMS_FOR_BRUTE_FORCE:
            self.tree.find_nearest_clusters(query_ids, active_ids, *out)
            return out
        lanes = 8 if n_features >= _MIN_FEATURES_FOR_EIGHT_LANES else 1
        thread_count = active_count * lanes // 8 + 1
        block_size = max(32, ceil_power_of_two(thread_count, _MAX_BRUTE_FORCE_BLOCK_SIZE))
        kernel = get_kernel("find_ward_neighbors_brute_force", INPUT_DTYPE=self.rows.type)
        args = *cluster_args, query_ids, query_count, active_ids, active_count, lanes, *out
        kernel(query_count * block_size, *args, block_size=block_size)
        return out

    def merge_clusters(self, kept_ids: Array, absorbed_ids: Array | None) -> None:
        lanes = ceil_power_of_two(self.rows.n_features, 32)
        cluster_count = len(kept_ids)
        kernel = get_kernel("merge_centroids", INPUT_DTYPE=self.rows.type)
        args = self.rows, self.centroids, kept_ids, absorbed_ids, cluster_count, lanes
        kernel(cluster_count * lanes, *args)


class _CentroidTree(Tree):
    """A merged cluster keeps the position of its first cluster; each search refits the boxes."""

    def __init__(self, X: Points, clusters: WardClusters) -> None:
        self.X = X
        self.clusters = clusters
        self.approx_points = clusters.get_approx_points(X)
        self.builder = TreeBuilder(self.approx_points)
        self.n_samples = 0
        self.positions = cupy.empty(X.n_samples, np.int32)

    def find_nearest_clusters(self, query_ids: Array, active_ids: Array, *out: Array) -> None:
        is_first_search = not self.n_samples
        if not 0 < _RESORT_FRACTION * self.n_samples < len(active_ids):
            self._sort_clusters(active_ids)
        self.points, rows, coordinates = self._pack_clusters(self.cluster_ids)
        self._set_rows(rows)
        if is_first_search and self._use_local_origins():
            self._sort_clusters(active_ids)
            self.find_nearest_clusters(query_ids, active_ids, *out)
            return
        sizes = self.clusters.sizes.take(self.cluster_ids)
        query_order = cupy.argsort(self.positions.take(query_ids))
        queries, query_rows, query_coordinates = self._pack_clusters(query_ids.take(query_order))
        tables = ExactTables()
        if self.local_origins:
            boxes = build_exact_boxes(coordinates, rows, self.n_samples)
            operands = (query_coordinates, coordinates)
            tables = ExactTables(
                *operands, boxes, query_rows.regions, self.X.n_features, CENTROID_PADDING
            )
        cluster_args = make_row_view(self.X, self.X.scale), self.clusters
        tree_clusters = self.cluster_ids, sizes, compute_node_ranges(sizes)
        args = *cluster_args, tree_clusters, query_ids, query_order, *out
        query_struct = self._make_sorted_rows_struct(queries, query_rows)
        job_count = len(query_rows.order) // LEAF_SIZE
        self._run_jobs("find_ward_neighbors_tree", query_struct, tables, job_count, args)

    def _use_local_origins(self) -> bool:
        """Switch to local origins, and return True, if `approx_points` do not resolve the rows."""
        if self.n_samples < tree.MIN_ROWS_FOR_FLOAT64_BOXES:
            return False
        origins = self.builder.detect_local_origins(
            self.X, self.cluster_ids, self.rows.packed, self.boxes
        )
        if origins is None:
            return False
        local_rows = origins.localize_rows(self.X, self.X)
        self.local_origins = origins
        self.regions = local_rows.regions
        if local_rows.points:
            self.builder = TreeBuilder(local_rows.points, is_local=True)
            rdist_to_packed_scale = origins.get_rdist_to_packed_scale(self.X)
            self.clusters = self.clusters._replace(rdist_to_packed_scale=rdist_to_packed_scale)
        return True

    def _localize_clusters(self, cluster_ids: Array) -> LocalRows | None:
        origins = self.local_origins
        offsets = self.clusters.offsets
        return origins and origins.localize_centroids(self.X, offsets, self.regions, cluster_ids)

    def _sort_clusters(self, active_ids: Array) -> None:
        order = self.builder.find_order(
            self.approx_points.take_rows(active_ids), self._localize_clusters(active_ids)
        )[0]
        self.n_samples = len(active_ids)
        self.cluster_ids = active_ids.take(order[: len(active_ids)])
        self.positions[self.cluster_ids] = cupy.arange(self.n_samples, dtype=np.int32)

    def _pack_clusters(self, cluster_ids: Array) -> tuple[Points, TreeRows, Array | None]:
        """Return the approximate centroids, their packed form, and any exact coordinates."""
        points = self.approx_points.take_rows(cluster_ids)
        local_rows = self._localize_clusters(cluster_ids)
        cluster_count = len(cluster_ids)
        padded_count = cluster_count + -cluster_count % LEAF_SIZE
        order = cupy.minimum(cupy.arange(padded_count, dtype=np.int32), np.int32(cluster_count - 1))
        coordinates = local_rows.coordinates.take(order, axis=0) if local_rows else None
        return points, self.builder.pack_in_order(points, order, local_rows), coordinates
