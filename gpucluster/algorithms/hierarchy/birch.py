"""BIRCH (Zhang, Ramakrishnan and Livny, 1996): the host inserts rows, the device labels them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...backend import Backend
from ...backend.host.cf_tree import FeatureTree
from ...backend.matrix import Array, CsrMatrix, Matrix, upcast_half
from ...backend.metric import EUCLIDEAN, Metric
from ...backend.points import Points
from ...data.blocks import iter_block_ranges
from ...data.dataset import Dataset
from ...data.shards import RowBlock
from ..distance.pairwise import wrap_operands
from ..neighbors.knn import find_nearest_centers
from ..progress import track_progress


class QueuedBatch(NamedTuple):
    """Rows queued for insertion, as a node of an immutable linked list."""

    rows: np.ndarray  # a dense copy on the host
    scale: float
    threshold: float
    branching_factor: int
    previous: QueuedBatch | None
    total_row_count: int


def enqueue_batch(
    queue: QueuedBatch | None, X: Points, threshold: float, branching_factor: int
) -> QueuedBatch:
    """`X.scale` rejects NaN and infinity now, so the later insertion cannot."""
    total_row_count = X.n_samples + (queue.total_row_count if queue else 0)
    rows = np.array(_get_host_rows(X, 0, X.n_samples))
    return QueuedBatch(rows, X.scale, threshold, branching_factor, queue, total_row_count)


def insert_queue(base_tree: FeatureTree, queue: QueuedBatch | None) -> FeatureTree:
    """Return a tree with the rows of `base_tree`, then of `queue`. `base_tree` is unchanged."""
    batches = []
    while queue:
        batches.append(queue)
        queue = queue.previous
    if not batches:
        return base_tree
    tree = base_tree.copy_with_scale(min(batch.scale for batch in batches))
    for rows, _, threshold, branching_factor, _, _ in reversed(batches):
        for start, stop in _split_rows(tree, len(rows), rows.shape[1], branching_factor):
            tree.insert_rows(rows[start:stop], threshold, branching_factor)
    tree.shrink_to_fit()
    return tree


def _split_rows(
    tree: FeatureTree, n_samples: int, n_features: int, branching_factor: int
) -> Iterator[tuple[int, int]]:
    """Return row ranges that are short enough for `KeyboardInterrupt` to be delivered promptly."""
    entry_count = min(branching_factor, tree.rows_seen + n_samples)
    return iter_block_ranges(n_samples, n_features * max(16, entry_count / 4))


def _get_host_rows(X: Points, start: int, stop: int) -> np.ndarray:
    rows = (
        X.take_dense_rows(X.backend.xp.arange(start, stop)) if X.is_sparse else X.matrix[start:stop]
    )
    return upcast_half(X.backend.to_host(rows))


def build_cf_tree(
    data: Dataset,
    base_tree: FeatureTree | None,
    threshold: float,
    branching_factor: int,
    verbose: int,
) -> FeatureTree:
    """Return a tree with the rows of `base_tree`, then of `data`. `base_tree` is unchanged."""
    scale = data.reference_points.scale
    tree = (
        FeatureTree(data.n_features, scale)
        if base_tree is None
        else base_tree.copy_with_scale(scale)
    )

    def insert_block(block: RowBlock) -> None:
        X = block.X
        for start, stop in _split_rows(tree, X.n_samples, X.n_features, branching_factor):
            tree.insert_rows(_get_host_rows(X, start, stop), threshold, branching_factor)
            on_progress(stop - start)

    with track_progress(verbose, "Birch", data.n_samples, "row") as on_progress:
        data.map_blocks(insert_block)
    tree.shrink_to_fit()
    return tree


def find_nearest_subclusters(backend: Backend, matrix: Matrix, centers: Array) -> Array:
    if isinstance(matrix, CsrMatrix):
        return backend.distance.compute_argmin(
            *wrap_operands(backend, matrix, centers, Metric(EUCLIDEAN))
        )
    return find_nearest_centers(backend, matrix, centers, None)
