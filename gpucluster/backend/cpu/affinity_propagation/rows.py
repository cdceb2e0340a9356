"""The row pass of one iteration: updates the availabilities and the responsibilities."""

import numpy as np

from ...jit.decorators import jit_function, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel, get_thread_scratch
from ...jit.simd import (
    bitcast_int,
    cast_pointer,
    gather8,
    load8,
    movemask,
    offset_pointer,
    prefetch_l1,
    prefetch_l2,
    select_lanes,
    splat8,
    store_vector,
)
from ...jit.vector import Pointer, maximum, minimum
from .bounds import NAN_BOUND, get_bound_pointer, scan_bounds, set_bounds
from .state import (
    BOUND_OFFSET,
    COLUMN_SUMS,
    DAMPED_MAX,
    DENSE,
    MAX_MAGNITUDE,
    N_ACTIVE,
    N_POSITIVE,
    SELF_AVAILABILITY,
    SELF_RESPONSIBILITY,
    SHARED_AVAILABILITY,
    ActivePairs,
    MessageArrays,
    get_pair_capacity,
    load_similarities,
    reduce_top_two,
    split_row_buffer,
    update_availability,
    update_responsibility,
    update_top_two,
)

_PRUNE_INTERVAL = 8  # iterations; starts once `damping**n_iter` is below the rounding error


@jit_function
def _replay_responsibilities(
    s: Pointer, count: int, history: Pointer, n_iter: int, damping: float, r: Pointer
) -> None:
    """Recompute the responsibilities of inactive pairs from `history`. Writes full vectors."""
    for j in range(0, count, 8):
        value = splat8(0.0)
        similarities = load_similarities(s, j, count)
        for iteration in range(n_iter):
            value = update_responsibility(value, similarities, splat8(history[iteration]), damping)
        store_vector(r, j, value)


@jit_function
def _prune_inactive_pairs(
    i: int, state: MessageArrays, n_iter: int, second: float, workspace: Pointer
) -> int:
    """Deactivate the pairs below the row's top two whose messages equal those of inactive pairs.

    Returns the new number of active pairs.
    """
    width = len(state.shared_availabilities)
    count = state.counts[i, N_ACTIVE]
    offset = state.row_stats[i, BOUND_OFFSET]
    row_buffer = offset_pointer(state.row_buffers, 2 * width * i)
    pairs = split_row_buffer(row_buffer, width)[0]
    n_inactive = 0
    pair_indices = cast_pointer(offset_pointer(workspace, count + 8), np.int32)
    for j in range(count):
        s = pairs.similarities[j]
        a = pairs.availabilities[j]
        workspace[n_inactive] = s
        pair_indices[n_inactive] = j
        is_shared = a == state.column_stats[SHARED_AVAILABILITY, pairs.columns[j]]
        n_inactive += is_shared & (pairs.responsibilities[j] < 0) & (a + s < second) & (s < offset)
    _replay_responsibilities(
        workspace,
        n_inactive,
        offset_pointer(state.history, i * state.history.shape[1]),
        n_iter,
        state.damping,
        workspace,
    )
    for item in range(n_inactive - 1, -1, -1):
        j = pair_indices[item]
        if pairs.responsibilities[j] == workspace[item]:
            bound = (
                bitcast_int(np.float32((pairs.similarities[j] - offset) * state.bound_scale)) >> 16
            )
            get_bound_pointer(row_buffer, pairs.columns[j])[0] = bound
            count -= 1
            pairs.responsibilities[j] = pairs.responsibilities[count]
            pairs.availabilities[j] = pairs.availabilities[count]
            pairs.similarities[j] = pairs.similarities[count]
            pairs.columns[j] = pairs.columns[count]
    state.counts[i, N_ACTIVE] = count
    return count


@jit_function
def _densify_row(s: Pointer, i: int, state: MessageArrays, n_iter: int, workspace: Pointer) -> None:
    """Convert row `i` to dense storage. Its active pairs' availabilities must be up to date."""
    n = len(state.row_buffers)
    width = state.column_stats.shape[1]
    count = state.counts[i, N_ACTIVE]
    r = offset_pointer(state.row_buffers, 2 * width * i)
    a = offset_pointer(r, width)
    pairs = split_row_buffer(r, width)[0]
    columns = offset_pointer(workspace, 2 * count)
    for j in range(count):
        workspace[2 * j] = pairs.responsibilities[j]
        workspace[2 * j + 1] = pairs.availabilities[j]
        columns[j] = pairs.columns[j]
    _replay_responsibilities(
        s, n, offset_pointer(state.history, i * state.history.shape[1]), n_iter, state.damping, r
    )
    for j in range(0, n, 8):
        store_vector(a, j, load8(state.column_stats, SHARED_AVAILABILITY * width + j))
    for j in range(count):
        r[int(columns[j])] = workspace[2 * j]
        a[int(columns[j])] = workspace[2 * j + 1]
    r[i] = a[i] = -np.inf  # the diagonal is stored in `column_stats`
    state.counts[i, N_ACTIVE] = DENSE


