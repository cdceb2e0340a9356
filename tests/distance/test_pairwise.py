"""`pairwise_distances` and its argmin variants with native metrics."""

import numpy as np
import pytest
import sklearn.metrics
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

from gpucluster.metrics import pairwise_distances, pairwise_distances_argmin
from tests.support import reference
from tests.support.datasets import DATA_KINDS, make_data
from tests.support.distance import (
    assert_distances_close,
    assert_pairwise_correct_for_data_kind,
    assert_pairwise_correct_for_shape,
    assert_pairwise_matches_reference,
    get_metric_options,
)

pytestmark = pytest.mark.kernels

METRICS = ("euclidean", "sqeuclidean", "manhattan", "cosine", "chebyshev", "minkowski")
DTYPES = (np.float32, np.float64)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("metric", METRICS)
def test_distances_and_argmin_match_reference(metric, kind, dtype):
    assert_pairwise_correct_for_data_kind(metric, kind, dtype)


@pytest.mark.parametrize("n, m", [(1, 1), (31, 33), (127, 63), (128, 64), (129, 65), (7, 300)])
@pytest.mark.parametrize("d", [1, 4, 5, 8, 12, 13, 16, 17, 32, 33, 64, 65, 129])
def test_tile_boundary_sizes_match_reference(n, m, d):
    assert_pairwise_correct_for_shape(n, m, d)


@pytest.mark.parametrize("d", [1024, 1100])
def test_high_dimensional_float32_distances_are_accurate(d):
    X = np.full((3, d), 0.1, np.float32) * np.float32([[1], [2], [7]])
    for metric in "manhattan", "sqeuclidean":
        assert_pairwise_matches_reference(X, X[::-1] + np.float32(1), metric)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["normal", "far", "grid", "duplicates", "outlier"])
@pytest.mark.parametrize("metric", METRICS)
def test_sparse_input_matches_reference(metric, kind, dtype):
    data = make_data(kind, 90, 37, dtype)
    data *= np.random.default_rng(0).random(data.shape) < np.geomspace(0.01, 0.6, 37)
    data[[3, 60]] = 0
    assert_pairwise_matches_reference(data[:70], data[45:], metric, sparse.csr_array)


def test_mixed_sparse_and_dense_operands_match_reference():
    X = make_data("grid", 40, 6)
    Y = make_data("grid", 9, 6)
    for operands in (sparse.coo_matrix(X), Y), (X, sparse.csc_matrix(Y)):
        assert_allclose(
            pairwise_distances(*operands), reference.compute_distances(X, Y), rtol=1e-12
        )
        assert_array_equal(
            pairwise_distances_argmin(*operands), reference.compute_rdists(X, Y).argmin(axis=1)
        )


def test_all_zero_sparse_matrix_gives_zero_distances():
    assert not pairwise_distances(sparse.csr_array((3, 5))).any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("spread", [1.0, 1e-3, 1e-6])
def test_haversine_matches_reference(spread, dtype):
    data = (0.4 + spread * np.random.default_rng(1).uniform(-1, 1, (150, 2))).astype(dtype)
    assert_pairwise_matches_reference(data[:100], data[80:], "haversine")


@pytest.mark.parametrize("metric", [*METRICS, "l1", "l2", "cityblock", "haversine"])
def test_distances_and_argmin_match_sklearn(metric):
    X = make_data("normal", 50, 2) / 3
    Y = make_data("normal", 20, 2) / 3
    expected = sklearn.metrics.pairwise_distances(X, Y, metric, **get_metric_options(metric))
    assert_allclose(
        pairwise_distances(X, Y, metric, **get_metric_options(metric)), expected, atol=1e-7
    )
    for axis in 0, 1:
        index = pairwise_distances_argmin(
            X, Y, axis=axis, metric=metric, metric_kwargs=get_metric_options(metric)
        )
        assert_array_equal(index, expected.argmin(axis=axis))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("b, n, m", [(1, 5, 3), (7, 1, 1), (5, 40, 3), (3, 130, 70)])
def test_batched_distances_match_reference(b, n, m, metric):
    X = make_data("far", b * n, 5, np.float32).reshape(b, n, 5)
    Y = make_data("far", b * m, 5, np.float32, seed=1).reshape(b, m, 5)
    expected = np.array(
        [reference.compute_distances(x, y, metric) for x, y in zip(X, Y, strict=True)]
    )
    assert_distances_close(pairwise_distances(X, Y, metric), expected, np.float32)


@pytest.mark.parametrize("metric", METRICS)
def test_self_distance_is_zero(metric):
    X = make_data("far", 40, 50, np.float32)
    X[7] = 0
    assert not pairwise_distances(X, metric=metric, **get_metric_options(metric)).diagonal().any()


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "minkowski"])
@pytest.mark.parametrize(
    "dtype, scale",
    [
        (np.float64, 2.0**900),
        (np.float64, 2.0**-900),
        (np.float32, 2.0**120),
        (np.float32, 2.0**-140),
    ],
)
def test_extreme_scales_match_reference(dtype, scale, metric):
    X = make_data("grid", 60, 14) + 1
    Y = make_data("grid", 9, 14) + 1
    options = get_metric_options(metric)
    operands = ((X * scale).astype(dtype), (Y * scale).astype(dtype))
    index = pairwise_distances_argmin(*operands, metric=metric, metric_kwargs=options)
    assert_array_equal(index, reference.compute_rdists(X, Y, metric, **options).argmin(axis=1))
    if scale != 2.0**-140:  # those distances are subnormal and lose precision
        actual = pairwise_distances(*operands, metric, **options) / (
            1 if metric == "cosine" else scale
        )
        assert_distances_close(actual, reference.compute_distances(X, Y, metric, **options), dtype)


