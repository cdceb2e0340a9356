"""Sweep cases of spectral clustering."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.cpu.spectral import GRAPH, RBF, get_affinity_options, verify_normalized_cut
from benchmarks.harness.model import Call, Case, Implementation, Inputs, Output
from benchmarks.sweep.cases import (
    DENSE_HIGH_DIMENSIONAL,
    LINEAR_ROWS,
    LOW_DIMENSIONAL,
    QUADRATIC_ROWS,
    Library,
    make_implementations,
    make_suite,
)


def _prepare_spectral(options: dict[str, Any], library: Any, case: Case, inputs: Inputs) -> Call:
    options = get_affinity_options(case, inputs.X) | options
    model = library.SpectralClustering(case.k, random_state=0, **options)
    return lambda: {"labels": model.fit_predict(inputs.X)}


def _prepare_spectral_function(library: Any, case: Case, inputs: Inputs) -> Call:
    from sklearn.neighbors import kneighbors_graph

    graph = kneighbors_graph(inputs.X, 9)
    function = library.spectral_clustering
    graph = graph + graph.T
    return lambda: {"labels": function(graph, n_clusters=case.k, random_state=0)}


def _verify_cut(case: Case, inputs: Inputs, output: Output) -> float:
    """Return 1 + the normalized cut, so that cuts near 0 are compared by absolute difference."""
    unique_labels, labels = np.unique(output["labels"], return_inverse=True)
    return 1 + verify_normalized_cut(
        replace(case, k=len(unique_labels)), inputs, {"labels": labels}
    )


def _make_solver_baselines() -> list[Implementation]:
    return [
        Implementation(
            solver, partial(_prepare_spectral, {"eigen_solver": solver}, Library("sklearn")), module
        )
        for solver, module in [("lobpcg", "sklearn"), ("amg", "pyamg")]
    ]


_CUT_OPTIONS: dict[str, Any] = {"verify": _verify_cut, "k": 6, "cost_tolerance": None}


SUITES = [
    make_suite(
        "SpectralClustering.fit, graph",
        [*make_implementations(partial(_prepare_spectral, {})), *_make_solver_baselines()],
        datasets=LOW_DIMENSIONAL,
        row_counts=LINEAR_ROWS,
        max_sparse_rows=1000,
        call=GRAPH,
        **_CUT_OPTIONS,
    ),
    make_suite(
        "SpectralClustering.fit, rbf",
        [*make_implementations(partial(_prepare_spectral, {})), _make_solver_baselines()[0]],
        datasets=DENSE_HIGH_DIMENSIONAL,
        row_counts=QUADRATIC_ROWS,
        is_expensive=True,
        call=RBF,
        **_CUT_OPTIONS,
    ),
    make_suite(
        "spectral_clustering",
        make_implementations(_prepare_spectral_function),
        datasets=[LOW_DIMENSIONAL[0], LOW_DIMENSIONAL[3]],
        row_counts=QUADRATIC_ROWS,
        call=GRAPH,
        **_CUT_OPTIONS,
    ),
]
