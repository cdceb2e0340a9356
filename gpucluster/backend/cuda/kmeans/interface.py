"""`KMeansPrimitives` on CuPy arrays (protocols/kmeans.py)."""

from ..primitives.reductions import compute_moments
from .cluster_sums import compute_cluster_means, update_cluster_sums
from .initialization import (
    compute_cost_histogram,
    draw_importance_sample,
    run_kmeans_plusplus_rounds,
)
from .lloyd import run_lloyd_steps
from .medians import compute_cluster_medians

__all__ = [
    "compute_cluster_means",
    "compute_cluster_medians",
    "compute_cost_histogram",
    "compute_moments",
    "draw_importance_sample",
    "run_kmeans_plusplus_rounds",
    "run_lloyd_steps",
    "update_cluster_sums",
]
