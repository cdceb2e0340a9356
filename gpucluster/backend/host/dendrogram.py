"""The single-linkage hierarchy of a spanning tree, and its cuts at one height."""

from typing import NamedTuple

import numpy as np

from ..jit.decorators import jit_inline, jit_kernel
from ..jit.simd import prefetch_l1

NOISE = -1

PREFETCH_DISTANCE = 16  # in merges
_PARENT, _TOP_NODE = range(2)
_EMPTY_CHILDREN = np.empty((0, 2), np.intp)


class Dendrogram(NamedTuple):
    """The `n - 1` merges of `n` rows, by ascending height. The last one is its own parent."""

    row_parents: np.ndarray  # (n,) int32: the first merge that contains each row
    parents: np.ndarray  # int32: the next merge that contains each merge
    sizes: np.ndarray  # int32: in rows
    heights: np.ndarray


@jit_inline
def _find_root(union_find: np.ndarray, item: int) -> int:
    while union_find[item, _PARENT] >= 0:
        parent = union_find[item, _PARENT]
        grandparent = union_find[parent, _PARENT]
        if grandparent < 0:
            return parent
        union_find[item, _PARENT] = item = grandparent
    return item


@jit_kernel
def _merge_in_order(
    first: np.ndarray,
    second: np.ndarray,
    union_find: np.ndarray,
    parents: np.ndarray,
    sizes: np.ndarray,
    children: np.ndarray,
) -> None:
    """A root of `union_find` stores its negated size and, in the same cache line, its top node."""
    n = len(union_find)
    for row in range(n):
        union_find[row, _PARENT] = -1
        union_find[row, _TOP_NODE] = row
    for merge in range(n - 1):
        near = min(merge + PREFETCH_DISTANCE, n - 2)
        far = min(merge + 2 * PREFETCH_DISTANCE, n - 2)
        for endpoints in first, second:
            prefetch_l1(union_find, 2 * endpoints[far])
            prefetch_l1(union_find, 2 * max(union_find[endpoints[near], _PARENT], 0))
        a = _find_root(union_find, first[merge])
        b = _find_root(union_find, second[merge])
        parents[union_find[a, _TOP_NODE]] = parents[union_find[b, _TOP_NODE]] = merge
        if len(children):
            children[merge, 0] = union_find[a, _TOP_NODE]
            children[merge, 1] = union_find[b, _TOP_NODE]
        sizes[merge] = -union_find[a, _PARENT] - union_find[b, _PARENT]
        larger = a if union_find[a, _PARENT] <= union_find[b, _PARENT] else b
        union_find[a + b - larger, _PARENT] = larger
        union_find[larger, _PARENT] = -sizes[merge]
        union_find[larger, _TOP_NODE] = n + merge
    parents[2 * n - 2] = n - 2


def build_dendrogram(
    first: np.ndarray,
    second: np.ndarray,
    heights: np.ndarray,
    children: np.ndarray = _EMPTY_CHILDREN,
) -> Dendrogram:
    """Build from the int32 endpoints of a spanning tree's edges (at least one), sorted by height.

    If given, the intp `(n_samples - 1, 2)` array `children` receives the two nodes that each edge
    merges: a row index, or `n_samples` plus a merge index.
    """
    n_samples = len(heights) + 1
    index_dtype = np.int32 if n_samples <= 2**30 else np.int64
    parents = np.empty(2 * n_samples - 1, np.int32)
    sizes = np.empty(n_samples - 1, np.int32)
    _merge_in_order(first, second, np.empty((n_samples, 2), index_dtype), parents, sizes, children)
    return Dendrogram(parents[:n_samples], parents[n_samples:], sizes, heights)


@jit_kernel
def _renumber_labels(labels: np.ndarray, new_labels: np.ndarray) -> int:
    count = 0
    for row in range(len(labels)):
        label = labels[row]
        if label != NOISE:
            if new_labels[label] == NOISE:
                new_labels[label] = count
                count += 1
            labels[row] = new_labels[label]
    return count


def relabel_by_first_row(labels: np.ndarray, n_labels: int) -> np.ndarray:
    """Renumber `labels` (below `n_labels`) in place, except `NOISE`. Return the old labels."""
    new_labels = np.full(n_labels, NOISE, np.int32)
    old_labels = np.empty(_renumber_labels(labels, new_labels), np.intp)
    used = np.flatnonzero(new_labels != NOISE)
    old_labels[new_labels[used]] = used
    return old_labels


@jit_kernel
def _find_top_merges(parents: np.ndarray, n_merges: int, top_merges: np.ndarray) -> None:
    for merge in range(n_merges - 1, -1, -1):
        parent = parents[merge]
        top_merges[merge] = top_merges[parent] if merge < parent < n_merges else merge


def cut_dendrogram(tree: Dendrogram, n_merges: int, min_size: int = 1) -> np.ndarray:
    """Return the labels after `n_merges` merges, with `NOISE` for clusters below `min_size`."""
    n_samples = len(tree.row_parents)
    top_merges = np.zeros(len(tree.parents), np.int32)
    _find_top_merges(tree.parents, n_merges, top_merges)
    is_merged = tree.row_parents < n_merges
    row_top_merges = top_merges[tree.row_parents]
    sizes = np.where(is_merged, tree.sizes[row_top_merges], 1)
    labels = np.where(is_merged, row_top_merges, np.arange(n_samples, 2 * n_samples))
    labels[sizes < min_size] = NOISE
    relabel_by_first_row(labels, 2 * n_samples)
    return labels
