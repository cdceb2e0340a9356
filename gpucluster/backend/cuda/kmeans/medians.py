"""Per-feature cluster medians (cuda_kernels/kmeans/medians.cu)."""

import cupy
import numpy as np

from ...matrix import Array
from ...points import Points
from ..launch import get_kernel
from ..primitives.labels import group_rows_by_label
from ..structs import ceil_power_of_two, make_plain_row_view

_MIN_ROWS_FOR_LARGE_BLOCKS = 1024  # mean cluster size


def compute_cluster_medians(
    X: Points, fixed_point_weights: Array | None, labels: Array, centers: Array
) -> tuple[Array, Array]:
    n_clusters = len(centers)
    rows = make_plain_row_view(X.matrix)
    strip_width = ceil_power_of_two(X.n_features, 8)
    members, offsets = group_rows_by_label(labels, n_clusters)
    out = centers.astype(X.dtype)
    cluster_weights = cupy.zeros(n_clusters, np.int64)
    block_size = 1024 if X.n_samples >= _MIN_ROWS_FOR_LARGE_BLOCKS * n_clusters else 256
    strip_count = -(-X.n_features // strip_width)
    inputs = rows, members, offsets, fixed_point_weights, n_clusters, strip_width
    get_kernel("compute_cluster_medians", INPUT_DTYPE=rows.type)(
        block_size * n_clusters * strip_count, *inputs, out, cluster_weights, block_size=block_size
    )
    return out, cluster_weights
