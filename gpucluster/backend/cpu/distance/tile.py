"""The register-tiled distance microkernel, and the transposition that builds its panels.

A *panel* is two vector registers of packed rows, stored word by word. Lanes run across rows, so
vectors are full for any `n_features`. The microkernel computes the approximate distances from a
panel to any list of other packed rows, which it broadcasts. Reductions then read the distances from
the cache. The microkernel and the transposition are emitted as LLVM IR, which is unrolled for the
target processor and compiles quickly.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ...jit.decorators import jit_function, jit_inline
from ...jit.simd import get_lane_count, get_lane_indices, offset_pointer, store_vector
from ...jit.vector import (
    AVX512,
    CPU_FEATURES,
    I32,
    I64,
    LANES,
    Pointer,
    emit_broadcast,
    emit_call,
    emit_load,
    emit_shuffle,
    emit_store,
    get_register_type,
    jit_intrinsic,
    minimum,
)
from ...packing import L1, L2_EXPANDED, L2_EXPANDED_16BIT, L2_UNEXPANDED, LINF, SUM_BLOCK_SIZE

PANEL = 2 * LANES
TILE_ROWS = 8 if AVX512 else 4
"""Rows broadcast per tile. Index lists are padded to a multiple of this with valid indices."""

HAS_INT16_DOT = "+avx2" in CPU_FEATURES

# Fields of a packed row's trailer, as offsets from the end of its coordinates.
NORM, ERROR, QUANTIZATION_STEP = range(3)
TRAILER = 3


def _emit_int16_dot(builder: Any, total: Any, x: Any, y: Any) -> Any:
    """Add the products of int16 pairs to int32 lanes."""
    x, y = (builder.bitcast(v, total.type) for v in (x, y))
    if ("+avx512vnni" if AVX512 else "+avxvnni") in CPU_FEATURES:
        return emit_call(builder, f"llvm.x86.avx512.vpdpwssd.{32 * LANES}", total.type, total, x, y)
    x, y = (builder.bitcast(v, ir.VectorType(ir.IntType(16), 2 * LANES)) for v in (x, y))
    name = "llvm.x86.avx512.pmaddw.d.512" if AVX512 else "llvm.x86.avx2.pmadd.wd"
    return builder.add(total, emit_call(builder, name, total.type, x, y))


@jit_intrinsic
def add_int16_squares(total: Any, pairs: Any) -> Any:
    """Add the squares of int16 pairs to int32 lanes. A no-op unless `HAS_INT16_DOT`."""
    is_supported = HAS_INT16_DOT and total.element == types.int32
    return total, lambda _, builder, t, p: _emit_int16_dot(builder, t, p, p) if is_supported else t


def _emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, "llvm.fmuladd.{}", a.type, a, b, c)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_accumulate(builder: Any, distance_op: int, total: Any, x: Any, y: Any) -> Any:
    if distance_op == L2_EXPANDED_16BIT:
        return _emit_int16_dot(builder, total, x, y)
    if distance_op == L2_EXPANDED:
        return _emit_fma(builder, x, y, total)
    difference = builder.fsub(x, y)
    if distance_op == L2_UNEXPANDED:
        return _emit_fma(builder, difference, difference, total)
    difference = emit_call(builder, "llvm.fabs.{}", difference.type, difference)
    if distance_op == L1:
        return builder.fadd(total, difference)
    return _emit_maximum(builder, difference, total)


def _emit_tile(builder: Any, distance_op: int, lanes: int, *args: Any) -> None:
    panel, rows, n_words, ids, count, approx_distances = args
    float_type = ir.VectorType(panel.type.pointee, lanes)
    accumulator_type = ir.VectorType(I32, lanes) if distance_op == L2_EXPANDED_16BIT else float_type
    tile_keys = [(row, half) for row in range(TILE_ROWS) for half in (0, 1)]
    totals = {key: cgutils.alloca_once(builder, accumulator_type) for key in tile_keys}

    def load_panel_word(word: Any) -> list[Any]:
        pointer = builder.gep(panel, [builder.mul(word, I64(2 * lanes))])
        return [emit_load(builder, pointer, I64(half * lanes), lanes) for half in (0, 1)]

    def broadcast_row_word(row: Any, word: Any) -> Any:
        return emit_broadcast(builder, builder.load(builder.gep(row, [word])), lanes)

    def emit_sum_block(row_pointers: list[Any], first: Any, stop: Any) -> dict[Any, Any]:
        for total in totals.values():
            builder.store(accumulator_type(None), total)
        with cgutils.for_range_slice(builder, first, stop, I64(1)) as (word, _):
            x = load_panel_word(word)
            for row, pointer in enumerate(row_pointers):
                y = broadcast_row_word(pointer, word)
                for half in 0, 1:
                    total = totals[row, half]
                    current = builder.load(total)
                    updated = _emit_accumulate(builder, distance_op, current, x[half], y)
                    builder.store(updated, total)
        return {key: builder.load(total) for key, total in totals.items()}

    def emit_l2_expansion(row_pointers: list[Any], dots: dict[Any, Any]) -> dict[Any, Any]:
        norm = builder.add(n_words, I64(NORM))
        step = builder.add(n_words, I64(QUANTIZATION_STEP))
        squares = [builder.fmul(x, x) for x in load_panel_word(norm)]
        steps = [builder.fmul(x, float_type([-2.0] * lanes)) for x in load_panel_word(step)]
        for row, pointer in enumerate(row_pointers):
            y_norm = broadcast_row_word(pointer, norm)
            y_step = broadcast_row_word(pointer, step)
            for half in 0, 1:
                dot = dots[row, half]
                if distance_op == L2_EXPANDED_16BIT:
                    dot = builder.fmul(builder.sitofp(dot, float_type), y_step)
                squared_norms = _emit_fma(builder, y_norm, y_norm, squares[half])
                dots[row, half] = _emit_fma(builder, dot, steps[half], squared_norms)
        return dots

    stride = builder.add(n_words, I64(TRAILER))
    with cgutils.for_range_slice(builder, I64(0), count, I64(TILE_ROWS)) as (first, _):
        tile_ids = builder.gep(ids, [first])
        row_ids = (builder.load(builder.gep(tile_ids, [I64(row)])) for row in range(TILE_ROWS))
        row_pointers = [
            builder.gep(rows, [builder.mul(builder.sext(i, I64), stride)]) for i in row_ids
        ]
        out = builder.gep(approx_distances, [builder.mul(first, I64(2 * lanes))])

        def emit_block_end(word: Any) -> Any:
            end = builder.add(word, I64(SUM_BLOCK_SIZE))
            return builder.select(builder.icmp_signed("<", end, n_words), end, n_words)

        sums_in_blocks = distance_op in (L2_UNEXPANDED, L1)
        first_block_end = emit_block_end(I64(0)) if sums_in_blocks else n_words
        values = emit_sum_block(row_pointers, I64(0), first_block_end)
        if distance_op >= L2_EXPANDED:
            values = emit_l2_expansion(row_pointers, values)
        for i, value in enumerate(values.values()):
            emit_store(builder, out, I64(i * lanes), value)
        if sums_in_blocks:
            block_size = I64(SUM_BLOCK_SIZE)
            with cgutils.for_range_slice(builder, block_size, n_words, block_size) as (word, _):
                block_sums = emit_sum_block(row_pointers, word, emit_block_end(word))
                for i, value in enumerate(block_sums.values()):
                    partial_sum = emit_load(builder, out, I64(i * lanes), lanes)
                    emit_store(builder, out, I64(i * lanes), builder.fadd(partial_sum, value))


@jit_intrinsic
def _compute_tile(
    distance_op: Any,
    panel: Any,
    rows: Any,
    n_words: Any,
    ids: Any,
    count: Any,
    approx_distances: Any,
) -> Any:
    uses_int16 = HAS_INT16_DOT and panel.dtype == types.float32

    def emit_body(_: Any, builder: Any, selected_op: Any, *args: Any) -> None:
        for op in L2_UNEXPANDED, L1, LINF, L2_EXPANDED_16BIT if uses_int16 else L2_EXPANDED:
            with builder.if_then(builder.icmp_signed("==", selected_op, I64(op))):
                _emit_tile(builder, op, get_register_type(panel.dtype).lanes, *args)

    return types.none, emit_body


@jit_function
def compute_panel_distances(
    distance_op: int,
    panel: Pointer,
    rows: Pointer,
    n_words: int,
    ids: Pointer,
    count: int,
    approx_distances: Pointer,
) -> None:
    """Write the approximate distances from `panel` to the packed `rows` listed in `ids[:count]`."""
    _compute_tile(distance_op, panel, rows, n_words, ids, count, approx_distances)


@jit_intrinsic
def _transpose_registers(
    source: Any, stride: Any, rows: Any, width: Any, out: Any, out_stride: Any
) -> Any:
    lanes = get_register_type(source.dtype).lanes

    def emit_columns(builder: Any, size: int, *args: Any) -> None:
        """Transpose `size` words of each row. Short rows share a register, which saves shuffles."""
        source, stride, rows, width, out, out_stride = args
        row_ids = (builder.load(builder.gep(rows, [I64(i)])) for i in range(lanes))
        offsets = (builder.mul(builder.zext(i, I64), stride) for i in row_ids)
        registers = [emit_load(builder, source, offset, size, width) for offset in offsets]
        if size < lanes:
            pairs = zip(registers[:size], registers[size:], strict=True)
            registers = [emit_shuffle(builder, a, b, range(lanes)) for a, b in pairs]
        block_size = size // 2
        while block_size:  # swap the off-diagonal blocks of each size
            low = [lanes + j - block_size if j & block_size else j for j in range(lanes)]
            high = [lanes + j if j & block_size else j + block_size for j in range(lanes)]
            for i in (i for i in range(size) if not i & block_size):
                a = registers[i]
                b = registers[i + block_size]
                registers[i] = emit_shuffle(builder, a, b, low)
                registers[i + block_size] = emit_shuffle(builder, a, b, high)
            block_size //= 2
        exit_block = builder.append_basic_block()
        for j, column in enumerate(registers):
            emit_store(builder, out, builder.mul(out_stride, I64(j)), column)
            next_block = builder.append_basic_block()
            builder.cbranch(builder.icmp_signed(">", width, I64(j + 1)), next_block, exit_block)
            builder.position_at_end(next_block)
        builder.branch(exit_block)
        builder.position_at_end(exit_block)

    def emit_body(_: Any, builder: Any, *args: Any) -> None:
        with builder.if_else(builder.icmp_signed(">", args[3], I64(lanes // 2))) as branches:
            for branch, size in zip(branches, (lanes, lanes // 2), strict=True):
                with branch:
                    emit_columns(builder, size, *args)

    return types.none, emit_body


@jit_function
def _transpose_strip(
    source: Pointer, stride: int, rows: Pointer, width: int, out: Pointer, out_stride: int
) -> None:
    """Not inlined: inside a loop, the row addresses would be hoisted and spilled."""
    _transpose_registers(source, stride, rows, width, out, out_stride)


@jit_inline
def transpose_rows(
    source: Pointer, stride: int, rows: Pointer, width: int, out: Pointer, out_stride: int
) -> None:
    """`out[j * out_stride + i] = source[rows[i] * stride + j]` for one register of rows."""
    for j in range(0, width, get_lane_count(source)):
        _transpose_strip(
            offset_pointer(source, j),
            stride,
            rows,
            width - j,
            offset_pointer(out, j * out_stride),
            out_stride,
        )


@jit_inline
def gather_panel(packed: Pointer, stride: int, rows: Pointer, panel: Pointer) -> None:
    """Transpose the packed rows with the indices `rows` into one `panel`."""
    lanes = get_lane_count(packed)
    for half in range(0, 2 * lanes, lanes):
        transpose_rows(
            packed,
            stride,
            offset_pointer(rows, half),
            stride,
            offset_pointer(panel, half),
            2 * lanes,
        )


@jit_inline
def fill_index_range(rows: Pointer, start: int, stop: int) -> None:
    """Write `PANEL` consecutive indices from `start` to `rows`, clipped to `stop - 1`."""
    for half in range(0, PANEL, LANES):
        store_vector(rows, half, minimum(get_lane_indices() + (start + half), stop - 1))


def estimate_pair_ns(n_words: int) -> float:
    """Estimate the nanoseconds for the approximate distance of one pair of packed rows."""
    return (0.5 + 0.2 * n_words) / LANES
