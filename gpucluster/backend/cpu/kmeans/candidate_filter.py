"""The k-means++ filter for dense rows: finds the rows whose cost each candidate may reduce.

When there are many seeds, the rows are first partitioned by their nearest pivot. A panel is then
compared only with the candidates near its pivot.
"""

from typing import NamedTuple

import numpy as np

from ...jit.decorators import jit_inline, jit_inline_pruned
from ...jit.simd import (
    allocate_on_stack,
    append_lane_indices,
    cast_pointer,
    load8_masked,
    load_vector,
    movemask,
    offset_pointer,
    reduce_max,
    splat_scalar,
    sqrt_lanes,
    store_vector,
)
from ...jit.vector import LANES, Pointer, maximum
from ...points import Points
from ..distance.bounds import ROUND_UP
from ..distance.center_pruning import PackedTargets, compute_filter_threshold, make_packed_targets
from ..distance.pack import get_panels
from ..distance.tile import (
    ERROR,
    NORM,
    PANEL,
    TILE_ROWS,
    TRAILER,
    compute_panel_distances,
    gather_panel,
)

_CANDIDATES_PER_CHUNK = 64  # candidates whose distances are read while in the L1 cache
_ROWS_PER_PIVOT = 96
_MIN_ROWS_FOR_PARTITION = 8192


class PivotPartition(NamedTuple):
    """Rows grouped by nearest pivot, with each group padded to full panels."""

    rows: np.ndarray
    pivot_distances: np.ndarray  # row to pivot, in packed units; -1 for padding
    pivots: np.ndarray  # the row index of each panel's pivot


class CandidateMasks(NamedTuple):
    targets: PackedTargets  # its panels are in partition order
    partition: PivotPartition | None  # if None, the partition code is not compiled
    bitmasks: np.ndarray  # (pool_size, panels): a bit per row whose cost the candidate may reduce
    panel_count: int
    rdist_to_packed_scale: float


def _partition_by_pivot(X: Points) -> tuple[PackedTargets, PivotPartition]:
    pivots = np.arange(0, X.n_samples, _ROWS_PER_PIVOT, dtype=np.int32)
    centers = X.take_rows(pivots)
    labels = X.backend.distance.compute_argmin(X, centers)
    rdists = X.backend.distance.compute_assigned_rdists(X, centers, labels)
    order = np.lexsort((rdists, labels))
    sizes = np.bincount(labels, minlength=len(pivots))
    padding = -sizes % PANEL
    positions = np.arange(X.n_samples) + np.repeat(np.cumsum(padding) - padding, sizes)
    rows = np.repeat(pivots, sizes + padding)
    pivots = np.concatenate([rows[::PANEL], np.zeros(TILE_ROWS, np.int32)])
    pivot_distances = np.full(len(rows), -1, np.float32)
    with np.errstate(over="ignore"):
        distances = (np.sqrt(rdists) if X.metric.has_squared_rdist else rdists) * (
            X.packing.packing_scale / X.scale
        )
        rows[positions] = order
        pivot_distances[positions] = distances[order]
    targets = make_packed_targets(X, False)._replace(panels=get_panels(X.take_rows(rows)))
    return targets, PivotPartition(rows, pivot_distances, pivots)


def allocate_candidate_masks(X: Points, pool_size: int, total_candidates: int) -> CandidateMasks:
    """Allocate masks for rounds of `pool_size` candidates, with `total_candidates` overall."""
    if pool_size >= 2 * PANEL and _MIN_ROWS_FOR_PARTITION <= X.n_samples <= 4 * total_candidates:
        targets, partition = X.get_cached(_partition_by_pivot)
    else:
        targets = make_packed_targets(X, True)
        partition = None
    panel_count = len(targets.panels) // (PANEL * X.packed.shape[1])
    bitmasks = np.zeros((pool_size, panel_count + -panel_count % LANES), np.uint32)
    return CandidateMasks(
        targets, partition, bitmasks, panel_count, X.packing.packing_scale / X.scale
    )


def get_filter_workspace_size(masks: CandidateMasks) -> int:
    """Return the number of float32 words that `filter_panels` needs."""
    capacity = len(masks.bitmasks) + 2 * PANEL
    return PANEL * _CANDIDATES_PER_CHUNK + capacity * (
        2 + TILE_ROWS + masks.targets.packed.shape[1] * (masks.partition is not None)
    )


@jit_inline
def _select_nearby_candidates(
    targets: PackedTargets,
    pivot: int,
    radius: float,
    pivot_to_pool: Pointer,
    pool_size: int,
    slots: Pointer,
) -> int:
    """Write the pool slots of the candidates within `radius` of row `pivot`. Return their count.

    `pivot_to_pool` holds the approximate distances from the pivot to the candidates' panels.
    """
    trailer = offset_pointer(targets.packed, (pivot + 1) * targets.packed.shape[1] - TRAILER)
    norm = splat_scalar(trailer[NORM])
    error = splat_scalar(trailer[ERROR])
    threshold = compute_filter_threshold(
        splat_scalar(radius), norm, error, targets.has_squared_rdist, targets.error_bounds
    )
    count = 0
    for first in range(0, pool_size, LANES):
        near_mask = movemask(
            load_vector(pivot_to_pool, (first & -PANEL) * TILE_ROWS + (first & LANES)) <= threshold
        )
        n_valid = pool_size - first if pool_size - first < LANES else LANES
        count = append_lane_indices(slots, count, first, near_mask & ((1 << n_valid) - 1))
    return count


