"""Agglomerative clustering along the edges of a connected graph, one merge at a time.

Clusters are numbered as in a dendrogram: the rows, then the merges. An edge belongs to its higher
endpoint, and the heap holds each cluster once, keyed by the minimum edge that it owns. That edge
can only be removed, so a stale key is still a lower bound. The kernels allocate no memory.
"""

from typing import NamedTuple

import numpy as np

from ..cpu.primitives.union_find import find_root, union_sets
from ..jit.decorators import jit_function, jit_inline, jit_kernel
from ..jit.simd import offset_pointer
from ..progress import ProgressCallback
from ..protocols.neighbors import Edges

_METHODS = "ward", "average", "complete"
_WARD, _AVERAGE, _COMPLETE = range(3)
_NULL_INDEX = -1
_MAX_WORK_PER_CALL = 2**21

# The columns of `half_edges`. Edge `e` consists of the half-edges `2 * e` and `2 * e + 1`.
_TARGET, _NEXT = range(2)
# The columns of `clusters`. A cluster that has been merged has size 0.
_HEAD, _SIZE, _ROW, _NEAREST, _VISITED_BY, _VISITED_EDGE = range(6)
_HEAP_SIZE, _N_INITIALIZED, _N_MERGES = range(3)


class _LinkageGraph(NamedTuple):
    method: int
    half_edges: np.ndarray  # each cluster's linked list of outgoing edges
    costs: np.ndarray
    clusters: np.ndarray
    means: np.ndarray  # (n, d, 2) for Ward: a cluster's row, and its mean's offset from that
    heap_keys: np.ndarray
    heap_clusters: np.ndarray
    state: np.ndarray


@jit_inline
def _is_less(key: float, cluster: int, other_key: float, other: int) -> bool:
    return (key < other_key) | ((key == other_key) & (cluster < other))


@jit_inline
def _sift_up(graph: _LinkageGraph, index: int, key: float, cluster: int) -> None:
    keys = graph.heap_keys
    heap_clusters = graph.heap_clusters
    while index > 0:
        parent = (index - 1) >> 1
        if not _is_less(key, cluster, keys[parent], heap_clusters[parent]):
            break
        keys[index] = keys[parent]
        heap_clusters[index] = heap_clusters[parent]
        index = parent
    keys[index] = key
    heap_clusters[index] = cluster


@jit_inline
def _pop_heap(graph: _LinkageGraph) -> None:
    keys = graph.heap_keys
    heap_clusters = graph.heap_clusters
    last = graph.state[_HEAP_SIZE] - 1
    index = 0
    graph.state[_HEAP_SIZE] = last
    while 2 * index + 1 < last:
        child = 2 * index + 1
        child += _is_less(
            keys[child + 1], heap_clusters[child + 1], keys[child], heap_clusters[child]
        )
        if child == last:
            child -= 1
        keys[index] = keys[child]
        heap_clusters[index] = heap_clusters[child]
        index = child
    _sift_up(graph, index, keys[last], heap_clusters[last])


@jit_inline
def _compute_mean_difference(means: np.ndarray, x: int, y: int, f: int) -> float:
    """The offsets keep the precision that a mean far from the origin would lose."""
    return (means[x, f, 0] - means[y, f, 0]) + (means[x, f, 1] - means[y, f, 1])


@jit_inline
def _compute_ward_cost(graph: _LinkageGraph, a: int, b: int) -> float:
    x = graph.clusters[a, _ROW]
    y = graph.clusters[b, _ROW]
    total = 0.0
    for f in range(graph.means.shape[1]):
        difference = _compute_mean_difference(graph.means, x, y, f)
        total += difference * difference
    m = np.float64(graph.clusters[a, _SIZE])
    n = np.float64(graph.clusters[b, _SIZE])
    return total * (2 * m * n / (m + n))


