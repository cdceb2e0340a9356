// Per-cluster sums. The members of cluster c are order[offsets[c]..offsets[c + 1]].
// Launcher constant: REAL.
#include "common.cuh"

// `lanes` threads, a power of two, cooperate, and all receive the result.
__device__ inline double sum_segment(const REAL* values, const i64* order, const i64* offsets,
                                     i64 c, double slope, int lanes) {
  double sum = 0;
  for (i64 j = offsets[c] + (threadIdx.x & (lanes - 1)); j < offsets[c + 1]; j += lanes)
    sum += to_double(values[order[j]]) * slope;
  return group_sum(sum, lanes);
}

// The value of cluster c is coefficients[c] * (its distance sum) + coefficients[k + c]. out[i] is
// that of row i's own cluster, and out[n + i] the minimum over the other clusters.
// Launch: one warp per row, with one group of `lanes` threads per cluster.
extern "C" __global__ void reduce_distances_by_cluster(const REAL* distances, int n, i64 m,
                                                       const int* labels, const i64* order,
                                                       const i64* offsets, int k,
                                                       const double* coefficients, int lanes,
                                                       double* out) {
  for (i64 i = get_thread_index() / 32; i < n; i += get_thread_count() / 32) {
    double min_value = infinity();
    for (i64 c = get_lane_index() / lanes; c < k; c += 32 / lanes) {
      double value = sum_segment(distances + i * m, order, offsets, c, coefficients[c], lanes) +
                     coefficients[k + c];
      if (c != labels[i])
        min_value = fmin(min_value, value);
      else if (get_lane_index() % lanes == 0)
        out[i] = value;
    }
    min_value = warp_min(min_value);
    if (get_lane_index() == 0) out[n + i] = min_value;
  }
}

// Launch: one warp per cluster.
extern "C" __global__ void sum_by_label(const REAL* values, const i64* order, const i64* offsets,
                                        int k, double* out) {
  for (i64 c = get_thread_index() / 32; c < k; c += get_thread_count() / 32) {
    double sum = sum_segment(values, order, offsets, c, 1.0, 32);
    if (get_lane_index() == 0) out[c] = sum;
  }
}
