"""`ScorePrimitives` on NumPy arrays (protocols/scores.py)."""

from ..primitives.labels import count_label_pairs
from .cluster_distances import accumulate_cluster_distances, reduce_distances_by_cluster

__all__ = ["accumulate_cluster_distances", "count_label_pairs", "reduce_distances_by_cluster"]
