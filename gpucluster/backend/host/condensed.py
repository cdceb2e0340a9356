"""HDBSCAN's condensed tree and cluster selection (Campello, Moulavi and Sander, 2013).

Distances replace the density `lambda = 1 / distance` wherever possible. Merges of equal height form
one *level*, which is split as a whole, and no sum depends on the order of the rows.
"""

import math
from typing import NamedTuple

import numpy as np

from ..jit.decorators import jit_function, jit_kernel
from ..jit.simd import prefetch_l1
from .dendrogram import NOISE, PREFETCH_DISTANCE, Dendrogram, relabel_by_first_row

ROOT = 0
_NO_CLUSTER = -1

TABLE_DTYPE = np.dtype(
    [("parent", np.intp), ("child", np.intp), ("lambda_val", np.float64), ("child_size", np.intp)]
)


class CondensedClusters(NamedTuple):
    """Clusters in topological order, each born at its parent's death; the root at infinity."""

    parents: np.ndarray  # int32
    sizes: np.ndarray  # int32: rows at birth
    death_distances: np.ndarray  # the distance at which it splits or vanishes
    stabilities: np.ndarray  # multiplied by `density_scale` (see `condense_tree`)

    def get_birth_distances(self) -> np.ndarray:
        return np.concatenate([[np.inf], self.death_distances[self.parents[1:]]])


class CondensedTree(NamedTuple):
    clusters: CondensedClusters
    cluster_ids: np.ndarray  # (n,) int32: the last cluster of each row
    exit_distances: np.ndarray  # (n,) the distance at which the row leaves that cluster


class SelectionParams(NamedTuple):
    """The parameters of cluster selection."""

    selects_leaves: bool  # False selects by excess of mass
    allow_single_cluster: bool
    epsilon: float
    max_cluster_size: int


class ClusterSelection(NamedTuple):
    labels: np.ndarray
    probabilities: np.ndarray
    max_reachabilities: np.ndarray  # by label: the largest distance at which a row is a member


@jit_kernel
def _count_large_children(
    tree: Dendrogram, min_cluster_size: int, large_child_counts: np.ndarray
) -> None:
    """At each level's top merge, count the children of `min_cluster_size` or more, up to 2."""
    parents = tree.parents
    sizes = tree.sizes
    heights = tree.heights
    for merge in range(len(parents) - 1):
        prefetch_l1(heights, parents[min(merge + PREFETCH_DISTANCE, len(parents) - 1)])
        if sizes[merge] >= min_cluster_size:
            parent = parents[merge]
            increment = large_child_counts[merge] if heights[merge] == heights[parent] else 1
            large_child_counts[parent] = min(2, large_child_counts[parent] + increment)


@jit_kernel
def _condense_merges(
    tree: Dendrogram,
    min_cluster_size: int,
    density_scale: float,
    large_child_counts: np.ndarray,
    merge_cluster_ids: np.ndarray,
    exit_distances: np.ndarray,
    out: CondensedClusters,
) -> int:
    """Write the cluster ID and exit distance of each merge's rows. Return the cluster count."""
    parents = tree.parents
    sizes = tree.sizes
    heights = tree.heights
    root_merge = len(parents) - 1
    count = 1
    merge_cluster_ids[root_merge] = ROOT
    exit_distances[root_merge] = heights[root_merge]
    out.parents[ROOT] = _NO_CLUSTER
    out.sizes[ROOT] = sizes[root_merge]
    out.death_distances[ROOT] = heights[root_merge]
    out.stabilities[ROOT] = sizes[root_merge] * (density_scale / heights[root_merge])
    for merge in range(root_merge - 1, -1, -1):
        prefetch_index = parents[max(merge - PREFETCH_DISTANCE, 0)]
        prefetch_l1(merge_cluster_ids, prefetch_index)
        prefetch_l1(exit_distances, prefetch_index)
        parent = parents[merge]
        size = sizes[merge]
        height = heights[merge]
        cluster_id = merge_cluster_ids[parent]
        parent_exit_distance = exit_distances[parent]
        if size < min_cluster_size or height == parent_exit_distance:
            merge_cluster_ids[merge] = cluster_id
            exit_distances[merge] = parent_exit_distance
            large_child_counts[merge] = large_child_counts[parent]
            continue
        if large_child_counts[parent] > 1:
            out.parents[count] = cluster_id
            out.sizes[count] = size
            out.stabilities[count] = 0.0
            cluster_id = count
            count += 1
        merge_cluster_ids[merge] = cluster_id
        exit_distances[merge] = height
        out.death_distances[cluster_id] = height
        gain = density_scale / height - density_scale / parent_exit_distance
        if gain > 0:  # also skips NaN, from infinity minus infinity
            out.stabilities[cluster_id] += size * gain
    return count


