"""Helpers shared by the GPU benchmarks. Each timing ends with a device synchronization."""

import importlib
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.cpu.kmeans import LLOYD_STEPS
from benchmarks.gpu.profile import profile_kernels
from benchmarks.harness.checks import verify_kmeans_fits, verify_query
from benchmarks.harness.model import Call, Case, Implementation, Inputs, Output, SkipCase

EMULATOR_VARIABLE = "GPUCLUSTER_BENCHMARK_EMULATOR"
"""If this environment variable is not empty, each worker uses the emulator in tests/."""

MAX_BLOCK_ELEMENTS = 2**27  # distances per block in the CuPy baselines


def load_cupy() -> Any:
    if os.environ.get(EMULATOR_VARIABLE):
        importlib.import_module("tests.emulator").install_cupy_mock()
    return importlib.import_module("cupy")


def time_synchronized(run: Callable[[], Any]) -> tuple[float, Any]:
    device = load_cupy().cuda.Device()
    device.synchronize()
    start_time = time.perf_counter()
    result = run()
    device.synchronize()
    return time.perf_counter() - start_time, result


def time_on_gpu(run: Callable[[], Any], is_profiled: bool) -> tuple[Output, Any]:
    """Return an output with "seconds" and optionally "profile", and the result of `run`."""
    seconds, result = time_synchronized(run)
    output: Output = {"seconds": seconds}
    if is_profiled:
        output["profile"] = lambda: profile_kernels(run, min(seconds, time_synchronized(run)[0]))
    return output, result


def import_torch() -> Any:
    import torch

    if not torch.cuda.is_available():
        raise SkipCase("torch has no CUDA")
    return torch


def measure_seconds_per_byte(case: Case) -> float:
    """Return the seconds per byte read or written by a device-to-device copy."""
    source = load_cupy().zeros(2**14 if case == case.make_smoke_case() else 2**28, np.float32)
    return min(time_synchronized(source.copy)[0] for _ in range(3)) / (2 * source.nbytes)


def prepare_hardware_limit(case: Case, inputs: Inputs) -> Call:
    """Estimate the time of unpruned passes from copy bandwidth and float16 GEMM throughput."""
    cupy = load_cupy()
    matrix_size = 64 if case == case.make_smoke_case() else 8192
    block = cupy.asarray(
        np.random.default_rng(0).random((matrix_size, matrix_size)).astype(np.float16)
    )
    pass_count = LLOYD_STEPS if case.call == "20 steps" else 1
    output_bytes = (
        case.n_samples * case.k * inputs.X.itemsize if case.call == "pairwise_distances" else 0
    )

    def run_once() -> Output:
        seconds_per_product = (
            min(time_synchronized(lambda: block @ block)[0] for _ in range(3)) / matrix_size**3
        )
        transfer_seconds = (inputs.X.nbytes + output_bytes) * measure_seconds_per_byte(case)
        return {
            "seconds": pass_count
            * max(transfer_seconds, case.n_samples * case.k * case.n_features * seconds_per_product)
        }

    return run_once


def time_query(run: Callable[[], Any], is_profiled: bool = False) -> Call:
    def run_once() -> Output:
        output, value = time_on_gpu(run, is_profiled)
        return {**output, "value": value.get() if hasattr(value, "get") else value}

    return run_once


def compute_expanded_squares(X: Any, Y: Any) -> Any:
    squares = X @ (-2 * Y.T)
    squares += (Y * Y).sum(axis=1)
    return squares


def compute_cupy_distances(cupy: Any, X: Any, Y: Any) -> Any:
    squares = compute_expanded_squares(X, Y)
    squares += (X * X).sum(axis=1)[:, None]
    return cupy.sqrt(cupy.maximum(squares, 0, out=squares), out=squares)


HARDWARE_LIMIT = Implementation("limit", prepare_hardware_limit)


def verify_unless_limit(case: Case, inputs: Inputs, output: Output) -> float:
    """Verify a query or a fit. The hardware limit has no output to verify."""
    if "value" in output:
        return verify_query(case, inputs, output)
    return verify_kmeans_fits(case, inputs, output) if "fits" in output else 0.0
