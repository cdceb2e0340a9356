"""A tree's projected coordinates: float32 vectors whose distances bound those of the rows.

They are the rows after the packing's shift and scale, optionally rotated. High-dimensional rows
keep only their leading principal components and the residual norm. That gives only a lower bound,
so their leaves also store the rows packed for the dot product.

With the cosine metric, a zero row is a unit vector along an extra axis. This gives its true
distance to every row except another zero row.
"""

import math
from typing import NamedTuple

import numpy as np

from ...jit.decorators import jit_inline, jit_inline_pruned, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel, get_thread_scratch
from ...jit.simd import fma, load8, load8_masked, offset_pointer, reduce_sum, splat8, store_vector
from ...jit.threads import ParallelFor, allocate_aligned
from ...jit.vector import Pointer, maximum, minimum
from ...metric import MINKOWSKI
from ...packing import (
    CLAMP_LIMIT,
    L1,
    L2_EXPANDED,
    L2_UNEXPANDED,
    LINF,
    ROUNDOFF,
    ErrorBounds,
    get_unexpanded_op,
)
from ...points import Points
from ...protocols.neighbors import compute_principal_axes
from ..distance.exact_distance import make_read_only
from ..distance.pack import get_error_bounds, get_packing_source, get_panels
from ..distance.tile import NORM, PANEL, TRAILER

UNBOUNDED = 2.0**120
"""An upper bound on the approximate distance of any two rows."""

_MIN_FEATURES_FOR_PROJECTION = 17
_MIN_ROWS_FOR_ROTATION = 4096  # does not apply to high-dimensional rows
_MAX_BLOCK_ELEMENTS = 2**20


class TreeErrorBounds(NamedTuple):
    """Bounds the true distance `R` by the approximate distance `s`, for a query of norm `N`.

    All are in packed units. With `margin = rounding_error * N + absolute_error`, and without the
    square root if `s` is not a squared distance:

    `R >= min_ratio * (sqrt(s - norm_term * N^2) / relative_factor - margin)`

    `R <= max_ratio * (sqrt(s + norm_term * N^2) * relative_factor + margin)`
    """

    relative_factor: float
    rounding_error: float
    absolute_error: float
    norm_term: float
    min_ratio: float = 1.0
    max_ratio: float = 1.0

    @classmethod
    def from_error_bounds(cls, error_bounds: ErrorBounds) -> "TreeErrorBounds":
        """Double the errors: both rows are rounded, and `norm_term` must cover zero rows' norms."""
        relative_factor, norm_term, rounding_error, absolute_error = map(float, error_bounds)
        return cls(
            relative_factor * (1 + 2 * rounding_error),
            2 * rounding_error,
            2 * absolute_error,
            2 * norm_term,
        )


class Projection(NamedTuple):
    """Maps the rows of one tree, and its queries, to projected coordinates."""

    axes: np.ndarray | None  # (n_features, n_components), zero-padded to multiples of 8
    n_components: int  # excludes the zero-row axis (first) and the residual norm (last)
    has_zero_row_axis: bool
    is_high_dimensional: bool
    has_prefilter: bool  # whether to filter a leaf by projected coordinates before its packed rows
    distance_op: int
    coord_bounds: TreeErrorBounds
    leaf_bounds: TreeErrorBounds  # of the approximate distances computed at a leaf

    @property
    def n_coords(self) -> int:
        return self.has_zero_row_axis + self.n_components + self.is_high_dimensional


@jit_inline
def _project_rows(rows: Pointer, axes: np.ndarray, out: Pointer) -> None:
    """Project four rows at once, so that each load of `axes` is used four times."""
    d, columns = axes.shape
    for first in range(0, columns, 8):
        a = b = c = e = splat8(0.0)
        for j in range(d):
            axis = load8(axes, j * columns + first)
            a = fma(axis, splat8(rows[j]), a)
            b = fma(axis, splat8(rows[d + j]), b)
            c = fma(axis, splat8(rows[2 * d + j]), c)
            e = fma(axis, splat8(rows[3 * d + j]), e)
        store_vector(out, first, a)
        store_vector(out, columns + first, b)
        store_vector(out, 2 * columns + first, c)
        store_vector(out, 3 * columns + first, e)


@jit_inline
def _compute_squared_norm(values: Pointer, count: int) -> float:
    total = splat8(0.0)
    for j in range(0, count, 8):
        total = fma(load8(values, j), load8(values, j), total)
    return reduce_sum(total)


@jit_inline_pruned
def _write_coords(
    axes: np.ndarray | None,
    rows: Pointer,
    d: int,
    n_components: int,
    is_high_dimensional: bool,
    out: Pointer,
    pitch: int,
) -> None:
    """Write the coordinates of four centered `rows` with stride `d`.

    The residual norm follows the `n_components` coordinates if `is_high_dimensional`.
    """
    coords = rows
    stride = d
    if axes is not None:
        coords = offset_pointer(rows, 4 * d)
        stride = axes.shape[1]
        _project_rows(rows, axes, coords)
        for row in range(4 if is_high_dimensional else 0):
            squared_residual = _compute_squared_norm(offset_pointer(rows, row * d), d)
            squared_residual -= _compute_squared_norm(offset_pointer(coords, row * stride), stride)
            out[n_components * pitch + row] = (
                math.sqrt(squared_residual) if squared_residual > 0 else 0.0
            )
    for j in range(n_components):
        column = offset_pointer(out, j * pitch)
        column[0] = coords[j]
        column[1] = coords[stride + j]
        column[2] = coords[2 * stride + j]
        column[3] = coords[3 * stride + j]


