"""Dense and sparse matrices on either device, and the row operations that need no kernel."""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A C-ordered NumPy or CuPy array on the backend's device."""

BFLOAT16 = np.dtype(np.uint16)
"""NumPy has no bfloat16. Integer input is always converted, so uint16 can represent its bits."""


@dataclass(frozen=True)
class CsrMatrix:
    """A CSR matrix with sorted, unique int32 `indices` in each row and an int64 `indptr`."""

    data: Array
    indices: Array
    indptr: Array
    shape: tuple[int, int]

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype


Matrix: TypeAlias = Any
"""A two-dimensional `Array` or a `CsrMatrix`."""


def get_working_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype of centers and distances for data stored as `dtype`."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def upcast_half(values: Array) -> Array:
    """Convert 16-bit floats to float32. Wider floats are returned unchanged."""
    if values.dtype == BFLOAT16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(get_working_dtype(values.dtype), copy=False)


def scatter_min(xp: Any, minima: Array, indices: Array, values: Array) -> None:
    """`minimum.at` for float64 without NaN. CuPy's own rounds every value to float32."""
    if xp is np:
        np.minimum.at(minima, indices, values)
        return
    keys = _make_sort_keys(xp, minima)
    sign_bit = np.uint64(2**63)
    xp.minimum.at(keys, indices, _make_sort_keys(xp, values))
    minima[...] = xp.where(keys < sign_bit, ~keys, keys ^ sign_bit).view(np.float64)


def _make_sort_keys(xp: Any, values: Array) -> Array:
    """Unsigned integers that sort like the values."""
    bits = values.astype(np.float64).view(np.uint64)
    sign_bit = np.uint64(2**63)
    return xp.where(bits < sign_bit, bits ^ sign_bit, ~bits)


def count_values(xp: Any, labels: Array, n_bins: int) -> Array:
    """`bincount` of `labels < n_bins`. CuPy's synchronizes twice and keeps all bins per block."""
    if xp is np:
        return np.bincount(labels, minlength=n_bins)
    counts = xp.zeros(n_bins, np.uint64)
    xp.add.at(counts, labels, 1)
    return counts.view(np.int64)


def indptr_to_rows(xp: Any, indptr: Array, nnz: int) -> Array:
    """The row of each stored entry."""
    if xp is np:  # CuPy's repeat would need the lengths on the host
        return np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
    return xp.cumsum(count_values(xp, indptr[1:], nnz + 1)[:nnz])


def lengths_to_indptr(xp: Any, lengths: Array) -> Array:
    indptr = xp.zeros(len(lengths) + 1, np.int64)
    indptr[1:] = xp.cumsum(lengths)
    return indptr


def scale_rows(xp: Any, matrix: Matrix, factors: Array) -> Matrix:
    """Return a float64 copy multiplied by `factors`: one float, or an array with one per row."""
    is_per_row = not isinstance(factors, float)
    if not isinstance(matrix, CsrMatrix):
        multipliers = factors[:, None] if is_per_row else factors
        return upcast_half(matrix).astype(np.float64) * multipliers
    if is_per_row:
        factors = factors[indptr_to_rows(xp, matrix.indptr, len(matrix.data))]
    return replace(matrix, data=matrix.data.astype(np.float64) * factors)


def slice_rows(matrix: Matrix, start: int, stop: int) -> Matrix:
    """Consecutive rows, without a copy of their values."""
    if not isinstance(matrix, CsrMatrix):
        return matrix[start:stop]
    indptr = matrix.indptr[start : stop + 1]
    entry_range = slice(int(indptr[0]), int(indptr[-1]))
    shape = (len(indptr) - 1, matrix.shape[1])
    return CsrMatrix(
        matrix.data[entry_range], matrix.indices[entry_range], indptr - entry_range.start, shape
    )


def take_rows(xp: Any, matrix: Matrix, rows: Array) -> Matrix:
    if not isinstance(matrix, CsrMatrix):
        return matrix.take(rows, axis=0)
    source_offsets = matrix.indptr[rows]
    indptr = lengths_to_indptr(xp, matrix.indptr[rows + 1] - source_offsets)
    nnz = int(indptr[-1])
    source_indices = (source_offsets - indptr[:-1]).take(indptr_to_rows(xp, indptr, nnz))
    source_indices += xp.arange(nnz)
    values = matrix.data.take(source_indices)
    columns = matrix.indices.take(source_indices)
    return CsrMatrix(values, columns, indptr, (len(rows), matrix.shape[1]))


def take_dense_rows(xp: Any, matrix: Matrix, rows: Array) -> Array:
    """Return `rows` as a new dense array of the working dtype."""
    subset = take_rows(xp, matrix, rows)
    if not isinstance(subset, CsrMatrix):
        return upcast_half(subset)
    dense = xp.zeros(subset.shape, subset.dtype)
    dense[indptr_to_rows(xp, subset.indptr, len(subset.data)), subset.indices] = subset.data
    return dense


def scatter_add(xp: Any, totals: Array, indices: Array, values: Array) -> None:
    """`totals[indices] += values` for int64, modulo 2**64. `indices` may repeat."""
    xp.add.at(totals.view(np.uint64), indices, values.view(np.uint64))


def argsort_by_keys(xp: Any, *keys: Array) -> Array:
    """Return the stable lexicographic order, in which the first key is the most significant."""
    order = xp.argsort(keys[-1], kind="stable")
    for key in keys[-2::-1]:
        order = order[xp.argsort(key[order], kind="stable")]
    return order
