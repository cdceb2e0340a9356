"""CPU benchmarks of k-means."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.cpu.common import import_callable, pair_with_sklearn, replace_in_cases
from benchmarks.harness.checks import verify_kmeans_fits, verify_seeding
from benchmarks.harness.model import (
    F64,
    Call,
    Case,
    Implementation,
    Inputs,
    Output,
    SkipCase,
    Suite,
)

LLOYD_STEPS = 20
_MAX_ELKAN_BOUNDS = 2**29


def _collect_fits(models: list[Any]) -> Output:
    return {"fits": [(model.cluster_centers_, model.labels_) for model in models]}


def prepare_lloyd(library: str, case: Case, inputs: Inputs, **options: Any) -> Call:
    if options.get("algorithm") == "elkan" and case.n_samples * case.k > _MAX_ELKAN_BOUNDS:
        raise SkipCase("n x k bounds")
    options = {
        "init": inputs.initial_centers,
        "n_init": 1,
        "max_iter": LLOYD_STEPS,
        "tol": 0,
        **options,
    }
    factory = import_callable(library, "cluster.KMeans", case)
    return lambda: _collect_fits([factory(case.k, **options).fit(inputs.X)])


def prepare_faiss_lloyd(case: Case, inputs: Inputs) -> Call:
    import faiss

    def run_once() -> Output:
        X, initial_centers = (np.asarray(rows, np.float32) for rows in inputs)
        no_subsampling = {"min_points_per_centroid": 1, "max_points_per_centroid": case.n_samples}
        model = faiss.Kmeans(case.n_features, case.k, niter=LLOYD_STEPS, **no_subsampling)
        model.train(X, init_centroids=initial_centers)
        return {"fits": [(model.centroids, model.assign(X)[1])]}

    return run_once


def prepare_lloyd_step(metric: str | None, case: Case, inputs: Inputs) -> Call:
    """Time the mean Lloyd step under `metric`, or under `case.metric` if that is `None`."""
    from gpucluster import KMeans

    options = {"max_iter": LLOYD_STEPS, "tol": 0, "metric": metric or case.metric, "device": "cpu"}

    def run_once() -> Output:
        start_time = time.perf_counter()
        model = KMeans(case.k, init=inputs.initial_centers, **options).fit(inputs.X)
        seconds = (time.perf_counter() - start_time) / model.n_iter_
        return {**_collect_fits([model]), "seconds": seconds, "metric": model.metric}

    return run_once


def _average_over_seeds(
    case: Case, run: Callable[[int], Any], to_output: Callable[[list[Any]], Output]
) -> Call:
    def run_once() -> Output:
        start_time = time.perf_counter()
        results = [run(seed) for seed in range(case.n_seeds)]
        return {**to_output(results), "seconds": (time.perf_counter() - start_time) / case.n_seeds}

    return run_once


def prepare_default_fit(
    library: str, case: Case, inputs: Inputs, estimator: str = "KMeans"
) -> Call:
    factory = import_callable(library, f"cluster.{estimator}", case)
    return _average_over_seeds(
        case, lambda seed: factory(case.k, random_state=seed).fit(inputs.X), _collect_fits
    )


def prepare_seeding(library: str, case: Case, inputs: Inputs) -> Call:
    if library == "sklearn" and case.n_samples * case.k > 2**30:
        raise SkipCase("a pass per center")
    kmeans_plusplus = import_callable(library, "cluster.kmeans_plusplus", case)
    return _average_over_seeds(
        case,
        lambda seed: kmeans_plusplus(inputs.X, case.k, random_state=seed)[1],
        lambda rows: {"rows": rows},
    )


_LLOYD_IMPLEMENTATIONS = [
    *pair_with_sklearn(prepare_lloyd),
    Implementation("elkan", partial(prepare_lloyd, "sklearn", algorithm="elkan"), "sklearn"),
    Implementation("intelex", partial(prepare_lloyd, "sklearnex"), "sklearnex"),
    Implementation("faiss", prepare_faiss_lloyd, "faiss"),
]
_STEP_IMPLEMENTATIONS = [
    Implementation("gpucluster", partial(prepare_lloyd_step, None)),
    Implementation("euclidean", partial(prepare_lloyd_step, "euclidean")),
]


def _verify_step(case: Case, inputs: Inputs, to_output: Output) -> float:
    return verify_kmeans_fits(replace(case, metric=to_output["metric"]), inputs, to_output)


_LLOYD_CASES = [
    Case("photo", 500_000, 3, 8),
    Case("photo", 500_000, 3, 64, F64),
    Case("photo", 200_000, 27, 256),
    Case("photo", 100_000, 192, 64),
    Case("photo", 30_000, 192, 1024),
    Case("photo", 30_000, 784, 10, F64),
    Case("photo", 30_000, 784, 128),
    Case("photo", 65_536, 12, 16_384),
    Case("uniform", 1_000_000, 2, 8, F64),
    Case("uniform", 100_000, 2, 1024),
    Case("uniform", 200_000, 16, 64),
    Case("uniform", 200_000, 32, 8),
    Case("uniform", 50_000, 128, 256),
    Case("blobs", 200_000, 64, 100),
    Case("skewed", 300_000, 8, 32, F64),
    Case("skewed", 100_000, 50, 128),
    Case("duplicates", 300_000, 10, 64),
    Case("birch1", 100_000, 2, 100, F64),
    Case("crime", 86_309, 2, 256, F64),
    Case("lidar", 518_862, 3, 64, F64),
    Case("shuttle", 58_000, 9, 8, F64),
    Case("letter", 20_000, 16, 26),
]
_FIT_CASES = [
    Case("photo", 500_000, 3, 16, n_seeds=8),
    Case("photo", 100_000, 27, 64, F64, n_seeds=4),
    Case("photo", 60_000, 784, 10, n_seeds=3),
    Case("photo", 60_000, 48, 256, n_seeds=3),
    Case("uniform", 1_000_000, 2, 8, F64, n_seeds=4),
    Case("uniform", 60_000, 16, 32, n_seeds=3),
    Case("blobs", 200_000, 32, 100, n_seeds=4),
    Case("skewed", 200_000, 8, 64, F64, n_seeds=4),
    Case("duplicates", 200_000, 10, 64, n_seeds=6),
    Case("birch1", 100_000, 2, 100, F64, n_seeds=10),
    Case("lidar", 518_862, 3, 32, F64, n_seeds=4),
]
_MINIBATCH_CASES = [
    Case("photo", 500_000, 3, 64, F64),
    Case("photo", 200_000, 27, 256, F64),
    Case("photo", 60_000, 192, 100),
    Case("uniform", 1_000_000, 16, 8),
    Case("blobs", 200_000, 32, 100, F64),
    Case("skewed", 200_000, 8, 64, F64),
    Case("topics", 30_000, 50_000, 20, F64),
]
_STEP_CASES = [
    Case("photo", 500_000, 3, 64),
    Case("photo", 100_000, 27, 256),
    Case("photo", 50_000, 192, 64),
    Case("uniform", 200_000, 16, 64, F64),
    Case("blobs", 100_000, 64, 100),
]
_SMALL_CASES = [
    Case("uniform", 1000, 2, 8, F64),
    Case("blobs", 1000, 20, 3, F64),
    Case("photo", 1000, 192, 32),
]


SUITES = [
    Suite(
        "lloyd",
        f"{LLOYD_STEPS} Lloyd steps from the same start",
        replace_in_cases(_LLOYD_CASES, target_speedup=2),
        _LLOYD_IMPLEMENTATIONS,
        verify_kmeans_fits,
        cost_tolerance=0.01,
        target_mean_speedup=4,
        limits_memory=True,
    ),
    Suite(
        "fit",
        "Default KMeans(k).fit, mean over seeds",
        replace_in_cases(_FIT_CASES, target_speedup=10),
        pair_with_sklearn(prepare_default_fit),
        verify_kmeans_fits,
        cost_tolerance=0.1,
        max_cost_ratio=1.005,
    ),
    Suite(
        "minibatch",
        "Default MiniBatchKMeans(k).fit, mean over seeds",
        replace_in_cases(_MINIBATCH_CASES, target_speedup=5, n_seeds=6),
        pair_with_sklearn(prepare_default_fit, estimator="MiniBatchKMeans"),
        verify_kmeans_fits,
        cost_tolerance=0.1,
        max_cost_ratio=1.005,
    ),
    Suite(
        "sparse",
        "Default KMeans(k).fit on tf-idf",
        [
            Case("topics", 20_000, 30_000, 20, F64, n_seeds=2, target_speedup=2),
            Case("topics", 10_000, 10_000, 100, n_seeds=2, target_speedup=2),
            Case("news", 2225, 29_421, 5, F64, n_seeds=4, target_speedup=2),
        ],
        pair_with_sklearn(prepare_default_fit),
        verify_kmeans_fits,
        cost_tolerance=0.02,
    ),
    Suite(
        "metrics",
        "A Manhattan or cosine step against the Euclidean step",
        replace_in_cases(_STEP_CASES, metric="manhattan", target_speedup=1 / 4)
        + replace_in_cases(_STEP_CASES, metric="cosine", target_speedup=1 / 1.2),
        _STEP_IMPLEMENTATIONS,
        _verify_step,
        cost_tolerance=None,
    ),
    Suite(
        "small",
        "Default KMeans(k).fit on 1,000 rows",
        replace_in_cases(_SMALL_CASES, target_speedup=1, n_seeds=20),
        pair_with_sklearn(prepare_default_fit),
        verify_kmeans_fits,
        cost_tolerance=0.02,
    ),
    Suite(
        "seeding",
        "kmeans_plusplus",
        [
            Case("photo", 50_000, 27, 256, F64),
            Case("photo", 200_000, 27, 1024),
            Case("photo", 500_000, 27, 65_536),
        ],
        pair_with_sklearn(prepare_seeding),
        verify_seeding,
        cost_tolerance=0.2,
    ),
    Suite(
        "memory",
        "Default KMeans(k).fit on large inputs",
        [
            Case("photo", 10_000_000, 3, 256),
            Case("blobs", 2_000_000, 32, 256),
            Case("skewed", 1_000_000, 8, 64, F64, metric="manhattan"),
            Case("topics", 200_000, 30_000, 20),
            Case("topics", 20_000, 10_000, 100, F64),
        ],
        pair_with_sklearn(prepare_default_fit)[:1],
        verify_kmeans_fits,
        limits_memory=True,
    ),
]
