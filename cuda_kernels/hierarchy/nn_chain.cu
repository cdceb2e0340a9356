// The nearest-neighbor chain algorithm on a dense linkage matrix.
#include "linkage_matrix.cuh"

constexpr int MIRROR_TILE_SIZE = 32;

// NaN, which marks a missing cluster and fails every comparison.
__device__ inline double get_missing_linkage() {
  return __longlong_as_double(0x7ff8000000000000ll);
}

// Convert the upper triangle from totals to linkages, and copy it to the lower triangle.
// Launch: one block per tile.
extern "C" __global__ void mirror_linkages(double* matrix, int m, i64 pitch, const double* sizes,
                                           int complete_linkage) {
  __shared__ double tile[MIRROR_TILE_SIZE][MIRROR_TILE_SIZE + 1];
  int tile_count = (m + MIRROR_TILE_SIZE - 1) / MIRROR_TILE_SIZE;
  int lane = get_lane_index();
  for (int tile_index = blockIdx.x; tile_index < tile_count * tile_count; tile_index += gridDim.x) {
    int first_row = tile_index / tile_count * MIRROR_TILE_SIZE;
    int first_column = tile_index % tile_count * MIRROR_TILE_SIZE;
    if (first_column < first_row) continue;
    __syncthreads();
    for (int row = threadIdx.x / 32; row < MIRROR_TILE_SIZE; row += blockDim.x / 32) {
      int i = first_row + row;
      int j = first_column + lane;
      if (j >= m || j < i) continue;
      double* element = matrix + i * pitch + j;
      tile[row][lane] = *element = i == j             ? get_missing_linkage()
                                   : complete_linkage ? *element
                                                      : *element / (sizes[i] * sizes[j]);
    }
    __syncthreads();
    for (int row = threadIdx.x / 32; row < MIRROR_TILE_SIZE; row += blockDim.x / 32) {
      int i = first_row + lane;
      int j = first_column + row;
      if (j < m && i < j) matrix[j * pitch + i] = tile[lane][row];
    }
  }
}

// The linkage of a merged cluster, clamped to [min(x, y), max(x, y)] against rounding errors.
__device__ inline double merge_linkages(double x, double y, double x_size, double y_size,
                                        bool complete_linkage) {
  if (complete_linkage) return fmax(x, y);
  return fmax(fmin((x * x_size + y * y_size) / (x_size + y_size), fmax(x, y)), fmin(x, y));
}

// Block-collective. Return the lowest column with the minimum value, or SENTINEL. A thread's
// columns are blockDim.x apart, and `absorbed_mask` has one bit for each of them.
__device__ inline int find_row_argmin(const double* row, int m, u64 absorbed_mask,
                                      double& min_linkage) {
  __shared__ double values[32];
  __shared__ int columns[32];
  int column = SENTINEL;
  min_linkage = infinity();
#pragma unroll 8
  for (int j = threadIdx.x; j < m; j += blockDim.x, absorbed_mask >>= 1) {
    double value = absorbed_mask & 1 ? get_missing_linkage() : row[j];
    if (value < min_linkage || (value == min_linkage && j < column)) {
      min_linkage = value;
      column = j;
    }
  }
  warp_argmin(min_linkage, column);
  if (get_lane_index() == 0) {
    values[threadIdx.x / 32] = min_linkage;
    columns[threadIdx.x / 32] = column;
  }
  __syncthreads();
  int warp = get_lane_index() % (blockDim.x / 32);
  min_linkage = values[warp];
  column = columns[warp];
  warp_argmin(min_linkage, column);
  return column;
}

// Each step depends on the previous one, so one block runs them all and the host synchronizes once.
// Launch: one block, with at most 64 columns per thread.
// Races: all threads branch identically, on values read before the middle barrier of a step.
extern "C" __global__ void __launch_bounds__(1024)
    run_nn_chain(double* matrix, int m, i64 pitch, LinkageMatrixState state, int complete_linkage,
                 int* chain, int* kept, int* absorbed, double* heights, int* count) {
  int merge_count = 0;
  int depth = 0;
  int start = 0;
  u64 absorbed_mask = 0;  // clearing a column instead would write one sector per row
  while (start < m) {
    if (depth == 0 && (state.sizes[start] == 0 || state.nearest_slots[start] >= 0)) {
      start++;
      continue;
    }
    depth = max(depth, 1);
    int tip = depth > 1 ? chain[depth - 1] : start;
    int previous = depth > 2 ? chain[depth - 2] : depth == 2 ? start : -1;
    double min_linkage;
    int neighbor = find_row_argmin(matrix + tip * pitch, m, absorbed_mask, min_linkage);
    if (previous >= 0 && matrix[tip * pitch + previous] == min_linkage) neighbor = previous;
    if (neighbor == SENTINEL) neighbor = tip;
    bool is_deferred =
        neighbor == tip || min_linkage > state.bounds[tip] || state.nearest_slots[neighbor] >= 0;
    int a = min(tip, neighbor);
    int b = max(tip, neighbor);
    double x_size = state.sizes[a];
    double y_size = state.sizes[b];
    __syncthreads();
    if (is_deferred) {
      if (threadIdx.x == 0) {
        state.nearest_slots[tip] = neighbor;
        state.linkages[tip] = min_linkage;
      }
      depth--;
    } else if (neighbor != previous) {
      if (threadIdx.x == 0) chain[depth] = neighbor;
      depth++;
    } else {
      double* x = matrix + a * pitch;
      double* y = matrix + b * pitch;
      bool owns_column_b = threadIdx.x == b % blockDim.x;
      if (owns_column_b) absorbed_mask |= 1ull << b / blockDim.x;
      u64 remaining_mask = absorbed_mask;
      for (int j = threadIdx.x; j < m; j += blockDim.x, remaining_mask >>= 1)
        if (!(remaining_mask & 1) && j != a)
          x[j] = matrix[j * pitch + a] =
              merge_linkages(x[j], y[j], x_size, y_size, complete_linkage);
      if (owns_column_b) {
        state.bounds[a] =
            merge_linkages(state.bounds[a], state.bounds[b], x_size, y_size, complete_linkage);
        heights[merge_count] = state.heights[a] =
            fmax(min_linkage, fmax(state.heights[a], state.heights[b]));
        state.sizes[a] = x_size + y_size;
        state.sizes[b] = 0;
        kept[merge_count] = a;
        absorbed[merge_count] = b;
      }
      merge_count++;
      depth -= 2;
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) *count = merge_count;
}
