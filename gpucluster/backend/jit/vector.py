"""A SIMD vector type for Numba kernels, and the IR emitters that simd.py builds on.

Vectors support the usual operators, with a scalar on either side. Only `fma` contracts float
operations and none are reordered, so results are bitwise identical at any vector width.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Pointer: TypeAlias = Any
Vec: TypeAlias = Any

_configured_features = numba.config.CPU_FEATURES  # type: ignore[attr-defined]
CPU_FEATURES = set(
    (
        codegen.get_host_cpu_features() if _configured_features is None else _configured_features
    ).split(",")
)
AVX512 = "+avx512bw" in CPU_FEATURES
LANES = 16 if AVX512 else 8
"""The number of 32-bit lanes. LLVM splits a vector that is wider than the processor's registers."""

I32 = ir.IntType(32)
I64 = ir.IntType(64)


class VectorType(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element = element
        self.lanes = lanes
        super().__init__(name=f"{element}x{lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def get_register_type(element: Any) -> VectorType:
    return VectorType(element, LANES * 32 // element.bitwidth)


def emit_call(builder: Any, name: str, result_type: Any, *args: Any) -> Any:
    """Call an LLVM intrinsic. `{}` in `name` is replaced by the suffix for `result_type`."""
    if "{}" in name:
        element = result_type.element
        element_name = (
            f"i{element.width}" if isinstance(element, ir.IntType) else element.intrinsic_name
        )
        name = name.format(f"v{result_type.count}{element_name}")
    function_type = ir.FunctionType(result_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def emit_shuffle(builder: Any, a: Any, b: Any, order: Any) -> Any:
    order = list(order)
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(order))(order))


def emit_broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
    return emit_shuffle(builder, first, first, [0] * lanes)


def emit_load(builder: Any, pointer: Any, offset: Any, lanes: int, count: Any = None) -> Any:
    """Load a vector. With `count`, the lanes from `count` on are zero and are not read."""
    vector_type = ir.VectorType(pointer.type.pointee, lanes)
    address = builder.bitcast(builder.gep(pointer, [offset]), vector_type.as_pointer())
    if count is None:
        return builder.load(address, align=1)
    limit = emit_broadcast(builder, builder.trunc(count, I32), lanes)
    mask = builder.icmp_signed("<", limit.type(list(range(lanes))), limit)
    return emit_call(
        builder, "llvm.masked.load.{}.p0", vector_type, address, I32(1), mask, vector_type(None)
    )


def emit_store(builder: Any, pointer: Any, offset: Any, value: Any) -> None:
    address = builder.bitcast(builder.gep(pointer, [offset]), value.type.as_pointer())
    builder.store(value, address, align=1)


def _get_data_pointer(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    if isinstance(numba_type, types.Array):
        return context.make_array(numba_type)(context, builder, value).data
    return value


def emit_as_vector(
    context: Any, builder: Any, value: Any, numba_type: Any, vector: VectorType
) -> Any:
    if isinstance(numba_type, VectorType):
        return value
    return emit_broadcast(
        builder, context.cast(builder, value, numba_type, vector.element), vector.lanes
    )


def find_vector_type(*numba_types: Any) -> Any:
    return next(
        (numba_type for numba_type in numba_types if isinstance(numba_type, VectorType)), None
    )


def _define_operator(function: Any, emit: Callable[..., Any], is_comparison: bool = False) -> None:
    @type_callable(function)
    def _(context: Any) -> Any:
        def typer(a, b):  # type: ignore[no-untyped-def]  # Numba rejects annotations here
            vector = find_vector_type(a, b)
            return VectorType(types.boolean, vector.lanes) if vector and is_comparison else vector

        return typer

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = find_vector_type(*signature.args)
        pairs = zip(args, signature.args, strict=True)
        a, b = (
            emit_as_vector(context, builder, value, numba_type, vector)
            for value, numba_type in pairs
        )
        return emit(builder, a, b, isinstance(vector.element, types.Float))

    for numba_types in (
        (VectorType, VectorType),
        (VectorType, types.Number),
        (types.Number, VectorType),
    ):
        lower_builtin(function, *numba_types)(lower)


def make_arithmetic_emitter(name: str) -> Callable[..., Any]:
    return lambda builder, a, b, is_float: getattr(builder, "f" * is_float + name)(a, b)


def _make_comparison_emitter(predicate: str) -> Callable[..., Any]:
    return lambda builder, a, b, is_float: (
        builder.fcmp_ordered if is_float else builder.icmp_signed
    )(predicate, a, b)


def make_select_emitter(predicate: str) -> Callable[..., Any]:
    return lambda builder, a, b, is_float: builder.select(
        _make_comparison_emitter(predicate)(builder, a, b, is_float), a, b
    )


def minimum(a: Vec, b: Vec) -> Vec:
    """The lanewise minimum, in kernels; `b` where either is NaN."""


def maximum(a: Vec, b: Vec) -> Vec:
    """The lanewise maximum, in kernels; `b` where either is NaN."""


for _name in "add", "sub", "mul":
    _define_operator(getattr(operator, _name), make_arithmetic_emitter(_name))
    _define_operator(getattr(operator, "i" + _name), make_arithmetic_emitter(_name))
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "eq": "==", "ne": "!="}.items():
    _define_operator(getattr(operator, _name), _make_comparison_emitter(_sign), is_comparison=True)
_define_operator(operator.truediv, make_arithmetic_emitter("div"))
_define_operator(operator.and_, lambda builder, a, b, is_float: builder.and_(a, b))
_define_operator(operator.or_, lambda builder, a, b, is_float: builder.or_(a, b))
_define_operator(operator.xor, lambda builder, a, b, is_float: builder.xor(a, b))
_define_operator(operator.lshift, lambda builder, a, b, is_float: builder.shl(a, b))
_define_operator(operator.rshift, lambda builder, a, b, is_float: builder.ashr(a, b))
_define_operator(minimum, make_select_emitter("<"))
_define_operator(maximum, make_select_emitter(">"))


def jit_intrinsic(define: Callable[..., Any]) -> Any:
    """Create an intrinsic from `define(*types) -> (result_type, emit(context, builder, *values))`.

    `emit` receives arrays as data pointers, and integers as int64.
    """

    def typer(_: Any, *numba_types: Any) -> Any:
        numba_types = tuple(types.int64 if isinstance(k, types.Integer) else k for k in numba_types)
        result, emit = define(*numba_types)

        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pairs = zip(numba_types, args, strict=True)
            return emit(
                context, builder, *(_get_data_pointer(context, builder, *pair) for pair in pairs)
            )

        return result(*numba_types), lower

    # Numba binds arguments by the signature, which it expects to begin with its context.
    names = ["context", *inspect.signature(define).parameters]
    parameters = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names
    ]
    typer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    typer.__name__ = define.__name__
    return intrinsic(typer)
