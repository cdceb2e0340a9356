"""Order statistics and sorting, for kernels."""

import numpy as np

from ...jit.decorators import jit_function, jit_inline
from ...jit.simd import (
    allocate_on_stack,
    compress_store,
    get_lane_indices,
    load_vector,
    movemask,
    offset_pointer,
    reduce_max,
    select_lanes,
)
from ...jit.vector import LANES, Pointer, maximum
from ..distance.tile import PANEL
from .masks import mask_first_lanes

_MIN_VALUES_FOR_SAMPLING = 8 * PANEL  # from this count, a sampled pivot is worth its overhead


@jit_function
def _select_kth_in_panel(values: Pointer, count: int, rank: int) -> float:
    low = load_vector(values, 0)
    high = load_vector(values, LANES)
    lanes = get_lane_indices()
    low_ranks = high_ranks = lanes * 0
    for i in range(count):
        low_ranks = select_lanes(low > values[i], low_ranks + 1, low_ranks)
        high_ranks = select_lanes(high > values[i], high_ranks + 1, high_ranks)
    low = select_lanes((low_ranks <= rank) & (lanes < count), low, -np.inf)
    high = select_lanes((high_ranks <= rank) & (lanes < count - LANES), high, -np.inf)
    return reduce_max(maximum(low, high))


@jit_inline
def _get_median_of_three(values: Pointer, count: int) -> float:
    a = values[count >> 2]
    b = values[count >> 1]
    c = values[count - 1 - (count >> 2)]
    low, high = (a, b) if a < b else (b, a)
    return low if c < low else high if c > high else c


@jit_function
def select_kth(values: Pointer, count: int, rank: int, lower: Pointer, higher: Pointer) -> float:
    """Return the float32 value at index `rank` in sorted order (quickselect).

    `values`, `lower` and `higher` need a capacity of `count`, rounded up to a multiple of `PANEL`.
    """
    sample = allocate_on_stack(np.float32)
    while count > PANEL:
        pivot = _get_median_of_three(values, count)
        if count >= _MIN_VALUES_FOR_SAMPLING:
            for i in range(PANEL):
                sample[i] = values[i * (count // PANEL)]
            pivot = _select_kth_in_panel(sample, np.int64(PANEL), rank * PANEL // count)
        n_less = n_greater = int(np.int64(0))
        for i in range(0, count, LANES):
            vector = load_vector(values, i)
            valid_mask = mask_first_lanes(count - i)
            n_less = compress_store(lower, n_less, vector, movemask(vector < pivot) & valid_mask)
            n_greater = compress_store(
                higher, n_greater, vector, movemask(vector > pivot) & valid_mask
            )
        if rank < n_less:
            values = lower
            count = n_less
        elif rank < count - n_greater:
            return pivot
        else:
            values = higher
            rank -= count - n_greater
            count = n_greater
    return _select_kth_in_panel(values, count, rank)


@jit_function
def select_kth_weighted(values: Pointer, weights: Pointer, count: int, rank: int) -> float:
    """Like `select_kth`, with positive multiplicities `weights`. Overwrites both inputs."""
    while True:
        pivot = _get_median_of_three(values, count)
        weight_below = 0
        weight_equal = 0
        for i in range(count):
            weight_below += weights[i] * (values[i] < pivot)
            weight_equal += weights[i] * (values[i] == pivot)
        if weight_below <= rank < weight_below + weight_equal:
            return pivot
        is_in_lower = rank < weight_below
        n_kept = 0
        for i in range(count):
            value = values[i]
            values[n_kept] = value
            weights[n_kept] = weights[i]
            n_kept += value < pivot if is_in_lower else value > pivot
        count = n_kept
        rank = rank if is_in_lower else rank - weight_below - weight_equal


@jit_function
def sort_by_rdist(rdists: Pointer, sort_keys: Pointer, count: int) -> None:
    """Shell sort by `(rdist, sort_key)`."""
    gap = 1
    while 8 * gap < count:
        gap = gap * 9 // 4 + 2
    while True:
        for i in range(gap, count):
            rdist = rdists[i]
            sort_key = sort_keys[i]
            j = i - gap
            while j >= 0 and (
                rdists[j] > rdist or (rdists[j] == rdist and sort_keys[j] > sort_key)
            ):
                offset_pointer(rdists, gap)[j] = rdists[j]
                offset_pointer(sort_keys, gap)[j] = sort_keys[j]
                j -= gap
            rdists[j + gap] = rdist
            sort_keys[j + gap] = sort_key
        if gap == 1:
            return
        gap = (gap * 4 + 3) // 9 - (gap > 4) if gap > 4 else 1
