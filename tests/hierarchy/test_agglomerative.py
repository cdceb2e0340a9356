"""Agglomerative clustering against SciPy and scikit-learn."""

import warnings

import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist, pdist
from sklearn.feature_extraction.image import grid_to_graph
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import kneighbors_graph

import gpucluster
from gpucluster import AgglomerativeClustering, FeatureAgglomeration, cluster
from gpucluster.backend import get_backend
from gpucluster.backend.host import ward_chain
from tests.support.datasets import make_data, make_uniform_blobs
from tests.support.labels import assert_same_partition
from tests.support.processes import run_with_memory_limit

METHODS = "ward", "single", "average", "complete"
each_method = pytest.mark.parametrize("method", METHODS)
X = np.random.default_rng(0).standard_normal((130, 3))
GRAPH = kneighbors_graph(X, 6)


def assert_matches_sklearn(rows, name="AgglomerativeClustering", **options):
    """Compare the fitted attributes with scikit-learn's, and return the gpucluster model."""
    libraries = cluster, sklearn.cluster
    actual, expected = (getattr(m, name)(compute_distances=True, **options) for m in libraries)
    assert_array_equal(actual.fit(rows).children_, np.sort(expected.fit(rows).children_, axis=1))
    assert_allclose(actual.distances_, expected.distances_, rtol=1e-9)
    for attribute in "labels_", "n_clusters_", "n_leaves_", "n_connected_components_":
        assert_array_equal(getattr(actual, attribute), getattr(expected, attribute))
    return actual


@each_method
@pytest.mark.parametrize("connectivity", [None, GRAPH], ids=["free", "graph"])
def test_fit_and_cuts_match_sklearn(method, connectivity):
    options = {"linkage": method, "connectivity": connectivity}
    model = assert_matches_sklearn(X, n_clusters=7, **options)
    estimator_class = sklearn.cluster.AgglomerativeClustering
    for k in 1, 2, 23, 99, 100, 129:
        assert_array_equal(model.cut(n_clusters=k), estimator_class(k, **options).fit(X).labels_)
    assert sorted(model.cut(130)) == list(range(130))
    height = model.distances_[-9:-7].mean()
    labels = assert_matches_sklearn(
        X, n_clusters=None, distance_threshold=height, **options
    ).labels_
    assert_array_equal(model.cut(distance=height), labels)
    assert model.cut(distance=model.distances_.max()).max() == 1
    assert model.n_clusters_ == 7


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("metric", ["manhattan", "cosine", "precomputed"])
@pytest.mark.parametrize("connectivity", [None, GRAPH], ids=["free", "graph"])
def test_other_metrics_match_sklearn(method, metric, connectivity):
    rows = cdist(X, X) if metric == "precomputed" else X
    assert_matches_sklearn(
        rows, n_clusters=9, linkage=method, metric=metric, connectivity=connectivity
    )


@pytest.mark.parametrize("method", ["single", "average"])
def test_callable_metric_and_connectivity_match_sklearn(method):
    assert_matches_sklearn(
        X, linkage=method, metric=lambda rows: pairwise_distances(rows, metric="l1")
    )
    pairwise_options = {"linkage": method, "metric": lambda x, y: np.abs(x - y).sum()}
    assert_matches_sklearn(
        X, connectivity=lambda rows: kneighbors_graph(rows, 6), **pairwise_options
    )
    expected = hierarchy.linkage(X[:30], method, "cityblock")
    assert_allclose(cluster.linkage(X[:30], method, pairwise_options["metric"]), expected)


