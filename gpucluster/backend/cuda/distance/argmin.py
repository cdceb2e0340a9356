"""The arg-min reduction of the dense tile engine, with Hamerly bounds that skip rows."""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import cupy
import numpy as np

from ...matrix import Array
from ...metric import EUCLIDEAN, Metric
from ...packing import L2_EXPANDED_16BIT, L2_UNEXPANDED, PackingParams
from ...points import Points
from ...protocols.backend import Backend
from ...protocols.distance import HamerlyBounds
from ..launch import MAX_RESIDENT_BLOCKS, get_device_limits, get_kernel
from ..structs import NO_STEP, Step, make_row_view
from ..work import WorkLimiter, estimate_pair_work
from .pack import (
    TILE_COLUMNS,
    TILE_ROWS,
    bind_tile_kernel,
    compute_summation_error,
    count_tiles,
    get_block_row_count,
    get_error_bounds,
    launch_tile_kernel,
)

_BLOCKS_PER_SM = 4
_MIN_SPLIT_COUNT = 4  # the tiles of each split are computed twice

_tensor_core_results: dict[str, bool] = {}  # by backend name


class CenterShifts(NamedTuple):
    """The distances by which the centers have moved (cuda_kernels/distance/bounds.cuh)."""

    by_center: Array | None = None
    max_shift: Array | None = None  # `None` if the rows have no bounds yet


def compute_center_shifts(X: Points, Y: Points, previous: Points | None) -> CenterShifts:
    by_center = cupy.empty(Y.n_samples, np.float32)
    if previous is None:
        return CenterShifts(by_center)
    shifts = CenterShifts(by_center, cupy.zeros(1, np.float32))
    row_views = make_row_view(Y, X.scale), make_row_view(previous, X.scale)
    get_kernel("compute_center_shift")(
        8 * Y.n_samples, *row_views, X.packing.packing_scale / X.scale, shifts
    )
    return shifts


def _estimate_row_work(X: Points, column_count: int) -> float:
    return column_count * estimate_pair_work(X.packing.distance_op, X.n_features, X.packing.dtype)


def bind_assign_rows(
    X: Points, Y: Points, shifts: CenterShifts, bounds: HamerlyBounds, limiter: WorkLimiter
) -> Callable[[Step], None]:
    operands = X.packed, Y.packed
    args = (
        get_error_bounds(X.packing, *operands),
        make_row_view(X, X.scale),
        make_row_view(Y, X.scale),
        shifts,
        bounds,
    )
    launch = bind_tile_kernel(
        "assign_rows",
        X.packing.distance_op,
        count_tiles(X.n_samples),
        operands,
        *args,
        blocks_per_sm=MAX_RESIDENT_BLOCKS,
    )
    row_work = _estimate_row_work(X, Y.n_samples)
    alignment = TILE_ROWS * get_device_limits().sm_count

    def assign_rows(step: Step) -> None:
        for rows in limiter.split_items(X.n_samples, row_work, alignment):
            launch(rows.start, rows.stop, step)

    return assign_rows


def update_labels_and_bounds(
    X: Points, Y: Points, previous: Points | None, bounds: HamerlyBounds
) -> None:
    bind_assign_rows(X, Y, compute_center_shifts(X, Y, previous), bounds, WorkLimiter())(NO_STEP)


