"""Float64 box and leaf tests, for rows that the float32 projected coordinates cannot resolve.

The rdist to a box uses the operations of the exact distance in the same order, and rounding is
monotonic. It therefore bounds the rdist of each row with no margin, so even ties can be pruned.
"""

import math
from typing import NamedTuple

import numpy as np

from ...jit.decorators import jit_function, jit_inline
from ...jit.simd import (
    abs_lanes,
    cast_pointer,
    find_lowest_bit,
    load8,
    movemask,
    offset_pointer,
    select_lanes,
    splat8,
    sqrt_lanes,
    store_struct,
    store_vector,
)
from ...jit.vector import Pointer, Vec, maximum, minimum
from ...local_origins import NO_REGION
from ...metric import COSINE, HAVERSINE, MINKOWSKI
from ...packing import L2_UNEXPANDED, LINF
from ..distance.exact_distance import RowView, compute_generic_rdist
from ..distance.tile import PANEL
from .exact_tree import (
    EXACT_BOX_BOUNDS,
    EXACT_HALF_DIAGONAL,
    LEAF_PITCH,
    MIN_ROW,
    REGION,
    ExactTables,
)
from .masks import mask_equal
from .projection import UNBOUNDED, TreeErrorBounds

_VIEW_WORDS = 64
_RELATIVE_MARGIN = 2.0**-40
_CHORD_ERROR = 2.0**-47  # between the haversine formula and the chord of two unit vectors
# Cosine: the coordinates of a zero row give its rdist of 2 only up to rounding.
_NEAR_ZERO_ROW_RDIST = 1.99


class ExactView(NamedTuple):
    """One thread's pointers into `ExactTables`, and its queries' state by lane."""

    n_features: int
    distance_op: int
    code: int
    p: float
    padding: float
    rdist_to_packed_scale: float
    min_ratio: float  # of the Minkowski distance to the norm that `distance_op` computes
    max_ratio: float
    panels: Pointer
    leaves: Pointer
    boxes: Pointer
    nodes: Pointer
    tie_rows: Pointer  # at exactly `outer_rdists`, the highest row index inside the radius
    regions: Pointer
    outer_rdists: Pointer
    inner_rdists: Pointer
    box_rdists: Pointer  # scratch for two boxes, or a leaf
    queries: Pointer  # (d, PANEL)
    corners: Pointer  # scratch for three rows


def count_view_words(tables: ExactTables) -> int:
    """Return the number of float32 scratch words that `make_view` uses."""
    return _VIEW_WORDS + 10 * PANEL + 4 * PANEL * tables.panels.shape[1]


@jit_inline
def make_view(
    tables: ExactTables,
    X: RowView,
    distance_op: int,
    error_bounds: TreeErrorBounds,
    rdist_to_packed_scale: float,
    scratch: Pointer,
) -> tuple[Pointer, Pointer]:
    """Return a pointer to a new `ExactView`, and a pointer to the unused scratch after it."""
    d = tables.panels.shape[1]
    integers = cast_pointer(offset_pointer(scratch, _VIEW_WORDS), np.int32)
    floats = cast_pointer(offset_pointer(integers, 2 * PANEL), np.float64)
    view = ExactView(
        n_features=d,
        distance_op=distance_op,
        code=X.code,
        p=X.p,
        padding=tables.padding,
        rdist_to_packed_scale=rdist_to_packed_scale,
        min_ratio=error_bounds.min_ratio * (1 - _RELATIVE_MARGIN),
        max_ratio=error_bounds.max_ratio * (1 + _RELATIVE_MARGIN),
        panels=offset_pointer(tables.panels, 0),
        leaves=offset_pointer(tables.leaves, 0),
        boxes=offset_pointer(tables.boxes, 0),
        nodes=offset_pointer(tables.nodes, 0),
        tie_rows=integers,
        regions=offset_pointer(integers, PANEL),
        outer_rdists=floats,
        inner_rdists=offset_pointer(floats, PANEL),
        box_rdists=offset_pointer(floats, 2 * PANEL),
        queries=offset_pointer(floats, 4 * PANEL),
        corners=offset_pointer(floats, (4 + d) * PANEL),
    )
    word_count = _VIEW_WORDS + 10 * PANEL + 4 * PANEL * d
    return store_struct(scratch, view), offset_pointer(scratch, word_count)


@jit_function
def load_exact_queries(
    view: Pointer, queries: np.ndarray, regions: np.ndarray, rows: Pointer
) -> None:
    exact = view[0]
    for lane in range(PANEL):
        row = np.int64(rows[lane])
        exact.regions[lane] = offset_pointer(regions, row)[0] if regions.size else NO_REGION
        for j in range(exact.n_features):
            exact.queries[j * PANEL + lane] = offset_pointer(queries, row * exact.n_features)[j]


