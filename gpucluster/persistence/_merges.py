"""The fields of a hierarchy in a file, and their validation."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ..backend.host.merge_tree import LOWER_NODE, MergeTree
from ..state.merges import LEADING_SIDES
from ._fields import FLOATS, INTEGERS, Field, ModelState, check_format, check_range

MERGE_FIELDS = {
    "merge_children": Field(INTEGERS, "m-1 2"),
    "merge_heights": Field(FLOATS, "m-1"),
    "merge_sizes": Field(INTEGERS, "m-1"),
}
TREE_FIELDS = {
    **MERGE_FIELDS,
    "merge_edges": Field(INTEGERS, "2 m-1", optional=True),
    "leading_side": Field(str),
}


def check_dendrogram(state: ModelState) -> None:
    children = state["merge_children"].astype(np.intp)
    sizes = state["merge_sizes"]
    n_samples = len(children) + 1
    check_format(n_samples > 1, "the hierarchy is empty")
    check_range("merge_children", children, 0, 2 * n_samples - 3)
    check_range("merge_sizes", sizes, 2, n_samples)
    lower, higher = children.T
    is_ordered = (lower < higher).all() and (higher < n_samples + np.arange(n_samples - 1)).all()
    check_format(
        is_ordered and np.bincount(children.ravel()).max() == 1, "merge_children is not a tree"
    )
    weights = np.concatenate([np.ones(n_samples, np.intp), sizes])
    check_format((weights[lower] + weights[higher] == sizes).all(), "merge_sizes do not add up")


def check_merge_tree(state: ModelState) -> None:
    check_dendrogram(state)
    side = LEADING_SIDES[state["leading_side"]]
    if side == LOWER_NODE:
        return
    children = state["merge_children"]
    n_samples = len(children) + 1
    check_range("merge_edges", state["merge_edges"], 0, n_samples - 1)
    first, second = state["merge_edges"].astype(np.int32)
    graph = sparse.csr_array(
        (np.ones(n_samples - 1), (first, second)), shape=(n_samples, n_samples)
    )
    check_format(connected_components(graph, directed=False)[0] == 1, "merge_edges is not a tree")
    tree = MergeTree.from_merges(first, second, state["merge_heights"].astype(np.float64), side)
    check_format(np.array_equal(tree.children, children), "merge_edges contradicts merge_children")
