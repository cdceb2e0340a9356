"""The tree's neighbor primitives against the full matrix of exact reduced distances."""

import numpy as np
import pytest
from scipy import sparse

from gpucluster.backend.devices import get_backend
from gpucluster.backend.points import Points
from gpucluster.backend.protocols.neighbors import SENTINEL
from tests.support import reference
from tests.support.datasets import DATA_KINDS
from tests.support.neighbors import (
    F32,
    F64,
    MINKOWSKI_ORDERS,
    SEARCH_ASSERTIONS,
    SMALL_SEARCH_CASES,
    SearchProblem,
    assert_first_occurrences_match_numpy,
    compute_component_minima,
    compute_exact_rdists,
    format_case_id,
    make_points,
    make_search_rows,
)

pytestmark = pytest.mark.kernels

METRICS = "euclidean", "cosine", "manhattan", "chebyshev", "haversine", *MINKOWSKI_ORDERS


LARGE_CASES = [
    *(
        ("euclidean", kind, 400, d, (F32, F64)[(i + j) % 2])
        for i, kind in enumerate([*DATA_KINDS, "clamped", "flat"])
        for j, d in enumerate([2, 9, 27, 130])
    ),
    ("euclidean", "timestamps", 600, 1, F64),
    ("euclidean", "flat", 260, 1100, F32),
    *(("cosine", kind, 400, d, F32) for kind in ("zeros", "far", "grid") for d in (1, 4, 64)),
    *(("haversine", kind, 500, 2, dtype) for kind in ("globe", "city") for dtype in (F32, F64)),
    *(
        (metric, kind, 300, d, dtype)
        for metric in ("manhattan", "chebyshev", *MINKOWSKI_ORDERS)
        for kind, d, dtype in [("grid", 4, F32), ("clamped", 2, F64), ("flat", 40, F64)]
    ),
]


@pytest.mark.parametrize("assertion_name", SEARCH_ASSERTIONS)
@pytest.mark.parametrize("case", SMALL_SEARCH_CASES, ids=format_case_id)
def test_tree_matches_exact_distances(case, assertion_name):
    getattr(SearchProblem(*case), assertion_name)()


@pytest.mark.large
@pytest.mark.parametrize("case", LARGE_CASES, ids=format_case_id)
def test_tree_matches_exact_distances_on_degenerate_data(case):
    problem = SearchProblem(*case)
    for assertion_name in SEARCH_ASSERTIONS:
        getattr(problem, assertion_name)()


@pytest.mark.large
@pytest.mark.parametrize(
    "kind, n, d", [("grid", 70_001, 9), ("flat", 40_000, 6), ("flat", 9000, 300)]
)
def test_deep_tree_matches_exact_distances_on_sampled_rows(kind, n, d):
    X = make_points(make_search_rows(kind, n, d, F32), "euclidean")
    to_device = X.backend.to_device
    to_host = X.backend.to_host
    tree = X.backend.neighbors.build_tree(X)
    order = to_host(tree.order)
    positions = np.linspace(0, n - 1, 24).astype(int)
    assert (np.sort(order) == np.arange(n)).all()
    queries = X.take_rows(to_device(order[positions]))
    rdists = compute_exact_rdists(queries, X)
    sorted_rdists = np.sort(rdists)
    rdist = float(np.median(sorted_rdists[:, 10]))
    counts = to_host(tree.sum_weights_in_radius(rdist, None, None))
    np.testing.assert_array_equal(counts[positions], (rdists <= rdist).sum(axis=1))
    np.testing.assert_array_equal(
        to_host(tree.compute_kth_rdists(5, None, None))[positions], sorted_rdists[:, 4]
    )
    for k in 2000, 3 * n // 10:
        np.testing.assert_array_equal(
            to_host(tree.compute_kth_rdists(k, None, queries)), sorted_rdists[:, k - 1]
        )
    multiplicities = 1 + (np.arange(n) % 97 == 0) * np.arange(n) // 50
    rdist_order = np.argsort(rdists[:, order])
    cumulative_counts = np.cumsum(multiplicities[rdist_order], axis=1)
    for k in 3000, int(0.3 * multiplicities.sum()), int(multiplicities.sum()):
        expected = sorted_rdists[np.arange(len(positions)), (cumulative_counts < k).sum(axis=1)]
        np.testing.assert_array_equal(
            to_host(tree.compute_kth_rdists(k, to_device(multiplicities), queries)), expected
        )
    nearest = np.argsort(rdists, kind="stable")[:, :40]
    np.testing.assert_array_equal(to_host(tree.find_k_nearest(40, queries)[0]), nearest)


@pytest.mark.large
@pytest.mark.parametrize(
    "case", [SMALL_SEARCH_CASES[i] for i in (2, 4, 5, 7, 8, 11)], ids=format_case_id
)
def test_kth_rdists_are_exact_for_large_k(case):
    metric, kind, _, d, dtype = case
    X = make_points(make_search_rows(kind, 2100, d, dtype), metric)
    tree = X.backend.neighbors.build_tree(X)
    sorted_rdists = np.sort(compute_exact_rdists(X, X))
    for k in 1600, X.n_samples:
        expected = sorted_rdists[X.backend.to_host(tree.order), k - 1]
        np.testing.assert_array_equal(
            X.backend.to_host(tree.compute_kth_rdists(k, None, None)), expected
        )


