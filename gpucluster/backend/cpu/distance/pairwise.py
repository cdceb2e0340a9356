"""The pairwise distance matrix of dense rows."""

import math

import numpy as np

from ...jit.decorators import jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel, get_thread_scratch
from ...jit.simd import (
    allocate_on_stack,
    find_lowest_bit,
    get_lane_count,
    load_vector,
    movemask,
    offset_pointer,
    sqrt_lanes,
    store_vector,
)
from ...jit.threads import ParallelFor
from ...jit.vector import Vec
from ...metric import MINKOWSKI, DistanceEpilogue
from ...points import Points, get_refinement_margins
from .argmin import estimate_row_ns
from .exact_distance import RowView, compute_rdist_vectorized, get_row_view
from .pack import (
    PackingSource,
    estimate_pack_ns,
    get_packing_source,
    get_range_workspace_size,
    pack_range,
)
from .tile import ERROR, NORM, PANEL, TRAILER, compute_panel_distances
from .vector_math import chord_to_arc, compute_minkowski_tile

_STRIP_ROWS = 16  # rows compared with a whole group of panels before the next strip
_GROUP_BYTES = 2**18
_SECTION_ROWS = 512
_SECTION_BYTES = 2**22  # a group is packed once for each section of rows


@jit_inline
def apply_epilogue(rdist: float, scale: float, epilogue: DistanceEpilogue) -> float:
    value = (math.sqrt(rdist) if epilogue.applies_sqrt else rdist) / scale
    if epilogue.is_arc:
        return 2 * math.asin(value / 2 if value < 2 else 1.0)
    return value / scale * epilogue.weight if epilogue.is_squared else value


@jit_inline
def apply_vector_epilogue(
    approx_distances: Vec, inverse_scale: float, epilogue: DistanceEpilogue
) -> Vec:
    """Vectorized `apply_epilogue`, except that haversine results are still chord lengths."""
    values = (
        sqrt_lanes(approx_distances) if epilogue.applies_sqrt else approx_distances
    ) * inverse_scale
    return values * epilogue.weight * inverse_scale if epilogue.is_squared else values


