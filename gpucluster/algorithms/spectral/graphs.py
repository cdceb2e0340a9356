"""Weighted graphs: symmetric float64 `CsrMatrix` with positive entries and no diagonal."""

from typing import Any, NamedTuple

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array, CsrMatrix, indptr_to_rows, take_rows
from ...backend.protocols.spectral import COLUMN_ALIGNMENT


class CooEntries(NamedTuple):
    rows: Array  # int32
    columns: Array  # int32
    weights: Array

    @classmethod
    def from_csr(cls, xp: Any, matrix: CsrMatrix) -> "CooEntries":
        rows = indptr_to_rows(xp, matrix.indptr, len(matrix.data)).astype(np.int32)
        return cls(rows, matrix.indices, matrix.data)

    def apply_mask(self, xp: Any, mask: Array) -> "CooEntries":
        selected = xp.flatnonzero(mask)
        return CooEntries(*(part.take(selected) for part in self))


def build_symmetric_graph(backend: Backend, entries: CooEntries, n_nodes: int) -> CsrMatrix:
    """Return the matrix of `entries` plus its transpose."""
    concatenate = backend.xp.concatenate
    rows, columns, weights = entries
    mirrored = (
        concatenate([rows, columns]),
        concatenate([columns, rows]),
        concatenate([weights, weights]),
    )
    return backend.spectral.coo_to_csr(*mirrored, (n_nodes, n_nodes))


def get_upper_edges(xp: Any, graph: CsrMatrix) -> CooEntries:
    """Return each edge once, from the upper triangle."""
    entries = CooEntries.from_csr(xp, graph)
    return entries.apply_mask(xp, entries.rows < entries.columns)


def compute_row_sums(backend: Backend, matrix: CsrMatrix) -> Array:
    ones = backend.xp.ones((matrix.shape[1], COLUMN_ALIGNMENT))
    return backend.spectral.multiply_sparse(matrix, ones, 1.0)[:, 0].copy()


def invert_permutation(xp: Any, order: Array) -> Array:
    inverse = xp.empty(len(order), np.int32)
    inverse[order] = xp.arange(len(order), dtype=np.int32)
    return inverse


def scale_and_permute(xp: Any, graph: CsrMatrix, factors: Array, order: Array) -> CsrMatrix:
    """Scale rows and columns by `factors`, and permute them by `order`. Indices are unsorted."""
    part = take_rows(xp, graph, order)
    values = part.data * factors.take(part.indices)
    values *= factors.take(order).take(indptr_to_rows(xp, part.indptr, len(values)))
    return CsrMatrix(
        values, invert_permutation(xp, order).take(part.indices), part.indptr, graph.shape
    )
