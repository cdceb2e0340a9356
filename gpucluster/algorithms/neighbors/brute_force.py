"""A `NeighborIndex` over blocks of distances, in linear memory, for input with no tree."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array, argsort_by_keys, lengths_to_indptr, scatter_add, scatter_min
from ...backend.points import Points
from ...backend.progress import ProgressCallback, ignore_progress
from ...backend.protocols.neighbors import SENTINEL, Edges
from ...data.blocks import MAX_BLOCK_ELEMENTS
from ..distance.distance_blocks import DistanceSource, NeighborPairs, SymmetricSource

_CACHED_PAIRS_PER_ROW = 16

RadiusPairs = tuple[int, Array, Array]
"""A block's query count, and the query and row indices of its pairs within a radius."""


class BruteForceIndex:
    """Positions are row indices. A neighbor missing from a graph is -1, with infinite rdist."""

    def __init__(self, backend: Backend, n_samples: int, source: DistanceSource) -> None:
        self.backend = backend
        self.xp = backend.xp
        self.n_samples = n_samples
        self.source = source
        self.order = self.xp.arange(n_samples, dtype=np.int32)
        self._cached_pairs: tuple[float, list[RadiusPairs]] | None = None

    def sum_weights_in_radius(
        self,
        max_rdist: float,
        weights: Array | None,
        stop_count: int | None,
        on_progress: ProgressCallback = ignore_progress,
    ) -> Array:
        xp = self.xp
        weights = xp.ones(self.n_samples, np.int64) if weights is None else weights
        totals = xp.zeros(self.n_samples, np.int64)
        cached_pairs = []
        remaining_capacity = MAX_BLOCK_ELEMENTS + _CACHED_PAIRS_PER_ROW * self.n_samples
        for query_count, queries, rows in self._iter_all_radius_pairs(max_rdist):
            scatter_add(xp, totals, queries, weights[rows])
            remaining_capacity -= len(rows)
            if remaining_capacity >= 0:
                cached_pairs.append((query_count, queries, rows))
            on_progress(query_count)
        # If the pairs are few, caching them saves the later passes from computing distances.
        self._cached_pairs = (max_rdist, cached_pairs) if remaining_capacity >= 0 else None
        return totals if stop_count is None else xp.minimum(totals, stop_count)

    def connect_core_points(
        self, max_rdist: float, is_core: Array, on_progress: ProgressCallback = ignore_progress
    ) -> Array:
        xp = self.xp
        component_labels = self.order.copy()
        for queries, rows in self._iter_masked_radius_pairs(max_rdist, is_core, on_progress):
            selected = xp.flatnonzero(
                is_core[rows] & (component_labels[queries] != component_labels[rows])
            )
            if len(selected):
                self.backend.primitives.union_pairs(
                    component_labels, queries[selected], rows[selected]
                )
        return xp.where(is_core, component_labels, SENTINEL).astype(np.int32, copy=False)

    def find_min_in_radius(
        self,
        max_rdist: float,
        values: Array,
        queries: Points | Array,
        on_progress: ProgressCallback = ignore_progress,
    ) -> Array:
        xp = self.xp
        if not isinstance(queries, Points):
            min_values = xp.where(queries, SENTINEL, values).astype(np.int32, copy=False)
            masked_pairs = self._iter_masked_radius_pairs(max_rdist, queries, on_progress)
            for pair_queries, rows in masked_pairs:
                xp.minimum.at(min_values, pair_queries, values[rows])
            return min_values
        min_values = xp.full(queries.n_samples, SENTINEL, np.int32)
        radius_pairs = self._iter_radius_pairs(max_rdist, queries, self._get_query_indices(queries))
        for query_count, pair_queries, rows in radius_pairs:
            xp.minimum.at(min_values, pair_queries, values[rows])
            on_progress(query_count)
        return min_values

    def sum_values_in_radius(self, max_rdist: float, prefix_sums: Array, queries: Points) -> Array:
        table = (prefix_sums[1:] - prefix_sums[:-1]).T.copy()
        sums = self.xp.zeros((len(table), queries.n_samples), np.int64)
        radius_pairs = self._iter_radius_pairs(max_rdist, queries, self._get_query_indices(queries))
        for _, pair_queries, rows in radius_pairs:
            for column in range(len(table)):
                scatter_add(self.xp, sums[column], pair_queries, table[column][rows])
        return sums.T.copy()

    def find_k_nearest(
        self, k: int, queries: Points | None, on_progress: ProgressCallback = ignore_progress
    ) -> tuple[Array, Array]:
        xp = self.xp
        shape = (self.n_samples if queries is None else queries.n_samples, k)
        rows = xp.full(shape, -1, np.int32)
        rdists = xp.full(shape, np.inf)
        for start, pairs, offsets in self._iter_sorted_pairs(k, queries, on_progress):
            ranks = xp.arange(len(pairs.rows)) - offsets[pairs.queries]
            selected = xp.flatnonzero(ranks < k)
            indices = pairs.queries[selected] + start, ranks[selected]
            rows[indices] = pairs.rows[selected]
            rdists[indices] = pairs.rdists[selected]
        return rows, rdists

    def compute_kth_rdists(
        self,
        k: int,
        counts: Array | None,
        queries: Points | None,
        on_progress: ProgressCallback = ignore_progress,
    ) -> Array:
        xp = self.xp
        counts = xp.ones(self.n_samples, np.int64) if counts is None else counts
        rdists = xp.full(self.n_samples if queries is None else queries.n_samples, np.inf)
        neighbor_count = min(k, self.n_samples)
        for start, pairs, offsets in self._iter_sorted_pairs(neighbor_count, queries, on_progress):
            cumulative_counts = lengths_to_indptr(xp, counts[pairs.rows])
            ends = xp.searchsorted(cumulative_counts, cumulative_counts[offsets[:-1]] + k)
            has_kth = xp.flatnonzero(ends <= offsets[1:])
            rdists[has_kth + start] = pairs.rdists[ends[has_kth] - 1]
        return rdists

    def create_min_edge_finder(self, core_rdists: Array | None) -> Callable[[Array], Edges]:
        xp = self.xp
        n_samples = self.n_samples
        # Each row's minimum edge out of its component. Once the edge becomes internal, its rdist is
        # still a lower bound.
        neighbors = self.order.copy()
        rdists = xp.zeros(n_samples)

        def update_min_edges(query_indices: Array, component_labels: Array) -> None:
            # Without a finite edge, the minimum edge leads to the lowest row outside the component.
            first_outside = xp.where(component_labels > 0, self.order, SENTINEL).min()
            neighbors[query_indices] = xp.where(
                component_labels[query_indices] > 0, 0, first_outside
            )
            rdists[query_indices] = np.inf
            for start, stop, block in self.source(None, query_indices):
                queries, rows, edge_rdists = block.find_outgoing_edges(
                    query_indices[start:stop], component_labels, core_rdists
                )
                sources = query_indices[start:stop][queries]
                if core_rdists is not None:
                    edge_rdists = xp.maximum(
                        edge_rdists, xp.maximum(core_rdists[sources], core_rdists[rows])
                    )
                argmins = _find_group_argmins(
                    xp, queries, stop - start, edge_rdists, rows.astype(np.int32)
                )
                argmins = argmins[xp.flatnonzero(edge_rdists[argmins] < np.inf)]
                neighbors[sources[argmins]] = rows[argmins]
                rdists[sources[argmins]] = edge_rdists[argmins]

        def find_min_edges(component_labels: Array) -> Edges:
            is_stale = component_labels[neighbors] == component_labels
            component_minima = xp.full(n_samples, np.inf)
            scatter_min(xp, component_minima, component_labels, xp.where(is_stale, np.inf, rdists))
            query_indices = xp.flatnonzero(
                is_stale & (rdists <= component_minima[component_labels])
            )
            if len(query_indices):
                update_min_edges(query_indices, component_labels)
            rows = xp.flatnonzero(component_labels[neighbors] != component_labels).astype(np.int32)
            targets = neighbors[rows]
            ends = xp.minimum(rows, targets), xp.maximum(rows, targets)
            rows = rows[
                _find_group_argmins(xp, component_labels[rows], n_samples, rdists[rows], *ends)
            ]
            targets = neighbors[rows]
            selected_targets = xp.full(n_samples, -1, np.int32)
            selected_targets[rows] = targets
            rows = rows[xp.flatnonzero((selected_targets[targets] != rows) | (rows < targets))]
            return Edges(rows, neighbors[rows], rdists[rows])

        return find_min_edges

    def _get_query_indices(self, queries: Points | None) -> Array:
        return self.order if queries is None else self.xp.arange(queries.n_samples, dtype=np.int32)

    def _iter_radius_pairs(
        self, max_rdist: float, queries: Points | None, query_indices: Array
    ) -> Iterator[RadiusPairs]:
        for start, stop, block in self.source(queries, query_indices):
            pair_queries, rows = block.find_in_radius(max_rdist)
            yield (
                stop - start,
                query_indices[start:stop][pair_queries],
                rows.astype(np.int32, copy=False),
            )

    def _iter_all_radius_pairs(self, max_rdist: float) -> Iterator[RadiusPairs]:
        """`_iter_radius_pairs` for all indexed rows. A block may include pairs of later queries."""
        if not isinstance(self.source, SymmetricSource):
            yield from self._iter_radius_pairs(max_rdist, None, self.order)
            return
        for start, stop, block in self.source.iter_upper_blocks():
            pair_queries, rows = (
                (part + start).astype(np.int32) for part in block.find_in_radius(max_rdist)
            )
            later = self.xp.flatnonzero(rows >= stop)
            mirrored = [pair_queries, rows[later]], [rows, pair_queries[later]]
            yield stop - start, self.xp.concatenate(mirrored[0]), self.xp.concatenate(mirrored[1])

    def _iter_masked_radius_pairs(
        self, max_rdist: float, mask: Array, on_progress: ProgressCallback
    ) -> Iterator[tuple[Array, Array]]:
        """Yield the pairs within the radius of the rows in `mask`. Progress counts all rows."""
        if self._cached_pairs and self._cached_pairs[0] == max_rdist:
            for query_count, queries, rows in self._cached_pairs[1]:
                selected = self.xp.flatnonzero(mask[queries])
                yield queries[selected], rows[selected]
                on_progress(query_count)
            return
        query_indices = self.xp.flatnonzero(mask).astype(np.int32)
        on_progress(self.n_samples - len(query_indices))
        if not len(query_indices):
            return
        for query_count, queries, rows in self._iter_radius_pairs(max_rdist, None, query_indices):
            yield queries, rows
            on_progress(query_count)

    def _iter_sorted_pairs(
        self, k: int, queries: Points | None, on_progress: ProgressCallback
    ) -> Iterator[tuple[int, NeighborPairs, Array]]:
        """Yield each block's start, its pairs sorted by (query, rdist, row), and query offsets."""
        xp = self.xp
        for start, stop, block in self.source(queries, self._get_query_indices(queries)):
            pairs = block.find_k_nearest(k)
            if len(pairs.rows):
                order = argsort_by_keys(xp, pairs.queries, pairs.rdists, pairs.rows)
                pairs = NeighborPairs(*(part[order] for part in pairs))
                yield start, pairs, xp.searchsorted(pairs.queries, xp.arange(stop - start + 1))
            on_progress(stop - start)


def _find_group_argmins(xp: Any, groups: Array, group_count: int, *keys: Array) -> Array:
    """Return each group's lexicographic arg-min by float64 or int32 `keys`, which have no ties."""
    items = xp.arange(len(groups))
    for key in keys:
        values = key[items]
        item_groups = groups[items]
        min_keys = xp.full(group_count, np.inf)
        scatter_min(xp, min_keys, item_groups, values)  # float64 represents int32 keys exactly
        items = items[xp.flatnonzero(values == min_keys[item_groups])]
    return items
