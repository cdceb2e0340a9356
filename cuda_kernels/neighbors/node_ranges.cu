// Tables with one row per node of the tree (tree.cuh).
// Launcher constant: REAL (float, double or int).
#include "common.cuh"

// Each leaf's minimum and the bitwise complement of its maximum, ignoring SENTINEL. `values` has
// the stride `step`.
// Launch: one warp per leaf, including empty leaves.
extern "C" __global__ void compute_leaf_ranges(const int* values, int step, int n, int leaf_count,
                                               int* table) {
  for (i64 i = get_thread_index(); i / 32 < leaf_count; i += get_thread_count()) {
    int value = i < n ? values[i * step] : SENTINEL;
    int min_value = warp_min(value);
    int max_complement = warp_min(value == SENTINEL ? value : ~value);
    if (get_lane_index() < 2)
      table[2 * (leaf_count + i / 32) + get_lane_index()] =
          get_lane_index() ? max_complement : min_value;
  }
}

// Starting at the level with `count` nodes, fill up to five levels of parents with the elementwise
// minimum of their children.
// Launch: one thread per channel and node of that level, and at least 32 per channel.
extern "C" __global__ void reduce_tree_levels(REAL* table, int channel_count, int count) {
  i64 group_count = (count + 31) / 32;
  for (i64 job = get_thread_index() / 32; job < group_count * channel_count;
       job += get_thread_count() / 32) {
    int channel = job % channel_count;
    int index = job / channel_count * 32 + get_lane_index();
    i64 node = (i64)count + min(index, count - 1);
    REAL value = table[node * channel_count + channel];
    for (int step = 1; step < min(count, 32); step *= 2) {
      REAL other = __shfl_xor_sync(FULL_WARP_MASK, value, step);
      value = other < value ? other : value;
      node /= 2;
      if (index < count && index % (2 * step) == 0) table[node * channel_count + channel] = value;
    }
  }
}
