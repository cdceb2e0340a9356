"""Nearest center of each dense row: the argmin reduction over distance tiles.

Three optimizations save work without changing the result. Hamerly bounds skip rows (bounds.py). A
panel of rows of one cluster is compared only with the centers near that cluster's center
(center_pruning.py). An approximate pass decides most rows, and only near ties are refined in
float64.
"""

from typing import Any

import numpy as np

from ...jit.decorators import jit_function, jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel, get_thread_scratch
from ...jit.simd import (
    align_pointer,
    allocate_on_stack,
    find_lowest_bit,
    gather_vector,
    load_vector,
    movemask,
    offset_pointer,
    prefetch_l2,
    select_lanes,
    splat_scalar,
    sqrt_lanes,
    store_vector,
)
from ...jit.threads import ParallelFor
from ...jit.vector import LANES, Pointer, maximum, minimum
from ...packing import CLAMP_LIMIT
from ...points import Points
from ...protocols.distance import HamerlyBounds
from ..primitives.duplicates import find_first_duplicates
from .bounds import (
    EMPTY_SHIFTS,
    ROUND_DOWN,
    ROUND_UP,
    bound_approx_distance,
    bound_packing_error,
    compute_center_shifts,
    find_strided_max,
    group_by_label,
    select_active_rows,
)
from .center_pruning import (
    PackedTargets,
    compute_neighbor_shifts,
    make_packed_targets,
    select_candidate_centers,
)
from .exact_distance import RowView, compute_exact_rdist, compute_rdist_vectorized, get_row_view
from .pack import (
    PackingSource,
    estimate_pack_ns,
    get_packing_source,
    get_panel_workspace_size,
    pack_panel,
)
from .tile import (
    ERROR,
    NORM,
    PANEL,
    TILE_ROWS,
    TRAILER,
    compute_panel_distances,
    estimate_pair_ns,
    fill_index_range,
    gather_panel,
)

_CENTERS_PER_CHUNK = 64  # centers whose distances are reduced while in the L1 cache
_GROUPING_NS_PER_ROW = 4.0  # estimated cost of grouping by label and center pruning
_MIN_ROWS_FOR_NEIGHBOR_SHIFTS = 2**15
_INFINITY = np.float32(np.inf)
# Per-thread counters: panels, candidate centers evaluated, and whether packing clamped a row.
_N_PANELS, _N_CANDIDATES, _HAS_CLAMPED = range(3)
_EMPTY_BOUNDS = np.empty(0, np.float32)
_EMPTY_ROWS = np.empty((0, 0), np.float32)


@jit_function
def _refine_ties(
    X: RowView,
    Y: RowView,
    rows: Pointer,
    tie_mask: int,
    approx_distances: Pointer,
    thresholds: Pointer,
    ids: Pointer,
    n_candidates: int,
    best_ids: Pointer,
) -> None:
    """Resolve the lanes in `tie_mask` in float64, among the centers within `thresholds`."""
    best_rdists = allocate_on_stack(np.float64)
    best_exact_rdists = allocate_on_stack(np.float64)
    margin = (X.values.shape[1] + 8) * 2.0**-51
    low = load_vector(thresholds, 0)
    high = load_vector(thresholds, LANES)
    seen_mask = 0
    for i in range(n_candidates):
        approx_distance = offset_pointer(approx_distances, i * PANEL)
        candidate_mask = tie_mask & (
            movemask(load_vector(approx_distance, 0) <= low)
            | movemask(load_vector(approx_distance, LANES) <= high) << LANES
        )
        while candidate_mask:
            lane = find_lowest_bit(candidate_mask)
            candidate_mask &= candidate_mask - 1
            row = np.int64(rows[lane])
            center = np.int64(ids[i])
            rdist = compute_rdist_vectorized(X, row, Y, center)
            exact_rdist = -1.0
            if seen_mask >> lane & 1 and rdist >= best_rdists[lane] * (1 - margin):
                if rdist > best_rdists[lane] * (1 + margin):
                    continue
                if best_exact_rdists[lane] < 0:
                    best_exact_rdists[lane] = compute_exact_rdist(
                        X, row, Y, np.int64(best_ids[lane])
                    )
                exact_rdist = compute_exact_rdist(X, row, Y, center)
                if exact_rdist >= best_exact_rdists[lane]:
                    continue
            seen_mask |= 1 << lane
            best_rdists[lane] = rdist
            best_exact_rdists[lane] = exact_rdist
            best_ids[lane] = center


