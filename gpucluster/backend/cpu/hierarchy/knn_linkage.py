"""A small cluster's nearest cluster, from k-NN lists (bound in docs/development/exactness.md)."""

import numpy as np

from ...jit.decorators import jit_function, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel, get_thread_scratch
from ...jit.simd import cast_pointer, offset_pointer
from ...jit.threads import ParallelFor
from ...jit.vector import Pointer
from ...metric import DistanceEpilogue
from ...points import Points
from ...protocols.linkage_matrix import MAX_KNN_CLUSTER_SIZE, KnnLinkageState
from ..distance.exact_distance import RowView, compute_rdist_vectorized, get_row_view
from ..distance.pairwise import apply_epilogue
from ..primitives.union_find import as_index_array

_RELATIVE_MARGIN = 2.0**-30  # of the cluster radius: covers the rounding of distances and sums
_MIN_RADIUS = 2.0**-960  # smaller distances may have lost precision to underflow


@jit_function
def _compute_linkage(
    X: RowView,
    epilogue: DistanceEpilogue,
    state: KnnLinkageState,
    a: int,
    b: int,
    complete_linkage: bool,
    limit: float,
) -> float:
    """Return the linkage of clusters `a < b`. A result above `limit` may be a lower bound."""
    weights = offset_pointer(state.weights, 0)
    next_rows = offset_pointer(state.next_rows, 0)
    sizes = offset_pointer(state.sizes, 0)
    x = a
    total = 0.0
    while x >= 0:
        y = b
        while y >= 0:
            if state.precomputed:
                distance = np.float64(X.values[x, y])
            else:
                distance = apply_epilogue(compute_rdist_vectorized(X, x, X, y), X.scale, epilogue)
            if not complete_linkage:
                total += distance * (weights[x] * weights[y])
            elif distance > limit:
                return distance
            elif distance > total:
                total = distance
            y = next_rows[y]
        x = next_rows[x]
    return total if complete_linkage else total / (sizes[a] * sizes[b])


@jit_function
def _accumulate_gains(
    state: KnnLinkageState,
    row: int,
    fraction: float,
    gains: Pointer,
    candidate_ids: Pointer,
    count: int,
    hash_table: Pointer,
) -> int:
    """Add to each cluster's gain the weighted amount by which its rows are inside the k-NN radius.

    Only the neighbors of `row` count. `hash_table[0]` is the hash shift, and the slots follow it.
    Return the new count of `candidate_ids`.
    """
    k = state.neighbors.shape[1]
    cluster_ids = offset_pointer(state.cluster_ids, 0)
    weights = offset_pointer(state.weights, 0)
    shift = hash_table[0]
    rows = offset_pointer(state.neighbors, row * k)
    distances = offset_pointer(state.distances, row * k)
    query_id = cluster_ids[row]
    for j in range(k - 1):
        candidate_id = cluster_ids[rows[j]]
        if candidate_id == query_id:
            continue
        slot = (candidate_id * 0x9E3779B1 & 0xFFFFFFFF) >> shift
        while hash_table[slot + 1] >= 0 and candidate_ids[hash_table[slot + 1]] != candidate_id:
            slot = (slot + 1) & (0xFFFFFFFF >> shift)
        entry = hash_table[slot + 1]
        if entry < 0:
            entry = count
            count += 1
            hash_table[slot + 1] = entry
            candidate_ids[entry] = candidate_id
            gains[entry] = 0.0
        gains[entry] += fraction * weights[rows[j]] * (distances[k - 1] - distances[j])
    return count


@jit_kernel
def _find_nearest_clusters(
    work_range: WorkRange,
    X: RowView,
    epilogue: DistanceEpilogue,
    state: KnnLinkageState,
    query_ids: np.ndarray,
    complete_linkage: bool,
    nearest: np.ndarray,
    linkages: np.ndarray,
    scratch: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    k = state.neighbors.shape[1]
    gains = get_thread_scratch(scratch, work_range)
    candidate_ids = cast_pointer(offset_pointer(gains, MAX_KNN_CLUSTER_SIZE * k), np.int32)
    hash_table = offset_pointer(candidate_ids, MAX_KNN_CLUSTER_SIZE * k)
    weights = offset_pointer(state.weights, 0)
    next_rows = offset_pointer(state.next_rows, 0)
    sizes = offset_pointer(state.sizes, 0)
    for i in range(work_range.start, work_range.stop):
        query_id = row = max_radius_row = int(query_ids[i])
        nearest[i] = query_id
        linkages[i] = 0.0
        n_members = 0
        cluster_radius = 0.0
        while row >= 0 and n_members <= MAX_KNN_CLUSTER_SIZE:
            radius = state.distances[row, k - 1]
            if not complete_linkage:
                cluster_radius += radius * (weights[row] / sizes[query_id])
            elif radius > cluster_radius:
                cluster_radius = radius
                max_radius_row = row
            n_members += 1
            row = next_rows[row]
        if n_members > MAX_KNN_CLUSTER_SIZE or not _MIN_RADIUS < cluster_radius < 1 / _MIN_RADIUS:
            continue

        shift = 31
        count = 0
        row = max_radius_row
        while 1 << (32 - shift) < 2 * k * (1 if complete_linkage else n_members):
            shift -= 1
        hash_table[0] = shift
        for slot in range(1 << (32 - shift)):
            hash_table[slot + 1] = -1
        while row >= 0:
            fraction = 1.0 if complete_linkage else weights[row] / sizes[query_id]
            count = _accumulate_gains(state, row, fraction, gains, candidate_ids, count, hash_table)
            row = -1 if complete_linkage else next_rows[row]

        min_linkage = cluster_radius * (1 - _RELATIVE_MARGIN)
        nearest_id = query_id
        max_gain_entry = 0
        unlisted_bound = min_linkage
        for entry in range(count):
            gains[entry] /= sizes[candidate_ids[entry]]
            max_gain_entry = entry if gains[entry] > gains[max_gain_entry] else max_gain_entry
        for step in range(count):
            entry = max_gain_entry if step == 0 else 0 if step == max_gain_entry else step
            if unlisted_bound - gains[entry] <= min_linkage:
                candidate_id = int(candidate_ids[entry])
                linkage = _compute_linkage(
                    X,
                    epilogue,
                    state,
                    min(query_id, candidate_id),
                    max(query_id, candidate_id),
                    complete_linkage,
                    min_linkage,
                )
                if linkage < min_linkage or (
                    linkage == min_linkage and (query_id ^ candidate_id) < (query_id ^ nearest_id)
                ):
                    min_linkage = linkage
                    nearest_id = candidate_id
        nearest[i] = nearest_id
        linkages[i] = min_linkage


def find_nearest_clusters_from_knn(
    X: Points, state: KnnLinkageState, query_ids: np.ndarray, complete_linkage: bool
) -> tuple[np.ndarray, np.ndarray]:
    k = state.neighbors.shape[1]
    out = (np.empty(len(query_ids), np.int32), np.empty(len(query_ids)))
    parallel_for = ParallelFor(len(query_ids), 10 * k + 2 * X.n_features)
    scratch = parallel_for.allocate_scratch(4 * MAX_KNN_CLUSTER_SIZE * k, np.float64)
    rows = get_row_view(X, 1.0 if state.precomputed else X.scale), X.metric.epilogue
    parallel_for.run_kernel(
        _find_nearest_clusters,
        *rows,
        state,
        as_index_array(query_ids),
        complete_linkage,
        *out,
        scratch,
    )
    return out
