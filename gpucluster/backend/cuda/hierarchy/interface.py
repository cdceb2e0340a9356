"""`HierarchyPrimitives` on CuPy arrays (protocols/hierarchy.py)."""

from .knn_linkage import find_nearest_clusters_from_knn
from .linkage_matrix import accumulate_linkage_matrix
from .nn_chain import run_nn_chain
from .reciprocal import merge_reciprocal_neighbors
from .ward import CudaWardLinkage as create_ward_linkage

__all__ = [
    "accumulate_linkage_matrix",
    "create_ward_linkage",
    "find_nearest_clusters_from_knn",
    "merge_reciprocal_neighbors",
    "run_nn_chain",
]