@jit_inline_pruned
def get_row_index(partition: PivotPartition | None, position: int) -> int:
    """Return the index of the row at `position` in panel order."""
    if partition is None:
        return position
    return int(np.int64(offset_pointer(partition.rows, position)[0]))


@jit_inline_pruned
def filter_panels(
    masks: CandidateMasks,
    partition: PivotPartition | None,
    costs: np.ndarray,
    candidates: Pointer,
    approx_distances: Pointer,
    start: int,
    stop: int,
) -> None:
    """Set the bitmasks of panels `start:stop`. `candidates` is padded with `PANEL` valid rows."""
    targets = masks.targets
    pool_size, pitch = masks.bitmasks.shape
    n, stride = targets.packed.shape
    n_words = stride - TRAILER
    capacity = (pool_size + 2 * PANEL) & -PANEL
    slots = cast_pointer(offset_pointer(approx_distances, PANEL * _CANDIDATES_PER_CHUNK), np.int32)
    pivot_to_pool = offset_pointer(approx_distances, PANEL * _CANDIDATES_PER_CHUNK + 2 * capacity)
    pool_panels = offset_pointer(pivot_to_pool, capacity * TILE_ROWS)
    thresholds = allocate_on_stack(np.float32)
    sorted_costs = allocate_on_stack(np.float64)
    if partition is not None:
        for first in range(0, pool_size, PANEL):
            gather_panel(
                offset_pointer(targets.packed, 0),
                stride,
                offset_pointer(candidates, first),
                offset_pointer(pool_panels, first * stride),
            )
    for p in range(start, stop):
        panel = offset_pointer(targets.panels, p * PANEL * stride)
        panel_costs = offset_pointer(costs, p * PANEL)
        n_remaining = n - p * PANEL
        valid_mask = (1 << (n_remaining if n_remaining < PANEL else PANEL)) - 1
        if partition is not None:
            panel_costs = sorted_costs
            n_remaining = PANEL
            valid_mask = 0
            for lane in range(PANEL):
                panel_costs[lane] = offset_pointer(
                    costs, offset_pointer(partition.rows, p * PANEL)[lane]
                )[0]
        for lane in range(0, PANEL, 8):
            cost = load8_masked(panel_costs, lane, n_remaining - lane) * masks.rdist_to_packed_scale
            store_vector(
                thresholds,
                lane,
                cost * masks.rdist_to_packed_scale if targets.has_squared_rdist else cost,
            )
        radii = splat_scalar(np.float32(0))
        for half in range(0, PANEL, LANES):
            norm = load_vector(panel, (n_words + NORM) * PANEL + half)
            error = load_vector(panel, (n_words + ERROR) * PANEL + half)
            distance = (
                sqrt_lanes(load_vector(thresholds, half))
                if targets.has_squared_rdist
                else load_vector(thresholds, half)
            )
            store_vector(
                thresholds,
                half,
                compute_filter_threshold(
                    distance, norm, error, targets.has_squared_rdist, targets.error_bounds
                ),
            )
            if partition is not None:
                pivot_distances = load_vector(partition.pivot_distances, p * PANEL + half)
                radii = maximum(distance + pivot_distances, radii)
                valid_mask = valid_mask | movemask(pivot_distances > -1.0) << half

        ids = candidates
        n_candidates = pool_size
        if partition is not None:
            tile_row = (p - start) % TILE_ROWS
            ids = offset_pointer(slots, capacity)
            for first in range(0, 0 if tile_row else pool_size, PANEL):
                operands = (
                    offset_pointer(pool_panels, first * stride),
                    offset_pointer(targets.packed, 0),
                )
                out = offset_pointer(pivot_to_pool, first * TILE_ROWS)
                count = np.int64(TILE_ROWS)
                compute_panel_distances(
                    targets.distance_op,
                    operands[0],
                    operands[1],
                    n_words,
                    offset_pointer(partition.pivots, p),
                    count,
                    out,
                )
            pivot = np.int64(offset_pointer(partition.pivots, p)[0])
            radius = reduce_max(radii) * ROUND_UP * ROUND_UP
            n_candidates = _select_nearby_candidates(
                targets,
                pivot,
                radius,
                offset_pointer(pivot_to_pool, tile_row * PANEL),
                pool_size,
                slots,
            )
            for i in range(n_candidates + TILE_ROWS):
                ids[i] = candidates[slots[i] if i < n_candidates else 0]

        low = load_vector(thresholds, 0)
        high = load_vector(thresholds, LANES)
        for first in range(0, n_candidates, _CANDIDATES_PER_CHUNK):
            size = (
                n_candidates - first
                if n_candidates - first < _CANDIDATES_PER_CHUNK
                else _CANDIDATES_PER_CHUNK
            )
            compute_panel_distances(
                targets.distance_op,
                panel,
                offset_pointer(targets.packed, 0),
                n_words,
                offset_pointer(ids, first),
                size,
                approx_distances,
            )
            for i in range(size):
                closer_mask = movemask(load_vector(approx_distances, i * PANEL) <= low)
                closer_mask |= (
                    movemask(load_vector(approx_distances, i * PANEL + LANES) <= high) << LANES
                )
                if closer_mask:  # rare once there are many seeds
                    slot = slots[first + i] if partition is not None else first + i
                    offset_pointer(masks.bitmasks, slot * pitch)[p] = closer_mask & valid_mask
