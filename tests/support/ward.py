"""Assertions on the merges of Ward linkage."""

import numpy as np
from numpy.testing import assert_array_equal

from gpucluster.algorithms.hierarchy.ward import compute_ward_merges
from gpucluster.backend import get_backend
from gpucluster.backend.protocols.hierarchy import Merges


def run_ward(X, device=None, on_progress=lambda n_completed: None):
    backend = get_backend(device)
    return Merges(
        *map(backend.to_host, compute_ward_merges(backend, backend.to_device(X), on_progress))
    )


def assert_ward_merges_are_greedy(X, merges):
    """By ascending height, each merge joins a minimum-cost pair, however ties were broken."""
    X = X.astype(np.float64)
    n = len(X)
    sums = np.zeros_like(X)  # of differences from the row whose index is the cluster ID
    sizes = np.ones(n)
    is_active = np.ones(n, bool)
    heights = np.full((n, n), np.inf)

    def update_heights(a):
        differences = (X - X[a]) + (sums / sizes[:, None] - sums[a] / sizes[a])
        new_heights = np.sqrt(
            (differences**2).sum(axis=1) * 2 * sizes * sizes[a] / (sizes + sizes[a])
        )
        heights[a] = heights[:, a] = np.where(is_active & (np.arange(n) != a), new_heights, np.inf)

    for a in range(n):
        update_heights(a)
    assert len(merges.heights) == n - 1
    for i in np.argsort(merges.heights, kind="stable"):
        a, b, height = (column[i] for column in merges)
        assert abs(heights[a, b] - height) <= 1e-9 * height
        assert height <= heights.min() * (1 + 1e-9)
        sums[a] += sums[b] + sizes[b] * (X[b] - X[a])
        sizes[a] += sizes[b]
        is_active[b] = False
        heights[b] = np.inf
        heights[:, b] = np.inf
        update_heights(a)


def assert_same_merges(actual, expected):
    for columns in zip(actual, expected, strict=True):
        assert_array_equal(*columns)


def assert_ward_matches_reference(X):
    merges = run_ward(X)
    assert_ward_merges_are_greedy(X, merges)
    assert_same_merges(merges, run_ward(X, "cpu"))


def force_tree_search(patch):
    """By default, a GPU searches inputs this small by brute force."""
    patch.setattr("gpucluster.backend.cuda.hierarchy.ward.MAX_TERMS_FOR_BRUTE_FORCE", 10_000)
    patch.setattr("gpucluster.backend.cuda.neighbors.tree.MIN_ROWS_FOR_FLOAT64_BOXES", 0)
