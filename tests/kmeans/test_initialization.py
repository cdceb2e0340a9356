"""k-means++ initialization, on all rows and on a coreset."""

import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_array_equal
from scipy import sparse

from gpucluster.algorithms.kmeans import initialization
from gpucluster.backend import get_backend
from gpucluster.backend.cpu.kmeans import candidate_filter
from gpucluster.backend.metric import parse_metric
from gpucluster.backend.points import Points
from gpucluster.cluster import KMeans, MiniBatchKMeans, kmeans_plusplus
from gpucluster.data.dataset import InMemoryDataset
from gpucluster.quantize import VectorQuantizer
from tests.support import reference
from tests.support.datasets import DATA_KINDS, make_data, make_nested_groups
from tests.support.kmeans import assert_seeds_match_sklearn


@pytest.fixture
def force_sampling(monkeypatch):
    """Use the coreset path of large inputs at sizes that the emulator can run."""
    monkeypatch.setattr(initialization, "MAX_ROWS_FOR_EXACT_SEEDING", 0)


@pytest.mark.kernels
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("n, d, n_local_trials", [(700, 2, None), (513, 17, 1), (300, 70, 70)])
@pytest.mark.parametrize("weighted", [False, True])
def test_seeds_match_sklearn(weighted, n, d, n_local_trials, convert):
    assert_seeds_match_sklearn(weighted, n, d, n_local_trials, convert)


@pytest.mark.large
def test_seeds_match_sklearn_at_exact_seeding_limit():
    X = make_data("skewed", 50_000, 5) ** 0.2
    expected = sklearn.cluster.kmeans_plusplus(X, 100, random_state=3)[1]
    assert_array_equal(kmeans_plusplus(X, 100, random_state=3)[1], expected)


@pytest.mark.kernels
@pytest.mark.parametrize("metric", ["manhattan", "cosine"])
@pytest.mark.parametrize("kind", ["normal", "tight", "outlier"])
def test_seeds_match_reference(kind, metric):
    X = make_data(kind, 400, 13, np.float32)
    random_state = np.random.RandomState(4)
    rdists = reference.compute_rdists(X, X, metric)
    rows = [int(random_state.random_sample() * len(X))]
    while len(rows) < 7:
        min_rdists = rdists[rows].min(axis=0)
        candidates = np.searchsorted(
            np.cumsum(min_rdists), random_state.random_sample(3) * min_rdists.sum()
        )
        rows.append(candidates[np.minimum(rdists[candidates], min_rdists).sum(axis=1).argmin()])
    assert_array_equal(kmeans_plusplus(X, 7, metric=metric, random_state=4)[1], rows)


@pytest.mark.parametrize("seed", range(3))
def test_coreset_keeps_small_distant_groups_despite_outlier(force_sampling, device, seed):
    X = make_data("normal", 9000 if device == "emulator" else 400_000, 2, seed=seed)
    groups = np.arange(1, 7) * 1000
    for i, first in enumerate(groups):
        X[first : first + 3] += 1e5 * (i + 1)
    X[17] = 1e15
    rows = kmeans_plusplus(X, 8, random_state=seed)[1]
    assert 17 in rows
    assert all(((first <= rows) & (rows < first + 3)).any() for first in groups)


def make_blobs_with_satellite():
    """50 blobs. The first 20 rows lie 400 standard deviations from the first blob."""
    centers = np.indices((10, 5)).reshape(2, -1).T * 1000.0
    X = make_data("normal", 200_000, 2) + np.repeat(centers, 4000, axis=0)
    X[:20] += 400 / 2**0.5
    return X


@pytest.mark.large
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_sampled_seeds_include_satellite_group(metric, convert):
    X = convert(np.pad(make_blobs_with_satellite(), [(0, 0), (0, 1)], constant_values=1e5))
    for seed in range(5):
        assert kmeans_plusplus(X, 51, metric=metric, random_state=seed)[1].min() < 20


@pytest.mark.large
@pytest.mark.parametrize(
    "model",
    [KMeans(51), VectorQuantizer(51), MiniBatchKMeans(51, init_size=10**6, reassignment_ratio=0)],
    ids=lambda model: type(model).__name__,
)
def test_estimators_separate_satellite_group(model):
    X = make_blobs_with_satellite()
    for seed in range(4):
        model.set_params(max_iter=1, random_state=seed).fit(X)
        labels = model.encode(X) if hasattr(model, "encode") else model.labels_
        assert_array_equal(np.flatnonzero(labels == labels[0]), np.arange(20))


@pytest.fixture
def coresets(monkeypatch):
    """A list that receives each coreset that initialization samples."""
    recorded = []
    sample_coreset = initialization._sample_coreset

    def record_sample(*arguments):
        recorded.append(sample_coreset(*arguments))
        return recorded[-1]

    monkeypatch.setattr(initialization, "_sample_coreset", record_sample)
    return recorded


