// Ward clusters. `WardClusters` in gpucluster/backend/protocols/hierarchy.py defines the fields and
// the merge cost.
#pragma once
#include "exact_distance.cuh"

struct WardClusters {
  double* offsets;
  int* sizes;
  float* approx_centroids;
  const double* origin;
  double rdist_to_packed_scale;
};

__device__ inline double get_centroid_difference(const RowView& X, const WardClusters& clusters,
                                                 i64 a, i64 b, int f) {
  i64 x = a * X.n_features + f;
  i64 y = b * X.n_features + f;
  return (load_value(X, x) * X.scale - load_value(X, y) * X.scale) +
         (clusters.offsets[x] - clusters.offsets[y]);
}

// LANES (1 or 8) threads cooperate, and all receive the result.
template <int LANES>
__device__ inline double compute_ward_cost(const RowView& X, const WardClusters& clusters, int a,
                                           int b) {
  double total = sum_in_cpu_order<LANES>(X.n_features, [&](int f) {
    return compute_term(EUCLIDEAN, get_centroid_difference(X, clusters, a, b, f));
  });
  double m = clusters.sizes[a];
  double n = clusters.sizes[b];
  return total * (2 * m * n / (m + n));
}

// The best neighbor so far, ordered by cost and then by `rank`, the XOR of the two cluster IDs.
struct WardNeighbor {
  double cost = infinity();
  int rank = SENTINEL;

  __device__ void update(double other_cost, int other_rank) {
    if (other_cost < cost || (other_cost == cost && other_rank < rank)) {
      cost = other_cost;
      rank = other_rank;
    }
  }
};
