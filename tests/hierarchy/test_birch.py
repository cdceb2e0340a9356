"""`Birch` against scikit-learn, the invariants of its CF tree, and `partial_fit`."""

import pickle

import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.mixture import GaussianMixture

from gpucluster import Birch, KMeans, load, save
from gpucluster.backend.host.cf_tree import FeatureTree
from tests.support.datasets import make_data, make_uniform_blobs
from tests.support.labels import assert_same_partition
from tests.support.reference import compute_cluster_means

ROWS = make_data("normal", 300, 3)


def sort_rows(centers):
    return centers[np.lexsort(centers.T)]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "d, threshold, branching_factor",
    [(1, 0.002, 2), (2, 0.05, 3), (3, 0.2, 8), (2, 0.03, 50), (19, 3, 16)],
)
def test_subclusters_match_sklearn(d, threshold, branching_factor):
    X = np.random.default_rng(d).standard_normal((2000, d))
    options = {"threshold": threshold, "branching_factor": branching_factor, "n_clusters": 5}
    actual = Birch(**options).fit(X)
    expected = sklearn.cluster.Birch(**options).fit(X)
    assert not actual.root_.is_leaf
    assert_allclose(*(sort_rows(m.subcluster_centers_) for m in (actual, expected)), atol=1e-12)
    assert_same_partition(actual.labels_, expected.labels_)


@pytest.mark.cpu_only
def test_each_entry_equals_sum_of_its_subtree():
    model = Birch(threshold=0.3, branching_factor=4, n_clusters=None).fit(ROWS)

    def sum_node_features(node):
        feature_sums = np.zeros(5)
        assert len(node.subclusters_) == len(node.centroids_) == len(node.squared_norm_) <= 4
        for entry in node.subclusters_:
            entry_features = [entry.n_samples_, entry.squared_sum_, *entry.linear_sum_]
            if node.is_leaf:
                assert entry.child_ is None and entry.radius <= 0.3
            else:
                assert_allclose(entry_features, sum_node_features(entry.child_), atol=1e-10)
            feature_sums += entry_features
        return feature_sums

    assert_allclose(
        sum_node_features(model.root_), [300, (ROWS**2).sum(), *ROWS.sum(axis=0)], atol=1e-10
    )
    leaves = [model.dummy_leaf_]
    while leaf := leaves[-1].next_leaf_:
        assert leaf.prev_leaf_ == leaves[-1]
        leaves.append(leaf)
    assert_array_equal(np.vstack([leaf.centroids_ for leaf in leaves]), model.subcluster_centers_)


@pytest.mark.parametrize("offset", [0.0, 2.0**31])
def test_subclusters_are_translation_invariant(offset):
    """Tight, well separated groups each become one subcluster at any `offset`."""
    X, group = make_uniform_blobs(19, [[0, 0], [9, 0], [0, 11], [10, 12], [21, 5]], 20, 0.125)
    model = Birch(threshold=0.5, n_clusters=None).fit(X + offset)
    assert len(model.subcluster_centers_) == 5
    assert_same_partition(model.labels_, group)
    actual = model.subcluster_centers_[model.labels_] - offset
    assert_allclose(actual, compute_cluster_means(X, group)[group], rtol=0, atol=1e-5)


@pytest.mark.parametrize("scale", [2.0**-700, 2.0**700])
def test_fit_is_scale_invariant(scale):
    baseline = Birch().fit(ROWS)
    scaled = Birch(threshold=0.5 * scale).fit(ROWS * scale)
    assert_array_equal(scaled.subcluster_centers_, baseline.subcluster_centers_ * scale)
    assert_array_equal(scaled.labels_, baseline.labels_)


def test_pickled_batches_of_growing_values_equal_one_fit():
    X = ROWS * np.geomspace(0.01, 100, 300)[:, None]
    model, single_fit = (
        Birch(threshold=0.02, branching_factor=20, n_clusters=None) for _ in range(2)
    )
    for batch in np.split(X, [1, 5, 150, 200]):
        model = pickle.loads(pickle.dumps(model.partial_fit(batch)))
    assert_array_equal(model.subcluster_centers_, single_fit.fit(X).subcluster_centers_)
    assert_array_equal(model.labels_, single_fit.labels_[200:])
    model.set_params(n_clusters=4).partial_fit()
    assert_array_equal(model.predict(X), single_fit.set_params(n_clusters=4).fit_predict(X))
    assert sum(entry.n_samples_ for entry in model.fit(X[-5:]).root_.subclusters_) == 5


@pytest.mark.cpu_only
@pytest.mark.parametrize("new_branching_factor", [2, 10**12])
def test_branching_factor_can_change_between_batches(new_branching_factor):
    model = Birch(threshold=1e-9, branching_factor=9, n_clusters=None).partial_fit(ROWS[:100])
    model.set_params(branching_factor=new_branching_factor).partial_fit(ROWS[100:])
    assert_array_equal(sort_rows(model.subcluster_centers_), sort_rows(ROWS))


def fit_small_batches(X=ROWS, **parameters):
    """The last batches are small relative to the tree, so their work is deferred."""
    model = Birch(threshold=1e-3, **parameters)
    for batch in np.array_split(X, 43):
        model.partial_fit(batch)
    assert "subcluster_centers_" not in vars(model)
    return model


