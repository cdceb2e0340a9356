"""Packed rows, and the launch of tile kernels on them (cuda_kernels/distance/tile.cuh)."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import cupy
import numpy as np

from ...matrix import Array
from ...packing import L1, L2_EXPANDED_16BIT, LINF, ROUNDOFF, ErrorBounds, PackingParams
from ...points import Points
from ..launch import get_device_limits, get_kernel
from ..structs import ceil_power_of_two, make_row_view

TILE_ROWS = 128
TILE_COLUMNS = 64
C_TYPES = {2: "unsigned short", 4: "float", 8: "double"}
_MAX_CHUNK_VECTORS = 8
_PANEL_PITCH = 4 * (TILE_ROWS + TILE_COLUMNS) + 4  # in vectors of 16 bytes
_MIN_SHARED_BYTES_FOR_WHOLE_ROWS = 116 * 1024

MIN_FEATURES_FOR_HALF = 16
"""The minimum `n_features` for which the approximate pass may use float16."""

STREAM_BLOCK_BYTES = 2**28
"""Rows that are read once are packed in blocks of about this size."""


class PackedRows(NamedTuple):
    words: Array
    norms: Array
    errors: Array
    maxima: Array
    n_samples: int
    n_features: int
    width: int
    is_half: bool


class PackingParamsStruct(NamedTuple):
    origin: Array
    packing_scale: float
    absolute_error: float
    is_l1: bool
    lanes: int


def pack_rows(
    X: Points,
    may_narrow: bool = True,
    packing: PackingParams | None = None,
    order: Array | None = None,
) -> PackedRows:
    """Pack the rows of `X`, or those that the int32 `order` lists.

    With `may_narrow`, 16-bit input is packed as float16 under any `distance_op`, so that no wider
    copy of it exists. `packing` overrides `X.packing`.
    """
    packing = packing or X.packing
    rows = make_row_view(X, 1.0, X.coordinates)
    row_count = X.n_samples if order is None else len(order)
    keeps_half = (
        may_narrow and rows.data.dtype.itemsize == 2 and rows.n_features >= MIN_FEATURES_FOR_HALF
    )
    packs_half = keeps_half or packing.distance_op == L2_EXPANDED_16BIT
    dtype = np.dtype(np.float16) if packs_half else packing.dtype
    words_per_vector = 16 // dtype.itemsize
    vector_count = -(-rows.n_features // words_per_vector)
    X.backend.check_available_memory(
        row_count * (16 * vector_count + 8), f"Packing {X.n_samples:,} rows"
    )
    out = PackedRows(
        cupy.empty((row_count, vector_count * words_per_vector), dtype),
        cupy.empty(row_count, np.float32),
        cupy.empty(row_count, np.float32),
        cupy.zeros(2, np.float32),
        row_count,
        rows.n_features,
        vector_count * words_per_vector,
        dtype.itemsize == 2,
    )
    packing_struct = make_packing_struct(packing, out)
    kernel = get_kernel("pack_rows", INPUT_DTYPE=rows.type, WORD_TYPE=C_TYPES[dtype.itemsize])
    kernel(row_count * packing_struct.lanes, rows, order, packing_struct, out)
    return out


def make_packing_struct(packing: PackingParams, out: PackedRows) -> PackingParamsStruct:
    lanes = ceil_power_of_two(out.width * out.words.itemsize // 16, 32)
    return PackingParamsStruct(
        packing.origin,
        packing.packing_scale,
        packing.absolute_error,
        packing.distance_op == L1,
        lanes,
    )


def get_block_row_count(X: Points) -> int:
    return max(TILE_ROWS, STREAM_BLOCK_BYTES // (X.n_features * X.packing.dtype.itemsize + 32))


def compute_summation_error(distance_op: int, n_features: int) -> float:
    """Return the relative error bound. Tensor cores truncate their sums, which doubles it."""
    return (n_features + 8) * ROUNDOFF * (2 if distance_op == L2_EXPANDED_16BIT else 1)


def get_error_bounds(packing: PackingParams, X: PackedRows, Y: PackedRows) -> ErrorBounds:
    return _compute_error_bounds(
        packing.distance_op, packing.absolute_error, X.n_features, X.is_half, Y.is_half
    )


@functools.lru_cache(64)
def _compute_error_bounds(
    distance_op: int, absolute_error: float, n_features: int, is_x_half: bool, is_y_half: bool
) -> ErrorBounds:
    sum_error = compute_summation_error(distance_op, n_features)
    if not is_y_half:
        return ErrorBounds.from_errors(distance_op, absolute_error, sum_error, 2 * ROUNDOFF)
    underflow_error = 2.0**-24 * (n_features if distance_op == L1 else math.sqrt(n_features))
    error_bounds = ErrorBounds.from_errors(
        distance_op, absolute_error + underflow_error, sum_error, 1.001 * 2.0**-11
    )
    # Wider rows of X are not clamped to the float16 range as Y is, so only per-row errors apply.
    return error_bounds if is_x_half else error_bounds._replace(rounding_error=np.float32(np.inf))


def launch_tile_kernel(
    name: str, distance_op: int, tile_count: int, *args: Any, **options: Any
) -> None:
    bind_tile_kernel(name, distance_op, tile_count, *args, **options)()


def bind_tile_kernel(
    name: str,
    distance_op: int,
    tile_count: int,
    operands: tuple[PackedRows, ...],
    *args: Any,
    shared_bytes: int = 0,
    extra_shared_bytes: int = 0,
    blocks_per_sm: int = 16,
    **constants: object,
) -> Callable[..., None]:
    """`Kernel.bind` for a kernel whose first parameters are `operands` and a `StagingLayout`.

    Its dynamic shared memory is the larger of the tile's staging buffer and `shared_bytes`,
    followed by `extra_shared_bytes`.
    """
    first = operands[0]
    if distance_op == L2_EXPANDED_16BIT:
        vector_count = first.width // 8
        # Rows of up to 128 features stay in shared memory, if that leaves space for a second block.
        stages_whole_rows = (
            vector_count <= 16
            and get_device_limits().max_shared_bytes >= _MIN_SHARED_BYTES_FOR_WHOLE_ROWS
        )
        chunk_vectors = max(4, ceil_power_of_two(vector_count, 16 if stages_whole_rows else 8))
        pitch = 0
        staged_vectors = chunk_vectors // 4 * _PANEL_PITCH
    else:
        row_bytes = first.n_features * max(4, first.words.dtype.itemsize)
        chunk_vectors = ceil_power_of_two(-(-row_bytes // 16), _MAX_CHUNK_VECTORS)
        pitch = chunk_vectors | 1
        staged_vectors = (TILE_ROWS + TILE_COLUMNS) * pitch
    shared_bytes = max(shared_bytes, 16 * staged_vectors) + extra_shared_bytes
    kernel = get_kernel(name, DISTANCE_OP=distance_op, **constants)
    staging_layout = (chunk_vectors.bit_length() - 1, pitch)
    options = {
        "block_size": TILE_ROWS,
        "shared_bytes": shared_bytes,
        "blocks_per_sm": blocks_per_sm,
    }
    return kernel.bind(tile_count * TILE_ROWS, *operands, staging_layout, *args, **options)


def get_summation_constants(packing: PackingParams, n_features: int) -> dict[str, Any]:
    """Return the macros of a kernel that outputs its tile's distances without refining them.

    A float32 sum over several chunks loses too much precision, so it uses blocked summation.
    """
    itemsize = packing.dtype.itemsize
    is_blocked = (
        itemsize == 4 and n_features > 4 * _MAX_CHUNK_VECTORS and packing.distance_op != LINF
    )
    return {"REAL": C_TYPES[itemsize], "BLOCKED_SUMMATION": int(is_blocked)}


def count_tiles(row_count: int, column_count: int = 1) -> int:
    return -(-row_count // TILE_ROWS) * -(-column_count // TILE_COLUMNS)
