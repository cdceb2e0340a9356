// Per-cluster distance sums for the silhouette. gpucluster/backend/protocols/scores.py defines
// SilhouetteAccumulator and Wavefront.
// Launcher constants: DISTANCE_OP (not an expanded form), REAL (float or double), BLOCKED_SUMMATION
//   (whether each chunk of features is summed separately).
#include "tile.cuh"

constexpr int HALF_COLUMNS = TILE_COLUMNS / 2;
constexpr int PITCH = HALF_COLUMNS + 1;

struct SilhouetteAccumulator {
  const int* labels;
  double* running_sums;
  double* intra_sums;
  double* min_inter_means;
};

struct Wavefront {
  int diagonal;
  int first;
  int stop;
  int block_height;  // a multiple of TILE_ROWS
  int block_width;
  int symmetric;
};

// One row's accumulator, in registers. It consumes the label-sorted rows in order from `position`.
struct RowAccumulator {
  const SilhouetteAccumulator& accumulator;
  const int* sorted_labels;
  const i64* offsets;
  int row;
  int position;
  int label;
  int end;
  double running_sum;

  __device__ RowAccumulator(const SilhouetteAccumulator& accumulator, int row,
                            const int* sorted_labels, const i64* offsets, int position)
      : accumulator(accumulator),
        sorted_labels(sorted_labels),
        offsets(offsets),
        row(row),
        position(position) {
    label = sorted_labels[position];
    end = offsets[label + 1];
    running_sum = accumulator.running_sums[row];
  }

  // Add the next `count` distances, read with stride `step`. At most 32 are summed in REAL.
  __device__ void add(const REAL* distances, int step, int count) {
    for (int added_count = 0; added_count < count;) {
      if (position == end) end = offsets[++label + 1];
      int run_length = min(min(count - added_count, end - position), 32);
      REAL sum = 0;
#pragma unroll 8
      for (int i = added_count; i < added_count + run_length; i++) sum += distances[i * step];
      running_sum += sum;
      added_count += run_length;
      position += run_length;
      if (position < end) continue;
      if (label == accumulator.labels[row])
        accumulator.intra_sums[row] = running_sum;
      else
        accumulator.min_inter_means[row] =
            fmin(accumulator.min_inter_means[row], running_sum / (end - offsets[label]));
      running_sum = 0;
    }
  }

  __device__ void store() const { accumulator.running_sums[row] = running_sum; }
};

__device__ inline float compute_sqrt(float square) { return approx_sqrt(square); }
__device__ inline double compute_sqrt(double square) { return sqrt(square); }

// Half a tile of distances at a time is staged in shared memory, and each thread sums its row. In a
// symmetric wavefront, each lane of the first warp also sums one column.
// Launch: 128 threads; one block per block of rows. Dynamic shared memory: the tile's, followed by
//   TILE_ROWS * PITCH REALs.
// Races: none, since the blocks of a wavefront share no row and each column has one thread.
extern "C" __global__ void __launch_bounds__(TILE_ROWS)
    accumulate_cluster_distances(PackedRows X, PackedRows Y, StagingLayout staging,
                                 SilhouetteAccumulator accumulator, const int* sorted_labels,
                                 const i64* offsets, Wavefront wavefront) {
  Tile<DISTANCE_OP, REAL> tile(X, Y, staging);
  REAL* distances =
      (REAL*)((Vector<REAL>*)get_dynamic_shared() + (TILE_ROWS + TILE_COLUMNS) * staging.pitch);
  for (i64 block = wavefront.first + blockIdx.x; block < wavefront.stop; block += gridDim.x) {
    i64 column_block = wavefront.symmetric ? wavefront.diagonal - block : wavefront.diagonal;
    int column_start = column_block * wavefront.block_width;
    int column_stop = min((column_block + 1) * wavefront.block_width, (i64)Y.n_samples);
    int row_stop = min((block + 1) * wavefront.block_height, (i64)X.n_samples);
    bool is_mirrored = wavefront.symmetric && column_block != block;
    for (int first_row = block * wavefront.block_height; first_row < row_stop;
         first_row += TILE_ROWS) {
      bool is_valid = first_row + (int)threadIdx.x < row_stop;
      int row = is_valid ? first_row + threadIdx.x : first_row;
      tile.set_row(row);
      RowAccumulator row_sums(accumulator, row, sorted_labels, offsets, column_start);
      for (int first = column_start; first < column_stop; first += TILE_COLUMNS) {
        tile.template compute_approx_distances<BLOCKED_SUMMATION>(
            min(TILE_COLUMNS, column_stop - first), [&](int c) { return first + c; });
#pragma unroll
        for (int half = 0; half < 2; half++) {
          if (half) __syncthreads();
          tile.for_each_element([&](int i, int c) {
            if (c / 8 != half) return;
            REAL approx_distance = tile.approx_distances[i][c];
            distances[((threadIdx.x & ~3u) + i) * PITCH + tile.get_column(c % 8)] =
                DISTANCE_OP == L2_UNEXPANDED ? compute_sqrt(approx_distance) : approx_distance;
          });
          __syncthreads();
          int start = first + half * HALF_COLUMNS;
          int column_count = min(HALF_COLUMNS, column_stop - start);
          if (is_valid) row_sums.add(distances + threadIdx.x * PITCH, 1, column_count);
          if (is_mirrored && (int)threadIdx.x < column_count) {
            RowAccumulator column_sums(accumulator, start + threadIdx.x, sorted_labels, offsets,
                                       first_row);
            column_sums.add(distances + threadIdx.x, PITCH, min(TILE_ROWS, row_stop - first_row));
            column_sums.store();
          }
        }
      }
      if (is_valid) row_sums.store();
    }
  }
}
