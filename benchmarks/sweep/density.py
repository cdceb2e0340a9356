"""Sweep cases of density clustering."""

from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks.cpu.density import (
    prepare_dbscan_package,
    prepare_hdbscan,
    verify_dbscan,
    verify_modes,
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
)
from benchmarks.sweep.cases import (
    ALL_ROWS,
    DENSE_LOW_DIMENSIONAL,
    HIGH_DIMENSIONAL,
    LINEAR_ROWS,
    LOW_DIMENSIONAL,
    QUADRATIC_ROWS,
    SPARSE_OPTIONS,
    TRAINING_ROWS,
    make_implementations,
    make_suite,
)

_DBSCAN_OPTIONS: dict[str, Any] = {"k": 8, "neighbor_count": 12, **SPARSE_OPTIONS}


def _skip_sparse_input(prepare: Any, case: Case, inputs: Inputs) -> Call:
    if sparse.issparse(inputs.X):
        raise SkipCase("dense rows only")
    return prepare(case, inputs)


def _prepare_dbscan(precomputed: bool, library: Any, case: Case, inputs: Inputs) -> Call:
    X = inputs.X
    metric = case.metric
    if precomputed:
        X = compute_reference_distances(X, X).astype(case.dtype)
        metric = "precomputed"
    model = library.DBSCAN(case.radius, min_samples=case.k, metric=metric)
    return lambda: {"labels": model.fit(X).labels_, "model": model}


def _prepare_dbscan_function(library: Any, case: Case, inputs: Inputs) -> Call:
    function = library.dbscan

    def run_once() -> Output:
        core_indices, labels = function(inputs.X, case.radius, min_samples=case.k)
        core = np.zeros(case.n_samples, bool)
        core[core_indices] = True
        return {"labels": labels, "core": core}

    return run_once


def _prepare_predict(name: str, rows: int | None, library: Any, case: Case, inputs: Inputs) -> Call:
    """Predict the training rows. scikit-learn has no such method, so it queries a built index."""
    from sklearn.neighbors import NearestNeighbors

    import gpucluster

    X = inputs.X[:rows]
    if library.name != "gpucluster":
        search = NearestNeighbors(n_neighbors=case.k if name == "HDBSCAN" else 1).fit(inputs.X)
        return lambda: {"neighbors": search.kneighbors(X)}
    model = getattr(gpucluster, name)(case.radius or 5 * case.k, min_samples=case.k).fit(inputs.X)
    return lambda: {"labels": model.predict(X), "fitted": model.labels_[:rows]}


def _verify_predict(case: Case, inputs: Inputs, output: Output) -> float:
    if "labels" in output and not np.array_equal(output["labels"], output["fitted"]):
        raise InvalidOutputError("predict differs from labels_ on the training rows")
    return 1.0


def _prepare_hdbscan(options: dict[str, Any], library: Any, case: Case, inputs: Inputs) -> Call:
    model = library.HDBSCAN(2 * case.k, case.k, copy=True, **options)
    return lambda: {"model": model.fit(inputs.X)}


def _prepare_fast_hdbscan(case: Case, inputs: Inputs) -> Call:
    return prepare_hdbscan("fast_hdbscan", case, inputs)


def _verify_tree_weight(case: Case, inputs: Inputs, output: Output) -> float:
    """Return the tree's weight without the longest edge, which an outlier may dominate."""
    model = output.get("model")
    if model is None:
        lengths = output["tree"][:, 2]
    elif hasattr(model, "_single_linkage_tree_"):
        lengths = model._single_linkage_tree_["value"]
    else:
        lengths = model._fit.tree.heights
    return float(np.sort(lengths)[:-1].sum(dtype=np.float64))


def _prepare_mean_shift(library: Any, case: Case, inputs: Inputs) -> Call:
    model = library.MeanShift(bandwidth=case.radius, bin_seeding=True)
    return lambda: {"model": model.fit(inputs.X)}


def _prepare_mean_shift_function(library: Any, case: Case, inputs: Inputs) -> Call:
    function = library.mean_shift
    return lambda: {"fit": function(inputs.X, bandwidth=case.radius)}


