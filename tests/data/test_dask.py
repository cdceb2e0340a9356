"""Results on Dask arrays, with and without a cluster, match the in-memory results."""

import os
import pickle
import threading
import time
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.sparse
from distributed import Client, LocalCluster
from distributed.system import MEMORY_LIMIT
from numpy.testing import assert_allclose, assert_array_equal

import gpucluster
from gpucluster import KMeans, metrics
from gpucluster.algorithms.kmeans import initialization
from gpucluster.algorithms.scores import silhouette_distances
from gpucluster.backend import get_backend
from gpucluster.cluster import kmeans_plusplus
from gpucluster.data.streaming import plan_stream
from gpucluster.distributed import placement, workers
from tests.support.datasets import DATA_KINDS, make_data, make_nested_groups
from tests.support.estimators import PREDICTORS
from tests.support.requirements import require_emulator

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]


def start_cluster(n_workers, threads_per_worker, **options):
    options |= {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}
    return LocalCluster(n_workers=n_workers, threads_per_worker=threads_per_worker, **options)


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(2, 2) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture
def start_threaded_client():
    """Yield a function that starts a client whose workers are threads of this process."""
    with ExitStack() as stack:

        def start_client(n_workers, threads_per_worker, **options):
            cluster = start_cluster(
                n_workers, threads_per_worker, processes=False, protocol="tcp", **options
            )
            return stack.enter_context(Client(stack.enter_context(cluster)))

        yield start_client


@pytest.fixture(params=["cluster", "no cluster"])
def scheduler(request):
    return request.getfixturevalue("client") if request.param == "cluster" else None


