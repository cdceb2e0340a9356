"""Detection of bitwise identical dense rows."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ..backend import Backend
from ..backend.matrix import Array, count_values

_MIN_SAMPLED_DUPLICATES = 32
"""The duplicate count in a sample of `4 * sqrt(n)` rows from which deduplication is faster.

It corresponds to four duplicates per row, or to one group of `8 * sqrt(n)` equal rows.
"""


class UniqueRows(NamedTuple):
    """Groups of equal rows, numbered in the order of their first rows."""

    indices: Array  # (n_unique,) int64, ascending
    inverse: Array  # (n,) int32
    counts: Array  # (n_unique,) int64

    @classmethod
    def from_first_duplicates(cls, xp: Any, first_duplicates: Array) -> "UniqueRows":
        is_first = first_duplicates == xp.arange(len(first_duplicates), dtype=np.int32)
        inverse = (xp.cumsum(is_first, dtype=np.int32) - 1)[first_duplicates]
        indices = xp.flatnonzero(is_first)
        return cls(indices, inverse, count_values(xp, inverse, len(indices)))


@functools.lru_cache(8)
def _sample_row_indices(n_samples: int) -> np.ndarray:
    indices = np.sort(np.random.default_rng(0).integers(0, n_samples, 4 * math.isqrt(n_samples)))
    return indices[np.diff(indices, prepend=-1) > 0]


def has_many_duplicates(backend: Backend, rows: Array) -> bool:
    """Estimate from a fixed sample whether deduplication is faster. No result depends on it."""
    indices = _sample_row_indices(len(rows))
    sample = backend.to_host(rows.take(backend.to_device(indices), axis=0))
    n_duplicates = len(sample) - len(set(sample.view(f"V{sample[0].nbytes}").ravel().tolist()))
    return n_duplicates >= min(_MIN_SAMPLED_DUPLICATES, 2 + len(indices) // 4)
