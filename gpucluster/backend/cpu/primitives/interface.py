"""`CommonPrimitives` on NumPy arrays (protocols/primitives.py)."""

import math

import numpy as np

from ...jit.threads import ParallelFor
from ...protocols.primitives import PARTIAL_SUM_CHUNK, PARTIAL_SUM_LANES
from ..distance.exact_distance import make_read_only
from . import reductions
from .duplicates import find_first_duplicates
from .labels import count_labels, factorize, sum_by_label
from .sorting import sort_with_indices
from .union_find import union_pairs

__all__ = [
    "compute_magnitude_range",
    "compute_partial_sums",
    "count_labels",
    "factorize",
    "find_first_duplicates",
    "sort_with_indices",
    "sum_by_label",
    "union_pairs",
]


def compute_magnitude_range(values: np.ndarray) -> tuple[float, float]:
    int_type, mask = (np.int32, 2**31 - 1) if values.itemsize == 4 else (np.int64, 2**63 - 1)
    parallel_for = ParallelFor(values.size, 0.02 * values.itemsize)
    thread_ranges = np.array([(0, mask)] * parallel_for.n_threads, int_type)
    words = make_read_only(values.reshape(-1).view(int_type))
    parallel_for.run_kernel(reductions.reduce_magnitude_range, words, mask, thread_ranges)
    maxima, minima = zip(*thread_ranges.tolist(), strict=True)
    largest, smallest = np.array([max(maxima), min(minima)], int_type).view(values.dtype).tolist()
    return largest, smallest if largest else math.inf


def compute_partial_sums(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    out = np.empty(math.ceil(len(values) / PARTIAL_SUM_CHUNK) * PARTIAL_SUM_LANES)
    reductions.fill_partial_sums(values, reductions.replace_none_with_empty(weights), out)
    return out
