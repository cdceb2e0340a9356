"""CPU benchmarks of distances and nearest centers."""

from benchmarks.cpu.common import import_callable, pair_with_sklearn, replace_in_cases
from benchmarks.harness.checks import verify_query
from benchmarks.harness.model import F64, Call, Case, Inputs, Suite


def prepare_query(library: str, case: Case, inputs: Inputs) -> Call:
    """Call a `KMeans` method or a `metrics` function on `X` against `initial_centers`."""
    if case.call.startswith("pairwise"):
        function = import_callable(library, f"metrics.{case.call}", case)
        return lambda: {"value": function(inputs.X, inputs.initial_centers, metric=case.metric)}
    model = import_callable(library, "cluster.KMeans", case)(
        case.k, init=inputs.initial_centers, max_iter=1
    )
    model.fit(inputs.initial_centers).cluster_centers_ = inputs.initial_centers
    return lambda: {"value": getattr(model, case.call)(inputs.X)}


_ARGMIN_CASES = [
    Case("photo", 500_000, 3, 64, call="predict"),
    Case("photo", 200_000, 27, 256, F64, "predict"),
    Case("photo", 30_000, 784, 10, call="predict"),
    Case("photo", 30_000, 784, 256, call="predict"),
    Case("uniform", 1_000_000, 2, 8, F64, "predict"),
    Case("uniform", 100_000, 128, 1024, call="predict"),
    Case("duplicates", 300_000, 10, 64, call="predict"),
    Case("skewed", 300_000, 32, 32, call="score"),
    Case("blobs", 200_000, 64, 100, call="pairwise_distances_argmin"),
    Case("photo", 100_000, 48, 500, F64, "pairwise_distances_argmin_min"),
    Case("topics", 20_000, 30_000, 20, F64, "predict"),
]
_PAIRWISE_CASES = [
    Case("uniform", 10_000, 2, 4000, F64, target_speedup=2),
    Case("photo", 10_000, 27, 4000, target_speedup=2),
    Case("skewed", 10_000, 32, 4000, F64, target_speedup=2),
    Case("blobs", 10_000, 128, 2000, target_speedup=2),
    Case(
        "photo", 4000, 784, 2000, target_speedup=1
    ),  # at 784 features scikit-learn runs at peak BLAS throughput
    Case("uniform", 4000, 784, 2000, F64, target_speedup=1),
    Case("blobs", 10_000, 64, 2000, metric="cosine", target_speedup=2),
    Case("photo", 4000, 48, 2000, metric="manhattan", target_speedup=2),
]


SUITES = [
    Suite(
        "predict",
        "Nearest centers",
        replace_in_cases(_ARGMIN_CASES, target_speedup=2),
        pair_with_sklearn(prepare_query),
        verify_query,
        cost_tolerance=1e-3,
    ),
    Suite(
        "distances",
        "Stored n x k distances",
        [
            *replace_in_cases(_PAIRWISE_CASES, call="pairwise_distances"),
            Case("photo", 200_000, 27, 8, call="transform", target_speedup=2),
            Case("blobs", 100_000, 64, 100, F64, "transform", target_speedup=2),
        ],
        pair_with_sklearn(prepare_query),
        verify_query,
    ),
]