@jit_function
def set_outer_rdist(view: Pointer, lane: int, rdist: float, tie_row: int, may_grow: bool) -> None:
    """Exclude the rows that sort after `(rdist, tie_row)`."""
    exact = view[0]
    if exact.code == HAVERSINE:
        length = math.sqrt(rdist) * (1 + _RELATIVE_MARGIN) + _CHORD_ERROR
        rdist = length * length
    elif exact.code == COSINE and rdist > _NEAR_ZERO_ROW_RDIST:
        rdist *= 1 + 2.0**-20
    if may_grow or rdist < exact.outer_rdists[lane]:
        exact.outer_rdists[lane] = rdist
        exact.tie_rows[lane] = tie_row


@jit_function
def set_inner_rdist(view: Pointer, lane: int, rdist: float) -> None:
    """Set the `rdist` within which a node's farthest corner makes exact distances unnecessary."""
    exact = view[0]
    if exact.code == HAVERSINE:
        length = math.sqrt(rdist) * (1 - _RELATIVE_MARGIN) - _CHORD_ERROR
        rdist = length * abs(length)
    elif exact.code == COSINE and exact.queries[(exact.n_features - 1) * PANEL + lane]:
        rdist = -1.0
    elif exact.code == COSINE and rdist > _NEAR_ZERO_ROW_RDIST:
        rdist *= 1 - 2.0**-20
    exact.inner_rdists[lane] = rdist


@jit_inline
def get_node_lanes(view: Pointer, node: int) -> int:
    """Return the mask of the queries whose region contains all rows of `node`."""
    return mask_equal(view[0].regions, view[0].nodes[2 * node + REGION])


