"""The product of an implicit RBF kernel matrix and a block (cuda_kernels/spectral/rbf.cu)."""

import cupy

from ...matrix import Array
from ...packing import L2_UNEXPANDED
from ...points import Points
from ...protocols.spectral import RBF_CUTOFF
from ..distance.pack import C_TYPES, TILE_COLUMNS, TILE_ROWS, launch_tile_kernel
from ..work import WorkLimiter, estimate_pair_work

_MAX_BLOCK_WIDTH = 16
_TARGET_JOB_COUNT = 1024  # fixed, so that the summation order is the same on every GPU


def multiply_rbf_kernel(X: Points, block: Array) -> Array:
    n_samples, width = block.shape
    dtype = X.packing.dtype
    operands = (X.packed, X.packed)
    row_tile_count = -(-n_samples // TILE_ROWS)
    column_tile_count = -(-n_samples // TILE_COLUMNS)
    split_count = max(1, min(_TARGET_JOB_COUNT // row_tile_count, column_tile_count // 2))
    split_width = -(-column_tile_count // split_count) * TILE_COLUMNS
    split_count = -(-n_samples // split_width)
    partial_sums = cupy.empty((split_count, n_samples, width))
    block = block.astype(dtype, copy=False)
    limiter = WorkLimiter()
    pair_work = estimate_pair_work(L2_UNEXPANDED, X.n_features + 2 * _MAX_BLOCK_WIDTH, dtype)
    job_work = TILE_ROWS * split_width * pair_work
    c_type = C_TYPES[dtype.itemsize]
    for first_column in range(0, width, _MAX_BLOCK_WIDTH):
        for jobs in limiter.split_jobs(row_tile_count * split_count, job_work):
            block_args = block, width, first_column, partial_sums
            args = jobs.start, jobs.stop, split_width, RBF_CUTOFF[dtype], *block_args
            launch_tile_kernel(
                "multiply_rbf_kernel", L2_UNEXPANDED, len(jobs), operands, *args, REAL=c_type
            )
    return partial_sums.sum(axis=0)
