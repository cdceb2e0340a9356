"""Each row's mean distance to its own cluster (itself included) and to the nearest other.

Results have the shape `(2, n_rows)`. Only the ratio of a row's two means matters, so their unit is
arbitrary. This module computes all pairs; `centroid_distances.py` has the closed form.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array, lengths_to_indptr, scale_rows
from ...backend.metric import COSINE
from ...backend.points import Points
from ...backend.protocols.scores import SilhouetteAccumulator, get_lossless_packing
from ...data.blocks import MAX_BLOCK_ELEMENTS, iter_block_ranges
from ...data.dataset import Dataset, sort_by_offset
from ...data.labels import Labels
from ...data.shards import RowBlock, Shard, make_cache_key

MIN_BLOCK_ROWS = 64  # each block of distances also packs all columns

_MAX_ROWS_FOR_FLOAT64 = 64  # up to this, float32 would lose precision and save no time


def make_mean_coefficients(backend: Backend, sizes: np.ndarray, scale: float = 1.0) -> Array:
    return backend.to_device(np.stack([scale / sizes, np.zeros(len(sizes))]))


def compute_means_from_pairs(data: Dataset, labels: Labels, rows: Array | None) -> Array:
    """Return the means of `rows` (`None`: all), on the host unless `data` is resident."""
    if (X := data.resident_points) is None:
        if rows is None:
            return _compute_sharded_means(data, labels, None)
        distinct, inverse = np.unique(data.backend.to_host(rows), return_inverse=True)
        return _compute_sharded_means(data, labels, distinct)[:, inverse]
    backend = X.backend
    packing = get_lossless_packing(X)
    if packing is None or (X.n_samples <= _MAX_ROWS_FOR_FLOAT64 and packing.dtype != np.float64):
        rows = backend.xp.arange(X.n_samples) if rows is None else rows
        return _compute_blockwise_means(X, rows, labels.codes[rows], X, labels.order, labels.sizes)
    byte_count = X.n_samples * X.n_features * (X.dtype.itemsize + packing.dtype.itemsize)
    backend.check_available_memory(byte_count, f"The silhouette of {X.n_samples:,} rows")
    X = X.with_packing(packing)
    columns = X.take_rows(labels.order)
    codes = labels.codes[labels.order]
    if rows is not None:
        return _compute_fused_means(
            X.take_rows(rows), labels.codes[rows], columns, codes, labels.sizes
        )
    means = _compute_fused_means(columns, codes, columns, codes, labels.sizes)
    means[:, labels.order] = means.copy()
    return means


def _compute_fused_means(
    X: Points, codes: Array, columns: Points, sorted_codes: Array, sizes: Array
) -> Array:
    backend = X.backend
    accumulator = SilhouetteAccumulator.from_labels(X.backend.xp, codes)
    offsets = backend.to_device(lengths_to_indptr(np, sizes))
    backend.scores.accumulate_cluster_distances(X, accumulator, columns, sorted_codes, offsets)
    intra_sizes = backend.to_device(sizes).take(backend.xp.minimum(codes, len(sizes) - 1))
    intra_means = accumulator.intra_sums[: X.n_samples] / intra_sizes
    return backend.xp.stack([intra_means, accumulator.min_inter_means[: X.n_samples]])


def _compute_blockwise_means(
    X: Points, rows: Array, codes: Array, columns: Points, order: Array, sizes: np.ndarray
) -> Array:
    """The fallback for any metric and any range of values."""
    backend = X.backend
    xp = backend.xp
    parts = []
    float64_columns = Points(backend, scale_rows(xp, columns.matrix, X.scale), X.metric)
    if columns is not X:
        float64_columns.extend_range(X.magnitude_range.max_abs * X.scale)
    float64_columns = float64_columns.with_pairwise_packing(np.dtype(np.float64))
    segment_args = (
        order,
        backend.to_device(lengths_to_indptr(np, sizes)),
        make_mean_coefficients(backend, sizes),
    )
    elements_per_row = columns.n_samples + X.values_per_row
    for start, stop in iter_block_ranges(len(rows), elements_per_row, MIN_BLOCK_ROWS):
        block_indices = rows[start:stop]
        if columns is X:
            block = backend.distance.compute_pairwise_distances(
                float64_columns.take_rows(block_indices), float64_columns, 1
            )[0]
            if X.metric.code == COSINE:  # even a zero row is at distance 0 from itself
                block[xp.arange(len(block_indices)), block_indices] = 0
        else:
            queries = float64_columns.validate_operand(
                scale_rows(xp, X.take_rows(block_indices).matrix, X.scale), "X"
            )
            queries.extend_range(float64_columns.max_operand_magnitude)
            block = backend.distance.compute_pairwise_distances(queries, float64_columns, 1)[0]
        parts.append(
            backend.scores.reduce_distances_by_cluster(block, codes[start:stop], *segment_args)
        )
    return xp.concatenate(parts, axis=1)


class _RowBatch(NamedTuple):
    """Rows in label order: whole clusters from `first_cluster` on, or a fraction of it."""

    first_cluster: int
    sizes: np.ndarray
    cluster_fraction: float = 1.0
    completes_cluster: bool = True


def _iter_row_batches(sizes: np.ndarray, max_rows: int) -> Iterator[_RowBatch]:
    first = 0
    ends = np.cumsum(sizes)
    while first < len(sizes):
        size = int(sizes[first])
        stop = int(ends.searchsorted(ends[first] - size + max_rows, side="right"))
        if stop > first:
            yield _RowBatch(first, sizes[first:stop])
        for n_completed in range(0, size, max_rows) if stop == first else ():
            part_size = min(max_rows, size - n_completed)
            yield _RowBatch(
                first, np.array([part_size]), part_size / size, n_completed + part_size == size
            )
        first = max(stop, first + 1)


def _compute_sharded_means(data: Dataset, labels: Labels, rows: np.ndarray | None) -> np.ndarray:
    """Send all rows to each shard, in label order. A shard that lost its state restarts."""
    cache_key = make_cache_key()
    max_rows = max(1, data.limit_block_elements(MAX_BLOCK_ELEMENTS) // data.n_features)
    batches = list(_iter_row_batches(labels.sizes, max_rows))
    offsets = np.cumsum([0, *(batch.sizes.sum() for batch in batches)])
    n_completed = 0
    while True:
        while n_completed < len(batches):
            batch_indices = labels.order[int(offsets[n_completed]) : int(offsets[n_completed + 1])]
            batch_rows = data.take_rows(batch_indices).matrix
            n_completed = min(
                data.map_shards(
                    _accumulate_shard,
                    cache_key,
                    labels,
                    rows,
                    n_completed,
                    batches[n_completed],
                    batch_rows,
                )
            )
        counts, parts = zip(*data.map_shards(_collect_accumulators, cache_key), strict=True)
        if (n_completed := min(counts)) == len(batches):
            return np.concatenate(sort_by_offset(parts), axis=1)


class _ShardAccumulators:
    def __init__(self) -> None:
        self.batch_count = 0
        # Per row: intra-cluster, min inter-cluster, running mean.
        self.blocks: dict[int, Array] = {}


def _accumulate_shard(
    shard: Shard,
    cache_key: int,
    labels: Labels,
    rows: np.ndarray | None,
    batch_index: int,
    batch: _RowBatch,
    batch_rows: Array,
) -> int:
    """Accumulate `batch` if it is the shard's next, and return the index of the next batch."""
    backend = shard.backend
    xp = backend.xp
    accumulators = shard.get_or_compute("accumulators", cache_key, _ShardAccumulators)
    if accumulators.batch_count != batch_index:
        return accumulators.batch_count
    columns = Points(backend, backend.to_device(batch_rows), shard.metric)
    columns.inherit_statistics(shard.reference_points)
    for block in shard.iter_blocks():
        local_indices = None if rows is None else backend.to_device(block.to_local_indices(rows))
        if local_indices is None or len(local_indices):
            codes = labels.get_block_codes(block)
            if local_indices is not None:
                codes = codes[local_indices]
            if not batch_index:
                initial_means = backend.to_device(np.array([[0.0], [np.inf], [0.0]]))
                accumulators.blocks[block.start] = initial_means + xp.zeros(len(codes))
            _accumulate_block(
                block,
                local_indices,
                codes - np.int32(batch.first_cluster),
                columns,
                batch,
                accumulators,
            )
    accumulators.batch_count += 1
    return accumulators.batch_count


