"""GPU benchmarks of density clustering. Time targets are for an H100."""

import importlib
import pickle
from functools import partial
from typing import Any

import numpy as np

from benchmarks.cpu.density import verify_dbscan, verify_modes, verify_spanning_tree
from benchmarks.gpu.common import (
    MAX_BLOCK_ELEMENTS,
    compute_expanded_squares,
    import_torch,
    load_cupy,
    time_on_gpu,
    time_synchronized,
)
from benchmarks.harness.inputs import compute_reference_distances
from benchmarks.harness.model import (
    Call,
    Case,
    Implementation,
    Inputs,
    InvalidOutputError,
    Output,
    SkipCase,
    Suite,
)

_MAX_CUPY_ROWS = 200_000
_MAX_CPU_ROWS = 200_000  # applies above 8 features
_MAX_BRUTE_FORCE_ROWS = 1_100_000


def prepare_estimator(
    name: str, get_options: Any, case: Case, inputs: Inputs, device: str = "cuda"
) -> Call:
    """Input and output stay on `device`. A pickle round trip copies the model to the host."""
    if device == "cpu" and case.n_samples > _MAX_CPU_ROWS and case.n_features > 8:
        raise SkipCase("too slow")
    X = load_cupy().asarray(inputs.X) if device == "cuda" else inputs.X
    from gpucluster import cluster

    def run_once() -> Output:
        model = getattr(cluster, name)(device=device, **get_options(case))
        output, _ = time_on_gpu(lambda: model.fit(X), is_profiled=device == "cuda")
        return {**output, "model": pickle.loads(pickle.dumps(model))}

    return run_once


def _get_dbscan_options(case: Case) -> dict[str, Any]:
    return {"eps": case.radius, "min_samples": case.k}


def _get_hdbscan_options(case: Case) -> dict[str, Any]:
    return {"min_cluster_size": 5 * case.k, "min_samples": case.k}


def _get_mean_shift_options(case: Case) -> dict[str, Any]:
    return {"bandwidth": case.radius, "bin_seeding": True}


