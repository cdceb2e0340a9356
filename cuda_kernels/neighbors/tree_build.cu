// Tree construction. Each node is split on its axis of maximum spread. Large nodes are split by a
// device-wide sort, and those of up to SORT_BLOCK_SIZE rows in shared memory. No result depends on
// the order, so ranks need only distinguish most values.
#include "tree.cuh"

constexpr int SORT_BLOCK_SIZE = 1024;

// `axes` is (n_features, PROJECTED_DIMS).
// Launch: one thread per axis and group of four rows.
extern "C" __global__ void project_rows(PackedRows X, const double* axes, int has_residual,
                                        float* projected_coords) {
  constexpr int LANES = PROJECTED_DIMS <= 16 ? 16 : 32;
  constexpr int ROWS_PER_GROUP = 4;
  int axis = min((int)threadIdx.x % LANES, PROJECTED_DIMS - 1);
  for (i64 first_row = get_thread_index() / LANES * ROWS_PER_GROUP; first_row < X.n_samples;
       first_row += get_thread_count() / LANES * ROWS_PER_GROUP) {
    double sums[ROWS_PER_GROUP] = {};
    double row_norms[ROWS_PER_GROUP] = {};
    for (int f = 0; f < X.n_features; f++) {
      double weight = axes[(i64)f * PROJECTED_DIMS + axis];
#pragma unroll
      for (int i = 0; i < ROWS_PER_GROUP; i++) {
        i64 index = min(first_row + i, X.n_samples - 1ll) * X.width + f;
        double x =
            X.is_half ? half_to_float(((unsigned short*)X.words)[index]) : ((float*)X.words)[index];
        sums[i] = fma(x, weight, sums[i]);
        row_norms[i] = IS_SQUARED          ? fma(x, x, row_norms[i])
                       : DISTANCE_OP == L1 ? row_norms[i] + fabs(x)
                                           : fmax(row_norms[i], fabs(x));
      }
    }
#pragma unroll
    for (int i = 0; i < ROWS_PER_GROUP; i++) {
      double projected_norm = group_sum(IS_SQUARED ? sums[i] * sums[i] : fabs(sums[i]), LANES);
      double residual =
          DISTANCE_OP == LINF ? row_norms[i] : fmax(row_norms[i] - projected_norm, 0.0);
      if (has_residual && axis == PROJECTED_DIMS - 1)
        sums[i] = IS_SQUARED ? sqrt(residual) : residual;
      if (first_row + i < X.n_samples)
        projected_coords[(first_row + i) * COORD_PITCH + axis] = sums[i];
    }
  }
}

// `values` are float64 with FLOAT64_BOXES, and otherwise the float32 projected coordinates.
struct SortKeys {
  const void* values;  // (n_samples, pitch)
  int pitch;
};

#if FLOAT64_BOXES
struct Split {
  int axis;
  int second_axis;  // orders the rows that tie with `pivot` on `axis`
  int pivot;        // a row at the median; ranks are most precise near it
};

// The upper 32 bits of a float64 preserve its order over the whole exponent range.
__device__ inline int get_upper_word(double value) { return __double_as_longlong(value) >> 32; }

// Warp-collective. Samples 32 of the `count` rows, including the first and the last, since the
// previous sort leaves any stray rows of another group at the ends.
__device__ inline Split choose_split(SortKeys keys, const int* rows, int count, int) {
  int row = rows[(i64)get_lane_index() * (count - 1) / 31];
  const double* row_values = (const double*)keys.values + (i64)row * keys.pitch;
  auto find_widest_axis = [&](int origin, bool is_included) {
    const double* base = (const double*)keys.values + (i64)origin * keys.pitch;
    int widest_axis = 0;
    int max_difference = -1;
    for (int j = 0; j < keys.pitch; j++) {
      int difference = warp_max(is_included ? get_upper_word(fabs(row_values[j] - base[j])) : 0);
      if (difference > max_difference) {
        max_difference = difference;
        widest_axis = j;
      }
    }
    return widest_axis;
  };
  int axis = find_widest_axis(rows[0], true);
  int less_count = 0;
  int less_equal_count = 0;
  for (int lane = 0; lane < 32; lane++) {
    double other = __shfl_sync(FULL_WARP_MASK, row_values[axis], lane);
    less_count += other < row_values[axis];
    less_equal_count += other <= row_values[axis];
  }
  unsigned median_mask = __ballot_sync(FULL_WARP_MASK, less_count <= 16 && 16 < less_equal_count);
  int pivot = __shfl_sync(FULL_WARP_MASK, row, __ffs(median_mask) - 1);
  return {axis, find_widest_axis(pivot, median_mask >> get_lane_index() & 1), pivot};
}

__device__ inline unsigned compute_rank(SortKeys keys, i64 row, Split split) {
  const double* row_values = (const double*)keys.values + row * keys.pitch;
  const double* pivot = (const double*)keys.values + (i64)split.pivot * keys.pitch;
  double difference = row_values[split.axis] - pivot[split.axis];
  if (difference == 0)
    difference = (row_values[split.second_axis] - pivot[split.second_axis]) * 0x1p-700;
  int word = get_upper_word(difference);
  return word ^ (word >> 31 | 0x80000000);
}
#else
struct Split {
  int axis;
  float pivot;  // a value in the node; ranks are most precise near it
};

