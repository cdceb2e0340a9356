"""Sweep cases of k-means."""

from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.harness.checks import verify_kmeans_fits, verify_query, verify_seeding
from benchmarks.harness.model import Call, Case, Inputs, Output
from benchmarks.sweep.cases import ALL_ROWS, HIGH_DIMENSIONAL, make_implementations, make_suite

_BATCH_SIZE = 1024
_SEEDING_TOLERANCE = 0.5  # relative cost difference between two random seedings


def _prepare_fit(name: str, library: Any, case: Case, inputs: Inputs) -> Call:
    model = getattr(library, name)(case.k, random_state=0)
    return lambda: {"fits": [(model.fit(inputs.X).cluster_centers_, model.labels_)]}


def _prepare_k_means(library: Any, case: Case, inputs: Inputs) -> Call:
    function = library.k_means
    return lambda: {"fits": [function(inputs.X, case.k, random_state=0)[:2]]}


def _prepare_seeding(library: Any, case: Case, inputs: Inputs) -> Call:
    function = library.kmeans_plusplus
    return lambda: {"rows": [function(inputs.X, case.k, random_state=0)[1]]}


def _prepare_partial_fit(library: Any, case: Case, inputs: Inputs) -> Call:
    batches = [
        inputs.X[start : start + _BATCH_SIZE] for start in range(0, case.n_samples, _BATCH_SIZE)
    ]
    factory = library.MiniBatchKMeans

    def run_once() -> Output:
        model = factory(case.k, random_state=0)
        for batch in batches:
            model.partial_fit(batch)
        return {"model": model}

    return run_once


def _verify_partial_fit(case: Case, inputs: Inputs, output: Output) -> float:
    fit = output["model"].cluster_centers_, output["model"].predict(inputs.X)
    return verify_kmeans_fits(case, inputs, {"fits": [fit]})


def _prepare_method(name: str, rows: int | None, library: Any, case: Case, inputs: Inputs) -> Call:
    """Call a method on the first `rows` rows, with `initial_centers` as the fitted centers."""
    estimator, method = name.split(".")
    model = getattr(library, estimator)(case.k, init=inputs.initial_centers, max_iter=1, n_init=1)
    model.fit(inputs.initial_centers).cluster_centers_ = inputs.initial_centers
    X = inputs.X[:rows]
    return lambda: {"value": getattr(model, method)(X)}


def _verify_first_row(case: Case, inputs: Inputs, output: Output) -> float:
    return 1 + verify_query(replace(case, n_samples=1), inputs._replace(X=inputs.X[:1]), output)


_FIT_OPTIONS: dict[str, Any] = {"verify": verify_kmeans_fits, "cost_tolerance": _SEEDING_TOLERANCE}
_METHODS = "predict", "transform", "score"


SUITES = [
    make_suite(
        "KMeans.fit",
        make_implementations(partial(_prepare_fit, "KMeans"), "sklearnex"),
        **_FIT_OPTIONS,
    ),
    make_suite(
        "k_means",
        make_implementations(_prepare_k_means),
        datasets=HIGH_DIMENSIONAL[:3],
        is_expensive=True,
        **_FIT_OPTIONS,
    ),
    make_suite(
        "MiniBatchKMeans.fit",
        make_implementations(partial(_prepare_fit, "MiniBatchKMeans")),
        **_FIT_OPTIONS,
    ),
    make_suite(
        "MiniBatchKMeans.partial_fit",
        make_implementations(_prepare_partial_fit),
        _verify_partial_fit,
        is_expensive=True,
        cost_tolerance=None,  # rounding can change which centers are reassigned
    ),
    make_suite(
        "kmeans_plusplus",
        make_implementations(_prepare_seeding),
        verify_seeding,
        cost_tolerance=_SEEDING_TOLERANCE,
    ),
    *(
        make_suite(
            name,
            make_implementations(partial(_prepare_method, name, None)),
            verify_query,
            datasets,
            rows,
        )
        for estimator, datasets, rows in [
            ("KMeans", HIGH_DIMENSIONAL, ALL_ROWS),
            ("MiniBatchKMeans", HIGH_DIMENSIONAL[2:4], ALL_ROWS[1:]),
        ]
        for name in (f"{estimator}.{method}" for method in _METHODS)
    ),
    make_suite(
        "KMeans.predict, 1 row",
        make_implementations(partial(_prepare_method, "KMeans.predict", 1)),
        _verify_first_row,
        [*HIGH_DIMENSIONAL, ("baskets", 50_000, "float64")],
        row_counts=[1000],
        max_sparse_rows=1000,
    ),
]
