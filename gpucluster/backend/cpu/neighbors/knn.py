"""Tree queries for the k nearest rows and for the k-th smallest rdist.

Each query collects the candidates within its radius, with their approximate distances. Periodically
the k-th approximate distance shrinks the radius and prunes the list. Only the final candidates are
refined; for the k-th rdist, only those within the error bound of the k-th approximate distance.
"""

from typing import NamedTuple

import numpy as np

from ...jit.decorators import jit_function, jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import (
    append_lane_indices,
    cast_pointer,
    compress_store,
    count_bits,
    load_vector,
    movemask,
    offset_pointer,
)
from ...jit.vector import LANES, Pointer
from ..distance.tile import PANEL
from .leaves import compute_leaf_distances, compute_query_rdist, mask_candidate_rows
from .masks import mask_first_lanes, mask_less_equal
from .query import (
    HAS_UPPER_BOUND,
    LEAF_NORM,
    LEAF_OUTER,
    N_REFINED,
    QueryBatch,
    QueryContext,
    TraversalState,
    complete_item,
    init_traversal,
    load_queries,
    prefetch_query_rows,
    should_run,
)
from .radius_bounds import (
    compute_distance_bounds,
    compute_thresholds,
    set_all_radii,
    set_query_radius,
    set_radius_to_row,
)
from .selection import select_kth, select_kth_weighted, sort_by_rdist
from .traversal import make_traversal

_MAX_CANDIDATES_PER_THREAD = 2**20
"""Total capacity of one thread's candidate lists. Longer lists reduce `batch_size`."""


