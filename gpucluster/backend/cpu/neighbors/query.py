"""The context and per-thread state of tree queries, which threads process a panel at a time."""

from typing import NamedTuple

import numpy as np

from ...jit.decorators import jit_function, jit_inline
from ...jit.scheduler import WorkRange, get_thread_scratch
from ...jit.simd import (
    abs_lanes,
    cast_pointer,
    fma,
    get_lane_indices,
    load_vector,
    offset_pointer,
    prefetch_l2,
    select_lanes,
    splat_scalar,
    sqrt_lanes,
    store_struct,
    store_vector,
)
from ...jit.vector import LANES, Pointer, Vec, maximum
from ...packing import CLAMP_LIMIT, L1, L2_UNEXPANDED
from ...points import Points
from ..distance.exact_distance import RowView, get_row_view, is_squared_metric
from ..distance.tile import NORM, PANEL, TRAILER
from .exact_bounds import count_view_words, load_exact_queries, make_view
from .exact_tree import ExactTables
from .masks import mask_first_lanes
from .projection import Projection, TreeErrorBounds
from .tree_build import KdTreeData

(
    COORD_OUTER,
    COORD_INNER,
    LEAF_OUTER,
    LEAF_INNER,
    COORD_NORM,
    LEAF_NORM,
    HAS_UPPER_BOUND,
    _LIMITS_WORDS,
) = range(0, 8 * PANEL, PANEL)
"""Offsets into `TraversalState.limits`, each of `PANEL` values.

An approximate distance above `*_OUTER` is outside the query's radius, and one up to `*_INNER` is
inside. `COORD_*` apply to projected coordinates and boxes, `LEAF_*` to the distances computed at a
leaf. `HAS_UPPER_BOUND` is 0 for a query whose approximate distances are only lower bounds: a
clamped row, or a zero row with the cosine metric.
"""

(
    ACTIVE_MASK,
    QUERY_LEAF_FIRST,
    QUERY_LEAF_LAST,
    N_LEAF_EVALUATIONS,
    N_LEAF_VISITS,
    N_REFINED,
    STACK,
) = range(7)
"""Indices into `TraversalState.state`.

`ACTIVE_MASK` has a bit for each unfinished query. `QUERY_LEAF_*` is the range of leaves that
contain the queries, or -1 if they are not rows of the tree. `N_LEAF_VISITS` counts pairs of a query
and a leaf, `N_LEAF_EVALUATIONS` those that used the packed rows, and `N_REFINED` exact distances.
"""

INCOMPLETE, ABORTED, TOTAL_LEAVES, TOTAL_REFINED = range(4)
"""Columns of `QueryBatch.counters`. `INCOMPLETE` is in row 0, the others in `1 + thread_id`."""

_ALL_QUERIES = np.empty(0, np.int32)
COUNTER_PITCH = 16  # avoids false sharing between threads
_MAX_ABORTS = 4  # after this many, a thread defers its remaining panels to the fallback

_STATE_WORDS = 256
_ROW_VIEWS_WORDS = 128
LANE_LIST_WORDS = 2 * PANEL  # in float32 scratch words


class QueryContext(NamedTuple):
    """A tree and its queries."""

    X: RowView
    Y: RowView
    tree: KdTreeData
    queries: KdTreeData
    query_positions: np.ndarray  # the positions of the queries to run; empty for all
    is_self_query: bool  # whether the queries are the indexed rows; results are then by position
    distance_op: int
    packed_distance_op: int
    has_prefilter: bool
    coord_bounds: TreeErrorBounds
    leaf_bounds: TreeErrorBounds
    rdist_to_packed_scale: float
    exact: ExactTables


class QueryBatch(NamedTuple):
    """The queries of one kernel call, in items of `batch_size`, and the limits on their work."""

    first: int
    batch_size: int
    max_refined: int  # exact distances per item
    max_nanoseconds: float  # per thread, estimated from the next two fields
    leaf_nanoseconds: float
    refine_nanoseconds: float
    counters: np.ndarray  # int64
    is_done: np.ndarray  # uint8 by item


