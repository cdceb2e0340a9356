"""Label encoding, label counts, and reductions by label."""

import cupy
import numpy as np

from ...matrix import Array, count_values
from ..distance.pack import C_TYPES
from ..launch import get_kernel
from ..structs import ceil_power_of_two

_MAX_LABELS_FOR_BINCOUNT = 4096


def factorize(values: Array) -> tuple[Array, np.ndarray]:
    unique_values, first_indices = cupy.unique(values, return_index=True)
    return cupy.searchsorted(unique_values, values).astype(np.int32), first_indices.get()


def count_labels(labels: Array, n_labels: int) -> np.ndarray:
    if n_labels <= _MAX_LABELS_FOR_BINCOUNT:  # with few bins, global atomics would contend
        return cupy.bincount(labels, minlength=n_labels).get()
    return count_values(cupy, labels, n_labels).get()


def count_label_pairs(rows: Array, columns: Array, shape: tuple[int, int]) -> np.ndarray:
    pair_codes, counts = cupy.unique(rows.astype(np.int64) * shape[1] + columns, return_counts=True)
    return np.stack([*np.divmod(pair_codes.get(), shape[1]), counts.get()])


def group_rows_by_label(labels: Array, n_clusters: int) -> tuple[Array, Array]:
    """Return the row indices sorted by label, and the offset of each label among them."""
    members = cupy.argsort(labels)
    return members, cupy.searchsorted(labels[members], cupy.arange(n_clusters + 1, dtype=np.int32))


def sum_by_label(values: Array, labels: Array, n_labels: int) -> np.ndarray:
    out = cupy.empty(n_labels)
    get_kernel("sum_by_label", REAL="double")(
        32 * n_labels, values, *group_rows_by_label(labels, n_labels), n_labels, out
    )
    return out.get()


def reduce_distances_by_cluster(
    distances: Array, labels: Array, order: Array, offsets: Array, affine_coefficients: Array
) -> Array:
    row_count, column_count = distances.shape
    n_clusters = len(offsets) - 1
    out = cupy.empty((2, row_count))
    kernel = get_kernel("reduce_distances_by_cluster", REAL=C_TYPES[distances.itemsize])
    lanes = ceil_power_of_two(len(order) // n_clusters, 32)
    kernel(
        32 * row_count,
        distances,
        row_count,
        column_count,
        labels,
        order,
        offsets,
        n_clusters,
        affine_coefficients,
        lanes,
        out,
    )
    return out
