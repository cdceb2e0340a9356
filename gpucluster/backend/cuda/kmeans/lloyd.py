"""Lloyd steps of three launches each, with the convergence test on the device.

cuda_kernels/distance/steps.cuh describes the progress buffer that the queued steps share.
"""

import cupy
import numpy as np

from ...kernel_source import PROGRESS_BYTES
from ...matrix import Array, get_working_dtype
from ...points import Points
from ...progress import ProgressCallback
from ...protocols.kmeans import LloydState, LloydSteps
from ..distance.argmin import bind_assign_rows, compute_center_shifts
from ..distance.pack import C_TYPES, make_packing_struct
from ..launch import get_kernel
from ..structs import make_row_view
from ..work import WorkLimiter
from .cluster_sums import bind_update_cluster_sums, get_mean_block_size, make_sums_struct

STEPS_PER_SYNCHRONIZATION = 8


def run_lloyd_steps(
    X: Points,
    centers: Array,
    state: LloydState,
    max_steps: int,
    tolerance: float,
    on_progress: ProgressCallback,
) -> LloydSteps:
    # The kernels update these two in place, including their packed copies and norms.
    current = X.wrap_operand(centers.astype(get_working_dtype(centers.dtype)))
    previous = X.wrap_operand(current.matrix.copy())
    shifts = compute_center_shifts(X, current, state.bounded_centers)
    progress = cupy.zeros(PROGRESS_BYTES // 4, np.int32)
    limiter = WorkLimiter()

    assign_rows = bind_assign_rows(X, current, shifts, state.bounds, limiter)
    update_cluster_sums = bind_update_cluster_sums(
        X, state.weights, state.bounds.labels, state.summed_labels, state.sums
    )
    packed = current.packed
    block_size = get_mean_block_size(X.n_features)
    update_centers = get_kernel("update_centers", WORD_TYPE=C_TYPES[packed.words.itemsize]).bind(
        block_size * current.n_samples,
        make_sums_struct(state.sums),
        make_row_view(current, X.scale),
        make_row_view(previous, X.scale),
        make_packing_struct(X.packing, packed),
        packed,
        X.packing.packing_scale / X.scale,
        shifts.by_center,
        state.iteration_stats,
        tolerance,
        block_size=block_size,
    )

    completed_count = 0
    launched_count = 0
    while completed_count == launched_count < max_steps:
        launched_count = min(max_steps, completed_count + STEPS_PER_SYNCHRONIZATION)
        for index in range(completed_count, launched_count):
            step = progress, index
            assign_rows(step)
            update_cluster_sums(step)
            update_centers(step)
        new_count = int(progress.get()[0]) - completed_count
        limiter.queued_work = 0.0
        completed_count += new_count
        on_progress(new_count)
    return LloydSteps(completed_count, previous.matrix, current.matrix, state.iteration_stats.get())
