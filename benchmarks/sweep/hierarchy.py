"""Sweep cases of hierarchical clustering and Birch."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.cpu.hierarchy import (
    prepare_fastcluster_linkage,
    prepare_fastcluster_ward,
    prepare_quitefastmst,
    verify_sorted_heights,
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
    DENSE_HIGH_DIMENSIONAL,
    DENSE_LOW_DIMENSIONAL,
    LINEAR_ROWS,
    LOW_DIMENSIONAL,
    QUADRATIC_ROWS,
    TIE_TOLERANCE,
    TRAINING_ROWS,
    make_implementations,
    make_suite,
)

_MAX_SKLEARN_ROWS = 20_000
_FEATURE_CLUSTER_COUNT = 4


def _prepare_agglomerative(library: Any, case: Case, inputs: Inputs) -> Call:
    if library.name == "sklearn" and case.call != "single" and case.n_samples > _MAX_SKLEARN_ROWS:
        raise SkipCase("stores all distances")
    model = library.AgglomerativeClustering(case.k, linkage=case.call, compute_distances=True)
    return lambda: {"heights": model.fit(inputs.X).distances_}


def _prepare_tree(library: Any, case: Case, inputs: Inputs) -> Call:
    function = library.ward_tree if case.call == "ward" else library.linkage_tree
    return lambda: {"heights": function(inputs.X, return_distance=True)[-1]}


def _prepare_linkage(library: Any, case: Case, inputs: Inputs) -> Call:
    from scipy.cluster import hierarchy as scipy

    function = (library if library.name == "gpucluster" else scipy).linkage
    return lambda: {"merges": function(inputs.X, case.call)}


def _prepare_fastcluster(case: Case, inputs: Inputs) -> Call:
    return (prepare_fastcluster_ward if case.call == "ward" else prepare_fastcluster_linkage)(
        case, inputs
    )


def _verify_heights(case: Case, inputs: Inputs, output: Output) -> float:
    """Return the sum of heights without the largest, which an outlier may dominate."""
    heights = output["merges"][:, 2] if "merges" in output else output["heights"]
    verify_sorted_heights(case, inputs, {"heights": np.sort(heights)})
    return float(np.sort(heights)[:-1].sum(dtype=np.float64))


def _prepare_feature_agglomeration(method: str, library: Any, case: Case, inputs: Inputs) -> Call:
    model = library.FeatureAgglomeration(_FEATURE_CLUSTER_COUNT)
    X = inputs.X
    if method == "fit":
        return lambda: {"labels": model.fit(X).labels_}
    model.fit(X[:TRAINING_ROWS])
    operand = X if method == "transform" else model.transform(X)
    return lambda: {"labels": model.labels_, method: getattr(model, method)(operand)}


def _verify_pooling(case: Case, inputs: Inputs, output: Output) -> float:
    labels = output["labels"]
    X = inputs.X[:: 1 + case.n_samples // 100]
    means = np.stack(
        [X[:, labels == group].mean(axis=1) for group in range(_FEATURE_CLUSTER_COUNT)], axis=1
    )
    for method, expected in [("transform", means), ("inverse_transform", means[:, labels])]:
        if method in output and not np.allclose(
            output[method][:: 1 + case.n_samples // 100], expected, 1e-4, 1e-5
        ):
            raise InvalidOutputError(f"{method} differs from the means of the feature clusters")
    return float(np.median(np.square(X - means[:, labels]).sum(axis=1)))


def _prepare_birch(method: str, library: Any, case: Case, inputs: Inputs) -> Call:
    factory = partial(library.Birch, threshold=case.radius, n_clusters=None)
    X = inputs.X
    if method == "fit":
        return lambda: {"model": factory(n_clusters=3).fit(X)}
    if method != "partial_fit":
        model = factory().fit(X[:: 1 + case.n_samples // TRAINING_ROWS])
        return lambda: {"model": model, method: getattr(model, method)(X)}
    batches = [X[start : start + 1024] for start in range(0, case.n_samples, 1024)]

    def run_once() -> Output:
        model = factory()
        for batch in batches:
            model.partial_fit(batch)
        return {"model": model}

    return run_once


def _verify_birch(case: Case, inputs: Inputs, output: Output) -> float:
    model = output["model"]
    rows = slice(None, None, 1 + case.n_samples // 200)
    distances = compute_reference_distances(inputs.X[rows], model.subcluster_centers_)
    labels = output["predict"][rows] if "predict" in output else model.predict(inputs.X[rows])
    own_distances = np.where(labels[:, None] == model.subcluster_labels_, distances, np.inf).min(
        axis=1
    )
    if not np.sort(own_distances - distances.min(axis=1))[-2] <= 1e-2 * case.radius:
        raise InvalidOutputError("rows do not have the label of their nearest subcluster")
    if not np.allclose(
        output.get("transform", distances)[rows if "transform" in output else ...],
        distances,
        1e-3,
        1e-2,
    ):
        raise InvalidOutputError("distances differ from float64")
    return case.radius + float(np.median(own_distances))


_FASTCLUSTER = Implementation("fastcluster", _prepare_fastcluster, "fastcluster")
_QUITEFASTMST = Implementation("quitefastmst", prepare_quitefastmst, "quitefastmst")


SUITES = [
    *(
        make_suite(
            f"AgglomerativeClustering.fit, {method}",
            [*make_implementations(_prepare_agglomerative), baseline],
            _verify_heights,
            DENSE_LOW_DIMENSIONAL,
            rows,
            is_expensive=method == "ward",
            cost_tolerance=TIE_TOLERANCE,
            call=method,
        )
        for method, baseline, rows in [
            ("ward", _FASTCLUSTER, ALL_ROWS),
            ("single", _QUITEFASTMST, ALL_ROWS),
            ("average", _FASTCLUSTER, QUADRATIC_ROWS),
            ("complete", _FASTCLUSTER, QUADRATIC_ROWS),
        ]
    ),
    *(
        make_suite(
            name,
            baselines,
            _verify_heights,
            DENSE_HIGH_DIMENSIONAL[:3],
            QUADRATIC_ROWS,
            cost_tolerance=TIE_TOLERANCE,
            call=call,
        )
        for name, baselines, call in [
            ("ward_tree", make_implementations(_prepare_tree), "ward"),
            ("linkage_tree", make_implementations(_prepare_tree), "complete"),
            ("linkage", [*make_implementations(_prepare_linkage), _FASTCLUSTER], "average"),
        ]
    ),
    *(
        make_suite(
            f"FeatureAgglomeration.{method}",
            make_implementations(partial(_prepare_feature_agglomeration, method)),
            _verify_pooling,
            DENSE_HIGH_DIMENSIONAL,
            is_expensive=True,
        )
        for method in ("fit", "transform", "inverse_transform")
    ),
    *(
        make_suite(
            f"Birch.{method}",
            make_implementations(partial(_prepare_birch, method)),
            _verify_birch,
            LOW_DIMENSIONAL,
            ALL_ROWS if method in ("fit", "predict") else LINEAR_ROWS,
            max_sparse_rows=1000,
            neighbor_count=0.02,
            cost_tolerance=0.1,
        )
        for method in ("fit", "partial_fit", "predict", "transform")
    ),
]
