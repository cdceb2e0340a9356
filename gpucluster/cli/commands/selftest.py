"""`gpucluster selftest`."""

import argparse
import json
import platform
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from ... import __version__
from ...backend import Backend, get_backend, get_cuda_unavailable_reason, get_num_threads
from ...backend.devices import get_gpu_identity
from ...cluster import DBSCAN, HDBSCAN, KMeans, linkage
from ...metrics import silhouette_score
from ...selfcheck import CHECKS, run_check
from ..terminal import escape_control_characters

_TOLERANCE = 1e-5  # the documented relative error for float32 input


class Benchmark(NamedTuple):
    row_count: int
    feature_count: int
    run_on_device: Callable[
        [np.ndarray, str], Any
    ]  # returns values that are the same on every device


def _run_kmeans(X: np.ndarray, device: str) -> np.ndarray:
    return KMeans(256, max_iter=20, random_state=0, device=device).fit_predict(X)


def _run_dbscan(X: np.ndarray, device: str) -> np.ndarray:
    return DBSCAN(0.02, device=device).fit_predict(X)


def _run_hdbscan(X: np.ndarray, device: str) -> np.ndarray:
    return HDBSCAN(20, device=device).fit(X)._single_linkage_tree_["value"]


def _run_ward(X: np.ndarray, device: str) -> np.ndarray:
    return linkage(X, "ward", device=device)[:, 2]


def _run_silhouette(X: np.ndarray, device: str) -> float:
    return silhouette_score(X, X[:, 0] > 0, device=device)


BENCHMARKS = {
    "kmeans": Benchmark(500_000, 32, _run_kmeans),
    "dbscan": Benchmark(1_000_000, 2, _run_dbscan),
    "hdbscan": Benchmark(500_000, 2, _run_hdbscan),
    "ward": Benchmark(500_000, 2, _run_ward),
    "silhouette": Benchmark(100_000, 8, _run_silhouette),
}


def _describe_system(backend: Backend) -> dict[str, str]:
    system = {
        "gpucluster": __version__,
        "python": platform.python_version(),
        **{name: version(name) for name in ("numpy", "scipy", "numba", "scikit-learn")},
        "platform": platform.platform(),
        "cpu_threads": str(get_num_threads()),
        "device": backend.describe_device(),
    }
    if backend.name != "cpu":
        return system | get_gpu_identity(backend)
    reason = get_cuda_unavailable_reason()
    return system | {"cuda": f"unavailable: {reason}" if reason else "not tested"}


def _check_family(backend: Backend, family: str) -> dict[str, Any]:
    start_time = time.perf_counter()
    try:
        status, message = run_check(backend, family)
    except MemoryError as error:
        status = "error"
        message = f"MemoryError: {error}"
    seconds = time.perf_counter() - start_time
    return {"family": family, "status": status, "message": message, "seconds": seconds}


def _time_second_call(call: Callable[[], Any]) -> tuple[float, Any]:
    call()  # compiles or loads the kernels
    start_time = time.perf_counter()
    result = call()
    return time.perf_counter() - start_time, result


def _run_benchmark(backend: Backend, name: str) -> dict[str, Any]:
    row_count, feature_count, run_on_device = BENCHMARKS[name]
    generator = np.random.default_rng(0)
    centers = 4 * generator.standard_normal((50, feature_count), np.float32)
    X = generator.standard_normal((row_count, feature_count), np.float32)
    X += centers[generator.integers(len(centers), size=row_count)]
    record: dict[str, Any] = {
        "name": name,
        "shape": list(X.shape),
        "status": "passed",
        "message": "",
        "cpu_seconds": None,
        "gpu_seconds": None,
    }
    try:
        record["cpu_seconds"], expected = _time_second_call(partial(run_on_device, X, "cpu"))
        if backend.name == "cpu":
            return record
        record["gpu_seconds"], actual = _time_second_call(partial(run_on_device, X, backend.name))
    except Exception as error:  # a failing kernel must not abort the report
        return record | {"status": "error", "message": f"{type(error).__name__}: {error}"}
    if count := np.count_nonzero(~np.isclose(actual, expected, _TOLERANCE, _TOLERANCE)):
        message = f"{count} of {np.size(expected)} values differ from the CPU's"
        return record | {"status": "mismatch", "message": message}
    return record


def _format_check(record: dict[str, Any]) -> str:
    return f"{record['family']:<20}{record['seconds']:>7.1f}  {_format_status(record)}"


def _format_benchmark(record: dict[str, Any]) -> str:
    shape = "{:,} x {}".format(*record["shape"])
    times = (record[f"{device}_seconds"] for device in ("cpu", "gpu"))
    columns = "".join(f"{'-' if seconds is None else f'{seconds:.3f}':>9}" for seconds in times)
    return f"{record['name']:<20}{shape:>15}{columns}  {_format_status(record)}"


def _format_status(record: dict[str, Any]) -> str:
    return "passed" if record["status"] == "passed" else f"FAILED: {record['message']}"


def run_command(options: argparse.Namespace) -> None:
    def print_lines(*lines: str) -> None:
        """Print and flush immediately, so that earlier results survive a crash."""
        if not options.json:
            print(*map(escape_control_characters, lines), sep="\n", flush=True)

    backend = get_backend(options.device)
    system = _describe_system(backend)
    print_lines(*(f"{name + ':':<20}{value}" for name, value in system.items()))
    print_lines("", f"{'kernel family':<20}seconds  result")
    checks = []
    for family in CHECKS:
        checks.append(_check_family(backend, family))
        print_lines(_format_check(checks[-1]))
    print_lines("", f"{'benchmark':<20}{'float32 input':>15}{'CPU (s)':>9}{'GPU (s)':>9}  result")
    benchmarks = []
    for name in BENCHMARKS:
        benchmarks.append(_run_benchmark(backend, name))
        print_lines(_format_benchmark(benchmarks[-1]))

    failure_count = sum(record["status"] != "passed" for record in checks + benchmarks)
    if options.json:
        report = {"system": system, "checks": checks, "benchmarks": benchmarks}
        print(json.dumps({"passed": not failure_count, **report}, indent=2), flush=True)
    if failure_count:
        total = len(checks) + len(benchmarks)
        raise RuntimeError(f"{failure_count} of {total} self-tests failed on {backend.name}.")