@jit_kernel
def _fill_coords(
    work_range: WorkRange,
    values: np.ndarray,
    inverse_norms: np.ndarray,
    origin: np.ndarray,
    packing_scale: float,
    axes: np.ndarray | None,
    is_high_dimensional: bool,
    out: np.ndarray,
    scratch: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    n, d = values.shape
    n_coords, pitch = out.shape
    rows = get_thread_scratch(scratch, work_range)
    for first in range(work_range.start, work_range.stop, 4):
        for row in range(4):
            i = first + row if first + row < n else n - 1
            factor = offset_pointer(inverse_norms, i)[0] if inverse_norms.size else 1.0
            for j in range(0, d, 8):
                v = load8_masked(values, i * d + j, d - j) * factor * packing_scale - load8(
                    origin, j
                )
                store_vector(
                    rows, row * origin.size + j, maximum(minimum(v, CLAMP_LIMIT), -CLAMP_LIMIT)
                )
        _write_coords(
            axes,
            rows,
            origin.size,
            n_coords - is_high_dimensional,
            is_high_dimensional,
            offset_pointer(out, first),
            pitch,
        )


def _compute_coords(
    X: Points, rows: slice, axes: np.ndarray | None, is_high_dimensional: bool, out: np.ndarray
) -> None:
    values = make_read_only(np.ascontiguousarray(X.coordinates[rows]))
    packing_scale = X.packing.packing_scale
    n, d = values.shape
    origin = np.zeros(d + -d % 8)
    origin[:d] = X.packing.origin * packing_scale
    parallel_for = ParallelFor(
        n, 2 + d * (0.3 if axes is None else 0.04 * axes.shape[1]), alignment=PANEL
    )
    scratch = parallel_for.allocate_scratch(8 * len(origin), np.float64)
    inverse_norms = np.ascontiguousarray(X.inverse_norms[rows])
    parallel_for.run_kernel(
        _fill_coords,
        values,
        inverse_norms,
        origin,
        packing_scale,
        axes,
        is_high_dimensional,
        out,
        scratch,
    )


def compute_projected_coords(X: Points, projection: Projection) -> np.ndarray:
    """Return an `(n_coords + 1, n_leaves * PANEL)` array with one column for each row of `X`.

    It holds the projected coordinates, padded with infinity, and then the int32 row indices.
    """
    pitch = X.n_samples + -X.n_samples % PANEL
    columns = allocate_aligned((projection.n_coords + 1) * pitch, np.float32).reshape(-1, pitch)
    if projection.has_zero_row_axis:
        columns[0, : X.n_samples] = (X.inverse_norms == 0) * min(
            X.packing.packing_scale, CLAMP_LIMIT
        )
    coord_columns = columns[int(projection.has_zero_row_axis) : -1]
    _compute_coords(X, slice(None), projection.axes, projection.is_high_dimensional, coord_columns)
    columns[:, X.n_samples :] = np.inf
    columns[-1].view(np.int32)[:] = np.arange(pitch, dtype=np.int32)
    return columns


def pack_leaf_panels(X: Points, order: np.ndarray) -> np.ndarray:
    """Return the packed rows in tree order, with shape `(n_leaves, n_words + TRAILER, PANEL)`."""
    n_words = get_packing_source(X).n_words
    shape = -(-X.n_samples // PANEL), n_words + TRAILER, PANEL
    panels = allocate_aligned(math.prod(shape), np.float32).reshape(shape)
    step = max(1, _MAX_BLOCK_ELEMENTS // (PANEL * X.n_features))
    for first in range(0, len(panels), step):
        subset = X.wrap_operand(
            X.matrix.take(order[first * PANEL : (first + step) * PANEL], axis=0)
        )
        panels[first : first + step] = get_panels(subset).reshape(-1, *shape[1:])
    if not X.inverse_norms.all():
        leaves, lanes = np.divmod(np.flatnonzero(X.inverse_norms[order] == 0), PANEL)
        norms = panels[:, n_words + NORM]
        norms[leaves, lanes] = np.hypot(
            norms[leaves, lanes], min(X.packing.packing_scale, CLAMP_LIMIT)
        )
    return panels


def _sample_rows(X: Points, count: int) -> np.ndarray:
    rows = slice(None, None, max(1, X.n_samples // count) | 1)
    n = len(range(X.n_samples)[rows])
    columns = np.empty((X.coordinates.shape[1], n + -n % 4), np.float32)
    _compute_coords(X, rows, None, False, columns)
    return columns[:, :n].T.astype(np.float64)


def _compute_spreads(sample: np.ndarray) -> np.ndarray:
    return np.abs(sample - np.median(sample, axis=0)).mean(axis=0) + 2.0**-30


def _select_surrogate_norm(p: float, n_features: int) -> tuple[int, float, float]:
    """Return the `distance_op` closest to the `p`-norm, and the range of p-norm over its norm."""
    exponents = {L1: 1 / p - 1, L2_UNEXPANDED: 1 / p - 0.5, LINF: 1 / p}
    distance_op = min(exponents, key=lambda distance_op: abs(exponents[distance_op]))
    exponent = exponents[distance_op] * math.log(n_features)
    factor = math.exp(exponent) if exponent < 500 else math.inf
    return distance_op, min(1.0, factor), max(1.0, factor)


def make_empty_projection(X: Points, absolute_error: float) -> Projection:
    """For a tree whose approximate distances are all rounded from float64 differences."""
    distance_op = get_unexpanded_op(X.metric)
    min_ratio = 1.0
    max_ratio = 1.0
    if X.metric.code == MINKOWSKI:
        distance_op, min_ratio, max_ratio = _select_surrogate_norm(X.metric.p, X.n_features)
    leaf_bounds = TreeErrorBounds.from_error_bounds(
        ErrorBounds.from_errors(distance_op, absolute_error, 2 * ROUNDOFF, 0.0)
    )._replace(min_ratio=min_ratio, max_ratio=max_ratio)
    return Projection(
        axes=None,
        n_components=0,
        has_zero_row_axis=False,
        is_high_dimensional=False,
        has_prefilter=False,
        distance_op=distance_op,
        coord_bounds=leaf_bounds,
        leaf_bounds=leaf_bounds,
    )


def choose_projection(
    X: Points,
    min_features_for_projection: int = _MIN_FEATURES_FOR_PROJECTION,
    min_rows_for_rotation: int = _MIN_ROWS_FOR_ROTATION,
) -> Projection:
    d = X.coordinates.shape[1]
    distance_op = get_unexpanded_op(X.metric)
    min_ratio = 1.0
    max_ratio = 1.0
    is_high_dimensional = d >= min_features_for_projection and X.packing.distance_op >= L2_EXPANDED
    axes = None
    n_components = d
    has_prefilter = False
    absolute_error = X.packing.absolute_error
    rounding_error = 2 * ROUNDOFF * math.exp(min(40.0, (d + 16) * ROUNDOFF))
    if X.metric.code == MINKOWSKI:
        distance_op, min_ratio, max_ratio = _select_surrogate_norm(X.metric.p, d)
        absolute_error = 2.0**-48
    elif is_high_dimensional:
        sample = _sample_rows(X, min(512, 16 + X.n_samples // 16))
        if d < 24 or X.n_samples < _MIN_ROWS_FOR_ROTATION:
            n_components = 7
        else:
            n_components = 15 if d < 256 else 31
        axes = compute_principal_axes(sample[np.arange(len(sample)) % 8 != 1], n_components)
        held_out = sample[1::8]
        squared_norms = np.square(held_out).sum(axis=1) + 2.0**-100
        explained_fraction = float(
            (np.square(held_out @ axes).sum(axis=1) / squared_norms).sum()
        ) / max(1, len(held_out))
        has_prefilter = d >= 8 * n_components and explained_fraction > 0.5
        # If the axes are no better than random ones, keep the boxes cheap.
        if explained_fraction < 1.15 * n_components / d:
            axes = axes[:, :3]
            n_components = 3
        # The residual norm suffers from cancellation.
        rounding_error += math.sqrt((d + n_components) * math.sqrt(n_components) * 2.0**-49)
    elif distance_op == L2_UNEXPANDED and d >= 3 and X.n_samples >= min_rows_for_rotation:
        sample = _sample_rows(X, 256)
        axes = compute_principal_axes(sample, d)
        if np.log2(_compute_spreads(sample) / _compute_spreads(sample @ axes)).mean() < 0.25:
            axes = None  # rotation would not tighten the boxes
    if axes is not None:
        axes = np.ascontiguousarray(np.pad(axes, ((0, -d % 8), (0, -n_components % 8))))
    sum_error = (n_components + 10) * ROUNDOFF
    error_bounds = ErrorBounds.from_errors(distance_op, absolute_error, sum_error, rounding_error)
    coord_bounds = TreeErrorBounds.from_error_bounds(error_bounds)
    coord_bounds = coord_bounds._replace(min_ratio=min_ratio, max_ratio=max_ratio)
    leaf_bounds = coord_bounds
    if is_high_dimensional:
        leaf_bounds = TreeErrorBounds.from_error_bounds(get_error_bounds(X))
    return Projection(
        axes=axes,
        n_components=n_components,
        has_zero_row_axis=not X.inverse_norms.all(),
        is_high_dimensional=is_high_dimensional,
        has_prefilter=has_prefilter,
        distance_op=distance_op,
        coord_bounds=coord_bounds,
        leaf_bounds=leaf_bounds,
    )
