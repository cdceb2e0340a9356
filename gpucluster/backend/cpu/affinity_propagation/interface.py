"""`AffinityPropagationPrimitives` on NumPy arrays (protocols/affinity_propagation.py)."""

from .messages import SparseMessageState as create_message_state
from .sums import sum_cluster_similarities

__all__ = ["create_message_state", "sum_cluster_similarities"]
