// Affinity propagation. gpucluster/backend/protocols/affinity_propagation.py has the formulas.
// Launcher constant: REAL, the type of the similarities.
#include "common.cuh"

constexpr int PREFETCH_COUNT = 4;      // columns that a thread loads before it uses any
constexpr int THREADS_PER_COLUMN = 8;  // threads that reduce the partial sums of one column

struct MessageState {
  double* r;           // responsibilities (n_samples, width)
  double* a;           // availabilities (n_samples, width); the diagonal lags by one step
  double* diagonal_a;  // (n_samples,) the current a[k, k]
  double* sums;        // (n_samples,) the reduced `partials`
  double* partials;    // (blocks of update_messages, width), zero between steps
  i64 width;
  int n_samples;
  double damping;
};

struct TopTwo {
  double first;
  double second;
};

__device__ inline double clamp_to_zero(double value) { return value > 0 ? value : 0; }

__device__ inline TopTwo warp_top_two(TopTwo best) {
  for (int step = 16; step; step /= 2) {
    double first = __shfl_xor_sync(FULL_WARP_MASK, best.first, step);
    double second = __shfl_xor_sync(FULL_WARP_MASK, best.second, step);
    best = {fmax(first, best.first), fmax(fmin(first, best.first), fmax(second, best.second))};
  }
  return best;
}

__device__ inline TopTwo block_top_two(TopTwo best) {
  __shared__ TopTwo warp_results[32];
  best = warp_top_two(best);
  if (get_lane_index() == 0) warp_results[threadIdx.x / 32] = best;
  __syncthreads();
  best = {-infinity(), -infinity()};
  if (get_lane_index() < blockDim.x / 32) best = warp_results[get_lane_index()];
  __syncthreads();
  return warp_top_two(best);
}

// Each value is read from device memory once: between the two passes over a row, its first
// `cached_count` responsibilities and similarities stay in shared memory, and the others in cache.
// Launch: one block per row, with dynamic shared memory for `cached_count` doubles and REALs.
// Races: none; a column always maps to the same thread, the only one that accesses its cached
//   values and its partial sum.
extern "C" __global__ void __launch_bounds__(1024)
    update_messages(const REAL* similarities, MessageState state, int cached_count) {
  double* cached_r = (double*)get_dynamic_shared();
  REAL* cached_s = (REAL*)(cached_r + cached_count);
  double* partial = state.partials + blockIdx.x * state.width;
  double update_weight = 1 - state.damping;
  int stride = blockDim.x;
  for (int i = blockIdx.x; i < state.n_samples; i += gridDim.x) {
    const REAL* row_s = similarities + (i64)i * state.n_samples;
    double* row_r = state.r + i * state.width;
    double* row_a = state.a + i * state.width;
    TopTwo thread_top = {-infinity(), -infinity()};
    int thread_argmax = -1;
    for (int base = threadIdx.x; base < state.n_samples; base += PREFETCH_COUNT * stride) {
      REAL s[PREFETCH_COUNT];
      double r[PREFETCH_COUNT];
      double a[PREFETCH_COUNT];
      double sum[PREFETCH_COUNT];
#pragma unroll
      for (int u = 0; u < PREFETCH_COUNT; u++) {
        int k = min(base + u * stride, state.n_samples - 1);
        s[u] = row_s[k];
        bool is_valid = base + u * stride < state.n_samples;
        r[u] = is_valid ? row_r[k] : 0;
        a[u] = is_valid ? *(k == i ? state.diagonal_a + k : row_a + k) : 0;
        sum[u] = state.sums[k];
      }
#pragma unroll
      for (int u = 0; u < PREFETCH_COUNT; u++) {
        int k = base + u * stride;
        if (k >= state.n_samples) break;
        if (k != i)
          a[u] = a[u] * state.damping - clamp_to_zero(clamp_to_zero(r[u]) - sum[u]) * update_weight;
        row_a[k] = a[u];
        if (k < cached_count) {
          cached_r[k] = r[u];
          cached_s[k] = s[u];
        }
        double value = a[u] + to_double(s[u]);
        if (value > thread_top.second) {
          thread_top.second = fmin(value, thread_top.first);
          if (value > thread_top.first) {
            thread_top.first = value;
            thread_argmax = k;
          }
        }
      }
    }

    // If several threads hold the maximum, best.second equals best.first.
    TopTwo best = block_top_two(thread_top);
    if (thread_top.first != best.first) thread_argmax = -1;
    for (int base = threadIdx.x; base < state.n_samples; base += PREFETCH_COUNT * stride) {
      double r[PREFETCH_COUNT];
      double sum[PREFETCH_COUNT];
#pragma unroll
      for (int u = 0; u < PREFETCH_COUNT; u++) {
        int k = base + u * stride;
        r[u] = 0;
        if (k >= state.n_samples) continue;
        double s = to_double(k < cached_count ? cached_s[k] : row_s[k]);
        double old_r = k < cached_count ? cached_r[k] : row_r[k];
        r[u] = old_r * state.damping +
               (s - (k == thread_argmax ? best.second : best.first)) * update_weight;
      }
#pragma unroll
      for (int u = 0; u < PREFETCH_COUNT; u++) {
        int k = base + u * stride;
        sum[u] = r[u] > 0 || k == i ? partial[k] : 0;
      }
#pragma unroll
      for (int u = 0; u < PREFETCH_COUNT; u++) {
        int k = base + u * stride;
        if (k < state.n_samples) row_r[k] = r[u];
        if (r[u] > 0 || k == i) partial[k] = sum[u] + r[u];
      }
    }
  }
}

