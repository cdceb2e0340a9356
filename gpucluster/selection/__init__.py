"""Choosing the number of clusters."""

from ._choose_k import choose_k
from ._result import KChoice

__all__ = ["KChoice", "choose_k"]