@jit_function
def _update_dense_row(
    s: Pointer,
    n: int,
    r: Pointer,
    a: Pointer,
    sums: Pointer,
    self_value: float,
    damping: float,
    needs_availability_update: bool,
) -> tuple[float, float]:
    """Update a dense row's messages, and return its two largest values of `a + s`."""
    maxima = second_maxima = splat8(-np.inf)
    for j in range(0, n, 8):
        value = load8(a, j)
        if needs_availability_update:
            value = update_availability(value, load8(r, j), load8(sums, j), damping)
            store_vector(a, j, value)
        value += load_similarities(s, j, n)
        second_maxima = maximum(second_maxima, minimum(maxima, value))
        maxima = maximum(maxima, value)
    first, second = reduce_top_two(maxima, second_maxima)
    first, second = update_top_two(first, second, self_value)
    for j in range(0, n, 8):
        value = load_similarities(s, j, n)
        max_other = select_lanes(load8(a, j) + value == first, splat8(second), first)
        store_vector(r, j, update_responsibility(load8(r, j), value, max_other, damping))
    return first, second


@jit_function
def _update_availabilities(
    pairs: ActivePairs, count: int, sums: Pointer, damping: float
) -> tuple[float, float]:
    """Update the availabilities, and return the two largest values of `a + s`."""
    maxima = second_maxima = splat8(-np.inf)
    for j in range(0, count, 8):
        column_sums = gather8(sums, offset_pointer(pairs.columns, j))
        value = update_availability(
            load8(pairs.availabilities, j), load8(pairs.responsibilities, j), column_sums, damping
        )
        store_vector(pairs.availabilities, j, value)
        value += load8(pairs.similarities, j)
        second_maxima = maximum(second_maxima, minimum(maxima, value))
        maxima = maximum(maxima, value)
    return reduce_top_two(maxima, second_maxima)


@jit_function
def _update_responsibilities(
    row_buffer: Pointer,
    width: int,
    count: int,
    next_count: int,
    first: float,
    second: float,
    damping: float,
) -> int:
    """Update the responsibilities, copy the positive ones, and return their count.

    Returns `DENSE` if they exceed their buffer. Also prefetches the `next_count` active pairs of
    the next row.
    """
    pairs, positives, positive_columns = split_row_buffer(row_buffer, width)
    next_pairs = split_row_buffer(offset_pointer(row_buffer, 2 * width), width)[0]
    n_positive = 0
    for j in range(count, (count + 7) & -8):  # pad the last vector with neutral pairs
        pairs.responsibilities[j] = -1
        pairs.availabilities[j] = 0
        pairs.similarities[j] = -np.inf
        pairs.columns[j] = 0
    for j in range(0, count, 8):
        if j < next_count:
            prefetch_l2(next_pairs.responsibilities, j)
            prefetch_l2(next_pairs.availabilities, j)
            prefetch_l2(next_pairs.similarities, j)
            prefetch_l2(next_pairs.columns, j)
        s = load8(pairs.similarities, j)
        max_other = select_lanes(load8(pairs.availabilities, j) + s == first, splat8(second), first)
        r = update_responsibility(load8(pairs.responsibilities, j), s, max_other, damping)
        store_vector(pairs.responsibilities, j, r)
        if movemask(r > 0.0) and n_positive != DENSE:
            if n_positive + 8 > width // 8:
                n_positive = DENSE
                continue
            for pair in range(j, j + 8):
                positives[n_positive] = pairs.responsibilities[pair]
                positive_columns[n_positive] = pairs.columns[pair]
                n_positive += pairs.responsibilities[pair] > 0
    return n_positive


