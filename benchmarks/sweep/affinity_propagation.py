"""Sweep cases of affinity propagation."""

from functools import partial
from typing import Any

from benchmarks.cpu.affinity_propagation import verify_exemplars
from benchmarks.harness.inputs import compute_reference_distances
from benchmarks.harness.model import Call, Case, Inputs
from benchmarks.sweep.cases import (
    ALL_ROWS,
    DENSE_HIGH_DIMENSIONAL,
    TIE_TOLERANCE,
    make_implementations,
    make_suite,
)
from benchmarks.sweep.density import verify_nearest_centers


def _prepare_affinity_propagation(method: str, library: Any, case: Case, inputs: Inputs) -> Call:
    model = library.AffinityPropagation(damping=0.8, random_state=0)
    X = inputs.X
    if method == "fit":
        return lambda: {"labels": model.fit(X).labels_, "exemplars": model.cluster_centers_indices_}
    if method == "predict":
        model.fit(X[:: 1 + case.n_samples // 200])
        return lambda: {"fit": (model.cluster_centers_, model.predict(X))}
    S = -compute_reference_distances(X, X, "sqeuclidean")
    function = library.affinity_propagation
    names = "exemplars", "labels"
    return lambda: dict(zip(names, function(S, damping=0.8, random_state=0), strict=True))


SUITES = [
    *(
        make_suite(
            name,
            make_implementations(partial(_prepare_affinity_propagation, method)),
            verify,
            datasets,
            rows,
            cost_tolerance=TIE_TOLERANCE,
        )
        for name, method, verify, datasets, rows in [
            (
                "AffinityPropagation.fit",
                "fit",
                verify_exemplars,
                DENSE_HIGH_DIMENSIONAL,
                ALL_ROWS[:2],
            ),
            (
                "affinity_propagation",
                "",
                verify_exemplars,
                DENSE_HIGH_DIMENSIONAL[:2],
                ALL_ROWS[:2],
            ),
            (
                "AffinityPropagation.predict",
                "predict",
                verify_nearest_centers,
                DENSE_HIGH_DIMENSIONAL,
                ALL_ROWS,
            ),
        ]
    ),
]
