"""Each cluster's nearest neighbor under Ward's linkage, in a tree of approximate centroids.

With `weight = 1 / (2 * size)`, the cost of a pair is its squared distance divided by the sum of its
weights. A query's radius in a node therefore follows from the node's maximum weight. Absorbed
clusters and padding lanes stay in their leaves with weight 0.
"""

import math
from typing import NamedTuple

import numpy as np

from ...jit.decorators import jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import (
    append_lane_indices,
    cast_pointer,
    find_lowest_bit,
    fma,
    load8,
    load_vector,
    movemask,
    offset_pointer,
    reduce_max,
    reduce_min,
    select_lanes,
    splat_scalar,
    store_vector,
)
from ...jit.vector import LANES, Pointer, Vec, maximum, minimum
from ...packing import L2_UNEXPANDED
from ...protocols.hierarchy import APPROX_RELATIVE_FACTOR, APPROX_ROUNDING_ERROR, WardClusters
from ...protocols.neighbors import SENTINEL
from ..distance.exact_distance import RowView
from ..distance.tile import PANEL
from ..neighbors.leaves import compute_leaf_distances
from ..neighbors.masks import find_min_lane, mask_greater
from ..neighbors.projection import TreeErrorBounds
from ..neighbors.query import (
    COORD_NORM,
    COORD_OUTER,
    LEAF_NORM,
    N_REFINED,
    QueryBatch,
    QueryContext,
    TraversalState,
    complete_item,
    init_traversal,
    load_queries,
    should_run,
)
from ..neighbors.traversal import make_traversal
from ..neighbors.tree_build import (
    BOX_BOUNDS,
    LEAF_START,
    NODE_RECORD_SIZE,
    RIGHT_CHILD,
    KdTreeData,
    merge_boxes,
)
from .ward_clusters import compute_ward_cost

WORKSPACE_SIZE = 7 * PANEL


class TreePositions(NamedTuple):
    """The positions and weights of the clusters in a tree."""

    positions: np.ndarray  # by cluster ID
    weights: np.ndarray  # float32, by position
    max_weights: np.ndarray  # by node
    leaf_masks: np.ndarray  # int64 by leaf, a bit for each lane; all 0 between calls


class WardQuery(NamedTuple):
    X: RowView
    centroids: WardClusters
    tree_positions: TreePositions
    neighbors: np.ndarray  # output, by cluster ID
    costs: np.ndarray


class _LaneState(NamedTuple):
    """A cluster of weight `w` is pruned at approximate distances above `intercept + slope * w`."""

    weights: Pointer
    slopes: Pointer
    coord_intercepts: Pointer
    leaf_intercepts: Pointer
    neighbors: Pointer
    costs: Pointer


@jit_inline
def _get_lane_state(workspace: Pointer) -> _LaneState:
    neighbors = cast_pointer(offset_pointer(workspace, 4 * PANEL), np.int32)
    costs = cast_pointer(offset_pointer(workspace, 5 * PANEL), np.float64)
    slopes = offset_pointer(workspace, PANEL)
    coord_intercepts = offset_pointer(workspace, 2 * PANEL)
    leaf_intercepts = offset_pointer(workspace, 3 * PANEL)
    return _LaneState(
        weights=workspace,
        slopes=slopes,
        coord_intercepts=coord_intercepts,
        leaf_intercepts=leaf_intercepts,
        neighbors=neighbors,
        costs=costs,
    )


@jit_inline
def _compute_margin(
    error_bounds: TreeErrorBounds, norm: float, relative_factor: float, max_distance: float
) -> float:
    """Bound the rounding error in the square of a scaled distance of at most `max_distance`."""
    rounding_margin = (
        norm * (error_bounds.rounding_error + APPROX_ROUNDING_ERROR) + error_bounds.absolute_error
    ) * relative_factor
    return (
        rounding_margin * (2 * max_distance + rounding_margin)
        + norm * norm * error_bounds.norm_term
    )


