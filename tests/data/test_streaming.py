"""Results on data streamed under a memory budget match the in-memory results."""

import gc
import time
import tracemalloc

import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpucluster
from gpucluster import KMeans, MiniBatchKMeans, metrics
from gpucluster.algorithms.kmeans import initialization
from gpucluster.backend import get_backend, memory
from gpucluster.cli import main
from gpucluster.cli.preprocessing.features import Features
from gpucluster.data.streaming import StreamingPlan, gather_rows, plan_stream
from tests.support.datasets import DATA_KINDS, make_data, make_nested_groups
from tests.support.estimators import PREDICTORS

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

METRICS = ("euclidean", "manhattan", "cosine")


@pytest.fixture
def run_both_modes(tmp_path):
    """Yield a function that returns `call(X)` in memory, and streamed from a memory map of `X`."""

    def run_call(call, X, budget=None):
        in_memory = call(X)
        np.save(tmp_path / "rows.npy", X)
        memory_map = np.load(tmp_path / "rows.npy", mmap_mode="r")
        gpucluster.set_memory_budget(budget or max(1024, X.nbytes // 2 + 12 * len(X)))
        assert plan_stream([memory_map], get_backend(None)).block_rows < len(X) / 3
        streamed = call(memory_map)
        gpucluster.set_memory_budget(None)
        return in_memory, streamed

    yield run_call
    gpucluster.set_memory_budget(None)


class SliceOnlySource:
    """Supports only row slices, like an HDF5 dataset, and records the reads."""

    def __init__(self, X):
        self.X = X
        self.shape = X.shape
        self.max_rows_read = 0
        self.read_count = 0

    def __getitem__(self, rows):
        assert isinstance(rows, slice)
        self.max_rows_read = max(self.max_rows_read, len(self.X[rows]))
        self.read_count += 1
        return self.X[rows]


def assert_same_fit(expected, actual):
    assert type(actual.labels_) is np.ndarray and actual.labels_.dtype == expected.labels_.dtype
    assert_array_equal(actual.labels_, expected.labels_)
    assert_array_equal(actual.cluster_centers_, expected.cluster_centers_, strict=True)
    assert (actual.inertia_, actual.n_iter_) == (expected.inertia_, expected.n_iter_)


@pytest.mark.parametrize("seed", range(36))
def test_random_fits_match_in_memory(seed, run_both_modes):
    rng = np.random.default_rng(seed)
    n_samples = rng.integers(200, 700)
    n_features = rng.choice([1, 3, 9, 35])
    n_clusters = int(rng.choice([2, 7, 40]))
    kind = rng.choice(DATA_KINDS)
    dtypes = ["f4", "f8", ">f4"] + ["f2", "i2"] * (kind not in ("outlier", "skewed"))
    X = make_data(kind, n_samples, n_features, rng.choice(dtypes), seed)
    X = np.asfortranarray(X) if seed % 5 == 0 else X
    X[rng.random(n_samples) < 0.05 * (seed % 2)] = 0
    weights = (
        rng.lognormal(0, 2, n_samples) * (rng.random(n_samples) < 0.9) if seed % 4 == 1 else None
    )
    estimator_class, max_iter = (MiniBatchKMeans, 2) if seed % 7 < 2 else (KMeans, 6)
    init = "random" if seed % 4 > 1 or seed % 8 == 1 else "k-means++"
    options = {"metric": METRICS[seed % 3], "init": init, "n_init": 2, "max_iter": max_iter}

    def fit_model(X):
        return estimator_class(n_clusters, random_state=seed, **options).fit(
            X, sample_weight=weights
        )

    assert_same_fit(*run_both_modes(fit_model, X))


@pytest.mark.parametrize("metric", METRICS)
def test_sampled_seeding_with_many_chunks_matches_in_memory(metric, run_both_modes, monkeypatch):
    monkeypatch.setattr(initialization, "MAX_ROWS_FOR_EXACT_SEEDING", 0)
    monkeypatch.setattr(initialization, "get_coreset_size", lambda k: 300)
    X = make_data("skewed", 40_000, 2)
    weights = np.arange(40_000) % 5 / 3

    def fit_model(X):
        return KMeans(4, metric=metric, max_iter=2, random_state=0).fit(X, sample_weight=weights)

    assert_same_fit(*run_both_modes(fit_model, X, budget=1_300_000))


def test_repeated_seed_samples_are_independent_of_blocks(run_both_modes, monkeypatch):
    monkeypatch.setattr(initialization, "MAX_ROWS_FOR_EXACT_SEEDING", 0)
    monkeypatch.setattr(initialization, "get_coreset_size", lambda k: 300)
    X, weights, groups = make_nested_groups()
    model = KMeans(4, max_iter=1, random_state=0)
    in_memory, streamed = run_both_modes(lambda X: model.fit_predict(X, sample_weight=weights), X)
    assert_array_equal(streamed, in_memory)
    assert metrics.adjusted_rand_score(groups, streamed) == 1


@pytest.mark.parametrize("metric", METRICS)
def test_empty_cluster_relocation_matches_in_memory(metric, run_both_modes):
    X = make_data("grid", 400, 3) + 1
    initial_centers = np.vstack([X[:2], np.full((4, 3), -1e9)])
    assert_same_fit(
        *run_both_modes(lambda X: KMeans(6, init=initial_centers, metric=metric).fit(X), X)
    )


def test_medians_of_cluster_above_budget_match_in_memory(run_both_modes):
    X = make_data("skewed", 600, 12)
    in_memory, streamed = run_both_modes(
        lambda X: KMeans(1, init=X[:1], metric="manhattan").fit(X), X, budget=40_000
    )
    assert_same_fit(in_memory, streamed)
    assert_allclose(streamed.cluster_centers_[0], np.median(X, axis=0), rtol=1e-15)


@pytest.mark.parametrize("estimator_class", [KMeans, MiniBatchKMeans])
@pytest.mark.parametrize("metric", METRICS[:2])
def test_slice_only_source_is_read_in_blocks(estimator_class, metric, run_both_modes):
    X = make_data("normal", 900, 4)
    sources = []

    def fit_model(X):
        sources.append(SliceOnlySource(X) if isinstance(X, np.memmap) else X)
        return estimator_class(3, metric=metric, max_iter=2, random_state=0).fit(sources[-1])

    assert_same_fit(*run_both_modes(fit_model, X))
    assert 0 < sources[1].max_rows_read < 200


def test_birch_matches_in_memory(run_both_modes):
    in_memory, streamed = run_both_modes(
        lambda X: gpucluster.Birch().fit(X), make_data("normal", 500, 3)
    )
    assert_array_equal(streamed.subcluster_centers_, in_memory.subcluster_centers_)
    assert_array_equal(streamed.labels_, in_memory.labels_, strict=True)


@pytest.mark.parametrize("model", PREDICTORS, ids=lambda model: type(model).__name__)
def test_predictions_match_in_memory(model, run_both_modes):
    model.fit(make_data("normal", 80, 3))
    X = make_data("normal", 200, 3, np.float32)
    if hasattr(model, "predict"):
        assert_array_equal(*run_both_modes(model.predict, X), strict=True)
    if hasattr(model, "transform"):
        assert_allclose(*run_both_modes(model.transform, X), rtol=1e-9, strict=True)
    if hasattr(model, "score"):
        assert_array_equal(*run_both_modes(model.score, X))


def test_data_frame_keeps_feature_names(run_both_modes):
    frame = pd.DataFrame(
        make_data("normal", 300, 2), columns=["a", "b"], index=np.arange(300)[::-1]
    )
    in_memory = KMeans(3, random_state=0).fit(frame)
    gpucluster.set_memory_budget(8000)
    streamed = KMeans(3, random_state=0).fit(frame)
    assert_same_fit(in_memory, streamed)
    assert_array_equal(streamed.predict(frame), in_memory.labels_)
    with pytest.raises(ValueError, match="feature names"):
        streamed.predict(frame[["b", "a"]])


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("ignore_label", [None, -1])
def test_centroid_scores_match_in_memory(kind, ignore_label, run_both_modes):
    X = make_data(kind, 300, 5)
    labels = np.random.default_rng(0).integers(-1, 6, 300)
    X[labels == ignore_label] = np.nan
    score = metrics.CalinskiHarabasz(ignore_label=ignore_label).score
    assert_array_equal(*run_both_modes(lambda X: score(X, labels), X))
    score = metrics.DaviesBouldin(ignore_label=ignore_label).score
    assert_allclose(*run_both_modes(lambda X: score(X, labels), X), rtol=1e-13)


@pytest.mark.parametrize("kind", ["normal", "far", "outlier", "tight"])
@pytest.mark.parametrize(
    "metric", ["euclidean", "cosine", "sqeuclidean", "manhattan", "minkowski", "haversine"]
)
def test_silhouettes_match_in_memory(metric, kind, run_both_modes):
    X = make_data(kind, 130, 2)
    X = np.sin(X) if metric == "haversine" else X
    labels = np.minimum(np.random.default_rng(0).geometric(0.35, 130), 12) - 2
    X[:2] = 0
    options = {"p": 3} if metric == "minkowski" else {}
    scorer = metrics.Silhouette(metric, metric_params=options, ignore_label=3)
    assert_allclose(*run_both_modes(lambda X: scorer.samples(X, labels), X), atol=2e-9, strict=True)
    scorer = metrics.Silhouette(metric, 50, 0, options)
    assert_array_equal(*run_both_modes(lambda X: scorer.score(X, labels), X))


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_silhouettes_with_extreme_value_match_in_memory(metric, run_both_modes):
    X = make_data("tight", 90, 2) * 1e-9 + 1
    labels = np.arange(90) % 4
    X[40, 0] = 1e200 if metric == "euclidean" else 1
    in_memory, streamed = run_both_modes(
        lambda X: metrics.silhouette_samples(X, labels, metric=metric), X
    )
    assert_allclose(streamed, in_memory, atol=2e-9)


def test_choose_k_matches_in_memory(run_both_modes):
    X = make_data("tight", 300, 2) + make_data("normal", 300, 2)
    options = {"silhouette_rows": 40, "verbose": 0}
    in_memory, streamed = run_both_modes(lambda X: gpucluster.choose_k(X, [3, 5], **options), X)
    assert_same_fit(in_memory.estimator, streamed.estimator)
    for name in "inertia", "silhouette", "calinski_harabasz", "davies_bouldin":
        assert_allclose(streamed.table[name], in_memory.table[name], rtol=1e-9)


@pytest.mark.cpu_only
@pytest.mark.parametrize("command", ["fit kmeans -k 3", "fit birch", "choose-k --max-k 3"])
def test_cli_streams_preprocessed_array(command, run_both_modes, tmp_path, monkeypatch):
    X = make_data("normal", 2000, 4) * [1, 10, 100, 1000]
    X[7, 1] = np.nan
    input_path = str(tmp_path / "table.npy")
    block_sizes = []
    np.save(input_path, X)
    encode_block = Features.encode_block
    monkeypatch.setattr(
        Features, "encode_block", lambda *a: block_sizes.append(a[2] - a[1]) or encode_block(*a)
    )

    def run_command(_):
        block_sizes.clear()
        options = ["--scale", "--columns", "0,1,3", "-o", str(tmp_path / "labels.npy")]
        assert main([*command.split(), input_path, *options]) == 0
        return np.load(tmp_path / "labels.npy"), len(block_sizes)

    (in_memory, in_memory_reads), (streamed, streamed_reads) = run_both_modes(run_command, X)
    assert_array_equal(streamed, in_memory)
    assert in_memory[7] < 0 <= in_memory[8] and streamed_reads > 5 * in_memory_reads


def test_label_scores_match_in_memory(run_both_modes):
    labels_true, labels_pred = (
        np.random.default_rng(0).integers(0, 9, (2, 3000)).cumsum(axis=1) // 900
    )
    expected = metrics.contingency_matrix(labels_true.astype(str), labels_pred)
    gpucluster.set_memory_budget(20_000)
    assert_array_equal(metrics.contingency_matrix(labels_true.astype(str), labels_pred), expected)
    with pytest.raises(ValueError, match="inconsistent numbers"):
        metrics.adjusted_rand_score(labels_true[:-1], labels_pred)


@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_non_finite_value_in_last_block_raises(non_finite, run_both_modes):
    X = make_data("normal", 300, 3)
    model = KMeans(2).fit(X)
    X[-1, -1] = non_finite
    gpucluster.set_memory_budget(8000)
    for call in KMeans(2).fit, model.predict, model.score, gpucluster.Birch().fit:
        with pytest.raises(ValueError, match=r"contains (NaN|infinity)"):
            call(X)


@pytest.mark.cpu_only
@pytest.mark.parametrize("metric", METRICS)
def test_peak_memory_is_within_budget(metric, run_both_modes):
    X = np.random.default_rng(0).integers(0, 99, (100_000, 100), np.uint8)
    budget = 8 * 2**20
    model = KMeans(5, init=X[:5], max_iter=2, metric=metric)
    gpucluster.set_memory_budget(budget)
    model.fit(X).predict(X)  # compiles the kernels before tracing
    tracemalloc.start()
    model.fit(X).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < budget + 48 * len(X)  # as float64, the rows alone take 80 MB


@pytest.mark.parametrize(
    "name",
    [
        "DBSCAN",
        "HDBSCAN",
        "MeanShift",
        "AgglomerativeClustering",
        "FeatureAgglomeration",
        "SpectralClustering",
        "AffinityPropagation",
    ],
)
def test_in_memory_estimators_raise_before_reading(name, run_both_modes):
    source = SliceOnlySource(np.broadcast_to(np.float32(1), (2_000_000_000, 4096)))
    with pytest.raises(MemoryError, match=rf"{name} holds all rows.* needs [\d,.]+ GiB, but"):
        getattr(gpucluster, name)().fit(source)
    assert source.max_rows_read == 1
    gpucluster.set_memory_budget("1 MiB")
    with pytest.raises(MemoryError, match=r"needs [\d.]+ MiB, but the memory budget is 1.0 MiB"):
        getattr(gpucluster, name)().fit(np.ones((30_000, 4)))


def test_in_memory_functions_raise_before_reading():
    source = SliceOnlySource(np.broadcast_to(np.float32(1), (2_000_000_000, 4096)))
    queries = np.ones((2, 4096))
    for call in (
        gpucluster.cluster.linkage,
        gpucluster.cluster.ward_tree,
        gpucluster.cluster.estimate_bandwidth,
        lambda X: gpucluster.cluster.get_bin_seeds(X, 1),
        lambda X: gpucluster.kneighbors(queries, X, k=1),
        lambda X: metrics.pairwise_distances_argmin(queries, X),
    ):
        with pytest.raises(MemoryError, match=r"holds all rows.* needs [\d,.]+ GiB, but"):
            call(source)
    assert source.max_rows_read == 1


def test_blockwise_and_sampling_functions_match_in_memory(run_both_modes):
    X = make_data("normal", 300, 3)
    assert_array_equal(
        *run_both_modes(lambda X: metrics.pairwise_distances_argmin_min(X, X[:5]), X)
    )
    assert_array_equal(
        *run_both_modes(lambda X: metrics.pairwise_distances_argmin(X[:5], X, axis=0), X)
    )
    estimate = gpucluster.cluster.estimate_bandwidth
    assert_array_equal(*run_both_modes(lambda X: estimate(X, n_samples=40), X))


@pytest.mark.cpu_only
def test_budget_setting_overrides_environment_variable(run_both_modes, monkeypatch):
    assert gpucluster.get_memory_budget() is None
    for text, size in {"4GB": 4e9, "1.5 gib": 1.5 * 2**30, "2e6": 2e6, "300M": 3e8}.items():
        monkeypatch.setenv("GPUCLUSTER_MEMORY_BUDGET", text)
        assert gpucluster.get_memory_budget() == size
    gpucluster.set_memory_budget(5e6)
    assert gpucluster.get_memory_budget() == 5_000_000
    for invalid_budget in "lots", -1, 4, np.nan, True, "":
        with pytest.raises(ValueError, match="such as '4 GB'"):
            gpucluster.set_memory_budget(invalid_budget)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("group", "mount", "limit_file", "counters", "unlimited"),
    [
        ("0:", "", "memory.max", "anon 300\nfile 600\nshmem 50", "max"),
        ("4:memory", "memory", "memory.limit_in_bytes", "total_rss 300\ntotal_shmem 50", 2**62),
    ],
)
@pytest.mark.parametrize("limited_group", ["", "job", "job/step"])
def test_cgroup_limits_available_memory(
    group, mount, limit_file, counters, unlimited, limited_group, tmp_path
):
    assert memory._get_cgroup_available_bytes(tmp_path) == 2**63
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"1:cpu:/\n{group}:/job/step/unseen\n")
    for name in "", "job", "job/step":
        (directory := tmp_path / "sys/fs/cgroup" / mount / name).mkdir(parents=True)
        (directory / "memory.stat").write_text(counters)
        (directory / limit_file).write_text(f"{1000 if name == limited_group else unlimited}\n")
    assert memory._get_cgroup_available_bytes(tmp_path) == 650