@jit_kernel
def update_rows(
    work_range: WorkRange,
    S: np.ndarray,
    state: MessageArrays,
    n_iter: int,
    weight: float,
    scratch: np.ndarray,
) -> None:
    """`weight` is the total weight of the damped sums after this iteration."""
    if dispatch_parallel(work_range):
        return
    n = len(S)
    width = state.column_stats.shape[1]
    damping = state.damping
    sums = offset_pointer(state.column_stats, COLUMN_SUMS * width)
    workspace = get_thread_scratch(scratch, work_range)
    new_columns = cast_pointer(workspace, np.int32)
    has_history_capacity = n_iter < state.history.shape[1]
    should_prune = n_iter % _PRUNE_INTERVAL == 0 and damping ** float(n_iter) < 2.0**-53
    for i in range(work_range.start, work_range.stop):
        prefetch_l1(S, (i + 1) * (n + 1))
        s = offset_pointer(S, i * n)
        row_buffer = offset_pointer(state.row_buffers, 2 * width * i)
        row_stats = offset_pointer(state.row_stats, 3 * i)
        history = offset_pointer(state.history, i * state.history.shape[1])
        self_value = state.column_stats[SELF_AVAILABILITY, i] + s[i]
        count = state.counts[i, N_ACTIVE]
        first = 0.0
        second = 0.0
        was_dense = count == DENSE
        if not was_dense:
            pairs = split_row_buffer(row_buffer, width)[0]
            first, second = _update_availabilities(pairs, count, sums, damping)
            first, second = update_top_two(first, second, self_value)
            min_first = first
            min_second = second
            if should_prune:
                count = _prune_inactive_pairs(i, state, n_iter, second, workspace)
            if n_iter == 0:
                row_stats[BOUND_OFFSET] = min_first = min_second = set_bounds(
                    s, n, state.bound_scale, row_buffer, workspace
                )
                get_bound_pointer(row_buffer, i)[0] = NAN_BOUND
            # Up to rounding, an inactive pair's responsibility is `weight * s` minus the damped sum
            # of the row's maxima.
            min_similarity = (row_stats[DAMPED_MAX] * damping + min_first * (1 - damping)) / weight
            magnitude = (
                row_stats[MAX_MAGNITUDE]
                + abs(min_first)
                + abs(min_second)
                + abs(row_stats[BOUND_OFFSET])
            )
            origin = row_stats[BOUND_OFFSET] + magnitude * 2.0**-46 / (
                (1 - damping) * (1 - damping)
            )
            thresholds = min_similarity - origin, min_second - origin
            n_new = scan_bounds(
                row_buffer, state.shared_availabilities, *thresholds, state.bound_scale, new_columns
            )
            if count + n_new + 8 > get_pair_capacity(width) or not has_history_capacity:
                _densify_row(s, i, state, n_iter, workspace)
                count = DENSE
            else:
                for j in range(count, count + n_new):
                    k = pairs.columns[j] = new_columns[j - count]
                    pairs.similarities[j] = s[k]
                    pairs.availabilities[j] = state.column_stats[SHARED_AVAILABILITY, k]
                    get_bound_pointer(row_buffer, k)[0] = NAN_BOUND
                for j in range(count, count + n_new):
                    first, second = update_top_two(
                        first, second, pairs.availabilities[j] + pairs.similarities[j]
                    )
                _replay_responsibilities(
                    offset_pointer(pairs.similarities, count),
                    n_new,
                    history,
                    n_iter,
                    damping,
                    offset_pointer(pairs.responsibilities, count),
                )
                count = state.counts[i, N_ACTIVE] = count + n_new
                next_count = state.counts[i + 1, N_ACTIVE] if i + 1 < work_range.stop else 0
                n_positive = _update_responsibilities(
                    row_buffer, width, count, next_count, first, second, damping
                )
                state.counts[i, N_POSITIVE] = n_positive
                history[n_iter] = first
                row_stats[DAMPED_MAX] = row_stats[DAMPED_MAX] * damping + first * (1 - damping)
                row_stats[MAX_MAGNITUDE] = (
                    abs(first)
                    if abs(first) > row_stats[MAX_MAGNITUDE]
                    else row_stats[MAX_MAGNITUDE]
                )
        if count == DENSE:
            a = offset_pointer(row_buffer, width)
            first, second = _update_dense_row(
                s, n, row_buffer, a, sums, self_value, damping, was_dense
            )
        max_other = second if self_value == first else first
        state.column_stats[SELF_RESPONSIBILITY, i] = update_responsibility(
            state.column_stats[SELF_RESPONSIBILITY, i], s[i], max_other, damping
        )
