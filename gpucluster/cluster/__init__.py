"""Clustering estimators and functions, with scikit-learn's names."""

from ..state.migration import register_old_classes as _register_old_classes
from ._affinity_propagation import AffinityPropagation, affinity_propagation
from ._agglomerative import AgglomerativeClustering
from ._birch import Birch
from ._dbscan import DBSCAN, dbscan
from ._feature_agglomeration import FeatureAgglomeration
from ._hdbscan import HDBSCAN
from ._kmeans import KMeans, k_means
from ._kmeans_plusplus import kmeans_plusplus
from ._linkage import linkage, linkage_tree, ward_tree
from ._mean_shift import MeanShift, estimate_bandwidth, get_bin_seeds, mean_shift
from ._minibatch_kmeans import MiniBatchKMeans
from ._spectral import SpectralClustering, spectral_clustering

__all__ = [
    "DBSCAN",
    "HDBSCAN",
    "AffinityPropagation",
    "AgglomerativeClustering",
    "Birch",
    "FeatureAgglomeration",
    "KMeans",
    "MeanShift",
    "MiniBatchKMeans",
    "SpectralClustering",
    "affinity_propagation",
    "dbscan",
    "estimate_bandwidth",
    "get_bin_seeds",
    "k_means",
    "kmeans_plusplus",
    "linkage",
    "linkage_tree",
    "mean_shift",
    "spectral_clustering",
    "ward_tree",
]

_register_old_classes()
