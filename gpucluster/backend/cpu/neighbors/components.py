"""Connected components of the core points.

The first pass connects the rows within each leaf by bit operations. In the second, each leaf
queries the leaves before it. Once a query finds that all core points of a node are in one
component, it *tags* the node with one of them, and queries from that component skip the node. The
work therefore decreases as `max_rdist` grows.
"""

from typing import NamedTuple

import numpy as np

from ...jit.atomics import atomic_load
from ...jit.decorators import jit_function, jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import (
    cast_pointer,
    find_lowest_bit,
    get_lane_indices,
    load_vector,
    offset_pointer,
    select_lanes,
    store_vector,
)
from ...jit.vector import LANES, Pointer
from ...protocols.neighbors import SENTINEL
from ..distance.tile import PANEL
from ..primitives.union_find import find_root, union_sets
from .leaves import (
    compute_leaf_distances,
    mask_candidate_rows,
    mask_certain_rows,
    mask_rows_in_radius,
)
from .masks import mask_equal
from .query import (
    ACTIVE_MASK,
    QUERY_LEAF_FIRST,
    QueryBatch,
    QueryContext,
    TraversalState,
    complete_item,
    init_traversal,
    load_queries,
    should_run,
)
from .radius_bounds import set_all_radii
from .traversal import make_traversal
from .tree_build import LEAF_START, NODE_RECORD_SIZE, RIGHT_CHILD

MIXED_TAG = -1
_EMPTY_TAG = -2


class ComponentQuery(NamedTuple):
    max_rdist: float
    core_masks: np.ndarray  # a bit mask of the core points, by leaf
    parents: np.ndarray  # union-find array, padded to whole leaves
    tags: np.ndarray
    is_cross_leaf: bool  # False in the within-leaf pass, True in the second pass


@jit_function
def _compute_leaf_tag(parents: Pointer, start: int, core_mask: int) -> int:
    tag = _EMPTY_TAG
    while core_mask:
        first = find_lowest_bit(core_mask)
        parent = atomic_load(parents, start + first)
        root = find_root(parents, start + first)
        if tag != _EMPTY_TAG and root != tag:
            return MIXED_TAG
        tag = root
        core_mask = (
            core_mask & (core_mask - 1) & ~mask_equal(offset_pointer(parents, start), parent)
        )
    return tag


@jit_inline
def _prune_later_nodes(
    traversal: TraversalState, query: ComponentQuery, node: int, lanes: int
) -> int:
    is_earlier = (
        offset_pointer(traversal.node_records, node * NODE_RECORD_SIZE)[LEAF_START]
        < traversal.state[QUERY_LEAF_FIRST]
    )
    return lanes if is_earlier and offset_pointer(query.tags, node)[0] != _EMPTY_TAG else 0


@jit_inline
def _prune_same_component(
    traversal: TraversalState, query: ComponentQuery, node: int, lanes: int
) -> int:
    parents = offset_pointer(query.parents, 0)
    tags = offset_pointer(query.tags, 0)
    node_record = offset_pointer(traversal.node_records, node * NODE_RECORD_SIZE)
    tag = stored_tag = atomic_load(tags, node)
    if tag == MIXED_TAG and node_record[RIGHT_CHILD]:
        left_tag = atomic_load(tags, node + 1)
        right_tag = atomic_load(tags, node_record[RIGHT_CHILD])
        if left_tag == _EMPTY_TAG or right_tag == _EMPTY_TAG:
            tag = right_tag if left_tag == _EMPTY_TAG else left_tag
        elif (
            left_tag != MIXED_TAG
            and right_tag != MIXED_TAG
            and find_root(parents, left_tag) == find_root(parents, right_tag)
        ):
            tag = left_tag
    elif tag == MIXED_TAG:
        tag = _compute_leaf_tag(
            parents,
            node_record[LEAF_START] * PANEL,
            np.int64(offset_pointer(query.core_masks, node_record[LEAF_START])[0]),
        )
    if tag >= 0:
        tag = find_root(parents, tag)
        lanes &= ~mask_equal(cast_pointer(traversal.workspace, np.int32), tag)
    if tag != stored_tag:
        tags[node] = tag
    return 0 if tag == _EMPTY_TAG else lanes


@jit_inline
def _replace_roots(roots: Pointer, first_root: int, second_root: int, root: int) -> None:
    for half in range(0, PANEL, LANES):
        old_roots = load_vector(roots, half)
        store_vector(
            roots,
            half,
            select_lanes((old_roots == first_root) | (old_roots == second_root), root, old_roots),
        )


