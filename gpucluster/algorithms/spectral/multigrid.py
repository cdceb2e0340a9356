"""Aggregation-based algebraic multigrid: an approximate inverse of a graph Laplacian.

Each level is scaled to a unit diagonal, so its matrix is `I - adjacency`. Plain aggregation makes
the coarse matrix too stiff, which two Chebyshev steps on the coarse level compensate for (the AMLI
cycle of Axelsson and Vassilevski).
"""

from typing import NamedTuple

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array, CsrMatrix, count_values, lengths_to_indptr
from .graphs import (
    CooEntries,
    build_symmetric_graph,
    compute_row_sums,
    get_upper_edges,
    invert_permutation,
    scale_and_permute,
)

MAX_COARSEST_NODES = 96
"""Levels of up to this many nodes are inverted on the host."""

_STRENGTH_THRESHOLD = 0.4  # relative to a node's maximum edge weight
_MAX_ROOT_SELECTION_ROUNDS = 8  # the few undecided nodes then join a neighbor
_DAMPING = 0.8
_CHEBYSHEV_STEP_SIZES = 2.24, 0.867  # the reciprocal Chebyshev points of [0.3, 1.3]
_LEVEL_COST_BUDGET = 1.0  # max cost of all visits to a level, relative to the finest level
_CALL_COST = 20_000  # the fixed cost of a visit, in matrix entries
_SMALLEST_NORMAL = float(np.finfo(np.float64).tiny)


class MultigridLevel(NamedTuple):
    adjacency: CsrMatrix
    restriction: CsrMatrix  # to the next coarser level
    prolongation: CsrMatrix  # from the next coarser level


class Multigrid:
    """Approximately inverts `L + diag(diagonal_shift)`, scaled symmetrically to a unit diagonal.

    The rows of a block are in `order`, which keeps each aggregate contiguous, and so each node
    close to its neighbors in memory.
    """

    def __init__(
        self,
        backend: Backend,
        graph: CsrMatrix,
        edges: CooEntries,
        degrees: Array,
        diagonal_shift: Array,
        rng: np.random.Generator,
    ) -> None:
        xp = backend.xp
        self.backend = backend
        finer_levels = []
        diagonal_shift = xp.maximum(diagonal_shift, _SMALLEST_NORMAL)
        self.diagonal = diagonal = degrees + diagonal_shift
        while graph.shape[0] > MAX_COARSEST_NODES:
            aggregates, aggregate_count = _aggregate_nodes(backend, graph, rng)
            finer_levels.append((graph, diagonal, aggregates))
            edges = CooEntries(
                aggregates.take(edges.rows), aggregates.take(edges.columns), edges.weights
            )
            graph = build_symmetric_graph(
                backend, edges.apply_mask(xp, edges.rows != edges.columns), aggregate_count
            )
            edges = get_upper_edges(xp, graph)
            diagonal_shift = backend.spectral.coo_to_csr(
                aggregates,
                xp.zeros(len(aggregates), np.int32),
                diagonal_shift,
                (aggregate_count, 1),
            ).data
            diagonal = compute_row_sums(backend, graph) + diagonal_shift

        self.order = xp.arange(graph.shape[0])
        sqrt_diagonal = xp.sqrt(diagonal)
        self.adjacency = scale_and_permute(xp, graph, 1 / sqrt_diagonal, self.order)
        self.inverse = _invert_coarsest_level(backend, self.adjacency)
        self.levels: list[MultigridLevel] = []
        while finer_levels:
            graph, diagonal, aggregates = finer_levels.pop()
            coarse_positions = invert_permutation(xp, self.order).take(aggregates)
            self.order = xp.argsort(coarse_positions, kind="stable")
            coarse_sqrt_diagonal = sqrt_diagonal
            sqrt_diagonal = xp.sqrt(diagonal)
            weights = (sqrt_diagonal / coarse_sqrt_diagonal.take(aggregates)).take(self.order)
            coarse = self.adjacency
            self.adjacency = scale_and_permute(xp, graph, 1 / sqrt_diagonal, self.order)
            transfers = _build_transfer_operators(
                backend, coarse_positions.take(self.order), weights, coarse.shape[0]
            )
            self.levels.insert(0, MultigridLevel(self.adjacency, *transfers))
        self.visit_counts = [1]  # per level, in one cycle
        for level in self.levels[1:]:
            doubled_cost = 2 * self.visit_counts[-1] * _estimate_level_cost(level.adjacency)
            visits_twice = doubled_cost <= _LEVEL_COST_BUDGET * _estimate_level_cost(self.adjacency)
            self.visit_counts.append(self.visit_counts[-1] * (1 + visits_twice))
        self.visit_counts.append(self.visit_counts[-1])

    def run_cycle(self, block: Array, depth: int = 0, gain: float = 1.0) -> Array:
        multiply_sparse = self.backend.spectral.multiply_sparse
        if depth == len(self.levels):
            return multiply_sparse(self.inverse, block, gain)
        adjacency, restriction, prolongation = self.levels[depth]
        # A damped Jacobi step, the coarse correction and another step, all divided by the damping.
        coarse = multiply_sparse(
            restriction, multiply_sparse(adjacency, block, _DAMPING, (1 - _DAMPING, block)), 1.0
        )
        if self.visit_counts[depth + 1] > self.visit_counts[depth]:
            correction = self.run_cycle(coarse, depth + 1, _CHEBYSHEV_STEP_SIZES[0])
            coarse_adjacency = self.levels[depth + 1].adjacency
            residual = multiply_sparse(
                coarse_adjacency, correction, 1.0, (-1.0, correction), (1.0, coarse)
            )
            correction += self.run_cycle(residual, depth + 1, _CHEBYSHEV_STEP_SIZES[1])
        else:
            correction = self.run_cycle(coarse, depth + 1)
        approximation = multiply_sparse(prolongation, correction, 1 / _DAMPING, (1.0, block))
        gain *= _DAMPING
        return multiply_sparse(
            adjacency,
            approximation,
            gain * _DAMPING,
            (gain * (1 - _DAMPING), approximation),
            (gain, block),
        )