@jit_inline
def _assign_panel(
    X: RowView,
    Y: RowView,
    targets: PackedTargets,
    errors: Pointer,
    rows: Pointer,
    n_valid: int,
    panel: Pointer,
    ids: Pointer,
    n_candidates: int,
    approx_distances: Pointer,
    best_ids: Pointer,
    new_upper: Pointer,
    new_lower: Pointer,
) -> None:
    """Write each row's nearest center among `ids[:n_candidates]` to `best_ids`.

    `new_upper` receives an upper bound on its distance, and `new_lower` is reduced to a lower bound
    on the distances to the other candidates. `errors[:k]` holds the centers' packing errors,
    `errors[-2]` their maximum, and `errors[-1]` the maximum center norm.
    """
    n_words = targets.packed.shape[1] - TRAILER
    error_bounds = targets.error_bounds
    thresholds = allocate_on_stack(np.float32)
    max_error = errors[-2]
    max_norm = errors[-1]
    best0 = best1 = second0 = second1 = splat_scalar(_INFINITY)
    index0 = index1 = load_vector(ids, 0)
    for start in range(0, n_candidates, _CENTERS_PER_CHUNK):
        size = (
            n_candidates - start
            if n_candidates - start < _CENTERS_PER_CHUNK
            else _CENTERS_PER_CHUNK
        )
        out = offset_pointer(approx_distances, start * PANEL)
        compute_panel_distances(
            targets.distance_op,
            panel,
            offset_pointer(targets.packed, 0),
            n_words,
            offset_pointer(ids, start),
            size,
            out,
        )
        for i in range(start, start + size):
            distance0 = load_vector(approx_distances, i * PANEL)
            distance1 = load_vector(approx_distances, i * PANEL + LANES)
            index0 = select_lanes(distance0 < best0, ids[i], index0)
            index1 = select_lanes(distance1 < best1, ids[i], index1)
            second0 = minimum(maximum(distance0, best0), second0)
            second1 = minimum(maximum(distance1, best1), second1)
            best0 = minimum(distance0, best0)
            best1 = minimum(distance1, best1)

    tie_mask = 0
    inverse_factor = np.float32(1) / error_bounds.relative_factor
    for half in range(0, PANEL, LANES):
        best, second = (best1, second1) if half else (best0, second0)
        store_vector(best_ids, half, index1 if half else index0)
        norm = load_vector(panel, (n_words + NORM) * PANEL + half)
        error = load_vector(panel, (n_words + ERROR) * PANEL + half)
        norm_term = norm * norm * error_bounds.norm_term
        packed_distance = (best + norm_term) * error_bounds.relative_factor
        lower_bound = maximum(second - norm_term, 0.0) * inverse_factor
        if targets.has_squared_rdist:
            packed_distance = sqrt_lanes(maximum(packed_distance, 0.0))
            lower_bound = sqrt_lanes(lower_bound)
        lower_bound = (
            lower_bound * ROUND_DOWN
            - (error + bound_packing_error(norm, lower_bound, max_error, error_bounds)) * ROUND_UP
        )
        best_distance = packed_distance + bound_packing_error(
            norm, packed_distance, max_error, error_bounds
        )
        # Use each best center's own packing error if the maximum is too coarse.
        if max_error == _INFINITY or movemask(lower_bound <= (best_distance + error) * ROUND_UP):
            best_distance = packed_distance + gather_vector(errors, offset_pointer(best_ids, half))
            tie_radius = best_distance + error + error
            if targets.has_squared_rdist:
                # Perturbing a row changes the difference of two squared distances in proportion to
                # the centers' separation, which is small if they are all near the origin.
                tie_radius = minimum(
                    sqrt_lanes(best_distance * best_distance + error * (4 * max_norm)), tie_radius
                )
            tie_radius += bound_packing_error(norm, tie_radius, max_error, error_bounds)
            threshold = bound_approx_distance(
                tie_radius, norm, targets.has_squared_rdist, error_bounds
            )
            lower_bound = select_lanes(second <= threshold, 0.0, lower_bound)
            tie_mask |= movemask(second <= threshold) << half
            store_vector(thresholds, half, threshold)
        store_vector(new_upper, half, (best_distance + error) * ROUND_UP)
        store_vector(
            new_lower,
            half,
            minimum(load_vector(new_lower, half), minimum(lower_bound, CLAMP_LIMIT / 4)),
        )
    tie_mask &= (1 << n_valid) - 1
    if tie_mask:
        _refine_ties(
            X, Y, rows, tie_mask, approx_distances, thresholds, ids, n_candidates, best_ids
        )


