"""BIRCH's clustering feature tree: memory management, and read-only views of its nodes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..cpu.backend import CpuBackend
from ..jit.threads import allocate_aligned
from .cf_insertion import (
    BLOCK_SIZE,
    FIRST_BLOCK,
    N_BLOCKS,
    N_ENTRIES,
    N_LEVELS,
    N_NODES,
    NEXT_LEAF,
    NULL_INDEX,
    ROOT,
    InsertionWorkspace,
    Tables,
    insert_rows,
    list_leaf_entries,
)


class FeatureTree:
    """Stores coordinates multiplied by `scale`, a power of two that keeps their squares finite."""

    def __init__(self, n_features: int, scale: float) -> None:
        self.scale = scale
        self.rows_seen = 0
        state = np.zeros(5, np.int64)
        leaf = np.zeros((1, FIRST_BLOCK), np.int32)
        state[:] = (0, 1, 1, 0, NULL_INDEX)
        leaf[0, NEXT_LEAF] = NULL_INDEX
        means = np.zeros((0, n_features, BLOCK_SIZE))
        lanes = np.zeros((0, BLOCK_SIZE))
        self.tables = Tables(
            state=state,
            nodes=leaf,
            means=means,
            counts=lanes,
            deviations=lanes,
            children=lanes.astype(np.int32),
        )

    def copy_with_scale(self, scale: float) -> FeatureTree:
        """Return a copy whose scale is at most `scale`."""
        tree = FeatureTree(self.tables.means.shape[1], min(scale, self.scale))
        tree.rows_seen = self.rows_seen
        tree.tables = _resize_tables(self.tables)
        if tree.scale != self.scale:
            shift = math.frexp(tree.scale)[1] - math.frexp(self.scale)[1]
            np.ldexp(tree.tables.means, shift, out=tree.tables.means)
            np.ldexp(tree.tables.deviations, 2 * shift, out=tree.tables.deviations)
        return tree

    def insert_rows(self, rows: np.ndarray, threshold: float, branching_factor: int) -> None:
        """Add each dense, finite row to its nearest entry if its radius stays <= `threshold`."""
        rows = np.multiply(rows, self.scale, dtype=np.float64, order="C")
        self.rows_seen += len(rows)
        max_entries = min(branching_factor, self.rows_seen)
        radius = threshold * self.scale
        width = max(self.tables.nodes.shape[1], FIRST_BLOCK + max_entries // BLOCK_SIZE + 1)
        while len(rows):
            max_levels = self._reserve_capacity(width)
            path = np.empty((max_levels, 2), np.int64)
            rdists = np.empty((2, BLOCK_SIZE * width))
            scratch = InsertionWorkspace(path, np.empty(rows.shape[1]), rdists)
            rows = rows[insert_rows(self.tables, rows, radius * radius, max_entries, scratch) :]

    def shrink_to_fit(self) -> None:
        """Release the unused capacity."""
        self.tables = _resize_tables(self.tables)

    def get_leaf_means(self) -> np.ndarray:
        return self.get_means(self.list_subclusters())

    def list_subclusters(self) -> np.ndarray:
        """Return the entry indices of all leaves, in leaf order."""
        entries = np.empty(self.tables.counts.size, np.int64)
        return entries[: list_leaf_entries(self.tables, entries)]

    def get_means(self, entries: np.ndarray | int) -> np.ndarray:
        return self.tables.means[entries // BLOCK_SIZE, :, entries % BLOCK_SIZE] / self.scale

    @property
    def root(self) -> Node:
        return Node(self, int(self.tables.state[ROOT]))

    def _reserve_capacity(self, width: int) -> int:
        """Reserve capacity for a split on every level, and return the resulting level count."""
        tables = self.tables
        max_levels = int(self.tables.state[N_LEVELS]) + 1
        node_capacity = int(tables.state[N_NODES]) + max_levels
        block_capacity = int(tables.state[N_BLOCKS]) + max_levels * width
        if node_capacity > len(tables.nodes) or width > tables.nodes.shape[1]:
            self.tables = tables._replace(
                nodes=_pad_array(tables.nodes, (2 * node_capacity, width))
            )
        if block_capacity > len(tables.means):
            self.tables = _resize_tables(self.tables, len(self.tables.nodes), 2 * block_capacity)
        return max_levels


def _pad_array(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    padded = np.zeros(shape, array.dtype)
    padded[: len(array), : array.shape[1]] = array
    return padded


def _resize_tables(tables: Tables, node_capacity: int = 0, block_capacity: int = 0) -> Tables:
    """Return a copy with the given capacities, or the sizes in use if those are larger."""
    n_nodes = int(tables.state[N_NODES])
    n_blocks = int(tables.state[N_BLOCKS])
    shape = max(block_capacity, n_blocks), *tables.means.shape[1:]
    CpuBackend().check_available_memory(8 * math.prod(shape), "Birch's tree at this threshold")
    means = allocate_aligned(math.prod(shape), np.float64).reshape(shape)
    means[:n_blocks] = tables.means[:n_blocks]
    return Tables(
        np.array(tables.state),
        _pad_array(tables.nodes[:n_nodes], (max(node_capacity, n_nodes), tables.nodes.shape[1])),
        means,
        *(_pad_array(table[:n_blocks], (len(means), BLOCK_SIZE)) for table in tables[3:]),
    )


@dataclass(frozen=True)
class Node:
    """A node with scikit-learn's attributes. `NULL_INDEX` is the dummy leaf before the first."""

    tree: FeatureTree
    number: int

    @property
    def subclusters_(self) -> list[Subcluster]:
        return [Subcluster(self.tree, entry) for entry in self._get_entries().tolist()]

    @property
    def centroids_(self) -> np.ndarray:
        return self.tree.get_means(self._get_entries())

    @property
    def squared_norm_(self) -> np.ndarray:
        return np.square(self.centroids_).sum(axis=1)

    @property
    def is_leaf(self) -> bool:
        return bool((self.tree.tables.children.flat[self._get_entries()] == NULL_INDEX).all())

    @property
    def next_leaf_(self) -> Node | None:
        node_index = (
            0 if self.number == NULL_INDEX else int(self.tree.tables.nodes[self.number, NEXT_LEAF])
        )
        return Node(self.tree, node_index) if node_index != NULL_INDEX and self.is_leaf else None

    @property
    def prev_leaf_(self) -> Node | None:
        if self.number == NULL_INDEX or not self.is_leaf:
            return None
        predecessors = np.flatnonzero(self.tree.tables.nodes[:, NEXT_LEAF] == self.number)
        return Node(self.tree, int(predecessors[0]) if len(predecessors) else NULL_INDEX)

    def _get_entries(self) -> np.ndarray:
        fields = self.tree.tables.nodes[self.number].astype(np.int64)
        ranks = np.arange(0 if self.number == NULL_INDEX else fields[N_ENTRIES])
        return BLOCK_SIZE * fields[FIRST_BLOCK + ranks // BLOCK_SIZE] + ranks % BLOCK_SIZE


@dataclass(frozen=True)
class Subcluster:
    """An entry with scikit-learn's attributes."""

    tree: FeatureTree
    entry: int

    @property
    def n_samples_(self) -> int:
        return int(self.tree.tables.counts.flat[self.entry])

    @property
    def centroid_(self) -> np.ndarray:
        return self.tree.get_means(self.entry)

    @property
    def radius(self) -> float:
        deviation = self.tree.tables.deviations.flat[self.entry]
        return math.sqrt(deviation / self.n_samples_) / self.tree.scale

    @property
    def child_(self) -> Node | None:
        child = int(self.tree.tables.children.flat[self.entry])
        return None if child == NULL_INDEX else Node(self.tree, child)

    @property
    def linear_sum_(self) -> np.ndarray:
        return self.centroid_ * self.n_samples_

    @property
    def sq_norm_(self) -> float:
        return float(np.square(self.centroid_).sum())

    @property
    def squared_sum_(self) -> float:
        return (self.radius * self.radius + self.sq_norm_) * self.n_samples_