@jit_kernel
def _store_distances(
    work_range: WorkRange,
    A: RowView,
    B: RowView,
    a_source: PackingSource,
    b_source: PackingSource,
    n_batches: int,
    margins: tuple[float, float],
    epilogue: DistanceEpilogue,
    out: np.ndarray,
    strides: tuple[int, int, int],
    section_size: int,
    group_size: int,
    scratch: np.ndarray,
) -> None:
    """Write `out[batch, a, b]`, addressed by `strides`.

    A work item compares one section of the rows of `A` with one group of the rows of `B`.
    """
    if dispatch_parallel(work_range):
        return
    n_words = a_source.n_words
    lanes = get_lane_count(scratch)
    distance_op = a_source.distance_op
    stride = n_words + TRAILER
    width = 2 * lanes
    a_count = A.values.shape[0] // n_batches
    b_count = B.values.shape[0] // n_batches
    n_sections = (a_count + section_size - 1) // section_size
    n_groups = (b_count + group_size - 1) // group_size
    is_squared = epilogue.applies_sqrt or epilogue.is_squared
    inverse_scale = 1 / a_source.packing_scale
    approx_distances = get_thread_scratch(scratch, work_range)
    ids = allocate_on_stack(np.int32)
    packed_a_start = -1
    packed_b_start = -1
    panels = offset_pointer(approx_distances, _STRIP_ROWS * width)
    a_packed = offset_pointer(panels, group_size * stride)
    workspace = offset_pointer(panels, (group_size + section_size) * stride)
    for item in range(work_range.start, work_range.stop):
        batch = item // (n_groups * n_sections)
        a_first = batch * a_count
        b_first = batch * b_count
        a_begin = a_first + item // n_groups % n_sections * section_size
        a_stop = (
            a_begin + section_size
            if a_begin + section_size < a_first + a_count
            else a_first + a_count
        )
        b_start = b_first + item % n_groups * group_size
        b_end = (
            b_start + group_size if b_start + group_size < b_first + b_count else b_first + b_count
        )
        if packed_a_start != a_begin:
            pack_range(a_source, a_begin, a_stop, np.bool_(False), a_packed, workspace)
        if packed_b_start != b_start:
            pack_range(b_source, b_start, b_end, np.bool_(True), panels, workspace)
        packed_a_start = a_begin
        packed_b_start = b_start
        for a_start in range(a_begin, a_stop, _STRIP_ROWS):
            n_rows = _STRIP_ROWS if a_start + _STRIP_ROWS < a_stop else a_stop - a_start
            for i in range(_STRIP_ROWS):
                ids[i] = a_start - a_begin + (i if i < n_rows else 0)
            for b in range(b_start, b_end, lanes):
                half = (b - b_start) & lanes
                panel = offset_pointer(panels, (b - half - b_start) * stride)
                if half == 0:
                    compute_panel_distances(
                        distance_op, panel, a_packed, n_words, ids, n_rows, approx_distances
                    )
                    if A.code == MINKOWSKI:
                        strip = offset_pointer(a_packed, (a_start - a_begin) * stride)
                        compute_minkowski_tile(A.p, panel, strip, n_words, n_rows, approx_distances)
                norms = load_vector(panel, (n_words + NORM) * width + half)
                errors = load_vector(panel, (n_words + ERROR) * width + half)
                n_valid = lanes if b + lanes < b_end else b_end - b
                out_offset = batch * strides[0] + (b - b_first) * strides[2]
                for i in range(n_rows):
                    a = a_start + i
                    tile_row = offset_pointer(approx_distances, i * width + half)
                    trailer = offset_pointer(a_packed, (a - a_begin) * stride + n_words)
                    approx_distance = load_vector(tile_row, 0)
                    threshold = (errors + trailer[ERROR]) * margins[0]
                    if is_squared:
                        squared_norms = norms * norms + trailer[NORM] * trailer[NORM]
                        threshold = threshold * threshold + squared_norms * margins[1]
                    value = apply_vector_epilogue(approx_distance, inverse_scale, epilogue)
                    if epilogue.is_arc:
                        value = chord_to_arc(value)
                    target = offset_pointer(out, out_offset + (a - a_first) * strides[1])
                    if strides[2] == 1 and n_valid == lanes:
                        store_vector(target, 0, value)
                    else:
                        store_vector(tile_row, 0, value)
                        for lane in range(n_valid):
                            target[lane * strides[2]] = tile_row[lane]
                    refine_mask = ~movemask(threshold <= approx_distance) & ((1 << n_valid) - 1)
                    while refine_mask:
                        lane = find_lowest_bit(refine_mask)
                        refine_mask &= refine_mask - 1
                        rdist = compute_rdist_vectorized(A, a, B, b + lane)
                        target[lane * strides[2]] = apply_epilogue(rdist, A.scale, epilogue)


def compute_pairwise_distances(X: Points, Y: Points, n_batches: int) -> np.ndarray:
    packing = X.packing
    epilogue = X.metric.epilogue
    margins = get_refinement_margins(X, Y)
    n = X.n_samples // n_batches
    m = Y.n_samples // n_batches
    scale = X.scale
    out = np.empty((n_batches, n, m), packing.dtype)
    strides = (n * m, m, 1)
    if m < PANEL // 2 and n > m:  # transpose: few columns would leave most lanes idle
        strides = (n * m, 1, m)
        X, Y = Y, X
        n, m = m, n
    sources = get_packing_source(X), get_packing_source(Y)
    stride = sources[0].n_words + TRAILER
    panel_bytes = PANEL * stride * packing.dtype.itemsize
    group_size = PANEL * min(max(1, _GROUP_BYTES // panel_bytes), -(-m // PANEL))
    section_size = PANEL * min(
        max(1, _SECTION_BYTES // panel_bytes), -(-min(n, _SECTION_ROWS) // PANEL)
    )
    ns_per_item = min(n, section_size) * (
        2 * estimate_row_ns(X, group_size) + 0.5 * group_size
    ) + group_size * estimate_pack_ns(X.n_features)
    parallel_for = ParallelFor(n_batches * -(-n // section_size) * -(-m // group_size), ns_per_item)
    workspace_size = (
        (group_size + section_size) * stride
        + PANEL * _STRIP_ROWS
        + get_range_workspace_size(sources[0])
    )
    row_views = (get_row_view(X, scale), get_row_view(Y, scale))
    scratch = parallel_for.allocate_scratch(workspace_size, packing.dtype)
    options = n_batches, margins, epilogue, out, strides, section_size, group_size
    parallel_for.run_kernel(_store_distances, *row_views, *sources, *options, scratch)
    return out