@each_method
def test_partial_tree_matches_sklearn(method):
    model = assert_matches_sklearn(
        X, n_clusters=12, linkage=method, connectivity=GRAPH, compute_full_tree=False
    )
    assert_array_equal(model.cut(12), model.labels_)
    assert model.linkage_matrix_.shape == (129, 4)
    name, linkage_options = (
        ("ward_tree", {}) if method == "ward" else ("linkage_tree", {"linkage": method})
    )
    for k in None, 12:
        options = {
            "connectivity": GRAPH,
            "n_clusters": k,
            "return_distance": True,
            **linkage_options,
        }
        actual, expected = (getattr(m, name)(X, **options) for m in (cluster, sklearn.cluster))
        for actual_part, expected_part in zip(
            actual, (np.sort(expected[0]), *expected[1:]), strict=True
        ):
            assert_allclose(actual_part, expected_part)


@pytest.mark.parametrize(
    "method, metric",
    [("ward", "l2"), ("single", "cosine"), ("average", "precomputed"), ("complete", "l1")],
)
def test_components_are_joined_at_their_closest_rows(method, metric):
    components = np.random.default_rng(1).integers(0, 4, 60)
    components[17] = 4
    graph = np.triu(components[:, None] == components)
    rows = cdist(X[:60], X[:60]) if metric == "precomputed" else X[:60]
    options = {"n_clusters": 3, "linkage": method, "metric": metric, "connectivity": graph}
    with pytest.warns(UserWarning, match="connected components of the connectivity matrix is 5"):
        AgglomerativeClustering(**options).fit(rows)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        assert_matches_sklearn(rows, **options)


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:the number of connected")
def test_connecting_edges_match_sklearn_for_large_components_and_host_metrics():
    rows = np.random.default_rng(5).random((4500, 2))
    graph = sparse.block_diag([sparse.eye_array(n, k=1) for n in (2100, 2300, 100)])
    assert_matches_sklearn(rows, n_clusters=6, linkage="single", connectivity=graph)
    average_options = {"linkage": "average", "connectivity": sparse.eye_array(30, k=3)}
    assert_matches_sklearn(rows[:30], metric=lambda x, y: np.abs(x - y).max(), **average_options)


@pytest.mark.cpu_only
@pytest.mark.parametrize("method", ["ward", "average"])
def test_grid_and_star_connectivity_match_sklearn(method):
    pixels = np.random.default_rng(2).random((1200, 1))
    assert_matches_sklearn(
        pixels, n_clusters=20, linkage=method, connectivity=grid_to_graph(30, 40)
    )
    star = sparse.lil_array((130, 130))
    star[65] = 1
    assert_matches_sklearn(X, n_clusters=5, linkage=method, connectivity=star)


@pytest.mark.cpu_only
def test_too_many_components_raise_memory_error():
    model = AgglomerativeClustering(connectivity=sparse.csr_array((10**6, 10**6)))
    with pytest.warns(UserWarning), pytest.raises(MemoryError, match="1,000,000 components"):
        model.fit(np.zeros((10**6, 1)))


@each_method
def test_linkage_matrix_matches_scipy(method):
    Z = cluster.linkage(X, method)
    expected = hierarchy.linkage(X, method)
    assert_allclose(Z, expected, rtol=1e-9)
    model = AgglomerativeClustering(6, linkage=method).fit(X)
    assert_array_equal(model.linkage_matrix_, Z)
    assert_same_partition(hierarchy.fcluster(Z, 6, "maxclust"), model.labels_)
    assert len(hierarchy.dendrogram(Z, no_plot=True)["leaves"]) == 130
    assert not hasattr(model, "distances_")
    assert model.fit(X[:2].repeat(3, axis=0)).linkage_matrix_.shape == (5, 4)
    assert_allclose(cluster.linkage(pdist(X), method), expected)


