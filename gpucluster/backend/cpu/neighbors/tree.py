"""The CPU k-d tree. It implements `NeighborIndex` (backend/protocols/neighbors.py)."""

import math

import numpy as np

from ...jit.threads import get_num_threads
from ...local_origins import compute_exact_coordinates
from ...matrix import lengths_to_indptr
from ...points import Points
from ...progress import ProgressCallback, ignore_progress
from ...protocols.neighbors import SENTINEL
from ..distance.exact_distance import get_row_view, make_read_only
from ..distance.tile import PANEL
from .batches import Fallback, run_queries
from .boruvka import MinEdgeFinder
from .components import MIXED_TAG, ComponentQuery, label_components, query_components
from .exact_tree import MODE_LOCAL, MODE_OVERLAY, NO_REGIONS, NO_TABLES, ExactTables, build_tables
from .knn import KnnQuery, query_k_nearest
from .knn_bracket import BracketQuery, query_kth_in_bracket
from .local_tree import build_local_tree_data, choose_local_projection, detect_local_origins
from .projection import choose_projection
from .query import QueryContext, make_query_context
from .radius import (
    MinValueQuery,
    ValueSumQuery,
    WeightSumQuery,
    query_min_values,
    query_value_sums,
    query_weight_sums,
)
from .radius_pairs import query_symmetric_weight_sums
from .tree_build import KdTreeData, build_tree_data, compute_node_ranges, copy_with_padding

_ALL_QUERIES = np.empty(0, np.int32)
_UNIT_WEIGHTS = np.empty(0, np.int64)
# Below either limit, building a tree of sampled rows costs more than it saves.
_MIN_K_FOR_BRACKET = 1500
_MIN_QUERIES_FOR_BRACKET = 16
_BRACKET_SAMPLE_STRIDE = 32
_MIN_ROWS_FOR_PROBE = 4096
_BUILD_PAIRS_PER_ROW = 2000  # building the tree costs this many distances per high-dimensional row


def _compute_prefix_sums(weights: np.ndarray | None) -> np.ndarray:
    return _UNIT_WEIGHTS if weights is None else lengths_to_indptr(np, weights)