def prepare_cupy_dbscan(case: Case, inputs: Inputs) -> Call:
    """Find all neighbor pairs by expanded squares on cuBLAS, then propagate the minimum label."""
    if case.n_samples > _MAX_CUPY_ROWS:
        raise SkipCase("too slow")
    cupy = load_cupy()
    n_samples = case.n_samples
    block_rows = max(1, MAX_BLOCK_ELEMENTS // case.n_samples)
    X = cupy.asarray(inputs.X - inputs.X.mean(axis=0))

    def run_algorithm() -> tuple[Any, Any]:
        thresholds = (case.radius or 0) ** 2 - (X * X).sum(axis=1)[:, None]
        parts = []
        for start in range(0, n_samples, block_rows):
            is_neighbor = (
                compute_expanded_squares(X[start : start + block_rows], X)
                <= thresholds[start : start + block_rows]
            )
            parts.append(cupy.flatnonzero(is_neighbor) + start * n_samples)
        pairs = cupy.concatenate(parts)
        rows = pairs // n_samples
        columns = pairs - rows * n_samples
        core = cupy.bincount(rows, minlength=n_samples) >= case.k
        core_indices = cupy.flatnonzero(core[columns])
        rows = rows[core_indices]
        columns = columns[core_indices]
        labels = cupy.arange(n_samples + 1, dtype=np.int32)
        labels[:n_samples] = cupy.where(core, labels[:n_samples], np.int32(n_samples))
        while True:
            previous_labels = labels.copy()
            cupy.minimum.at(labels, rows, previous_labels[columns])
            labels = labels[labels]
            if bool((labels == previous_labels).all()):
                return cupy.where(labels[:n_samples] < n_samples, labels[:n_samples], -1), core

    def run_once() -> Output:
        seconds, (labels, core) = time_synchronized(run_algorithm)
        return {"labels": labels.get(), "core": core.get(), "seconds": seconds}

    return run_once


def prepare_flashlib(name: str, get_options: Any, case: Case, inputs: Inputs) -> Call:
    """FlashLib searches a fixed number of neighbors per row, so its labels are inexact."""
    if case.n_samples > _MAX_BRUTE_FORCE_ROWS and case.n_features > 2:
        raise SkipCase("all pairs")
    X = import_torch().from_numpy(inputs.X).cuda().float()
    function = getattr(importlib.import_module("flashlib"), name)

    def run_once() -> Output:
        seconds, labels = time_synchronized(lambda: function(X, **get_options(case)))
        labels = labels if isinstance(labels, np.ndarray) else labels.cpu().numpy()
        return {"inexact_labels": labels, "seconds": seconds}

    return run_once


def prepare_cuhc(name: str, get_options: Any, case: Case, inputs: Inputs) -> Call:
    """cuhc takes NumPy input only, and computes in float32."""
    estimator = getattr(importlib.import_module("cuhc"), name)
    return lambda: {"float32_model": estimator(**get_options(case)).fit(inputs.X)}


def _check_inexact_labels(case: Case, labels: np.ndarray) -> None:
    if labels.shape != (case.n_samples,) or labels.min() < -1:
        raise InvalidOutputError(f"invalid labels: shape {labels.shape}, minimum {labels.min()}")


def _verify_hdbscan(case: Case, inputs: Inputs, output: Output) -> float | None:
    if "model" in output:
        return verify_spanning_tree(case, inputs, output)
    if "inexact_labels" in output:
        return _check_inexact_labels(case, output["inexact_labels"])
    model = output["float32_model"]
    rows = np.linspace(0, case.n_samples - 1, 8).astype(int)
    expected = np.partition(compute_reference_distances(inputs.X[rows], inputs.X), case.k - 1)[
        :, case.k - 1
    ]
    if not np.allclose(model.core_distances_[rows], expected, rtol=1e-2, atol=1e-3):
        raise InvalidOutputError("core distances differ from float64")
    return _check_inexact_labels(case, model.labels_)


def _verify_dbscan(case: Case, inputs: Inputs, output: Output) -> float | None:
    if "inexact_labels" in output:
        return _check_inexact_labels(case, output["inexact_labels"])
    labels = output["model"].labels_ if "model" in output else output["labels"]
    return verify_dbscan(case, inputs, {**output, "labels": labels})


def pair_with_cpu(name: str, get_options: Any) -> list[Implementation]:
    prepare = partial(prepare_estimator, name, get_options)
    return [
        Implementation("gpucluster", prepare),
        Implementation("on the CPU", partial(prepare, device="cpu")),
    ]


def _make_flashlib_baseline(name: str, get_options: Any) -> Implementation:
    prepare = partial(prepare_flashlib, name, get_options)
    return Implementation("FlashLib (inexact)", prepare, "flashlib", compiles_per_shape=True)


_make_case = partial(Case, k=10)


SUITES = [
    Suite(
        "dbscan",
        "DBSCAN on the GPU",
        [
            _make_case("uniform", 10_000_000, 3, radius=0.0065, max_seconds=0.02),
            _make_case("blobs", 10_000_000, 3, radius=0.06, max_seconds=0.02),
            _make_case("blobs", 1_000_000, 16, radius=3.0, max_seconds=0.7),
            _make_case("uniform", 1_000_000, 16, radius=0.62, max_seconds=0.7),
            _make_case("uniform", 100_000, 3, radius=0.03, target_speedup=2),
            _make_case("blobs", 100_000, 64, radius=9.0, target_speedup=2),
            _make_case("photo", 30_000, 768, radius=0.88, target_speedup=2),
            _make_case("embeddings", 100_000, 384, radius=0.9, target_speedup=2),
            _make_case("retina", 1_000_000, 3, radius=0.01, target_speedup=2),
        ],
        [
            *pair_with_cpu("DBSCAN", _get_dbscan_options),
            Implementation("CuPy", prepare_cupy_dbscan),
            _make_flashlib_baseline("flash_dbscan", _get_dbscan_options),
        ],
        _verify_dbscan,
        cost_tolerance=1e-3,
    ),
    Suite(
        "hdbscan",
        "HDBSCAN on the GPU",
        [
            _make_case("blobs", 1_000_000, 2, max_seconds=0.05, target_speedup=2),
            _make_case("blobs", 1_000_000, 8, max_seconds=0.3, target_speedup=2),
            _make_case("blobs", 1_000_000, 32, max_seconds=2.5, target_speedup=2),
            _make_case("photo", 100_000, 27, target_speedup=2),
            _make_case("embeddings", 50_000, 384, target_speedup=2),
        ],
        [
            *pair_with_cpu("HDBSCAN", _get_hdbscan_options),
            Implementation("cuhc", partial(prepare_cuhc, "HDBSCAN", _get_hdbscan_options), "cuhc"),
            _make_flashlib_baseline("flash_hdbscan", _get_hdbscan_options),
        ],
        _verify_hdbscan,
        cost_tolerance=1e-12,
    ),
    Suite(
        "meanshift",
        "MeanShift from bins, on the GPU",
        [_make_case("uniform", 1_000_000, 3, k=0, radius=0.05)],
        pair_with_cpu("MeanShift", _get_mean_shift_options),
        verify_modes,
        cost_tolerance=1e-12,
    ),
]
