"""The pairwise functions with host-only metrics and with scikit-learn's keyword arguments."""

import numpy as np
import pytest
import sklearn.metrics
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.exceptions import DataConversionWarning

from gpucluster import DBSCAN
from gpucluster.algorithms.distance import host_metrics
from gpucluster.algorithms.distance.host_metrics import HOST_METRICS
from gpucluster.data import blocks
from gpucluster.metrics import (
    pairwise_distances,
    pairwise_distances_argmin,
    pairwise_distances_argmin_min,
    silhouette_score,
)
from tests.support.datasets import make_data

WEIGHTS = np.arange(1.0, 7)
CASES = [
    *((name, {}) for name in sorted(HOST_METRICS - {"seuclidean", "mahalanobis"})),
    ("seuclidean", {"V": WEIGHTS}),
    ("mahalanobis", {"VI": np.diag(WEIGHTS)}),
    ("minkowski", {"p": 3, "w": WEIGHTS}),
    ("sqeuclidean", {"w": WEIGHTS}),
    (lambda x, y, power: abs(x - y).sum() ** power, {"power": 0.5}),
]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_ELEMENTS", 100)
    monkeypatch.setattr(host_metrics, "_STRIP_ROWS", 7)
    monkeypatch.setattr(host_metrics, "_CACHE_BLOCK_ELEMENTS", 1)


def make_rows_for_metric(metric, n, seed):
    X = np.abs(make_data("normal", n, 6, seed=seed))
    if metric in (*host_metrics._BOOLEAN_METRICS, "hamming", "matching", "sokalmichener"):
        return (np.median(X, axis=1, keepdims=True) < X).astype(float)
    return X


def compute_reference_distances(X, Y, metric, **options):
    if metric == "nan_euclidean":
        return np.sqrt(np.nanmean((X[:, None] - Y) ** 2, axis=2) * X.shape[1])
    aliases = {"matching": "hamming", "sokalmichener": "rogerstanimoto"}
    return cdist(X, Y, aliases.get(metric, metric), **options)


@pytest.mark.parametrize("metric, options", CASES)
def test_distances_and_argmin_match_reference(metric, options):
    X = make_rows_for_metric(metric, 30, 0)
    Y = make_rows_for_metric(metric, 15, 1)
    expected = compute_reference_distances(X, Y, metric, **options)
    expected_self_distances = compute_reference_distances(X, X, metric, **options)
    np.fill_diagonal(expected_self_distances, 0)
    assert_allclose(pairwise_distances(X, Y, metric, **options), expected, 1e-12)
    actual = pairwise_distances(X, metric=metric, **options)
    assert_allclose(actual, expected_self_distances, 1e-12)
    assert_array_equal(actual, actual.T)
    for axis in 0, 1:
        keywords = {"axis": axis, "metric": metric, "metric_kwargs": options}
        indices, distances = pairwise_distances_argmin_min(X, Y, **keywords)
        assert_array_equal(indices, expected.argmin(axis=axis))
        assert_array_equal(indices, pairwise_distances_argmin(X, Y, **keywords))
        assert_allclose(distances, expected.min(axis=axis), 1e-12)


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_options_are_estimated_from_all_rows_and_only_without_y(metric):
    X = make_data("normal", 30, 4)
    expected = sklearn.metrics.pairwise_distances(X, metric=metric)
    assert_allclose(pairwise_distances(X, metric=metric), expected, 1e-10)
    with pytest.raises(ValueError, match="parameter is required"):
        pairwise_distances(X, X[:20], metric)


@pytest.mark.parametrize("metric", ["canberra", "haversine"])
def test_sparse_input_matches_dense(metric):
    X = np.maximum(make_data("normal", 80, 2), 0)
    expected = pairwise_distances(X[:60], X[50:], metric)
    for other in X[50:], sparse.csc_array(X[50:]):
        assert_allclose(pairwise_distances(sparse.csr_array(X[:60]), other, metric), expected)


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize("missing_value", [np.nan, -1])
def test_nan_euclidean_is_accurate_at_large_offset(missing_value):
    X = make_data("normal", 30, 9) + 1e9
    X[np.random.default_rng(0).random(X.shape) < 0.3] = X[4] = np.nan
    encoded = np.where(np.isnan(X), missing_value, X)
    options = {"missing_values": missing_value}
    expected = compute_reference_distances(X, X, "nan_euclidean")
    actual = pairwise_distances(encoded, metric="nan_euclidean", **options)
    assert_allclose(actual, expected, 1e-12)
    pair_distance = pairwise_distances(encoded[:1], encoded[1:2], "nan_euclidean", **options)
    assert pair_distance == actual[0, 1]
    nearest = pairwise_distances_argmin(
        encoded, encoded, metric="nan_euclidean", metric_kwargs=options
    )
    assert nearest[5] == 5  # not row 4, whose distances are undefined


