// Matrix products with blocks: row-major float64 arrays whose width is a multiple of 8.
#include "packed.cuh"

using Pair = Vector<double>;

struct ScaledBlock {
  double factor;
  const double* block;  // or null
};

// The horizontal concatenation of up to three blocks of equal shape.
struct BlockList {
  const double* first;
  const double* second;
  const double* third;
  int count;
  int width;
};

__device__ inline const double* get_block(const BlockList& blocks, int part) {
  return part == 0 ? blocks.first : part == 1 ? blocks.second : blocks.third;
}

__device__ inline Pair load_pair(const double* values, i64 index) {
  return *(const Pair*)(values + index);
}

__device__ inline void add_scaled(Pair& total, double factor, Pair values) {
  total.elements[0] = fma(factor, values.elements[0], total.elements[0]);
  total.elements[1] = fma(factor, values.elements[1], total.elements[1]);
}

constexpr int LOADS_IN_FLIGHT = 4;

// out = gain * matrix @ block + first + second. Each thread issues LOADS_IN_FLIGHT loads before it
// uses any.
// Launch: 2^shift threads per row, which read adjacent pairs of columns.
extern "C" __global__ void multiply_sparse(const double* data, const int* indices,
                                           const i64* indptr, int n, const double* block, int q,
                                           int shift, double gain, ScaledBlock first,
                                           ScaledBlock second, double* out) {
  for (i64 row = get_thread_index() >> shift; row < n; row += get_thread_count() >> shift) {
    i64 begin = indptr[row];
    i64 end = indptr[row + 1];
    for (int j = 2 * (threadIdx.x & ((1 << shift) - 1)); j < q; j += 2 << shift) {
      Pair total = {};
      Pair result = {};
      if (first.block) add_scaled(result, first.factor, load_pair(first.block, row * q + j));
      if (second.block) add_scaled(result, second.factor, load_pair(second.block, row * q + j));
      for (i64 entry = begin; entry < end; entry += LOADS_IN_FLIGHT) {
        double weights[LOADS_IN_FLIGHT];
        Pair pairs[LOADS_IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
          i64 index = min(entry + i, end - 1);
          weights[i] = data[index];
          pairs[i] = load_pair(block, (i64)indices[index] * q + j);
        }
#pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++)
          add_scaled(total, entry + i < end ? weights[i] : 0.0, pairs[i]);
      }
      add_scaled(result, gain, total);
      *(Pair*)(out + row * q + j) = result;
    }
  }
}

// A 4 x 4 tile of a result, in one thread's registers.
struct RegisterTile {
  Pair elements[4][2] = {};

  __device__ void add(int row, double factor, Pair low, Pair high) {
    add_scaled(elements[row][0], factor, low);
    add_scaled(elements[row][1], factor, high);
  }

  __device__ void store(double* origin, i64 stride, i64 rows) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      Pair* target = (Pair*)(origin + i * stride);
      if (i < rows) {
        target[0] = elements[i][0];
        target[1] = elements[i][1];
      }
    }
  }
};

// out = blocks @ coefficients. Adjacent threads share rows and read whole 32-byte sectors.
// Launch: one thread per RegisterTile.
extern "C" __global__ void multiply_blocks(BlockList blocks, int n, const double* coefficients,
                                           int q, double* out) {
  int column_tile_count = q / 4;
  int p = blocks.width;
  for (i64 job = get_thread_index(); job < (i64)((n + 3) / 4) * column_tile_count;
       job += get_thread_count()) {
    i64 first_row = job / column_tile_count * 4;
    int first_column = job % column_tile_count * 4;
    RegisterTile tile;
    for (int part = 0; part < blocks.count; part++) {
      const double* rows = get_block(blocks, part);
      for (int k = 0; k < p; k += 4) {
        Pair x[4][2];
#pragma unroll
        for (int i = 0; i < 4; i++) {
          i64 index = min(first_row + i, (i64)n - 1) * p + k;
          x[i][0] = load_pair(rows, index);
          x[i][1] = load_pair(rows, index + 2);
        }
#pragma unroll
        for (int e = 0; e < 4; e++) {
          i64 index = ((i64)part * p + k + e) * q + first_column;
          Pair low = load_pair(coefficients, index);
          Pair high = load_pair(coefficients, index + 2);
#pragma unroll
          for (int i = 0; i < 4; i++) tile.add(i, x[i][e / 2].elements[e % 2], low, high);
        }
      }
    }
    tile.store(out + first_row * q + first_column, q, n - first_row);
  }
}

// partial[s] = blocks.T @ other over rows s, s + split_count, ... Adjacent threads read adjacent
// columns, then adjacent rows.
// Launch: one thread per split and RegisterTile.
extern "C" __global__ void compute_gram_matrix(BlockList blocks, int n, const double* other, int q,
                                               int split_count, double* partial) {
  int column_tile_count = q / 4;
  int p = blocks.width;
  int row_tile_count = blocks.count * p / 4;
  for (i64 job = get_thread_index(); job < (i64)split_count * row_tile_count * column_tile_count;
       job += get_thread_count()) {
    int first_column = job % column_tile_count * 4;
    int first_row = job / column_tile_count % row_tile_count * 4;
    int split = job / column_tile_count / row_tile_count;
    const double* rows = get_block(blocks, first_row / p) + first_row % p;
    RegisterTile tile;
#pragma unroll 2
    for (i64 row = split; row < n; row += split_count) {
      Pair x[2] = {load_pair(rows, row * p), load_pair(rows, row * p + 2)};
      Pair low = load_pair(other, row * q + first_column);
      Pair high = load_pair(other, row * q + first_column + 2);
#pragma unroll
      for (int i = 0; i < 4; i++) tile.add(i, x[i / 2].elements[i % 2], low, high);
    }
    tile.store(partial + ((i64)split * 4 * row_tile_count + first_row) * q + first_column, q, 4);
  }
}
