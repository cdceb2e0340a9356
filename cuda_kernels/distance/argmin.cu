// Fused bounds test, distance and argmin.
// Launcher constant: DISTANCE_OP.
//
// A block queues the rows whose bounds prove no label and runs the approximate pass on one tile of
// them at a time, keeping each row's two smallest distances. If these differ by more than the error
// bound, the label is final. Ambiguous rows enter a second queue, which repeats the pass and
// refines it in float64. No approximate distance is written to global memory.
#include "bounds.cuh"
#include "argmin.cuh"
#include "steps.cuh"

#define ASSIGN_LAUNCH_BOUNDS TILE_ROWS, 3
constexpr int SCANNED_TILES = 4;  // rows per thread whose bounds are loaded together

// Assign rows [begin, end). bounds.lower temporarily holds the threshold of an ambiguous row. After
// step 0, Y.maxima and shifts.max_shift come from the step's record.
// Launch: 128 threads and the tile's dynamic shared memory; no more blocks than can be resident,
//   since each block ends with two partial tiles.
// Races: the order of the queues varies, and no result depends on it.
extern "C" __global__ void __launch_bounds__(ASSIGN_LAUNCH_BOUNDS)
    assign_rows(PackedRows X, PackedRows Y, StagingLayout staging, ErrorBounds error_bounds,
                RowView rows, RowView centers, CenterShifts shifts, HamerlyBounds bounds, int begin,
                int end, Step step) {
  __shared__ int active[(SCANNED_TILES + 1) * TILE_ROWS];
  __shared__ int ambiguous[2 * TILE_ROWS];
  __shared__ int active_count;
  __shared__ int ambiguous_count;
  if (is_skipped(step)) return;
  if (step.index) {
    Y.maxima = get_record(step).packed_maxima;
    shifts.max_shift = &get_record(step).max_shift;
  }
  if (threadIdx.x == 0) active_count = ambiguous_count = 0;
  Tile<DISTANCE_OP> tile(X, Y, staging);
  // Pop up to TILE_ROWS rows from the end of a queue. Surplus threads repeat the last row.
  auto pop_rows = [](const int* queue, int& shared_count, int count, int& row) {
    int first = max(0, count - TILE_ROWS);
    row = queue[min(first + (int)threadIdx.x, count - 1)];
    if (threadIdx.x == 0) shared_count = first;
    return first + (int)threadIdx.x < count;
  };

  for (i64 next = begin + (i64)blockIdx.x * TILE_ROWS;;) {
    __syncthreads();
    int active_total = active_count;
    int ambiguous_total = ambiguous_count;
    int row;
    __syncthreads();
    bool is_scanned = next >= end;
    if (ambiguous_total >= (is_scanned && !active_total ? 1 : TILE_ROWS)) {
      bool is_valid = pop_rows(ambiguous, ambiguous_count, ambiguous_total, row);
      float threshold = is_valid ? bounds.lower[row] : 0.0f;
      tile.set_row(row);
      ExactArgmin exact =
          refine_argmin(tile, rows, centers, row, is_valid, threshold, 0, Y.n_samples);
      if (is_valid) {
        bounds.labels[row] = exact.column;
        bounds.lower[row] = 0;
      }
    } else if (active_total >= (is_scanned ? 1 : TILE_ROWS)) {
      bool is_valid = pop_rows(active, active_count, active_total, row);
      tile.set_row(row);
      ApproxArgmin approx = compute_approx_argmin(tile, error_bounds, row, 0, Y.n_samples);
      if (is_valid) {
        bounds.labels[row] = approx.label;
        bounds.upper[row] = approx.upper;
        bounds.lower[row] = approx.is_tied ? approx.threshold : approx.lower;
      }
      warp_append(ambiguous, &ambiguous_count, row, is_valid && approx.is_tied);
    } else if (!is_scanned) {
      RowBounds shifted[SCANNED_TILES] = {};
#pragma unroll
      for (int j = 0; j < SCANNED_TILES; j++) {
        i64 i = next + j * get_thread_count() + threadIdx.x;
        if (shifts.max_shift && i < end) shifted[j] = load_shifted_bounds(bounds, i, shifts);
      }
#pragma unroll
      for (int j = 0; j < SCANNED_TILES; j++) {
        i64 i = next + j * get_thread_count() + threadIdx.x;
        warp_append(active, &active_count, (int)i, i < end && update_bounds(bounds, i, shifted[j]));
      }
      next += SCANNED_TILES * get_thread_count();
    } else {
      return;
    }
  }
}

// The approximate distances of the first tile, to test tensor cores against L2_UNEXPANDED.
// Launch: one block of 128 threads, with the tile's dynamic shared memory.
extern "C" __global__ void __launch_bounds__(TILE_ROWS)
    compute_test_tile(PackedRows X, PackedRows Y, StagingLayout staging, float* approx_distances) {
  Tile<DISTANCE_OP> tile(X, Y, staging);
  tile.set_row(threadIdx.x);
  tile.compute_approx_distances(TILE_COLUMNS, [](int c) { return c; });
  tile.for_each_element([&](int i, int c) {
    approx_distances[((threadIdx.x & ~3u) + i) * TILE_COLUMNS + tile.get_column(c)] =
        tile.approx_distances[i][c];
  });
}
