"""CPU benchmarks of nearest-neighbor search."""

import importlib

from benchmarks.cpu.common import make_radius_cases, pair_with_intelex
from benchmarks.harness.checks import verify_scalar
from benchmarks.harness.model import F32, F64, Call, Case, Inputs, Suite


def prepare_kneighbors(library: str, case: Case, inputs: Inputs) -> Call:
    """Query a perturbed tenth of the rows against all rows. `case.k` is the neighbor count."""
    X = inputs.X
    queries = X[::10] + 0.01 * (X[::10] - X[::-10])
    if library == "gpucluster":
        from gpucluster import kneighbors

        return lambda: {"value": kneighbors(queries, X, case.k, device="cpu")[0].sum(dtype=float)}
    search = importlib.import_module(f"{library}.neighbors").NearestNeighbors
    model = search(n_neighbors=case.k, n_jobs=-1)
    return lambda: {"value": model.fit(X).kneighbors(queries)[0].sum(dtype=float)}


SUITES = [
    Suite(
        "kneighbors",
        "The k nearest rows, for a tenth as many queries",
        make_radius_cases(
            ("uniform", 1_000_000, 3, F64),
            ("skewed", 200_000, 8, F32),
            ("photo", 100_000, 48, F32),
            ("uniform", 30_000, 128, F32),
            ("photo", 20_000, 784, F32),
            ("blobs", 1000, 4, F64),
        ),
        pair_with_intelex(prepare_kneighbors),
        verify_scalar,
    ),
]