@jit_inline
def _connect_to_leaf(
    traversal: TraversalState, query: ComponentQuery, start: int, lanes: int
) -> None:
    parents = offset_pointer(query.parents, 0)
    roots = cast_pointer(traversal.workspace, np.int32)
    core_mask = np.int64(offset_pointer(query.core_masks, start // PANEL)[0])
    previous_root = np.int64(MIXED_TAG)
    unconnected_mask = core_mask  # rows that may be outside component `previous_root`
    for slot in range(compute_leaf_distances(traversal, start, lanes, core_mask)):
        query_root = np.int64(roots[traversal.lanes[slot]])
        unconnected_mask = unconnected_mask if query_root == previous_root else core_mask
        remaining = mask_candidate_rows(traversal, slot) & unconnected_mask
        while remaining:
            row = find_lowest_bit(remaining)
            parent = atomic_load(parents, start + row)
            same_parent_mask = mask_equal(offset_pointer(parents, start), parent) | 1 << row
            other_root = find_root(parents, start + row)
            if other_root != query_root and mask_rows_in_radius(
                traversal, slot, start, remaining & same_parent_mask, query.max_rdist
            ):
                root = union_sets(parents, query_root, other_root)
                _replace_roots(roots, query_root, other_root, root)
                query_root = other_root = root
            remaining = remaining & ~same_parent_mask
            unconnected_mask = (
                unconnected_mask & ~same_parent_mask
                if other_root == query_root
                else unconnected_mask
            )
        previous_root = query_root


_traverse_tree = make_traversal(_connect_to_leaf, _prune_later_nodes, _prune_same_component)


@jit_inline
def _connect_within_leaf(
    traversal: TraversalState, query: ComponentQuery, start: int, core_mask: int
) -> None:
    slots = cast_pointer(traversal.workspace, np.int32)
    parents = offset_pointer(query.parents, start)
    first_core_lane = find_lowest_bit(core_mask)
    if compute_leaf_distances(
        traversal, start, core_mask & -core_mask, core_mask
    ) and not core_mask & ~mask_certain_rows(traversal, np.int64(0)):
        for lane in range(PANEL):
            parents[lane] = start + (first_core_lane if core_mask >> lane & 1 else lane)
        return
    for half in range(0, PANEL, LANES):
        store_vector(slots, half, get_lane_indices() - PANEL)
    for slot in range(compute_leaf_distances(traversal, start, core_mask, core_mask)):
        slots[traversal.lanes[slot]] = slot
    while core_mask:
        root = start + find_lowest_bit(core_mask)
        frontier = core_mask & -core_mask
        core_mask ^= frontier
        while frontier:
            lane = find_lowest_bit(frontier)
            frontier &= frontier - 1
            parents[lane] = root
            if core_mask and slots[lane] >= 0:
                neighbor_mask = mask_rows_in_radius(
                    traversal, np.int64(slots[lane]), start, core_mask, query.max_rdist
                )
                frontier = frontier | neighbor_mask
                core_mask = core_mask ^ neighbor_mask


@jit_kernel
def query_components(
    work_range: WorkRange,
    context: QueryContext,
    query: ComponentQuery,
    batch: QueryBatch,
    scratch: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    traversal = init_traversal(work_range, context, batch, scratch)
    roots = cast_pointer(traversal.workspace, np.int32)
    parents = offset_pointer(query.parents, 0)
    for item in range(work_range.start, work_range.stop):
        if not should_run(traversal, batch, item):
            continue
        start = batch.first + item * PANEL
        core_mask = np.int64(offset_pointer(query.core_masks, start // PANEL)[0])
        if not core_mask:
            continue
        load_queries(traversal, context, batch, item)
        set_all_radii(traversal, query.max_rdist)
        if not query.is_cross_leaf:
            _connect_within_leaf(traversal, query, start, core_mask)
            complete_item(traversal, batch, item)
            continue
        for half in range(0, PANEL, LANES):
            store_vector(roots, half, load_vector(parents, start + half))
        remaining = core_mask
        while remaining:
            parent = np.int64(roots[find_lowest_bit(remaining)])
            root = find_root(parents, parent)
            _replace_roots(roots, parent, parent, root)
            remaining &= ~mask_equal(roots, root)
        traversal.state[ACTIVE_MASK] = core_mask
        _traverse_tree(traversal, query)
        complete_item(traversal, batch, item)


@jit_kernel
def label_components(
    parents: np.ndarray, core: np.ndarray, order: np.ndarray, out: np.ndarray
) -> None:
    """Label each core point with the lowest row index in its component."""
    parent_pointer = offset_pointer(parents, 0)
    labels = offset_pointer(out, 0)
    rows = offset_pointer(order, 0)
    for i in range(out.size):
        root = parent_pointer[i] = parent_pointer[parent_pointer[i]]
        labels[i] = rows[i] if core[i] else SENTINEL
        labels[root] = labels[i] if labels[i] < labels[root] else labels[root]
    for i in range(out.size):
        labels[i] = labels[parent_pointer[i]]
