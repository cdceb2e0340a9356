"""Assertions on the merges of average and complete linkage."""

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist, squareform

from gpucluster.algorithms.hierarchy import knn_linkage, linkage_matrix, pairwise_linkage
from gpucluster.backend import get_backend
from gpucluster.backend.interop import read_matrix


def reduce_linkage_thresholds(monkeypatch):
    """Make 100 rows use k-NN lists, several stages and many blocks."""
    monkeypatch.setattr(pairwise_linkage, "MAX_ROWS_FOR_DIRECT_MATRIX", 2)
    monkeypatch.setattr(pairwise_linkage, "MAX_STAGE_CLUSTERS", 21)
    monkeypatch.setattr(knn_linkage, "KNN_LIST_LENGTH", 6)
    monkeypatch.setattr(linkage_matrix, "STRIP_ROWS", 37)
    monkeypatch.setattr(type(get_backend(None)), "max_stored_elements", 37 * 53)


def compute_linkage_merges(X, method, metric="euclidean", device=None, **options):
    backend = get_backend(device)
    progress_updates = []
    matrix = read_matrix(X, backend)
    merges = pairwise_linkage.compute_pairwise_merges(
        backend, matrix, method, metric, options, progress_updates.append
    )
    assert sum(progress_updates) == X.shape[0] - 1
    return [backend.to_host(part) for part in merges]


def to_scipy_linkage(first, second, heights):
    """Also assert that no merge precedes its children or has a smaller height."""
    n = len(heights) + 1
    order = np.argsort(heights, kind="stable")
    node_ids = n + np.argsort(order)
    parents = list(range(2 * n - 1))
    Z = np.empty((n - 1, 4))
    sizes = np.ones(2 * n - 1)

    def find_root(node):
        while parents[node] != node:
            parents[node] = node = parents[parents[node]]
        return node

    for a, b, height, node_id in zip(first, second, heights, node_ids, strict=True):
        a, b = sorted((find_root(a), find_root(b)))
        assert a < b < node_id
        parents[a] = parents[b] = node_id
        sizes[node_id] = sizes[a] + sizes[b]
        Z[node_id - n] = a, b, height, sizes[node_id]
    return Z


def assert_merges_match_scipy(merges, distances, method):
    actual = to_scipy_linkage(*merges)
    expected = hierarchy.linkage(distances, method)
    np.testing.assert_array_equal(actual[:, [0, 1, 3]], expected[:, [0, 1, 3]])
    np.testing.assert_allclose(actual[:, 2], expected[:, 2], rtol=1e-9)


def assert_linkage_merges_are_greedy(merges, distances, method):
    """Each merge joins a closest pair at its linkage distance, however ties were broken."""
    n = len(merges[0]) + 1
    table = np.full((2 * n - 1, 2 * n - 1), np.nan)
    sizes = np.ones(2 * n - 1)
    table[:n, :n] = squareform(distances, checks=False) + np.diag(np.full(n, np.nan))
    for node_id, (a, b, height, size) in enumerate(to_scipy_linkage(*merges), n):
        a = int(a)
        b = int(b)
        np.testing.assert_allclose([table[a, b], np.nanmin(table)], height, rtol=1e-9, atol=1e-15)
        mean = (sizes[a] * table[a] + sizes[b] * table[b]) / size
        table[node_id] = table[:, node_id] = (
            mean if method == "average" else np.maximum(table[a], table[b])
        )
        table[[a, b]] = table[:, [a, b]] = np.nan
        sizes[node_id] = size


def make_normal_rows(n, d, seed=0):
    return np.random.default_rng(seed).standard_normal((n, d))


TIED_DATASETS = {
    "grid": np.indices((10, 10)).reshape(2, -1).T,
    "simplex": np.eye(60),
    "twins": np.tile(make_normal_rows(45, 2), (2, 1)),
    "repeated-rows": make_normal_rows(70, 2)[
        (70 * np.random.default_rng(0).random(200) ** 4).astype(int)
    ],
    "star": np.vstack([np.zeros(50), np.diag(1 + np.arange(50) / 50)]),
}


def assert_linkage_matches_scipy(method, n):
    X = make_normal_rows(n, 3)
    assert_merges_match_scipy(compute_linkage_merges(X, method), pdist(X), method)


def assert_linkage_valid_with_ties(method, name):
    X = np.random.default_rng(0).permutation(TIED_DATASETS[name].astype(np.float64))
    assert_linkage_merges_are_greedy(compute_linkage_merges(X, method), pdist(X), method)
