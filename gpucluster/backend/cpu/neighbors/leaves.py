"""Distances from queries to a leaf's rows: an approximate pass, then refinement where needed."""

import numpy as np

from ...jit.decorators import jit_function, jit_inline
from ...jit.simd import (
    append_lane_indices,
    cast_pointer,
    count_bits,
    find_lowest_bit,
    offset_pointer,
    splat_scalar,
    store_vector,
)
from ...jit.vector import LANES, Pointer
from ..distance.exact_distance import compute_exact_rdist, compute_rdist_vectorized
from ..distance.tile import PANEL, TILE_ROWS, TRAILER, compute_panel_distances
from .exact_bounds import compute_exact_leaf_distances, get_leaf_lanes
from .exact_tree import MODE_LOCAL
from .masks import mask_less_equal
from .projection import UNBOUNDED
from .query import (
    COORD_OUTER,
    LANE_LIST_WORDS,
    LEAF_INNER,
    LEAF_OUTER,
    N_LEAF_EVALUATIONS,
    N_LEAF_VISITS,
    N_REFINED,
    TraversalState,
)

_MIN_FEATURES_FOR_VECTORIZED = 32


@jit_function
def compute_query_rdist(row_views: Pointer, query: int, row: int) -> float:
    return compute_exact_rdist(row_views[0][0], query, row_views[0][1], row)


@jit_function
def _compute_query_rdist_vectorized(row_views: Pointer, query: int, row: int) -> float:
    return compute_rdist_vectorized(row_views[0][0], query, row_views[0][1], row)


@jit_inline
def compute_lane_rdist(traversal: TraversalState, lane: int, position: int) -> float:
    traversal.state[N_REFINED] += 1
    return compute_query_rdist(
        traversal.row_views, np.int64(traversal.rows[lane]), np.int64(traversal.order[position])
    )


@jit_function
def _refine_candidates(
    row_views: Pointer, query: int, rows: Pointer, uncertain_mask: int, max_rdist: float
) -> int:
    d = row_views[0][0].values.shape[1]
    in_radius_mask = 0
    margin = (d + 8) * 2.0**-51
    while uncertain_mask:
        i = find_lowest_bit(uncertain_mask)
        uncertain_mask &= uncertain_mask - 1
        rdist = (
            _compute_query_rdist_vectorized(row_views, query, np.int64(rows[i]))
            if d >= _MIN_FEATURES_FOR_VECTORIZED
            else max_rdist
        )
        if max_rdist * (1 - margin) <= rdist <= max_rdist * (1 + margin):
            rdist = compute_query_rdist(row_views, query, np.int64(rows[i]))
        in_radius_mask |= (rdist <= max_rdist) << i
    return in_radius_mask


@jit_inline
def mask_candidate_rows(traversal: TraversalState, slot: int) -> int:
    """Return the mask of the leaf's rows that may be within the radius of the query in `slot`."""
    return mask_less_equal(
        offset_pointer(traversal.approx_distances, slot * PANEL),
        traversal.limits[LEAF_OUTER + traversal.lanes[slot]],
    )


@jit_inline
def mask_certain_rows(traversal: TraversalState, slot: int) -> int:
    return mask_less_equal(
        offset_pointer(traversal.approx_distances, slot * PANEL),
        traversal.limits[LEAF_INNER + traversal.lanes[slot]],
    )


@jit_inline
def mask_rows_in_radius(
    traversal: TraversalState, slot: int, start: int, target_mask: int, max_rdist: float
) -> int:
    """Return the exact subset of `target_mask`, in the leaf at `start`, within `max_rdist`."""
    in_radius_mask = mask_certain_rows(traversal, slot) & target_mask
    uncertain_mask = mask_candidate_rows(traversal, slot) & target_mask & ~in_radius_mask
    if uncertain_mask:
        traversal.state[N_REFINED] += count_bits(uncertain_mask)
        query = np.int64(traversal.rows[traversal.lanes[slot]])
        in_radius_mask |= _refine_candidates(
            traversal.row_views,
            query,
            offset_pointer(traversal.order, start),
            uncertain_mask,
            max_rdist,
        )
    return in_radius_mask


