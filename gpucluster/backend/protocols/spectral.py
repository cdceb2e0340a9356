"""Spectral clustering primitives: sparse graph operations and products with blocks of vectors.

A block is a tall, C-ordered float64 array. The rounding of all products depends on the device.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ..matrix import Array, CsrMatrix
from ..points import Points

COLUMN_ALIGNMENT = 8
"""The width of every block is a multiple of this."""

MAX_BLOCKS = 3
"""The maximum length of `blocks` in a product. All of them have the same shape."""

RBF_CUTOFF = {np.dtype(np.float32): 100.0, np.dtype(np.float64): 1000.0}
"""`2**-rdist` is flushed to zero from this rdist on, to avoid subnormal numbers."""

ScaledBlock = tuple[float, Array]
"""A factor and a block."""


def get_padded_width(n_columns: int) -> int:
    return n_columns + -n_columns % COLUMN_ALIGNMENT


def pad_to_block(xp: Any, values: Array) -> Array:
    """Copy `values`, padded with zero columns to a multiple of `COLUMN_ALIGNMENT`."""
    block = xp.zeros((len(values), get_padded_width(values.shape[1])))
    block[:, : values.shape[1]] = values
    return block


class SpectralPrimitives(Protocol):
    """`Backend.spectral`."""

    def coo_to_csr(
        self, rows: Array, columns: Array, values: Array, shape: tuple[int, int]
    ) -> CsrMatrix:
        """Convert float64 COO entries to CSR, summing duplicates in a device-dependent order."""

    def find_max_rank_neighbors(
        self, graph: CsrMatrix, rows: Array, ranks: Array, min_weight_fraction: float
    ) -> Array:
        """For each of the int32 `rows`, return its neighbor of maximum rank, or itself if none.

        `ranks` are non-negative int64. Edges below `min_weight_fraction` of the row's maximum
        weight are ignored. Ties go to the edge of larger weight, then to the first.
        """

    def multiply_sparse(
        self, matrix: CsrMatrix, block: Array, alpha: float, *terms: ScaledBlock
    ) -> Array:
        """Return `alpha * matrix @ block` plus up to two `terms`. Columns may be unsorted."""

    def multiply_rbf_kernel(self, X: Points, block: Array) -> Array:
        """Return `W @ block`, where `W = 2**-squared_distances` with a zero diagonal.

        The distances are in packed coordinates, and `W` has the precision of `X.packing.dtype`.
        """

    def multiply_blocks(self, blocks: Sequence[Array], coefficients: Array) -> Array:
        """`hstack(blocks) @ coefficients`."""

    def compute_gram_matrix(self, blocks: Sequence[Array], other: Array) -> Array:
        """`hstack(blocks).T @ other`."""
