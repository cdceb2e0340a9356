"""The tree traversal of all query types: a panel of queries descends together, as a bit mask.

Each query has its own radius. Box tests are vectorized across the queries. Leaf distances are
vectorized across the leaf's rows, and are computed only for the queries that were not pruned.
"""

from typing import Any

import numpy as np

from ...jit.decorators import jit_inline
from ...jit.simd import count_bits, load_vector, movemask, offset_pointer, splat_scalar
from ...jit.vector import LANES, Pointer, maximum, minimum
from ..distance.tile import PANEL
from .exact_bounds import (
    contain_exact_box,
    get_node_lanes,
    intersect_exact_box,
    select_second_child,
)
from .exact_tree import MODE_LOCAL
from .masks import mask_greater
from .projection import UNBOUNDED
from .query import (
    ACTIVE_MASK,
    COORD_INNER,
    COORD_OUTER,
    QUERY_LEAF_FIRST,
    QUERY_LEAF_LAST,
    STACK,
    TraversalState,
    accumulate_difference,
    should_abort,
)
from .tree_build import (
    BOX_BOUNDS,
    HALF_DIAGONAL,
    LEAF_START,
    LEAF_STOP,
    NODE_RECORD_SIZE,
    RIGHT_CHILD,
    SPLIT_AXIS,
    SPLIT_VALUE,
)


@jit_inline
def _select_exact_lanes(traversal: TraversalState, node: int, lanes: int) -> int:
    """Return the subset of `lanes` that need the float64 box of `node`."""
    if traversal.mode == MODE_LOCAL:
        return lanes & ~get_node_lanes(traversal.exact, node)
    return lanes if traversal.mode else 0


@jit_inline
def _intersect_box(traversal: TraversalState, box: Pointer) -> int:
    low = high = splat_scalar(np.float32(0))
    for j in range(traversal.n_coords):
        box_min = splat_scalar(box[BOX_BOUNDS + 2 * j])
        box_max = splat_scalar(box[BOX_BOUNDS + 2 * j + 1])
        a = load_vector(traversal.panel, j * PANEL)
        b = load_vector(traversal.panel, j * PANEL + LANES)
        low = accumulate_difference(
            traversal.distance_op, low, a - minimum(maximum(a, box_min), box_max)
        )
        high = accumulate_difference(
            traversal.distance_op, high, b - minimum(maximum(b, box_min), box_max)
        )
    limits = offset_pointer(traversal.limits, COORD_OUTER)
    return (
        movemask(low <= load_vector(limits, 0))
        | movemask(high <= load_vector(limits, LANES)) << LANES
    )


@jit_inline
def contain_box(traversal: TraversalState, node: int, lanes: int) -> int:
    """Return the subset of `lanes` whose radius contains all of `node`."""
    exact_lanes = _select_exact_lanes(traversal, node, lanes)
    contained_mask = contain_exact_box(traversal.exact, node, exact_lanes) if exact_lanes else 0
    lanes ^= exact_lanes
    box = offset_pointer(traversal.boxes, node * (BOX_BOUNDS + 2 * traversal.n_coords))
    limits = offset_pointer(traversal.limits, COORD_INNER)
    if not lanes & mask_greater(limits, box[HALF_DIAGONAL]):
        return contained_mask
    low = high = splat_scalar(np.float32(0))
    for j in range(traversal.n_coords):
        box_min = splat_scalar(box[BOX_BOUNDS + 2 * j])
        box_max = splat_scalar(box[BOX_BOUNDS + 2 * j + 1])
        # The residuals of two rows may point in opposite directions.
        if traversal.stride and j == traversal.n_coords - 1:
            box_min = box_max * -1.0
        a = load_vector(traversal.panel, j * PANEL)
        b = load_vector(traversal.panel, j * PANEL + LANES)
        low = accumulate_difference(traversal.distance_op, low, maximum(a - box_min, box_max - a))
        high = accumulate_difference(traversal.distance_op, high, maximum(b - box_min, box_max - b))
    return contained_mask | lanes & (
        movemask(low <= load_vector(limits, 0))
        | movemask(high <= load_vector(limits, LANES)) << LANES
    )


