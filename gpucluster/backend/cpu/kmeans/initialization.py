"""Rounds of greedy k-means++ (see `KMeansPrimitives.run_kmeans_plusplus_rounds`).

Weighted costs are summed in fixed point, so every device samples and selects the same candidates.
For dense rows, candidate_filter.py first marks the rows whose cost a candidate may reduce, and only
their rdists are computed in float64.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ...jit.decorators import jit_function, jit_kernel, jit_overload
from ...jit.scheduler import WorkRange, dispatch_parallel, get_thread_scratch
from ...jit.simd import (
    bitcast_float64,
    bitcast_int,
    convert_lanes,
    find_lowest_bit,
    load8_masked,
    load_vector,
    movemask,
    offset_pointer,
    reduce_max,
    reduce_sum,
    splat8,
)
from ...jit.threads import ParallelFor
from ...jit.vector import LANES, Pointer, maximum
from ...points import Points
from ...protocols.kmeans import KMeansPlusPlusState
from ..distance.argmin import estimate_row_ns
from ..distance.exact_distance import RowView, compute_rdist_vectorized, get_row_view
from ..distance.sparse import compute_approx_rdists, refine_rdist
from ..distance.sparse_index import (
    InvertedIndex,
    SparseRowView,
    get_inverted_index,
    get_sparse_row_view,
)
from ..distance.tile import PANEL
from .candidate_filter import (
    CandidateMasks,
    allocate_candidate_masks,
    filter_panels,
    get_filter_workspace_size,
    get_row_index,
)

_SAMPLE_PHASE = 1
_FILTER_PHASE = 2
_SELECT_PHASE = 4
_SECTION_ROWS = 64  # rows per entry of `CandidatePool.cumulative_costs`


class CandidatePool(NamedTuple):
    """The candidates of one round."""

    rows: np.ndarray  # int32, padded
    costs: np.ndarray  # the candidates' costs when they were sampled
    fixed_point_scale: np.ndarray  # (1,): converts weighted costs to integers
    cumulative_costs: np.ndarray  # prefix sums of the sections' fixed-point costs
    closer_rows: np.ndarray  # (2, n): rows that the best and the current candidate improve
    closer_costs: np.ndarray


@jit_function
def _sample_candidates(state: KMeansPlusPlusState, draws: Pointer, pool: CandidatePool) -> None:
    """Sample the pool's rows with probability proportional to their weighted cost."""
    n = state.costs.size
    weights = offset_pointer(state.weights, 0)
    costs = offset_pointer(state.costs, 0)
    max_costs = splat8(0.0)
    for i in range(0, n, 8):
        max_costs = maximum(
            load8_masked(weights, i, n - i) * load8_masked(costs, i, n - i), max_costs
        )
    max_cost_bits = bitcast_int(reduce_max(max_costs))
    exponent = 2 * 1023 + 60 - (max_cost_bits >> 52) - ((bitcast_int(np.float64(n)) >> 52) - 1023)
    factor = pool.fixed_point_scale[0] = bitcast_float64(
        (exponent if exponent < 2046 else 2046) << 52
    )
    totals = offset_pointer(pool.cumulative_costs, 0)
    total = 0
    for section in range(pool.cumulative_costs.size):
        first = section * _SECTION_ROWS
        section_sums = bitcast_int(splat8(0.0))
        for i in range(first, first + _SECTION_ROWS if first + _SECTION_ROWS < n else n, 8):
            product = load8_masked(weights, i, n - i) * load8_masked(costs, i, n - i)
            section_sums += convert_lanes(product * factor, np.int64)
        total += reduce_sum(section_sums)
        totals[section] = total
    for slot in range(pool.costs.size):
        target = int(offset_pointer(draws, slot)[0] * total) + 1
        target = target if target < total else total
        low = 0
        high = pool.cumulative_costs.size - 1
        while low < high:
            middle = (low + high) >> 1
            low, high = (low, middle) if totals[middle] >= target else (middle + 1, high)
        row = low * _SECTION_ROWS - 1
        cumulative_cost = totals[low - 1] if low else 0
        while cumulative_cost < target or row < 0:
            row += 1
            cumulative_cost += np.int64(weights[row] * costs[row] * factor)
        offset_pointer(pool.rows, slot)[0] = row
        offset_pointer(pool.costs, slot)[0] = costs[row]


