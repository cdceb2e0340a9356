// A warp's approximate distances between 32 packed rows and a set of columns, in registers.
//
// Each thread owns one row: it supplies the row index and receives the row's results. All distance
// operations use the accumulator layout of mma.sync, so that each reduction is written once. A quad
// (four adjacent lanes) computes the four rows that it owns, and lane t of the quad holds
// approx_distances[i][2j + e] for the quad's row i and column 8j + 2t + e.
//
// The loops load 16-byte vectors through `a(i, v)`, for the quad's row i, and `b(column, v)`.
#pragma once
#include "packed.cuh"

// `Mask` is an unsigned integer with one bit per column.
template <int OP, typename Real, typename Mask>
struct WarpTile {
  static constexpr bool USES_TENSOR_CORES = OP == L2_EXPANDED_16BIT;
  static constexpr int WORDS_PER_VECTOR = USES_TENSOR_CORES ? 8 : 16 / sizeof(Real);
  static constexpr int COLUMNS = 8 * sizeof(Mask);
  static constexpr int COLUMNS_PER_LANE = COLUMNS / 4;

  const int t = threadIdx.x & 3;
  const int g = get_lane_index() >> 2;
  Real approx_distances[4][COLUMNS_PER_LANE];

  __device__ int get_column(int c) const { return 8 * (c / 2) + 2 * t + c % 2; }

  // Return the `value` passed by the owner of the quad's row i.
  template <typename T>
  __device__ T broadcast_from_row(int i, T value) const {
    return __shfl_sync(FULL_WARP_MASK, value, 4 * g + i);
  }

  // Given one value per row of the quad, return that of this thread's row.
  template <typename T>
  __device__ T select_own_row(const T (&values)[4]) const {
    return t == 0 ? values[0] : t == 1 ? values[1] : t == 2 ? values[2] : values[3];
  }

  // Each lane holds a partial result per row of the quad. Return the reduction for this thread's
  // row. Each exchange halves the number of rows per lane.
  template <typename T, typename Combine>
  __device__ T reduce_own_row(const T (&partials)[4], Combine combine) const {
    auto exchange = [&](int step, T even, T odd) {
      return combine(t & step ? odd : even,
                     __shfl_xor_sync(FULL_WARP_MASK, t & step ? even : odd, step));
    };
    T low = exchange(1, partials[0], partials[1]);
    T high = exchange(1, partials[2], partials[3]);
    return exchange(2, low, high);
  }

  // The mask of columns below `column_count` whose approximate distance to this thread's row does
  // not exceed `threshold`.
  __device__ Mask mask_columns_within(float threshold, int column_count) const {
    Mask masks[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float row_threshold = broadcast_from_row(i, threshold);
      Mask mask = 0;
#pragma unroll
      for (int c = 0; c < COLUMNS_PER_LANE; c++)
        if (!(approx_distances[i][c] > row_threshold)) mask |= (Mask)1 << (8 * (c / 2) + c % 2);
      masks[i] = mask << 2 * t;
    }
    return reduce_own_row(masks, [](Mask a, Mask b) { return a | b; }) &
           (~(Mask)0 >> (COLUMNS - column_count));
  }

  template <typename Visit>
  __device__ static void for_each_element(Visit visit) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
#pragma unroll
      for (int c = 0; c < COLUMNS_PER_LANE; c++) visit(i, c);
    }
  }

  // Convert negated dot products to squared distances. `norm` is that of this thread's row.
  template <typename GetSquaredNorm>
  __device__ void expand_dot_products(float norm, GetSquaredNorm get_squared_norm) {
    float row_squared_norms[4];
#pragma unroll
    for (int i = 0; i < 4; i++) row_squared_norms[i] = broadcast_from_row(i, norm * norm);
    for_each_element([&](int i, int c) {
      approx_distances[i][c] = fmaf(approx_distances[i][c], 2.0f,
                                    row_squared_norms[i] + get_squared_norm(get_column(c)));
    });
  }

  template <int TERM_OP>
  __device__ static Real accumulate(Real total, Real difference) {
    if (OP == LINF) return fmax(total, fabs(difference));
    return TERM_OP == L2_UNEXPANDED || TERM_OP == L2_EXPANDED_16BIT
               ? fma(difference, difference, total)
               : total + fabs(difference);
  }

  // Accumulate the first USED_WORDS words of each of `count` vectors.
  template <int USED_WORDS = WORDS_PER_VECTOR, typename A, typename B>
  __device__ void accumulate_differences(Real (&sums)[4][COLUMNS_PER_LANE], A a, B b, int count,
                                         int column_count) const {
#pragma unroll 1
    for (int v = 0; v < count; v++) {
      Vector<Real> x[4];
#pragma unroll
      for (int i = 0; i < 4; i++) x[i] = a(i, v);
#pragma unroll
      for (int c = 0; c < COLUMNS_PER_LANE; c++) {
        if (8 * (c / 2) >= column_count) break;
        Vector<Real> y = b(get_column(c), v);
#pragma unroll
        for (int j = 0; j < USED_WORDS; j++) {
#pragma unroll
          for (int i = 0; i < 4; i++)
            sums[i][c] = accumulate<OP>(sums[i][c], x[i].elements[j] - y.elements[j]);
        }
      }
    }
  }

  // Accumulate the negated dot products. The order of features is irrelevant, so each lane loads
  // eight adjacent float16 values at once and uses them in two multiplications. `count` is rounded
  // up to a multiple of 4.
  template <typename A, typename B>
  __device__ void accumulate_dot_products(A a, B b, int count, int column_count) {
#pragma unroll 1
    for (int panel = 0; panel < count; panel += 4) {
      // mma.sync needs two rows' words in adjacent registers. The negation moves them there once,
      // whereas ptxas would repeat a plain move before each multiplication.
      unsigned x[4][4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        Vector<float> words = a(i, panel + t);
#pragma unroll
        for (int w = 0; w < 4; w++) x[i][w] = __float_as_int(words.elements[w]) ^ 0x80008000u;
      }
#pragma unroll
      for (int c = 0; c < COLUMNS_PER_LANE; c += 2) {
        if (4 * c >= column_count) break;
        Vector<float> y = b(4 * c + g, panel + t);
#pragma unroll
        for (int w = 0; w < 4; w += 2) {
#pragma unroll
          for (int i = 0; i < 4; i += 2)
            warp_mma(approx_distances[i][c], approx_distances[i][c + 1], approx_distances[i + 1][c],
                     approx_distances[i + 1][c + 1], x[i][w], x[i + 1][w], x[i][w + 1],
                     x[i + 1][w + 1], __float_as_int(y.elements[w]),
                     __float_as_int(y.elements[w + 1]));
        }
      }
    }
  }
};
