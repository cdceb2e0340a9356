"""Finds empty clusters, and relocates them to the rows that are farthest from their centers."""

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array, count_values
from ...backend.metric import COSINE
from ...data.dataset import Dataset, sort_by_offset
from ...data.shards import Shard, make_cache_key
from ...data.weights import Weights
from .centers import make_centers_from_rows
from .labeling import NearestLabeling

_MAX_CANDIDATE_VALUES = 2**24


def find_nonempty_clusters(backend: Backend, labels: Array, n_clusters: int) -> np.ndarray:
    # A strided sample nearly always contains every cluster.
    for part in labels[:: max(1, len(labels) // (64 * n_clusters))], labels:
        if (is_nonempty := backend.to_host(count_values(backend.xp, part, n_clusters)) > 0).all():
            break
    return is_nonempty


def relocate_empty_clusters(
    data: Dataset, weights: Weights, labeling: NearestLabeling, empty_clusters: np.ndarray
) -> NearestLabeling | None:
    """Return a labeling that moves the rows farthest from their centers to `empty_clusters`.

    Return `None` if every row coincides with its center.
    """
    rows = _find_farthest_rows(data, weights, labeling, len(empty_clusters))
    if not len(rows):
        return None
    order = np.argsort(rows)
    return labeling._replace(relocations=(rows[order], empty_clusters[order].astype(np.int32)))


def fill_empty_clusters(data: Dataset, weights: Weights, centers: Array) -> dict[int, int]:
    """Return `{cluster: row index}` with a new center for each cluster that has no row.

    Afterward a cluster is empty only if every row of positive weight coincides with a center.
    """
    backend = data.backend
    X = data.reference_points
    cache_key = make_cache_key()
    replacements: dict[int, int] = {}
    oversampling = 1
    while True:
        labeling = NearestLabeling(cache_key, centers)
        empty_clusters = np.flatnonzero(
            ~np.logical_or.reduce(data.map_shards(_find_nonempty_in_shard, labeling))
        )
        if not len(empty_clusters):
            break
        rows = _find_farthest_rows(data, weights, labeling, oversampling * len(empty_clusters))
        if not len(rows):
            break
        # Duplicates would fill only one cluster. Each round lowers the inertia, so the loop ends.
        candidates = make_centers_from_rows(data, backend.to_device(rows))
        first_duplicates = backend.to_host(backend.primitives.find_first_duplicates(candidates))
        is_first = first_duplicates == np.arange(len(rows))
        selected = np.flatnonzero(is_first)[: len(empty_clusters)]
        if len(selected) < len(empty_clusters):
            oversampling = min(
                4 * oversampling, 1 + _MAX_CANDIDATE_VALUES // (len(empty_clusters) * X.n_features)
            )
        clusters = empty_clusters[: len(selected)]
        centers = centers.copy()
        centers[backend.to_device(clusters)] = candidates[backend.to_device(selected)]
        replacements.update(zip(clusters.tolist(), rows[selected].tolist(), strict=True))
    data.map_shards(Shard.evict_entry, "bounds")
    return replacements


def _find_nonempty_in_shard(shard: Shard, labeling: NearestLabeling) -> np.ndarray:
    n_clusters = len(labeling.centers)
    masks = [
        find_nonempty_clusters(shard.backend, labels, n_clusters)
        for _, labels in labeling.iter_block_labels(shard)
    ]
    return np.logical_or.reduce(masks)


def _find_farthest_rows(
    data: Dataset, weights: Weights, labeling: NearestLabeling, max_count: int
) -> np.ndarray:
    """Return up to `max_count` rows of positive weight and distance, farthest first."""
    X = data.reference_points
    # A row within rounding error of its center would only swap clusters with its duplicates. The
    # mean of equal float32 rows is exact, unless they were normalized first.
    relative_error = 4 * float(np.finfo(X.dtype if X.metric.code == COSINE else np.float64).eps)
    rounding_errors = np.abs(
        X.backend.to_host(labeling.centers).astype(np.float64) * X.scale * relative_error
    )
    if X.metric.has_squared_rdist:
        rounding_errors = rounding_errors * rounding_errors
    rounding_errors = rounding_errors.sum(axis=1)
    block_results = sort_by_offset(
        data.map_shards(_find_farthest_in_shard, labeling, weights, rounding_errors, max_count)
    )
    rows, rdists = map(np.concatenate, zip(*block_results, strict=True))
    return rows[np.argsort(-rdists, kind="stable")[:max_count]]


def _find_farthest_in_shard(
    shard: Shard,
    labeling: NearestLabeling,
    weights: Weights,
    rounding_errors: np.ndarray,
    max_count: int,
) -> list[tuple[int, tuple[np.ndarray, np.ndarray]]]:
    backend = shard.backend
    block_results = []
    centers = shard.reference_points.wrap_operand(backend.to_device(labeling.centers))
    for block, labels in labeling.iter_block_labels(shard):
        rdists = backend.to_host(backend.distance.compute_assigned_rdists(block.X, centers, labels))
        rdists = rdists * (
            (rdists > rounding_errors[backend.to_host(labels)])
            & (weights.get_block_weights(block).to_array() > 0)
        )
        partition_index = -min(max_count, block.n_samples)
        farthest = np.flatnonzero(
            (rdists >= np.partition(rdists, partition_index)[partition_index]) & (rdists > 0)
        )
        farthest = farthest[np.argsort(-rdists[farthest], kind="stable")[:max_count]]
        block_results.append((block.start, (farthest + block.start, rdists[farthest])))
    return block_results
