"""Sums of distances by cluster, for the silhouette score (see protocols/scores.py)."""

import math
from typing import NamedTuple

import numpy as np

from ...jit.decorators import jit_function, jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel, get_thread_scratch
from ...jit.simd import (
    allocate_on_stack,
    find_lowest_bit,
    get_lane_count,
    load8,
    load_vector,
    movemask,
    offset_pointer,
    select_lanes,
    sqrt_lanes,
    store_vector,
)
from ...jit.threads import ParallelFor
from ...jit.vector import Pointer, Vec, minimum
from ...metric import HAVERSINE, MINKOWSKI
from ...packing import L2_EXPANDED, L2_UNEXPANDED, compute_refinement_margins
from ...points import Points
from ...protocols.scores import SilhouetteAccumulator, Wavefront, iter_wavefronts
from ..distance.exact_distance import (
    RowView,
    compute_rdist_vectorized,
    get_row_view,
    make_read_only,
)
from ..distance.tile import (
    ERROR,
    NORM,
    PANEL,
    TRAILER,
    compute_panel_distances,
    estimate_pair_ns,
    fill_index_range,
    gather_panel,
)
from ..distance.vector_math import chord_to_arc, compute_minkowski_tile


class DistanceOperand(NamedTuple):
    rows: RowView
    packed: np.ndarray
    accumulator: SilhouetteAccumulator


@jit_inline
def _accumulate_tile(
    tile: Pointer,
    labels: Pointer,
    first: int,
    count: int,
    offsets: Pointer,
    accumulator: SilhouetteAccumulator,
    row: int,
) -> None:
    """Add the distances to the sorted rows `first:first + count` to `accumulator`.

    Lane `i` of `tile` belongs to the accumulator's row `row + i`.
    """
    lanes = get_lane_count(tile)
    sums = allocate_on_stack(np.float64)
    n_completed = 0
    while n_completed < count:
        label = labels[first + n_completed]
        end = offsets[label + 1] - first
        stop = end if end < count else count
        low = load_vector(tile, 2 * lanes * n_completed)
        high = load_vector(tile, 2 * lanes * n_completed + lanes)
        for i in range(n_completed + 1, stop):
            low += load_vector(tile, 2 * lanes * i)
            high += load_vector(tile, 2 * lanes * i + lanes)
        store_vector(sums, 0, low)
        store_vector(sums, lanes, high)
        inverse_size = 1 / (offsets[label + 1] - offsets[label]) if end <= count else 0.0
        for lane in range(row, row + 2 * lanes, 8):
            total = load8(accumulator.running_sums, lane) + load8(sums, lane - row)
            if end <= count:
                is_other_cluster = load8(accumulator.labels, lane) != label
                min_mean = load8(accumulator.min_inter_means, lane)
                store_vector(
                    accumulator.intra_sums,
                    lane,
                    select_lanes(is_other_cluster, load8(accumulator.intra_sums, lane), total),
                )
                store_vector(
                    accumulator.min_inter_means,
                    lane,
                    select_lanes(
                        is_other_cluster, minimum(total * inverse_size, min_mean), min_mean
                    ),
                )
                total = total * 0.0
            store_vector(accumulator.running_sums, lane, total)
        n_completed = stop


@jit_inline
def _compute_margin(norm: Vec, error: Vec, margins: tuple[float, float, float]) -> Vec:
    """Compute one row's term of the refinement threshold (see `compute_refinement_margins`).

    `margins[2]` converts exact distances to packed units.
    """
    return (error * margins[0]) * (error * margins[0]) * 2.0 + norm * norm * margins[1]


