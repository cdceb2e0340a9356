"""GPU benchmarks of distances and nearest centers."""

from dataclasses import replace

from benchmarks.gpu.common import (
    HARDWARE_LIMIT,
    compute_cupy_distances,
    compute_expanded_squares,
    load_cupy,
    time_query,
    verify_unless_limit,
)
from benchmarks.harness.checks import verify_query
from benchmarks.harness.model import Call, Case, Implementation, Inputs, Suite


def prepare_query(case: Case, inputs: Inputs) -> Call:
    X, Y = map(load_cupy().asarray, inputs)
    from gpucluster import metrics

    return time_query(lambda: getattr(metrics, case.call)(X, Y, device="cuda"), is_profiled=True)


def prepare_cupy_query(case: Case, inputs: Inputs) -> Call:
    cupy = load_cupy()
    X, Y = map(cupy.asarray, inputs)
    if case.call == "pairwise_distances_argmin":
        return time_query(lambda: compute_expanded_squares(X, Y).argmin(axis=1))
    return time_query(lambda: compute_cupy_distances(cupy, X, Y))


_QUERY_CASES = [
    Case("uniform", 1_000_000, 3, 256, call="pairwise_distances_argmin"),
    Case("blobs", 500_000, 128, 1024, call="pairwise_distances_argmin"),
    Case("uniform", 20_000, 3, 4096, call="pairwise_distances"),
    Case("blobs", 20_000, 128, 4096, call="pairwise_distances"),
]
_GPUCLUSTER_QUERY = Implementation("gpucluster", prepare_query)


SUITES = [
    Suite(
        "distances",
        "Nearest rows and stored distances, on the GPU",
        [replace(case, target_speedup=2) for case in _QUERY_CASES],
        [_GPUCLUSTER_QUERY, Implementation("CuPy", prepare_cupy_query)],
        verify_query,
        cost_tolerance=0.01,
    ),
    Suite(
        "distances-limit",
        "Distances against the hardware limit",
        _QUERY_CASES,
        [_GPUCLUSTER_QUERY, HARDWARE_LIMIT],
        verify_unless_limit,
        cost_tolerance=None,
    ),
]
