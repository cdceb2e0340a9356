"""CPU benchmarks of density clustering.

A case's `k` is `min_samples`, and its `radius` is `eps`, the bandwidth or the quantile. A small
`eps` makes about half of the rows core points; a large one gives a row about 1,000 neighbors.
"""

import importlib
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.cpu.common import make_radius_cases, pair_with_intelex, pair_with_sklearn
from benchmarks.harness.checks import verify_scalar
from benchmarks.harness.inputs import compute_reference_distances
from benchmarks.harness.model import (
    F32,
    F64,
    Call,
    Case,
    Implementation,
    Inputs,
    InvalidOutputError,
    Output,
    SkipCase,
    Suite,
)

# Above these limits a baseline takes over 10 s; in low dimensions another baseline is much faster.
_MAX_NEIGHBOR_PAIRS = 4e7
_MAX_HIGH_DIMENSIONAL_PAIRS = 8e8
_MAX_BRUTE_FORCE_PAIRS = 8e9
_DISTANCE_TOLERANCE = 1e-3  # relative; allows for the baselines' float32 arithmetic


def _bind_options(library: str, name: str, **options: Any) -> Any:
    options.update({"device": "cpu"} if library == "gpucluster" else {})
    target = getattr(importlib.import_module(f"{library}.cluster"), name)
    return lambda *args: target(*args, **options)


def _sample_distances(case: Case, X: np.ndarray, count: int = 32) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of up to `count` rows, and their float64 distances to all rows."""
    rows = np.linspace(0, case.n_samples - 1, min(count, 2**26 // case.n_samples)).astype(int)
    return rows, compute_reference_distances(X[rows], X, case.metric)


def _get_core_mask(model: Any) -> np.ndarray:
    core = np.zeros(len(model.labels_), bool)
    core[model.core_sample_indices_] = True
    return core


def prepare_dbscan(library: str, case: Case, inputs: Inputs) -> Call:
    options: dict[str, Any] = {"eps": case.radius, "min_samples": case.k}
    if library != "gpucluster":
        options["n_jobs"] = -1
    if library == "sklearnex" and case.n_samples**2 > _MAX_BRUTE_FORCE_PAIRS:
        raise SkipCase("all pairs")
    if library == "sklearn":
        pair_count = (
            _sample_distances(case, inputs.X, 64)[1] <= case.radius
        ).mean() * case.n_samples**2
        if pair_count > (
            _MAX_NEIGHBOR_PAIRS if case.n_features <= 20 else _MAX_HIGH_DIMENSIONAL_PAIRS
        ):
            raise SkipCase(f"{8e-9 * pair_count:.1f} GB of neighbors")
    factory = _bind_options(library, "DBSCAN", **options)

    def run_once() -> Output:
        model = factory().fit(inputs.X)
        return {"labels": model.labels_, "model": model}

    return run_once


def prepare_dbscan_package(case: Case, inputs: Inputs) -> Call:
    from dbscan import DBSCAN

    if not 2 <= case.n_features <= 20:
        raise SkipCase("2 to 20 features")

    def run_once() -> Output:
        labels, core = DBSCAN(np.asarray(inputs.X, np.float64), case.radius, case.k)
        return {"labels": labels, "core": core}

    return run_once


def verify_dbscan(case: Case, inputs: Inputs, output: Output) -> float:
    """Check sampled rows against the definition; return a checksum of core and cluster counts."""
    labels = output["labels"]
    eps = case.radius or 0
    core = output["core"] if "core" in output else _get_core_mask(output["model"])
    for row, distances in zip(*_sample_distances(case, inputs.X), strict=True):
        is_inside = distances <= eps * (1 - _DISTANCE_TOLERANCE)
        may_be_inside = distances <= eps * (1 + _DISTANCE_TOLERANCE)
        if may_be_inside.sum() < case.k if core[row] else is_inside.sum() >= case.k:
            raise InvalidOutputError("core rows")
        neighbor_labels = labels[is_inside & core]
        if (
            (neighbor_labels != labels[row]).any()
            if core[row]
            else len(neighbor_labels) and labels[row] < 0
        ):
            raise InvalidOutputError("a row's label is inconsistent with its core neighbors")
        if labels[row] >= 0 and labels[row] not in labels[may_be_inside & core]:
            raise InvalidOutputError("a clustered row has no core point of its cluster within eps")
    return float(1 + core.sum() + (labels >= 0).sum() + 10 * len(np.unique(labels[core])))


_PROGRAM = """
import pickle, sys, time
from gpucluster.cluster import DBSCAN
X, eps, k = pickle.load(sys.stdin.buffer)
began = time.perf_counter()
model = DBSCAN(eps, min_samples=k, device="cpu").fit(X)
answer = {"seconds": time.perf_counter() - began, "labels": model.labels_, "model": model}
if sys.platform == "linux":
    status = open("/proc/self/status").read()
    answer["peak_bytes"] = 1024 * int(status.split("VmHWM:")[1].split()[0])