def _filter_candidates_dense(masks, state, pool, approx_distances, start, stop):  # type: ignore[no-untyped-def]
    filter_panels(
        masks,
        masks.partition,
        state.costs,
        offset_pointer(pool.rows, 0),
        approx_distances,
        start,
        stop,
    )


def _find_closer_rows_dense(X, lookup, slot, row, costs, rows, new_costs):  # type: ignore[no-untyped-def]
    count = 0
    panel_count = lookup.bitmasks.shape[1]
    bitmasks = offset_pointer(lookup.bitmasks, slot * panel_count)
    for first in range(0, panel_count, LANES):
        panel_mask = movemask(load_vector(bitmasks, first) != 0)
        while panel_mask:
            p = first + find_lowest_bit(panel_mask)
            row_mask = np.int64(bitmasks[p])
            bitmasks[p] = 0
            panel_mask &= panel_mask - 1
            while row_mask and row >= 0:
                i = get_row_index(lookup.partition, p * PANEL + find_lowest_bit(row_mask))
                row_mask &= row_mask - 1
                rows[count] = i
                new_costs[count] = compute_rdist_vectorized(X, i, X, row)
                count += new_costs[count] < costs[i]
    return count


def _find_closer_rows_sparse(X, lookup, slot, row, costs, rows, new_costs):  # type: ignore[no-untyped-def]
    if row < 0:
        return 0
    count = 0
    norm_term = compute_approx_rdists(X, row, lookup, new_costs)
    for i in range(lookup.lengths.size):
        rows[count] = i
        new_costs[count] = refine_rdist(X, row, norm_term, X, lookup, i, new_costs[i])
        count += new_costs[count] < costs[i]
    return count


def _filter_candidates(*args: Any) -> Any:
    """Run `filter_panels` on panels `start:stop`. A no-op for sparse rows."""


def _find_closer_rows(*args: Any) -> Any:
    """Write the rows whose cost candidate `row` reduces, and clear the bitmasks of `slot`.

    Returns their count, which is 0 for a rejected candidate (`row == -1`).
    """


@jit_overload(_filter_candidates)
def _overload_filter_candidates(masks, state, pool, approx_distances, start, stop):  # type: ignore[no-untyped-def]
    dense = masks.instance_class is CandidateMasks
    if dense:
        return _filter_candidates_dense
    return lambda masks, state, pool, approx_distances, start, stop: None


@jit_overload(_find_closer_rows)
def _overload_find_closer_rows(X, lookup, slot, row, costs, rows, new_costs):  # type: ignore[no-untyped-def]
    if lookup.instance_class is CandidateMasks:
        return _find_closer_rows_dense
    return _find_closer_rows_sparse