@jit_kernel
def _propagate_to_rows(
    parents: np.ndarray,
    merge_cluster_ids: np.ndarray,
    exit_distances: np.ndarray,
    out: CondensedTree,
) -> None:
    for row in range(len(parents)):
        out.cluster_ids[row] = merge_cluster_ids[parents[row]]
        out.exit_distances[row] = exit_distances[parents[row]]


def condense_tree(tree: Dendrogram, min_cluster_size: int) -> CondensedTree:
    """Keep the splits with two or more children of at least `min_cluster_size >= 2` rows."""
    n_merges = len(tree.heights)
    heights = tree.heights
    min_cluster_size = min(min_cluster_size, n_merges + 2)
    capacity = 2 * ((n_merges + 1) // min_cluster_size) + 1
    out = CondensedClusters(
        *(np.empty(capacity, dtype) for dtype in (np.int32, np.int32, float, float))
    )
    large_child_counts = np.zeros(n_merges, np.uint8)
    merge_cluster_ids = np.empty(n_merges, np.int32)
    exit_distances = np.empty(n_merges)
    # Densities are relative to the lowest, so that no scale of the data overflows a stability.
    max_finite_height = heights[max(0, int(heights.searchsorted(np.inf)) - 1)]
    density_scale = math.ldexp(0.5, math.frexp(max_finite_height)[1])
    _count_large_children(tree, min_cluster_size, large_child_counts)
    n_clusters = _condense_merges(
        tree,
        min_cluster_size,
        density_scale,
        large_child_counts,
        merge_cluster_ids,
        exit_distances,
        out,
    )
    clusters = CondensedClusters(*(column[:n_clusters] for column in out))
    condensed = CondensedTree(clusters, np.empty(n_merges + 1, np.int32), np.empty(n_merges + 1))
    _propagate_to_rows(tree.row_parents, merge_cluster_ids, exit_distances, condensed)
    return condensed


@jit_function
def _sum_siblings(values: np.ndarray, first: int, siblings: np.ndarray) -> float:
    """Sum `values` over the sibling list at `first`, in fixed point for order independence."""
    max_value = 0.0
    count = 0
    child = first
    while child != _NO_CLUSTER:
        max_value = max(max_value, values[child])
        count += 1
        child = siblings[child]
    if max_value == 0 or max_value == np.inf:
        return max_value
    fixed_point_scale = float(2**62 // count)
    total = 0
    child = first
    while child != _NO_CLUSTER:
        total += int(values[child] / max_value * fixed_point_scale)
        child = siblings[child]
    return total / fixed_point_scale * max_value


@jit_kernel
def _select_clusters(
    clusters: CondensedClusters,
    params: SelectionParams,
    best_stabilities: np.ndarray,
    scratch: np.ndarray,
    selected_ancestors: np.ndarray,
) -> None:
    """Write the selected cluster at or above each cluster to `selected_ancestors`.

    On entry, `best_stabilities` is a copy of `clusters.stabilities`.
    """
    children = scratch[0]
    siblings = scratch[1]
    is_selected = scratch[2]
    has_selected_descendant = scratch[3]
    count = len(selected_ancestors)
    parents = clusters.parents
    root_size = 0
    for cluster in range(count):
        children[cluster] = _NO_CLUSTER
        has_selected_descendant[cluster] = False
    for cluster in range(count - 1, -1, -1):
        if params.selects_leaves:
            is_selected[cluster] = children[cluster] == _NO_CLUSTER and cluster != ROOT
        else:
            child_stability = _sum_siblings(best_stabilities, children[cluster], siblings)
            size = root_size if cluster == ROOT else clusters.sizes[cluster]
            is_selected[cluster] = (
                best_stabilities[cluster] >= child_stability and size <= params.max_cluster_size
            )
            if not is_selected[cluster]:
                best_stabilities[cluster] = child_stability
        if cluster != ROOT:
            parent = parents[cluster]
            siblings[cluster] = children[parent]
            children[parent] = cluster
            has_selected_descendant[parent] |= (
                is_selected[cluster] | has_selected_descendant[cluster]
            )
            root_size += clusters.sizes[cluster] if parent == ROOT else 0
    for cluster in range(count):
        selected_ancestor = NOISE if cluster == ROOT else selected_ancestors[parents[cluster]]
        if selected_ancestor == NOISE and (cluster != ROOT or params.allow_single_cluster):
            splits_below_epsilon = (
                has_selected_descendant[cluster]
                and clusters.death_distances[cluster] < params.epsilon
            )
            if is_selected[cluster] or splits_below_epsilon:
                selected_ancestor = cluster
        selected_ancestors[cluster] = selected_ancestor


@jit_kernel
def _assign_labels(
    tree: CondensedTree,
    selected_ancestors: np.ndarray,
    death_distances: np.ndarray,
    max_distance: float,
    labels: np.ndarray,
    probabilities: np.ndarray,
) -> None:
    """`death_distances` are those of `selected_ancestors`. Exits above `max_distance` are noise."""
    for row in range(len(labels)):
        cluster_id = tree.cluster_ids[row]
        distance = tree.exit_distances[row]
        selected_ancestor = selected_ancestors[cluster_id] if distance <= max_distance else NOISE
        probability = (
            1.0
            if distance <= death_distances[cluster_id]
            else death_distances[cluster_id] / distance
        )
        labels[row] = selected_ancestor
        probabilities[row] = 0.0 if selected_ancestor == NOISE else probability


def extract_clusters(tree: CondensedTree, params: SelectionParams) -> ClusterSelection:
    clusters = tree.clusters
    n_samples = len(tree.cluster_ids)
    n_clusters = len(clusters.parents)
    selected_ancestors = np.empty(n_clusters, np.int32)
    scratch = np.empty((4, n_clusters), np.int32)
    _select_clusters(clusters, params, clusters.stabilities.copy(), scratch, selected_ancestors)
    max_reachabilities = np.nextafter(clusters.get_birth_distances(), 0)
    max_distance = np.inf
    # The root has no birth distance to separate members from noise.
    if selected_ancestors[ROOT] == ROOT:
        max_reachabilities[ROOT] = max_distance = params.epsilon or float(
            clusters.death_distances[ROOT]
        )
    labels = np.empty(n_samples, np.intp)
    probabilities = np.empty(n_samples)
    death_distances = clusters.death_distances[selected_ancestors]
    _assign_labels(tree, selected_ancestors, death_distances, max_distance, labels, probabilities)
    return ClusterSelection(
        labels, probabilities, max_reachabilities[relabel_by_first_row(labels, n_clusters)]
    )


@jit_kernel
def _propagate_min(parents: np.ndarray, values: np.ndarray) -> None:
    for cluster in range(len(parents) - 1, ROOT, -1):
        values[parents[cluster]] = min(values[parents[cluster]], values[cluster])


def to_record_array(tree: CondensedTree, rows: np.ndarray, n_samples: int) -> np.ndarray:
    """Return a record for each of `rows` (indices below `n_samples`) and each non-root cluster.

    Clusters are numbered from `n_samples` by descending birth distance and then by first row, so
    the numbering is the same on every device.
    """
    clusters = tree.clusters
    n_clusters = len(tree.clusters.parents)
    birth_distances = clusters.get_birth_distances()
    first_rows = np.full(n_clusters, n_samples)
    node_ids = np.empty(n_clusters, np.intp)
    np.minimum.at(first_rows, tree.cluster_ids, rows)
    _propagate_min(clusters.parents, first_rows)
    order = np.lexsort((first_rows, -birth_distances))
    node_ids[order] = np.arange(n_samples, n_samples + n_clusters)
    non_root_clusters = order[1:]
    table = np.empty(len(rows) + len(non_root_clusters), TABLE_DTYPE)
    parent_ids = np.concatenate([tree.cluster_ids, clusters.parents[non_root_clusters]])
    table["parent"] = node_ids[parent_ids]
    table["child"] = np.concatenate([rows, node_ids[non_root_clusters]])
    with np.errstate(divide="ignore", over="ignore"):
        table["lambda_val"] = 1 / np.concatenate(
            [tree.exit_distances, birth_distances[non_root_clusters]]
        )
    table["child_size"] = np.concatenate(
        [np.ones(len(rows), np.intp), clusters.sizes[non_root_clusters]]
    )
    return table[np.lexsort((table["lambda_val"], table["parent"]))]
