"""Single-pass reductions: magnitude range, row norms, moments, sums and importance sampling."""

import math

import numpy as np

from ...jit.decorators import jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import (
    allocate_on_stack,
    bitcast_int,
    get_lane_count,
    load8,
    load8_masked,
    load_masked,
    load_vector,
    offset_pointer,
    prefetch_l1,
    reduce_max,
    reduce_min,
    reduce_sum,
    splat8,
    store_vector,
)
from ...jit.vector import maximum, minimum
from ...protocols.kmeans import N_EXPONENTS, SamplingRates
from ...protocols.primitives import PARTIAL_SUM_CHUNK, PARTIAL_SUM_LANES
from ..distance.exact_distance import RowView, get_row_factor

# A row whose squared norm exceeds this, or is below its inverse, is rescaled and summed again.
MAX_SAFE_SQUARED_NORM = 2.0**900
RESCALE_FACTOR = 2.0**600

EMPTY_ARRAY = np.empty(0)


def replace_none_with_empty(weights: np.ndarray | None) -> np.ndarray:
    """Kernels take an empty array for missing weights, so that one specialization serves both."""
    return EMPTY_ARRAY if weights is None else weights


@jit_kernel
def reduce_magnitude_range(
    work_range: WorkRange, words: np.ndarray, mask: int, out: np.ndarray
) -> None:
    """Find the largest and the smallest nonzero magnitude of floats viewed as integers.

    `mask` selects the bits below the sign bit. `out` has one row per thread, initialized to
    `(0, mask)`.
    """
    if dispatch_parallel(work_range):
        return
    thread_range = offset_pointer(out, 2 * work_range.thread_id)
    lanes = get_lane_count(words)
    zero = load_masked(words, 0, 0)
    maxima = zero + thread_range[0]
    minima_minus_one = zero + (thread_range[1] - 1)
    for i in range(work_range.start, work_range.stop, lanes):
        prefetch_l1(words, i + 32 * lanes)
        n_remaining = work_range.stop - i
        magnitude = (
            load_vector(words, i) if n_remaining >= lanes else load_masked(words, i, n_remaining)
        ) & mask
        maxima = maximum(magnitude, maxima)
        # Zero wraps around to the maximum, so it is ignored.
        minima_minus_one = minimum((magnitude - 1) & mask, minima_minus_one)
    thread_range[0] = reduce_max(maxima)
    thread_range[1] = reduce_min(minima_minus_one) + 1


@jit_inline
def get_rescale_factor(sum_squares: float) -> float:
    return (
        RESCALE_FACTOR
        if sum_squares < 1 / MAX_SAFE_SQUARED_NORM
        else 1 / RESCALE_FACTOR
        if sum_squares > MAX_SAFE_SQUARED_NORM
        else 1.0
    )


@jit_inline
def compute_inverse_norm(sum_squares: float, rescale: float) -> float:
    """Return 0, as for a zero row, if the inverse norm overflows."""
    inverse = rescale / math.sqrt(sum_squares)
    return inverse if inverse < np.inf else 0.0


@jit_kernel
def fill_dense_inverse_norms(work_range: WorkRange, values: np.ndarray, out: np.ndarray) -> None:
    if dispatch_parallel(work_range):
        return
    d = values.shape[1]
    for i in range(work_range.start, work_range.stop):
        x = offset_pointer(values, i * d)
        rescale = 1.0
        for attempt in range(2):
            sum_squares = 0.0
            if d >= 8:
                totals = splat8(0.0)
                for j in range(0, d & -8, 8):
                    v = load8(x, j) * rescale
                    totals += v * v
                sum_squares = reduce_sum(totals)
            for j in range(d & -8, d):
                sum_squares += (x[j] * rescale) * (x[j] * rescale)
            if attempt or get_rescale_factor(sum_squares) == 1:
                break
            rescale = get_rescale_factor(sum_squares)
        offset_pointer(out, i)[0] = compute_inverse_norm(sum_squares, rescale)


