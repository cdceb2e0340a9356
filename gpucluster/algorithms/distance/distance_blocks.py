"""Blocks of distances from some queries to all rows, and the selection of pairs from them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...backend.matrix import Array, take_rows
from ...backend.points import Points
from ...data.blocks import MAX_BLOCK_ELEMENTS, iter_block_ranges
from .rdist import rdist_to_dist

_MIN_BLOCK_QUERIES = 128  # each block of native distances also packs all rows
_GROUPS_PER_NEIGHBOR = 32


class NeighborPairs(NamedTuple):
    """Pairs in any order. Query indices are relative to their block."""

    queries: Array
    rows: Array
    rdists: Array


class DistanceBlock(Protocol):
    def find_in_radius(self, max_rdist: float) -> tuple[Array, Array]:
        """Return the query and row indices of the pairs within `max_rdist`."""

    def find_k_nearest(self, k: int) -> NeighborPairs:
        """Return at least each query's `k` nearest rows, and all that tie with them."""

    def find_outgoing_edges(
        self, query_indices: Array, component_labels: Array, core_rdists: Array | None
    ) -> NeighborPairs:
        """Return at least the minimum edges from `query_indices` to other components.

        The returned rdists do not include `core_rdists`.
        """


DistanceSource = Callable[[Points | None, Array], Iterator[tuple[int, int, DistanceBlock]]]
"""Takes the queries (`None`: the indexed rows) and ascending indices into them.

Yields `(start, stop, block)`, where `block` covers `indices[start:stop]`.
"""


@dataclass(frozen=True)
class SymmetricSource:
    """A `DistanceSource` that can also yield each pair of its own rows only once."""

    source: DistanceSource
    # The column indices of each block are relative to its `start`.
    iter_upper_blocks: Callable[[], Iterator[tuple[int, int, DistanceBlock]]]

    def __call__(
        self, queries: Points | None, query_indices: Array
    ) -> Iterator[tuple[int, int, DistanceBlock]]:
        return self.source(queries, query_indices)


class SparseBlock:
    """A pair that is not in `pairs` has an infinite distance."""

    def __init__(self, xp: Any, pairs: NeighborPairs) -> None:
        self.xp = xp
        self.pairs = pairs

    def find_in_radius(self, max_rdist: float) -> tuple[Array, Array]:
        selected = self.xp.flatnonzero(self.pairs.rdists <= max_rdist)
        return self.pairs.queries[selected], self.pairs.rows[selected]

    def find_k_nearest(self, k: int) -> NeighborPairs:
        return self.pairs

    def find_outgoing_edges(
        self, query_indices: Array, component_labels: Array, core_rdists: Array | None
    ) -> NeighborPairs:
        selected = self.xp.flatnonzero(
            component_labels[query_indices][self.pairs.queries] != component_labels[self.pairs.rows]
        )
        return NeighborPairs(*(column[selected] for column in self.pairs))


