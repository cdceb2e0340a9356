"""Greedy non-maximum suppression: a row is kept unless an earlier kept row is within a radius."""

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array
from ...backend.protocols.neighbors import SENTINEL
from ..distance.distance_blocks import make_native_source
from ..neighbors.knn import to_row_order
from ..neighbors.search import NeighborSearch

_MAX_ROWS_FOR_SEQUENTIAL = 512


def suppress_near_duplicates(backend: Backend, rows: Array, radius: float) -> Array:
    """Return the kept rows in their original order.

    Rows that are first in their neighborhood are kept in parallel rounds. On a chain of rows a
    round decides few, so the remainder is split recursively: the rows kept in the first half
    suppress rows of the second.
    """
    xp = backend.xp
    remaining = backend.xp.arange(len(rows))
    kept = []
    previous_count = 2 * len(rows)
    while _MAX_ROWS_FOR_SEQUENTIAL < len(remaining) <= previous_count // 2:
        is_first = _find_first_in_radius(_make_subset_search(backend, rows, remaining), radius)
        previous_count = len(remaining)
        kept.append(remaining[xp.flatnonzero(is_first)])
        remaining = _select_outside_radius(
            backend, rows, remaining[xp.flatnonzero(~is_first)], kept[-1], radius
        )
    indices = xp.concatenate([*kept, _suppress_recursively(backend, rows, remaining, radius)])
    return rows.take(indices[xp.argsort(indices)], axis=0)


def _make_subset_search(backend: Backend, rows: Array, indices: Array) -> NeighborSearch:
    return NeighborSearch(backend, rows.take(indices, axis=0), merge_duplicates=False)


def _select_outside_radius(
    backend: Backend, rows: Array, query_indices: Array, kept: Array, radius: float
) -> Array:
    if not len(query_indices):
        return query_indices
    kept_search = _make_subset_search(backend, rows, kept)
    zeros = backend.xp.zeros(len(kept), np.int32)
    queries = kept_search.validate_operand(rows.take(query_indices, axis=0))
    min_values = kept_search.select_index(queries).find_min_in_radius(
        kept_search.dist_to_rdist(radius), zeros, queries
    )
    return query_indices[backend.xp.flatnonzero(min_values == SENTINEL)]


def _suppress_recursively(backend: Backend, rows: Array, remaining: Array, radius: float) -> Array:
    if len(remaining) <= _MAX_ROWS_FOR_SEQUENTIAL:
        if len(remaining) <= 1:
            return remaining
        subset_search = _make_subset_search(backend, rows, remaining)
        return remaining[_suppress_sequentially(subset_search, radius)]
    kept = _suppress_recursively(backend, rows, remaining[: len(remaining) // 2], radius)
    second_half = _select_outside_radius(
        backend, rows, remaining[len(remaining) // 2 :], kept, radius
    )
    return backend.xp.concatenate([kept, _suppress_recursively(backend, rows, second_half, radius)])


def _find_first_in_radius(neighbor_search: NeighborSearch, radius: float) -> Array:
    index = neighbor_search.index
    query_mask = neighbor_search.backend.xp.ones(neighbor_search.n_samples, bool)
    min_indices = index.find_min_in_radius(
        neighbor_search.dist_to_rdist(radius), index.order, query_mask
    )
    return to_row_order(index, min_indices == index.order)


def _suppress_sequentially(neighbor_search: NeighborSearch, radius: float) -> Array:
    """Find the close pairs on the device, and run the sequential selection on the host."""
    backend = neighbor_search.backend
    is_outside_radius = np.ones((neighbor_search.n_samples, neighbor_search.n_samples), bool)
    source = make_native_source(neighbor_search.points)
    for start, _, block in source(None, backend.xp.arange(neighbor_search.n_samples)):
        first, second = map(
            backend.to_host, block.find_in_radius(neighbor_search.dist_to_rdist(radius))
        )
        is_outside_radius[first + start, second] = False
    np.fill_diagonal(is_outside_radius, True)
    kept = np.ones(neighbor_search.n_samples, bool)
    for row in range(neighbor_search.n_samples):
        if kept[row]:
            kept &= is_outside_radius[row]
    return backend.to_device(np.flatnonzero(kept))
