"""Neighbor search primitives: radius queries, k-NN queries and Boruvka's minimum edges.

Each backend implements `NeighborIndex` with a spatial tree, and `algorithms/neighbors/` implements
it on distance blocks where no tree applies. All results follow from exact distances, so they do not
depend on the device or the number of threads.

An index permutes its rows, and per-row arrays are indexed by *position* in `order`. `queries` come
from `points.validate_operand` or `points.wrap_operand`, and their results are in query order;
`queries=None` means the indexed rows. Reduced distances use `points.scale` at the time of the call,
and `max_rdist` is inclusive. A row's distance to itself is not a special case: under cosine, a zero
row is as far from itself as from any other row.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from ..matrix import Array
from ..points import Points
from ..progress import ProgressCallback, ignore_progress

SENTINEL = 2**31 - 1


class Edges(NamedTuple):
    first: Array  # int32 positions
    second: Array
    rdists: Array


class NeighborIndex(Protocol):
    order: Array  # (n,) int32: the row index at each position

    def sum_weights_in_radius(
        self,
        max_rdist: float,
        weights: Array | None,
        stop_count: int | None,
        on_progress: ProgressCallback = ignore_progress,
    ) -> Array:
        """Return the int64 sum of the `weights` (`None`: 1) within `max_rdist` of each row.

        With `stop_count`, the int64 weights must be non-negative, and sums are clipped to it.
        """

    def connect_core_points(
        self, max_rdist: float, is_core: Array, on_progress: ProgressCallback = ignore_progress
    ) -> Array:
        """Find the connected components of the rows in `is_core`, with edges up to `max_rdist`.

        Return int32: the lowest row index in each core row's component, and `SENTINEL` elsewhere.
        """

    def find_min_in_radius(
        self,
        max_rdist: float,
        values: Array,
        queries: Points | Array,
        on_progress: ProgressCallback = ignore_progress,
    ) -> Array:
        """Return the minimum of the int32 `values` within `max_rdist` of each query, or `SENTINEL`.

        `queries` may be a mask of the indexed rows. Rows outside the mask keep their own value.
        """

    def sum_values_in_radius(self, max_rdist: float, prefix_sums: Array, queries: Points) -> Array:
        """Sum the values within `max_rdist` of each query, modulo 2**64, into `(m, n_columns)`.

        `prefix_sums` is `(n + 1, n_columns)` int64, and its row `i` sums the positions before `i`.
        """

    def find_k_nearest(
        self, k: int, queries: Points | None, on_progress: ProgressCallback = ignore_progress
    ) -> tuple[Array, Array]:
        """Return the int32 indices and the rdists of the `k <= n` nearest rows.

        They are sorted by rdist, then by index.
        """

    def compute_kth_rdists(
        self,
        k: int,
        counts: Array | None,
        queries: Points | None,
        on_progress: ProgressCallback = ignore_progress,
    ) -> Array:
        """Return the rdist of the `k`-th nearest row, in memory that is independent of `k`.

        `counts` are positive int64 multiplicities (`None`: 1) whose total is at least `k`.
        """

    def create_min_edge_finder(self, core_rdists: Array | None) -> Callable[[Array], Edges]:
        """Return the step function of Boruvka's algorithm, which may keep state between calls.

        An edge's weight is the maximum of its rdist and its endpoints' `core_rdists`. Ties are
        ordered by the lower row index, then by the higher. The function takes the
        `component_labels` of `union_pairs`, with at least two components that only merge between
        calls, and returns each component's minimum outgoing edge, in any order. An edge that two
        components select is listed once, and the edge of one component may be omitted.
        """


class NeighborPrimitives(Protocol):
    """`Backend.neighbors`."""

    def build_tree(self, X: Points) -> NeighborIndex:
        """Build the spatial tree over the dense rows of `X`."""


class SupportsBruteForce(ABC):
    """Optional for a `Backend`: k-NN search for a few queries in one pass over dense rows."""

    @abstractmethod
    def supports_brute_force(self, X: Points, n_queries: int, k: int) -> bool:
        """Whether `search_brute_force` supports `n_queries`, `k` and the metric of `X`."""

    @abstractmethod
    def search_brute_force(self, X: Points, queries: Points, k: int) -> tuple[Array, Array]:
        """Return the same result as `NeighborIndex.find_k_nearest`, without building a tree."""


def compute_principal_axes(sample: np.ndarray, n_axes: int) -> np.ndarray:
    """Return `(n_features, n_axes)` orthonormal principal axes of a centered float64 `sample`.

    They affect only the shape of a tree, never a result. Requires `n_axes <= n_features`.
    """
    magnitudes = np.abs(sample).max(axis=1, keepdims=True)
    min_divisor = 4 * float(np.median(magnitudes)) or 1.0
    sample = sample / np.maximum(magnitudes, min_divisor)  # outliers must not dominate an axis
    n_features = sample.shape[1]
    axes = np.random.default_rng(0).standard_normal((n_features, min(n_features, n_axes + 8)))
    for _ in range(2 * (axes.shape[1] < n_features)):
        axes = sample.T @ (sample @ np.linalg.qr(axes)[0])
    axes = np.linalg.qr(axes)[0]
    projected = sample @ axes
    return axes @ np.linalg.eigh(projected.T @ projected)[1][:, : -n_axes - 1 : -1]
