"""`MiniBatchKMeans.fit` and `partial_fit` against scikit-learn and references."""

import pickle

import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from gpucluster import MiniBatchKMeans
from tests.support import reference
from tests.support.datasets import make_data, make_uniform_blobs
from tests.support.labels import assert_same_partition

ESTIMATOR_CLASSES = MiniBatchKMeans, sklearn.cluster.MiniBatchKMeans


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"init": "random", "reassignment_ratio": 0.4},
        {"tol": 1e-2, "max_no_improvement": None},
        {"compute_labels": False, "n_init": 2, "init_size": 90},
    ],
)
def test_fit_matches_sklearn(options, convert):
    X = convert(make_data("normal", 900, 4))
    weights = np.random.default_rng(0).uniform(0, 3, 900) if options else None
    actual, expected = (
        estimator_class(6, batch_size=100, max_iter=4, random_state=1, **options).fit(
            X, sample_weight=weights
        )
        for estimator_class in ESTIMATOR_CLASSES
    )
    assert (actual.n_steps_, actual.n_iter_) == (expected.n_steps_, expected.n_iter_)
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, atol=1e-12)
    assert actual.inertia_ == pytest.approx(expected.inertia_)
    assert_array_equal(getattr(actual, "labels_", None), getattr(expected, "labels_", None))


def test_partial_fit_matches_sklearn_across_pickling():
    actual, expected = (estimator_class(5, random_state=0) for estimator_class in ESTIMATOR_CLASSES)
    for seed in range(5):
        X = make_data("normal", 120, 3, seed=seed)
        weights = np.random.default_rng(seed).uniform(1, 2, 120) * 3.0**seed
        actual = pickle.loads(pickle.dumps(actual.partial_fit(X, sample_weight=weights)))
        expected.partial_fit(X, sample_weight=weights)
        assert_allclose(actual.cluster_centers_, expected.cluster_centers_, atol=1e-12)
        assert_array_equal(actual.labels_, expected.labels_)
    assert actual.n_steps_ == 5


def test_cosine_partial_fit_gives_normalized_mean():
    X = make_data("normal", 300, 4) + 0.3
    model = MiniBatchKMeans(1, metric="cosine")
    for batch in np.split(X, [7, 100, 101]):
        model.partial_fit(batch)
    mean = reference.normalize_rows(X).mean(axis=0, keepdims=True)
    assert_allclose(model.cluster_centers_, reference.normalize_rows(mean), atol=1e-12)


def test_manhattan_centers_are_medians_rather_than_means():
    X = np.random.default_rng(0).lognormal(0, 1.5, (3000, 2))
    model = MiniBatchKMeans(1, metric="manhattan", batch_size=200, random_state=0).fit(X)
    assert_allclose(model.cluster_centers_[0], np.median(X, axis=0), rtol=0.1)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
def test_separated_groups_are_recovered(convert, metric):
    X, group = make_uniform_blobs(0, [[20, 2, 1], [3, 18, 9], [-8, -5, 16]], 100, 0.5)
    model = MiniBatchKMeans(3, metric=metric, batch_size=64, max_iter=3, random_state=0)
    assert_same_partition(model.fit_predict(convert(X)), group)
    min_rdists = reference.compute_rdists(X, model.cluster_centers_, metric).min(axis=1)
    assert model.inertia_ == pytest.approx(min_rdists.sum())


def test_rejected_batch_leaves_state_unchanged():
    X = make_data("normal", 50, 2)
    baseline, model = (MiniBatchKMeans(3, random_state=0).partial_fit(X) for _ in range(2))
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit(X * np.nan)
    assert_array_equal(*(m.partial_fit(X + 1).cluster_centers_ for m in (baseline, model)))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize(
    "first_dtype, second_dtype", [(np.float32, np.float64), (np.float64, np.float32)]
)
def test_batch_dtype_and_size_can_change(first_dtype, second_dtype, metric):
    X = make_data("normal", 50, 2, np.float32)
    model, baseline = (
        MiniBatchKMeans(3, metric=metric, random_state=0).partial_fit(X.astype(first_dtype))
        for _ in "ab"
    )
    previous_centers = model.cluster_centers_
    snapshot = previous_centers.copy()
    assert model.partial_fit(X[:21].astype(second_dtype)).labels_.shape == (21,)
    assert model.cluster_centers_.dtype == first_dtype
    assert_array_equal(
        model.cluster_centers_, baseline.partial_fit(X[:21].astype(first_dtype)).cluster_centers_
    )
    assert_array_equal(previous_centers, snapshot)


@pytest.mark.parametrize("compute_labels", [True, False])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("repeats", [1, 2 ** (np.arange(18) // 3)], ids=["distinct", "repeated"])
def test_no_cluster_is_empty_while_distinct_rows_remain(repeats, convert, metric, compute_labels):
    X = convert(np.repeat(np.random.default_rng(2).normal(0, 50, (18, 3)), repeats, axis=0))
    options = {"metric": metric, "compute_labels": compute_labels, "max_iter": 12}
    for n_clusters in 12, 18:
        model = MiniBatchKMeans(n_clusters, init="random", n_init=1, random_state=0, **options)
        labels = model.fit_predict(X)
        assert len(set(labels)) == n_clusters
        assert_array_equal(labels, model.predict(X))


def test_more_clusters_than_distinct_rows_separates_all_rows():
    X = np.repeat(np.arange(5.0), 4)[:, None]
    model = MiniBatchKMeans(8, init=np.zeros((8, 1)), max_iter=1, random_state=0).fit(X)
    assert len(set(model.labels_)) == 5
    assert model.inertia_ == 0
