"""Assertions on the matrix products of spectral clustering."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from gpucluster.algorithms.spectral.affinities import Kernel, build_kernel_affinity


def assert_dense_products_match_numpy(backend, rng, n, count, p, q):
    blocks = rng.normal(size=(count, n, p))
    other = rng.normal(size=(n, q))
    coefficients = rng.normal(size=(count * p, q))
    device_blocks = list(map(backend.to_device, blocks))
    combined = backend.spectral.multiply_blocks(device_blocks, backend.to_device(coefficients))
    assert_allclose(backend.to_host(combined), np.hstack(blocks) @ coefficients, atol=1e-12)
    inner = backend.spectral.compute_gram_matrix(device_blocks, backend.to_device(other))
    assert_allclose(backend.to_host(inner), np.hstack(blocks).T @ other, atol=1e-11)


def assert_rbf_product_matches_numpy(backend, rng, n, d, width, dtype, rtol):
    X = rng.normal(size=(n, d)) + 1e6
    block = rng.random((n, width))
    gamma = 2 / d
    X[1] = X[0]  # a duplicate
    X[2, 0] += 40  # a row beyond the kernel's cutoff
    weights = np.exp(-gamma * cdist(X, X, "sqeuclidean")) * (1 - np.eye(n))
    points = build_kernel_affinity(
        backend, backend.to_device(X), Kernel("rbf", gamma, 0, 0)
    ).make_rbf_points(dtype)
    actual = backend.to_host(backend.spectral.multiply_rbf_kernel(points, backend.to_device(block)))
    assert_allclose(actual, weights @ block, rtol=rtol, atol=1e-25)
