"""`NeighborPrimitives` on CuPy arrays (protocols/neighbors.py)."""

from ...points import Points
from .tree import Tree

__all__ = ["build_tree"]


def build_tree(X: Points) -> Tree:
    return Tree(X)
