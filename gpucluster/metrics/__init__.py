"""Distances and scores, with scikit-learn's names."""

from .pairwise import pairwise_distances, pairwise_distances_argmin, pairwise_distances_argmin_min

__all__ = ["pairwise_distances", "pairwise_distances_argmin", "pairwise_distances_argmin_min"]
