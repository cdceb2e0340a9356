// Batched distance matrices.
// Launcher constants: DISTANCE_OP (not an expanded form), REAL (float or double), BLOCKED_SUMMATION
//   (whether each chunk of features is summed separately).
#include "exact_distance.cuh"
#include "tile.cuh"

constexpr int STRIP_PITCH = TILE_COLUMNS + 8;

// out[batch][i][j], with a row stride of `stride`. X and Y hold `batch_count` batches of equal
// size. An approximate distance below `margin * (error_x + error_y)` may be inaccurate, and is
// replaced by the exact distance.
// Launch: 128 threads; one job per tile. Dynamic shared memory: the tile's, and at least 32 *
//   STRIP_PITCH REALs. Each warp transposes eight rows at a time through it, each followed by its
//   packing error, so that writes are coalesced.
extern "C" __global__ void __launch_bounds__(TILE_ROWS)
    compute_pairwise_distances(PackedRows X, PackedRows Y, StagingLayout staging, RowView x_rows,
                               RowView y_rows, int batch_count, REAL inverse_packing_scale,
                               REAL margin, REAL weight, DistanceEpilogue epilogue, REAL* out,
                               i64 stride, i64 first_job, i64 stop_job) {
  Tile<DISTANCE_OP, REAL> tile(X, Y, staging);
  REAL* strip = (REAL*)get_dynamic_shared() + tile.warp_slot / 4 * STRIP_PITCH;
  int n = X.n_samples / batch_count;
  int m = Y.n_samples / batch_count;
  i64 column_tile_count = (m + TILE_COLUMNS - 1) / TILE_COLUMNS;
  i64 row_tile_count = (n + TILE_ROWS - 1) / TILE_ROWS;
  for (i64 job = first_job + blockIdx.x; job < stop_job; job += gridDim.x) {
    int batch = job / (row_tile_count * column_tile_count);
    int tile_row = job / column_tile_count % row_tile_count * TILE_ROWS;
    int first_column = job % column_tile_count * TILE_COLUMNS;
    int column_count = min(TILE_COLUMNS, m - first_column);
    int x_first = batch * n;
    int y_first = batch * m + first_column;
    int row_index = x_first + min(tile_row + (int)threadIdx.x, n - 1);
    tile.set_row(row_index);
    tile.template compute_approx_distances<BLOCKED_SUMMATION>(column_count,
                                                              [&](int c) { return y_first + c; });
    __syncthreads();

    // A lane handles one column of each half tile. With few columns, a warp covers several rows.
    int shift = min(5, 32 - __clz(column_count - 1));
    int step = 32 >> shift;
    i64 output_step = 4 * step * stride;
    int first_g = get_lane_index() >> shift;
    int first_c = get_lane_index() & ((1 << shift) - 1);
    int first_row = x_first + tile_row + tile.warp_slot;
    int row_count = n - tile_row - tile.warp_slot;
    float row_error = X.errors[row_index];
    u64 refine_mask = 0;  // one bit per (i, half, g)
#pragma unroll
    for (int i = 0; i < 4; i++) {
#pragma unroll
      for (int c = 0; c < 16; c++)
        strip[tile.g * STRIP_PITCH + tile.get_column(c)] = tile.approx_distances[i][c];
      if (tile.t == i) strip[tile.g * STRIP_PITCH + TILE_COLUMNS] = row_error;
      __syncwarp();
#pragma unroll 1
      for (int c = first_c; c < column_count; c += 32) {
        REAL* output = out + (first_row + 4 * first_g + i) * stride + first_column + c;
        float y_error = Y.errors[y_first + c];
        unsigned row_refine_mask = 0;
#pragma unroll 1
        for (int g = first_g; g < min(8, (row_count - i + 3) >> 2);
             g += step, output += output_step) {
          const REAL* strip_row = strip + g * STRIP_PITCH;
          REAL approx_distance = strip_row[c];
          REAL threshold = ((float)strip_row[TILE_COLUMNS] + y_error) * margin;
          if (!(approx_distance >=
                (DISTANCE_OP == L2_UNEXPANDED ? threshold * threshold : threshold)))
            row_refine_mask |= 1 << g;
          REAL value = (epilogue.applies_sqrt ? sqrt(approx_distance) : approx_distance) *
                       inverse_packing_scale;
          if (epilogue.is_squared) value = value * weight * inverse_packing_scale;
          if (sizeof(REAL) == 8 && epilogue.is_arc) value = chord_to_arc(value);
          *output = value;
        }
        refine_mask |= (u64)row_refine_mask << (16 * i + c / 32 * 8);
      }
      __syncwarp();
    }
    for (; refine_mask; refine_mask &= refine_mask - 1) {
      int bit = __ffsll(refine_mask) - 1;
      int row = first_row + 4 * (bit % 8) + bit / 16;
      int c = first_c + bit / 8 % 2 * 32;
      double rdist = compute_exact_rdist<DISTANCE_OP>(x_rows, row, y_rows, y_first + c);
      out[row * stride + first_column + c] = (REAL)apply_epilogue(rdist, x_rows.scale, epilogue);
    }
  }
}