// Reduce and clear the partial sums, update a[k, k], and write a[k, k] + r[k, k] to out[k].
// Launch: THREADS_PER_COLUMN threads per column. Four adjacent lanes read one 32-byte sector.
extern "C" __global__ void reduce_message_sums(MessageState state, int block_count, double* out) {
  constexpr int COLUMNS_PER_WARP = 32 / THREADS_PER_COLUMN;
  for (i64 first = get_thread_index() / 32 * COLUMNS_PER_WARP; first < state.n_samples;
       first += get_thread_count() / THREADS_PER_COLUMN) {
    i64 k = first + get_lane_index() % COLUMNS_PER_WARP;
    double sum = 0;
    for (int base = get_lane_index() / COLUMNS_PER_WARP; k < state.n_samples && base < block_count;
         base += 2 * PREFETCH_COUNT * THREADS_PER_COLUMN) {
      double partials[2 * PREFETCH_COUNT];
#pragma unroll
      for (int u = 0; u < 2 * PREFETCH_COUNT; u++) {
        int block = base + u * THREADS_PER_COLUMN;
        partials[u] = block < block_count ? state.partials[block * state.width + k] : 0;
      }
#pragma unroll
      for (int u = 0; u < 2 * PREFETCH_COUNT; u++) {
        sum += partials[u];
        if (partials[u] != 0) state.partials[(base + u * THREADS_PER_COLUMN) * state.width + k] = 0;
      }
    }
    for (int step = 16; step >= COLUMNS_PER_WARP; step /= 2)
      sum += __shfl_xor_sync(FULL_WARP_MASK, sum, step);
    if (get_lane_index() < COLUMNS_PER_WARP && k < state.n_samples) {
      double r = state.r[k * state.width + k];
      double a = state.diagonal_a[k] * state.damping - (r - sum) * (1 - state.damping);
      state.sums[k] = sum;
      state.diagonal_a[k] = a;
      out[k] = a + r;
    }
  }
}

// out[j]: the sum of the similarities to row order[j] from all members of its cluster.
// Launch: one thread per row.
extern "C" __global__ void sum_cluster_similarities(const REAL* similarities, int n,
                                                    const i64* order, const i64* offsets,
                                                    const i64* clusters, REAL* out) {
  for (i64 j = get_thread_index(); j < n; j += get_thread_count()) {
    REAL sum = 0;
    for (i64 i = offsets[clusters[j]]; i < offsets[clusters[j] + 1]; i++)
      sum += similarities[order[i] * n + order[j]];
    out[j] = sum;
  }
}
