"""`NeighborSearch` and its brute-force index, against full distance matrices."""

from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import nan_euclidean_distances

from gpucluster.algorithms.distance import distance_blocks, host_metrics
from gpucluster.algorithms.neighbors import brute_force
from gpucluster.algorithms.neighbors.search import NeighborSearch
from gpucluster.backend import get_backend
from gpucluster.backend.interop import read_matrix
from gpucluster.backend.protocols.neighbors import SENTINEL
from gpucluster.data import blocks
from tests.support import reference
from tests.support.datasets import make_data


@pytest.fixture
def small_blocks(monkeypatch):
    for module in blocks, brute_force, distance_blocks, host_metrics:
        monkeypatch.setattr(module, "MAX_BLOCK_ELEMENTS", 250)
    monkeypatch.setattr(distance_blocks, "_GROUPS_PER_NEIGHBOR", 2)
    monkeypatch.setattr(host_metrics, "_STRIP_ROWS", 3)
    monkeypatch.setattr(brute_force, "_CACHED_PAIRS_PER_ROW", 0)


def make_search(X, metric="euclidean", merge_duplicates=False, **options):
    backend = get_backend(None)
    return NeighborSearch(
        backend, read_matrix(X, backend), metric, options, merge_duplicates=merge_duplicates
    )


def run_primitives(search, index, rdist, queries):
    """Return the result of each primitive of `index`, in the original row order."""
    backend = search.backend
    n = search.points.n_samples
    to_host = backend.to_host
    order = backend.to_host(index.order)
    rng = np.random.default_rng(0)
    weights = rng.integers(1, 4, n)
    values = rng.permutation(n)
    position = np.argsort(order)
    counts, device_values = map(backend.to_device, (weights[order], values[order].astype(np.int32)))
    mask = backend.to_device((values % 3 > 0)[order])
    prefix_sums = backend.to_device(
        np.cumsum(np.append(0, values[order]))[:, None] * np.array([1, -2])
    )
    results = {
        "weights": to_host(index.sum_weights_in_radius(rdist, counts, None))[position],
        "clipped_counts": to_host(index.sum_weights_in_radius(rdist, None, 3))[position],
        "components": to_host(index.connect_core_points(rdist, mask))[position],
        "minima": to_host(index.find_min_in_radius(rdist, device_values, mask))[position],
        "query_minima": to_host(index.find_min_in_radius(rdist, device_values, queries)),
        "sums": to_host(index.sum_values_in_radius(rdist, prefix_sums, queries)),
        "nearest": to_host(index.find_k_nearest(3, queries)[0]),
        "kth": to_host(index.compute_kth_rdists(5, counts, None))[position],
    }
    find_min_edges = index.create_min_edge_finder(index.compute_kth_rdists(2, None, None))
    component_labels = backend.xp.arange(n)
    component_labels = component_labels.astype(np.int32)
    tree = []
    while to_host(component_labels).any():
        first, second, _ = find_min_edges(component_labels)
        tree += np.sort([order[to_host(first)], order[to_host(second)]], axis=0).T.tolist()
        backend.primitives.union_pairs(component_labels, first, second)
    return {**results, "tree": sorted(tree)}


def assert_primitives_match_reference(search, self_distances, query_distances, radius, Y):
    """The distances and `radius` may share any order-preserving transformation."""
    queries = search.validate_operand(read_matrix(Y, search.backend))
    actual = run_primitives(search, search.brute_force_index, search.dist_to_rdist(radius), queries)
    n = len(self_distances)
    rng = np.random.default_rng(0)
    is_neighbor = self_distances <= radius
    is_query_neighbor = query_distances <= radius
    weights = rng.integers(1, 4, n)
    values = rng.permutation(n)
    mask = values % 3 > 0
    component_labels = connected_components(is_neighbor & mask & mask[:, None])[1]
    core_rdists = np.sort(self_distances, axis=1)[:, 1]
    reachability = np.maximum(self_distances, np.maximum.outer(core_rdists, core_rdists))
    forest_labels = np.arange(n)
    tree = []
    for i, j in sorted(combinations(range(n), 2), key=lambda pair: reachability[pair]):
        if forest_labels[i] != forest_labels[j]:
            forest_labels[forest_labels == forest_labels[j]] = forest_labels[i]
            tree.append([i, j])
    nearest = np.argsort(query_distances, axis=1, kind="stable")[:, :3]
    expected = {
        "weights": is_neighbor @ weights,
        "clipped_counts": np.minimum(is_neighbor.sum(axis=1), 3),
        "components": np.where(
            mask, np.unique(component_labels, return_index=True)[1][component_labels], SENTINEL
        ),
        "minima": np.where(mask, np.where(is_neighbor, values, SENTINEL).min(axis=1), values),
        "query_minima": np.where(is_query_neighbor, values, SENTINEL).min(axis=1),
        "sums": np.outer(is_query_neighbor @ values, [1, -2]),
        "nearest": np.where(np.take_along_axis(query_distances, nearest, 1) < np.inf, nearest, -1),
        "tree": sorted(tree),
    }
    for name, value in expected.items():
        assert_array_equal(actual[name], value, name)
    kth = search.backend.to_host(search.rdist_to_dist(search.backend.to_device(actual["kth"])))
    assert_allclose(
        kth, np.sort(np.repeat(self_distances, weights, axis=1), axis=1)[:, 4], 1e-9, 1e-12
    )


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "metric, kind, dtype, radius",
    [
        ("euclidean", "grid", np.float32, 1.0),
        ("manhattan", "grid", np.float64, 2.0),
        ("chebyshev", "far", np.float32, 0.7),
        ("cosine", "normal", np.float64, 0.1),
    ],
)
def test_brute_force_matches_reference_for_native_metrics(
    metric, kind, dtype, radius, convert, small_blocks
):
    X = make_data(kind, 40, 3, dtype)
    Y = make_data(kind, 9, 3)
    X[7] = 0
    self_distances, query_distances = (
        reference.compute_distances(rows, X, metric) for rows in (X, Y)
    )
    assert_primitives_match_reference(
        make_search(convert(X), metric), self_distances, query_distances, radius, convert(Y)
    )


