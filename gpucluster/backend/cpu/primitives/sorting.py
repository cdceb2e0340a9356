"""Stable radix sort of nonnegative float64, several times faster than NumPy's stable sort."""

import numpy as np

from ...jit.decorators import jit_kernel
from ...jit.simd import offset_pointer, prefetch_l1
from ..distance.exact_distance import make_read_only

_DIGIT_BITS = 11
_N_DIGITS = 3
_INDEX_BITS = 64 - _DIGIT_BITS * _N_DIGITS  # the digits are above the index in each word
_N_BUCKETS = 1 << _DIGIT_BITS
_MIN_VALUES_FOR_RADIX_SORT = 4096
_MAX_MOVES_PER_VALUE = 4
_PREFETCH_DISTANCE = 32


@jit_kernel
def _sort_by_digits(
    bits: np.ndarray,
    shift: int,
    order: np.ndarray,
    workspace: np.ndarray,
    bucket_offsets: np.ndarray,
) -> None:
    """Sort the indices `order` by the digits of `bits[order] >> shift`."""
    n = len(order)
    index_mask = (1 << _INDEX_BITS) - 1
    source = offset_pointer(order, 0)
    target = offset_pointer(workspace, 0)
    for i in range(n):
        source[i] |= (bits[source[i]] >> shift) << _INDEX_BITS
        for digit in range(_N_DIGITS):
            bucket_offsets[
                digit, source[i] >> (_INDEX_BITS + _DIGIT_BITS * digit) & (_N_BUCKETS - 1)
            ] += 1
    for digit in range(_N_DIGITS):
        ends = offset_pointer(bucket_offsets, digit * _N_BUCKETS)
        total = 0
        for bucket in range(_N_BUCKETS):
            ends[bucket], total = total, total + ends[bucket]
        for i in range(n):
            bucket = source[i] >> (_INDEX_BITS + _DIGIT_BITS * digit) & (_N_BUCKETS - 1)
            target[ends[bucket]] = source[i]
            ends[bucket] += 1
        source, target = target, source
    for i in range(n):
        order[i] = source[i] & index_mask


@jit_kernel
def _try_insertion_sort(values: np.ndarray, order: np.ndarray, out: np.ndarray) -> bool:
    """Insertion-sort `values[order]` into `out`. Return False if the move limit is exceeded."""
    remaining_moves = _MAX_MOVES_PER_VALUE * len(order)
    for i in range(len(order)):
        prefetch_l1(values, order[min(i + _PREFETCH_DISTANCE, len(order) - 1)])
        index = order[i]
        position = i
        while position > 0 and out[position - 1] > values[index]:
            out[position] = out[position - 1]
            order[position] = order[position - 1]
            position -= 1
        out[position] = values[index]
        order[position] = index
        remaining_moves -= i - position
        if remaining_moves < 0:
            return False
    return True


def sort_with_indices(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    n = len(values)
    values = make_read_only(values)
    high_shift = _INDEX_BITS - 1
    if n < _MIN_VALUES_FOR_RADIX_SORT:
        order = np.argsort(values, kind="stable")
        return order, values.take(order)
    out = np.empty(n)
    for shifts in (high_shift,), (0, high_shift):  # the leading digits nearly always suffice
        order = np.arange(n)
        for shift in shifts:
            bucket_offsets = np.zeros((_N_DIGITS, _N_BUCKETS), np.int64)
            _sort_by_digits(values.view(np.int64), shift, order, out.view(np.int64), bucket_offsets)
        if _try_insertion_sort(values, order, out):
            break
    return order, out