@jit_inline
def get_leaf_lanes(view: Pointer, start: int) -> int:
    return mask_equal(view[0].regions, view[0].leaves[start // PANEL * LEAF_PITCH + PANEL])


@jit_inline
def _add_term(distance_op: int, total: Vec, difference: Vec) -> Vec:
    if distance_op == L2_UNEXPANDED:
        return total + difference * difference
    return (
        maximum(abs_lanes(difference), total)
        if distance_op == LINF
        else total + abs_lanes(difference)
    )


@jit_inline
def _convert_to_rdist(exact: ExactView, total: Vec, ratio: float, absolute_error: float) -> Vec:
    if exact.code != MINKOWSKI:
        return total
    return (
        (sqrt_lanes(total) if exact.distance_op == L2_UNEXPANDED else total) + absolute_error
    ) * ratio


@jit_function
def _bound_minkowski(view: Pointer, bounds: Pointer, lane: int) -> float:
    """Return a lower bound on the p-norm from query `lane` to the box `bounds`.

    No rounding margin is subtracted if the nearest point and the farthest corner tie.
    """
    exact = view[0]
    query = exact.corners
    nearest_point = offset_pointer(exact.corners, exact.n_features)
    farthest_point = offset_pointer(exact.corners, 2 * exact.n_features)
    for j in range(exact.n_features):
        value = exact.queries[j * PANEL + lane]
        low = bounds[2 * j]
        high = bounds[2 * j + 1]
        query[j] = value
        nearest_point[j] = low if value < low else high if value > high else value
        farthest_point[j] = low if value - low > high - value else high
    rdist = compute_generic_rdist(exact.code, exact.p, query, nearest_point, exact.n_features, 1.0)
    is_constant = rdist == compute_generic_rdist(
        exact.code, exact.p, query, farthest_point, exact.n_features, 1.0
    )
    return (
        rdist
        if is_constant
        else rdist * (1 - (exact.n_features + 16) * 2.0**-50 * (1 + 1 / exact.p))
    )


@jit_function
def _bound_box(view: Pointer, node: int, lanes: int, rdists: Pointer) -> None:
    """Write to `rdists` a lower bound on the rdist to the rows of `node`, for each of `lanes`."""
    exact = view[0]
    box = offset_pointer(exact.boxes, node * (EXACT_BOX_BOUNDS + 2 * exact.n_features))
    for first in range(0, PANEL, 8):
        if not lanes >> first & 255:
            continue
        total = splat8(0.0)
        for j in range(exact.n_features):
            values = load8(exact.queries, j * PANEL + first)
            nearest = minimum(
                maximum(values, box[EXACT_BOX_BOUNDS + 2 * j]), box[EXACT_BOX_BOUNDS + 2 * j + 1]
            )
            total = _add_term(exact.distance_op, total, values - nearest)
        store_vector(rdists, first, _convert_to_rdist(exact, total, exact.min_ratio, -(2.0**-500)))
        # For a distant box, the surrogate norm is too loose to separate its rows.
        distant_mask = (
            movemask(total > 256 * box[EXACT_HALF_DIAGONAL]) if exact.code == MINKOWSKI else 0
        )
        distant_mask &= lanes >> first
        while distant_mask:
            lane = first + find_lowest_bit(distant_mask)
            distant_mask &= distant_mask - 1
            if rdists[lane] <= exact.outer_rdists[lane]:
                rdists[lane] = _bound_minkowski(view, offset_pointer(box, EXACT_BOX_BOUNDS), lane)


@jit_function
def intersect_exact_box(view: Pointer, node: int, lanes: int) -> int:
    """Return the subset of `lanes` that may have a row of `node` within their outer radius."""
    exact = view[0]
    result = 0
    _bound_box(view, node, lanes, exact.box_rdists)
    min_row = exact.nodes[2 * node + MIN_ROW]
    for first in range(0, PANEL, 8):
        rdists = load8(exact.box_rdists, first)
        limits = load8(exact.outer_rdists, first)
        loses_ties = movemask(load8(exact.tie_rows, first) < min_row)
        result |= (movemask(rdists < limits) | movemask(rdists == limits) & ~loses_ties) << first
    return result & lanes


@jit_function
def contain_exact_box(view: Pointer, node: int, lanes: int) -> int:
    """Return the subset of `lanes` whose inner radius contains all of `node`."""
    exact = view[0]
    result = 0
    box = offset_pointer(exact.boxes, node * (EXACT_BOX_BOUNDS + 2 * exact.n_features))
    min_rdist = _convert_to_rdist(exact, splat8(box[EXACT_HALF_DIAGONAL]), exact.max_ratio, 0.0)
    for first in range(0, PANEL, 8):
        limits = load8(exact.inner_rdists, first)
        if not lanes >> first & movemask(min_rdist <= limits):
            continue
        total = splat8(0.0)
        for j in range(exact.n_features):
            values = load8(exact.queries, j * PANEL + first)
            difference = maximum(
                values - box[EXACT_BOX_BOUNDS + 2 * j], box[EXACT_BOX_BOUNDS + 2 * j + 1] - values
            )
            total = _add_term(exact.distance_op, total, difference)
        result |= (
            movemask(_convert_to_rdist(exact, total, exact.max_ratio, 2.0**-500) <= limits) << first
        )
    return result & lanes


@jit_function
def select_second_child(view: Pointer, node: int, right_child: int, lanes: int) -> int:
    """Return the subset of `lanes` for which `right_child` sorts before the left child."""
    exact = view[0]
    result = 0
    _bound_box(view, node + 1, lanes, exact.box_rdists)
    _bound_box(view, right_child, lanes, offset_pointer(exact.box_rdists, PANEL))
    wins_ties = exact.nodes[2 * right_child + MIN_ROW] < exact.nodes[2 * node + 2 + MIN_ROW]
    for first in range(0, PANEL, 8):
        left_rdists = load8(exact.box_rdists, first)
        right_rdists = load8(exact.box_rdists, PANEL + first)
        result |= (
            movemask(right_rdists <= left_rdists)
            if wins_ties
            else movemask(right_rdists < left_rdists)
        ) << first
    return result & lanes


@jit_inline
def _measure_leaf(exact: ExactView, panel: Pointer, lane: int, totals: Pointer) -> None:
    """Write to `totals` the result of `distance_op` from query `lane` to each row of `panel`."""
    for first in range(0, PANEL, 16):
        low = high = splat8(0.0)
        if exact.distance_op == L2_UNEXPANDED and not exact.padding:
            for j in range(exact.n_features):
                value = exact.queries[j * PANEL + lane]
                low_difference = load8(panel, j * PANEL + first) - value
                high_difference = load8(panel, j * PANEL + first + 8) - value
                low += low_difference * low_difference
                high += high_difference * high_difference
        else:
            for j in range(exact.n_features):
                value = exact.queries[j * PANEL + lane]
                padding = abs(value) * exact.padding
                low_difference = abs_lanes(load8(panel, j * PANEL + first) - value) - padding
                high_difference = abs_lanes(load8(panel, j * PANEL + first + 8) - value) - padding
                low = _add_term(exact.distance_op, low, maximum(low_difference, 0.0))
                high = _add_term(exact.distance_op, high, maximum(high_difference, 0.0))
        store_vector(totals, first, low)
        store_vector(totals, first + 8, high)


@jit_function
def compute_exact_leaf_distances(
    view: Pointer,
    start: int,
    lanes: int,
    slot_lanes: Pointer,
    approx_distances: Pointer,
    count: int,
) -> int:
    """Append `lanes` to the `count` slots of the leaf at `start`, and return the new count.

    `approx_distances` are rounded once from float64, and are infinite outside the outer radius.
    """
    exact = view[0]
    panel = offset_pointer(exact.panels, start * exact.n_features)
    rows = offset_pointer(exact.leaves, start // PANEL * LEAF_PITCH)
    while lanes:
        lane = slot_lanes[count] = find_lowest_bit(lanes)
        lanes &= lanes - 1
        limit = exact.outer_rdists[lane]
        _measure_leaf(exact, panel, lane, exact.box_rdists)
        for first in range(0, PANEL, 8):
            total = load8(exact.box_rdists, first)
            rdists = _convert_to_rdist(exact, total, exact.min_ratio, -(2.0**-500))
            wins_ties = load8(rows, first) <= exact.tie_rows[lane]
            is_within = (rdists < limit) | ((rdists == limit) & wins_ties)
            total *= exact.rdist_to_packed_scale
            total = (
                total * exact.rdist_to_packed_scale if exact.distance_op == L2_UNEXPANDED else total
            )
            store_vector(
                approx_distances,
                count * PANEL + first,
                select_lanes(is_within, minimum(total, UNBOUNDED), np.inf),
            )
        count += 1
    return count
