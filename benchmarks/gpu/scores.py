"""GPU benchmarks of clustering scores."""

from functools import partial

import numpy as np

from benchmarks.cpu.scores import make_cluster_labels, make_score_arguments, prepare_score
from benchmarks.gpu.common import MAX_BLOCK_ELEMENTS, compute_cupy_distances, load_cupy, time_query
from benchmarks.harness.checks import verify_scalar
from benchmarks.harness.model import Call, Case, Implementation, Inputs, SkipCase, Suite


def prepare_gpu_score(case: Case, inputs: Inputs) -> Call:
    arguments, options = make_score_arguments(case, inputs)
    arguments = tuple(map(load_cupy().asarray, arguments))
    from gpucluster import metrics

    function = getattr(metrics, case.call)
    return time_query(lambda: function(*arguments, device="cuda", **options), is_profiled=True)


def prepare_cupy_silhouette(case: Case, inputs: Inputs) -> Call:
    """Multiply blocks of expanded-square distances by a one-hot membership matrix."""
    if case.n_samples > 200_000:
        raise SkipCase("too slow")
    cupy = load_cupy()
    labels = make_cluster_labels(case, inputs)
    membership = (labels[:, None] == np.unique(labels)).astype(inputs.X.dtype)
    X = cupy.asarray(inputs.X)
    membership = cupy.asarray(membership)

    def run_algorithm() -> float:
        sizes = membership.sum(axis=0)
        total = 0.0
        rows = max(1, MAX_BLOCK_ELEMENTS // case.n_samples)
        for offset in range(0, case.n_samples, rows):
            block_membership = membership[offset : offset + rows]
            sums = compute_cupy_distances(cupy, X[offset : offset + rows], X) @ membership
            other_counts = (block_membership * sizes).sum(axis=1) - 1
            a = (sums * block_membership).sum(axis=1) / cupy.maximum(other_counts, 1)
            b = cupy.where(block_membership > 0, np.inf, sums / sizes).min(axis=1)
            total = total + ((b - a) / cupy.maximum(a, b) * (other_counts > 0)).sum()
        return float(total) / case.n_samples

    return time_query(run_algorithm)


SUITES = [
    Suite(
        "silhouette",
        "Silhouette, on the GPU",
        [
            Case("blobs", 1_000_000, 32, 100, call="silhouette_score", max_seconds=1),
            Case("blobs", 150_000, 32, 100, call="silhouette_score", target_speedup=2),
            Case("uniform", 150_000, 3, 16, call="silhouette_score", target_speedup=2),
            Case("photo", 30_000, 768, 10, call="silhouette_score", target_speedup=2),
            Case("embeddings", 50_000, 384, 100, call="silhouette_score", target_speedup=2),
            Case("retina", 1_000_000, 3, 16, call="silhouette_score"),
        ],
        [
            Implementation("gpucluster", prepare_gpu_score),
            Implementation("CuPy", prepare_cupy_silhouette),
        ],
        verify_scalar,
        cost_tolerance=1e-3,
    ),
    Suite(
        "scores",
        "Other scores on the GPU, against gpucluster on this machine's CPU",
        [
            Case("blobs", 1_000_000, 32, 100, call="calinski_harabasz_score"),
            Case("blobs", 1_000_000, 32, 100, call="davies_bouldin_score"),
            Case("uniform", 10_000_000, 2, 100, call="adjusted_rand_score"),
        ],
        [
            Implementation("gpucluster", prepare_gpu_score),
            Implementation("on the CPU", partial(prepare_score, "gpucluster")),
        ],
        verify_scalar,
        cost_tolerance=1e-9,
    ),
]
