"""Sums or maxima of the distances between clusters, reduced over rows and then over columns."""

import numpy as np

from ...jit.decorators import jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel, get_thread_scratch
from ...jit.simd import (
    cast_pointer,
    load8,
    load8_masked,
    load_vector,
    offset_pointer,
    splat8,
    splat_scalar,
    store_vector,
)
from ...jit.threads import ParallelFor
from ...jit.vector import LANES, maximum
from ...metric import COSINE, MINKOWSKI, DistanceEpilogue
from ...points import Points, get_refinement_margins
from ...protocols.linkage_matrix import ClusterSegments, SegmentRange, compute_segment_distances
from ..distance.exact_distance import make_read_only
from ..distance.pack import get_panels
from ..distance.pairwise import apply_vector_epilogue
from ..distance.tile import TRAILER, compute_panel_distances, estimate_pair_ns

_STRIP_ROWS = 32  # rows whose distances are buffered at once
_FLOAT64_LANES = LANES // 2  # a float64 panel is two registers of this many rows


@jit_kernel
def _reduce_stored_rows(
    work_range: WorkRange,
    distances: np.ndarray,
    segments: ClusterSegments,
    rows: SegmentRange,
    complete_linkage: bool,
    out: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    offsets = offset_pointer(segments.offsets, 0)
    weights = offset_pointer(segments.weights, 0)
    width = distances.shape[1]
    for segment in range(
        rows.segment_start + work_range.start, rows.segment_start + work_range.stop
    ):
        totals = offset_pointer(out, (segment - rows.segment_start) * out.shape[1])
        for j in range(0, width, 8):
            store_vector(totals, j, splat8(0.0))
        for i in range(
            max(offsets[segment], rows.row_start), min(offsets[segment + 1], rows.row_stop)
        ):
            row = offset_pointer(distances, (i - rows.row_start) * width)
            weight = weights[i]
            for j in range(0, width, 8):
                values = load8_masked(row, j, width - j)
                total = load8(totals, j)
                store_vector(
                    totals,
                    j,
                    maximum(values, total) if complete_linkage else total + values * weight,
                )


@jit_kernel
def _reduce_tile_rows(
    work_range: WorkRange,
    packed: np.ndarray,
    panels: np.ndarray,
    distance_op: int,
    inverse_packing_scale: float,
    epilogue: DistanceEpilogue,
    segments: ClusterSegments,
    rows: SegmentRange,
    complete_linkage: bool,
    out: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Like `_reduce_stored_rows`, fused with the distance tile. A work item is one panel."""
    if dispatch_parallel(work_range):
        return
    offsets = offset_pointer(segments.offsets, 0)
    weights = offset_pointer(segments.weights, 0)
    stride = packed.shape[1]
    approx_distances = get_thread_scratch(scratch, work_range)
    zero = splat_scalar(0.0)
    ids = cast_pointer(offset_pointer(approx_distances, _STRIP_ROWS * LANES), np.int32)
    for i in range(rows.row_stop - rows.row_start + _STRIP_ROWS):
        ids[i] = min(rows.row_start + i, rows.row_stop - 1)
    for item in range(work_range.start, work_range.stop):
        panel = offset_pointer(panels, item * LANES * stride)
        i = rows.row_start
        strip_stop = rows.row_start
        for segment in range(rows.segment_start, rows.segment_stop):
            low = high = zero
            end = min(offsets[segment + 1], rows.row_stop)
            while i < end:
                if i == strip_stop:
                    strip_ids = offset_pointer(ids, i - rows.row_start)
                    count = min(_STRIP_ROWS, rows.row_stop - i)
                    compute_panel_distances(
                        distance_op,
                        panel,
                        offset_pointer(packed, 0),
                        stride - TRAILER,
                        strip_ids,
                        count,
                        approx_distances,
                    )
                    strip_stop += _STRIP_ROWS
                row_distances = offset_pointer(
                    approx_distances, (i + _STRIP_ROWS - strip_stop) * LANES
                )
                if complete_linkage:
                    low = maximum(load_vector(row_distances, 0), low)
                    high = maximum(load_vector(row_distances, _FLOAT64_LANES), high)
                else:
                    low += (
                        apply_vector_epilogue(
                            load_vector(row_distances, 0), inverse_packing_scale, epilogue
                        )
                        * weights[i]
                    )
                    high += (
                        apply_vector_epilogue(
                            load_vector(row_distances, _FLOAT64_LANES),
                            inverse_packing_scale,
                            epilogue,
                        )
                        * weights[i]
                    )
                i += 1
            totals = offset_pointer(
                out, (segment - rows.segment_start) * out.shape[1] + item * LANES
            )
            store_vector(
                totals,
                0,
                apply_vector_epilogue(low, inverse_packing_scale, epilogue)
                if complete_linkage
                else low,
            )
            store_vector(
                totals,
                _FLOAT64_LANES,
                apply_vector_epilogue(high, inverse_packing_scale, epilogue)
                if complete_linkage
                else high,
            )


@jit_inline
def _accumulate_value(total: float, value: float, weight: float, complete_linkage: bool) -> float:
    return (value if value > total else total) if complete_linkage else total + value * weight


@jit_kernel
def _reduce_columns(
    work_range: WorkRange,
    row_reductions: np.ndarray,
    column_start: int,
    segments: ClusterSegments,
    rows: SegmentRange,
    columns: SegmentRange,
    complete_linkage: bool,
    out: np.ndarray,
) -> None:
    """Reduce the columns of `row_reductions`, whose column 0 is the row at `column_start`.

    Four rows are reduced at once to hide the latency of the additions.
    """
    if dispatch_parallel(work_range):
        return
    offsets = offset_pointer(segments.offsets, 0)
    weights = offset_pointer(segments.weights, 0)
    last = work_range.stop - 1
    values = offset_pointer(row_reductions, -column_start)
    totals = offset_pointer(out, (rows.segment_start - rows.base_segment) * out.shape[1])
    width = row_reductions.shape[1]
    pitch = out.shape[1]
    for a in range(work_range.start, work_range.stop, 4):
        b = min(a + 1, last)
        c = min(a + 2, last)
        d = min(a + 3, last)
        j = columns.row_start
        for column_segment in range(columns.segment_start, columns.segment_stop):
            element = offset_pointer(totals, column_segment - columns.base_segment)
            end = min(offsets[column_segment + 1], columns.row_stop)
            p = element[a * pitch]
            q = element[b * pitch]
            r = element[c * pitch]
            s = element[d * pitch]
            while j < end:
                p = _accumulate_value(p, values[a * width + j], weights[j], complete_linkage)
                q = _accumulate_value(q, values[b * width + j], weights[j], complete_linkage)
                r = _accumulate_value(r, values[c * width + j], weights[j], complete_linkage)
                s = _accumulate_value(s, values[d * width + j], weights[j], complete_linkage)
                j += 1
            element[a * pitch] = p
            element[b * pitch] = q
            element[c * pitch] = r
            element[d * pitch] = s


def _can_skip_refinement(X: Points) -> bool:
    if X.metric.code == COSINE:
        return bool(X.inverse_norms.all())
    return X.metric.code != MINKOWSKI and not any(get_refinement_margins(X, X))


def accumulate_linkage_matrix(
    source: np.ndarray | Points,
    segments: ClusterSegments,
    rows: SegmentRange,
    columns: SegmentRange,
    complete_linkage: bool,
    out: np.ndarray,
) -> None:
    n_segments = rows.segment_stop - rows.segment_start
    height = rows.row_stop - rows.row_start
    width = columns.row_stop - columns.row_start
    row_reductions = np.empty((n_segments, width + 2 * LANES + -width % 8))
    column_start = columns.row_start
    if isinstance(source, Points) and source.get_cached(_can_skip_refinement):
        column_start -= column_start % LANES
        packed = source.packed
        packing = source.packing
        panels = get_panels(source)[column_start * packed.shape[1] :]
        n_panels = -((column_start - columns.row_stop) // LANES)
        ns_per_panel = 4 * height * LANES * estimate_pair_ns(source.n_features)
        parallel_for = ParallelFor(n_panels, ns_per_panel)
        tile_arguments = (
            packed,
            panels,
            packing.distance_op,
            1 / packing.packing_scale,
            source.metric.epilogue,
        )
        scratch = parallel_for.allocate_scratch(_STRIP_ROWS * (LANES + 1) + height, np.float64)
        parallel_for.run_kernel(
            _reduce_tile_rows,
            *tile_arguments,
            segments,
            rows,
            complete_linkage,
            row_reductions,
            scratch,
        )
    else:
        if isinstance(source, Points):
            distances = compute_segment_distances(source, rows, columns)
        else:
            distances = source
        parallel_for = ParallelFor(n_segments, 0.2 * distances.size / n_segments)
        parallel_for.run_kernel(
            _reduce_stored_rows,
            make_read_only(distances),
            segments,
            rows,
            complete_linkage,
            row_reductions,
        )
    parallel_for = ParallelFor(n_segments, width, alignment=4)
    parallel_for.run_kernel(
        _reduce_columns,
        row_reductions,
        column_start,
        segments,
        rows,
        columns,
        complete_linkage,
        out,
    )
