"""Vectorized float64 power and arcsine, accurate to about 1e-12, for pairwise distances."""

import math
from typing import Any

from ...jit.decorators import jit_inline, jit_overload
from ...jit.simd import (
    abs_lanes,
    bitcast_float64,
    bitcast_int,
    get_lane_count,
    load_vector,
    offset_pointer,
    select_lanes,
    sqrt_lanes,
    store_vector,
)
from ...jit.vector import Vec, emit_call, jit_intrinsic, maximum, minimum
from .exact_distance import is_small_integer
from .tile import TRAILER

_ROUNDING_BIAS = 1.5 * 2.0**52  # adding it puts the nearest integer in the low bits
_SQRT_HALF = math.sqrt(0.5)
_LN2 = math.log(2)


def define_polynomial(coefficients: list[float]) -> Any:
    """Return an intrinsic that evaluates the polynomial by Horner's rule, unrolled."""

    def evaluate_polynomial(x: Any) -> Any:
        def emit_body(_: Any, builder: Any, value: Any) -> Any:
            total, *remaining = (value.type([c] * x.lanes) for c in reversed(coefficients))
            for constant in remaining:
                total = emit_call(builder, "llvm.fmuladd.{}", value.type, total, value, constant)
            return total

        return x, emit_body

    return jit_intrinsic(evaluate_polynomial)


_evaluate_log_series = define_polynomial([2 / (2 * i + 1) for i in range(8)])
_evaluate_exp_series = define_polynomial([1 / math.factorial(i) for i in range(11)])
_evaluate_arcsine_series = define_polynomial(
    [math.comb(2 * i, i) / 4**i / (2 * i + 1) for i in range(17)]
)


@jit_inline
def _compute_power(x: Vec, p: float) -> Vec:
    """Compute `x**p` for `x >= 0` and results below 2**1000."""
    exponent = (bitcast_int(x) - bitcast_int(_SQRT_HALF)) >> 52
    mantissa = bitcast_float64(bitcast_int(x) - (exponent << 52))
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    logarithm = (bitcast_float64(exponent + bitcast_int(_ROUNDING_BIAS)) - _ROUNDING_BIAS) * _LN2
    logarithm = maximum((logarithm + ratio * _evaluate_log_series(ratio * ratio)) * p, -700.0)
    biased_exponent = logarithm * (1 / _LN2) + _ROUNDING_BIAS
    result = _evaluate_exp_series(logarithm - (biased_exponent - _ROUNDING_BIAS) * _LN2)
    return select_lanes(
        x > 0.0, bitcast_float64(bitcast_int(result) + (bitcast_int(biased_exponent) << 52)), 0.0
    )


def _compute_minkowski_tile(p, panel, rows, n_words, count, approx_distances):  # type: ignore[no-untyped-def]
    lanes = get_lane_count(panel)
    integer_power = int(p) if is_small_integer(p) else 0
    for i in range(count):
        row = offset_pointer(rows, i * (n_words + TRAILER))
        for half in range(0, 2 * lanes, lanes):
            max_difference = load_vector(approx_distances, 2 * lanes * i + half)
            inverse_max = 1.0 / maximum(max_difference, 2.0**-1000)
            total = max_difference * 0.0
            for word in range(n_words):
                term = difference = (
                    abs_lanes(load_vector(panel, 2 * lanes * word + half) - row[word]) * inverse_max
                )
                for _ in range(integer_power - 1):
                    term *= difference
                total += term if integer_power else _compute_power(difference, p)
            store_vector(
                approx_distances,
                2 * lanes * i + half,
                _compute_power(total, 1 / p) * max_difference,
            )


def _chord_to_arc(chord):  # type: ignore[no-untyped-def]
    sine = minimum(chord * 0.5, 1.0)
    is_large = sine > 0.5
    x = select_lanes(is_large, sqrt_lanes((1.0 - sine) * 0.5), sine)
    angle = x * _evaluate_arcsine_series(x * x) * 2.0
    return select_lanes(is_large, math.pi - angle * 2.0, angle)


def compute_minkowski_tile(*args: Any) -> Any:
    """Convert a tile of Chebyshev distances to p-norms in place.

    Differences are divided by the Chebyshev distance, which keeps their powers in range.
    """


def chord_to_arc(chord: Vec) -> Vec:
    """Return the angle subtended by a chord of the unit circle."""


# Minkowski and haversine distances are stored in float64, so float32 kernels compile no-ops.
@jit_overload(compute_minkowski_tile)
def _overload_minkowski_tile(p, panel, rows, n_words, count, approx_distances):  # type: ignore[no-untyped-def]
    is_float64 = panel.dtype.bitwidth == 64
    if is_float64:
        return _compute_minkowski_tile
    return lambda p, panel, rows, n_words, count, approx_distances: None


@jit_overload(chord_to_arc)
def _overload_chord_to_arc(chord):  # type: ignore[no-untyped-def]
    return _chord_to_arc if chord.element.bitwidth == 64 else lambda chord: chord