def compute_argmin(X: Points, Y: Points) -> Array:
    labels = cupy.empty(X.n_samples, np.int32)
    block_rows = get_block_row_count(X)
    column_tile_count = count_tiles(1, Y.n_samples)
    limiter = WorkLimiter()
    sm_count = get_device_limits().sm_count
    # For a very long Y, one block's pass over all columns would exceed the work bound.
    row_work = _estimate_row_work(X, Y.n_samples)
    min_split_count = math.ceil(sm_count * TILE_ROWS * row_work / limiter.max_work)
    X.scale  # noqa: B018  # computes the statistics once for all blocks
    for start in range(0, X.n_samples, block_rows):
        block = X.slice_rows(start, start + block_rows)
        out = labels[start : start + block_rows]
        row_tile_count = count_tiles(block.n_samples)
        split_count = max(min_split_count, _BLOCKS_PER_SM * sm_count // row_tile_count)
        split_count = min(split_count, column_tile_count // 2)
        if split_count >= _MIN_SPLIT_COUNT:
            _compute_split_argmin(block, Y, -(-column_tile_count // split_count), out, limiter)
        else:
            bounds = HamerlyBounds(
                out,
                cupy.empty(block.n_samples, np.float32),
                cupy.empty(block.n_samples, np.float32),
            )
            bind_assign_rows(block, Y, CenterShifts(), bounds, limiter)(NO_STEP)
    return labels


def _compute_split_argmin(
    X: Points, Y: Points, tiles_per_split: int, labels: Array, limiter: WorkLimiter
) -> None:
    """Split `Y` into ranges of `tiles_per_split` tiles, so that a short `X` fills the device."""
    split_width = tiles_per_split * TILE_COLUMNS
    operands = (X.packed, Y.packed)
    shape = -(-Y.n_samples // split_width), X.n_samples
    split_results = cupy.empty(shape), cupy.empty(shape, np.int32)
    args = (
        get_error_bounds(X.packing, *operands),
        make_row_view(X, X.scale),
        make_row_view(Y, X.scale),
        split_width,
    )
    job_work = 2 * TILE_ROWS * _estimate_row_work(X, split_width)
    for jobs in limiter.split_jobs(shape[0] * count_tiles(X.n_samples), job_work):
        launch_tile_kernel(
            "compute_split_argmin",
            X.packing.distance_op,
            len(jobs),
            operands,
            *args,
            jobs.start,
            jobs.stop,
            *split_results,
        )
    get_kernel("reduce_split_argmin", DISTANCE_OP=X.packing.distance_op)(
        32 * X.n_samples, *split_results, X.n_samples, shape[0], labels
    )


def has_tensor_cores(backend: Backend) -> bool:
    """Return the result of `check_tensor_cores`, which runs once per device."""
    if backend.name not in _tensor_core_results:
        _tensor_core_results[backend.name] = check_tensor_cores(backend)
    return _tensor_core_results[backend.name]


def check_tensor_cores(backend: Backend) -> bool:
    """Compare a tensor-core tile with `L2_UNEXPANDED`, over many magnitudes and several chunks."""
    rng = np.random.default_rng(0)
    n_features = 150
    values = rng.standard_normal((TILE_ROWS, n_features))
    values *= 2.0 ** rng.integers(-20, 9, (TILE_ROWS, 1))
    X = Points(backend, backend.to_device(values.astype(np.float32)), Metric(EUCLIDEAN))
    X = X.with_packing(
        PackingParams(cupy.zeros(n_features), 1.0, L2_EXPANDED_16BIT, np.dtype(np.float32), 0.0)
    )

    def compute_test_tile(distance_op: int) -> np.ndarray:
        out = cupy.empty((TILE_ROWS, TILE_COLUMNS), np.float32)
        launch_tile_kernel("compute_test_tile", distance_op, 1, (X.packed, X.packed), out)
        return out.get()

    norms = X.packed.norms.get()
    relative_error = compute_summation_error(L2_EXPANDED_16BIT, n_features)
    max_error = relative_error * (norms[:, None] + norms[:TILE_COLUMNS]) ** 2
    error = np.abs(compute_test_tile(L2_EXPANDED_16BIT) - compute_test_tile(L2_UNEXPANDED))
    if (error <= max_error).all():
        return True
    warnings.warn(
        f"The tensor cores of {backend.describe_device()} disagree with the float32 kernel, so "
        "gpucluster does not use them. Results are unaffected, but data with many features "
        "takes longer.",
        RuntimeWarning,
        stacklevel=2,
    )
    return False
