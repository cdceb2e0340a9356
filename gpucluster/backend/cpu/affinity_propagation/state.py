"""The storage layout of the messages, and the vectorized update formulas."""

from typing import NamedTuple

import numpy as np

from ...jit.decorators import jit_inline
from ...jit.simd import (
    LANE_INDICES,
    cast_pointer,
    count_bits,
    load8,
    load8_masked,
    movemask,
    offset_pointer,
    reduce_max,
    select_lanes,
)
from ...jit.vector import Pointer, Vec, maximum

DENSE = -1  # sentinel in `MessageArrays.counts`

# Rows of `MessageArrays.column_stats`. `SHARED_AVAILABILITY` is that of the inactive pairs.
COLUMN_SUMS, SHARED_AVAILABILITY, SELF_RESPONSIBILITY, SELF_AVAILABILITY = range(4)
# Columns of `MessageArrays.row_stats`: the offset of the row's bounds, the damped sum of its
# maxima, and their largest magnitude.
BOUND_OFFSET, DAMPED_MAX, MAX_MAGNITUDE = range(3)
N_ACTIVE, N_POSITIVE = range(2)  # columns of `MessageArrays.counts`


class MessageArrays(NamedTuple):
    row_buffers: np.ndarray  # (n, 2 * width): see `split_row_buffer`
    column_stats: np.ndarray  # (4, width)
    shared_availabilities: np.ndarray  # `column_stats[SHARED_AVAILABILITY] * bound_scale`, float32
    row_stats: np.ndarray
    counts: np.ndarray
    history: np.ndarray  # (n, iterations): each row's maximum of `a + s`
    damping: float
    bound_scale: float


class ActivePairs(NamedTuple):
    responsibilities: Pointer
    availabilities: Pointer
    similarities: Pointer
    columns: Pointer


@jit_inline
def get_row_pitch(n: int) -> int:
    return (n + 31) & -32


@jit_inline
def get_pair_capacity(width: int) -> int:
    return 7 * width // 128 * 8


@jit_inline
def split_row_buffer(row_buffer: Pointer, width: int) -> tuple[ActivePairs, Pointer, Pointer]:
    """Return a sparse row's active pairs, its positive responsibilities and their columns.

    A sparse row's buffer begins with the bounds. A dense row's buffer instead holds `width`
    responsibilities followed by `width` availabilities.
    """
    capacity = get_pair_capacity(width)
    r = offset_pointer(row_buffer, width // 4)
    positives = offset_pointer(r, 3 * capacity)
    columns = cast_pointer(offset_pointer(positives, width // 8), np.int32)
    return (
        ActivePairs(r, offset_pointer(r, capacity), offset_pointer(r, 2 * capacity), columns),
        positives,
        offset_pointer(columns, capacity),
    )


@jit_inline
def load_similarities(s: Pointer, j: int, count: int) -> Vec:
    if j + 8 <= count:
        return load8(s, j)
    return select_lanes(load8(LANE_INDICES, 0) < count - j, load8_masked(s, j, count - j), -np.inf)


@jit_inline
def update_top_two(first: float, second: float, value: float) -> tuple[float, float]:
    return (value, first) if value > first else (first, value if value > second else second)


@jit_inline
def reduce_top_two(maxima: Vec, second_maxima: Vec) -> tuple[float, float]:
    first = reduce_max(maxima)
    if count_bits(movemask(maxima == first)) > 1:
        return first, first
    return first, reduce_max(select_lanes(maxima == first, second_maxima, maxima))


@jit_inline
def update_availability(a: Vec, r: Vec, sums: Vec, damping: float) -> Vec:
    return a * damping - maximum(maximum(r, 0.0) - sums, 0.0) * (1 - damping)


@jit_inline
def update_responsibility(r: Vec, s: Vec, max_other: Vec, damping: float) -> Vec:
    return r * damping + (s - max_other) * (1 - damping)