class DenseBlock:
    """Approximate distances of shape `(n_queries, n_rows)`, which filter the pairs.

    `compute_exact_rdists` refines the selected pairs. If it is `None`, `values` are the rdists.
    """

    def __init__(
        self,
        X: Points,
        values: Array,
        compute_exact_rdists: Callable[[Array, Array], Array] | None = None,
    ) -> None:
        self.X = X
        self.xp = X.backend.xp
        self.values = values
        self.compute_exact_rdists = compute_exact_rdists
        self.scalar_type = values.dtype.type
        # Well above the error of a stored distance, which may also overflow or be flushed to zero.
        self.relative_error = 1e-4 if values.dtype == np.float32 else 1e-7
        self.absolute_error = 4 * float(np.finfo(values.dtype).tiny)

    def find_in_radius(self, max_rdist: float) -> tuple[Array, Array]:
        if self.compute_exact_rdists is None:
            limit = self.scalar_type(min(max_rdist, float(np.finfo(self.scalar_type).max)))
            limit = np.nextafter(limit, self.scalar_type(0)) if float(limit) > max_rdist else limit
            return self._find_nonzero(self.values <= (np.inf if max_rdist == np.inf else limit))
        radius = self._to_distances(max_rdist)
        with np.errstate(over="ignore"):
            inner_radius = self.scalar_type(
                radius * (1 - self.relative_error) - self.absolute_error
            )
            queries, rows = self._find_nonzero(
                self.values <= self.scalar_type(self._add_error_bound(radius))
            )
        ambiguous = self.xp.flatnonzero(self.values[queries, rows] >= inner_radius)
        if not len(ambiguous):
            return queries, rows
        is_inside = self.xp.ones(len(rows), bool)
        is_inside[ambiguous] = (
            self._make_pairs(queries[ambiguous], rows[ambiguous]).rdists <= max_rdist
        )
        selected = self.xp.flatnonzero(is_inside)
        return queries[selected], rows[selected]

    def find_k_nearest(self, k: int) -> NeighborPairs:
        query_count, n_samples = self.values.shape
        group_count = _GROUPS_PER_NEIGHBOR * k
        # The k-th smallest of many group minima is a tight upper bound, and is faster to find.
        group_minima = self.values
        if n_samples >= 2 * group_count:
            group_minima = (
                group_minima[:, : n_samples - n_samples % group_count]
                .reshape(query_count, -1, group_count)
                .min(axis=1)
            )
        group_minima = group_minima.copy()
        group_minima.partition(k - 1, axis=1)
        return self._make_pairs(
            *self._find_nonzero(self.values <= self._add_error_bound(group_minima[:, k - 1 : k]))
        )

    def find_outgoing_edges(
        self, query_indices: Array, component_labels: Array, core_rdists: Array | None
    ) -> NeighborPairs:
        xp = self.xp
        values = self.values
        query_components = component_labels[query_indices]
        # Operations on arrays with the same memory layout are several times faster.
        is_outgoing = (
            query_components[:, None] != component_labels
            if values.flags.c_contiguous
            else (component_labels[:, None] != query_components).T
        )
        if core_rdists is not None:
            core_distances = self._to_distances(core_rdists)
            values = xp.maximum(values, core_distances)
        min_distances = xp.where(is_outgoing, values, np.inf).min(axis=1, keepdims=True)
        if core_rdists is not None:
            min_distances = xp.maximum(min_distances, core_distances[query_indices][:, None])
        # A stored distance that overflowed may still be the minimum.
        limit = self._add_error_bound(min_distances)
        limit = xp.where(limit < float(np.finfo(self.scalar_type).max), limit, np.inf)
        return self._make_pairs(*self._find_nonzero((values <= limit) & is_outgoing))

    def _to_distances(self, rdists: Any) -> Any:
        return rdists if self.compute_exact_rdists is None else rdist_to_dist(self.X, rdists)

    def _add_error_bound(self, distances: Any) -> Any:
        with np.errstate(over="ignore"):
            return distances * (1 + self.relative_error) + self.absolute_error

    def _find_nonzero(self, mask: Array) -> tuple[Array, Array]:
        is_transposed = not mask.flags.c_contiguous
        mask = mask.T if is_transposed else mask
        flat_indices = self.xp.flatnonzero(mask)
        major = flat_indices // mask.shape[1]
        minor = flat_indices - major * mask.shape[1]
        return (minor, major) if is_transposed else (major, minor)

    def _make_pairs(self, queries: Array, rows: Array) -> NeighborPairs:
        if self.compute_exact_rdists is None or not len(rows):
            return NeighborPairs(queries, rows, self.values[queries, rows].astype(np.float64))
        return NeighborPairs(queries, rows, self.compute_exact_rdists(queries, rows))


def make_native_source(X: Points) -> DistanceSource:
    """Return a source of distances under the metric of `X`, from the backend's kernels."""
    backend = X.backend

    def make_block(packed: Points, query_block: Points) -> DistanceBlock:
        def compute_exact_rdists(queries: Array, rows: Array) -> Array:
            return backend.distance.compute_paired_rdists(
                packed, rows.astype(np.int32), query_block, queries.astype(np.int32)
            )

        return DenseBlock(
            X,
            backend.distance.compute_pairwise_distances(packed, query_block, 1)[0].T,
            compute_exact_rdists,
        )

    def iter_blocks(
        queries: Points | None, query_indices: Array
    ) -> Iterator[tuple[int, int, DistanceBlock]]:
        queries = X if queries is None else queries
        packed = X.get_cached(
            Points.with_pairwise_packing, np.promote_types(X.dtype, queries.dtype)
        )
        min_block_rows = max(
            1, min(_MIN_BLOCK_QUERIES, 4 * MAX_BLOCK_ELEMENTS // (X.n_samples + X.n_features))
        )
        # Smaller blocks keep the temporary arrays of a search in the cache.
        block_divisor = max(1, 4 * MAX_BLOCK_ELEMENTS // backend.max_stored_elements)
        elements_per_row = block_divisor * (X.n_samples + X.values_per_row)
        for start, stop in iter_block_ranges(len(query_indices), elements_per_row, min_block_rows):
            if queries.is_sparse and not X.is_sparse:
                matrix = queries.take_dense_rows(query_indices[start:stop])
            else:
                matrix = take_rows(backend.xp, queries.matrix, query_indices[start:stop])
            yield start, stop, make_block(packed, packed.wrap_operand(matrix))

    return iter_blocks