@pytest.mark.large
@pytest.mark.parametrize("metric, kind", [("euclidean", "grid"), ("cosine", "zeros")])
def test_radius_queries_are_exact_without_box_pruning(metric, kind):
    problem = SearchProblem(metric, kind, 4100, 48, F32)
    tree = problem.tree
    to_device = problem.to_device
    to_host = problem.to_host
    rdist = problem.radius_rdists[2]
    in_radius = problem.pairwise_rdists <= rdist
    weights = problem.rng.integers(0, 9, problem.n_samples)
    for query_weights, stop_count in (None, None), (weights - 3, None), (weights, 60):
        sums = in_radius.sum(axis=1) if query_weights is None else in_radius @ query_weights
        actual = to_host(
            tree.sum_weights_in_radius(
                rdist, None if query_weights is None else to_device(query_weights), stop_count
            )
        )
        np.testing.assert_array_equal(actual, sums.clip(max=stop_count))
    values = np.where(weights < 2, np.arange(problem.n_samples), SENTINEL).astype(np.int32)
    minima = np.where(in_radius, values, SENTINEL).min(axis=1)
    actual = to_host(tree.find_min_in_radius(rdist, to_device(values), to_device(weights != 1)))
    np.testing.assert_array_equal(actual, np.where(weights != 1, minima, values))


@pytest.mark.large
def test_connected_core_points_match_scipy():
    from scipy.spatial import KDTree

    rows = np.random.default_rng(0).integers(0, 3000, (100_000, 2)).astype(F64)
    X = make_points(rows, "euclidean")
    tree = X.backend.neighbors.build_tree(X)
    to_device = X.backend.to_device
    to_host = X.backend.to_host
    order = to_host(tree.order)
    for radius in 8, 11, 12, 30:  # around the percolation threshold
        pairs = KDTree(rows).query_pairs(radius + 1e-6, output_type="ndarray").T
        adjacency = sparse.coo_array(
            (np.ones(pairs.shape[1]), pairs), shape=(X.n_samples, X.n_samples)
        )
        actual = to_host(
            tree.connect_core_points((radius * X.scale) ** 2, to_device(np.ones(X.n_samples, bool)))
        )
        np.testing.assert_array_equal(
            actual, compute_component_minima(adjacency, np.arange(X.n_samples))[order]
        )


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", [F32, F64])
def test_paired_rdists_match_reference(metric, dtype):
    kind, d = ("globe", 2) if metric == "haversine" else ("zeros", 11)
    rows = make_search_rows(kind, 20, d, dtype)
    others = make_search_rows(kind, 9, d, dtype, seed=1)
    if metric != "haversine":
        rows[np.abs(rows) < 1] = 0
    X = make_points(rows, metric)
    Y = X.validate_operand(X.backend.to_device(others), "Y")
    actual = compute_exact_rdists(X, Y)
    p = MINKOWSKI_ORDERS.get(metric, 2)
    expected = reference.compute_rdists(
        rows, others, "minkowski" if metric in MINKOWSKI_ORDERS else metric, p
    )
    if metric in MINKOWSKI_ORDERS:
        np.testing.assert_allclose(actual / X.scale, expected ** (1 / p), rtol=1e-13)
    elif metric == "haversine":
        np.testing.assert_allclose(actual, 4 * expected, rtol=1e-13)
        return
    else:
        rdist_scale = {"euclidean": X.scale**2, "cosine": 2}.get(metric, X.scale)
        np.testing.assert_array_equal(actual, expected * rdist_scale)
    sparse_points = Points(X.backend, X.backend.distance.dense_to_csr(X.matrix), X.metric)
    for matrix in Y.matrix, X.backend.distance.dense_to_csr(Y.matrix):
        np.testing.assert_allclose(
            compute_exact_rdists(sparse_points, sparse_points.validate_operand(matrix, "Y")),
            actual,
            rtol=1e-15,
        )


@pytest.mark.parametrize("n", [1, 300, pytest.param(200_000, marks=pytest.mark.large)])
def test_union_pairs_uses_lowest_index_as_root(n):
    backend = get_backend(None)
    rng = np.random.default_rng(n)
    parents = backend.to_device(np.arange(n, dtype=np.int32))
    pairs = np.empty((2, 0), np.int32)
    chain = np.stack([np.arange(n - 1), np.arange(1, n)])[:, : n // 2 : -1]
    for new_pairs in pairs, rng.integers(0, n, (2, n // 3)), chain, rng.integers(0, n, (2, n)):
        backend.primitives.union_pairs(parents, *map(backend.to_device, new_pairs.astype(np.int32)))
        pairs = np.hstack([pairs, new_pairs])
        adjacency = sparse.coo_array((np.ones(pairs.shape[1]), pairs), shape=(n, n))
        expected = compute_component_minima(adjacency, np.arange(n))
        np.testing.assert_array_equal(backend.to_host(parents), expected)


@pytest.mark.parametrize("n", [1, 200, pytest.param(300_000, marks=pytest.mark.large)])
@pytest.mark.parametrize("d, dtype", [(1, F32), (3, F64), (12, F32)])
def test_first_duplicates_match_numpy(n, d, dtype):
    assert_first_occurrences_match_numpy(n, d, dtype)
