"""16-bit upper bounds on the similarities of a row's inactive pairs, and the scan over them."""

import numpy as np

from ...jit.decorators import jit_function, jit_inline
from ...jit.simd import (
    bitcast_float32,
    bitcast_int,
    cast_pointer,
    find_lowest_bit,
    load_vector,
    movemask,
    offset_pointer,
    prefetch_l2,
    splat8,
    splat_scalar,
    store_vector,
)
from ...jit.vector import LANES, Pointer, Vec, maximum, minimum
from .state import get_row_pitch, load_similarities, reduce_top_two

# Columns whose bounds share one vector. The first `LANES` are in the low halves of its words.
_BOUNDS_PER_VECTOR = 2 * LANES
NAN_BOUND = 0x7FC0  # the bound of an active pair; NaN fails every comparison


@jit_inline
def get_bound_pointer(row_buffer: Pointer, k: int) -> Pointer:
    index = (k & -_BOUNDS_PER_VECTOR) + 2 * (k & LANES - 1) + (k & LANES) // LANES
    return offset_pointer(cast_pointer(row_buffer, np.int16), index)


@jit_function
def set_bounds(s: Pointer, n: int, scale: float, row_buffer: Pointer, workspace: Pointer) -> float:
    """Store the high 16 bits of each `float32((s - offset) * scale)`, and return `offset`.

    `offset` is the second largest similarity of the row.
    """
    maxima = second_maxima = splat8(-np.inf)
    for j in range(0, n, 8):
        value = load_similarities(s, j, n)
        second_maxima = maximum(second_maxima, minimum(maxima, value))
        maxima = maximum(maxima, value)
    offset = reduce_top_two(maxima, second_maxima)[1]
    float32_values = cast_pointer(workspace, np.float32)
    for j in range(0, n, 8):
        store_vector(float32_values, j, (load_similarities(s, j, n) - offset) * scale)
    for j in range(n, get_row_pitch(n)):
        float32_values[j] = np.nan
    for j in range(0, get_row_pitch(n), _BOUNDS_PER_VECTOR):
        low = bitcast_int(load_vector(float32_values, j))
        high = bitcast_int(load_vector(float32_values, j + LANES))
        store_vector(
            cast_pointer(row_buffer, np.int32), j // 2, (low >> 16 & 0xFFFF) | (high & -0x10000)
        )
    return offset


@jit_inline
def _compute_threshold(value: float, scale: float) -> Vec:
    """Lower `value * scale` by more than the float32 error of a bound plus an availability.

    Both of those terms are negative.
    """
    return splat_scalar(np.float32(value * scale - abs(value * scale) * 2.0**-20 - 1e-30))


@jit_function
def scan_bounds(
    row_buffer: Pointer,
    shared_availabilities: np.ndarray,
    min_similarity: float,
    min_value: float,
    scale: float,
    out: Pointer,
) -> int:
    """Write the columns that must be activated to `out`, and return their count.

    These are the columns whose bound reaches `min_similarity`, or whose bound plus shared
    availability reaches `min_value`.
    """
    words = cast_pointer(row_buffer, np.int32)
    width = len(shared_availabilities)
    count = 0
    similarity_threshold = _compute_threshold(min_similarity, scale)
    value_threshold = _compute_threshold(min_value, scale)
    for j in range(0, width, _BOUNDS_PER_VECTOR):
        prefetch_l2(row_buffer, 2 * width + j // 4)  # the next row's bounds
        bound_pairs = load_vector(words, j // 2)
        low = bitcast_float32(bound_pairs << 16)
        high = bitcast_float32(bound_pairs & -0x10000)
        hit_mask = movemask(
            (similarity_threshold <= low)
            | (value_threshold <= low + load_vector(shared_availabilities, j))
        )
        hit_mask |= (
            movemask(
                (similarity_threshold <= high)
                | (value_threshold <= high + load_vector(shared_availabilities, j + LANES))
            )
            << LANES
        )
        while hit_mask:
            out[count] = j + find_lowest_bit(hit_mask)
            hit_mask &= hit_mask - 1
            count += 1
    return count
