"""Ward's merge cost, and the updates of exact and float32 centroids (see `WardClusters`)."""

import numpy as np

from ...jit.decorators import jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import load8, offset_pointer, reduce_sum, splat8, store_vector
from ...jit.vector import maximum, minimum
from ...packing import CLAMP_LIMIT
from ...protocols.hierarchy import WardClusters
from ...protocols.neighbors import SENTINEL
from ..distance.exact_distance import RowView


@jit_inline
def compute_ward_cost(X: RowView, clusters: WardClusters, a: int, b: int) -> float:
    d = X.values.shape[1]
    scale = X.scale
    total = 0.0
    x = offset_pointer(X.values, a * d)
    y = offset_pointer(X.values, b * d)
    x_offset = offset_pointer(clusters.offsets, a * d)
    y_offset = offset_pointer(clusters.offsets, b * d)
    if d >= 8:
        totals = splat8(0.0)
        for f in range(0, d & -8, 8):
            differences = load8(x, f) * scale - load8(y, f) * scale
            differences += load8(x_offset, f) - load8(y_offset, f)
            totals += differences * differences
        total = reduce_sum(totals)
    for f in range(d & -8, d):
        difference = (x[f] * scale - y[f] * scale) + (x_offset[f] - y_offset[f])
        total += difference * difference
    m = np.float64(offset_pointer(clusters.sizes, a)[0])
    n = np.float64(offset_pointer(clusters.sizes, b)[0])
    return total * (2 * m * n / (m + n))


@jit_inline
def merge_centroids(X: RowView, clusters: WardClusters, a: int, b: int) -> None:
    d = X.values.shape[1]
    scale = X.scale
    sizes = offset_pointer(clusters.sizes, 0)
    x = offset_pointer(X.values, a * d)
    y = offset_pointer(X.values, b * d)
    x_offset = offset_pointer(clusters.offsets, a * d)
    y_offset = offset_pointer(clusters.offsets, b * d)
    fraction = sizes[b] / (sizes[a] + sizes[b])
    sizes[a] = sizes[a] + sizes[b]
    sizes[b] = SENTINEL
    for f in range(0, d & -8, 8):
        differences = load8(x, f) * scale - load8(y, f) * scale
        differences += load8(x_offset, f) - load8(y_offset, f)
        store_vector(x_offset, f, load8(x_offset, f) - differences * fraction)
    for f in range(d & -8, d):
        x_offset[f] -= ((x[f] * scale - y[f] * scale) + (x_offset[f] - y_offset[f])) * fraction


@jit_inline
def _update_approx_centroid(X: RowView, clusters: WardClusters, a: int) -> None:
    d = X.values.shape[1]
    origin = offset_pointer(clusters.origin, 0)
    x = offset_pointer(X.values, a * d)
    offset = offset_pointer(clusters.offsets, a * d)
    approx_centroid = offset_pointer(clusters.approx_centroids, a * d)
    for f in range(0, d & -8, 8):
        values = (
            load8(x, f) * X.scale - load8(origin, f) + load8(offset, f)
        ) * clusters.rdist_to_packed_scale
        store_vector(approx_centroid, f, maximum(minimum(values, CLAMP_LIMIT), -CLAMP_LIMIT))
    for f in range(d & -8, d):
        value = (x[f] * X.scale - origin[f] + offset[f]) * clusters.rdist_to_packed_scale
        approx_centroid[f] = (
            CLAMP_LIMIT if value > CLAMP_LIMIT else -CLAMP_LIMIT if value < -CLAMP_LIMIT else value
        )


@jit_kernel
def merge_pairs(
    work_range: WorkRange,
    X: RowView,
    clusters: WardClusters,
    kept: np.ndarray,
    absorbed: np.ndarray,
) -> None:
    """If `absorbed` is empty, only update the approximate centroids of `kept`."""
    if dispatch_parallel(work_range):
        return
    for i in range(work_range.start, work_range.stop):
        if absorbed.size:
            merge_centroids(
                X,
                clusters,
                np.int64(offset_pointer(kept, i)[0]),
                np.int64(offset_pointer(absorbed, i)[0]),
            )
        _update_approx_centroid(X, clusters, np.int64(offset_pointer(kept, i)[0]))