class KnnQuery(NamedTuple):
    n_neighbors: int
    counts: np.ndarray  # row multiplicities; empty if all are 1
    n_retained: int  # a candidate count that is guaranteed to include the k nearest
    capacity: int  # of one candidate list
    batch_size: int  # queries per traversal
    rows: np.ndarray  # (n_queries, k); empty if only the k-th rdist is requested
    rdists: np.ndarray

    @classmethod
    def from_arrays(
        cls, k: int, counts: np.ndarray, n_retained: int, rows: np.ndarray, rdists: np.ndarray
    ) -> "KnnQuery":
        capacity = (2 * n_retained + 4 * PANEL) & -PANEL
        return cls(
            n_neighbors=k,
            counts=counts,
            n_retained=n_retained,
            capacity=capacity,
            batch_size=max(1, min(PANEL, _MAX_CANDIDATES_PER_THREAD // capacity)),
            rows=rows,
            rdists=rdists,
        )

    @property
    def workspace_size(self) -> int:
        return 2 * PANEL + (2 * self.batch_size + 6) * self.capacity


class CandidateLists(NamedTuple):
    n_retained: int
    capacity: int
    sizes: Pointer
    prune_sizes: Pointer  # the size at which each list is pruned next
    entries: Pointer  # for each query, approximate distances and then positions
    float_scratch: Pointer  # scratch for two lists
    rdists: Pointer
    sort_keys: Pointer


@jit_inline
def make_candidate_lists(workspace: Pointer, query: KnnQuery) -> CandidateLists:
    sizes = cast_pointer(workspace, np.int32)
    floats = offset_pointer(workspace, 2 * PANEL)
    rdists = offset_pointer(floats, 2 * query.capacity)
    sort_keys = offset_pointer(floats, 4 * query.capacity)
    return CandidateLists(
        n_retained=query.n_retained,
        capacity=query.capacity,
        sizes=sizes,
        prune_sizes=offset_pointer(sizes, PANEL),
        entries=offset_pointer(floats, 6 * query.capacity),
        float_scratch=floats,
        rdists=cast_pointer(rdists, np.float64),
        sort_keys=cast_pointer(sort_keys, np.int64),
    )


@jit_inline
def get_candidate_list(candidates: CandidateLists, lane: int) -> tuple[Pointer, Pointer]:
    approx_distances = offset_pointer(candidates.entries, 2 * lane * candidates.capacity)
    return approx_distances, cast_pointer(
        offset_pointer(approx_distances, candidates.capacity), np.int32
    )


@jit_function
def _filter_by_range(
    approx_distances: Pointer, positions: Pointer, size: int, low: float, high: float
) -> int:
    n_kept = int(np.int64(0))
    for i in range(0, size, LANES):
        vector = load_vector(approx_distances, i)
        mask = movemask((vector > low) & (vector <= high)) & mask_first_lanes(size - i)
        compress_store(positions, n_kept, load_vector(positions, i), mask)
        n_kept = compress_store(approx_distances, n_kept, vector, mask)
    return n_kept


@jit_inline
def _count_less_equal(approx_distances: Pointer, size: int, limit: float) -> int:
    count = 0
    for i in range(0, size, PANEL):
        count += count_bits(
            mask_less_equal(offset_pointer(approx_distances, i), limit) & mask_first_lanes(size - i)
        )
    return count


@jit_inline
def _sort_by_exact_rdist(
    traversal: TraversalState, candidates: CandidateLists, lane: int, size: int
) -> None:
    """Fill and sort `candidates.rdists` and `candidates.sort_keys` (`row << 32 | list_index`)."""
    positions = get_candidate_list(candidates, lane)[1]
    traversal.state[N_REFINED] += size
    for i in range(size):
        row = np.int64(traversal.order[positions[i]])
        candidates.rdists[i] = compute_query_rdist(
            traversal.row_views, np.int64(traversal.rows[lane]), row
        )
        candidates.sort_keys[i] = row << 32 | i
    sort_by_rdist(candidates.rdists, candidates.sort_keys, size)


@jit_inline
def _prune_candidates(
    traversal: TraversalState, candidates: CandidateLists, lane: int, size: int
) -> int:
    approx_distances, positions = get_candidate_list(candidates, lane)
    kth_approx_distance = select_kth(
        approx_distances,
        size,
        candidates.n_retained - 1,
        candidates.float_scratch,
        offset_pointer(candidates.float_scratch, candidates.capacity),
    )
    radius = compute_distance_bounds(traversal, lane, kth_approx_distance)[1]
    if radius < np.inf:
        set_query_radius(traversal, lane, radius)
    size = _filter_by_range(
        approx_distances, positions, size, np.float32(-np.inf), traversal.limits[LEAF_OUTER + lane]
    )
    # If approximate distances cannot separate the candidates, refine them now.
    if size > candidates.n_retained + (candidates.n_retained >> 1) + (
        2 if traversal.mode else PANEL
    ):
        _sort_by_exact_rdist(traversal, candidates, lane, size)
        saved_positions = cast_pointer(
            offset_pointer(candidates.float_scratch, candidates.capacity), np.int32
        )
        for i in range(size):
            candidates.float_scratch[i] = approx_distances[i]
            saved_positions[i] = positions[i]
        size = candidates.n_retained
        for i in range(size):
            index = candidates.sort_keys[i] & 0xFFFFFFFF
            approx_distances[i] = candidates.float_scratch[index]
            positions[i] = saved_positions[index]
        set_radius_to_row(
            traversal, lane, candidates.rdists[size - 1], candidates.sort_keys[size - 1] >> 32
        )
    candidates.prune_sizes[lane] = size + 1 + (candidates.n_retained >> 1)
    return size


@jit_inline
def append_candidates(
    traversal: TraversalState, candidates: CandidateLists, slot: int, start: int, rows: int
) -> int:
    """Append the leaf rows in the mask `rows` to the list of `slot`, and return its new size."""
    approx_distances, positions = get_candidate_list(candidates, np.int64(traversal.lanes[slot]))
    size = np.int64(candidates.sizes[traversal.lanes[slot]])
    compress_store(
        approx_distances, size, load_vector(traversal.approx_distances, slot * PANEL), rows
    )
    middle = append_lane_indices(positions, size, start, rows)
    compress_store(
        approx_distances,
        middle,
        load_vector(traversal.approx_distances, slot * PANEL + LANES),
        rows >> LANES,
    )
    return append_lane_indices(positions, middle, start + LANES, rows >> LANES)


@jit_inline
def _collect_leaf_candidates(
    traversal: TraversalState, candidates: CandidateLists, start: int, lanes: int
) -> None:
    target_mask = mask_first_lanes(traversal.n_samples - start)
    for slot in range(compute_leaf_distances(traversal, start, lanes, target_mask)):
        candidate_mask = mask_candidate_rows(traversal, slot) & target_mask
        lane = np.int64(traversal.lanes[slot])
        if candidate_mask:
            size = append_candidates(traversal, candidates, slot, start, candidate_mask)
            candidates.sizes[lane] = (
                _prune_candidates(traversal, candidates, lane, size)
                if size >= candidates.prune_sizes[lane]
                else size
            )


_traverse_tree = make_traversal(_collect_leaf_candidates)


@jit_inline
def write_knn_result(
    traversal: TraversalState,
    candidates: CandidateLists,
    query: KnnQuery,
    lane: int,
    k: int,
    output_index: int,
) -> None:
    """Write the `k`-th rdist of query `lane`, or its `k` nearest rows, at `output_index`."""
    approx_distances, positions = get_candidate_list(candidates, lane)
    size = np.int64(candidates.sizes[lane])
    counts = offset_pointer(query.counts, 0)
    is_weighted = query.counts.size > 0
    if is_weighted:
        for i in range(size):
            candidates.float_scratch[i] = approx_distances[i]
            candidates.sort_keys[i] = counts[positions[i]]
        kth_approx_distance = select_kth_weighted(
            candidates.float_scratch, candidates.sort_keys, size, k - 1
        )
    else:
        kth_approx_distance = select_kth(
            approx_distances,
            size,
            k - 1,
            candidates.float_scratch,
            offset_pointer(candidates.float_scratch, candidates.capacity),
        )
    min_distance, max_distance = compute_distance_bounds(traversal, lane, kth_approx_distance)
    norm = np.float64(traversal.limits[LEAF_NORM + lane])
    has_upper_bound = (
        0.0 if query.rows.size else np.float64(traversal.limits[HAS_UPPER_BOUND + lane])
    )
    low = np.float32(
        compute_thresholds(
            traversal.leaf_bounds, traversal.distance_op, norm, has_upper_bound, min_distance
        )[1]
    )
    high = np.float32(
        compute_thresholds(
            traversal.leaf_bounds, traversal.distance_op, norm, has_upper_bound, max_distance
        )[0]
    )
    if is_weighted:
        for i in range(size):
            k -= counts[positions[i]] * (approx_distances[i] <= low)
    else:
        k -= _count_less_equal(approx_distances, size, low)
    size = _filter_by_range(approx_distances, positions, size, low, high)
    _sort_by_exact_rdist(traversal, candidates, lane, size)
    if query.rows.size:
        for i in range(k):
            offset_pointer(query.rows, output_index * k)[i] = candidates.sort_keys[i] >> 32
            offset_pointer(query.rdists, output_index * k)[i] = candidates.rdists[i]
        return
    i = -1
    while k > 0:
        i += 1
        k -= counts[positions[candidates.sort_keys[i] & 0xFFFFFFFF]] if is_weighted else 1
    offset_pointer(query.rdists, output_index)[0] = candidates.rdists[i]


@jit_kernel
def query_k_nearest(
    work_range: WorkRange,
    context: QueryContext,
    query: KnnQuery,
    batch: QueryBatch,
    scratch: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    traversal = init_traversal(work_range, context, batch, scratch)
    candidates = make_candidate_lists(traversal.workspace, query)
    for item in range(work_range.start, work_range.stop):
        if not should_run(traversal, batch, item):
            continue
        count = load_queries(traversal, context, batch, item)
        prefetch_query_rows(traversal, context)
        set_all_radii(traversal, np.inf)
        for lane in range(count):
            candidates.sizes[lane] = 0
            candidates.prune_sizes[lane] = query.n_retained
        _traverse_tree(traversal, candidates)
        if not complete_item(traversal, batch, item):
            continue
        for lane in range(count):
            write_knn_result(
                traversal,
                candidates,
                query,
                lane,
                query.n_neighbors,
                np.int64(
                    traversal.positions[lane] if context.is_self_query else traversal.rows[lane]
                ),
            )
