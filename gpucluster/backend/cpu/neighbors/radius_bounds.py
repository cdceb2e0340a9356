"""Conversions between radii and approximate distances (bounds in docs/development/exactness.md)."""

import math

import numpy as np

from ...jit.decorators import jit_inline
from ...jit.simd import load8, offset_pointer, select_lanes, store_vector
from ...jit.vector import Vec
from ...packing import CLAMP_LIMIT, L2_UNEXPANDED
from ...protocols.neighbors import SENTINEL
from ..distance.tile import PANEL
from .exact_bounds import set_inner_rdist, set_outer_rdist
from .projection import UNBOUNDED, TreeErrorBounds
from .query import (
    ACTIVE_MASK,
    COORD_INNER,
    COORD_NORM,
    COORD_OUTER,
    HAS_UPPER_BOUND,
    LEAF_INNER,
    LEAF_NORM,
    LEAF_OUTER,
    TraversalState,
)


@jit_inline
def rdist_to_radius(traversal: TraversalState, rdist: float) -> float:
    """Return the distance in packed units."""
    return (
        math.sqrt(rdist) if traversal.has_squared_rdist else rdist
    ) * traversal.rdist_to_packed_scale


@jit_inline
def compute_thresholds(
    error_bounds: TreeErrorBounds, distance_op: int, norm: Vec, has_upper_bound: Vec, radius: float
) -> tuple[Vec, Vec]:
    """Return the `(outer, inner)` thresholds on the approximate distance for `radius`.

    No row within `radius` exceeds `outer`, and every row up to `inner` is within `radius`. `norm`
    and `has_upper_bound` are float64 scalars for one query, or vectors for several.
    """
    rounding_margin = norm * error_bounds.rounding_error + error_bounds.absolute_error
    norm_error = norm * norm * error_bounds.norm_term
    outer = (rounding_margin + radius * (1 / error_bounds.min_ratio)) * error_bounds.relative_factor
    inner = (radius * (1 / error_bounds.max_ratio) - rounding_margin) * (
        1 / error_bounds.relative_factor
    )
    has_inner = (inner > 0.0) & (has_upper_bound > 0.0)
    # Rows beyond this distance may have been clamped.
    inner = select_lanes(inner < CLAMP_LIMIT / 4, inner, CLAMP_LIMIT / 4)
    if distance_op == L2_UNEXPANDED:
        outer = outer * outer + norm_error
        inner = inner * inner - norm_error
    return select_lanes(outer < UNBOUNDED, outer, UNBOUNDED), select_lanes(
        has_inner, inner, -np.inf
    )


@jit_inline
def compute_distance_bounds(
    traversal: TraversalState, lane: int, approx_distance: float
) -> tuple[float, float]:
    """Return the minimum and maximum true distance of a row at `approx_distance`."""
    error_bounds = traversal.leaf_bounds
    norm = float(np.float64(traversal.limits[LEAF_NORM + lane]))
    rounding_margin = error_bounds.rounding_error * norm + error_bounds.absolute_error
    norm_error = error_bounds.norm_term * norm * norm
    min_distance = approx_distance - norm_error
    max_distance = approx_distance + norm_error
    if traversal.distance_op == L2_UNEXPANDED:
        min_distance = math.sqrt(min_distance if min_distance > 0 else 0.0)
        max_distance = math.sqrt(max_distance if max_distance > 0 else 0.0)
    is_bounded = max_distance < CLAMP_LIMIT / 4 and traversal.limits[HAS_UPPER_BOUND + lane] > 0
    lower = (min_distance / error_bounds.relative_factor - rounding_margin) * error_bounds.min_ratio
    upper = (max_distance * error_bounds.relative_factor + rounding_margin) * error_bounds.max_ratio
    return lower, upper if is_bounded else np.inf


@jit_inline
def set_query_radius(traversal: TraversalState, lane: int, radius: float) -> None:
    limits = offset_pointer(traversal.limits, lane)
    norm = np.float64(limits[COORD_NORM])
    has_upper_bound = np.float64(limits[HAS_UPPER_BOUND])
    outer, inner = compute_thresholds(
        traversal.coord_bounds, traversal.distance_op, norm, has_upper_bound, radius
    )
    limits[COORD_OUTER] = outer
    limits[COORD_INNER] = inner
    if traversal.stride:
        outer, inner = compute_thresholds(
            traversal.leaf_bounds,
            traversal.distance_op,
            np.float64(limits[LEAF_NORM]),
            has_upper_bound,
            radius,
        )
    limits[LEAF_OUTER] = outer
    limits[LEAF_INNER] = inner
    if traversal.mode:
        radius = radius / traversal.rdist_to_packed_scale * (1 + 2.0**-30) + 2.0**-500
        set_outer_rdist(
            traversal.exact,
            lane,
            radius * radius if traversal.has_squared_rdist else radius,
            np.int64(SENTINEL),
            False,
        )


@jit_inline
def set_radius_to_row(traversal: TraversalState, lane: int, rdist: float, row: int) -> None:
    """Exclude the rows beyond `rdist`. Ties with an index above `row` may also be excluded."""
    set_query_radius(traversal, lane, rdist_to_radius(traversal, rdist))
    if traversal.mode:
        set_outer_rdist(traversal.exact, lane, rdist, row, True)


@jit_inline
def set_all_radii(traversal: TraversalState, rdist: float) -> None:
    """Set the radius of every query from `rdist`."""
    radius = rdist_to_radius(traversal, rdist)
    for lane in range(0, PANEL, 8):
        limits = offset_pointer(traversal.limits, lane)
        has_upper_bound = load8(limits, HAS_UPPER_BOUND)
        outer, inner = compute_thresholds(
            traversal.coord_bounds,
            traversal.distance_op,
            load8(limits, COORD_NORM),
            has_upper_bound,
            radius,
        )
        store_vector(limits, COORD_OUTER, outer)
        store_vector(limits, COORD_INNER, inner)
        if traversal.stride:
            outer, inner = compute_thresholds(
                traversal.leaf_bounds,
                traversal.distance_op,
                load8(limits, LEAF_NORM),
                has_upper_bound,
                radius,
            )
        store_vector(limits, LEAF_OUTER, outer)
        store_vector(limits, LEAF_INNER, inner)
    for lane in range(PANEL if traversal.mode else 0):
        set_inner_rdist(traversal.exact, lane, rdist)
        set_outer_rdist(traversal.exact, lane, rdist, np.int64(SENTINEL), True)


@jit_inline
def deactivate_query(traversal: TraversalState, lane: int) -> None:
    traversal.state[ACTIVE_MASK] &= ~(1 << lane)
