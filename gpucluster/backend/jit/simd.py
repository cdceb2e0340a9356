"""Operations on pointers and SIMD vectors, for kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from .vector import (
    AVX512,
    CPU_FEATURES,
    I32,
    I64,
    LANES,
    VectorType,
    emit_as_vector,
    emit_broadcast,
    emit_call,
    emit_load,
    emit_shuffle,
    emit_store,
    find_vector_type,
    get_register_type,
    jit_intrinsic,
    make_arithmetic_emitter,
    make_select_emitter,
)

LANE_INDICES = np.arange(8)
"""The indices 0 to 7, to be read with `load8`."""


@jit_intrinsic
def offset_pointer(memory: Any, offset: Any) -> Any:
    """Return a pointer to `memory[offset]`, for an array or a pointer. It has no bounds checks."""
    return types.CPointer(memory.dtype), lambda _, builder, p, i: builder.gep(p, [i])


@jit_intrinsic
def align_pointer(memory: Any, dtype: Any) -> Any:
    """The next cache line boundary, as a pointer to `dtype`."""
    result = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, pointer: Any, _: Any) -> Any:
        address = builder.and_(builder.add(builder.ptrtoint(pointer, I64), I64(63)), I64(-64))
        return builder.inttoptr(address, context.get_value_type(result))

    return result, emit


@jit_intrinsic
def cast_pointer(memory: Any, dtype: Any) -> Any:
    result = types.CPointer(dtype.dtype)
    return result, lambda context, b, pointer, _: b.bitcast(pointer, context.get_value_type(result))


@jit_intrinsic
def allocate_on_stack(dtype: Any) -> Any:
    """Allocate `2 * LANES` elements of `dtype` on the stack."""

    def emit(context: Any, builder: Any, _: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(dtype.dtype), size=2 * LANES)

    return types.CPointer(dtype.dtype), emit


@jit_intrinsic
def get_element_type(memory: Any) -> Any:
    return types.NumberClass(memory.dtype), lambda context, *_: context.get_dummy_value()


@jit_intrinsic
def get_lane_count(memory: Any) -> Any:
    return types.int64, lambda *_: I64(get_register_type(memory.dtype).lanes)


def _define_prefetch(locality: int) -> Any:
    def prefetch_address(memory: Any, offset: Any) -> Any:
        def emit(_: Any, builder: Any, pointer: Any, i: Any) -> None:
            address = builder.bitcast(builder.gep(pointer, [i]), ir.IntType(8).as_pointer())
            emit_call(
                builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(locality), I32(1)
            )

        return types.none, emit

    return jit_intrinsic(prefetch_address)


# Use `prefetch_l2` for data that exceeds the L1 cache.
prefetch_l1 = _define_prefetch(3)
prefetch_l2 = _define_prefetch(2)


@jit_intrinsic
def load_vector(memory: Any, offset: Any) -> Any:
    """One register of consecutive values."""
    vector = get_register_type(memory.dtype)
    return vector, lambda _, builder, p, i: emit_load(builder, p, i, vector.lanes)


@jit_intrinsic
def load_masked(memory: Any, offset: Any, count: Any) -> Any:
    """Like `load_vector`, with zeros after the first `count` lanes."""
    vector = get_register_type(memory.dtype)
    return vector, lambda _, builder, p, i, n: emit_load(builder, p, i, vector.lanes, n)


@jit_intrinsic
def load_like(memory: Any, offset: Any, like: Any) -> Any:
    """As many consecutive values as the vector `like` has lanes."""
    vector = VectorType(memory.dtype, like.lanes)
    return vector, lambda _, builder, p, i, __: emit_load(builder, p, i, vector.lanes)


def _emit_convert(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
    if source == target:
        return value
    vector_type = ir.VectorType(context.get_value_type(target), value.type.count)
    is_widening = target.bitwidth > source.bitwidth
    if isinstance(source, types.Float) and isinstance(target, types.Float):
        return (builder.fpext if is_widening else builder.fptrunc)(value, vector_type)
    if isinstance(source, types.Float):
        return builder.fptosi(value, vector_type)
    if isinstance(target, types.Float):
        return builder.sitofp(value, vector_type)
    return (builder.sext if is_widening else builder.trunc)(value, vector_type)


def _emit_load8(
    context: Any, builder: Any, memory: Any, pointer: Any, i: Any, count: Any = None
) -> Any:
    value = emit_load(builder, pointer, i, 8, count)
    is_float = isinstance(memory.dtype, types.Float)
    return (
        _emit_convert(context, builder, value, memory.dtype, types.float64) if is_float else value
    )


def _get_load8_type(memory: Any) -> VectorType:
    return VectorType(types.float64 if isinstance(memory.dtype, types.Float) else memory.dtype, 8)


@jit_intrinsic
def load8(memory: Any, offset: Any) -> Any:
    """Eight values on any processor; floats are widened to float64."""
    return _get_load8_type(memory), lambda context, builder, *args: _emit_load8(
        context, builder, memory, *args
    )


@jit_intrinsic
def load8_masked(memory: Any, offset: Any, count: Any) -> Any:
    """Like `load8`, with zeros after the first `count` lanes."""
    return _get_load8_type(memory), lambda context, builder, *args: _emit_load8(
        context, builder, memory, *args
    )


@jit_intrinsic
def load8_strided(memory: Any, stride: Any, count: Any) -> Any:
    """Like `load8`, for values `stride` apart. Lanes after the first `count` repeat the first."""

    def emit(context: Any, builder: Any, pointer: Any, step: Any, n_valid: Any) -> Any:
        result = ir.VectorType(pointer.type.pointee, 8)(None)
        for lane in range(8):
            row = builder.select(builder.icmp_signed("<", I64(lane), n_valid), I64(lane), I64(0))
            value = builder.load(builder.gep(pointer, [builder.mul(row, step)]))
            result = builder.insert_element(result, value, I32(lane))
        return _emit_convert(context, builder, result, memory.dtype, types.float64)

    return _get_load8_type(memory), emit


@jit_intrinsic
def store_vector(memory: Any, offset: Any, value: Any) -> Any:
    """Write all lanes, converted to the type of the memory."""

    def emit(context: Any, builder: Any, pointer: Any, i: Any, v: Any) -> None:
        emit_store(
            builder, pointer, i, _emit_convert(context, builder, v, value.element, memory.dtype)
        )

    return types.none, emit


def _emit_gather(builder: Any, pointer: Any, index: Any, lanes: int) -> Any:
    result = ir.VectorType(pointer.type.pointee, lanes)(None)
    for lane in map(I32, range(lanes)):
        offset = builder.load(builder.gep(index, [lane]))
        result = builder.insert_element(result, builder.load(builder.gep(pointer, [offset])), lane)
    return result


@jit_intrinsic
def gather_vector(memory: Any, indices: Any) -> Any:
    """One register of `memory[indices[lane]]`. Scalar loads beat most gather instructions."""
    vector = get_register_type(memory.dtype)
    return vector, lambda _, builder, p, index: _emit_gather(builder, p, index, vector.lanes)


@jit_intrinsic
def gather8(memory: Any, indices: Any) -> Any:
    """Like `gather_vector`, for eight values on any processor."""
    return VectorType(memory.dtype, 8), lambda _, builder, p, index: _emit_gather(
        builder, p, index, 8
    )


@jit_intrinsic
def gather_from_table(table: Any, size: Any, indices: Any) -> Any:
    """`gather_vector` from `size` floats, by permutation if `size <= 128` with AVX-512.

    `table` must be padded to a multiple of 32 elements.
    """
    vector = get_register_type(table.dtype)

    def emit(context: Any, builder: Any, pointer: Any, count: Any, index: Any) -> Any:
        if not AVX512:
            return _emit_gather(builder, pointer, index, LANES)
        result = cgutils.alloca_once_value(builder, context.get_value_type(vector)(None))
        with builder.if_else(builder.icmp_signed("<=", count, I64(128))) as (then, otherwise):
            with then, cgutils.for_range_slice(builder, I64(0), count, I64(32)) as (first, _):
                lanes = emit_load(builder, index, I64(0), LANES)
                segment = builder.gep(pointer, [first])
                low, high = (emit_load(builder, segment, I64(i), LANES) for i in (0, LANES))
                name = "llvm.x86.avx512.vpermi2var.ps.512"
                permuted = emit_call(builder, name, low.type, low, lanes, high)
                min_index = emit_broadcast(builder, builder.trunc(first, I32), LANES)
                is_in_range = builder.icmp_signed(">=", lanes, min_index)
                builder.store(builder.select(is_in_range, permuted, builder.load(result)), result)
            with otherwise:
                builder.store(_emit_gather(builder, pointer, index, LANES), result)
        return builder.load(result)

    return vector, emit


@jit_intrinsic
def splat_scalar(scalar: Any) -> Any:
    """Broadcast a float to all lanes of one register."""
    vector = get_register_type(scalar)
    return vector, lambda _, builder, value: emit_broadcast(builder, value, vector.lanes)


@jit_intrinsic
def get_lane_indices() -> Any:
    """Return the int32 vector `0, 1, ..., LANES - 1`."""
    return get_register_type(types.int32), lambda *_: ir.VectorType(I32, LANES)(list(range(LANES)))


@jit_intrinsic
def splat8(scalar: Any) -> Any:
    return VectorType(scalar, 8), lambda _, builder, value: emit_broadcast(builder, value, 8)


@jit_intrinsic
def select_lanes(mask: Any, then: Any, otherwise: Any) -> Any:
    """Lanewise `then if mask else otherwise`. Also accepts a boolean and two float64 scalars."""
    vector = find_vector_type(then, otherwise)
    if vector is None:
        return types.float64, lambda _, builder, *args: builder.select(*args)

    def emit(context: Any, builder: Any, m: Any, a: Any, b: Any) -> Any:
        a = emit_as_vector(context, builder, a, then, vector)
        return builder.select(m, a, emit_as_vector(context, builder, b, otherwise, vector))

    return vector, emit


@jit_intrinsic
def fma(a: Any, b: Any, c: Any) -> Any:
    """Lanewise `a * b + c`, rounded once or twice by processor: only for the approximate pass."""
    return a, lambda _, builder, *terms: emit_call(
        builder, "llvm.fmuladd.{}", terms[0].type, *terms
    )


@jit_intrinsic
def convert_lanes(value: Any, dtype: Any) -> Any:
    """Each lane as `dtype`."""

    def emit(context: Any, builder: Any, v: Any, _: Any) -> Any:
        return _emit_convert(context, builder, v, value.element, dtype.dtype)

    return VectorType(dtype.dtype, value.lanes), emit


@jit_intrinsic
def bitcast_int(value: Any) -> Any:
    """The bits of a float, or of each lane of a vector."""
    result: Any
    if isinstance(value, VectorType):
        result = VectorType(types.Integer.from_bitwidth(value.element.bitwidth), value.lanes)
    else:
        result = types.Integer.from_bitwidth(value.bitwidth)
    return result, lambda context, builder, v: builder.bitcast(v, context.get_value_type(result))


@jit_intrinsic
def bitcast_float64(word: Any) -> Any:
    """The float64 with these bits, or a vector of them."""
    result = (
        VectorType(types.float64, word.lanes) if isinstance(word, VectorType) else types.float64
    )
    return result, lambda context, builder, v: builder.bitcast(v, context.get_value_type(result))


@jit_intrinsic
def bitcast_float32(words: Any) -> Any:
    """The vector of float32 with these bits."""
    result = VectorType(types.float32, words.lanes)
    return result, lambda context, builder, v: builder.bitcast(v, context.get_value_type(result))


def _define_elementwise(name: str) -> Any:
    def define_intrinsic(value: Any) -> Any:
        return value, lambda _, builder, v: emit_call(builder, f"llvm.{name}.{{}}", v.type, v)

    return jit_intrinsic(define_intrinsic)


sqrt_lanes = _define_elementwise("sqrt")
abs_lanes = _define_elementwise("fabs")


def _define_reduction(combine: Callable[..., Any]) -> Any:
    def define_intrinsic(value: Any) -> Any:
        def emit(_: Any, builder: Any, v: Any) -> Any:
            while (half := v.type.count // 2) >= 1:
                low, high = (emit_shuffle(builder, v, v, range(i, i + half)) for i in (0, half))
                v = combine(builder, low, high, isinstance(value.element, types.Float))
            return builder.extract_element(v, I32(0))

        return value.element, emit

    return jit_intrinsic(define_intrinsic)


# Each step combines the upper half with the lower half.
# cuda_kernels/distance/exact_distance.cuh adds in the same order.
reduce_sum = _define_reduction(make_arithmetic_emitter("add"))
reduce_min = _define_reduction(make_select_emitter("<"))
reduce_max = _define_reduction(make_select_emitter(">"))


@jit_intrinsic
def movemask(mask: Any) -> Any:
    """A comparison's lanes as the low bits of an integer."""
    return types.int64, lambda _, b, m: b.zext(b.bitcast(m, ir.IntType(mask.lanes)), I64)


