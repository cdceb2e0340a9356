"""GPU benchmarks of hierarchical clustering and Birch."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.gpu.density import pair_with_cpu, prepare_cuhc
from benchmarks.harness.model import Case, Implementation, Inputs, InvalidOutputError, Output, Suite


def _get_options(case: Case) -> dict[str, Any]:
    return {"n_clusters": case.k, "linkage": case.call}


def _get_cuhc_options(case: Case) -> dict[str, Any]:
    return {**_get_options(case), "compute_distances": True}


def _verify_heights(case: Case, inputs: Inputs, output: Output) -> float | None:
    is_exact = "model" in output
    heights = (
        output["model"].linkage_matrix_[:, 2] if is_exact else output["float32_model"].distances_
    )
    if len(heights) != case.n_samples - 1:
        raise InvalidOutputError(f"{len(heights)} merges for {case.n_samples} rows")
    # Ward's squared heights sum to twice the total sum of squares.
    squares = 2 * case.n_samples * inputs.X.var(axis=0, dtype=np.float64).sum()
    tolerance = 1e-8 if is_exact else 1e-3
    if case.call == "ward" and not abs((heights**2).sum() / squares - 1) < tolerance:
        raise InvalidOutputError("the squared heights do not match the total sum of squares")
    return float(heights.sum()) if is_exact else None


_make_case = partial(Case, "blobs", k=100, target_speedup=2)


SUITES = [
    Suite(
        "linkage",
        "AgglomerativeClustering on the GPU",
        [
            _make_case(1_000_000, 2, call="ward", max_seconds=0.07),
            _make_case(1_000_000, 8, call="ward", max_seconds=0.4),
            _make_case(1_000_000, 32, call="ward", max_seconds=1.5),
            Case("embeddings", 50_000, 384, 100, call="ward", target_speedup=2),
            _make_case(1_000_000, 2, call="single"),
            _make_case(50_000, 8, call="average"),
            _make_case(50_000, 8, call="complete"),
        ],
        [
            *pair_with_cpu("AgglomerativeClustering", _get_options),
            Implementation(
                "cuhc", partial(prepare_cuhc, "AgglomerativeClustering", _get_cuhc_options), "cuhc"
            ),
        ],
        _verify_heights,
        cost_tolerance=1e-12,
    ),
]