@jit_kernel
def fill_sparse_inverse_norms(
    values: np.ndarray, indices: np.ndarray, indptr: np.ndarray, d: int, out: np.ndarray
) -> None:
    """Sums in the order of `fill_dense_inverse_norms`, so CSR and dense norms are identical."""
    partial_sums = allocate_on_stack(np.float64)
    for i in range(out.size):
        rescale = 1.0
        for attempt in range(2):
            store_vector(partial_sums, 0, splat8(0.0))
            entry = indptr[i]
            stop = indptr[i + 1]
            while entry < stop and indices[entry] < d & -8:
                partial_sums[indices[entry] & 7] += (values[entry] * rescale) * (
                    values[entry] * rescale
                )
                entry += 1
            sum_squares = reduce_sum(load8(partial_sums, 0))
            for tail_entry in range(entry, stop):
                sum_squares += (values[tail_entry] * rescale) * (values[tail_entry] * rescale)
            if attempt or get_rescale_factor(sum_squares) == 1:
                break
            rescale = get_rescale_factor(sum_squares)
        out[i] = compute_inverse_norm(sum_squares, rescale)


@jit_kernel
def accumulate_moments(
    work_range: WorkRange, X: RowView, origin: np.ndarray, chunk_size: int, out: np.ndarray
) -> None:
    """For each chunk of `chunk_size` rows, sum the differences from `origin` by column.

    The last element of the chunk's row of `out` receives the sum of their squares.
    """
    if dispatch_parallel(work_range):
        return
    n, d = X.values.shape
    for chunk in range(work_range.start, work_range.stop):
        sums = offset_pointer(out, chunk * out.shape[1])
        sum_squares = splat8(0.0)
        stop = n if n < (chunk + 1) * chunk_size else (chunk + 1) * chunk_size
        # Eight rows share one load and one store of `sums`.
        for first in range(chunk * chunk_size, stop, 8):
            for j in range(0, d, 8):
                total = group_squares = splat8(0.0)
                for i in range(first, first + 8 if first + 8 < stop else stop):
                    x = load8_masked(X.values, i * d + j, d - j)
                    offset = x * get_row_factor(X, i) - load8(origin, j)
                    total += offset
                    group_squares += offset * offset
                store_vector(sums, j, load8(sums, j) + total)
                sum_squares += group_squares
        sums[out.shape[1] - 1] = reduce_sum(sum_squares)


@jit_kernel
def fill_partial_sums(values: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    for start in range(0, values.size, PARTIAL_SUM_CHUNK):
        totals = splat8(0.0)
        for i in range(start, start + PARTIAL_SUM_CHUNK, PARTIAL_SUM_LANES):
            n_remaining = values.size - i
            if n_remaining <= 0:
                break
            term = load8_masked(values, i, n_remaining)
            totals += term * load8_masked(weights, i, n_remaining) if weights.size else term
        store_vector(out, start // PARTIAL_SUM_CHUNK * PARTIAL_SUM_LANES, totals)


@jit_kernel
def accumulate_cost_histogram(
    work_range: WorkRange,
    costs: np.ndarray,
    weights: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    out = offset_pointer(counts, work_range.thread_id * counts.shape[1])
    for i in range(work_range.start, work_range.stop):
        weight = offset_pointer(weights, i)[0] if weights.size else 1.0
        if weight > 0:
            offset_pointer(out, bitcast_int(weight * offset_pointer(costs, i)[0]) >> 52)[0] += 1
            offset_pointer(out, N_EXPONENTS + offset_pointer(labels, i)[0])[0] += 1


@jit_kernel
def draw_sample_rows(
    work_range: WorkRange,
    costs: np.ndarray,
    weights: np.ndarray,
    labels: np.ndarray,
    rates: SamplingRates,
    chunk_size: int,
    ends: np.ndarray,
    rows: np.ndarray,
    drawn_weights: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    end = work_range.start
    for i in range(work_range.start, work_range.stop):
        weight = offset_pointer(weights, i)[0] if weights.size else 1.0
        probability = (
            weight * offset_pointer(costs, i)[0] * rates.cost_rate + weight * rates.weight_rate
        )
        probability += offset_pointer(rates.label_rates, offset_pointer(labels, i)[0])[0]
        # SplitMix64 is counter-based, so the draw for row `i` needs no earlier state.
        state = np.uint64(rates.key) + np.uint64(i) * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        if np.int64(state >> np.uint64(11)) * 2.0**-53 < probability and weight > 0:
            rows[end] = i
            drawn_weights[end] = weight / probability if probability < 1 else weight
            end += 1
    ends[work_range.start // chunk_size] = end