class TraversalState(NamedTuple):
    """One thread's view of a `QueryContext`, and its scratch memory."""

    n_samples: int
    n_coords: int  # projected coordinates per row
    stride: int  # words per packed row; 0 unless the rows are high-dimensional
    distance_op: int
    packed_distance_op: int
    has_prefilter: bool
    has_squared_rdist: bool  # whether an rdist is a squared distance
    coord_bounds: TreeErrorBounds
    leaf_bounds: TreeErrorBounds
    rdist_to_packed_scale: float
    max_refined: int
    mode: int  # `ExactTables.mode`
    exact: Pointer  # to an `ExactView`
    counters: Pointer
    row_views: Pointer  # to the `RowView` of the queries and that of the tree
    order: Pointer
    coords: Pointer
    packed_panels: Pointer
    node_records: Pointer
    boxes: Pointer
    state: Pointer
    limits: Pointer
    positions: Pointer  # each query's position in tree order
    rows: Pointer  # each query's row index
    lanes: Pointer  # the lane of each slot that `compute_leaf_distances` filled
    approx_distances: Pointer
    panel: Pointer  # query coordinates by column, the same by row, then the packed rows
    workspace: Pointer  # scratch for the query type's callbacks


def make_query_context(
    X: Points,
    projection: Projection,
    tree_data: KdTreeData,
    rdist_to_packed_scale: float,
    tables: ExactTables,
) -> QueryContext:
    """Return the context in which every row of the tree is a query."""
    rows = get_row_view(X, X.scale)
    # Smaller differences may underflow in the exact distance.
    underflow_error = 2.0**-500 * rdist_to_packed_scale
    coord_bounds, leaf_bounds = (
        bounds._replace(absolute_error=bounds.absolute_error + underflow_error)
        for bounds in (projection.coord_bounds, projection.leaf_bounds)
    )
    return QueryContext(
        X=rows,
        Y=rows,
        tree=tree_data,
        queries=tree_data,
        query_positions=_ALL_QUERIES,
        is_self_query=True,
        distance_op=projection.distance_op,
        packed_distance_op=X.packing.distance_op,
        has_prefilter=projection.has_prefilter,
        coord_bounds=coord_bounds,
        leaf_bounds=leaf_bounds,
        rdist_to_packed_scale=rdist_to_packed_scale,
        exact=tables,
    )


def count_scratch_words(context: QueryContext) -> int:
    """Return the float32 words that `init_traversal` uses before `TraversalState.workspace`."""
    n_coords = context.tree.coords.shape[1]
    stride = context.tree.packed_panels.shape[1]
    n_words = (
        _STATE_WORDS
        + _ROW_VIEWS_WORDS
        + _LIMITS_WORDS
        + 2 * LANE_LIST_WORDS
        + count_view_words(context.exact)
    )
    return n_words + PANEL * (2 + PANEL + 2 * n_coords + TRAILER + stride)


@jit_function
def init_traversal(
    work_range: WorkRange, context: QueryContext, batch: QueryBatch, all_scratch: np.ndarray
) -> TraversalState:
    scratch = get_thread_scratch(all_scratch, work_range)
    exact, scratch = make_view(
        context.exact,
        context.X,
        context.distance_op,
        context.coord_bounds,
        context.rdist_to_packed_scale,
        scratch,
    )
    tree = context.tree
    state = cast_pointer(scratch, np.int64)
    n_coords = tree.coords.shape[1]
    stride = tree.packed_panels.shape[1]
    limits = offset_pointer(scratch, _STATE_WORDS + _ROW_VIEWS_WORDS)
    positions = cast_pointer(offset_pointer(limits, _LIMITS_WORDS), np.int32)
    lanes = offset_pointer(positions, 2 * PANEL)
    approx_distances = offset_pointer(limits, _LIMITS_WORDS + 2 * PANEL + 2 * LANE_LIST_WORDS)
    panel = offset_pointer(approx_distances, PANEL * PANEL)
    for i in range(0, LANE_LIST_WORDS, LANES):
        store_vector(lanes, i, get_lane_indices())
    return TraversalState(
        n_samples=tree.order.size,
        n_coords=n_coords,
        stride=stride,
        distance_op=context.distance_op,
        packed_distance_op=context.packed_distance_op,
        has_prefilter=context.has_prefilter,
        has_squared_rdist=is_squared_metric(context.X.code),
        coord_bounds=context.coord_bounds,
        leaf_bounds=context.leaf_bounds,
        rdist_to_packed_scale=context.rdist_to_packed_scale,
        max_refined=batch.max_refined,
        mode=context.exact.mode,
        exact=exact,
        counters=offset_pointer(batch.counters, (1 + work_range.thread_id) * COUNTER_PITCH),
        row_views=store_struct(offset_pointer(scratch, _STATE_WORDS), (context.Y, context.X)),
        order=offset_pointer(tree.order, 0),
        coords=offset_pointer(tree.coords, 0),
        packed_panels=offset_pointer(tree.packed_panels, 0),
        node_records=offset_pointer(tree.node_records, 0),
        boxes=offset_pointer(tree.boxes, 0),
        state=state,
        limits=limits,
        positions=positions,
        rows=offset_pointer(positions, PANEL),
        lanes=lanes,
        approx_distances=approx_distances,
        panel=panel,
        workspace=offset_pointer(panel, PANEL * (2 * n_coords + TRAILER + stride)),
    )


