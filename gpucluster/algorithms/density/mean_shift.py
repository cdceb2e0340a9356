"""Mean shift with a flat kernel (Comaniciu and Meer, 2002). All seeds iterate in lockstep."""

import math
from typing import NamedTuple

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array, argsort_by_keys, scale_rows, upcast_half
from ...backend.packing import make_power_of_two
from ...backend.points import Points
from ...backend.progress import ProgressCallback
from ...backend.statistics import MAX_SCALED_EXPONENT
from ...data.blocks import iter_block_ranges
from ...data.duplicates import UniqueRows
from ..neighbors.knn import compute_kth_rdists
from ..neighbors.search import NeighborSearch
from ..progress import track_progress
from .suppression import suppress_near_duplicates

_CONVERGENCE_TOLERANCE = 1e-3  # relative to the bandwidth; a shift up to this stops a seed
_MAX_SCALE_EXPONENT = 1020 - MAX_SCALED_EXPONENT  # a larger fixed-point scale would overflow
_MIN_SEEDS_FOR_DEDUPLICATION = 64


class Modes(NamedTuple):
    centers: Array  # (m, d) float64
    counts: Array  # the number of rows in each mean
    n_iter: int


def compute_mean_kth_distance(
    neighbor_search: NeighborSearch, quantile: float, verbose: int
) -> float:
    backend = neighbor_search.backend
    row_count = neighbor_search.points.n_samples
    with track_progress(verbose, "Bandwidth", row_count, "row") as on_progress:
        k = max(1, int(neighbor_search.n_samples * quantile))
        rdists = compute_kth_rdists(neighbor_search, k, on_progress)
    total = math.fsum(
        backend.to_host(backend.primitives.compute_partial_sums(backend.xp.sqrt(rdists), None))
    )
    return total / neighbor_search.n_samples / neighbor_search.points.scale


def find_frequent_bins(
    backend: Backend, X: Array, bin_size: float, min_bin_freq: int
) -> tuple[Array, Array]:
    """Return the float64 center and the first row of each bin with `min_bin_freq` rows or more."""
    xp = backend.xp
    with np.errstate(over="ignore"):
        bins = xp.rint(upcast_half(X).astype(np.float64, copy=False) / bin_size) + 0.0  # no -0.0
    if not math.isfinite(backend.primitives.compute_magnitude_range(bins)[0]):
        raise ValueError(f"bin_size={bin_size:g} is too small: X / bin_size overflows float64.")
    unique_rows = UniqueRows.from_first_duplicates(
        xp, backend.primitives.find_first_duplicates(bins)
    )
    first_indices = unique_rows.indices[xp.flatnonzero(unique_rows.counts >= min_bin_freq)]
    return bins.take(first_indices, axis=0) * bin_size, first_indices


