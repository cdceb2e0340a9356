"""Sweep cases of nearest-neighbor search."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness.inputs import compute_reference_distances
from benchmarks.harness.model import Call, Case, Inputs, InvalidOutputError, Output
from benchmarks.sweep.cases import (
    HIGH_DIMENSIONAL,
    LOW_DIMENSIONAL,
    SPARSE_OPTIONS,
    make_implementations,
    make_suite,
)
from benchmarks.sweep.distance import make_queries


def _prepare_kneighbors(is_small_query: bool, library: Any, case: Case, inputs: Inputs) -> Call:
    queries = make_queries(inputs, 10 if is_small_query else case.n_samples // 10)
    if library.name == "gpucluster":
        from gpucluster import kneighbors

        return lambda: {"neighbors": kneighbors(queries, inputs.X, case.k), "queries": queries}
    neighbors = __import__(f"{library.name}.neighbors").neighbors
    search = neighbors.NearestNeighbors(
        n_neighbors=case.k, algorithm="brute" if is_small_query else "auto"
    )
    return lambda: {"neighbors": search.fit(inputs.X).kneighbors(queries), "queries": queries}


def _verify_kneighbors(case: Case, inputs: Inputs, output: Output) -> float:
    distances = compute_reference_distances(output["queries"][:8], inputs.X)
    actual = np.take_along_axis(distances, output["neighbors"][1][:8], 1).sum()
    if not actual <= 1.001 * np.partition(distances, case.k)[:, : case.k].sum():
        raise InvalidOutputError("the indices are not those of the nearest rows")
    return float(actual)


SUITES = [
    *(
        make_suite(
            f"kneighbors{suffix}",
            make_implementations(partial(_prepare_kneighbors, is_small_query), "sklearnex"),
            _verify_kneighbors,
            datasets,
            k=8,
            **SPARSE_OPTIONS,
        )
        for suffix, is_small_query, datasets in [
            ("", False, LOW_DIMENSIONAL),
            (", 10 rows", True, HIGH_DIMENSIONAL),
        ]
    ),
]