@jit_inline
def _update_nearest(traversal: TraversalState, query: WardQuery, lane: int, other: int) -> None:
    traversal.state[N_REFINED] += 1
    lane_state = _get_lane_state(traversal.workspace)
    cluster_id = np.int64(traversal.rows[lane])
    clusters = query.centroids
    cost = compute_ward_cost(query.X, clusters, cluster_id, other)
    if cost < lane_state.costs[lane] or (
        cost == lane_state.costs[lane]
        and cluster_id ^ other < cluster_id ^ lane_state.neighbors[lane]
    ):
        lane_state.neighbors[lane] = other
        lane_state.costs[lane] = cost
        relative_factor = APPROX_RELATIVE_FACTOR * (
            traversal.leaf_bounds.relative_factor
            if traversal.leaf_bounds.relative_factor > traversal.coord_bounds.relative_factor
            else traversal.coord_bounds.relative_factor
        )
        slope = lane_state.slopes[lane] = (
            cost
            * (clusters.rdist_to_packed_scale * relative_factor)
            * (clusters.rdist_to_packed_scale * relative_factor)
        )
        intercept = slope * lane_state.weights[lane]
        max_distance = math.sqrt(
            intercept + slope * offset_pointer(query.tree_positions.max_weights, 0)[0]
        )
        lane_state.coord_intercepts[lane] = intercept + _compute_margin(
            traversal.coord_bounds,
            traversal.limits[COORD_NORM + lane],
            relative_factor,
            max_distance,
        )
        lane_state.leaf_intercepts[lane] = intercept + _compute_margin(
            traversal.leaf_bounds, traversal.limits[LEAF_NORM + lane], relative_factor, max_distance
        )


@jit_inline
def _set_node_thresholds(traversal: TraversalState, query: WardQuery, node: int, lanes: int) -> int:
    lane_state = _get_lane_state(traversal.workspace)
    max_weight = splat_scalar(offset_pointer(query.tree_positions.max_weights, node)[0])
    for half in range(0, PANEL, LANES):
        limits = fma(
            load_vector(lane_state.slopes, half),
            max_weight,
            load_vector(lane_state.coord_intercepts, half),
        )
        store_vector(traversal.limits, COORD_OUTER + half, limits)
    for lane in range(0, PANEL if traversal.mode else 0, 8):
        weights = (
            load8(lane_state.weights, lane)
            + offset_pointer(query.tree_positions.max_weights, node)[0]
        )
        costs = (
            load8(lane_state.costs, lane)
            * weights
            * (APPROX_RELATIVE_FACTOR * APPROX_RELATIVE_FACTOR)
            + 2.0**-1000
        )
        store_vector(traversal.exact[0].outer_rdists, lane, costs)
    return lanes if offset_pointer(query.tree_positions.max_weights, node)[0] else 0


@jit_inline
def _mask_candidates(
    lane_state: _LaneState, lane: int, approx_distances: Pointer, low: Vec, high: Vec
) -> int:
    """Return the mask of the unpruned rows of a leaf whose weights are `(low, high)`."""
    intercept = splat_scalar(lane_state.leaf_intercepts[lane])
    slope = splat_scalar(lane_state.slopes[lane])
    candidate_mask = movemask(load_vector(approx_distances, 0) <= fma(slope, low, intercept))
    return (
        candidate_mask
        | movemask(load_vector(approx_distances, LANES) <= fma(slope, high, intercept)) << LANES
    )


@jit_inline
def _find_best_candidate(
    approx_distances: Pointer, low: Vec, high: Vec, weight: float, lanes: int
) -> int:
    """Return the one of `lanes` with the minimum approximate cost."""
    return find_min_lane(
        load_vector(approx_distances, 0) / (low + weight),
        load_vector(approx_distances, LANES) / (high + weight),
        lanes,
    )


