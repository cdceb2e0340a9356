"""Reference HDBSCAN: components of the full graph at each distance, in exact fractions."""

from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from tests.support.labels import canonicalize_labels


def compute_core_distances(distances, min_samples):
    return np.sort(distances, axis=1)[:, min_samples - 1]


def compute_mutual_reachability(distances, min_samples, alpha=1.0):
    distances = distances * (1 - np.eye(len(distances)))
    cores = compute_core_distances(distances, min_samples)
    return np.maximum(distances / alpha, np.maximum.outer(cores, cores))


def compute_spanning_tree_weights(graph):
    """Return the sorted weights. The tree is built on ranks, since SciPy reads 0 as no edge."""
    values, ranks = np.unique(graph, return_inverse=True)
    tree = minimum_spanning_tree(np.triu(ranks.reshape(graph.shape) + 1, 1))
    return values[np.sort(tree.data).astype(int) - 1]


@dataclass(eq=False)
class Cluster:
    rows: np.ndarray
    birth: float
    death: float = np.inf
    exit_distances: dict = field(default_factory=dict)  # row -> last distance of membership
    children: list = field(default_factory=list)

    def compute_stability(self):
        if self.death == 0:
            return np.inf
        return sum(
            compute_density(distance) - compute_density(self.birth)
            for distance in self.exit_distances.values()
        )

    def list_subtree(self):
        return [self, *(node for child in self.children for node in child.list_subtree())]


def compute_density(distance):
    return 0 if distance == np.inf else 1 / Fraction(distance)


def build_cluster(graph, rows, birth, min_cluster_size, levels):
    cluster = Cluster(rows, birth)
    for index, level in enumerate(levels):
        n_components, components = connected_components(
            graph[np.ix_(rows, rows)] < level, directed=False
        )
        if n_components == 1:
            continue
        cluster.death = level
        cluster.exit_distances.update(dict.fromkeys(rows.tolist(), level))
        large_components = [
            rows[components == component]
            for component in np.flatnonzero(np.bincount(components) >= min_cluster_size)
        ]
        if len(large_components) != 1:
            cluster.children = [
                build_cluster(graph, child_rows, level, min_cluster_size, levels[index:])
                for child_rows in large_components
            ]
            return cluster
        rows = large_components[0]
    raise AssertionError("The cluster is still connected below the last of `levels`.")


def build_condensed_tree(graph, min_cluster_size):
    return build_cluster(
        graph,
        np.arange(len(graph)),
        np.inf,
        min_cluster_size,
        np.unique(compute_spanning_tree_weights(graph))[::-1],
    )


def select_most_stable(cluster, max_cluster_size):
    child_results = [select_most_stable(child, max_cluster_size) for child in cluster.children]
    total = sum(stability for stability, _ in child_results)
    if cluster.compute_stability() >= total and len(cluster.rows) <= max_cluster_size:
        return cluster.compute_stability(), [cluster]
    return total, [node for _, selected in child_results for node in selected]


def select_clusters(
    root,
    cluster_selection_method="eom",
    cluster_selection_epsilon=0.0,
    allow_single_cluster=False,
    max_cluster_size=np.inf,
):
    candidate_roots = [root] if allow_single_cluster else root.children
    if cluster_selection_method == "leaf":
        selected = [node for node in root.list_subtree()[1:] if not node.children]
    else:
        selected = [
            node
            for candidate_root in candidate_roots
            for node in select_most_stable(candidate_root, max_cluster_size)[1]
        ]
    parents = {
        child: node
        for candidate_root in candidate_roots
        for node in candidate_root.list_subtree()
        for child in node.children
    }

    def find_ancestor_above_epsilon(cluster):
        while cluster.birth < cluster_selection_epsilon and cluster in parents:
            cluster = parents[cluster]
        return cluster

    return set(map(find_ancestor_above_epsilon, selected))


def compute_labels(root, **selection):
    """Return the labels, the probabilities, and the selected clusters in label order."""
    labels = np.full(len(root.rows), -1)
    probabilities = np.zeros(len(root.rows))
    selected = list(select_clusters(root, **selection))
    last_exits = {
        row: distance
        for node in root.list_subtree()
        for row, distance in node.exit_distances.items()
    }
    for label, cluster in enumerate(selected):
        limit = (
            (selection.get("cluster_selection_epsilon") or root.death)
            if cluster is root
            else np.inf
        )
        for row, distance in cluster.exit_distances.items():
            if last_exits[row] <= limit:
                labels[row] = label
                probabilities[row] = 1 if distance == cluster.death else cluster.death / distance
    order = dict.fromkeys(labels[labels >= 0].tolist())
    return canonicalize_labels(labels), probabilities, [selected[label] for label in order]


def list_tree_records(root):
    """Return `(parent rows, child rows, distance)` records, independent of cluster numbering."""
    records = set()
    for cluster in root.list_subtree():
        parent_rows = frozenset(cluster.rows.tolist())
        remaining = dict(cluster.exit_distances)
        for child in cluster.children:
            records.add((parent_rows, frozenset(child.rows.tolist()), child.birth))
            for row in child.rows.tolist():
                del remaining[row]
        records |= {
            (parent_rows, frozenset([row]), distance) for row, distance in remaining.items()
        }
    return records
