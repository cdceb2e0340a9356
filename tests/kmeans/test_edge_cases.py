"""`KMeans` with extreme magnitudes, duplicate rows, weights, metrics and thread counts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from gpucluster import cluster
from tests.support.datasets import make_uniform_blobs, select_first_rows
from tests.support.labels import assert_same_partition
from tests.support.processes import run_with_memory_limit
from tests.support.reference import compute_cluster_means, run_lloyd_to_convergence


def test_close_float32_groups_at_large_offset_are_separated():
    """Groups that float32 can resolve get the correct labels, centers and inertia."""
    centers = np.array([-1024 - 1 / 64, -1024 + 1 / 64, 1024 - 1 / 64, 1024 + 1 / 64])
    order = np.random.RandomState(1).permutation(80)
    group = np.repeat(np.arange(4), 20)[order]
    exact = (centers[group] + np.tile([-1, 1], 40)[order] / 1024)[:, None]
    X = exact.astype(np.float32)
    assert_array_equal(X, exact)
    model = cluster.KMeans(4, init=select_first_rows(X, group), n_init=1, tol=0).fit(X)
    assert_array_equal(model.labels_, group)
    assert_allclose(model.cluster_centers_[:, 0], centers, rtol=0, atol=2.0**-13)
    assert model.inertia_ == pytest.approx(80 / 1024**2, rel=1e-4)


@pytest.mark.parametrize("scale", [2.0**664, 2.0**-664], ids=["1e200", "1e-200"])
def test_fit_is_scale_invariant(scale):
    """Scaling `X` scales the centers and preserves the labels, even if squares overflow."""
    X, group = make_uniform_blobs(2, [[1, 2], [9, 3], [4, 12]], 25, 1.0)
    init = select_first_rows(X, group) * scale
    model = cluster.KMeans(3, init=init, n_init=1, tol=0).fit(X * scale)
    assert_array_equal(model.labels_, group)
    assert_allclose(model.cluster_centers_ / scale, compute_cluster_means(X, group), rtol=1e-12)


@pytest.mark.parametrize("dtype, offset", [("float64", 0), ("float32", 3000)])
def test_labels_match_predict(dtype, offset):
    """Even after an early stop, `labels_` equals `predict(X)` and indexes the nearest center."""
    X = (np.random.RandomState(3).normal(size=(2000, 3)) + offset).astype(dtype)
    model = cluster.KMeans(7, n_init=1, max_iter=2, random_state=0).fit(X)
    assert_array_equal(model.labels_, model.predict(X))
    distances = cdist(X, model.cluster_centers_)
    excess = distances[np.arange(len(X)), model.labels_] - distances.min(axis=1)
    assert excess.max() <= 4 * np.spacing(np.abs(X).max())


@pytest.mark.filterwarnings("ignore")
def test_fewer_distinct_points_than_clusters_give_zero_inertia():
    """With more clusters than distinct points, each point equals a center and none is NaN."""
    X, group = make_uniform_blobs(4, [[0, 1], [6, -2], [3, 8]], [9, 4, 13], 0.0)
    model = cluster.KMeans(5, n_init=3, random_state=0).fit(X)
    assert model.cluster_centers_.shape == (5, 2)
    assert np.isfinite(model.cluster_centers_).all()
    assert_same_partition(model.labels_, group)
    assert_allclose(model.cluster_centers_[model.labels_], X, rtol=0, atol=1e-12)
    assert model.inertia_ == pytest.approx(0, abs=1e-20)


@pytest.mark.large
def test_fit_is_bitwise_identical_across_thread_counts(tmp_path):
    """One seed gives the same labels, centers and inertia, bit for bit, on 1, 2 or 4 threads."""
    X = np.random.RandomState(5).normal(size=(20_000, 6)).astype(np.float32)
    body = """
        model = cluster.KMeans(12, n_init=1, max_iter=40, random_state=0).fit(X)
        out = dict(labels=model.labels_, centers=model.cluster_centers_, inertia=model.inertia_)
    """
    expected = run_with_memory_limit(tmp_path, body, n_threads=1, X=X)
    for n_threads in (2, 4):
        actual = run_with_memory_limit(tmp_path, body, n_threads=n_threads, X=X)
        for name in expected:
            assert_array_equal(actual[name], expected[name], err_msg=f"{name}, {n_threads} threads")


def test_integer_weights_match_repeated_rows():
    """With the same `init`, an integer weight is equivalent to that many copies of the row."""
    rng = np.random.RandomState(6)
    X = rng.normal(size=(150, 2))
    weights = rng.randint(0, 6, len(X))
    init = X[weights > 0][:4]
    labels, centers, inertia = run_lloyd_to_convergence(np.repeat(X, weights, axis=0), init)
    model = cluster.KMeans(4, init=init, n_init=1, tol=0).fit(X, sample_weight=weights)
    assert_array_equal(np.repeat(model.labels_, weights), labels)
    assert_allclose(model.cluster_centers_, centers, rtol=0, atol=1e-12)
    assert model.inertia_ == pytest.approx(inertia, rel=1e-10)


@pytest.mark.parametrize("metric", ["manhattan", "cosine"])
def test_assignment_uses_requested_metric(metric):
    """Each point is assigned to the nearest center under `metric`; cosine ignores row norms."""
    rng = np.random.RandomState(7)
    X, group = make_uniform_blobs(7, [[20, 2, 1], [3, 18, 9], [-8, -5, 16]], 30, 0.5)
    if metric == "cosine":
        X = X * 10.0 ** rng.uniform(-3, 3, (len(X), 1))
    model = cluster.KMeans(3, metric=metric, n_init=10, random_state=0).fit(X)
    assert_same_partition(model.labels_, group)
    queries = rng.uniform(-20, 20, (500, 3))
    distances = cdist(queries, model.cluster_centers_, metric.replace("manhattan", "cityblock"))
    assert_array_equal(model.predict(queries), distances.argmin(axis=1))
