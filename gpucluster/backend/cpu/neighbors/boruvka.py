"""Boruvka step: find the minimum outgoing edge of each component.

Each row caches either its minimum edge to another component, which stays valid until the two
components merge, or a lower bound on the rdist of its edges. A row is queried again only while that
bound does not exceed its component's best edge so far, which also limits the search radius.
"""

from typing import NamedTuple

import numpy as np

from ...jit.decorators import jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import cast_pointer, find_lowest_bit, load_vector, offset_pointer
from ...jit.vector import LANES, Pointer
from ...metric import is_squared_metric
from ...progress import ignore_progress
from ...protocols.neighbors import SENTINEL, Edges
from ..distance.tile import PANEL
from .batches import Fallback, run_queries
from .leaves import compute_lane_rdist, compute_leaf_distances, mask_candidate_rows
from .masks import find_min_lane, mask_equal, mask_first_lanes, mask_greater, mask_less_equal
from .projection import UNBOUNDED
from .query import (
    QueryBatch,
    QueryContext,
    TraversalState,
    complete_item,
    init_traversal,
    load_queries,
    prefetch_query_rows,
    should_run,
)
from .radius_bounds import (
    compute_distance_bounds,
    deactivate_query,
    rdist_to_radius,
    set_radius_to_row,
)
from .traversal import make_traversal
from .tree_build import compute_node_ranges, copy_with_padding

_NO_NEIGHBOR = -1
_SAMPLE_STRIDE = 16


class BoruvkaState(NamedTuple):
    components: np.ndarray  # padded
    component_ranges: np.ndarray
    core_rdists: np.ndarray
    core_distances: np.ndarray  # padded float32 packed distances; rounding preserves their order
    core_distance_ranges: np.ndarray
    neighbors: np.ndarray  # the other endpoint of each row's minimum edge, or `_NO_NEIGHBOR`
    rdists: np.ndarray  # the rdist of that edge, or a lower bound on it
    bounds: np.ndarray  # by component: the rdist of any outgoing edge, so data races are benign


class _MinEdges(NamedTuple):
    """The minimum edge found so far, by lane."""

    components: Pointer
    distances: Pointer
    rows: Pointer  # the neighbor's row index, which breaks ties
    rdists: Pointer


@jit_inline
def _get_min_edges(workspace: Pointer) -> _MinEdges:
    integers = cast_pointer(workspace, np.int32)
    rdists = cast_pointer(offset_pointer(workspace, 4 * PANEL), np.float64)
    return _MinEdges(
        components=integers,
        distances=offset_pointer(workspace, PANEL),
        rows=offset_pointer(integers, 2 * PANEL),
        rdists=rdists,
    )


@jit_inline
def _record_edge(
    traversal: TraversalState, state: BoruvkaState, lane: int, rdist: float, neighbor: int
) -> None:
    min_edges = _get_min_edges(traversal.workspace)
    radius = rdist_to_radius(traversal, rdist)
    min_edges.rdists[lane] = rdist
    min_edges.distances[lane] = radius
    min_edges.rows[lane] = SENTINEL if neighbor == _NO_NEIGHBOR else traversal.order[neighbor]
    offset_pointer(state.neighbors, traversal.positions[lane])[0] = neighbor
    set_radius_to_row(traversal, lane, rdist, np.int64(min_edges.rows[lane]))


@jit_inline
def _prune_node(traversal: TraversalState, state: BoruvkaState, node: int, lanes: int) -> int:
    min_edges = _get_min_edges(traversal.workspace)
    components = offset_pointer(state.component_ranges, 2 * node)
    if components[0] == components[1]:
        lanes &= ~mask_equal(min_edges.components, components[0])
    core_range = offset_pointer(state.core_distance_ranges, 2 * node)
    min_core_distance = cast_pointer(core_range, np.float32)[0]
    return lanes & (
        mask_greater(min_edges.distances, min_core_distance)
        | mask_equal(min_edges.distances, min_core_distance)
    )