@jit_inline
def accumulate_difference(distance_op: int, total: Vec, difference: Vec) -> Vec:
    if distance_op == L2_UNEXPANDED:
        return fma(difference, difference, total)
    return (
        total + abs_lanes(difference)
        if distance_op == L1
        else maximum(abs_lanes(difference), total)
    )


@jit_function
def _gather_rows(
    panels: Pointer, n_words: int, positions: Pointer, out: Pointer, step: int, pitch: int
) -> None:
    """Set `out[lane * step + j * pitch]` to word `j` of the row at `positions[lane]`."""
    for lane in range(PANEL):
        source = offset_pointer(
            panels, (positions[lane] & -PANEL) * n_words + (positions[lane] & (PANEL - 1))
        )
        for j in range(n_words):
            out[lane * step + j * pitch] = source[j * PANEL]


@jit_inline
def should_run(traversal: TraversalState, batch: QueryBatch, item: int) -> bool:
    """Return False if an earlier call completed `item`, or if it is deferred to a later call."""
    if offset_pointer(batch.is_done, item)[0]:
        return False
    nanoseconds = traversal.counters[TOTAL_LEAVES] * batch.leaf_nanoseconds
    nanoseconds += traversal.counters[TOTAL_REFINED] * batch.refine_nanoseconds
    if nanoseconds > batch.max_nanoseconds or traversal.counters[ABORTED] >= _MAX_ABORTS:
        offset_pointer(batch.counters, 0)[INCOMPLETE] = 1
        return False
    return True


@jit_inline
def should_abort(traversal: TraversalState) -> bool:
    """Return whether the refined rows exceed `max_refined` and half of the visited rows."""
    return (
        traversal.state[N_REFINED] > traversal.max_refined
        and 2 * traversal.state[N_REFINED] > PANEL * traversal.state[N_LEAF_VISITS]
    )


@jit_inline
def complete_item(traversal: TraversalState, batch: QueryBatch, item: int) -> bool:
    """Update the work counters. Return False if the traversal aborted with invalid results."""
    traversal.counters[TOTAL_LEAVES] += traversal.state[N_LEAF_VISITS]
    traversal.counters[TOTAL_REFINED] += traversal.state[N_REFINED]
    if should_abort(traversal):
        traversal.counters[ABORTED] += 1
        offset_pointer(batch.counters, 0)[INCOMPLETE] = 1
        return False
    offset_pointer(batch.is_done, item)[0] = 1
    return True


