"""Pairwise distance matrices of dense rows (cuda_kernels/distance/pairwise.cu, minkowski.cu)."""

import cupy

from ...matrix import Array
from ...metric import MINKOWSKI
from ...points import Points, get_refinement_margins
from ..launch import get_kernel
from ..structs import RowView, make_row_view
from ..work import WorkLimiter, estimate_pair_work
from .pack import (
    TILE_COLUMNS,
    TILE_ROWS,
    PackedRows,
    count_tiles,
    get_block_row_count,
    get_summation_constants,
    launch_tile_kernel,
    pack_rows,
)

_POWER_WORK = 1000  # the work of a float64 `pow` on most GPUs, in float32 operations


def compute_pairwise_distances(X: Points, Y: Points, n_batches: int) -> Array:
    packing = X.packing
    n = X.n_samples // n_batches
    m = Y.n_samples // n_batches
    scale = X.scale
    block_rows = get_block_row_count(X)
    itemsize = packing.dtype.itemsize
    out = cupy.empty(n_batches * n * m, packing.dtype)
    if X.metric.code == MINKOWSKI:
        _compute_minkowski_distances(
            make_row_view(X, scale), make_row_view(Y, scale), n_batches, out
        )
        return out.reshape(n_batches, n, m)
    epilogue = X.metric.epilogue
    constants = get_summation_constants(packing, X.n_features)
    options = 1 / packing.packing_scale, get_refinement_margins(X, Y)[0], epilogue.weight, epilogue
    strip_bytes = 32 * (TILE_COLUMNS + 8) * itemsize
    limiter = WorkLimiter()
    pair_work = estimate_pair_work(packing.distance_op, X.n_features, packing.dtype)
    tile_work = TILE_ROWS * TILE_COLUMNS * pair_work

    def pack_operand(points: Points, start: int, stop: int) -> tuple[PackedRows, RowView]:
        block = points.slice_rows(start, stop)
        return pack_rows(block, may_narrow=False), make_row_view(block, scale)

    def compute_block(
        x: tuple[PackedRows, RowView],
        y: tuple[PackedRows, RowView],
        block_batches: int,
        offset: int,
    ) -> None:
        operands = (x[0], y[0])
        row_views = (x[1], y[1])
        tile_count = block_batches * count_tiles(
            operands[0].n_samples // block_batches, operands[1].n_samples // block_batches
        )
        for jobs in limiter.split_jobs(tile_count, tile_work):
            args = *row_views, block_batches, *options, out[offset:], m, jobs.start, jobs.stop
            launch_tile_kernel(
                "compute_pairwise_distances",
                packing.distance_op,
                len(jobs),
                operands,
                *args,
                shared_bytes=strip_bytes,
                **constants,
            )

    if n_batches > 1:
        batches_per_block = max(1, block_rows // (n + m))
        for batch_start in range(0, n_batches, batches_per_block):
            batch_stop = min(n_batches, batch_start + batches_per_block)
            compute_block(
                pack_operand(X, batch_start * n, batch_stop * n),
                pack_operand(Y, batch_start * m, batch_stop * m),
                batch_stop - batch_start,
                batch_start * n * m,
            )
    else:
        for column_start in range(0, m, block_rows):
            columns = pack_operand(Y, column_start, column_start + block_rows)
            for row_start in range(0, n, block_rows):
                compute_block(
                    pack_operand(X, row_start, row_start + block_rows),
                    columns,
                    1,
                    row_start * m + column_start,
                )
    return out.reshape(n_batches, n, m)


def _compute_minkowski_distances(X: RowView, Y: RowView, batches: int, out: Array) -> None:
    for pairs in WorkLimiter().split_threads(out.size, _POWER_WORK * (X.n_features + 1)):
        get_kernel("compute_minkowski_distances")(
            len(pairs), X, Y, batches, pairs.start, pairs.stop, out
        )
