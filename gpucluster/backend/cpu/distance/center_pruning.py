"""Center pruning for Lloyd steps: center-to-center distances exclude distant centers."""

from typing import NamedTuple

import numpy as np

from ...jit.decorators import jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel, get_thread_scratch
from ...jit.simd import (
    allocate_on_stack,
    append_lane_indices,
    count_bits,
    gather_vector,
    load_vector,
    movemask,
    offset_pointer,
    reduce_max,
    select_lanes,
    splat_scalar,
    store_vector,
)
from ...jit.threads import ParallelFor
from ...jit.vector import LANES, Pointer, Vec, maximum
from ...packing import ErrorBounds
from ...points import Points
from ...protocols.distance import HamerlyBounds
from .bounds import (
    NEIGHBOR_RADIUS,
    NEIGHBOR_SHIFT,
    ROUND_DOWN,
    bound_approx_distance,
    bound_packing_error,
)
from .pack import get_error_bounds, get_panels
from .tile import (
    ERROR,
    NORM,
    PANEL,
    TILE_ROWS,
    TRAILER,
    compute_panel_distances,
    estimate_pair_ns,
    fill_index_range,
)

_RADIUS_FACTOR = np.float32(2.1)  # 2 is enough; more tightens the next step's lower bound
_EMPTY_PANELS = np.empty(0, np.float32)


class PackedTargets(NamedTuple):
    """The packed centers, in a form that kernels accept."""

    packed: np.ndarray
    panels: np.ndarray  # `packed` in panel layout; empty unless centers are compared pairwise
    distance_op: int
    has_squared_rdist: bool
    error_bounds: ErrorBounds


def make_packed_targets(Y: Points, with_panels: bool) -> PackedTargets:
    panels = get_panels(Y) if with_panels else _EMPTY_PANELS
    return PackedTargets(
        Y.packed, panels, Y.packing.distance_op, Y.metric.has_squared_rdist, get_error_bounds(Y)
    )


@jit_inline
def compute_filter_threshold(
    distance: Vec, norm: Vec, error: Vec, is_squared: bool, error_bounds: ErrorBounds
) -> Vec:
    """Bound the approximate distance from a packed row to any row within true `distance`."""
    distance += error
    distance += bound_packing_error(norm, distance, np.float32(np.inf), error_bounds)
    return bound_approx_distance(distance, norm, is_squared, error_bounds)


@jit_inline
def select_candidate_centers(
    targets: PackedTargets,
    bounds: HamerlyBounds,
    rows: Pointer,
    active_labels: Pointer,
    position: int,
    center_distances: Pointer,
    masks: Pointer,
    ids: Pointer,
    pruned_bounds: Pointer,
) -> tuple[int, int]:
    """Write to `ids` the centers that may be nearest to a row of a panel grouped by label.

    `active_labels` lists the labels in ascending order, and `position` is the index of the last one
    used. `center_distances` caches the approximate distances from the current `TILE_ROWS` labels to
    all centers. `pruned_bounds` receives each row's lower bound on the distance to the pruned
    centers. Returns the number of candidates and the new `position`.
    """
    k, stride = targets.packed.shape
    n_words = stride - TRAILER
    panel_count = (k + PANEL - 1) // PANEL
    labels0 = gather_vector(bounds.labels, rows)
    labels1 = gather_vector(bounds.labels, offset_pointer(rows, LANES))
    upper0 = gather_vector(bounds.upper, rows)
    upper1 = gather_vector(bounds.upper, offset_pointer(rows, LANES))
    radius0 = upper0
    radius1 = upper1
    lane = 0
    while lane < PANEL:
        label = offset_pointer(bounds.labels, rows[lane])[0]
        has_label0 = labels0 == label
        has_label1 = labels1 == label
        radius = (
            reduce_max(
                maximum(
                    select_lanes(has_label0, upper0, 0.0), select_lanes(has_label1, upper1, 0.0)
                )
            )
            * _RADIUS_FACTOR
        )
        radius0 = select_lanes(has_label0, radius, radius0)
        radius1 = select_lanes(has_label1, radius, radius1)
        if position < 0 or active_labels[position] != label:
            position += 1
            if position % TILE_ROWS == 0:
                for p in range(panel_count):
                    panel = offset_pointer(targets.panels, p * PANEL * stride)
                    label_ids = offset_pointer(active_labels, position)
                    out = offset_pointer(center_distances, p * PANEL * TILE_ROWS)
                    size = np.int64(TILE_ROWS)
                    compute_panel_distances(
                        targets.distance_op,
                        panel,
                        offset_pointer(targets.packed, 0),
                        n_words,
                        label_ids,
                        size,
                        out,
                    )
        trailer = offset_pointer(targets.packed, label * stride + n_words)
        norm = splat_scalar(trailer[NORM])
        error = splat_scalar(trailer[ERROR])
        threshold = compute_filter_threshold(
            splat_scalar(radius), norm, error, targets.has_squared_rdist, targets.error_bounds
        )
        for p in range(panel_count):
            panel_distances = offset_pointer(
                center_distances, (p * TILE_ROWS + position % TILE_ROWS) * PANEL
            )
            candidate_mask = (
                movemask(load_vector(panel_distances, 0) <= threshold)
                | movemask(load_vector(panel_distances, LANES) <= threshold) << LANES
            )
            masks[p] = candidate_mask | masks[p] if lane else candidate_mask
        lane += count_bits(movemask(has_label0)) + count_bits(movemask(has_label1))
    store_vector(pruned_bounds, 0, (radius0 - upper0) * ROUND_DOWN)
    store_vector(pruned_bounds, LANES, (radius1 - upper1) * ROUND_DOWN)
    count = 0
    for p in range(panel_count):
        if masks[p]:
            count = append_lane_indices(ids, count, p * PANEL, masks[p])
            count = append_lane_indices(ids, count, p * PANEL + LANES, masks[p] >> LANES)
    while ids[count - 1] >= k:
        count -= 1
    for i in range(TILE_ROWS):
        ids[count + i] = ids[0]
    return count, position


