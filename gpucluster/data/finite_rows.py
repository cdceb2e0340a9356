"""Exclusion of rows that contain infinity or NaN."""

import math
from typing import NamedTuple

import numpy as np

from ..backend import Backend
from ..backend.matrix import Array, CsrMatrix, Matrix, slice_rows, take_rows, upcast_half
from .blocks import iter_block_ranges

INFINITE = -2
MISSING = -3


class NonFiniteRows(NamedTuple):
    """Host codes per row: `MISSING` for NaN, else `INFINITE` or 0. `None` if all are 0."""

    codes: np.ndarray | None = None

    @classmethod
    def from_matrix(cls, backend: Backend, matrix: Matrix) -> "NonFiniteRows":
        values = matrix.data if isinstance(matrix, CsrMatrix) else matrix
        if not values.size or math.isfinite(backend.primitives.compute_magnitude_range(values)[0]):
            return cls()
        n_samples = matrix.shape[0]
        parts = [
            _classify_rows(backend, slice_rows(matrix, *row_range))
            for row_range in iter_block_ranges(n_samples, values.size / n_samples)
        ]
        return cls(np.concatenate(parts))

    def get_finite_indices(self, n_finite: int) -> np.ndarray:
        """Return the indices of the `n_finite` finite rows."""
        return np.arange(n_finite) if self.codes is None else np.flatnonzero(self.codes == 0)

    def drop_non_finite(self, backend: Backend, matrix: Matrix) -> Matrix:
        if self.codes is None:
            return matrix
        return take_rows(backend.xp, matrix, backend.to_device(np.flatnonzero(self.codes == 0)))

    def expand_to_all_rows(
        self, values: np.ndarray, infinite: float = INFINITE, missing: float = MISSING
    ) -> np.ndarray:
        """Expand the `values` of the finite rows to all rows, with `infinite` and `missing`."""
        if self.codes is None:
            return values
        expanded = np.where(self.codes == MISSING, missing, infinite).astype(values.dtype)
        expanded[self.codes == 0] = values
        return expanded


def _classify_rows(backend: Backend, matrix: Matrix) -> np.ndarray:
    xp = backend.xp
    is_sparse = isinstance(matrix, CsrMatrix)
    values = upcast_half(matrix.data if is_sparse else matrix)
    codes = np.zeros(matrix.shape[0], np.int8)

    def find_rows(mask: Array) -> Array:
        if is_sparse:
            return xp.searchsorted(matrix.indptr, xp.flatnonzero(mask), side="right") - 1
        return xp.flatnonzero(mask.any(axis=1))

    codes[backend.to_host(find_rows(xp.abs(values) == np.inf))] = INFINITE
    codes[backend.to_host(find_rows(values != values))] = MISSING
    return codes
