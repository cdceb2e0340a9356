"""Unique rows of up to three bytes, such as pixels, by direct addressing instead of hashing.

The bytes are coordinates in a cube. Its table grows by pages of 8 x 8 x 8 cells, so its size
follows the occupied volume, and similar pixels share cache lines.
"""

import numpy as np

from ..cpu.distance.exact_distance import make_read_only
from ..jit.decorators import jit_kernel
from ..matrix import Array

_MAX_PAGES = 2**15
_CELLS_PER_PAGE = 2**9


def has_small_rows(rows: Array) -> bool:
    return isinstance(rows, np.ndarray) and rows.shape[1] * rows.itemsize <= 3


@jit_kernel
def _find_unique_rows(
    rows: np.ndarray,
    pages: np.ndarray,
    cells: np.ndarray,
    first_indices: np.ndarray,
    inverse: np.ndarray,
    counts: np.ndarray,
) -> int:
    """`pages` holds page indices and `cells` unique-row indices, both plus 1; 0 means empty."""
    width = rows.shape[1]
    n_pages = 0
    n_unique = 0
    for i in range(len(rows)):
        x = np.int64(rows[i, 0])
        y = np.int64(rows[i, 1]) if width > 1 else 0
        z = np.int64(rows[i, 2]) if width > 2 else 0
        page = x >> 3 << 10 | y >> 3 << 5 | z >> 3
        if not pages[page]:
            n_pages += 1
            pages[page] = n_pages
        cell = (pages[page] - 1) * _CELLS_PER_PAGE + ((x & 7) << 6 | (y & 7) << 3 | z & 7)
        if not cells[cell]:
            first_indices[n_unique] = i
            n_unique += 1
            cells[cell] = n_unique
        inverse[i] = cells[cell] - 1
    # A separate loop, so that the loads above do not stall on this store.
    for i in range(len(rows)):
        counts[inverse[i]] += 1
    return n_unique


def find_unique_small_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `(indices, inverse, counts)` as `np.unique` does, in order of first occurrence."""
    n = len(rows)
    row_bytes = make_read_only(rows.view(np.uint8))
    max_unique = min(n, 256 ** row_bytes.shape[1])
    pages = np.zeros(_MAX_PAGES, np.int32)
    cells = np.zeros(min(max_unique, _MAX_PAGES) * _CELLS_PER_PAGE, np.int32)
    first_indices = np.empty(max_unique, int)
    inverse = np.empty(n, np.int32)
    counts = np.zeros(max_unique, int)
    n_unique = _find_unique_rows(row_bytes, pages, cells, first_indices, inverse, counts)
    return first_indices[:n_unique].copy(), inverse, counts[:n_unique].copy()
