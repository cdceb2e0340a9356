"""Reductions, sorting, label counts and union-find, which several families use."""

from typing import Protocol

import numpy as np

from ..matrix import Array

PARTIAL_SUM_CHUNK = 4096
PARTIAL_SUM_LANES = 8


class CommonPrimitives(Protocol):
    """`Backend.primitives`."""

    def compute_magnitude_range(self, values: Array) -> tuple[float, float]:
        """Return the maximum magnitude (NaN if any value is) and the minimum nonzero magnitude."""

    def compute_partial_sums(self, values: Array, weights: Array | None) -> Array:
        """Sum `values * weights` into `PARTIAL_SUM_LANES` sums per `PARTIAL_SUM_CHUNK` values."""

    def factorize(self, values: Array) -> tuple[Array, np.ndarray]:
        """Return each value's int32 rank among the unique values, and each rank's first index."""

    def find_first_duplicates(self, rows: Array) -> Array:
        """For each dense row, return the lowest int32 index of a bitwise identical row."""

    def sort_with_indices(self, values: Array) -> tuple[Array, Array]:
        """Return the stable int64 order of non-negative float64 values, and `values[order]`."""

    def count_labels(self, labels: Array, n_labels: int) -> np.ndarray: ...

    def sum_by_label(self, values: Array, labels: Array, n_labels: int) -> np.ndarray:
        """Sum the float64 `values` of each label. Rounding depends on the device."""

    def union_pairs(self, component_labels: Array, first: Array, second: Array) -> None:
        """Union-find: merge the components of each pair of int32 items `first[i]`, `second[i]`.

        On entry and on return, the int32 `component_labels` hold each component's lowest item.
        """
