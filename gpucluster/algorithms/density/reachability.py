"""Mutual reachability: `max(core distance of a, core distance of b, distance(a, b) / alpha)`."""

import warnings

import numpy as np

from ...backend.matrix import Array
from ...backend.points import Points
from ...backend.progress import ProgressCallback, ignore_progress
from ...backend.protocols.neighbors import Edges, NeighborIndex
from ..neighbors.boruvka import build_spanning_tree
from ..neighbors.search import NeighborSearch
from ..progress import track_progress

# Up to this total number of neighbors, one k-NN search is faster than two searches.
_MAX_NEIGHBORS_FOR_SINGLE_SEARCH = 2**14


def _compute_core_rdists(
    neighbor_search: NeighborSearch,
    index: NeighborIndex,
    min_samples: int,
    queries: Points | None,
    on_progress: ProgressCallback = ignore_progress,
) -> Array:
    unique = neighbor_search.unique
    counts = None if unique is None else unique.counts.take(index.order)
    return index.compute_kth_rdists(min_samples, counts, queries, on_progress)


def build_reachability_tree(
    neighbor_search: NeighborSearch,
    min_samples: int,
    alpha: float,
    max_distance: float,
    verbose: int,
) -> Edges:
    """Return the edges of `build_spanning_tree`.

    A positive `max_distance` replaces infinite edge lengths.
    """
    n_samples = neighbor_search.points.n_samples
    core_rdists = None
    if min_samples > 1:  # otherwise the core distance is 0, even for a zero row under cosine
        with track_progress(verbose, "Core distances", n_samples, "row") as on_progress:
            core_rdists = _compute_core_rdists(
                neighbor_search, neighbor_search.index, min_samples, None, on_progress
            )
    with track_progress(verbose, "Spanning tree", n_samples - 1, "edge") as on_progress:
        tree = build_spanning_tree(neighbor_search, core_rdists, alpha, on_progress)
    lengths = tree.rdists
    # A precomputed -0.0 has no valid density.
    lengths[: lengths.searchsorted(0.0, side="right")] = 0.0
    finite_count = int(lengths.searchsorted(np.inf))
    if max_distance:
        # Below the longest finite edge, the result would depend on the choice of infinite edges.
        lengths[finite_count:] = lengths[:finite_count].max(initial=max_distance)
    elif finite_count < len(lengths):
        warnings.warn(
            "The minimum spanning tree contains edge weights of infinity. The rows form "
            f"{len(lengths) - finite_count + 1:,} components with no finite edge between them: "
            "distances are missing, or rows have fewer than "
            f"min_samples={min_samples} neighbors.",
            stacklevel=2,
        )
    return tree


def find_nearest_reachability(
    neighbor_search: NeighborSearch, queries: Points, min_samples: int, alpha: float
) -> tuple[Array, Array]:
    """Return each query's nearest row, and their reachability without that row's core distance.

    `queries` must come from `validate_operand`. A query with no known distance gets an arbitrary
    row and an infinite reachability.
    """
    xp = neighbor_search.backend.xp
    index = neighbor_search.select_index(queries)
    uses_single_search = (
        neighbor_search.unique is None
        and queries.n_samples * min_samples <= _MAX_NEIGHBORS_FOR_SINGLE_SEARCH
    )
    neighbors, rdists = index.find_k_nearest(min_samples if uses_single_search else 1, queries)
    nearest = neighbors[:, 0].copy()
    with np.errstate(over="ignore"):
        reachability = neighbor_search.rdist_to_dist(rdists[:, 0].copy()) / alpha
    if min_samples > 1:
        core_rdists = (
            rdists[:, -1].copy()
            if uses_single_search
            else _compute_core_rdists(neighbor_search, index, min_samples, queries)
        )
        reachability = xp.maximum(reachability, neighbor_search.rdist_to_dist(core_rdists))
    if neighbor_search.unique is not None:
        nearest = neighbor_search.unique.indices.take(nearest)
    return nearest, reachability
