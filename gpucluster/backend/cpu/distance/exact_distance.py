"""Exact float64 reduced distances (rdist) of dense rows. This module defines each metric."""

import math
from typing import NamedTuple

import numpy as np

from ... import metric
from ...jit.decorators import jit_function, jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import (
    abs_lanes,
    bitcast_float64,
    bitcast_int,
    load8,
    offset_pointer,
    reduce_sum,
    splat8,
)
from ...jit.vector import Pointer
from ...metric import CHEBYSHEV, COSINE, HAVERSINE, MANHATTAN
from ...points import Points

is_squared_metric = jit_inline(metric.is_squared_metric)

ZERO_ROW_RDIST = 2.0
"""The squared chord of a right angle: a zero row has cosine distance 1 to every row."""


class RowView(NamedTuple):
    """Dense rows and their metric, in a form that kernels accept."""

    values: np.ndarray
    inverse_norms: np.ndarray
    code: int
    p: float
    scale: float


def make_read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view. Numba would compile a second specialization for writable arrays."""
    view = array.view()
    view.setflags(write=False)
    return view


def get_row_view(points: Points, scale: float) -> RowView:
    return points.get_cached(_make_row_view, scale)


def _make_row_view(points: Points, scale: float) -> RowView:
    code, p, _ = points.metric
    return RowView(make_read_only(points.matrix), points.inverse_norms, code, p, scale)


@jit_inline
def get_row_factor(rows: RowView, i: int) -> float:
    return offset_pointer(rows.inverse_norms, i)[0] if rows.code == COSINE else rows.scale


@jit_inline
def add_term(code: int, total: float, difference: float) -> float:
    if code <= COSINE:
        return total + difference * difference
    return (
        total + abs(difference)
        if code == MANHATTAN
        else total
        if total > abs(difference)
        else abs(difference)
    )


@jit_inline
def get_minkowski_divisor(max_difference: float, p: float) -> float:
    """Return a divisor that keeps powers in range. For `p <= 512` it is an exact power of two."""
    return bitcast_float64(bitcast_int(max_difference) >> 52 << 52) if p <= 512 else max_difference


@jit_inline
def is_small_integer(p: float) -> bool:
    return p <= 16 and p == int(p)


@jit_inline
def compute_minkowski_term(difference: float, p: float) -> float:
    """Compute `difference**p`, by multiplication if `p` is a small integer.

    Multiplication is much faster than `pow`, and is bitwise identical on every device.
    """
    if not is_small_integer(p):
        return difference**p
    term = difference
    for _ in range(int(p) - 1):
        term *= difference
    return term


@jit_function
def compute_generic_rdist(
    code: int, p: float, x: Pointer, y: Pointer, d: int, scale: float
) -> float:
    if code == HAVERSINE:
        x_latitude = np.float64(x[0])
        y_latitude = np.float64(y[0])
        sin_latitude = math.sin((x_latitude - y_latitude) / 2)
        sin_longitude = math.sin((np.float64(x[1]) - np.float64(y[1])) / 2)
        return abs(
            4
            * (
                sin_latitude * sin_latitude
                + math.cos(x_latitude) * math.cos(y_latitude) * sin_longitude * sin_longitude
            )
        )
    max_difference = total = 0.0
    for j in range(d):
        max_difference = add_term(code, max_difference, x[j] * scale - y[j] * scale)
    if code == CHEBYSHEV or max_difference == 0:
        return max_difference
    divisor = get_minkowski_divisor(max_difference, p)
    for j in range(d):
        total += compute_minkowski_term(abs(x[j] * scale - y[j] * scale) / divisor, p)
    return total ** (1 / p) * divisor


@jit_function
def compute_exact_rdist(X: RowView, i: int, Y: RowView, j: int) -> float:
    """Compute the rdist between `X[i]` and `Y[j]`, summed in feature order."""
    d = X.values.shape[1]
    x = offset_pointer(X.values, i * d)
    y = offset_pointer(Y.values, j * d)
    if X.code == HAVERSINE or X.code >= CHEBYSHEV:
        return compute_generic_rdist(X.code, X.p, x, y, d, X.scale)
    x_factor = get_row_factor(X, i)
    y_factor = get_row_factor(Y, j)
    total = 0.0
    if x_factor == 0 or y_factor == 0:
        return ZERO_ROW_RDIST
    for f in range(d):
        total = add_term(X.code, total, x[f] * x_factor - y[f] * y_factor)
    return total


@jit_inline
def compute_rdist_vectorized(X: RowView, i: int, Y: RowView, j: int) -> float:
    """Compute the rdist with eight partial sums over full groups of eight features.

    Every device uses this summation order. The result differs from `compute_exact_rdist` by a
    relative error of less than `(d + 8) * 2**-52`.
    """
    d = X.values.shape[1]
    x = offset_pointer(X.values, i * d)
    y = offset_pointer(Y.values, j * d)
    x_factor = get_row_factor(X, i)
    y_factor = get_row_factor(Y, j)
    total = 0.0
    if X.code == HAVERSINE or X.code >= CHEBYSHEV or x_factor == 0 or y_factor == 0:
        return compute_exact_rdist(X, i, Y, j)
    if d >= 8:
        totals = splat8(0.0)
        for f in range(0, d & -8, 8):
            difference = load8(x, f) * x_factor - load8(y, f) * y_factor
            totals += abs_lanes(difference) if X.code == MANHATTAN else difference * difference
        total = reduce_sum(totals)
    for f in range(d & -8, d):
        total = add_term(X.code, total, x[f] * x_factor - y[f] * y_factor)
    return total


@jit_kernel
def fill_assigned_rdists(
    work_range: WorkRange, X: RowView, Y: RowView, labels: np.ndarray, out: np.ndarray
) -> None:
    if dispatch_parallel(work_range):
        return
    for i in range(work_range.start, work_range.stop):
        offset_pointer(out, i)[0] = compute_rdist_vectorized(
            X, i, Y, np.int64(offset_pointer(labels, i)[0])
        )


@jit_kernel
def fill_paired_rdists(
    work_range: WorkRange,
    X: RowView,
    rows: np.ndarray,
    Y: RowView,
    columns: np.ndarray,
    out: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    for i in range(work_range.start, work_range.stop):
        offset_pointer(out, i)[0] = compute_exact_rdist(
            X, np.int64(offset_pointer(rows, i)[0]), Y, np.int64(offset_pointer(columns, i)[0])
        )
