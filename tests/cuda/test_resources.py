"""The CUDA backend's uploads, memory accounting and caching, and work bound per launch."""

import errno
import os
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from gpucluster import DBSCAN, KMeans, kneighbors, metrics
from gpucluster.backend import get_backend, kernel_cache
from tests.support.datasets import make_data

pytestmark = pytest.mark.cuda_path

GIB = 2**30
X = make_data("normal", 700, 20, np.float32)


@pytest.fixture
def cupy(device):
    import cupy

    return cupy


@pytest.mark.parametrize("chunk_bytes", [8, 1000, 2**20])
@pytest.mark.parametrize(
    "source",
    [X, np.asfortranarray(X), X[::-3, 1:], X[:, 0], X.reshape(7, 100, 20)[:, ::2]],
    ids=["C", "Fortran", "strided", "column", "3-D"],
)
def test_staged_upload_copies_any_layout(monkeypatch, source, chunk_bytes):
    monkeypatch.setattr("gpucluster.backend.cuda.upload.MIN_BYTES_FOR_STAGING", 0)
    monkeypatch.setattr("gpucluster.backend.cuda.upload.CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr("gpucluster.backend.cuda.upload._count_threads", lambda: 3)
    source = source[:50] if chunk_bytes == 8 else source
    actual = get_backend(None).to_device(source)
    assert actual.flags.c_contiguous
    assert_array_equal(actual.get(), source)


def test_staged_upload_fills_buffers_from_several_threads(cupy, monkeypatch):
    monkeypatch.setattr("gpucluster.backend.cuda.upload.MIN_BYTES_FOR_STAGING", 0)
    monkeypatch.setattr("gpucluster.backend.cuda.upload.CHUNK_BYTES", 1000)
    monkeypatch.setattr("gpucluster.backend.cuda.upload._count_threads", lambda: 3)
    barrier = threading.Barrier(3, timeout=60)
    allocate = cupy.cuda.alloc_pinned_memory
    sizes = []

    def allocate_after_barrier(size):
        barrier.wait()
        sizes.append(size)
        return allocate(size)

    monkeypatch.setattr(cupy.cuda, "alloc_pinned_memory", allocate_after_barrier)
    assert_array_equal(get_backend(None).to_device(X).get(), X)
    assert sizes == [1000] * 6


@pytest.mark.emulator_only
@pytest.mark.parametrize("idle_bytes, expected", [(2**20, []), (GIB // 2, []), (GIB, ["device"])])
def test_fit_releases_only_a_large_cache(cupy, monkeypatch, idle_bytes, expected):
    released = []
    monkeypatch.setattr("tests.emulator.memory.Pool.free_bytes", lambda self: idle_bytes)
    monkeypatch.setattr(
        "tests.emulator.memory.Pool.free_all_blocks", lambda _: released.append("device")
    )
    monkeypatch.setattr(cupy, "get_default_pinned_memory_pool", lambda: released.append("pinned"))
    KMeans(3, max_iter=1).fit(X)
    assert released == expected


@pytest.mark.emulator_only
def test_idle_memory_of_another_allocator_is_available(cupy, monkeypatch):
    """As with an RMM pool that holds 7 of the GPU's 8 GiB, of which 6 are idle."""

    def allocate(size):
        if size > 6 * GIB:
            raise MemoryError("std::bad_alloc")

    monkeypatch.setattr(cupy.cuda, "get_allocator", lambda: allocate)
    monkeypatch.setattr(cupy.cuda, "alloc", allocate, raising=False)
    monkeypatch.setattr(cupy.cuda.runtime, "memGetInfo", lambda: (GIB, 8 * GIB))
    backend = get_backend(None)
    assert 5.7 * GIB < backend.get_available_memory() <= 6 * GIB
    backend.check_available_memory(6 * GIB, "A job")
    with pytest.raises(MemoryError, match=r"needs 9\.0 GiB"):
        backend.check_available_memory(9 * GIB, "A job")


CALLS_BY_KERNEL = {
    "assign_rows": lambda: KMeans(9, init=X[:9], max_iter=2).fit(X).cluster_centers_,
    "compute_split_argmin": lambda: metrics.pairwise_distances_argmin(X[:200], X),
    "compute_pairwise_distances": lambda: metrics.pairwise_distances(X, X[:70].astype(np.float64)),
    "compute_minkowski_distances": lambda: metrics.pairwise_distances(
        X[:30], X[:20], "minkowski", p=3
    ),
    "compute_sparse_pairwise_distances": lambda: metrics.pairwise_distances(
        sparse.csr_array(X[:70])
    ),
    "accumulate_cluster_distances": lambda: metrics.silhouette_samples(X[:300], np.arange(300) % 3),
    "find_k_nearest": lambda: kneighbors(X, k=3)[1],
    "sum_weights_in_radius": lambda: DBSCAN(4.5).fit(X).labels_,
}


@pytest.mark.emulator_only
@pytest.mark.parametrize("name", CALLS_BY_KERNEL)
def test_work_bound_splits_launches_and_keeps_the_result(monkeypatch, name):
    from tests.emulator import RawKernel, operation_counts

    synchronization_counts = []
    launch = RawKernel.__call__

    def record_launch(kernel, *args, **options):
        synchronization_counts.extend(
            [operation_counts["synchronizations"]] * (kernel.name == name)
        )
        launch(kernel, *args, **options)

    monkeypatch.setattr(RawKernel, "__call__", record_launch)
    expected = CALLS_BY_KERNEL[name]()
    unbounded_count = len(synchronization_counts)
    synchronization_counts.clear()
    monkeypatch.setattr("gpucluster.backend.cuda.work.MAX_WORK_PER_SM", 1)
    assert_allclose(CALLS_BY_KERNEL[name](), expected, rtol=1e-6, atol=1e-7)
    assert len(synchronization_counts) > unbounded_count
    assert (
        len(set(synchronization_counts)) > len(synchronization_counts) // 2
    )  # the host synchronizes in between


def test_float64_launch_duration_is_bounded_on_consumer_gpu(monkeypatch):
    from gpucluster.backend.cuda import launch, work

    monkeypatch.setattr(work, "get_device_limits", lambda: launch.DeviceLimits(28, 99 * 1024, True))
    pair_work = work.estimate_pair_work(0, 768, np.dtype(np.float64))
    ranges = work.WorkLimiter().list_ranges(20_000**2, pair_work)
    # 28 multiprocessors have 56 float64 units, and a term is two instructions at 1.3 GHz.
    assert len(ranges[0]) * 768 * 2 / (56 * 1.3e9) < 0.25


@pytest.mark.emulator_only
def test_kernel_compiles_in_memory_when_disk_is_full(monkeypatch):
    from gpucluster.backend.cuda.launch import Kernel

    def compile_kernel(kernel):
        if os.environ["CUPY_CACHE_IN_MEMORY"] != "1":
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "0")
    monkeypatch.setattr("tests.emulator.kernels.RawKernel.compile", compile_kernel)
    assert Kernel(0, "sum_segments", {}).name == "sum_segments"


@pytest.mark.emulator_only
@pytest.mark.parametrize("is_writable", [True, False])
def test_unusable_kernel_cache_is_disabled(monkeypatch, tmp_path, is_writable):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / ("cache" if is_writable else "file/cache")))
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "0")
    kernel_cache.check_kernel_cache()
    assert os.environ["CUPY_CACHE_IN_MEMORY"] == ("0" if is_writable else "1")
    assert not list(kernel_cache.get_kernel_cache_directory().iterdir())
