// Merging of reciprocal nearest neighbors (`merge_reciprocal_neighbors` in
// gpucluster/backend/protocols/hierarchy.py). The kernels run in file order.
// Launch: the last two take one warp per `items_per_warp` elements of `active_ids`.
#include "common.cuh"

struct NearestClusters {
  int* neighbors;
  double* costs;
  double* heights;
};

struct Merges {
  int* first;
  int* second;
  double* heights;
};

// Launch: one thread per query.
extern "C" __global__ void scatter_nearest(NearestClusters nearest, const int* query_ids,
                                           const int* neighbors, const double* costs, int count) {
  for (i64 i = get_thread_index(); i < count; i += get_thread_count()) {
    nearest.neighbors[query_ids[i]] = neighbors[i];
    nearest.costs[query_ids[i]] = costs[i];
  }
}

enum { NEEDS_QUERY, ACTIVE, MERGES, STATE_COUNT };

// Warp-collective. Call `visit(state, cluster_id, ballot)` for each state and each 32 clusters of
// the warp's range.
template <typename Visit>
__device__ inline void for_each_cluster_state(const NearestClusters& nearest, const int* active_ids,
                                              int count, i64 start, int items_per_warp,
                                              Visit visit) {
  for (i64 i = start + get_lane_index();
       i - get_lane_index() < min(start + items_per_warp, (i64)count); i += 32) {
    int cluster_id = active_ids[min(i, count - 1ll)];
    int neighbor = nearest.neighbors[cluster_id];
    int second_neighbor = nearest.neighbors[neighbor];
    bool remains_active = i < count && (second_neighbor != cluster_id || cluster_id <= neighbor);
    // False for a cluster that is its own neighbor.
    bool participates = remains_active && second_neighbor != neighbor;
    visit(NEEDS_QUERY, cluster_id,
          __ballot_sync(FULL_WARP_MASK,
                        participates && nearest.neighbors[second_neighbor] == neighbor));
    visit(ACTIVE, cluster_id, __ballot_sync(FULL_WARP_MASK, remains_active));
    visit(MERGES, cluster_id,
          __ballot_sync(FULL_WARP_MASK, participates && second_neighbor == cluster_id));
  }
}

// `state_counts` is (warps, STATE_COUNT).
extern "C" __global__ void count_cluster_states(NearestClusters nearest, const int* active_ids,
                                                int count, int items_per_warp, int* state_counts) {
  for (i64 warp = get_thread_index() / 32; warp * items_per_warp < count;
       warp += get_thread_count() / 32) {
    int state_count = 0;
    for_each_cluster_state(nearest, active_ids, count, warp * items_per_warp, items_per_warp,
                           [&](int state, int, unsigned ballot) {
                             if (state == get_lane_index()) state_count += __popc(ballot);
                           });
    if (get_lane_index() < STATE_COUNT)
      state_counts[warp * STATE_COUNT + get_lane_index()] = state_count;
  }
}

// Appends to `merges` after its first `merge_count` entries. `list_lengths` receives the lengths of
// `query_ids` and `next_active_ids`.
extern "C" __global__ void compact_cluster_lists(NearestClusters nearest, const int* active_ids,
                                                 int count, int items_per_warp,
                                                 const int* state_counts, int* query_ids,
                                                 int* next_active_ids, Merges merges,
                                                 int merge_count, int* list_lengths) {
  for (i64 warp = get_thread_index() / 32; warp * items_per_warp < count;
       warp += get_thread_count() / 32) {
    int offsets[STATE_COUNT] = {};
#pragma unroll
    for (int state = 0; state < STATE_COUNT; state++) {
      for (int earlier_warp = get_lane_index(); earlier_warp < warp; earlier_warp += 32)
        offsets[state] += state_counts[earlier_warp * STATE_COUNT + state];
      offsets[state] = group_sum(offsets[state]);
    }
    for_each_cluster_state(
        nearest, active_ids, count, warp * items_per_warp, items_per_warp,
        [&](int state, int cluster_id, unsigned ballot) {
          int index = offsets[state] + count_lower_lanes(ballot);
          offsets[state] += __popc(ballot);
          if (!(ballot >> get_lane_index() & 1)) return;
          if (state == MERGES) {
            int absorbed = nearest.neighbors[cluster_id];
            double height = fmax(nearest.costs[cluster_id],
                                 fmax(nearest.heights[cluster_id], nearest.heights[absorbed]));
            merges.first[merge_count + index] = cluster_id;
            merges.second[merge_count + index] = absorbed;
            merges.heights[merge_count + index] = nearest.heights[cluster_id] = height;
          } else {
            (state == NEEDS_QUERY ? query_ids : next_active_ids)[index] = cluster_id;
          }
        });
    if ((warp + 1) * items_per_warp >= count && get_lane_index() == 0) {
      list_lengths[NEEDS_QUERY] = offsets[NEEDS_QUERY];
      list_lengths[ACTIVE] = offsets[ACTIVE];
    }
  }
}
