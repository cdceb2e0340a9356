"""The means of `silhouette_distances.py` in linear time, for squared Euclidean and cosine.

The mean squared distance to a cluster is that to its centroid, plus its variance. A cosine distance
is half the squared distance between unit rows, or 1 from a zero row.
"""

import math
from collections.abc import Iterator

import numpy as np

from ...backend.matrix import Array, Matrix, scale_rows, slice_rows
from ...backend.metric import COSINE, EUCLIDEAN, Metric
from ...backend.points import Points
from ...data.blocks import MAX_BLOCK_ELEMENTS, iter_block_ranges
from ...data.dataset import Dataset, InMemoryDataset, to_result_array
from ...data.labels import Labels
from ...data.shards import RowBlock
from ..distance.pairwise import compute_assigned_distances, compute_distance_matrix, wrap_operands
from ..kmeans.centers import compute_exact_means
from .silhouette_distances import MIN_BLOCK_ROWS, compute_means_from_pairs

_SQUARED_EUCLIDEAN = Metric(EUCLIDEAN, returns_squared=True)


def has_closed_form(X: Points, n_clusters: int) -> bool:
    """The closed form needs dense centroids, which can be far larger than sparse input."""
    centroids_fit = not X.is_sparse or n_clusters * X.n_features <= max(
        4 * MAX_BLOCK_ELEMENTS, 4 * len(X.matrix.data)
    )
    return X.metric.returns_squared and centroids_fit


def compute_means_from_moments(data: Dataset, labels: Labels) -> Array:
    """The result is on the device if `data` is resident, and otherwise on the host."""
    backend = data.backend
    centered = _center_dataset(data)
    centroids, nonzero_counts = compute_exact_means(
        centered, labels, centered.get_center_weights(centered.get_uniform_weights())
    )
    centroids *= centered.reference_points.scale
    totals = sum(centered.map_blocks(_sum_squared_deviations, labels, centroids))
    nonzero_counts = backend.to_host(nonzero_counts)
    distance_factor = 0.5 if data.metric.code == COSINE else 1.0
    slopes = distance_factor * nonzero_counts
    intercepts = distance_factor * totals + (labels.sizes - nonzero_counts)
    coefficients = np.stack([slopes, intercepts]) / labels.sizes
    parts, ambiguous = zip(
        *centered.map_blocks(_compute_block_means, labels, centroids, coefficients), strict=True
    )
    means = parts[0] if data.resident_points else np.concatenate(parts, axis=1)
    if len(ambiguous := np.concatenate(ambiguous)):
        rows = backend.to_device(ambiguous)
        means[:, rows if data.resident_points else ambiguous] = compute_means_from_pairs(
            data, labels, rows
        )
    return means


def _iter_scaled_rows(block: RowBlock, labels: Labels) -> Iterator[tuple[Matrix, Array]]:
    """Yield batches of rows, scaled like the centroids, with their labels."""
    X = block.X
    codes = labels.get_block_codes(block)
    elements_per_row = labels.n_clusters + X.values_per_row
    for start, stop in iter_block_ranges(X.n_samples, elements_per_row, MIN_BLOCK_ROWS):
        factors = X.inverse_norms[start:stop] if X.metric.code == COSINE else X.scale
        rows = scale_rows(X.backend.xp, slice_rows(X.matrix, start, stop), factors)
        yield rows, codes[start:stop]


def _get_nonzero_row_mask(X: Points) -> Array | bool:
    return X.inverse_norms > 0 if X.metric.code == COSINE else True


def _sum_squared_deviations(block: RowBlock, labels: Labels, centroids: Array) -> np.ndarray:
    backend = block.backend
    centroids = backend.to_device(centroids)
    squared_distances = backend.xp.concatenate(
        [
            compute_assigned_distances(
                *wrap_operands(backend, rows, centroids, _SQUARED_EUCLIDEAN), codes
            )
            for rows, codes in _iter_scaled_rows(block, labels)
        ]
    )
    return backend.primitives.sum_by_label(
        squared_distances * _get_nonzero_row_mask(block.X),
        labels.get_block_codes(block),
        labels.n_clusters,
    )


def _compute_block_means(
    block: RowBlock, labels: Labels, centroids: Array, coefficients: np.ndarray
) -> tuple[Array, np.ndarray]:
    """Return the block's means, and the rows that need the pairwise computation instead."""
    X = block.X
    backend = block.backend
    xp = backend.xp
    n_clusters = labels.n_clusters
    centroids = backend.to_device(centroids)
    segment_args = xp.arange(n_clusters), xp.arange(n_clusters + 1), backend.to_device(coefficients)
    parts = [
        backend.scores.reduce_distances_by_cluster(
            compute_distance_matrix(backend, rows, centroids, _SQUARED_EUCLIDEAN)[0],
            codes,
            *segment_args,
        )
        for rows, codes in _iter_scaled_rows(block, labels)
    ]
    means = xp.concatenate(parts, axis=1)
    has_direction = _get_nonzero_row_mask(X)
    if X.metric.code == COSINE:
        means = xp.where(has_direction, means, 0.0)  # a zero row is equally far from all
    # Rounding moves a centroid by 2**-53 of its norm, which could affect a small mean.
    relative_limit = 2.0**-51 / (1e-10 if X.dtype == np.float64 else 1e-6)
    min_reliable_means = (centroids * centroids).sum(axis=1) * relative_limit**2
    ambiguous = xp.flatnonzero(
        (means.max(axis=0) < min_reliable_means[labels.get_block_codes(block)]) & has_direction
    )
    return to_result_array(block, means), backend.to_host(ambiguous) + block.start


def _center_dataset(data: Dataset) -> Dataset:
    """Center resident rows whose offset is so large that centroids would lose precision."""
    X = data.resident_points
    if X is None or X.is_sparse or X.metric.code == COSINE or X.dtype != np.float64:
        return data
    origin, spread = X.center_and_spread
    if np.abs(origin).max() < 100 * spread or not math.isfinite(2 * X.magnitude_range.max_abs):
        return data
    return InMemoryDataset(Points(X.backend, X.matrix - X.backend.to_device(origin), X.metric))