pickle.dump(answer, sys.stdout.buffer)
"""


def prepare_dbscan_subprocess(case: Case, inputs: Inputs) -> Call:
    """Fit in a new interpreter, and report the peak memory of the whole process."""
    command = [sys.executable, "-c", _PROGRAM]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    payload = pickle.dumps((inputs.X, case.radius, case.k))
    return lambda: pickle.loads(subprocess.check_output(command, input=payload, env=env))


def _prepare_fast_hdbscan_tree(case: Case, inputs: Inputs) -> Call:
    """Above 30 features fast_hdbscan's estimator is approximate, so time its exact tree alone."""
    from fast_hdbscan.hdbscan import build_kdtree, parallel_boruvka
    from numba import get_num_threads

    options = get_num_threads(), case.k - 1, np.empty(1, np.float32), False
    return lambda: {"tree": parallel_boruvka(build_kdtree(inputs.X), *options)[0]}


def prepare_hdbscan(library: str, case: Case, inputs: Inputs) -> Call:
    min_cluster_size = 5 * case.k
    if library == "fast_hdbscan":
        from fast_hdbscan import HDBSCAN

        if case.n_features > 30:
            return _prepare_fast_hdbscan_tree(case, inputs)
        model = HDBSCAN(
            min_cluster_size=min_cluster_size, min_samples=case.k - 1
        )  # excludes the row itself
        # fast_hdbscan rounds to float32, which loses the precision of uncentered map coordinates.
        X = inputs.X - inputs.X.mean(axis=0) if case.dtype == "float64" else inputs.X
        return lambda: {"tree": model.fit(X)._min_spanning_tree}
    factory = _bind_options(
        library, "HDBSCAN", min_cluster_size=min_cluster_size, min_samples=case.k
    )
    return lambda: {"model": factory().fit(inputs.X)}


def verify_spanning_tree(case: Case, inputs: Inputs, output: Output) -> float:
    """Return the spanning tree's weight, which unlike the labels is independent of tie-breaking."""
    if (tree := output.get("tree")) is None:  # the timed fit does not store the tree
        model = output["model"]
        labels = output["model"].labels_
        tree = model.set_params(gen_min_span_tree=True).fit(inputs.X).minimum_spanning_tree_
        if (model.labels_ != labels).any():
            raise InvalidOutputError("labels change between fits")
    if len(tree) != case.n_samples - 1:
        raise InvalidOutputError(
            f"the spanning tree has {len(tree)} edges for {case.n_samples} rows"
        )
    return float(np.sum(tree[:, 2], dtype=np.float64))


def prepare_mean_shift(library: str, case: Case, inputs: Inputs) -> Call:
    if library == "sklearn" and case.n_samples > 200_000:
        raise SkipCase("hours")
    options = {"bandwidth": case.radius, "bin_seeding": case.call == "bins"}
    factory = _bind_options(library, "MeanShift", **options, n_jobs=-1)
    return lambda: {"model": factory().fit(inputs.X)}