@pytest.mark.parametrize("max_cluster_bins", [4, 8192])
def test_nested_scales_trigger_resampling(force_sampling, coresets, monkeypatch, max_cluster_bins):
    monkeypatch.setattr(initialization, "get_coreset_size", lambda k: 300)
    monkeypatch.setattr(initialization, "_MAX_CLUSTER_BINS", max_cluster_bins)
    X, weights, groups = make_nested_groups()
    rows = kmeans_plusplus(X, 4, sample_weight=weights, random_state=0)[1]
    assert sorted(groups[rows]) == [0, 1, 2, 3]
    assert 2 <= len(coresets) <= 3


@pytest.mark.large
@pytest.mark.parametrize("kind", DATA_KINDS)
def test_single_scale_data_needs_one_coreset(coresets, kind):
    kmeans_plusplus(make_data(kind, 60_000, 3), 100, random_state=0)
    assert len(coresets) == 1


def test_coreset_includes_provisional_seeds():
    backend = get_backend(None)
    X = Points(backend, backend.to_device(make_data("normal", 3000, 2)), parse_metric("euclidean"))
    data = InMemoryDataset(X)
    seed_rows = np.arange(0, 3000, 60)
    random_state = np.random.RandomState(0)
    sample = initialization._sample_coreset(
        data, data.load_weights(), backend.to_device(seed_rows), 100, random_state
    )
    assert np.isin(seed_rows, backend.to_host(sample.rows)).all()


def test_coreset_excludes_zero_weight_rows(force_sampling):
    X = make_data("normal", 6000, 2)
    weights = np.zeros(6000)
    weights[::7] = 1
    X[1::7] += 100
    assert not (kmeans_plusplus(X, 12, sample_weight=weights, random_state=0)[1] % 7).any()


@pytest.mark.kernels
def test_batched_rounds_give_each_group_one_seed(force_sampling):
    group = np.arange(1200) % 120
    X = 1e4 * make_data("normal", 120, 3)[group] + make_data("normal", 1200, 3)
    assert len(set(group[kmeans_plusplus(X, 120, random_state=0)[1]])) == 120


@pytest.mark.large
def test_large_codebook_takes_few_passes(monkeypatch):
    backend = get_backend(None)
    round_counts = []
    run_rounds = backend.kmeans.run_kmeans_plusplus_rounds
    monkeypatch.setattr(
        backend.kmeans,
        "run_kmeans_plusplus_rounds",
        lambda X, seeds, draws: (round_counts.append(len(draws)), run_rounds(X, seeds, draws)),
    )
    rows = kmeans_plusplus(make_data("normal", 200_000, 2, np.float32), 4096, random_state=0)[1]
    assert len(set(rows)) == 4096
    assert sum(round_counts) < 4096 / 16


@pytest.mark.parametrize(
    "options, message",
    [
        ({"n_clusters": 9}, "n_samples=5 should be >= n_clusters=9"),
        ({"n_clusters": 0}, "n_clusters"),
        ({"n_clusters": 2, "x_squared_norms": [1.0]}, "x_squared_norms"),
        ({"n_clusters": 2, "n_local_trials": 0}, "n_local_trials"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        kmeans_plusplus(np.eye(5), **options)


def test_numpy_integers_match_python_integers():
    X = make_data("normal", 300, 2)
    rows = kmeans_plusplus(X, np.uint8(40), n_local_trials=np.uint8(9), random_state=0)[1]
    assert_array_equal(rows, kmeans_plusplus(X, 40, n_local_trials=9, random_state=0)[1])


def test_subset_inherits_scale():
    backend = get_backend(None)
    X = Points(backend, backend.to_device(make_data("normal", 50, 2)), parse_metric("euclidean"))
    X.validate_operand(backend.to_device(np.full((1, 2), 1e9)), "init")
    sample = X.take_rows(backend.to_device(np.arange(5)))
    sample.validate_operand(backend.to_device(np.full((1, 2), 1e3)), "init")
    assert sample.scale == X.scale


@pytest.mark.cpu_only
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("kind", DATA_KINDS)
def test_pivot_partition_does_not_change_seeds(force_sampling, monkeypatch, kind, metric):
    for d in 3, 9:
        X = make_data(kind, 8200, d, np.float32)
        X[::1000] = 0
        with monkeypatch.context() as patch:
            rows = kmeans_plusplus(X, 400, metric=metric, random_state=0)[1]
            patch.setattr(candidate_filter, "_MIN_ROWS_FOR_PARTITION", np.inf)
            assert_array_equal(rows, kmeans_plusplus(X, 400, metric=metric, random_state=0)[1])