@jit_intrinsic
def find_lowest_bit(word: Any) -> Any:
    return types.int64, lambda _, builder, v: builder.cttz(v, ir.IntType(1)(1))


@jit_intrinsic
def count_bits(word: Any) -> Any:
    return types.int64, lambda _, builder, v: builder.ctpop(v)


def _get_compress_table(builder: Any) -> Any:
    """Return the table from each 8-bit mask to the indices of its set lanes, one per byte."""
    module = builder.module
    name = "lane_orders"
    if name not in module.globals:
        orders = [bytes(i for i in range(8) if mask >> i & 1) for mask in range(256)]
        words = [int.from_bytes(order, "little") for order in orders]
        cgutils.global_constant(module, name, ir.ArrayType(I64, 256)(words))
    return module.globals[name]


def _emit_compress_store(builder: Any, pointer: Any, length: Any, value: Any, word: Any) -> Any:
    flags = builder.trunc(word, ir.IntType(LANES))
    if AVX512:
        lane_mask = builder.bitcast(flags, ir.VectorType(ir.IntType(1), LANES))
        name = "llvm.x86.avx512.mask.compress.{}"
        emit_store(
            builder, pointer, length, emit_call(builder, name, value.type, value, value, lane_mask)
        )
    elif "+avx2" in CPU_FEATURES:
        vector_type = ir.VectorType(I32, LANES)
        order = builder.load(
            builder.gep(_get_compress_table(builder), [I64(0), builder.zext(flags, I64)])
        )
        order = builder.zext(
            builder.bitcast(order, ir.VectorType(ir.IntType(8), LANES)), vector_type
        )
        permuted = emit_call(
            builder, "llvm.x86.avx2.permd", vector_type, builder.bitcast(value, vector_type), order
        )
        emit_store(builder, pointer, length, permuted)
    else:
        for lane in range(LANES):
            builder.store(builder.extract_element(value, I32(lane)), builder.gep(pointer, [length]))
            length = builder.add(length, builder.and_(builder.lshr(word, I64(lane)), I64(1)))
        return length
    return builder.add(length, builder.zext(builder.ctpop(flags), I64))


