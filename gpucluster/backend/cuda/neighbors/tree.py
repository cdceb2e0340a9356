"""`NeighborIndex` on a k-d tree (protocols/neighbors.py, cuda_kernels/neighbors/traversal.cuh)."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import cupy
import numpy as np

from ...local_origins import NO_REGION, LocalOrigins, compute_exact_coordinates
from ...matrix import Array, lengths_to_indptr
from ...points import Points
from ...progress import ProgressCallback, ignore_progress
from ...protocols.neighbors import SENTINEL, Edges
from ..distance.pack import get_error_bounds
from ..launch import get_device_limits
from ..primitives import union_find
from ..structs import ceil_power_of_two, make_row_view
from ..work import FLOAT64_WORK, estimate_pair_work, get_max_work
from .tree_build import (
    LEAF_SIZE,
    TreeBuilder,
    TreeRows,
    build_exact_boxes,
    compute_node_ranges,
    count_leaves,
)

_TRAVERSAL_BLOCK_SIZE = 64
_TRAVERSAL_WORK = 16  # the work of the box tests, per pair of rows in a visited leaf
_MAX_OVERRUN_WITHOUT_WATCHDOG = 16  # multiple of the work bound, if all traversals are worst-case

FIRST_PASS_MAX_LEAVES = 4
_LEAVES_PER_BUCKET = 4  # with many projected dimensions, a box test costs more than a leaf

MIN_ROWS_FOR_FLOAT64_BOXES = 4096
"""Refining all pairs of fewer rows takes less time than the host's checks."""

MAX_REFINED_ROWS = 96
"""Exact distances per query, beyond those for its results, that abort a traversal.

An aborted traversal restarts with float64 boxes.
"""


class ExactTables(NamedTuple):
    """The struct of cuda_kernels/neighbors/exact_boxes.cuh."""

    queries: Array | None = None
    rows: Array | None = None
    boxes: Array | None = None
    query_regions: Array | None = None
    n_features: int = 0
    padding: float = 0.0