@pytest.mark.cpu_only
@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs resource limits")
@pytest.mark.parametrize(("name", "counter"), [("RLIMIT_DATA", "data"), ("RLIMIT_AS", "vms")])
def test_rlimit_limits_available_memory(name, counter):
    process = psutil.Process()
    resource = getattr(psutil, name)
    original_limits = process.rlimit(resource)
    process.rlimit(resource, (getattr(process.memory_info(), counter) + 2**28, original_limits[1]))
    try:
        available_bytes = get_backend("cpu").get_available_memory()
    finally:
        process.rlimit(resource, original_limits)
    assert available_bytes == pytest.approx(2**28, rel=0.2)


@pytest.mark.cpu_only
def test_gather_rows_reads_each_storage_chunk_once():
    source = SliceOnlySource(make_data("normal", 9000, 2))
    rows = np.arange(5, 9000, 200)
    source.chunks = 1000, 2
    assert_array_equal(
        gather_rows(source, rows, StreamingPlan(source.X.dtype, 4000, 10**6)), source.X[rows]
    )
    assert (source.read_count, source.max_rows_read) == (9, 801)


@pytest.fixture
def limited_pool():
    import cupy

    gc.collect()
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(size=pool.used_bytes() + 400_000)
    yield pool
    pool.set_limit(size=0)


