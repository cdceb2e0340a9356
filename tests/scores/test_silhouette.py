"""The silhouette against a float64 reference and scikit-learn."""

import tracemalloc

import numpy as np
import pytest
import sklearn.metrics
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import gpucluster
from gpucluster.algorithms.scores import centroid_distances, silhouette, silhouette_distances
from gpucluster.backend import get_backend
from gpucluster.data import blocks
from gpucluster.metrics import Silhouette, silhouette_samples, silhouette_score
from tests.support import reference
from tests.support.datasets import DATA_KINDS, make_data
from tests.support.distance import get_metric_options
from tests.support.reference import compute_silhouettes
from tests.support.scores import assert_silhouettes_match_reference, make_imbalanced_labels

METRICS = ("euclidean", "manhattan", "chebyshev", "sqeuclidean", "cosine", "minkowski")


@pytest.fixture(autouse=True)
def disable_float64_promotion(monkeypatch):
    monkeypatch.setattr(silhouette_distances, "_MAX_ROWS_FOR_FLOAT64", 0)


@pytest.fixture
def small_blocks(monkeypatch, device):
    """Lower the size thresholds, so that small inputs use the code paths of large ones."""
    monkeypatch.setattr(blocks, "MAX_BLOCK_ELEMENTS", 2000)
    if device != "cpu":
        monkeypatch.setattr(
            "gpucluster.backend.cuda.scores.cluster_distances.MIN_ROWS_FOR_SYMMETRIC", 0
        )
        monkeypatch.setattr(
            "gpucluster.backend.cuda.scores.cluster_distances.SYMMETRIC_BLOCK_ROWS", 256
        )
        monkeypatch.setattr("gpucluster.backend.cuda.work.MAX_WORK_PER_SM", 1)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("metric", METRICS)
def test_silhouettes_match_reference(metric, kind, dtype):
    for d in 2, 70:
        X = make_data(kind, 150, d, dtype)
        assert_silhouettes_match_reference(X, make_imbalanced_labels(X, 6), metric)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n, k", [(5, 1), (128, 2), (257, 3), (513, 200), (700, 9)])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "minkowski"])
def test_clusters_spanning_tiles_and_blocks_match_reference(small_blocks, metric, n, k, dtype):
    X = make_data("normal", n, 3 if k != 3 else 50, dtype)
    labels = make_imbalanced_labels(X, k)
    expected = assert_silhouettes_match_reference(X, labels, metric)
    scorer = Silhouette(metric, metric_params=get_metric_options(metric))
    backend = get_backend(None)
    rows = np.random.default_rng(0).permutation(n)[:140]
    actual = scorer.compute_row_scores(
        *scorer.read_input(X, labels, backend)[:2], backend.to_device(rows)
    )
    assert_allclose(backend.to_host(actual), expected[rows], rtol=0, atol=1e-5)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("offset", [1e9, 1e15])
def test_large_offsets_match_reference(offset, metric):
    X = make_data("normal", 120, 60) + offset
    X[80:] = make_data("normal", 40, 60) * 1e-9 + 1
    assert_silhouettes_match_reference(X, np.arange(120) // 20, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
def test_zero_and_duplicate_rows_match_reference(convert, metric):
    X = make_data("normal", 130, 9) * (np.random.default_rng(0).random((130, 9)) < 0.5)
    labels = np.arange(130) // 13
    X[:17] = 0
    X[50] = 0
    X[60:100] = 0.1
    assert_silhouettes_match_reference(X, labels, metric, convert)
    assert_silhouettes_match_reference(np.zeros((6, 2)), [0, 0, 0, 1, 1, 1], metric, convert)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    "dtype, scale", [("d", 2.0**1000), ("d", 2.0**-1040), ("f", 2.0**124), ("f", 2.0**-122)]
)
def test_silhouettes_are_scale_invariant(dtype, scale, metric):
    if metric == "cosine" and scale == 2.0**-1040:
        scale = 2.0**-1000  # a smaller norm has no finite inverse, so the row counts as zero
    X = make_data("grid", 60, 4) + 1
    labels = np.arange(60) % 3
    actual = silhouette_samples(
        (X * scale).astype(dtype), labels, metric=metric, **get_metric_options(metric)
    )
    assert_allclose(
        actual,
        assert_silhouettes_match_reference(X, labels, metric),
        rtol=0,
        atol=1e-9 if dtype == "d" else 1e-5,
    )


