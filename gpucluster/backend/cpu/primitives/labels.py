"""Label factorization, label counts and contingency tables."""

import numpy as np

from ...jit.decorators import jit_function, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel, get_thread_scratch
from ...jit.simd import offset_pointer
from ...jit.threads import ParallelFor
from ...jit.vector import Pointer
from ..distance.exact_distance import make_read_only
from .duplicates import hash_words

_CHUNK_ROWS = 2**18  # rows that share one hash table
_INITIAL_SLOTS = 2**12
_GROWTH_FACTOR = 16
_SLOTS_PER_LABEL = 4


@jit_function
def _factorize_rows(
    words: np.ndarray,
    start: int,
    stop: int,
    slots: Pointer,
    n_slots: int,
    first_indices: Pointer,
    codes: Pointer,
) -> int:
    """Assign codes in order of first occurrence. Return their count, or -1 if the table is full.

    A slot of the open-addressing hash table holds a row's hash and its code plus one. The hash of a
    single word is injective, so only longer rows are compared.
    """
    width = words.shape[1]
    count = 0
    for i in range(2 * n_slots):
        slots[i] = 0
    for i in range(start, stop):
        row = offset_pointer(words, i * width)
        key = hash_words(row, width)
        slot = key >> 40 & n_slots - 1
        while slots[2 * slot + 1]:
            is_equal = slots[2 * slot] == key
            if is_equal and width > 1:
                other_row = offset_pointer(words, first_indices[slots[2 * slot + 1] - 1] * width)
                for j in range(width):
                    is_equal &= row[j] == other_row[j]
            if is_equal:
                break
            slot = slot + 1 & n_slots - 1
        if not slots[2 * slot + 1]:
            if count * _SLOTS_PER_LABEL == n_slots:
                return -1
            first_indices[count] = i
            count += 1
            slots[2 * slot] = key
            slots[2 * slot + 1] = count
        codes[i] = slots[2 * slot + 1] - 1
    return count


