"""`CommonPrimitives` on CuPy arrays (protocols/primitives.py)."""

import cupy

from ...matrix import Array
from .duplicates import find_first_duplicates
from .labels import count_labels, factorize, sum_by_label
from .reductions import compute_magnitude_range, compute_partial_sums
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


def sort_with_indices(values: Array) -> tuple[Array, Array]:
    order = cupy.argsort(values, kind="stable")
    return order, values.take(order)