@jit_function
def _compute_packed_distances(
    traversal: TraversalState, start: int, count: int, target_mask: int
) -> int:
    masks = cast_pointer(offset_pointer(traversal.lanes, LANE_LIST_WORDS), np.uint32)
    n_pairs = count * PANEL
    if traversal.has_prefilter:
        n_input_slots = count
        count = 0
        n_pairs = 0
        for slot in range(n_input_slots):
            lane = traversal.lanes[slot]
            candidate_mask = (
                mask_less_equal(
                    offset_pointer(traversal.approx_distances, slot * PANEL),
                    traversal.limits[COORD_OUTER + lane],
                )
                & target_mask
            )
            traversal.lanes[count] = lane
            masks[count] = candidate_mask
            count += candidate_mask != 0
            n_pairs += count_bits(candidate_mask)
    if 2 * n_pairs > count + TILE_ROWS:
        rows = offset_pointer(traversal.panel, (2 * traversal.n_coords + TRAILER) * PANEL)
        leaf = offset_pointer(traversal.packed_panels, start * traversal.stride)
        compute_panel_distances(
            traversal.packed_distance_op,
            leaf,
            rows,
            traversal.stride - TRAILER,
            traversal.lanes,
            count,
            traversal.approx_distances,
        )
        traversal.state[N_LEAF_EVALUATIONS] += count
        return count
    for slot in range(count):  # with so few pairs, a tile is slower than single distances
        approx_distances = offset_pointer(traversal.approx_distances, slot * PANEL)
        candidate_mask = np.int64(masks[slot])
        store_vector(approx_distances, 0, splat_scalar(np.float32(np.inf)))
        store_vector(approx_distances, LANES, splat_scalar(np.float32(np.inf)))
        while candidate_mask:
            i = find_lowest_bit(candidate_mask)
            candidate_mask &= candidate_mask - 1
            query = np.int64(traversal.rows[traversal.lanes[slot]])
            row = np.int64(traversal.order[start + i])
            approx_distance = (
                _compute_query_rdist_vectorized(traversal.row_views, query, row)
                * traversal.rdist_to_packed_scale
                * traversal.rdist_to_packed_scale
            )
            approx_distances[i] = approx_distance if approx_distance < UNBOUNDED else UNBOUNDED
    return count


@jit_inline
def compute_leaf_distances(
    traversal: TraversalState, start: int, lanes: int, target_mask: int
) -> int:
    """Compute approximate distances to the rows `target_mask` of the leaf at `start`.

    Each of `lanes` that may have such a row within its radius gets a *slot*: an entry of
    `traversal.lanes` and `PANEL` values of `traversal.approx_distances`. Return the slot count.
    """
    traversal.state[N_LEAF_VISITS] += count_bits(lanes)
    exact_lanes = lanes if traversal.mode else 0
    if traversal.mode == MODE_LOCAL:
        exact_lanes &= ~get_leaf_lanes(traversal.exact, start)
    lanes ^= exact_lanes
    count = append_lane_indices(
        traversal.lanes, append_lane_indices(traversal.lanes, 0, 0, lanes), LANES, lanes >> LANES
    )
    if count and (traversal.has_prefilter or not traversal.stride):
        leaf = offset_pointer(traversal.coords, start * traversal.n_coords)
        rows = offset_pointer(traversal.panel, traversal.n_coords * PANEL)
        compute_panel_distances(
            traversal.distance_op,
            leaf,
            rows,
            traversal.n_coords,
            traversal.lanes,
            count,
            traversal.approx_distances,
        )
    if count and traversal.stride:
        count = _compute_packed_distances(traversal, start, count, target_mask)
    if exact_lanes:
        count = compute_exact_leaf_distances(
            traversal.exact, start, exact_lanes, traversal.lanes, traversal.approx_distances, count
        )
    return count
