"""`SpectralPrimitives` on CuPy arrays (protocols/spectral.py)."""

from .graphs import coo_to_csr, find_max_rank_neighbors
from .matmul import compute_gram_matrix, multiply_blocks, multiply_sparse
from .rbf import multiply_rbf_kernel

__all__ = [
    "compute_gram_matrix",
    "coo_to_csr",
    "find_max_rank_neighbors",
    "multiply_blocks",
    "multiply_rbf_kernel",
    "multiply_sparse",
]