@pytest.mark.cpu_only
@pytest.mark.parametrize("parameters", [{}, {"n_clusters": None, "compute_labels": False}])
def test_small_batches_take_linear_work(monkeypatch, parameters):
    """The number of copied entries and exported centers is linear in the number of rows."""
    entry_counts = []
    for name, method in (
        ("copy_with_scale", FeatureTree.copy_with_scale),
        ("get_leaf_means", FeatureTree.get_leaf_means),
    ):

        def count_entries(tree, *arguments, method=method):
            entry_counts.append(len(tree.list_subclusters()))
            return method(tree, *arguments)

        monkeypatch.setattr(FeatureTree, name, count_entries)
    X = make_data("normal", 4000, 20)
    model = Birch(**parameters)
    for batch in np.split(X, 400):
        model.partial_fit(batch)
    assert len(model.subcluster_centers_) == len(X)
    assert sum(entry_counts) < 6 * len(X)


@pytest.mark.parametrize("access", ["attribute", "pickle", "save", "large_batch"])
def test_deferred_batches_equal_one_fit(access, tmp_path):
    X = ROWS * np.geomspace(1, 100, 300)[:, None]
    model = fit_small_batches(X)
    last_row_count = len(np.array_split(X, 43)[-1])
    if access == "pickle":
        model = pickle.loads(pickle.dumps(model))
    elif access == "save":
        save(model, tmp_path / "model.gpucluster")
        model = load(tmp_path / "model.gpucluster")
    elif access == "large_batch":
        model.partial_fit(ROWS)
        X = np.vstack([X, ROWS])
        last_row_count = len(ROWS)
    expected = Birch(threshold=1e-3).fit(X)
    assert_array_equal(model.labels_, expected.labels_[-last_row_count:])
    assert_array_equal(model.subcluster_centers_, expected.subcluster_centers_)
    assert_array_equal(model.subcluster_labels_, expected.subcluster_labels_)


@pytest.mark.cpu_only
def test_deferred_batch_ignores_later_changes_of_rows_and_parameters():
    X = ROWS.copy()
    model = fit_small_batches(X, n_clusters=4).set_params(n_clusters=2, threshold=9.0)
    X[:] = 0
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit(np.full_like(ROWS[:2], np.nan))
    assert sum(entry.n_samples_ for entry in model.root_.subclusters_) == len(ROWS)
    assert_array_equal(model.predict(ROWS), Birch(threshold=1e-3, n_clusters=4).fit_predict(ROWS))


@pytest.mark.cpu_only
def test_interrupted_deferred_fit_restarts(monkeypatch):
    model = fit_small_batches()

    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Birch, "_predict_labels", raise_interrupt)
        model.predict(ROWS)
    assert_array_equal(model.predict(ROWS), Birch(threshold=1e-3).fit_predict(ROWS))


@pytest.mark.cpu_only
def test_interrupted_batch_leaves_model_unchanged(monkeypatch):
    model = Birch().partial_fit(ROWS[:100])
    insert = FeatureTree.insert_rows

    def insert_and_interrupt(*arguments):
        insert(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FeatureTree, "insert_rows", insert_and_interrupt)
        model.partial_fit(ROWS[100:])
    model.partial_fit(ROWS[100:])
    assert_array_equal(model.subcluster_centers_, Birch().fit(ROWS).subcluster_centers_)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sparse_input_matches_dense(dtype):
    X = np.where(ROWS > 0, ROWS, 0).astype(dtype)
    dense = Birch(threshold=0.3).fit(X)
    model = Birch(threshold=0.3).fit(sparse.csc_array(X))
    assert_array_equal(model.subcluster_centers_, dense.subcluster_centers_)
    assert_array_equal(model.labels_, dense.labels_)
    distances = model.transform(sparse.csr_array(X))
    assert distances.dtype == model.subcluster_centers_.dtype == dtype
    assert_allclose(distances, cdist(X, model.subcluster_centers_), rtol=1e-5)


@pytest.mark.large
@pytest.mark.parametrize("d", [2, 12])
def test_labels_are_nearest_of_many_subclusters(d):
    X = make_data("normal", 9000, d)
    model = Birch(threshold=0.005, n_clusters=None).fit(X)
    assert len(model.subcluster_centers_) > 5000
    assert_array_equal(model.labels_[::30], cdist(X[::30], model.subcluster_centers_).argmin(1))


@pytest.mark.parametrize("estimator_class", [KMeans, sklearn.cluster.KMeans, GaussianMixture])
def test_global_clusterer_can_be_any_estimator(estimator_class):
    model = Birch(n_clusters=estimator_class(4, random_state=0), compute_labels=False)
    labels = model.fit_predict(ROWS)
    expected = estimator_class(4, random_state=0).fit_predict(model.subcluster_centers_)
    assert_array_equal(model.subcluster_labels_, expected)
    assert_array_equal(labels, expected[cdist(ROWS, model.subcluster_centers_).argmin(axis=1)])
    assert not hasattr(model, "labels_")


def test_too_few_subclusters_warn():
    with pytest.warns(ConvergenceWarning, match=r"subclusters found \(1\)"):
        assert not Birch(threshold=1e300).fit_predict(ROWS).any()
    assert not Birch(n_clusters=1).fit_predict(ROWS[:1]).any()


def test_invalid_input_raises():
    for options in {"threshold": 0}, {"branching_factor": 1}, {"n_clusters": "many"}:
        with pytest.raises(ValueError, match=next(iter(options))):
            Birch(**options).fit(ROWS)
    with pytest.raises(NotFittedError):
        Birch().partial_fit()
    model = Birch().fit(ROWS)
    for call in model.partial_fit, model.predict, model.transform:
        with pytest.raises(ValueError, match="X contains NaN"):
            call(ROWS * np.nan)
        with pytest.raises(ValueError, match="expecting 3 features"):
            call(ROWS[:, :2])