def _estimate_level_cost(adjacency: CsrMatrix) -> int:
    return len(adjacency.data) + 4 * adjacency.shape[0] + _CALL_COST


def _aggregate_nodes(
    backend: Backend, graph: CsrMatrix, rng: np.random.Generator
) -> tuple[Array, int]:
    """Return each node's aggregate, and the aggregate count: at most `n_nodes / 2 + 1`.

    Roots are selected so that strong edges rarely connect two of them. Each root aggregates its
    strongly connected neighbors.
    """
    xp = backend.xp
    n_nodes = graph.shape[0]
    nodes = xp.arange(n_nodes, dtype=np.int32)
    ranks = backend.to_device(rng.permutation(n_nodes) + 1)
    undecided = nodes  # in `ranks`, 0 marks a non-root, and a value above `n_nodes` a root
    for _ in range(_MAX_ROOT_SELECTION_ROUNDS):
        max_neighbor_ranks = ranks.take(
            backend.spectral.find_max_rank_neighbors(graph, undecided, ranks, _STRENGTH_THRESHOLD)
        )
        own_ranks = ranks.take(undecided)
        ranks[undecided] = xp.where(
            max_neighbor_ranks > n_nodes,
            0,
            xp.where(max_neighbor_ranks <= own_ranks, own_ranks + n_nodes, own_ranks),
        )
        undecided = undecided.take(
            xp.flatnonzero((max_neighbor_ranks > own_ranks) & (max_neighbor_ranks <= n_nodes))
        )
        if not len(undecided):
            break
    is_root = (ranks > n_nodes).astype(np.int64)
    component_labels = nodes.copy()
    members = nodes.take(xp.flatnonzero(is_root == 0))
    backend.primitives.union_pairs(
        component_labels,
        members,
        backend.spectral.find_max_rank_neighbors(graph, members, is_root, _STRENGTH_THRESHOLD),
    )
    singletons = nodes.take(xp.flatnonzero(count_values(xp, component_labels, n_nodes) == 1))
    if len(singletons):
        neighbors = backend.spectral.find_max_rank_neighbors(graph, singletons, is_root, 1.0)
        first_edgeless = xp.where(neighbors == singletons, singletons, n_nodes).min()
        backend.primitives.union_pairs(
            component_labels,
            singletons,
            xp.where(neighbors == singletons, first_edgeless, neighbors),
        )
    aggregate_ids = (xp.cumsum(component_labels == nodes) - 1).astype(np.int32)
    return aggregate_ids.take(component_labels), int(aggregate_ids[-1]) + 1


def _build_transfer_operators(
    backend: Backend, aggregates: Array, weights: Array, aggregate_count: int
) -> tuple[CsrMatrix, CsrMatrix]:
    """Return the restriction and the prolongation, for nodes sorted by `aggregates`."""
    xp = backend.xp
    n_nodes = len(aggregates)
    offsets = lengths_to_indptr(xp, count_values(xp, aggregates, aggregate_count))
    nodes = xp.arange(n_nodes, dtype=np.int32)
    restriction = CsrMatrix(weights, nodes, offsets, (aggregate_count, n_nodes))
    node_offsets = xp.arange(n_nodes + 1, dtype=np.int64)
    prolongation = CsrMatrix(weights, aggregates, node_offsets, (n_nodes, aggregate_count))
    return restriction, prolongation


def _invert_coarsest_level(backend: Backend, adjacency: CsrMatrix) -> CsrMatrix:
    rows, columns, weights = map(backend.to_host, CooEntries.from_csr(backend.xp, adjacency))
    matrix = np.eye(adjacency.shape[0])
    matrix[rows, columns] = -weights
    values, vectors = np.linalg.eigh(matrix)
    return backend.distance.dense_to_csr(
        backend.to_device(vectors / np.maximum(values, 1e-14) @ vectors.T)
    )