def test_callable_metric_receives_unconverted_rows():
    words = ["a", "abc", "abcdef"]
    actual = pairwise_distances(words, metric=lambda a, b: abs(len(a) - len(b)))
    assert_array_equal(actual, [[0, 2, 5], [2, 0, 3], [5, 3, 0]])
    table = np.arange(9.0).reshape(3, 3)
    indices = np.arange(3)[:, None]
    assert_array_equal(pairwise_distances(indices, indices + 0, lambda a, b: table[a, b][0]), table)
    actual = pairwise_distances(sparse.csr_array(table), metric=lambda a, b: (a @ b.T)[0, 0])
    assert_array_equal(actual, table @ table.T)


@pytest.mark.parametrize("metric", ["sqeuclidean", "hamming", "precomputed", lambda a, b: a @ b])
def test_ensure_all_finite_matches_sklearn(metric):
    X = np.abs(make_data("normal", 4, 4))
    for value, permissive, strict in (np.nan, "allow-nan", True), (np.inf, False, "allow-nan"):
        X[1, 2] = value
        options = {"metric": metric, "ensure_all_finite": permissive}
        expected = sklearn.metrics.pairwise_distances(X, **options)
        assert_allclose(pairwise_distances(X, **options), expected)
        with pytest.raises(ValueError, match=r"contains (NaN|infinity)"):
            pairwise_distances(X, metric=metric, ensure_all_finite=strict)


def test_redundant_keywords_and_aliases_are_accepted():
    X = make_data("normal", 9, 3)
    norms = {"X_norm_squared": (X * X).sum(axis=1), "Y_norm_squared": (X * X).sum(axis=1)}
    assert_allclose(pairwise_distances(X, **norms), cdist(X, X))
    assert_allclose(
        pairwise_distances(X, metric="minkowski", p=1, w=None), cdist(X, X, "cityblock")
    )
    actual = pairwise_distances_argmin_min(X[:4], X[4:], metric="infinity")[1]
    assert_allclose(actual, cdist(X[:4], X[4:], "chebyshev").min(axis=1))


def test_precomputed_sparse_graph_is_returned():
    graph = sparse.csr_array(np.eye(4, k=1))
    assert_array_equal(pairwise_distances(graph, metric="precomputed").toarray(), graph.toarray())
    with pytest.raises(ValueError, match="negative"):
        pairwise_distances(-graph, metric="precomputed")


def test_boolean_conversion_warns():
    with pytest.warns(DataConversionWarning, match="converted to boolean"):
        assert pairwise_distances([[2, 0], [1, 1]], metric="jaccard")[0, 1] == 0.5


def test_invalid_input_raises():
    X = make_data("normal", 9, 3)
    with pytest.raises(ValueError, match="Y has 2 features and X has 3"):
        pairwise_distances_argmin(X, X[:, :2], axis=0, metric="canberra")
    with pytest.raises(ValueError, match="ensure_all_finite must be"):
        pairwise_distances(X, ensure_all_finite="no")
    with pytest.raises(MemoryError, match="2,000,000 x 2,000,000"):
        pairwise_distances(np.zeros((2_000_000, 1)), metric="canberra")


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "metric, options, message",
    [
        ("mahalanobis", {"VI": np.eye(2)}, r"shape \(3, 3\)"),
        ("mahalanobis", {"VI": np.eye(4)}, r"shape \(3, 3\)"),
        ("mahalanobis", {"VI": np.ones(3)}, r"shape \(3, 3\)"),
        ("mahalanobis", {"V": np.eye(2)}, r"shape \(3, 3\)"),
        ("seuclidean", {"V": [1, 0, 1]}, "positive"),
        ("cosine", {"w": [1]}, r"shape \(3,\)"),
        ("chebyshev", {"w": [1, np.nan, 1]}, "NaN"),
    ],
)
def test_invalid_metric_options_raise(metric, options, message):
    X = make_data("normal", 9, 3)
    for call in (
        lambda: pairwise_distances(X, metric=metric, **options),
        lambda: pairwise_distances_argmin(X, X[:2], metric=metric, metric_kwargs=options),
        lambda: silhouette_score(X, np.arange(9) % 2, metric=metric, **options),
        lambda: DBSCAN(metric=metric, metric_params=options).fit(X),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.cuda_path
def test_device_input_gives_device_results():
    import cupy

    X = make_data("normal", 9, 3)
    actual = pairwise_distances(cupy.asarray(X), metric="canberra")
    assert_allclose(actual.get(), cdist(X, X, "canberra"))