@jit_inline
def _search_leaf(traversal: TraversalState, query: WardQuery, start: int, lanes: int) -> None:
    lane_state = _get_lane_state(traversal.workspace)
    weights = offset_pointer(query.tree_positions.weights, start)
    low = load_vector(weights, 0)
    high = load_vector(weights, LANES)
    target_mask = mask_greater(weights, np.float32(0))
    candidate_slots = 0  # few slots have candidates, so a branch per slot would often mispredict
    for slot in range(compute_leaf_distances(traversal, start, lanes, target_mask)):
        candidate_mask = _mask_candidates(
            lane_state,
            np.int64(traversal.lanes[slot]),
            offset_pointer(traversal.approx_distances, slot * PANEL),
            low,
            high,
        )
        candidate_slots |= (candidate_mask & target_mask != 0) << slot
    while candidate_slots:
        slot = find_lowest_bit(candidate_slots)
        candidate_slots &= candidate_slots - 1
        lane = np.int64(traversal.lanes[slot])
        approx_distances = offset_pointer(traversal.approx_distances, slot * PANEL)
        query_offset = traversal.positions[lane] - start
        remaining = target_mask & ~((query_offset & -PANEL == 0) << (query_offset & PANEL - 1))
        remaining &= _mask_candidates(lane_state, lane, approx_distances, low, high)
        i = (
            _find_best_candidate(approx_distances, low, high, lane_state.weights[lane], remaining)
            if remaining & remaining - 1
            else -1
        )
        while remaining:
            i = find_lowest_bit(remaining) if i < 0 else i
            _update_nearest(traversal, query, lane, np.int64(traversal.order[start + i]))
            remaining = remaining ^ 1 << i
            i = -1
            if remaining:
                remaining &= _mask_candidates(lane_state, lane, approx_distances, low, high)


_traverse_tree = make_traversal(_search_leaf, _set_node_thresholds)