class Tree:
    local_origins: LocalOrigins | None = None
    _tables: tuple[float, ExactTables] | None = None

    def __init__(self, X: Points) -> None:
        X.scale  # noqa: B018  # raises for NaN before the rows are sorted
        X.backend.check_available_memory(
            X.n_samples * (96 + 8 * min(X.n_features, 32)), f"Searching {X.n_samples:,} rows"
        )
        self.points = X
        self.n_samples = X.n_samples
        self.builder = TreeBuilder(X)
        self._set_rows(self.builder.sort_rows(X))
        if X.n_samples >= MIN_ROWS_FOR_FLOAT64_BOXES:
            packed = self.rows.packed
            self.local_origins = self.builder.detect_local_origins(
                X, self.order, packed, self.boxes
            )
        if self.local_origins:
            local_rows = self.local_origins.localize_rows(X, X)
            if local_rows.points:
                self.builder = TreeBuilder(local_rows.points, is_local=True)
            self._set_rows(self.builder.sort_rows(X, local_rows))

    def _set_rows(self, rows: TreeRows) -> None:
        self.rows = rows
        self.order = rows.order[: self.n_samples]
        self._tables = None
        self.boxes = self.builder.build_boxes(rows, self.n_samples)

    def sum_weights_in_radius(
        self,
        max_rdist: float,
        weights: Array | None,
        stop_count: int | None,
        on_progress: ProgressCallback = ignore_progress,
    ) -> Array:
        out = cupy.empty(self.n_samples, np.int64)
        max_weight = 2**63 - 1 if stop_count is None else stop_count
        self._run_traversal(
            "sum_weights_in_radius",
            None,
            max_rdist,
            _compute_prefix_sums(weights),
            max_weight,
            out,
            on_progress=on_progress,
        )
        return out

    def connect_core_points(
        self, max_rdist: float, is_core: Array, on_progress: ProgressCallback = ignore_progress
    ) -> Array:
        parents = cupy.arange(self.n_samples, dtype=np.int32)
        parents = cupy.where(is_core, parents, np.int32(SENTINEL))
        # A first pass over a few leaves forms large components, whose nodes the full pass skips.
        self._run_traversal(
            "connect_core_points",
            None,
            max_rdist,
            FIRST_PASS_MAX_LEAVES,
            compute_node_ranges(parents),
            parents,
        )
        union_find.flatten_sets(parents)
        args = max_rdist, SENTINEL, compute_node_ranges(parents), parents
        self._run_traversal("connect_core_points", None, *args, on_progress=on_progress)
        union_find.label_by_min_row(parents, self.order)
        return parents

    def find_min_in_radius(
        self,
        max_rdist: float,
        values: Array,
        queries: Points | Array,
        on_progress: ProgressCallback = ignore_progress,
    ) -> Array:
        query_points, query_mask = (
            (queries, None) if isinstance(queries, Points) else (None, queries)
        )
        out = cupy.empty((query_points or self.points).n_samples, np.int32)
        args = max_rdist, values, compute_node_ranges(values), query_mask, out
        self._run_traversal("find_min_in_radius", query_points, *args, on_progress=on_progress)
        return out

    def sum_values_in_radius(self, max_rdist: float, prefix_sums: Array, queries: Points) -> Array:
        column_count = prefix_sums.shape[1]
        out = cupy.zeros((queries.n_samples, column_count), np.uint64)
        strip_count = -(-column_count // 8)
        warp_count = -(-queries.n_samples // LEAF_SIZE) * strip_count
        min_subtree_count = -(-256 * get_device_limits().sm_count // warp_count)
        subtree_count = ceil_power_of_two(min_subtree_count, self._bucket_count)
        args = max_rdist, prefix_sums.view(np.uint64), column_count, subtree_count, out
        self._run_traversal(
            "sum_values_in_radius", queries, *args, jobs_per_leaf=subtree_count * strip_count
        )
        return out.view(np.int64)

    def find_k_nearest(
        self, k: int, queries: Points | None, on_progress: ProgressCallback = ignore_progress
    ) -> tuple[Array, Array]:
        shape = (queries or self.points).n_samples, k
        out = cupy.empty(shape, np.int32), cupy.empty(shape)
        args = queries is None, k, *out
        self._run_traversal(
            "find_k_nearest", queries, *args, on_progress=on_progress, neighbor_count=k
        )
        return out

    def compute_kth_rdists(
        self,
        k: int,
        counts: Array | None,
        queries: Points | None,
        on_progress: ProgressCallback = ignore_progress,
    ) -> Array:
        out = cupy.empty((queries or self.points).n_samples)
        args = queries is None, k, _compute_prefix_sums(counts), out
        self._run_traversal(
            "compute_kth_rdists", queries, *args, on_progress=on_progress, neighbor_count=k
        )
        return out

    def create_min_edge_finder(self, core_rdists: Array | None) -> Callable[[Array], Edges]:
        n_samples = self.n_samples
        order = self.order
        get_kernel = self.builder.get_kernel
        rdists = cupy.zeros(n_samples)
        neighbors = cupy.full(n_samples, -1, np.int32)
        core_rdist_ranges = None if core_rdists is None else compute_node_ranges(core_rdists)

        def find_min_edges(components: Array) -> Edges:
            component_minima = cupy.full((2, n_samples), -1, np.int64).view(np.uint64)
            minima = component_minima[0], component_minima[1]
            state = components, core_rdists, rdists, neighbors, *minima
            selected = cupy.empty(n_samples, np.int32)
            edge_count = cupy.zeros(1, np.int32)
            get_kernel("init_component_bounds")(
                n_samples, state, make_row_view(self.points, self.points.scale), order
            )
            self._run_traversal(
                "find_min_edges", None, state, compute_node_ranges(components), core_rdist_ranges
            )
            get_kernel("select_component_edges")(n_samples, state, order, n_samples)
            get_kernel("compact_selected_edges")(
                n_samples, state, order, n_samples, selected, edge_count
            )
            first = selected[: int(edge_count.get()[0])]
            return Edges(first, neighbors.take(first), rdists.take(first))

        return find_min_edges

    @property
    def _bucket_count(self) -> int:
        leaves_per_bucket = _LEAVES_PER_BUCKET if self.builder.is_projected else 1
        return max(1, count_leaves(self.n_samples) // leaves_per_bucket)

    def _make_sorted_rows_struct(self, points: Points, rows: TreeRows) -> tuple[Any, ...]:
        row_view = make_row_view(points, self.points.scale)
        return rows.packed, row_view, rows.projected_coords, rows.order

    def _sort_queries(self, queries: Points) -> TreeRows:
        origins = self.local_origins
        local_rows = origins and origins.localize_rows(self.points, queries)
        return self.builder.sort_rows(queries, local_rows)

    def _get_tables(self, queries: Points | None, query_rows: TreeRows) -> ExactTables:
        """The float64 rows and boxes of the tree are cached until `points.scale` changes."""
        X = self.points
        scale = self.points.scale
        if self._tables is None or self._tables[0] != scale:
            X.backend.check_available_memory(
                18 * X.n_samples * X.n_features, f"Searching {X.n_samples:,} rows in float64"
            )
            rows = compute_exact_coordinates(X, scale, self.rows.order)
            boxes = build_exact_boxes(rows, self.rows, self.n_samples)
            self._tables = scale, ExactTables(rows, rows, boxes, None, rows.shape[1])
        tables = self._tables[1]._replace(query_regions=query_rows.regions)
        if queries is None:
            return tables
        return tables._replace(queries=compute_exact_coordinates(queries, scale, query_rows.order))

    def _run_traversal(
        self,
        name: str,
        queries: Points | None,
        *args: Any,
        on_progress: ProgressCallback = ignore_progress,
        jobs_per_leaf: int = 1,
        neighbor_count: int = 0,
    ) -> None:
        """Run `jobs_per_leaf` jobs per query leaf, and rerun aborted jobs with float64 boxes."""
        query_rows = self.rows if queries is None else self._sort_queries(queries)
        tables = self._get_tables(queries, query_rows) if self.local_origins else ExactTables()
        may_abort = self.builder.is_local or not self.local_origins
        max_refine_batches = min(MAX_REFINED_ROWS + 4 * neighbor_count, SENTINEL)
        if not may_abort or self.n_samples < MIN_ROWS_FOR_FLOAT64_BOXES:
            max_refine_batches = SENTINEL
        query_struct = self._make_sorted_rows_struct(queries or self.points, query_rows)
        job_count = len(query_rows.order) // LEAF_SIZE * jobs_per_leaf
        aborted_ids = self._run_jobs(
            name, query_struct, tables, job_count, args, on_progress, max_refine_batches
        )
        if aborted_ids is None:
            return
        if self.builder.is_local:
            no_regions = cupy.full(len(query_rows.order), NO_REGION, np.int32)
            tables = tables._replace(query_regions=no_regions)
        else:
            with contextlib.suppress(MemoryError):  # float64 boxes are only an optimization
                tables = self._get_tables(queries, query_rows)
        self._run_jobs(name, query_struct, tables, aborted_ids, args)

    def _run_jobs(
        self,
        name: str,
        queries: tuple[Any, ...],
        tables: ExactTables,
        jobs: int | Array,
        args: tuple[Any, ...],
        on_progress: ProgressCallback = ignore_progress,
        max_refine_batches: int = SENTINEL,
    ) -> Array | None:
        """Run `jobs`, a count or an array of IDs, in bounded launches; return the aborted IDs."""
        builder = self.builder
        row_struct = self._make_sorted_rows_struct(self.points, self.rows)
        packing = builder.packing
        query_count = queries[1].n_samples
        error_bounds = get_error_bounds(packing, queries[0], row_struct[0])
        operand_fields = queries, row_struct, error_bounds, self.boxes
        if self.local_origins and builder.is_local:
            packing_scale = self.local_origins.packing_scale
        else:
            packing_scale = packing.packing_scale
        rdist_to_packed_scale = packing_scale / self.points.scale
        tree_fields = rdist_to_packed_scale, count_leaves(self.n_samples), self._bucket_count
        projection_fields = builder.has_residual, builder.projection_error, builder.max_distortion

        kernel = builder.get_kernel(name, float64_boxes=tables.boxes is not None)
        n_features = self.points.n_features
        pair_work = estimate_pair_work(packing.distance_op, n_features, packing.dtype)
        leaf_work = LEAF_SIZE * LEAF_SIZE * (pair_work + _TRAVERSAL_WORK)
        max_leaf_work = leaf_work + LEAF_SIZE * LEAF_SIZE * tables.n_features * FLOAT64_WORK
        blocks_per_sm = min(
            kernel.count_resident_blocks(_TRAVERSAL_BLOCK_SIZE),
            self._get_max_blocks_per_sm(max_leaf_work),
        )
        warp_count = blocks_per_sm * get_device_limits().sm_count * _TRAVERSAL_BLOCK_SIZE // 32
        job_ids, job_count = (None, jobs) if isinstance(jobs, int) else (jobs, len(jobs))
        counters = cupy.zeros(2, np.uint64)
        aborted_ids = cupy.empty(job_count, np.int64) if max_refine_batches < SENTINEL else None
        work_budget = math.ceil(get_max_work() / (warp_count * leaf_work))
        refine_work = math.ceil(LEAF_SIZE * n_features * FLOAT64_WORK / leaf_work)
        job_queue = counters, job_ids, job_count, aborted_ids, max_refine_batches, work_budget
        context = *operand_fields, *tree_fields, *projection_fields, tables, job_queue, refine_work
        launch = kernel.bind(
            32 * job_count,
            context,
            *args,
            block_size=_TRAVERSAL_BLOCK_SIZE,
            blocks_per_sm=blocks_per_sm,
        )
        completed_rows = 0
        claimed_count = job_count
        aborted_count = 0
        while True:
            launch()
            # Each warp claims at least one job, so one launch completes up to `warp_count` jobs.
            if job_count > warp_count or aborted_ids is not None:
                claimed_count, aborted_count = counters.get().tolist()
            new_rows = min(query_count, query_count * claimed_count // job_count) - completed_rows
            completed_rows += new_rows
            on_progress(new_rows)
            if claimed_count >= job_count:
                if aborted_ids is None or not aborted_count:
                    return None
                return aborted_ids[:aborted_count]

    def _get_max_blocks_per_sm(self, leaf_work: float) -> int:
        """Limit the occupancy, since a warp completes its job even beyond its `work_budget`."""
        builder = self.builder
        # The worst case of a k-d tree query; projected coordinates may prune no leaf.
        exponent = 1 if builder.is_projected else 1 - 1 / builder.projected_dims
        max_leaves = (self.n_samples / LEAF_SIZE) ** exponent
        limits = get_device_limits()
        overrun = 1 if limits.has_watchdog else _MAX_OVERRUN_WITHOUT_WATCHDOG
        max_warps = overrun * get_max_work() / (limits.sm_count * max_leaves * leaf_work)
        return max(1, int(max_warps) // (_TRAVERSAL_BLOCK_SIZE // 32))


def _compute_prefix_sums(weights: Array | None) -> Array | None:
    return None if weights is None else lengths_to_indptr(cupy, weights)
