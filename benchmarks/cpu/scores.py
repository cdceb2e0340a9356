"""CPU benchmarks of clustering scores and plots."""

import importlib
import io
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.cpu.common import pair_with_sklearn
from benchmarks.harness.checks import verify_scalar
from benchmarks.harness.inputs import compute_reference_distances
from benchmarks.harness.model import (
    F64,
    Call,
    Case,
    Implementation,
    Inputs,
    InvalidOutputError,
    Output,
    Suite,
)

LABEL_SCORES = (
    "adjusted_rand_score",
    "rand_score",
    "fowlkes_mallows_score",
    "mutual_info_score",
    "normalized_mutual_info_score",
    "v_measure_score",
)


def make_cluster_labels(case: Case, inputs: Inputs) -> np.ndarray:
    from gpucluster.metrics import pairwise_distances_argmin

    return pairwise_distances_argmin(*inputs, device="cpu")


def make_labelings(case: Case, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
    """Derive two labelings that agree on half of the rows from two uniform columns."""
    first, second = inputs.X.T.astype(np.float64)
    true_labels = (case.k * first**2).astype(np.int64)
    predicted_labels = np.where(
        second < 0.5, true_labels, (case.k * (2 * second - 1)).astype(np.int64)
    )
    if case.metric == "strings":
        return np.array([f"class {i}" for i in range(case.k)])[true_labels], predicted_labels
    return (
        (true_labels * 1_000_003 - 7, predicted_labels)
        if case.metric == "scattered"
        else (true_labels, predicted_labels)
    )


def make_score_arguments(case: Case, inputs: Inputs) -> tuple[tuple[Any, Any], dict[str, Any]]:
    if case.call in (*LABEL_SCORES, "adjusted_mutual_info_score"):
        return make_labelings(case, inputs), {}
    options = {"metric": case.metric} if case.call == "silhouette_score" else {}
    return (inputs.X, make_cluster_labels(case, inputs)), options


def prepare_score(library: str, case: Case, inputs: Inputs) -> Call:
    function = getattr(importlib.import_module(f"{library}.metrics"), case.call)
    arguments, options = make_score_arguments(case, inputs)
    options.update({"device": "cpu"} if library == "gpucluster" else {})
    return lambda: {"value": function(*arguments, **options)}


def prepare_silhouette_samples(case: Case, inputs: Inputs) -> Call:
    from gpucluster.metrics import silhouette_samples

    labels = make_cluster_labels(case, inputs)
    return lambda: {"values": silhouette_samples(inputs.X, labels, device="cpu")}


def verify_silhouette_samples(case: Case, inputs: Inputs, output: Output) -> float:
    """Check 16 rows against float64, for inputs that are too large for any baseline."""
    labels = make_cluster_labels(case, inputs)
    X = inputs.X.astype(np.float64)
    sizes = np.bincount(labels)
    for row in np.linspace(0, case.n_samples - 1, 16).astype(int):
        sums = np.bincount(labels, compute_reference_distances(X[[row]], X)[0])
        label = labels[row]
        a = sums[label] / max(1, sizes[label] - 1)
        b = np.delete(sums / sizes, label).min()
        if not abs(output["values"][row] - (b - a) / max(a, b) * (sizes[label] > 1)) <= 1e-5:
            raise InvalidOutputError("silhouettes differ from float64")
    return 1 + float(output["values"].mean(dtype=np.float64))


def prepare_plot(case: Case, inputs: Inputs) -> Call:
    """Time the plot including PNG encoding. A tenth of the rows are labeled as noise."""
    from matplotlib import pyplot

    from gpucluster import plots

    pyplot.switch_backend("agg")
    true_labels = make_cluster_labels(case, inputs)
    labels = np.where(np.arange(case.n_samples) % 10, true_labels, -1)
    options = {} if case.call == "plot_clusters" else {"device": "cpu"}

    def run_once() -> Output:
        first = true_labels if case.call == "plot_contingency" else inputs.X
        getattr(plots, case.call)(first, labels, **options)
        pyplot.savefig(buffer := io.BytesIO(), format="png")
        pyplot.close()
        return {"value": buffer.tell()}

    return run_once


def _expand_calls(cases: list[Case], *calls: str, **fields: Any) -> list[Case]:
    return [replace(case, call=call, **fields) for call in calls for case in cases]


_SILHOUETTE_CASES = [
    Case("uniform", 20_000, 2, 8, F64, target_speedup=20),
    Case("photo", 20_000, 3, 64, target_speedup=20),
    Case("duplicates", 20_000, 10, 20, target_speedup=20),
    Case("skewed", 20_000, 8, 5000, target_speedup=20),
    Case("photo", 20_000, 27, 16, F64, target_speedup=20),
    Case("blobs", 20_000, 32, 100, target_speedup=20),
    Case("blobs", 20_000, 32, 100, F64, target_speedup=20),
    Case("uniform", 10_000, 16, 10, metric="manhattan", target_speedup=20),
    Case("blobs", 20_000, 32, 100, metric="cosine", target_speedup=20),
    Case("uniform", 10_000, 2, 10, F64, metric="haversine", target_speedup=20),
    Case("blobs", 10_000, 128, 100),
    Case("photo", 12_000, 784, 10, target_speedup=4),
    Case("photo", 12_000, 784, 10, F64, target_speedup=1.8),
    Case("uniform", 1000, 4, 5, F64),
    Case("topics", 8000, 30_000, 20, F64),
    Case("topics", 8000, 30_000, 20, F64, metric="cosine"),
    Case("letter", 20_000, 16, 26, target_speedup=20),
]
_CENTROID_CASES = [
    Case("photo", 1_000_000, 3, 8),
    Case("blobs", 1_000_000, 32, 100, F64),
    Case("photo", 60_000, 784, 10),
    Case("skewed", 200_000, 8, 1000, F64),
]
_LABEL_CASE = Case("uniform", 10_000_000, 2, 100, F64, target_speedup=10)


SUITES = [
    Suite(
        "silhouette",
        "Silhouette",
        _expand_calls(_SILHOUETTE_CASES, "silhouette_score"),
        pair_with_sklearn(prepare_score),
        verify_scalar,
        cost_tolerance=1e-5,
    ),
    Suite(
        "million",
        "Exact silhouettes of a million rows",
        [Case("photo", 1_000_000, 3, 64, max_seconds=240)],
        [Implementation("gpucluster", prepare_silhouette_samples)],
        verify_silhouette_samples,
    ),
    Suite(
        "centroids",
        "Calinski-Harabasz and Davies-Bouldin",
        _expand_calls(
            _CENTROID_CASES, "calinski_harabasz_score", "davies_bouldin_score", target_speedup=5
        ),
        pair_with_sklearn(prepare_score),
        verify_scalar,
        cost_tolerance=2e-3,  # scikit-learn sums float32 rows in float32
    ),
    Suite(
        "labels",
        "Scores against true labels",
        [
            *_expand_calls([_LABEL_CASE], *LABEL_SCORES),
            replace(_LABEL_CASE, call="adjusted_rand_score", k=10_000),
            replace(_LABEL_CASE, call="adjusted_rand_score", metric="scattered"),
            replace(_LABEL_CASE, call="v_measure_score", metric="strings", n_samples=2_000_000),
            Case(
                "uniform", 1_000_000, 2, 1000, F64, "adjusted_mutual_info_score", target_speedup=50
            ),
            Case("uniform", 1000, 2, 10, F64, "adjusted_mutual_info_score"),
        ],
        pair_with_sklearn(prepare_score),
        verify_scalar,
        cost_tolerance=1e-8,
    ),
    Suite(
        "plots",
        "Plots, including PNG encoding",
        _expand_calls(
            [Case("blobs", 1_000_000, 2, 50), Case("blobs", 1_000_000, 100, 50)],
            "plot_silhouette",
            "plot_clusters",
            "plot_contingency",
            max_seconds=3,
        ),
        [Implementation("gpucluster", prepare_plot, "matplotlib")],
        verify_scalar,
    ),
]
