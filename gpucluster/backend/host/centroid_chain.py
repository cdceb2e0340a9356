"""Ward's linkage by a nearest-neighbor chain, for rows whose merges depend on each other.

For rows along a curve, a round of `merge_in_rounds` merges only a few pairs. The chain is also
sequential, but needs about three k-d tree queries per merge and no pass over all clusters.
"""

from typing import NamedTuple

import numpy as np

from ..cpu.distance.exact_distance import RowView, get_row_view
from ..cpu.distance.tile import PANEL
from ..cpu.hierarchy.reciprocal import record_merge
from ..cpu.hierarchy.ward_clusters import compute_ward_cost, merge_centroids
from ..cpu.neighbors.exact_tree import (
    EXACT_BOX_BOUNDS,
    LEAF_PITCH,
    NO_REGIONS,
    ExactTables,
    build_exact_order,
    build_tables,
    fit_leaf,
    merge_children,
)
from ..cpu.neighbors.tree_build import LEAF_START, NODE_RECORD_SIZE, RIGHT_CHILD
from ..jit.decorators import jit_function, jit_inline, jit_kernel
from ..jit.simd import (
    abs_lanes,
    allocate_on_stack,
    find_lowest_bit,
    load8,
    movemask,
    offset_pointer,
    reduce_min,
    select_lanes,
    splat8,
    store_vector,
)
from ..jit.vector import Pointer, maximum, minimum
from ..local_origins import CENTROID_PADDING, compute_exact_coordinates
from ..packing import L2_UNEXPANDED
from ..points import Points
from ..progress import ProgressCallback
from ..protocols.hierarchy import APPROX_RELATIVE_FACTOR, Merges, NearestClusters, WardClusters

_NULL_INDEX = -1
_RELATIVE_FACTOR = APPROX_RELATIVE_FACTOR**2
_ABSOLUTE_ERROR = 2.0**-1000
_CALL_NANOSECONDS = 1e8
_PROBE_QUERIES = 32
_MAX_PRUNED_LEAVES = 16  # a query visits fewer leaves if the tree prunes well
_ROUND_NANOSECONDS = 6e4
_CLUSTER_NANOSECONDS = 4  # with `_ROUND_NANOSECONDS`, the overhead of a parallel round


class _CentroidTree(NamedTuple):
    """A k-d tree over the centroids. A merged cluster keeps the position of its first child."""

    tables: ExactTables  # `tables.queries` holds the centroids, by cluster
    node_records: np.ndarray
    parents: np.ndarray  # by node
    leaf_nodes: np.ndarray
    positions: np.ndarray  # by cluster
    weights: np.ndarray  # by position: `1 / (2 * size)`, or 0 once absorbed
    max_weights: np.ndarray  # by node
    stack: np.ndarray


class _Chain(NamedTuple):
    cluster_ids: np.ndarray  # a stack, in which each cluster's nearest neighbor follows it
    is_member: np.ndarray  # uint8, by cluster
    queue: np.ndarray  # (2 * n, 2): the clusters that start chains, and their sizes when queued
    state: np.ndarray  # int64


_LENGTH, _MERGE_COUNT, _QUEUE_START, _QUEUE_STOP = range(4)


@jit_inline
def _bound_cost(tree: _CentroidTree, node: int, centroid: Pointer, weight: float) -> float:
    box = offset_pointer(tree.tables.boxes, node * tree.tables.boxes.shape[1] + EXACT_BOX_BOUNDS)
    total = 0.0
    for j in range(tree.tables.queries.shape[1]):
        below = box[2 * j] - centroid[j]
        above = centroid[j] - box[2 * j + 1]
        difference = below if below > above else above
        total += difference * difference if difference > 0 else 0.0
    return total / (weight + offset_pointer(tree.max_weights, node)[0])