@jit_function
def _compute_refined_roots(
    A: DistanceOperand,
    first: int,
    n_valid: int,
    panel: Pointer,
    B: DistanceOperand,
    column: int,
    count: int,
    approx_distances: Pointer,
    margins: tuple[float, float, float],
) -> None:
    """Take square roots in place, and refine the distances affected by cancellation."""
    lanes = get_lane_count(panel)
    stride = A.packed.shape[1]
    trailers = offset_pointer(panel, (stride - TRAILER) * 2 * lanes)
    norms = offset_pointer(trailers, NORM * 2 * lanes)
    errors = offset_pointer(trailers, ERROR * 2 * lanes)
    low = _compute_margin(load_vector(norms, 0), load_vector(errors, 0), margins)
    high = _compute_margin(load_vector(norms, lanes), load_vector(errors, lanes), margins)
    for i in range(count):
        trailer = offset_pointer(B.packed, (column + i + 1) * stride - TRAILER)
        tile_row = offset_pointer(approx_distances, 2 * lanes * i)
        column_margin = _compute_margin(trailer[NORM], trailer[ERROR], margins)
        low_rdists = load_vector(tile_row, 0)
        high_rdists = load_vector(tile_row, lanes)
        store_vector(tile_row, 0, sqrt_lanes(low_rdists))
        store_vector(tile_row, lanes, sqrt_lanes(high_rdists))
        refine_mask = (
            movemask(low_rdists <= low + column_margin)
            | movemask(high_rdists <= high + column_margin) << lanes
        )
        while refine_mask:
            lane = find_lowest_bit(refine_mask)
            refine_mask &= refine_mask - 1
            rdist = compute_rdist_vectorized(
                A.rows, first + (lane if lane < n_valid else 0), B.rows, column + i
            )
            tile_row[lane] = math.sqrt(rdist) * margins[2]


