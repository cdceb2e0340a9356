"""Per-cluster distance sums for the silhouette (cuda_kernels/scores/cluster_distances.cu)."""

from ...matrix import Array
from ...points import Points
from ...protocols.scores import SilhouetteAccumulator, iter_wavefronts
from ..distance.pack import (
    TILE_COLUMNS,
    TILE_ROWS,
    bind_tile_kernel,
    get_summation_constants,
    pack_rows,
)
from ..launch import get_device_limits
from ..work import WorkLimiter, estimate_pair_work

MIN_ROWS_FOR_SYMMETRIC = 100_000
"""With fewer rows, a symmetric wavefront would leave most of a GPU idle."""

SYMMETRIC_BLOCK_ROWS = 512


def accumulate_cluster_distances(
    X: Points, accumulator: SilhouetteAccumulator, Y: Points, labels: Array, offsets: Array
) -> None:
    packing = Y.packing
    is_symmetric = X is Y and Y.n_samples >= MIN_ROWS_FOR_SYMMETRIC
    columns = pack_rows(Y, may_narrow=False)
    itemsize = packing.dtype.itemsize
    operands = columns if X is Y else pack_rows(X, may_narrow=False), columns
    limiter = WorkLimiter()
    pair_work = estimate_pair_work(packing.distance_op, Y.n_features, packing.dtype)
    # A short X occupies few multiprocessors, so it gets only their fraction of the work bound.
    column_work = pair_work * max(X.n_samples, TILE_ROWS * get_device_limits().sm_count)
    block_width = len(limiter.list_ranges(Y.n_samples, column_work, TILE_COLUMNS)[0])
    block_shape = (
        (SYMMETRIC_BLOCK_ROWS, SYMMETRIC_BLOCK_ROWS) if is_symmetric else (TILE_ROWS, block_width)
    )
    extra_shared_bytes = TILE_ROWS * (TILE_COLUMNS // 2 + 1) * itemsize
    constants = get_summation_constants(packing, Y.n_features)
    max_blocks = -(-X.n_samples // block_shape[0])
    args = operands, accumulator, labels, offsets
    launch = bind_tile_kernel(
        "accumulate_cluster_distances",
        packing.distance_op,
        max_blocks,
        *args,
        extra_shared_bytes=extra_shared_bytes,
        **constants,
    )
    block_work = block_shape[0] * block_shape[1] * pair_work
    for wavefront in iter_wavefronts(X.n_samples, Y.n_samples, block_shape, is_symmetric):
        first = wavefront.first
        for blocks in limiter.split_jobs(wavefront.stop - first, block_work):
            launch(wavefront._replace(first=first + blocks.start, stop=first + blocks.stop))
