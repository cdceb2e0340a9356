"""Primitives of the clustering scores: contingency counts and per-cluster distance sums.

With rows sorted by label, a row that visits all others in ascending order needs three accumulators:
the running sum of the current cluster, the sum of its own cluster, and the minimum mean of any
other. Pairs of blocks are processed in wavefronts: blocks `i` and `j >= i` in wavefront `i + j`,
with each distance used for both rows. Every row thus visits the others in order, and the tiles of
one wavefront share no row.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..matrix import Array
from ..metric import HAVERSINE, MINKOWSKI
from ..packing import (
    L2_UNEXPANDED,
    SUM_BLOCK_SIZE,
    PackingParams,
    compute_absolute_error,
    get_unexpanded_op,
    is_packing_lossless,
    make_power_of_two,
)
from ..points import Points

_MAX_EXPONENT = 30


class SilhouetteAccumulator(NamedTuple):
    """The per-row accumulators, padded for the unused lanes of the last tile."""

    labels: Array  # int32
    running_sums: Array
    intra_sums: Array
    min_inter_means: Array

    @classmethod
    def from_labels(cls, xp: Any, labels: Array) -> "SilhouetteAccumulator":
        capacity = len(labels) + 32
        padded = xp.zeros(capacity, np.int32)
        padded[: len(labels)] = labels
        return cls(padded, xp.zeros(capacity), xp.zeros(capacity), xp.full(capacity, np.inf))


class Wavefront(NamedTuple):
    """The row blocks `first:stop`, each paired with one column block."""

    diagonal: int  # row block `i` pairs with `diagonal - i` if `symmetric`, else with `diagonal`
    first: int
    stop: int
    block_height: int
    block_width: int
    symmetric: bool


def iter_wavefronts(
    n_rows: int, n_columns: int, block_shape: tuple[int, int], symmetric: bool
) -> Iterator[Wavefront]:
    n_row_blocks = -(-n_rows // block_shape[0])
    n_column_blocks = -(-n_columns // block_shape[1])
    for diagonal in range(2 * n_row_blocks - 1 if symmetric else n_column_blocks):
        block_range = (
            (max(0, diagonal - n_row_blocks + 1), diagonal // 2 + 1)
            if symmetric
            else (0, n_row_blocks)
        )
        yield Wavefront(diagonal, *block_range, *block_shape, symmetric)


def get_lossless_packing(X: Points) -> PackingParams | None:
    """Return packing parameters without rounding error or squares that underflow, if any exist.

    Unexpanded distances then need no refinement, even between duplicate rows. Expanded and
    haversine distances still do.
    """
    metric = X.metric
    max_abs, min_abs = X.magnitude_range
    float64 = np.dtype(np.float64)
    if (
        X.is_sparse
        or metric.returns_squared
        or metric.code not in X.backend.cluster_distance_metrics
    ):
        return None
    if metric.code == HAVERSINE:
        origin = X.backend.to_device(np.zeros(3))
        return PackingParams(
            origin, 1.0, L2_UNEXPANDED, float64, compute_absolute_error(metric, 1.0, float64)
        )
    packing_scale = make_power_of_two(_MAX_EXPONENT - math.frexp(max_abs)[1])
    if (
        not is_packing_lossless(float64, packing_scale, max_abs, min_abs)
        or compute_absolute_error(metric, packing_scale, float64) == math.inf
    ):
        return None
    has_short_sums = (
        X.n_features <= SUM_BLOCK_SIZE * (64 if metric.has_squared_rdist else 16)
        and metric.code != MINKOWSKI
    )
    keeps_dtype = (
        has_short_sums
        and packing_scale <= 2.0**120
        and is_packing_lossless(X.dtype, packing_scale, max_abs, min_abs)
    )
    dtype = X.dtype if keeps_dtype else float64
    distance_op = X.backend.distance.select_pairwise_distance_op(metric, X.n_features, dtype)
    origin = (
        np.zeros(X.n_features)
        if distance_op == get_unexpanded_op(metric)
        else X.center_and_spread[0]
    )
    return PackingParams(X.backend.to_device(origin), packing_scale, distance_op, dtype, 2.0**-500)


class ScorePrimitives(Protocol):
    """`Backend.scores`."""

    def count_label_pairs(self, rows: Array, columns: Array, shape: tuple[int, int]) -> np.ndarray:
        """Return `(3, n_cells)`: the distinct int32 label pairs, in any order, and their counts."""

    def accumulate_cluster_distances(
        self,
        X: Points,
        accumulator: SilhouetteAccumulator,
        Y: Points,
        labels: Array,
        offsets: Array,
    ) -> None:
        """Add the distances from each row of `X` to all rows of `Y` to `accumulator`.

        Both are packed with `get_lossless_packing`, and `X` may be `Y`. `Y` is sorted by `labels`,
        with each label starting at its entry of `offsets`. Rounding depends on the device.
        """

    def reduce_distances_by_cluster(
        self,
        distances: Array,
        labels: Array,
        order: Array,
        offsets: Array,
        affine_coefficients: Array,
    ) -> Array:
        """Return `(2, n)`: each row's value for its own cluster, and its minimum over the others.

        Cluster `c` has the columns `order[offsets[c]:offsets[c + 1]]`. Its value is their sum times
        `affine_coefficients[0, c]`, plus `affine_coefficients[1, c]`. Rounding depends on the
        device.
        """
