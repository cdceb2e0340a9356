"""The state of average and complete linkage, for the primitives in hierarchy.py.

The linkage of two clusters is the weighted mean of the distances between their rows or, with
`complete_linkage`, the maximum. A row's weight is its multiplicity.
"""

from typing import NamedTuple

from ..matrix import Array
from ..points import Points

MAX_KNN_CLUSTER_SIZE = 32
"""The largest cluster that `find_nearest_clusters_from_knn` resolves."""

ROW_ALIGNMENT = 8
"""The rows of a linkage matrix are padded to a multiple of this many columns."""


class ClusterSegments(NamedTuple):
    """Rows sorted by cluster, with one segment per cluster."""

    offsets: Array  # (n_segments + 1,) int64
    weights: Array  # (n,)


class SegmentRange(NamedTuple):
    """The sorted rows `row_start:row_stop`, which overlap `segment_start:segment_stop`."""

    row_start: int
    row_stop: int
    segment_start: int
    segment_stop: int
    base_segment: int  # the segment that has index 0 in the output


class LinkageMatrixState(NamedTuple):
    """The cluster in each slot of a linkage matrix. A merged cluster takes the lower slot."""

    sizes: Array  # the total weight; 0 once absorbed
    heights: Array  # of the merge that created the cluster
    bounds: Array  # lower bound on the linkage to any cluster outside the matrix
    nearest_slots: Array  # int32: the nearest slot once the cluster cannot merge further, else -1
    linkages: Array  # the linkage to `nearest_slots`


class KnnLinkageState(NamedTuple):
    """Small clusters as linked lists of rows, and the k nearest neighbors of each row."""

    neighbors: Array  # (n, k) int32
    distances: Array  # (n, k), ascending
    weights: Array  # (n,)
    cluster_ids: Array  # (n,) int32: the lowest row index in each row's cluster
    next_rows: Array  # (n,) int32: the next row of the same cluster, or -1
    sizes: Array  # (n,): the total weight, indexed by cluster ID
    precomputed: bool  # whether `X` is a precomputed distance matrix


def compute_segment_distances(X: Points, rows: SegmentRange, columns: SegmentRange) -> Array:
    operands = (
        X.slice_rows(rows.row_start, rows.row_stop),
        X.slice_rows(columns.row_start, columns.row_stop),
    )
    return X.backend.distance.compute_pairwise_distances(*operands, 1)[0]
