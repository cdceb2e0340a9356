"""The weighted centroids and medoids of clusters, as float64 rows.

Labels and weights are host arrays. Labels start at 0; a negative label marks noise.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array, Matrix, scale_rows, scatter_min, take_rows
from ...backend.metric import EUCLIDEAN, Metric
from ...backend.points import Points
from ...data.labels import read_codes
from ...data.weights import Weights
from ..distance.distance_blocks import DenseBlock, DistanceSource, make_native_source
from ..distance.host_metrics import HostDistances
from ..kmeans.centers import compute_exact_means
from ..neighbors.search import NeighborSearch

_TIE_TOLERANCE = 1e-8
"""Relative tolerance for tied sums. It exceeds the device-dependent error of the distances."""

_MAX_BATCH_ROWS = 256  # small clusters share a block of distances
_PROBES_PER_ROUND = 16  # rows whose distances are computed in one call
_INITIAL_PROBE_BUDGET = 128  # probes that are allowed before pruning must eliminate rows


def compute_centroids(
    backend: Backend, matrix: Matrix, labels: np.ndarray, weights: np.ndarray
) -> Array:
    """`weights` must be at most 1, and 0 for rows with a negative label."""
    if labels.max() < 0:
        return backend.xp.zeros((0, matrix.shape[1]))
    X = Points(backend, matrix, Metric(EUCLIDEAN))
    codes = read_codes(backend.to_device(np.maximum(labels, 0)), backend)
    return compute_exact_means(X, codes, Weights(backend, X.n_samples, weights))[0]


def compute_medoids(
    neighbor_search: NeighborSearch, metric: Any, labels: np.ndarray, weights: np.ndarray
) -> Array:
    """Return each cluster's first member with the minimum weighted sum of distances to the others.

    Duplicate rows must have equal labels and weights.
    """
    backend = neighbor_search.backend
    xp = backend.xp
    X = neighbor_search.points
    if labels.max() < 0:
        return xp.zeros((0, X.n_features))
    if neighbor_search.unique is not None:
        first_indices = backend.to_host(neighbor_search.unique.indices)
        labels = labels[first_indices]
        weights = weights[first_indices] * backend.to_host(neighbor_search.unique.counts)
    members = np.flatnonzero(labels >= 0)
    sizes = np.bincount(labels[members])
    order = xp.argsort(backend.to_device(labels[members]), kind="stable")
    members, labels, weights = (
        backend.to_device(array)[order] for array in (members, labels[members], weights[members])
    )
    is_true_metric = neighbor_search.is_native and not X.metric.returns_squared and X.metric.p >= 1
    sums = xp.empty(len(members))
    for part in _iter_cluster_batches(np.cumsum(sizes)):
        float64_points = Points(
            backend, scale_rows(xp, take_rows(xp, X.matrix, members[part]), 1.0), X.metric
        )
        source = (
            make_native_source(float64_points)
            if neighbor_search.is_native
            else HostDistances(float64_points, metric, neighbor_search.options).make_source()
        )
        batch = _ClusterBatch(xp, source, labels[part], weights[part])
        should_prune = is_true_metric and batch.n_samples > _MAX_BATCH_ROWS
        sums[part] = batch.compute_distance_sums(
            _compute_sum_lower_bounds(float64_points, batch.weights) if should_prune else None
        )
    min_sums = xp.full(len(sizes), np.inf)
    medoid_indices = xp.full(len(sizes), X.n_samples, np.int32)
    scatter_min(xp, min_sums, labels, sums)
    tied = xp.flatnonzero(sums <= min_sums[labels] * (1 + _TIE_TOLERANCE))
    xp.minimum.at(medoid_indices, labels[tied], members[tied].astype(np.int32))
    return X.take_dense_rows(medoid_indices).astype(np.float64)


def _iter_cluster_batches(ends: np.ndarray) -> Iterator[slice]:
    """Yield slices of whole clusters: at most `_MAX_BATCH_ROWS` rows, or one larger cluster."""
    start = n_completed = 0
    while n_completed < len(ends):
        n_completed = max(
            n_completed + 1, int(ends.searchsorted(start + _MAX_BATCH_ROWS, side="right"))
        )
        yield slice(start, start := int(ends[n_completed - 1]))


def _compute_sum_lower_bounds(X: Points, weights: Array) -> Array:
    """Return lower bounds on the distance sums.

    They are tight in high dimensions, where the triangle inequality prunes little. By Hoelder's
    inequality, `sum(w r) >= sum(w r^2)^1.5 / sum(w r^4)^0.5`. For Euclidean distances `r`, both
    sums follow from the moments of the rows.
    """
    xp = X.backend.xp
    if X.is_sparse or X.metric.code != EUCLIDEAN or X.n_features > X.n_samples:
        return xp.zeros(X.n_samples)
    with np.errstate(all="ignore"):
        rows = X.matrix - weights @ X.matrix / weights.sum()
        max_abs = xp.abs(rows).max()
        rows /= max_abs
        squares = (rows * rows).sum(axis=1)[:, None]
        ones = xp.ones((X.n_samples, 1))
        left_factors = xp.concatenate([rows, squares, ones], axis=1)
        right_factors = xp.concatenate([-2 * rows, ones, squares], axis=1)
        second_moments = left_factors @ (weights @ right_factors)
        fourth_moments = (
            (left_factors @ (right_factors.T @ (right_factors * weights[:, None]))) * left_factors
        ).sum(axis=1)
        lower_bounds = (
            second_moments
            * xp.sqrt(second_moments / fourth_moments)
            * max_abs
            * (1 - 100 * _TIE_TOLERANCE)
        )
    return xp.where((fourth_moments > 1e-200) & (lower_bounds < np.inf), lower_bounds, 0.0)


class _ClusterBatch:
    def __init__(self, xp: Any, source: DistanceSource, labels: Array, weights: Array) -> None:
        self.xp = xp
        self.source = source
        self.labels = labels
        self.weights = weights
        self.n_samples = len(labels)

    def compute_distance_sums(self, lower_bounds: Array | None) -> Array:
        """Return each row's weighted sum of distances.

        `lower_bounds`, which requires a true metric, enables pruning: a pruned row gets infinity.
        """
        xp = self.xp
        sums = xp.full(self.n_samples, np.inf)
        remaining = xp.arange(self.n_samples)
        if lower_bounds is not None:
            remaining = self._prune_candidates(sums, lower_bounds)
        if len(remaining):
            for rows, _, block_sums in self._iter_distance_sums(remaining):
                sums[rows] = block_sums
        return sums

    def _prune_candidates(self, sums: Array, lower_bounds: Array) -> Array:
        """Compute `sums` for probe rows while that prunes others; return the remaining rows.

        By the triangle inequality, `sum(j) >= |sum(i) - total_weight * distance(i, j)|` (Newling
        and Fleuret, 2017).
        """
        xp = self.xp
        total_weight = self.weights.sum()
        remaining = xp.arange(self.n_samples)
        probe_count = 0
        while (
            len(remaining) > _PROBES_PER_ROUND
            and probe_count < _INITIAL_PROBE_BUDGET + (self.n_samples - len(remaining)) / 2
        ):
            step = len(remaining) // _PROBES_PER_ROUND
            probes = remaining[step // 2 :: step][:_PROBES_PER_ROUND].copy()
            if probe_count == 0:  # the smallest bounds give a good initial minimum
                probes = xp.sort(xp.argsort(lower_bounds)[:_PROBES_PER_ROUND])
            for rows, distances, block_sums in self._iter_distance_sums(probes):
                sums[rows] = block_sums
                block_sums = block_sums[:, None]
                with np.errstate(over="ignore", invalid="ignore"):
                    probe_bounds = (
                        xp.abs(distances[:, remaining] * total_weight - block_sums)
                        - _TIE_TOLERANCE * block_sums
                    )
                lower_bounds = xp.maximum(
                    lower_bounds, xp.where(probe_bounds < np.inf, probe_bounds, 0.0).max(axis=0)
                )
            is_candidate = lower_bounds <= sums.min() * (1 + 2 * _TIE_TOLERANCE)
            kept = xp.flatnonzero(is_candidate & (sums[remaining] == np.inf))
            remaining = remaining[kept]
            lower_bounds = lower_bounds[kept]
            probe_count += _PROBES_PER_ROUND
        return remaining

    def _iter_distance_sums(self, query_indices: Array) -> Iterator[tuple[Array, Array, Array]]:
        """Yield blocks of `query_indices`, with their distances and their sums."""
        xp = self.xp
        for start, stop, block in self.source(None, query_indices):
            assert isinstance(block, DenseBlock)
            rows = query_indices[start:stop]
            distances = block.values
            distances[xp.arange(len(rows)), rows] = 0  # even for a zero row under cosine
            if self.n_samples <= _MAX_BATCH_ROWS:
                distances = xp.where(self.labels[rows][:, None] == self.labels, distances, 0.0)
            with np.errstate(over="ignore", invalid="ignore"):
                block_sums = distances @ self.weights
            yield rows, distances, xp.where(block_sums == block_sums, block_sums, np.inf)
