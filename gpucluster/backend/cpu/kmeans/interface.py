"""`KMeansPrimitives` on NumPy arrays (protocols/kmeans.py)."""

import numpy as np

from ...jit.threads import ParallelFor
from ...points import Points
from ...protocols.fixed_point import FixedPointSums
from ...protocols.kmeans import N_EXPONENTS, SamplingRates
from ..distance.exact_distance import get_row_view
from ..primitives import reductions
from ..primitives.reductions import replace_none_with_empty
from . import cluster_sums
from .initialization import run_kmeans_plusplus_rounds
from .medians import compute_cluster_medians

__all__ = [
    "compute_cluster_means",
    "compute_cluster_medians",
    "compute_cost_histogram",
    "compute_moments",
    "draw_importance_sample",
    "run_kmeans_plusplus_rounds",
    "update_cluster_sums",
]


def compute_moments(X: Points, origin: np.ndarray) -> tuple[np.ndarray, float]:
    rows = get_row_view(X, X.scale)
    padded_origin = np.zeros(X.n_features + 8)
    padded_origin[: X.n_features] = origin
    # The chunk size is fixed, so that the sums do not depend on the thread count.
    chunk_size = max(1024, 2**18 // (X.n_features + 8))
    totals = np.zeros((-(-X.n_samples // chunk_size), X.n_features + 16))
    parallel_for = ParallelFor(len(totals), min(chunk_size, X.n_samples) * (1 + 0.2 * X.n_features))
    parallel_for.run_kernel(reductions.accumulate_moments, rows, padded_origin, chunk_size, totals)
    totals = np.add.reduce(totals)
    return totals[: X.n_features], float(totals[-1])


def update_cluster_sums(
    X: Points,
    weights: np.ndarray | None,
    labels: np.ndarray,
    summed_labels: np.ndarray,
    sums: FixedPointSums,
) -> None:
    cluster_sums.update_cluster_sums(
        X, replace_none_with_empty(weights), labels, summed_labels, sums
    )


def compute_cluster_means(
    X: Points,
    sums: FixedPointSums,
    centers: np.ndarray,
    iteration_stats: np.ndarray,
    prior_weights: np.ndarray | None,
) -> np.ndarray:
    prior_weights = replace_none_with_empty(prior_weights)
    return cluster_sums.compute_cluster_means(X, sums, centers, iteration_stats, prior_weights)


def compute_cost_histogram(
    costs: np.ndarray, weights: np.ndarray | None, labels: np.ndarray, n_clusters: int
) -> np.ndarray:
    parallel_for = ParallelFor(len(costs), 1.5)
    counts = np.zeros((parallel_for.n_threads, N_EXPONENTS + n_clusters), np.int64)
    weights = replace_none_with_empty(weights)
    parallel_for.run_kernel(reductions.accumulate_cost_histogram, costs, weights, labels, counts)
    return np.add.reduce(counts)


def draw_importance_sample(
    costs: np.ndarray, weights: np.ndarray | None, labels: np.ndarray, rates: SamplingRates
) -> tuple[np.ndarray, np.ndarray]:
    parallel_for = ParallelFor(len(costs), 1.5)
    chunk_size = parallel_for.chunk_size
    # Each chunk writes from its own start offset, so most pages of the outputs are never touched.
    rows = np.empty(len(costs), np.int64)
    drawn_weights = np.empty(len(costs))
    ends = np.empty(-(-len(costs) // chunk_size), np.int64)
    inputs = costs, replace_none_with_empty(weights), labels, rates, chunk_size
    parallel_for.run_kernel(reductions.draw_sample_rows, *inputs, ends, rows, drawn_weights)
    slices = [slice(i * chunk_size, end) for i, end in enumerate(ends.tolist())]
    return (
        np.concatenate([rows[part] for part in slices]),
        np.concatenate([drawn_weights[part] for part in slices]),
    )
