"""Detection of row groups that float32 cannot resolve around one origin, and their local origins.

A tree over such rows bounds its nodes by float64 boxes of the exact coordinates. High-dimensional
rows are also assigned to regions and packed relative to their region's origin, so that pairs within
a region keep the 16-bit approximate pass. Results are unaffected (docs/development/exactness.md).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .matrix import Array, upcast_half
from .metric import COSINE, EUCLIDEAN, HAVERSINE, Metric
from .packing import compute_absolute_error, make_power_of_two
from .points import Points
from .statistics import MagnitudeRange

NO_REGION = -1
MIXED_REGIONS = -2
"""The region of a row without a local origin, and of a node that lies in no single region."""

CENTROID_PADDING = 2.0**-51
"""Bounds the relative rounding error of the exact coordinates of two of Ward's centroids."""

MIN_ROWS_FOR_DETECTION = 256

_MAX_SAMPLE_VALUES = 2**21
_MAX_REGIONS = 128  # with more, float64 within each group is faster than 16 bits on all pairs


class ApproxResolution(NamedTuple):
    """The errors of a tree's approximate pass for a row of norm `N`, in packed coordinates."""

    coord_rounding_error: float  # projected coordinates err by this * N + `absolute_error`
    absolute_error: float
    clamp_limit: float
    packed_rounding_error: float = 0.0  # the same for packed rows; 0 if low-dimensional
    packed_norm_term: float = 0.0  # squared distances of packed rows err by this * N * N
    max_unresolved_rows: int = 24  # mean per row, up to which float64 boxes are slower

    def can_resolve_rows(self, min_leaf_extent: float, max_norm: float) -> bool:
        """Whether a tree's boxes alone prove that it needs no local origins."""
        error = max_norm * self.coord_rounding_error + self.absolute_error
        return (
            not self.packed_rounding_error
            and max_norm < self.clamp_limit
            and min_leaf_extent > 16 * error
        )


class LocalRows(NamedTuple):
    """Rows on a device, in the forms that a tree with local origins reads."""

    coordinates: Array  # exact
    regions: Array  # int32; empty if there are no origins
    points: Points | None  # relative to their origins, and 0 without a region; else `None`

    def stack_sort_keys(self, projected_coords: Array) -> Array:
        """Return the columns on which to split a tree: the region, then `projected_coords`."""
        assert self.points
        columns = [self.regions[:, None] * 2.0**600, projected_coords.astype(np.float64)]
        has_no_region = (self.regions == NO_REGION)[:, None]
        if bool(has_no_region.any()):
            columns.append(self.coordinates * has_no_region)
        return self.points.backend.xp.concatenate(columns, axis=1)


