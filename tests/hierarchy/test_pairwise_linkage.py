"""Average and complete linkage, against SciPy and a greedy reference."""

import numpy as np
import pytest
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics.pairwise import haversine_distances

from gpucluster import set_num_threads
from gpucluster.algorithms.hierarchy import knn_linkage, pairwise_linkage
from gpucluster.backend import get_backend
from gpucluster.cluster import linkage
from tests.support.pairwise_linkage import (
    TIED_DATASETS,
    assert_linkage_matches_scipy,
    assert_linkage_merges_are_greedy,
    assert_linkage_valid_with_ties,
    assert_merges_match_scipy,
    compute_linkage_merges,
    make_normal_rows,
    reduce_linkage_thresholds,
    to_scipy_linkage,
)

each_method = pytest.mark.parametrize("method", ["average", "complete"])


@pytest.fixture
def low_thresholds(monkeypatch):
    reduce_linkage_thresholds(monkeypatch)


@pytest.fixture
def block_sizes(monkeypatch):
    """A list that receives the element count of each distance block."""
    sizes = []
    primitives = get_backend(None).hierarchy
    accumulate = primitives.accumulate_linkage_matrix

    def record_block_size(source, groups, rows, columns, *rest):
        sizes.append((rows.row_stop - rows.row_start) * (columns.row_stop - columns.row_start))
        accumulate(source, groups, rows, columns, *rest)

    monkeypatch.setattr(primitives, "accumulate_linkage_matrix", record_block_size)
    return sizes


@each_method
@pytest.mark.parametrize("n", [2, 3, 9, 300])
def test_small_input_matches_scipy(method, n):
    assert_linkage_matches_scipy(method, n)


@each_method
@pytest.mark.parametrize("n", [1, 50])
def test_equal_rows_merge_at_zero(method, n):
    assert not to_scipy_linkage(*compute_linkage_merges(np.ones((n, 2)), method))[:, 2].any()


@each_method
@pytest.mark.parametrize(
    "metric, n_features, options",
    [
        ("euclidean", 2, {}),
        ("euclidean", 70, {}),
        ("sqeuclidean", 3, {}),
        ("cosine", 4, {}),
        ("cityblock", 3, {}),
        ("chebyshev", 3, {}),
        ("minkowski", 3, {"p": 3}),
        ("canberra", 9, {}),
        ("seuclidean", 3, {}),
    ],
)
def test_metrics_match_scipy(low_thresholds, method, metric, n_features, options):
    X = make_normal_rows(110, n_features)
    X.setflags(write=False)
    merges = compute_linkage_merges(X, method, metric, **options)
    assert_merges_match_scipy(merges, pdist(X, metric, **options), method)


@each_method
def test_haversine_matches_scipy(low_thresholds, method):
    X = np.random.default_rng(0).uniform(-1.5, 1.5, (100, 2))
    distances = squareform(haversine_distances(X), checks=False)
    assert_merges_match_scipy(compute_linkage_merges(X, method, "haversine"), distances, method)


def test_callable_metric_is_called_once_per_pair(low_thresholds):
    X = make_normal_rows(60, 2)
    calls = []

    def compute_sqrt_manhattan(x, y):
        calls.append(1)
        return np.sqrt(np.abs(x - y).sum())

    assert_merges_match_scipy(
        compute_linkage_merges(X, "average", compute_sqrt_manhattan),
        np.sqrt(pdist(X, "cityblock")),
        "average",
    )
    assert len(calls) == 60 * 59 // 2


@each_method
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "cityblock"])
def test_sparse_input_gives_greedy_merges(low_thresholds, method, metric):
    X = (make_normal_rows(70, 30) * (make_normal_rows(70, 30, 1) > 0.8)).astype(np.float32)
    merges = compute_linkage_merges(sparse.csr_matrix(X), method, metric)
    distances = np.nan_to_num(pdist(X.astype(np.float64), metric), nan=1.0)  # one row is zero
    assert_linkage_merges_are_greedy(merges, distances, method)


@each_method
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_precomputed_reads_the_upper_triangle(low_thresholds, method, dtype):
    D = np.random.default_rng(0).random((70, 70)).astype(dtype)
    D.setflags(write=False)
    upper = D[np.triu_indices(70, 1)].astype(np.float64)
    actual = linkage(D, method, "precomputed")
    expected = hierarchy.linkage(upper, method)
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


@each_method
def test_infinite_distances_merge_last(low_thresholds, method):
    D = squareform(pdist(make_normal_rows(60, 2)))
    components = np.arange(60) % 4
    D[components[:, None] != components] = np.inf
    merges = compute_linkage_merges(D, method, "precomputed")
    assert_linkage_merges_are_greedy(merges, squareform(D), method)
    assert np.isinf(merges[2]).sum() == 3


