"""The similarity matrix of affinity propagation. No temporary array here is as large."""

import math

import numpy as np

from ...backend import Backend
from ...backend.host.standard_normal import iter_normal_blocks
from ...backend.matrix import Array, Matrix, scale_rows
from ...backend.metric import EUCLIDEAN, Metric
from ...backend.packing import make_power_of_two
from ...backend.points import Points
from ...data.blocks import iter_block_ranges

_CACHE_BLOCK_DIVISOR = 16  # blocks this many times smaller than the default fit in the CPU cache
_MIN_BLOCK_ROWS = 64  # each block of distances also packs all rows
_MAX_SAMPLE_SIZE = 2**16


def compute_similarities(backend: Backend, matrix: Matrix) -> tuple[Array, float]:
    """Return the negated squared distances, computed in float64 and rounded to the input dtype.

    Also return the scale applied to the coordinates, which is 1 unless the squares would overflow
    or underflow that dtype.
    """
    xp = backend.xp
    metric = Metric(EUCLIDEAN, returns_squared=True)
    X = Points(backend, matrix, metric)
    dtype = X.dtype
    exponent = math.frexp(X.magnitude_range.max_abs)[1]
    scale = make_power_of_two(-exponent) if 3 * abs(exponent) > np.finfo(dtype).maxexp else 1.0
    if scale != 1:
        X = Points(backend, scale_rows(xp, matrix, scale), metric)
    X = X.with_pairwise_packing(np.dtype(np.float64))
    S = xp.empty((X.n_samples, X.n_samples), dtype)
    elements_per_row = _CACHE_BLOCK_DIVISOR * X.n_samples
    for start, stop in iter_block_ranges(X.n_samples, elements_per_row, _MIN_BLOCK_ROWS):
        block = X.take_rows(xp.arange(start, stop))
        squared_distances = backend.distance.compute_pairwise_distances(block, X, 1)[0]
        xp.negative(squared_distances, out=S[start:stop])
    return S, scale


def compute_median(backend: Backend, S: Array) -> float:
    """Return `numpy.median(S)`. A sample brackets it; only values in between are partitioned."""
    values = S.reshape(-1)
    size = len(values)
    ranks = ((len(values) - 1) // 2, len(values) // 2)
    sample_indices = np.random.default_rng(0).integers(
        0, size, min(_MAX_SAMPLE_SIZE, size // 16 + 1)
    )
    sample = np.sort(backend.to_host(values[backend.to_device(sample_indices)])).tolist()
    middle = len(sample) // 2
    half_width = 2 * math.isqrt(len(sample))
    while True:
        low = sample[middle - half_width] if half_width <= middle else -math.inf
        high = sample[middle + half_width] if middle + half_width < len(sample) else math.inf
        if statistics := _select_order_statistics(backend, values, ranks, low, high):
            return float(np.array(statistics, S.dtype).mean())
        half_width *= 4


def _select_order_statistics(
    backend: Backend, values: Array, ranks: tuple[int, int], low: float, high: float
) -> list[float]:
    """Return the values of these `ranks`, or `[]` unless both are in `[low, high]`."""
    xp = backend.xp
    parts = []
    below_count = equal_low_count = in_range_count = 0
    for start, stop in iter_block_ranges(len(values), _CACHE_BLOCK_DIVISOR):
        block = values[start:stop]
        is_below = block < low
        in_range = block[xp.flatnonzero((block <= high) ^ is_below)]
        below_count = below_count + xp.count_nonzero(is_below)
        in_range_count += len(in_range)
        # Most values may equal `low` or `high`, so those are counted but not stored.
        equal_low_count = equal_low_count + xp.count_nonzero(in_range == low)
        parts.append(in_range[xp.flatnonzero((in_range > low) & (in_range < high))])
    if not int(below_count) <= ranks[0] <= ranks[1] < int(below_count) + in_range_count:
        return []
    interior = xp.concatenate(parts)
    statistics = []
    for index in (rank - int(below_count) - int(equal_low_count) for rank in ranks):
        if 0 <= index < len(interior):
            interior.partition(index)
        statistics.append(
            low if index < 0 else float(interior[index]) if index < len(interior) else high
        )
    return statistics


def get_diagonal_view(S: Array) -> Array:
    """Return a writable view of the diagonal."""
    return S.reshape(-1)[:: len(S) + 1]


def is_off_diagonal_constant(S: Array) -> bool:
    n_samples = len(S)
    # Each row of this view runs from one diagonal element to the next.
    off_diagonal = S.reshape(-1)[1:].reshape(n_samples - 1, n_samples + 1)[:, :n_samples]
    return all(
        bool((off_diagonal[a:b] == S[0, 1]).all())
        for a, b in iter_block_ranges(n_samples - 1, _CACHE_BLOCK_DIVISOR * n_samples)
    )


def add_noise(backend: Backend, S: Array, random_state: np.random.RandomState) -> None:
    """Break ties with scikit-learn's noise, which is about 1 ULP of each value."""
    values = S.reshape(-1)
    float_info = np.finfo(S.dtype)
    start = 0
    for noise in iter_normal_blocks(random_state, len(values)):
        part = values[start : start + len(noise)]
        start += len(noise)
        noise_scale = part * float_info.eps
        noise = backend.to_device(noise)
        noise_scale += float_info.tiny * 100
        noise *= noise_scale
        part += noise
