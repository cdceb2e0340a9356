// Merging of Ward clusters, and brute-force search for their nearest neighbors.
// Launcher constant: INPUT_DTYPE.
#include "ward_clusters.cuh"

// Merge absorbed[i] into kept[i]. If `absorbed` is null, only compute the approximate centroids.
// Launch: `lanes` threads per cluster, a power of two up to 32.
extern "C" __global__ void merge_centroids(RowView X, WardClusters clusters, const int* kept,
                                           const int* absorbed, int count, int lanes) {
  X.type = INPUT_DTYPE;
  int lane = threadIdx.x & (lanes - 1);
  for (i64 i = get_thread_index() / lanes; i < count; i += get_thread_count() / lanes) {
    int a = kept[i];
    int b = absorbed ? absorbed[i] : a;
    double fraction = 0;
    if (absorbed && lane == 0) {
      clusters.sizes[a] += clusters.sizes[b];
      fraction = (double)clusters.sizes[b] / clusters.sizes[a];
      clusters.sizes[b] = SENTINEL;
    }
    fraction = __shfl_sync(get_group_mask(lanes), fraction, get_lane_index() - lane);
    for (int f = lane; f < X.n_features; f += lanes) {
      i64 index = (i64)a * X.n_features + f;
      if (absorbed)
        clusters.offsets[index] -= get_centroid_difference(X, clusters, a, b, f) * fraction;
      double value =
          (load_value(X, index) * X.scale - clusters.origin[f] + clusters.offsets[index]) *
          clusters.rdist_to_packed_scale;
      clusters.approx_centroids[index] =
          fmin(fmax(value, -(double)CLAMP_LIMIT), (double)CLAMP_LIMIT);
    }
  }
}

constexpr int MAX_BRUTE_FORCE_BLOCK_SIZE = 512;

// Compute the merge cost to every other active cluster, with `lanes` (1 or 8) threads for each.
// Launch: one block per query, of up to MAX_BRUTE_FORCE_BLOCK_SIZE threads.
extern "C" __global__ void __launch_bounds__(MAX_BRUTE_FORCE_BLOCK_SIZE)
    find_ward_neighbors_brute_force(RowView X, WardClusters clusters, const int* query_ids,
                                    int query_count, const int* active_ids, int count, int lanes,
                                    int* neighbors, double* costs) {
  __shared__ double warp_costs[MAX_BRUTE_FORCE_BLOCK_SIZE / 32];
  __shared__ int warp_ranks[MAX_BRUTE_FORCE_BLOCK_SIZE / 32];
  X.type = INPUT_DTYPE;
  for (i64 query = blockIdx.x; query < query_count; query += gridDim.x) {
    int cluster_id = query_ids[query];
    WardNeighbor best;
    for (i64 i = threadIdx.x / lanes; i < count; i += blockDim.x / lanes) {
      int other = active_ids[i];
      double cost = lanes == 1 ? compute_ward_cost<1>(X, clusters, cluster_id, other)
                               : compute_ward_cost<8>(X, clusters, cluster_id, other);
      if (other != cluster_id) best.update(cost, cluster_id ^ other);
    }
    warp_argmin(best.cost, best.rank);
    if (get_lane_index() == 0) {
      warp_costs[threadIdx.x / 32] = best.cost;
      warp_ranks[threadIdx.x / 32] = best.rank;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int warp = 1; warp < blockDim.x / 32; warp++)
        best.update(warp_costs[warp], warp_ranks[warp]);
      neighbors[query] = cluster_id ^ best.rank;
      costs[query] = best.cost;
    }
    __syncthreads();
  }
}
