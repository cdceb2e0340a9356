"""Ward's linkage on a k-d tree.

A merged cluster takes the tree position of its first child. The tree is rebuilt when too many
positions are inactive.
"""

import numpy as np

from ...jit.threads import ParallelFor
from ...local_origins import CENTROID_PADDING, LocalOrigins, LocalRows
from ...packing import L2_UNEXPANDED
from ...points import Points
from ...progress import ignore_progress
from ...protocols.hierarchy import Merges, NearestClusters, SupportsFinalRounds, WardClusters
from ..distance.exact_distance import get_row_view
from ..distance.pack import get_panels
from ..distance.tile import PANEL
from ..neighbors.batches import run_queries
from ..neighbors.exact_tree import NO_TABLES, build_tables, fit_boxes
from ..neighbors.local_tree import (
    build_local_tree_data,
    choose_local_projection,
    detect_local_origins,
)
from ..neighbors.projection import choose_projection, compute_projected_coords
from ..neighbors.query import make_query_context
from ..neighbors.tree_build import KdTreeData, build_tree_data
from .ward_clusters import merge_pairs
from .ward_dense import compute_cost_matrix, run_dense_rounds
from .ward_search import (
    WORKSPACE_SIZE,
    TreePositions,
    WardQuery,
    query_ward_neighbors,
    sort_query_positions,
    update_tree,
)

# Projection makes the distances of every round cheaper, but merged clusters must be reprojected.
_MIN_FEATURES_FOR_PROJECTION = 11
_MIN_ROWS_FOR_ROTATION = 2**15
_DISABLED = 2**31
# Up to this value of `n_clusters**2 * n_features`, projection costs more than it saves.
MAX_WORK_FOR_UNPROJECTED = 2**23

# Up to this value of `n_clusters**2 * (n_features + _WORK_PER_PAIR)`, a cost matrix is faster.
MAX_WORK_FOR_DENSE = 2**21
_WORK_PER_PAIR = 24

MIN_INACTIVE_FOR_REBUILD = 400
_MAX_COORDS_FOR_LATE_REBUILD = 4
_EMPTY_IDS = np.empty(0, np.int32)
_EMPTY_COORDS = np.empty((0, 0), np.float32)
_EMPTY_PANELS = np.empty(0, np.float32)