def test_mixed_dtypes_give_float64():
    X = make_data("far", 30, 20, np.float32)
    Y = make_data("far", 8, 20)
    assert_distances_close(pairwise_distances(X, Y), reference.compute_distances(X, Y), np.float64)
    assert_array_equal(
        pairwise_distances_argmin(Y, X), reference.compute_rdists(Y, X).argmin(axis=1)
    )


@pytest.mark.large
@pytest.mark.parametrize("n, m, d", [(70_000, 9, 20), (9, 70_000, 20), (3000, 2100, 3)])
def test_multi_block_input_matches_reference(n, m, d):
    data = make_data("skewed", n + m, d, np.float32)
    assert_pairwise_matches_reference(data[:n], data[n:], "euclidean")


def test_precomputed_matrix_is_returned():
    D = reference.compute_distances(*[make_data("normal", 5, 2)] * 2)
    assert_array_equal(pairwise_distances(D, metric="precomputed"), D)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda X: pairwise_distances(X, X[:, :2]), "3 features and Y has 2"),
        (lambda X: pairwise_distances(X, X * np.nan), "Y contains NaN"),
        (lambda X: pairwise_distances(X * np.inf, X), "X contains infinity"),
        (lambda X: pairwise_distances(sparse.csr_array(X * np.nan), X, "cosine"), "NaN"),
        (lambda X: pairwise_distances(X[:, :2] * np.inf, metric="haversine"), "infinity"),
        (lambda X: pairwise_distances_argmin(X * np.nan, X, metric="cosine"), "X contains NaN"),
        (lambda X: pairwise_distances(X, metric="jacard"), "metric must be one of"),
        (lambda X: pairwise_distances(X, metric="haversine"), "2 dense columns"),
        (lambda X: pairwise_distances(X, metric="minkowski", p=-1), "positive"),
        (lambda X: pairwise_distances(X, w=1), "no option named w"),
        (lambda X: pairwise_distances(X[None], X), "batches of equally many"),
        (lambda X: pairwise_distances(X[:0]), "0 sample"),
        (lambda X: pairwise_distances(X, metric="precomputed"), "shape"),
        (lambda X: pairwise_distances_argmin(X, X, axis=2), "axis"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.arange(1.0, 13).reshape(4, 3))


def test_oversized_output_raises_memory_error():
    with pytest.raises(MemoryError, match=r"2,000,000 x 2,000,000 distances needs 14,901\.2 GiB"):
        pairwise_distances(np.zeros((2_000_000, 1), np.float32))


@pytest.mark.large
@pytest.mark.parametrize("d", [3, 40])
@pytest.mark.parametrize("row", [0, 12_345])
def test_large_float32_input_is_validated_and_exact_at_range_limits(d, row):
    X = make_data("far", 20_000, d, np.float32)
    Y = make_data("far", 9, d, np.float32)
    for value, message in (np.nan, "NaN"), (-np.inf, "infinity"):
        X[row, 1] = value
        with pytest.raises(ValueError, match=message):
            pairwise_distances_argmin(X, Y)
    X[row, 1] = 3e38
    rng = np.random.default_rng(0)
    huge = rng.uniform(-3e38, 3e38, X.shape).astype(np.float32)
    for rows, others in (X, Y), (X * 1e-44, Y * 1e-44), (huge, huge[:9]):
        expected = reference.compute_rdists(rows, others).argmin(axis=1)
        assert_array_equal(pairwise_distances_argmin(rows, others), expected)


@pytest.mark.large
@pytest.mark.parametrize(
    "shape", [(9000, 70, 100), (70, 9000, 30), (9000, 3, 30), (1100, 700, 300)]
)
def test_large_matrices_match_scipy(shape):
    n, m, d = shape
    X = make_data("normal", n, d, np.float32)
    Y = make_data("normal", m, d, np.float32, seed=1)
    assert_allclose(pairwise_distances(X, Y), cdist(X, Y), rtol=1e-5)
    X = X[: n // 3 * 3].reshape(3, -1, d)
    Y = Y[: m // 3 * 3].reshape(3, -1, d)
    assert_allclose(pairwise_distances(X, Y), [*map(cdist, X, Y)], rtol=1e-5)


@pytest.mark.parametrize("p", [0.05, 0.125, 0.7, 1.5, 4, 16, 17, 40.5])
@pytest.mark.parametrize("kind", ["normal", "grid", "skewed"])
def test_minkowski_matches_reference_for_any_order(kind, p):
    data = make_data(kind, 70, 11) / 1000
    differences = np.abs(data[:50, None] - data[30:]).astype(np.longdouble)
    expected = ((differences**p).sum(axis=2) ** (1 / np.longdouble(p))).astype(np.float64)
    assert_distances_close(
        pairwise_distances(data[:50], data[30:], "minkowski", p=p), expected, np.float64
    )
    high_order_distances = pairwise_distances(data, metric="minkowski", p=1e6)
    assert_allclose(
        high_order_distances, reference.compute_distances(data, data, "chebyshev"), rtol=3e-6
    )


def test_haversine_matches_reference_on_whole_sphere():
    data = np.random.default_rng(0).uniform(-1, 1, (150, 2)) * [np.pi / 2, np.pi]
    assert_pairwise_matches_reference(data[:100], data[80:], "haversine")
