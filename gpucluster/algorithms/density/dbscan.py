"""DBSCAN (Ester et al., 1996) without stored neighbor lists."""

import math

import numpy as np

from ...backend.matrix import Array, scatter_add
from ...backend.points import Points
from ...backend.protocols.neighbors import SENTINEL
from ...data.labels import read_codes
from ..neighbors.search import NeighborSearch
from ..progress import track_progress


def compute_dbscan_labels(
    neighbor_search: NeighborSearch,
    eps: float,
    min_samples: int,
    weights: np.ndarray | None,
    verbose: int,
) -> tuple[Array, Array]:
    """Return the int64 labels and the mask of core rows."""
    xp = neighbor_search.backend.xp
    n_samples = neighbor_search.points.n_samples
    index = neighbor_search.index
    max_rdist = neighbor_search.dist_to_rdist(eps)
    order = index.order
    fixed_point_weights, core_threshold = _to_fixed_point_weights(
        neighbor_search, weights, min_samples
    )
    fixed_point_weights = None if fixed_point_weights is None else fixed_point_weights[order]
    self_weights = 1 if fixed_point_weights is None else fixed_point_weights
    can_stop_early = weights is None or weights.min() >= 0
    with track_progress(verbose, "DBSCAN", 3 * n_samples, "row") as on_progress:
        stop_count = core_threshold if can_stop_early else None
        totals = index.sum_weights_in_radius(
            max_rdist, fixed_point_weights, stop_count, on_progress
        )
        if neighbor_search.zero_row_mask is not None and eps < 1:
            totals = xp.where(neighbor_search.zero_row_mask[order], self_weights, totals)
        core_mask = totals >= core_threshold
        roots = index.connect_core_points(max_rdist, core_mask, on_progress)
        # Only without sample weights does a total show that a row has no neighbor.
        border_candidates = ~core_mask & (totals > self_weights) if weights is None else ~core_mask
        roots = index.find_min_in_radius(max_rdist, roots, border_candidates, on_progress)
    del totals
    # Adjacent positions mostly share a root, so only the scatter to row order misses the cache.
    # A code is `2 * label + 2`, plus 1 for a core row.
    first_indices = xp.sort(order.take(xp.flatnonzero(roots == order)))
    root_codes = xp.zeros(n_samples + 1, np.uint32)
    codes = xp.empty(n_samples, np.uint32)
    root_codes[first_indices] = xp.arange(2, 2 * len(first_indices) + 2, 2, dtype=np.uint32)
    codes[order] = root_codes.take(xp.minimum(roots, n_samples, out=roots)) | core_mask
    codes = neighbor_search.expand_duplicates(codes)
    labels = codes.astype(np.int64)
    labels >>= 1
    labels -= 1
    return labels, (codes.astype(np.uint8) & 1).view(bool)


def _find_first_core_indices(
    points: Points,
    index_type: type,
    order: Array,
    neighbor_search: NeighborSearch,
    labels: Array,
    cores: Array,
) -> Array:
    """For each position of `order`, return the first core row of its cluster.

    Caching this instead of the label lets each prediction read the current `labels`.
    """
    backend = points.backend
    indices = cores.astype(np.int32)
    if len(cores):
        clusters = read_codes(labels[cores], backend)
        indices = indices[backend.to_device(clusters.first_indices)][clusters.codes]
    if neighbor_search.is_precomputed:
        core_indices = indices
        indices = backend.xp.full(len(labels), SENTINEL, np.int32)
        indices[cores] = core_indices
    if neighbor_search.unique is not None:
        indices = indices[neighbor_search.unique.indices]
    return indices[order]


def predict_dbscan_labels(
    neighbor_search: NeighborSearch, labels: Array, cores: Array, eps: float, queries: Points
) -> Array:
    """Return each query's lowest label among the `cores` within `eps`, or -1.

    `neighbor_search` indexes the core rows; with precomputed distances, all fitted rows.
    """
    xp = neighbor_search.backend.xp
    index = neighbor_search.select_index(queries)
    first_core_indices = neighbor_search.points.get_cached(
        _find_first_core_indices,
        type(index),
        order=index.order,
        neighbor_search=neighbor_search,
        labels=labels,
        cores=cores,
    )
    min_core_indices = index.find_min_in_radius(
        neighbor_search.dist_to_rdist(eps), first_core_indices, queries
    )
    has_core_neighbor = min_core_indices != SENTINEL
    core_labels = labels[xp.where(has_core_neighbor, min_core_indices, 0)]
    return xp.where(has_core_neighbor, core_labels, -1).astype(np.int64, copy=False)


def _to_fixed_point_weights(
    neighbor_search: NeighborSearch, weights: np.ndarray | None, min_samples: int
) -> tuple[Array | None, int]:
    """Convert each unique row's weight and `min_samples` to fixed point.

    Fixed-point sums do not depend on the summation order. Both values are rounded in favor of
    reaching `min_samples`, so that three weights of 1/3 add up to 1.
    """
    if weights is None:
        counts = None if neighbor_search.unique is None else neighbor_search.unique.counts
        return counts, min(min_samples, neighbor_search.n_samples + 1)
    weights = np.ldexp(weights, -34)
    scaled_min_samples = math.ldexp(min_samples, -34)  # so that no total overflows
    # Clip each weight to `min_samples + 2 * abs(sum of negative weights)`. A larger weight cannot
    # change a core-point decision, and would reduce the fixed-point precision of the other weights.
    weights = np.minimum(weights, scaled_min_samples - 2 * weights[weights < 0].sum())
    weights = np.maximum(weights, -weights[weights > 0].sum())
    bits = 61 - math.frexp(np.abs(weights).sum() + scaled_min_samples)[1]
    fixed_point_weights = neighbor_search.backend.to_device(
        np.ceil(np.ldexp(weights, bits)).astype(np.int64)
    )
    core_threshold = math.ceil(math.ldexp(scaled_min_samples, bits))
    if neighbor_search.unique is not None:
        row_weights = fixed_point_weights
        xp = neighbor_search.backend.xp
        fixed_point_weights = xp.zeros(neighbor_search.points.n_samples, np.int64)
        scatter_add(xp, fixed_point_weights, neighbor_search.unique.inverse, row_weights)
    return fixed_point_weights, core_threshold - (core_threshold >> 52)
