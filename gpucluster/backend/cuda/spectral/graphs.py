"""Building and coarsening weighted graphs (cuda_kernels/spectral/graphs.cu)."""

import cupy
import numpy as np

from ...matrix import Array, CsrMatrix
from ..launch import get_kernel


def coo_to_csr(rows: Array, columns: Array, values: Array, shape: tuple[int, int]) -> CsrMatrix:
    if not len(values):  # CuPy's searchsorted would read out of bounds
        return CsrMatrix(values, columns, cupy.zeros(shape[0] + 1, np.int64), shape)
    keys = rows.astype(np.int64) * shape[1] + columns
    order = cupy.argsort(keys, kind="stable")
    keys = keys[order]
    is_segment_start = cupy.ones(len(keys) + 1, bool)
    is_segment_start[1:-1] = keys[1:] != keys[:-1]
    segment_offsets = cupy.flatnonzero(is_segment_start)
    keys = keys[segment_offsets[:-1]]
    sums = cupy.empty(len(segment_offsets) - 1)
    get_kernel("sum_segments")(len(sums), values[order], segment_offsets, len(sums), sums)
    indptr = cupy.searchsorted(keys, cupy.arange(shape[0] + 1, dtype=np.int64) * shape[1])
    return CsrMatrix(sums, (keys - keys // shape[1] * shape[1]).astype(np.int32), indptr, shape)


def find_max_rank_neighbors(
    graph: CsrMatrix, rows: Array, ranks: Array, min_weight_fraction: float
) -> Array:
    out = cupy.empty(len(rows), np.int32)
    arrays = (graph.data, graph.indices, graph.indptr)
    get_kernel("find_max_rank_neighbors")(
        len(rows), *arrays, rows, len(rows), ranks, min_weight_fraction, out
    )
    return out
