// Argmin with the columns split over blocks, for too few rows to occupy the device.
// Launcher constant: DISTANCE_OP.
#include "argmin.cuh"

// The nearest column in each split of `split_width` columns: rdists[split][row] and
// columns[split][row].
// Launch: 128 threads and the tile's dynamic shared memory; one block per job (row tile, split).
extern "C" __global__ void __launch_bounds__(TILE_ROWS)
    compute_split_argmin(PackedRows X, PackedRows Y, StagingLayout staging,
                         ErrorBounds error_bounds, RowView rows, RowView centers, int split_width,
                         int first_job, int stop_job, double* rdists, int* columns) {
  Tile<DISTANCE_OP> tile(X, Y, staging);
  int row_tile_count = (X.n_samples + TILE_ROWS - 1) / TILE_ROWS;
  for (int job = first_job + blockIdx.x; job < stop_job; job += gridDim.x) {
    int split = job / row_tile_count;
    int begin = split * split_width;
    int end = begin + min(split_width, Y.n_samples - begin);
    int position = job % row_tile_count * TILE_ROWS + threadIdx.x;
    int row = min(position, X.n_samples - 1);
    tile.set_row(row);
    float threshold = compute_approx_argmin(tile, error_bounds, row, begin, end).threshold;
    ExactArgmin exact =
        refine_argmin(tile, rows, centers, row, position < X.n_samples, threshold, begin, end);
    i64 index = (i64)split * X.n_samples + row;
    if (position < X.n_samples) {
      rdists[index] = exact.rdist;
      columns[index] = exact.column;
    }
  }
}

// Launch: one warp per row.
extern "C" __global__ void reduce_split_argmin(const double* rdists, const int* columns, int n,
                                               int split_count, int* labels) {
  for (i64 row = get_thread_index() / 32; row < n; row += get_thread_count() / 32) {
    double min_rdist = infinity();
    int column = SENTINEL;
    for (i64 split = get_lane_index(); split < split_count; split += 32) {
      double rdist = rdists[split * n + row];
      if (rdist < min_rdist || column == SENTINEL) {
        min_rdist = rdist;
        column = columns[split * n + row];
      }
    }
    warp_argmin(min_rdist, column);
    if (get_lane_index() == 0) labels[row] = column;
  }
}
