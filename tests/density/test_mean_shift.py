"""`MeanShift`, `estimate_bandwidth` and `get_bin_seeds` against references and scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import cluster as sklearn_cluster

from gpucluster import cluster
from gpucluster.algorithms.density import suppression
from gpucluster.backend import get_backend
from gpucluster.cluster import MeanShift, estimate_bandwidth, get_bin_seeds, mean_shift
from gpucluster.data import blocks
from tests.support.datasets import make_data, make_uniform_blobs
from tests.support.labels import assert_same_partition
from tests.support.reference import compute_cluster_means, compute_exact_mean

X = make_data("normal", 100, 2)
BLOBS, GROUP = make_uniform_blobs(0, [[0, 0], [9, 0], [0, 9]], [20, 30, 40], 0.5)


@pytest.mark.parametrize(
    "data, options",
    [
        (X, {}),
        (X, {"bandwidth": 0.5, "cluster_all": False}),
        (X, {"bandwidth": 0.7, "bin_seeding": True, "min_bin_freq": 3}),
        (X, {"bandwidth": 0.7, "max_iter": 0}),
        (X, {"bandwidth": 0.7, "max_iter": 2, "seeds": [[0, 0], [50, 50], [1, -1]]}),
        (X * [1, 0] + 5, {"bandwidth": 0.4, "seeds": X[:9] * [1, 0] + [5, 5.2]}),
        (np.tile(X[:12], (12, 1)), {"bandwidth": 0.9}),
        (make_data("grid", 80, 2) * [2, 3], {"bandwidth": 1.0}),
        (make_data("normal", 60, 20), {"bandwidth": 5.0}),
    ],
)
def test_fit_matches_sklearn(data, options):
    actual, expected = (
        estimator_class(**options).fit(data)
        for estimator_class in (MeanShift, sklearn_cluster.MeanShift)
    )
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, rtol=0, atol=1e-12)
    assert_array_equal(actual.labels_, expected.labels_)
    assert actual.n_iter_ == expected.n_iter_
    assert_array_equal(actual.predict(data + 0.1), expected.predict(data + 0.1))


@pytest.mark.large
def test_large_input_matches_sklearn():
    data = make_data("normal", 5000, 3)
    options = {"bandwidth": 0.8, "bin_seeding": True}
    actual, expected = (
        function(data, **options) for function in (mean_shift, sklearn_cluster.mean_shift)
    )
    assert_allclose(actual[0], expected[0], rtol=0, atol=1e-12)
    assert_array_equal(actual[1], expected[1])


def test_result_is_bitwise_identical_across_row_orders_blocks_and_devices(monkeypatch):
    centers, labels = mean_shift(X, bandwidth=0.6, device="cpu")
    monkeypatch.setattr(blocks, "MAX_BLOCK_ELEMENTS", 700)
    monkeypatch.setattr("gpucluster.algorithms.neighbors.knn._MIN_CENTERS_FOR_TREE", 1)
    actual = mean_shift(X[::-1], bandwidth=0.6)
    assert_array_equal(actual[0], centers)
    assert_array_equal(actual[1][::-1], labels)


@pytest.mark.parametrize(
    "scale, offset, outlier",
    [(1, 2.0**40, 0), (1, 0, -1e100), (2.0**664, 0, 0), (2.0**-1000, 0, 0)],
)
def test_scale_offset_and_outliers_preserve_precision(scale, offset, outlier):
    data = np.vstack([BLOBS + offset, [[outlier - 30, 0]]]) * scale
    group = np.append(GROUP, 3)
    centers, labels = mean_shift(data, bandwidth=2 * scale)
    assert_same_partition(labels, group)
    means = [
        compute_exact_mean(data[group == g], np.ones((group == g).sum())) for g in (2, 1, 0, 3)
    ]
    assert_allclose(centers, means, rtol=3e-16, atol=1e-15 * scale)


def test_float32_centers_reproduce_labels():
    model = MeanShift(bandwidth=0.6).fit((X + 3000).astype(np.float32))
    assert model.cluster_centers_.dtype == np.float32
    assert_array_equal(model.predict((X + 3000).astype(np.float32)), model.labels_)


@pytest.mark.parametrize("bin_seeding", [False, True])
def test_zero_estimated_bandwidth_returns_distinct_rows(bin_seeding):
    data = np.repeat([[0.1, 3.0], [0.7, 1e-9]], 5, axis=0)
    centers, labels = mean_shift(data, bin_seeding=bin_seeding)
    assert_array_equal(centers[labels], data)


@pytest.mark.parametrize("shape", ["chain", "cloud", "apart"])
def test_suppression_matches_greedy_reference(shape, monkeypatch):
    monkeypatch.setattr(suppression, "_MAX_ROWS_FOR_SEQUENTIAL", 20)
    rows = {"chain": np.arange(100.0)[:, None] * [0.3, 0], "cloud": X, "apart": X * 9}[shape]
    is_neighbor = cdist(rows, rows) <= 0.5
    kept_indices = []
    for row in range(len(rows)):
        kept_indices += [] if is_neighbor[row, kept_indices].any() else [row]
    backend = get_backend(None)
    actual = suppression.suppress_near_duplicates(backend, backend.to_device(rows), 0.5)
    assert_array_equal(backend.to_host(actual), rows[kept_indices])


@pytest.mark.parametrize("kind", ["normal", "far", "grid", "outlier"])
@pytest.mark.parametrize("quantile", [0, 0.3, 1])
def test_bandwidth_matches_reference(kind, quantile):
    data = make_data(kind, 150, 2, np.float32)
    expected = np.sort(cdist(data, data))[:, max(1, int(150 * quantile)) - 1].mean()
    assert estimate_bandwidth(data, quantile=quantile) == pytest.approx(expected, rel=1e-14)


def test_sampled_bandwidth_matches_sklearn():
    options = {"quantile": 0.2, "n_samples": 40, "random_state": 3}
    expected = sklearn_cluster.estimate_bandwidth(X, **options)
    assert estimate_bandwidth(X, **options) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("bin_size, min_bin_freq", [(0.5, 1), (1.0, 4), (0, 1)])
def test_bin_seeds_match_sklearn(bin_size, min_bin_freq):
    assert_array_equal(
        get_bin_seeds(X, bin_size, min_bin_freq),
        sklearn_cluster.get_bin_seeds(X, bin_size, min_bin_freq),
    )


def test_singleton_bins_warn_and_return_rows():
    with pytest.warns(UserWarning, match="Binning data failed"):
        assert_array_equal(get_bin_seeds(X, 1e-6), X)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: mean_shift(X * np.nan, bandwidth=1), "X contains NaN"),
        (lambda: mean_shift(sparse.csr_array(X)), "X is sparse"),
        (lambda: mean_shift(X, bandwidth=0), "bandwidth"),
        (lambda: mean_shift(X, bandwidth=1, seeds=np.eye(3)), "seeds has 3 features"),
        (lambda: mean_shift(X, bandwidth=1, seeds=X * np.nan), "seeds contains NaN"),
        (lambda: mean_shift(X, bandwidth=1, seeds=X + 99), "No point was within"),
        (lambda: mean_shift(X, bandwidth=1, bin_seeding=True, min_bin_freq=99), "min_bin_freq=99"),
        (lambda: estimate_bandwidth(X, quantile=2), "quantile"),
        (lambda: estimate_bandwidth(np.vstack([X, [np.inf, 0]]), n_samples=2), "infinity"),
        (lambda: get_bin_seeds(X, -1), "bin_size"),
        (lambda: get_bin_seeds(X * 1e10, 1e-300), "too small"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_bin_seeding_finds_groups_in_200_dimensions():
    """Groups narrower than the bandwidth are found even when no grid seed lies near a point."""
    centers = 2.0 * np.random.RandomState(18).randint(-3, 4, (3, 200)) + 0.5
    X, group = make_uniform_blobs(18, centers, 20, 0.1)
    assert_array_equal(cdist(X, X) < 2.0, group[:, None] == group)
    model = cluster.MeanShift(bandwidth=2.0, bin_seeding=True).fit(X)
    assert_same_partition(model.labels_, group)
    actual = model.cluster_centers_[model.labels_]
    assert_allclose(actual, compute_cluster_means(X, group)[group], rtol=0, atol=1e-9)
