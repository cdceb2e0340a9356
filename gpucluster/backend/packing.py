"""The packed coordinates of the approximate pass, and the bounds on its error.

A packed row is `(row - origin) * packing_scale`, clamped to `CLAMP_LIMIT` and rounded to the dtype
of the approximate pass. It is stored with its norm and the norm of its rounding error. That error
is infinite where the packed distance is only a lower bound: for a clamped row, or a zero row under
cosine. docs/development/exactness.md derives the bounds.
"""

import math
from typing import NamedTuple

import numpy as np

from .matrix import Array
from .metric import CHEBYSHEV, HAVERSINE, MANHATTAN, MINKOWSKI, Metric

# Distance operations of the tile kernels. kernel_source.py defines those that CUDA uses as macros.
L2_UNEXPANDED, L1, LINF, L2_EXPANDED, L2_EXPANDED_16BIT = range(5)

CLAMP_LIMIT = 2.0**40
ROUNDOFF = 2.0**-24
SUM_BLOCK_SIZE = 64
"""Pairwise float32 distances are summed in blocks of this many terms, which bounds their error."""


class PackingParams(NamedTuple):
    origin: Array  # (d,) float64
    packing_scale: float  # a power of two that brings a typical row to about 1
    distance_op: int
    dtype: np.dtype  # of the packed values
    absolute_error: float  # added to each row's error; covers underflow, and inf forces refinement


def get_unexpanded_op(metric: Metric) -> int:
    ops_by_metric = {MANHATTAN: L1, CHEBYSHEV: LINF, MINKOWSKI: LINF}
    return ops_by_metric.get(metric.code, L2_UNEXPANDED)


def make_power_of_two(exponent: int, limit: int = 1000) -> float:
    return math.ldexp(1.0, max(-limit, min(limit, exponent)))


def compute_center_and_spread(sample: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the trimmed mean of `sample` and its median radius, both robust to outliers."""
    trim_count = len(sample) // 4
    trimmed = np.sort(sample, axis=0)[trim_count : len(sample) - trim_count]
    with np.errstate(all="ignore"):  # `Statistics.get_magnitude_range` reports NaN and infinity
        origin = np.add.reduce(trimmed * (1.0 / len(trimmed)))
        radii = np.maximum.reduce(np.abs(sample - origin), axis=1)
    radii = np.sort(radii[radii > 0])
    return origin, float(radii[(len(radii) - 1) // 2]) if len(radii) else 0.0


def compute_absolute_error(metric: Metric, packing_scale: float, dtype: np.dtype) -> float:
    # Minkowski has no approximate pass, except pairwise in float64 where the powers stay in range.
    if metric.code == MINKOWSKI and not (dtype == np.float64 and 1 / 8 <= metric.p <= 1e6):
        return math.inf
    return 2.0**-48 + (2.0**-49 * packing_scale if metric.code == HAVERSINE else 0.0)


class ErrorBounds(NamedTuple):
    """Bounds between a float32 approximate distance `s` and the rdist `c` of two packed rows.

    With `f = relative_factor` and `e = norm_term * |x|^2`, both `s <= c * f + e` and `(s - e) / f
    <= c <= (s + e) * f` hold for row `x` and any other row. Packing moves a row by at most
    `rounding_error` times its norm, plus `absolute_error`.
    """

    relative_factor: np.float32
    norm_term: np.float32
    rounding_error: np.float32
    absolute_error: np.float32

    @classmethod
    def from_errors(
        cls, distance_op: int, absolute_error: float, sum_error: float, rounding_error: float
    ) -> "ErrorBounds":
        """`sum_error` is relative to `s`, or to `(|x| + |y|)^2` for an expanded `distance_op`."""
        norm_term = 5 * sum_error if distance_op >= L2_EXPANDED else 0.0
        # The bounds are also evaluated in float32.
        relative_error = max(norm_term, sum_error) + 16 * ROUNDOFF
        relative_factor = 1 / (1 - relative_error) if relative_error < 0.5 else math.inf
        rounding_bound = rounding_error / (1 - rounding_error)
        bounds = [relative_factor, norm_term, rounding_bound, absolute_error]
        return cls(*np.array(bounds, np.float32))


def is_packing_lossless(
    dtype: np.dtype, packing_scale: float, max_abs: float, min_abs: float
) -> bool:
    """Whether uncentered values in this range pack exactly, without underflow when squared.

    That includes the squares of their differences.
    """
    min_packed_abs = 2.0**-38 if dtype == np.float32 else 2.0**-450
    return min_packed_abs <= min_abs * packing_scale and max_abs * packing_scale <= CLAMP_LIMIT


def compute_refinement_margins(packing: PackingParams, n_features: int) -> tuple[float, float]:
    """Return margins `(a, b)` above which an approximate distance needs no refinement.

    It must be at least the rdist of the distance `a * (error_x + error_y)`, plus `b * (|x|^2 +
    |y|^2)`. The relative error is then at most 1e-5 in float32 and 1e-9 in float64.
    """
    if packing.dtype == np.float32:
        return 5e5, 0.0
    return 8e9, 2e9 * (n_features + 8) * 2.0**-52 if packing.distance_op == L2_EXPANDED else 0.0
