"""Atomic integer operations for CPU kernels, all with relaxed (LLVM's "monotonic") ordering."""

from typing import Any

from numba import types

from .vector import jit_intrinsic


@jit_intrinsic
def atomic_load(memory: Any, offset: Any) -> Any:
    """Read an integer that other threads write."""

    def emit(_: Any, builder: Any, pointer: Any, i: Any) -> Any:
        size = memory.dtype.bitwidth // 8
        value = builder.load_atomic(builder.gep(pointer, [i]), "monotonic", size)
        return builder.sext(value, i.type)

    return types.int64, emit


@jit_intrinsic
def atomic_cas(memory: Any, offset: Any, expected: Any, desired: Any) -> Any:
    """Compare and swap: store `desired` if the value is `expected`. Return whether it was."""

    def emit(_: Any, builder: Any, pointer: Any, i: Any, *values: Any) -> Any:
        operands = (builder.trunc(value, pointer.type.pointee) for value in values)
        return builder.extract_value(
            builder.cmpxchg(builder.gep(pointer, [i]), *operands, "monotonic"), 1
        )

    return types.boolean, emit


@jit_intrinsic
def atomic_add(memory: Any, offset: Any, amount: Any) -> Any:
    """Atomically add `amount` to an int64."""

    def emit(_: Any, builder: Any, pointer: Any, i: Any, value: Any) -> None:
        builder.atomic_rmw("add", builder.gep(pointer, [i]), value, "monotonic")

    return types.none, emit
