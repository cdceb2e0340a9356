"""Insertion into BIRCH's clustering feature (CF) tree, stored in flat arrays.

An entry summarizes rows by their count, mean and sum of squared deviations. A block stores eight
entries, one per vector lane, and a node allocates blocks as it grows. An entry's index is
`8 * block + lane`; its *rank* is its index within its node.
"""

from typing import NamedTuple

import numpy as np

from ..jit.decorators import jit_function, jit_inline, jit_kernel
from ..jit.simd import (
    allocate_on_stack,
    load8,
    movemask,
    offset_pointer,
    reduce_min,
    select_lanes,
    splat8,
    store_vector,
)
from ..jit.vector import Pointer, Vec, minimum

BLOCK_SIZE = 8
NULL_INDEX = -1

# The columns of `Tables.nodes`. A node's block indices start at column `FIRST_BLOCK`.
N_ENTRIES, NEXT_LEAF, FIRST_BLOCK = range(3)
# The elements of `Tables.state`. A free block stores the next free block as its first child.
ROOT, N_LEVELS, N_NODES, N_BLOCKS, FREE_BLOCK = range(5)


class Tables(NamedTuple):
    state: np.ndarray  # int64
    nodes: np.ndarray  # int32. Node 0 is the first leaf.
    means: np.ndarray  # (n_blocks, d, 8); infinite in lanes without an entry
    counts: np.ndarray  # (n_blocks, 8) float64
    deviations: np.ndarray
    children: np.ndarray  # (n_blocks, 8) int32: a node, or `NULL_INDEX` in a leaf


class InsertionWorkspace(NamedTuple):
    path: np.ndarray  # (n_levels, 2) int64: the node and entry on a row's insertion path
    row: np.ndarray  # (d,)
    rdists: np.ndarray  # (2, maximum entries per node)


@jit_inline
def _get_node(tree: Tables, node: int) -> Pointer:
    return offset_pointer(tree.nodes, node * tree.nodes.shape[1])


@jit_inline
def _get_entry(tree: Tables, node: int, rank: int) -> int:
    return BLOCK_SIZE * _get_node(tree, node)[FIRST_BLOCK + (rank >> 3)] + (rank & 7)


@jit_inline
def _get_mean(tree: Tables, entry: int) -> Pointer:
    """Return a pointer to the mean of `entry`, whose features have stride `BLOCK_SIZE`."""
    return offset_pointer(tree.means, (entry & -BLOCK_SIZE) * tree.means.shape[1] + (entry & 7))


@jit_inline
def _compute_block_rdists(
    means: Pointer, row: Pointer, step: int, d: int, stop_rdist: float
) -> Vec:
    """Return squared distances, or partial sums once all lanes have reached `stop_rdist`."""
    total = splat8(0.0)
    for f in range(d):
        difference = load8(means, BLOCK_SIZE * f) - row[step * f]
        total += difference * difference
        if f & 15 == 15 and not movemask(total < stop_rdist):
            break
    return total


@jit_inline
def _find_nearest_entry(tree: Tables, node: int, row: Pointer, lanes: Vec) -> tuple[int, float]:
    """Return the entry of `node` nearest to `row` (the first on ties) and its squared distance."""
    d = tree.means.shape[1]
    min_rdists = splat8(np.inf)
    ranks = lanes
    for rank in range(0, _get_node(tree, node)[N_ENTRIES], BLOCK_SIZE):
        stop_rdist = reduce_min(min_rdists) if d > 16 else np.inf
        rdists = _compute_block_rdists(
            _get_mean(tree, _get_entry(tree, node, rank)), row, 1, d, stop_rdist
        )
        ranks = select_lanes(rdists < min_rdists, lanes + rank, ranks)
        min_rdists = minimum(rdists, min_rdists)
    rdist = reduce_min(min_rdists)
    return _get_entry(
        tree, node, np.int64(reduce_min(select_lanes(min_rdists == rdist, ranks, np.inf)))
    ), rdist


@jit_inline
def _compute_updated_deviation(tree: Tables, entry: int, rdist: float) -> float:
    count = offset_pointer(tree.counts, entry)[0]
    return offset_pointer(tree.deviations, entry)[0] + rdist * (count / (count + 1))


