// The product of an RBF kernel matrix and a block, without storing the matrix.
// Launcher constants: DISTANCE_OP (L2_UNEXPANDED), REAL (float or double).
#include "tile.cuh"

constexpr int VECTOR_WIDTH = 16 / sizeof(REAL);
constexpr int MAX_BLOCK_WIDTH = 16;

__shared__ double row_sums[MAX_BLOCK_WIDTH][TILE_ROWS];  // per thread; no registers are available

// Up to 16 columns, starting at `first`, of partial[split] = W[:, split] @ block[split]. A split
// has `split_width` rows. W is 2^-approx_distance, or 0 on the diagonal and from `cutoff` up.
// Launch: 128 threads and the tile's dynamic shared memory; one job per row tile and split.
extern "C" __global__ void __launch_bounds__(TILE_ROWS)
    multiply_rbf_kernel(PackedRows X, PackedRows Y, StagingLayout staging, int start, int stop,
                        int split_width, float cutoff, const REAL* block, int q, int first,
                        double* partial) {
  Tile<DISTANCE_OP, REAL> tile(X, Y, staging);
  int n = X.n_samples;
  int width = min(MAX_BLOCK_WIDTH, q - first);
  int row_tile_count = (n + TILE_ROWS - 1) / TILE_ROWS;
  for (int job = start + blockIdx.x; job < stop; job += gridDim.x) {
    int row = job % row_tile_count * TILE_ROWS + threadIdx.x;
    int split = job / row_tile_count;
    int end = min((i64)n, (i64)(split + 1) * split_width);
    for (int j = 0; j < width; j++) row_sums[j][threadIdx.x] = 0;
    tile.set_row(min(row, n - 1));
    for (int first_column = split * split_width; first_column < end; first_column += TILE_COLUMNS) {
      int column_count = min(TILE_COLUMNS, end - first_column);
      int diagonal = row - tile.t - first_column;
      tile.compute_approx_distances(column_count, [&](int c) { return first_column + c; });
      tile.for_each_element([&](int i, int c) {
        REAL exponent = tile.approx_distances[i][c];
        bool is_included = exponent < cutoff && tile.get_column(c) != diagonal + i;
        tile.approx_distances[i][c] = is_included ? exp2(-exponent) : 0;
      });
#pragma unroll 1
      for (int j = 0; j < width; j += VECTOR_WIDTH) {
        const REAL* origin = block + (i64)first_column * q + first + j;
        REAL sums[VECTOR_WIDTH][4] = {};
#pragma unroll
        for (int c = 0; c < 16; c++) {
          auto values =
              *(const Vector<REAL>*)(origin + min(tile.get_column(c), column_count - 1) * q);
#pragma unroll
          for (int e = 0; e < VECTOR_WIDTH; e++) {
#pragma unroll
            for (int i = 0; i < 4; i++)
              sums[e][i] = fma(tile.approx_distances[i][c], values.elements[e], sums[e][i]);
          }
        }
#pragma unroll
        for (int e = 0; e < VECTOR_WIDTH; e++)
          row_sums[j + e][threadIdx.x] +=
              tile.reduce_own_row(sums[e], [](REAL a, REAL b) { return a + b; });
      }
    }
    if (row >= n) continue;
    for (int j = 0; j < width; j++)
      partial[((i64)split * n + row) * q + first + j] = row_sums[j][threadIdx.x];
  }
}