def split_unevenly(values, seed, unknown_sizes=False):
    """Return `values` as a Dask array with uneven chunks, some of them empty."""
    boundaries = np.random.default_rng(seed).integers(0, len(values), 5)
    boundaries = np.sort([0, 0, *boundaries, boundaries[0], len(values)])
    column_chunks = (max(1, values.shape[-1] // (1 + seed % 2)),) * (values.ndim - 1)
    array = da.from_array(values, (tuple(np.diff(boundaries).tolist()), *column_chunks))
    return (
        array[da.ones(len(values), dtype=bool, chunks=array.chunks[:1])] if unknown_sizes else array
    )


def assert_same_fit(expected, actual):
    assert isinstance(actual.labels_, da.Array) and actual.labels_.dtype == np.int32
    assert_array_equal(actual.labels_.compute(), expected.labels_)
    assert_array_equal(actual.cluster_centers_, expected.cluster_centers_, strict=True)
    assert (actual.inertia_, actual.n_iter_) == (expected.inertia_, expected.n_iter_)


@pytest.mark.parametrize("seed", range(14))
def test_random_fits_match_in_memory(seed, scheduler, monkeypatch):
    monkeypatch.setattr(initialization, "MAX_ROWS_FOR_EXACT_SEEDING", 600)
    monkeypatch.setattr(initialization, "get_coreset_size", lambda n_clusters: 200)
    monkeypatch.setattr(placement, "_MERGE_FAN_IN", 2)
    rng = np.random.default_rng(seed)
    n_samples = rng.choice([300, 900, 9000])
    n_features = rng.choice([1, 3, 20])
    n_clusters = int(rng.choice([2, 7, 30]))
    X = make_data(DATA_KINDS[seed % 7], n_samples, n_features, rng.choice(["f4", "f8"]), seed)
    X[: n_samples // 4 * (seed % 4 == 1)] = 0
    weights = (
        rng.lognormal(0, 2, n_samples) * (np.arange(n_samples) < 0.7 * n_samples)
        if seed % 3
        else None
    )
    metric = ("euclidean", "cosine")[seed % 2]
    init = ("k-means++", "random")[seed // 2 % 2]
    options = {"metric": metric, "init": init, "n_init": 1, "max_iter": 5, "random_state": seed}
    expected = KMeans(n_clusters, **options).fit(X, sample_weight=weights)
    rows = split_unevenly(X, seed, unknown_sizes=seed % 5 < 2)
    input_weights = (
        split_unevenly(weights, seed + 1, unknown_sizes=seed > 6) if seed % 3 == 1 else weights
    )
    actual = KMeans(n_clusters, **options).fit(rows, sample_weight=input_weights)
    assert_same_fit(expected, actual)
    assert actual.score(rows, sample_weight=input_weights) == expected.score(
        X, sample_weight=weights
    )
    assert np.isnan(rows.shape[0]) == (seed % 5 < 2)  # the input array is not modified


def test_repeated_seed_samples_are_independent_of_chunks(scheduler, monkeypatch):
    monkeypatch.setattr(initialization, "MAX_ROWS_FOR_EXACT_SEEDING", 0)
    monkeypatch.setattr(initialization, "get_coreset_size", lambda k: 300)
    X, weights, groups = make_nested_groups()
    expected = kmeans_plusplus(X, 4, sample_weight=weights, random_state=0)[1]
    actual = kmeans_plusplus(split_unevenly(X, 0), 4, sample_weight=weights, random_state=0)[1]
    assert_array_equal(actual, expected)
    assert sorted(groups[actual]) == [0, 1, 2, 3]


def test_empty_clusters_match_in_memory_under_budget(scheduler, monkeypatch):
    X = make_data("grid", 900, 3).astype(np.int8)
    initial_centers = np.vstack([X[:2], np.full((4, 3), -1e9)])
    expected = KMeans(6, init=initial_centers).fit(X)
    monkeypatch.setenv("GPUCLUSTER_MEMORY_BUDGET", "20 kB")
    assert_same_fit(expected, KMeans(6, init=initial_centers).fit(split_unevenly(X, 0)))


def test_init_accepts_dask_array():
    X = make_data("normal", 200, 2)
    expected = KMeans(3, init=X[:3]).fit(X)
    rows = split_unevenly(X, 0)
    for init in rows[:3], lambda X, k, random_state: X[:k]:
        assert_same_fit(expected, KMeans(3, init=init, n_init=1).fit(rows))


def test_kmeans_plusplus_and_data_frames_match_in_memory(client):
    X = make_data("normal", 400, 2)
    seeds = kmeans_plusplus(split_unevenly(X, 0), 5, random_state=0)
    assert_array_equal(seeds[0], kmeans_plusplus(X, 5, random_state=0)[0])
    frame = dd.from_pandas(pd.DataFrame(X, columns=["a", "b"]), npartitions=3)
    model = KMeans(3, random_state=0).fit(frame)
    assert_same_fit(KMeans(3, random_state=0).fit(X), model)
    assert model.feature_names_in_.tolist() == ["a", "b"] and model.device_ == "cpu"
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[["b", "a"]])


@pytest.mark.parametrize("dtypes", [("f4", "?"), ("Float32", "Float32"), ("f4", "Int64")])
def test_mixed_dtype_frame_matches_in_memory(dtypes):
    X = make_data("grid", 300, 2)
    frame = pd.DataFrame(X, columns=["a", "b"]).astype(dict(zip("ab", dtypes, strict=True)))
    expected = KMeans(3, random_state=0).fit(frame)
    rows = dd.from_pandas(frame, npartitions=3)
    assert_same_fit(expected, KMeans(3, random_state=0).fit(rows))
    assert expected.transform(rows).dtype == expected.transform(frame).dtype
    with warnings.catch_warnings(action="error"):
        assert metrics.adjusted_rand_score(rows.b.astype("category"), rows.b) == 1
    with pytest.raises(ValueError, match="contains NaN"):
        KMeans(3).fit(rows.assign(a=rows.a.astype("Float32").where(rows.a > 0)))


def test_column_chunks_keep_array_type():
    X = make_data("normal", 100, 4)
    model = KMeans(3).fit(X)
    sparse = da.from_array(X, (30, 3)).map_blocks(scipy.sparse.csr_matrix)
    assert_array_equal(model.predict(sparse).compute(), model.labels_)
    masked = da.from_array(np.ma.masked_greater(X, 2), (30, 3))
    for call in KMeans(3).fit, lambda X: model.predict(X).compute():
        with pytest.raises(ValueError, match="masked values"):
            call(masked)


def test_chunks_are_cast_to_array_dtype(scheduler):
    X = make_data("normal", 300, 3)
    X[:100] = X[:100].astype(np.float32)
    parts = [X[:100].astype(np.float32), X[100:200], X[200:]]
    rows = da.concatenate([da.from_delayed(dask.delayed(part), (100, 3), float) for part in parts])
    assert_same_fit(KMeans(3, random_state=0).fit(X), KMeans(3, random_state=0).fit(rows))


def test_model_is_serializable_after_client_closes(cluster, tmp_path):
    X = make_data("normal", 300, 2)
    with Client(cluster):
        model = KMeans(3).fit(split_unevenly(X, 0))
    gpucluster.save(model, tmp_path / "model")
    for restored in pickle.loads(pickle.dumps(model)), gpucluster.load(tmp_path / "model"):
        assert_array_equal(restored.labels_, model.predict(X), strict=True)


def fail_on_compute(chunk):
    raise AssertionError("a chunk was computed")


@pytest.mark.parametrize("model", PREDICTORS, ids=lambda model: type(model).__name__)
def test_predictions_are_lazy(model):
    model.fit(make_data("normal", 80, 3))
    X = make_data("normal", 200, 3, np.float32)
    for method in filter(None, (getattr(model, name, None) for name in ("predict", "transform"))):
        expected = method(X)
        rows = split_unevenly(X, 0)
        lazy_result = method(rows.map_blocks(fail_on_compute, meta=rows._meta))
        assert (lazy_result.shape, lazy_result.dtype) == (expected.shape, expected.dtype)
        for rows in split_unevenly(X, 0), split_unevenly(X, 1, unknown_sizes=True):
            assert_allclose(method(rows).compute(), expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("ignore_label", [None, "-1"])
def test_scores_match_in_memory(ignore_label, scheduler, monkeypatch):
    monkeypatch.setattr(silhouette_distances, "MAX_BLOCK_ELEMENTS", 300)
    X = make_data("far", 400, 3)
    rng = np.random.default_rng(0)
    labels = np.sort(np.minimum(rng.geometric(0.35, 400), 12) - 2).astype(str)
    rows = split_unevenly(X, 1, unknown_sizes=True)
    input_labels = split_unevenly(labels, 2) if ignore_label else labels
    for scorer in (
        metrics.CalinskiHarabasz(ignore_label=ignore_label),
        metrics.DaviesBouldin(ignore_label=ignore_label),
        metrics.Silhouette("cosine", ignore_label=ignore_label),
        metrics.Silhouette(sample_size=90, random_state=0, ignore_label=ignore_label),
    ):
        assert scorer.score(rows, input_labels) == pytest.approx(scorer.score(X, labels), rel=1e-9)
    samples = metrics.Silhouette(ignore_label=ignore_label).samples
    assert_allclose(samples(rows, input_labels).compute(), samples(X, labels), atol=1e-9)


def test_label_scores_match_in_memory(scheduler):
    labels_true, labels_pred = (
        np.random.default_rng(0).integers(0, 9, (2, 900)).cumsum(axis=1) // 400
    )
    expected = metrics.contingency_matrix(labels_true, labels_pred)
    for label_pair in (
        (split_unevenly(labels_true, 0), split_unevenly(labels_pred, 1, unknown_sizes=True)),
        (labels_true.tolist(), da.from_array(labels_pred, 40)),
    ):
        assert_array_equal(metrics.contingency_matrix(*label_pair), expected)
    score = metrics.adjusted_mutual_info_score
    assert score(split_unevenly(labels_true, 0), labels_pred) == score(labels_true, labels_pred)
    with pytest.raises(ValueError, match="inconsistent numbers"):
        score(split_unevenly(labels_true, 0), labels_pred[1:])


def test_unsupported_calls_raise_without_computing():
    X = da.ones((100, 3), chunks=10).map_blocks(fail_on_compute, meta=np.empty((0, 0)))
    names = [name for name in gpucluster.cluster.__all__ if name[0].isupper() and name != "KMeans"]
    for call in (
        *(getattr(gpucluster.cluster, name)().fit for name in names),
        gpucluster.MiniBatchKMeans().partial_fit,
        gpucluster.cluster.dbscan,
        gpucluster.cluster.linkage,
        gpucluster.cluster.estimate_bandwidth,
        gpucluster.cluster.spectral_clustering,
        gpucluster.cluster.affinity_propagation,
        metrics.pairwise_distances,
        lambda X: gpucluster.choose_k(X, [2, 3]),
        lambda X: gpucluster.kneighbors(X, 2),
        KMeans(metric="manhattan").fit,
    ):
        with pytest.raises(ValueError, match=r"no distributed .*compute\(\)"):
            call(X)


def test_invalid_input_raises(scheduler):
    X = make_data("normal", 100, 2)
    X_with_nan = np.where(np.arange(100)[:, None] == 99, np.nan, X)
    for rows, weights, message in (
        (split_unevenly(X_with_nan, 0), None, "contains NaN"),
        (split_unevenly(X, 0), split_unevenly(-X[:, 0], 0), "negative weight"),
        (split_unevenly(X, 0), np.ma.masked_less(np.arange(100), 3), "masked values"),
        (X, np.ma.masked_less(np.arange(100), 3), "masked values"),
        (split_unevenly(X, 0), np.zeros(100), "above zero"),
        (split_unevenly(X, 0), np.ones(99), "inconsistent numbers"),
        (split_unevenly(X[:, 0], 0), None, r"shape \(rows, features\)"),
        (da.from_array(X, 30).map_blocks(lambda rows: rows[1:]), None, "compute_chunk_sizes"),
        (da.from_array(X, 30).map_blocks(pd.DataFrame, meta=X[:0]), None, "NumPy or CuPy"),
        (split_unevenly(X, 0)[:0], None, "is empty"),
        (split_unevenly(X, 0)[:3], None, "too few rows"),
    ):
        with pytest.raises(ValueError, match=message):
            KMeans().fit(rows, sample_weight=weights)


def wait_for_key_count(client, expected_count):
    """Poll until the workers hold `expected_count` keys, which are freed asynchronously."""
    deadline = time.monotonic() + 60
    while len(keys := client.who_has()) != expected_count and time.monotonic() < deadline:
        time.sleep(0.02)
    return len(keys)


def test_failed_or_interrupted_fit_releases_worker_data(start_threaded_client, monkeypatch):
    client = start_threaded_client(2, 1)
    X = make_data("normal", 100, 2)
    persisted = da.from_array(X, 50).persist()
    errors = []  # keeps the tracebacks alive, as a notebook does
    failing = da.concatenate([persisted + 1, persisted.map_blocks(fail_on_compute, meta=X[:0])])
    for rows in persisted * np.nan, failing:
        with pytest.raises((ValueError, AssertionError)) as caught:
            KMeans().fit(rows, sample_weight=np.arange(len(rows)))
        errors.append(caught)
    gather = client.gather
    call_counter = iter(range(10**6))

    def gather_or_interrupt(futures, **options):
        if next(call_counter) == 5:
            raise KeyboardInterrupt
        return gather(futures, **options)

    monkeypatch.setattr(client, "gather", gather_or_interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        KMeans().fit(persisted)
    assert wait_for_key_count(client, 2) == 2
    assert_same_fit(KMeans(random_state=0).fit(X), KMeans(random_state=0).fit(persisted))


def test_concurrent_fits_wait_for_first_worker(start_threaded_client):
    client = start_threaded_client(0, 2)
    X = make_data("normal", 600, 3)
    models = [KMeans(5, max_iter=5, random_state=seed) for seed in range(2)]
    expected = [pickle.loads(pickle.dumps(model.fit(X))) for model in models]
    threading.Timer(0.2, client.cluster.scale, [1]).start()
    with ThreadPoolExecutor() as pool:
        fits = pool.map(lambda model: model.fit(split_unevenly(X, 0)), models)
        for pair in zip(expected, fits, strict=True):
            assert_same_fit(*pair)


def test_large_centers_cause_no_graph_size_warning(client):
    X = make_data("normal", 400, 300)
    rows = da.from_array(X, 100).persist()
    with (
        dask.config.set({"distributed.admin.large-graph-warning-threshold": "100 kB"}),
        warnings.catch_warnings(action="error"),
    ):
        KMeans(100, init=X[:100], max_iter=1).fit(rows)


def test_data_above_worker_memory_limit_raises(start_threaded_client):
    start_threaded_client(2, 1, memory_limit=MEMORY_LIMIT)
    n_rows = MEMORY_LIMIT // 10  # 8 bytes per row
    evenly_chunked = da.ones((2 * n_rows, 1), chunks=n_rows // 8).map_blocks(
        fail_on_compute, meta=np.empty((0, 0))
    )
    with pytest.raises(MemoryError, match=r"The cluster would hold .* needs a memory limit of"):
        KMeans().fit(evenly_chunked)
    with pytest.raises(MemoryError, match=r"The worker .* would hold"):
        KMeans().fit(da.ones((n_rows, 1), chunks=-1))  # a broadcast view of one element


def test_worker_threads_share_available_memory(start_threaded_client, monkeypatch):
    client = start_threaded_client(1, 1, memory_limit=MEMORY_LIMIT)
    backend = get_backend("cpu")
    available_bytes = 0.6 * MEMORY_LIMIT - psutil.Process().memory_info().rss
    for n_rows, expected_bytes in (
        (0, available_bytes),
        (int(available_bytes) // 48, available_bytes / 2),
        (MEMORY_LIMIT, MEMORY_LIMIT / 32),
    ):
        assert client.submit(
            workers._get_available_worker_memory, n_rows
        ).result() == pytest.approx(expected_bytes, rel=0.1)
    huge_sources = [np.broadcast_to(0.0, (10**9, 8))]
    monkeypatch.setattr(type(backend), "get_available_memory", lambda self: 4 * 10**9)
    assert plan_stream(huge_sources, backend, n_threads=3).budget == 10**9
    assert plan_stream(huge_sources, backend, host_limit=6 * 10**6, n_threads=3).budget == 2 * 10**6


def draw_unseeded(chunk):
    return np.random.default_rng().random(chunk.shape)


def test_rows_and_labels_share_one_graph_evaluation(client):
    X = da.ones((400, 1), chunks=100).map_blocks(draw_unseeded)
    assert metrics.calinski_harabasz_score(X, X[:, 0] > 0.5) > 600  # unrelated labels give 1
    assert metrics.adjusted_rand_score(X[:, 0] > 0.5, X[:, 0] <= 0.5) == 1


def test_rows_that_change_between_passes_raise(monkeypatch):
    monkeypatch.setenv("GPUCLUSTER_MEMORY_BUDGET", "10 kB")
    with pytest.raises(RuntimeError, match="recomputed and returned other values"):
        KMeans().fit(da.ones((400, 2), chunks=100).map_blocks(draw_unseeded))


def test_shared_dependency_is_computed_once_without_cluster():
    calls = []
    mean = da.from_delayed(dask.delayed(lambda: calls.append(1) or np.ones(2))(), (2,), float)
    KMeans(3).fit(da.from_array(make_data("normal", 400, 2), 10) - mean)
    assert len(calls) == 1


def make_and_record_chunk(directory, seed):
    (Path(directory) / f"{seed} {uuid.uuid4()}").touch()
    return make_data("normal", 30_000, 16, seed=seed)


def make_delayed_array(directory):
    parts = [dask.delayed(make_and_record_chunk)(str(directory), seed) for seed in range(6)]
    return da.concatenate([da.from_delayed(part, (30_000, 16), np.float64) for part in parts])


def count_transferred_bytes(client):
    return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())


def test_partitions_are_computed_once_and_not_transferred(client, tmp_path, monkeypatch):
    X = make_delayed_array(tmp_path)
    received_sizes = []
    gather = client.gather

    def gather_and_record_size(futures, **options):
        results = gather(futures, **options)
        received_sizes.append(len(pickle.dumps(results)))
        return results

    monkeypatch.setattr(client, "gather", gather_and_record_size)
    initial_bytes = count_transferred_bytes(client)
    assert KMeans(4, max_iter=8, random_state=0).fit(X).n_iter_ == 8
    assert len(list(tmp_path.iterdir())) == 6
    assert 0 < sum(received_sizes) < X.nbytes / 15
    assert count_transferred_bytes(client) - initial_bytes < X.nbytes / 15


def kill_worker_before_call(call_index, client, monkeypatch):
    """Kill a worker before `run_call` number `call_index`; return a list that receives its PID."""
    run_call = placement.ClusterPlacement.run_call
    call_counter = iter(range(10**6))
    killed_pids = []

    def kill_worker_and_run_call(self, *args):
        if next(call_counter) == call_index:
            (address, *_), *_ = client.who_has(self.partitions[:1]).values()
            killed_pids.append(client.run(os.getpid, workers=[address])[address])
            psutil.Process(killed_pids[0]).kill()
        return run_call(self, *args)

    monkeypatch.setattr(placement.ClusterPlacement, "run_call", kill_worker_and_run_call)
    return killed_pids


@pytest.mark.parametrize("call_index", [5, 10], ids=["seeding", "steps"])
def test_fit_is_identical_after_worker_is_killed(call_index, client, tmp_path, monkeypatch):
    X = make_delayed_array(tmp_path)
    expected = KMeans(9, max_iter=8, random_state=0).fit(X.compute(scheduler="sync"))
    killed_pids = kill_worker_before_call(call_index, client, monkeypatch)
    assert_same_fit(expected, KMeans(9, max_iter=8, random_state=0).fit(X))
    assert killed_pids and len(list(tmp_path.iterdir())) > 18  # lost chunks were recomputed


def test_chunks_that_change_after_worker_is_killed_raise(client, monkeypatch):
    kill_worker_before_call(3, client, monkeypatch)
    with pytest.raises(RuntimeError, match="recomputed and returned other values"):
        KMeans().fit(da.ones((400, 2), chunks=100).map_blocks(draw_unseeded))


def test_silhouette_is_unchanged_after_worker_is_killed(client, monkeypatch):
    monkeypatch.setattr(silhouette_distances, "MAX_BLOCK_ELEMENTS", 200)
    X = make_data("normal", 500, 2)
    labels = np.arange(500) % 3
    killed_pids = kill_worker_before_call(9, client, monkeypatch)
    actual = metrics.silhouette_samples(split_unevenly(X, 0), labels).compute()
    assert_allclose(actual, metrics.silhouette_samples(X, labels), atol=1e-9)
    assert killed_pids


def test_worker_without_requested_gpu_raises(client):
    with pytest.raises(gpucluster.CudaUnavailableError):
        KMeans(2, device="cuda:99").fit(split_unevenly(make_data("normal", 50, 2), 0))


def install_emulator(directory):
    import sys

    sys.path.insert(0, directory)
    from tests import emulator

    emulator.install_cupy_mock()


def test_workers_on_emulated_gpu_match_in_memory(monkeypatch):
    require_emulator()
    monkeypatch.setattr(initialization, "MAX_ROWS_FOR_EXACT_SEEDING", 0)
    monkeypatch.setattr(initialization, "get_coreset_size", lambda k: 200)
    X = make_data("normal", 700, 18, np.float32)
    weights = np.arange(700) % 4
    options = {"metric": "cosine", "max_iter": 4, "random_state": 0}
    expected = KMeans(5, **options).fit(X, sample_weight=weights)
    with start_cluster(2, 1) as cluster, Client(cluster) as client:
        client.run(install_emulator, str(Path(__file__).parents[2]))
        rows = split_unevenly(X, 0)
        actual = KMeans(5, device="cuda", **options).fit(rows, sample_weight=weights)
        assert_same_fit(expected, actual)
        assert actual.device_ == "cuda:0"
        for score in metrics.silhouette_score, metrics.davies_bouldin_score:
            expected_score = score(X, expected.labels_)
            assert score(rows, actual.labels_, device="cuda") == pytest.approx(
                expected_score, rel=1e-5
            )
