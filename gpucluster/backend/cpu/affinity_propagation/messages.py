"""Sparse message passing (the formulas are in protocols/affinity_propagation.py).

A pair is *inactive* until it has a positive responsibility or is its row's maximum. An inactive
pair contributes to no column sum, shares its availability with all inactive pairs of its column,
and has a responsibility that follows from the history of the row's maxima. A row therefore stores
only its active pairs. Each iteration scans 16-bit upper bounds on the similarities of the inactive
pairs, and activates those that may affect the result by replaying that history. Pairs that have had
no effect for many iterations are deactivated again. A row whose list of active pairs overflows is
stored densely from then on.

Columns are summed in row order, so the results are bitwise identical to the dense formulas.
"""

import math
import mmap
from typing import Any

import numpy as np

from ...jit.threads import ParallelFor, allocate_aligned
from ...packing import make_power_of_two
from .rows import update_rows
from .state import DENSE, N_ACTIVE, MessageArrays, get_row_pitch
from .sums import sum_columns

_MIN_HISTORY_LENGTH = 256
_MIN_ROWS_FOR_MMAP = 8000  # below this, small pages cost more time than they save


class SparseMessageState:
    def __init__(self, S: np.ndarray, max_abs: float, damping: float, max_iter: int) -> None:
        n = len(S)
        self.similarities = S
        self.n_iter = 0
        self.weight = 0.0
        width = get_row_pitch.py_func(n)
        self.arrays = MessageArrays(
            _allocate_row_buffers(n, width).reshape(n, -1),
            _allocate_zeros(4 * width, np.float64).reshape(4, -1),
            _allocate_zeros(width, np.float32),
            np.zeros((n, 3)),
            np.zeros((n, 2), np.int64),
            np.empty((n, min(max_iter, max(_MIN_HISTORY_LENGTH, n // 8)))),
            damping,
            make_power_of_two(64 - math.frexp(max_abs)[1]),
        )

    def update_messages(self) -> np.ndarray:
        state = self.arrays
        n = len(self.similarities)
        self.weight = self.weight * state.damping + (1 - state.damping)
        parallel_for = ParallelFor(n, 100 + n * (0.5 if self.n_iter else 2), chunks_per_thread=16)
        scratch = parallel_for.allocate_scratch(2 * n + 32, np.float64)
        parallel_for.run_kernel(
            update_rows, self.similarities, state, self.n_iter, self.weight, scratch
        )
        self.n_iter += 1
        # Every chunk reads all active lists, so only dense rows benefit from more threads.
        out = np.empty(n)
        n_dense_rows = np.count_nonzero(state.counts[:, N_ACTIVE] == DENSE)
        ns_per_column = 0.3 * n_dense_rows if 16 * n_dense_rows > n else 1
        ParallelFor(n, ns_per_column, chunks_per_thread=1, alignment=8).run_kernel(
            sum_columns, state, out
        )
        return out


def _allocate_row_buffers(n: int, width: int) -> np.ndarray:
    """Use mmap for large `n`: NumPy's huge pages would make the mostly unused buffers resident."""
    if n < _MIN_ROWS_FOR_MMAP:
        return allocate_aligned(2 * n * width, np.float64)
    return np.frombuffer(mmap.mmap(-1, 16 * n * width, access=mmap.ACCESS_COPY))


def _allocate_zeros(size: int, dtype: Any) -> np.ndarray:
    array = allocate_aligned(size, dtype)
    array.fill(0)
    return array
