"""Lloyd steps on a memory map larger than the memory budget, and on Dask workers."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.cpu.kmeans import LLOYD_STEPS, prepare_lloyd
from benchmarks.harness.checks import verify_kmeans_fits
from benchmarks.harness.model import Call, Case, Implementation, Inputs, Output, Suite

FILE_TO_BUDGET_RATIO = 4
WORKER_COUNT = 2
_CHUNKS_PER_WORKER = 5


def _time_best_call(call: Callable[[], Output], repeats: int = 1) -> Output:
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        output = call()
        times.append(time.perf_counter() - start_time)
    return {**output, "seconds": min(times)}


@contextmanager
def _save_temporary_array(X: np.ndarray) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        with (path := Path(directory, "rows.npy")).open("wb") as file:
            np.save(file, X)
            os.fsync(file)  # prevents write-back during the timed fit
        yield path


def prepare_streaming(case: Case, inputs: Inputs) -> Call:
    import gpucluster

    def run_once() -> Output:
        gpucluster.set_memory_budget(max(2**16, inputs.X.nbytes // FILE_TO_BUDGET_RATIO))
        try:
            with _save_temporary_array(inputs.X) as path:
                mapped = inputs._replace(X=np.load(path, mmap_mode="r"))
                return _time_best_call(prepare_lloyd("gpucluster", case, mapped), 2)
        finally:
            gpucluster.set_memory_budget(None)

    return run_once


def prepare_streaming_bound(case: Case, inputs: Inputs) -> Call:
    """Time the slower of reading the file once per step and in-memory steps without pruning."""
    from gpucluster.backend.cpu.backend import CpuBackend

    fit = prepare_lloyd("gpucluster", case, inputs)
    reassign = CpuBackend.distance.update_labels_and_bounds

    def reassign_unpruned(X: Any, Y: Any, previous: Any, bounds: Any) -> None:
        reassign(X, Y, None, bounds)

    def run_once() -> Output:
        with mock.patch.object(CpuBackend.distance, "update_labels_and_bounds", reassign_unpruned):
            output = _time_best_call(fit, 2)
        buffer = bytearray(2**24)
        with _save_temporary_array(inputs.X) as path, path.open("rb", buffering=0) as file:
            start_time = time.perf_counter()
            while file.readinto(buffer):
                pass
            read_seconds = LLOYD_STEPS * (time.perf_counter() - start_time)
        return {**output, "seconds": max(output["seconds"], read_seconds)}

    return run_once


def prepare_dask(library: str, case: Case, inputs: Inputs) -> Call:
    """Timing starts after the workers are warmed up and the chunks are evenly distributed."""
    import dask.array as da
    from distributed import Client

    def fit_model(X: Any) -> Output:
        if library == "gpucluster":
            model = _make_estimator(case, inputs).fit(X)
        else:
            from dask_ml.cluster import KMeans

            model = KMeans(
                case.k, init=inputs.initial_centers.copy(), max_iter=LLOYD_STEPS, tol=0
            ).fit(X)
        return {"model": model}

    def run_once() -> Output:
        options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
        with Client(n_workers=WORKER_COUNT, threads_per_worker=1, **options) as client:
            addresses = list(client.nthreads())
            chunks = []
            for i, part in enumerate(np.array_split(inputs.X, WORKER_COUNT * _CHUNKS_PER_WORKER)):
                future = client.scatter(part, workers=addresses[i % WORKER_COUNT], hash=False)
                chunks.append(da.from_delayed(future, part.shape, part.dtype))
            X = da.concatenate(chunks).persist()
            fit_model(X[:: max(1, case.n_samples // 100_000)])
            output = _time_best_call(partial(fit_model, X), 2 if library == "gpucluster" else 1)
            centers = output.pop("model").cluster_centers_
        return {**output, "fits": [(centers, _assign_labels(case, inputs, centers))]}

    return run_once


def _make_estimator(case: Case, inputs: Inputs) -> Any:
    from gpucluster import KMeans

    return KMeans(case.k, init=inputs.initial_centers, max_iter=LLOYD_STEPS, tol=0, device="cpu")


def _assign_labels(case: Case, inputs: Inputs, centers: np.ndarray) -> np.ndarray:
    from gpucluster.metrics import pairwise_distances_argmin

    return pairwise_distances_argmin(inputs.X, centers, device="cpu")


_DASK_IMPLEMENTATION = Implementation("gpucluster", partial(prepare_dask, "gpucluster"))


SUITES = [
    Suite(
        "streaming",
        f"{LLOYD_STEPS} Lloyd steps on a memory map of {FILE_TO_BUDGET_RATIO} times the budget",
        [
            Case("blobs", 4_000_000, 32, 64, target_speedup=1 / 1.5),
            Case("uniform", 4_000_000, 32, 8, target_speedup=1 / 1.5),
            Case("uniform", 1_000_000, 128, 256, target_speedup=1 / 1.5),
            Case("photo", 10_000_000, 3, 64, target_speedup=1 / 1.5),
            Case("skewed", 2_000_000, 16, 32, "float64", target_speedup=1 / 1.5),
        ],
        [
            Implementation("gpucluster", prepare_streaming),
            Implementation("floor", prepare_streaming_bound),
        ],
        verify_kmeans_fits,
    ),
    Suite(
        "dask",
        f"{LLOYD_STEPS} Lloyd steps on {WORKER_COUNT} one-thread workers, and in one process",
        [
            Case("blobs", 10_000_000, 32, 64, target_speedup=1 / 1.3),
            Case("uniform", 10_000_000, 32, 64, target_speedup=1 / 1.3),
        ],
        [_DASK_IMPLEMENTATION, Implementation("threads", partial(prepare_lloyd, "gpucluster"))],
        verify_kmeans_fits,
    ),
    Suite(
        "dask-ml",
        f"{LLOYD_STEPS} Lloyd steps on {WORKER_COUNT} one-thread workers, against dask-ml",
        [Case("uniform", 10_000_000, 32, 64, target_speedup=5)],
        [
            _DASK_IMPLEMENTATION,
            Implementation("dask-ml", partial(prepare_dask, "dask_ml"), "dask_ml"),
        ],
        verify_kmeans_fits,
    ),
]
