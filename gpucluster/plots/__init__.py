"""Plots of clusterings and their scores. Each function accepts `ax=` and returns its Axes."""

from ._contingency import plot_contingency
from ._dendrogram import plot_dendrogram
from ._k_distances import plot_k_distances
from ._scores import plot_scores
from ._silhouette import plot_silhouette
from .scatter import plot_clusters

__all__ = [
    "plot_clusters",
    "plot_contingency",
    "plot_dendrogram",
    "plot_k_distances",
    "plot_scores",
    "plot_silhouette",
]
