"""For one `random_state`, CUDA results match the CPU's, however the work is partitioned."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from gpucluster import KMeans, MiniBatchKMeans
from gpucluster.algorithms.kmeans import initialization
from gpucluster.cluster import kmeans_plusplus
from gpucluster.metrics import pairwise_distances, pairwise_distances_argmin_min
from tests.support import reference
from tests.support.datasets import DATA_KINDS, make_data
from tests.support.distance import assert_mixed_precision_matches_reference
from tests.support.kmeans import (
    assert_fused_steps_match_single_steps,
    assert_same_fit_on_both_devices,
)

pytestmark = pytest.mark.cuda_path

METRICS = ("euclidean", "manhattan", "cosine")


def sparsify_rows(X):
    return sparse.csr_array(X * (np.random.default_rng(0).random(X.shape) < 0.3))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(60))
def test_random_fit_matches_cpu(seed):
    rng = np.random.default_rng(seed)
    n_samples = rng.integers(90, 900)
    n_features = rng.choice([1, 2, 5, 9, 16, 35, 140])
    n_clusters = rng.choice([2, 7, 70])
    kind = rng.choice(DATA_KINDS)
    dtypes = [np.float32, np.float64] + [np.float16] * (kind not in ("outlier", "skewed"))
    X = make_data(kind, n_samples, n_features, rng.choice(dtypes), seed)
    X = sparsify_rows(X.astype(np.float32)) if seed % 5 == 4 else X
    weights = (
        rng.lognormal(0, 2, n_samples) * (rng.random(n_samples) < 0.9) if seed % 4 == 1 else None
    )
    estimator_class, max_iter = (MiniBatchKMeans, 3) if seed % 7 == 0 else (KMeans, 12)
    assert_same_fit_on_both_devices(
        estimator_class, X, int(n_clusters), weights, metric=METRICS[seed % 3], max_iter=max_iter
    )


@pytest.mark.kernels
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("convert", [np.asarray, sparsify_rows], ids=["dense", "sparse"])
def test_coreset_seeding_matches_cpu(convert, metric, monkeypatch):
    monkeypatch.setattr(initialization, "MAX_ROWS_FOR_EXACT_SEEDING", 0)
    monkeypatch.setattr(initialization, "get_coreset_size", lambda k: 700)
    X = convert(make_data("normal", 5000, 18))
    weights = np.arange(5000) % 5 / 3
    options = {"sample_weight": weights, "metric": metric, "random_state": 0}
    assert_array_equal(
        *(kmeans_plusplus(X, 60, device=device, **options)[1] for device in ("cuda", "cpu"))
    )


@pytest.mark.kernels
def test_seeding_beyond_one_block_pass_matches_cpu():
    X = make_data("normal", 34_000, 2, np.float32)
    assert_array_equal(
        *(kmeans_plusplus(X, 4, random_state=0, device=device)[1] for device in ("cuda", "cpu"))
    )


@pytest.mark.large
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    "kind, n_features, n_clusters", [("normal", 3, 300), ("far", 64, 64), ("skewed", 130, 1000)]
)
def test_large_fit_matches_cpu(kind, n_features, n_clusters, metric):
    assert_same_fit_on_both_devices(
        KMeans,
        make_data(kind, 300_000, n_features, np.float32),
        n_clusters,
        metric=metric,
        max_iter=8,
    )


@pytest.mark.kernels
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "chebyshev"])
@pytest.mark.parametrize("convert", [np.asarray, sparsify_rows], ids=["dense", "sparse"])
def test_small_blocks_and_dense_tiles_match_cpu(convert, metric, monkeypatch):
    monkeypatch.setattr("gpucluster.backend.cuda.distance.pack.STREAM_BLOCK_BYTES", 1)
    monkeypatch.setattr("gpucluster.backend.cuda.distance.sparse.DENSE_TILE_BYTES", 8 * 20 * 45)
    monkeypatch.setattr("gpucluster.backend.cuda.work.MAX_WORK_PER_SM", 1)
    X, Y = (convert(make_data("grid", n, 20, np.float32)) for n in (300, 140))
    for function in pairwise_distances, pairwise_distances_argmin_min:
        assert_allclose(
            *(function(X, Y, metric=metric, device=device) for device in ("cuda", "cpu")), rtol=1e-5
        )
    assert_same_fit_on_both_devices(KMeans, X, 50, max_iter=4)


@pytest.mark.kernels
@pytest.mark.parametrize("duplicate_count", [0, 3])
@pytest.mark.parametrize("tolerance", [0, 1e-4, 0.01])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_fused_steps_match_single_steps(metric, tolerance, duplicate_count):
    assert_fused_steps_match_single_steps(metric, tolerance, duplicate_count)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("reassignment_ratio", [0, 0.6])
def test_queued_minibatch_steps_match_cpu(reassignment_ratio, metric):
    """Reassignments and the early stop occur within queued steps, and affect `random_state`."""
    X = make_data("skewed", 600, 3, np.float32)
    options = {"batch_size": 20, "reassignment_ratio": reassignment_ratio, "metric": metric}
    states = [np.random.RandomState(0) for _ in range(2)]
    cpu, gpu = (
        MiniBatchKMeans(6, max_iter=4, random_state=state, device=device, **options).fit(X)
        for state, device in zip(states, ("cpu", "cuda"), strict=True)
    )
    assert gpu.n_steps_ == cpu.n_steps_ > 10
    assert_array_equal(gpu.cluster_centers_, cpu.cluster_centers_)
    assert states[0].random_sample() == states[1].random_sample()


def test_batched_distances_in_blocks_match_reference(monkeypatch):
    monkeypatch.setattr("gpucluster.backend.cuda.distance.pack.STREAM_BLOCK_BYTES", 1)
    X = make_data("normal", 7 * 20, 3).reshape(7, 20, 3)
    assert_allclose(
        pairwise_distances(X), [reference.compute_distances(x, x) for x in X], rtol=1e-9
    )


@pytest.mark.kernels
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", "cosine"])
@pytest.mark.parametrize("type_codes", ["ee", "ef", "fe", "de"])
def test_mixed_precision_matches_reference(type_codes, metric):
    assert_mixed_precision_matches_reference(type_codes, metric)


@pytest.mark.kernels
def test_wide_sparse_fit_matches_cpu():
    X = sparse.random_array((60, 2500), density=0.05, format="csr", rng=0)
    assert_same_fit_on_both_devices(KMeans, X, 3, max_iter=3)