@jit_kernel
def _factorize_chunks(
    work_range: WorkRange,
    words: np.ndarray,
    first_indices: np.ndarray,
    counts: np.ndarray,
    codes: np.ndarray,
    scratch: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    table = get_thread_scratch(scratch, work_range)
    n = codes.size
    for chunk in range(work_range.start, work_range.stop):
        start = chunk * _CHUNK_ROWS
        n_slots = _INITIAL_SLOTS
        count = -1
        stop = start + _CHUNK_ROWS if start + _CHUNK_ROWS < n else n
        while count < 0:
            count = _factorize_rows(
                words,
                start,
                stop,
                table,
                n_slots,
                offset_pointer(first_indices, start),
                offset_pointer(codes, 0),
            )
            n_slots *= _GROWTH_FACTOR
        counts[chunk] = count


@jit_kernel
def _remap_codes(
    work_range: WorkRange, codes: np.ndarray, offsets: np.ndarray, global_codes: np.ndarray
) -> None:
    if dispatch_parallel(work_range):
        return
    for i in range(work_range.start, work_range.stop):
        offset_pointer(codes, i)[0] = offset_pointer(
            global_codes, offset_pointer(offsets, i // _CHUNK_ROWS)[0]
        )[offset_pointer(codes, i)[0]]


def factorize(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Also accepts fixed-width strings. Chunks are factorized separately and then merged."""
    n = len(values)
    word_size = next(size for size in (8, 4, 2, 1) if values.itemsize % size == 0)
    words = make_read_only(values.view(f"u{word_size}").reshape(n, -1))
    n_slots = _INITIAL_SLOTS
    while n_slots < _SLOTS_PER_LABEL * min(n, _CHUNK_ROWS):
        n_slots *= _GROWTH_FACTOR
    codes = np.empty(n, np.int32)
    first_indices = np.empty(n, np.int32)
    counts = np.empty(-(-n // _CHUNK_ROWS), np.int64)
    parallel_for = ParallelFor(len(counts), min(n, _CHUNK_ROWS) * (1 + words.shape[1]))
    scratch = parallel_for.allocate_scratch(2 * n_slots, np.int64)
    parallel_for.run_kernel(_factorize_chunks, words, first_indices, counts, codes, scratch)
    chunk_first_indices = np.concatenate(
        [first_indices[i * _CHUNK_ROWS :][:count] for i, count in enumerate(counts)]
    )
    _, unique_indices, global_codes = np.unique(
        values[chunk_first_indices], return_index=True, return_inverse=True
    )
    ParallelFor(n, 0.7).run_kernel(
        _remap_codes, codes, np.cumsum(counts) - counts, global_codes.astype(np.int32)
    )
    return codes, chunk_first_indices[unique_indices].astype(np.int64)


@jit_kernel
def _count_pairs_dense(
    work_range: WorkRange, rows: np.ndarray, columns: np.ndarray, counts: np.ndarray
) -> None:
    if dispatch_parallel(work_range):
        return
    _, height, width = counts.shape
    table = offset_pointer(counts, work_range.thread_id * height * width)
    for i in range(work_range.start, work_range.stop):
        table[offset_pointer(rows, i)[0] * width + offset_pointer(columns, i)[0]] += 1


@jit_kernel
def _count_pairs_sparse(
    rows: np.ndarray,
    columns: np.ndarray,
    ends: np.ndarray,
    column_positions: np.ndarray,
    cells: np.ndarray,
) -> int:
    """Counting sort by row, then count each row's columns. Return the number of nonzero cells.

    On entry, `ends` holds each row's start offset.
    """
    n = rows.size
    end = offset_pointer(ends, 0)
    positions = offset_pointer(column_positions, 0)
    n_cells = 0
    cell_rows = offset_pointer(cells, 0)
    cell_columns = offset_pointer(cells, n)
    counts = offset_pointer(cells, 2 * n)
    for i in range(n):
        cell_columns[end[offset_pointer(rows, i)[0]]] = offset_pointer(columns, i)[0]
        end[offset_pointer(rows, i)[0]] += 1
    for row in range(ends.size):
        first = n_cells
        for i in range(end[row - 1] if row else 0, end[row]):
            column = cell_columns[i]
            if positions[column] > first:
                counts[positions[column] - 1] += 1
            else:
                cell_rows[n_cells] = row
                cell_columns[n_cells] = column
                counts[n_cells] = 1
                n_cells = positions[column] = n_cells + 1
    return n_cells


def _build_count_table(
    rows: np.ndarray, columns: np.ndarray, height: int, width: int
) -> np.ndarray:
    # Each thread has its own table, so threads are used only if the table is small. The padding
    # prevents false sharing.
    parallel_for = ParallelFor(len(rows), 1.0 if 16 * height * width < len(rows) else 0.0)
    counts = np.zeros((parallel_for.n_threads, height + 16 // width, width), np.int32)
    parallel_for.run_kernel(_count_pairs_dense, rows, columns, counts)
    return np.add.reduce(counts, dtype=np.int32)[:height].reshape(-1)


def count_labels(labels: np.ndarray, n_labels: int) -> np.ndarray:
    return _build_count_table(labels, np.zeros(len(labels), np.int32), n_labels, 1).astype(np.int64)


def count_label_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    if shape[0] * shape[1] <= max(2**16, len(rows) // 2):
        table = _build_count_table(rows, columns, *shape)
        cells = np.flatnonzero(table > 0)
        return np.stack([*np.divmod(cells, shape[1]), table[cells]])
    sizes = count_labels(rows, shape[0])
    cells = np.empty((3, len(rows)), np.int32)
    column_positions = np.zeros(shape[1], np.int32)
    offsets = np.cumsum(sizes) - sizes
    n_cells = _count_pairs_sparse(rows, columns, offsets, column_positions, cells)
    return cells[:, :n_cells]


@jit_kernel
def _sum_by_label(values: np.ndarray, labels: np.ndarray, totals: np.ndarray) -> None:
    for i in range(values.size):
        offset_pointer(totals, offset_pointer(labels, i)[0])[0] += offset_pointer(values, i)[0]


def sum_by_label(values: np.ndarray, labels: np.ndarray, n_labels: int) -> np.ndarray:
    totals = np.zeros(n_labels)
    _sum_by_label(values, labels, totals)
    return totals
