// The nearest cluster of a small cluster, from the k-nearest-neighbor lists of its rows.
// docs/development/exactness.md derives the bound.
#include "linkage_matrix.cuh"
#include "exact_distance.cuh"

// Equal to the values in gpucluster/backend/cpu/hierarchy/knn_linkage.py.
constexpr double RELATIVE_MARGIN = 0x1p-30;
constexpr double MIN_RADIUS = 0x1p-960;

// Gains are rounded up to multiples of cluster_radius / GAIN_SCALE, for integer atomics.
constexpr double GAIN_SCALE = 0x1p30;

// Needs: a < b. A result above `threshold` may be only a lower bound.
__device__ inline double compute_linkage(const RowView& X, const DistanceEpilogue& epilogue,
                                         const KnnLinkageState& state, int a, int b,
                                         bool complete_linkage, double threshold) {
  double total = 0;
  for (int x = a; x >= 0; x = state.next_rows[x]) {
    for (int y = b; y >= 0; y = state.next_rows[y]) {
      double distance = state.precomputed ? load_value(X, (i64)x * X.n_features + y)
                                          : apply_epilogue(compute_rdist_vectorized<1>(X, x, X, y),
                                                           X.scale, epilogue);
      total = accumulate_linkage(total, distance, state.weights[x] * state.weights[y],
                                 complete_linkage);
      if (complete_linkage && total > threshold) return total;
    }
  }
  return complete_linkage ? total : total / (state.sizes[a] * state.sizes[b]);
}

// A hash table from cluster IDs to gains. `slot_count` is a power of two, and the table never
// fills.
struct GainTable {
  int* cluster_ids;
  unsigned* gains;
  int slot_count;

  __device__ void add(int cluster_id, unsigned gain) const {
    int slot = (unsigned)cluster_id * 0x9E3779B1u >> (__clz(slot_count) + 1);
    for (int old_id;
         (old_id = atomicCAS(cluster_ids + slot, -1, cluster_id)) != -1 && old_id != cluster_id;)
      slot = (slot + 1) & (slot_count - 1);
    atomicAdd(gains + slot, gain);
  }
};

// Launch: one block of 32 threads per query, with 8 * table_capacity bytes of dynamic shared
//   memory.
extern "C" __global__ void find_nearest_clusters_from_knn(RowView X, DistanceEpilogue epilogue,
                                                          KnnLinkageState state, int k,
                                                          const int* query_ids, int count,
                                                          int complete_linkage, int table_capacity,
                                                          int* nearest, double* linkages) {
  int lane = get_lane_index();
  for (i64 i = blockIdx.x; i < count; i += gridDim.x) {
    int query_id = query_ids[i];
    int first = query_id;
    int member_count = 0;
    double cluster_radius = 0;
    for (int row = query_id; row >= 0 && member_count <= MAX_KNN_CLUSTER_SIZE;
         row = state.next_rows[row], member_count++) {
      double radius = state.distances[(i64)row * k + k - 1];
      if (complete_linkage && radius > cluster_radius) first = row;
      cluster_radius = accumulate_linkage(
          cluster_radius, radius, state.weights[row] / state.sizes[query_id], complete_linkage);
    }
    if (member_count > MAX_KNN_CLUSTER_SIZE ||
        !(MIN_RADIUS < cluster_radius && cluster_radius < 1 / MIN_RADIUS)) {
      if (lane == 0) {
        nearest[i] = query_id;
        linkages[i] = 0;
      }
      continue;
    }

    GainTable table{(int*)get_dynamic_shared(), (unsigned*)get_dynamic_shared() + table_capacity,
                    2};
    while (table.slot_count < min(table_capacity, 2 * k * (complete_linkage ? 1 : member_count)))
      table.slot_count *= 2;
    __syncwarp();
    for (int slot = lane; slot < table.slot_count; slot += 32) {
      table.cluster_ids[slot] = -1;
      table.gains[slot] = 0;
    }
    __syncwarp();
    for (int row = first; row >= 0; row = complete_linkage ? -1 : state.next_rows[row]) {
      const double* distances = state.distances + (i64)row * k;
      double gain_factor =
          (complete_linkage ? 1 : state.weights[row] / state.sizes[query_id]) / cluster_radius;
      for (int j = lane; j < k - 1; j += 32) {
        int other = state.neighbors[(i64)row * k + j];
        int cluster_id = state.cluster_ids[other];
        double gain = gain_factor * (distances[k - 1] - distances[j]) * state.weights[other] /
                      state.sizes[cluster_id];
        if (cluster_id != query_id) table.add(cluster_id, (unsigned)(gain * GAIN_SCALE) + 1);
      }
    }
    __syncwarp();

    // Each lane evaluates its slot of maximum gain, until no lower bound is at most `best`.
    double max_linkage = cluster_radius * (1 - RELATIVE_MARGIN);
    double best = max_linkage;
    int rank = 0;  // the XOR of the two cluster IDs
    for (bool is_first_round = true;; is_first_round = false) {
      unsigned max_gain = 0;
      int best_slot = 0;
      for (int slot = lane; slot < table.slot_count; slot += 32)
        if (table.gains[slot] > max_gain) {
          max_gain = table.gains[slot];
          best_slot = slot;
        }
      bool is_candidate =
          max_gain && max_linkage - cluster_radius * (max_gain / GAIN_SCALE) <= best;
      if (!__ballot_sync(FULL_WARP_MASK, is_candidate)) break;
      // Its linkage prunes most other slots.
      if (is_first_round) is_candidate &= max_gain == warp_max(max_gain);
      if (is_candidate) {
        int cluster_id = table.cluster_ids[best_slot];
        table.gains[best_slot] = 0;
        double value = compute_linkage(X, epilogue, state, min(query_id, cluster_id),
                                       max(query_id, cluster_id), complete_linkage, best);
        if (value < best || (value == best && (query_id ^ cluster_id) < rank)) {
          best = value;
          rank = query_id ^ cluster_id;
        }
      }
      warp_argmin(best, rank);
    }
    if (lane == 0) {
      nearest[i] = query_id ^ rank;
      linkages[i] = best;
    }
  }
}
