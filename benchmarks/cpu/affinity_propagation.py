"""CPU benchmarks of affinity propagation."""

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.cpu.common import pair_with_sklearn
from benchmarks.harness.model import F64, Call, Case, Inputs, InvalidOutputError, Output, Suite


@dataclass(frozen=True)
class AffinityCase(Case):
    """`call` may be "precomputed". `k` is unused: the fit determines the cluster count."""

    k: int = 1
    target_speedup: float | None = 10
    damping: float = 0.5
    max_iter: int = 200
    preference_factor: int = 0  # preference / minimum similarity; 0 selects the default

    def __str__(self) -> str:
        settings = [f"damping={self.damping}"] * (self.damping != 0.5)
        settings += [f"max_iter={self.max_iter}"] * (self.max_iter != 200)
        settings += [
            f"{self.preference_factor} x " * (self.preference_factor > 1) + "lowest preference"
        ] * (self.preference_factor > 0)
        return super().__str__().replace(", k=1", "".join(f", {setting}" for setting in settings))

    def make_warm_up_case(self) -> Case:
        return self.make_smoke_case()


def prepare_affinity_propagation(library: str, case: AffinityCase, inputs: Inputs) -> Call:
    X = inputs.X
    options = {"device": "cpu"} if library == "gpucluster" else {}
    settings: dict[str, Any] = {"damping": case.damping, "max_iter": case.max_iter, **options}
    if case.preference_factor:
        settings["preference"] = -case.preference_factor * cdist(X, X, "sqeuclidean").max()
    if case.call == "precomputed":
        X = -cdist(X, X, "sqeuclidean").astype(X.dtype)
        settings["affinity"] = "precomputed"
    factory = importlib.import_module(f"{library}.cluster").AffinityPropagation

    def run_once() -> Output:
        model = factory(random_state=0, **settings).fit(X)
        return {"exemplars": model.cluster_centers_indices_, "labels": model.labels_}

    return run_once


def verify_exemplars(case: Case, inputs: Inputs, output: Output) -> float:
    """Check that each label is the nearest exemplar, and return the inertia."""
    if not len(output["exemplars"]):
        raise InvalidOutputError("no exemplars")
    squares = cdist(inputs.X, inputs.X[output["exemplars"]], "sqeuclidean")
    own_distances = squares[np.arange(case.n_samples), output["labels"]]
    if not (own_distances <= squares.min(axis=1) * (1 + 1e-5) + 1e-9).all():
        raise InvalidOutputError("a label is not the nearest exemplar")
    return float(own_distances.sum())


SUITES = [
    Suite(
        "affinity",
        "Affinity propagation",
        [
            AffinityCase("blobs", 3000, 32, dtype=F64),
            AffinityCase("uniform", 3000, 8),
            AffinityCase("skewed", 3000, 8, dtype=F64),
            AffinityCase("duplicates", 3000, 10),
            AffinityCase("photo", 3000, 27, dtype=F64, call="precomputed"),
            AffinityCase("blobs", 3000, 2, damping=0.9, preference_factor=1),
            AffinityCase(
                "uniform", 3000, 8, dtype=F64, call="precomputed", damping=0.9, preference_factor=20
            ),
            AffinityCase("crime", 3000, 2, dtype=F64, call="precomputed"),
            AffinityCase("shuttle", 5000, 9, dtype=F64),
            AffinityCase("photo", 6000, 27, damping=0.9),
            AffinityCase("letter", 10_000, 16, max_iter=50),
            AffinityCase("blobs", 10_000, 32, dtype=F64),
        ],
        pair_with_sklearn(prepare_affinity_propagation),
        verify_exemplars,
        cost_tolerance=1e-9,  # requires identical clusters
    ),
]
