"""GPU benchmarks of k-means."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.cpu.kmeans import LLOYD_STEPS
from benchmarks.gpu.common import (
    HARDWARE_LIMIT,
    MAX_BLOCK_ELEMENTS,
    import_torch,
    load_cupy,
    time_on_gpu,
    verify_unless_limit,
)
from benchmarks.harness.checks import verify_kmeans_fits
from benchmarks.harness.model import Call, Case, Implementation, Inputs, Output, Suite


def _to_host(array: Any) -> np.ndarray:
    return array.get() if hasattr(array, "get") else np.asarray(array)


def _time_fit(
    case: Case, fit: Callable[[], tuple[Any, Any, int]], is_profiled: bool = False
) -> Call:
    """`fit` returns `(centers, labels, n_iter)`. A "step" case reports the time per iteration."""

    def run_once() -> Output:
        output, (centers, labels, n_iter) = time_on_gpu(fit, is_profiled)
        if case.call == "step":
            output["seconds"] /= n_iter
        return {**output, "fits": [(_to_host(centers), _to_host(labels))]}

    return run_once


def prepare_kmeans(
    case: Case, inputs: Inputs, device: str = "cuda", is_resident: bool = True
) -> Call:
    """With `is_resident`, input and output stay on the device; otherwise they are NumPy arrays."""
    cupy = load_cupy()
    from gpucluster import KMeans

    X, initial_centers = map(cupy.asarray, inputs) if is_resident else inputs
    fixed_options = {"init": initial_centers, "max_iter": LLOYD_STEPS, "tol": 0}
    options = {"random_state": 0} if case.call == "default fit" else fixed_options

    def run_algorithm() -> tuple[Any, Any, int]:
        model = KMeans(case.k, metric=case.metric, device=device, **options).fit(X)
        return model.cluster_centers_, model.labels_, model.n_iter_

    return _time_fit(case, run_algorithm, is_profiled=device == "cuda")


def prepare_cupy_kmeans(case: Case, inputs: Inputs) -> Call:
    """The expanded square in float32 on cuBLAS, and float atomics for the sums."""
    cupy = load_cupy()
    X, initial_centers = map(cupy.asarray, inputs)
    rows = max(1, MAX_BLOCK_ELEMENTS // case.k)
    ones = cupy.ones(case.n_samples, X.dtype)

    def assign_labels(centers: Any) -> Any:
        half_squares = (centers * centers).sum(axis=1) / 2
        parts = []
        for offset in range(0, case.n_samples, rows):
            parts.append((half_squares - X[offset : offset + rows] @ centers.T).argmin(axis=1))
        return cupy.concatenate(parts)

    def run_algorithm() -> tuple[Any, Any, int]:
        centers = initial_centers
        for _ in range(LLOYD_STEPS):
            labels = assign_labels(centers)
            sums = cupy.zeros(initial_centers.shape, X.dtype)
            counts = cupy.zeros(case.k, X.dtype)
            cupy.add.at(sums, labels, X)
            cupy.add.at(counts, labels, ones)
            centers = cupy.where(counts[:, None] > 0, sums / counts[:, None], centers)
        return centers, assign_labels(centers), LLOYD_STEPS

    return _time_fit(case, run_algorithm)


def prepare_torch_kmeans(case: Case, inputs: Inputs) -> Call:
    """The expanded square in float16 on cuBLAS, and float32 atomics for the sums."""
    torch = import_torch()
    cupy = load_cupy()
    X, initial_centers = (torch.from_numpy(rows).cuda() for rows in inputs)
    blocks = X.half().split(max(1, 4 * MAX_BLOCK_ELEMENTS // case.k))

    def assign_labels(centers: Any) -> Any:
        bias = (centers.square().sum(dim=1) / 2).half()
        columns = centers.half().T
        scores = (torch.addmm(bias, block, columns, alpha=-1) for block in blocks)
        return torch.cat([block.argmin(dim=1) for block in scores])

    def run_algorithm() -> tuple[Any, Any, int]:
        centers = initial_centers
        for _ in range(LLOYD_STEPS):
            labels = assign_labels(centers)
            sums = torch.zeros_like(initial_centers).index_add_(0, labels, X)
            counts = torch.bincount(labels, minlength=case.k)[:, None]
            centers = torch.where(counts > 0, sums / counts, centers)
        return cupy.from_dlpack(centers), cupy.from_dlpack(assign_labels(centers)), LLOYD_STEPS

    return _time_fit(case, run_algorithm)


def prepare_flash_kmeans(module: str, name: str, case: Case, inputs: Inputs) -> Call:
    """FlashLib and flash-kmeans, in float16 as their authors time them."""
    torch = import_torch()
    cupy = load_cupy()
    function = getattr(importlib.import_module(module), name)
    X, initial_centers = (torch.from_numpy(rows).cuda().half()[None] for rows in inputs)

    def run_algorithm() -> tuple[Any, Any, int]:
        options = {"max_iters": LLOYD_STEPS, "tol": 0.0, "init_centroids": initial_centers.clone()}
        labels, centers, n_iter = function(X, case.k, **options)
        return cupy.from_dlpack(centers[0]), cupy.from_dlpack(labels[0]), int(n_iter)

    return _time_fit(case, run_algorithm)


_TARGET_CASES = [
    Case("blobs", 1_000_000, 64, 64, call="step", max_seconds=0.14e-3),
    Case("blobs", 1_000_000, 128, 4096, call="step", max_seconds=1.5e-3),
    Case("blobs", 4_000_000, 32, 64, call="20 steps", max_seconds=10e-3),
]
_OTHER_CASES = [
    Case("uniform", 1_000_000, 2, 256, "float64", "step"),
    Case("uniform", 1_000_000, 64, 64, call="step"),
    Case("skewed", 1_000_000, 16, 1024, call="step"),
    Case("duplicates", 1_000_000, 10, 64, call="step"),
    Case("photo", 500_000, 3, 64, call="step"),
    Case("photo", 100_000, 768, 256, call="step"),
    Case("embeddings", 500_000, 384, 1024, call="step"),
    Case("retina", 1_000_000, 3, 64, call="step"),
]
_NUMPY_CASES = [
    Case("blobs", 1_000_000, 64, 64, call="20 steps"),
    Case("blobs", 1_000_000, 128, 4096, call="20 steps"),
    Case("blobs", 4_000_000, 32, 64, call="20 steps"),
    Case("blobs", 1_000_000, 32, 1024, call="default fit"),
    Case("blobs", 1_000_000, 16, 64, call="20 steps", metric="manhattan"),
    Case("blobs", 1_000_000, 128, 256, call="20 steps", metric="cosine"),
    Case("topics", 100_000, 30_000, 20, call="default fit"),
]
_GPUCLUSTER = Implementation("gpucluster", prepare_kmeans)


def _make_flash_baseline(name: str, module: str, function: str) -> Implementation:
    return Implementation(
        name, partial(prepare_flash_kmeans, module, function), module, compiles_per_shape=True
    )


SUITES = [
    Suite(
        "lloyd",
        "Lloyd steps, input and output on the GPU",
        [replace(case, target_speedup=2) for case in _TARGET_CASES + _OTHER_CASES],
        [
            _GPUCLUSTER,
            Implementation("CuPy", prepare_cupy_kmeans),
            Implementation("torch", prepare_torch_kmeans, "torch"),
            _make_flash_baseline("FlashLib", "flashlib", "flash_kmeans"),
            _make_flash_baseline("flash-kmeans", "flash_kmeans", "batch_kmeans_Euclid"),
        ],
        verify_kmeans_fits,
        cost_tolerance=0.01,
    ),
    Suite(
        "lloyd-limit",
        "Lloyd steps against the hardware limit of full passes",
        _TARGET_CASES,
        [_GPUCLUSTER, HARDWARE_LIMIT],
        verify_unless_limit,
        cost_tolerance=None,
    ),
    Suite(
        "from-numpy",
        "NumPy to NumPy, against gpucluster on this machine's CPU",
        _NUMPY_CASES,
        [
            Implementation("gpucluster", partial(prepare_kmeans, is_resident=False)),
            Implementation("on the CPU", partial(prepare_kmeans, device="cpu", is_resident=False)),
        ],
        verify_kmeans_fits,
        cost_tolerance=1e-12,  # both devices give the same labels and centers
    ),
]