@jit_inline
def _bound_leaf_costs(
    tree: _CentroidTree, leaf: int, position: int, centroid: Pointer, out: Pointer
) -> None:
    """Write lower bounds on the costs to `out`; NaN for absorbed clusters and for `position`."""
    d = tree.tables.queries.shape[1]
    weight = offset_pointer(tree.weights, position)[0]
    panel = offset_pointer(tree.tables.panels, leaf * d * PANEL)
    for first in range(0, PANEL, 8):
        total = splat8(0.0)
        weights = load8(tree.weights, leaf * PANEL + first)
        for j in range(d):
            difference = abs_lanes(load8(panel, j * PANEL + first) - centroid[j])
            difference = maximum(difference - abs(centroid[j]) * CENTROID_PADDING, 0.0)
            total += difference * difference
        store_vector(out, first, select_lanes(weights > 0.0, total / (weights + weight), np.nan))
    if position // PANEL == leaf:
        out[position % PANEL] = np.nan


@jit_function
def _find_nearest(
    X: RowView,
    clusters: WardClusters,
    tree: _CentroidTree,
    nearest_clusters: NearestClusters,
    cluster: int,
) -> int:
    """Store the nearest neighbor of `cluster`, and return the number of leaves visited."""
    position = np.int64(tree.positions[cluster])
    centroid = offset_pointer(tree.tables.queries, cluster * X.values.shape[1])
    weight = offset_pointer(tree.weights, position)[0]
    bounds = allocate_on_stack(np.float64)
    stack = offset_pointer(tree.stack, 0)
    best = cluster
    best_cost = np.inf
    limit = np.inf
    leaf_count = 0
    # Ascend from the cluster's leaf, searching each sibling subtree depth first.
    ancestor = stack[0] = np.int64(tree.leaf_nodes[position // PANEL])
    stack_size = 1
    while stack_size or ancestor:
        if stack_size:
            stack_size -= 1
            node = stack[stack_size]
        else:
            parent = np.int64(offset_pointer(tree.parents, ancestor)[0])
            node = (
                parent
                + 1
                + offset_pointer(tree.node_records, parent * NODE_RECORD_SIZE)[RIGHT_CHILD]
                - ancestor
            )
            ancestor = parent
        if (
            not offset_pointer(tree.max_weights, node)[0]
            or _bound_cost(tree, node, centroid, weight) > limit
        ):
            continue
        leaf = offset_pointer(tree.node_records, node * NODE_RECORD_SIZE)[LEAF_START]
        right_child = offset_pointer(tree.node_records, node * NODE_RECORD_SIZE)[RIGHT_CHILD]
        if right_child:
            left_cost = _bound_cost(tree, node + 1, centroid, weight)
            near_child = (
                right_child
                if _bound_cost(tree, right_child, centroid, weight) < left_cost
                else node + 1
            )
            stack[stack_size] = node + 1 + right_child - near_child
            stack[stack_size + 1] = near_child
            stack_size += 2
            continue
        leaf_count += 1
        _bound_leaf_costs(tree, leaf, position, centroid, bounds)
        while True:  # by ascending bound, so that the first candidate excludes most others
            minima = splat8(np.inf)
            lanes = 0
            for first in range(0, PANEL, 8):
                minima = minimum(load8(bounds, first), minima)
            bound = reduce_min(minima)
            for first in range(0, PANEL, 8):
                lanes |= movemask(load8(bounds, first) == bound) << first
            if not lanes or bound > limit:
                break
            other = int(
                np.int64(
                    offset_pointer(tree.tables.leaves, leaf * LEAF_PITCH)[find_lowest_bit(lanes)]
                )
            )
            bounds[find_lowest_bit(lanes)] = np.nan
            cost = compute_ward_cost(X, clusters, cluster, other)
            wins_tie = cost == best_cost and cluster ^ other < cluster ^ best
            if best == cluster or cost < best_cost or wins_tie:
                best = other
                best_cost = cost
                limit = cost * _RELATIVE_FACTOR + _ABSOLUTE_ERROR
    nearest_clusters.neighbors[cluster] = best
    nearest_clusters.costs[cluster] = best_cost
    return leaf_count


@jit_function
def _update_leaf(tree: _CentroidTree, leaf: int) -> None:
    """Refit the box and maximum weight of `leaf` and of its ancestors."""
    node = np.int64(tree.leaf_nodes[leaf])
    max_weights = offset_pointer(tree.max_weights, 0)
    fit_leaf(tree.tables, tree.weights, node, leaf)
    minima = splat8(0.0)
    for first in range(0, PANEL, 8):
        minima = minimum(load8(tree.weights, leaf * PANEL + first) * -1.0, minima)
    max_weights[node] = -reduce_min(minima)
    has_changed = True
    while node and has_changed:
        node = np.int64(offset_pointer(tree.parents, node)[0])
        right_child = np.int64(
            offset_pointer(tree.node_records, node * NODE_RECORD_SIZE)[RIGHT_CHILD]
        )
        left_weight = max_weights[node + 1]
        right_weight = max_weights[right_child]
        previous_weight = max_weights[node]
        max_weights[node] = left_weight if left_weight > right_weight else right_weight
        has_changed = merge_children(tree.tables, node, right_child) | (
            max_weights[node] != previous_weight
        )


@jit_inline
def _merge_pair(
    X: RowView, clusters: WardClusters, tree: _CentroidTree, kept: int, absorbed: int
) -> None:
    merge_centroids(X, clusters, kept, absorbed)
    d = X.values.shape[1]
    position = np.int64(tree.positions[kept])
    absorbed_position = np.int64(tree.positions[absorbed])
    column = offset_pointer(tree.tables.panels, (position & -PANEL) * d + position % PANEL)
    for j in range(d):
        value = (
            offset_pointer(X.values, kept * d)[j] * X.scale
            + offset_pointer(clusters.offsets, kept * d)[j]
        )
        offset_pointer(tree.tables.queries, kept * d)[j] = column[j * PANEL] = value
    tree.weights[position] = 0.5 / clusters.sizes[kept]
    tree.weights[absorbed_position] = 0.0
    _update_leaf(tree, position // PANEL)
    if absorbed_position // PANEL != position // PANEL:
        _update_leaf(tree, absorbed_position // PANEL)


@jit_inline
def _pop_queue(clusters: WardClusters, chain: _Chain) -> int:
    """Return the oldest cluster. A large one would be queried again after each nearby merge."""
    while True:
        entry = offset_pointer(chain.queue, 2 * chain.state[_QUEUE_START])
        chain.state[_QUEUE_START] += 1
        if clusters.sizes[entry[0]] == entry[1]:
            return int(np.int64(entry[0]))


@jit_kernel
def _follow_chain(
    X: RowView,
    clusters: WardClusters,
    tree: _CentroidTree,
    nearest_clusters: NearestClusters,
    merges: Merges,
    chain: _Chain,
    max_leaves: int,
) -> int:
    """Continue until one cluster is left, or `max_leaves` were visited; return the leaf count."""
    stack = offset_pointer(chain.cluster_ids, 0)
    is_member = offset_pointer(chain.is_member, 0)
    state = offset_pointer(chain.state, 0)
    length = state[_LENGTH]
    leaf_count = 0
    while state[_MERGE_COUNT] < merges.first.size and leaf_count < max_leaves:
        if not length:
            stack[0] = _pop_queue(clusters, chain)
            length = 1
        cluster = np.int64(stack[length - 1])
        is_member[cluster] = 1
        leaf_count += _find_nearest(X, clusters, tree, nearest_clusters, cluster)
        neighbor = np.int64(nearest_clusters.neighbors[cluster])
        if not is_member[neighbor]:
            stack[length] = neighbor
            length += 1
            continue
        # Rounding, or a tie with a newer cluster, can make a link stale.
        if neighbor != stack[length - 2]:
            while stack[length - 1] != neighbor:
                is_member[stack[length - 1]] = 0
                length -= 1
            continue
        kept, absorbed = (cluster, neighbor) if cluster < neighbor else (neighbor, cluster)
        nearest_clusters.neighbors[kept] = absorbed
        nearest_clusters.costs[kept] = nearest_clusters.costs[cluster]
        record_merge(nearest_clusters, merges, state[_MERGE_COUNT], kept)
        _merge_pair(X, clusters, tree, kept, absorbed)
        is_member[kept] = is_member[absorbed] = 0
        entry = offset_pointer(chain.queue, 2 * state[_QUEUE_STOP])
        entry[0] = kept
        entry[1] = clusters.sizes[kept]
        state[_QUEUE_STOP] += 1
        state[_MERGE_COUNT] += 1
        length -= 2
    state[_LENGTH] = length
    return leaf_count


@jit_kernel
def _fill_max_weights(node_records: np.ndarray, max_weights: np.ndarray) -> None:
    for node in range(len(node_records) - 1, -1, -1):
        right_child = offset_pointer(node_records, node * NODE_RECORD_SIZE)[RIGHT_CHILD]
        if right_child:
            left_weight = max_weights[node + 1]
            right_weight = max_weights[right_child]
            max_weights[node] = left_weight if left_weight > right_weight else right_weight


def _build_tree(X: Points, clusters: WardClusters, active_ids: np.ndarray) -> _CentroidTree:
    centroids = compute_exact_coordinates(X, X.scale)
    centroids += clusters.offsets
    order, node_records = build_exact_order(centroids.take(active_ids, axis=0))
    order = active_ids.take(order)
    tables = build_tables(
        centroids, NO_REGIONS, order, node_records, L2_UNEXPANDED, CENTROID_PADDING
    )
    leaf_nodes = np.flatnonzero(node_records[:, RIGHT_CHILD] == 0)
    inner_nodes = np.flatnonzero(node_records[:, RIGHT_CHILD])
    parents = np.zeros(len(node_records), np.int32)
    parents[inner_nodes + 1] = parents[node_records[inner_nodes, RIGHT_CHILD]] = inner_nodes
    positions = np.empty(X.n_samples, np.int32)
    positions[order] = np.arange(len(order))
    weights = np.zeros(len(leaf_nodes) * PANEL, np.float32)
    weights[: len(order)] = 0.5 / clusters.sizes.take(order)
    max_weights = np.zeros(len(node_records), np.float32)
    max_weights[leaf_nodes] = weights.reshape(-1, PANEL).max(axis=1)
    _fill_max_weights(node_records, max_weights)
    stack = np.empty(64, np.int64)
    return _CentroidTree(
        tables=tables,
        node_records=node_records,
        parents=parents,
        leaf_nodes=leaf_nodes,
        positions=positions,
        weights=weights,
        max_weights=max_weights,
        stack=stack,
    )


def merge_by_chain(
    X: Points,
    centroids: WardClusters,
    nearest_clusters: NearestClusters,
    query_ids: np.ndarray,
    active_ids: np.ndarray,
    merges: Merges,
    on_progress: ProgressCallback,
) -> bool:
    """Perform all remaining merges on host arrays; return False instead if pruning is too weak."""
    X.backend.check_available_memory(
        X.n_samples * (24 * X.n_features + 48), f"Ward's linkage of {X.n_samples:,} rows"
    )
    tree = _build_tree(X, centroids, active_ids)
    n_active = len(active_ids)
    queue = np.empty((2 * n_active, 2), np.int32)
    state = np.array([0, X.n_samples - n_active, 0, n_active], np.int64)
    queue[tree.positions.take(active_ids)] = np.stack([active_ids, centroids.sizes[active_ids]], 1)
    chain = _Chain(np.empty(n_active, np.int32), np.zeros(X.n_samples, np.uint8), queue, state)
    arguments = get_row_view(X, X.scale), centroids, tree, nearest_clusters, merges, chain

    # Probe the leaves per query by one step from a few clusters; that only refreshes their
    # neighbors.
    probe_ids = query_ids[:: 1 + len(query_ids) // _PROBE_QUERIES]
    leaf_count = 0
    for cluster in probe_ids.tolist():
        chain.cluster_ids[0] = cluster
        state[_LENGTH] = 1
        leaf_count += _follow_chain(*arguments, 1)
        chain.is_member[cluster] = state[_LENGTH] = 0
    excess_leaves = (leaf_count / len(probe_ids) - _MAX_PRUNED_LEAVES) * len(query_ids)
    leaf_nanoseconds = 100 + 12 * X.n_features
    if excess_leaves * leaf_nanoseconds > _ROUND_NANOSECONDS + _CLUSTER_NANOSECONDS * n_active:
        return False

    while (n_merges := int(state[_MERGE_COUNT])) < X.n_samples - 1:
        _follow_chain(*arguments, 1 + int(_CALL_NANOSECONDS / leaf_nanoseconds))
        on_progress(int(state[_MERGE_COUNT]) - n_merges)
    return True