class CpuWardLinkage(SupportsFinalRounds):
    local_origins: LocalOrigins | None = None

    def __init__(self, X: Points, counts: np.ndarray | None) -> None:
        self.rows = get_row_view(X, X.scale)
        self.centroids = WardClusters.from_points(X, counts)
        if self._should_use_dense(X.n_samples):
            return
        cluster_ids = np.arange(X.n_samples, dtype=np.int32)
        self._merge_centroids(cluster_ids, _EMPTY_IDS)
        self.points = self.centroids.get_approx_points(X)
        is_small = X.n_samples**2 * X.n_features <= MAX_WORK_FOR_UNPROJECTED
        min_features_for_projection = _DISABLED if is_small else _MIN_FEATURES_FOR_PROJECTION
        self.projection = choose_projection(
            self.points, min_features_for_projection, _MIN_ROWS_FOR_ROTATION
        )
        self.positions = cluster_ids.copy()
        self.neighbors = cluster_ids.copy()
        self.costs = np.empty(X.n_samples)
        tree_data = build_tree_data(self.points, self.projection)
        if origins := detect_local_origins(X, self.projection, tree_data):
            self.local_origins = origins
            self.X = X
            self.local_rows = origins.localize_rows(X, X)
            self.projection = choose_local_projection(
                X, origins, self.local_rows, min_features_for_projection
            )
            self.centroids = self.centroids._replace(
                rdist_to_packed_scale=origins.get_rdist_to_packed_scale(X)
            )
            tree_data = build_local_tree_data(self.local_rows, self.projection)
        self._rebuild_tree(cluster_ids, tree_data)

    def run_final_rounds(
        self,
        nearest_clusters: NearestClusters,
        query_ids: np.ndarray,
        active_ids: np.ndarray,
        merges: Merges,
    ) -> bool:
        if use_dense := self._should_use_dense(len(active_ids)):
            clusters = self.rows, self.centroids
            matrix = compute_cost_matrix(*clusters, active_ids)
            run_dense_rounds(*clusters, matrix, nearest_clusters, query_ids, active_ids, merges)
        return use_dense

    def find_nearest_clusters(
        self, query_ids: np.ndarray, active_ids: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        n_positions = len(self.tree_data.order)
        n_coords = self.projection.n_coords or self.points.n_features
        # With more coordinates, the tree prunes fewer of the inactive positions.
        max_inactive_fraction = 0.5 if n_coords <= _MAX_COORDS_FOR_LATE_REBUILD else 0.3
        max_inactive = max(MIN_INACTIVE_FOR_REBUILD, max_inactive_fraction * n_positions)
        if n_positions - len(active_ids) > max_inactive:
            self._rebuild_tree(active_ids, self._build_tree_data(active_ids))
        query_positions = np.empty(len(query_ids) + PANEL, np.int32)
        sort_query_positions(self.tree_positions, query_ids, query_positions)
        query = WardQuery(
            X=self.rows,
            centroids=self.centroids,
            tree_positions=self.tree_positions,
            neighbors=self.neighbors,
            costs=self.costs,
        )
        context = self.context._replace(query_positions=query_positions[:-PANEL])
        run_queries(
            query_ward_neighbors,
            context,
            query,
            ignore_progress,
            None,
            workspace_size=WORKSPACE_SIZE,
        )
        return self.neighbors.take(query_ids), self.costs.take(query_ids)

    def merge_clusters(self, kept_ids: np.ndarray, absorbed_ids: np.ndarray) -> None:
        self._merge_centroids(kept_ids, absorbed_ids)
        coords = _EMPTY_COORDS
        packed_panels = _EMPTY_PANELS
        merged_points = None
        if self.local_origins:
            merged_points = self._update_local_rows(kept_ids).points
        elif self.projection.axes is not None:
            merged_points = self.points.take_rows(kept_ids)
        if merged_points:
            coords = compute_projected_coords(merged_points, self.projection)
            if self.projection.is_high_dimensional:
                packed_panels = get_panels(merged_points)
        update_tree(
            self.tree_data,
            self.tree_positions,
            self.centroids,
            kept_ids,
            absorbed_ids,
            coords,
            packed_panels,
        )
        if self.local_origins:
            is_stale = np.zeros(len(self.tree_data.coords), bool)
            is_stale[self.positions.take(np.append(kept_ids, absorbed_ids)) // PANEL] = True
            coordinates = self.local_rows.coordinates
            weights = self.tree_positions.weights
            node_records = self.tree_data.node_records
            fit_boxes(
                self.context.exact, node_records, coordinates, weights, is_stale, L2_UNEXPANDED
            )

    def _update_local_rows(self, cluster_ids: np.ndarray) -> LocalRows:
        assert self.local_origins
        regions = self.local_rows.regions
        offsets = self.centroids.offsets
        rows = self.local_origins.localize_centroids(self.X, offsets, regions, cluster_ids)
        self.local_rows.coordinates[cluster_ids] = rows.coordinates
        return rows

    def _build_tree_data(self, active_ids: np.ndarray) -> KdTreeData:
        if self.local_origins:
            return build_local_tree_data(self._update_local_rows(active_ids), self.projection)
        work = len(active_ids) ** 2 * self.points.n_features
        if self.projection.axes is not None and work <= MAX_WORK_FOR_UNPROJECTED:
            self.projection = choose_projection(self.points, _DISABLED, _DISABLED)
        return build_tree_data(self.points.take_rows(active_ids), self.projection)

    def _should_use_dense(self, n_clusters: int) -> bool:
        return n_clusters**2 * (self.rows.values.shape[1] + _WORK_PER_PAIR) <= MAX_WORK_FOR_DENSE

    def _merge_centroids(self, kept: np.ndarray, absorbed: np.ndarray) -> None:
        parallel_for = ParallelFor(len(kept), 6 + 0.7 * self.rows.values.shape[1])
        parallel_for.run_kernel(merge_pairs, self.rows, self.centroids, kept, absorbed)

    def _rebuild_tree(self, active_ids: np.ndarray, tree_data: KdTreeData) -> None:
        tree_data = self.tree_data = tree_data._replace(order=active_ids.take(tree_data.order))
        self.positions[tree_data.order] = np.arange(len(active_ids), dtype=np.int32)
        n_leaves = len(tree_data.coords)
        self.tree_positions = TreePositions(
            positions=self.positions,
            weights=np.zeros(n_leaves * PANEL, np.float32),
            max_weights=np.empty(len(tree_data.node_records), np.float32),
            leaf_masks=np.zeros(n_leaves, np.int64),
        )
        update_tree(
            tree_data,
            self.tree_positions,
            self.centroids,
            active_ids,
            _EMPTY_IDS,
            _EMPTY_COORDS,
            _EMPTY_PANELS,
        )
        tables = NO_TABLES
        rdist_to_packed_scale = 1.0
        if self.local_origins:
            rdist_to_packed_scale = self.centroids.rdist_to_packed_scale
            rows = self.local_rows.coordinates, self.local_rows.regions
            tables = build_tables(
                *rows, tree_data.order, tree_data.node_records, L2_UNEXPANDED, CENTROID_PADDING
            )
        self.context = make_query_context(
            self.points, self.projection, tree_data, rdist_to_packed_scale, tables
        )
