"""`NeighborPrimitives` on NumPy arrays (protocols/neighbors.py)."""

from ...points import Points
from .tree import CpuKdTree

__all__ = ["build_tree"]


def build_tree(X: Points) -> CpuKdTree:
    return CpuKdTree(X)