@jit_inline
def _search_leaf(traversal: TraversalState, state: BoruvkaState, start: int, lanes: int) -> None:
    min_edges = _get_min_edges(traversal.workspace)
    target_mask = mask_first_lanes(traversal.n_samples - start)
    core_distances = offset_pointer(state.core_distances, start)
    core_rdists = offset_pointer(state.core_rdists, 0)
    bounds = offset_pointer(state.bounds, 0)
    for slot in range(compute_leaf_distances(traversal, start, lanes, target_mask)):
        lane = np.int64(traversal.lanes[slot])
        component = min_edges.components[lane]
        position = traversal.positions[lane]
        remaining = (
            mask_candidate_rows(traversal, slot)
            & target_mask
            & ~mask_equal(offset_pointer(state.components, start), component)
        )
        if not remaining:
            continue
        bound = bounds[component]
        if bound < min_edges.rdists[lane]:
            _record_edge(traversal, state, lane, bound, np.int64(_NO_NEIGHBOR))
            if bound < offset_pointer(state.rdists, position)[0]:
                deactivate_query(traversal, lane)
                continue
        remaining &= mask_candidate_rows(traversal, slot) & mask_less_equal(
            core_distances, min_edges.distances[lane]
        )
        approx_distances = offset_pointer(traversal.approx_distances, slot * PANEL)
        nearest_mask = 0
        if remaining & remaining - 1:  # refining the nearest first prunes most other candidates
            nearest_mask = 1 << find_min_lane(
                load_vector(approx_distances, 0), load_vector(approx_distances, LANES), remaining
            )
        while remaining:
            i = find_lowest_bit(nearest_mask or remaining)
            remaining = remaining ^ 1 << i
            nearest_mask = 0
            rdist = (
                core_rdists[position]
                if core_rdists[position] > core_rdists[start + i]
                else core_rdists[start + i]
            )
            wins_ties = traversal.order[start + i] < min_edges.rows[lane]
            if rdist > min_edges.rdists[lane] or (
                rdist == min_edges.rdists[lane] and not wins_ties
            ):
                continue
            max_core_distance = (
                core_distances[i]
                if core_distances[i] > offset_pointer(state.core_distances, position)[0]
                else state.core_distances[position]
            )
            max_distance = compute_distance_bounds(traversal, lane, approx_distances[i])[1]
            if not max_distance < max_core_distance * (1 - 2.0**-22):
                pair_rdist = compute_lane_rdist(traversal, lane, start + i)
                rdist = pair_rdist if pair_rdist > rdist else rdist
            if rdist < min_edges.rdists[lane] or (rdist == min_edges.rdists[lane] and wins_ties):
                _record_edge(traversal, state, lane, rdist, start + i)
                if rdist < bounds[component]:
                    bounds[component] = rdist
                remaining &= mask_candidate_rows(traversal, slot) & mask_less_equal(
                    core_distances, min_edges.distances[lane]
                )


_traverse_tree = make_traversal(_search_leaf, _prune_node)


