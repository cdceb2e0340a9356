"""Average and complete linkage in linear memory.

Small clusters merge in rounds, based on the k-nearest-neighbor lists of their rows
(knn_linkage.py). The others merge in *stages*. A stage holds the linkage matrix of a bounded number
of clusters and, for each of them, the minimum linkage to any cluster outside the stage. A merge
updates both by the same formula, so every pair whose linkage is below its bounds can merge. The
last stage holds all remaining clusters.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array, Matrix, scatter_min
from ...backend.progress import ProgressCallback
from ...backend.protocols.hierarchy import Merges
from ...backend.protocols.linkage_matrix import ClusterSegments, LinkageMatrixState
from ...data.blocks import iter_block_ranges
from ..neighbors.search import NeighborSearch
from .knn_linkage import KnnLinkage, supports_knn_linkage
from .linkage_matrix import ClusterDistances
from .reciprocal import merge_in_rounds, prepend_duplicate_merges

MAX_STAGE_CLUSTERS = 8000
"""The linkage matrix of a full stage takes 488 MiB."""

MAX_ROWS_FOR_DIRECT_MATRIX = 1500
"""Up to this row count, the k-nearest-neighbor rounds are skipped."""

_ROWS_PER_PAIR = 2000  # a round with under one merge per this many rows costs more than it saves
_TIE_TOLERANCE = 2.0**-44  # sums of equal distances vary with their order; such ties may merge


def compute_pairwise_merges(
    backend: Backend,
    matrix: Matrix,
    method: str,
    metric: str | Callable[..., float],
    options: dict[str, Any] | None,
    on_progress: ProgressCallback,
) -> Merges:
    """`method` is "average" or "complete". `on_progress` counts merges.

    Precomputed distances are dense and symmetric.
    """
    xp = backend.xp
    neighbor_search = NeighborSearch(backend, matrix, metric, options)
    n_samples = neighbor_search.points.n_samples
    complete_linkage = method == "complete"
    on_progress(neighbor_search.n_samples - n_samples)
    unique = neighbor_search.unique
    weights = xp.ones(n_samples) if unique is None else unique.counts.astype(np.float64)
    state = _LinkageState(neighbor_search, weights, complete_linkage)
    max_direct_rows = (
        MAX_STAGE_CLUSTERS if neighbor_search.is_precomputed else MAX_ROWS_FOR_DIRECT_MATRIX
    )
    if supports_knn_linkage(neighbor_search) and n_samples > max_direct_rows:
        state.run_rounds(on_progress)
    while state.cluster_count > 1:
        previous_count = state.cluster_count
        state.run_stage()
        on_progress(previous_count - state.cluster_count)
    merges = Merges(*(xp.concatenate(parts) for parts in zip(*state.merges, strict=True)))
    if neighbor_search.unique is None:
        return merges
    return prepend_duplicate_merges(xp, neighbor_search.unique, merges)


class _LinkageState:
    """The current clusters. A cluster's ID is its lowest row index, which indexes the arrays."""

    def __init__(
        self, neighbor_search: NeighborSearch, weights: Array, complete_linkage: bool
    ) -> None:
        self.neighbor_search = neighbor_search
        self.weights = weights
        self.complete_linkage = complete_linkage
        self.backend = neighbor_search.backend
        self.xp = neighbor_search.backend.xp
        xp = self.xp
        self.cluster_count = len(weights)
        self.row_indices = xp.arange(self.cluster_count, dtype=np.int32)
        self.parents = self.row_indices.copy()
        self.negated_heights = xp.zeros(self.cluster_count)
        # From each cluster's last query: a lower bound on its linkages, and a row of a cluster that
        # may attain it.
        self.lower_bounds = xp.zeros(self.cluster_count)
        self.nearest_rows = self.row_indices.copy()
        self.merges = [Merges(self.row_indices[:0], self.row_indices[:0], self.lower_bounds[:0])]

    def record_merges(self, merges: Merges) -> None:
        self.merges.append(merges)
        self.cluster_count -= len(merges.heights)
        self.backend.primitives.union_pairs(self.parents, merges.first, merges.second)
        scatter_min(self.xp, self.negated_heights, self.parents.take(merges.first), -merges.heights)

    def run_rounds(self, on_progress: ProgressCallback) -> None:
        knn_linkage = KnnLinkage(self.neighbor_search, self.weights, self.complete_linkage)
        n_samples = self.cluster_count
        min_pair_count = 1 + n_samples // _ROWS_PER_PAIR
        merges = merge_in_rounds(self.backend, n_samples, knn_linkage, on_progress, min_pair_count)
        self.record_merges(merges)
        self.lower_bounds = self.xp.maximum(knn_linkage.lower_bounds, -self.negated_heights)
        self.nearest_rows = knn_linkage.nearest_rows

    def run_stage(self) -> None:
        xp = self.xp
        stage_size = min(self.cluster_count, MAX_STAGE_CLUSTERS)
        cluster_ids, sizes, distances = self._prepare_stage(stage_size)
        bounds, nearest_outside = self._find_nearest_outside(distances, sizes, stage_size)
        stage_ids = cluster_ids[:stage_size]
        initial_values = (
            sizes[:stage_size],
            -self.negated_heights.take(stage_ids),
            bounds * (1 + _TIE_TOLERANCE),
        )
        matrix_state = LinkageMatrixState(
            *initial_values, xp.full(stage_size, -1, np.int32), xp.zeros(stage_size)
        )
        merged = self.backend.hierarchy.run_nn_chain(
            distances.compute_linkage_matrix(stage_size), matrix_state, self.complete_linkage
        )
        self.record_merges(Merges(stage_ids.take(merged[0]), stage_ids.take(merged[1]), merged[2]))

        remaining = xp.flatnonzero(matrix_state.sizes)
        remaining_ids = self.parents.take(stage_ids.take(remaining))
        bounds = matrix_state.bounds / (1 + _TIE_TOLERANCE)
        nearest = xp.where(
            bounds < matrix_state.linkages, nearest_outside, matrix_state.nearest_slots
        )
        self.lower_bounds[remaining_ids] = xp.minimum(bounds, matrix_state.linkages).take(remaining)
        self.nearest_rows[remaining_ids] = cluster_ids.take(nearest.take(remaining))
        if len(remaining) == stage_size:
            self._merge_closest(cluster_ids, stage_size)

    def _merge_closest(self, cluster_ids: Array, stage_size: int) -> None:
        """Merge the closest pair, so that rounding errors cannot cause an infinite loop.

        After a stage without a merge, the lower bounds are exact.
        """
        closest = cluster_ids.take(self.lower_bounds.take(cluster_ids).argmin().reshape(1))
        if bool((cluster_ids[:stage_size] == closest).any()):
            neighbor = self.nearest_rows.take(closest)
            negated_height = self.xp.minimum(
                self.negated_heights.take(closest), self.negated_heights.take(neighbor)
            )
            height = self.xp.maximum(self.lower_bounds.take(closest), -negated_height)
            self.record_merges(Merges(closest, neighbor, height))

    def _sort_by_priority(self, cluster_ids: Array) -> Array:
        """Sort `cluster_ids` by lower bound, and move each one's nearest neighbor up next to it."""
        xp = self.xp
        cluster_ids = cluster_ids.take(
            xp.argsort(self.lower_bounds.take(cluster_ids), kind="stable")
        )
        priorities = xp.empty(len(self.parents), np.int32)
        ranks = 2 * self.row_indices[: len(cluster_ids)]
        priorities[cluster_ids] = ranks
        xp.minimum.at(priorities, self.parents.take(self.nearest_rows.take(cluster_ids)), ranks + 1)
        return cluster_ids.take(xp.argsort(priorities.take(cluster_ids), kind="stable"))

    def _prepare_stage(self, stage_size: int) -> tuple[Array, Array, ClusterDistances]:
        """Return all cluster IDs and sizes, those of the next stage first, and their distances."""
        xp = self.xp
        n_samples = len(self.parents)
        cluster_ids = self.row_indices[self.parents == self.row_indices]
        if stage_size < len(cluster_ids):
            cluster_ids = self._sort_by_priority(cluster_ids)
        sizes = xp.bincount(self.parents, self.weights).take(cluster_ids)  # integers, so exact
        # Ascending sizes give adjacent loops over clusters similar lengths.
        outside = self.row_indices[: len(cluster_ids)] >= stage_size
        size_order = xp.argsort(
            sizes + outside * float(self.neighbor_search.n_samples), kind="stable"
        )
        cluster_ids = cluster_ids.take(size_order)
        segment_ids = xp.empty(n_samples, np.int32)
        segment_ids[cluster_ids] = self.row_indices[: len(cluster_ids)]
        segment_ids = segment_ids.take(self.parents)
        order = xp.argsort(segment_ids, kind="stable")
        offsets = xp.searchsorted(
            segment_ids.take(order), xp.arange(len(cluster_ids) + 1, dtype=np.int32)
        )
        segments = ClusterSegments(offsets, self.weights.take(order))
        return (
            cluster_ids,
            sizes.take(size_order),
            ClusterDistances(self.neighbor_search, order, segments, self.complete_linkage),
        )

    def _find_nearest_outside(
        self, distances: ClusterDistances, sizes: Array, stage_size: int
    ) -> tuple[Array, Array]:
        """For each cluster in the stage, return the minimum linkage outside it, and the arg-min."""
        xp = self.xp
        outside = range(stage_size, len(sizes))
        bounds = xp.full(stage_size, np.inf)
        nearest = xp.zeros(stage_size, np.int64)
        for start, stop in iter_block_ranges(stage_size, len(outside)) if outside else ():
            totals = distances.compute_block(range(start, stop), outside)
            if not self.complete_linkage:
                totals /= sizes[stage_size:]
            argmins = totals.argmin(axis=1)
            bounds[start:stop] = totals[xp.arange(stop - start), argmins]
            nearest[start:stop] = argmins
        if not self.complete_linkage:
            bounds = bounds / sizes[:stage_size]
        return bounds, nearest + stage_size
