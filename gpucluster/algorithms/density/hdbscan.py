"""HDBSCAN: from the spanning tree of mutual reachabilities to labels, predictions and tables."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...backend import Backend
from ...backend.host.condensed import (
    ClusterSelection,
    SelectionParams,
    condense_tree,
    extract_clusters,
    to_record_array,
)
from ...backend.host.dendrogram import NOISE, Dendrogram, build_dendrogram, cut_dendrogram
from ...backend.matrix import Matrix
from ...backend.protocols.neighbors import Edges
from ...data.finite_rows import NonFiniteRows
from ..neighbors.search import NeighborSearch
from .reachability import build_reachability_tree, find_nearest_reachability


class HDBSCANFit(NamedTuple):
    """The state of a fitted model, on the host. Row indices count only the finite rows."""

    non_finite_rows: NonFiniteRows
    tree: Dendrogram
    labels: np.ndarray
    max_reachabilities: np.ndarray
    selection_params: dict[str, Any]  # the parameters that select clusters
    metric: Any
    options: dict[str, Any]
    min_samples: int
    alpha: float


def fit_hdbscan(
    neighbor_search: NeighborSearch,
    non_finite_rows: NonFiniteRows,
    metric: Any,
    min_samples: int,
    alpha: float,
    max_distance: float,
    selection_options: dict[str, Any],
    verbose: int,
) -> tuple[HDBSCANFit, ClusterSelection, Edges]:
    """Cluster the finite rows. The returned edges are those of the minimum spanning tree."""
    edges = build_reachability_tree(neighbor_search, min_samples, alpha, max_distance, verbose)
    tree = build_dendrogram(*edges)
    selection = select_clusters(tree, selection_options)
    labels = selection.labels.astype(np.int32)  # a copy, since users may overwrite `labels_`
    fit = HDBSCANFit(
        non_finite_rows,
        tree,
        labels,
        selection.max_reachabilities,
        selection_options,
        metric,
        neighbor_search.options,
        min_samples,
        alpha,
    )
    return fit, selection, edges


def select_clusters(tree: Dendrogram, selection_options: dict[str, Any]) -> ClusterSelection:
    n_samples = len(tree.row_parents)
    selection_params = SelectionParams(
        selects_leaves=selection_options["cluster_selection_method"] == "leaf",
        allow_single_cluster=bool(selection_options["allow_single_cluster"]),
        epsilon=float(selection_options["cluster_selection_epsilon"]),
        max_cluster_size=min(n_samples, int(selection_options["max_cluster_size"] or n_samples)),
    )
    return extract_clusters(
        condense_tree(tree, int(selection_options["min_cluster_size"])), selection_params
    )


def cut_at_distance(tree: Dendrogram, cut_distance: float, min_cluster_size: int) -> np.ndarray:
    """Return the labels after all merges below `cut_distance`."""
    return cut_dendrogram(tree, int(tree.heights.searchsorted(cut_distance)), min_cluster_size)


def build_fitted_index(backend: Backend, fit: HDBSCANFit, matrix: Matrix) -> NeighborSearch:
    """Build the neighbor search over the finite rows of the fitted `matrix`."""
    return NeighborSearch(
        backend, fit.non_finite_rows.drop_non_finite(backend, matrix), fit.metric, fit.options
    )


def predict_labels(
    backend: Backend, fit: HDBSCANFit, matrix: Matrix, get_index: Callable[[Matrix], NeighborSearch]
) -> np.ndarray:
    """`get_index` receives the finite rows of `matrix`, and returns the fitted search."""
    non_finite_rows = (
        NonFiniteRows()
        if fit.metric == "precomputed"
        else NonFiniteRows.from_matrix(backend, matrix)
    )
    queries = non_finite_rows.drop_non_finite(backend, matrix)
    if not queries.shape[0]:
        return non_finite_rows.expand_to_all_rows(np.empty(0, np.intp))
    neighbor_search = get_index(queries)
    result = find_nearest_reachability(
        neighbor_search, neighbor_search.validate_operand(queries), fit.min_samples, fit.alpha
    )
    nearest, reachability = map(backend.to_host, result)
    labels = fit.labels[nearest].astype(np.intp)
    labels[~(reachability <= np.append(fit.max_reachabilities, -np.inf)[labels])] = NOISE
    return non_finite_rows.expand_to_all_rows(labels)


def build_condensed_table(fit: HDBSCANFit, n_samples: int) -> np.ndarray:
    """`n_samples` includes the rows that are not finite."""
    tree = condense_tree(fit.tree, int(fit.selection_params["min_cluster_size"]))
    return to_record_array(tree, fit.non_finite_rows.get_finite_indices(len(fit.labels)), n_samples)


def build_edge_table(edges: Edges, row_indices: np.ndarray) -> np.ndarray:
    """The table is fully sorted, so it is identical on every device."""
    lower, higher = np.sort([row_indices[edges.first], row_indices[edges.second]], axis=0)
    return np.column_stack([lower, higher, edges.rdists])[np.lexsort((higher, lower, edges.rdists))]


def build_merge_table(fit: HDBSCANFit) -> np.ndarray:
    """Non-finite rows merge last, one at a time, at an infinite distance."""
    tree = fit.tree
    non_finite_rows = fit.non_finite_rows
    finite_indices = non_finite_rows.get_finite_indices(len(tree.row_parents))
    non_finite_indices = np.flatnonzero(
        0 if non_finite_rows.codes is None else non_finite_rows.codes
    )
    n_samples = len(finite_indices) + len(non_finite_indices)
    merge_count = len(finite_indices) - 1
    nodes = np.concatenate([finite_indices, n_samples + np.arange(merge_count - 1)])
    order = np.argsort(np.concatenate([tree.row_parents, tree.parents[:-1]]), kind="stable")
    children = nodes[order].reshape(-1, 2)
    extra_merges = np.arange(len(non_finite_indices))
    columns = {
        "left_node": np.concatenate([children[:, 0], non_finite_indices]),
        "right_node": np.concatenate([children[:, 1], n_samples + merge_count - 1 + extra_merges]),
        "value": np.concatenate([tree.heights, np.full(len(non_finite_indices), np.inf)]),
        "cluster_size": np.concatenate([tree.sizes, len(finite_indices) + 1 + extra_merges]),
    }
    fields = [(name, column.dtype) for name, column in columns.items()]
    return np.rec.fromarrays(list(columns.values()), fields).view(np.ndarray)