class CpuKdTree:
    has_weak_pruning = False  # set by `sum_weights_in_radius`; affects only speed

    def __init__(self, X: Points) -> None:
        X.scale  # noqa: B018 (raises if the values cannot be packed)
        self.points = X
        self.projection = choose_projection(X)
        self.tree_data = build_tree_data(X, self.projection)
        self.local_origins = detect_local_origins(X, self.projection, self.tree_data)
        self._tables: tuple[float, KdTreeData, ExactTables] | None = None
        if self.local_origins:
            rows = self.local_origins.localize_rows(X, X)
            self.projection = choose_local_projection(X, self.local_origins, rows)
            self.tree_data = build_local_tree_data(rows, self.projection)
            self.regions = rows.regions
        self.order = self.tree_data.order

    def _get_tables(self, tree_data: KdTreeData) -> ExactTables:
        """Return the float64 tables, cached until `points.scale` or `tree_data` changes."""
        X = self.points
        cached = self._tables
        if cached is None or cached[0] != X.scale or cached[1] is not tree_data:
            X.backend.check_available_memory(
                18 * X.n_samples * X.n_features, f"Searching {X.n_samples:,} rows in float64"
            )
            values = compute_exact_coordinates(X, X.scale)
            regions = self.regions if self.local_origins else NO_REGIONS
            distance_op = self.projection.distance_op
            tables = build_tables(
                values, regions, tree_data.order, tree_data.node_records, distance_op
            )
            cached = self._tables = X.scale, tree_data, tables
        return cached[2]

    def _make_context(
        self, queries: Points | None = None, query_positions: np.ndarray = _ALL_QUERIES
    ) -> QueryContext:
        X = self.points
        projection = self.projection
        origins = self.local_origins
        query_tree_data = self.tree_data
        tables = self._get_tables(self.tree_data) if origins else NO_TABLES
        if origins and queries:
            rows = origins.localize_rows(X, queries)
            query_tree_data = build_local_tree_data(rows, projection)
            tables = tables._replace(queries=rows.coordinates, query_regions=rows.regions)
        elif queries:
            query_tree_data = build_tree_data(queries, projection)
        rdist_to_packed_scale = min((origins or X.packing).packing_scale / X.scale, 2.0**1000)
        context = make_query_context(X, projection, self.tree_data, rdist_to_packed_scale, tables)
        if queries:
            context = context._replace(
                Y=get_row_view(queries, X.scale), queries=query_tree_data, is_self_query=False
            )
        if len(query_positions):
            context = context._replace(query_positions=query_positions)
        return context

    def _make_fallback(self, queries: Points | None = None) -> Fallback:
        def add_exact_boxes(context: QueryContext) -> QueryContext:
            if context.exact.mode == MODE_LOCAL:
                return context._replace(exact=context.exact._replace(query_regions=NO_REGIONS))
            tables = self._get_tables(context.tree)._replace(mode=MODE_OVERLAY)
            if queries:
                coordinates = compute_exact_coordinates(queries, self.points.scale)
                tables = tables._replace(queries=coordinates)
            return context._replace(exact=tables)

        return add_exact_boxes

    def sum_weights_in_radius(
        self,
        max_rdist: float,
        weights: np.ndarray | None,
        stop_count: int | None,
        on_progress: ProgressCallback = ignore_progress,
    ) -> np.ndarray:
        prefix_sums = _compute_prefix_sums(weights)
        out = np.empty(self.points.n_samples, np.int64)
        stop_count = 2**63 - 1 if stop_count is None else int(stop_count)
        context = self._make_context()
        query = WeightSumQuery(
            max_rdist=float(max_rdist),
            prefix_sums=prefix_sums,
            stop_count=stop_count,
            out=out,
            n_leaf_evaluations=np.zeros(1, np.int64),
        )
        self.has_weak_pruning = self._detect_weak_pruning(context, query)
        if not self.has_weak_pruning:
            fallback = self._make_fallback()
            run_queries(
                query_weight_sums, context, query, on_progress, fallback, workspace_size=2 * PANEL
            )
            return out
        query = query._replace(out=copy_with_padding(np.zeros_like(out), np.int64))
        run_queries(
            query_symmetric_weight_sums, context, query, on_progress, None, workspace_size=2 * PANEL
        )
        return np.minimum(query.out, stop_count)

    def _detect_weak_pruning(self, context: QueryContext, query: WeightSumQuery) -> bool:
        """Return whether probe queries evaluate about half of all rows.

        That is the worst case of `query_symmetric_weight_sums`.
        """
        n_leaves = len(self.tree_data.coords)
        if not self.projection.is_high_dimensional or self.points.n_samples < _MIN_ROWS_FOR_PROBE:
            return False
        leaf_offsets = np.arange(1, 32, 2) * n_leaves // 32 * PANEL
        query_positions = np.add.outer(leaf_offsets, np.arange(8)).ravel().astype(np.int32)
        context = context._replace(query_positions=query_positions)
        fallback = self._make_fallback()
        run_queries(
            query_weight_sums, context, query, ignore_progress, fallback, workspace_size=2 * PANEL
        )
        return bool(query.n_leaf_evaluations[0] > 0.45 * n_leaves * len(query_positions))

    def connect_core_points(
        self, max_rdist: float, is_core: np.ndarray, on_progress: ProgressCallback = ignore_progress
    ) -> np.ndarray:
        context = self._make_context()
        n_samples = len(is_core)
        padded_size = len(self.tree_data.coords) * PANEL
        padded_is_core = np.zeros(padded_size, bool)
        padded_is_core[:n_samples] = is_core
        core_masks = np.packbits(padded_is_core, bitorder="little").view(f"<u{PANEL // 8}")
        parents = np.arange(padded_size, dtype=np.int32)
        tags = np.full(len(self.tree_data.node_records), MIXED_TAG, np.int32)
        for is_cross_leaf in False, True:
            query = ComponentQuery(
                max_rdist=float(max_rdist),
                core_masks=core_masks,
                parents=parents,
                tags=tags,
                is_cross_leaf=is_cross_leaf,
            )
            on_pass_progress = on_progress if is_cross_leaf else ignore_progress
            fallback = self._make_fallback() if is_cross_leaf else None
            run_queries(
                query_components, context, query, on_pass_progress, fallback, workspace_size=PANEL
            )
        out = np.empty(n_samples, np.int32)
        label_components(parents, padded_is_core, self.order, out)
        return out

    def find_min_in_radius(
        self,
        max_rdist: float,
        values: np.ndarray,
        queries: Points | np.ndarray,
        on_progress: ProgressCallback = ignore_progress,
    ) -> np.ndarray:
        values = copy_with_padding(values, np.int32)
        if isinstance(queries, Points):
            context = self._make_context(queries)
            out = np.empty(queries.n_samples, np.int32)
        else:
            context = self._make_context(None, np.flatnonzero(queries).astype(np.int32))
            out = values.copy()
            on_progress(len(out) - len(context.query_positions))
            if not len(context.query_positions):
                return out
        if self.has_weak_pruning and not self.local_origins:
            context, values = self._drop_sentinel_rows(context, values)
        node_ranges = compute_node_ranges(context.tree, values)
        query = MinValueQuery(float(max_rdist), values, node_ranges, out)
        fallback = self._make_fallback(queries if isinstance(queries, Points) else None)
        run_queries(query_min_values, context, query, on_progress, fallback, workspace_size=PANEL)
        return out

    def _drop_sentinel_rows(
        self, context: QueryContext, values: np.ndarray
    ) -> tuple[QueryContext, np.ndarray]:
        """Rebuild the tree without the rows whose value is `SENTINEL`, if that saves time."""
        valid_positions = np.flatnonzero(values != SENTINEL)
        n_queries = len(context.query_positions) or len(context.Y.values)
        n_valid = len(valid_positions)
        n_saved_pairs = (len(values) - n_valid) * n_queries
        if not n_valid or n_saved_pairs < _BUILD_PAIRS_PER_ROW * n_valid:
            return context, values
        rows = self.order.take(valid_positions)
        tree_data = build_tree_data(self.points.take_rows(rows), self.projection)
        tree = tree_data._replace(order=rows.take(tree_data.order))
        tree_values = values.take(valid_positions.take(tree_data.order))
        return context._replace(tree=tree), copy_with_padding(tree_values, np.int32)

    def sum_values_in_radius(
        self, max_rdist: float, prefix_sums: np.ndarray, queries: Points
    ) -> np.ndarray:
        out = np.empty((queries.n_samples, prefix_sums.shape[1]), np.int64)
        # One query can be expensive, so small batches keep all threads busy.
        batch_size = min(PANEL, -(-queries.n_samples // (2 * get_num_threads())))
        query = ValueSumQuery(
            float(max_rdist), make_read_only(np.ascontiguousarray(prefix_sums)), out
        )
        workspace_size = 2 * PANEL * (out.shape[1] + 8)
        context = self._make_context(queries)
        fallback = self._make_fallback(queries)
        run_queries(
            query_value_sums,
            context,
            query,
            ignore_progress,
            fallback,
            workspace_size=workspace_size,
            batch_size=batch_size,
        )
        return out

    def find_k_nearest(
        self, k: int, queries: Points | None, on_progress: ProgressCallback = ignore_progress
    ) -> tuple[np.ndarray, np.ndarray]:
        shape = (queries or self.points).n_samples, k
        rows = np.empty(shape, np.int32)
        rdists = np.empty(shape)
        query = KnnQuery.from_arrays(
            int(k), _UNIT_WEIGHTS, int(k), rows.reshape(-1), rdists.reshape(-1)
        )
        self._query_k_nearest(self._make_context(queries), query, queries, on_progress)
        return rows, rdists

    def compute_kth_rdists(
        self,
        k: int,
        counts: np.ndarray | None,
        queries: Points | None,
        on_progress: ProgressCallback = ignore_progress,
    ) -> np.ndarray:
        n_samples = self.points.n_samples
        k = int(k)
        context = self._make_context(queries)
        prefix_sums = _compute_prefix_sums(counts)
        rdists = np.empty(len(context.queries.order))
        counts = _UNIT_WEIGHTS if counts is None else np.array(counts, np.int64)
        query = KnnQuery.from_arrays(k, counts, min(k, n_samples), _ALL_QUERIES, rdists)
        if query.n_retained >= _MIN_K_FOR_BRACKET and len(rdists) >= _MIN_QUERIES_FOR_BRACKET:
            lower_rdists, upper_rdists, bracket_size = self._estimate_brackets(
                k, prefix_sums, queries
            )
            knn_query = KnnQuery.from_arrays(k, counts, bracket_size, _ALL_QUERIES, rdists)
            weight_query = WeightSumQuery(
                max_rdist=0.0,
                prefix_sums=prefix_sums,
                stop_count=k,
                out=_UNIT_WEIGHTS,
                n_leaf_evaluations=_UNIT_WEIGHTS,
            )
            bracket_query = BracketQuery(lower_rdists, upper_rdists, weight_query, knn_query)
            run_queries(
                query_kth_in_bracket,
                context,
                bracket_query,
                on_progress,
                None,
                workspace_size=bracket_query.workspace_size,
                batch_size=knn_query.batch_size,
            )
            tree_order_rdists = rdists if context.is_self_query else rdists[context.queries.order]
            failed_positions = np.flatnonzero(np.isnan(tree_order_rdists))
            if not len(failed_positions):
                return rdists
            context = context._replace(query_positions=failed_positions.astype(np.int32))
            on_progress = ignore_progress
        self._query_k_nearest(context, query, queries, on_progress)
        return rdists

    def _query_k_nearest(
        self,
        context: QueryContext,
        query: KnnQuery,
        queries: Points | None,
        on_progress: ProgressCallback,
    ) -> None:
        run_queries(
            query_k_nearest,
            context,
            query,
            on_progress,
            self._make_fallback(queries),
            workspace_size=query.workspace_size,
            batch_size=query.batch_size,
            neighbor_count=query.n_retained,
        )

    def _estimate_brackets(
        self, k: int, prefix_sums: np.ndarray, queries: Points | None
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """Return rdists that probably enclose each query's k-th, and the expected rows between.

        They come from a sample taken at equal steps of cumulative weight in tree order. Only rows
        near a ball's boundary make its count uncertain, and in low dimensions there are few.
        """
        X = self.points
        n_draws = self.points.n_samples // _BRACKET_SAMPLE_STRIDE
        step = (int(prefix_sums[-1]) if len(prefix_sums) else X.n_samples) / n_draws
        weight_offsets = ((np.arange(n_draws) + 0.5) * step).astype(np.int64)
        sampled_positions = weight_offsets
        if len(prefix_sums):
            sampled_positions = prefix_sums.searchsorted(weight_offsets, "right") - 1
        positions, multiplicities = np.unique(sampled_positions, return_counts=True)
        sample_tree = CpuKdTree(X.take_rows(self.order[positions]))
        expected_rank = k / step
        n_coords = self.projection.n_coords or X.n_features
        margin = 2 + math.sqrt(expected_rank) * min(2.2, 0.3 * n_coords)
        counts = None if len(multiplicities) == n_draws else multiplicities[sample_tree.order]
        query_points = queries or X.take_rows(self.order)

        def estimate_rdists(rank: int, default_rdist: float) -> np.ndarray:
            if 0 < rank <= n_draws:
                return sample_tree.compute_kth_rdists(rank, counts, query_points)
            return np.full(query_points.n_samples, default_rdist)

        lower_rdists = estimate_rdists(int(expected_rank - margin), 0.0)
        upper_rdists = estimate_rdists(int(expected_rank + margin) + 1, np.inf)
        return lower_rdists, upper_rdists, int(2 * margin * _BRACKET_SAMPLE_STRIDE)

    def create_min_edge_finder(self, core_rdists: np.ndarray | None) -> MinEdgeFinder:
        return MinEdgeFinder(self._make_context(), core_rdists, self._make_fallback())
