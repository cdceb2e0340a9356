// Exact per-cluster sums, updated incrementally from the rows whose label changed.
// Launcher constants: INPUT_DTYPE; USE_SHARED_SUMS, whether each block accumulates its changes in a
//   copy of all limbs in dynamic shared memory.
// Atomic: integers only, so every schedule gives the same sums.
#include "exact_distance.cuh"
#include "steps.cuh"
#include "cluster_sums.cuh"

// Subtract `value` from column f of cluster `old_label` (-1: none) and add it to `new_label`.
__device__ inline void move_value(const FixedPointSums& sums, u64* accumulators, int old_label,
                                  int new_label, int f, double value) {
  auto add_to_limb = [&](int cluster, int limb, u64 digits) {
    u64* element = accumulators + ((i64)cluster * sums.limb_count + limb) * sums.pitch + f;
    if (USE_SHARED_SUMS)
      atomic_add_shared(element, digits);
    else
      atomicAdd(element, digits);
  };
  for (int limb = sums.limb_count - 1; limb >= 0 && value != 0; limb--) {
    double shifter = sums.limb_units[limb] * 0x1.8p52;
    double shifted = value + shifter;
    u64 digits = __double_as_longlong(shifted) - __double_as_longlong(shifter);
    value -= shifted - shifter;
    if (digits && old_label >= 0) add_to_limb(old_label, limb, 0 - digits);
    if (digits) add_to_limb(new_label, limb, digits);
  }
}

// Each warp finds the changed labels among 32 rows, then distributes those rows' values over its
// lanes.
// Launch: 256 threads per block, one per row.
// Races: many threads may write one element of `changed`, all with the same value.
extern "C" __global__ void __launch_bounds__(256)
    update_cluster_sums(RowView X, const double* weights, const int* labels, int* summed_labels,
                        FixedPointSums sums, Step step) {
  struct Move {
    int row;
    int old_label;
    int new_label;
  };
  __shared__ Move all_moves[256];
  if (is_skipped(step)) return;
  X.type = INPUT_DTYPE;
  Move* moves = all_moves + (threadIdx.x & ~31u);
  volatile int* changed = sums.changed;
  u64* accumulators = USE_SHARED_SUMS ? (u64*)get_dynamic_shared() : (u64*)sums.limbs;
  int shared_count = USE_SHARED_SUMS ? sums.n_clusters * sums.limb_count * sums.pitch : 0;
  int lane = get_lane_index();
  for (int element = threadIdx.x; element < shared_count; element += blockDim.x)
    accumulators[element] = 0;
  __syncthreads();

  int row_length = X.n_features + 1;
  int row_step = 32 / row_length;
  int column_step = 32 % row_length;
  for (i64 i = get_thread_index(); i - lane < X.n_samples; i += get_thread_count()) {
    Move row_move = {(int)i, i < X.n_samples ? summed_labels[i] : 0,
                     i < X.n_samples ? labels[i] : 0};
    unsigned moved_mask = __ballot_sync(FULL_WARP_MASK, row_move.old_label != row_move.new_label);
    if (row_move.old_label != row_move.new_label) {
      moves[count_lower_lanes(moved_mask)] = row_move;
      summed_labels[i] = row_move.new_label;
      changed[row_move.new_label] = 1;
      if (row_move.old_label >= 0) changed[row_move.old_label] = 1;
    }
    __syncwarp();
    auto apply_move = [&](const Move& move, int f, i64 entry) {
      double value =
          f < X.n_features ? load_value(X, entry) * get_row_scale(X, move.row) : sums.weight_scale;
      move_value(sums, accumulators, move.old_label, move.new_label, f,
                 weights ? value * weights[move.row] : value);
    };
    if (X.indptr) {
      for (int move_index = 0; move_index < __popc(moved_mask); move_index++) {
        i64 start = X.indptr[moves[move_index].row];
        i64 stop = X.indptr[moves[move_index].row + 1];
        for (i64 entry = start + lane; entry <= stop; entry += 32)
          apply_move(moves[move_index], entry < stop ? X.indices[entry] : X.n_features, entry);
      }
    } else {
      for (int move_index = lane / row_length, f = lane % row_length;
           move_index < __popc(moved_mask);) {
        apply_move(moves[move_index], f, (i64)moves[move_index].row * X.n_features + f);
        move_index += row_step;
        f += column_step;
        if (f >= row_length) {
          move_index++;
          f -= row_length;
        }
      }
    }
    __syncwarp();
  }

  __syncthreads();
  for (int element = threadIdx.x; element < shared_count; element += blockDim.x)
    if (accumulators[element]) atomicAdd((u64*)sums.limbs + element, accumulators[element]);
}
