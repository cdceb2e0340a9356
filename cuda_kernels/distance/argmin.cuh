// The approximate pass and the refinement of an argmin over columns [begin, end). Both are
// block-collective and follow `tile.set_row(row)`.
// Launcher constant: DISTANCE_OP.
#pragma once
#include "exact_distance.cuh"
#include "tile.cuh"

constexpr bool IS_SQUARED = DISTANCE_OP == L2_UNEXPANDED || DISTANCE_OP == L2_EXPANDED_16BIT;

// The result of the approximate pass for one row, in packed units.
struct ApproxArgmin {
  int label;        // the column with the minimum approximate distance
  float upper;      // on the distance to that column
  float lower;      // on the distance to every other column
  float threshold;  // the maximum approximate distance of a column at least as near
  bool is_tied;     // whether the second-best column is within `threshold`
};

__device__ inline ApproxArgmin compute_approx_argmin(Tile<DISTANCE_OP>& tile,
                                                     const ErrorBounds& error_bounds, int row,
                                                     int begin, int end) {
  const PackedRows& X = tile.A;
  const PackedRows& Y = tile.B;
  float best[4];
  float second[4];
  int best_column[4];
#pragma unroll
  for (int i = 0; i < 4; i++) {
    best[i] = infinity();
    second[i] = infinity();
    best_column[i] = begin;
  }
  for (int first = begin; first < end; first += TILE_COLUMNS) {
    int column_count = min(TILE_COLUMNS, end - first);
    int improved_index[4] = {-1, -1, -1, -1};
    tile.compute_approx_distances(column_count, [&](int c) { return first + c; });
#pragma unroll
    for (int c = 0; c < 16; c++) {
      if (16 * (c / 4) >= column_count) break;
#pragma unroll
      for (int i = 0; i < 4; i++) {
        float approx_distance = tile.approx_distances[i][c];
        improved_index[i] = approx_distance < best[i] ? c : improved_index[i];
        second[i] = fminf(second[i], fmaxf(approx_distance, best[i]));
        best[i] = fminf(best[i], approx_distance);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (improved_index[i] >= 0) best_column[i] = first + tile.get_column(improved_index[i]);
  }
  // Equal approximate distances make the row ambiguous, so the tie-break here is irrelevant.
#pragma unroll
  for (int i = 0; i < 4; i++) {
#pragma unroll
    for (int step = 1; step < 4; step *= 2) {
      float other = __shfl_xor_sync(FULL_WARP_MASK, best[i], step);
      float other_second = __shfl_xor_sync(FULL_WARP_MASK, second[i], step);
      int other_column = __shfl_xor_sync(FULL_WARP_MASK, best_column[i], step);
      best_column[i] = other < best[i] ? other_column : best_column[i];
      second[i] = fminf(fminf(second[i], other_second), fmaxf(other, best[i]));
      best[i] = fminf(best[i], other);
    }
  }

  int label = tile.select_own_row(best_column);
  float norm = X.norms[row];
  float error = X.errors[row];
  float norm_error = norm * norm * error_bounds.norm_term;
  float best_upper = (tile.select_own_row(best) + norm_error) * error_bounds.relative_factor;
  float second_lower =
      fmaxf(tile.select_own_row(second) - norm_error, 0.0f) / error_bounds.relative_factor;
  if (IS_SQUARED) {
    best_upper = sqrtf(fmaxf(best_upper, 0.0f));
    second_lower = sqrtf(second_lower);
  }
  best_upper += Y.errors[label];
  float candidate_radius = best_upper + error + error;
  // A row's packing error changes the difference of two squared distances in proportion to the
  // distance between the centers, which gives a tighter bound if they are all near the origin.
  float max_center_norm = (Y.maxima[0] + Y.maxima[1]) * ROUND_UP;
  if (IS_SQUARED)
    candidate_radius =
        fminf(sqrtf(best_upper * best_upper + error * (4 * max_center_norm)), candidate_radius);
  float threshold = compute_approx_threshold(candidate_radius, norm, IS_SQUARED, Y, error_bounds);
  second_lower = second_lower * ROUND_DOWN -
                 (error + bound_operand_error(norm, second_lower, Y, error_bounds)) * ROUND_UP;
  return {label, (best_upper + error) * ROUND_UP, fminf(second_lower, CLAMP_LIMIT / 4), threshold,
          !(tile.select_own_row(second) > threshold)};
}

struct ExactArgmin {
  double rdist;
  int column;
};

// For threads with `is_valid`, compute the exact distance to each column within `threshold`. Such
// columns are sparse, so they are queued and the lanes of a warp refine them together.
__device__ inline ExactArgmin refine_argmin(Tile<DISTANCE_OP>& tile, const RowView& rows,
                                            const RowView& centers, int row, bool is_valid,
                                            float threshold, int begin, int end) {
  constexpr int QUEUE_CAPACITY = 6;
  __shared__ int queue[QUEUE_CAPACITY][TILE_ROWS];
  double best = infinity();
  int best_column = begin;
  int queue_size = 0;
  auto refine_queue = [&] {
    for (int i = 0; i < queue_size; i++) {
      int center = queue[i][threadIdx.x];
      double rdist = compute_exact_rdist<DISTANCE_OP>(rows, row, centers, center);
      if (rdist < best) {
        best = rdist;
        best_column = center;  // columns ascend, so the lowest wins a tie
      }
    }
    queue_size = 0;
  };
  for (int first = begin; first < end; first += TILE_COLUMNS) {
    int column_count = min(TILE_COLUMNS, end - first);
    tile.compute_approx_distances(column_count, [&](int c) { return first + c; });
    for (u64 candidates = tile.mask_columns_within(threshold, column_count); is_valid && candidates;
         candidates &= candidates - 1) {
      if (queue_size == QUEUE_CAPACITY) refine_queue();
      queue[queue_size++][threadIdx.x] = first + __ffsll(candidates) - 1;
    }
  }
  refine_queue();
  return {best, best_column};
}