@jit_kernel
def _compute_neighbor_shifts(
    work_range: WorkRange,
    targets: PackedTargets,
    bounds: HamerlyBounds,
    shifts: np.ndarray,
    float_scratch: np.ndarray,
) -> None:
    """Fill the `NEIGHBOR_RADIUS` and `NEIGHBOR_SHIFT` rows of `shifts` for a range of centers."""
    if dispatch_parallel(work_range):
        return
    k, stride = targets.packed.shape
    n = bounds.labels.size
    n_words = stride - TRAILER
    table_size = shifts.shape[1]
    radii = offset_pointer(shifts, NEIGHBOR_RADIUS * table_size)
    neighbor_shifts = offset_pointer(shifts, NEIGHBOR_SHIFT * table_size)
    # Any radius is correct. An effective one just includes a typical row's second nearest center.
    for i in range(0, n, n // (16 * k) | 1):
        c = offset_pointer(bounds.labels, i)[0]
        upper = offset_pointer(bounds.upper, i)[0]
        lower = offset_pointer(bounds.lower, i)[0]
        if work_range.start <= c < work_range.stop:
            radii[c] += upper + (upper if upper > lower else lower)
            neighbor_shifts[c] += 1
    approx_distances = get_thread_scratch(float_scratch, work_range)
    ids = allocate_on_stack(np.int32)
    panel_ids = allocate_on_stack(np.int32)
    for first in range(work_range.start, work_range.stop, PANEL):
        panel = offset_pointer(targets.panels, first * stride)
        fill_index_range(panel_ids, first, k)
        for half in range(0, PANEL, LANES):
            radius = (
                load_vector(radii, first + half)
                / maximum(load_vector(neighbor_shifts, first + half), 1.0)
                * 1.3
            )
            store_vector(radii, first + half, radius)
            store_vector(neighbor_shifts, first + half, splat_scalar(np.float32(0)))
        for start in range(0, k, PANEL):
            fill_index_range(ids, start, k)
            count = k - start if k - start < PANEL else PANEL
            compute_panel_distances(
                targets.distance_op,
                panel,
                offset_pointer(targets.packed, 0),
                n_words,
                ids,
                count,
                approx_distances,
            )
            for half in range(0, PANEL, LANES):
                norm = load_vector(panel, (n_words + NORM) * PANEL + half)
                error = load_vector(panel, (n_words + ERROR) * PANEL + half)
                radius = load_vector(radii, first + half)
                max_shift = load_vector(neighbor_shifts, first + half)
                threshold = compute_filter_threshold(
                    radius, norm, error, targets.has_squared_rdist, targets.error_bounds
                )
                for i in range(count):
                    is_neighbor = load_vector(approx_distances, i * PANEL + half) <= threshold
                    is_neighbor = is_neighbor & (load_vector(panel_ids, half) != start + i)
                    max_shift = select_lanes(
                        is_neighbor,
                        maximum(max_shift, offset_pointer(shifts, start + i)[0]),
                        max_shift,
                    )
                store_vector(neighbor_shifts, first + half, max_shift)


def compute_neighbor_shifts(
    targets: PackedTargets, bounds: HamerlyBounds, shifts: np.ndarray
) -> None:
    k, stride = targets.packed.shape
    parallel_for = ParallelFor(
        k, k * estimate_pair_ns(stride), chunks_per_thread=1, alignment=PANEL
    )
    scratch = parallel_for.allocate_scratch(PANEL * PANEL, np.float32)
    parallel_for.run_kernel(_compute_neighbor_shifts, targets, bounds, shifts, scratch)
