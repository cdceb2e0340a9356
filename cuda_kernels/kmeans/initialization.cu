// The sequential part of a k-means++ round (see initialization.cuh). Weighted costs are summed in
// fixed point, so every device and schedule samples and selects the same candidates.
#include "initialization.cuh"

constexpr int BLOCK_SIZE = 1024;
constexpr int WARP_COUNT = BLOCK_SIZE / 32;

__device__ inline i64 to_fixed_point_cost(const KMeansPlusPlusState& seeds, int row, double cost,
                                          double scale) {
  return (i64)(seeds.weights[row] * cost * scale);
}

// Call `visit(row, cost)` for the rows whose cost candidate `slot` still lowers, among the mask
// words `first`, `first + step`, ...
template <typename Visit>
__device__ inline void for_each_closer_row(const KMeansPlusPlusState& seeds,
                                           const CandidatePool& pool, i64 slot, int first, int step,
                                           Visit visit) {
  for (int w = first; w < pool.word_count; w += step) {
    for (unsigned word = pool.masks[slot * pool.word_count + w]; word; word &= word - 1) {
      int row = 32 * w + __ffs(word) - 1;
      double cost = pool.new_costs[slot * seeds.n_samples + row];
      if (cost < seeds.costs[row]) visit(row, cost);
    }
  }
}

// Each warp computes the gain of one of the next candidates. All threads then scan the gains in
// order until n_local_trials are accepted. Selecting a seed invalidates the later gains, so they
// are recomputed.
__device__ inline void select_best_candidates(const KMeansPlusPlusState& seeds,
                                              const CandidatePool& pool,
                                              const double* rejection_uniforms) {
  __shared__ i64 gains[WARP_COUNT];  // -1: rejected
  double scale = *pool.fixed_point_scale;
  i64 count = *seeds.count;
  i64 best_gain = -1;
  int warp = threadIdx.x / 32;
  int trial_count = 0;
  int best = 0;
  for (int next = 0; next < pool.size && count < seeds.n_clusters;) {
    int slot = next + warp;
    i64 gain = -1;
    if (slot < pool.size &&
        !(rejection_uniforms[slot] * pool.costs[slot] > seeds.costs[pool.rows[slot]])) {
      gain = 0;
      for_each_closer_row(seeds, pool, slot, get_lane_index(), 32, [&](int row, double cost) {
        gain += to_fixed_point_cost(seeds, row, seeds.costs[row], scale) -
                to_fixed_point_cost(seeds, row, cost, scale);
      });
      gain = group_sum(gain);
    }
    if (get_lane_index() == 0) gains[warp] = gain;
    __syncthreads();
    for (int w = 0; w < WARP_COUNT && trial_count < seeds.n_local_trials; w++, next++) {
      trial_count += gains[w] >= 0;
      if (gains[w] > best_gain) {
        best_gain = gains[w];
        best = next;
      }
    }
    if (trial_count == seeds.n_local_trials) {
      for_each_closer_row(seeds, pool, best, threadIdx.x, BLOCK_SIZE,
                          [&](int row, double cost) { seeds.costs[row] = cost; });
      if (threadIdx.x == 0) {
        seeds.rows[count] = pool.rows[best];
        *seeds.count = count + 1;
      }
      count++;
      trial_count = 0;
      best_gain = -1;
    }
    __syncthreads();
  }
}

// Sample rows in proportion to weighted cost: binary search over the prefix sums of sections, then
// a linear search within the section.
__device__ inline void sample_candidates(const KMeansPlusPlusState& seeds,
                                         const CandidatePool& pool,
                                         const double* sampling_uniforms) {
  __shared__ i64 warp_values[WARP_COUNT];
  __shared__ i64 section_prefix_sums[BLOCK_SIZE];
  int n = seeds.n_samples;
  int lane = get_lane_index();
  int warp = threadIdx.x / 32;
  i64 max_bits = 0;
  for (i64 i = threadIdx.x; i < n; i += BLOCK_SIZE)
    max_bits = max(max_bits, __double_as_longlong(seeds.weights[i] * seeds.costs[i]));
  max_bits = warp_max(max_bits);
  if (lane == 0) warp_values[warp] = max_bits;
  __syncthreads();
  for (int w = 0; w < WARP_COUNT; w++) max_bits = max(max_bits, warp_values[w]);
  i64 exponent = 2 * 1023 + 60 - (max_bits >> 52) - (31 - __clz(n));
  double scale = __longlong_as_double(min(exponent, 2046ll) << 52);
  if (threadIdx.x == 0) *pool.fixed_point_scale = scale;

  // Thread t receives the inclusive prefix sum at section t. Its warp sums each section together.
  i64 section_length = ((n - 1) / (32 * BLOCK_SIZE) + 1) * 32;
  i64 prefix_sum = 0;
  for (int j = 0; j < 32 && (32 * warp + j) * section_length < n; j++) {
    i64 start = (32 * warp + j) * section_length;
    i64 sum = 0;
    for (i64 i = start + lane; i < min(start + section_length, (i64)n); i += 32)
      sum += to_fixed_point_cost(seeds, i, seeds.costs[i], scale);
    sum = group_sum(sum);
    prefix_sum += j <= lane ? sum : 0;
  }
  __syncthreads();
  if (lane == 31) warp_values[warp] = prefix_sum;
  __syncthreads();
  for (int w = 0; w < warp; w++) prefix_sum += warp_values[w];
  section_prefix_sums[threadIdx.x] = prefix_sum;
  __syncthreads();

  i64 total = section_prefix_sums[BLOCK_SIZE - 1];
  for (int slot = threadIdx.x; slot < pool.size; slot += BLOCK_SIZE) {
    i64 target = min((i64)(sampling_uniforms[slot] * total) + 1, total);
    int section = 0;
    for (int step = BLOCK_SIZE / 2; step; step /= 2)
      if (section_prefix_sums[section + step - 1] < target) section += step;
    int row = section * section_length;
    prefix_sum = section ? section_prefix_sums[section - 1] : 0;
    while ((prefix_sum += to_fixed_point_cost(seeds, row, seeds.costs[row], scale)) < target) row++;
    pool.rows[slot] = row;
    pool.costs[slot] = seeds.costs[row];
  }
}

// Finish one round using `rejection_uniforms` and start the next using `sampling_uniforms`. Each
// holds one uniform random number per candidate, or is null to skip that part.
// Launch: one block of 1024 threads.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)
    select_and_sample_candidates(KMeansPlusPlusState seeds, CandidatePool pool,
                                 const double* rejection_uniforms,
                                 const double* sampling_uniforms) {
  if (rejection_uniforms) select_best_candidates(seeds, pool, rejection_uniforms);
  if (sampling_uniforms) sample_candidates(seeds, pool, sampling_uniforms);
}
