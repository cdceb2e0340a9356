"""`KMeans` against an exact Lloyd reference and scikit-learn."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from gpucluster import set_num_threads
from gpucluster.cluster import KMeans, MiniBatchKMeans, k_means
from tests.support import reference
from tests.support.datasets import DATA_KINDS, make_data
from tests.support.kmeans import (
    assert_kmeans_correct_for_data_kind,
    assert_kmeans_correct_for_shape,
    assert_kmeans_matches_reference,
    select_distinct_centers,
)

METRICS = ("euclidean", "manhattan", "cosine")


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("metric", METRICS)
def test_iterations_are_bitwise_identical_to_reference(metric, kind, dtype):
    assert_kmeans_correct_for_data_kind(metric, kind, dtype)


@pytest.mark.large
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    "kind, d, k", [("normal", 2, 150), ("far", 3, 100), ("outlier", 2, 90), ("tight", 16, 45)]
)
def test_pruned_iterations_match_reference(kind, d, k, metric):
    X = make_data(kind, 6000, d + (metric == "cosine"), np.float32)
    assert_kmeans_matches_reference(X, k, 12, metric)


@pytest.mark.large
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", DATA_KINDS)
def test_bounds_never_prune_nearest_center(kind, metric):
    """At this row count, the bounds are reduced only by the shifts of neighboring centers."""
    for d, k, dtype in (4, 12, np.float64), (9, 150, np.float32):
        X = make_data(kind, 40_000, d, dtype)
        init = select_distinct_centers(X[:4000], k, metric)
        for max_iter in 3, 25:
            model = KMeans(k, init=init, max_iter=max_iter, tol=0, metric=metric).fit(X)
            assert_array_equal(model.labels_, model.predict(X))
        expected = reference.compute_rdists(X[::40], model.cluster_centers_, metric).argmin(axis=1)
        assert_array_equal(model.labels_[::40], expected)


@pytest.mark.cpu_only
@pytest.mark.parametrize("metric", METRICS)
def test_concurrent_callers_with_many_threads_agree_with_one_thread(metric):
    X = make_data("skewed", 60_000, 9, np.float32)

    def fit_centers(_):
        return KMeans(40, max_iter=10, metric=metric, random_state=0).fit(X).cluster_centers_

    try:
        set_num_threads(1)
        expected = fit_centers(None)
        set_num_threads(7)
        with ThreadPoolExecutor(3) as pool:
            for centers in pool.map(fit_centers, range(6)):
                assert_array_equal(centers, expected)
    finally:
        set_num_threads(None)


@pytest.mark.kernels
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("weighted", [False, True])
def test_weighted_zero_and_sparse_rows_match_reference(weighted, convert, metric):
    rng = np.random.default_rng(2)
    X = make_data("normal", 200, 11) * (rng.random((200, 11)) < np.linspace(0.1, 0.9, 11))
    X[[20, 50]] = 0
    weights = rng.integers(0, 4, 200).astype(float) if weighted else None
    assert_kmeans_matches_reference(X, 4, 5, metric, weights, convert)


@pytest.mark.kernels
@pytest.mark.parametrize("k, d", [(1, 1), (65, 40), (3, 300)])
def test_cluster_sum_shapes_match_reference(k, d):
    assert_kmeans_correct_for_shape(k, d)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(5))
def test_sums_are_rounded_once_over_any_range(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((64, 30)) * 2.0 ** rng.integers(-60 * seed, 60 * seed + 1, (64, 30))
    X[32:48, :15] = -X[:16, :15]
    X[:, 29] = [1, 2.0**-53, 2.0**-200 * (-1) ** seed] + [0] * 61  # the tiny term breaks a tie
    center = KMeans(1, init=X[:1], max_iter=1).fit(X).cluster_centers_[0]
    assert_array_equal(center, reference.compute_exact_mean(X, np.ones(64)))


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("seed", range(3))
def test_fit_matches_sklearn(seed, convert, init):
    X = convert(make_data("normal", 500, 4, seed=seed))
    weights = np.random.default_rng(seed).uniform(0.1, 5, 500) if seed else None
    options = {"n_clusters": 6, "init": init, "n_init": 2, "tol": 1e-3, "random_state": seed}
    actual = KMeans(**options).fit(X, sample_weight=weights)
    expected = sklearn.cluster.KMeans(**options).fit(X, sample_weight=weights)
    assert_array_equal(actual.labels_, expected.labels_)
    assert actual.n_iter_ == expected.n_iter_
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, atol=1e-12)
    assert_allclose(actual.transform(X), expected.transform(X), atol=1e-7)
    assert actual.score(X, sample_weight=weights) == pytest.approx(-expected.inertia_)
    assert_array_equal(actual.get_feature_names_out(), expected.get_feature_names_out())


@pytest.mark.parametrize("metric", METRICS)
def test_empty_clusters_relocate_to_farthest_rows(metric):
    X = np.abs(make_data("normal", 100, 3))
    init = np.vstack([X[:2], np.full((2, 3), -50.0)])
    model = KMeans(4, init=init, max_iter=1, metric=metric).fit(X)
    farthest_rows = X[np.argsort(-reference.compute_rdists(X, init, metric).min(axis=1))[:2]]
    expected = reference.normalize_rows(farthest_rows) if metric == "cosine" else farthest_rows
    assert_allclose(model.cluster_centers_[2:], expected)


def test_fit_with_relocation_matches_sklearn():
    X = make_data("normal", 300, 2)
    init = np.vstack([X[:4], [[1e3, 1e3]]])
    actual, expected = (
        estimator_class(5, init=init, tol=0).fit(X)
        for estimator_class in (KMeans, sklearn.cluster.KMeans)
    )
    assert_array_equal(actual.labels_, expected.labels_)
    assert actual.n_iter_ == expected.n_iter_


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_too_few_distinct_rows_warn_and_stop(metric, dtype):
    X = np.repeat([[0.1, 0.7], [0.3, 0.2]], [3, 7], axis=0).astype(dtype)
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(2\)"):
        model = KMeans(9, tol=0, metric=metric, random_state=0).fit(X)
    assert model.n_iter_ == 1
    assert model.inertia_ < 100 * np.finfo(dtype).eps ** 2


def test_rounding_of_huge_duplicates_does_not_block_relocation():
    X = np.vstack([np.full((3, 1), 0.1 * 2.0**80), [[0.0], [1.0], [5.0]]])
    init = np.array([[np.nextafter(X[0, 0], 0)], [0.0], [-50.0]])
    assert KMeans(3, init=init, max_iter=1).fit(X).cluster_centers_[2] == 5


def test_float32_rows_one_ulp_apart_allow_relocation():
    X = np.float32([[2**23], [2**23], [2**23 + 1]])
    assert KMeans(2, init=np.float32([[2**23], [0]])).fit(X).inertia_ == 0


@pytest.mark.parametrize("estimator_class", [KMeans, MiniBatchKMeans])
@pytest.mark.parametrize("integer_type", [np.uint8, np.int64])
def test_numpy_scalars_act_as_python_numbers(estimator_class, integer_type):
    X = make_data("normal", 300, 2)
    options = {"n_clusters": 100, "max_iter": 2, "n_init": 2}
    if estimator_class is MiniBatchKMeans:
        options.update(batch_size=200, init_size=250, max_no_improvement=3)
    baseline = estimator_class(**options, tol=0.25, random_state=0).fit(X)
    options = {name: integer_type(value) for name, value in options.items()}
    model = estimator_class(**options, tol=np.float32(0.25), random_state=0).fit(X)
    assert_array_equal(model.cluster_centers_, baseline.cluster_centers_)
    assert model.n_iter_ == baseline.n_iter_


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_medians_are_exact_at_range_limits(dtype):
    rng = np.random.default_rng(0)
    limits = np.finfo(dtype)
    tiny = rng.integers(0, 8, (41, 40)) * limits.smallest_subnormal
    for X in tiny.astype(dtype), (rng.uniform(-1, 1, (41, 40)) * limits.max).astype(dtype):
        model = KMeans(1, init=X[:1], metric="manhattan", max_iter=1).fit(X)
        assert_array_equal(model.cluster_centers_[0], np.sort(X, axis=0)[20])


@pytest.mark.parametrize("estimator_class", [KMeans, MiniBatchKMeans])
def test_zero_rows_do_not_move_cosine_centers(estimator_class):
    X = np.vstack([np.zeros((30, 2)), [[2.0, 0]] * 10, [[0, 5.0]] * 10])
    model = estimator_class(2, metric="cosine", random_state=0).fit(X)
    assert sorted(model.cluster_centers_.tolist()) == [[0, 1], [1, 0]]
    assert not model.labels_[:30].any()
    assert model.inertia_ == 30
    assert_array_equal(model.transform(X[:1]), [[1, 1]])


@pytest.mark.parametrize("estimator_class", [KMeans, MiniBatchKMeans])
@pytest.mark.parametrize("scale", [2.0**700, 2.0**-700])
def test_fit_is_scale_invariant(estimator_class, scale):
    X = make_data("normal", 200, 3)
    baseline, scaled = (
        estimator_class(4, n_init=3, max_iter=8, random_state=0).fit(X * s) for s in (1, scale)
    )
    assert_array_equal(scaled.labels_, baseline.labels_)
    assert_array_equal(scaled.cluster_centers_ / scale, baseline.cluster_centers_)


def test_huge_outlier_preserves_precision_of_other_centers():
    X = make_data("normal", 200, 3)
    baseline = KMeans(3, init=X[:3], tol=0).fit(X)
    with_outlier = np.vstack([X, [[1e250, 0, 0]]])
    model = KMeans(4, init=with_outlier[[0, 1, 2, -1]], tol=0).fit(with_outlier)
    assert_array_equal(model.cluster_centers_[:3], baseline.cluster_centers_)
    assert model.inertia_ == pytest.approx(baseline.inertia_, 1e-12)


def test_callable_init_receives_copy_and_random_state():
    X = make_data("normal", 60, 2)
    calls = []

    def select_centers(rows, k, random_state):
        calls.append(random_state)
        centers = rows[:k].copy()
        rows[:] = 0
        return centers

    model = KMeans(3, init=select_centers, random_state=0).fit(X)
    assert len(calls) == 10
    assert isinstance(calls[0], np.random.RandomState)
    assert_array_equal(model.labels_, KMeans(3, init=X[:3]).fit(X).labels_)


def test_array_init_runs_once_and_is_not_modified():
    X = make_data("normal", 60, 2)
    init = X[:3].copy()
    with pytest.warns(RuntimeWarning, match="starts once"):
        KMeans(3, init=init, n_init=4).fit(X)
    assert_array_equal(init, X[:3])


def test_function_matches_estimator():
    X = make_data("normal", 100, 3)
    model = KMeans(4, metric="manhattan", random_state=1).fit(X)
    centers, labels, *rest = k_means(X, 4, metric="manhattan", random_state=1, return_n_iter=True)
    assert_array_equal(centers, model.cluster_centers_)
    assert_array_equal(labels, model.labels_)
    assert rest == [model.inertia_, model.n_iter_]


@pytest.mark.cpu_only
def test_sparse_medians_do_not_copy_data():
    X = sparse.random_array((40_000, 2000), density=0.04, format="csr", rng=0)
    model = KMeans(3, init="random", n_init=1, max_iter=2, metric="manhattan")
    model.fit(X[:100])
    tracemalloc.start()
    try:
        model.fit(X)
        assert tracemalloc.get_traced_memory()[1] < X.data.nbytes
    finally:
        tracemalloc.stop()
