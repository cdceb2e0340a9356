"""Assertions on pairwise distances and nearest-row indices."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from gpucluster.metrics import (
    pairwise_distances,
    pairwise_distances_argmin,
    pairwise_distances_argmin_min,
)
from tests.support import reference
from tests.support.datasets import make_data


def get_metric_options(metric):
    return {"p": 3} if metric == "minkowski" else {}


def assert_distances_close(actual, expected, dtype):
    assert actual.dtype == dtype
    with np.errstate(over="ignore"):
        expected = expected.astype(dtype)
    assert_allclose(actual, expected, rtol=1e-5 if dtype == np.float32 else 1e-9, atol=1e-37)


def assert_pairwise_matches_reference(X, Y, metric, convert=lambda x: x):
    options = get_metric_options(metric)
    operands = (convert(X), convert(Y))
    expected = reference.compute_distances(X, Y, metric, **options)
    assert_distances_close(pairwise_distances(*operands, metric, **options), expected, X.dtype)
    index, min_distances = pairwise_distances_argmin_min(
        *operands, metric=metric, metric_kwargs=options
    )
    assert_array_equal(index, reference.compute_rdists(X, Y, metric, **options).argmin(axis=1))
    assert_distances_close(min_distances, expected.min(axis=1), X.dtype)


def assert_pairwise_correct_for_data_kind(metric, kind, dtype):
    for d in 2, 9, 70:
        data = make_data(kind, 180, d, dtype)
        assert_pairwise_matches_reference(data[:140], data[70::2], metric)


def assert_pairwise_correct_for_shape(n, m, d):
    data = make_data("normal", n + m, d, np.float32)
    assert_pairwise_matches_reference(data[:n], data[n:], "euclidean")


def make_near_ties(d, offset, seed):
    """Return rows and paired centers. A row is 1e-15 to 1 times a pair's gap off its bisector."""
    rng = np.random.default_rng([seed, d])
    midpoints = rng.standard_normal((20, d)) * 10.0 ** rng.uniform(-2, 2, (20, 1)) + offset
    gaps = rng.standard_normal((20, d)) * 10.0 ** rng.uniform(-4, 0, (20, 1))
    pair = rng.integers(0, 20, 400)
    parallel_offsets = rng.choice([-1, 1], (400, 1)) * 10.0 ** rng.uniform(-15, 0, (400, 1))
    orthogonal_offsets = (
        rng.standard_normal((400, d)) * (rng.random((400, 1)) < 0.5) * 10.0 ** rng.uniform(-3, 1)
    )
    orthogonal_offsets -= (
        gaps[pair] * ((orthogonal_offsets * gaps[pair]).sum(1) / (gaps[pair] ** 2).sum(1))[:, None]
    )
    centers = rng.permutation(np.vstack([midpoints + gaps, midpoints - gaps]))
    return midpoints[pair] + parallel_offsets * gaps[pair] + orthogonal_offsets, centers


def assert_near_ties_match_reference(offset, convert, metric):
    for seed, d in enumerate([2, 7, 16, 50, 200]):
        for dtype in np.float32, np.float64:
            X, Y = (rows.astype(dtype) for rows in make_near_ties(d, offset, seed))
            actual = pairwise_distances_argmin(convert(X), convert(Y), metric=metric)
            assert_array_equal(actual, reference.compute_rdists(X, Y, metric).argmin(axis=1))


def assert_mixed_precision_matches_reference(dtypes, metric):
    data = make_data("normal", 230, 24) / 64
    data[::9] *= 2.0**19  # overflows float16 in the approximate pass once other rows are near 1
    X = data[:150].astype(dtypes[0])
    Y = data[150:].astype(dtypes[1])
    index = pairwise_distances_argmin_min(X, Y, metric=metric)[0]
    assert_array_equal(index, reference.compute_rdists(X, Y, metric).argmin(axis=1))
    assert_allclose(
        pairwise_distances(X, Y, metric), reference.compute_distances(X, Y, metric), rtol=1e-5
    )