@pytest.mark.cpu_only
@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "cosine"])
@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
def test_ward_of_condensed_distances_matches_scipy(metric, scale, monkeypatch):
    monkeypatch.setattr(ward_chain, "_ELEMENTS_PER_CALL", 4000)
    condensed = scale * pdist(X, metric)
    expected = hierarchy.linkage(pdist(X, metric), "ward") * [1, 1, scale, 1]
    assert_allclose(cluster.linkage(condensed, "ward"), expected, rtol=1e-9)
    assert_array_equal(condensed, scale * pdist(X, metric))


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", ["grid", "duplicates"])
def test_ward_of_tied_condensed_distances_gives_valid_tree(kind):
    rows = make_data(kind, 150, 2)
    Z = cluster.linkage(pdist(rows), "ward")
    assert hierarchy.is_valid_linkage(Z) and hierarchy.is_monotonic(Z)
    assert np.square(Z[:, 2]).sum() / 2 == pytest.approx(compute_sum_of_squares(rows))
    assert_array_equal(cluster.linkage([7], "ward"), [[0, 1, 7, 2]])


@each_method
@pytest.mark.parametrize("kind", ["grid", "duplicates"])
def test_ties_give_one_valid_tree_on_every_device(method, kind):
    rows = make_data(kind, 150, 2)
    Z = cluster.linkage(rows, method)
    assert hierarchy.is_valid_linkage(Z) and hierarchy.is_monotonic(Z)
    assert np.count_nonzero(Z[:, 2]) == len(np.unique(rows, axis=0)) - 1
    if method == "single":
        assert_allclose(hierarchy.cophenet(Z), hierarchy.cophenet(hierarchy.single(rows)))
        assert_array_equal(Z, cluster.linkage(rows, device="cpu"))


@pytest.mark.parametrize("kind", ["spread", "tied", "close"])
def test_heights_are_sorted_stably(kind):
    rng = np.random.default_rng(3)
    backend = get_backend(None)
    steps = rng.integers(0, 300, 9000)
    values = {"spread": rng.random(9000) ** 99, "tied": steps / 3, "close": 1 + steps * 2.0**-52}
    values = np.append(values[kind], [np.inf, 0.0, -0.0, 5e-324, 0.0])
    order, actual = map(
        backend.to_host, backend.primitives.sort_with_indices(backend.to_device(values))
    )
    assert_array_equal(order, np.argsort(values, kind="stable"))
    assert_array_equal(actual, values[order])


@pytest.mark.parametrize("method", ["single", "complete"])
def test_precomputed_distances_are_read_above_the_diagonal(method):
    rows = X[[*range(40), 0]]
    distances = np.triu(cdist(rows, rows)) - 1e-16
    original = distances.copy()
    distances[30, 2] = -7
    distances[5, 5] = 3
    actual = cluster.linkage(distances, method, "precomputed")
    assert_allclose(actual, hierarchy.linkage(rows, method))
    assert_array_equal(np.triu(distances, 1), np.triu(original, 1))


@pytest.mark.parametrize("method", METHODS[1:])
def test_sparse_input_matches_dense(method):
    for graph in None, GRAPH:
        model = AgglomerativeClustering(5, linkage=method, connectivity=graph)
        assert_array_equal(model.fit_predict(sparse.csr_array(X)), model.fit_predict(X))


@pytest.mark.cpu_only
def test_memory_cache_avoids_rebuilding_tree(tmp_path, monkeypatch):
    model = AgglomerativeClustering(3, memory=str(tmp_path), connectivity=GRAPH).fit(X)
    expected = model.cut(8)
    monkeypatch.delattr(cluster._agglomerative, "build_hierarchy")
    assert_array_equal(model.set_params(n_clusters=8).fit_predict(X), expected)


def test_choose_k_fits_once(monkeypatch):
    rows, group = make_uniform_blobs(4, [[0, 0], [9, 0], [0, 11], [10, 12]], 15, 1.0)
    fits = []
    fit = AgglomerativeClustering.fit
    monkeypatch.setattr(AgglomerativeClustering, "fit", lambda *a: fits.append(a) or fit(*a))
    result = gpucluster.choose_k(rows, range(1, 7), AgglomerativeClustering(), verbose=0)
    assert len(fits) == 1
    assert result.k == result.estimator.n_clusters == result.estimator.n_clusters_ == 4
    assert_same_partition(result.labels, group)
    assert_array_equal(result.estimator.labels_, AgglomerativeClustering(4).fit_predict(rows))


