"""Sums or maxima of the distances between clusters, computed in blocks under any metric."""

from collections.abc import Callable

import numpy as np

from ...backend.matrix import Array, scale_rows, upcast_half
from ...backend.points import Points
from ...backend.protocols.linkage_matrix import ROW_ALIGNMENT, ClusterSegments, SegmentRange
from ..neighbors.search import NeighborSearch

STRIP_ROWS = 512
"""The rows per block. This determines the summation order; the column count does not."""

BlockSource = Callable[[slice, slice], Array | Points]
"""Returns the source argument of `accumulate_linkage_matrix` for two slices of `order`."""


def _make_block_source(neighbor_search: NeighborSearch, order: Array) -> BlockSource:
    if neighbor_search.is_native:
        return _make_native_source(neighbor_search.points, order)
    if neighbor_search.is_precomputed:
        return _make_precomputed_source(neighbor_search.points.matrix, order)
    backend = neighbor_search.backend
    host_order = backend.to_host(order)

    def compute_block(row_range: slice, column_range: slice) -> Array:
        rows = host_order[row_range]
        columns = host_order[column_range]
        return backend.to_device(neighbor_search.host_distances.compute_submatrix(rows, columns))

    return compute_block


def _make_native_source(X: Points, order: Array) -> BlockSource:
    backend = X.backend
    if X.is_sparse:
        X = Points(backend, scale_rows(backend.xp, X.matrix, 1.0), X.metric)
        return lambda row_range, column_range: backend.distance.compute_pairwise_distances(
            X.take_rows(order[row_range]), X.take_rows(order[column_range]), 1
        )[0]
    X = X.with_pairwise_packing(np.dtype(np.float64), by_differences=True)
    X = X.take_rows(order)
    return lambda row_range, column_range: X


def _make_precomputed_source(matrix: Array, order: Array) -> BlockSource:
    def gather_block(row_range: slice, column_range: slice) -> Array:
        block = matrix.take(order[row_range], axis=0).take(order[column_range], axis=1)
        return upcast_half(block).astype(np.float64, copy=False)

    return gather_block


class ClusterDistances:
    """Distances between clusters, each of which is a contiguous segment of `order`."""

    def __init__(
        self,
        neighbor_search: NeighborSearch,
        order: Array,
        segments: ClusterSegments,
        complete_linkage: bool,
    ) -> None:
        self.backend = neighbor_search.backend
        self.segments = segments
        self.complete_linkage = complete_linkage
        self.block_source = _make_block_source(neighbor_search, order)
        self.offsets = self.backend.to_host(segments.offsets)
        # Gathering scattered columns of a precomputed row is as slow as reading the whole row.
        self.width = (
            neighbor_search.n_samples
            if neighbor_search.is_precomputed
            else self.backend.max_stored_elements // STRIP_ROWS
        )

    def compute_block(self, row_range: range, column_range: range) -> Array:
        """Return the weighted sum, or the maximum, of the distances for each pair of clusters."""
        return self._accumulate_blocks(
            row_range, column_range, self.backend.xp.zeros((len(row_range), len(column_range)))
        )

    def compute_linkage_matrix(self, cluster_count: int) -> Array:
        """Return the matrix of the first `cluster_count` clusters, padded for `run_nn_chain`."""
        shape = cluster_count, cluster_count + -cluster_count % ROW_ALIGNMENT
        self.backend.check_available_memory(
            8 * shape[0] * shape[1], f"The linkage matrix of {cluster_count:,} clusters"
        )
        return self._accumulate_blocks(
            range(cluster_count - 1), range(cluster_count), self.backend.xp.zeros(shape)
        )

    def _accumulate_blocks(self, row_range: range, column_range: range, out: Array) -> Array:
        """Accumulate the distances from each cluster to the clusters after it."""
        offsets = self.offsets
        width = self.width
        for row_start in range(offsets[row_range.start], offsets[row_range.stop], STRIP_ROWS):
            rows = self._make_segment_range(row_start, STRIP_ROWS, row_range)
            first_column = offsets[max(column_range.start, rows.segment_start + 1)]
            for column_start in range(first_column, offsets[column_range.stop], width):
                columns = self._make_segment_range(column_start, width, column_range)
                source = self.block_source(
                    slice(row_start, rows.row_stop), slice(column_start, columns.row_stop)
                )
                self.backend.hierarchy.accumulate_linkage_matrix(
                    source, self.segments, rows, columns, self.complete_linkage, out
                )
        return out

    def _make_segment_range(self, start: int, length: int, segments: range) -> SegmentRange:
        stop = min(start + length, int(self.offsets[segments.stop]))
        first, last = (np.searchsorted(self.offsets, [start, stop - 1], "right") - 1).tolist()
        return SegmentRange(start, stop, first, last + 1, segments.start)
