"""Centers from labels: means by exact running sums, and weighted medians."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from ...backend.matrix import Array, upcast_half
from ...backend.metric import COSINE, MANHATTAN
from ...backend.points import Points
from ...backend.protocols.fixed_point import FixedPointSums, allocate_fixed_point_sums
from ...data.dataset import (
    Dataset,
    StreamingDataset,
    as_dataset,
    to_result_array,
)
from ...data.labels import Labels
from ...data.shards import RowBlock, Shard, make_cache_key
from ...data.weights import Weights
from .sparse_medians import compute_sparse_medians
from .streamed_medians import compute_streamed_medians

CLUSTER_WEIGHT, SQUARED_SHIFT = range(2)
"""Row indices of `iteration_stats`. A cluster's weight is zero only if it is empty."""


class Labeling(Protocol):
    def iter_block_labels(self, shard: Shard) -> Iterator[tuple[RowBlock, Array]]:
        """Yield each block with its int32 labels."""


class FixedLabeling(NamedTuple):
    labels: Labels

    def iter_block_labels(self, shard: Shard) -> Iterator[tuple[RowBlock, Array]]:
        return ((block, self.labels.get_block_codes(block)) for block in shard.iter_blocks())


class MeanUpdate:
    def __init__(self, data: Dataset, weights: Weights, n_clusters: int) -> None:
        self.data = data
        self.X = data.reference_points
        self.iteration_stats = data.backend.xp.zeros((2, n_clusters))
        self.task_args = make_cache_key(), n_clusters, weights

    def __call__(
        self, labeling: Labeling, centers: Array, is_incremental: bool = True
    ) -> tuple[Array, Array]:
        """If `is_incremental`, `centers` are the last result: unchanged clusters are skipped."""
        backend = self.X.backend
        sums = self.data.map_reduce(_update_shard_sums, _merge_sums, *self.task_args, labeling)
        if not self.data.is_local:
            limbs, limb_units, changed = map(
                backend.to_device, (sums.limbs, sums.limb_units, sums.changed)
            )
            sums = sums._replace(limbs=limbs, limb_units=limb_units, changed=changed)
        if not (is_incremental and self.data.is_local):  # a restarted worker loses `changed`
            sums.changed.fill(1)
        means = backend.kmeans.compute_cluster_means(
            self.X, sums, centers, self.iteration_stats, None
        )
        return means, self.iteration_stats.copy()


def get_running_sums(
    shard: Shard, cache_key: int, n_clusters: int, weights: Weights
) -> tuple[FixedPointSums, dict[int, Array]]:
    """Return the shard's sums and, keyed by block start, the labels that they reflect."""

    def allocate_sums() -> tuple[FixedPointSums, dict[int, Array]]:
        xp = shard.backend.xp
        previous_labels = {
            block.start: xp.full(block.n_samples, -1, np.int32) for block in shard.blocks
        }
        sums = allocate_fixed_point_sums(
            shard.reference_points, n_clusters, weights.n_samples, weights.min_weight
        )
        return sums, previous_labels

    return shard.get_or_compute("sums", cache_key, allocate_sums)


def _update_shard_sums(
    shard: Shard, cache_key: int, n_clusters: int, weights: Weights, labeling: Labeling
) -> FixedPointSums:
    """Update the shard's sums from the rows whose label changed, and return them."""
    backend = shard.backend
    sums, previous_labels = get_running_sums(shard, cache_key, n_clusters, weights)
    for block, labels in labeling.iter_block_labels(shard):
        backend.kmeans.update_cluster_sums(
            block.X,
            weights.get_block_weights(block).device,
            labels,
            previous_labels[block.start],
            sums,
        )
    return sums


def _merge_sums(parts: list[FixedPointSums]) -> FixedPointSums:
    return parts[0]._replace(limbs=sum(part.limbs for part in parts))


class MedianUpdate:
    def __init__(self, data: Dataset, weights: Weights, n_clusters: int) -> None:
        self.data = data
        self.weights = weights

    def __call__(
        self, labeling: Labeling, centers: Array, is_incremental: bool = True
    ) -> tuple[Array, Array]:
        data = self.data
        X = self.data.reference_points
        labels = data.concatenate_results(data.map_shards(_collect_labels, labeling)[0])
        if isinstance(data, StreamingDataset):
            new_centers, cluster_weights = compute_streamed_medians(
                data, self.weights, labels, centers
            )
        else:
            new_centers, cluster_weights = compute_medians(X, self.weights, labels, centers)
        return new_centers, X.backend.xp.stack(
            [cluster_weights.astype(np.float64), compute_squared_shifts(X, centers, new_centers)]
        )


def _collect_labels(shard: Shard, labeling: Labeling) -> list[Array]:
    return [to_result_array(block, labels) for block, labels in labeling.iter_block_labels(shard)]


def compute_medians(
    X: Points, weights: Weights, labels: Array, centers: Array
) -> tuple[Array, Array]:
    """Like the primitive `compute_cluster_medians`, but also for sparse rows."""
    if (fixed_point_weights := weights.fixed_point_weights) is not None:
        labels = X.backend.xp.where(fixed_point_weights > 0, labels, np.int32(len(centers)))
    if X.is_sparse:
        return compute_sparse_medians(X, fixed_point_weights, labels, centers)
    # A batch may have a narrower dtype than the centers; midpoints use the wider dtype.
    needs_upcast = X.dtype.itemsize < centers.dtype.itemsize
    rows = X.wrap_operand(upcast_half(X.matrix).astype(centers.dtype)) if needs_upcast else X
    return X.backend.kmeans.compute_cluster_medians(rows, fixed_point_weights, labels, centers)


def make_center_update(
    data: Dataset, weights: Weights, n_clusters: int
) -> MeanUpdate | MedianUpdate:
    """Return a callable from a labeling and centers to new centers and `iteration_stats`."""
    update_class = MedianUpdate if data.metric.code == MANHATTAN else MeanUpdate
    return update_class(data, weights, n_clusters)


def compute_squared_shifts(X: Points, old_centers: Array, new_centers: Array) -> Array:
    shifts = new_centers.astype(np.float64) * X.scale - old_centers.astype(np.float64) * X.scale
    return (shifts * shifts).sum(axis=1)


def make_centers_from_rows(X: Points | Dataset, rows: Array) -> Array:
    if isinstance(X, Dataset):
        if X.resident_points:
            X = X.resident_points
        else:
            X = X.take_rows(rows)
            rows = X.backend.xp.arange(len(rows))
    return X.take_unit_rows(rows) if X.metric.code == COSINE else X.take_dense_rows(rows)


def normalize_centers(X: Points, centers: Array) -> Array:
    """Return the centers as they are exposed to users: with unit norm under cosine."""
    if X.metric.code != COSINE:
        return centers
    return X.wrap_operand(centers).take_unit_rows(X.backend.xp.arange(len(centers)))


def compute_exact_means(
    X: Points | Dataset, labels: Labels, weights: Weights
) -> tuple[Array, Array]:
    """Return each cluster's float64 mean (of unit rows, under cosine) and its weight."""
    update = MeanUpdate(as_dataset(X), weights, labels.n_clusters)
    means, iteration_stats = update(
        FixedLabeling(labels), X.backend.xp.zeros((labels.n_clusters, X.n_features))
    )
    return means, iteration_stats[CLUSTER_WEIGHT]
