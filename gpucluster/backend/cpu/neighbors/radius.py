"""Reductions over the rows within `max_rdist`: sum of weights, sum of values, minimum value."""

from typing import NamedTuple

import numpy as np

from ...jit.atomics import atomic_add
from ...jit.decorators import jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import (
    cast_pointer,
    count_bits,
    find_lowest_bit,
    load8,
    load8_masked,
    load_vector,
    movemask,
    offset_pointer,
    store_vector,
)
from ...jit.vector import LANES
from ...protocols.neighbors import SENTINEL
from ..distance.tile import PANEL
from .leaves import compute_leaf_distances, mask_candidate_rows, mask_rows_in_radius
from .masks import mask_first_lanes, mask_greater, mask_less_equal
from .query import (
    ACTIVE_MASK,
    N_LEAF_EVALUATIONS,
    QueryBatch,
    QueryContext,
    TraversalState,
    complete_item,
    init_traversal,
    load_queries,
    should_run,
)
from .radius_bounds import deactivate_query, set_all_radii
from .traversal import contain_box, get_node_positions, make_traversal


class WeightSumQuery(NamedTuple):
    max_rdist: float
    prefix_sums: np.ndarray  # (n_samples + 1,) of the weights; empty if all weights are 1
    stop_count: int
    out: np.ndarray
    n_leaf_evaluations: np.ndarray  # (1,): `N_LEAF_EVALUATIONS` summed over all traversals


@jit_inline
def sum_masked_weights(query: WeightSumQuery, start: int, rows: int) -> int:
    """Sum the weights of the leaf rows in the mask `rows`, by prefix sums over runs of bits."""
    if not query.prefix_sums.size:
        return count_bits(rows)
    prefix_sums = offset_pointer(query.prefix_sums, start)
    run_boundaries = rows ^ rows << 1
    weight = 0
    while run_boundaries:
        weight -= prefix_sums[find_lowest_bit(run_boundaries)]
        run_boundaries &= run_boundaries - 1
        weight += prefix_sums[find_lowest_bit(run_boundaries)]
        run_boundaries &= run_boundaries - 1
    return weight


@jit_inline
def add_node_weights(
    traversal: TraversalState, query: WeightSumQuery, node: int, lanes: int
) -> int:
    contained_mask = remaining = contain_box(traversal, node, lanes)
    if contained_mask:
        start, stop = get_node_positions(traversal, node)
        prefix_sums = offset_pointer(query.prefix_sums, 0)
        sums = cast_pointer(traversal.workspace, np.int64)
        weight = prefix_sums[stop] - prefix_sums[start] if query.prefix_sums.size else stop - start
        while remaining:
            lane = find_lowest_bit(remaining)
            remaining &= remaining - 1
            sums[lane] += weight
            if sums[lane] >= query.stop_count:
                deactivate_query(traversal, lane)
    return lanes & ~contained_mask


@jit_inline
def _add_leaf_weights(
    traversal: TraversalState, query: WeightSumQuery, start: int, lanes: int
) -> None:
    sums = cast_pointer(traversal.workspace, np.int64)
    target_mask = mask_first_lanes(traversal.n_samples - start)
    completed_mask = 0
    for slot in range(compute_leaf_distances(traversal, start, lanes, target_mask)):
        lane = traversal.lanes[slot]
        rows = mask_rows_in_radius(traversal, slot, start, target_mask, query.max_rdist)
        sums[lane] += sum_masked_weights(query, start, rows)
        completed_mask |= (sums[lane] >= query.stop_count) << lane
    traversal.state[ACTIVE_MASK] &= ~completed_mask


_traverse_weight_sums = make_traversal(_add_leaf_weights, visit_node=add_node_weights)


@jit_inline
def init_weight_sums(
    traversal: TraversalState,
    context: QueryContext,
    query: WeightSumQuery,
    batch: QueryBatch,
    item: int,
) -> int:
    """Load the queries of `item`, zero their sums, and return their count."""
    count = load_queries(traversal, context, batch, item)
    sums = cast_pointer(traversal.workspace, np.int64)
    set_all_radii(traversal, query.max_rdist)
    for lane in range(PANEL):
        sums[lane] = 0
    return count