@pytest.mark.parametrize("dtype, scale", [(np.float32, 1e-30), (np.float64, 1e-150)])
def test_mixed_cluster_scales_match_reference(dtype, scale):
    X = make_data("normal", 90, 3, dtype)
    X[:30] *= scale
    assert_silhouettes_match_reference(X, np.arange(90) // 15)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("d", [1000, 5000])
def test_high_dimensional_float32_rows_match_reference(d, metric):
    X = np.full((12, d), 0.1, np.float32) * np.arange(1, 13, dtype=np.float32)[:, None]
    assert_silhouettes_match_reference(X, np.arange(12) // 4, metric)


def test_haversine_and_float16_match_reference():
    X = np.random.default_rng(0).uniform(-1.5, 1.5, (90, 2))
    for coordinates in X, X * 1e-7 + 0.5, np.float32(X * 1e-4 + 0.5):
        assert_silhouettes_match_reference(coordinates, make_imbalanced_labels(X, 4), "haversine")
    X = make_data("normal", 90, 20, np.float16)
    for metric in "euclidean", "cosine":
        assert_silhouettes_match_reference(X, make_imbalanced_labels(X, 4), metric)


@pytest.mark.parametrize("metric", [*METRICS, "haversine", "l1"])
@pytest.mark.parametrize("sample_size", [None, 40])
def test_score_matches_sklearn(sample_size, metric):
    X = make_data("normal", 100, 2) / 3
    options = {
        "metric": metric,
        "sample_size": sample_size,
        "random_state": 1,
        **get_metric_options(metric),
    }
    expected = sklearn.metrics.silhouette_score(X, make_imbalanced_labels(X, 5), **options)
    assert silhouette_score(X, make_imbalanced_labels(X, 5), **options) == pytest.approx(
        expected, abs=1e-9
    )


@pytest.mark.kernels
@pytest.mark.parametrize("convert", [np.asarray, np.float32, sparse.csr_array, np.int64])
def test_precomputed_distances_match_reference(small_blocks, convert):
    X = make_data("grid", 110, 5)
    labels = make_imbalanced_labels(X, 7)
    D = reference.compute_distances(X, X, "manhattan")
    actual = silhouette_samples(convert(D), labels, metric="precomputed")
    assert_allclose(actual, compute_silhouettes(D, labels), rtol=0, atol=1e-7)
    options = {"metric": "precomputed", "sample_size": 50, "random_state": 0}
    expected = sklearn.metrics.silhouette_score(D, labels, **options)
    assert silhouette_score(convert(D), labels, **options) == pytest.approx(expected)


@pytest.mark.parametrize("metric", ["cosine", "sqeuclidean"])
def test_closed_form_metrics_skip_pairwise_distances(metric, monkeypatch):
    monkeypatch.setattr(silhouette, "compute_means_from_pairs", None)
    monkeypatch.setattr(centroid_distances, "compute_means_from_pairs", None)
    for X in make_data("far", 200, 5), make_data("normal", 200, 5) + 1e12 * (metric != "cosine"):
        assert_silhouettes_match_reference(X, make_imbalanced_labels(X, 5), metric)


def test_ignore_label_excludes_noise():
    X = make_data("normal", 80, 2)
    labels = make_imbalanced_labels(X, 4) - 1
    mask = labels != -1
    for scorer, data in (
        (Silhouette(ignore_label=-1), X),
        (Silhouette("precomputed", ignore_label=-1), reference.compute_distances(X, X)),
    ):
        values = scorer.samples(data, labels)
        assert np.isnan(values[~mask]).all()
        assert_allclose(values[mask], silhouette_samples(X[mask], labels[mask]), atol=1e-12)
        assert scorer.score(data, labels) == pytest.approx(np.nanmean(values))


@pytest.mark.cpu_only
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_many_clusters_take_linear_memory_for_any_thread_count(metric):
    X = make_data("normal", 30_000, 3, np.float32)
    labels = np.arange(30_000) % 15_000
    gpucluster.set_num_threads(5)
    try:
        expected = silhouette_samples(X, labels, metric=metric)
        gpucluster.set_num_threads(1)
        tracemalloc.start()
        assert_array_equal(silhouette_samples(X, labels, metric=metric), expected)
        assert tracemalloc.get_traced_memory()[1] < 100e6  # n x k would take 1,800 MB
    finally:
        tracemalloc.stop()
        gpucluster.set_num_threads(None)
    distances = reference.compute_distances(X[:50], X, metric)
    means = (distances[:, :15_000] + distances[:, 15_000:]) / 2
    a = 2 * means.diagonal().copy()
    np.fill_diagonal(means, np.inf)
    b = means.min(axis=1)
    assert_allclose(expected[:50], (b - a) / np.maximum(a, b), rtol=0, atol=1e-5)


@pytest.mark.large
@pytest.mark.cuda_path
def test_large_cuda_input_matches_cpu():
    X = make_data("skewed", 120_000, 5, np.float32)
    labels = np.arange(120_000) ** 2 % 1009
    assert_allclose(*(silhouette_samples(X, labels, device=d) for d in ("cuda", "cpu")), atol=1e-5)


SQUARE = reference.compute_distances(*[np.arange(4.0)[:, None]] * 2)


@pytest.mark.parametrize(
    "X, options, message",
    [
        (SQUARE, {"metric": "jacard"}, "metric must be one of"),
        (SQUARE, {"metric": "haversine"}, "2 dense columns"),
        (SQUARE, {"sample_size": 0}, "sample_size"),
        (SQUARE, {"sample_size": 1}, "Number of labels is 1"),
        (SQUARE[:, :3], {"metric": "precomputed"}, "square"),
        (-SQUARE, {"metric": "precomputed"}, "negative"),
        (SQUARE + 1, {"metric": "precomputed"}, "diagonal"),
        (SQUARE * np.nan, {"metric": "precomputed"}, "NaN"),
        (SQUARE * np.nan, {"metric": "cosine"}, "NaN"),
    ],
)
def test_invalid_options_raise(X, options, message):
    with pytest.raises(ValueError, match=message):
        silhouette_score(X, [0, 0, 1, 1], **options)


@pytest.mark.parametrize(
    "metric, options",
    [
        ("correlation", {}),
        ("mahalanobis", {}),
        ("nan_euclidean", {}),
        ("minkowski", {"p": 3, "w": [1, 2, 3, 4]}),
        (lambda x, y, power: abs(x - y).sum() ** power, {"power": 0.5}),
        ("euclidean", {"n_jobs": 2, "working_memory": 1}),
    ],
)
def test_host_metrics_and_keywords_match_sklearn(metric, options, small_blocks):
    X = make_data("normal", 70, 4)
    labels = make_imbalanced_labels(X, 3)
    options = {"metric": metric, **options}
    expected = sklearn.metrics.silhouette_samples(X, labels, **options)
    assert_allclose(silhouette_samples(X, labels, **options), expected, rtol=0, atol=1e-9)
    options |= {"sample_size": 40, "random_state": 0}
    expected = sklearn.metrics.silhouette_score(X, labels, **options)
    assert silhouette_score(X, labels, **options) == pytest.approx(expected, abs=1e-9)


def test_undefined_distance_raises():
    X = make_data("normal", 20, 4)
    X[7] = 1
    with pytest.raises(ValueError, match="rows 0 and 7 is undefined"):
        silhouette_score(X, np.arange(20) % 2, metric="correlation")


def test_small_float32_input_is_computed_in_float64(monkeypatch):
    monkeypatch.setattr(silhouette_distances, "_MAX_ROWS_FOR_FLOAT64", 64)
    X = make_data("normal", 64, 4, np.float32)
    labels = np.arange(64) % 3
    expected = compute_silhouettes(reference.compute_distances(X, X), labels)
    assert_allclose(silhouette_samples(X, labels), expected, rtol=1e-7)


@pytest.mark.parametrize("convert", [np.asarray, np.float32, sparse.csr_array])
@pytest.mark.parametrize("row_count, feature_count", [(6, 2), (90, 40)])
def test_parallel_rows_are_at_cosine_distance_zero(row_count, feature_count, convert):
    rng = np.random.default_rng(0)
    lengths = np.append(49, rng.integers(1, 1000, row_count - 1))
    X = lengths[:, None] * np.arange(feature_count, dtype=float)
    labels = np.arange(row_count) % 3
    assert_array_equal(silhouette_samples(convert(X), labels, metric="cosine"), 0)
    X[labels == 2] *= -1
    assert_array_equal(silhouette_samples(convert(X), labels, metric="cosine"), labels == 2)


@pytest.mark.parametrize("metric, keywords", [("correlation", {}), ("cosine", {"w": np.arange(7)})])
def test_parallel_rows_are_at_distance_zero_under_host_metrics(metric, keywords):
    X = np.arange(1, 31)[:, None] * make_data("normal", 1, 7)
    assert_array_equal(silhouette_samples(X, np.arange(30) % 3, metric=metric, **keywords), 0)


def test_cosine_silhouette_resolves_tiny_angles():
    X = np.array([[1, 0], [1, 1e-13], [1, 1e-12], [1, 1.1e-12]])
    expected = sklearn.metrics.silhouette_samples(
        1e13 * X[:, 1:], [0, 0, 1, 1], metric="sqeuclidean"
    )
    assert_allclose(silhouette_samples(X, [0, 0, 1, 1], metric="cosine"), expected, rtol=1e-6)