def _accumulate_block(
    block: RowBlock,
    rows: Array | None,
    codes: Array,
    columns: Points,
    batch: _RowBatch,
    accumulators: _ShardAccumulators,
) -> None:
    backend = block.backend
    xp = backend.xp
    n_clusters = len(batch.sizes)
    X = block.X
    intra_means, min_inter_means, running_means = (
        accumulators.blocks[block.start][i] for i in range(3)
    )
    is_in_batch = (codes >= 0) & (codes < n_clusters)
    codes = (
        xp.where(is_in_batch, codes, np.int32(n_clusters))
        if n_clusters > 1
        else xp.zeros(len(codes), np.int32)
    )
    if packing := get_lossless_packing(X):
        sorted_codes = backend.to_device(
            np.repeat(np.arange(n_clusters, dtype=np.int32), batch.sizes)
        )
        X = X.with_packing(packing) if rows is None else X.with_packing(packing).take_rows(rows)
        means = _compute_fused_means(
            X, codes, columns.with_packing(packing), sorted_codes, batch.sizes
        )
    else:
        rows = xp.arange(X.n_samples) if rows is None else rows
        means = _compute_blockwise_means(
            X, rows, codes, columns, xp.arange(columns.n_samples), batch.sizes
        )
    if n_clusters == 1:  # every row was assigned to the single cluster
        running_means += means[0] * batch.cluster_fraction
        if not batch.completes_cluster:
            return
        means = running_means.copy(), xp.where(is_in_batch, np.inf, running_means)
        running_means.fill(0)
    intra_means[...] = xp.where(is_in_batch, means[0], intra_means)
    min_inter_means[...] = xp.minimum(min_inter_means, means[1])


def _collect_accumulators(shard: Shard, cache_key: int) -> tuple[int, list[tuple[int, np.ndarray]]]:
    accumulators = shard.get_or_compute("accumulators", cache_key, _ShardAccumulators)
    to_host = shard.backend.to_host
    return accumulators.batch_count, [
        (start, to_host(means[:2])) for start, means in accumulators.blocks.items()
    ]