@pytest.mark.parametrize("pooling_func", [np.mean, np.median])
def test_feature_agglomeration_matches_sklearn(pooling_func):
    options = {"n_clusters": 9, "pooling_func": pooling_func, "connectivity": GRAPH}
    model = assert_matches_sklearn(X.T, "FeatureAgglomeration", **options)
    expected = sklearn.cluster.FeatureAgglomeration(**options).fit(X.T)
    rows = cdist(X[:20], X)
    pooled = model.transform(rows)
    assert_allclose(pooled, expected.transform(rows))
    assert_array_equal(model.inverse_transform(pooled), expected.inverse_transform(pooled))
    assert_array_equal(model.inverse_transform(pooled[0]), expected.inverse_transform(pooled[0]))
    assert_array_equal(model.get_feature_names_out(), expected.get_feature_names_out())
    assert not hasattr(model, "fit_predict")
    with pytest.raises(ValueError, match="each of the 9 clusters"):
        model.inverse_transform(rows)
    with pytest.raises(ValueError, match="more clusters than features"):
        FeatureAgglomeration(4).fit(X)


def compute_sum_of_squares(rows):
    return float(((rows - rows.mean(axis=0)) ** 2).sum())


@pytest.mark.parametrize("offset", [0.0, 2.0**31], ids=["0", "2e9"])
def test_ward_heights_match_sums_of_squares(offset):
    """Each merge increases the within-cluster sum of squares by `height**2 / 2`."""
    X, _ = make_uniform_blobs(20, [[0, 0, 0], [4, 1, 2], [1, 5, 3]], 30, 2.0)
    children, _, _, _, heights = cluster.ward_tree(X + offset, return_distance=True)
    members = [[i] for i in range(len(X))]
    increases = []
    for left, right in children:
        a = members[left]
        b = members[right]
        members.append(a + b)
        increases.append(
            compute_sum_of_squares(X[a + b])
            - compute_sum_of_squares(X[a])
            - compute_sum_of_squares(X[b])
        )
    assert sorted(members[-1]) == list(range(len(X)))
    assert_allclose(heights**2 / 2, increases, rtol=1e-8)
    assert (np.diff(heights) >= -1e-12).all()


def test_ward_with_connectivity_is_translation_invariant():
    rows, _ = make_uniform_blobs(20, [[0, 0, 0], [4, 1, 2]], 65, 2.0)
    options = {"connectivity": GRAPH, "return_distance": True}
    baseline, translated = (cluster.ward_tree(rows + offset, **options) for offset in (0, 2.0**31))
    assert_array_equal(translated[0], baseline[0])
    assert_allclose(translated[4], baseline[4], rtol=1e-9)


@pytest.mark.large
def test_ward_on_100k_rows_fits_in_memory_limit(tmp_path):
    """The fit needs at most 3 GB, and `heights**2 / 2` sums to the total sum of squares."""
    X, group = make_uniform_blobs(21, [[0, 0], [300, 0], [0, 400], [500, 600]], 25_000, 8.0)
    body = """
        model = cluster.AgglomerativeClustering(4, compute_distances=True).fit(X)
        out = dict(labels=model.labels_, heights=model.distances_)
    """
    out = run_with_memory_limit(tmp_path, body, X=X)
    assert_same_partition(out["labels"], group)
    increases = np.sort(out["heights"]) ** 2 / 2
    assert increases.sum() == pytest.approx(compute_sum_of_squares(X), rel=1e-9)
    within_cluster_sum = sum(compute_sum_of_squares(X[group == g]) for g in range(4))
    assert increases[:-3].sum() == pytest.approx(within_cluster_sum, rel=1e-9)
