"""`kneighbors` against a full sort of the reference distances."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

from gpucluster import kneighbors
from tests.support import reference
from tests.support.datasets import DATA_KINDS, make_data

X = make_data("normal", 60, 2)


def assert_neighbors_match_reference(actual, rows, others, k, metric="euclidean", p=2):
    order = np.argsort(reference.compute_rdists(rows, others, metric, p), axis=1, kind="stable")[
        :, :k
    ]
    assert_array_equal(actual[1], order)
    expected = np.take_along_axis(
        reference.compute_distances(rows, others, metric, p), order, axis=1
    )
    assert_allclose(actual[0], expected, rtol=1e-7 if actual[0].dtype == np.float32 else 1e-12)


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("metric, d, dtype", [("euclidean", 2, np.float32), ("cosine", 20, float)])
def test_ties_break_by_lowest_index(kind, metric, d, dtype):
    data = make_data(kind, 150, d, dtype)
    assert_neighbors_match_reference(kneighbors(data, k=4, metric=metric), data, data, 4, metric)
    for rows in data[:3], make_data(kind, 30, d, dtype):
        actual = kneighbors(rows, data, 12, metric)
        assert (actual[0].dtype, actual[1].dtype) == (dtype, np.int64)
        assert_neighbors_match_reference(actual, rows, data, 12, metric)


@pytest.mark.parametrize("n_queries", [1, 25])
def test_other_metrics_and_mixed_dtypes_match_reference(n_queries):
    rows = X[:n_queries] / 3
    others = (X / 4).astype(np.float32)
    assert_neighbors_match_reference(
        kneighbors(rows, others, 60, "haversine"), rows, others, 60, "haversine"
    )
    assert_neighbors_match_reference(
        kneighbors(rows, others, 2, "minkowski", p=3), rows, others, 2, "minkowski", 3
    )
    expected = np.argsort(cdist(rows, others, "canberra"), kind="stable")[:, :5]
    assert_array_equal(kneighbors(rows, others, metric="canberra")[1], expected)


@pytest.mark.parametrize("scale", [1e-42, 1e38])
def test_distances_outside_float32_range_are_ordered(scale):
    data = (X * scale).astype(np.float32)
    expected = np.argsort(reference.compute_rdists(data[:1], data), axis=1, kind="stable")
    assert_array_equal(kneighbors(data[:1], data, 50, "sqeuclidean")[1], expected[:, :50])


@pytest.mark.parametrize("sparse_flags", [(0, 1), (1, 0), (1, 1)])
def test_sparse_input_matches_reference(sparse_flags):
    operands = make_data("grid", 20, 6), make_data("grid", 50, 6)
    converted = [
        sparse.csr_array(operand) if is_sparse else operand
        for operand, is_sparse in zip(operands, sparse_flags, strict=True)
    ]
    assert_neighbors_match_reference(
        kneighbors(*converted, 7, "manhattan"), *operands, 7, "manhattan"
    )


@pytest.mark.large
def test_many_duplicates_return_lowest_indices():
    data = np.tile(X[:3], (200_000, 1))
    distances, indices = kneighbors(data, k=2)
    assert not distances.any()
    assert_array_equal(indices, np.tile([[0, 3], [1, 4], [2, 5]], (200_000, 1)))


def test_oversized_output_raises_memory_error():
    data = np.zeros((10**6, 1), np.float32)
    with pytest.raises(MemoryError, match="1,000,000 x 1,000,000 neighbors"):
        kneighbors(data, k=10**6)


@pytest.mark.parametrize(
    "args, message",
    [
        ((X, X, 0), "k must be"),
        ((X, X, 61), "the 60 rows"),
        ((X, X, 2.0), "k must be"),
        ((X, np.eye(9)), "X has 2 features and Y has 9"),
        ((X, X * np.nan), "Y contains NaN"),
        ((X * np.nan, X), "X contains NaN"),
        ((X + 50, X / 9, 1, "haversine"), "X holds an angle.*degrees"),
        ((X, X, 1, "nearby"), "metric must be"),
        ((X, X, 1, "precomputed"), "precomputed"),
    ],
)
def test_invalid_input_raises(args, message):
    with pytest.raises(ValueError, match=message):
        kneighbors(*args)
