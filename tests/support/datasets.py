"""Seeded generators of test data."""

import numpy as np

DATA_KINDS = ("normal", "far", "grid", "duplicates", "outlier", "skewed", "tight")


def make_data(kind, n, d, dtype=np.float64, seed=0):
    rng = np.random.default_rng([seed, n, d])
    X = rng.standard_normal((n, d))
    if kind == "far":
        X += 3000
    elif kind == "grid":  # exact ties everywhere
        X = rng.integers(0, 4, (n, d))
    elif kind == "duplicates":
        X = X[rng.integers(0, max(1, n // 8), n)]
    elif kind == "outlier":
        X[n // 2] *= 1e30
    elif kind == "skewed":
        X = np.exp(4 * X)
    elif kind == "tight":  # groups that the approximate pass cannot resolve
        X = X * 1e-5 + 10 * rng.standard_normal((3, d))[rng.integers(0, 3, n)]
    return X.astype(dtype)


def make_nested_groups():
    """Return rows, weights and group indices. Each low-weight group's cost dominates the next's."""
    groups = np.repeat(np.arange(4), [2000, 500, 500, 3])
    X = make_data("normal", len(groups), 2) + np.array([0, 1e15, 1e11, 1e7])[groups, None]
    return X, np.array([1, 1e-6, 1e-6, 1e-6])[groups], groups


def make_uniform_blobs(seed, centers, size, spread):
    """Return shuffled points, uniform within `spread` of each center, and their center indices.

    Offsets are multiples of 2**-10, so shifting by a moderate power of two is exact.
    """
    rng = np.random.RandomState(seed)
    centers = np.asarray(centers, dtype=np.float64)
    group = rng.permutation(np.repeat(np.arange(len(centers)), size))
    jitter = rng.uniform(-spread, spread, (len(group), centers.shape[1]))
    return centers[group] + np.round(jitter * 1024) / 1024, group


def select_first_rows(X, group):
    return X[np.unique(group, return_index=True)[1]]
