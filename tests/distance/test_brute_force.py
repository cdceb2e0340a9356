"""The CPU's nearest-row fast paths: brute force for few queries, and duplicate centers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from gpucluster import kneighbors
from gpucluster.metrics import pairwise_distances, pairwise_distances_argmin_min
from tests.support import reference
from tests.support.datasets import DATA_KINDS, make_data

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "chebyshev"])
@pytest.mark.parametrize("n, d, dtype", [(1, 2, np.float64), (13, 9, np.float32)])
def test_few_queries_break_ties_by_lowest_index(metric, kind, n, d, dtype):
    rows = make_data(kind, 20_001, d, dtype)
    X = rows[10_000 - n // 2 :][:n].copy()
    Y = np.delete(rows, 10_000 + n // 2, axis=0)
    X[1:2] = 0
    Y[77] = 0
    expected = reference.compute_rdists(X, Y, metric).argmin(axis=1)
    assert_array_equal(pairwise_distances_argmin_min(X, Y, metric=metric)[0], expected)
    sorted_indices = reference.compute_rdists(X, Y, metric).argsort(axis=1, kind="stable")
    assert_array_equal(kneighbors(X, Y, 40, metric)[1], sorted_indices[:, :40])


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_argmin_returns_first_duplicate_center(metric):
    X = make_data("grid", 2**15, 2)
    Y = make_data("grid", 40, 2)
    expected = reference.compute_rdists(X, Y, metric).argmin(axis=1)
    assert_array_equal(pairwise_distances_argmin_min(X, Y, metric=metric)[0], expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("k", [3, 40])
@pytest.mark.parametrize("centers_are_rows", [False, True])
def test_sparse_results_are_bitwise_identical_across_batch_sizes(metric, k, centers_are_rows):
    """Centers equal to rows need exact distances, hence the CSR copy that the fast path skips."""
    X = sparse.random(400, 300, 0.04, "csr", random_state=k)
    centers = X[:k].toarray() + (0 if centers_are_rows else X[-k:].toarray())
    all_distances = pairwise_distances(X, centers, metric)
    labels, min_distances = pairwise_distances_argmin_min(X, centers, metric=metric)
    assert_allclose(
        all_distances, reference.compute_distances(X.toarray(), centers, metric), 1e-9, 1e-15
    )
    for rows in slice(1), slice(2, 9), slice(60):
        assert_array_equal(pairwise_distances(X[rows], centers, metric), all_distances[rows])
        actual = pairwise_distances_argmin_min(X[rows], centers, metric=metric)
        assert_array_equal(actual, (labels[rows], min_distances[rows]))