def verify_modes(case: Case, inputs: Inputs, output: Output) -> float:
    """Check that sampled centers are modes; return the mean distance of a row to its center."""
    model = output["model"]
    X = inputs.X
    centers = model.cluster_centers_
    labels = model.labels_
    for center in centers[:: 1 + len(centers) // 8] if model.n_iter_ < model.max_iter else ():
        members = X[cdist(center[None], X)[0] <= case.radius]
        if np.linalg.norm(members.mean(axis=0, dtype=np.float64) - center) > 0.05 * case.radius:
            raise InvalidOutputError("a center is not the mean of the rows within the bandwidth")
    return float(np.linalg.norm(X - centers[labels].astype(np.float64), axis=1).mean())


def prepare_bandwidth(library: str, case: Case, inputs: Inputs) -> Call:
    if library == "sklearn" and case.n_samples > 50_000:
        raise SkipCase("minutes")
    estimate = _bind_options(library, "estimate_bandwidth", quantile=case.radius, n_jobs=-1)
    return lambda: {"value": estimate(inputs.X)}


_LOW_DIMENSIONAL_CASES = make_radius_cases(
    ("uniform", 1_000_000, 2, F64, 0.0017, 0.018),
    ("uniform", 1_000_000, 3, F32, 0.013, 0.062),
    ("uniform", 200_000, 5, F32, 0.1, 0.28),
    ("uniform", 50_000, 8, F64, 0.31, 0.62),
    ("photo", 500_000, 3, F32, 0.005, 0.02),
    ("skewed", 200_000, 4, F64, 0.2, 1.0),
    ("duplicates", 100_000, 6, F32, 1.5, 5.5),
    ("crime", 86_309, 2, F64, 0.0005, 0.02),
    ("worms", 105_600, 2, F32, 10.3, 116),
    ("lidar", 518_862, 3, F64, 0.083, 0.8),
    ("terrain", 377_028, 3, F64, 1.55, 15.1),
    ("shuttle", 58_000, 9, F32, 2.5, 11.3),
    ("letter", 20_000, 16, F64, 3.1, 7.8),
    target_speedup=2,
)
_HIGH_DIMENSIONAL_CASES = make_radius_cases(
    ("photo", 50_000, 27, F32, 0.044, 0.16),
    ("uniform", 20_000, 32, F32, 1.51, 1.92),
    ("duplicates", 20_000, 40, F64, 5.5, 34.5),
    ("skewed", 20_000, 50, F64, 17.4, 25),
    ("blobs", 20_000, 64, F32, 9.7, 25),
    ("photo", 20_000, 192, F64, 0.19, 0.78),
    ("uniform", 10_000, 256, F32, 5.81, 6.24),
    ("photo", 10_000, 784, F32, 0.88, 2.3),
    target_speedup=3,
)
_SMALL_CASES = make_radius_cases(
    ("blobs", 100, 2, F64, 1.5),
    ("blobs", 1000, 2, F64, 0.5),
    ("blobs", 5000, 3, F32, 0.7),
    ("photo", 1000, 48, F32, 0.3),
    ("photo", 5000, 192, F32, 0.5),
)
_HDBSCAN_CASES = make_radius_cases(
    ("uniform", 1_000_000, 2, F32),
    ("photo", 200_000, 3, F32),
    ("skewed", 100_000, 4, F64),
    ("duplicates", 100_000, 6, F32),
    ("uniform", 50_000, 8, F64),
    ("blobs", 50_000, 16, F32),
    ("photo", 30_000, 27, F32),
    ("uniform", 10_000, 32, F32),
    ("blobs", 20_000, 32, F64),
    ("crime", 86_309, 2, F64),
    ("worms", 105_600, 2, F32),
    ("lidar", 518_862, 3, F64),
    ("shuttle", 58_000, 9, F32),
    ("letter", 20_000, 16, F64),
    target_speedup=2,
)
_MEAN_SHIFT_CASES = [
    *make_radius_cases(
        ("blobs", 2000, 2, F64, 1.0), ("photo", 2000, 27, F32, 0.5), k=0, target_speedup=50
    ),
    *make_radius_cases(
        ("photo", 100_000, 3, F32, 0.09, 0.21),
        ("uniform", 20_000, 2, F64, 0.04),
        ("skewed", 5000, 4, F64, 3.0),
        ("crime", 86_309, 2, F64, 0.04),
        k=0,
        call="bins",
        target_speedup=50,
    ),
    *make_radius_cases(
        ("photo", 1_000_000, 3, F32, 0.06),
        ("uniform", 1_000_000, 3, F64, 0.05, 0.2),
        k=0,
        call="bins",
        max_seconds=60,
    ),
]
_BANDWIDTH_CASES = [
    *make_radius_cases(
        ("uniform", 10_000, 2, F64, 0.01, 0.3),
        ("photo", 10_000, 3, F32, 0.3),
        ("skewed", 10_000, 8, F64, 0.3),
        ("photo", 10_000, 48, F32, 0.3),
        ("letter", 10_000, 16, F64, 0.3),
        k=0,
        target_speedup=10,
    ),
    *make_radius_cases(("uniform", 100_000, 3, F32, 0.3), k=0),
]
_DBSCAN_IMPLEMENTATIONS = [
    *pair_with_intelex(prepare_dbscan),
    Implementation("dbscan", prepare_dbscan_package, "dbscan"),
]


SUITES = [
    Suite(
        "dbscan",
        "DBSCAN, 2 to 16 features",
        _LOW_DIMENSIONAL_CASES,
        _DBSCAN_IMPLEMENTATIONS,
        verify_dbscan,
    ),
    Suite(
        "dbscan-wide",
        "DBSCAN, 27 to 784 features",
        _HIGH_DIMENSIONAL_CASES,
        _DBSCAN_IMPLEMENTATIONS[:3],
        verify_dbscan,
    ),
    Suite(
        "dbscan-small", "DBSCAN on few rows", _SMALL_CASES, _DBSCAN_IMPLEMENTATIONS, verify_dbscan
    ),
    Suite(
        "dbscan-memory",
        "DBSCAN in a new process, with total peak memory",
        make_radius_cases(
            ("uniform", 1_000_000, 2, F64, 0.0001, 0.0017, 0.1, 10), max_megabytes=1000
        ),
        [Implementation("gpucluster", prepare_dbscan_subprocess)],
        verify_dbscan,
    ),
    Suite(
        "dbscan-growth",
        "DBSCAN on ten times the rows, at equal density",
        make_radius_cases(
            ("uniform", 1_000_000, 3, F32, 0.014), ("uniform", 10_000_000, 3, F32, 0.0065)
        ),
        _DBSCAN_IMPLEMENTATIONS[:1],
        verify_dbscan,
        max_growth=(13, 11),
    ),
    Suite(
        "hdbscan",
        "HDBSCAN",
        [*_HDBSCAN_CASES, *(replace(case, radius=None) for case in _SMALL_CASES[:4])],
        [
            Implementation(name, partial(prepare_hdbscan, name), name)
            for name in ("gpucluster", "fast_hdbscan")
        ],
        verify_spanning_tree,
    ),
    Suite(
        "meanshift",
        "MeanShift, from every row or from bins",
        _MEAN_SHIFT_CASES,
        pair_with_sklearn(prepare_mean_shift),
        verify_modes,
        cost_tolerance=1e-2,
    ),
    Suite(
        "bandwidth",
        "estimate_bandwidth",
        _BANDWIDTH_CASES,
        pair_with_sklearn(prepare_bandwidth),
        verify_scalar,
        cost_tolerance=1e-5,
    ),
]
