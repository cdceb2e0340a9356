// The weighted median of each cluster and column, by radix selection without moving any value.
// Launcher constant: INPUT_DTYPE.
#include "exact_distance.cuh"

constexpr int MAX_BLOCK_SIZE = 1024;
constexpr int MAX_STRIP_WIDTH = 8;
constexpr int BIN_COUNT = 256;
constexpr int LOADS_IN_FLIGHT = 4;  // one block handles a whole cluster, so it is latency-bound
// A narrower dtype fills only the top 35 bits of a float64.
constexpr int KEY_BITS = INPUT_DTYPE == FLOAT64 ? 64 : 40;
constexpr u64 SIGN_BIT = 1ull << 63;

// An unsigned key with the same order as `value`.
__device__ inline u64 encode_key(double value) {
  u64 bits = value == 0 ? 0 : __double_as_longlong(value);
  return (bits & SIGN_BIT ? ~bits : bits | SIGN_BIT) >> (64 - KEY_BITS);
}

__device__ inline double decode_key(u64 key) {
  u64 ordered = key << (64 - KEY_BITS);
  return __longlong_as_double(ordered & SIGN_BIT ? ordered ^ SIGN_BIT : ~key << (64 - KEY_BITS));
}

// Cluster c has the rows members[offsets[c]..offsets[c + 1]], whose `fixed_point_weights` are
// positive (null: all 1). Each pass builds a weighted histogram of the next key byte and selects
// the median's bin.
// Launch: 256 to MAX_BLOCK_SIZE threads; one block per cluster and strip of `strip_width` (1, 2, 4
//   or 8) columns.
// Needs: `out` holds the old centers and `cluster_weights` zeros; empty clusters write neither.
extern "C" __global__ void __launch_bounds__(MAX_BLOCK_SIZE)
    compute_cluster_medians(RowView X, const i64* members, const i64* offsets,
                            const i64* fixed_point_weights, int k, int strip_width, void* out,
                            i64* cluster_weights) {
  __shared__ u64 histograms[MAX_STRIP_WIDTH][BIN_COUNT + 1];
  __shared__ u64 prefixes[MAX_STRIP_WIDTH];   // the leading bytes of the lower median
  __shared__ u64 next_keys[MAX_STRIP_WIDTH];  // the minimum key above it
  X.type = INPUT_DTYPE;
  int lane = threadIdx.x % strip_width;
  int strip_count = (X.n_features + strip_width - 1) / strip_width;
  for (i64 job = blockIdx.x; job < (i64)k * strip_count; job += gridDim.x) {
    int c = job / strip_count;
    int f = job % strip_count * strip_width + lane;
    i64 start = offsets[c];
    i64 stop = offsets[c + 1];
    if (start == stop) continue;
    bool is_leader = threadIdx.x < strip_width && f < X.n_features;
    auto for_each_key = [&](auto visit) {
      int stride = blockDim.x / strip_width;
      for (i64 i = start + threadIdx.x / strip_width; f < X.n_features && i < stop;
           i += LOADS_IN_FLIGHT * stride) {
        i64 rows[LOADS_IN_FLIGHT];
        double values[LOADS_IN_FLIGHT];
#pragma unroll
        for (int j = 0; j < LOADS_IN_FLIGHT; j++) {
          rows[j] = members[min(i + j * stride, stop - 1)];
          values[j] = load_value(X, rows[j] * X.n_features + f);
        }
#pragma unroll
        for (int j = 0; j < LOADS_IN_FLIGHT; j++)
          if (i + j * stride < stop) visit(encode_key(values[j]), rows[j]);
      }
    };

    u64 prefix = 0;
    u64 total = 0;
    u64 weight_below = 0;
    u64 weight_through = 0;
    for (int shift = KEY_BITS - 8; shift >= 0; shift -= 8) {
      for (int column = 0; threadIdx.x < BIN_COUNT && column < strip_width; column++)
        histograms[column][threadIdx.x] = 0;
      __syncthreads();
      for_each_key([&](u64 key, i64 row) {
        if (key >> shift >> 8 == prefix)
          atomic_add_shared(&histograms[lane][key >> shift & (BIN_COUNT - 1)],
                            fixed_point_weights ? fixed_point_weights[row] : 1);
      });
      __syncthreads();
      if (is_leader) {
        for (int bin = 0; shift == KEY_BITS - 8 && bin < BIN_COUNT; bin++)
          total += histograms[lane][bin];
        int bin = 0;
        while (2 * (weight_through = weight_below + histograms[lane][bin]) < total) {
          weight_below = weight_through;
          bin++;
        }
        prefixes[lane] = prefix << 8 | bin;
        next_keys[lane] = ~0ull;
      }
      __syncthreads();
      if (f < X.n_features) prefix = prefixes[lane];
    }

    bool splits_evenly = is_leader && 2 * weight_through == total;
    if (__syncthreads_or(splits_evenly)) {
      u64 min_key = ~0ull;
      for_each_key([&](u64 key, i64) { min_key = key > prefix ? min(min_key, key) : min_key; });
      if (min_key != ~0ull) atomicMin(&next_keys[lane], min_key);
      __syncthreads();
    }
    if (is_leader) {
      double median = decode_key(prefix);
      if (splits_evenly) median = median / 2 + decode_key(next_keys[lane]) / 2;
      store_value(out, X, (i64)c * X.n_features + f, median);
      if (f == 0) cluster_weights[c] = total;
    }
  }
}
