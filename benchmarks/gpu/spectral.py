"""GPU benchmarks of spectral clustering."""

from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks.cpu.spectral import GRAPH, RBF, prepare_spectral, verify_normalized_cut
from benchmarks.gpu.common import load_cupy, measure_seconds_per_byte, time_synchronized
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

_PRODUCT_COUNT = 10  # launched without synchronization, as in the solver


def _make_operands(case: Case, inputs: Inputs) -> tuple[Any, Any, Any]:
    """Return the backend, the neighbor graph in the solver's row order, and `k` dense columns."""
    cupy = load_cupy()
    from gpucluster.algorithms.spectral.affinities import build_knn_affinity, remove_diagonal
    from gpucluster.algorithms.spectral.laplacians import SparseLaplacian
    from gpucluster.backend import get_backend

    backend = get_backend("cuda")
    rng = np.random.default_rng(0)
    graph = remove_diagonal(cupy, build_knn_affinity(backend, cupy.asarray(inputs.X), 10, False))
    laplacian = SparseLaplacian(backend, graph, rng)
    links = laplacian.build_multigrid(laplacian.compute_diagonal_shift(0.0)).adjacency
    return backend, links, cupy.asarray(rng.random((case.n_samples, case.k)))


def prepare_sparse_product(case: Case, inputs: Inputs) -> Call:
    backend, links, block = _make_operands(case, inputs)

    def run_algorithm() -> Any:
        for _ in range(_PRODUCT_COUNT):
            result = backend.spectral.multiply_sparse(links, block, 1.0)
        return result

    def run_once() -> Output:
        seconds, result = time_synchronized(run_algorithm)
        return {"seconds": seconds / _PRODUCT_COUNT, "product": (links, block, result)}

    return run_once


def prepare_bandwidth_limit(case: Case, inputs: Inputs) -> Call:
    """Estimate the time to read both operands and write the result once, at copy bandwidth."""
    _, links, block = _make_operands(case, inputs)
    byte_count = links.data.nbytes + links.indices.nbytes + links.indptr.nbytes + 2 * block.nbytes
    return lambda: {"seconds": byte_count * measure_seconds_per_byte(case)}


def _verify_product(case: Case, inputs: Inputs, output: Output) -> float:
    if "product" in output:
        links, block, result = output["product"]
        matrix = sparse.csr_matrix((links.data.get(), links.indices.get(), links.indptr.get()))
        if not np.allclose(result.get(), matrix @ block.get(), rtol=1e-12, atol=0):
            raise InvalidOutputError("the product differs from SciPy's")
    return 0.0


def prepare_gpu_spectral(case: Case, inputs: Inputs) -> Call:
    load_cupy()
    return prepare_spectral("gpucluster", case, inputs, device="cuda")


SUITES = [
    Suite(
        "sparse-product",
        "A neighbor graph times k vectors, against copy bandwidth",
        [
            Case("uniform", 2_000_000, 2, 8, F64, GRAPH, target_speedup=0.7),
            Case("uniform", 1_000_000, 3, 16, F64, GRAPH, target_speedup=0.7),
            Case("blobs", 1_000_000, 8, 16, F64, GRAPH, target_speedup=0.7),
        ],
        [
            Implementation("gpucluster", prepare_sparse_product),
            Implementation("limit", prepare_bandwidth_limit),
        ],
        _verify_product,
        cost_tolerance=None,
    ),
    Suite(
        "spectral",
        "SpectralClustering from NumPy, against gpucluster on this machine's CPU",
        [Case("uniform", 500_000, 3, 8, F64, GRAPH), Case("blobs", 50_000, 8, 8, F64, RBF)],
        [
            Implementation("gpucluster", prepare_gpu_spectral),
            Implementation("on the CPU", partial(prepare_spectral, "gpucluster", device="cpu")),
        ],
        verify_normalized_cut,
        cost_tolerance=0.03,
    ),
]
