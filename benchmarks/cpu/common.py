"""Helpers shared by the CPU benchmarks."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.harness.model import Call, Case, Implementation


def import_callable(library: str, path: str, case: Case) -> Any:
    """Import `path`, such as "cluster.KMeans". For gpucluster, bind `device` and `metric`."""
    module, name = path.split(".")
    target = getattr(importlib.import_module(f"{library}.{module}"), name)
    return partial(target, device="cpu", metric=case.metric) if library == "gpucluster" else target


def pair_with_sklearn(prepare: Callable[..., Call], **options: Any) -> list[Implementation]:
    libraries = "gpucluster", "sklearn"
    return [Implementation(name, partial(prepare, name, **options), name) for name in libraries]


def make_radius_cases(*specs: tuple[Any, ...], k: int = 10, **fields: Any) -> list[Case]:
    """Make one case per radius from each `(dataset, n_samples, n_features, dtype, *radii)`."""
    return [
        Case(
            dataset,
            n_samples,
            n_features,
            k,
            dtype,
            radius=radius,
            baseline_warm_up_rows=300,
            **fields,
        )
        for dataset, n_samples, n_features, dtype, *radii in specs
        for radius in radii or [None]
    ]


def pair_with_intelex(prepare: Any) -> list[Implementation]:
    intelex = Implementation("intelex", partial(prepare, "sklearnex"), "sklearnex")
    return [*pair_with_sklearn(prepare), intelex]


def replace_in_cases(cases: list[Case], **fields: Any) -> list[Case]:
    return [replace(case, **fields) for case in cases]
