// The filter step of k-means++ for dense rows (see initialization.cuh). The approximate pass finds
// the rows whose cost a candidate might lower, and only those are refined in float64.
// Launcher constant: DISTANCE_OP.
#include "exact_distance.cuh"
#include "initialization.cuh"
#include "tile.cuh"

constexpr bool IS_SQUARED = DISTANCE_OP == L2_UNEXPANDED || DISTANCE_OP == L2_EXPANDED_16BIT;

// Launch: 128 threads and the tile's dynamic shared memory; one block per tile.
extern "C" __global__ void __launch_bounds__(TILE_ROWS)
    filter_candidates_dense(PackedRows X, StagingLayout staging, ErrorBounds error_bounds,
                            RowView rows, double rdist_to_packed_scale, KMeansPlusPlusState seeds,
                            CandidatePool pool) {
  Tile<DISTANCE_OP> tile(X, X, staging);
  i64 column_tile_count = (pool.size + TILE_COLUMNS - 1) / TILE_COLUMNS;
  i64 row_tile_count = (X.n_samples + TILE_ROWS - 1) / TILE_ROWS;
  for (i64 job = blockIdx.x; job < row_tile_count * column_tile_count; job += gridDim.x) {
    int position = job / column_tile_count * TILE_ROWS + threadIdx.x;
    int row = min(position, X.n_samples - 1);
    int first = job % column_tile_count * TILE_COLUMNS;
    int slot_count = min(TILE_COLUMNS, pool.size - first);
    tile.set_row(row);
    tile.compute_approx_distances(slot_count, [&](int c) { return pool.rows[first + c]; });

    double cost = seeds.costs[row];
    float radius =
        round_up_to_float((IS_SQUARED ? sqrt(cost) : cost) * rdist_to_packed_scale) + X.errors[row];
    u64 candidates = tile.mask_columns_within(
        compute_approx_threshold(radius, X.norms[row], IS_SQUARED, X, error_bounds), slot_count);
    u64 closer_mask = 0;
    for (; position < X.n_samples && cost > 0 && candidates; candidates &= candidates - 1) {
      int c = __ffsll(candidates) - 1;
      if (record_if_closer(seeds, pool, first + c, row,
                           compute_rdist_vectorized<1>(rows, row, rows, pool.rows[first + c])))
        closer_mask |= 1ull << c;
    }
    for (int c = 0; c < slot_count; c++)
      store_mask_word(pool, first + c, position, closer_mask >> c & 1);
  }
}
