"""Reference implementations in plain float64 NumPy."""

import math

import numpy as np
from scipy.spatial.distance import cdist


def normalize_rows(X):
    """Norms use eight partial sums, as docs/development/exactness.md specifies."""
    X = np.asarray(X, np.float64)
    n_vectorized = X.shape[1] // 8 * 8
    lanes = np.zeros((len(X), 8))
    for j in range(0, n_vectorized, 8):
        lanes += X[:, j : j + 8] ** 2
    while lanes.shape[1] > 1:
        lanes = np.add(*np.split(lanes, 2, axis=1))
    total = lanes[:, 0]
    for column in X.T[n_vectorized:]:
        total = total + column**2
    return X * np.divide(1, np.sqrt(total), out=np.zeros(len(X)), where=total > 0)[:, None]


def compute_rdists(X, Y, metric="euclidean", p=2):
    """Return exact reduced distances: terms of float64 differences, summed in feature order."""
    X = np.asarray(X, np.float64)
    Y = np.asarray(Y, np.float64)
    if metric == "haversine":
        latitude_term, longitude_term = (np.sin((X[:, None, j] - Y[:, j]) / 2) for j in (0, 1))
        return latitude_term**2 + np.cos(X[:, None, 0]) * np.cos(Y[:, 0]) * longitude_term**2
    has_zero_row = ~X.any(axis=1)[:, None] | ~Y.any(axis=1)
    if metric == "cosine":
        X = normalize_rows(X)
        Y = normalize_rows(Y)
    power = {"manhattan": 1, "minkowski": p}.get(metric, 2)
    total = np.zeros((len(X), len(Y)))
    for x, y in zip(X.T, Y.T, strict=True):
        difference = np.abs(x[:, None] - y)
        total = (
            np.maximum(total, difference) if metric == "chebyshev" else total + difference**power
        )
    return np.where(has_zero_row, 1.0, total / 2) if metric == "cosine" else total


def compute_distances(X, Y, metric="euclidean", p=2):
    total = compute_rdists(X, Y, metric, p)
    if metric == "haversine":
        return 2 * np.arcsin(np.sqrt(np.minimum(total, 1)))
    return total ** {"euclidean": 0.5, "minkowski": 1 / p}.get(metric, 1)


def compute_exact_mean(X, weights):
    return np.array([math.fsum(column * weights) for column in X.T]) / math.fsum(weights)


def compute_weighted_median(X, weights):
    return np.median(np.repeat(X, weights.astype(int), axis=0), axis=0)


def run_lloyd(X, centers, n_iter, metric="euclidean", weights=None):
    """Return labels and centers after `n_iter` iterations, or `None` if a cluster becomes empty."""
    weights = np.ones(len(X)) if weights is None else weights
    rows = normalize_rows(X) if metric == "cosine" else X.astype(np.float64)
    compute_center = compute_weighted_median if metric == "manhattan" else compute_exact_mean
    if metric == "cosine":
        weights = weights * X.any(axis=1)
        centers = normalize_rows(centers).astype(X.dtype)
    for _ in range(n_iter):
        labels = compute_rdists(X, centers, metric).argmin(axis=1)
        members = [labels == c for c in range(len(centers))]
        if not all(weights[mask].any() for mask in members):
            return None
        centers = np.array([compute_center(rows[mask], weights[mask]) for mask in members]).astype(
            X.dtype
        )
    if metric == "cosine":
        centers = normalize_rows(centers).astype(X.dtype)
    return compute_rdists(X, centers, metric).argmin(axis=1), centers


def compute_cluster_means(X, labels):
    X = np.asarray(X, dtype=np.float64)
    return np.array([X[labels == label].mean(axis=0) for label in np.unique(labels)])


def run_lloyd_to_convergence(X, init):
    """Iterate in float64 until no label changes. Return the labels, centers and inertia."""
    X = np.asarray(X, dtype=np.float64)
    centers = np.asarray(init, dtype=np.float64)
    previous_labels = None
    while True:
        result = run_lloyd(X, centers, n_iter=1)
        assert result is not None, "the reference input must not empty a cluster"
        labels, centers = result
        if np.array_equal(labels, previous_labels):
            return labels, centers, compute_rdists(X, centers).min(axis=1).sum()
        previous_labels = labels


def compute_davies_bouldin(X, labels):
    centers = compute_cluster_means(X, labels)
    k = len(centers)
    radius = [cdist(X[labels == j], centers[[j]]).mean() for j in range(k)]
    center_distances = cdist(centers, centers)
    max_ratios = [
        max((radius[i] + radius[j]) / center_distances[i, j] for j in range(k) if j != i)
        for i in range(k)
    ]
    return np.mean(max_ratios)


def compute_silhouettes(distances, labels):
    np.fill_diagonal(distances, 0)
    _, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    sums = np.stack([distances[:, codes == c].sum(axis=1) for c in range(len(sizes))], axis=1)
    own_cluster = np.arange(len(codes)), codes
    a = sums[own_cluster] / np.maximum(sizes[codes] - 1, 1)
    means = sums / sizes
    means[own_cluster] = np.inf
    b = means.min(axis=1)
    return np.divide(
        b - a, np.maximum(a, b), np.zeros(len(a)), where=(sizes[codes] > 1) & (a + b > 0)
    )
