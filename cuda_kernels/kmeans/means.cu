// Cluster means from fixed-point sums.
#include "means.cuh"

// Launch: one block per cluster.
extern "C" __global__ void compute_cluster_means(FixedPointSums sums, RowView centers,
                                                 const double* prior_weights, void* out,
                                                 double* iteration_stats) {
  for (i64 c = blockIdx.x; c < sums.n_clusters; c += gridDim.x)
    compute_mean(sums, centers, c, prior_weights, out, iteration_stats);
}
