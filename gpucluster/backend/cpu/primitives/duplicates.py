"""Duplicate row detection with one open-addressing hash table shared by all threads."""

import numpy as np

from ...jit.atomics import atomic_cas, atomic_load
from ...jit.decorators import jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import offset_pointer, prefetch_l1
from ...jit.threads import ParallelFor
from ...jit.vector import Pointer
from ..distance.exact_distance import make_read_only

_PREFETCH_ROWS = 64  # rows whose slots are prefetched together


@jit_inline
def hash_words(row: Pointer, width: int) -> int:
    """Return an int64 hash. Its high bits are the best mixed."""
    state = np.uint64(0)
    for j in range(width):
        state = (state ^ np.uint64(row[j])) * np.uint64(0x9E3779B97F4A7C15)
        state ^= state >> np.uint64(32)
    return int(np.int64(state * np.uint64(0xBF58476D1CE4E5B9)))


@jit_inline
def _are_rows_equal(row: Pointer, other_row: Pointer, width: int) -> bool:
    j = 0
    while j < width and row[j] == other_row[j]:
        j += 1
    return j == width


@jit_kernel
def _insert_rows(
    work_range: WorkRange, words: np.ndarray, table: np.ndarray, slots: np.ndarray
) -> None:
    """Write each row's slot to `slots`. `table[slot]` ends as 1 + the first equal row's index."""
    if dispatch_parallel(work_range):
        return
    width = words.shape[1]
    mask = table.size - 1
    row_slots = offset_pointer(slots, 0)
    for first in range(work_range.start, work_range.stop, _PREFETCH_ROWS):
        stop = (
            first + _PREFETCH_ROWS if first + _PREFETCH_ROWS < work_range.stop else work_range.stop
        )
        for i in range(first, stop):
            row_slots[i] = hash_words(offset_pointer(words, i * width), width) >> 32 & mask
            prefetch_l1(table, row_slots[i])
        for i in range(first, stop):
            slot = np.int64(row_slots[i])
            while True:
                entry = atomic_load(table, slot)
                if entry and not _are_rows_equal(
                    offset_pointer(words, i * width),
                    offset_pointer(words, (entry - 1) * width),
                    width,
                ):
                    slot = slot + 1 & mask
                elif 0 < entry <= i or atomic_cas(table, slot, entry, i + 1):
                    break
            row_slots[i] = slot


def find_first_duplicates(rows: np.ndarray) -> np.ndarray:
    n = len(rows)
    words = make_read_only(rows.view(np.uint32))
    table = np.zeros(1 << (n + n // 4).bit_length(), np.int32)
    slots = np.empty(n, np.uint32)
    ParallelFor(n, 8.0 + 2 * words.shape[1]).run_kernel(_insert_rows, words, table, slots)
    return table.take(slots) - 1
