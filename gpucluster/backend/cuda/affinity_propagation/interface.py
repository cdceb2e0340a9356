"""`AffinityPropagationPrimitives` on CuPy arrays (protocols/affinity_propagation.py)."""

from .messages import DenseMessages as create_message_state
from .messages import sum_cluster_similarities

__all__ = ["create_message_state", "sum_cluster_similarities"]
