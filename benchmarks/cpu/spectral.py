"""CPU benchmarks of spectral clustering, against scikit-learn's three eigensolvers."""

import importlib
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness.model import (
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

GRAPH = "10-NN"
RBF = "rbf"
NARROW_RBF = "narrow rbf"

_GAMMA_FACTORS = {RBF: 1.0, NARROW_RBF: 50.0}  # gamma, times the total variance
_MAX_VERIFIED_ELEMENTS = 2**26
_ARPACK_SKIPPED = {("blobs", GRAPH)}  # LU fill-in makes arpack too slow on these
_CUT_OFFSET = 1e-3  # makes zero cuts, of disconnected graphs, comparable


def _jitter_rows(case: Case, inputs: Inputs) -> np.ndarray:
    """Break the distance ties of "shuttle", so that all libraries build the same neighbor graph."""
    if case.dataset != "shuttle":
        return inputs.X
    return inputs.X + np.random.default_rng(0).uniform(0, 0.01, inputs.X.shape)


def get_affinity_options(case: Case, X: np.ndarray) -> dict[str, Any]:
    if case.call == GRAPH:
        return {"affinity": "nearest_neighbors"}
    return {"gamma": _GAMMA_FACTORS[case.call] / float(X.var(axis=0).sum())}


def prepare_spectral(library: str, case: Case, inputs: Inputs, **options: Any) -> Call:
    if options.get("eigen_solver") == "arpack" and (case.dataset, case.call) in _ARPACK_SKIPPED:
        raise SkipCase("LU fill-in")
    model = importlib.import_module(f"{library}.cluster").SpectralClustering(
        case.k, random_state=0, n_jobs=-1, **get_affinity_options(case, inputs.X), **options
    )
    X = _jitter_rows(case, inputs)
    return lambda: {"labels": model.fit_predict(X)}


def verify_normalized_cut(case: Case, inputs: Inputs, output: Output) -> float:
    """Return the normalized cut plus `_CUT_OFFSET`. A large kernel is sampled by rows."""
    from sklearn.metrics.pairwise import rbf_kernel
    from sklearn.neighbors import kneighbors_graph

    X = _jitter_rows(case, inputs)
    labels = output["labels"]
    if not np.array_equal(np.unique(labels), np.arange(case.k)):
        raise InvalidOutputError(f"expected the labels 0 to {case.k - 1}")
    membership = np.eye(case.k)[labels]
    if case.call == GRAPH:
        graph = kneighbors_graph(X, 9, n_jobs=-1)
        cut_weights = membership.T @ (graph @ membership)
        cut_weights += cut_weights.T
    else:
        rows = np.arange(0, case.n_samples, 1 + case.n_samples**2 // _MAX_VERIFIED_ELEMENTS)
        weights = rbf_kernel(X[rows], X, **get_affinity_options(case, X))
        weights[np.arange(len(rows)), rows] = 0
        cut_weights = membership[rows].T @ (weights @ membership)
    volumes = cut_weights.sum(axis=1)
    return (
        float(((volumes - cut_weights.diagonal()) / np.where(volumes, volumes, 1)).sum())
        + _CUT_OFFSET
    )


def _make_solver_baseline(name: str, module: str = "sklearn") -> Implementation:
    return Implementation(name, partial(prepare_spectral, "sklearn", eigen_solver=name), module)


_GPUCLUSTER = Implementation("gpucluster", partial(prepare_spectral, "gpucluster", device="cpu"))


SUITES = [
    Suite(
        "spectral-graph",
        "SpectralClustering on a neighbor graph",
        [
            Case("uniform", 20_000, 2, 8, F64, GRAPH, target_speedup=3),
            Case("uniform", 20_000, 3, 8, F64, GRAPH, target_speedup=3),
            Case("blobs", 20_000, 8, 8, F64, GRAPH, target_speedup=3),
            Case("photo", 20_000, 27, 8, F64, GRAPH, target_speedup=3),
            Case("shuttle", 58_000, 9, 7, F64, GRAPH, target_speedup=3),
            Case("birch1", 100_000, 2, 10, F64, GRAPH, target_speedup=3),
        ],
        [
            _GPUCLUSTER,
            _make_solver_baseline("arpack"),
            _make_solver_baseline("lobpcg"),
            _make_solver_baseline("amg", "pyamg"),
        ],
        verify_normalized_cut,
        cost_tolerance=0.03,
    ),
    Suite(
        "spectral-rbf",
        "SpectralClustering with the rbf kernel",
        [
            Case("blobs", 6_000, 8, 8, F64, RBF, target_speedup=5),
            Case("photo", 6_000, 27, 8, F64, RBF, target_speedup=5),
            Case("letter", 6_000, 16, 26, F64, RBF, target_speedup=5),
            Case("blobs", 6_000, 8, 8, F64, NARROW_RBF, target_speedup=5),
        ],
        [
            _GPUCLUSTER,
            _make_solver_baseline("arpack"),
            _make_solver_baseline("lobpcg"),
        ],  # "amg" is "arpack" for a dense matrix
        verify_normalized_cut,
        cost_tolerance=0.03,
    ),
    Suite(
        "spectral-large",
        "SpectralClustering on large inputs",
        [
            Case("uniform", 1_000_000, 3, 8, F64, GRAPH, max_seconds=120),
            Case("blobs", 50_000, 8, 8, F64, RBF),
        ],
        [_GPUCLUSTER],
        verify_normalized_cut,
    ),
]