@each_method
@pytest.mark.parametrize("dtype, scale", [(np.float32, 1), (np.float64, 1e200), (float, 1e-300)])
def test_dtype_scale_and_offset_preserve_precision(low_thresholds, method, dtype, scale):
    X = (make_normal_rows(80, 3) + 1000).astype(dtype)
    first, second, heights = compute_linkage_merges(X * scale, method)
    assert_merges_match_scipy((first, second, heights / scale), pdist(X.astype(np.float64)), method)


@each_method
@pytest.mark.parametrize("name", TIED_DATASETS)
def test_ties_give_valid_hierarchy(low_thresholds, method, name):
    assert_linkage_valid_with_ties(method, name)


@each_method
def test_zero_rows_have_cosine_distance_one(low_thresholds, method):
    X = make_normal_rows(60, 3) * (np.arange(60) % 3 > 0)[:, None]
    distances = np.nan_to_num(pdist(X, "cosine"), nan=1.0)
    assert_linkage_merges_are_greedy(compute_linkage_merges(X, method, "cosine"), distances, method)


@each_method
@pytest.mark.parametrize("list_length", [2, 40, 90])
def test_any_knn_list_length_matches_scipy(low_thresholds, monkeypatch, method, list_length):
    monkeypatch.setattr(knn_linkage, "KNN_LIST_LENGTH", list_length)
    X = make_normal_rows(90, 2, list_length)
    assert_merges_match_scipy(compute_linkage_merges(X, method), pdist(X), method)


@pytest.mark.cpu_only
@pytest.mark.parametrize("seed", range(30))
def test_any_stage_size_gives_greedy_merges(low_thresholds, monkeypatch, seed):
    monkeypatch.setattr(pairwise_linkage, "MAX_STAGE_CLUSTERS", 2 + seed % 5)
    distances = np.random.default_rng(seed).integers(1, 4 + seed, 30 * 29 // 2) / 7
    method = ("average", "complete")[seed % 2]
    merges = compute_linkage_merges(squareform(distances), method, "precomputed")
    assert_linkage_merges_are_greedy(merges, distances, method)


@pytest.mark.cuda_path
@each_method
@pytest.mark.parametrize(
    "X, metric",
    [
        (make_normal_rows(120, 16), "l2"),
        (TIED_DATASETS["grid"], "l2"),
        (make_normal_rows(90, 16), "l1"),
        (make_normal_rows(90, 5), "chebyshev"),
    ],
)
def test_merges_are_bitwise_identical_across_devices(low_thresholds, method, X, metric):
    results = (
        to_scipy_linkage(*compute_linkage_merges(X, method, metric, device))
        for device in ("cuda", "cpu")
    )
    np.testing.assert_array_equal(*results)


@pytest.mark.large
@each_method
@pytest.mark.parametrize("n_features", [2, 40])
def test_large_input_matches_scipy_for_any_thread_count(monkeypatch, method, n_features):
    monkeypatch.setattr(pairwise_linkage, "MAX_STAGE_CLUSTERS", 1100)
    X = make_normal_rows(3000, n_features)
    results = []
    try:
        for n_threads in 1, 3:
            set_num_threads(n_threads)
            results.append(compute_linkage_merges(X, method))
    finally:
        set_num_threads(None)
    np.testing.assert_array_equal(*results)
    assert_merges_match_scipy(results[0], pdist(X), method)


@pytest.mark.large
@each_method
@pytest.mark.parametrize("shape", ["chain", "star", "simplex"])
def test_work_stays_quadratic(monkeypatch, block_sizes, method, shape):
    monkeypatch.setattr(pairwise_linkage, "MAX_STAGE_CLUSTERS", 400)
    n = 1600
    steps = 1 + np.arange(n) / n
    X = {"chain": np.cumsum(steps)[:, None], "star": np.diag(steps), "simplex": np.eye(n)}[shape]
    to_scipy_linkage(
        *compute_linkage_merges(X if shape == "chain" else sparse.csr_matrix(X), method)
    )
    assert sum(block_sizes) < 6 * n * n


@pytest.mark.large
def test_duplicate_rows_share_distance_computations(block_sizes):
    X = make_normal_rows(40, 2)[np.random.default_rng(0).integers(0, 40, 100_000)]
    assert np.count_nonzero(compute_linkage_merges(X, "average")[2]) == 39
    assert sum(block_sizes) <= 40 * 40
