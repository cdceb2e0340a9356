"""The matrix of average or complete linkages (cuda_kernels/hierarchy/linkage_matrix.cu)."""

import cupy

from ...matrix import Array
from ...points import Points
from ...protocols.linkage_matrix import (
    ClusterSegments,
    SegmentRange,
    compute_segment_distances,
)
from ..launch import get_kernel


def accumulate_linkage_matrix(
    source: Array | Points,
    segments: ClusterSegments,
    rows: SegmentRange,
    columns: SegmentRange,
    complete_linkage: bool,
    out: Array,
) -> None:
    distances = (
        compute_segment_distances(source, rows, columns) if isinstance(source, Points) else source
    )
    segment_count = rows.segment_stop - rows.segment_start
    width = distances.shape[1]
    reduced_rows = cupy.empty((segment_count, width))
    get_kernel("reduce_rows")(
        segment_count * width, distances, segments, rows, width, complete_linkage, reduced_rows
    )
    element_count = segment_count * (columns.segment_stop - columns.segment_start)
    get_kernel("reduce_columns")(
        element_count, reduced_rows, segments, rows, columns, complete_linkage, out, out.shape[1]
    )