@jit_function
def _push_cluster(graph: _LinkageGraph, cluster: int, is_new: bool) -> int:
    """Push `cluster`, keyed by its minimum edge to a lower cluster, if any. Return the work."""
    min_cost = np.inf
    nearest = cluster
    half_edge = np.int64(graph.clusters[cluster, _HEAD])
    work = 1
    while half_edge != _NULL_INDEX:
        other = graph.half_edges[half_edge, _TARGET]
        if _NULL_INDEX < other < cluster:
            if is_new and graph.method == _WARD:
                graph.costs[half_edge >> 1] = _compute_ward_cost(graph, cluster, other)
            if _is_less(graph.costs[half_edge >> 1], other, min_cost, nearest):
                min_cost = graph.costs[half_edge >> 1]
                nearest = other
        half_edge = np.int64(graph.half_edges[half_edge, _NEXT])
        work += 1
    if nearest != cluster:
        graph.clusters[cluster, _NEAREST] = nearest
        graph.state[_HEAP_SIZE] += 1
        _sift_up(graph, graph.state[_HEAP_SIZE] - 1, min_cost, cluster)
    return work * (1 + graph.means.shape[1] // 16)


@jit_inline
def _merge_clusters(graph: _LinkageGraph, a: int, b: int, merged: int) -> None:
    """Concatenate the edge lists of `a` and `b` into `merged`, with one edge per neighbor."""
    clusters = graph.clusters
    half_edges = graph.half_edges
    costs = graph.costs
    head = _NULL_INDEX
    size = clusters[a, _SIZE] + clusters[b, _SIZE]
    row = clusters[a, _ROW]
    fraction = clusters[b, _SIZE] / size
    for f in range(graph.means.shape[1]):
        graph.means[row, f, 1] += (
            _compute_mean_difference(graph.means, clusters[b, _ROW], row, f) * fraction
        )
    for part in a, b:
        next_half_edge = np.int64(clusters[part, _HEAD])
        while next_half_edge != _NULL_INDEX:
            half_edge = int(next_half_edge)
            other = half_edges[next_half_edge, _TARGET]
            next_half_edge = np.int64(half_edges[half_edge, _NEXT])
            if (other == _NULL_INDEX) | (other == a) | (other == b):
                continue
            if clusters[other, _VISITED_BY] != merged:
                clusters[other, _VISITED_BY] = merged
                clusters[other, _VISITED_EDGE] = half_edge >> 1
                half_edges[half_edge ^ 1, _TARGET] = merged
                half_edges[half_edge, _NEXT] = head
                head = half_edge
                continue
            half_edges[half_edge ^ 1, _TARGET] = _NULL_INDEX
            edge = clusters[other, _VISITED_EDGE]
            if graph.method == _AVERAGE:
                costs[edge] += (costs[half_edge >> 1] - costs[edge]) * fraction
            elif graph.method == _COMPLETE:
                costs[edge] = max(costs[edge], costs[half_edge >> 1])
    clusters[merged, _HEAD] = head
    clusters[merged, _SIZE] = size
    clusters[merged, _ROW] = row
    clusters[a, _SIZE] = clusters[b, _SIZE] = 0


@jit_kernel
def _link_half_edges(half_edges: np.ndarray, clusters: np.ndarray) -> None:
    for half_edge in range(len(half_edges)):
        owner = half_edges[half_edge ^ 1, _TARGET]
        half_edges[half_edge, _NEXT] = clusters[owner, _HEAD]
        clusters[owner, _HEAD] = half_edge


@jit_kernel
def _run_merge_batch(graph: _LinkageGraph, merges: Edges) -> None:
    state = graph.state
    clusters = graph.clusters
    n = len(merges.rdists) + 1
    work = 0
    while work < _MAX_WORK_PER_CALL and state[_N_MERGES] < n - 1:
        if state[_N_INITIALIZED] < n:
            cluster = state[_N_INITIALIZED]
            is_new = True
            state[_N_INITIALIZED] += 1
        else:
            cost = graph.heap_keys[0]
            cluster = np.int64(graph.heap_clusters[0])
            _pop_heap(graph)
            if not clusters[cluster, _SIZE]:
                continue
            nearest = np.int64(clusters[cluster, _NEAREST])
            n_merges = state[_N_MERGES]
            is_new = clusters[nearest, _SIZE] > 0
            if is_new:
                merges.first[n_merges] = clusters[nearest, _ROW]
                merges.second[n_merges] = clusters[cluster, _ROW]
                merges.rdists[n_merges] = cost
                _merge_clusters(graph, nearest, cluster, n + n_merges)
                cluster = n + n_merges
                state[_N_MERGES] = n_merges + 1
        work += _push_cluster(graph, cluster, is_new)


def merge_along_edges(
    method: str, edges: Edges, rows: np.ndarray, on_progress: ProgressCallback
) -> Edges:
    """Return the merges in order, with each cluster identified by one of its rows.

    `edges` must be distinct and connect all rows; `edges.costs` is overwritten. Ward computes its
    costs from `rows` and returns squared heights. For other methods, `rows` may have no columns.
    """
    n_samples = len(rows)
    n_edges = len(edges.rdists)
    means = np.zeros((*rows.shape, 2))
    means[:, :, 0] = rows
    index_dtype = np.int32 if max(n_samples, n_edges) < 2**30 else np.int64
    half_edges = np.empty((2 * n_edges, 2), index_dtype)
    clusters = np.full((2 * n_samples - 1, 6), _NULL_INDEX, index_dtype)
    half_edges[0::2, _TARGET] = edges.first
    half_edges[1::2, _TARGET] = edges.second
    clusters[:n_samples, _SIZE] = 1
    clusters[:n_samples, _ROW] = np.arange(n_samples)
    _link_half_edges(half_edges, clusters)
    state = np.zeros(3, np.int64)
    graph = _LinkageGraph(
        method=_METHODS.index(method),
        half_edges=half_edges,
        costs=edges.rdists,
        clusters=clusters,
        means=means,
        heap_keys=np.empty(n_samples),
        heap_clusters=np.empty(n_samples, index_dtype),
        state=state,
    )
    merges = Edges(
        np.empty(n_samples - 1, np.int32),
        np.empty(n_samples - 1, np.int32),
        np.empty(n_samples - 1),
    )
    while (n_merges := int(state[_N_MERGES])) < n_samples - 1:
        _run_merge_batch(graph, merges)
        on_progress(int(state[_N_MERGES]) - n_merges)
    return merges


@jit_kernel
def _select_spanning_edges(
    first: np.ndarray, second: np.ndarray, union_find: np.ndarray, out: np.ndarray
) -> None:
    count = 0
    parents = offset_pointer(union_find, 0)
    for edge in range(len(first)):
        if find_root(parents, first[edge]) != find_root(parents, second[edge]):
            union_sets(parents, first[edge], second[edge])
            out[count] = edge
            count += 1


def select_spanning_edges(edges: Edges, n_samples: int) -> Edges:
    """Return single linkage's merges from sorted `edges` that connect all rows (Kruskal)."""
    edge_indices = np.empty(n_samples - 1, np.int64)
    _select_spanning_edges(
        edges.first, edges.second, np.arange(n_samples, dtype=np.int32), edge_indices
    )
    return Edges(*(column[edge_indices] for column in edges))