@jit_inline
def _add_row(tree: Tables, entry: int, row: Pointer, rdist: float) -> None:
    offset_pointer(tree.deviations, entry)[0] = _compute_updated_deviation(tree, entry, rdist)
    offset_pointer(tree.counts, entry)[0] += 1
    mean = _get_mean(tree, entry)
    fraction = 1 / offset_pointer(tree.counts, entry)[0]
    for f in range(tree.means.shape[1]):
        mean[BLOCK_SIZE * f] += (row[f] - mean[BLOCK_SIZE * f]) * fraction


@jit_inline
def _set_entry(
    tree: Tables, entry: int, mean: Pointer, step: int, count: float, deviation: float, child: int
) -> None:
    target = _get_mean(tree, entry)
    for f in range(tree.means.shape[1]):
        target[BLOCK_SIZE * f] = mean[step * f]
    offset_pointer(tree.counts, entry)[0] = count
    offset_pointer(tree.deviations, entry)[0] = deviation
    offset_pointer(tree.children, entry)[0] = child


@jit_function
def _allocate_entry(tree: Tables, node: int) -> int:
    state = offset_pointer(tree.state, 0)
    fields = _get_node(tree, node)
    rank = np.int64(fields[N_ENTRIES])
    fields[N_ENTRIES] += 1
    if rank & 7 == 0:
        block = state[FREE_BLOCK]
        if block == NULL_INDEX:
            block = state[N_BLOCKS]
            state[N_BLOCKS] += 1
        else:
            state[FREE_BLOCK] = offset_pointer(tree.children, BLOCK_SIZE * block)[0]
        fields[FIRST_BLOCK + (rank >> 3)] = block
        for f in range(tree.means.shape[1]):
            store_vector(_get_mean(tree, BLOCK_SIZE * block), BLOCK_SIZE * f, splat8(np.inf))
    return _get_entry(tree, node, rank)


@jit_inline
def _allocate_node(tree: Tables) -> int:
    node = offset_pointer(tree.state, N_NODES)[0]
    offset_pointer(tree.state, N_NODES)[0] += 1
    _get_node(tree, node)[N_ENTRIES] = 0
    _get_node(tree, node)[NEXT_LEAF] = NULL_INDEX
    return node


@jit_function
def _compute_entry_rdists(tree: Tables, node: int, rank: int, first: int, out: Pointer) -> None:
    """Write the squared distances from entry `rank` to the entries from the block of `first` on."""
    mean = _get_mean(tree, _get_entry(tree, node, rank))
    d = tree.means.shape[1]
    for other in range(first & -BLOCK_SIZE, _get_node(tree, node)[N_ENTRIES], BLOCK_SIZE):
        block = _get_mean(tree, _get_entry(tree, node, other))
        store_vector(out, other, _compute_block_rdists(block, mean, BLOCK_SIZE, d, np.inf))


@jit_function
def _split_node(tree: Tables, node: int, scratch: InsertionWorkspace) -> int:
    """Partition the entries of `node` around its farthest pair, and return the new sibling."""
    size = np.int64(_get_node(tree, node)[N_ENTRIES])
    fields = _get_node(tree, node)
    first_rdists = offset_pointer(scratch.rdists, 0)
    second_rdists = offset_pointer(scratch.rdists, scratch.rdists.shape[1])
    max_rdist = -1.0
    first = 0
    second = 0
    for rank in range(size - 1):
        _compute_entry_rdists(tree, node, rank, rank + 1, first_rdists)
        for other in range(rank + 1, size):
            if first_rdists[other] > max_rdist:
                max_rdist = first_rdists[other]
                first = rank
                second = other
    _compute_entry_rdists(tree, node, first, np.int64(0), first_rdists)
    _compute_entry_rdists(tree, node, second, np.int64(0), second_rdists)

    sibling = _allocate_node(tree)
    n_kept = 0
    _get_node(tree, sibling)[NEXT_LEAF] = fields[NEXT_LEAF]
    fields[NEXT_LEAF] = sibling
    for rank in range(size):
        if rank == first or first_rdists[rank] < second_rdists[rank]:
            target = _get_entry(tree, node, n_kept)
            n_kept += 1
        else:
            target = _allocate_entry(tree, sibling)
        entry = _get_entry(tree, node, rank)
        count = offset_pointer(tree.counts, entry)[0]
        deviation = offset_pointer(tree.deviations, entry)[0]
        child = offset_pointer(tree.children, entry)[0]
        _set_entry(tree, target, _get_mean(tree, entry), BLOCK_SIZE, count, deviation, child)

    fields[N_ENTRIES] = n_kept
    padded_size = (n_kept + 7) & -BLOCK_SIZE
    for rank in range(n_kept, padded_size):
        _get_mean(tree, _get_entry(tree, node, rank))[0] = np.inf
    for rank in range(padded_size, size, BLOCK_SIZE):
        entry = _get_entry(tree, node, rank)
        offset_pointer(tree.children, entry)[0] = offset_pointer(tree.state, FREE_BLOCK)[0]
        offset_pointer(tree.state, FREE_BLOCK)[0] = entry >> 3
    return sibling