class RadiusMeans:
    """Computes the mean of the rows within the bandwidth of each seed, from integer sums.

    Each column is summed modulo 2**64, in a fixed-point unit far smaller than the bandwidth. The
    sum of the offsets from the seed is small, so wraparound does not change it: neither an outlier
    nor a distant origin reduces the precision. A mean depends only on its set of rows.
    """

    def __init__(self, neighbor_search: NeighborSearch, bandwidth: float) -> None:
        backend = neighbor_search.backend
        X = neighbor_search.points
        order = neighbor_search.index.order
        self.neighbor_search = neighbor_search
        self.xp = backend.xp
        self.radius_rdist = neighbor_search.dist_to_rdist(bandwidth)
        backend.check_available_memory(
            24 * X.n_samples * (X.n_features + 1),
            f"Mean shift of {X.n_samples:,} x {X.n_features:,} values",
        )
        scaled = scale_rows(self.xp, X.matrix.take(order, axis=0), X.scale)
        self.column_minima = scaled.min(axis=0)
        self.column_maxima = scaled.max(axis=0)
        column_ranges = np.minimum(
            backend.to_host(self.column_maxima - self.column_minima), bandwidth * X.scale
        )
        bits = min(52, 61 - neighbor_search.n_samples.bit_length())
        scales = [
            make_power_of_two(bits - math.frexp(length)[1], _MAX_SCALE_EXPONENT)
            for length in column_ranges.tolist()
        ]
        self.fixed_point_scales = backend.to_device(np.array(scales))
        table = self.xp.zeros((X.n_samples + 1, X.n_features + 1), np.int64)
        table[1:, -1] = 1
        for start, stop in iter_block_ranges(X.n_samples, 4 * X.n_features):
            table[start + 1 : stop + 1, :-1] = self._wrap_to_int64(
                self._to_fixed_point(scaled[start:stop])
            )
        del scaled
        if neighbor_search.unique is not None:
            table[1:] *= neighbor_search.unique.counts[order][:, None]
        self.prefix_sums = self.xp.cumsum(table, axis=0)

    def __call__(self, seeds: Points) -> tuple[Array, Array]:
        """Return the means and their row counts. A mean of 0 rows is undefined."""
        xp = self.xp
        scale = self.neighbor_search.points.scale
        sums = self.neighbor_search.index.sum_values_in_radius(
            self.radius_rdist, self.prefix_sums, seeds
        )
        counts = xp.maximum(sums[:, -1:], 1)
        clipped_seeds = xp.minimum(
            xp.maximum(seeds.matrix * scale, self.column_minima), self.column_maxima
        )
        origins = self._to_fixed_point(clipped_seeds)
        offsets = sums[:, :-1] - counts * self._wrap_to_int64(origins)
        means = (origins + (offsets + counts // 2) // counts) / self.fixed_point_scales
        means = xp.minimum(xp.maximum(means, self.column_minima), self.column_maxima)
        return means / scale + 0.0, sums[:, -1].copy()

    def _to_fixed_point(self, scaled: Array) -> Array:
        return self.xp.rint(scaled * self.fixed_point_scales)

    def _wrap_to_int64(self, values: Array) -> Array:
        """Convert integral float64 `values` to int64, modulo 2**64."""
        values = values - self.xp.rint(values * 2.0**-64) * 2.0**64
        return self.xp.where(values < 2.0**63, values, -(2.0**63)).astype(np.int64)


def shift_seeds(
    neighbor_search: NeighborSearch,
    seeds: Array | None,
    bandwidth: float,
    max_iter: int,
    verbose: int,
) -> Modes:
    """Shift `seeds` (`None`: all rows) until they converge, and drop those with no neighbor."""
    backend = neighbor_search.backend
    xp = backend.xp
    X = neighbor_search.points
    if seeds is None:
        seeds = X.matrix.take(neighbor_search.index.order, axis=0)
    else:
        neighbor_search.validate_operand(seeds, "seeds")
    seeds = upcast_half(seeds).astype(np.float64, copy=False)
    compute_radius_means = RadiusMeans(neighbor_search, bandwidth)
    tolerance_rdist = neighbor_search.dist_to_rdist(_CONVERGENCE_TOLERANCE * bandwidth)
    centers = []
    counts = []
    n_iter = -1

    def wrap_seeds(matrix: Array) -> Points:
        points = X.wrap_operand(matrix, "seeds")
        points.statistics.scale = X.scale
        return points

    def shift_block(seeds: Array, is_last_iteration: bool) -> Array:
        current_seeds = wrap_seeds(seeds)
        means, sizes = compute_radius_means(current_seeds)
        shift_rdists = backend.distance.compute_assigned_rdists(
            wrap_seeds(means), current_seeds, xp.arange(len(seeds), dtype=np.int32)
        )
        is_moving = shift_rdists > (np.inf if is_last_iteration else tolerance_rdist)
        converged = xp.flatnonzero(~is_moving & (sizes > 0))
        centers.append(means.take(converged, axis=0))
        counts.append(sizes[converged])
        return means.take(xp.flatnonzero(is_moving & (sizes > 0)), axis=0)

    def shift_all_seeds(
        seeds: Array, is_last_iteration: bool, on_progress: ProgressCallback
    ) -> Array:
        shifted_blocks = [
            shift_block(seeds[slice(*block_range)], is_last_iteration)
            for block_range in iter_block_ranges(len(seeds), 4 * X.n_features + 4)
        ]
        remaining = _deduplicate_seeds(backend, xp.concatenate(shifted_blocks))
        on_progress(len(seeds) - len(remaining))
        return remaining

    with track_progress(verbose, "Mean shift", len(seeds), "seed") as on_progress:
        while len(seeds):
            n_iter += 1
            seeds = shift_all_seeds(seeds, n_iter == max_iter, on_progress)
    return Modes(xp.concatenate(centers), xp.concatenate(counts), n_iter)


def select_modes(backend: Backend, modes: Modes, bandwidth: float) -> Array:
    """Sort the centers by descending count, then by coordinates, and suppress near duplicates."""
    xp = backend.xp
    centers = modes.centers
    order = argsort_by_keys(xp, modes.counts, centers[:, 0].copy())
    sorted_centers = centers.take(order, axis=0)
    counts = modes.counts[order]
    tied = (counts[1:] == counts[:-1]) & (sorted_centers[1:, 0] == sorted_centers[:-1, 0])
    if bool((tied & (sorted_centers[1:] != sorted_centers[:-1]).any(axis=1)).any()):
        columns = centers.T.copy()
        order = argsort_by_keys(xp, modes.counts, *(columns[j] for j in range(len(columns))))
    return suppress_near_duplicates(backend, centers.take(order[::-1].copy(), axis=0), bandwidth)


def _deduplicate_seeds(backend: Backend, seeds: Array) -> Array:
    """Equal seeds follow the same trajectory, so only the first of them is kept."""
    if len(seeds) < _MIN_SEEDS_FOR_DEDUPLICATION:
        return seeds
    first_duplicates = backend.primitives.find_first_duplicates(seeds)
    is_first = first_duplicates == backend.xp.arange(len(seeds), dtype=np.int32)
    return seeds.take(backend.xp.flatnonzero(is_first), axis=0)
