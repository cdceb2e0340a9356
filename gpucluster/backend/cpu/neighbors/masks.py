"""Bit masks with one bit for each row of a panel."""

import numpy as np

from ...jit.decorators import jit_inline
from ...jit.simd import (
    find_lowest_bit,
    get_lane_indices,
    load_vector,
    movemask,
    reduce_min,
    select_lanes,
)
from ...jit.vector import LANES, Pointer, Vec, minimum
from ..distance.tile import PANEL


@jit_inline
def mask_first_lanes(count: int) -> int:
    return (1 << (count if count < PANEL else PANEL)) - 1


@jit_inline
def mask_less_equal(values: Pointer, limit: float) -> int:
    return (
        movemask(load_vector(values, 0) <= limit)
        | movemask(load_vector(values, LANES) <= limit) << LANES
    )


@jit_inline
def mask_greater(values: Pointer, limit: float) -> int:
    return (
        movemask(load_vector(values, 0) > limit)
        | movemask(load_vector(values, LANES) > limit) << LANES
    )


@jit_inline
def _apply_lane_mask(values: Vec, lanes: int) -> Vec:
    """Keep the `values` selected by the low `LANES` bits of `lanes`; set the rest to infinity."""
    return select_lanes(
        (get_lane_indices() * 0 + 1) << get_lane_indices() & lanes != 0, values, np.inf
    )


@jit_inline
def find_min_lane(low: Vec, high: Vec, lanes: int) -> int:
    """Return the first of `lanes` with the minimum value in the panel `(low, high)`."""
    low = _apply_lane_mask(low, lanes)
    high = _apply_lane_mask(high, lanes >> LANES)
    min_value = reduce_min(minimum(low, high))
    return find_lowest_bit(
        lanes & (movemask(low == min_value) | movemask(high == min_value) << LANES) or lanes
    )


@jit_inline
def mask_equal(values: Pointer, value: int) -> int:
    return (
        movemask(load_vector(values, 0) == value)
        | movemask(load_vector(values, LANES) == value) << LANES
    )