@jit_inline
def _prefetch_rows(values: Pointer, stride: int, rows: Pointer) -> None:
    for word in range(0, stride + 15, 16):
        line = offset_pointer(values, word if word < stride else stride - 1)
        for lane in range(PANEL):
            prefetch_l2(line, rows[lane] * stride)


@jit_kernel
def _assign_rows(
    work_range: WorkRange,
    X: RowView,
    Y: RowView,
    source: PackingSource,
    packed: np.ndarray,
    targets: PackedTargets,
    bounds: HamerlyBounds,
    shifts: np.ndarray,
    is_grouped: bool,
    counters: np.ndarray,
    float_scratch: np.ndarray,
    int_scratch: np.ndarray,
) -> None:
    """Assign labels, and update the bounds unless `bounds.upper` is empty.

    If `packed` is empty, rows are packed from `source`. If `is_grouped`, rows are grouped by label
    so that distant centers can be pruned.
    """
    if dispatch_parallel(work_range):
        return
    k, stride = targets.packed.shape
    capacity = k + 2 * PANEL
    n_active = work_range.stop - work_range.start
    labels = offset_pointer(bounds.labels, 0)
    upper = offset_pointer(bounds.upper, 0)
    lower = offset_pointer(bounds.lower, 0)
    approx_distances = get_thread_scratch(float_scratch, work_range)
    ids = get_thread_scratch(int_scratch, work_range)
    center_distances = offset_pointer(approx_distances, PANEL * (k + TILE_ROWS))
    errors = offset_pointer(center_distances, TILE_ROWS * (k + PANEL) + 2)
    panel = align_pointer(offset_pointer(errors, k), np.float32)
    active_labels = offset_pointer(ids, capacity)
    masks = offset_pointer(ids, 2 * capacity)
    active = offset_pointer(ids, 3 * capacity)
    new_upper = allocate_on_stack(np.float32)
    new_lower = allocate_on_stack(np.float32)
    best_ids = allocate_on_stack(np.int32)
    thread_counters = offset_pointer(counters, work_range.thread_id * counters.shape[1])
    has_bounds = bounds.upper.size > 0
    if has_bounds:
        n_active = select_active_rows(bounds, shifts, work_range.start, work_range.stop, active)
    if n_active == 0:
        return

    trailers = offset_pointer(targets.packed, stride - TRAILER)
    for i in range(capacity):
        ids[i] = i if i < k else 0
        active_labels[i] = 0
    for i in range(k):
        errors[i] = trailers[i * stride + ERROR]
    errors[-2] = find_strided_max(errors, k, 1)
    errors[-1] = (
        find_strided_max(offset_pointer(trailers, NORM), k, stride) + errors[-2]
    ) * targets.error_bounds.relative_factor
    if is_grouped:
        unsorted = active
        active = offset_pointer(active, n_active)
        n_labels = 0
        group_by_label(unsorted, n_active, labels, k, masks, active)
        for c in range(k):
            active_labels[n_labels] = c
            n_labels += masks[c] > (masks[c - 1] if c else 0)
    for i in range(n_active, n_active + 2 * PANEL if has_bounds else 0):
        active[i] = active[n_active - 1]

    n_candidates = k
    position = np.int64(-1)
    total_candidates = 0
    for first in range(0, n_active, PANEL):
        rows = offset_pointer(active, first)
        n_valid = n_active - first if n_active - first < PANEL else PANEL
        if packed.size:
            gather_panel(offset_pointer(packed, 0), stride, rows, panel)
            _prefetch_rows(offset_pointer(packed, 0), stride, offset_pointer(rows, PANEL))
        else:
            if not has_bounds:
                rows = active
                fill_index_range(rows, work_range.start + first, work_range.stop)
            elif rows[2 * PANEL - 1] - rows[0] != 2 * PANEL - 1:
                _prefetch_rows(
                    offset_pointer(source.values, 0),
                    source.values.shape[1],
                    offset_pointer(rows, PANEL),
                )
            pack_panel(source, rows, panel)
            error = offset_pointer(panel, (stride - TRAILER + ERROR) * PANEL)
            if movemask(maximum(load_vector(error, 0), load_vector(error, LANES)) == _INFINITY):
                thread_counters[_HAS_CLAMPED] = 1
        store_vector(new_lower, 0, splat_scalar(_INFINITY))
        store_vector(new_lower, LANES, splat_scalar(_INFINITY))
        if is_grouped:
            n_candidates, position = select_candidate_centers(
                targets,
                bounds,
                rows,
                active_labels,
                position,
                center_distances,
                masks,
                ids,
                new_lower,
            )
            total_candidates += n_candidates
        _assign_panel(
            X,
            Y,
            targets,
            errors,
            rows,
            n_valid,
            panel,
            ids,
            n_candidates,
            approx_distances,
            best_ids,
            new_upper,
            new_lower,
        )
        if n_valid == PANEL and not is_grouped and rows[PANEL - 1] - rows[0] == PANEL - 1:
            for half in range(0, PANEL, LANES):
                store_vector(labels, rows[half], load_vector(best_ids, half))
                if has_bounds:
                    store_vector(upper, rows[half], load_vector(new_upper, half))
                    store_vector(lower, rows[half], load_vector(new_lower, half))
        else:
            for lane in range(n_valid):
                labels[rows[lane]] = best_ids[lane]
                if has_bounds:
                    upper[rows[lane]] = new_upper[lane]
                    lower[rows[lane]] = new_lower[lane]
    thread_counters[_N_PANELS] += (n_active + PANEL - 1) // PANEL
    thread_counters[_N_CANDIDATES] += total_candidates