@jit_kernel
def query_ward_neighbors(
    work_range: WorkRange,
    context: QueryContext,
    query: WardQuery,
    batch: QueryBatch,
    scratch: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    traversal = init_traversal(work_range, context, batch, scratch)
    lane_state = _get_lane_state(traversal.workspace)
    neighbors = offset_pointer(query.neighbors, 0)
    costs = offset_pointer(query.costs, 0)
    for item in range(work_range.start, work_range.stop):
        if not should_run(traversal, batch, item):
            continue
        count = load_queries(traversal, context, batch, item)
        for lane in range(PANEL):
            position = traversal.positions[lane]
            lane_state.weights[lane] = offset_pointer(query.tree_positions.weights, position)[0]
            lane_state.costs[lane] = np.inf
            lane_state.slopes[lane] = np.inf
            lane_state.coord_intercepts[lane] = np.inf
            lane_state.leaf_intercepts[lane] = np.inf
            traversal.exact[0].tie_rows[lane] = SENTINEL
        _traverse_tree(traversal, query)
        if not complete_item(traversal, batch, item):
            continue
        for lane in range(count):
            neighbors[traversal.rows[lane]] = lane_state.neighbors[lane]
            costs[traversal.rows[lane]] = lane_state.costs[lane]


@jit_kernel
def sort_query_positions(
    tree_positions: TreePositions, query_ids: np.ndarray, out: np.ndarray
) -> None:
    """Write the positions of `query_ids` in ascending order, which keeps each panel local.

    `out` needs `PANEL` elements of padding.
    """
    leaf_masks = offset_pointer(tree_positions.leaf_masks, 0)
    count = np.int64(0)
    for i in range(query_ids.size):
        position = offset_pointer(tree_positions.positions, offset_pointer(query_ids, i)[0])[0]
        leaf_masks[position // PANEL] |= 1 << (position & PANEL - 1)
    for leaf in range(tree_positions.leaf_masks.size):
        if leaf_masks[leaf]:
            count = append_lane_indices(out, count, leaf * PANEL, leaf_masks[leaf])
            count = append_lane_indices(out, count, leaf * PANEL + LANES, leaf_masks[leaf] >> LANES)
            leaf_masks[leaf] = 0


@jit_inline
def _get_lane_pointer(panels: Pointer, n_words: int, position: int) -> Pointer:
    return offset_pointer(panels, (position & -PANEL) * n_words + (position & PANEL - 1))


@jit_inline
def _fit_leaf_box(coords: Pointer, n_coords: int, weights: Pointer, box: Pointer) -> None:
    is_low_active = load_vector(weights, 0) > 0.0
    is_high_active = load_vector(weights, LANES) > 0.0
    infinity = splat_scalar(np.float32(np.inf))
    for j in range(n_coords):
        low = load_vector(coords, j * PANEL)
        high = load_vector(coords, j * PANEL + LANES)
        minima = minimum(
            select_lanes(is_low_active, low, infinity), select_lanes(is_high_active, high, infinity)
        )
        maxima = maximum(
            select_lanes(is_low_active, low, -np.inf), select_lanes(is_high_active, high, -np.inf)
        )
        box[BOX_BOUNDS + 2 * j] = reduce_min(minima)
        box[BOX_BOUNDS + 2 * j + 1] = reduce_max(maxima)


@jit_inline
def _refit_boxes(tree_data: KdTreeData, tree_positions: TreePositions) -> None:
    """Refit the leaves marked in `leaf_masks`, then propagate boxes and weights to the root."""
    n_coords = tree_data.coords.shape[1]
    max_weights = offset_pointer(tree_positions.max_weights, 0)
    leaf_masks = offset_pointer(tree_positions.leaf_masks, 0)
    for node in range(len(tree_data.node_records) - 1, -1, -1):
        leaf = offset_pointer(tree_data.node_records, node * NODE_RECORD_SIZE)[LEAF_START]
        right_child = offset_pointer(tree_data.node_records, node * NODE_RECORD_SIZE)[RIGHT_CHILD]
        if right_child:
            left_weight = max_weights[node + 1]
            right_weight = max_weights[right_child]
            max_weights[node] = left_weight if left_weight > right_weight else right_weight
        elif leaf_masks[leaf]:
            weights = offset_pointer(tree_positions.weights, leaf * PANEL)
            box = offset_pointer(tree_data.boxes, node * tree_data.boxes.shape[1])
            _fit_leaf_box(
                offset_pointer(tree_data.coords, leaf * n_coords * PANEL), n_coords, weights, box
            )
            max_weights[node] = reduce_max(
                maximum(load_vector(weights, 0), load_vector(weights, LANES))
            )
            leaf_masks[leaf] = 0
    merge_boxes(tree_data.node_records, tree_data.boxes, np.int64(L2_UNEXPANDED))


@jit_kernel
def update_tree(
    tree_data: KdTreeData,
    tree_positions: TreePositions,
    centroids: WardClusters,
    changed_ids: np.ndarray,
    absorbed: np.ndarray,
    coords: np.ndarray,
    packed_panels: np.ndarray,
) -> None:
    """Update the weights, coordinates and boxes of the tree after a round of merges.

    If `absorbed` is not empty, the clusters `changed_ids` take the columns of `coords` and the rows
    of `packed_panels`. If `coords` is empty, the approximate centroids are the coordinates.
    """
    n_coords = tree_data.coords.shape[1]
    stride = tree_data.packed_panels.shape[1]
    sizes = offset_pointer(centroids.sizes, 0)
    for cluster_ids in changed_ids, absorbed:
        for i in range(cluster_ids.size):
            cluster_id = offset_pointer(cluster_ids, i)[0]
            position = offset_pointer(tree_positions.positions, cluster_id)[0]
            offset_pointer(tree_positions.weights, position)[0] = (
                0.5 / sizes[cluster_id] * (sizes[cluster_id] != SENTINEL)
            )
            offset_pointer(tree_positions.leaf_masks, position // PANEL)[0] = 1
    step = coords.shape[1] if coords.size else 1
    for i in range(absorbed.size):
        cluster_id = np.int64(offset_pointer(changed_ids, i)[0])
        position = np.int64(offset_pointer(tree_positions.positions, cluster_id)[0])
        source = (
            offset_pointer(coords, i)
            if coords.size
            else offset_pointer(centroids.approx_centroids, cluster_id * n_coords)
        )
        target = _get_lane_pointer(offset_pointer(tree_data.coords, 0), n_coords, position)
        for j in range(n_coords):
            target[j * PANEL] = source[j * step]
        source = _get_lane_pointer(offset_pointer(packed_panels, 0), stride, i)
        target = _get_lane_pointer(offset_pointer(tree_data.packed_panels, 0), stride, position)
        for j in range(stride):
            target[j * PANEL] = source[j * PANEL]
    _refit_boxes(tree_data, tree_positions)
