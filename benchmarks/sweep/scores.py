"""Sweep cases of clustering scores, `choose_k` and plots."""

import io
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from benchmarks.cpu.scores import (
    LABEL_SCORES,
    make_cluster_labels,
    make_labelings,
    prepare_plot,
    verify_silhouette_samples,
)
from benchmarks.harness.checks import verify_scalar
from benchmarks.harness.model import (
    F64,
    Call,
    Case,
    Implementation,
    Inputs,
    InvalidOutputError,
    Output,
)
from benchmarks.sweep.cases import (
    ALL_ROWS,
    HIGH_DIMENSIONAL,
    LINEAR_ROWS,
    LOW_DIMENSIONAL,
    QUADRATIC_ROWS,
    make_implementations,
    make_suite,
)


def _insert_huge_label(labels: np.ndarray) -> np.ndarray:
    return np.where(np.arange(len(labels)) == 7, 2**62, labels)


_LABEL_FUNCTIONS = (
    *LABEL_SCORES,
    "adjusted_mutual_info_score",
    "completeness_score",
    "homogeneity_score",
    "homogeneity_completeness_v_measure",
    "contingency_matrix",
    "pair_confusion_matrix",
)
_LABEL_FORMS: dict[str, Callable[[np.ndarray], Any]] = {
    "sorted": np.sort,
    "floats": partial(np.asarray, dtype=np.float32),
    "lists": methodcaller("tolist"),
    "one huge label": _insert_huge_label,
    "all distinct": partial(np.argsort, kind="stable"),
}
_LABEL_DATASETS = [("uniform", 2, F64)]
_CLASS_TO_FUNCTION = {
    "Silhouette": "silhouette_score",
    "CalinskiHarabasz": "calinski_harabasz_score",
    "DaviesBouldin": "davies_bouldin_score",
}
_K_RANGE = range(2, 7)


def _prepare_label_score(name: str, convert: Any, library: Any, case: Case, inputs: Inputs) -> Call:
    labelings = [convert(labels) for labels in make_labelings(case, inputs)]
    if name == "Contingency" and library.name == "gpucluster":
        table = library.Contingency
        return lambda: {"value": table(*labelings).adjusted_rand()}
    function = getattr(library, name.replace("Contingency", "adjusted_rand_score"))
    return lambda: {"value": function(*labelings)}


def _compute_checksum(case: Case, inputs: Inputs, output: Output) -> float:
    """Return a sum of the output's elements, weighted by index."""
    values = np.ravel(output["value"])
    return verify_scalar(case, inputs, {"value": values @ np.linspace(1, 2, len(values))})


def _prepare_internal_score(name: str, library: Any, case: Case, inputs: Inputs) -> Call:
    labels = make_cluster_labels(case, inputs)
    if name in _CLASS_TO_FUNCTION and library.name == "gpucluster":
        function = getattr(library, name)().score
    else:
        function = getattr(library, _CLASS_TO_FUNCTION.get(name, name))
    return lambda: {"value": function(inputs.X, labels)}


def _verify_silhouettes(case: Case, inputs: Inputs, output: Output) -> float:
    return verify_silhouette_samples(case, inputs, {"values": output["value"]})


def _prepare_choose_k(library: Any, case: Case, inputs: Inputs) -> Call:
    X = inputs.X
    if library.name == "gpucluster":
        from gpucluster import choose_k

        return lambda: {"value": choose_k(X, _K_RANGE, verbose=0).table["silhouette"].max()}
    names = _CLASS_TO_FUNCTION.values()

    def run_once() -> Output:
        fits = (library.KMeans(k, random_state=0).fit_predict(X) for k in _K_RANGE)
        table = [[getattr(library, name)(X, labels) for name in names] for labels in fits]
        return {"value": max(table)[0]}

    return run_once


def _prepare_result_plot(name: str, case: Case, inputs: Inputs) -> Call:
    """Time the plot of a precomputed result, including PNG encoding."""
    from matplotlib import pyplot

    import gpucluster

    pyplot.switch_backend("agg")
    operand: Any = inputs.X
    if name == "plot_dendrogram":
        operand = gpucluster.AgglomerativeClustering().fit(operand)
    elif name == "plot_scores":
        operand = gpucluster.choose_k(operand, _K_RANGE, verbose=0)

    def run_once() -> Output:
        getattr(gpucluster.plots, name)(operand)
        pyplot.savefig(buffer := io.BytesIO(), format="png")
        pyplot.close()
        return {"value": buffer.tell()}

    return run_once


def _prepare_label_plot(name: str, case: Case, inputs: Inputs) -> Call:
    return prepare_plot(replace(case, call=name), inputs)


def _verify_png(case: Case, inputs: Inputs, output: Output) -> float:
    if output["value"] < 3000:
        raise InvalidOutputError(f"the PNG has only {output['value']} bytes")
    return 1.0


SUITES = [
    *(
        make_suite(
            name,
            make_implementations(partial(_prepare_label_score, name, np.asarray)),
            _compute_checksum,
            _LABEL_DATASETS,
        )
        for name in (*_LABEL_FUNCTIONS, "Contingency")
    ),
    *(
        make_suite(
            f"adjusted_rand_score, {variant}",
            make_implementations(partial(_prepare_label_score, "adjusted_rand_score", convert)),
            _compute_checksum,
            _LABEL_DATASETS,
        )
        for variant, convert in _LABEL_FORMS.items()
    ),
    *(
        make_suite(
            name,
            make_implementations(partial(_prepare_internal_score, name.partition(".")[0])),
            _compute_checksum,
            datasets,
            **options,
        )
        for name, datasets, options in [
            ("calinski_harabasz_score", HIGH_DIMENSIONAL, {"max_sparse_rows": 0}),
            ("davies_bouldin_score", HIGH_DIMENSIONAL, {"max_sparse_rows": 0}),
            ("CalinskiHarabasz.score", HIGH_DIMENSIONAL[:1], {}),
            ("DaviesBouldin.score", HIGH_DIMENSIONAL[:1], {}),
            ("Silhouette.score", HIGH_DIMENSIONAL[:1], {"row_counts": QUADRATIC_ROWS}),
            (
                "silhouette_score",
                HIGH_DIMENSIONAL,
                {"row_counts": QUADRATIC_ROWS, "max_sparse_rows": 10_000},
            ),
        ]
    ),
    make_suite(
        "silhouette_samples",
        make_implementations(partial(_prepare_internal_score, "silhouette_samples")),
        _verify_silhouettes,
        [LOW_DIMENSIONAL[4], LOW_DIMENSIONAL[1]],
        LINEAR_ROWS,
    ),
    make_suite(
        "choose_k",
        make_implementations(_prepare_choose_k),
        _compute_checksum,
        HIGH_DIMENSIONAL[:2],
        QUADRATIC_ROWS,
        cost_tolerance=0.1,
    ),
    *(
        make_suite(
            name,
            [Implementation("gpucluster", partial(prepare, name))],
            _verify_png,
            LOW_DIMENSIONAL[1:2],
            rows,
        )
        for name, prepare, rows in [
            ("plot_clusters", _prepare_label_plot, ALL_ROWS[1::2]),
            ("plot_contingency", _prepare_label_plot, ALL_ROWS[1::2]),
            ("plot_silhouette", _prepare_label_plot, ALL_ROWS[1::2]),
            ("plot_dendrogram", _prepare_result_plot, ALL_ROWS[1::2]),
            ("plot_k_distances", _prepare_result_plot, ALL_ROWS[1::2]),
            ("plot_scores", _prepare_result_plot, [1000]),
        ]
    ),
]
