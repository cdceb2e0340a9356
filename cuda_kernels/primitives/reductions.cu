// Single-pass reductions over a matrix.
// Launcher constant: INPUT_DTYPE, the dtype code of X.
#include "norms.cuh"

// range_bits[0]: the bits of the maximum magnitude, with NaN above infinity.
// range_bits[1]: the negated bits of the minimum nonzero magnitude.
// Launch: one thread per element.
// Needs: `range_bits` zeroed.
extern "C" __global__ void compute_magnitude_range(RowView X, i64 count, u64* range_bits) {
  X.type = INPUT_DTYPE;
  u64 max_bits = 0;
  u64 negated_min_bits = 0;
#pragma unroll 4
  for (i64 i = get_thread_index(); i < count; i += get_thread_count()) {
    u64 magnitude_bits = __double_as_longlong(load_value(X, i)) & (~0ull >> 1);
    max_bits = max(max_bits, magnitude_bits);
    negated_min_bits = max(negated_min_bits, 0 - magnitude_bits);
  }
  max_bits = warp_max(max_bits);
  negated_min_bits = warp_max(negated_min_bits);
  if (get_lane_index() == 0) {
    atomicMax(range_bits, max_bits);
    atomicMax(range_bits + 1, negated_min_bits);
  }
}

// Launch: eight threads per row.
extern "C" __global__ void compute_dense_inverse_norms(RowView X, double* out) {
  X.type = INPUT_DTYPE;
  for (i64 i = get_thread_index() / 8; i < X.n_samples; i += get_thread_count() / 8) {
    double inverse = compute_inverse_norm(X, i);
    if (threadIdx.x % 8 == 0) out[i] = inverse;
  }
}

// Sums in the order of compute_dense_inverse_norms, so dense and CSR rows have identical norms.
// Launch: eight threads per row.
extern "C" __global__ void compute_sparse_inverse_norms(RowView X, double* out) {
  X.type = INPUT_DTYPE;
  for (i64 i = get_thread_index() / 8; i < X.n_samples; i += get_thread_count() / 8) {
    double inverse = compute_safe_inverse_norm([&](double rescale) {
      i64 entry = X.indptr[i];
      i64 stop = X.indptr[i + 1];
      double total = 0;
      for (; entry < stop && X.indices[entry] < (X.n_features & -8); entry++)
        if (X.indices[entry] % 8 == threadIdx.x % 8)
          total += compute_term(COSINE, load_value(X, entry) * rescale);
      total = group_sum(total, 8);
      for (; entry < stop; entry++) total += compute_term(COSINE, load_value(X, entry) * rescale);
      return total;
    });
    if (threadIdx.x % 8 == 0) out[i] = inverse;
  }
}

template <int LANES>
__device__ inline void store_assigned_rdists(const RowView& X, const RowView& Y, const int* labels,
                                             double* out) {
  for (i64 i = get_thread_index() / LANES; i < X.n_samples; i += get_thread_count() / LANES) {
    double rdist = compute_rdist_vectorized<LANES>(X, i, Y, labels[i]);
    if (threadIdx.x % LANES == 0) out[i] = rdist;
  }
}

// Launch: `lanes` threads per row, 1 or 8.
extern "C" __global__ void compute_assigned_rdists(RowView X, RowView Y, const int* labels,
                                                   int lanes, double* out) {
  X.type = INPUT_DTYPE;
  if (lanes == 8)
    store_assigned_rdists<8>(X, Y, labels, out);
  else
    store_assigned_rdists<1>(X, Y, labels, out);
}

// out[block][0][f] and out[block][1][f]: a block's partial sums of X[:, f] - origin[f] and of its
// square. The order of summation depends only on the launch shape.
// Launch: 256 threads per block, of which `threads_per_row` (a power of two) read one row.
extern "C" __global__ void __launch_bounds__(256)
    compute_moments(RowView X, const double* origin, int threads_per_row, double* out) {
  __shared__ double partial[2][256];
  X.type = INPUT_DTYPE;
  for (int first_feature = 0; first_feature < X.n_features; first_feature += threads_per_row) {
    int f = first_feature + threadIdx.x % threads_per_row;
    double sum = 0;
    double squares = 0;
    for (i64 i = get_thread_index() / threads_per_row, step = get_thread_count() / threads_per_row;
         f < X.n_features && i < X.n_samples; i += step) {
      double offset = load_value(X, i * X.n_features + f) * get_row_scale(X, i) - origin[f];
      sum += offset;
      squares += offset * offset;
    }
    partial[0][threadIdx.x] = sum;
    partial[1][threadIdx.x] = squares;
    __syncthreads();
    if (threadIdx.x < threads_per_row && f < X.n_features) {
      for (int other = threadIdx.x + threads_per_row; other < 256; other += threads_per_row) {
        sum += partial[0][other];
        squares += partial[1][other];
      }
      out[2ll * blockIdx.x * X.n_features + f] = sum;
      out[(2ll * blockIdx.x + 1) * X.n_features + f] = squares;
    }
    __syncthreads();
  }
}
