"""Hierarchies, with their merges listed as in SciPy: two nodes, a height and a size for each."""

from typing import Any

import numpy as np

from ..backend.host.dendrogram import Dendrogram
from ..backend.host.merge_tree import LOWER_NODE, LOWER_ROW, NEARER_ROW_0, MergeTree

LEADING_SIDES = {"lower_node": LOWER_NODE, "lower_row": LOWER_ROW, "nearer_row_0": NEARER_ROW_0}


def pack_dendrogram(tree: Dendrogram) -> dict[str, Any]:
    parents = np.concatenate([tree.row_parents, tree.parents[:-1]])
    nodes = np.arange(len(parents), dtype=np.uint32)
    # Either child of a merge may be written last. The second assignment selects the other one.
    first = np.empty(len(tree.parents), np.uint32)
    first[parents] = nodes
    others = np.flatnonzero(first.take(parents) != nodes)
    second = np.empty_like(first)
    second[parents.take(others)] = others
    children = np.column_stack([np.minimum(first, second), np.maximum(first, second)])
    return _pack_merges(children, tree)


def _pack_merges(children: np.ndarray, tree: Dendrogram) -> dict[str, Any]:
    return {"merge_children": children, "merge_heights": tree.heights, "merge_sizes": tree.sizes}


def unpack_dendrogram(state: dict[str, Any]) -> Dendrogram:
    children = state["merge_children"]
    n_samples = len(children) + 1
    parents = np.empty(2 * n_samples - 1, np.int32)
    parents[children.ravel()] = np.arange(n_samples - 1, dtype=np.int32).repeat(2)
    parents[-1] = n_samples - 2
    sizes = state["merge_sizes"].astype(np.int32, copy=False)
    heights = state["merge_heights"].astype(np.float64, copy=False)
    return Dendrogram(parents[:n_samples], parents[n_samples:], sizes, heights)


def pack_merge_tree(tree: MergeTree) -> dict[str, Any]:
    side = next(name for name, code in LEADING_SIDES.items() if code == tree.leading_side)
    merges = _pack_merges(tree.children.astype(np.uint32), tree.nodes)
    edges = {} if tree.ends is None else {"merge_edges": np.stack(tree.ends)}
    return {**merges, **edges, "leading_side": side}


def unpack_merge_tree(state: dict[str, Any]) -> MergeTree:
    side = LEADING_SIDES[state["leading_side"]]
    ends = None if side == LOWER_NODE else tuple(state["merge_edges"].astype(np.int32, order="C"))
    children = state["merge_children"].astype(np.intp, order="C")
    return MergeTree(unpack_dendrogram(state), children, ends, side)