def _prepare_mean_shift_predict(library: Any, case: Case, inputs: Inputs) -> Call:
    model = library.MeanShift(bandwidth=case.radius, seeds=inputs.initial_centers)
    centers = model.fit(inputs.X[:: 1 + case.n_samples // TRAINING_ROWS]).cluster_centers_
    return lambda: {"fit": (centers, model.predict(inputs.X))}


def verify_nearest_centers(case: Case, inputs: Inputs, output: Output) -> float:
    """Verify `output["fit"]`, `(centers, labels)`; return sampled rows' mean center distance."""
    centers, labels = output["fit"]
    rows = slice(None, None, 1 + case.n_samples // 200)
    distances = compute_reference_distances(inputs.X[rows], centers)
    own_distances = distances[np.arange(len(distances)), labels[rows]]
    if not (own_distances <= 1.001 * distances.min(axis=1) + 1e-4).all():
        raise InvalidOutputError("rows are not with their nearest center")
    return float(np.sort(own_distances)[:-1].mean())


def _verify_mean_shift(case: Case, inputs: Inputs, output: Output) -> float:
    verify_modes(case, inputs, output)  # an outlier can dominate its cost, so ignore that
    model = output["model"]
    return verify_nearest_centers(case, inputs, {"fit": (model.cluster_centers_, model.labels_)})


def _prepare_bandwidth(library: Any, case: Case, inputs: Inputs) -> Call:
    function = library.estimate_bandwidth
    return lambda: {"value": function(inputs.X)}


def _prepare_bin_seeds(library: Any, case: Case, inputs: Inputs) -> Call:
    function = library.get_bin_seeds
    return lambda: {"value": len(function(inputs.X, case.radius))}


def _get_value(case: Case, inputs: Inputs, output: Output) -> float:
    return float(output["value"])


_DBSCAN_PACKAGE = Implementation(
    "dbscan", partial(_skip_sparse_input, prepare_dbscan_package), "dbscan"
)
_FAST_HDBSCAN = Implementation(
    "fast_hdbscan", partial(_skip_sparse_input, _prepare_fast_hdbscan), "fast_hdbscan"
)
_DBSCAN_FIT_OPTIONS: dict[str, Any] = {
    "verify": verify_dbscan,
    "cost_tolerance": 0.01,
    **_DBSCAN_OPTIONS,
}


SUITES = [
    make_suite(
        "DBSCAN.fit",
        [*make_implementations(partial(_prepare_dbscan, False), "sklearnex"), _DBSCAN_PACKAGE],
        datasets=LOW_DIMENSIONAL,
        **_DBSCAN_FIT_OPTIONS,
    ),
    make_suite(
        "DBSCAN.fit, wide rows",
        make_implementations(partial(_prepare_dbscan, False), "sklearnex"),
        datasets=[HIGH_DIMENSIONAL[0], HIGH_DIMENSIONAL[3], ("outlier", 40, "float32")],
        row_counts=QUADRATIC_ROWS,
        **_DBSCAN_FIT_OPTIONS,
    ),
    make_suite(
        "DBSCAN.fit, precomputed",
        make_implementations(partial(_prepare_dbscan, True)),
        datasets=[LOW_DIMENSIONAL[0], LOW_DIMENSIONAL[3]],
        row_counts=QUADRATIC_ROWS,
        **_DBSCAN_FIT_OPTIONS,
    ),
    make_suite(
        "DBSCAN.fit, correlation",
        make_implementations(partial(_prepare_dbscan, False)),
        datasets=[HIGH_DIMENSIONAL[0], HIGH_DIMENSIONAL[3]],
        row_counts=QUADRATIC_ROWS,
        metric="correlation",
        **_DBSCAN_FIT_OPTIONS,
    ),
    make_suite(
        "dbscan",
        make_implementations(_prepare_dbscan_function),
        datasets=LOW_DIMENSIONAL[:2],
        **_DBSCAN_FIT_OPTIONS,
    ),
    make_suite(
        "HDBSCAN.fit",
        [*make_implementations(partial(_prepare_hdbscan, {})), _FAST_HDBSCAN],
        _verify_tree_weight,
        LOW_DIMENSIONAL,
        k=8,
        max_sparse_rows=1000,
    ),
    make_suite(
        "HDBSCAN.fit, medoids",
        make_implementations(partial(_prepare_hdbscan, {"store_centers": "medoid"})),
        _verify_tree_weight,
        [LOW_DIMENSIONAL[0], LOW_DIMENSIONAL[3]],
        LINEAR_ROWS,
        k=40,
    ),
    *(
        make_suite(
            f"{name}.predict{suffix}",
            make_implementations(partial(_prepare_predict, name, rows)),
            _verify_predict,
            LOW_DIMENSIONAL,
            LINEAR_ROWS if rows else ALL_ROWS,
            is_expensive=True,
            **settings,
        )
        for name, settings in [
            ("DBSCAN", _DBSCAN_OPTIONS),
            ("HDBSCAN", {"k": 8, "max_sparse_rows": 1000}),
        ]
        for suffix, rows in [("", None), (", 1 row", 1)]
    ),
    make_suite(
        "MeanShift.fit",
        make_implementations(_prepare_mean_shift),
        _verify_mean_shift,
        DENSE_LOW_DIMENSIONAL,
        neighbor_count=0.05,
        cost_tolerance=0.05,
    ),
    make_suite(
        "mean_shift",
        make_implementations(_prepare_mean_shift_function),
        verify_nearest_centers,
        DENSE_LOW_DIMENSIONAL,
        QUADRATIC_ROWS,
        neighbor_count=0.05,
        cost_tolerance=0.02,
    ),
    make_suite(
        "MeanShift.predict",
        make_implementations(_prepare_mean_shift_predict),
        verify_nearest_centers,
        DENSE_LOW_DIMENSIONAL,
        neighbor_count=0.05,
    ),
    make_suite(
        "estimate_bandwidth",
        make_implementations(_prepare_bandwidth),
        _get_value,
        DENSE_LOW_DIMENSIONAL,
        LINEAR_ROWS,
        is_expensive=True,
    ),
    make_suite(
        "get_bin_seeds",
        make_implementations(_prepare_bin_seeds),
        _get_value,
        DENSE_LOW_DIMENSIONAL,
        neighbor_count=0.05,
    ),
]
