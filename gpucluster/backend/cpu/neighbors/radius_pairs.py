"""Radius weight sums for weak pruning: each pair is evaluated once and updates both rows."""

import numpy as np

from ...jit.atomics import atomic_add
from ...jit.decorators import jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import cast_pointer, find_lowest_bit, load8, movemask, offset_pointer
from ..distance.tile import PANEL
from .leaves import compute_leaf_distances, mask_rows_in_radius
from .masks import mask_first_lanes
from .query import (
    QUERY_LEAF_FIRST,
    QueryBatch,
    QueryContext,
    TraversalState,
    complete_item,
    init_traversal,
    should_run,
)
from .radius import WeightSumQuery, init_weight_sums, sum_masked_weights
from .traversal import make_traversal
from .tree_build import LEAF_START, NODE_RECORD_SIZE


@jit_inline
def _prune_later_nodes(
    traversal: TraversalState, query: WeightSumQuery, node: int, lanes: int
) -> int:
    return (
        lanes
        if offset_pointer(traversal.node_records, node * NODE_RECORD_SIZE)[LEAF_START]
        <= traversal.state[QUERY_LEAF_FIRST]
        else 0
    )


@jit_inline
def _add_symmetric_weights(
    traversal: TraversalState, query: WeightSumQuery, start: int, lanes: int
) -> None:
    sums = cast_pointer(traversal.workspace, np.int64)
    target_mask = mask_first_lanes(traversal.n_samples - start)
    query_start = traversal.state[QUERY_LEAF_FIRST] * PANEL
    unsaturated_mask = 0
    for i in range(0, PANEL if start < query_start else 0, 8):
        unsaturated_mask |= movemask(load8(query.out, start + i) < query.stop_count) << i
    for slot in range(compute_leaf_distances(traversal, start, lanes, target_mask)):
        lane = np.int64(traversal.lanes[slot])
        rows = mask_rows_in_radius(
            traversal,
            slot,
            start,
            target_mask if sums[lane] < query.stop_count else unsaturated_mask,
            query.max_rdist,
        )
        sums[lane] += sum_masked_weights(query, start, rows)
        rows &= unsaturated_mask
        while rows:
            atomic_add(
                query.out,
                start + find_lowest_bit(rows),
                sum_masked_weights(query, query_start, 1 << lane),
            )
            rows &= rows - 1


_traverse_tree = make_traversal(_add_symmetric_weights, _prune_later_nodes)


@jit_kernel
def query_symmetric_weight_sums(
    work_range: WorkRange,
    context: QueryContext,
    query: WeightSumQuery,
    batch: QueryBatch,
    scratch: np.ndarray,
) -> None:
    """Add the weight sums to `query.out`, which may then exceed `query.stop_count`."""
    if dispatch_parallel(work_range):
        return
    traversal = init_traversal(work_range, context, batch, scratch)
    sums = cast_pointer(traversal.workspace, np.int64)
    for item in range(work_range.start, work_range.stop):
        if not should_run(traversal, batch, item):
            continue
        count = init_weight_sums(traversal, context, query, batch, item)
        _traverse_tree(traversal, query)
        if not complete_item(traversal, batch, item):
            continue
        for lane in range(count):
            atomic_add(query.out, traversal.positions[lane], sums[lane])
