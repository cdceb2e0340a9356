"""Scatter minima and counts, whose CuPy implementations are inexact or slow."""

import numpy as np
from numpy.testing import assert_array_equal

from gpucluster.backend import get_backend
from gpucluster.backend.matrix import count_values, scatter_min


def test_scatter_min_keeps_float64_precision():
    backend = get_backend(None)
    rng = np.random.default_rng(0)
    scales = np.array([1, -1, 1e300, -1e300, 1e-310, 0])
    indices = rng.integers(0, 6, 99)
    values = scales[indices] * (1 + rng.random(99) * 1e-9)
    expected = np.full(7, np.inf)
    actual = backend.to_device(expected.copy())
    scatter_min(backend.xp, actual, backend.to_device(indices), backend.to_device(values))
    np.minimum.at(expected, indices, values)
    assert_array_equal(backend.to_host(actual), expected)


def test_counts_of_many_labels_match_bincount():
    backend = get_backend(None)
    labels = np.random.default_rng(0).integers(0, 4999, 9000, np.int32)
    expected = np.bincount(labels, minlength=5000)
    device_labels = backend.to_device(labels)
    assert_array_equal(backend.to_host(count_values(backend.xp, device_labels, 5000)), expected)
    if backend.name != "cpu":
        assert_array_equal(backend.primitives.count_labels(device_labels, 5000), expected)
