"""`DBSCAN` against a dense reference and scikit-learn, and its input validation."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from sklearn import cluster as sklearn_cluster
from sklearn.exceptions import NotFittedError
from sklearn.neighbors import kneighbors_graph, radius_neighbors_graph

from gpucluster.cluster import DBSCAN, dbscan
from tests.support import reference
from tests.support.datasets import DATA_KINDS, make_data

X = make_data("normal", 120, 2)
QUERIES = make_data("normal", 40, 2) * 1.5
NO_CLUSTER = 10**6


def compute_reference_dbscan(is_neighbor, min_samples, weights=None):
    is_neighbor = is_neighbor | np.eye(len(is_neighbor), dtype=bool)
    core = is_neighbor @ (np.ones(len(is_neighbor)) if weights is None else weights) >= min_samples
    clusters = connected_components(is_neighbor[core][:, core])[1]
    labels = np.where(is_neighbor[:, core], clusters, NO_CLUSTER).min(axis=1, initial=NO_CLUSTER)
    return np.flatnonzero(core), np.where(labels == NO_CLUSTER, -1, labels)


def assert_cores_and_labels_equal(model, core_indices, labels):
    assert_array_equal(model.core_sample_indices_, core_indices)
    assert_array_equal(model.labels_, labels)


def assert_matches_sklearn(data, weights=None, **options):
    actual, expected = (
        estimator_class(**options).fit(data, sample_weight=weights)
        for estimator_class in (DBSCAN, sklearn_cluster.DBSCAN)
    )
    assert_cores_and_labels_equal(actual, expected.core_sample_indices_, expected.labels_)
    assert 0 < len(actual.core_sample_indices_) < len(actual.labels_)
    return actual, expected


def select_untied_radius(distances, quantile):
    """Return a radius near `quantile` that is not within rounding error of any distance."""
    values = np.unique(distances)
    index = int(np.searchsorted(values, np.quantile(distances, quantile)))
    index += int(np.argmax(values[index + 1 :] > values[index:-1] * (1 + 1e-9) + 1e-25))
    return (values[index] + values[index + 1]) / 2


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize(
    "metric, d, dtype",
    [("euclidean", 2, np.float32), ("euclidean", 20, np.float64), ("manhattan", 3, np.float64)],
)
def test_fit_matches_reference(kind, metric, d, dtype):
    data = make_data(kind, 150, d, dtype)
    distances = reference.compute_distances(data, data, metric)
    for quantile, min_samples in (0.02, 4), (0.3, 50):
        eps = select_untied_radius(distances, quantile)
        model = DBSCAN(eps, min_samples=min_samples, metric=metric).fit(data)
        assert_cores_and_labels_equal(
            model, *compute_reference_dbscan(distances <= eps, min_samples)
        )


@pytest.mark.large
@pytest.mark.parametrize("kind, d", [("normal", 2), ("duplicates", 3), ("skewed", 8), ("far", 40)])
def test_large_input_matches_sklearn(kind, d):
    data = make_data(kind, 4000, d)
    eps = select_untied_radius(cdist(data[:300], data), 0.004)
    assert_matches_sklearn(data, eps=eps, min_samples=12, algorithm="kd_tree")


@pytest.mark.parametrize(
    "options",
    [
        {"eps": 0.25},
        {"eps": 0.25, "p": 7, "algorithm": "brute", "leaf_size": 2, "n_jobs": 2},
        {"eps": 0.05, "metric": "sqeuclidean"},
        {"eps": 0.25, "metric": "chebyshev"},
        {"eps": 0.25, "metric": "minkowski", "p": 3},
        {"eps": 0.25, "metric": "minkowski", "p": 3, "metric_params": {"w": np.array([1, 2.0])}},
        {"eps": 0.002, "metric": "cosine"},
        {"eps": 0.25, "metric": "canberra"},
        {"eps": 0.25, "metric": "seuclidean", "metric_params": {"V": np.array([1, 2.0])}},
        {"eps": 0.5, "metric": lambda x, y, c: c * abs(x - y).max(), "metric_params": {"c": 2}},
    ],
)
def test_parameters_match_sklearn(options):
    actual, expected = assert_matches_sklearn(X, **options)
    assert_array_equal(actual.components_, expected.components_)
    assert actual.labels_.dtype == actual.core_sample_indices_.dtype == np.int64
    assert_array_equal(actual.predict(X), actual.labels_)


def test_haversine_across_antimeridian_matches_sklearn():
    coordinates = np.radians(X * [5, 9] + [60, 180])
    coordinates[:, 1] -= 2 * np.pi * (coordinates[:, 1] > np.pi)
    assert_matches_sklearn(coordinates, eps=0.02, metric="haversine")
    assert not DBSCAN(7.0, metric="haversine").fit_predict(coordinates).any()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
def test_boolean_and_nan_metrics_match_sklearn():
    counts = make_data("grid", 80, 12)
    assert_matches_sklearn(counts, eps=0.11, metric="jaccard", algorithm="brute")
    incomplete = np.where(np.arange(240).reshape(-1, 2) % 61, X, np.nan)
    assert_matches_sklearn(X, eps=0.25, metric="nan_euclidean")
    model = DBSCAN(0.25, metric="nan_euclidean").fit(incomplete)
    assert_array_equal(model.predict(incomplete), model.labels_)


@pytest.mark.parametrize("has_duplicates", [False, True])
@pytest.mark.parametrize("min_weight", [-2, 0, 1])
def test_sample_weights_match_sklearn(min_weight, has_duplicates):
    data = np.tile(X[:20], (20, 1)) if has_duplicates else X
    weights = np.random.default_rng(0).integers(min_weight, 6, len(data)) / 4
    assert_matches_sklearn(data, weights, eps=0.3, min_samples=18 if has_duplicates else 3)


@pytest.mark.parametrize("n_copies", [3, 7, 10, 49])
def test_fractional_weights_summing_to_one_make_core_points(n_copies):
    data = X[:n_copies] / 99
    weights = np.full(n_copies, 1 / n_copies)
    assert not DBSCAN(min_samples=1).fit_predict(data, sample_weight=weights).any()
    assert DBSCAN(min_samples=1).fit_predict(data, sample_weight=weights * (1 - 1e-14)).all()


@pytest.mark.parametrize("huge_weight", [1e308, -1e308])
def test_huge_weight_preserves_precision_of_other_weights(huge_weight):
    weights = np.where(np.arange(120) == 5, huge_weight, 0.5)
    model = DBSCAN(0.3, min_samples=3).fit(X, sample_weight=weights)
    assert_cores_and_labels_equal(model, *compute_reference_dbscan(cdist(X, X) <= 0.3, 3, weights))


@pytest.mark.parametrize("scale", [2.0**664, 2.0**-664])
def test_labels_are_scale_invariant(scale):
    assert_array_equal(dbscan(X * scale, 0.25 * scale)[1], dbscan(X, 0.25)[1])


def test_extreme_eps_and_min_samples_are_accepted():
    assert not dbscan(X, 1e308)[1].any()
    assert_array_equal(dbscan(X, 1e-308, min_samples=1)[1], np.arange(120))
    assert_array_equal(dbscan(X[:1], min_samples=1), [[0], [0]])
    model = DBSCAN(min_samples=10**30).fit(X)
    assert model.components_.shape == (0, 2)
    assert (model.labels_ == -1).all() and (model.predict(X) == -1).all()


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("eps, min_samples", [(0.01, 1), (0.01, 3), (1.0, 30)])
def test_cosine_with_zero_rows_matches_reference(eps, min_samples, convert):
    data = np.tile(np.vstack([X[:9], [0, 0]]), (8, 1))
    model = DBSCAN(eps, min_samples=min_samples, metric="cosine").fit(convert(data))
    assert_cores_and_labels_equal(
        model,
        *compute_reference_dbscan(
            reference.compute_distances(data, data, "cosine") <= eps, min_samples
        ),
    )


@pytest.mark.parametrize("metric, eps", [("euclidean", 0.8), ("cosine", 0.04), ("l1", 1.2)])
def test_sparse_input_matches_sklearn(metric, eps):
    dense = np.maximum(make_data("normal", 90, 5), 0) + np.eye(5)[0] / 9
    actual, expected = assert_matches_sklearn(sparse.csr_matrix(dense), eps=eps, metric=metric)
    assert_array_equal(actual.components_.toarray(), expected.components_.toarray())
    assert_array_equal(actual.predict(dense), actual.labels_)
    assert_array_equal(actual.fit(dense).predict(sparse.coo_array(dense)), expected.labels_)


def test_callable_metric_receives_sparse_rows():
    model = DBSCAN(0.9, metric=lambda x, y: abs(x.toarray() - y.toarray()).sum())
    assert_array_equal(model.fit_predict(sparse.csr_array(X[:20])), dbscan(X[:20], 0.9, p=1)[1])


@pytest.mark.parametrize("input_format", ["dense", "infinite", "graph", "triangle", "nearest"])
def test_precomputed_distances_match_feature_input(input_format):
    data = np.vstack([X, np.full((5, 2), 9.0)])  # connected only by explicitly stored zeros
    distances = cdist(data, data)
    graph = radius_neighbors_graph(data, 0.4, mode="distance")
    matrix = {
        "dense": distances,
        "infinite": np.where(distances > 1, np.inf, distances),
        "graph": graph,
        "triangle": sparse.triu(graph),
        "nearest": kneighbors_graph(data, 20, mode="distance"),
    }[input_format]
    original = matrix.copy()
    expected = DBSCAN(0.25).fit(data)
    model = DBSCAN(0.25, metric="precomputed").fit(matrix)
    assert_cores_and_labels_equal(model, expected.core_sample_indices_, expected.labels_)
    assert not (original != matrix).sum()
    for queries in cdist(QUERIES, data), sparse.csr_array(cdist(QUERIES, data)):
        assert_array_equal(model.predict(queries), expected.predict(QUERIES))


def test_float32_distances_are_compared_in_float64():
    matrix = np.float32([[0, 0.3], [0.3, 0]])  # slightly above 0.3 in float64
    for eps, label in (0.3, -1), (float(matrix[0, 1]), 0), (1e300, 0):
        assert_array_equal(dbscan(matrix, eps, min_samples=2, metric="precomputed")[1], label)


def test_asymmetric_distances_warn_and_use_minimum():
    distances = cdist(X, X)
    with pytest.warns(UserWarning, match="not symmetric"):
        labels = dbscan(distances + np.tri(120), 0.25, metric="precomputed")[1]
    assert_array_equal(labels, dbscan(X, 0.25)[1])


@pytest.mark.parametrize("n_queries", [0, 40])
@pytest.mark.parametrize("n_copies", [1, 9])
def test_predict_returns_lowest_label_within_eps(n_queries, n_copies):
    data = np.tile(X[:60], (n_copies, 1))
    queries = np.vstack([QUERIES[:n_queries], [[1e30, 0]]])
    model = DBSCAN(0.35, min_samples=4 * n_copies).fit(data)
    is_neighbor = cdist(queries, model.components_) <= 0.35
    min_labels = np.where(is_neighbor, model.labels_[model.core_sample_indices_], NO_CLUSTER).min(
        axis=1
    )
    unpickled = pickle.loads(pickle.dumps(model))
    for predictor in model, unpickled.set_params(device="cpu"):
        assert_array_equal(
            predictor.predict(queries), np.where(min_labels == NO_CLUSTER, -1, min_labels)
        )


def test_predict_uses_fitted_covariance():
    model = DBSCAN(0.3, metric="mahalanobis").fit(X * [1, 50])
    assert_array_equal(model.predict(X[:9] * [1, 50]), model.labels_[:9])


PRECOMPUTED = {"metric": "precomputed"}
HAVERSINE = {"metric": "haversine"}


@pytest.mark.parametrize(
    "data, options, weights, message",
    [
        (np.tile([[np.nan, 1]], (99, 1)), {"metric": "cosine"}, None, "X contains NaN"),
        (X + np.inf, {"metric": "canberra"}, None, "X contains infinity"),
        (X + np.inf, {"metric": "nan_euclidean"}, None, "X contains infinity"),
        (X, {"eps": 0}, None, "eps"),
        (X, {"eps": np.nan}, None, "eps"),
        (X, {"min_samples": 0}, None, "min_samples"),
        (X, {"metric": "nearby"}, None, "metric"),
        (X, {"metric": "minkowski", "p": 0}, None, "positive"),
        (X, {"metric_params": {"q": 1}}, None, "no option named q"),
        (X + 50, HAVERSINE, None, "in degrees"),
        (X / 9 + [3, 0], HAVERSINE, None, "longitude first"),
        (np.eye(3), HAVERSINE, None, "2 dense columns"),
        (sparse.csr_array(X), {"metric": "hamming"}, None, "needs dense rows"),
        (X * [0, 1], {"metric": "seuclidean"}, None, "constant"),
        (X[:2], {"metric": "mahalanobis"}, None, "too few rows"),
        (np.abs(X), PRECOMPUTED, None, "square"),
        (np.eye(3) - 1, PRECOMPUTED, None, "Negative"),
        (sparse.csr_array(np.eye(3) * np.nan), PRECOMPUTED, None, "NaN"),
        (X, {}, np.ones(3), "X has 120 rows"),
        (X, {}, np.full(120, np.nan), "sample_weight contains NaN"),
    ],
)
def test_invalid_input_raises_and_leaves_model_unfitted(data, options, weights, message):
    model = DBSCAN(**options)
    with pytest.raises(ValueError, match=message):
        model.fit(data, sample_weight=weights)
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.parametrize("min_samples", [1, 999])
def test_invalid_predict_input_raises(min_samples):
    model = DBSCAN(0.1, min_samples=min_samples, metric="haversine").fit(X / 9)
    for rows, message in (X + 50, "degrees"), (X * np.nan, "NaN"), (np.eye(3), "2 features"):
        with pytest.raises(ValueError, match=message):
            model.predict(rows)


@pytest.mark.parametrize("metric", ["correlation", "precomputed"])
def test_symmetric_pass_connects_rows_across_strips(metric):
    X = np.random.default_rng(0).standard_normal((500, 4))
    distances = cdist(X, X, "correlation") * (1 - np.eye(500))
    actual = DBSCAN(0.012, metric=metric).fit(distances if metric == "precomputed" else X)
    expected = sklearn_cluster.DBSCAN(0.012, metric="precomputed").fit_predict(distances)
    assert expected.max() > 5
    assert_array_equal(actual.labels_, expected)
