"""The datasets and sizes of the sweep, and the construction of its suites."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from benchmarks.harness.inputs import compute_reference_distances
from benchmarks.harness.model import F32, F64, Call, Case, Implementation, Inputs, Output, Suite

DatasetSpec = tuple[str, int, str]  # generator name, n_features, dtype

HIGH_DIMENSIONAL = (
    ("mixture", 24, F64),
    ("outlier", 10, F64),
    ("baskets", 5000, F64),
    ("sheet", 64, F32),
    ("ordered", 6, F32),
    ("rounded", 5, F64),
    ("uniform", 12, F32),
)
LOW_DIMENSIONAL = (
    ("mixture", 2, F64),
    ("outlier", 3, F64),
    ("baskets", 5000, F64),
    ("sheet", 8, F32),
    ("ordered", 3, F32),
    ("rounded", 4, F64),
    ("uniform", 4, F32),
)
"""For algorithms that search neighbors, which are too slow on a million high-dimensional rows."""

ALL_ROWS = 100, 1000, 100_000, 1_000_000
LINEAR_ROWS = ALL_ROWS[:-1]
QUADRATIC_ROWS = 100, 1000, 10_000

TRAINING_ROWS = 500
"""The approximate training set size when only prediction is timed, to bound a baseline's fit."""

SPARSE_OPTIONS: dict[str, Any] = {"max_sparse_rows": 10_000}
TIE_TOLERANCE = 0.05  # tie-breaking differs between libraries
DENSE_LOW_DIMENSIONAL = [kind for kind in LOW_DIMENSIONAL if kind[0] != "baskets"]
DENSE_HIGH_DIMENSIONAL = [kind for kind in HIGH_DIMENSIONAL if kind[0] != "baskets"]


@dataclass(frozen=True)
class SweepCase(Case):
    """A case whose `radius` is derived from its input."""

    neighbor_count: float = 0  # median count within `radius`; below 1, a fraction of the rows

    def resolve_radius(self, inputs: Inputs) -> Self:
        if not self.neighbor_count:
            return self
        rank = int(
            self.neighbor_count * self.n_samples if self.neighbor_count < 1 else self.neighbor_count
        )
        distances = compute_reference_distances(
            inputs.X[:: self.n_samples // 8][:8], inputs.X, self.metric
        )
        radii = np.partition(distances, rank)[:, rank]
        # The factor prevents ties between the radius and a pairwise distance.
        return replace(
            self, radius=1.0123 * (float(np.median(radii)) or distances[distances > 0].min())
        )


class Library:
    """Exposes the names of a library's `cluster` and `metrics` modules as attributes."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Library, (self.name,)  # the default would call `__getattr__` before `name` is set

    def __getattr__(self, attribute: str) -> Any:
        for part in "cluster", "metrics", "metrics.cluster":
            if hasattr(module := importlib.import_module(f"{self.name}.{part}"), attribute):
                return getattr(module, attribute)
        raise AttributeError(attribute)


def make_implementations(
    prepare: Callable[[Any, Any, Inputs], Call], *other_libraries: str
) -> list[Implementation]:
    """Bind `prepare` to gpucluster, scikit-learn and each of `other_libraries`."""
    names = "gpucluster", "sklearn", *other_libraries
    return [Implementation(name, partial(prepare, Library(name)), name) for name in names]


def make_suite(
    name: str,
    implementations: Sequence[Implementation],
    verify: Callable[[Any, Inputs, Output], float],
    datasets: Sequence[DatasetSpec] = HIGH_DIMENSIONAL,
    row_counts: Sequence[int] = ALL_ROWS,
    *,
    max_sparse_rows: int = 100_000,
    is_expensive: bool = False,
    cost_tolerance: float | None = 1e-3,
    **settings: Any,
) -> Suite:
    """Make a case per dataset and size. With `is_expensive`, the largest size uses two datasets."""
    cases = [
        SweepCase(dataset, n_samples, n_features, dtype=dtype, **{"k": 16, **settings})
        for n_samples in row_counts
        for dataset, n_features, dtype in (
            datasets[:2] if is_expensive and n_samples == row_counts[-1] else datasets
        )
        if dataset != "baskets" or n_samples <= max_sparse_rows
    ]
    if (
        any(dataset == "baskets" for dataset, *_ in datasets)
        and 0 < max_sparse_rows not in row_counts
    ):
        cases += [
            replace(case, n_samples=max_sparse_rows) for case in cases if case.dataset == "baskets"
        ][:1]
    return Suite(name, name, cases, implementations, verify, cost_tolerance)
