"""Silhouettes (Rousseeuw, 1987) in linear memory, from each row's two mean distances."""

import numpy as np

from ...backend import get_backend
from ...backend.matrix import Array, take_dense_rows, upcast_half
from ...backend.metric import COSINE, HAVERSINE, MINKOWSKI, Metric
from ...backend.points import Points
from ...data.blocks import iter_block_ranges
from ...data.dataset import Dataset, as_dataset
from ...data.labels import Labels
from ..distance.host_metrics import HostDistanceFunction, HostDistances
from ..distance.pairwise import check_operand_shapes
from .centroid_distances import compute_means_from_moments, has_closed_form
from .silhouette_distances import compute_means_from_pairs, make_mean_coefficients

MIN_SAMPLE_SIZE = 1000
"""The minimum row count from which a mean silhouette is estimated."""

_WORK_PER_SECOND = 1e11
_EPSILON = 2.0**-52


def compute_silhouettes(X: Points | Dataset, labels: Labels, rows: Array | None = None) -> Array:
    """Return the float64 silhouette of each of `rows` (`None`: all), against all rows.

    The result is on the host unless the data is resident on the device.
    """
    data = as_dataset(X)
    check_operand_shapes(data.reference_points.matrix, data.reference_points.matrix, data.metric)
    if has_closed_form(data.reference_points, labels.n_clusters):
        means = compute_means_from_moments(data, labels)
        if rows is not None:
            means = means[:, rows if data.resident_points else data.backend.to_host(rows)]
    else:
        means = compute_means_from_pairs(data, labels, rows)
    if data.metric.code == COSINE:
        # Normalization leaves parallel rows up to this far apart, and the ratio of two such
        # distances would be arbitrary. A cosine distance is half the squared chord.
        rounding_chord = (4 + data.n_features / 64) * _EPSILON
        means = means * (means > rounding_chord**2 / 2)
    return _means_to_silhouettes(means, labels, rows)


def compute_precomputed_silhouettes(
    distances: Points, labels: Labels, rows: Array | None = None
) -> Array:
    backend = distances.backend
    xp = backend.xp
    matrix = distances.matrix
    coefficients = make_mean_coefficients(backend, labels.sizes, distances.scale)
    parts = []
    row_count = distances.n_samples if rows is None else len(rows)
    for start, stop in iter_block_ranges(row_count, distances.n_samples):
        block_indices = xp.arange(start, stop) if rows is None else rows[start:stop]
        can_slice = rows is None and not distances.is_sparse
        block = (
            upcast_half(matrix[start:stop])
            if can_slice
            else take_dense_rows(xp, matrix, block_indices)
        )
        if float(block.min()) < 0:
            raise ValueError("Precomputed distances contain a negative value.")
        max_diagonal = float(block[xp.arange(len(block_indices)), block_indices].max())
        if max_diagonal > 100 * np.finfo(block.dtype).eps:
            raise ValueError(
                "The precomputed distance matrix contains non-zero elements on the diagonal: a "
                "row's distance to itself must be 0."
            )
        segment_args = labels.order, labels.offsets, coefficients
        codes = labels.codes[block_indices]
        parts.append(backend.scores.reduce_distances_by_cluster(block, codes, *segment_args))
    return _means_to_silhouettes(xp.concatenate(parts, axis=1), labels, rows)


def compute_host_silhouettes(
    X: Points, labels: Labels, rows: Array | None, distance_function: HostDistanceFunction
) -> Array:
    """Compute blocks of distances on the host, and reduce them on the device."""
    backend = X.backend
    host = HostDistances(X, distance_function.metric, distance_function.options)
    parts = []
    row_indices = np.arange(X.n_samples) if rows is None else backend.to_host(rows)
    segment_args = labels.order, labels.offsets, make_mean_coefficients(backend, labels.sizes)
    for start, stop in iter_block_ranges(len(row_indices), X.n_samples):
        block_indices = row_indices[start:stop]
        block = host.distance_function.compute_distances(host.rows[block_indices], host.rows)
        block[np.arange(len(block_indices)), block_indices] = 0
        if len(non_finite := np.argwhere(~np.isfinite(block))):
            raise ValueError(
                f"The distance between the rows {block_indices[non_finite[0, 0]]} and "
                f"{non_finite[0, 1]} is undefined or infinite under "
                f"metric={distance_function.metric!r}: check X for constant rows and zero rows."
            )
        if distance_function.metric in ("correlation", "cosine"):
            # Flush the rounding error of SciPy's `1 - cosine` to zero.
            block *= block > (X.n_features + 8) * _EPSILON
        codes = labels.codes[backend.to_device(block_indices)]
        parts.append(
            backend.scores.reduce_distances_by_cluster(
                backend.to_device(block), codes, *segment_args
            )
        )
    return _means_to_silhouettes(backend.xp.concatenate(parts, axis=1), labels, rows)


def estimate_pairs_per_second(X: Points, metric: Metric | HostDistanceFunction) -> float:
    """Estimate a laptop's throughput. It ignores the device, so all devices sample alike."""
    if isinstance(metric, HostDistanceFunction):
        return _WORK_PER_SECOND / (
            100_000 if callable(metric.metric) else 1000 + 200 * X.n_features
        )
    if X.is_sparse or X.metric.code in (HAVERSINE, MINKOWSKI):
        return _WORK_PER_SECOND / (
            400 + X.values_per_row * (2000 if X.metric.code == MINKOWSKI else 10)
        )
    return _WORK_PER_SECOND / ((X.n_features + 16) * X.dtype.itemsize / 4)


def _means_to_silhouettes(means: Array, labels: Labels, rows: Array | None) -> Array:
    """The result is on the same device as `means`."""
    backend = get_backend("cpu") if isinstance(means, np.ndarray) else labels.backend
    xp = backend.xp
    sizes = labels.sizes
    codes = labels.codes if rows is None else labels.codes[rows]
    codes = codes if backend is labels.backend else labels.backend.to_host(codes)
    intra_means = means[0] * backend.to_device(sizes / np.maximum(sizes - 1, 1))[codes]
    denominators = xp.maximum(intra_means, means[1])
    is_defined = backend.to_device(sizes > 1)[codes] & (denominators > 0)
    return xp.where(
        is_defined, (means[1] - intra_means) / xp.where(is_defined, denominators, 1.0), 0.0
    )