@jit_kernel
def _accumulate_wavefront(
    work_range: WorkRange,
    A: DistanceOperand,
    B: DistanceOperand,
    offsets: np.ndarray,
    distance_op: int,
    margins: tuple[float, float, float],
    wavefront: Wavefront,
    scratch: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    n, stride = A.packed.shape
    m = B.packed.shape[0]
    lanes = get_lane_count(A.packed)
    width = 2 * lanes
    approx_distances = get_thread_scratch(scratch, work_range)
    transposed = offset_pointer(approx_distances, width * width)
    panel = offset_pointer(approx_distances, 2 * width * width)
    ids = allocate_on_stack(np.int32)
    identity_ids = allocate_on_stack(np.int32)
    cluster_offsets = offset_pointer(offsets, 0)
    code = A.rows.code
    fill_index_range(identity_ids, 0, width)
    for block in range(wavefront.first + work_range.start, wavefront.first + work_range.stop):
        column_block = wavefront.diagonal - block if wavefront.symmetric else wavefront.diagonal
        top = block * wavefront.block_height
        left = column_block * wavefront.block_width
        bottom = top + wavefront.block_height if top + wavefront.block_height < n else n
        right = left + wavefront.block_width if left + wavefront.block_width < m else m
        for first in range(top, bottom, width):
            n_valid = width if first + width < bottom else bottom - first
            fill_index_range(ids, first, bottom)
            gather_panel(offset_pointer(A.packed, 0), stride, ids, panel)
            for column in range(left, right, width):
                count = width if column + width < right else right - column
                fill_index_range(ids, column, right)
                compute_panel_distances(
                    distance_op,
                    panel,
                    offset_pointer(B.packed, 0),
                    stride - TRAILER,
                    ids,
                    count,
                    approx_distances,
                )
                if distance_op == L2_EXPANDED or code == HAVERSINE:
                    _compute_refined_roots(
                        A, first, n_valid, panel, B, column, count, approx_distances, margins
                    )
                elif distance_op == L2_UNEXPANDED:
                    for offset in range(0, count * width, lanes):
                        store_vector(
                            approx_distances,
                            offset,
                            sqrt_lanes(load_vector(approx_distances, offset)),
                        )
                if code == HAVERSINE:
                    for offset in range(0, count * width, lanes):
                        store_vector(
                            approx_distances,
                            offset,
                            chord_to_arc(load_vector(approx_distances, offset)),
                        )
                elif code == MINKOWSKI:
                    strip = offset_pointer(B.packed, column * stride)
                    compute_minkowski_tile(
                        A.rows.p, panel, strip, stride - TRAILER, count, approx_distances
                    )
                _accumulate_tile(
                    approx_distances,
                    offset_pointer(B.accumulator.labels, 0),
                    column,
                    count,
                    cluster_offsets,
                    A.accumulator,
                    first,
                )
                if wavefront.symmetric and column_block != block:
                    gather_panel(approx_distances, width, identity_ids, transposed)
                    _accumulate_tile(
                        transposed,
                        offset_pointer(A.accumulator.labels, 0),
                        first,
                        n_valid,
                        cluster_offsets,
                        B.accumulator,
                        column,
                    )


def accumulate_cluster_distances(
    X: Points,
    accumulator: SilhouetteAccumulator,
    Y: Points,
    labels: np.ndarray,
    offsets: np.ndarray,
) -> None:
    packing = Y.packing
    symmetric = X is Y
    scale = Y.scale
    column_accumulator = accumulator if symmetric else accumulator._replace(labels=labels)
    operands = (
        DistanceOperand(get_row_view(X, scale), X.packed, accumulator),
        DistanceOperand(get_row_view(Y, scale), Y.packed, column_accumulator),
    )
    margins = *compute_refinement_margins(packing, Y.n_features), packing.packing_scale / scale
    ns_per_pair = (0.3 + estimate_pair_ns(Y.n_features)) * packing.dtype.itemsize / 4
    ns_per_pair *= {HAVERSINE: 2, MINKOWSKI: 30}.get(Y.metric.code, 1)
    # The block size must not depend on the thread count. Smaller blocks give each wavefront more
    # parallelism.
    block_size = PANEL * max(
        4, min(Y.n_samples // (48 * PANEL), int(math.sqrt(4e6 / ns_per_pair)) // PANEL)
    )
    shape = (block_size, block_size) if symmetric else (4 * PANEL, 16 * block_size)

    workspace_size = PANEL * (2 * PANEL + X.packed.shape[1] + 1)
    for wavefront in iter_wavefronts(X.n_samples, Y.n_samples, shape, symmetric):
        parallel_for = ParallelFor(wavefront.stop - wavefront.first, math.prod(shape) * ns_per_pair)
        scratch = parallel_for.allocate_scratch(workspace_size, packing.dtype)
        scratch.fill(0)  # padding lanes are summed too; uninitialized values could be slow
        parallel_for.run_kernel(
            _accumulate_wavefront,
            *operands,
            offsets,
            packing.distance_op,
            margins,
            wavefront,
            scratch,
        )


@jit_kernel
def _reduce_distances_by_cluster(
    work_range: WorkRange,
    distances: np.ndarray,
    labels: np.ndarray,
    order: np.ndarray,
    offsets: np.ndarray,
    coefficients: np.ndarray,
    out: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    columns = offset_pointer(order, 0)
    cluster_offsets = offset_pointer(offsets, 0)
    k = offsets.size - 1
    for i in range(work_range.start, work_range.stop):
        row = offset_pointer(distances, i * distances.shape[1])
        min_value = np.inf
        for c in range(k):
            slope = offset_pointer(coefficients, c)[0]
            even = 0.0
            odd = 0.0
            last = cluster_offsets[c + 1] - 1
            for j in range(cluster_offsets[c], last, 2):
                even += row[columns[j]] * slope
                odd += row[columns[j + 1]] * slope
            if (last - cluster_offsets[c]) & 1 == 0:
                even += row[columns[last]] * slope
            value = even + odd + offset_pointer(coefficients, k + c)[0]
            if c == labels[i]:
                out[0, i] = value
            elif value < min_value:
                min_value = value
        out[1, i] = min_value


def reduce_distances_by_cluster(
    distances: np.ndarray,
    labels: np.ndarray,
    order: np.ndarray,
    offsets: np.ndarray,
    affine_coefficients: np.ndarray,
) -> np.ndarray:
    out = np.empty((2, len(labels)))
    parallel_for = ParallelFor(len(labels), 0.5 * len(order) + len(offsets))
    parallel_for.run_kernel(
        _reduce_distances_by_cluster,
        make_read_only(distances),
        labels,
        order,
        offsets,
        affine_coefficients,
        out,
    )
    return out