// Warp-collective. Samples 32 * round_count of the `count` rows.
__device__ inline Split choose_split(SortKeys table, const int* rows, int count, int round_count) {
  const float* keys = (const float*)table.values;
  float spreads[PROJECTED_DIMS] = {};
  for (int round = 0; round < round_count; round++) {
    i64 row = rows[(i64)(get_lane_index() * round_count + round) * count / (32 * round_count)];
#pragma unroll
    for (int j = 0; j < PROJECTED_DIMS; j++) {
      float value = keys[row * COORD_PITCH + j];
      spreads[j] += fabs(value - __shfl_xor_sync(FULL_WARP_MASK, value, 21)) +
                    fabs(value - __shfl_xor_sync(FULL_WARP_MASK, value, 11));
    }
  }
  int widest_axis = 0;
  float max_spread = -1;
#pragma unroll
  for (int j = 0; j < PROJECTED_DIMS; j++) {
    float spread = group_sum(spreads[j]);
    if (spread > max_spread) {
      max_spread = spread;
      widest_axis = j;
    }
  }
  return {widest_axis, keys[(i64)rows[count / 2] * COORD_PITCH + widest_axis]};
}

__device__ inline unsigned compute_rank(SortKeys keys, i64 row, Split split) {
  int word =
      __float_as_int(((const float*)keys.values)[row * COORD_PITCH + split.axis] - split.pivot);
  return word ^ (word >> 31 | 0x80000000);
}
#endif

// Choose the splits of the nodes of 2^height rows.
// Launch: one warp per node.
extern "C" __global__ void choose_splits(SortKeys keys, const int* order, int n, int height,
                                         void* splits) {
  for (i64 node = get_thread_index() / 32; node << height < n; node += get_thread_count() / 32) {
    i64 start = node << height;
    Split split = choose_split(keys, order + start, min(n - start, 1ll << height), 4);
    if (get_lane_index() == 0) ((Split*)splits)[node] = split;
  }
}

// The sort key of each row: its node in the top `depth` bits, followed by its rank.
// Launch: one thread per row.
extern "C" __global__ void compute_sort_ranks(SortKeys keys, const int* order, int n, int height,
                                              int depth, const void* splits, unsigned* ranks) {
  for (i64 i = get_thread_index(); i < n; i += get_thread_count()) {
    u64 node = i >> height;
    ranks[i] = (node << 32 | compute_rank(keys, order[i], ((const Split*)splits)[node])) >> depth;
  }
}

// The last levels, by bitonic sorts of ranks whose low bits hold the row's slot. `out` is padded to
// whole leaves with the last row.
// Launch: SORT_BLOCK_SIZE threads per block.
extern "C" __global__ void __launch_bounds__(SORT_BLOCK_SIZE)
    sort_blocks(SortKeys keys, const int* order, int n, int* out) {
  __shared__ int rows[SORT_BLOCK_SIZE];
  __shared__ unsigned ranks[SORT_BLOCK_SIZE];
  int slot = threadIdx.x;
  for (i64 start = (i64)blockIdx.x * SORT_BLOCK_SIZE; start < n; start += get_thread_count()) {
    int count = min(n - start, (i64)SORT_BLOCK_SIZE);
    rows[slot] = order[start + min(slot, count - 1)];
    __syncthreads();
    for (int size = SORT_BLOCK_SIZE; size > LEAF_SIZE; size /= 2) {
      if (count <= size / 2) continue;
      int first = slot & -size;
      Split split = choose_split(keys, rows + first, max(1, min(size, count - first)), 1);
      unsigned rank = slot < count ? compute_rank(keys, rows[slot], split) : ~0u;
      rank = rank - rank % SORT_BLOCK_SIZE + slot;
      for (int run = 2; run <= size; run *= 2) {
        bool is_ascending = run == size || !(slot & run);
        // The last merge only has to partition the rows into halves.
        bool is_last = !FLOAT64_BOXES && run == size && count == SORT_BLOCK_SIZE;
        for (int step = run / 2; step >= (is_last ? run / 2 : 1); step /= 2) {
          unsigned other;
          if (step < 32) {
            other = __shfl_xor_sync(FULL_WARP_MASK, rank, step);
          } else {
            ranks[slot] = rank;
            __syncthreads();
            other = ranks[slot ^ step];
            __syncthreads();
          }
          rank = is_ascending == !(slot & step) ? min(rank, other) : max(rank, other);
        }
      }
      int row = rows[rank % SORT_BLOCK_SIZE];
      __syncthreads();
      rows[slot] = row;
      __syncthreads();
    }
    if (slot < ((count + LEAF_SIZE - 1) & -LEAF_SIZE))
      out[start + slot] = rows[min(slot, count - 1)];
    __syncthreads();
  }
}

// Launch: one warp per leaf, including empty leaves.
extern "C" __global__ void compute_leaf_boxes(const float* projected_coords, const float* errors,
                                              int n, int leaf_count, float* boxes) {
  for (i64 i = get_thread_index(); i / LEAF_SIZE < leaf_count; i += get_thread_count()) {
    float* box = boxes + (leaf_count + i / LEAF_SIZE) * BOX_PITCH;
    auto store_min = [&](int channel, float value) {
      value = warp_min(i < n ? value : infinity());
      if (get_lane_index() == 0) box[channel] = value;
    };
#pragma unroll
    for (int j = 0; j < PROJECTED_DIMS; j++) {
      float value = i < n ? projected_coords[i * COORD_PITCH + j] : 0.0f;
      store_min(2 * j, value);
      store_min(2 * j + 1, -value);
    }
    store_min(2 * PROJECTED_DIMS, i < n ? -errors[i] : 0.0f);
    if (get_lane_index() < BOX_PITCH - 2 * PROJECTED_DIMS - 1)
      box[2 * PROJECTED_DIMS + 1 + get_lane_index()] = 0;
  }
}
