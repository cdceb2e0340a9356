"""Row ranges that bound the size of temporary arrays."""

from collections.abc import Iterator

MAX_BLOCK_ELEMENTS = 2**22
"""The maximum number of distances or float64 row values in one temporary block."""


def iter_block_ranges(
    n_rows: int, elements_per_row: float, min_rows: int = 1
) -> Iterator[tuple[int, int]]:
    block_rows = max(min_rows, int(MAX_BLOCK_ELEMENTS / elements_per_row))
    return ((start, min(n_rows, start + block_rows)) for start in range(0, n_rows, block_rows))