@jit_inline
def load_queries(
    traversal: TraversalState, context: QueryContext, batch: QueryBatch, item: int
) -> int:
    """Load the queries of `item` into `traversal`, and return their count."""
    first = batch.first + item * batch.batch_size
    batch_size = batch.batch_size
    queries = context.queries
    n_coords = traversal.n_coords
    stride = traversal.stride
    one = np.int64(1)
    count = (
        context.query_positions.size if context.query_positions.size else queries.order.size
    ) - first
    count = count if count < batch_size else batch_size
    coord_rows = offset_pointer(traversal.panel, n_coords * PANEL)
    first_position = (
        offset_pointer(context.query_positions, first)[0] if context.query_positions.size else first
    )
    last_position = (
        offset_pointer(context.query_positions, first)[count - 1]
        if context.query_positions.size
        else first + count - 1
    )
    if (
        count == PANEL
        and first_position % PANEL == 0
        and last_position - first_position == PANEL - 1
    ):
        for half in range(0, PANEL, LANES):
            store_vector(traversal.positions, half, get_lane_indices() + (first_position + half))
            store_vector(traversal.rows, half, load_vector(queries.order, first_position + half))
        for i in range(0, n_coords * PANEL, LANES):
            store_vector(
                traversal.panel, i, load_vector(queries.coords, first_position * n_coords + i)
            )
    else:
        for lane in range(PANEL):
            i = first + (lane if lane < count else count - 1)
            traversal.positions[lane] = (
                offset_pointer(context.query_positions, i)[0] if context.query_positions.size else i
            )
            traversal.rows[lane] = offset_pointer(queries.order, traversal.positions[lane])[0]
        _gather_rows(
            offset_pointer(queries.coords, 0),
            n_coords,
            traversal.positions,
            traversal.panel,
            one,
            np.int64(PANEL),
        )
    for j in range(n_coords):
        for lane in range(0, PANEL, 4):
            column = offset_pointer(traversal.panel, j * PANEL + lane)
            rows = offset_pointer(coord_rows, lane * (n_coords + TRAILER) + j)
            rows[0] = column[0]
            rows[n_coords + TRAILER] = column[1]
            rows[2 * (n_coords + TRAILER)] = column[2]
            rows[3 * (n_coords + TRAILER)] = column[3]
    for half in range(0, PANEL, LANES):
        norm = splat_scalar(np.float32(0))
        for j in range(n_coords):
            norm = accumulate_difference(
                traversal.distance_op, norm, load_vector(traversal.panel, j * PANEL + half)
            )
        norm = sqrt_lanes(norm) if traversal.distance_op == L2_UNEXPANDED else norm
        store_vector(traversal.limits, COORD_NORM + half, norm)
        store_vector(traversal.limits, LEAF_NORM + half, norm)
        store_vector(
            traversal.limits,
            HAS_UPPER_BOUND + half,
            select_lanes(norm < CLAMP_LIMIT / 2, splat_scalar(np.float32(1)), 0.0),
        )
    if stride:
        packed_rows = offset_pointer(coord_rows, (n_coords + TRAILER) * PANEL)
        _gather_rows(
            offset_pointer(queries.packed_panels, 0),
            stride,
            traversal.positions,
            packed_rows,
            stride,
            one,
        )
        for lane in range(PANEL):
            traversal.limits[LEAF_NORM + lane] = packed_rows[(lane + 1) * stride - TRAILER + NORM]
    for lane in range(PANEL if context.Y.inverse_norms.size else 0):
        traversal.limits[HAS_UPPER_BOUND + lane] *= (
            offset_pointer(context.Y.inverse_norms, traversal.rows[lane])[0] != 0
        )
    if traversal.mode:
        load_exact_queries(
            traversal.exact, context.exact.queries, context.exact.query_regions, traversal.rows
        )
    traversal.state[ACTIVE_MASK] = mask_first_lanes(count)
    traversal.state[N_LEAF_EVALUATIONS] = 0
    traversal.state[N_LEAF_VISITS] = 0
    traversal.state[N_REFINED] = 0
    is_in_tree = context.is_self_query and queries.order.size == traversal.n_samples
    traversal.state[QUERY_LEAF_FIRST] = first_position // PANEL if is_in_tree else -1
    traversal.state[QUERY_LEAF_LAST] = last_position // PANEL if is_in_tree else -1
    return count


@jit_inline
def prefetch_query_rows(traversal: TraversalState, context: QueryContext) -> None:
    """Prefetch the queries' original rows, for query types that refine every query."""
    for lane in range(PANEL):
        prefetch_l2(context.Y.values, traversal.rows[lane] * context.Y.values.shape[1])
