"""Assertions on k-means fits and k-means++ initialization."""

import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_array_equal

from gpucluster.cluster import KMeans, kmeans_plusplus
from tests.support import reference
from tests.support.datasets import make_data


def assert_same_fit_on_both_devices(estimator_class, X, k, weights=None, **options):
    cpu, gpu = (
        estimator_class(k, random_state=3, device=device, **options).fit(X, sample_weight=weights)
        for device in ("cpu", "cuda")
    )
    assert gpu.device_.startswith("cuda:")
    assert_array_equal(gpu.labels_, cpu.labels_)
    assert_array_equal(gpu.cluster_centers_, cpu.cluster_centers_)
    assert (gpu.inertia_, gpu.n_iter_) == (cpu.inertia_, cpu.n_iter_)


def assert_fused_steps_match_single_steps(metric, tolerance, duplicate_count):
    """Duplicate initial centers leave clusters empty in the first iteration."""
    X = make_data("normal", 700, 3, np.float32)
    init = X[np.maximum(np.arange(9), duplicate_count)]
    assert_same_fit_on_both_devices(KMeans, X, 9, init=init, metric=metric, tol=tolerance)


def select_distinct_centers(X, k, metric):
    rows = X[X.any(axis=1)]
    comparable_rows = np.round(reference.normalize_rows(rows), 12) if metric == "cosine" else rows
    return rows[np.sort(np.unique(comparable_rows, axis=0, return_index=True)[1])[:k]]


def assert_kmeans_matches_reference(X, k, max_iter, metric, weights=None, convert=lambda x: x):
    init = select_distinct_centers(X, k, metric)
    labels, centers = reference.run_lloyd(X, init, max_iter, metric, weights)
    model = KMeans(len(init), init=init, max_iter=max_iter, tol=0, metric=metric)
    model.fit(convert(X), sample_weight=weights)
    assert_array_equal(model.labels_, labels)
    assert_array_equal(model.cluster_centers_, centers)
    assert model.cluster_centers_.dtype == X.dtype
    min_rdists = reference.compute_rdists(X, centers, metric).min(axis=1)
    assert model.inertia_ == pytest.approx(
        min_rdists.sum() if weights is None else min_rdists @ weights, 1e-9
    )


def assert_kmeans_correct_for_data_kind(metric, kind, dtype):
    for d in 3, 8, 21:
        assert_kmeans_matches_reference(make_data(kind, 300, d, dtype), 5, 6, metric)


def assert_kmeans_correct_for_shape(k, d):
    assert_kmeans_matches_reference(make_data("normal", 400, d, np.float32), k, 3, "euclidean")


def assert_seeds_match_sklearn(weighted, n, d, n_local_trials, convert):
    X = convert(np.maximum(make_data("normal", n, d), -0.5) + 0.5)
    weights = np.random.default_rng(0).integers(0, 9, n) / 7 if weighted else None
    options = {"sample_weight": weights, "random_state": n, "n_local_trials": n_local_trials}
    results = kmeans_plusplus(X, 9, **options)
    for actual, expected in zip(
        results, sklearn.cluster.kmeans_plusplus(X, 9, **options), strict=True
    ):
        assert_array_equal(actual, expected)
