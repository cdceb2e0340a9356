"""A dendrogram in the formats of scikit-learn and SciPy. Nodes are the rows, then the merges."""

from typing import NamedTuple, Self

import numpy as np

from ..cpu.distance.exact_distance import make_read_only
from ..jit.decorators import jit_inline, jit_kernel
from .dendrogram import Dendrogram, build_dendrogram

LOWER_NODE, LOWER_ROW, NEARER_ROW_0 = range(3)
"""Which child of a merge scikit-learn lists first. Only the label numbering depends on it.

In single linkage it is the child that contains the edge's lower row, or the one that Prim's
algorithm reaches first from row 0.
"""


class MergeTree(NamedTuple):
    nodes: Dendrogram
    children: np.ndarray  # (n - 1, 2) intp, the lower node first
    ends: tuple[np.ndarray, np.ndarray] | None  # each merge's edge; `None` for `LOWER_NODE`
    leading_side: int

    @classmethod
    def from_merges(
        cls, first: np.ndarray, second: np.ndarray, heights: np.ndarray, leading_side: int
    ) -> Self:
        """Build from the merges in order, with each cluster identified by one of its rows."""
        children = np.empty((len(heights), 2), np.intp)
        nodes = build_dendrogram(first, second, heights, children)
        _sort_children(children)
        return cls(
            nodes, children, None if leading_side == LOWER_NODE else (first, second), leading_side
        )

    @property
    def n_samples(self) -> int:
        return len(self.children) + 1

    def to_linkage_matrix(self) -> np.ndarray:
        return np.column_stack([self.children, self.nodes.heights, self.nodes.sizes])

    def compute_parents(self, n_merges: int) -> np.ndarray:
        """Return the parent of each node after `n_merges` merges; a root is its own parent."""
        parents = np.arange(self.n_samples + n_merges)
        parents[self.children[:n_merges]] = parents[self.n_samples :, None].copy()
        return parents

    def compute_labels(self, n_clusters: int, by_node: bool = False) -> np.ndarray:
        """Return the labels before the last `n_clusters - 1` merges, numbered as in scikit-learn.

        scikit-learn numbers clusters by heap index, or by node (`by_node`) if it stops building
        early.
        """
        n = self.n_samples
        n_merges = self.n_samples - n_clusters
        cut_nodes = _get_cut_nodes(self.children, n_clusters)
        labels = np.empty(2 * n - 1, np.int32)
        labels[np.sort(cut_nodes) if by_node or self.ends else cut_nodes] = np.arange(n_clusters)
        _propagate_labels(
            make_read_only(self.nodes.parents[:n_merges]), n_merges, labels[n:], labels[n:]
        )
        _propagate_labels(make_read_only(self.nodes.row_parents), n_merges, labels[n:], labels)
        if by_node or not self.ends or n_clusters == 1:
            return labels[:n].astype(np.intp)
        # The clusters and the remaining edges form a smaller tree with the same node order.
        first, second = (rows[n_merges:] for rows in self.ends)
        first, second = labels[np.minimum(first, second)], labels[np.maximum(first, second)]
        if self.leading_side == NEARER_ROW_0:
            _orient_edges(labels[0], first, second, np.zeros((n_clusters, 2), np.int32))
        children = np.empty((n_clusters - 1, 2), np.intp)
        new_labels = np.empty(n_clusters, np.intp)
        build_dendrogram(first, second, self.nodes.heights[n_merges:], children)
        new_labels[_get_cut_nodes(children, n_clusters)] = np.arange(n_clusters)
        return new_labels.take(labels[:n])


@jit_kernel
def _sort_children(pairs: np.ndarray) -> None:
    for i in range(len(pairs)):
        pairs[i, 0], pairs[i, 1] = min(pairs[i, 0], pairs[i, 1]), max(pairs[i, 0], pairs[i, 1])


@jit_inline
def _sift_up(heap: np.ndarray, index: int, node: int) -> None:
    while index > 0 and heap[(index - 1) >> 1] < node:
        heap[index] = heap[(index - 1) >> 1]
        index = (index - 1) >> 1
    heap[index] = node


@jit_kernel
def _undo_merges(children: np.ndarray, heap: np.ndarray) -> None:
    n = len(children) + 1
    heap[0] = 2 * n - 2
    for size in range(2, len(heap) + 1):
        merge = heap[0] - n
        index = np.int64(0)
        _sift_up(heap, size - 1, children[merge, 0])
        while 2 * index + 1 < size:
            child = 2 * index + 1
            if child + 1 < size and heap[child + 1] > heap[child]:
                child += 1
            heap[index] = heap[child]
            index = child
        _sift_up(heap, index, children[merge, 1])


def _get_cut_nodes(children: np.ndarray, n_clusters: int) -> np.ndarray:
    """Return the nodes after undoing the last `n_clusters - 1` merges, in binary max-heap order."""
    heap = np.empty(n_clusters, np.intp)
    _undo_merges(make_read_only(children), heap)
    return heap


@jit_kernel
def _propagate_labels(
    parents: np.ndarray, n_merges: int, merge_labels: np.ndarray, labels: np.ndarray
) -> None:
    for i in range(len(parents) - 1, -1, -1):
        if parents[i] < n_merges:
            labels[i] = merge_labels[parents[i]]


@jit_kernel
def _orient_edges(root: int, first: np.ndarray, second: np.ndarray, nodes: np.ndarray) -> None:
    """Orient the edges away from `root` by removing leaves one at a time.

    `nodes` is zeroed scratch for each node's degree and the XOR of its edge indices.
    """
    for edge in range(len(first)):
        for endpoint in first[edge], second[edge]:
            nodes[endpoint, 0] += 1
            nodes[endpoint, 1] ^= edge
    for leaf in range(len(nodes)):
        while nodes[leaf, 0] == 1 and leaf != root:
            leaf_edge = nodes[leaf, 1]
            neighbor = first[leaf_edge] ^ second[leaf_edge] ^ leaf
            first[leaf_edge] = neighbor
            second[leaf_edge] = leaf
            nodes[leaf, 0] = 0
            nodes[neighbor, 0] -= 1
            nodes[neighbor, 1] ^= leaf_edge
            leaf = neighbor
