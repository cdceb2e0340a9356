// The block tile: approximate distances between 128 packed rows of A, one per thread, and 64 of B.
//
// Dynamic shared memory holds one chunk of the words of all 192 rows. If one chunk covers all
// features, the rows of A stay resident while the columns change.
#pragma once
#include "warp_tile.cuh"

constexpr int TILE_ROWS = 128;
constexpr int TILE_COLUMNS = 64;

// In 16-byte vectors. The pitch keeps a quarter warp's vector loads in distinct banks.
struct StagingLayout {
  int shift;  // a chunk has 2^shift vectors per row; at least 4 for tensor cores
  int pitch;
};

// Tensor cores use panels instead of a row pitch: a panel holds four vectors of each row, so a warp
// loads 512 contiguous bytes. The padding keeps one row's copies to two panels in distinct banks.
constexpr int PANEL_PITCH = 4 * (TILE_ROWS + TILE_COLUMNS) + 4;

__shared__ int slot_rows[TILE_ROWS];  // a warp's slot g + 8i holds the row of its lane 4g + i
__shared__ float column_squared_norms[TILE_COLUMNS];

template <int OP, typename Real = float>
struct Tile : WarpTile<OP, Real, u64> {
  using Base = WarpTile<OP, Real, u64>;
  using Base::get_column, Base::for_each_element, Base::g, Base::WORDS_PER_VECTOR,
      Base::approx_distances, Base::t;
  using Base::USES_TENSOR_CORES;

  const PackedRows& A;
  const PackedRows& B;
  const StagingLayout staging;
  const int warp_slot = threadIdx.x & ~31u;
  bool rows_staged = false;
  float norm;

  __device__ Tile(const PackedRows& A, const PackedRows& B, StagingLayout staging)
      : A(A), B(B), staging(staging) {}

  // Block-collective; must be followed by at least one compute_approx_distances(), whose last
  // barrier comes after the last read of `slot_rows`.
  __device__ void set_row(int row) {
    slot_rows[warp_slot + g + 8 * t] = row;
    rows_staged = false;
    if constexpr (USES_TENSOR_CORES) norm = A.norms[row];
  }

  // Compute the distances to rows `get_row(0..column_count)` of B; the remaining columns are
  // infinite. With IS_BLOCKED each chunk is summed separately, which reduces the rounding error but
  // needs twice the registers.
  template <bool IS_BLOCKED = false, typename GetRow>
  __device__ void compute_approx_distances(int column_count, GetRow get_row) {
    int vector_count = (A.n_features + WORDS_PER_VECTOR - 1) / WORDS_PER_VECTOR;
    int chunk = 1 << staging.shift;
    auto* a = (Vector<Real>*)get_dynamic_shared();
    auto* b = a + get_shared_offset(TILE_ROWS, 0);
    for_each_element([&](int i, int c) { approx_distances[i][c] = 0; });
    for (int first = 0; first < vector_count; first += chunk) {
      __syncthreads();
      if (!rows_staged)
        stage_rows(A, a, TILE_ROWS, first, vector_count, [&](int s) { return slot_rows[s]; });
      stage_rows(B, b, (column_count + 7) & -8, first, vector_count,
                 [&](int s) { return get_row(min(s, column_count - 1)); });
      if (USES_TENSOR_CORES && first == 0 && threadIdx.x < TILE_COLUMNS) {
        float column_norm = B.norms[get_row(min((int)threadIdx.x, column_count - 1))];
        column_squared_norms[threadIdx.x] = column_norm * column_norm;
      }
      wait_async_copies();
      __syncthreads();
      const auto* quad = a + get_shared_offset(warp_slot + g, 0);
      auto load_row = [&](int i, int v) { return quad[get_shared_offset(8 * i, v)]; };
      auto load_column = [&](int c, int v) { return b[get_shared_offset(c, v)]; };
      int count = min(chunk, vector_count - first);
      if constexpr (USES_TENSOR_CORES) {
        this->accumulate_dot_products(load_row, load_column, count, column_count);
      } else if constexpr (IS_BLOCKED) {
        Real chunk_sums[4][16] = {};
        this->accumulate_differences(chunk_sums, load_row, load_column, count, column_count);
        for_each_element([&](int i, int c) {
          approx_distances[i][c] =
              Base::template accumulate<L1>(approx_distances[i][c], chunk_sums[i][c]);
        });
      } else {
        this->accumulate_differences(approx_distances, load_row, load_column, count, column_count);
      }
    }
    rows_staged = vector_count <= chunk;
    if constexpr (USES_TENSOR_CORES)
      this->expand_dot_products(norm, [](int c) { return column_squared_norms[c]; });
    if (column_count < TILE_COLUMNS)
      for_each_element([&](int i, int c) {
        approx_distances[i][c] = get_column(c) < column_count ? approx_distances[i][c] : infinity();
      });
  }

 private:
  __device__ int get_shared_offset(int slot, int v) const {
    return USES_TENSOR_CORES ? (v >> 2) * PANEL_PITCH + 4 * slot + (v & 3)
                             : slot * staging.pitch + v;
  }

  template <typename GetRow>
  __device__ void stage_rows(const PackedRows& rows, Vector<Real>* out, int slot_count, int first,
                             int vector_count, GetRow get_row) const {
    int offset = threadIdx.x & ((1 << staging.shift) - 1);
    int vector = first + offset;
    for (int slot = threadIdx.x >> staging.shift; slot < slot_count;
         slot += TILE_ROWS >> staging.shift) {
      Vector<Real>* target = out + get_shared_offset(slot, offset);
      i64 index = (i64)get_row(slot) * (rows.width / WORDS_PER_VECTOR) + vector;
      if (vector >= vector_count) {
        *target = {};
      } else if (USES_TENSOR_CORES || sizeof(Real) == 8 || !rows.is_half) {
        start_async_copy(target, (const Vector<Real>*)rows.words + index);
      } else {
        auto halves = ((const Vector<unsigned short, 4>*)rows.words)[index];
        Vector<Real> converted;
#pragma unroll
        for (int j = 0; j < 16 / sizeof(Real); j++)
          converted.elements[j] = half_to_float(halves.elements[j]);
        *target = converted;
      }
    }
  }
};