class LocalOrigins(NamedTuple):
    """Host values in the unit of the input, which stay valid when `Points.scale` changes."""

    packing_scale: float  # replaces `PackingParams.packing_scale`
    origins: np.ndarray  # (n_regions, n_features); empty for low-dimensional rows
    radii: np.ndarray  # (n_regions,)

    def get_rdist_to_packed_scale(self, X: Points) -> float:
        return min(self.packing_scale / X.scale, 2.0**1000)

    def compute_absolute_error(self, X: Points) -> float:
        """Return `PackingParams.absolute_error` for this `packing_scale`."""
        metric = X.metric if X.metric.code == HAVERSINE else Metric(EUCLIDEAN)
        # Differences below 2**-500 may underflow in an rdist.
        underflow = 2.0**-500 * self.get_rdist_to_packed_scale(X)
        return compute_absolute_error(metric, self.packing_scale, X.packing.dtype) + underflow

    def localize_rows(self, X: Points, rows: Points) -> LocalRows:
        """Assign `rows`, the rows or the queries of the tree over `X`, to their nearest origins."""
        backend = X.backend
        xp = backend.xp
        backend.check_available_memory(
            32 * rows.n_samples * rows.n_features, f"Searching {rows.n_samples:,} rows in float64"
        )
        coordinates = compute_exact_coordinates(rows, X.scale)
        if not len(self.origins):
            return LocalRows(coordinates, xp.empty(0, np.int32), None)
        points = _wrap_scaled(X, coordinates)
        origins = points.wrap_operand(backend.to_device(self.origins * X.scale))
        regions = backend.distance.compute_argmin(points, origins)
        max_rdists = backend.to_device(np.square(self.radii * X.scale)).take(regions)
        is_inside = backend.distance.compute_assigned_rdists(points, origins, regions) <= max_rdists
        if X.metric.code == COSINE:
            is_inside &= rows.inverse_norms != 0  # equal zero rows are not at distance 0
        regions = xp.where(is_inside, regions, NO_REGION).astype(np.int32)
        return LocalRows(coordinates, regions, self._subtract_origins(X, coordinates, regions, 0.0))

    def localize_centroids(
        self, X: Points, offsets: Array, regions: Array, cluster_ids: Array
    ) -> LocalRows:
        """Localize the `WardClusters` in `cluster_ids`. Each keeps the region of its first row."""
        rows = compute_exact_coordinates(X, X.scale, cluster_ids)
        offsets = offsets.take(cluster_ids, axis=0)
        if not len(self.origins):
            return LocalRows(rows + offsets, regions, None)
        regions = regions.take(cluster_ids)
        return LocalRows(rows + offsets, regions, self._subtract_origins(X, rows, regions, offsets))

    def _subtract_origins(self, X: Points, rows: Array, regions: Array, offsets: Any) -> Points:
        xp = X.backend.xp
        origins = X.backend.to_device(self.origins * X.scale)
        local_coordinates = rows - origins.take(xp.maximum(regions, 0), axis=0)
        local_coordinates += offsets
        local_coordinates *= (regions != NO_REGION)[:, None]
        points = _wrap_scaled(X, local_coordinates)
        points.packing = X.packing._replace(
            origin=xp.zeros(points.n_features),
            packing_scale=self.get_rdist_to_packed_scale(X),
            absolute_error=self.compute_absolute_error(X),
        )
        return points


def _wrap_scaled(X: Points, coordinates: Array) -> Points:
    points = Points(X.backend, coordinates, Metric(EUCLIDEAN))
    points.statistics.magnitude_range = MagnitudeRange(2.0**482, 0.0)
    points.statistics.scale = 1.0
    return points


def compute_exact_coordinates(X: Points, scale: float, rows: Array | None = None) -> Array:
    """Return the float64 coordinates that the exact distance subtracts, for `rows` or all rows.

    Under cosine, an extra column is 1 for zero rows, which gives them their true distance.
    """
    xp = X.backend.xp
    values = X.coordinates
    values = values if rows is None else values.take(rows, axis=0)
    values = upcast_half(values).astype(np.float64)
    if X.metric.code != COSINE:
        values *= scale
        return values
    factors = (X.inverse_norms if rows is None else X.inverse_norms.take(rows))[:, None]
    values *= factors
    return xp.concatenate([values, (factors == 0).astype(np.float64)], axis=1)