@jit_intrinsic
def compress_store(out: Any, count: Any, value: Any, mask: Any) -> Any:
    """Append the 32-bit lanes selected by the low `LANES` bits of `mask`. Return the new count.

    Up to `LANES` entries from `out[count]` on are overwritten, including some past the new count.
    """
    return types.int64, lambda _, builder, *args: _emit_compress_store(builder, *args)


@jit_intrinsic
def append_lane_indices(out: Any, count: Any, first: Any, mask: Any) -> Any:
    """`compress_store` of the int32 values `first + lane`."""

    def emit(_: Any, builder: Any, pointer: Any, length: Any, base: Any, word: Any) -> Any:
        base = emit_broadcast(builder, builder.trunc(base, I32), LANES)
        lanes = builder.add(base, base.type(list(range(LANES))))
        return _emit_compress_store(builder, pointer, length, lanes, word)

    return types.int64, emit


@jit_intrinsic
def store_struct(memory: Any, value: Any) -> Any:
    """Store a tuple without booleans in `memory`. Return its pointer, which is cheaper to pass."""

    def emit(_: Any, builder: Any, pointer: Any, packed: Any) -> Any:
        pointer = builder.bitcast(pointer, packed.type.as_pointer())
        builder.store(packed, pointer)
        return pointer

    return types.CPointer(value), emit