@jit_inline
def get_node_positions(traversal: TraversalState, node: int) -> tuple[int, int]:
    node_record = offset_pointer(traversal.node_records, node * NODE_RECORD_SIZE)
    stop = node_record[LEAF_STOP] * PANEL
    start = node_record[LEAF_START] * PANEL
    return start, stop if stop < traversal.n_samples else traversal.n_samples


@jit_inline
def keep_all_lanes(traversal: TraversalState, query: Any, node: int, lanes: int) -> int:
    return lanes


def make_traversal(
    visit_leaf: Any, prune_node: Any = keep_all_lanes, visit_node: Any = keep_all_lanes
) -> Any:
    """Return `traverse_tree(traversal, query)`, specialized for the given callbacks.

    It calls `visit_leaf(traversal, query, start, lanes)` for each leaf within the radius, nearer
    child first. `prune_node(traversal, query, node, lanes)` runs before a node's box test and
    `visit_node`, with the same parameters, after it. Both return the lanes that still need `node`.
    """

    def traverse_tree(traversal: TraversalState, query: Any) -> None:
        stack = offset_pointer(traversal.state, STACK)
        stack_size = 1
        stack[0] = traversal.state[ACTIVE_MASK]
        query_leaf_first = traversal.state[QUERY_LEAF_FIRST]
        query_leaf_last = traversal.state[QUERY_LEAF_LAST]
        while stack_size and traversal.state[ACTIVE_MASK]:
            stack_size -= 1
            node = stack[stack_size] >> 32
            lanes = prune_node(
                traversal, query, node, stack[stack_size] & traversal.state[ACTIVE_MASK]
            )
            node_record = offset_pointer(traversal.node_records, node * NODE_RECORD_SIZE)
            box = offset_pointer(traversal.boxes, node * (BOX_BOUNDS + 2 * traversal.n_coords))
            contains_queries = (
                node_record[LEAF_START] <= query_leaf_first
                and query_leaf_last < node_record[LEAF_STOP]
            )
            exact_lanes = _select_exact_lanes(traversal, node, lanes)
            if lanes and not contains_queries:
                exact_only_lanes = exact_lanes if traversal.mode == MODE_LOCAL else 0
                if lanes != exact_only_lanes:
                    lanes &= _intersect_box(traversal, box) | exact_only_lanes
                if lanes & exact_lanes:
                    lanes = lanes & ~exact_lanes | intersect_exact_box(
                        traversal.exact, node, lanes & exact_lanes
                    )
            if lanes:
                lanes = visit_node(traversal, query, node, lanes)
            if not lanes:
                continue
            if not node_record[RIGHT_CHILD]:
                visit_leaf(traversal, query, node_record[LEAF_START] * PANEL, lanes)
                if should_abort(traversal):
                    return
                continue
            near_child = node + 1
            far_child = np.int64(node_record[RIGHT_CHILD])
            far_lanes = lanes & mask_greater(
                offset_pointer(traversal.panel, node_record[SPLIT_AXIS] * PANEL), box[SPLIT_VALUE]
            )
            if exact_lanes and contains_queries:
                right_record = offset_pointer(traversal.node_records, far_child * NODE_RECORD_SIZE)
                last_left_position = np.int32(right_record[LEAF_START] * PANEL - 1)
                far_lanes = lanes & mask_greater(traversal.positions, last_left_position)
            elif exact_lanes:
                right_lanes = select_second_child(
                    traversal.exact, node, far_child, lanes & exact_lanes
                )
                far_lanes = far_lanes & ~exact_lanes | right_lanes
            if 2 * count_bits(far_lanes) > count_bits(lanes):
                near_child, far_child, far_lanes = far_child, near_child, lanes & ~far_lanes
            if query_leaf_first < 0 or query_leaf_first < query_leaf_last:
                # A query with an unbounded radius visits its nearer child first, to get a tight
                # radius.
                far_lanes &= mask_greater(
                    offset_pointer(traversal.limits, COORD_OUTER), np.float32(UNBOUNDED / 2)
                )
                stack[stack_size] = near_child << 32 | far_lanes
                stack_size += far_lanes != 0
            else:
                far_lanes = 0
            stack[stack_size] = far_child << 32 | lanes
            stack[stack_size + 1] = near_child << 32 | lanes & ~far_lanes
            stack_size += 2

    traverse_tree.__qualname__ += visit_leaf.__name__
    return jit_inline(traverse_tree)
