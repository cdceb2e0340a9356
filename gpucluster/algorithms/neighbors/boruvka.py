"""The exact minimum spanning tree, by Boruvka's algorithm."""

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array
from ...backend.progress import ProgressCallback, ignore_progress
from ...backend.protocols.neighbors import Edges, NeighborIndex
from .search import NeighborSearch


def run_boruvka(
    backend: Backend, index: NeighborIndex, core_rdists: Array | None, on_progress: ProgressCallback
) -> Edges:
    """Return the `n_samples - 1` edges between positions, unordered. `on_progress` counts them."""
    xp = backend.xp
    n_samples = len(index.order)
    tree = Edges(
        xp.empty(n_samples - 1, np.int32),
        xp.empty(n_samples - 1, np.int32),
        xp.empty(n_samples - 1),
    )
    if n_samples == 1:
        return tree
    component_labels = xp.arange(n_samples, dtype=np.int32)
    find_min_edges = index.create_min_edge_finder(core_rdists)
    edge_count = 0
    while edge_count < n_samples - 1:
        edges = find_min_edges(component_labels)  # totally ordered, so they form no cycle
        start = edge_count
        edge_count += len(edges.rdists)
        for column, values in zip(tree, edges, strict=True):
            column[start:edge_count] = values
        backend.primitives.union_pairs(component_labels, edges.first, edges.second)
        on_progress(edge_count - start)
    return tree


def build_spanning_tree(
    neighbor_search: NeighborSearch,
    core_rdists: Array | None = None,
    alpha: float = 1.0,
    on_progress: ProgressCallback = ignore_progress,
) -> Edges:
    """Return the edges between all rows on the host, sorted, with distances as `rdists`.

    An edge's length is the maximum of `distance / alpha` and the core distances of its endpoints.
    `core_rdists` is indexed by position. The order of equal edges depends on the device.
    """
    backend = neighbor_search.backend
    xp = backend.xp
    order = neighbor_search.index.order
    if core_rdists is None or alpha == 1:
        edges = run_boruvka(backend, neighbor_search.index, core_rdists, on_progress)
        lengths = neighbor_search.rdist_to_dist(edges.rdists) / alpha
    else:
        edges, lengths = _run_boruvka_with_alpha(neighbor_search, core_rdists, alpha, on_progress)
    unique = neighbor_search.unique
    row_indices = order if unique is None else unique.indices.astype(np.int32).take(order)
    tree = Edges(row_indices.take(edges.first), row_indices.take(edges.second), lengths)
    if neighbor_search.unique is not None:
        duplicate_edges = _make_duplicate_edges(
            neighbor_search, neighbor_search.unique.indices, core_rdists
        )
        tree = Edges(*map(xp.concatenate, zip(tree, duplicate_edges, strict=True)))
    return sort_edges_to_host(backend, *tree)


def sort_edges_to_host(backend: Backend, first: Array, second: Array, lengths: Array) -> Edges:
    """Sort by `lengths`. The sort is stable."""
    order, lengths = backend.primitives.sort_with_indices(lengths)
    return Edges(*map(backend.to_host, (first.take(order), second.take(order), lengths)))


def _run_boruvka_with_alpha(
    neighbor_search: NeighborSearch, core_rdists: Array, alpha: float, on_progress: ProgressCallback
) -> tuple[Edges, Array]:
    """Multiply the core distances by `alpha` instead of dividing distances: the tree is equal."""
    xp = neighbor_search.backend.xp
    core_distances = neighbor_search.rdist_to_dist(core_rdists)
    with np.errstate(over="ignore"):
        scaled_core_rdists = neighbor_search.dist_to_rdist(core_distances * alpha)
    if bool(((scaled_core_rdists == np.inf) & (core_distances < np.inf)).any()):
        raise ValueError(f"alpha={alpha:g} is too large: the core distances times alpha overflow.")
    edges = run_boruvka(
        neighbor_search.backend, neighbor_search.index, scaled_core_rdists, on_progress
    )
    # Multiplying and then dividing by `alpha` would round a core distance.
    exceeds_core = edges.rdists > xp.maximum(
        scaled_core_rdists.take(edges.first), scaled_core_rdists.take(edges.second)
    )
    scaled_distances = xp.where(
        exceeds_core, neighbor_search.rdist_to_dist(edges.rdists) / alpha, 0.0
    )
    return edges, xp.maximum(
        scaled_distances,
        xp.maximum(core_distances.take(edges.first), core_distances.take(edges.second)),
    )


def _make_duplicate_edges(
    neighbor_search: NeighborSearch, first_indices: Array, core_rdists: Array | None
) -> Edges:
    """Connect each duplicate to its first occurrence; none of its other edges is shorter."""
    xp = neighbor_search.backend.xp
    originals = neighbor_search.expand_duplicates(first_indices)
    duplicates = xp.flatnonzero(originals != xp.arange(neighbor_search.n_samples))
    core_distances = xp.zeros(neighbor_search.points.n_samples)
    if core_rdists is not None:
        core_distances[neighbor_search.index.order] = neighbor_search.rdist_to_dist(core_rdists)
    lengths = neighbor_search.expand_duplicates(core_distances).take(duplicates)
    return Edges(originals.take(duplicates).astype(np.int32), duplicates.astype(np.int32), lengths)