@jit_function
def _summarize_node(tree: Tables, node: int, target: int, mean: Pointer) -> None:
    """Write the clustering feature of `node` to the entry `target`."""
    d = tree.means.shape[1]
    count = 0.0
    deviation = 0.0
    for f in range(d):
        mean[f] = 0.0
    for rank in range(_get_node(tree, node)[N_ENTRIES]):
        entry = _get_entry(tree, node, rank)
        other = _get_mean(tree, entry)
        entry_count = offset_pointer(tree.counts, entry)[0]
        rdist = 0.0
        fraction = entry_count / (count + entry_count)
        for f in range(d):
            difference = other[BLOCK_SIZE * f] - mean[f]
            rdist += difference * difference
            mean[f] += difference * fraction
        deviation += offset_pointer(tree.deviations, entry)[0] + rdist * (count * fraction)
        count += entry_count
    _set_entry(tree, target, mean, 1, count, deviation, node)


@jit_function
def _propagate_splits(
    tree: Tables, node: int, max_entries: int, scratch: InsertionWorkspace
) -> None:
    state = offset_pointer(tree.state, 0)
    path = offset_pointer(scratch.path, 0)
    mean = offset_pointer(scratch.row, 0)
    for level in range(state[N_LEVELS] - 2, -2, -1):
        if _get_node(tree, node)[N_ENTRIES] <= max_entries:
            return
        sibling = _split_node(tree, node, scratch)
        if level >= 0:
            parent = path[2 * level]
            entry = path[2 * level + 1]
        else:
            state[ROOT] = parent = _allocate_node(tree)
            state[N_LEVELS] += 1
            entry = _allocate_entry(tree, parent)
        _summarize_node(tree, node, entry, mean)
        _summarize_node(tree, sibling, _allocate_entry(tree, parent), mean)
        node = parent


@jit_kernel
def insert_rows(
    tree: Tables,
    rows: np.ndarray,
    squared_radius: float,
    max_entries: int,
    scratch: InsertionWorkspace,
) -> int:
    """Insert rows while the arrays have capacity for a worst-case split. Return their count."""
    state = offset_pointer(tree.state, 0)
    path = offset_pointer(scratch.path, 0)
    lane_indices = allocate_on_stack(np.float64)
    for lane in range(BLOCK_SIZE):
        lane_indices[lane] = lane
    lanes = load8(lane_indices, 0)
    for i in range(len(rows)):
        max_levels = state[N_LEVELS] + 1
        if (
            max_levels > len(scratch.path)
            or state[N_NODES] + max_levels > len(tree.nodes)
            or state[N_BLOCKS] + max_levels * tree.nodes.shape[1] > len(tree.means)
        ):
            return i
        row = offset_pointer(rows, i * rows.shape[1])
        node = state[ROOT]
        for level in range(state[N_LEVELS] - 1):
            entry, rdist = _find_nearest_entry(tree, node, row, lanes)
            path[2 * level] = node
            path[2 * level + 1] = entry
            node = np.int64(offset_pointer(tree.children, entry)[0])
            _add_row(tree, entry, row, rdist)
        if _get_node(tree, node)[N_ENTRIES]:
            entry, rdist = _find_nearest_entry(tree, node, row, lanes)
            deviation = _compute_updated_deviation(tree, entry, rdist)
            if deviation <= squared_radius * (offset_pointer(tree.counts, entry)[0] + 1):
                _add_row(tree, entry, row, rdist)
                continue
        _set_entry(tree, _allocate_entry(tree, node), row, 1, 1.0, 0.0, NULL_INDEX)
        if _get_node(tree, node)[N_ENTRIES] > max_entries:
            _propagate_splits(tree, node, max_entries, scratch)
    return len(rows)


@jit_kernel
def list_leaf_entries(tree: Tables, out: np.ndarray) -> int:
    count = 0
    node = 0
    while node != NULL_INDEX:
        for rank in range(_get_node(tree, node)[N_ENTRIES]):
            out[count] = _get_entry(tree, node, rank)
            count += 1
        node = _get_node(tree, node)[NEXT_LEAF]
    return count
