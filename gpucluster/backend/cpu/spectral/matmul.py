"""Matrix products with blocks (see protocols/spectral.py).

Unlike in BLAS, the summation order does not depend on the thread count.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types

from ...jit.decorators import jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import convert_lanes, fma, load8, load_like, offset_pointer, splat8, store_vector
from ...jit.threads import ParallelFor, allocate_aligned
from ...jit.vector import (
    AVX512,
    Pointer,
    Vec,
    VectorType,
    emit_broadcast,
    emit_shuffle,
    jit_intrinsic,
)
from ...matrix import CsrMatrix
from ...protocols.spectral import MAX_BLOCKS, ScaledBlock
from ..distance.exact_distance import make_read_only

_CACHE_BLOCK_ROWS = 64  # rows kept in the L1 cache while all their tiles are summed
_MAX_PARTIAL_SUMS = 32  # per Gram matrix, which also limits the thread count
_NS_PER_FMA = 0.05


def allocate_block(n_rows: int, width: int) -> np.ndarray:
    return allocate_aligned(n_rows * width, np.float64).reshape(n_rows, width)


@jit_intrinsic
def _get_lower_half(value: Any) -> Any:
    lanes = value.lanes // 2
    return VectorType(value.element, lanes), lambda _, builder, v: emit_shuffle(
        builder, v, v, range(lanes)
    )


@jit_intrinsic
def _count_lanes(value: Any) -> Any:
    return types.int64, lambda context, *_: context.get_constant(types.int64, value.lanes)


@jit_intrinsic
def _splat_like(scalar: Any, like: Any) -> Any:
    return like, lambda _, builder, value, __: emit_broadcast(builder, value, like.lanes)


@jit_inline
def make_zero_tile(zero: Vec) -> Any:
    """Return zeroed accumulators for four rows by two vectors."""
    return zero, zero, zero, zero, zero, zero, zero, zero


@jit_inline
def multiply_tile(
    tile: Any, a: Pointer, a_row_stride: int, a_step: int, b: Pointer, b_step: int, count: int
) -> Any:
    """Add `a[row * a_row_stride + i * a_step] * b[i * b_step + lane]` for each `i < count`."""
    s0, s1, s2, s3, s4, s5, s6, s7 = tile
    for _ in range(count):
        low = load_like(b, 0, s0)
        high = load_like(b, _count_lanes(s0), s0)
        x = _splat_like(a[0], s0)
        s0 = fma(x, low, s0)
        s1 = fma(x, high, s1)
        x = _splat_like(a[a_row_stride], s0)
        s2 = fma(x, low, s2)
        s3 = fma(x, high, s3)
        x = _splat_like(a[2 * a_row_stride], s0)
        s4 = fma(x, low, s4)
        s5 = fma(x, high, s5)
        x = _splat_like(a[3 * a_row_stride], s0)
        s6 = fma(x, low, s6)
        s7 = fma(x, high, s7)
        a = offset_pointer(a, a_step)
        b = offset_pointer(b, b_step)
    return s0, s1, s2, s3, s4, s5, s6, s7


@jit_inline
def _store_row(out: Pointer, low: Vec, high: Vec, accumulate: bool) -> None:
    lanes = _count_lanes(low)
    first = convert_lanes(low, np.float64)
    second = convert_lanes(high, np.float64)
    if accumulate:
        first = first + load_like(out, 0, low)
        second = second + load_like(out, lanes, low)
    store_vector(out, 0, first)
    store_vector(out, lanes, second)


@jit_inline
def store_tile(tile: Any, out: Pointer, out_row_stride: int, accumulate: bool) -> None:
    """Write a tile to float64 memory, or add it if `accumulate`."""
    _store_row(out, tile[0], tile[1], accumulate)
    _store_row(offset_pointer(out, out_row_stride), tile[2], tile[3], accumulate)
    _store_row(offset_pointer(out, 2 * out_row_stride), tile[4], tile[5], accumulate)
    _store_row(offset_pointer(out, 3 * out_row_stride), tile[6], tile[7], accumulate)


@jit_inline
def _multiply_block_tile(
    zero: Vec, blocks: Any, n_blocks: int, row: int, row_step: int, C: Pointer, out: Pointer, q: int
) -> None:
    tile = make_zero_tile(zero)
    p = blocks[0].shape[1]
    for block_index in range(n_blocks):
        rows = offset_pointer(blocks[block_index], row * p)
        tile = multiply_tile(
            tile, rows, row_step * p, np.int64(1), offset_pointer(C, block_index * p * q), q, p
        )
    store_tile(tile, offset_pointer(out, row * q), row_step * q, np.bool_(False))


@jit_kernel
def _multiply_blocks(
    work_range: WorkRange, blocks: Any, n_blocks: int, C: np.ndarray, out: np.ndarray
) -> None:
    if dispatch_parallel(work_range):
        return
    q = C.shape[1]
    zero = splat8(0.0)
    row = work_range.start
    wide_stop = q & -16 if AVX512 else 0
    while row < work_range.stop:
        # With fewer than four rows left, a step of 0 replicates one row across the tile.
        row_step = int(row + 4 <= work_range.stop)
        for j in range(0, wide_stop, 16):
            _multiply_block_tile(
                zero,
                blocks,
                n_blocks,
                row,
                row_step,
                offset_pointer(C, j),
                offset_pointer(out, j),
                q,
            )
        for j in range(wide_stop, q, 8):
            _multiply_block_tile(
                _get_lower_half(zero),
                blocks,
                n_blocks,
                row,
                row_step,
                offset_pointer(C, j),
                offset_pointer(out, j),
                q,
            )
        row += 1 + 3 * row_step


def _make_block_tuple(blocks: Sequence[np.ndarray]) -> tuple[tuple[np.ndarray, ...], int]:
    """Return `blocks` padded to `MAX_BLOCKS`, and their original count.

    Numba would compile a specialization for each tuple length.
    """
    views = [make_read_only(block) for block in blocks]
    return tuple(views + views[:1] * (MAX_BLOCKS - len(views))), len(views)


def multiply_blocks(blocks: Sequence[np.ndarray], coefficients: np.ndarray) -> np.ndarray:
    out = allocate_block(len(blocks[0]), coefficients.shape[1])
    aligned = allocate_block(*coefficients.shape)
    aligned[:] = coefficients
    parallel_for = ParallelFor(len(out), _NS_PER_FMA * coefficients.size + 5, alignment=4)
    parallel_for.run_kernel(_multiply_blocks, *_make_block_tuple(blocks), aligned, out)
    return out


@jit_inline
def _accumulate_gram_tile(
    zero: Vec, a: Pointer, p: int, b: Pointer, q: int, n_rows: int, out: Pointer
) -> None:
    tile = multiply_tile(make_zero_tile(zero), a, np.int64(1), p, b, q, n_rows)
    store_tile(tile, out, q, np.bool_(True))


@jit_kernel
def _compute_gram_matrix(
    work_range: WorkRange,
    blocks: Any,
    n_blocks: int,
    other: np.ndarray,
    chunk_size: int,
    partial_sums: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    n, q = other.shape
    p = blocks[0].shape[1]
    zero = splat8(0.0)
    wide_stop = q & -16 if AVX512 else 0
    for chunk in range(work_range.start, work_range.stop):
        stop = (chunk + 1) * chunk_size if (chunk + 1) * chunk_size < n else n
        for first in range(chunk * chunk_size, stop, _CACHE_BLOCK_ROWS):
            n_rows = _CACHE_BLOCK_ROWS if first + _CACHE_BLOCK_ROWS < stop else stop - first
            b = offset_pointer(other, first * q)
            for block_index in range(n_blocks):
                for i in range(0, p, 4):
                    a = offset_pointer(blocks[block_index], first * p + i)
                    out = offset_pointer(
                        partial_sums, ((chunk * n_blocks + block_index) * p + i) * q
                    )
                    for j in range(0, wide_stop, 16):
                        _accumulate_gram_tile(
                            zero, a, p, offset_pointer(b, j), q, n_rows, offset_pointer(out, j)
                        )
                    for j in range(wide_stop, q, 8):
                        _accumulate_gram_tile(
                            _get_lower_half(zero),
                            a,
                            p,
                            offset_pointer(b, j),
                            q,
                            n_rows,
                            offset_pointer(out, j),
                        )


def compute_gram_matrix(blocks: Sequence[np.ndarray], other: np.ndarray) -> np.ndarray:
    n, q = other.shape
    p = len(blocks) * blocks[0].shape[1]
    chunk_size = max(-(-n // _MAX_PARTIAL_SUMS), 32 * q)
    partial_sums = np.zeros((-(-n // chunk_size), p, q))
    parallel_for = ParallelFor(len(partial_sums), _NS_PER_FMA * min(chunk_size, n) * p * q)
    parallel_for.run_kernel(
        _compute_gram_matrix,
        *_make_block_tuple(blocks),
        make_read_only(other),
        chunk_size,
        partial_sums,
    )
    return np.add.reduce(partial_sums)


@jit_inline
def _store_with_terms(
    total: Vec, terms: Any, factors: Any, n_terms: int, out: Pointer, offset: int
) -> None:
    total *= factors[0]
    if n_terms > 0:
        total = fma(splat8(factors[1]), load8(terms[1], offset), total)
    if n_terms > 1:
        total = fma(splat8(factors[2]), load8(terms[2], offset), total)
    store_vector(out, offset, total)


@jit_kernel
def _multiply_sparse(
    work_range: WorkRange,
    values: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    blocks: Any,
    n_blocks: int,
    factors: Any,
    out: np.ndarray,
) -> None:
    """`blocks[0]` is the right operand of the product. The other `blocks` are added terms."""
    if dispatch_parallel(work_range):
        return
    q = out.shape[1]
    weights = offset_pointer(values, 0)
    sources = offset_pointer(indices, 0)
    offsets = offset_pointer(indptr, 0)
    for row in range(work_range.start, work_range.stop):
        for j in range(0, q & -16, 16):
            low = high = splat8(0.0)
            for entry in range(offsets[row], offsets[row + 1]):
                weight = splat8(weights[entry])
                source = offset_pointer(blocks[0], sources[entry] * q + j)
                low = fma(weight, load8(source, 0), low)
                high = fma(weight, load8(source, 8), high)
            _store_with_terms(
                low, blocks, factors, n_blocks - 1, offset_pointer(out, 0), row * q + j
            )
            _store_with_terms(
                high, blocks, factors, n_blocks - 1, offset_pointer(out, 0), row * q + j + 8
            )
        if q & 8:
            low = splat8(0.0)
            last = offset_pointer(blocks[0], q - 8)
            for entry in range(offsets[row], offsets[row + 1]):
                low = fma(splat8(weights[entry]), load8(last, sources[entry] * q), low)
            _store_with_terms(
                low, blocks, factors, n_blocks - 1, offset_pointer(out, 0), row * q + q - 8
            )


def multiply_sparse(
    matrix: CsrMatrix, block: np.ndarray, alpha: float, *terms: ScaledBlock
) -> np.ndarray:
    out = allocate_block(matrix.shape[0], block.shape[1])
    factors = (float(alpha), *(float(factor) for factor, _ in terms), 0.0, 0.0)[:MAX_BLOCKS]
    arrays = map(make_read_only, (matrix.data, matrix.indices, matrix.indptr))
    blocks = _make_block_tuple([block, *(term for _, term in terms)])
    parallel_for = ParallelFor(len(out), (len(matrix.data) / len(out) + 4) * block.shape[1] * 0.1)
    parallel_for.run_kernel(_multiply_sparse, *arrays, *blocks, factors, out)
    return out
