"""Sweep cases of distances and nearest centers."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness.checks import verify_query
from benchmarks.harness.inputs import compute_reference_distances
from benchmarks.harness.model import (
    Call,
    Case,
    Implementation,
    Inputs,
    InvalidOutputError,
    Output,
    SkipCase,
)
from benchmarks.sweep.cases import LINEAR_ROWS, make_implementations, make_suite


def _prepare_pairwise(name: str, library: Any, case: Case, inputs: Inputs) -> Call:
    function = getattr(library, name)
    return lambda: {"value": function(inputs.X, inputs.initial_centers, metric=case.metric)}


def make_queries(inputs: Inputs, count: int = 10) -> Any:
    """Return `count` points interpolated between pairs of rows."""
    return 0.75 * inputs.X[1 : count + 1] + 0.25 * inputs.X[-count:]


def _prepare_few_queries(library: Any, case: Case, inputs: Inputs) -> Call:
    function = library.pairwise_distances_argmin
    queries = make_queries(inputs)
    return lambda: {"value": function(queries, inputs.X)}


def _verify_few_queries(case: Case, inputs: Inputs, output: Output) -> float:
    distances = compute_reference_distances(make_queries(inputs), inputs.X)
    actual = distances[np.arange(len(distances)), output["value"]].sum()
    if not actual <= 1.001 * distances.min(axis=1).sum():
        raise InvalidOutputError("the indices are not those of the nearest rows")
    return float(actual)


def _prepare_faiss_argmin(case: Case, inputs: Inputs) -> Call:
    import faiss

    if case.dtype != "float32":
        raise SkipCase("float32 only")
    return lambda: {"value": faiss.knn(inputs.X, inputs.initial_centers, 1)[1][:, 0]}


SUITES = [
    make_suite(
        "pairwise_distances",
        make_implementations(partial(_prepare_pairwise, "pairwise_distances")),
        verify_query,
    ),
    *(
        make_suite(
            f"pairwise_distances, {metric}",
            make_implementations(partial(_prepare_pairwise, "pairwise_distances")),
            verify_query,
            row_counts=LINEAR_ROWS,
            metric=metric,
        )
        for metric in ("cosine", "manhattan")
    ),
    make_suite(
        "pairwise_distances_argmin",
        [
            *make_implementations(partial(_prepare_pairwise, "pairwise_distances_argmin")),
            Implementation("faiss", _prepare_faiss_argmin, "faiss"),
        ],
        verify_query,
    ),
    make_suite(
        "pairwise_distances_argmin, 10 rows",
        make_implementations(_prepare_few_queries),
        _verify_few_queries,
    ),
    make_suite(
        "pairwise_distances_argmin_min",
        make_implementations(partial(_prepare_pairwise, "pairwise_distances_argmin_min")),
        verify_query,
    ),
]
