"""The checks of neighbor searches and of the hierarchies that are built on them."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ..algorithms.density.dbscan import compute_dbscan_labels, predict_dbscan_labels
from ..algorithms.density.mean_shift import compute_mean_kth_distance, shift_seeds
from ..algorithms.hierarchy.pairwise_linkage import (
    MAX_ROWS_FOR_DIRECT_MATRIX,
    compute_pairwise_merges,
)
from ..algorithms.hierarchy.ward import compute_ward_merges
from ..algorithms.neighbors.boruvka import build_spanning_tree
from ..algorithms.neighbors.knn import compute_kth_rdists, find_nearest_rows
from ..algorithms.neighbors.search import NeighborSearch
from ..backend import Backend
from ..backend.protocols.hierarchy import Merges
from .reference import (
    ALL_FORMATS,
    HIGH_DIMENSIONAL,
    LOW_DIMENSIONAL,
    LOW_DIMENSIONAL_FLOAT64,
    SPARSE,
    RowFormat,
    compare_values,
    compute_distances,
    label_mismatches,
    make_stall_guard,
)

_MIN_SAMPLES = 5
_EXACT_TOLERANCE = 1e-9  # searches and merge heights are float64 for any input


def _make_searched_rows(row_format: RowFormat) -> np.ndarray:
    """The upper levels of a tree, which have kernels of their own, begin at 1,025 rows."""
    return row_format.make_rows(1100 if row_format is LOW_DIMENSIONAL else 150)


def check_neighbors(backend: Backend) -> None:
    for row_format in ALL_FORMATS:
        with label_mismatches(row_format):
            _check_neighbors(backend, row_format)


def _check_neighbors(backend: Backend, row_format: RowFormat) -> None:
    X = _make_searched_rows(row_format)
    queries = row_format.make_rows(40, seed=1)
    distances = compute_distances(X, X)
    query_distances = compute_distances(queries, X)
    matrix = row_format.upload_rows(X, backend)
    query_matrix = row_format.upload_rows(queries, backend)

    lengths, indices = find_nearest_rows(backend, query_matrix, matrix, _MIN_SAMPLES)
    compare_values("nearest neighbors", indices, np.argsort(query_distances)[:, :_MIN_SAMPLES])
    expected = np.sort(query_distances)[:, :_MIN_SAMPLES]
    compare_values("neighbor distances", lengths, expected, _EXACT_TOLERANCE)

    neighbor_search = NeighborSearch(backend, matrix)
    core_distances = np.sort(distances)[:, _MIN_SAMPLES - 1]
    actual = neighbor_search.rdist_to_dist(compute_kth_rdists(neighbor_search, _MIN_SAMPLES))
    compare_values("core distances", actual, core_distances, _EXACT_TOLERANCE)

    eps = float(np.median(core_distances)) * (1 + 1e-6)  # no distance is within rounding of it
    is_core = core_distances <= eps
    core_labels = connected_components(distances[is_core][:, is_core] <= eps)[1]
    labels, core_mask = compute_dbscan_labels(neighbor_search, eps, _MIN_SAMPLES, None, 0)
    compare_values("DBSCAN core rows", core_mask, is_core)
    compare_values("DBSCAN labels", labels, _label_rows(distances[:, is_core] <= eps, core_labels))
    core_search = NeighborSearch(backend, row_format.upload_rows(X[is_core], backend))
    core_indices = backend.to_device(np.flatnonzero(is_core))
    actual = predict_dbscan_labels(
        core_search, labels, core_indices, eps, core_search.validate_operand(query_matrix)
    )
    expected = _label_rows(query_distances[:, is_core] <= eps, core_labels)
    compare_values("DBSCAN predictions", actual, expected)

    if not row_format.is_sparse:
        bandwidth = compute_mean_kth_distance(neighbor_search, (_MIN_SAMPLES + 0.5) / len(X), 0)
        compare_values("bandwidth", bandwidth, core_distances.mean(), _EXACT_TOLERANCE)
        is_inside = query_distances <= 2 * eps
        is_inside = is_inside[is_inside.any(axis=1)]
        expected = is_inside @ X / is_inside.sum(axis=1, keepdims=True)
        actual = shift_seeds(neighbor_search, query_matrix, 2 * eps, 0, 0).centers
        compare_values("mean shift step", actual, expected, atol=_EXACT_TOLERANCE)


def _label_rows(is_near_core: np.ndarray, core_labels: np.ndarray) -> np.ndarray:
    lowest_labels = np.where(is_near_core, core_labels, len(core_labels)).min(axis=1)
    return np.where(is_near_core.any(axis=1), lowest_labels, -1)


def check_spanning_tree(backend: Backend) -> None:
    """HDBSCAN's tree under mutual reachability, which is single linkage of that matrix."""
    for row_format in ALL_FORMATS:
        X = _make_searched_rows(row_format)
        distances = compute_distances(X, X)
        core_distances = np.sort(distances)[:, _MIN_SAMPLES - 1]
        reachability = np.maximum(distances, np.maximum.outer(core_distances, core_distances))
        with label_mismatches(row_format):
            neighbor_search = NeighborSearch(backend, row_format.upload_rows(X, backend))
            core_rdists = neighbor_search.index.compute_kth_rdists(_MIN_SAMPLES, None, None)
            edges = build_spanning_tree(
                neighbor_search, core_rdists, on_progress=make_stall_guard()
            )
            _compare_merges(Merges(*edges), reachability[np.triu_indices(len(X), 1)], "single")
            expected = reachability[edges.first, edges.second]
            compare_values("edge lengths", edges.rdists, expected, _EXACT_TOLERANCE)


def check_ward(backend: Backend) -> None:
    # With fewer float32 rows, a GPU would scan all clusters and never search its tree.
    for row_format, row_count in (
        (LOW_DIMENSIONAL, 3400),
        (LOW_DIMENSIONAL_FLOAT64, 150),
        (HIGH_DIMENSIONAL, 960),
    ):
        X = row_format.make_rows(row_count)
        with label_mismatches(row_format):
            merges = compute_ward_merges(
                backend, row_format.upload_rows(X, backend), make_stall_guard()
            )
            _compare_merges(Merges(*map(backend.to_host, merges)), X, "ward")


def check_linkage(backend: Backend) -> None:
    for row_format, row_count, method in (
        (LOW_DIMENSIONAL, MAX_ROWS_FOR_DIRECT_MATRIX + 1, "average"),
        (LOW_DIMENSIONAL_FLOAT64, 100, "complete"),
        (HIGH_DIMENSIONAL, 100, "complete"),
        (SPARSE, 100, "average"),
    ):
        X = row_format.make_rows(row_count)
        matrix = row_format.upload_rows(X, backend)
        with label_mismatches(row_format):
            merges = compute_pairwise_merges(
                backend, matrix, method, "euclidean", None, make_stall_guard()
            )
            _compare_merges(Merges(*map(backend.to_host, merges)), X, method)


def _compare_merges(merges: Merges, data: np.ndarray, method: str) -> None:
    """`data` holds the rows, or their condensed distances."""
    from scipy.cluster.hierarchy import linkage  # slow to import, and needed on first use only

    expected = linkage(data, method)[:, 2]
    compare_values(f"{method} linkage heights", np.sort(merges.heights), expected, _EXACT_TOLERANCE)
    shape = (len(expected) + 1,) * 2
    graph = sparse.coo_array((np.ones(len(expected)), (merges.first, merges.second)), shape)
    compare_values(f"{method} linkage components", connected_components(graph, False)[0], 1)
