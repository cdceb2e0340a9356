// Sums, histograms and importance sampling of weighted costs. Null `weights` mean all 1.
#include "common.cuh"

// Launch: one thread for each of the `count` partial sums.
extern "C" __global__ void compute_partial_sums(const double* values, const double* weights, i64 n,
                                                i64 count, double* out) {
  for (i64 slot = get_thread_index(); slot < count; slot += get_thread_count()) {
    i64 start = slot / PARTIAL_SUM_LANES * PARTIAL_SUM_CHUNK;
    i64 stop = min(n, start + PARTIAL_SUM_CHUNK);
    double total = 0;
#pragma unroll 8
    for (i64 i = start + slot % PARTIAL_SUM_LANES; i < stop; i += PARTIAL_SUM_LANES)
      total += weights ? values[i] * weights[i] : values[i];
    out[slot] = total;
  }
}

// Two histograms of the rows with positive weight: by the exponent field of the weighted cost, then
// by label.
// Launch: one thread per row; N_EXPONENTS + k ints of dynamic shared memory.
// Needs: `counts` zeroed.
extern "C" __global__ void compute_cost_histogram(const double* costs, const double* weights,
                                                  const int* labels, i64 n, int k, u64* counts) {
  int* block_counts = (int*)get_dynamic_shared();
  for (int bin = threadIdx.x; bin < N_EXPONENTS + k; bin += blockDim.x) block_counts[bin] = 0;
  __syncthreads();
  for (i64 i = get_thread_index(); i < n; i += get_thread_count()) {
    double weight = weights ? weights[i] : 1.0;
    if (weight == 0) continue;
    atomicAdd(block_counts + (__double_as_longlong(weight * costs[i]) >> 52), 1);
    atomicAdd(block_counts + N_EXPONENTS + labels[i], 1);
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < N_EXPONENTS + k; bin += blockDim.x)
    if (block_counts[bin]) atomicAdd(counts + bin, (u64)block_counts[bin]);
}

struct SamplingRates {
  double cost_rate;
  double weight_rate;
  const double* label_rates;
  u64 key;
};

// sample_weights[i]: the row's weight divided by its probability, or 0 if it is not sampled.
// Launch: one thread per row.
extern "C" __global__ void draw_importance_sample(const double* costs, const double* weights,
                                                  const int* labels, i64 n, SamplingRates rates,
                                                  double* sample_weights) {
  for (i64 i = get_thread_index(); i < n; i += get_thread_count()) {
    double weight = weights ? weights[i] : 1.0;
    double probability = weight * costs[i] * rates.cost_rate + weight * rates.weight_rate;
    probability += rates.label_rates[labels[i]];
    double uniform = (splitmix64(rates.key, i) >> 11) * 0x1p-53;
    sample_weights[i] = uniform < probability ? weight / fmin(probability, 1.0) : 0.0;
  }
}