@jit_function
def _select_best_candidates(
    X: RowView | SparseRowView,
    lookup: CandidateMasks | InvertedIndex,
    state: KMeansPlusPlusState,
    pool: CandidatePool,
    draws: Pointer,
) -> None:
    factor = pool.fixed_point_scale[0]
    weights = offset_pointer(state.weights, 0)
    costs = offset_pointer(state.costs, 0)
    capacity = pool.closer_rows.shape[1]
    n_trials = 0
    buffer_offset = 0
    best_gain = -1
    best_row = 0
    best_count = 0
    for slot in range(pool.costs.size):
        row = int(np.int64(offset_pointer(pool.rows, slot)[0]))
        draw = offset_pointer(draws, pool.costs.size + slot)[0]
        if (
            state.count[0] == state.rows.size
            or draw * offset_pointer(pool.costs, slot)[0] > costs[row]
        ):
            row = -1
        rows = offset_pointer(pool.closer_rows, buffer_offset)
        new_costs = offset_pointer(pool.closer_costs, buffer_offset)
        count = _find_closer_rows(X, lookup, slot, row, costs, rows, new_costs)
        gain = 0
        if row < 0:
            continue
        for i in range(count):
            weight = weights[rows[i]]
            gain += int(weight * costs[rows[i]] * factor) - int(weight * new_costs[i] * factor)
        if gain > best_gain:
            best_gain = gain
            best_row = row
            best_count = count
            buffer_offset = capacity - buffer_offset
        n_trials += 1
        if n_trials == state.n_local_trials:
            rows = offset_pointer(pool.closer_rows, capacity - buffer_offset)
            new_costs = offset_pointer(pool.closer_costs, capacity - buffer_offset)
            for i in range(best_count):
                costs[rows[i]] = new_costs[i]
            state.rows[state.count[0]] = best_row
            state.count[0] += 1
            n_trials = 0
            best_gain = -1


@jit_kernel
def _run_rounds(
    work_range: WorkRange,
    X: RowView | SparseRowView,
    lookup: CandidateMasks | InvertedIndex,
    state: KMeansPlusPlusState,
    pool: CandidatePool,
    draws: np.ndarray,
    phases: int,
    scratch: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    for round_index in range(draws.shape[0]):
        round_draws = offset_pointer(draws, 2 * round_index * pool.costs.size)
        if phases & _SAMPLE_PHASE:
            _sample_candidates(state, round_draws, pool)
        if phases & _FILTER_PHASE:
            _filter_candidates(
                lookup,
                state,
                pool,
                get_thread_scratch(scratch, work_range),
                work_range.start,
                work_range.stop,
            )
        if phases & _SELECT_PHASE:
            _select_best_candidates(X, lookup, state, pool, round_draws)


def run_kmeans_plusplus_rounds(X: Points, state: KMeansPlusPlusState, uniforms: np.ndarray) -> None:
    pool_size = uniforms.shape[2]
    pool = CandidatePool(
        np.zeros(pool_size + PANEL, np.int32),
        np.empty(pool_size),
        np.empty(1),
        np.empty(math.ceil(X.n_samples / _SECTION_ROWS), np.int64),
        np.empty((2, X.n_samples + 8), np.int32),
        np.empty((2, X.n_samples + 8)),
    )
    operands: tuple[Any, Any]
    if X.is_sparse:
        operands = get_sparse_row_view(X, X.scale), get_inverted_index(X, X.scale)
        parallel_for = ParallelFor(1, 0.0)
        workspace_size = 0
    else:
        masks = allocate_candidate_masks(X, pool_size, len(state.rows) * state.n_local_trials)
        operands = (get_row_view(X, X.scale), masks)
        workspace_size = get_filter_workspace_size(masks)
        parallel_for = ParallelFor(
            masks.panel_count, PANEL * estimate_row_ns(X, pool_size) / 4, alignment=16
        )
    scratch = parallel_for.allocate_scratch(workspace_size, np.float32)
    full_range = WorkRange(0, parallel_for.n_items)
    if parallel_for.n_threads == 1:
        all_phases = _SAMPLE_PHASE | _FILTER_PHASE | _SELECT_PHASE
        _run_rounds(full_range, *operands, state, pool, uniforms, all_phases, scratch)
        return
    for round_draws in uniforms[:, None]:
        _run_rounds(full_range, *operands, state, pool, round_draws, _SAMPLE_PHASE, scratch)
        parallel_for.run_kernel(
            _run_rounds, *operands, state, pool, round_draws, _FILTER_PHASE, scratch
        )
        _run_rounds(full_range, *operands, state, pool, round_draws, _SELECT_PHASE, scratch)
