"""Birch's CF tree as arrays, in breadth-first order: entry `i` points to node `i + 1`."""

from typing import Any

import numpy as np

from ..backend import get_backend
from ..backend.host import cf_insertion as cf
from ..backend.host.cf_insertion import (
    BLOCK_SIZE,
    FIRST_BLOCK,
    N_ENTRIES,
    NEXT_LEAF,
    NULL_INDEX,
    Tables,
)
from ..backend.host.cf_tree import FeatureTree
from ..backend.matrix import indptr_to_rows, lengths_to_indptr


def _expand_segments(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For consecutive segments of `sizes`, return each item's segment ID and rank within it."""
    offsets = lengths_to_indptr(np, sizes)
    segment_ids = indptr_to_rows(np, offsets, int(offsets[-1]))
    return segment_ids, np.arange(len(segment_ids)) - offsets[segment_ids]


def _get_entry_indices(table: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    segment_ids, ranks = _expand_segments(table[nodes, N_ENTRIES])
    return (
        BLOCK_SIZE * table[nodes[segment_ids], FIRST_BLOCK + ranks // BLOCK_SIZE].astype(np.intp)
        + ranks % BLOCK_SIZE
    )


def pack_feature_tree(tree: FeatureTree) -> dict[str, Any]:
    tables = tree.tables
    levels = [np.array([tree.tables.state[cf.ROOT]])]
    for _ in range(int(tables.state[cf.N_LEVELS]) - 1):
        levels.append(tables.children.flat[_get_entry_indices(tables.nodes, levels[-1])])
    leaf_chain = [0]
    next_leaves = tables.nodes[:, NEXT_LEAF].tolist()
    while next_leaves[leaf_chain[-1]] != NULL_INDEX:
        leaf_chain.append(next_leaves[leaf_chain[-1]])
    leaf_positions = np.empty(len(tables.nodes), np.int32)
    leaf_positions[levels[-1]] = np.arange(len(leaf_chain))
    nodes = np.concatenate(levels)
    entries = _get_entry_indices(tables.nodes, nodes)
    return {
        "node_sizes": tables.nodes[nodes, N_ENTRIES],
        "leaf_order": leaf_positions[leaf_chain],
        "entry_means": tables.means[entries // BLOCK_SIZE, :, entries % BLOCK_SIZE],
        "entry_counts": tables.counts.flat[entries],
        "entry_deviations": tables.deviations.flat[entries],
        "scale": float(tree.scale),
        "rows_seen": int(tree.rows_seen),
    }


def find_leaf_level(node_sizes: np.ndarray) -> tuple[int, int, int]:
    """Return the number of levels, and the start and stop indices of the last level's nodes."""
    level_count = 1
    start = 0
    stop = 1
    while stop < len(node_sizes):
        child_count = int(node_sizes[start:stop].sum())
        start = stop
        stop += child_count
        level_count += 1
    return level_count, start, stop


def unpack_feature_tree(state: dict[str, Any]) -> FeatureTree:
    level_count = find_leaf_level(state["node_sizes"])[0]
    n_features = state["entry_means"].shape[1]
    sizes = state["node_sizes"].astype(np.intp)
    leaf_count = len(state["leaf_order"])
    # In memory the leaves come first, in their order.
    node_ids = np.arange(leaf_count, leaf_count + len(sizes))
    node_ids[len(sizes) - leaf_count :][state["leaf_order"]] = np.arange(leaf_count)

    segment_ids, ranks = _expand_segments(-(-sizes // BLOCK_SIZE))
    block_count = len(segment_ids)
    width = FIRST_BLOCK + int(sizes.max()) // BLOCK_SIZE + 1
    required_bytes = 4 * len(sizes) * width + 8 * block_count * n_features * BLOCK_SIZE
    get_backend("cpu").check_available_memory(required_bytes, "Birch's tree")
    nodes = np.zeros((len(sizes), width), np.int32)
    nodes[node_ids, N_ENTRIES] = sizes
    nodes[:, NEXT_LEAF] = NULL_INDEX
    nodes[: leaf_count - 1, NEXT_LEAF] = np.arange(1, leaf_count)
    nodes[node_ids[segment_ids], FIRST_BLOCK + ranks] = np.arange(block_count)

    header = np.empty(5, np.int64)
    header[[cf.ROOT, cf.N_LEVELS, cf.FREE_BLOCK]] = node_ids[0], level_count, NULL_INDEX
    header[[cf.N_NODES, cf.N_BLOCKS]] = len(nodes), block_count
    tables = Tables(
        header,
        nodes,
        means=np.full((block_count, n_features, BLOCK_SIZE), np.inf),
        counts=np.zeros((block_count, BLOCK_SIZE)),
        deviations=np.zeros((block_count, BLOCK_SIZE)),
        children=np.full((block_count, BLOCK_SIZE), NULL_INDEX, np.int32),
    )
    entries = _get_entry_indices(nodes, node_ids)
    tables.means[entries // BLOCK_SIZE, :, entries % BLOCK_SIZE] = state["entry_means"]
    tables.counts.flat[entries] = state["entry_counts"]
    tables.deviations.flat[entries] = state["entry_deviations"]
    tables.children.flat[entries[: len(nodes) - 1]] = node_ids[1:]
    tree = FeatureTree(n_features, float(state["scale"]))
    tree.tables = tables
    tree.rows_seen = int(state["rows_seen"])
    return tree
