"""Unique rows and their counts. A photograph has far fewer colors than pixels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..backend import Backend
from ..backend.host.small_row_unique import find_unique_small_rows, has_small_rows
from ..backend.matrix import Array
from ..data.blocks import iter_block_ranges
from ..data.duplicates import UniqueRows


class UniqueValues(NamedTuple):
    rows: Array  # unique, in their original order and dtype
    counts: Array  # int64
    inverse: Array  # int32: the index in `rows` of each original row


def find_unique_values(backend: Backend, rows: Array) -> UniqueValues:
    """Deduplicate dense rows of float32, float64, or 8-bit or 16-bit integers."""
    if has_small_rows(rows):
        unique = UniqueRows(*find_unique_small_rows(rows))
    else:
        is_word_aligned = rows.shape[1] * rows.itemsize % 4 == 0
        words = rows.view(np.float32) if is_word_aligned else rows.astype(np.float32)
        unique = UniqueRows.from_first_duplicates(
            backend.xp, backend.primitives.find_first_duplicates(words)
        )
    unique_rows = rows if len(unique.indices) == len(rows) else rows.take(unique.indices, axis=0)
    return UniqueValues(unique_rows, unique.counts, unique.inverse)


def iter_block_slices(item_count: int) -> Iterator[slice]:
    """Split `item_count` items into slices whose temporary arrays fit in the CPU cache."""
    return (slice(*bounds) for bounds in iter_block_ranges(item_count, 32))


def look_up_values(xp: Any, table: Array, keys: Array) -> Array:
    """Compute `table[keys]` in blocks, without converting all keys to int64 at once."""
    flat = keys.reshape(-1)
    result = xp.empty((len(flat), *table.shape[1:]), table.dtype)
    for block in iter_block_slices(len(flat)):
        result[block] = table.take(flat[block], axis=0)
    return result.reshape(keys.shape + table.shape[1:])