def estimate_row_ns(X: Points, n_targets: int) -> float:
    """Estimate the nanoseconds to compare one row with `n_targets` rows."""
    if X.packing.absolute_error == np.inf:
        return 20.0 * n_targets * X.n_features
    return 3 + 0.1 * X.n_features + n_targets * estimate_pair_ns(X.n_features)


class _AssignmentPass:
    """The work partition and scratch memory for assigning the rows of `X` to `k` centers."""

    def __init__(self, X: Points, k: int, keeps_bounds: bool) -> None:
        self.ns_per_center = estimate_pair_ns(get_packing_source(X).n_words + TRAILER)
        self.can_group = X.n_samples >= 4 * k and k * self.ns_per_center > 2 * _GROUPING_NS_PER_ROW
        # Steps until grouping is retried, after a step in which it cost more than it saved.
        self.grouping_backoff = 0
        if keeps_bounds:
            # Each chunk compares its clusters' centers with all centers, which needs many rows per
            # cluster to amortize.
            chunks_per_thread = max(1, min(8, X.n_samples // (512 * k))) if self.can_group else 8
            max_chunk_size = max(2**15, 256 * k)
            parallel_for = ParallelFor(
                X.n_samples,
                estimate_row_ns(X, k),
                max_chunk_size=max_chunk_size,
                chunks_per_thread=chunks_per_thread,
                alignment=PANEL,
            )
        else:
            ns_per_row = estimate_row_ns(X, k) + estimate_pack_ns(X.n_features)
            parallel_for = ParallelFor(X.n_samples, ns_per_row, alignment=PANEL)
        workspace_size = get_panel_workspace_size(get_packing_source(X))
        n_floats = (PANEL + TILE_ROWS + 1) * (k + PANEL) + workspace_size
        n_integers = 3 * (k + 4 * PANEL) + 2 * keeps_bounds * parallel_for.chunk_size
        self.parallel_for = parallel_for
        self.counters = np.zeros((parallel_for.n_threads, 3), np.int64)
        float_scratch = parallel_for.allocate_scratch(n_floats, np.float32)
        integer_scratch = parallel_for.allocate_scratch(n_integers, np.int32)
        self.scratch = self.counters, float_scratch, integer_scratch

    def assign_rows(
        self, X: Points, Y: Points, scale: float, packed: np.ndarray, *kernel_args: Any
    ) -> None:
        """`kernel_args` is `(targets, bounds, shifts, is_grouped)` of `_assign_rows`."""
        operands = get_row_view(X, scale), get_row_view(Y, scale), get_packing_source(X), packed
        self.parallel_for.run_kernel(_assign_rows, *operands, *kernel_args, *self.scratch)


def compute_argmin(X: Points, Y: Points) -> np.ndarray:
    # Remove duplicate targets: each duplicate of a row's nearest target is a tie to refine.
    if X.n_samples >= max(_MIN_ROWS_FOR_NEIGHBOR_SHIFTS, 8 * Y.n_samples):
        is_first = find_first_duplicates(Y.matrix) == np.arange(Y.n_samples)
        unique_indices = np.flatnonzero(is_first).astype(np.int32)
        if len(unique_indices) < Y.n_samples:
            unique_targets = Y.wrap_operand(Y.matrix.take(unique_indices, axis=0))
            return unique_indices.take(compute_argmin(X, unique_targets))
    bounds = HamerlyBounds(np.empty(X.n_samples, np.int32), _EMPTY_BOUNDS, _EMPTY_BOUNDS)
    # The argmin of float32 rows does not depend on the scale, and packing clamps NaN and infinity.
    # The magnitude range is therefore needed only to distinguish those from a clamped outlier.
    skips_range_scan = get_packing_source(X).uses_float32 and Y.dtype == np.float32
    scale = 1.0 if skips_range_scan else X.scale
    assignment = _AssignmentPass(X, Y.n_samples, keeps_bounds=False)
    targets = make_packed_targets(Y, False)
    assignment.assign_rows(X, Y, scale, _EMPTY_ROWS, targets, bounds, EMPTY_SHIFTS, False)
    if skips_range_scan and assignment.counters[:, _HAS_CLAMPED].any():
        X.check_finite()
    return bounds.labels


def _make_bounded_pass(
    owner: Points, n_samples: int, n_clusters: int, block: Points
) -> _AssignmentPass:
    """Streamed blocks of `owner` with the same `n_samples` share one cached pass."""
    return _AssignmentPass(block, n_clusters, keeps_bounds=True)


def update_labels_and_bounds(
    X: Points, Y: Points, previous: Points | None, bounds: HamerlyBounds
) -> None:
    k = Y.n_samples
    assignment = (X.parent or X).get_cached(_make_bounded_pass, X.n_samples, k, block=X)
    assignment.grouping_backoff -= 1
    is_grouped = previous is not None and assignment.can_group and assignment.grouping_backoff < 0
    min_rows = max(32 * k, _MIN_ROWS_FOR_NEIGHBOR_SHIFTS)
    uses_neighbor_shifts = previous is not None and X.n_samples >= min_rows
    targets = make_packed_targets(Y, is_grouped or uses_neighbor_shifts)
    shifts = compute_center_shifts(X, Y, previous, 1 + 2 * uses_neighbor_shifts)
    if uses_neighbor_shifts:
        compute_neighbor_shifts(targets, bounds, shifts)
    if is_grouped:
        assignment.counters.fill(0)
    assignment.assign_rows(
        X, Y, X.scale, _EMPTY_ROWS if X.parent else X.packed, targets, bounds, shifts, is_grouped
    )
    if is_grouped:
        n_panels, n_candidates, _ = np.add.reduce(assignment.counters).tolist()
        saved_ns = (k * n_panels - n_candidates) * assignment.ns_per_center
        if saved_ns < _GROUPING_NS_PER_ROW * n_panels:
            assignment.grouping_backoff = 8