def find_local_origins(
    X: Points, order: Array, resolution: ApproxResolution
) -> LocalOrigins | None:
    """Return `None` if a sample shows that `X.packing` resolves the rows of a tree in `order`.

    A sampled row is compared with the rows 1, 2, 4, ... positions away. If the approximate pass
    cannot distinguish `m` of these from the nearest, it would refine about `2**m` rows.
    """
    if len(order) < MIN_ROWS_FOR_DETECTION:
        return None
    windows = _sample_windows(X, order)
    origin = np.zeros(windows.shape[2])
    origin[: len(X.packing.origin)] = X.backend.to_host(X.packing.origin) * X.scale
    packed_to_scaled = X.scale / X.packing.packing_scale
    with np.errstate(over="ignore", invalid="ignore"):
        distances = _compute_norms(windows[:, 1:] - windows[:, :1])
        distances[distances == 0] = np.inf  # no origin separates duplicates
        min_distances = distances.min(axis=1, keepdims=True)
        norms = _compute_norms(windows - origin)
        errors = 4 * (
            norms[:, :1] * resolution.coord_rounding_error
            + resolution.absolute_error * packed_to_scaled
        )
        packed_errors = (
            resolution.packed_rounding_error
            + resolution.packed_norm_term * norms[:, :1] / min_distances / 2
        )
        # Projected coordinates still separate rows whose distances are not concentrated.
        errors = np.fmax(errors, np.minimum(4 * packed_errors * norms[:, :1], min_distances))
        is_unresolved = (distances <= min_distances + errors) & (min_distances < 16 * errors)
        is_clamped = norms > resolution.clamp_limit * packed_to_scaled
    is_unresolved |= is_clamped[:, 1:] & is_clamped[:, :1]
    unresolved_counts = 2.0 ** (is_unresolved & (distances < np.inf)).sum(axis=1)
    if unresolved_counts.mean() <= resolution.max_unresolved_rows:
        return None
    spacing = float(np.median(min_distances[unresolved_counts > resolution.max_unresolved_rows]))
    packing_scale = make_power_of_two(math.frexp(X.scale)[1] - math.frexp(spacing)[1] - 1)
    origins, radii = _choose_origins(windows[:, 0], min_distances[:, 0], resolution)
    with np.errstate(over="ignore"):
        return LocalOrigins(packing_scale, origins / X.scale, radii / X.scale)


def _sample_windows(X: Points, order: Array) -> np.ndarray:
    """Return the exact coordinates of each sampled row and of the rows to compare it with.

    The shape is `(sample_count, 1 + log2(n_samples), n_coordinates)`.
    """
    n_samples = len(order)
    offsets = np.append(0, 1 << np.arange(n_samples.bit_length() - 1))
    sample_count = min(
        math.isqrt(n_samples), max(16, _MAX_SAMPLE_VALUES // (X.n_features * len(offsets)))
    )
    # Multiples of the golden ratio have no period in common with groups of equal size.
    starts = (np.arange(1, sample_count + 1) * 0.6180339887498949 % 1 * n_samples).astype(np.int64)
    signs = np.where(2 * starts < n_samples, 1, -1)
    positions = (starts[:, None] + signs[:, None] * offsets).ravel() % n_samples
    rows = order.take(X.backend.to_device(positions))
    windows = X.backend.to_host(compute_exact_coordinates(X, X.scale, rows))
    return windows.reshape(sample_count, len(offsets), -1)


def _compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...j,...j->...", vectors, vectors))


def _choose_origins(
    samples: np.ndarray, spacings: np.ndarray, resolution: ApproxResolution
) -> tuple[np.ndarray, np.ndarray]:
    """Return region origins and radii, densest first, from nearest-neighbor `spacings`."""
    indices: list[int] = []
    radii: list[float] = []
    if resolution.packed_rounding_error:
        max_ratio = 1 / max(
            128 * resolution.packed_rounding_error, 8 * math.sqrt(resolution.packed_norm_term)
        )
        max_distances = spacings * max(4.0, max_ratio)
        remaining = np.argsort(spacings)[: np.isfinite(spacings).sum()]
        while len(remaining) and len(indices) < _MAX_REGIONS:
            distances = _compute_norms(samples[remaining] - samples[remaining[0]])
            is_covered = distances <= max_distances[remaining]
            if is_covered.sum() > len(samples) // (2 * _MAX_REGIONS):
                indices.append(remaining[0])
                radii.append(
                    min(2 * float(np.median(max_distances[remaining[is_covered]])), 2.0**500)
                )
            remaining = remaining[~is_covered]
    return samples[indices], np.array(radii)
