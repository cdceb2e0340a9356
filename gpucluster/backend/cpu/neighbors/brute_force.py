"""Brute-force k-NN for a few queries. Threads partition the rows and pack them on the fly."""

import math

import numpy as np

from ...jit.decorators import jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel, get_thread_scratch
from ...jit.simd import (
    allocate_on_stack,
    find_lowest_bit,
    load_vector,
    offset_pointer,
    reduce_min,
    splat_scalar,
)
from ...jit.threads import ParallelFor
from ...jit.vector import LANES, Pointer
from ...packing import ErrorBounds
from ...points import Points
from ..distance.center_pruning import compute_filter_threshold
from ..distance.exact_distance import RowView, compute_exact_rdist, get_row_view, is_squared_metric
from ..distance.pack import (
    PackingSource,
    estimate_pack_ns,
    get_error_bounds,
    get_packing_source,
    get_panel_workspace_size,
    pack_panel,
)
from ..distance.tile import (
    ERROR,
    NORM,
    PANEL,
    TRAILER,
    compute_panel_distances,
    estimate_pair_ns,
    fill_index_range,
)
from .masks import find_min_lane, mask_first_lanes, mask_less_equal


@jit_inline
def _compute_query_threshold(
    X: RowView,
    rdist: float,
    rdist_to_packed_scale: float,
    trailer: Pointer,
    error_bounds: ErrorBounds,
) -> float:
    """Return an upper bound on the approximate distance of any row within `rdist`.

    The term `2**-500` covers differences that underflow in `rdist`.
    """
    is_squared = is_squared_metric(X.code)
    radius = (
        ((math.sqrt(rdist) if is_squared else rdist) + 2.0**-500)
        * rdist_to_packed_scale
        * (1 + 2.0**-20)
    )
    query_terms = (
        splat_scalar(np.float32(radius)),
        splat_scalar(trailer[NORM]),
        splat_scalar(trailer[ERROR]),
    )
    threshold = reduce_min(
        compute_filter_threshold(
            query_terms[0], query_terms[1], query_terms[2], is_squared, error_bounds
        )
    )
    return threshold if threshold < np.inf else np.inf


@jit_inline
def _insert_neighbor(rdists: Pointer, rows: Pointer, k: int, rdist: float, row: int) -> bool:
    """Insert `row` into the top `k`, sorted by `(rdist, row)`. Return whether it was inserted."""
    index = k
    while (
        index
        and rdist <= rdists[index - 1]
        and (rdist < rdists[index - 1] or row < rows[index - 1])
    ):
        index -= 1
    for j in range(k - 1, index, -1):
        rdists[j] = rdists[j - 1]
        rows[j] = rows[j - 1]
    if index < k:
        rdists[index] = rdist
        rows[index] = row
    return index < k


@jit_kernel
def _search_rows(
    work_range: WorkRange,
    X: RowView,
    Y: RowView,
    packed: np.ndarray,
    source: PackingSource,
    error_bounds: ErrorBounds,
    rdist_to_packed_scale: float,
    thread_rdists: np.ndarray,
    thread_indices: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Each thread keeps its `(n_queries, k)` best in `thread_rdists` and `thread_indices`."""
    if dispatch_parallel(work_range):
        return
    count, stride = packed.shape
    k = thread_rdists.shape[2]
    approx_distances = get_thread_scratch(scratch, work_range)
    rdists = offset_pointer(thread_rdists, work_range.thread_id * count * k)
    indices = offset_pointer(thread_indices, work_range.thread_id * count * k)
    panel = offset_pointer(approx_distances, PANEL * PANEL)
    ids = allocate_on_stack(np.int32)
    thresholds = allocate_on_stack(np.float32)
    trailers = offset_pointer(packed, stride - TRAILER)
    rows = allocate_on_stack(np.int32)
    fill_index_range(ids, np.int64(0), count)
    for i in range(count):
        thresholds[i] = _compute_query_threshold(
            X,
            rdists[i * k + k - 1],
            rdist_to_packed_scale,
            offset_pointer(trailers, i * stride),
            error_bounds,
        )
    for first in range(work_range.start, work_range.stop, PANEL):
        fill_index_range(rows, first, work_range.stop)
        pack_panel(source, rows, panel)
        compute_panel_distances(
            source.distance_op,
            panel,
            offset_pointer(packed, 0),
            source.n_words,
            ids,
            count,
            approx_distances,
        )
        for i in range(count):
            query_distances = offset_pointer(approx_distances, i * PANEL)
            remaining = mask_less_equal(query_distances, thresholds[i]) & mask_first_lanes(
                work_range.stop - first
            )
            was_inserted = True
            while remaining:
                # Refine the nearest candidate first; otherwise every row of sorted input would be
                # inserted.
                lane = find_lowest_bit(remaining)
                if was_inserted:
                    lane = find_min_lane(
                        load_vector(query_distances, 0),
                        load_vector(query_distances, LANES),
                        remaining,
                    )
                remaining = remaining ^ 1 << lane
                rdist = compute_exact_rdist(X, i, Y, first + lane)
                was_inserted = _insert_neighbor(
                    offset_pointer(rdists, i * k),
                    offset_pointer(indices, i * k),
                    k,
                    rdist,
                    first + lane,
                )
                if was_inserted:
                    kth_rdist = rdists[i * k + k - 1]
                    trailer = offset_pointer(trailers, i * stride)
                    thresholds[i] = _compute_query_threshold(
                        X, kth_rdist, rdist_to_packed_scale, trailer, error_bounds
                    )
                    remaining &= mask_less_equal(query_distances, thresholds[i])


def search_brute_force(X: Points, Y: Points, k: int, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Like `NeighborIndex.find_k_nearest` on the rows of `Y`, for at most `PANEL` queries `X`."""
    source = get_packing_source(Y)
    ns_per_row = estimate_pack_ns(X.n_features) + X.n_samples * estimate_pair_ns(source.n_words)
    parallel_for = ParallelFor(Y.n_samples, ns_per_row, alignment=PANEL)
    shape = parallel_for.n_threads, X.n_samples, k
    rdists = np.full(shape, np.inf)
    indices = np.full(shape, Y.n_samples, np.int32)
    scratch = parallel_for.allocate_scratch(
        PANEL * PANEL + get_panel_workspace_size(source), np.float32
    )
    arguments = (
        get_row_view(X, scale),
        get_row_view(Y, scale),
        X.packed,
        source,
        get_error_bounds(X),
    )
    rdist_to_packed_scale = min(X.packing.packing_scale / scale, 2.0**1000)
    parallel_for.run_kernel(
        _search_rows, *arguments, rdist_to_packed_scale, rdists, indices, scratch
    )
    if parallel_for.n_threads == 1:
        return indices[0], rdists[0]
    indices = np.hstack(list(indices))
    rdists = np.hstack(list(rdists))
    best = np.arange(X.n_samples)[:, None], np.lexsort((indices, rdists))[:, :k]
    return indices[best], rdists[best]