@pytest.mark.cuda_path
def test_data_above_device_memory_is_streamed_by_default(limited_pool, monkeypatch):
    monkeypatch.setattr("gpucluster.data.streaming.MAX_UNCHECKED_BYTES", 0)
    X = make_data("normal", 3000, 40)
    cpu, gpu = (
        KMeans(3, init=X[:3], max_iter=3, device=n_features).fit(X)
        for n_features in ("cpu", "cuda")
    )
    assert_same_fit(cpu, gpu)


@pytest.mark.cuda_path
def test_device_out_of_memory_raises_and_releases_memory(limited_pool):
    X = make_data("normal", 4000, 10)
    initial_bytes = limited_pool.used_bytes()
    model = KMeans(3, random_state=0)
    with pytest.raises(MemoryError, match=r"cuda:0 .* ran out of memory.*device='cpu'") as caught:
        model.fit(X)
    assert caught.value and limited_pool.used_bytes() < initial_bytes + 10_000
    assert not hasattr(model, "labels_")
    assert model.fit(X[:200]).labels_.shape == (200,)


@pytest.mark.emulator_only
def test_next_block_is_prefetched_to_device():
    from tests.emulator.streams import Stream

    blocks = [np.full((5, 3), float(i)) for i in range(6)]
    initial_copies = Stream.copies
    backend = get_backend("cuda")
    for i, block in enumerate(backend.stream_to_device((block.copy for block in blocks), 120)):
        deadline = time.monotonic() + 60
        while Stream.copies - initial_copies < min(i + 2, 6):  # prefetched in the background
            assert time.monotonic() < deadline
            time.sleep(0.001)
        assert_array_equal(block.get(), blocks[i])
