"""Fixed-point cluster sums and their means (cuda_kernels/kmeans/cluster_sums.cu, means.cu)."""

from collections.abc import Callable
from typing import Any

import cupy

from ...matrix import Array, get_working_dtype
from ...points import Points
from ...protocols.fixed_point import FixedPointSums
from ..launch import MAX_RESIDENT_BLOCKS, get_device_limits, get_kernel
from ..structs import NO_STEP, Step, ceil_power_of_two, make_plain_row_view, make_row_view

_STATIC_SHARED_BYTES = 4096


def make_sums_struct(sums: FixedPointSums) -> tuple[Any, ...]:
    return (
        sums.limbs,
        sums.limb_units,
        sums.changed,
        *sums.limbs.shape,
        sums.limb_bits,
        sums.weight_scale,
    )


def bind_update_cluster_sums(
    X: Points, weights: Array | None, labels: Array, summed_labels: Array, sums: FixedPointSums
) -> Callable[[Step], None]:
    rows = make_row_view(X, X.scale)
    sums_bytes = sums.limbs.nbytes
    # With few clusters, global atomics contend. A per-block copy must fit in shared memory, and
    # needs enough rows per cluster to amortize merging it.
    uses_shared_sums = (
        sums_bytes + _STATIC_SHARED_BYTES <= get_device_limits().max_shared_bytes
        and X.n_samples >= 64 * len(sums.limbs)
    )
    launch_options: dict[str, int] = {}
    if uses_shared_sums:
        launch_options = {"shared_bytes": sums_bytes, "blocks_per_sm": MAX_RESIDENT_BLOCKS}
    kernel = get_kernel(
        "update_cluster_sums", INPUT_DTYPE=rows.type, USE_SHARED_SUMS=int(uses_shared_sums)
    )
    return kernel.bind(
        X.n_samples, rows, weights, labels, summed_labels, make_sums_struct(sums), **launch_options
    )


def update_cluster_sums(
    X: Points, weights: Array | None, labels: Array, summed_labels: Array, sums: FixedPointSums
) -> None:
    bind_update_cluster_sums(X, weights, labels, summed_labels, sums)(NO_STEP)


def get_mean_block_size(feature_count: int) -> int:
    return ceil_power_of_two(feature_count + 31, 256)


def compute_cluster_means(
    X: Points,
    sums: FixedPointSums,
    centers: Array,
    iteration_stats: Array,
    prior_weights: Array | None,
) -> Array:
    old_centers = make_plain_row_view(centers, X.scale)
    out = cupy.empty(centers.shape, get_working_dtype(centers.dtype))
    block_size = get_mean_block_size(X.n_features)
    get_kernel("compute_cluster_means")(
        block_size * old_centers.n_samples,
        make_sums_struct(sums),
        old_centers,
        prior_weights,
        out,
        iteration_stats,
        block_size=block_size,
    )
    return out
