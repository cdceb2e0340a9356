"""The primitives of spectral clustering, against NumPy and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from gpucluster.backend import get_backend
from gpucluster.backend.interop import read_matrix
from tests.support.spectral import (
    assert_dense_products_match_numpy,
    assert_rbf_product_matches_numpy,
)

pytestmark = pytest.mark.kernels


@pytest.fixture
def backend():
    return get_backend(None)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_variable_density_matrix(rng, n, m):
    """Return a matrix whose row density increases from 0 to 1."""
    dense = rng.integers(1, 5, (n, m)) * (rng.random((n, m)) < np.linspace(0, 1, n)[:, None] ** 2)
    return dense.astype(np.float64)


@pytest.mark.parametrize("width, n_terms", [(8, 0), (16, 1), (24, 2), (72, 2)])
def test_sparse_product_matches_numpy(backend, rng, width, n_terms):
    dense = make_variable_density_matrix(rng, 75, 41)
    block = rng.normal(size=(41, width))
    addends = [(rng.normal(), rng.normal(size=(75, width))) for _ in range(n_terms)]
    matrix = read_matrix(sparse.csr_matrix(dense), backend)
    device_addends = [(factor, backend.to_device(term)) for factor, term in addends]
    actual = backend.spectral.multiply_sparse(
        matrix, backend.to_device(block), -0.3, *device_addends
    )
    expected = -0.3 * dense @ block + sum(factor * term for factor, term in addends)
    assert_allclose(backend.to_host(actual), expected, atol=1e-12)


@pytest.mark.parametrize("n, count, p, q", [(1, 1, 8, 8), (603, 3, 16, 24), (1030, 2, 24, 16)])
def test_dense_products_match_numpy(backend, rng, n, count, p, q):
    assert_dense_products_match_numpy(backend, rng, n, count, p, q)


@pytest.mark.parametrize("n, d, width", [(5, 1, 8), (301, 3, 24), (130, 70, 8)])
@pytest.mark.parametrize("dtype, rtol", [(np.float32, 3e-5), (np.float64, 1e-12)])
def test_rbf_product_matches_numpy(backend, rng, n, d, width, dtype, rtol):
    assert_rbf_product_matches_numpy(backend, rng, n, d, width, dtype, rtol)


@pytest.mark.parametrize("count", [0, 500])
def test_coo_to_csr_sums_duplicate_entries(backend, rng, count):
    coordinates = rng.integers(1, [[19], [7]], (2, count)).astype(np.int32)
    values = rng.random(count)
    expected = np.zeros((20, 7))
    np.add.at(expected, tuple(coordinates), values)
    actual = backend.spectral.coo_to_csr(*map(backend.to_device, (*coordinates, values)), (20, 7))
    expected = sparse.csr_matrix(expected)
    assert_array_equal(backend.to_host(actual.indptr), expected.indptr)
    assert_array_equal(backend.to_host(actual.indices), expected.indices)
    assert_allclose(backend.to_host(actual.data), expected.data)


@pytest.mark.parametrize("fraction", [0.4, 1.0])
def test_max_rank_neighbors_match_reference(backend, rng, fraction):
    dense = make_variable_density_matrix(rng, 60, 60)
    ranks = rng.integers(0, 4, 60)
    rows = rng.permutation(60)[:50].astype(np.int32)
    is_strong = (dense > 0) & (dense >= fraction * dense.max(axis=1, keepdims=True))
    best = np.where(is_strong, 10 * ranks + dense, -1).argmax(axis=1)
    graph = read_matrix(sparse.csr_matrix(dense), backend)
    actual = backend.spectral.find_max_rank_neighbors(
        graph, *map(backend.to_device, (rows, ranks)), fraction
    )
    assert_array_equal(
        backend.to_host(actual), np.where(is_strong.any(axis=1), best, range(60))[rows]
    )