@jit_kernel
def _query_min_edges(
    work_range: WorkRange,
    context: QueryContext,
    state: BoruvkaState,
    batch: QueryBatch,
    scratch: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    traversal = init_traversal(work_range, context, batch, scratch)
    min_edges = _get_min_edges(traversal.workspace)
    rdists = offset_pointer(state.rdists, 0)
    for item in range(work_range.start, work_range.stop):
        if not should_run(traversal, batch, item):
            continue
        count = load_queries(traversal, context, batch, item)
        prefetch_query_rows(traversal, context)
        for lane in range(PANEL):
            component = offset_pointer(state.components, traversal.positions[lane])[0]
            min_edges.components[lane] = component
            _record_edge(
                traversal,
                state,
                lane,
                offset_pointer(state.bounds, component)[0],
                np.int64(_NO_NEIGHBOR),
            )
            if min_edges.rdists[lane] < rdists[traversal.positions[lane]]:
                deactivate_query(traversal, lane)
        _traverse_tree(traversal, state)
        if not complete_item(traversal, batch, item):
            continue
        for lane in range(count):
            if min_edges.rdists[lane] > rdists[traversal.positions[lane]]:
                rdists[traversal.positions[lane]] = min_edges.rdists[lane]


@jit_kernel
def _select_queries(state: BoruvkaState, out: np.ndarray) -> tuple[int, int]:
    """Write the positions of the rows that need a query to `out`.

    Return their count and the largest component, estimated from a sample. That component selects no
    edge in this round.
    """
    components = offset_pointer(state.components, 0)
    neighbors = offset_pointer(state.neighbors, 0)
    rdists = offset_pointer(state.rdists, 0)
    bounds = offset_pointer(state.bounds, 0)
    index_buffer = offset_pointer(out, 0)
    largest_component = 0
    max_size = 0
    count = 0
    for i in range(0, out.size, _SAMPLE_STRIDE):
        index_buffer[components[i]] = 0
    for i in range(0, out.size, _SAMPLE_STRIDE):
        size = index_buffer[components[i]] = index_buffer[components[i]] + 1
        largest_component, max_size = (
            (components[i], size) if size > max_size else (largest_component, max_size)
        )
    n_outgoing = 0
    for i in range(out.size):
        neighbor = neighbors[i]
        is_outgoing = components[i if neighbor == _NO_NEIGHBOR else neighbor] != components[i]
        bounds[i] = np.inf
        neighbors[i] = neighbor if is_outgoing else _NO_NEIGHBOR
        index_buffer[n_outgoing] = i
        n_outgoing += is_outgoing
    for slot in range(n_outgoing):
        component = components[index_buffer[slot]]
        rdist = rdists[index_buffer[slot]]
        bounds[component] = rdist if rdist < bounds[component] else bounds[component]
    for i in range(out.size):
        index_buffer[count] = i
        count += (
            (neighbors[i] == _NO_NEIGHBOR)
            & (components[i] != largest_component)
            & (rdists[i] <= bounds[components[i]])
        )
    return count, largest_component


@jit_inline
def _encode_endpoints(order: Pointer, neighbors: Pointer, i: int) -> int:
    a = np.int64(order[i])
    b = np.int64(order[neighbors[i]])
    return int(a << 32 | b if a < b else b << 32 | a)


@jit_kernel
def _select_component_edges(
    state: BoruvkaState,
    order: np.ndarray,
    largest_component: int,
    best_position_buffer: np.ndarray,
    out: np.ndarray,
) -> int:
    """Write to `out` the positions of each component's minimum edge, and return their count."""
    components = offset_pointer(state.components, 0)
    neighbors = offset_pointer(state.neighbors, 0)
    rdists = offset_pointer(state.rdists, 0)
    best_positions = offset_pointer(best_position_buffer, 0)
    rows = offset_pointer(order, 0)
    count = 0
    selected_positions = offset_pointer(out, 0)
    bounds = offset_pointer(state.bounds, 0)
    n_candidates = 0
    for i in range(out.size):  # branchless, because the branch would be unpredictable
        best_positions[i] = _NO_NEIGHBOR
        component = components[i]
        selected_positions[n_candidates] = i
        n_candidates += (
            (neighbors[i] != _NO_NEIGHBOR)
            & (component != largest_component)
            & (rdists[i] <= bounds[component])
        )
    for slot in range(n_candidates):
        i = selected_positions[slot]
        component = components[i]
        best_position = np.int64(best_positions[component])
        if (
            best_position == _NO_NEIGHBOR
            or rdists[i] < rdists[best_position]
            or (
                rdists[i] == rdists[best_position]
                and _encode_endpoints(rows, neighbors, np.int64(i))
                < _encode_endpoints(rows, neighbors, best_position)
            )
        ):
            best_positions[component] = i
    for slot in range(n_candidates):
        i = selected_positions[count] = selected_positions[slot]
        component = components[i]
        neighbor = neighbors[i]
        other_component = components[neighbor]
        is_duplicate = (
            (other_component < component)
            & (best_positions[other_component] == neighbor)
            & (neighbors[neighbor] == i)
        )
        count += (best_positions[component] == i) & (not is_duplicate)
    return count


class MinEdgeFinder:
    def __init__(
        self, context: QueryContext, core_rdists: np.ndarray | None, fallback: Fallback
    ) -> None:
        self.fallback = fallback
        n = len(context.tree.order)
        self.context = context
        core_rdists = np.zeros(n) if core_rdists is None else np.array(core_rdists, np.float64)
        with np.errstate(over="ignore"):
            core_lengths = (
                np.sqrt(core_rdists) if is_squared_metric(context.X.code) else core_rdists
            )
            core_distances = copy_with_padding(
                np.minimum(core_lengths * context.rdist_to_packed_scale, UNBOUNDED), np.float32
            )
        # Non-negative floats sort like their bit patterns.
        ranges = compute_node_ranges(context.tree, core_distances.view(np.int32))
        components = copy_with_padding(context.tree.order, np.int32)
        neighbors = np.full(n, _NO_NEIGHBOR, np.int32)
        self.state = BoruvkaState(
            components=components,
            component_ranges=ranges,
            core_rdists=core_rdists,
            core_distances=core_distances,
            core_distance_ranges=ranges,
            neighbors=neighbors,
            rdists=core_rdists.copy(),
            bounds=np.empty(n),
        )
        self.index_buffers = np.empty((2, n), np.int32)

    def __call__(self, components: np.ndarray) -> Edges:
        tree = self.context.tree
        query_positions, best_positions = self.index_buffers
        self.state.components[:] = components
        state = self.state._replace(
            component_ranges=compute_node_ranges(tree, self.state.components)
        )
        count, largest_component = _select_queries(state, query_positions)
        if count:
            context = self.context._replace(query_positions=query_positions[:count])
            run_queries(
                _query_min_edges,
                context,
                state,
                ignore_progress,
                self.fallback,
                workspace_size=6 * PANEL,
            )
        n_edges = _select_component_edges(
            state, tree.order, largest_component, best_positions, query_positions
        )
        first = query_positions[:n_edges].copy()
        return Edges(first, state.neighbors.take(first), state.rdists.take(first))
