"""Linkage under a connectivity constraint. The device computes edge lengths; the host merges."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.utils import check_array

from ...backend import Backend, get_backend
from ...backend.host.graph_linkage import merge_along_edges, select_spanning_edges
from ...backend.interop import to_numpy
from ...backend.matrix import Array, Matrix, lengths_to_indptr, scatter_min, take_rows, upcast_half
from ...backend.progress import ProgressCallback
from ...backend.protocols.neighbors import Edges
from ...data.blocks import iter_block_ranges
from ..distance.host_metrics import HostDistances
from ..distance.pairwise import wrap_operands
from ..neighbors.boruvka import sort_edges_to_host
from ..neighbors.search import NeighborSearch

_BYTES_PER_EDGE = 64
_MIN_ROWS_FOR_TREE = 2048


class ConnectivityGraph(NamedTuple):
    """An undirected graph on the host."""

    lower: np.ndarray  # int32, ascending: the lower row index of each edge
    higher: np.ndarray
    component_count: int
    component_labels: np.ndarray  # components are numbered in the order of their first row

    @classmethod
    def from_matrix(cls, connectivity: Any, n_samples: int) -> Self:
        """Rows `i` and `j` are adjacent if `connectivity[i, j] + connectivity[j, i] != 0`."""
        adjacency = check_array(
            to_numpy(connectivity), accept_sparse="csr", input_name="connectivity"
        )
        if adjacency.shape != (n_samples, n_samples):
            raise ValueError(
                f"Wrong shape for the connectivity matrix: {adjacency.shape}, "
                f"for {n_samples} items."
            )
        adjacency = sparse.csr_array(adjacency, dtype=np.float64, copy=True)
        adjacency.sum_duplicates()
        upper = sparse.triu(adjacency + adjacency.T, 1, "csr")
        component_count, component_labels = connected_components(upper, directed=False)
        if component_count > 1:
            warnings.warn(
                "the number of connected components of the connectivity matrix is "
                f"{component_count} > 1. An edge is added between the closest rows of each pair "
                "of components.",
                stacklevel=2,
            )
        lower = np.repeat(np.arange(n_samples, dtype=np.int32), np.diff(upper.indptr))
        return cls(lower, upper.indices.astype(np.int32), component_count, component_labels)


def compute_constrained_merges(
    backend: Backend,
    matrix: Matrix,
    method: str,
    metric: Any,
    graph: ConnectivityGraph,
    on_progress: ProgressCallback,
) -> Edges:
    """Return the merges on the host, in merge order. Ward's heights may not be monotonic."""
    neighbor_search = NeighborSearch(backend, matrix, metric, merge_duplicates=False)
    lower, higher = _connect_components(neighbor_search, metric, graph)
    if method == "ward":
        scale = neighbor_search.points.scale
        scaled = np.multiply(upcast_half(backend.to_host(matrix)), scale, dtype=np.float64)
        edges = Edges(lower, higher, np.empty(len(lower)))
        merges = merge_along_edges(method, edges, scaled, on_progress)
        with np.errstate(over="ignore"):
            return merges._replace(rdists=np.sqrt(merges.rdists) / scale)
    lengths = _compute_edge_lengths(neighbor_search, metric, lower, higher)
    if method == "single":
        edges = sort_edges_to_host(
            backend, backend.to_device(lower), backend.to_device(higher), lengths
        )
        merges = select_spanning_edges(edges, neighbor_search.n_samples)
        on_progress(neighbor_search.n_samples - 1)
        return merges
    edges = Edges(lower, higher, backend.to_host(lengths))
    if not np.isfinite(edges.rdists.max()):
        raise ValueError(f"Some connected rows have no finite distance under metric={metric!r}.")
    return merge_along_edges(method, edges, np.empty((neighbor_search.n_samples, 0)), on_progress)


def _compute_edge_lengths(
    neighbor_search: NeighborSearch, metric: Any, lower: np.ndarray, higher: np.ndarray
) -> Array:
    backend = neighbor_search.backend
    X = neighbor_search.points
    if not (neighbor_search.is_native or neighbor_search.is_precomputed):
        host_distances = HostDistances(X, metric, neighbor_search.options)
        return backend.to_device(host_distances.compute_paired_distances(lower, higher))
    first = backend.to_device(lower)
    second = backend.to_device(higher)
    if neighbor_search.is_precomputed:
        return upcast_half(X.matrix[first, second]).astype(np.float64)
    return neighbor_search.rdist_to_dist(
        backend.distance.compute_paired_rdists(X, first, X, second)
    )