@jit_kernel
def query_weight_sums(
    work_range: WorkRange,
    context: QueryContext,
    query: WeightSumQuery,
    batch: QueryBatch,
    scratch: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    traversal = init_traversal(work_range, context, batch, scratch)
    sums = cast_pointer(traversal.workspace, np.int64)
    for item in range(work_range.start, work_range.stop):
        if not should_run(traversal, batch, item):
            continue
        count = init_weight_sums(traversal, context, query, batch, item)
        _traverse_weight_sums(traversal, query)
        if not complete_item(traversal, batch, item):
            continue
        if traversal.state[N_LEAF_EVALUATIONS]:
            atomic_add(query.n_leaf_evaluations, 0, traversal.state[N_LEAF_EVALUATIONS])
        for lane in range(count):
            offset_pointer(query.out, traversal.positions[lane])[0] = (
                sums[lane] if sums[lane] < query.stop_count else query.stop_count
            )


class ValueSumQuery(NamedTuple):
    max_rdist: float
    prefix_sums: np.ndarray
    out: np.ndarray


@jit_inline
def _add_rows(
    traversal: TraversalState,
    query: ValueSumQuery,
    lane: int,
    start: int,
    run_boundaries: int,
    step: int,
) -> None:
    """Add the runs of rows delimited by the bits of `run_boundaries`; one bit is `step` rows."""
    n_columns = query.prefix_sums.shape[1]
    sums = offset_pointer(
        cast_pointer(traversal.workspace, np.int64), lane * ((n_columns + 7) & -8)
    )
    for j in range(0, n_columns, 8):
        total = load8(sums, j)
        remaining = run_boundaries
        prefix_sums = offset_pointer(query.prefix_sums, start * n_columns + j)
        while remaining:
            total -= load8_masked(
                prefix_sums, find_lowest_bit(remaining) * step * n_columns, n_columns - j
            )
            remaining &= remaining - 1
            total += load8_masked(
                prefix_sums, find_lowest_bit(remaining) * step * n_columns, n_columns - j
            )
            remaining &= remaining - 1
        store_vector(sums, j, total)


@jit_inline
def _add_node_values(traversal: TraversalState, query: ValueSumQuery, node: int, lanes: int) -> int:
    contained_mask = remaining = contain_box(traversal, node, lanes)
    start, stop = get_node_positions(traversal, node)
    while remaining:
        _add_rows(traversal, query, find_lowest_bit(remaining), start, np.int64(3), stop - start)
        remaining &= remaining - 1
    return lanes & ~contained_mask


@jit_inline
def _add_leaf_values(
    traversal: TraversalState, query: ValueSumQuery, start: int, lanes: int
) -> None:
    target_mask = mask_first_lanes(traversal.n_samples - start)
    for slot in range(compute_leaf_distances(traversal, start, lanes, target_mask)):
        rows = mask_rows_in_radius(traversal, slot, start, target_mask, query.max_rdist)
        if rows:
            _add_rows(
                traversal,
                query,
                np.int64(traversal.lanes[slot]),
                start,
                rows ^ rows << 1,
                np.int64(1),
            )


_traverse_value_sums = make_traversal(_add_leaf_values, visit_node=_add_node_values)


@jit_kernel
def query_value_sums(
    work_range: WorkRange,
    context: QueryContext,
    query: ValueSumQuery,
    batch: QueryBatch,
    scratch: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    traversal = init_traversal(work_range, context, batch, scratch)
    n_columns = query.prefix_sums.shape[1]
    sums = cast_pointer(traversal.workspace, np.int64)
    pitch = (n_columns + 7) & -8
    for item in range(work_range.start, work_range.stop):
        if not should_run(traversal, batch, item):
            continue
        count = load_queries(traversal, context, batch, item)
        set_all_radii(traversal, query.max_rdist)
        for i in range(count * pitch):
            sums[i] = 0
        _traverse_value_sums(traversal, query)
        if not complete_item(traversal, batch, item):
            continue
        for lane in range(count):
            for j in range(n_columns):
                total = sums[lane * pitch + j]
                offset_pointer(query.out, traversal.rows[lane] * n_columns)[j] = total


class MinValueQuery(NamedTuple):
    max_rdist: float
    values: np.ndarray  # padded
    ranges: np.ndarray  # (n_nodes, 2): the minimum and maximum of each node's values
    out: np.ndarray


@jit_inline
def _prune_by_min(traversal: TraversalState, query: MinValueQuery, node: int, lanes: int) -> int:
    return lanes & mask_greater(
        cast_pointer(traversal.workspace, np.int32), offset_pointer(query.ranges, 2 * node)[0]
    )


@jit_inline
def _update_min_from_node(
    traversal: TraversalState, query: MinValueQuery, node: int, lanes: int
) -> int:
    contained_mask = remaining = contain_box(traversal, node, lanes)
    while remaining:
        node_min = offset_pointer(query.ranges, 2 * node)[0]
        cast_pointer(traversal.workspace, np.int32)[find_lowest_bit(remaining)] = node_min
        remaining &= remaining - 1
    return lanes & ~contained_mask


@jit_inline
def _update_min_from_leaf(
    traversal: TraversalState, query: MinValueQuery, start: int, lanes: int
) -> None:
    min_values = cast_pointer(traversal.workspace, np.int32)
    values = offset_pointer(query.values, start)
    target_mask = mask_first_lanes(traversal.n_samples - start) & mask_less_equal(
        values, SENTINEL - 1
    )
    for slot in range(compute_leaf_distances(traversal, start, lanes, target_mask)):
        lane = traversal.lanes[slot]
        remaining = mask_candidate_rows(traversal, slot) & target_mask
        while remaining:
            remaining &= movemask(load_vector(values, 0) < min_values[lane]) | (
                movemask(load_vector(values, LANES) < min_values[lane]) << LANES
            )
            row = remaining & -remaining
            remaining ^= row
            if mask_rows_in_radius(traversal, slot, start, row, query.max_rdist):
                min_values[lane] = values[find_lowest_bit(row)]


_traverse_min_values = make_traversal(_update_min_from_leaf, _prune_by_min, _update_min_from_node)


@jit_kernel
def query_min_values(
    work_range: WorkRange,
    context: QueryContext,
    query: MinValueQuery,
    batch: QueryBatch,
    scratch: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    traversal = init_traversal(work_range, context, batch, scratch)
    min_values = cast_pointer(traversal.workspace, np.int32)
    for item in range(work_range.start, work_range.stop):
        if not should_run(traversal, batch, item):
            continue
        count = load_queries(traversal, context, batch, item)
        set_all_radii(traversal, query.max_rdist)
        for lane in range(PANEL):
            min_values[lane] = SENTINEL
        _traverse_min_values(traversal, query)
        if not complete_item(traversal, batch, item):
            continue
        for lane in range(count):
            index = traversal.positions[lane] if context.is_self_query else traversal.rows[lane]
            offset_pointer(query.out, index)[0] = min_values[lane]
