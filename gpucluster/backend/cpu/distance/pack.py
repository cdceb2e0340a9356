"""Packing of rows for the approximate pass: floats, or int16 pairs with a per-row step.

Rows are packed one panel at a time with lanes across rows, so a small `n_features` leaves no lane
idle.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from ...jit.decorators import jit_function, jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel, get_thread_scratch
from ...jit.simd import (
    abs_lanes,
    allocate_on_stack,
    bitcast_int,
    cast_pointer,
    convert_lanes,
    fma,
    get_element_type,
    get_lane_count,
    load_like,
    load_vector,
    offset_pointer,
    prefetch_l2,
    select_lanes,
    splat_scalar,
    sqrt_lanes,
    store_vector,
)
from ...jit.threads import ParallelFor, allocate_aligned
from ...jit.vector import LANES, Pointer, Vec, maximum, minimum
from ...packing import CLAMP_LIMIT, L1, L2_EXPANDED_16BIT, ROUNDOFF, ErrorBounds, PackingParams
from ...points import Points
from .exact_distance import make_read_only
from .tile import (
    ERROR,
    NORM,
    PANEL,
    QUANTIZATION_STEP,
    TRAILER,
    add_int16_squares,
    fill_index_range,
    transpose_rows,
)

_INT16_NORM = 32760.0
"""Each int16 row is scaled to this norm, so that a dot product fits in 32 bits."""

_ROUNDING_BIAS = 1.5 * 2**23  # adding it puts a float32's nearest integer in the low bits
_STRIP_FEATURES = 16  # features that are transposed before they are converted


class PackingSource(NamedTuple):
    """Dense rows and their packing parameters."""

    values: np.ndarray
    inverse_norms: np.ndarray
    origin: np.ndarray
    packing_scale: float
    absolute_error: float
    distance_op: int
    n_words: int  # words per packed row, excluding the trailer
    uses_float32: bool  # whether float32 arithmetic is accurate enough
    rounding_error: float  # relative to the norm, excluding the int16 quantization error


def get_packing_source(X: Points) -> PackingSource:
    return X.get_cached(_make_packing_source)


def _make_packing_source(X: Points) -> PackingSource:
    packing = X.packing
    values = make_read_only(X.coordinates)
    inverse_norms = X.inverse_norms
    d = values.shape[1]
    is_plain_copy = not len(inverse_norms) and values.itemsize <= packing.dtype.itemsize
    uses_float32 = (
        is_plain_copy
        and values.size > 2**15
        and packing.dtype == np.float32
        and _can_use_float32(packing)
    )
    rounding_error = ROUNDOFF if packing.dtype == np.float32 else 2.0**-53
    if packing.distance_op == L2_EXPANDED_16BIT:
        rounding_error *= 4
    elif is_plain_copy and not np.count_nonzero(packing.origin):
        rounding_error = 0.0
    n_words = (d + 1) // 2 if packing.distance_op == L2_EXPANDED_16BIT else d
    options = (
        packing.packing_scale,
        packing.absolute_error,
        packing.distance_op,
        n_words,
        uses_float32,
        rounding_error * _compute_norm_error_factor(d),
    )
    return PackingSource(values, inverse_norms, packing.origin, *options)


def _can_use_float32(packing: PackingParams) -> bool:
    """Whether `origin` is exact in float32, and a difference that overflows would be clamped."""
    with np.errstate(all="ignore"):
        is_exact = not np.count_nonzero(packing.origin.astype(np.float32) - packing.origin)
    return is_exact and 2.0**-80 <= packing.packing_scale <= 2.0**120


@functools.lru_cache(64)
def _compute_norm_error_factor(d: int) -> float:
    """Return a factor that bounds the rounding error of a norm summed in float32."""
    return math.exp(min((d + 16) * ROUNDOFF, 40.0))


def get_panel_workspace_size(source: PackingSource) -> int:
    """Return the number of words that `pack_panel` needs at `panel`."""
    return PANEL * (source.values.shape[1] + TRAILER + 1 + 2 * _STRIP_FEATURES)


@jit_inline
def _quantize_to_int16(panel: Pointer, d: int, input_norm: Vec) -> tuple[Vec, Vec, Vec]:
    """Quantize half a float32 panel to int16 pairs in place. Return `(norm, error, step)`."""
    zero = input_norm * 0.0
    error_factor = math.exp((d + 16) * ROUNDOFF)
    step = input_norm * (error_factor / _INT16_NORM) + 2.0**-70
    inverse_step = 1.0 / step
    rounding_bias = zero + _ROUNDING_BIAS
    squares = bitcast_int(zero)
    even_errors = odd_errors = zero
    store_vector(panel, d * PANEL, zero)
    for word in range((d + 1) >> 1):
        even = load_vector(panel, 2 * word * PANEL)
        odd = load_vector(panel, (2 * word + 1) * PANEL)
        low = fma(even, inverse_step, rounding_bias)
        high = fma(odd, inverse_step, rounding_bias)
        even = fma(even, inverse_step, rounding_bias - low)
        odd = fma(odd, inverse_step, rounding_bias - high)
        even_errors = fma(even, even, even_errors)
        odd_errors = fma(odd, odd, odd_errors)
        pairs = bitcast_int(low) & 0xFFFF | bitcast_int(high) << 16
        squares = add_int16_squares(squares, pairs)
        store_vector(cast_pointer(panel, np.int32), word * PANEL, pairs)
    norm = sqrt_lanes(convert_lanes(squares, get_element_type(panel))) * step
    return norm, sqrt_lanes(even_errors + odd_errors) * step * error_factor, step


@jit_function
def pack_panel(source: PackingSource, row_ids: Pointer, panel: Pointer) -> None:
    """Pack the rows `row_ids` into one panel, and prefetch the rows that follow them."""
    d = source.values.shape[1]
    lanes = get_lane_count(panel)
    width = 2 * lanes
    dtype = get_element_type(panel)
    factors = allocate_on_stack(np.float64)
    raw = cast_pointer(offset_pointer(panel, (d + TRAILER + 1) * width), source.values.dtype)
    zero = splat_scalar(dtype(0))
    for half in range(0, width, lanes):
        rows = offset_pointer(row_ids, half)
        next_offset = (np.int64(rows[lanes - 1]) + 1) * d
        factor = convert_lanes(zero, np.float64) + 1.0
        out = offset_pointer(panel, half)
        norm = zero
        if source.inverse_norms.size:
            for lane in range(lanes):
                factors[lane] = offset_pointer(source.inverse_norms, rows[lane])[0]
            factor = load_like(factors, 0, zero)
        for first in range(0, d, _STRIP_FEATURES):
            count = d - first if d - first < _STRIP_FEATURES else _STRIP_FEATURES
            for lane in range(0, lanes, get_lane_count(raw)):
                strip = offset_pointer(source.values, first)
                transpose_rows(
                    strip,
                    d,
                    offset_pointer(rows, lane),
                    count,
                    offset_pointer(raw, lane),
                    np.int64(LANES),
                )
            for j in range(first, first + count):
                prefetch_offset = next_offset + j * lanes
                prefetch_l2(source.values, prefetch_offset)
                if lanes > get_lane_count(raw):
                    prefetch_l2(source.values, prefetch_offset + lanes // 2)
                x = load_like(raw, (j - first) * LANES, zero)
                origin = offset_pointer(source.origin, j)[0]
                if source.uses_float32:
                    v = (convert_lanes(x, dtype) - origin) * source.packing_scale
                else:
                    v = convert_lanes(
                        (convert_lanes(x, np.float64) * factor - origin) * source.packing_scale,
                        dtype,
                    )
                v = maximum(minimum(v, CLAMP_LIMIT), -CLAMP_LIMIT)
                store_vector(out, j * width, v)
                norm += abs_lanes(v) if source.distance_op == L1 else v * v
        input_norm = norm = norm if source.distance_op == L1 else sqrt_lanes(norm)
        error = zero
        step = zero + 1.0
        if source.distance_op == L2_EXPANDED_16BIT:
            norm, error, step = _quantize_to_int16(out, d, input_norm)
        error = (error + input_norm * source.rounding_error + source.absolute_error) * (
            1 + 2.0**-20
        )
        has_error_bound = (input_norm < CLAMP_LIMIT / 2) & (factor != 0.0)
        store_vector(out, (source.n_words + NORM) * width, norm)
        store_vector(
            out, (source.n_words + ERROR) * width, select_lanes(has_error_bound, error, np.inf)
        )
        store_vector(out, (source.n_words + QUANTIZATION_STEP) * width, step)


@jit_function
def pack_range(
    source: PackingSource, start: int, stop: int, as_panels: bool, out: Pointer, panel: Pointer
) -> None:
    """Pack rows `start:stop` into `out`, rounded up to full panels.

    `panel` is a workspace of `get_range_workspace_size(source)` words.
    """
    stride = source.n_words + TRAILER
    lanes = get_lane_count(panel)
    indices = allocate_on_stack(np.int32)
    width = 2 * lanes
    rows = panel if as_panels else offset_pointer(panel, (stride + 1) * width)
    for first in range(start, stop, width):
        fill_index_range(indices, first, stop)
        pack_panel(source, indices, panel)
        if not as_panels:
            # Iterate in reverse, so that full-register stores overrun only into memory that is
            # written later.
            for word in range((stride - 1) // lanes * lanes, -1, -lanes):
                fill_index_range(indices, word, stride)
                transpose_rows(panel, width, indices, width, offset_pointer(rows, word), stride)
        for i in range(0, stride * width, lanes):
            store_vector(out, (first - start) * stride + i, load_vector(rows, i))


def get_range_workspace_size(source: PackingSource) -> int:
    return get_panel_workspace_size(source) + PANEL * (source.n_words + TRAILER)


@jit_kernel
def _pack_rows(
    work_range: WorkRange,
    source: PackingSource,
    as_panels: bool,
    out: np.ndarray,
    scratch: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    target = offset_pointer(out, work_range.start * (source.n_words + TRAILER))
    pack_range(
        source,
        work_range.start,
        work_range.stop,
        as_panels,
        target,
        get_thread_scratch(scratch, work_range),
    )


def _pack_matrix(X: Points, as_panels: bool) -> np.ndarray:
    """Pack all rows of `X`, padded to a multiple of `PANEL` rows."""
    source = get_packing_source(X)
    dtype = X.packing.dtype
    stride = source.n_words + TRAILER
    size = -(-X.n_samples // PANEL) * PANEL * stride
    out = allocate_aligned(size, dtype) if size > 4096 else np.empty(size, dtype)
    parallel_for = ParallelFor(X.n_samples, estimate_pack_ns(X.n_features), alignment=PANEL)
    scratch = parallel_for.allocate_scratch(get_range_workspace_size(source), dtype)
    parallel_for.run_kernel(_pack_rows, source, as_panels, out, scratch)
    return out.reshape(-1, stride)


def pack_rows(X: Points) -> np.ndarray:
    return _pack_matrix(X, False)[: X.n_samples]


def get_panels(X: Points) -> np.ndarray:
    return X.get_cached(_pack_panels)


def _pack_panels(X: Points) -> np.ndarray:
    return _pack_matrix(X, True).reshape(-1)


def estimate_pack_ns(d: int) -> float:
    """Estimate the nanoseconds to pack one row of `d` features."""
    return 2 + 0.25 * d


@functools.lru_cache(64)
def _compute_error_bounds(distance_op: int, absolute_error: float, d: int) -> ErrorBounds:
    if distance_op != L2_EXPANDED_16BIT:
        sum_error = (d + 8) * ROUNDOFF
        rounding_error = 2 * ROUNDOFF * _compute_norm_error_factor(d)
        return ErrorBounds.from_errors(distance_op, absolute_error, sum_error, rounding_error)
    quantization_error = 0.51 * math.sqrt(d + 1) / _INT16_NORM * _compute_norm_error_factor(d) ** 2
    # Integer sums are exact, so the summation error does not depend on `d`.
    return ErrorBounds.from_errors(
        distance_op, absolute_error, 10 * ROUNDOFF, quantization_error + 4 * ROUNDOFF
    )


def get_error_bounds(X: Points) -> ErrorBounds:
    packing = X.packing
    return _compute_error_bounds(packing.distance_op, packing.absolute_error, len(packing.origin))