def _connect_components(
    neighbor_search: NeighborSearch, metric: Any, graph: ConnectivityGraph
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted edges, plus one between the closest rows of each pair of components."""
    if graph.component_count == 1:
        return graph.lower, graph.higher
    added_edge_count = graph.component_count * (graph.component_count - 1) // 2
    operation = (
        f"Connecting each pair of the connectivity matrix's {graph.component_count:,} components"
    )
    get_backend("cpu").check_available_memory(_BYTES_PER_EDGE * added_edge_count, operation)
    pairs = [(graph.lower, graph.higher), *_iter_connecting_edges(neighbor_search, metric, graph)]
    first, second = (np.concatenate(column).astype(np.int64) for column in zip(*pairs, strict=True))
    keys = np.sort(np.minimum(first, second) << 32 | np.maximum(first, second))
    return (keys >> 32).astype(np.int32), keys.astype(np.int32)


def _iter_connecting_edges(
    neighbor_search: NeighborSearch, metric: Any, graph: ConnectivityGraph
) -> Iterator[tuple[Any, Any]]:
    """Yield the edges from each component to all later ones.

    Ties go to the lowest row of the later component.
    """
    backend = neighbor_search.backend
    xp = backend.xp
    order = np.argsort(graph.component_labels, kind="stable")
    offsets = lengths_to_indptr(np, np.bincount(graph.component_labels)).tolist()
    members = backend.to_device(order)
    sorted_labels = backend.to_device(graph.component_labels[order])
    for component in range(graph.component_count - 1):
        member_indices = members[offsets[component] : offsets[component + 1]]
        later_indices = members[offsets[component + 1] :]
        nearest, rdists = _find_nearest_members(
            neighbor_search, metric, later_indices, member_indices
        )
        later_count = graph.component_count - component - 1
        later_labels = sorted_labels[offsets[component + 1] :] - (component + 1)
        min_rdists = xp.full(later_count, np.inf)
        scatter_min(xp, min_rdists, later_labels, rdists)
        closest = xp.flatnonzero(rdists == min_rdists.take(later_labels))
        closest = closest.take(
            xp.searchsorted(later_labels.take(closest), xp.arange(later_count, dtype=np.int32))
        )
        yield (
            backend.to_host(member_indices.take(nearest.take(closest))),
            backend.to_host(later_indices.take(closest)),
        )


def _find_nearest_members(
    neighbor_search: NeighborSearch, metric: Any, query_indices: Array, member_indices: Array
) -> tuple[Array, Array]:
    """Return each query's nearest member, as an index into `member_indices`, and its rdist."""
    backend = neighbor_search.backend
    xp = backend.xp
    matrix = neighbor_search.points.matrix
    if neighbor_search.is_precomputed:
        nearest = xp.empty(len(query_indices), np.int64)
        for start, stop in iter_block_ranges(len(query_indices), len(member_indices)):
            nearest[start:stop] = upcast_half(
                matrix[query_indices[start:stop, None], member_indices]
            ).argmin(axis=1)
        rdists = upcast_half(matrix[query_indices, member_indices.take(nearest)])
        return nearest, rdists.astype(np.float64)
    query_rows = take_rows(xp, matrix, query_indices)
    members = take_rows(xp, matrix, member_indices)
    if neighbor_search.is_native and len(member_indices) < _MIN_ROWS_FOR_TREE:
        X, Y = wrap_operands(backend, query_rows, members, neighbor_search.points.metric)
        nearest = backend.distance.compute_argmin(X, Y)
        row_indices = xp.arange(X.n_samples, dtype=np.int32)
        return nearest, backend.distance.compute_paired_rdists(X, row_indices, Y, nearest)
    member_search = NeighborSearch(
        backend, members, metric, neighbor_search.options, merge_duplicates=False
    )
    queries = member_search.validate_operand(query_rows)
    nearest, rdists = member_search.select_index(queries).find_k_nearest(1, queries)
    return nearest.reshape(-1), rdists.reshape(-1)