@pytest.mark.parametrize("missing_fraction", [0, 0.5, 0.97])
def test_brute_force_matches_reference_for_precomputed_distances(missing_fraction, small_blocks):
    X = make_data("grid", 40, 3)
    Y = make_data("grid", 9, 3)
    rng = np.random.default_rng(1)
    matrices = [cdist(rows, X, "cityblock") for rows in (X, Y)]
    if missing_fraction:
        stored_indices = [
            np.nonzero(rng.random(matrix.shape) > missing_fraction) for matrix in matrices
        ]
        matrices = [
            sparse.csr_array((D[c], c), D.shape)
            for D, c in zip(matrices, stored_indices, strict=True)
        ]
        self_distances, query_distances = (np.full(D.shape, np.inf) for D in matrices)
        self_distances[stored_indices[0]] = matrices[0].data
        query_distances[stored_indices[1]] = matrices[1].data
        self_distances = np.minimum(self_distances, self_distances.T)
        np.fill_diagonal(self_distances, 0)
    else:
        self_distances, query_distances = matrices
    assert_primitives_match_reference(
        make_search(matrices[0], "precomputed"), self_distances, query_distances, 2.0, matrices[1]
    )


@pytest.mark.parametrize("single_block", [False, True])
@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis", "nan_euclidean", "callable"])
def test_brute_force_matches_reference_for_host_metrics(metric, single_block, request):
    if not single_block:
        request.getfixturevalue("small_blocks")
    X = make_data("normal", 30, 3)
    Y = make_data("normal", 9, 3)
    options = {
        "seuclidean": {"V": X.var(0, ddof=1)},
        "mahalanobis": {"VI": np.linalg.inv(np.cov(X.T))},
    }
    if metric == "nan_euclidean":
        X[::4, 0] = Y[::2, 1] = np.nan
        self_distances = nan_euclidean_distances(X)
        query_distances = nan_euclidean_distances(Y, X)
        self_distances = np.minimum(self_distances, self_distances.T)
    else:
        metric = (lambda x, y: np.abs(x - y).sum()) if metric == "callable" else metric
        self_distances, query_distances = (
            cdist(rows, X, metric, **options.get(metric, {})) for rows in (X, Y)
        )
    assert_primitives_match_reference(
        make_search(X, metric), self_distances, query_distances, 1.0, Y
    )


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "l1", "haversine"])
def test_rdist_conversion_is_monotonic_and_invertible(metric):
    search = make_search(make_data("normal", 9, 2) / 9, metric)
    distances = np.array([0, 1e-9, 0.5, 3, np.pi, 3.2, 7, 1e3, np.inf])
    rdists = search.dist_to_rdist(search.backend.to_device(distances))
    assert (np.diff(search.backend.to_host(rdists)) > 0).all()
    assert_allclose(search.backend.to_host(search.rdist_to_dist(rdists)), distances, rtol=1e-14)
    assert search.rdist_to_dist(search.dist_to_rdist(0.5)) == pytest.approx(0.5, rel=1e-15)
    assert search.dist_to_rdist(1e308) < np.inf


@pytest.mark.parametrize("d, dtype", [(1, np.float64), (3, np.float16), (20, np.float32)])
@pytest.mark.parametrize(
    "force_collisions", [False, pytest.param(True, marks=pytest.mark.cuda_path)]
)
def test_duplicate_rows_are_merged(d, dtype, force_collisions, monkeypatch):
    if force_collisions:
        from gpucluster.backend.cuda.primitives import duplicates

        hashes = duplicates._hash_rows
        monkeypatch.setattr(duplicates, "_hash_rows", lambda *args: hashes(*args) >> 61)
    X = make_data("normal", 30, d, dtype)[np.random.default_rng(0).integers(0, 30, 900)]
    search = make_search(X, merge_duplicates=True)
    first_indices, inverse, counts = map(search.backend.to_host, search.unique)
    assert_array_equal(first_indices, np.sort(np.unique(X, axis=0, return_index=True)[1]))
    assert_array_equal(X[first_indices][inverse], X)
    assert_array_equal(counts, np.bincount(inverse))


def test_distinct_rows_and_cosine_zero_rows_are_not_merged():
    assert make_search(make_data("normal", 900, 2), merge_duplicates=True).unique is None
    X = np.repeat([[1.0, 2.0], [0.0, 0.0]], 50, axis=0)
    assert make_search(X, "cosine", merge_duplicates=True).points.n_samples == 51


@pytest.mark.parametrize(
    "metric, kind, d, radius",
    [("euclidean", "grid", 3, 1.0), ("cosine", "normal", 20, 0.6), ("haversine", "normal", 2, 0.1)],
)
def test_brute_force_matches_tree(metric, kind, d, radius):
    search = make_search(make_data(kind, 150, d, np.float32) / 4, metric)
    queries = search.validate_operand(read_matrix(make_data(kind, 30, d) / 4, search.backend))
    rdist = search.dist_to_rdist(radius / 2)
    tree_results, brute_force_results = (
        run_primitives(search, index, rdist, queries)
        for index in (search.index, search.brute_force_index)
    )
    assert type(search.index) is not type(search.brute_force_index)
    for name, value in tree_results.items():
        assert_array_equal(brute_force_results[name], value, name)
