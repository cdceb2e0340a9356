"""Products with tall, narrow blocks (cuda_kernels/spectral/matmul.cu)."""

from collections.abc import Sequence
from typing import Any

import cupy

from ...matrix import Array, CsrMatrix
from ...protocols.spectral import MAX_BLOCKS, ScaledBlock
from ..launch import get_kernel
from ..structs import ceil_power_of_two

_TILE_ELEMENTS = 16
_GRAM_THREAD_COUNT = 2**17  # fixed, so that the summation order is the same on every GPU
_MIN_ROWS_PER_SPLIT = 32


def _make_block_list_struct(blocks: Sequence[Array]) -> tuple[Any, ...]:
    return *blocks, *[None] * (MAX_BLOCKS - len(blocks)), len(blocks), blocks[0].shape[1]


def multiply_sparse(matrix: CsrMatrix, block: Array, alpha: float, *terms: ScaledBlock) -> Array:
    row_count = matrix.shape[0]
    width = block.shape[1]
    out = cupy.empty((row_count, width))
    lanes = ceil_power_of_two(width // 2, 32)
    first, second = (*terms, (0.0, None), (0.0, None))[:2]
    arrays = (matrix.data, matrix.indices, matrix.indptr)
    lane_shift = lanes.bit_length() - 1
    args = *arrays, row_count, block, width, lane_shift, alpha, first, second, out
    kernel = get_kernel("multiply_sparse")
    # An uncapped grid processes the rows in order, so that their neighbors stay in the cache.
    kernel(row_count * lanes, *args, blocks_per_sm=2**20)
    return out


def multiply_blocks(blocks: Sequence[Array], coefficients: Array) -> Array:
    row_count = len(blocks[0])
    width = coefficients.shape[1]
    out = cupy.empty((row_count, width))
    get_kernel("multiply_blocks")(
        -(-row_count // 4) * width // 4,
        _make_block_list_struct(blocks),
        row_count,
        coefficients,
        width,
        out,
    )
    return out


def compute_gram_matrix(blocks: Sequence[Array], other: Array) -> Array:
    row_count, width = other.shape
    total_width = len(blocks) * blocks[0].shape[1]
    tile_count = total_width * width // _TILE_ELEMENTS
    split_count = max(1, min(_GRAM_THREAD_COUNT // tile_count, row_count // _MIN_ROWS_PER_SPLIT))
    partial_sums = cupy.empty((split_count, total_width, width))
    get_kernel("compute_gram_matrix")(
        split_count * tile_count,
        _make_block_list_struct(blocks),
        row_count,
        other,
        width,
        split_count,
        partial_sums,
    )
    return partial_sums.sum(axis=0)
