"""The k-th smallest rdist for a large k, given an interval (bracket) that probably contains it.

Rows below the bracket are only counted by weight, whole nodes at a time, and rows inside it become
candidates. The result is NaN if the bracket misses the k-th rdist or overflows the candidate list.
"""

from typing import NamedTuple

import numpy as np

from ...jit.decorators import jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import cast_pointer, offset_pointer
from ...protocols.neighbors import SENTINEL
from ..distance.tile import PANEL
from .exact_bounds import set_inner_rdist, set_outer_rdist
from .knn import (
    CandidateLists,
    KnnQuery,
    append_candidates,
    get_candidate_list,
    make_candidate_lists,
    write_knn_result,
)
from .leaves import compute_leaf_distances, mask_candidate_rows, mask_certain_rows
from .masks import mask_first_lanes
from .query import (
    ACTIVE_MASK,
    COORD_INNER,
    LEAF_INNER,
    QueryBatch,
    QueryContext,
    TraversalState,
    complete_item,
    init_traversal,
    load_queries,
    should_run,
)
from .radius import WeightSumQuery, add_node_weights, sum_masked_weights
from .radius_bounds import deactivate_query, rdist_to_radius, set_all_radii, set_query_radius
from .traversal import make_traversal


class BracketQuery(NamedTuple):
    lower_rdists: np.ndarray  # in output order
    upper_rdists: np.ndarray
    weight_query: WeightSumQuery  # with `stop_count` equal to k
    knn_query: KnnQuery

    @property
    def workspace_size(self) -> int:
        return 2 * PANEL + self.knn_query.workspace_size


@jit_inline
def _add_weights_below(
    traversal: TraversalState, query: tuple[WeightSumQuery, CandidateLists], node: int, lanes: int
) -> int:
    return add_node_weights(traversal, query[0], node, lanes)


@jit_inline
def _collect_in_bracket(
    traversal: TraversalState, query: tuple[WeightSumQuery, CandidateLists], start: int, lanes: int
) -> None:
    weight_query, candidates = query
    target_mask = mask_first_lanes(traversal.n_samples - start)
    for slot in range(compute_leaf_distances(traversal, start, lanes, target_mask)):
        lane = np.int64(traversal.lanes[slot])
        below_mask = mask_certain_rows(traversal, slot) & target_mask
        cast_pointer(traversal.workspace, np.int64)[lane] += sum_masked_weights(
            weight_query, start, below_mask
        )
        candidates.sizes[lane] = append_candidates(
            traversal,
            candidates,
            slot,
            start,
            mask_candidate_rows(traversal, slot) & target_mask & ~below_mask,
        )
        if candidates.sizes[lane] > candidates.capacity - 2 * PANEL:
            deactivate_query(traversal, lane)


_traverse_tree = make_traversal(_collect_in_bracket, visit_node=_add_weights_below)


@jit_kernel
def query_kth_in_bracket(
    work_range: WorkRange,
    context: QueryContext,
    query: BracketQuery,
    batch: QueryBatch,
    scratch: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    traversal = init_traversal(work_range, context, batch, scratch)
    knn_query = query.knn_query
    candidates = make_candidate_lists(offset_pointer(traversal.workspace, 2 * PANEL), knn_query)
    weights_below = cast_pointer(traversal.workspace, np.int64)
    output_indices = traversal.positions if context.is_self_query else traversal.rows
    for item in range(work_range.start, work_range.stop):
        if not should_run(traversal, batch, item):
            continue
        count = load_queries(traversal, context, batch, item)
        set_all_radii(traversal, 0.0)
        for lane in range(count):
            set_query_radius(
                traversal,
                lane,
                rdist_to_radius(traversal, query.lower_rdists[output_indices[lane]]),
            )
            inner = traversal.limits[COORD_INNER + lane], traversal.limits[LEAF_INNER + lane]
            set_query_radius(
                traversal,
                lane,
                rdist_to_radius(traversal, query.upper_rdists[output_indices[lane]]),
            )
            traversal.limits[COORD_INNER + lane], traversal.limits[LEAF_INNER + lane] = inner
            if traversal.mode:
                set_inner_rdist(traversal.exact, lane, query.lower_rdists[output_indices[lane]])
                set_outer_rdist(
                    traversal.exact,
                    lane,
                    query.upper_rdists[output_indices[lane]],
                    np.int64(SENTINEL),
                    True,
                )
            candidates.sizes[lane] = weights_below[lane] = 0
        _traverse_tree(traversal, (query.weight_query, candidates))
        if not complete_item(traversal, batch, item):
            continue
        for lane in range(count):
            i = np.int64(output_indices[lane])
            k = knn_query.n_neighbors - weights_below[lane]
            candidate_weight = np.int64(candidates.sizes[lane])
            if knn_query.counts.size:
                positions = get_candidate_list(candidates, lane)[1]
                candidate_weight = np.int64(0)
                for entry in range(candidates.sizes[lane]):
                    candidate_weight += offset_pointer(knn_query.counts, positions[entry])[0]
            knn_query.rdists[i] = np.nan
            if traversal.state[ACTIVE_MASK] >> lane & 1 and 0 < k <= candidate_weight:
                write_knn_result(traversal, candidates, knn_query, lane, k, i)
                if not query.lower_rdists[i] <= knn_query.rdists[i] <= query.upper_rdists[i]:
                    knn_query.rdists[i] = np.nan
