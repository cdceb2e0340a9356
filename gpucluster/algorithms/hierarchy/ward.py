"""Ward's linkage, from centroids and sizes."""

import functools

import numpy as np

from ...backend import Backend, get_backend
from ...backend.host.centroid_chain import merge_by_chain
from ...backend.host.ward_matrix import compute_merges_from_costs
from ...backend.matrix import Array, upcast_half
from ...backend.metric import EUCLIDEAN, Metric
from ...backend.points import Points
from ...backend.progress import ProgressCallback, ignore_progress
from ...backend.protocols.hierarchy import Merges, NearestClusters, WardClusters, WardLinkage
from ...data.duplicates import UniqueRows
from .reciprocal import merge_in_rounds, prepend_duplicate_merges

_MAX_ROWS_FOR_COST_MATRIX = 128
_MIN_FEATURES_PER_ROW = 4
"""With few rows and many features, one all-pairs matrix is faster than updating centroids."""


def compute_ward_merges(
    backend: Backend, matrix: Array, on_progress: ProgressCallback = ignore_progress
) -> Merges:
    """Return the merges of dense rows, with SciPy's heights. `on_progress` counts merges."""
    xp = backend.xp
    X = Points(backend, matrix, Metric(EUCLIDEAN))
    scale = X.scale
    unique_rows = None
    if 1 < X.n_samples <= min(_MAX_ROWS_FOR_COST_MATRIX, X.n_features // _MIN_FEATURES_PER_ROW):
        merges = Merges(*map(backend.to_device, compute_merges_from_costs(_compute_cost_matrix(X))))
        on_progress(X.n_samples - 1)
    else:
        if unique_rows := _find_unique_rows(backend, matrix):
            X = X.take_rows(unique_rows.indices)
            on_progress(len(matrix) - X.n_samples)
        linkage = backend.hierarchy.create_ward_linkage(
            X, None if unique_rows is None else unique_rows.counts
        )
        run_on_host = functools.partial(_run_on_host, X, linkage, on_progress)
        merges = merge_in_rounds(
            backend, X.n_samples, linkage, on_progress, run_sequentially=run_on_host
        )
    with np.errstate(over="ignore"):
        merges = merges._replace(heights=xp.sqrt(merges.heights) / scale)
    return merges if unique_rows is None else prepend_duplicate_merges(xp, unique_rows, merges)


def _run_on_host(
    X: Points,
    linkage: WardLinkage,
    on_progress: ProgressCallback,
    nearest: NearestClusters,
    query_ids: Array,
    active_ids: Array,
    merges: Merges,
) -> bool:
    """Implements `SequentialRounds` for both backends."""
    backend = X.backend
    host = get_backend("cpu")
    to_host = X.backend.to_host
    rows = Points(host, host.to_device(upcast_half(to_host(X.matrix))), X.metric)
    rows.statistics.scale = X.scale
    clusters = linkage.centroids
    centroids = WardClusters.from_offsets(to_host(clusters.offsets), to_host(clusters.sizes))
    host_nearest = NearestClusters(*map(to_host, nearest))
    host_merges = Merges(*map(to_host, merges))
    ids = to_host(query_ids), to_host(active_ids)
    if not merge_by_chain(rows, centroids, host_nearest, *ids, host_merges, on_progress):
        return False
    for column, values in zip(merges, host_merges, strict=True):
        column[:] = backend.to_device(values)
    return True


def _compute_cost_matrix(X: Points) -> np.ndarray:
    """The result is bitwise identical on every device, unlike `compute_pairwise_distances`."""
    backend = X.backend
    rows = np.arange(X.n_samples, dtype=np.int32)
    costs = np.zeros((X.n_samples, X.n_samples))
    others = (rows + rows[1 : X.n_samples // 2 + 1, None]) % X.n_samples
    rdists = [
        backend.distance.compute_assigned_rdists(X, X, backend.to_device(indices))
        for indices in others
    ]
    costs[rows, others] = costs[others, rows] = backend.to_host(backend.xp.stack(rdists))
    return costs


def _find_unique_rows(backend: Backend, matrix: Array) -> UniqueRows | None:
    """Check all rows, not a sample: no bound separates duplicates, so they take quadratic time."""
    xp = backend.xp
    words = matrix.view(f"i{matrix.itemsize}")
    negative_zero = words.dtype.type(np.iinfo(words.dtype).min)
    if bool(words.min() == negative_zero):
        words = xp.where(words == negative_zero, words.dtype.type(0), words)
    unique_rows = UniqueRows.from_first_duplicates(
        xp, backend.primitives.find_first_duplicates(words)
    )
    return unique_rows if len(unique_rows.indices) < len(matrix) else None
