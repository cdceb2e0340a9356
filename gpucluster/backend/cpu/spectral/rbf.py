"""The product of the RBF kernel matrix and a block, without storing the kernel matrix."""

import math
from typing import Any

import numpy as np

from ...jit.decorators import jit_inline, jit_kernel, jit_overload
from ...jit.scheduler import WorkRange, dispatch_parallel, get_thread_scratch
from ...jit.simd import (
    align_pointer,
    allocate_on_stack,
    bitcast_int,
    cast_pointer,
    get_element_type,
    get_lane_count,
    load_vector,
    offset_pointer,
    select_lanes,
    splat_scalar,
    store_vector,
)
from ...jit.threads import ParallelFor
from ...jit.vector import Pointer, Vec
from ...packing import L2_UNEXPANDED
from ...points import Points
from ...protocols.spectral import RBF_CUTOFF
from ..distance.tile import (
    PANEL,
    TRAILER,
    compute_panel_distances,
    estimate_pair_ns,
    fill_index_range,
    gather_panel,
)
from ..distance.vector_math import define_polynomial
from .matmul import allocate_block, make_zero_tile, multiply_tile, store_tile

_STRIP_COLUMNS = 128  # weights summed per row before accumulating in float64


def _store_weights(approx_distances: Pointer, offset: int) -> None:
    """Replace the vector of rdists at `offset` with `2**-rdist`."""


@jit_overload(_store_weights)
def _overload_store_weights(approx_distances, offset):  # type: ignore[no-untyped-def]
    float_type = np.float32
    int_type = np.int32
    n_terms = 7
    if approx_distances.dtype.bitwidth == 64:
        float_type = np.float64
        int_type = np.int64
        n_terms = 13
    mantissa_bits = np.finfo(float_type).nmant
    cutoff = RBF_CUTOFF[np.dtype(float_type)]
    # Adding this puts the nearest integer in the low bits.
    rounding_bias = 1.5 * 2.0**mantissa_bits
    evaluate_exp2 = define_polynomial(
        [math.log(2) ** i / math.factorial(i) for i in range(n_terms)]
    )

    def store_weights(approx_distances, offset):  # type: ignore[no-untyped-def]
        rdist = load_vector(approx_distances, offset)
        biased_exponent = rounding_bias - rdist
        bits = bitcast_int(evaluate_exp2((rounding_bias - biased_exponent) - rdist)) + (
            bitcast_int(biased_exponent) << mantissa_bits
        )
        store_vector(
            cast_pointer(approx_distances, int_type), offset, select_lanes(rdist < cutoff, bits, 0)
        )

    return store_weights


@jit_inline
def _accumulate_strip(
    zero: Vec, approx_distances: Pointer, count: int, rows: Pointer, q: int, sums: Pointer
) -> None:
    width = 2 * get_lane_count(approx_distances)
    for j in range(0, q, 4):
        tile = multiply_tile(
            make_zero_tile(zero),
            offset_pointer(rows, j),
            np.int64(1),
            q,
            approx_distances,
            width,
            count,
        )
        store_tile(tile, offset_pointer(sums, j * width), width, np.bool_(True))


@jit_kernel
def _multiply_rbf_kernel(
    work_range: WorkRange, packed: np.ndarray, block: Any, scratch: Any, out: Any
) -> None:
    if dispatch_parallel(work_range):
        return
    n, stride = packed.shape
    q = block.shape[1]
    lanes = get_lane_count(packed)
    width = 2 * lanes
    approx_distances = get_thread_scratch(scratch, work_range)
    ids = allocate_on_stack(np.int32)
    panel = offset_pointer(approx_distances, _STRIP_COLUMNS * width)
    zero = splat_scalar(get_element_type(packed)(0))
    sums = align_pointer(offset_pointer(panel, stride * width), np.float64)
    for first in range(work_range.start, work_range.stop, width):
        n_valid = width if first + width < work_range.stop else work_range.stop - first
        fill_index_range(ids, first, work_range.stop)
        gather_panel(offset_pointer(packed, 0), stride, ids, panel)
        for offset in range(q * width):
            sums[offset] = 0.0
        for strip_start in range(0, n, _STRIP_COLUMNS):
            count = _STRIP_COLUMNS if strip_start + _STRIP_COLUMNS < n else n - strip_start
            for strip_offset in range(0, count, PANEL):
                fill_index_range(ids, strip_start + strip_offset, n)
                panel_distances = offset_pointer(approx_distances, strip_offset * width)
                compute_panel_distances(
                    L2_UNEXPANDED,
                    panel,
                    offset_pointer(packed, 0),
                    stride - TRAILER,
                    ids,
                    PANEL,
                    panel_distances,
                )
            for offset in range(0, count * width, width):
                _store_weights(approx_distances, offset)
                _store_weights(approx_distances, offset + lanes)
            if strip_start <= first < strip_start + _STRIP_COLUMNS:
                for lane in range(n_valid):
                    approx_distances[(first - strip_start + lane) * width + lane] = 0
            _accumulate_strip(
                zero, approx_distances, count, offset_pointer(block, strip_start * q), q, sums
            )
        for lane in range(n_valid):
            for j in range(q):
                out[first + lane, j] = sums[j * width + lane]


def multiply_rbf_kernel(X: Points, block: np.ndarray) -> np.ndarray:
    dtype = X.packing.dtype
    q = block.shape[1]
    out = allocate_block(*block.shape)
    ns_per_row = X.n_samples * estimate_pair_ns(X.n_features + q + 10) * dtype.itemsize / 4
    parallel_for = ParallelFor(X.n_samples, ns_per_row, alignment=PANEL)
    scratch = parallel_for.allocate_scratch(
        PANEL * (_STRIP_COLUMNS + X.packed.shape[1] + 2 * q + 1), dtype
    )
    parallel_for.run_kernel(_multiply_rbf_kernel, X.packed, block.astype(dtype), scratch, out)
    return out
