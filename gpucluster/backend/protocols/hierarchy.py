"""Agglomerative clustering primitives, and the state of algorithms/hierarchy/reciprocal.py.

A cluster's ID is its lowest row index, as int32. Pairs are ordered by merge cost, then by the XOR
of their IDs. Unlike breaking ties by the lowest ID, this pairs up equally spaced points in one
round.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..matrix import Array
from ..packing import CLAMP_LIMIT, ROUNDOFF, PackingParams
from ..points import Points
from ..statistics import MagnitudeRange
from .linkage_matrix import ClusterSegments, KnnLinkageState, LinkageMatrixState, SegmentRange

APPROX_RELATIVE_FACTOR = 1 + 2.0**-14
APPROX_ROUNDING_ERROR = 2.5 * ROUNDOFF
"""The error bound of `WardClusters.approx_centroids`.

Two of them are at most `distance * APPROX_RELATIVE_FACTOR + norm * APPROX_ROUNDING_ERROR` apart,
where `distance` follows from the merge cost of their clusters and `norm` is the norm of either.
"""


class Merges(NamedTuple):
    """The `n_samples - 1` merges of a dendrogram on the device, children before parents."""

    first: Array  # int32: a row of one cluster
    second: Array  # int32: a row of the other cluster
    heights: Array  # float64, never below a child's

    @classmethod
    def allocate_empty(cls, xp: Any, n_samples: int) -> "Merges":
        return cls(
            xp.empty(n_samples - 1, np.int32),
            xp.empty(n_samples - 1, np.int32),
            xp.empty(n_samples - 1),
        )


class NearestClusters(NamedTuple):
    """Indexed by cluster ID: the nearest cluster, the cost of merging with it, and the height."""

    neighbors: Array
    costs: Array
    heights: Array

    @classmethod
    def allocate_empty(cls, xp: Any, n_samples: int) -> "NearestClusters":
        return cls(xp.empty(n_samples, np.int32), xp.empty(n_samples), xp.zeros(n_samples))


class NearestClusterUpdates(NamedTuple):
    """The `query_ids` and the result of one `Linkage.find_nearest_clusters` call."""

    query_ids: Array
    neighbors: Array
    costs: Array


class WardClusters(NamedTuple):
    """The state of Ward linkage, indexed by cluster ID.

    A centroid is stored as an offset from its cluster's first row, so that its accuracy does not
    depend on the distance from the origin. For clusters of sizes `m` and `n`:

        difference = (x * scale - y * scale) + (x_offset - y_offset)
        merge_cost = sum(difference**2) * (2 * m * n / (m + n))

    The sum has the order of `compute_rdist_vectorized`. The approximate pass and the tree read only
    `approx_centroids`, the centroids in packed coordinates.
    """

    offsets: Array  # (n, d) float64, multiplied by `Points.scale`
    sizes: Array  # int32; `SENTINEL` once absorbed
    approx_centroids: Array  # (n, d) float32, clamped
    origin: Array  # multiplied by `Points.scale`
    rdist_to_packed_scale: float

    @classmethod
    def from_points(cls, X: Points, counts: Array | None) -> "WardClusters":
        """Create one cluster of size `counts[i]` per row. `approx_centroids` is uninitialized."""
        xp = X.backend.xp
        shape = (X.n_samples, X.n_features)
        X.backend.check_available_memory(
            X.n_samples * (20 * X.n_features + 128), f"Ward's linkage of {X.n_samples:,} rows"
        )
        sizes = xp.ones(X.n_samples, np.int32) if counts is None else counts.astype(np.int32)
        origin = X.backend.to_device(X.center_and_spread[0] * X.scale)
        rdist_to_packed_scale = min(X.packing.packing_scale / X.scale, 2.0**460)
        return cls(
            xp.zeros(shape), sizes, xp.empty(shape, np.float32), origin, rdist_to_packed_scale
        )

    @classmethod
    def from_offsets(cls, offsets: np.ndarray, sizes: np.ndarray) -> "WardClusters":
        """Create clusters without `approx_centroids`, for the host kernels."""
        return cls(offsets, sizes, np.empty((0, 0), np.float32), np.empty(0), 1.0)

    def get_approx_points(self, X: Points) -> Points:
        """Wrap `approx_centroids` for a tree. Its rdists are in packed coordinates."""
        # Differences below 2**-500 may underflow in an rdist.
        absolute_error = X.packing.absolute_error + 2.0**-500 * self.rdist_to_packed_scale
        packing = PackingParams(
            X.backend.xp.zeros(X.n_features),
            1.0,
            X.packing.distance_op,
            X.packing.dtype,
            absolute_error,
        )
        points = Points(X.backend, self.approx_centroids, X.metric)
        points.packing = packing
        points.statistics.magnitude_range = MagnitudeRange(CLAMP_LIMIT, 0.0)
        points.statistics.scale = 1.0
        return points


class Linkage(Protocol):
    """A set of clusters, initially one per row. Arrays of cluster IDs are ascending."""

    def find_nearest_clusters(self, query_ids: Array, active_ids: Array) -> tuple[Array, Array]:
        """For each of `query_ids`, return its nearest other in `active_ids` and the merge cost."""

    def merge_clusters(self, kept_ids: Array, absorbed_ids: Array) -> None:
        """Merge disjoint pairs. `kept_ids < absorbed_ids`, and only `kept_ids` is ascending."""


class WardLinkage(Linkage, Protocol):
    centroids: WardClusters


class SupportsFinalRounds(ABC):
    """Optional for a `Linkage`: a faster path for the rounds in which few clusters remain."""

    @abstractmethod
    def run_final_rounds(
        self, nearest_clusters: NearestClusters, query_ids: Array, active_ids: Array, merges: Merges
    ) -> bool:
        """Write all remaining merges and return `True`, or change nothing and return `False`."""


class HierarchyPrimitives(Protocol):
    """`Backend.hierarchy`."""

    def accumulate_linkage_matrix(
        self,
        source: Array | Points,
        segments: ClusterSegments,
        rows: SegmentRange,
        columns: SegmentRange,
        complete_linkage: bool,
        out: Array,
    ) -> None:
        """Add a block of weighted float64 distances to the total of each segment pair in `out`.

        `source` is that block, or all sorted dense rows, packed with `by_differences=True`. The
        rows of a segment are summed in order, then added to the total column by column. With
        `complete_linkage`, the maximum replaces the sum.
        """

    def run_nn_chain(
        self, totals: Array, state: LinkageMatrixState, complete_linkage: bool
    ) -> tuple[Array, Array, Array]:
        """Run the nearest-neighbor chain algorithm, merging pairs within `state.bounds`.

        The upper triangle of `totals` comes from `accumulate_linkage_matrix`; `totals` is
        overwritten. Ties go to the previous cluster in the chain, then to the lowest slot. Return
        the int32 kept slots, the absorbed slots and the merge heights.
        """

    def find_nearest_clusters_from_knn(
        self, X: Points, state: KnnLinkageState, query_ids: Array, complete_linkage: bool
    ) -> tuple[Array, Array]:
        """Return the nearest cluster of each of `query_ids` and its linkage, with ties by XOR.

        If the k-NN lists do not determine it, return the query's own ID and a lower bound.
        """

    def merge_reciprocal_neighbors(
        self,
        nearest_clusters: NearestClusters,
        updates: NearestClusterUpdates,
        active_ids: Array,
        merges: Merges,
    ) -> tuple[Array, Array]:
        """Write `updates` into `nearest_clusters`, and append the reciprocal pairs to `merges`.

        Pairs are appended in ascending cluster ID. Return `(query_ids, active_ids)`: the clusters
        whose nearest neighbor must be recomputed, and all remaining clusters.
        """

    def create_ward_linkage(self, X: Points, counts: Array | None) -> WardLinkage:
        """Create the Ward linkage of dense rows with the multiplicities `counts`."""
